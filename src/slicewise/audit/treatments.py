"""Finds out how a step's batches can be cut in time. Windows change no forward value, so one must equal two."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from slicewise.audit.observation import Observation, audit_trial, observe, observe_pair
from slicewise.audit.parts import Audit, AuditResult, Run
from slicewise.batch import tree
from slicewise.batch.join import Joiner
from slicewise.batch.timeline import Timeline, Treatment, Window
from slicewise.batch.tree import Path
from slicewise.layers.recurrent import Carrier, Hiddens, State
from slicewise.loss.compare import tolerance
from slicewise.memory.oom import is_out_of_memory
from slicewise.outputs.combination import combine
from slicewise.outputs.metrics import MetricCalls
from slicewise.outputs.numbers import agree
from slicewise.outputs.reader import Reader
from slicewise.outputs.record import LearntRules
from slicewise.rejection import Cause, Rejected, Rejection
from slicewise.settings import WindowSettings
from slicewise.state.trial import Trial
from slicewise.step.result import StepResult
from slicewise.step.step import Step
from slicewise.step.walk import Walk

_MOST_WINDOWS = 16


class _WrongTreatment(Rejected):
    """The step wants another treatment. That says nothing about whether it can run in windows."""


@dataclass
class TreatmentSearch:
    """Tries treatments on a few samples and at most one window's worth of steps.

    Attributes:
        step: The step.
        timeline: The batch.
        settings: What the user asked.
        carrier: Carries the state.
        reader: Reads the loss.
        rows: How many samples to use; two at least, so that lengths can differ.
        limit: The bytes that a trial may take.
        example: A state that the step has produced.
        holders: The attributes in which the step leaves it.
    """

    step: Step
    timeline: Timeline
    settings: WindowSettings
    carrier: Carrier
    reader: Reader
    rows: int
    limit: float
    example: Any = None
    holders: set[str] = field(default_factory=set)

    def search(self, known: tuple[Treatment, LearntRules] | None) -> tuple[Treatment, LearntRules, AuditResult]:
        """The first treatment under which windows give what one call gives, trying the `known` one first.

        Raises:
            Rejected: There is none.
        """
        treatments = [*([known] if known else []), *((found, LearntRules()) for found in self._treatments())]
        failures: list[tuple[bool, Rejection]] = []  # for each treatment: whether it was merely the wrong one, and why
        for autocast in (False, True) if torch.is_autocast_enabled(self.step.device.type) else (False,):
            failures = []
            for treatment, learnt in treatments:
                with audit_trial(self.step, autocast, self.limit) as running, self.step.norms.fixed():
                    try:
                        return treatment, learnt, self._try(running, treatment, learnt)
                    except Rejected as rejected:
                        failures.append((isinstance(rejected, _WrongTreatment), rejected.rejection.without_traceback()))
            if failures[-1][1].cause is not Cause.STEP_ERROR:  # inputs in half precision would need autocast
                break
        telling = min(failures, key=lambda failure: failure[0])[1]
        raise Rejected(telling.cause, telling.detail, error=telling.error)

    def check_length(self, treatment: Treatment, learnt: LearntRules) -> None:
        """Compare the loss of many real windows with that of one call without a graph, where that fits.

        One window's worth of steps does not show a crop, a stride or a horizon that is longer than a window.
        """
        settings = self.settings
        size = min(self.timeline.length, settings.steps * min(max(4, self.timeline.samples.count // 2), _MOST_WINDOWS))
        if size <= settings.steps + settings.overlap:
            return
        long, source = replace(self, rows=2)._short(treatment, size=size)[0], treatment.lengths
        rows, records = range(long.samples.count), []
        try:
            with audit_trial(self.step, autocast=True, limit=self.limit) as running, self.step.norms.fixed():
                with torch.no_grad():
                    want = self._walk(len(rows)).call(
                        Window(rows, 0, size), self._part(long, Window(rows, 0, size), None)
                    )
                running.rewind()
                walk, audit = self._walk(len(rows)), Audit(self.step, running, learnt, self.reader, trust=True)
                for window in long.windows(rows, settings.steps, settings.overlap, treatment):
                    run = Run(window.size - settings.overlap, partial(self._call, walk, long, window, source))
                    records.append(audit.examine(run, MetricCalls({})).record)
                    walk.state = walk.state.detached()
        except Exception as error:
            if is_out_of_memory(error):
                return
            raise
        whole = (
            records[-1]
            if treatment.last
            else combine(records, learnt, Joiner([r.count for r in records], stands_for_all=-1), True)
        )
        bound = audit.bound / 10 if audit.bound < 0.01 else audit.bound
        if want.loss is not None and whole is not None and not agree(float(whole.value), float(want.loss), bound):
            raise Rejected(Cause.UNREADABLE_LOSS, "the loss depends on where in the sequence a step lies")

    def _call(
        self, walk: Walk, short: Timeline, window: Window, source: Path | None
    ) -> tuple[StepResult, float | None]:
        part = self._part(short, window, source)
        denominator = self.reader.denominator(part, len(window.rows) * window.size)
        return walk.call(window, part), denominator

    def _treatments(self) -> Iterator[Treatment]:
        ends = {None: (True, False), "last": (True,), "every": (False,)}[
            self.settings.loss if self.step.trains else None
        ]
        packed = self.timeline.is_packed()
        for source in [*self.timeline.sources(), *([] if packed else [None])]:
            for last in ends:
                for drop in (True,) if packed else (False,) if last or source is None else (False, True):
                    yield Treatment(last, source, drop)

    def _short(self, treatment: Treatment, size: int | None = None) -> tuple[Timeline, int]:
        """A condensed batch with the longest and the shortest sample, and the steps that make two windows of it.

        What may be lengths is made to fit it even if the treatment leaves that leaf alone: lengths beyond the
        end would hide that the step uses them.
        """
        overlap, count = self.settings.overlap, self.timeline.samples.count
        size = size or min(self.timeline.length, max(self.settings.steps, 2) + overlap)
        steps = min(math.ceil(0.6 * (size - overlap)), size - overlap - 1)
        source = next(iter(self.timeline.sources()), None) if treatment.lengths is None else treatment.lengths
        lengths = self.timeline.lengths(source)
        order = np.arange(count) if lengths is None else np.argsort(-lengths, kind="stable")
        rows = order[np.linspace(0, count - 1, self.rows).round().astype(int)].tolist()
        return self.timeline.condensed(rows, size, source, overlap + (steps + 1) // 2, treatment.lengths is None), steps

    def _uses(self, running: Trial, short: Timeline, source: Path) -> bool:
        """Whether the step's result depends on a leaf that looks like lengths."""
        twice = short.condensed([0, 0], short.length, source, short.length - 1)
        seen = []
        for second in (short.length, 1 + self.settings.overlap):
            varied = twice.with_lengths(source, np.array([short.length, second]))
            seen.append(self._observe(running, varied, [Window(range(2), 0, short.length)], None))
        return not seen[0].equals(seen[1], 1e-9)

    def _try(self, running: Trial, treatment: Treatment, learnt: LearntRules) -> AuditResult:
        source, bound = treatment.lengths, tolerance(self.step.module, self.step.device)
        short, steps = self._short(treatment)
        rows = range(short.samples.count)
        observe_whole = partial(self._observe, running, short, [Window(rows, 0, short.length)], None)
        whole = observe_whole()
        if isinstance(self.carrier, Hiddens):
            self._learn_axes(running, short, source, self.carrier)
        if source is not None and not short.is_packed() and not self._uses(running, short, source):
            raise _WrongTreatment(Cause.DOUBT, "the step does not use the lengths")
        windows = short.windows(rows, steps, self.settings.overlap, treatment)
        if treatment.last:
            observe_last = partial(self._observe, running, short, windows, source)
            whole, last = observe_pair(observe_whole, observe_last, bound, known=whole)
            if not whole.equals(last, bound):
                raise _WrongTreatment(Cause.DOUBT, "the last window does not give the loss of the whole sequence")
            return AuditResult()
        return self._every(running, short, windows, source, learnt)

    def _every(
        self, running: Trial, short: Timeline, windows: list[Window], source: Path | None, learnt: LearntRules
    ) -> AuditResult:
        rows = range(short.samples.count)
        walk = self._walk(len(rows))

        def call(window: Window, first: bool, source: Path | None) -> tuple[StepResult, float | None]:
            walk.state = State.empty(len(rows)) if first else walk.state
            return self._call(walk, short, window, source)

        parts = [Run(w.size - self.settings.overlap, partial(call, w, w is windows[0], source)) for w in windows]
        whole = Run(short.length - self.settings.overlap, partial(call, Window(rows, 0, short.length), True, None))
        appended = self.step.snapshot()
        result = Audit(self.step, running, learnt, self.reader).compare(
            whole, parts, Joiner([part.count for part in parts], stands_for_all=-1)
        )
        if result.value_differs:
            raise Rejected(Cause.UNREADABLE_LOSS, "the windows do not add up to the loss of the whole sequence")
        if result.diverged:
            raise Rejected(
                Cause.CHANGES_STATE, f"the step changes `{(result.changed or ['its state'])[0]}` in each call"
            )
        if not self.step.trains and (result.tensors or appended.appended() or (result.numbers and not result.merged)):
            raise Rejected(Cause.OUTPUTS_DIFFER, "what the step logs, keeps or returns cannot be joined from windows")
        return result

    def _walk(self, count: int) -> Walk:
        return Walk(self.step, self.carrier, range(count), State.empty(count), self.settings.time_dim == 0)

    def _part(self, short: Timeline, window: Window, source: Path | None) -> Any:
        whole = window.size == short.length and len(window.rows) == short.samples.count
        return self.step.send(short.samples.batch if whole else short.take(window, source).batch)

    def _observe(self, running: Trial, short: Timeline, windows: list[Window], source: Path | None) -> Observation:
        """All that the last of some windows gives, with the gradient flowing through the state."""
        walk = self._walk(short.samples.count)
        for window in windows[:-1]:
            walk.call(window, self._part(short, window, source))
            running.generators.restore()

        def last() -> StepResult:
            result = walk.call(windows[-1], self._part(short, windows[-1], source))
            state = {tensor.data_ptr() for tensor in tree.tensors(walk.state.nest, objects=True)}
            for name in running.snapshot.changed(values=False):
                held = tree.tensors(vars(self.step.module).get(name))
                self.holders.update([name] * bool(held and all(tensor.data_ptr() in state for tensor in held)))
            return result

        seen = observe(self.step, running, last)
        self.example = walk.state.detached().nest
        return seen

    def _learn_axes(self, running: Trial, short: Timeline, source: Path | None, carrier: Hiddens) -> None:
        rows, lengths = [*range(short.samples.count), 0], short.lengths(source)
        walk = self._walk(len(rows))
        window = Window(sorted(rows), 0, short.length, None if lengths is None else lengths[sorted(rows)])
        with torch.no_grad():
            walk.call(window, self._part(short, window, source))
        carrier.learn(self.example, walk.state.nest)
        running.rewind()
