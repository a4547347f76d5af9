"""The attempts at one batch.

    Lightning's closure:    step ─────────────► zero_grad ──► backward ──► hooks, update
    `BatchRun`:             call()                            begin_backward()  finish()
                              ▲                                   │
                              └──────────── failed() ◄────────────┘

The first attempt is stock Lightning's. Only after it has failed, or where it is known not to do, is the ladder walked.
"""

import traceback
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import cached_property

from torch import Tensor

from slicewise.batch import tree
from slicewise.engine import messages
from slicewise.engine.ladder import LADDER, STOCK, Relief, Rung, Situation
from slicewise.engine.loader import LoaderState
from slicewise.engine.refusal import refusal
from slicewise.engine.report import Report
from slicewise.errors import Notices, SlicingError
from slicewise.layers.logits.deferred import DeferredLogits
from slicewise.memory.failures import is_users, summary
from slicewise.memory.meter import OverBudget
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.planning.cap import AttemptSize
from slicewise.rejection import Cause, Rejected, Rejection, Restart, StepFailed
from slicewise.replay.recorded import discard_calls_of_this_batch, discard_spoilt_calls
from slicewise.routes.base import Outcome, Plan
from slicewise.settings import Settings
from slicewise.state.operations import active_interceptors
from slicewise.state.redo import Redo
from slicewise.step.result import StepResult
from slicewise.step.resumable import ResumableBackward
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step
from slicewise.stopwatch import timed

FAILURES = Exception, Restart
"""What can end an attempt, and be followed by another."""
_CALL_THE_STEP_ONCE = ("whole", "recompute")  # an error on these routes is one that stock Lightning would meet too


class BatchRun:
    """One batch, from the first call of its step to the end of its backward pass.

    Args:
        step: The step.
        loader: What has been learnt of its loader.
        settings: What the callbacks ask.
        notices: Where messages go.
        publish: Is given the report.
        routine: The report of an earlier batch, if this one may run as routine.

    Attributes:
        backward: The gradients, if the training loop's backward pass belongs to the attempts.
        hooks_ran: The user's hooks have run after a step of this batch, and will not run again.
    """

    def __init__(
        self,
        step: Step,
        loader: LoaderState,
        settings: Settings,
        notices: Notices,
        publish: Callable[[Report], None],
        routine: Report | None,
    ) -> None:
        self.step, self._loader, self._notices, self._publish = step, loader, notices, publish
        self._settings = settings
        self._batch, self._attempt = ExitStack(), ExitStack()
        self.backward = ResumableBackward(step.gradients, loader.in_pieces) if step.resumes else None
        self.hooks_ran = self._on_ladder = self._observed = False
        self._redo: Redo | None = None
        self._shortages = 0  # real ones; the meter counts nothing that an earlier attempt has left
        self._rung: Rung = STOCK
        self._plan: Plan | None = None
        self._extent: AttemptSize | None = None
        self._start: Rollback | None = None
        self._outcome: Outcome | None = None
        self._failure: Rejection | None = None
        self._routine = routine
        loader.stopwatch.begin_batch()
        discard_spoilt_calls()

    @cached_property
    def _situation(self) -> Situation:
        samples = self._batch.enter_context(self._loader.batch(self.step))
        return Situation(self._settings, self.step, samples, self._loader.planner)

    def call(self) -> StepResult:
        """Make attempts until the step has a result for the training loop."""
        if self._routine and self._try_as_routine(self._routine):
            return self._deliver()
        self._go_back()
        step, situation = self.step, self._situation
        if not self._on_ladder and STOCK.applies(situation):
            plan = self._loader.stock_plan(step, situation.samples)
            if plan is not None and self._try_as_stock(plan):
                return self._deliver()
        with step.gradients.collecting() if step.learns else nullcontext():
            self._loader.enter_ladder(step, situation.samples, again=self._on_ladder)
            self._on_ladder = True
            while not self._try(*self._choose()):
                self._loader.update_room(step)
            result = self._deliver()
        if self.backward:
            self.backward.watch(self._attempt)
        return result

    def begin_backward(self) -> None:
        """The training loop's backward pass is about to run."""
        assert self.backward is not None
        assert self._start is not None
        self._start.stop_watching()
        self.backward.begin()
        self._attempt.enter_context(self.step.collectives.watched(in_backward=True))

    def failed(self, error: BaseException) -> bool:
        """An attempt has raised an error, here or in the training loop. Returns whether to `call` again."""
        self._attempt.__exit__(type(error), error, error.__traceback__)
        failure = self._rejection_for(error)
        if failure is None or not self._settings.retries:
            return False
        if self.step.irreversible:
            raise messages.too_late(self.step, failure) from error
        if self.backward and (self._rung is STOCK or self._outcome):
            self.hooks_ran |= self.backward.undo()
        traceback.clear_frames(error.__traceback__)  # they hold the attempt's tensors, and cycles may hold them
        discard_calls_of_this_batch()
        self._failure, self._outcome, self._routine = failure.without_traceback(), None, None
        error.__traceback__ = None
        return True

    def finish(self) -> None:
        """The batch has run, with its backward pass."""
        self._attempt.close()
        if self.backward:
            self.backward.finish()
            self._loader.in_pieces = self.backward.in_pieces
        if self._routine:
            self._publish(self._routine.at(self.step.source.step))
        else:
            assert self._plan is not None
            assert self._start is not None
            self._loader.passed(self._plan, self._start)
            report = self._report(self._plan, self._outcome)
            messages.announce(report, self._situation, self._plan, self._notices)
            self._loader.note_routine(
                self.step, self._situation.samples, report, self._start, self._rung is STOCK and not self._observed
            )
        self.close()

    def close(self, error: BaseException | None = None) -> None:
        """Take off all patches, and let go of the batch."""
        self._plan = self._outcome = self._start = None
        self._loader.stopwatch.end_batch()
        if error is None:
            self._batch.close()
            return
        discard_calls_of_this_batch()
        if self.backward:
            self._batch.callback(self.backward.abandon)
        self._batch.push(self._attempt)
        self._batch.__exit__(type(error), error, error.__traceback__)

    def _try_as_routine(self, report: Report) -> bool:
        """The same attempt as in stock Lightning, for which nothing is done but to save the way back."""
        step, routine = self.step, self._loader.routine
        try:
            start = self._start = Rollback(step, routine=True)
            if not start.snapshot.is_familiar:
                routine.pause()
            start.save_plain_batch(routine.copies_batch)
            start.begin(self._attempt)
            if self.backward:
                self.backward.watch(self._attempt)
            with step.collectives.watched():
                self._outcome = Outcome(step.call(step.batch, step.function.compiled), report)
            return True
        except FAILURES as error:
            if not self.failed(error):
                raise
        return False

    def _try_as_stock(self, plan: Plan) -> bool:
        """An error in an observed step may be the observer's doing. If it comes twice, the step runs unobserved."""
        rejected = self._situation.rejected
        if self._try(STOCK, plan):
            return True
        if rejected[-1].cause is not Cause.STEP_ERROR:
            return False
        first = rejected.pop()
        if self._try(STOCK, plan):
            raise StepFailed from first.error  # it would have ended a stock run
        if rejected[-1].cause is not Cause.STEP_ERROR:
            return False
        self._loader.unobservable = rejected.pop().detail
        if self._situation.asked.cap:
            self._notices.warn(
                f"`memory` may be passed, since the step cannot be measured: {self._loader.unobservable}."
            )
        return self._try(STOCK, plan)

    def _try(self, rung: Rung, plan: Plan) -> bool:
        """Make an attempt. One that leaves backward to the training loop stays open."""
        step, loader, enter = self.step, self._loader, self._attempt.enter_context
        self._rung, self._plan, self._extent = rung, plan, loader.extent(self._situation.samples, plan)
        loader.stopwatch.tell(f"trying the route '{rung.name}'")
        try:
            self._start = Rollback(step, self._settings.retries)
            enter(loader.guarding(step, self._extent, self._start, as_stock=rung is STOCK))
            self._start.begin(self._attempt, watch=rung is STOCK and loader.is_new and not loader.unobservable)
            self._observed = rung is STOCK and bool(active_interceptors())
            enter(loader.remedies.applied(plan.fit.savings))
            if rung is STOCK and self.backward:
                self.backward.watch(self._attempt)
            with step.gradients.watched() if rung is STOCK and loader.is_new and step.learns else nullcontext():
                outcome = plan.route.run(step, plan, self._start, self._attempt)
            if outcome.seed is not None or not self.backward:
                self._attempt.close()
            step.gradients.agree(outcome.denominators)
            self._outcome = outcome
            return True
        except FAILURES as error:
            if not self.failed(error):
                raise
        self._go_back()
        return False

    def _go_back(self) -> None:
        """After a failure: free the attempt, then restore. Never inside `except`, whose traceback holds its tensors."""
        failure, start, self._failure, self._start = self._failure, self._start, None, None
        if failure is None:
            return
        if failure.is_shortage:
            self._shortages += failure.cause is Cause.OUT_OF_MEMORY and not isinstance(failure.error, OverBudget)
            release(self.step.device, thorough=self._shortages > 3)
        if start is not None:
            if self.hooks_ran and self._redo is None:
                self._redo = Redo()
                start.restore(self._redo)
                self.step.gradients.also_held += self._redo.tensors
            else:
                start.restore()
            del start
        if failure.is_shortage:  # restoring may have dropped what the step had left on the module
            release(self.step.device)
        self._situation.reject(self._rung, failure)
        self._situation.count_retry(self._rung, failure.detail)
        self._loader.stopwatch.write_off()
        self._loader.failed(self._situation.samples, self._plan, self._extent, failure)

    @timed("planning")
    def _choose(self) -> tuple[Rung, Plan]:
        """The quickest plan on the ladder."""
        while (best := self._climb()) is None:
            release(self.step.device)
            self._loader.update_room(self.step)
        return best

    def _climb(self) -> tuple[Rung, Plan] | None:
        """Go through the ladder once. None if room has been made or the planner has learnt something on the way."""
        situation = self._situation
        best: tuple[Rung, Plan] | None = None
        for entry in LADDER:
            if (best and best[1].fit.time <= entry.time) or not entry.applies(situation):
                continue
            if isinstance(entry, Relief):
                if self._loader.reliefs[entry.name](self.step):
                    return None
                continue
            try:
                plan = self._plan_of(entry)
            except Restart as restart:
                situation.count_retry(entry, str(restart))
                return None
            if plan and (best is None or plan.fit.total_time < best[1].fit.total_time):
                best = entry, plan
        if best is None:
            raise refusal(self._report(), situation, self._loader.planner)
        return best

    def _plan_of(self, rung: Rung) -> Plan | None:
        """Ask a rung's route for a plan, and note why it has none."""
        situation = self._situation
        try:
            answer = self._loader.routes[rung.route].plan(self.step, situation.samples, rung.variant)
        except Exception as error:
            if (answer := self._why_not(error, users_own=False)) is None:
                raise
        if not isinstance(answer, Rejection):
            return answer
        situation.reject(rung, answer.without_traceback())
        if answer.cause is Cause.OUT_OF_MEMORY:
            release(self.step.device)
        return None

    def _rejection_for(self, error: BaseException) -> Rejection | None:
        """Why an attempt failed, or None for an error that must end the run."""
        if self._rung is STOCK and isinstance(error, OverBudget):
            return Rejection(Cause.TOO_LARGE, "the whole batch does not fit")
        if self._observed and self._outcome is None and not self.step.irreversible and is_users(error):
            return Rejection(Cause.STEP_ERROR, f"it fails under a dispatch mode ({summary(error)})", error=error)
        if self._outcome is None or self._outcome.seed is None or is_out_of_memory(error):
            return self._why_not(error, users_own=self._outcome is not None or self._rung.route in _CALL_THE_STEP_ONCE)
        # The user's code around backward has failed on the stand-in for the loss, which has no graph to offer.
        if self._rung.route == "accumulate" and isinstance(error, RuntimeError):
            return Rejection(Cause.HOOK, "a hook around backward needs the graph of the whole batch", error)
        return None

    def _why_not(self, error: BaseException, users_own: bool) -> Rejection | None:
        if isinstance(error, Rejected):
            return error.rejection
        if isinstance(error, Restart):
            return Rejection(Cause.RESTART, str(error))
        if is_out_of_memory(error):
            sized = self._settings.slices is not None
            return Rejection(Cause.OUT_OF_MEMORY, "memory ran out", error=error) if sized else None
        if users_own or isinstance(error, SlicingError | StepFailed | Warning):
            return None
        self._notices.warn(messages.internal_error(error))
        return Rejection(Cause.INTERNAL_ERROR, f"slicewise itself failed ({type(error).__name__})", error=error)

    def _deliver(self) -> StepResult:
        """The result of the attempt, for the training loop. The attempt itself keeps nothing that has a graph."""
        outcome = self._outcome
        assert outcome is not None
        result, outcome.result = outcome.result, StepResult(None, None, [])
        if self.step.learns:
            result.loss = self.step.gradients.deliver(result.loss, outcome.seed, outcome.denominators)
        elif self._loader.remedies.heads:
            result.output = tree.map_tensors(result.output, _real)
        if self._redo:
            self._redo.apply()
            self._redo, self.step.gradients.also_held = None, []
        if self.backward:
            self.backward.expect(result.loss, stands_in=outcome.seed is not None)
        return result

    @property
    def stands_in(self) -> bool:
        """Whether the loss that the training loop has got is a stand-in, without the step's graph."""
        return self._outcome is not None and self._outcome.seed is not None

    def _report(self, plan: Plan | None = None, outcome: Outcome | None = None) -> Report:
        peak = self._loader.peak(self._extent) if plan and self._extent else None
        report = Report.of(self._situation, plan, outcome, peak, self._loader.stopwatch.seconds)
        self._publish(report)
        return report


def _real(tensor: Tensor) -> Tensor:
    return tensor.materialize() if isinstance(tensor, DeferredLogits) else tensor
