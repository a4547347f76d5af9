"""When a loader's batches are checked in windows, and what the checks have shown."""

import copy
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.timeline import Timeline, Treatment, Window
from slicewise.checks.windows import CHECKED_ROWS, WindowCheck
from slicewise.errors import SlicingError
from slicewise.layers.recurrent import Carrier, Hiddens, Layers, State
from slicewise.proof import signatures, tape
from slicewise.proof.run import Run
from slicewise.routes.passes import Done, Passes, result_of
from slicewise.routes.sizing import SliceSizer
from slicewise.routes.window_parts import WindowParts
from slicewise.settings import WindowSettings
from slicewise.step.result import StepResult
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step


class WindowChecks:
    """Checks the first batch, the first of unequal lengths, each longer one, and each that does something new.

    Attributes:
        carrier: Carries the step's state.
        treatment: How its batches are cut in time. Until one has had two steps, the end is taken to be scored.
        repeated: The generators that draw once for a whole sequence.
        example: A state that the step has produced.
        is_fresh: The batch that is running has been checked.
    """

    def __init__(self, settings: WindowSettings, sizer: SliceSizer | None, passes: Passes) -> None:
        self.carrier: Carrier = Hiddens()
        self.treatment = Treatment(last=True)
        self.repeated = frozenset[str]()
        self.example = State.empty(0)
        self._settings, self._sizer, self._passes, self._rules = settings, sizer, passes, passes.prover.time
        self._seen: set[Hashable] = set()  # what the step did in the batches that were checked
        self._longest = 0
        self._has_seen_padding = self.is_fresh = False

    def begin(self, step: Step, timeline: Timeline) -> None:
        """A batch has come. Raises `SlicingError` if windows would change its result."""
        if not step.function.takes_hiddens and isinstance(self.carrier, Hiddens):
            self.carrier = _layers_of(step)
        self.is_fresh = False
        # Without a gradient to go by, an evaluation shows more as the model learns.
        if self._is_first_padded(timeline) or not self._longest or (step.source.starts_epoch and not step.trains):
            self.check(step, timeline)
        elif (longest := timeline.longest(self.treatment.lengths)) > self._longest:
            try:
                self._check_of(step, timeline).check_length(self.treatment)
                self._longest = longest
            except SlicingError:  # another treatment may do
                self.check(step, timeline)

    def check(self, step: Step, timeline: Timeline) -> None:
        """Find the treatment under which windows give what one call gives, or raise `SlicingError`."""
        if timeline.length < self._settings.overlap + 2:  # one window, and nothing to compare it with
            return
        check = self._check_of(step, timeline)
        treatment = check.find_treatment(self.treatment if self._longest else None)
        check.check_length(treatment)
        if (treatment, check.repeated) != (self.treatment, self.repeated):
            self._seen.clear()
        self.treatment, self.repeated, self.example = treatment, check.repeated, check.example
        self._longest, self.is_fresh = max(self._longest, timeline.longest(treatment.lengths)), True

    def has_news(self, runs: Sequence[Run], generators: set[str]) -> bool:
        """Whether a batch must be checked and run again, after it has made these calls and drawn from these."""
        done = {*generators, *(thing for run in runs for thing in _doings(run))}
        if self.is_fresh:
            self._seen |= done
        return not done <= self._seen

    def _is_first_padded(self, timeline: Timeline) -> bool:
        if self._has_seen_padding:
            return False
        sources = timeline.sources() if self.treatment.lengths is None else [self.treatment.lengths]
        lengths = timeline.lengths(next(iter(sources), None))
        self._has_seen_padding = lengths is not None and int(lengths.min()) < timeline.length
        return self._has_seen_padding

    def _check_of(self, step: Step, timeline: Timeline) -> WindowCheck:
        room, size = (self._sizer.room, self._sizer.size) if self._sizer else (None, None)
        return WindowCheck(
            step,
            timeline,
            self._settings,
            self.carrier,
            self._rules,
            in_windows=partial(self._in_trial, step),
            limit=room.bytes if room and room.budget.cap and room.bytes is not None else math.inf,
            rows=max(2, min(CHECKED_ROWS, size or CHECKED_ROWS)),
            repeated=self.repeated,
            example=self.example,
        )

    def _in_trial(
        self,
        step: Step,
        timeline: Timeline,
        treatment: Treatment,
        windows: list[Window],
        repeated: frozenset[str],
        learns: bool,
    ) -> tuple[StepResult, list[Run]]:
        rows, passes = range(timeline.samples.count), copy.copy(self._passes)
        passes.always_counts = True
        step, settings = replace(step, gradients=step.gradients.in_trial()), replace(self._settings, full=True)
        state, slices = State.empty(len(rows)), [(rows, windows)]
        parts = WindowParts(
            timeline, treatment, slices, SliceConstraints(), self.carrier, state, settings, self._rules, repeated
        )

        def finish(done: Done) -> tuple[StepResult, list[Run]]:
            return result_of(done, parts.joiner), done.sweep.proof.runs

        return passes.run(step, Rollback(step), parts, finish, learns)


def _doings(run: Run) -> Iterator[Hashable]:
    """What a call did and reported, and which switches and weights were on: a check sees no term of weight 0."""
    yield from signatures.structure(run)
    yield from (path[:2] for path in run.leaves)
    steps = ((node.place, node.arguments) for node in run.tape.nodes if isinstance(node, tape.Step))
    entries = ((place, entry.arguments) for place, entry in zip(run.places, run.signature, strict=True))
    for place, arguments in (*steps, *entries):
        for position, value in enumerate(arguments):
            if type(value) in (float, bool) and value:
                yield place, position


def _layers_of(step: Step) -> Layers:
    """A step without `hiddens` has its state in torch's recurrent layers."""
    layers = Layers(step.module)
    if not layers.layers:
        raise SlicingError(
            "The module has none of torch's recurrent layers, so there is no state to carry between windows. "
            'Give the step an argument `hiddens`, and return `{"loss": ..., "hiddens": ...}`.'
        )
    return layers
