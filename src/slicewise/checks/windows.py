"""Finds out how a step's batches can be cut in time. Windows change no value, so several must give what one does."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from slicewise.batch.timeline import Timeline, Treatment, Window
from slicewise.batch.tree import Path
from slicewise.checks.observation import Observation, checking, observe
from slicewise.errors import SlicingError
from slicewise.layers.recurrent import Carrier, Hiddens, State
from slicewise.memory.oom import is_out_of_memory, release, retry_smaller
from slicewise.proof.run import Run
from slicewise.proof.totals import TimeRules
from slicewise.rejection import Cause, Rejected, Rejection
from slicewise.settings import WindowSettings
from slicewise.state.compare import close, tolerance
from slicewise.state.randomness import RandomState
from slicewise.state.trial import Trial
from slicewise.step.result import StepResult
from slicewise.step.step import Step
from slicewise.step.walk import Walk

InWindows = Callable[[Timeline, Treatment, list[Window], bool], tuple[StepResult, list[Run]]]
"""Runs a batch in some windows as training would, perhaps with the full gradient. Also gives the traces."""

_CHECKED_ROWS = 4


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
        example: A state that the step has produced.
    """

    step: Step
    timeline: Timeline
    settings: WindowSettings
    carrier: Carrier
    rules: TimeRules
    in_windows: InWindows
    limit: float
    rows: int = _CHECKED_ROWS
    example: Any = None

    def run(self, known: Treatment | None) -> Treatment:
        """The first treatment under which windows give what one call gives, trying the `known` one first.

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
            self._find_repeated_draws(treatment)
            if self.step.learns:
                self._check_length(treatment)
        except Rejected as rejected:
            raise _refusal(self.step, rejected.rejection) from rejected.rejection.error
        return treatment

    def _search(self, known: Treatment | None) -> Treatment:
        failures: list[tuple[bool, Rejection]] = []  # for each treatment: whether it was merely the wrong one, and why
        for autocast in (False, True) if torch.is_autocast_enabled(self.step.device.type) else (False,):
            failures = []
            for treatment in dict.fromkeys([*([known] if known else []), *self._treatments()]):
                for averages in (self.rules.averages, not self.rules.averages):
                    self.rules.averages = averages
                    with checking(self.step, autocast, self.limit) as running:
                        try:
                            self._try(running, treatment)
                            return treatment
                        except Rejected as rejected:
                            failures.append(
                                (isinstance(rejected, _WrongTreatment), rejected.rejection.without_traceback())
                            )
                    if not self.rules.loops:
                        break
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

    def _short(self, treatment: Treatment, size: int | None = None) -> tuple[Timeline, int]:
        """A condensed batch with the longest and the shortest sample, and the steps that make two windows of it.

        What may be lengths is made to fit it even if the treatment leaves that leaf alone: lengths beyond the
        end would hide that the step uses them.
        """
        overlap, count = self.settings.overlap, self.timeline.samples.count
        size = size or min(self.timeline.length, max(self.settings.steps, 3) + overlap)
        steps = min((size - overlap) * 3 // 5 + 1, size - overlap - 1)  # the two are of unequal length
        source = next(iter(self.timeline.sources()), None) if treatment.lengths is None else treatment.lengths
        lengths = self.timeline.lengths(source)
        order = np.arange(count) if lengths is None else np.argsort(-lengths, kind="stable")
        rows = order[np.linspace(0, count - 1, self.rows).round().astype(int)].tolist()
        return self.timeline.condensed(rows, size, source, overlap + (steps + 1) // 2, treatment.lengths is None), steps

    def _try(self, running: Trial, treatment: Treatment) -> None:
        source, bound = treatment.lengths, tolerance(self.step.module, self.step.device)
        short, steps = self._short(treatment)
        whole = self._whole(running, short)
        if isinstance(self.carrier, Hiddens):
            self._learn_axes(running, short, source, self.carrier)
        if source is not None and not short.is_packed() and not self._uses(running, short, source):
            raise _WrongTreatment(Cause.OUTPUTS_DIFFER, "the step does not use the lengths")
        windows = short.windows(range(short.samples.count), steps, self.settings.overlap, treatment)
        failure = _WrongTreatment if treatment.last else Rejected
        try:
            parts = observe(self.step, running, lambda: self.in_windows(short, treatment, windows, True)[0], False)
        except Rejected as rejected:
            found = rejected.rejection
            raise (Rejected if found.error else failure)(found.cause, found.detail, found.error) from None
        if differing := whole.difference(parts, bound):
            raise failure(Cause.OUTPUTS_DIFFER, f"the windows do not give {differing} of the whole sequence")

    def _whole(self, running: Trial, short: Timeline) -> Observation:
        rows = range(short.samples.count)
        walk = self._walk(len(rows))
        seen = observe(
            self.step, running, lambda: walk.call(Window(rows, 0, short.length), self.step.send(short.samples.batch))
        )
        self.example = walk.state.detached().nest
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
        carrier.learn(self.example, walk.state.nest)
        running.rewind()

    def _find_repeated_draws(self, treatment: Treatment) -> None:
        """A draw that is as large for any length, as that of mixup, must be the same in every window."""
        short, steps = self._short(treatment)
        self.rules.repeated.clear()
        ends, runs = [], []
        for size in (steps + self.settings.overlap, short.length):
            part = short.condensed(range(short.samples.count), size, treatment.lengths, size)
            rows = range(part.samples.count)
            with self.step.trial() as running:
                runs += self.in_windows(
                    part, treatment, [Window(rows, 0, size, part.lengths(treatment.lengths))], False
                )[1]
                ends.append(RandomState(self.step.device))
        self.rules.repeated |= (running.generators.moved(ends[0]) - ends[0].moved(ends[1])) & {"python", "numpy"}
        counts = [Counter[Any]() for _ in runs]
        for run, found in zip(runs, counts, strict=True):
            for draw in run.draws:
                found[draw.generator, draw.place] += draw.count
        once = {key for key, count in counts[0].items() if counts[1][key] == count}
        growing = {generator for generator, _ in counts[1].keys() - once}
        if place := next((place for generator, place in once if generator in growing), None):
            raise Rejected(
                Cause.MIXES_SAMPLES, f"the step draws at {place} once for the whole sequence, and also for each step"
            )
        self.rules.repeated |= {generator for generator, _ in once}

    def _check_length(self, treatment: Treatment) -> None:
        """Compare the loss of two whole sequences, without a graph, or of as much of them as fits.

        One window's worth of steps does not show a crop, a stride or a horizon that is longer than a window.
        """
        settings, size = self.settings, self.timeline.length
        while size > settings.steps + settings.overlap:
            long = replace(self, rows=2)._short(treatment, size)[0]
            rows = range(long.samples.count)
            windows = long.windows(rows, settings.steps, settings.overlap, treatment)
            try:
                with checking(self.step, autocast=True, limit=self.limit) as running:
                    with torch.no_grad():
                        want = (
                            self._walk(len(rows)).call(Window(rows, 0, size), self.step.send(long.samples.batch)).loss
                        )
                    running.rewind()
                    got = self.in_windows(long, treatment, windows, False)[0].loss
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                size //= 2
            else:
                bound = tolerance(self.step.module, self.step.device)
                if not close(want, got, bound / 10 if bound < 0.01 else bound):
                    raise Rejected(Cause.OUTPUTS_DIFFER, "the loss depends on where in the sequence a step lies")
                return
            release(self.step.device)

    def _walk(self, count: int) -> Walk:
        return Walk(self.step, self.carrier, range(count), State.empty(count), self.settings.time_dim == 0)


def _refusal(step: Step, rejection: Rejection) -> SlicingError:
    """Say why windows would change the result, naming the layers that commonly look across time."""
    if rejection.cause is Cause.STEP_ERROR:
        return SlicingError(
            f"The step cannot run in windows: {rejection.detail}. It must take any number of samples and of time "
            "steps, so read both off the batch. If it keeps its state on `self` from batch to batch, drop that and "
            "use `carry=True`. One that shifts its own targets needs `overlap=1`. Check `time_dim` too, or carry the "
            "state through a `hiddens` argument."
        )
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
        "shifts its own targets needs `overlap=1`. Check `time_dim` too."
    )
