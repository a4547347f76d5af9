"""Proves the backward pass of an autograd function, which the forward pass says nothing about.

The function runs again, on copies, and its backward pass is traced. Each gradient must have the role that its input
calls for. It must also be linear in the gradients that come in, since those of a slice are only in proportion to the
whole batch's, and those of a shared tensor are only a part of its sum.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function, _SingleLevelFunction
from torch.utils._pytree import tree_leaves
from typing_extensions import override

from slicewise.proof import views
from slicewise.proof.places import caller, running_layer
from slicewise.proof.roles import Mixed, Split, covers
from slicewise.proof.signatures import comparable
from slicewise.proof.tape import Derived, Source
from slicewise.proof.trace import Trace, running
from slicewise.rejection import Cause
from slicewise.state import graph
from slicewise.state.operations import Interceptor, Operation
from slicewise.state.patch import never_compiled, overridden, patched
from slicewise.state.randomness import RandomState
from slicewise.state.snapshot import Snapshot

_KNOWN = ("slicewise.", "torch.utils.checkpoint", "torch._functorch.", "torch.distributed.", "torch.nn.modules.")
_APPLY = vars(torch._C._FunctionBase)["apply"]
_OWNER = Function if vars(Function).get("apply") is _APPLY else _SingleLevelFunction  # the former from torch 2.14 on

# Linear in all their inputs together; in each of them alone; and in the first alone.
_JOINING = frozenset({"add", "sub", "rsub", "cat", "stack", "copy"})
_ADDING = _JOINING | {"where", "masked_fill", "index_put", "scatter_add", "index_add", "constant_pad_nd"}
_MULTIPLYING = frozenset({"mul", "mm", "bmm", "mv", "dot", "convolution"})
_CARRYING = frozenset({"clone", "_to_copy", "neg", "div", "sum", "mean", "cumsum", "flip", "roll", "repeat", "index"})
_CARRYING |= {"index_select", "gather"}
_EMPTY = frozenset({"empty", "empty_like", "new_empty"})
_BLANK = _EMPTY | {"zero", "zeros", "zeros_like", "new_zeros"}


@contextmanager
def functions_proved() -> Iterator[None]:
    """A block in which the running trace proves each autograd function that is applied."""
    with overridden(_OWNER, "apply", classmethod(_apply)), overridden(BackwardCFunction, "__init__", _node_made):
        yield


@never_compiled
def _node_made(node: Any) -> None:
    """Rule out a function that has got past the patch, as `relu = ReLU.apply` does from torch 2.14 on."""
    trace, frame, function = running.trace, sys._getframe(1), node._forward_cls
    if trace is None or trace.paused or trace.trusted or not trace.strict or frame.f_globals is globals():
        return
    if not function.__module__.startswith(_KNOWN) and (torch.is_grad_enabled() or trace.hides_gradients):
        _rule_out(trace, "is called by another name than its `apply`, so it cannot be proved", function, frame)


def _rule_out(trace: Trace, reason: str, function: type, frame: FrameType) -> None:
    trace.object(Mixed(reason, function.__name__, caller(frame).place, running_layer()))


@never_compiled
def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    apply, trace = _APPLY.__get__(None, function), running.trace
    if trace is None or trace.paused or trace.trusted or not trace.strict:
        return apply(*args, **kwargs)
    if function.__module__.startswith(_KNOWN):  # a reentrant checkpoint runs what it holds without gradients at first
        hides = function.__name__ == "CheckpointFunction" and torch.is_grad_enabled()
        with patched(trace, "hides_gradients", hides or trace.hides_gradients):
            return apply(*args, **kwargs)
    hidden, by = trace.hides_gradients, caller(sys._getframe(1))
    if hidden or (torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in args)):
        reason = None
        with _changes_undone(trace, function, (args, kwargs)) as changed, trace.without_memo():
            if not _adds_up(trace, lambda *given: apply(*given, **kwargs), args, hidden):
                reason = "has a backward pass that is not shown to give slices their part of the whole gradient"
        if changed:
            trace.object(Mixed("changes a Python object", function.__name__, by.place), Cause.CHANGES_STATE)
        if reason:
            _rule_out(trace, reason, function, sys._getframe(1))
    return apply(*args, **kwargs)


@contextmanager
def _changes_undone(trace: Trace, function: type, arguments: Any) -> Iterator[list[str]]:
    """Yields the names of what a block has changed: in a function's class, and in the objects among its arguments."""
    before, changed = dict(vars(function)), list[str]()
    objects = [leaf for leaf in tree_leaves(arguments) if not isinstance(leaf, Tensor) and hasattr(leaf, "__dict__")]
    with trace.pausing():
        snapshot = Snapshot(None, strict=True, others={"arguments": objects}) if objects else None
    try:
        yield changed
    finally:
        for name, value in before.items():
            if vars(function).get(name) is not value:
                changed.append(name)
                setattr(function, name, value)
        with trace.pausing():
            if snapshot is not None and (names := snapshot.changes()):
                changed += names
                snapshot.restore()


def _adds_up(trace: Trace, apply: Callable[..., Any], args: tuple[Any, ...], all_floats: bool) -> bool:
    leaves: list[Tensor] = []

    def own(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not (value.requires_grad or (all_floats and value.is_floating_point())):
            return value.clone()
        leaves.append(value.detach().requires_grad_())
        return leaves[-1].clone()

    generators, numbers = RandomState(trace.device), len(trace.run.numbers)
    with torch.enable_grad(), graph.own_saved_tensors(), graph.one_thread(), patched(trace, "hides_gradients", False):
        outputs = [out for out in tree_leaves(apply(*map(own, args))) if getattr(out, "requires_grad", False)]
        seeds = [torch.ones_like(out) for out in outputs]
        pulls = len(trace.run.pulls)
        with _Linear(seeds) as linear:
            gradients = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True) if outputs else ()
    with trace.pausing():
        generators.restore()
        trace.draws.lose_track()
    own_numbers = comparable(trace.run.numbers[numbers:])  # unlike others, they may not grow
    trace.sign("an autograd function", None, own_numbers)
    if linear.goes_to_python or len(trace.run.pulls) > pulls:  # backward itself would get the value of one slice
        return False
    has_rows = any(trace.role(out) is not None for out in outputs)
    return all(
        gradient is None or (linear.holds(gradient) and _suits(trace.role(leaf), trace.role(gradient), has_rows))
        for leaf, gradient in zip(leaves, gradients, strict=False)
    )


def _suits(given: Any, gradient: Any, has_rows: bool) -> bool:
    """Whether a gradient has the role that goes with that of its input."""
    if isinstance(given, Split):
        return isinstance(gradient, Split) and gradient[:2] == given[:2]
    if given is not None or not has_rows:
        return given is None and gradient is None
    while isinstance(gradient, Derived):
        nodes = [node for node in gradient.arguments if isinstance(node, Source | Derived)]
        gradient = nodes[0] if len(nodes) == 1 else None
    return isinstance(gradient, Source) and gradient.kind == "sum"


class _Linear(Interceptor):
    """Follows which tensors are linear functions of some seeds.

    Attributes:
        goes_to_python: Python has had a value that depends on them.
    """

    def __init__(self, seeds: list[Tensor]) -> None:
        super().__init__()
        self.goes_to_python = False
        self._kept = list(seeds)  # so that no storage's address is used twice
        self._dependent = set(map(_key, seeds))
        self._linear = set(self._dependent)  # with those that are zero, or are yet to be filled
        self._empty: set[int] = set()

    def holds(self, tensor: Tensor) -> bool:
        """Whether a tensor is linear. One that no operation has filled may have been written by any kernel."""
        key = _key(tensor)
        return key in self._linear and (key in self._dependent or key not in self._empty)

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        result = self.proceed(operation, args, kwargs)
        if views.is_view(operation):
            return result
        name = operation.name.removesuffix("_")
        inputs = [] if name.endswith("_like") or name.startswith("new_") else tree_leaves(args)
        given = [value for value in inputs if isinstance(value, Tensor) and _key(value) in self._dependent]
        outputs = [out for out in tree_leaves(result) if isinstance(out, Tensor)]
        self.goes_to_python |= bool(given) and not outputs
        if name in _BLANK or (name in ("scalar_tensor", "fill") and self._is_linear(args[-1])):
            is_linear = True
        else:
            is_linear = bool(given) and all(map(self.holds, given)) and self._keeps(name, args, kwargs, given)
        for out in outputs:
            has_other_parts = bool(operation.written) and not covers(out)
            if not is_linear or (given and not (out.is_floating_point() or out.is_complex())):
                self._linear.discard(_key(out))
            elif not has_other_parts:
                self._linear.add(_key(out))
            if name in _EMPTY:
                self._empty.add(_key(out))
            if given:
                self._dependent.add(_key(out))
            if given or is_linear:
                self._kept.append(out)
        return result

    def _is_linear(self, value: Any) -> bool:
        return self.holds(value) if isinstance(value, Tensor) else not value

    def _keeps(self, name: str, args: Any, kwargs: Any, given: list[Tensor]) -> bool:
        if name in _MULTIPLYING:
            return len(given) == 1
        if name in _CARRYING or name.endswith(("_backward", "_backward_data")):
            return len(given) == 1 and given[0] is args[0] and not kwargs.get("rounding_mode")
        if name in ("addcmul", "addmm", "baddbmm"):
            return self.holds(args[0]) and sum(_key(factor) in self._dependent for factor in args[1:3]) == 1
        return name in _ADDING and all(map(self._is_linear, _summands(name, args)))


def _summands(name: str, args: Any) -> Sequence[Any]:
    """The arguments of one of `_ADDING` whose values go into its result."""
    if name in ("cat", "stack"):
        return list(args[0])
    if name in _JOINING:
        return [args[1]] if name == "copy" else [args[0], args[1]]
    if name == "where":
        return [args[1], args[2]]
    return [args[0], *(args[3:4] if name in ("scatter_add", "index_add") else args[2:3])]


def _key(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata if tensor.layout is torch.strided else tensor._cdata)
