"""The route that runs sequences in windows of time."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.layout import Axes
from slicewise.batch.one_piece import OnePiece
from slicewise.batch.samples import Indices, Samples
from slicewise.batch.timeline import Timeline, Window
from slicewise.checks.draws import HOST_GENERATORS
from slicewise.errors import Notices, SlicingError
from slicewise.layers.recurrent import Hiddens, Layers, State
from slicewise.memory.holdings import size_of
from slicewise.planning.planner import Fit, Planner
from slicewise.proof.run import Run
from slicewise.proof.whole import Whole
from slicewise.rejection import Cause, Rejected, Rejection, StepFailed
from slicewise.routes.base import Execution, Outcome, Plan, Route, Variant
from slicewise.routes.passes import Done, Passes, result_of
from slicewise.routes.window_caller import Windowing
from slicewise.routes.window_checks import CheckSchedule
from slicewise.routes.window_parts import WindowParts
from slicewise.settings import WindowSettings
from slicewise.state.randomness import RandomState
from slicewise.step.cut import Cut
from slicewise.step.result import StepResult
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step


@dataclass
class _Progress:
    """How far a batch has come. Only `update="window"` takes more than one call of `run` for it."""

    timeline: Timeline
    state: State
    most_windows: int | None = None
    index: int = 0
    generators: dict[tuple[int, ...], RandomState] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    witnesses: dict[int, Run] = field(default_factory=dict)
    informed: list[Run] = field(default_factory=list)
    loss: Tensor | None = None
    is_done: bool = False


class WindowRoute(Route):
    """Runs a batch in windows, or its next window if each makes an update. With a `planner`, in slices as well.

    Attributes:
        carried: The state that the last batch ended with, under `carry`.
        stored: Such a state from a checkpoint, until the step has shown its structure.
    """

    def __init__(self, settings: WindowSettings, planner: Planner | None, passes: Passes, notices: Notices) -> None:
        self.carried: State | None = None
        self.stored: Mapping[str, Any] | None = None
        self._settings, self._planner, self._passes, self._notices = settings, planner, passes, notices
        passes.is_ragged = True
        self._windowing = Windowing(settings, passes.prover.time)
        self._checks = CheckSchedule(self._windowing, passes, planner)
        self._time_dim = Axes("time_dim", settings.time_dim, 1)
        self._timeless: set[tree.Path] = set()
        self._given_up: Rejection | None = None
        self._progress: _Progress | None = None
        self._next: _Progress | None = None

    def begin(self, step: Step, samples: Samples) -> None:
        if self._given_up or self._progress:
            return
        with self._given_up_in_evaluation(step):
            self._progress = self._start(step, samples)
        if self._planner and self._progress:
            self._planner.prepare(*self._typical_window(step, self._progress))

    def plan(self, step: Step, samples: Samples, variant: Variant) -> Plan | Rejection | None:
        if self._progress and self._checks.is_due:
            with self._given_up_in_evaluation(step):
                self._checks.check(step, self._progress.timeline)
        if self._progress is None:
            return self._given_up
        window_step, window = self._typical_window(step, self._progress)
        if self._planner is None:
            return Plan(self, variant, Fit(Cut.whole(window)))
        if self._settings.full and step.learns:  # one state is kept for each window
            example = self._windowing.example
            state = size_of(tree.tensors(example.nest, objects=True), step.device) / max(len(example.has), 1)
            self._planner.kept = state * len(self._windows(self._progress))
        found = self._planner.slices(window_step, window, even_one=True)
        assert found is not None
        if isinstance(found, Rejection):
            if found.cause is not Cause.STEP_ERROR:
                return found
            return Plan(self, variant, self._planner.plain(Cut.whole(window)))
        if len(found.cut.slices) > 1 and (synced := step.norms.synced()):
            raise SlicingError(
                f"`{synced[0]}` is a SyncBatchNorm, which needs every rank to run the same slices at once. "
                "Use `GhostBatchNorm` in place of `sync_batchnorm`, or shorter windows."
            )
        return Plan(self, variant, found)

    def run(self, step: Step, plan: Plan, start: Rollback, scope: ExitStack) -> Outcome:
        progress, cut = self._progress, plan.cut
        assert progress is not None
        try:
            return self._run(step, progress, cut, start)
        except Rejected as rejected:
            failure = rejected.rejection
        if failure.error:
            raise StepFailed from failure.error
        if not self._checks.is_fresh:
            raise self._checks.restart()
        with self._given_up_in_evaluation(step):
            raise _refusal(step, cut, failure)
        raise Rejected(Cause.OUTPUTS_DIFFER, failure.detail)

    def advance(self) -> tuple[bool, Tensor | None]:
        """The update is made. Returns whether the batch is done, and then its loss if that is not the last call's."""
        progress, self._next = self._next, None
        done = progress is None or progress.is_done
        self._progress = None if done else progress
        if progress and done and self._settings.carry:
            self.carried = progress.state
        return done, progress.loss if progress else None

    def _start(self, step: Step, samples: Samples) -> _Progress:
        if isinstance(samples, OnePiece):
            raise SlicingError(samples.reason)
        self._time_dim.check(step.batch)
        timeline = Timeline.of(samples, self._time_dim, self._timeless)
        if not step.function.takes_hiddens and isinstance(self._windowing.carrier, Hiddens):
            self._windowing.carrier = Layers(step.module)
        self._checks.begin(step, timeline)
        if step.source.starts_epoch:
            self.carried = self.stored = None
        if self.stored is not None and self._windowing.example.nest is not None:
            self.carried, self.stored = self._unpack(self.stored, step), None
        state = self.carried.take(range(samples.count)) if self.carried else State.empty(samples.count)
        progress = _Progress(timeline, state)
        if self._settings.each_updates and step.learns:
            step.optimization.agree_on_updates(len(self._windows(progress)))
            progress.most_windows = step.optimization.updates_left
        return progress

    @contextmanager
    def _given_up_in_evaluation(self, step: Step) -> Iterator[None]:
        """A refusal in this block ends training. Evaluation does without windows."""
        try:
            yield
        except SlicingError as error:
            if step.trains:
                raise
            self._given_up = Rejection(Cause.OUTPUTS_DIFFER, "windows would change the result")
            self._progress = self._next = None
            self._notices.warn(f"{step.source.stage} runs on whole sequences. {error}")

    def _windows(self, progress: _Progress, rows: Indices | None = None) -> list[Window]:
        """Those of some samples, or of all."""
        timeline, settings = progress.timeline, self._settings
        rows = range(timeline.samples.count) if rows is None else rows
        return timeline.windows(rows, settings.steps, settings.overlap, self._windowing.treatment)[
            : progress.most_windows
        ]

    def _typical_window(self, step: Step, progress: _Progress) -> tuple[Step, Samples]:
        """One window as a batch of its own, with a step that starts it without a state: for sizing."""
        treatment = self._windowing.treatment
        typical = self._windows(progress)[-1 if treatment.last else 0]
        if treatment.drop and not treatment.last:  # any part of it must be as long as its longest sample
            typical = replace(typical, lengths=np.full(len(typical.rows), typical.size))
        window, function = progress.timeline.take(typical, treatment.lengths), step.function

        def stateless(batch: Any) -> Any:
            return Hiddens().call(partial(step.function.plain, batch), State.empty(1))[0]

        if function.takes_hiddens:
            function = function._replace(plain=stateless)
        return replace(step, batch=window.batch, function=function), window

    def _run(self, step: Step, progress: _Progress, cut: Cut, start: Rollback) -> Outcome:
        settings, checks, windows = self._settings, self._checks, len(self._windows(progress))
        each_updates, generators = settings.each_updates and step.learns, RandomState(step.device)
        chosen = slice(progress.index, progress.index + 1) if each_updates else slice(None)
        parts = WindowParts(
            progress.timeline,
            self._windowing,
            [(rows, own) for rows in cut.slices if (own := self._windows(progress, rows)[chosen])],
            cut.constraints,
            progress.state,
            progress.generators,
            keeps_state=each_updates or settings.carry,
            first_window=progress.index,
        )

        def finish(done: Done) -> Outcome:
            runs, index = done.sweep.proof.runs, progress.index + 1
            if windows > 1 and not self._passes.declared and any(run.has_hooks for run in runs):
                raise Rejected(Cause.HOOK, "the step registers a hook, which must see the whole gradient")
            checks.review(runs, generators.moved() & HOST_GENERATORS, windows)
            self._next = replace(progress, state=parts.final, index=index, is_done=not each_updates or index >= windows)
            result = self._after_window(done, parts) if each_updates else result_of(done, parts.joiner)
            if windows > 1 and self._windowing.rules.doubts:
                raise checks.restart()
            execution = Execution(
                "windows", cut.sizes, window=settings.steps, scores_end=self._windowing.treatment.last
            )
            return Outcome(result, execution, done.seed, done.denominators)

        return self._passes.run(step, start, parts, finish)

    def _after_window(self, done: Done, parts: WindowParts) -> StepResult:
        """Logs, metrics and outputs wait for the last window, so that they are those of the whole sequence."""
        progress, proof, effects = self._next, done.sweep.proof, done.sweep.effects
        assert progress is not None
        loss = proof.joined("loss", parts.joiner)
        progress.runs, progress.weights = [*progress.runs, *proof.runs], [*progress.weights, *done.sweep.weights]
        progress.witnesses = {**progress.witnesses, **proof.witnesses}
        progress.informed = [*progress.informed, *proof.informed()]
        if not progress.is_done:
            effects.assign(partial(proof.joined, joiner=parts.joiner), proof.runs[-1])
            return StepResult(loss, None, [])
        whole, weights = Whole(progress.runs, progress.witnesses, self._windowing.rules), None
        if declared := self._passes.declared:
            weights = [1.0 if declared.is_sum else one / (sum(progress.weights) or 1) for one in progress.weights]
        join = partial(whole.joined, informed=progress.informed, joiner=parts.joiner, weights=weights)
        effects.assign(join, proof.runs[-1])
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
        example = {
            tree.dotted(path): (path, leaf) for path, leaf in tree.leaves(self._windowing.example.nest, objects=True)
        }
        names = [name for name, (_, leaf) in example.items() if isinstance(leaf, Tensor)]
        if names != [name for name, leaf in stored["leaves"].items() if isinstance(leaf, Tensor)]:
            raise SlicingError("The checkpoint's carried state is not that of this model. Resume with `carry=False`.")
        numbers = {example[name][0]: leaf for name, leaf in stored["leaves"].items() if name in example.keys() - names}
        tensors = (stored["leaves"][name].to(step.device) for name in names)
        nest = tree.replace(
            tree.map_tensors(self._windowing.example.nest, lambda _: next(tensors), objects=True), numbers
        )
        return State(np.array(stored["has"]), nest, self._windowing.carrier.axes(nest))


def _refusal(step: Step, cut: Cut, failure: Rejection) -> SlicingError:
    """Why a batch whose windows have passed the check cannot run."""
    is_sliced, cure = len(cut.slices) > 1, "Use a batch that fits in one slice"
    if failure.cause is Cause.HOOK:
        cure = "Remove the hook"
    elif not is_sliced:
        cure = "Compute the loss and the logs from sums or means of tensors"
    elif failure.unfollowed:
        cure = f"If `{failure.unfollowed}` treats samples independently, name it in `independent`"
    elif step.norms.any_active() and not step.norms.ghost:
        cure = f"Add `GhostBatchNorm({min(cut.sizes)})`"
    return SlicingError(
        f"The batch cannot run in {'slices and ' * is_sliced}windows, because {failure.detail}. "
        f"{cure}, or declare the loss with `MicroBatch(reduction=...)`."
    )
