"""Proves the backward pass of an autograd function, which the forward pass says nothing about.

The function runs again, on copies, and its backward pass is traced. Each gradient must have the role that its input
calls for. It must also be linear in the gradients that come in, since those of a slice are only in proportion to the
whole batch's, and those of a shared tensor are only a part of its sum.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from slicewise.proof import views
from slicewise.proof.places import caller, running_layer
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.tape import Source, Step
from slicewise.proof.trace import Trace, running
from slicewise.state import graph
from slicewise.state.operations import Interceptor, Operation
from slicewise.state.patch import never_compiled, overridden, patched
from slicewise.state.randomness import RandomState
from slicewise.torch_names import _SingleLevelFunction, tree_leaves

_KNOWN = ("slicewise.", "torch.utils.checkpoint", "torch._functorch.", "torch.distributed.", "torch.nn.modules.")
_APPLY = vars(torch._C._FunctionBase)["apply"]

# Linear in all their inputs together; in each of them alone; and in the first alone.
_ADDING = frozenset({"add", "sub", "rsub", "cat", "stack", "where", "copy", "addcmul", "addmm", "baddbmm", "index_put"})
_ADDING |= {"scatter_add", "index_add", "masked_fill"}
_MULTIPLYING = frozenset({"mul", "mm", "bmm", "mv", "dot", "convolution"})
_CARRYING = frozenset(
    [
        "clone",
        "_to_copy",
        "neg",
        "div",
        "sum",
        "mean",
        "cumsum",
        "flip",
        "roll",
        "repeat",
        "index",
        "index_select",
        "gather",
        "constant_pad_nd",
    ]
)


@contextmanager
def functions_proved() -> Iterator[None]:
    """A block in which the running trace proves each autograd function that is applied."""
    with overridden(_SingleLevelFunction, "apply", classmethod(_apply)):
        yield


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
        if not _adds_up(trace, lambda *given: apply(*given, **kwargs), args, hidden):
            layer = running_layer()
            reason = "has a backward pass that is not shown to give slices their part of the whole gradient"
            trace.object(Mixed(reason, function.__name__, by.place, layer and type(layer).__name__))
    return apply(*args, **kwargs)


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
        with _Linear(seeds) as linear:
            gradients = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True) if outputs else ()
    with trace.pausing():
        generators.restore()
        trace.draws.lose_track()
    trace.sign_numbers(numbers)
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
    while isinstance(gradient, Step):
        nodes = [node for node in gradient.arguments if isinstance(node, Source | Step)]
        gradient = nodes[0] if len(nodes) == 1 else None
    return isinstance(gradient, Source) and gradient.kind == "sum"


class _Linear(Interceptor):
    """Follows which tensors are linear functions of some seeds."""

    def __init__(self, seeds: list[Tensor]) -> None:
        super().__init__()
        self._found: dict[int, tuple[Tensor, bool]] = {_key(seed): (seed, True) for seed in seeds}
        self._zeros: dict[int, Tensor] = {}

    def holds(self, tensor: Tensor) -> bool:
        return self._found.get(_key(tensor), (None, False))[1] or _key(tensor) in self._zeros

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        result = self.proceed(operation, args, kwargs)
        name = operation.name.removesuffix("_")
        outputs = [out for out in tree_leaves(result) if isinstance(out, Tensor)]
        if name in ("zeros", "zeros_like", "new_zeros", "zero") or (name == "scalar_tensor" and not args[0]):
            self._zeros.update((_key(out), out) for out in outputs)
        elif not views.is_view(operation) and not name.endswith("_like") and not name.startswith("new_"):
            given = [value for value in tree_leaves(args) if isinstance(value, Tensor) and _key(value) in self._found]
            is_linear = bool(given) and all(map(self.holds, given)) and self._keeps(name, args, given)
            for out in outputs:
                self._zeros.pop(_key(out), None)
                if given:
                    self._found[_key(out)] = out, is_linear
        return result

    def _keeps(self, name: str, args: Any, given: list[Tensor]) -> bool:
        if name in _MULTIPLYING:
            return len(given) == 1
        if name in _CARRYING or name.endswith(("_backward", "_backward_data")):
            return len(given) == 1 and given[0] is args[0]
        if name not in _ADDING:
            return False
        if name in ("addcmul", "addmm", "baddbmm"):
            return self.holds(args[0]) and sum(_key(factor) in self._found for factor in args[1:3]) == 1
        summands = [value for value in tree_leaves(args[name == "copy" :]) if _is_summand(name, value)]
        return all(self.holds(value) if isinstance(value, Tensor) else not value for value in summands)


def _is_summand(name: str, value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float) or (type(value) is int and name in ("add", "sub", "rsub", "masked_fill"))


def _key(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata if tensor.layout is torch.strided else tensor._cdata)
