"""Steps aside inside the calls of submodules that another slice has proved, so that they run at full speed.

Python cannot branch on the samples in such a call, since no value of theirs has gone to Python in it. So with the same
arguments it runs the same operations in every slice, and its outputs have the same roles.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slicewise.batch import tree
from slicewise.proof.declared import vouched
from slicewise.proof.numbers import is_number
from slicewise.proof.places import Place
from slicewise.proof.roles import Mixed, Split, Visit
from slicewise.proof.run import Draw, Entry
from slicewise.proof.trace import Trace, running
from slicewise.rejection import Cause, Rejected
from slicewise.state.methods import Replacement, replaced
from slicewise.state.patch import never_compiled

_UNEXPECTED = Mixed("a submodule returns other tensors than it did for another slice")


@dataclass(frozen=True)
class _Summary:
    """A call that needs no tracing: the roles of its outputs, whether each is new, and what it adds to a run."""

    layer: nn.Module
    outputs: list[tuple[Split | Mixed | None, bool]]
    signature: list[Entry]
    places: list[Place]
    draws: list[Draw]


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
        visits: list[tuple[Hashable, Visit, _Summary | None]] = []
        layers = self._layers if known is None else [summary.layer for summary in known.values()]
        patches = []
        with ExitStack() as stack:
            trace.call_of = partial(self._enter, trace, visits if known is None else known, may_step_aside)
            stack.callback(delattr, trace, "call_of")
            for layer in {*layers, *self._vouched}:
                enter = partial(trace.call_of, layer)
                name = "_compiled_call_impl" if layer._compiled_call_impl else "forward"
                stack.enter_context(replaced(layer, name, enter))
                patches.append((vars(layer), name))
            yield
            if trace.strict and not all(isinstance(own.get(name), Replacement | None) for own, name in patches):
                raise Rejected(Cause.CHANGES_STATE, "the step replaces the `forward` of a submodule for good")
        if known is None:
            clean = {visit: (key, summary) for key, visit, summary in visits if summary and not visit.leaks}
            unclean = {key for key, visit, _ in visits if visit not in clean}
            outermost = (found for visit, found in clean.items() if not any(up in clean for up in _above(visit)))
            self._summaries[window] = {key: summary for key, summary in outermost if key not in unclean}

    @never_compiled
    def _enter(
        self,
        trace: Trace,
        known: Any,
        may_step_aside: Any,
        layer: nn.Module,
        forward: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        call = partial(forward, *args, **kwargs)
        if running.trace is not trace or trace.paused or trace.trusted:
            return call()
        with torch._C.DisableTorchFunction():
            given = _described(trace, (*args, *kwargs, *kwargs.values()))
        key = id(layer), self._by_position and len(trace.run.signature), given, torch.is_grad_enabled(), layer.training
        if isinstance(known, dict) and key in known and may_step_aside() and not _has_python_numbers(trace):
            return _untraced(trace, call, known[key])
        if layer in self._vouched:
            call = partial(vouched, trace, type(layer).__name__, call, (args, kwargs))
        return _summarised(trace, layer, call, key, known) if isinstance(known, list) else call()


def _summarised(trace: Trace, layer: nn.Module, call: Callable[[], Any], key: Hashable, visits: list[Any]) -> Any:
    run, marks, events = trace.run, trace.marks, trace.events
    start, drawn, parent = len(run.signature), len(run.draws), marks.visit
    visit = marks.visit = Visit(parent)
    try:
        output = call()
    finally:
        marks.visit = parent
    outputs = []
    with torch._C.DisableTorchFunction():
        for tensor in _tensors_in(output):
            mark = marks.of(tensor)
            outputs.append((marks.role(tensor, uses=False), mark is not None and mark.visit is not None))
            if mark is not None and mark.visit is visit:
                mark.visit = parent
    visit.closed = True
    clean = trace.events == events and all(_repeats(role) for role, _ in outputs)
    summary = _Summary(layer, outputs, run.signature[start:], run.places[start:], run.draws[drawn:]) if clean else None  # type: ignore[arg-type]
    visits.append((key, visit, summary))
    return output


def _untraced(trace: Trace, call: Callable[[], Any], summary: _Summary) -> Any:
    with trace.aside():
        output = call()
    run, marks = trace.run, trace.marks
    run.signature += summary.signature
    run.places += summary.places
    run.draws += summary.draws
    with torch._C.DisableTorchFunction():
        tensors = _tensors_in(output)
        outputs = summary.outputs if len(tensors) == len(summary.outputs) else [(_UNEXPECTED, True)] * len(tensors)
        for tensor, (role, is_new) in zip(tensors, outputs, strict=True):
            if isinstance(role, Split) and role.dim >= tensor.ndim:
                role = _UNEXPECTED
            if is_new and marks.of(tensor) is None:
                trace.assign(tensor, role)
            else:
                marks.view(tensor, role)
    return output


def _has_python_numbers(trace: Trace) -> bool:
    """Those of the batch can reach a submodule by other ways than its arguments."""
    return any(is_number(next(tree.leaves(_first(column.value)), (0, None))[1]) for column in trace.columns)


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
        return (Mixed if isinstance(role, Mixed) else role, value.ndim) if _repeats(role) else object()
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
