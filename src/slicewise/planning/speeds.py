"""A rough model of how long operations take. A clock would be noisy under a meter, and so would the plans be."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from slicewise.batch import tree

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


@cache
def _slowness(func: Any) -> int:
    name = func.overloadpacket.__name__.removesuffix("_")
    return next((factor for pattern, factor in _SLOW_ON_CPU if pattern.search(name)), 1)
