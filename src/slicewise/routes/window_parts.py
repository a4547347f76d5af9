"""The calls of the step for a batch of sequences: slices outside, windows inside."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.join import Joiner
from slicewise.batch.samples import Indices
from slicewise.batch.timeline import Timeline, Window
from slicewise.layers.recurrent import State
from slicewise.memory.failures import users_code
from slicewise.proof.roles import Mixed
from slicewise.proof.run import Extent, Run
from slicewise.proof.totals import Values
from slicewise.proof.trace import Trace
from slicewise.proof.whole import LOSS
from slicewise.rejection import Cause, Rejected
from slicewise.replay.surroundings import Surroundings
from slicewise.routes.accumulator import common_factor
from slicewise.routes.passes import Part, Sweep
from slicewise.routes.window_caller import WindowCaller, Windowing
from slicewise.state.randomness import RandomState
from slicewise.step.result import StepResult
from slicewise.step.step import Step
from slicewise.stopwatch import timed

_SLICE = -1  # names the start of a slice to the generators. Windows that are not scored have the numbers below it


class _Start(NamedTuple):
    """All that is kept of a window for its replay. One that is scored has a trace, at some position."""

    state: State
    surroundings: Surroundings
    run: Run | None = None
    position: int = -1


@dataclass
class WindowParts:
    """Runs each slice through its windows.

    Attributes:
        timeline: The batch.
        windowing: How it runs in windows.
        slices: The samples of each slice, with its windows.
        constraints: What a number of samples must keep to.
        initial: The state of all samples before their first window here.
        generators: Where each slice has found the generators that its windows repeat, by its samples.
        keeps_state: Whether `final` is wanted.
        first_window: How many windows of the batch have run before these.
        final: The state of all samples afterwards.
    """

    timeline: Timeline
    windowing: Windowing
    slices: Sequence[tuple[Indices, list[Window]]]
    constraints: SliceConstraints
    initial: State
    generators: dict[tuple[int, ...], RandomState] = field(default_factory=dict)
    keeps_state: bool = False
    first_window: int = 0
    final: State = field(init=False)
    extents: Sequence[Extent] = field(init=False)
    joiner: Joiner = field(init=False)

    def __post_init__(self) -> None:
        self._treatment, self._rules = self.windowing.treatment, self.windowing.rules
        self.joiner = Joiner([len(rows) for rows, _ in self.slices])
        self.extents = [
            Extent(len(window.rows), max(window.size - self.windowing.settings.overlap, 1), self.first_window + number)
            for _, windows in self.slices
            for number, window in enumerate(windows[-1:] if self._treatment.last else windows)
        ]

    def run(self, sweep: Sweep) -> None:
        """Make the calls."""
        if self._rules.reads_in_loop and sweep.proof.strict:
            raise Rejected(Cause.OUTPUTS_DIFFER, "Python reads a sum over the samples at each time step")
        sweep.proof.informs &= not self._rules.reads_in_loop
        self.final, replays = self.initial, self.windowing.settings.full and sweep.runs_backward
        sweep.effects.refuses_graphs = False  # such as that of a recurrent state
        order: list[Window] = []
        for _, windows in self.slices:
            order += [*windows, *reversed(windows[:-1])] if replays else windows
        with sweep.feed([partial(self._part, window) for window in order]) as next_part:
            for rows, windows in self.slices:
                caller = WindowCaller(sweep.step, self.windowing, rows, self.initial.take(rows, zeros=True))
                if len(windows) == 1 and self._treatment.last and any(len(own) > 1 for _, own in self.slices):
                    caller.state = self._as_in_longer_slices(caller.state)
                start = self._generators_of(sweep, tuple(rows))
                self._run_slice(sweep, caller, windows, next_part, replays and len(windows) > 1, start)
                if self.keeps_state:
                    self.final = self.final.put(rows, caller.state)
        sweep.proof.settle()
        if self._rules.reads_in_loop and sweep.proof.informs:  # this pass has shown that
            sweep.proof.run_again()

    def _as_in_longer_slices(self, state: State) -> State:
        """The last window has a state in slices with longer sequences. So one of short ones gets zeros."""
        example = self.windowing.example
        beyond = range(len(example.has), len(example.has) + len(state.has))
        return example.take(beyond, zeros=True) if state.nest is None and example.nest is not None else state

    def _generators_of(self, sweep: Sweep, rows: tuple[int, ...]) -> RandomState | None:
        """The generators as the first window of a slice finds them, if its other windows need them."""
        if not self.windowing.repeated:
            return None
        if not self.first_window:
            sweep.proof.generators.before(_SLICE)
            self.generators[rows] = RandomState(sweep.step.device)
        if rows not in self.generators:
            raise Rejected(Cause.MIXES_SAMPLES, "the step draws once for each sequence, and its slices have changed")
        return self.generators[rows]

    def _part(self, window: Window) -> Any:
        return self.timeline.take(window, self._treatment.lengths).batch

    def _run_slice(
        self,
        sweep: Sweep,
        caller: WindowCaller,
        windows: Sequence[Window],
        next_part: Callable[[], Any],
        replay: bool,
        first: RandomState | None,
    ) -> None:
        step, proof, starts = sweep.step, sweep.proof, list[_Start]()
        for number, window in enumerate(windows):
            last, scored = window is windows[-1], window is windows[-1] or not self._treatment.last
            if first:
                first.restore(self.windowing.repeated)
            proof.generators.before(self.extents[len(proof.runs)].window if scored else _SLICE - 1 - number)
            if replay:
                caller.state = caller.state.detached(differentiable=True)  # in all slices, whichever ends here
                earlier = starts[-1].surroundings if starts else None
                starts.append(_Start(caller.state, Surroundings(step.device, None, earlier)))
            if not scored:  # so it keeps no graph, and leaves no trace
                with torch.no_grad(), step.norms.silent(len(window.rows)), sweep.unrecorded():
                    caller.call(window, _arrived(step, next_part()))
            else:
                other = partial(self._other, step, window, caller.state_of(window).detached(), replay)
                # Batch norm that windows do not change sees the same in each of them, and counts it once.
                with (step.norms.slice if last and not self.first_window else step.norms.silent)(len(window.rows)):
                    run = sweep.forward(self._scored(caller, window, next_part()), other)
                    sweep.backward(run, len(proof.runs) - 1) if last or not replay else run.without_graph()
                caller.fill_ended_rows(window, run.leaves)
                if replay:
                    starts[-1] = starts[-1]._replace(run=run, position=len(proof.runs) - 1)
            caller.state = caller.state.detached()
            if scored:
                proof.certify()
        if replay:
            final, later = caller.state, starts.pop().state
            with sweep.effects.kept():
                for window in reversed(windows[:-1]):
                    later = self._replay(sweep, caller, window, next_part(), starts.pop(), later)
            caller.state = final

    def _scored(self, caller: WindowCaller, window: Window, batch: Any) -> Part:
        def call(trace: Trace, arrived: Any) -> StepResult:
            result = caller.call(window, arrived, trace)
            if len(self.extents) == 1 and torch.is_tensor(result.loss) and isinstance(trace.role(result.loss), Mixed):
                trace.assign(result.loss, None)  # the only loss need not be put together from sums
            return result

        return Part(batch, self.timeline.samples, call)

    def _other(self, step: Step, window: Window, state: State, differentiable: bool, size: int) -> Part:
        """A window of so many of this one's samples."""
        chosen = np.sort(np.arange(size) % len(window.rows))
        start = window.start if isinstance(window.start, int) else window.start[chosen]
        lengths = None if window.lengths is None else window.lengths[chosen]
        with users_code():
            taken = self._part(Window(np.array(window.rows)[chosen].tolist(), start, window.size, lengths))
        state = state.take(chosen.tolist(), zeros=True).detached(differentiable=differentiable)
        caller = WindowCaller(step, self.windowing, range(size), state)
        return self._scored(caller, Window(range(size), start, window.size, lengths), step.move(taken))

    def _replay(
        self, sweep: Sweep, caller: WindowCaller, window: Window, part: Any, start: _Start, later: State
    ) -> State:
        """Run a window again, and backward from its loss and from the gradient of the state that followed it."""
        seed = _seed_of_loss(sweep, start.run, start.position) if start.run and len(self.slices) == 1 else None
        traced = start.run if seed is None else None
        entering = caller.state = start.state.detached(differentiable=True)
        with (
            start.surroundings.reinstated(),
            sweep.step.norms.silent(len(window.rows)),
            nullcontext() if traced else sweep.unrecorded(),
        ):
            run, roots = None, []
            with timed("extra passes"):
                if traced:
                    run = sweep.replay(self._scored(caller, window, part), traced)
                else:
                    loss = caller.call(window, _arrived(sweep.step, part)).loss
                    roots = [] if seed is None or loss is None else [(loss, seed.to(loss).reshape(loss.shape))]
            pairs = zip(tree.tensors(caller.state.nest, True), tree.tensors(later.nest, True), strict=True)
            roots += [(made, used.grad) for made, used in pairs if made.requires_grad and used.grad is not None]
            sweep.backward(run, start.position, roots)
        caller.state = entering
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
