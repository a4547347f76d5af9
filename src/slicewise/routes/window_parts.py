"""The calls of the step for a batch of sequences: slices outside, windows inside."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.join import Joiner
from slicewise.batch.samples import Indices
from slicewise.batch.timeline import Timeline, Treatment, Window
from slicewise.layers.recurrent import Carrier, State
from slicewise.memory.failures import users_code
from slicewise.proof.proof import Again
from slicewise.proof.roles import Mixed
from slicewise.proof.run import Extent, Run
from slicewise.proof.totals import TimeRules, Values
from slicewise.proof.trace import Trace
from slicewise.proof.whole import LOSS
from slicewise.rejection import Cause, Rejected
from slicewise.routes.accumulator import common_factor
from slicewise.routes.passes import Part, Sweep
from slicewise.settings import WindowSettings
from slicewise.state.randomness import RandomState
from slicewise.step.result import StepResult
from slicewise.step.step import Step
from slicewise.step.transfer import PrefetchHint
from slicewise.step.walk import Walk

_SLICE = -1  # names the start of a slice to the generators. Windows that are not scored have the numbers below it


class _Start(NamedTuple):
    """All that is kept of a window for its replay. One that is scored has a trace, at some position."""

    state: State
    generators: RandomState
    run: Run | None = None
    position: int = -1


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
        rules: What is known of the step's windows.
        repeated: The generators that draw once for a whole sequence, so that each window starts them anew.
        generators: Where each slice has found those, by its samples.
        example: Any state of the step's, if it has been seen.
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
    rules: TimeRules
    repeated: Collection[str] = ()
    generators: dict[tuple[int, ...], RandomState] = field(default_factory=dict)
    example: State | None = None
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
        if self.rules.reads_in_loop and sweep.proof.strict:
            raise Rejected(Cause.OUTPUTS_DIFFER, "Python reads a sum over the samples at each time step")
        sweep.proof.informs &= not self.rules.reads_in_loop
        self.final, replays = self.initial, self.settings.full and sweep.runs_backward
        sweep.effects.refuses_graphs = False  # such as that of a recurrent state
        order: list[Window] = []
        for _, windows in self.slices:
            order += [*windows, *reversed(windows[:-1])] if replays else windows
        with sweep.feed([partial(self._part, window) for window in order], self._opening()) as next_part:
            for rows, windows in self.slices:
                walk = Walk(
                    sweep.step, self.carrier, rows, self.initial.take(rows, zeros=True), self.settings.time_dim == 0
                )
                if len(windows) == 1 and self.treatment.last and any(len(own) > 1 for _, own in self.slices):
                    walk.state = self._as_in_longer_slices(walk.state)
                start = self._generators_of(sweep, tuple(rows))
                self._run_slice(sweep, walk, windows, next_part, replays and len(windows) > 1, start)
                if self.keeps_state:
                    self.final = self.final.put(rows, walk.state)
        sweep.proof.settle()
        if self.rules.reads_in_loop and sweep.proof.informs:  # this pass has shown that
            raise Again

    def _as_in_longer_slices(self, state: State) -> State:
        """The last window has a state in slices with longer sequences. So one of short ones gets zeros."""
        if state.nest is not None or self.example is None:
            return state
        beyond = len(self.example.has)
        return self.example.take(range(beyond, beyond + len(state.has)), zeros=True)

    def _generators_of(self, sweep: Sweep, rows: tuple[int, ...]) -> RandomState | None:
        """The generators as the first window of a slice finds them, if its other windows need them."""
        if not self.repeated:
            return None
        if not self.first_window:
            sweep.proof.generators.before(_SLICE)
            self.generators[rows] = RandomState(sweep.step.device)
        if rows not in self.generators:
            raise Rejected(Cause.MIXES_SAMPLES, "the step draws once for each sequence, and its slices have changed")
        return self.generators[rows]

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
        self,
        sweep: Sweep,
        walk: Walk,
        windows: Sequence[Window],
        next_part: Callable[[], Any],
        replay: bool,
        first: RandomState | None,
    ) -> None:
        step, proof, starts = sweep.step, sweep.proof, list[_Start]()
        for number, window in enumerate(windows):
            last, scored = window is windows[-1], window is windows[-1] or not self.treatment.last
            if first:
                first.restore(self.repeated)
            proof.generators.before(self.extents[len(proof.runs)].window if scored else _SLICE - 1 - number)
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
                with (step.norms.slice if last and not self.first_window else step.norms.silent)(len(window.rows)):
                    run = sweep.forward(self._scored(walk, window, next_part()), other)
                    sweep.backward(run, len(proof.runs) - 1) if last or not replay else run.without_graph()
                walk.fill_ended_rows(window, run.leaves)
                if replay:
                    starts[-1] = starts[-1]._replace(run=run, position=len(proof.runs) - 1)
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
            result = walk.call(window, arrived, trace)
            if len(self.extents) == 1 and torch.is_tensor(result.loss) and isinstance(trace.role(result.loss), Mixed):
                trace.assign(result.loss, None)  # the only loss need not be put together from sums
            return result

        return Part(batch, self.timeline.samples, call)

    def _other(self, step: Step, window: Window, state: State, size: int) -> Part:
        """A window of so many of this one's samples."""
        chosen = np.sort(np.arange(size) % len(window.rows))
        start = window.start if isinstance(window.start, int) else window.start[chosen]
        lengths = None if window.lengths is None else window.lengths[chosen]
        with users_code():
            taken = self._part(Window(np.array(window.rows)[chosen].tolist(), start, window.size, lengths))
        walk = Walk(
            step, self.carrier, range(size), state.take(chosen.tolist(), zeros=True), self.settings.time_dim == 0
        )
        return self._scored(walk, Window(range(size), start, window.size, lengths), step.move(taken))

    def _replay(self, sweep: Sweep, walk: Walk, window: Window, part: Any, start: _Start, later: State) -> State:
        """Run a window again, and backward from its loss and from the gradient of the state that followed it."""
        seed = _seed_of_loss(sweep, start.run, start.position) if start.run and len(self.slices) == 1 else None
        traced = start.run if seed is None else None
        entering = walk.state = start.state.detached(differentiable=True)
        start.generators.restore()
        with sweep.step.norms.silent(len(window.rows)), nullcontext() if traced else sweep.unrecorded():
            run, roots = None, []
            if traced:
                run = sweep.replay(self._scored(walk, window, part), traced)
            else:
                loss = walk.call(window, _arrived(sweep.step, part)).loss
                roots = [] if seed is None or loss is None else [(loss, seed.to(loss).reshape(loss.shape))]
            pairs = zip(tree.tensors(walk.state.nest, True), tree.tensors(later.nest, True), strict=True)
            roots += [(made, used.grad) for made, used in pairs if made.requires_grad and used.grad is not None]
            sweep.backward(run, start.position, roots)
        walk.state = entering
        return entering


def _seed_of_loss(sweep: Sweep, run: Run, position: int) -> Tensor | None:
    """Where backward starts from a window's own loss, if its sums have their coefficients in the whole's proportions.

    Then its replay needs no trace, which would take most of the time in a loop over the steps. One that reads totals
    needs it for their values, and one that draws may draw otherwise in compiled code. This is a host-device sync.
    """
    accumulator, loss = sweep.accumulator, run.node(LOSS)
    if not accumulator or accumulator.truth is None or accumulator.seed is None or not loss or run.pulls or run.draws:
        return None
    own = {(position, source.key): found for source, found in Values().coefficients(loss).items()}
    factor = common_factor({at: found for at, found in accumulator.truth.items() if at[0] == position}, own, 1e-12)
    return factor * accumulator.seed if factor is not None and run.leaves[LOSS].isfinite() else None


def _arrived(step: Step, part: Any) -> Any:
    with users_code():
        return step.transfer.arrive(part)
