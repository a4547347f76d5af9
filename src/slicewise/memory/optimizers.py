"""The state that an optimizer will keep and the peak of its update, found by a step of a twin on meta tensors.

The twin has parameters, groups and state of its own, so it cannot touch the real optimizer.
"""

import copy
import inspect
import operator
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from typing_extensions import override

from slicewise.memory.holdings import size_of, state_copies, trained_without_state
from slicewise.memory.meter import Meter
from slicewise.state.collectives import Collectives
from slicewise.state.randomness import RandomState

_META, _CPU = torch.device("meta"), torch.device("cpu")
_PLAIN = (type(None), bool, int, float, str, torch.dtype)
_UNKNOWN_TEMPORARIES = 3  # tensors of a parameter's size
_SCALERS = "grad_scale", "found_inf"  # attributes that a gradient scaler sets for the length of one step


@dataclass(frozen=True)
class UpdateNeeds:
    """The bytes of state that an update leaves, and the most that it holds beside that."""

    state: int
    temporary: int


class OptimizerNeeds:
    """Measures each kind of optimizer once for each shape of parameter."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._known: dict[object, UpdateNeeds | None] = {}
        self._by_parameter: dict[tuple[optim.Optimizer, Tensor], UpdateNeeds] = {}

    def of(self, optimizer: optim.Optimizer, group: dict[str, Any], parameter: Tensor) -> UpdateNeeds:
        """What one parameter takes if it is updated alone. It is a guess for an optimizer that cannot be measured."""
        size = size_of([parameter], self._device)
        if size and (optimizer, parameter) not in self._by_parameter:
            needs, copies = self._needs(optimizer, group, parameter, 1), state_copies(optimizer, group)
            state = needs.state * size // parameter.nbytes if needs else copies * size
            temporary = needs.temporary * size // parameter.nbytes if needs else _UNKNOWN_TEMPORARIES * size
            self._by_parameter[optimizer, parameter] = UpdateNeeds(state, 0 if group.get("fused") else temporary)
        return self._by_parameter.get((optimizer, parameter), UpdateNeeds(0, 0))

    def state_to_come(self, optimizers: Sequence[optim.Optimizer], offloaded: Container[Tensor] = ()) -> int:
        """The bytes of state that the next update will create, but for that of the `offloaded` parameters."""
        return sum(
            self.of(o, group, p).state for o, group, p in trained_without_state(optimizers) if p not in offloaded
        )

    def update_peak(self, optimizer: optim.Optimizer) -> int:
        """The most bytes that an update holds beside weights, gradients and state; 0 if that is not known."""
        peak = 0
        for group in optimizer.param_groups:
            trained = [p for p in group["params"] if p.grad is not None and size_of([p], self._device)]
            if not trained or group.get("fused"):
                continue
            trained.sort(key=Tensor.numel, reverse=True)
            one, two, three = (self._needs(optimizer, group, trained[0], copies) for copies in (1, 2, 3))
            if one and two and three:  # a loop keeps the last parameter's temporaries, and `foreach` those of all
                shares = one.temporary, two.temporary - one.temporary, three.temporary - two.temporary
                sizes = (size_of(some, self._device) for some in (trained[:1], trained[1:2], trained[2:]))
                peak = max(peak, sum(map(operator.mul, shares, sizes)) // trained[0].nbytes)
        return peak

    def _needs(
        self, optimizer: optim.Optimizer, group: dict[str, Any], like: Tensor, copies: int
    ) -> UpdateNeeds | None:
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


def twin_of(optimizer: optim.Optimizer, groups: list[dict[str, Any]]) -> optim.Optimizer | None:
    """None for an optimizer that holds objects, such as another optimizer, through which it could reach real ones."""
    attributes: dict[str, Any] = {"state": defaultdict(dict)}
    for name, value in vars(optimizer).items():
        if name.endswith("_hooks"):
            attributes[name] = OrderedDict()
        elif name not in ("state", "param_groups", "step", *_SCALERS):  # a scheduler's `step` is bound to the real one
            attributes[name] = value
            if not all(_is_plain(leaf) or _is_number(leaf) for leaf in tree_leaves(value)):
                return None
    twin = object.__new__(type(optimizer))
    vars(twin).update(copy.deepcopy(attributes), param_groups=groups)
    return twin


def _is_number(value: Any) -> bool:
    return type(value) is Tensor and value.numel() == 1 and not value.requires_grad


def _measure(optimizer: optim.Optimizer, options: dict[str, Any], like: Tensor, copies: int) -> UpdateNeeds | None:
    options = tree_map_only(Tensor, lambda value: 0.5 if _is_number(value) else value, options)  # such as a rate
    if not _is_plain(options):
        return None
    parameters = [nn.Parameter(torch.empty(like.shape, dtype=like.dtype, device=_META)) for _ in range(copies)]
    twin = twin_of(optimizer, [{**copy.deepcopy(options), "params": parameters}])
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
    return UpdateNeeds(meter.level, meter.highest - meter.level)


class _AnyValues(TorchDispatchMode):
    """Gives Python a 1 for the value of a meta tensor, which has none."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else 1
        return func(*args, **(kwargs or {}))
