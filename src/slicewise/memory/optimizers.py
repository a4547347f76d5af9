"""The state that an optimizer will keep and the peak of its update, found by a step of a twin on meta tensors.

The twin has parameters, groups and state of its own, so it cannot touch the real optimizer.
"""

import copy
import inspect
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from typing_extensions import override

from slicewise.memory.holdings import size_of, state_copies, trained_without_state
from slicewise.memory.meter import Meter
from slicewise.state.collectives import Collectives
from slicewise.state.randomness import RandomState

_META, _CPU = torch.device("meta"), torch.device("cpu")
_PLAIN = (type(None), bool, int, float, str, torch.dtype)


@dataclass(frozen=True)
class _Needs:
    state: int
    temporary: int


class OptimizerNeeds:
    """Measures each kind of optimizer once for each shape of parameter."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._known: dict[object, _Needs | None] = {}

    def state_to_come(self, optimizers: Sequence[optim.Optimizer]) -> int:
        """The bytes of state that the next update will create."""
        total = 0
        for optimizer, group, parameter in trained_without_state(optimizers):
            size = size_of([parameter], self._device)
            needs = self._needs(optimizer, group, parameter, 1) if size else None
            total += needs.state * size // parameter.nbytes if needs else state_copies(optimizer, group) * size
        return total

    def update_peak(self, optimizers: Sequence[optim.Optimizer]) -> int:
        """The most bytes that an update holds beside weights, gradients and state; 0 if that is not known."""
        peak = 0
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                trained = [p for p in group["params"] if p.requires_grad and size_of([p], self._device)]
                if not trained or group.get("fused"):
                    continue
                largest = max(trained, key=Tensor.numel)
                one, two, three = (self._needs(optimizer, group, largest, copies) for copies in (1, 2, 3))
                if one and two and three:  # `foreach` makes the temporaries of a whole group at once
                    growth = (three.temporary - two.temporary) * size_of(trained, self._device) // largest.nbytes
                    peak = max(peak, one.temporary * size_of([largest], self._device) // largest.nbytes, growth)
        return peak

    def _needs(self, optimizer: optim.Optimizer, group: dict[str, Any], like: Tensor, copies: int) -> _Needs | None:
        if like.layout != torch.strided:
            return None
        options = {name: value for name, value in group.items() if name not in ("params", "param_names")}
        switches = [(name, bool(v) if isinstance(v, float) else v) for name, v in options.items() if _is_plain(v)]
        key = type(optimizer), repr(switches), like.shape, like.dtype, copies
        if key not in self._known:
            if "foreach" in options and options["foreach"] is None:  # torch chooses by the device
                options["foreach"] = self._device.type in ("cuda", "xpu") and not options.get("fused")
            options.update({name: False for name in ("fused", "capturable") if name in options})
            self._known[key] = _measure(optimizer, options, like, copies)
        return self._known[key]


def _is_plain(value: Any) -> bool:
    return all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(value))


def _twin(optimizer: optim.Optimizer, group: dict[str, Any]) -> optim.Optimizer | None:
    """None for an optimizer that holds objects, such as another optimizer, through which it could reach real ones."""
    attributes: dict[str, Any] = {"state": defaultdict(dict), "param_groups": [group]}
    for name, value in vars(optimizer).items():
        if name.endswith("_hooks"):
            attributes[name] = OrderedDict()
        elif name not in ("state", "param_groups", "step"):  # a scheduler's `step` is bound to the real one
            attributes[name] = value
            if not _is_plain(value):
                return None
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: v if name == "param_groups" else copy.deepcopy(v) for name, v in attributes.items()})
    return twin


def _measure(optimizer: optim.Optimizer, options: dict[str, Any], like: Tensor, copies: int) -> _Needs | None:
    if not _is_plain(options):
        return None
    parameters = [nn.Parameter(torch.empty(like.shape, dtype=like.dtype, device=_META)) for _ in range(copies)]
    twin = _twin(optimizer, {**copy.deepcopy(options), "params": parameters})
    if twin is None:
        return None
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    generators = RandomState(_CPU)
    try:
        with warnings.catch_warnings(), Collectives().faked(), torch.no_grad(), Meter(_META) as meter, _AnyValues():
            warnings.simplefilter("ignore")
            inspect.unwrap(type(twin).step)(twin)  # without the wrapper that calls the process's hooks
    except Exception:  # it needs a closure, values or a kernel of its own
        return None
    finally:
        generators.restore()
    return _Needs(meter.level, meter.highest - meter.level)


class _AnyValues(TorchDispatchMode):
    """Gives Python a 1 for the value of a meta tensor, which has none."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else 1
        return func(*args, **(kwargs or {}))
