"""The route that runs sequences in windows of time."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from slicewise.audit.windows import WindowAuditor
from slicewise.batch import tree
from slicewise.batch.join import Joiner
from slicewise.batch.layout import Axes
from slicewise.batch.one_piece import OnePiece
from slicewise.batch.samples import Indices, Samples
from slicewise.batch.timeline import Timeline, Window
from slicewise.errors import Notices, SlicingError
from slicewise.layers.recurrent import Hiddens, State
from slicewise.memory.holdings import size_of
from slicewise.outputs.combination import combine
from slicewise.outputs.metrics import MetricCalls
from slicewise.outputs.reader import Reader
from slicewise.outputs.record import LearntRules, Record
from slicewise.rejection import Cause, Rejected, Rejection, StepFailed
from slicewise.routes.base import Execution, Options, Outcome, Plan, Route
from slicewise.routes.guard import SliceGuard, Width
from slicewise.routes.passes import Passes
from slicewise.routes.sizing import SliceSizer
from slicewise.routes.window_guard import WindowGuard
from slicewise.routes.window_parts import WindowParts
from slicewise.settings import WindowSettings
from slicewise.step.cut import Cut
from slicewise.step.result import StepResult
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step


@dataclass
class _Progress:
    """How far a batch has come. Only `update="window"` takes more than one call of `run` for it."""

    timeline: Timeline
    windows: list[Window]
    state: State
    index: int = 0
    records: list[Record] = field(default_factory=list)
    metrics: MetricCalls | None = None
    loss: Tensor | None = None


class WindowRoute(Route):
    """Runs a batch in windows, or its next window if each makes an update. With a `sizer`, in slices as well.

    Attributes:
        carried: The state that the last batch ended with, under `carry`.
        stored: Such a state from a checkpoint, until the step has shown its structure.
    """

    def __init__(
        self, settings: WindowSettings, sizer: SliceSizer | None, guard: SliceGuard, reader: Reader, notices: Notices
    ) -> None:
        self.carried: State | None = None
        self.stored: Mapping[str, Any] | None = None
        self._settings, self._sizer, self._guard, self._notices = settings, sizer, guard, notices
        self._auditor = WindowAuditor(settings, reader, sizer.size if sizer else None, guard.learnt, notices)
        self._window_guard = WindowGuard(reader.declared is not None, notices)
        self._time_dim = Axes("time_dim", settings.time_dim, 1)
        self._timeless: set[tree.Path] = set()
        self._weighed, self._unweighed = Passes(reader), Passes(Reader("sum"))
        self._given_up: Rejection | None = None
        self._restarted = False
        self._progress: _Progress | None = None
        self._next: _Progress | None = None

    def begin(self, step: Step, samples: Samples) -> None:
        self._restarted = False
        if self._given_up or self._progress:
            return
        try:
            self._progress = self._start(step, samples)
        except SlicingError as error:
            if step.trains:
                raise
            self._given_up = Rejection(Cause.OUTPUTS_DIFFER, "windows would change the result", lasting=True)
            self._notices.warn(f"{step.source.stage} runs on whole sequences. {error}")
            return
        if self._sizer:
            self._sizer.prepare(*self._typical_window(step, self._progress))

    def plan(self, step: Step, samples: Samples, options: Options) -> Plan | Rejection | None:
        if self._progress is None:
            return self._given_up
        window_step, window = self._typical_window(step, self._progress)
        if self._sizer is None:
            return Plan(self, options, Cut.whole(window))
        if self._settings.full and step.learns:  # one state is kept for each window; the example is of two samples
            state = size_of(tree.tensors(self._auditor.example, objects=True), step.device) / 2
            self._sizer.kept = state * len(self._progress.windows)
        found = self._sizer.cut_with_savings(window_step, window, options.saving)
        if isinstance(found, Rejection):
            if found.cause is not Cause.STEP_ERROR:
                return found
            return Plan(self, options, Cut.whole(window), unmeasured=found.detail)
        if len(found[0].slices) > 1 and (synced := step.norms.synced()):
            raise SlicingError(
                f"`{synced[0]}` is a SyncBatchNorm, which needs every rank to run the same slices at once. "
                "Use `GhostBatchNorm` in place of `sync_batchnorm`, or shorter windows."
            )
        return Plan(self, options, *found)

    def run(self, step: Step, plan: Plan, start: Rollback, scope: ExitStack) -> Outcome:
        progress, cut = self._progress, plan.cut
        assert progress is not None
        weighed = len(cut.slices) > 1 or (step.gradients.weigh is not None and cut.samples.count > 1)
        if self._restarted:
            self._auditor.audit(step, progress.timeline, self._cap(), wide=True)
        try:
            if weighed:
                window_step = self._typical_window(step, progress)[0]
                self._guard.audit_if_due(window_step, cut)
                if len(cut.slices) > 1:
                    self._guard.heed_audit(window_step, accept_doubt=True)
                self._guard.passed(step)
            return self._run(step, progress, cut, start, weighed)
        except Rejected as rejected:
            failure = rejected.rejection
            if not (self._restarted or failure.lasting):  # fresh audits may cure it
                self._restarted = True
                self._guard.request_audit(Width.WIDE)
                raise Rejected(Cause.RESTART, failure.detail) from None
            if failure.error:
                raise StepFailed from failure.error
            cure = "Remove the hook" if failure.cause is Cause.HOOK else "Use a batch that fits in one slice"
            raise SlicingError(
                f"The batch cannot run in {'slices and ' * (len(cut.slices) > 1)}windows, because {failure.detail}. "
                f"{cure}, or declare the loss with `MicroBatch(reduction=...)`."
            ) from None

    def update(self, plan: Plan, failure: Rejection | None) -> None:
        if self._sizer:
            self._sizer.update(plan, failure)

    def advance(self) -> tuple[bool, Tensor | None]:
        """The update is made. Returns whether the batch is done, and then its loss if that is not the last call's."""
        progress, self._next = self._next, None
        done = progress is None or progress.index == len(progress.windows)
        self._progress = None if done else progress
        if progress and done and self._settings.carry:
            self.carried = progress.state
        return done, progress.loss if progress else None

    def _start(self, step: Step, samples: Samples) -> _Progress:
        if isinstance(samples, OnePiece):
            raise SlicingError(samples.reason)
        self._time_dim.check(step.batch)
        self._auditor.find_carrier(step)
        timeline = Timeline.of(samples, self._time_dim, self._timeless)
        self._auditor.audit_if_due(step, timeline, self._cap())
        windows = self._windows(timeline, range(samples.count))
        if self._settings.each_updates and step.learns:
            step.optimization.agree_on_updates(len(windows))
            windows = windows[: step.optimization.updates_left]
        if step.source.starts_epoch:
            self.carried = self.stored = None
        if self.stored is not None and self._auditor.example is not None:
            self.carried, self.stored = self._unpack(self.stored, step), None
        state = self.carried.take(range(samples.count)) if self.carried else State.empty(samples.count)
        return _Progress(timeline, windows, state)

    def _cap(self) -> float:
        """The bytes that an audit may take."""
        room = self._sizer.room if self._sizer else None
        return room.bytes if room and room.budget.cap and room.bytes is not None else math.inf

    def _windows(self, timeline: Timeline, rows: Indices) -> list[Window]:
        return timeline.windows(rows, self._settings.steps, self._settings.overlap, self._auditor.treatment)

    def _typical_window(self, step: Step, progress: _Progress) -> tuple[Step, Samples]:
        """One window as a batch of its own, with a step that starts it without a state: for sizing and audits."""
        treatment = self._auditor.treatment
        typical = progress.windows[-1 if treatment.last else 0]
        if treatment.drop and not treatment.last:  # any part of it must be as long as its longest sample
            typical = replace(typical, lengths=np.full(len(typical.rows), typical.size))
        window, function = progress.timeline.take(typical, treatment.lengths), step.function

        def stateless(batch: Any) -> Any:
            return Hiddens().call(partial(step.function.plain, batch), State.empty(1))[0]

        if function.takes_hiddens:
            function = function._replace(plain=stateless)
        return replace(step, batch=window.batch, function=function), window

    def _run(self, step: Step, progress: _Progress, cut: Cut, start: Rollback, weighed: bool) -> Outcome:
        settings, treatment = self._settings, self._auditor.treatment
        each_updates = settings.each_updates and step.learns
        chosen = slice(progress.index, progress.index + 1) if each_updates else slice(None)
        by_samples = self._guard.learnt if weighed else None
        by_time = None if treatment.last else self._auditor.learnt
        passes = self._weighed if by_samples or by_time else self._unweighed
        parts = WindowParts(
            timeline=progress.timeline,
            treatment=treatment,
            slices=[(rows, own) for rows in cut.slices if (own := self._windows(progress.timeline, rows)[chosen])],
            carrier=self._auditor.carrier,
            initial=progress.state,
            settings=settings,
            by_samples=by_samples,
            by_time=by_time,
            whole=LearntRules(passes.reader.declared) if passes.reader.declared else LearntRules(),
            keeps_state=each_updates or settings.carry,
        )
        self._window_guard.begin()
        whole, metrics, seed = passes.run(step, start, parts, True, self._window_guard, progress.metrics)
        self._check(step, whole, start)
        index = progress.index + 1 if each_updates else len(progress.windows)
        self._next = replace(progress, state=parts.final, index=index)
        result = self._after_window(whole, metrics, by_time) if each_updates else whole.result(metrics)
        execution = Execution(
            "windows",
            cut.sizes,
            split_norms=step.split_norms(cut.sizes),
            window=settings.steps,
            scores_end=treatment.last,
        )
        return Outcome(result, execution, seed, by_samples.denominators(whole) if by_samples else None)

    def _check(self, step: Step, whole: Record, start: Rollback) -> None:
        """Have the batch audited if it did something new. Warn of what differs even so."""
        if step.learns:
            learnt = self._auditor.learnt or LearntRules()
            harmless = learnt.harmless | learnt.set_once | self._guard.learnt.recurrent
            self._window_guard.check(whole, start.snapshot.changed(), harmless, audited=self._restarted)
        if whole.unsettled and self._auditor.audit_next_batch() and whole.guessed() and not self._restarted:
            raise Rejected(Cause.RESTART, "no audit has shown how a logged number adds up")
        whole.warn_of_guesses("windows", self._notices)

    def _after_window(self, window: Record, metrics: MetricCalls, learnt: LearntRules | None) -> StepResult:
        """Logs, metrics and outputs wait for the last window, so that they are those of the whole sequence."""
        progress = self._next
        assert progress is not None
        window.count = progress.windows[progress.index - 1].size - self._settings.overlap
        progress.records, progress.metrics = [*progress.records, window], metrics
        if progress.index < len(progress.windows):
            return StepResult(window.loss, None, [])
        joiner = Joiner([record.count for record in progress.records], stands_for_all=-1)
        whole = (combine(progress.records, learnt, joiner, accept_doubt=True) if learnt else None) or window
        progress.loss = whole.loss
        return replace(whole.result(metrics), loss=window.loss)

    def pack(self) -> Mapping[str, Any] | None:
        """The carried state in plain types, for a checkpoint."""
        if self.carried is None:
            return self.stored
        leaves = tree.leaves(tree.map_tensors(self.carried.nest, Tensor.cpu, objects=True), objects=True)
        kept = {tree.dotted(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor | int | float | str | None)}
        return {"has": self.carried.has.tolist(), "leaves": kept}

    def _unpack(self, stored: Mapping[str, Any], step: Step) -> State:
        example = {tree.dotted(path): (path, leaf) for path, leaf in tree.leaves(self._auditor.example, objects=True)}
        names = [name for name, (_, leaf) in example.items() if isinstance(leaf, Tensor)]
        if names != [name for name, leaf in stored["leaves"].items() if isinstance(leaf, Tensor)]:
            raise SlicingError("The checkpoint's carried state is not that of this model. Resume with `carry=False`.")
        numbers = {example[name][0]: leaf for name, leaf in stored["leaves"].items() if name in example.keys() - names}
        tensors = (stored["leaves"][name].to(step.device) for name in names)
        nest = tree.replace(tree.map_tensors(self._auditor.example, lambda _: next(tensors), objects=True), numbers)
        return State(np.array(stored["has"]), nest, self._auditor.carrier.axes(nest))
