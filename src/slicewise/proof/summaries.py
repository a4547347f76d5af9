"""Steps aside inside the calls of submodules that another slice has proved, so that they run at full speed.

Python cannot branch on the samples in such a call, since no value of theirs has gone to Python in it. So with the same
arguments it runs the same operations in every slice, and its outputs have the same roles. That also holds for the
*rest* of a call, from one of its own submodules on, as for a model that checks its mask and then runs its layers.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from slicewise.batch import tree
from slicewise.batch.members import ATOMS, only_atoms
from slicewise.proof.declared import vouched
from slicewise.proof.numbers import is_number
from slicewise.proof.places import Place
from slicewise.proof.roles import Mixed, Split, Visit
from slicewise.proof.run import Draw, Entry, Use
from slicewise.proof.trace import Trace, running
from slicewise.rejection import Cause, Rejected
from slicewise.state.methods import Replacement, replaced
from slicewise.state.patch import never_compiled

_UNEXPECTED = Mixed("a submodule returns other tensors than it did for another slice")
_MOST_SETTINGS = 16  # in one list, such as that of a layer's active adapters


class _Output(NamedTuple):
    role: Split | Mixed | None
    is_new: bool = True
    origin: Hashable = None


@dataclass(frozen=True)
class _Summary:
    """A stretch that needs no tracing: what its outputs are, and what it adds to a run.

    Its `layers` are the one at whose call it begins, and the one whose call it ends with.
    """

    layers: tuple[nn.Module, nn.Module]
    outputs: list[_Output]
    signature: list[Entry]
    places: list[Place]
    uses: list[Use]
    draws: list[Draw]


class _Stretch:
    """A call that is running, or the rest of it: where that began, and how far the trace had come there."""

    def __init__(self, trace: Trace, key: Hashable, layers: tuple[nn.Module, nn.Module], parent: Visit | None) -> None:
        self.key, self.layers, self.has_gradients = key, layers, torch.is_grad_enabled()
        self.events, self.start, self.drawn = trace.events, len(trace.run.signature), len(trace.run.draws)
        self.used = len(trace.run.uses)
        self.visit = trace.marks.visit = Visit(parent)


def routes_rows(layer: nn.Module) -> bool:
    """Whether it holds the experts of one of Hugging Face's mixtures. Each token goes to those that it is given."""
    kind = type(layer)
    return kind.__module__.startswith("transformers.models.") and kind.__name__.endswith("Experts")


class Summaries:
    """The calls of a module's submodules, over some traces.

    Args:
        layers: The submodules.
        independent: Those that the user vouches for.
        by_position: A call stands only for the call at the same point of another trace. That makes it a proof.
    """

    def __init__(self, layers: Iterable[nn.Module], independent: Sequence[nn.Module], by_position: bool) -> None:
        layers = list(layers)
        self._vouched = {*independent, *filter(routes_rows, layers)}
        self._layers = [layer for layer in layers if layer._modules or _is_long(layer)]
        self._by_position = by_position
        self._summaries: dict[Hashable, dict[Hashable, _Summary]] = {}

    @contextmanager
    def followed(self, trace: Trace, window: Hashable, may_step_aside: Callable[[], bool] | None) -> Iterator[None]:
        """Surrounds a trace. The first in each `window` is made in full, and shows what the others may skip."""
        known = self._summaries.get(window) if may_step_aside else {}
        calls = _Recorder(trace, self._by_position) if known is None else _Skipper(trace, known, may_step_aside)
        layers = self._layers if known is None else [layer for summary in known.values() for layer in summary.layers]
        patches = []
        with ExitStack() as stack:
            trace.call_of = partial(self._enter, trace, calls)
            stack.callback(delattr, trace, "call_of")
            for layer in {*layers, *self._vouched}:
                name = "_compiled_call_impl" if layer._compiled_call_impl else "forward"
                stack.enter_context(replaced(layer, name, partial(trace.call_of, layer)))
                patches.append((vars(layer), name))
            yield
            if trace.strict and not all(isinstance(own.get(name), Replacement | None) for own, name in patches):
                raise Rejected(Cause.CHANGES_STATE, "the step replaces the `forward` of a submodule for good")
        if isinstance(calls, _Recorder):
            self._summaries[window] = calls.outermost()

    @never_compiled
    def _enter(self, trace: Trace, calls: Any, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(forward, *args, **kwargs)
        if running.trace is not trace or trace.paused or trace.trusted:
            return call()
        with torch._C.DisableTorchFunction():
            given = _described(trace, (*args, *kwargs, *kwargs.values()))
        state = _settings(layer) if trace.columns else layer.training
        key = id(layer), self._by_position and len(trace.run.signature), given, torch.is_grad_enabled(), state
        if layer in self._vouched:
            return calls.make(layer, key, partial(vouched, trace, layer, call, (args, kwargs)), call)
        return calls.make(layer, key, call, call)


class _Recorder:
    """Makes the calls of a trace in full, and notes which stretches had no event. Rests need to be `by_position`."""

    def __init__(self, trace: Trace, by_position: bool) -> None:
        self._trace, self._by_position = trace, by_position
        self._running: list[_Stretch] = []
        self._ended: list[tuple[_Stretch, _Summary | None]] = []

    def make(self, layer: nn.Module, key: Hashable, call: Callable[[], Any], _: object) -> Any:
        trace, marks, outer = self._trace, self._trace.marks, next(reversed(self._running), None)
        # A rest has all that its call has had so far, so nothing in that may differ from slice to slice.
        has_rests = self._by_position and not (trace.columns or trace.has_graphs or trace.has_selections)
        if has_rests and outer and outer.events != trace.events and outer.has_gradients == torch.is_grad_enabled():
            owner = outer.layers[1]
            self._running[-1] = _Stretch(trace, (id(owner), key), (layer, owner), outer.visit.parent)
        parent = marks.visit
        self._running.append(_Stretch(trace, key, (layer, layer), parent))
        try:
            output = call()
        finally:
            marks.visit, stretch = parent, self._running.pop()
        outputs = []
        with torch._C.DisableTorchFunction():
            for tensor in _tensors_in(output):
                mark = marks.of(tensor)
                role: Any = marks.role(tensor, uses=False)
                outputs.append(_Output(role, mark is not None and mark.visit is not None, marks.origin(tensor)))
                if mark is not None and mark.visit is stretch.visit:
                    mark.visit = parent
        stretch.visit.closed, summary, run = True, None, trace.run
        if trace.events == stretch.events and all(_repeats(one.role) for one in outputs):
            added = run.signature[stretch.start :], run.places[stretch.start :], run.uses[stretch.used :]
            summary = _Summary(stretch.layers, outputs, *added, run.draws[stretch.drawn :])
        self._ended.append((stretch, summary))
        return output

    def outermost(self) -> dict[Hashable, _Summary]:
        """The stretches that other traces may skip."""
        clean = {one.visit: (one.key, summary) for one, summary in self._ended if summary and not one.visit.leaks}
        unclean = {one.key for one, _ in self._ended if one.visit not in clean}
        found = (found for visit, found in clean.items() if not any(up in clean for up in _above(visit)))
        return {key: summary for key, summary in found if key not in unclean}


class _Call(ExitStack):
    """A call that is running, and the stretch that is skipped until it ends."""

    skipped: _Summary | None = None


class _Skipper:
    """Makes the calls of a trace, and steps aside for the stretches that are `known`."""

    def __init__(self, trace: Trace, known: dict[Hashable, _Summary], may_step_aside: Any) -> None:
        self._trace, self._known, self._may_step_aside = trace, known, may_step_aside
        self._running: list[tuple[nn.Module, _Call]] = []

    def make(self, layer: nn.Module, key: Hashable, followed: Callable[[], Any], plain: Callable[[], Any]) -> Any:
        if self._running and self._steps_aside((id(self._running[-1][0]), key), self._running[-1][1]):
            return plain()
        with _Call() as call:
            self._running.append((layer, call))
            call.callback(self._running.pop)
            output = plain() if self._steps_aside(key, call) else followed()
        if call.skipped:
            _apply(call.skipped, self._trace, output)
        return output

    def _steps_aside(self, key: Hashable, until: _Call) -> bool:
        if key in self._known and self._may_step_aside() and not _has_python_numbers(self._trace):
            until.enter_context(self._trace.aside())
            until.skipped = self._known[key]
        return until.skipped is not None


def _apply(summary: _Summary, trace: Trace, output: Any) -> None:
    run, marks = trace.run, trace.marks
    run.signature += summary.signature
    run.places += summary.places
    run.uses += summary.uses
    run.draws += summary.draws
    with torch._C.DisableTorchFunction():
        tensors = _tensors_in(output)
        outputs = summary.outputs if len(tensors) == len(summary.outputs) else [_Output(_UNEXPECTED)] * len(tensors)
        for tensor, (role, is_new, origin) in zip(tensors, outputs, strict=True):
            if isinstance(role, Split) and role.dim >= tensor.ndim:
                role = _UNEXPECTED
            if is_new and marks.of(tensor) is None:
                trace.assign(tensor, role)
            else:
                marks.view(tensor, role)
            marks.set_origin(tensor, origin)


def _has_python_numbers(trace: Trace) -> bool:
    """Those of the batch can reach a submodule by other ways than its arguments."""
    return any(is_number(next(tree.leaves(_first(column.value)), (0, None))[1]) for column in trace.columns)


def _settings(layer: nn.Module) -> int:
    """The step may set any of these by a string in its batch, and set it back after the call."""
    values = (value for member in layer.modules() for value in (id(member), *vars(member).values()))
    plain = (repr(value) if type(value) is list and _are_plain(value) else value for value in values)
    return hash(tuple(value for value in plain if type(value) in ATOMS))


def _are_plain(values: list[Any]) -> bool:
    return len(values) <= _MOST_SETTINGS and only_atoms(values)


def _first(column: Any) -> Any:
    return next(iter(column.flat if isinstance(column, np.ndarray) else column), None)


def _repeats(role: Any) -> bool:
    """Whether another slice's tensor has this very role."""
    if isinstance(role, Split):
        return isinstance(role.order, int) and role.target is None and not role.selected
    return role is None or (isinstance(role, Mixed) and not role.is_size)


def _described(trace: Trace, value: Any) -> Hashable:
    """An argument, as far as it can decide what a call does."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Tensor):
        role = trace.marks.role(value)
        origin = (trace.marks.origin(value), value.requires_grad) if trace.strict else None
        return (Mixed if isinstance(role, Mixed) else role, value.ndim, origin) if _repeats(role) else object()
    if type(value) is tuple:
        return tuple(_described(trace, member) for member in value)
    leaves = (leaf for _, leaf in tree.coarse_leaves(value))
    return tuple(repr(leaf) if tree.is_flat(leaf) else _leaf_described(trace, leaf) for leaf in leaves)


def _leaf_described(trace: Trace, leaf: Any) -> Any:
    return _described(trace, leaf) if isinstance(leaf, Tensor | int | float | str) else type(leaf)


def _tensors_in(output: Any) -> list[Tensor]:
    return [output] if isinstance(output, Tensor) else tree.tensors(output, objects=True)


def _above(visit: Visit) -> Iterator[Visit]:
    while visit.parent is not None:
        yield (visit := visit.parent)


def _is_long(layer: nn.Module) -> bool:
    """Whether a layer without submodules runs many operations."""
    return isinstance(layer, nn.RNNBase | nn.RNNCellBase) or layer._compiled_call_impl is not None
