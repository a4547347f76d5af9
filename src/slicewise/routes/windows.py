"""The route that runs sequences in windows of time."""

import copy
import math
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.layout import Axes
from slicewise.batch.one_piece import OnePiece
from slicewise.batch.samples import Indices, Samples
from slicewise.batch.timeline import Timeline, Treatment, Window
from slicewise.checks.windows import WindowCheck
from slicewise.errors import Notices, SlicingError
from slicewise.layers.recurrent import Carrier, Hiddens, Layers, State
from slicewise.memory.holdings import size_of
from slicewise.proof import signatures
from slicewise.proof.run import Run
from slicewise.proof.whole import Whole
from slicewise.rejection import Cause, Rejected, Rejection, StepFailed
from slicewise.routes.base import Execution, Options, Outcome, Plan, Route
from slicewise.routes.passes import Done, Passes, result_of
from slicewise.routes.sizing import SliceSizer
from slicewise.routes.window_parts import WindowParts
from slicewise.settings import WindowSettings
from slicewise.step.cut import Cut
from slicewise.step.result import StepResult
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step

_LONGER = 1.25  # times the longest sequence that has been checked: from there on, a batch is checked again


@dataclass
class _Progress:
    """How far a batch has come. Only `update="window"` takes more than one call of `run` for it."""

    timeline: Timeline
    windows: list[Window]
    state: State
    index: int = 0
    runs: list[Run] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    witnesses: dict[int, Run] = field(default_factory=dict)
    informed: list[Run] = field(default_factory=list)
    loss: Tensor | None = None


class WindowRoute(Route):
    """Runs a batch in windows, or its next window if each makes an update. With a `sizer`, in slices as well.

    Attributes:
        carried: The state that the last batch ended with, under `carry`.
        stored: Such a state from a checkpoint, until the step has shown its structure.
    """

    def __init__(self, settings: WindowSettings, sizer: SliceSizer | None, passes: Passes, notices: Notices) -> None:
        self.carried: State | None = None
        self.stored: Mapping[str, Any] | None = None
        self._settings, self._sizer, self._passes, self._notices = settings, sizer, passes, notices
        passes.is_ragged = True
        self._carrier: Carrier = Hiddens()
        self._treatment: Treatment | None = None
        self._example: Any = None  # a state that the step has produced
        self._checked: set[Hashable] = set()  # what the step did in the batches that were checked
        self._longest, self._seen_ragged, self._is_checked = 0, False, False
        self._time_dim = Axes("time_dim", settings.time_dim, 1)
        self._timeless: set[tree.Path] = set()
        self._given_up: Rejection | None = None
        self._progress: _Progress | None = None
        self._next: _Progress | None = None

    def begin(self, step: Step, samples: Samples) -> None:
        if self._given_up or self._progress:
            return
        try:
            self._progress = self._start(step, samples)
        except SlicingError as error:
            if step.trains:
                raise
            self._given_up = Rejection(Cause.OUTPUTS_DIFFER, "windows would change the result")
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
            state = size_of(tree.tensors(self._example, objects=True), step.device) / 2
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
        try:
            return self._run(step, progress, cut, start)
        except Rejected as rejected:
            failure = rejected.rejection
        if failure.cause is Cause.RESTART:
            start.restore()
            self._check(step, progress.timeline)
            raise Rejected(Cause.RESTART, failure.detail)
        if failure.error:
            raise StepFailed from failure.error
        cure = "Remove the hook" if failure.cause is Cause.HOOK else "Use a batch that fits in one slice"
        if failure.unfollowed:
            cure = f"If `{failure.unfollowed}` treats samples independently, name it in `independent`"
        elif len(cut.slices) > 1 and step.norms.any_active() and not step.norms.ghost:
            cure = f"Add `GhostBatchNorm({min(cut.sizes)})`"
        raise SlicingError(
            f"The batch cannot run in {'slices and ' * (len(cut.slices) > 1)}windows, because {failure.detail}. "
            f"{cure}, or declare the loss with `MicroBatch(reduction=...)`."
        )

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
        if not step.function.takes_hiddens and isinstance(self._carrier, Hiddens):
            self._carrier = _layers_of(step)
        timeline = Timeline.of(samples, self._time_dim, self._timeless)
        self._is_checked = False
        if self._is_new(timeline) or (step.source.starts_epoch and not step.trains):
            self._check(step, timeline)
        windows = self._windows(timeline, range(samples.count))
        if self._settings.each_updates and step.learns:
            step.optimization.agree_on_updates(len(windows))
            windows = windows[: step.optimization.updates_left]
        if step.source.starts_epoch:
            self.carried = self.stored = None
        if self.stored is not None and self._example is not None:
            self.carried, self.stored = self._unpack(self.stored, step), None
        state = self.carried.take(range(samples.count)) if self.carried else State.empty(samples.count)
        return _Progress(timeline, windows, state)

    def _is_new(self, timeline: Timeline) -> bool:
        """Whether a batch is clearly longer than those that were checked, or the first of unequal lengths."""
        source = self._treatment.lengths if self._treatment else next(iter(timeline.sources()), None)
        lengths = timeline.lengths(source or next(iter(timeline.sources()), None)) if not self._seen_ragged else None
        is_ragged = lengths is not None and int(lengths.min()) < timeline.length
        self._seen_ragged |= is_ragged
        return is_ragged or self._treatment is None or timeline.length > _LONGER * self._longest

    def _check(self, step: Step, timeline: Timeline) -> None:
        """Find the treatment under which windows give what one call gives, or raise `SlicingError`."""
        self._is_checked = True
        if timeline.length < self._settings.overlap + 2:  # one window, and nothing to compare it with
            return
        room = self._sizer.room if self._sizer else None
        limit = room.bytes if room and room.budget.cap and room.bytes is not None else math.inf
        in_windows, rules = partial(self._in_trial, step), self._passes.prover.time
        check = WindowCheck(step, timeline, self._settings, self._carrier, rules, in_windows, limit)
        check.rows = max(2, min(check.rows, (self._sizer and self._sizer.size) or check.rows))
        self._treatment = check.run(self._treatment)
        self._example, self._longest = check.example, max(self._longest, timeline.length)
        if self._treatment.last and self._settings.each_updates and step.learns:
            raise SlicingError(
                'Only the end of a sequence is scored, so `update="window"` has nothing to update by. Remove it.'
            )

    def _in_trial(
        self, step: Step, timeline: Timeline, treatment: Treatment, windows: list[Window], learns: bool
    ) -> tuple[StepResult, list[Run]]:
        rows, passes = range(timeline.samples.count), copy.copy(self._passes)
        passes.always_counts = True
        step, settings = replace(step, gradients=step.gradients.in_trial()), replace(self._settings, full=True)
        parts = WindowParts(
            timeline, treatment, [(rows, windows)], SliceConstraints(), self._carrier, State.empty(len(rows)), settings
        )

        def finish(done: Done) -> tuple[StepResult, list[Run]]:
            return result_of(done, parts.joiner), done.sweep.proof.runs

        return passes.run(step, Rollback(step), parts, finish, learns)

    @property
    def _cutting(self) -> Treatment:
        return self._treatment or Treatment(last=True)

    def _windows(self, timeline: Timeline, rows: Indices) -> list[Window]:
        return timeline.windows(rows, self._settings.steps, self._settings.overlap, self._cutting)

    def _typical_window(self, step: Step, progress: _Progress) -> tuple[Step, Samples]:
        """One window as a batch of its own, with a step that starts it without a state: for sizing."""
        treatment = self._cutting
        typical = progress.windows[-1 if treatment.last else 0]
        if treatment.drop and not treatment.last:  # any part of it must be as long as its longest sample
            typical = replace(typical, lengths=np.full(len(typical.rows), typical.size))
        window, function = progress.timeline.take(typical, treatment.lengths), step.function

        def stateless(batch: Any) -> Any:
            return Hiddens().call(partial(step.function.plain, batch), State.empty(1))[0]

        if function.takes_hiddens:
            function = function._replace(plain=stateless)
        return replace(step, batch=window.batch, function=function), window

    def _run(self, step: Step, progress: _Progress, cut: Cut, start: Rollback) -> Outcome:
        settings, timeline = self._settings, progress.timeline
        each_updates = settings.each_updates and step.learns
        chosen = slice(progress.index, progress.index + 1) if each_updates else slice(None)
        slices = [(rows, own) for rows in cut.slices if (own := self._windows(timeline, rows)[chosen])]
        parts = WindowParts(timeline, self._cutting, slices, cut.constraints, self._carrier, progress.state, settings)
        parts = replace(parts, keeps_state=each_updates or settings.carry, first_window=progress.index)

        def finish(done: Done) -> Outcome:
            self._notice_news(done.sweep.proof.runs, len(progress.windows))
            index = progress.index + 1 if each_updates else len(progress.windows)
            self._next = replace(progress, state=parts.final, index=index)
            result = self._after_window(done, parts) if each_updates else result_of(done, parts.joiner)
            execution = Execution("windows", cut.sizes, window=settings.steps, scores_end=self._cutting.last)
            return Outcome(result, execution, done.seed, done.denominators)

        return self._passes.run(step, start, parts, finish)

    def _notice_news(self, runs: list[Run], windows: int) -> None:
        """A batch in which the step does something new must be checked."""
        if windows > 1 and not self._passes.declared and any(run.has_hooks for run in runs):
            raise Rejected(Cause.HOOK, "the step registers a hook, which must see the whole gradient")
        done = frozenset().union(*map(signatures.structure, runs))
        if not self._is_checked and not done <= self._checked:
            raise Rejected(Cause.RESTART, "the step does something that has not been checked in windows")
        self._checked |= done

    def _after_window(self, done: Done, parts: WindowParts) -> StepResult:
        """Logs, metrics and outputs wait for the last window, so that they are those of the whole sequence."""
        progress, proof, effects = self._next, done.sweep.proof, done.sweep.effects
        assert progress is not None
        loss = proof.joined("loss", parts.joiner)
        effects.assign(partial(proof.joined, joiner=parts.joiner), proof.runs[-1])
        progress.runs, progress.weights = [*progress.runs, *proof.runs], [*progress.weights, *done.sweep.weights]
        progress.witnesses = {**progress.witnesses, **proof.witnesses}
        progress.informed = [*progress.informed, *proof.informed(with_witness=True)]
        if progress.index < len(progress.windows):
            return StepResult(loss, None, [])
        whole = Whole(progress.runs, progress.witnesses, self._passes.prover.time)
        weights = [weight / (sum(progress.weights) or 1) for weight in progress.weights]
        join = partial(whole.joined, informed=progress.informed, joiner=parts.joiner, weights=weights)
        result = effects.finish(join, whole.given)
        progress.loss = result.loss
        return replace(result, loss=loss)

    def pack(self) -> Mapping[str, Any] | None:
        """The carried state in plain types, for a checkpoint."""
        if self.carried is None:
            return self.stored
        leaves = tree.leaves(tree.map_tensors(self.carried.nest, Tensor.cpu, objects=True), objects=True)
        kept = {tree.dotted(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor | int | float | str | None)}
        return {"has": self.carried.has.tolist(), "leaves": kept}

    def _unpack(self, stored: Mapping[str, Any], step: Step) -> State:
        example = {tree.dotted(path): (path, leaf) for path, leaf in tree.leaves(self._example, objects=True)}
        names = [name for name, (_, leaf) in example.items() if isinstance(leaf, Tensor)]
        if names != [name for name, leaf in stored["leaves"].items() if isinstance(leaf, Tensor)]:
            raise SlicingError("The checkpoint's carried state is not that of this model. Resume with `carry=False`.")
        numbers = {example[name][0]: leaf for name, leaf in stored["leaves"].items() if name in example.keys() - names}
        tensors = (stored["leaves"][name].to(step.device) for name in names)
        nest = tree.replace(tree.map_tensors(self._example, lambda _: next(tensors), objects=True), numbers)
        return State(np.array(stored["has"]), nest, self._carrier.axes(nest))


def _layers_of(step: Step) -> Layers:
    """A step without `hiddens` has its state in torch's recurrent layers."""
    layers = Layers(step.module)
    if not layers.layers:
        raise SlicingError(
            "The module has none of torch's recurrent layers, so there is no state to carry between windows. "
            'Give the step an argument `hiddens`, and return `{"loss": ..., "hiddens": ...}`.'
        )
    return layers
