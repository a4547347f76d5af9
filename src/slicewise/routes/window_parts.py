"""The calls of the step for a batch of sequences: slices outside, windows inside."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from slicewise.batch import tree
from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.join import Joiner
from slicewise.batch.samples import Indices
from slicewise.batch.timeline import Timeline, Treatment, Window
from slicewise.layers.recurrent import Carrier, State
from slicewise.memory.failures import users_code
from slicewise.proof.run import Extent, Run
from slicewise.proof.trace import Trace
from slicewise.routes.passes import Part, Sweep
from slicewise.settings import WindowSettings
from slicewise.state.randomness import RandomState
from slicewise.step.result import StepResult
from slicewise.step.step import Step
from slicewise.step.transfer import PrefetchHint
from slicewise.step.walk import Walk


class _Start(NamedTuple):
    """All that is kept of a window for its replay. One that is scored has a trace, at some position."""

    state: State
    generators: RandomState
    run: Run | None = None
    index: int = -1


@dataclass
class WindowParts:
    """Runs each slice through its windows.

    Attributes:
        timeline: The batch.
        treatment: How it is cut in time.
        slices: The samples of each slice, with its windows.
        constraints: What a number of samples must keep to.
        carrier: Carries the state.
        initial: The state of all samples before their first window here.
        settings: What the user asked.
        keeps_state: Whether `final` is wanted.
        first_window: How many windows of the batch have run before these.
        final: The state of all samples afterwards.
    """

    timeline: Timeline
    treatment: Treatment
    slices: Sequence[tuple[Indices, list[Window]]]
    constraints: SliceConstraints
    carrier: Carrier
    initial: State
    settings: WindowSettings
    keeps_state: bool = False
    first_window: int = 0
    final: State = field(init=False)
    extents: Sequence[Extent] = field(init=False)
    joiner: Joiner = field(init=False)

    def __post_init__(self) -> None:
        self.joiner = Joiner([len(rows) for rows, _ in self.slices])
        self.extents = [
            Extent(len(window.rows), max(window.size - self.settings.overlap, 1), self.first_window + number)
            for _, windows in self.slices
            for number, window in enumerate(windows[-1:] if self.treatment.last else windows)
        ]

    def run(self, sweep: Sweep) -> None:
        """Make the calls."""
        self.final, replays = self.initial, self.settings.full and sweep.runs_backward
        sweep.effects.refuses_graphs = False  # such as that of a recurrent state
        order: list[Window] = []
        for _, windows in self.slices:
            order += [*windows, *reversed(windows[:-1])] if replays else windows
        with sweep.feed([partial(self._part, window) for window in order], self._opening()) as next_part:
            for rows, windows in self.slices:
                walk = Walk(sweep.step, self.carrier, rows, self.initial.take(rows), self.settings.time_dim == 0)
                self._run_slice(sweep, walk, windows, next_part, replays and len(windows) > 1)
                if self.keeps_state:
                    self.final = self.final.put(rows, walk.state)

    def _opening(self) -> PrefetchHint | None:
        """How the first part of a batch is made, unless that depends on its values."""
        first = self.slices[0][1][0]

        def of(batch: Any) -> Callable[[], Any] | None:
            timeline = self.timeline.alike(batch)
            return partial(replace(self, timeline=timeline)._part, first) if timeline else None

        fixed = self.treatment.lengths is None and not first.start
        return PrefetchHint(self.timeline.samples.batch, (first.rows, first.size), of) if fixed else None

    def _part(self, window: Window) -> Any:
        return self.timeline.take(window, self.treatment.lengths).batch

    def _run_slice(
        self, sweep: Sweep, walk: Walk, windows: Sequence[Window], next_part: Callable[[], Any], replay: bool
    ) -> None:
        step, proof, starts = sweep.step, sweep.proof, list[_Start]()
        for number, window in enumerate(windows):
            last, scored = window is windows[-1], window is windows[-1] or not self.treatment.last
            proof.generators.before(self.extents[len(proof.runs)].window if scored else number - len(windows))
            if replay:
                walk.state = walk.state.detached(differentiable=last)
                earlier = starts[-1].generators if starts else None
                starts.append(_Start(walk.state, RandomState.for_replay(step.device, earlier)))
            if not scored:  # so it keeps no graph, and leaves no trace
                with torch.no_grad(), step.norms.silent(len(window.rows)), sweep.unrecorded():
                    walk.call(window, _arrived(step, next_part()))
            else:
                other = partial(self._other, step, window, walk.state_of(window).detached())
                # Batch norm that windows do not change sees the same in each of them, and counts it once.
                with (step.norms.slice if last else step.norms.silent)(len(window.rows)):
                    run = sweep.forward(self._scored(walk, window, next_part()), other)
                    sweep.backward(run, len(proof.runs) - 1) if last or not replay else run.without_graph()
                walk.fill_ended_rows(window, run.leaves)
                if replay:
                    starts[-1] = starts[-1]._replace(run=run, index=len(proof.runs) - 1)
            walk.state = walk.state.detached()
            if scored:
                proof.certify()
        if replay:
            final, generators, later = walk.state, RandomState(step.device), starts.pop().state
            with sweep.effects.kept():
                for window in reversed(windows[:-1]):
                    later = self._replay(sweep, walk, window, next_part(), starts.pop(), later)
            generators.restore()
            walk.state = final

    def _scored(self, walk: Walk, window: Window, batch: Any) -> Part:
        def call(trace: Trace, arrived: Any) -> StepResult:
            return walk.call(window, arrived, trace)

        return Part(batch, self.timeline.samples, call)

    def _other(self, step: Step, window: Window, state: State, size: int) -> Part:
        """A window of so many of this one's samples."""
        chosen = np.sort(np.arange(size) % len(window.rows))
        start = window.start if isinstance(window.start, int) else window.start[chosen]
        lengths = None if window.lengths is None else window.lengths[chosen]
        with users_code():
            taken = self._part(Window(np.array(window.rows)[chosen].tolist(), start, window.size, lengths))
        walk = Walk(step, self.carrier, range(size), state.take(chosen.tolist()), self.settings.time_dim == 0)
        return self._scored(walk, Window(range(size), start, window.size, lengths), step.move(taken))

    def _replay(self, sweep: Sweep, walk: Walk, window: Window, part: Any, start: _Start, later: State) -> State:
        """Run a window again, and backward from its loss and from the gradient of the state that followed it."""
        entering = walk.state = start.state.detached(differentiable=True)
        start.generators.restore()
        with sweep.step.norms.silent(len(window.rows)), nullcontext() if start.run else sweep.unrecorded():
            if start.run:
                run = sweep.replay(self._scored(walk, window, part), start.run)
            else:
                run, _ = None, walk.call(window, _arrived(sweep.step, part))
            pairs = zip(tree.tensors(walk.state.nest, True), tree.tensors(later.nest, True), strict=True)
            flowing = [(made, used.grad) for made, used in pairs if made.requires_grad and used.grad is not None]
            sweep.backward(run, start.index, flowing)
        walk.state = entering
        return entering


def _arrived(step: Step, part: Any) -> Any:
    with users_code():
        return step.transfer.arrive(part)
