"""Finds out how a step's batches can be cut in time. Windows change no value, so several must give what one does."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from slicewise.batch.timeline import Timeline, Treatment, Window
from slicewise.batch.tree import Path
from slicewise.checks import draws
from slicewise.checks.observation import Observation, checking, observe
from slicewise.errors import SlicingError
from slicewise.layers.recurrent import Carrier, Hiddens, State
from slicewise.memory.oom import is_out_of_memory, release, retry_smaller
from slicewise.proof.places import Place
from slicewise.proof.run import Run
from slicewise.proof.totals import TimeRules
from slicewise.rejection import Cause, Rejected, Rejection
from slicewise.settings import WindowSettings
from slicewise.state import graph
from slicewise.state.compare import close, tolerance
from slicewise.state.patch import patched
from slicewise.state.randomness import RandomState
from slicewise.state.trial import Trial
from slicewise.step.result import StepResult
from slicewise.step.step import Step
from slicewise.step.walk import Walk

InWindows = Callable[[Timeline, Treatment, list[Window], frozenset[str], bool], tuple[StepResult, list[Run]]]
"""Runs a batch in some windows as training would: with some generators repeated, and perhaps with the full gradient.

Also gives the traces.
"""

CHECKED_ROWS = 4


class _WrongTreatment(Rejected):
    """The step wants another treatment. That says nothing about whether it can run in windows."""


@dataclass
class WindowCheck:
    """Tries treatments on a few samples and at most one window's worth of steps, and then on whole sequences.

    Attributes:
        step: The step.
        timeline: The batch.
        settings: What the user asked.
        carrier: Carries the state.
        rules: Takes what the windows show.
        in_windows: Runs them.
        limit: The bytes that a trial may take.
        rows: How many samples to use; two at least, so that lengths can differ.
        repeated: The generators that draw once for a whole sequence.
        example: A state that the step has produced.
    """

    step: Step
    timeline: Timeline
    settings: WindowSettings
    carrier: Carrier
    rules: TimeRules
    in_windows: InWindows
    limit: float
    rows: int
    repeated: frozenset[str]
    example: State

    def find_treatment(self, known: Treatment | None) -> Treatment:
        """The first treatment under which two windows give what one call gives, trying the `known` one first.

        Raises:
            SlicingError: There is none.
        """

        def shrink(_: Exception) -> bool:
            if self.rows == 2 and self.limit == math.inf:
                return False
            if self.rows == 2:  # one sample trains within the cap, and a check of two needs little more
                self.limit = math.inf
            self.rows = max(2, self.rows // 2)
            return True

        try:
            treatment = retry_smaller(partial(self._search, known), shrink, self.step.device)
        except Rejected as rejected:
            raise _refusal(self.step, rejected.rejection) from rejected.rejection.error
        if self.settings.each_updates and self.step.learns:
            self._check_updates(treatment)
        return treatment

    def check_length(self, treatment: Treatment) -> None:
        """Compare the values of two whole sequences, and of as many more as it takes to see each sum that is in doubt.

        One window's worth of steps does not show a crop, a stride or a horizon that is longer than a window.

        Raises:
            SlicingError: Windows change them.
        """
        rules, count = self.rules, self.timeline.samples.count
        try:
            self._compare_long(treatment, self._spread(treatment, 2), learns_sums=False)
            for first in range(0, count, 2):
                if rules.doubts <= rules.means.keys():
                    break
                self._compare_long(treatment, [first, (first + 1) % count], learns_sums=True)
        except Rejected as rejected:
            raise _refusal(self.step, rejected.rejection) from rejected.rejection.error
        for key in rules.doubts:  # it is zero in a trial, as the distance between two passes with dropout is
            rules.means.setdefault(key, False)
        rules.doubts.clear()

    # Short sequences

    def _search(self, known: Treatment | None) -> Treatment:
        failures: list[tuple[bool, Rejection]] = []  # for each treatment: whether it was merely the wrong one, and why
        for autocast in (False, True) if torch.is_autocast_enabled(self.step.device.type) else (False,):
            failures = []
            for treatment in dict.fromkeys([*([known] if known else []), *self._treatments()]):
                before = dict(self.rules.means)
                try:
                    self._try(treatment, autocast)
                    return treatment
                except Rejected as rejected:
                    self.rules.means = before
                    failures.append((isinstance(rejected, _WrongTreatment), rejected.rejection.without_traceback()))
            if failures[-1][1].cause is not Cause.STEP_ERROR:  # inputs in half precision would need autocast
                break
        telling = min(failures, key=lambda failure: failure[0])[1]
        raise Rejected(telling.cause, telling.detail, error=telling.error)

    def _treatments(self) -> Iterator[Treatment]:
        asked = self.settings.loss if self.step.trains else None
        packed = self.timeline.is_packed()
        for source in [*self.timeline.sources(), *([] if packed else [None])]:
            for last in (True, False) if asked is None else (asked == "last",):
                for drop in (True,) if packed else (False,) if last or source is None else (False, True):
                    yield Treatment(last, source, drop)

    def _try(self, treatment: Treatment, autocast: bool) -> None:
        source, rows = treatment.lengths, self._spread(treatment, self.rows)
        size = min(self.timeline.length, max(self.settings.steps, 3) + self.settings.overlap)
        short = self._condensed(treatment, rows, size)
        steps = self._first_of_two(short.longest(source) if treatment.last or treatment.drop else size)
        windows = short.windows(range(len(rows)), max(steps, 1), self.settings.overlap, treatment)
        with checking(self.step, autocast, self.limit) as running:
            bound, whole = tolerance(self.step.module, self.step.device), self._whole(running, short)
            if isinstance(self.carrier, Hiddens):
                self._learn_axes(running, short, source, self.carrier)
            if source is not None and not short.is_packed() and not self._uses(running, short, source):
                raise _WrongTreatment(Cause.OUTPUTS_DIFFER, "the step does not use the lengths")
        failure = _WrongTreatment if treatment.last else Rejected
        try:
            self.repeated = self._repeated_draws(short, treatment)
            with checking(self.step, autocast, self.limit) as running, self._with_reference(running, short, treatment):
                call = partial(self.in_windows, short, treatment, windows, self.repeated, True)
                parts = observe(self.step, running, lambda: call()[0], backward=False)
        except Rejected as rejected:
            found = rejected.rejection
            raise (Rejected if found.error else failure)(found.cause, found.detail, found.error) from None
        if differing := whole.difference(parts, bound):
            raise failure(Cause.OUTPUTS_DIFFER, f"the windows do not give {differing} of the whole sequence")

    def _whole(self, running: Trial, short: Timeline) -> Observation:
        walk = self._walk(short.samples.count)
        seen = observe(self.step, running, partial(self._call, walk, short))
        self.example = walk.state.detached()
        return seen

    def _uses(self, running: Trial, short: Timeline, source: Path) -> bool:
        """Whether the step's result depends on a leaf that looks like lengths."""
        twice, example = short.condensed([0, 0], short.length, source, short.length - 1), self.example
        lengths = (np.array([short.length, second]) for second in (short.length, 1 + self.settings.overlap))
        first, second = (self._whole(running, twice.with_lengths(source, one)) for one in lengths)
        self.example = example
        return first.difference(second, 1e-9) is not None

    def _learn_axes(self, running: Trial, short: Timeline, source: Path | None, carrier: Hiddens) -> None:
        rows, lengths = sorted([*range(short.samples.count), 0]), short.lengths(source)
        walk = self._walk(len(rows))
        window = Window(rows, 0, short.length, None if lengths is None else lengths[rows])
        with torch.no_grad():
            walk.call(window, self.step.send(short.take(window, source).batch))
        carrier.learn(self.example.nest, walk.state.nest)
        running.rewind()

    def _check_updates(self, treatment: Treatment) -> None:
        """What a window does to the module lasts if an update follows it. So doing that again must change nothing."""
        if treatment.last:
            raise SlicingError(
                'Only the end of a sequence is scored, so `update="window"` has nothing to update by. Remove it.'
            )
        size = min(self.timeline.length, self.settings.steps + self.settings.overlap)
        short, seen = self._condensed(treatment, self._spread(treatment, 2), size), []
        with checking(self.step, True) as running:
            before = self.step.snapshot()
            for _ in range(2):
                running.generators.restore()
                self.in_windows(short, treatment, [_all_of(short, treatment)], self.repeated, False)
                seen.append(before.new_values())
            joined = (*before.lists(), *before.metrics())  # these wait for the last window
        for name, value in seen[1].items():
            if not any(f"{name}.".startswith(f"{own}.") for own in joined) and not close(
                seen[0].get(name), value, 1e-6
            ):
                raise SlicingError(
                    f'The step changes `{name}`, and with `update="window"` it would do so once for each window. '
                    "Make that change in `on_train_batch_end`, or count by `self.global_step`."
                )

    # Random numbers

    def _repeated_draws(self, short: Timeline, treatment: Treatment) -> frozenset[str]:
        def drawn(part: Timeline) -> draws.Drawn:
            with checking(self.step, True, self.limit, chance=True) as running:
                run = self._trace(part, treatment)
                return draws.Drawn(run.draws, running.generators, RandomState(self.step.device))

        longer = drawn(short)
        if not longer.start.moved(longer.end):
            return frozenset()
        size = self._first_of_two(short.length) + self.settings.overlap
        shorter = drawn(short.condensed(range(short.samples.count), size, treatment.lengths, size))
        keeps_rows = not treatment.drop and not (treatment.last and treatment.lengths is not None)
        return draws.repeated(shorter, longer, keeps_rows, partial(self._matter, short, treatment))

    def _matter(self, short: Timeline, treatment: Treatment, places: set[Place]) -> bool:
        """Whether some draws have an effect in a window in the middle. Those of an initial state have none."""
        seen, walk = [], self._walk(short.samples.count)
        with checking(self.step, True, self.limit) as running, torch.no_grad():
            self._call(walk, short)
            state = walk.state
            for value in (0, 1):
                walk.state = state
                with draws.Filled(places, value):
                    found = observe(self.step, running, partial(self._call, walk, short)).values
                seen.append((walk.state.nest, None if treatment.last else found))
        return not close(seen[0], seen[1], 1e-6)

    # Whole sequences

    def _compare_long(self, treatment: Treatment, rows: list[int], learns_sums: bool) -> None:
        """Compare some whole sequences without a graph, or as much of them as fits."""
        size = self.timeline.length
        while size > self.settings.steps + self.settings.overlap:
            try:
                return self._compare_values(self._condensed(treatment, rows, size), treatment, learns_sums)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            size //= 2
            release(self.step.device)

    def _compare_values(self, long: Timeline, treatment: Treatment, learns_sums: bool) -> None:
        count, doubts = long.samples.count, set(self.rules.doubts)
        windows = long.windows(range(count), self.settings.steps, self.settings.overlap, treatment)
        call = partial(self.in_windows, long, treatment, windows, self.repeated, False)
        with checking(self.step, True, self.limit) as running:
            bound = tolerance(self.step.module, self.step.device)
            with torch.no_grad():
                whole = observe(self.step, running, partial(self._call, self._walk(count), long), backward=False)
            try:
                with self._with_reference(running, long, treatment if learns_sums else None):
                    parts = observe(self.step, running, lambda: call()[0], backward=False)
            except Rejected as rejected:
                found = rejected.rejection
                raise Rejected(found.cause, f"on a longer sequence, {found.detail}", found.error) from None
        if not learns_sums and self.rules.doubts - doubts:
            return self._compare_values(long, treatment, learns_sums=True)
        if differing := whole.difference(parts, bound, near=bound / 10 if bound < 0.01 else bound):
            raise Rejected(Cause.OUTPUTS_DIFFER, f"{differing} depends on where in the sequence a step lies")

    # Batches and calls

    def _source(self, treatment: Treatment) -> Path | None:
        """What may be lengths is made to fit a condensed batch, even if the treatment leaves that leaf alone.

        Lengths beyond the end would hide that the step uses them.
        """
        return next(iter(self.timeline.sources()), None) if treatment.lengths is None else treatment.lengths

    def _spread(self, treatment: Treatment, count: int) -> list[int]:
        """So many samples, from the longest to the shortest."""
        lengths, samples = self.timeline.lengths(self._source(treatment)), self.timeline.samples.count
        order = np.arange(samples) if lengths is None else np.argsort(-lengths, kind="stable")
        return [int(order[round(position)]) for position in np.linspace(0, samples - 1, count)]

    def _condensed(self, treatment: Treatment, rows: list[int], size: int) -> Timeline:
        """Some samples in so many steps. The shortest of them ends in the first of two windows."""
        early = self.settings.overlap + (self._first_of_two(size) + 1) // 2
        return self.timeline.condensed(rows, size, self._source(treatment), early, treatment.lengths is None)

    def _first_of_two(self, size: int) -> int:
        """The steps that cut a sequence into two windows of unequal length."""
        scored = size - self.settings.overlap
        return min(scored * 3 // 5 + 1, scored - 1)

    def _with_reference(
        self, running: Trial, timeline: Timeline, treatment: Treatment | None
    ) -> AbstractContextManager[object]:
        """A block in which the sums of windows are compared with those of one call, if each window has some."""
        reference = self._trace(timeline, treatment) if treatment and not treatment.last else None
        running.rewind()
        return patched(self.rules, "reference", reference)

    def _trace(self, timeline: Timeline, treatment: Treatment) -> Run:
        """The trace of one call on all steps."""
        with graph.nothing_saved():
            return self.in_windows(timeline, treatment, [_all_of(timeline, treatment)], frozenset(), False)[1][0]

    def _call(self, walk: Walk, timeline: Timeline) -> StepResult:
        return walk.call(_all_of(timeline, Treatment()), self.step.send(timeline.samples.batch))

    def _walk(self, count: int) -> Walk:
        return Walk(self.step, self.carrier, range(count), State.empty(count), self.settings.time_dim == 0)


def _all_of(timeline: Timeline, treatment: Treatment) -> Window:
    return Window(range(timeline.samples.count), 0, timeline.length, timeline.lengths(treatment.lengths))


def _refusal(step: Step, rejection: Rejection) -> SlicingError:
    """Say why windows would change the result, naming the layers that commonly look across time."""
    if rejection.cause is Cause.STEP_ERROR:
        return SlicingError(
            f"The step cannot run in windows: {rejection.detail}. It must take any number of samples and of time "
            "steps, so read both off the batch. If it keeps its state on `self` from batch to batch, drop that and "
            "use `carry=True`. One that shifts its own targets needs `overlap=1`. Check `time_dim` too, or carry the "
            "state through a `hiddens` argument."
        )
    if isinstance(rejection.error, draws.CannotRepeat):
        return SlicingError(f"Windows would change this step's result: {rejection.detail}. {rejection.error}")
    suspects = [
        f"`{name}` ({'bidirectional ' * bool(getattr(layer, 'bidirectional', False))}{type(layer).__name__})"
        for name, layer in step.module.named_modules()
        if getattr(layer, "bidirectional", False)
        or isinstance(layer, nn.MultiheadAttention | nn.modules.conv._ConvNd)
        or "Attention" in type(layer).__name__
        or name in step.norms.active()
    ]
    return SlicingError(
        f"Windows would change this step's result: {rejection.detail}. Something looks across time without carried "
        "state: attention, a convolution, batch norm, pooling or a shift over time, or a recurrent layer that is "
        f"called for two sequences{'; here perhaps ' + ', '.join(suspects[:3]) if suspects else ''}. Carry what it "
        'needs through a `hiddens` argument of the step, returned as `{"loss": ..., "hiddens": ...}`. A step that '
        "shifts its own targets needs `overlap=1`. A log must follow from sums or means over the steps: compute it "
        "with tensors, or with a metric. Check `time_dim` too."
    )
