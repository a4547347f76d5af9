"""For code whose roles are declared and not followed: our own layers, and submodules that the user vouches for."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slicewise.batch import tree
from slicewise.proof.call import Reduced
from slicewise.proof.origins import note_use
from slicewise.proof.places import caller
from slicewise.proof.roles import Mixed, Older, Split
from slicewise.proof.trace import Trace, running
from slicewise.state.operations import operation_of
from slicewise.state.patch import patched

Axes = tuple[Tensor | None, Sequence[int | None]]


def following() -> Trace | None:
    """The trace that follows this thread's operations now."""
    trace = running.trace
    return None if trace is None or trace.paused else trace


def as_operation(func: Any, args: Sequence[Any], kwargs: dict[str, Any], compute: Callable[[], Any]) -> Any:
    """Have `compute` give the result of an operator, in any way. A trace sees just that operator."""
    if (trace := following()) is None:
        return compute()
    with trace.pausing():
        return trace.follow(operation_of(func), args, kwargs, lambda *_: compute(), caller(sys._getframe(3)))


class Rows:
    """Gives roles to the results of a block that treats the rows of its inputs independently."""

    def __init__(self, trace: Trace | None, name: str, inputs: Sequence[Axes]) -> None:
        self._trace, self._name, self._role = trace, name, None
        if trace is not None:
            self._place = caller(sys._getframe(3)).place
            with torch._C.DisableTorchFunction():
                self._role = self._agreed(trace, inputs)
            self._inputs = [tensor for tensor, _ in inputs]

    def _agreed(self, trace: Trace, inputs: Sequence[Axes]) -> Any:
        found, shared, mixes = set(), [], partial(Mixed, "mixes samples", self._name, self._place)
        for tensor, names in inputs:
            if tensor is None:
                continue
            role = trace.role(tensor)
            if role is None:
                sizes = zip(names, tensor.shape, tensor.stride(), strict=True)
                shared += [name for name, size, stride in sizes if size != 1 and stride]
            elif isinstance(role, Split) and role.target is None and (name := names[role.dim]) is not None:
                found.add(role.at(name))
            else:
                return role if isinstance(role, Mixed) else mixes()
        if len({role[:2] for role in found}) > 1 or any(role.dim in shared for role in found):
            return mixes()
        return next(iter(found), None)

    def require_groups(self, samples: int | None, rows: int) -> None:
        """The block mixes the rows of groups of samples that no slice divides; or of all, if `samples` is None."""
        role, trace = self._role, self._trace
        if trace is not None and isinstance(role, Split):
            is_even = samples and (rows == samples or not (rows % samples or trace.has_graphs))
            if not is_even or role.order != 1 or role.selected:
                self._role = Mixed("normalises each sample by the statistics of others", self._name, self._place)

    def result(self, tensor: Tensor, names: Sequence[int | None]) -> Tensor:
        """Declare a result with these axes."""
        if self._trace is not None:
            role = self._role
            with torch._C.DisableTorchFunction():
                self._trace.assign(tensor, role.at(names.index(role.dim)) if isinstance(role, Split) else role)
            note_use(self._trace, self._place, self._inputs, tensor)
        return tensor

    def total(self, tensor: Tensor, weight: Tensor | None = None) -> Tensor:
        """Declare a result that is a sum over the rows, or a mean with this `weight`."""
        trace = self._trace
        if trace is not None and (self._role is None or trace.trusted or (trace.strict and type(self._role) is Mixed)):
            trace.assign(tensor, self._role if not isinstance(self._role, Split) else Mixed("reduces the samples"))
        elif trace is not None:
            how = Reduced("sum") if weight is None else Reduced("mean", weight)
            with torch.no_grad():
                node = trace.run.tape.reduced(how, self._place, tensor, tensor.requires_grad)
            trace.events += 1
            trace.assign(tensor, trace.run.tape.total(node, tensor))
            note_use(trace, self._place, self._inputs, tensor)
        return tensor


@contextmanager
def row_by_row(name: str, *inputs: Axes) -> Iterator[Rows]:
    """A block that is not followed. Each input comes with a number for each of its axes, and None for one that mixes.

    Axes with the same number correspond, in the inputs and in the results.
    """
    trace = following()
    rows = Rows(trace, name, inputs)
    if trace is None:
        yield rows
    else:
        with trace.pausing():
            yield rows


def vouched(trace: Trace, layer: nn.Module, call: Callable[[], Any], arguments: Any) -> Any:
    """Make a call that is said to treat rows independently, and find the rows in its outputs by their number."""
    with torch._C.DisableTorchFunction():
        given = [(tensor, trace.role(tensor)) for tensor in tree.tensors(arguments, objects=True)]
    split = [(tensor.shape[role.dim], role.plain()) for tensor, role in given if isinstance(role, Split)]
    others = [role for _, role in given if role is not None and not isinstance(role, Split)]
    if others and not split:
        return call()
    name, place, events = type(layer).__name__, caller(sys._getframe(1)).place, trace.events
    # A slice that skips this call must be left as one that makes it.
    with patched(trace, "trusted", True), patched(trace, "has_selections", trace.has_selections):
        output = call()
    trace.events = events
    mixed = others and (others[0] if isinstance(others[0], Mixed) else Mixed("takes a total", name, place))
    with torch._C.DisableTorchFunction():
        outputs = tree.tensors(output, objects=True)
        for tensor in outputs if split else ():
            role = trace.role(tensor)
            if mixed or not isinstance(role, Split) or role.selected:
                found = mixed or _rows_of(tensor, split)
                if found or role is not None or tensor.requires_grad:
                    trace.assign(tensor, found or Mixed("returns a tensor without the rows of its input", name, place))
    note_use(trace, place, [tensor for tensor, _ in given], outputs, Older(id(layer)))
    return output


def _rows_of(tensor: Tensor, given: list[tuple[int, Split]]) -> Split | None:
    for length, role in given:
        for dim in (role.dim, *range(tensor.ndim)):
            if dim < tensor.ndim and tensor.shape[dim] == length:
                return role.at(dim)
    return None
