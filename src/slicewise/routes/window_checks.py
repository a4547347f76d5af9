"""The numerical check of windows. They change no value, so several must give what one call gives."""

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import nn

from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.timeline import Timeline, Treatment, Window
from slicewise.batch.tree import Path
from slicewise.checks import draws
from slicewise.checks.observation import Observation, checking, observe
from slicewise.errors import SlicingError
from slicewise.layers.recurrent import Hiddens, State
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.planning.planner import Planner
from slicewise.proof import signatures, tape
from slicewise.proof.places import Place
from slicewise.proof.run import Run
from slicewise.rejection import Cause, Rejected, Rejection, Restart
from slicewise.routes.passes import Done, Passes, result_of
from slicewise.routes.window_caller import WindowCaller, Windowing
from slicewise.routes.window_parts import WindowParts
from slicewise.state import graph
from slicewise.state.compare import close, tolerance
from slicewise.state.patch import patched
from slicewise.state.randomness import RandomState
from slicewise.state.trial import Trial
from slicewise.step.result import StepResult
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step

_MOST_SAMPLES = 4


class CheckSchedule:
    """Checks the first batch, the first of unequal lengths, each longer one, and each that does something new.

    Attributes:
        is_due: The batch that is running must be checked before its next attempt.
        is_fresh: It has been checked, as far as it is long enough for that.
    """

    def __init__(self, windowing: Windowing, passes: Passes, planner: Planner | None) -> None:
        self._windowing, self._passes, self._planner = windowing, passes, planner
        self._seen: set[Hashable] = set()  # what the step did in the batches that were checked
        self._longest = 0
        self._has_seen_padding = self._has_compared = self.is_due = self.is_fresh = False

    def begin(self, step: Step, timeline: Timeline) -> None:
        """A batch has come. Raises `SlicingError` if windows would change its result."""
        source = self._windowing.treatment.lengths
        self._has_compared = self.is_due = self.is_fresh = False
        is_first_padded = not self._has_seen_padding and _has_padding(timeline, source)
        self._has_seen_padding |= is_first_padded
        # Without a gradient to go by, an evaluation shows more as the model learns.
        if (
            is_first_padded
            or timeline.longest(source) > self._longest
            or (step.source.starts_epoch and not step.trains)
        ):
            self.check(step, timeline)

    def check(self, step: Step, timeline: Timeline) -> None:
        """Find the treatment under which windows give what one call gives, or raise `SlicingError`."""
        windowing, self.is_due, self.is_fresh = self._windowing, False, True
        if timeline.length < windowing.settings.overlap + 2:  # one window, and nothing to compare it with
            return
        before = windowing.treatment, windowing.repeated
        room, size = (self._planner.room, self._planner.size) if self._planner else (None, None)
        limit = room.bytes if room and room.cap and room.bytes is not None else math.inf
        samples = max(2, min(_MOST_SAMPLES, size or _MOST_SAMPLES))  # two at least, so that lengths can differ
        try:
            _Check(step, timeline, windowing, self._passes, limit).run(samples, tries_known=self._longest > 0)
        except Rejected as rejected:
            raise _refusal(step, rejected.rejection) from rejected.rejection.error
        if (windowing.treatment, windowing.repeated) != before:
            self._seen.clear()
        self._longest, self._has_compared = max(self._longest, timeline.longest(windowing.treatment.lengths)), True

    def review(self, runs: Sequence[Run], generators: set[str], windows: int) -> None:
        """The batch has made these calls and drawn from these generators. Raises `Restart` if no check has met that."""
        done = chain(generators, *map(_doings, runs))
        if self._has_compared:
            self._seen.update(done)
        elif windows > 1 and not self._seen.issuperset(done):
            raise self.restart()

    def restart(self) -> Restart:
        """The signal to check the batch, and then run it again."""
        self.is_due = True
        return Restart("the step does something that has not been checked in windows")


@dataclass
class _Check:
    """Tries treatments on a few samples and at most one window's worth of steps, and then on whole sequences.

    It leaves what it finds in `windowing`. A trial may take `limit` bytes.
    """

    step: Step
    timeline: Timeline
    windowing: Windowing
    passes: Passes
    limit: float

    def run(self, samples: int, tries_known: bool) -> None:
        """Raises `Rejected` if windows change the result."""
        windowing, rules, count = self.windowing, self.passes.prover.time, self.timeline.samples.count
        treatments = list(dict.fromkeys([windowing.treatment] * tries_known + self._treatments()))
        if not self._fits(partial(self._search, treatments, samples)):
            # One sample trains within the cap, and a check of two needs little more.
            replace(self, limit=math.inf)._search(treatments, 2)
        if windowing.settings.each_updates and self.step.learns:
            self._check_updates()
        # One window's worth of steps does not show a crop, a stride or a horizon that is longer than a window.
        self._compare_long(self._spread(2), learns_sums=False)
        for first in range(0, count, 2):
            if rules.doubts <= rules.means.keys():
                break
            self._compare_long([first, (first + 1) % count], learns_sums=True)
        for key in rules.doubts:  # it is zero in a trial, as the distance between two passes with dropout is
            rules.means.setdefault(key, False)
        rules.doubts.clear()

    def _treatments(self) -> list[Treatment]:
        asked, packed = self.windowing.settings.loss if self.step.trains else None, self.timeline.is_packed()
        return [
            Treatment(last, source, drop)
            for source in [*self.timeline.sources(), *([] if packed else [None])]
            for last in ((True, False) if asked is None else (asked == "last",))
            for drop in ((True,) if packed else (False,) if last or source is None else (False, True))
        ]

    def _search(self, treatments: list[Treatment], samples: int) -> None:
        """Stop at the first treatment under which two windows give what one call gives."""
        rules, failures = self.passes.prover.time, list[tuple[bool, Rejection]]()
        for autocast in (False, True) if torch.is_autocast_enabled(self.step.device.type) else (False,):
            failures = []
            for treatment in treatments:
                self.windowing.treatment, means = treatment, dict(rules.means)
                try:
                    return self._compare_short(samples, autocast)
                except Rejected as rejected:
                    rules.means, failure = means, rejected.rejection.without_traceback()
                    # That the step wants another treatment says nothing about whether it can run in windows.
                    is_merely_wrong = failure.cause is Cause.USES_PADDING or (treatment.last and not failure.error)
                    failures.append((is_merely_wrong, failure))
            if failures[-1][1].cause is not Cause.STEP_ERROR:  # inputs in half precision would need autocast
                break
        telling = min(failures, key=lambda failure: failure[0])[1]
        raise Rejected(telling.cause, telling.detail, error=telling.error)

    def _compare_short(self, samples: int, autocast: bool) -> None:
        windowing, treatment, settings = self.windowing, self.windowing.treatment, self.windowing.settings
        size = min(self.timeline.length, max(settings.steps, 3) + settings.overlap)
        short = self._condensed(self._spread(samples), size)
        with checking(self.step, autocast, self.limit) as running:
            bound, caller = tolerance(self.step.module, self.step.device), self._caller(samples)
            whole = observe(self.step, running, partial(self._call, caller, short))
            windowing.example = caller.state.detached()
            self._learn_axes(running, short)
            if (
                treatment.lengths is not None
                and not short.is_packed()
                and not self._uses(running, short, treatment.lengths)
            ):
                raise Rejected(Cause.USES_PADDING, "the step does not use the lengths")
        windowing.repeated = self._repeated_draws(short)
        steps = self._first_of_two(short.longest(treatment.lengths) if treatment.last or treatment.drop else size)
        with checking(self.step, autocast, self.limit) as running:
            parts = self._observe_windows(running, short, max(steps, 1), learns=True, learns_sums=True)
        if differing := whole.difference(parts, bound):
            raise Rejected(Cause.OUTPUTS_DIFFER, f"the windows do not give {differing} of the whole sequence")

    def _compare_long(self, rows: list[int], learns_sums: bool) -> None:
        """Compare some whole sequences without a graph, or as much of them as fits."""
        settings, rules, size = self.windowing.settings, self.passes.prover.time, self.timeline.length

        def compare(learns_sums: bool) -> None:
            long, doubts = self._condensed(rows, size), set(rules.doubts)
            with checking(self.step, True, self.limit) as running:
                bound = tolerance(self.step.module, self.step.device)
                with torch.no_grad():
                    whole = observe(self.step, running, partial(self._call, self._caller(len(rows)), long))
                parts = self._observe_windows(running, long, settings.steps, False, learns_sums)
            if not learns_sums and rules.doubts - doubts:
                compare(learns_sums=True)
            elif differing := whole.difference(parts, bound, near=bound / 10 if bound < 0.01 else bound):
                raise Rejected(Cause.OUTPUTS_DIFFER, f"{differing} depends on where in the sequence a step lies")

        while size > settings.steps + settings.overlap and not self._fits(partial(compare, learns_sums)):
            size //= 2

    def _check_updates(self) -> None:
        """What a window does to the module lasts if an update follows it. So doing that again must change nothing."""
        settings, treatment = self.windowing.settings, self.windowing.treatment
        if treatment.last:
            raise SlicingError(
                'Only the end of a sequence is scored, so `update="window"` has nothing to update by. Remove it.'
            )
        short, seen = self._condensed(self._spread(2), min(self.timeline.length, settings.steps + settings.overlap)), []
        with checking(self.step, True) as running:
            before = self.step.snapshot()
            for _ in range(2):
                running.generators.restore()
                self._trace(short)
                seen.append(before.new_values())
            joined = tuple(f"{name}." for name in (*before.lists(), *before.metrics()))  # they wait for the last window
        for name, value in seen[1].items():
            if not f"{name}.".startswith(joined) and not close(seen[0].get(name), value, 1e-6):
                raise SlicingError(
                    f'The step changes `{name}`, and with `update="window"` it would do so once for each window. '
                    "Make that change in `on_train_batch_end`, or count by `self.global_step`."
                )

    def _fits(self, attempt: Callable[[], None]) -> bool:
        try:
            attempt()
            return True
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        release(self.step.device)
        return False

    def _uses(self, running: Trial, short: Timeline, source: Path) -> bool:
        """Whether the step's result depends on a leaf that looks like lengths."""
        twice = short.condensed([0, 0], short.length, source, short.length - 1)
        lengths = (np.array([short.length, second]) for second in (short.length, 1 + self.windowing.settings.overlap))
        calls = (partial(self._call, self._caller(2), twice.with_lengths(source, one)) for one in lengths)
        first, second = (observe(self.step, running, call) for call in calls)
        return first.difference(second, 1e-9) is not None

    def _learn_axes(self, running: Trial, short: Timeline) -> None:
        """One more sample shows where the state that the step returns has its samples."""
        carrier, source = self.windowing.carrier, self.windowing.treatment.lengths
        if isinstance(carrier, Hiddens):
            rows, lengths = sorted([*range(short.samples.count), 0]), short.lengths(source)
            caller, window = (
                self._caller(len(rows)),
                Window(rows, 0, short.length, None if lengths is None else lengths[rows]),
            )
            with torch.no_grad():
                caller.call(window, self.step.send(short.take(window, source).batch))
            carrier.learn(self.windowing.example.nest, caller.state.nest)
            running.rewind()

    def _repeated_draws(self, short: Timeline) -> frozenset[str]:
        treatment = self.windowing.treatment

        def drawn(part: Timeline) -> draws.Drawn:
            with checking(self.step, True, self.limit, chance=True) as running:
                return draws.Drawn(self._trace(part).draws, running.generators, RandomState(self.step.device))

        longer = drawn(short)
        if not longer.start.moved(longer.end):
            return frozenset()
        size = self._first_of_two(short.length) + self.windowing.settings.overlap
        shorter = drawn(short.condensed(range(short.samples.count), size, treatment.lengths, size))
        keeps_rows = not treatment.drop and not (treatment.last and treatment.lengths is not None)
        return draws.repeated(shorter, longer, keeps_rows, partial(self._matter, short))

    def _matter(self, short: Timeline, places: set[Place]) -> bool:
        """Whether some draws have an effect in a window in the middle. Those of an initial state have none."""
        seen, caller = [], self._caller(short.samples.count)
        with checking(self.step, True, self.limit) as running, torch.no_grad():
            self._call(caller, short)
            state = caller.state
            for value in (0, 1):
                caller.state = state
                with draws.Filled(places, value):
                    found = observe(self.step, running, partial(self._call, caller, short)).values
                seen.append((caller.state.nest, None if self.windowing.treatment.last else found))
        return not close(seen[0], seen[1], 1e-6)

    # Batches and calls

    def _spread(self, count: int) -> list[int]:
        """So many samples, from the longest to the shortest."""
        lengths = self.timeline.lengths(_likely_source(self.timeline, self.windowing.treatment.lengths))
        order = np.arange(self.timeline.samples.count) if lengths is None else np.argsort(-lengths, kind="stable")
        return [int(order[round(position)]) for position in np.linspace(0, len(order) - 1, count)]

    def _condensed(self, rows: list[int], size: int) -> Timeline:
        """Some samples in so many steps. The shortest of them ends in the first of two windows.

        What may be lengths is made to fit, or lengths beyond the end would hide that the step uses them.
        """
        source = self.windowing.treatment.lengths
        early = self.windowing.settings.overlap + (self._first_of_two(size) + 1) // 2
        return self.timeline.condensed(rows, size, _likely_source(self.timeline, source), early, source is None)

    def _first_of_two(self, size: int) -> int:
        """The steps that cut a sequence into two windows of unequal length."""
        scored = size - self.windowing.settings.overlap
        return min(scored * 3 // 5 + 1, scored - 1)

    def _observe_windows(
        self, running: Trial, timeline: Timeline, steps: int, learns: bool, learns_sums: bool
    ) -> Observation:
        """With `learns_sums`, the sums of the windows are compared with those in the trace of one call."""
        settings, treatment = self.windowing.settings, self.windowing.treatment
        windows = timeline.windows(range(timeline.samples.count), steps, settings.overlap, treatment)
        reference = self._trace(timeline) if learns_sums and not treatment.last else None
        with patched(self.passes.prover.time, "reference", reference):
            return observe(self.step, running, lambda: self._in_windows(timeline, windows, learns)[0], backward=False)

    def _trace(self, timeline: Timeline) -> Run:
        """The trace of one call on all steps."""
        with graph.nothing_saved():
            return self._in_windows(timeline, [_all_of(timeline, self.windowing.treatment.lengths)], False)[1][0]

    def _in_windows(self, timeline: Timeline, windows: list[Window], learns: bool) -> tuple[StepResult, list[Run]]:
        """Run a batch as training would, with the full gradient if it `learns`."""
        rows, passes = range(timeline.samples.count), copy.copy(self.passes)
        passes.always_counts = True
        step = replace(self.step, gradients=self.step.gradients.in_trial())
        windowing = replace(self.windowing, settings=replace(self.windowing.settings, full=True))
        parts = WindowParts(timeline, windowing, [(rows, windows)], SliceConstraints(), State.empty(len(rows)))

        def finish(done: Done) -> tuple[StepResult, list[Run]]:
            return result_of(done, parts.joiner), done.sweep.proof.runs

        return passes.run(step, Rollback(step), parts, finish, learns)

    def _call(self, caller: WindowCaller, timeline: Timeline) -> StepResult:
        return caller.call(_all_of(timeline, None), self.step.send(timeline.samples.batch))

    def _caller(self, count: int) -> WindowCaller:
        return WindowCaller(self.step, self.windowing, range(count), State.empty(count))


def _all_of(timeline: Timeline, source: Path | None) -> Window:
    return Window(range(timeline.samples.count), 0, timeline.length, timeline.lengths(source))


def _likely_source(timeline: Timeline, known: Path | None) -> Path | None:
    """The leaf that gives the lengths of the sequences, or else the first that could."""
    return next(iter(timeline.sources()), None) if known is None else known


def _has_padding(timeline: Timeline, source: Path | None) -> bool:
    lengths = timeline.lengths(_likely_source(timeline, source))
    return lengths is not None and int(lengths.min()) < timeline.length


def _doings(run: Run) -> Iterator[Hashable]:
    """What a call did and reported, and which switches and weights were on: a check sees no term of weight 0."""
    yield from signatures.structure(run)
    yield from (path[:2] for path in run.leaves)
    steps = ((node.place, node.arguments) for node in run.tape.nodes if isinstance(node, tape.Derived))
    entries = ((place, entry.arguments) for place, entry in zip(run.places, run.signature, strict=True))
    for place, arguments in (*steps, *entries):
        for position, value in enumerate(arguments):
            if type(value) in (float, bool) and value:
                yield place, position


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
