"""A rough model of how long operations take. A clock would be noisy under a meter, and so would the plans be."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry
from typing_extensions import override

from slicewise.batch import tree
from slicewise.state.operations import Interceptor, Operation

_NOTICEABLE = 5000  # operations; less time than theirs is not worth the search for another plan
# A CPU runs these so many times slower than its memory would allow.
_SLOW_ON_CPU = (
    (re.compile("bernoulli|dropout|normal|uniform|rand"), 40),
    (re.compile("pool|upsample|grid_sampler|sort|topk"), 12),
    (re.compile("norm|softmax|gelu|silu|mish|^elu|tanh|sigmoid|softplus|exp|log|erf|sin|cos"), 4),
)


@dataclass(frozen=True)
class Speeds:
    """Time, in units of one byte read or written.

    Attributes:
        flops: So many floating-point operations of a matrix product take one unit.
        operation: The time to launch an operation.
        cpu: Whether the device is a CPU.
    """

    flops: float
    operation: float
    cpu: bool

    @classmethod
    def of(cls, device: torch.device) -> "Speeds":
        """The model for a kind of device."""
        return cls(5, 1e5, cpu=True) if device.type == "cpu" else cls(60, 4e6, cpu=False)

    def work(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
        """The time that one operation took."""
        tensors = tree.tensors((args, result))
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
            return self.operation
        moved = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        flops = 0
        if func.overloadpacket is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            query, key = args[:2]
            flops = 4 * query.numel() * key.shape[-2]
        elif func.overloadpacket in flop_registry:
            flops = flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
        return self.operation + moved * (_slowness(func) if self.cpu else 1) + flops / self.flops


class SliceTimes:
    """What cutting a batch costs: each slice launches every operation again, and reads every weight."""

    def __init__(self, device: torch.device) -> None:
        self._speeds = Speeds.of(device)
        self._work: dict[float, float] = {}  # of the step, for two sizes of slice

    @contextmanager
    def measuring(self, size: float) -> Iterator[None]:
        """Surrounds the step and its backward pass on a slice of some size."""
        if len(self._work) == 2 or size in self._work:
            yield
            return
        with _Work(self._speeds) as counted:
            yield
        self._work[size] = counted.total

    def overhead(self, size: float, slices: float) -> float:
        """The time that so many slices add to a batch of some size, as a share of its own; 0 if that is not known."""
        if len(self._work) < 2:
            return 0
        (small, least), (large, most) = sorted(self._work.items())
        slope = min(max(most - least, 0) / (large - small), least / small)
        fixed = least - slope * small
        added = (slices - 1) * fixed
        return added / (fixed + slope * size) if added > _NOTICEABLE * self._speeds.operation else 0


class _Work(Interceptor):
    def __init__(self, speeds: Speeds) -> None:
        super().__init__()
        self.total, self._speeds = 0.0, speeds

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        result = self.proceed(operation, args, kwargs)
        if operation.is_aten and not operation.is_view:
            with torch._C.DisableTorchFunction():
                self.total += self._speeds.work(operation.func, args, kwargs, result)
        return result


@cache
def _slowness(func: Any) -> int:
    name = func.overloadpacket.__name__.removesuffix("_")
    return next((factor for pattern, factor in _SLOW_ON_CPU if pattern.search(name)), 1)
