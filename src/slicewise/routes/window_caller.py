"""Calls the step on one window of time after another."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.samples import Indices
from slicewise.batch.timeline import Treatment, Window
from slicewise.batch.tree import Path
from slicewise.layers.recurrent import Carrier, Hiddens, State
from slicewise.memory import cuda_graphs
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.trace import Trace
from slicewise.proof.windows import TimeRules
from slicewise.settings import WindowSettings
from slicewise.step.result import StepResult
from slicewise.step.step import Step


@dataclass
class Windowing:
    """How one loader's batches run in windows: what the user asked, and what the checks have found.

    Attributes:
        settings: What the user asked.
        rules: What the proof knows of the step's windows.
        carrier: Carries the step's state.
        treatment: How batches are cut in time. Until one has had two steps, the end is taken to be scored.
        repeated: The generators that draw once for a whole sequence, so that each window starts them anew.
        example: A state that the step has produced.
    """

    settings: WindowSettings
    rules: TimeRules
    carrier: Carrier = field(default_factory=Hiddens)
    treatment: Treatment = field(default_factory=partial(Treatment, last=True))
    repeated: frozenset[str] = frozenset()
    example: State = field(default_factory=partial(State.empty, 0))


class WindowCaller:
    """Takes the samples of one slice through their windows.

    Attributes:
        state: Their state after the last call.
    """

    def __init__(self, step: Step, windowing: Windowing, rows: Indices, state: State) -> None:
        self.state = state
        self._step, self._carrier, self._time_major = step, windowing.carrier, windowing.settings.time_dim == 0
        self._positions = {row: position for position, row in enumerate(rows)}

    def state_of(self, window: Window) -> State:
        """The state of those samples that are in a window."""
        return self.state.take(self._rows(window))

    def call(self, window: Window, part: Any, trace: Trace | None = None) -> StepResult:
        """Call the step on a window's batch, perhaps in a `trace`."""
        pausing = trace.pausing if trace else nullcontext

        def with_state(batch: Any) -> Any:
            with pausing():
                before = self.state_of(window)
            if trace:
                _give(trace, before)
                trace.lengths_vary = True
            output, after = self._carrier.call(partial(self._step.function.plain, batch), before)
            if trace and trace.strict:
                _check(trace, after)
            with pausing():
                if cuda_graphs.in_use():
                    after = replace(after, nest=tree.map_tensors(after.nest, Tensor.clone, objects=True))
                self.state = self.state.put(self._rows(window), after)
            return output

        return self._step.call_on_part(part, with_state)

    def fill_ended_rows(self, window: Window, leaves: dict[Path, Any]) -> None:
        """Give the outputs among the leaves of a window's report a row for each sample of the slice."""
        for path, leaf in leaves.items() if len(window.rows) < len(self.state.has) else ():
            if path[0] == "output" and isinstance(leaf, Tensor):
                leaves[path] = self._with_all_rows(self._rows(window), leaf)

    def _rows(self, window: Window) -> Indices:
        count = len(self.state.has)
        return range(count) if len(window.rows) == count else [self._positions[row] for row in window.rows]

    def _with_all_rows(self, rows: Indices, output: Tensor) -> Tensor:
        """Zeros for the sequences that have ended, as `pad_packed_sequence` gives them."""
        axes = [
            axis for axis in ((1, 0) if self._time_major else (0, 1)) if output.shape[axis : axis + 1] == (len(rows),)
        ]
        if output.ndim < 2 or not axes:
            return output
        shape = list(output.shape)
        shape[axes[0]] = len(self.state.has)
        return output.new_zeros(shape).index_copy(axes[0], torch.tensor(rows, device=output.device), output)


def _give(trace: Trace, state: State) -> None:
    for position, (tensor, axis) in enumerate(zip(tree.tensors(state.nest, objects=True), state.axes, strict=False)):
        trace.give(tensor, None if axis is None else Split(axis), origin=("state", position))


def _check(trace: Trace, state: State) -> None:
    """The next window will take each tensor of the state for the rows of its slice."""
    for tensor, axis in zip(tree.tensors(state.nest, objects=True), state.axes, strict=False):
        role = trace.role(tensor)
        if role is not None and (not isinstance(role, Split) or role[:2] != (axis, 1)):
            trace.object(role if isinstance(role, Mixed) else Mixed("the recurrent state is not one for each sample"))
