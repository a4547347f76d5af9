"""The route that calls the step once, on the whole batch, as stock Lightning does."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from slicewise.batch.one_piece import known_count
from slicewise.batch.samples import Samples
from slicewise.memory.meter import Meter
from slicewise.memory.sizer import Sizer
from slicewise.rejection import Cause, Rejected, Rejection
from slicewise.replay.savings import Savings
from slicewise.routes.base import Execution, Options, Outcome, Plan, Route
from slicewise.routes.remedies import Remedies, Saving
from slicewise.routes.sizing import SliceSizer
from slicewise.routes.weighing import Weighing
from slicewise.state.gradients import take
from slicewise.state.trial import no_autocast
from slicewise.step.cut import Cut
from slicewise.step.result import is_differentiable
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step
from slicewise.step.transfer import PrefetchHint


class WholeRoute(Route):
    """Runs a batch that fits. Backward is left to the training loop."""

    def __init__(self, sizer: SliceSizer, remedies: Remedies, weighing: Weighing, retries: bool) -> None:
        """With `retries`, a batch that runs out of memory will be run again."""
        self._retries = retries
        self._sizer, self._remedies, self._weighing = sizer, remedies, weighing
        self._undivided = Sizer(sizer.room.budget.device)  # for a step that fails on parts of the batch
        self._undivided.backoff = sizer.sizer.backoff
        self._floor = Sizer(sizer.room.budget.device)

    def forget(self) -> None:
        self._undivided.forget()
        self._floor.forget()

    def plan(self, step: Step, samples: Samples, options: Options) -> Plan | Rejection:
        plan = Plan(self, options, replace(Cut.whole(samples), constraints=self._sizer.constraints(step, samples)))
        if not options.measure:
            return plan
        if options.saving:
            savings = self._savings(step, samples, options.saving)
            return savings if isinstance(savings, Rejection) else replace(plan, savings=savings)
        cut = self._sizer.cut(step, samples)
        if isinstance(cut, Cut) and cut.is_whole:
            return replace(plan, cut=cut)
        if self._sizer.size and samples.count > self._sizer.size:
            return Rejection(Cause.TOO_LARGE, f"`size` is {self._sizer.size}")
        if self._sizer.sizer.broken and self._fits_undivided(step, samples):
            return replace(plan, unmeasured=self._undivided.broken.detail if self._undivided.broken else None)
        return Rejection(Cause.TOO_LARGE, "the whole batch does not fit")

    def run(self, step: Step, plan: Plan, start: Rollback, scope: ExitStack) -> Outcome:
        return self.call_once(step, plan, start, scope)

    def update(self, plan: Plan, failure: Rejection | None) -> None:
        if plan.savings is None:
            self._sizer.update(plan, failure)
        else:
            self._remedies.update("whole", plan.options.saving, failure)

    def _savings(self, step: Step, samples: Samples, level: Saving) -> Savings | Rejection:
        """In a single backward pass gradients come as activations go, so the two share their room."""
        room, gradients = self._sizer.room.measured(step), self._sizer.room.shared_with_gradients(step)
        step.gradients.free_stale()
        probe = partial(self._sizer.measure, step, samples, gradients=gradients > 0)
        if not self._floor_fits(step, samples, probe, room + gradients):
            return Rejection(Cause.TOO_LARGE, "even single operations on the whole batch need too much")
        return self._remedies.fewest("whole", level, samples, probe, room, gradients)

    def _floor_fits(self, step: Step, samples: Samples, measure: Callable[..., Meter], room: float) -> bool:
        """Judge by a few samples. A measurement of them all could pass the cap by the workspace of one operation."""
        request = replace(self._sizer.request(step, samples), most=samples.count, room=room, confirm=False)
        if samples.count < 4 * request.smallest or self._sizer.sizer.broken:
            return True

        def probe(count: int) -> list[int]:
            return self._remedies.floor(partial(measure, limit=room, count=count))

        return self._floor.limit(replace(request, probe=probe)) >= samples.count or self._floor.broken is not None

    def _fits_undivided(self, step: Step, samples: Samples) -> bool:
        """Measure the whole batch itself. The measurement stops where it passes the budget."""
        if self._undivided.keeps_failing(samples, samples.count):
            return False
        request = replace(self._sizer.request(step, samples), smallest=samples.count)
        return self._undivided.limit(request) >= samples.count

    def call_once(
        self,
        step: Step,
        plan: Plan,
        start: Rollback,
        scope: ExitStack,
        sliced: AbstractContextManager[None] | None = None,
    ) -> Outcome:
        """Call the step, inside a block that makes submodules run `sliced` if there is one."""
        cut = plan.cut
        count = known_count(cut.samples)
        start.save_batch(copy=self._sizer.copies(cut.samples))
        batch = _on_device(step)
        if sliced:
            scope.enter_context(sliced)
        scope.enter_context(step.norms.whole(count))  # a model's own checkpoint runs its layers again in backward
        with step.collectives.watched(self._before_collective if plan.options.stock else None):
            if step.gradients.weigh and count:
                result, denominators = self._weighing.call(step, cut, batch)
            else:
                result, denominators = step.call(batch, None if sliced else step.function.compiled), lambda: None
        step.transfer.copy_ahead()
        result.output = step.transfer.retrieve(result.output, wait=True)
        outcome = Outcome(result, Execution("whole", (count,) if count else ()))
        if step.learns and is_differentiable(result.loss):
            outcome.denominators = denominators()
            if step.sharded:  # the training loop's backward pass would not be in lockstep
                step.gradients.expect(lambda: outcome.denominators)
                outcome.seed = _backward(step, result.loss)
        return outcome

    def _before_collective(self) -> None:
        """After a collective no rank can start again alone, so a trial must first show that the batch fits."""
        if self._retries and not self._sizer.communicates:
            self._sizer.communicates = True
            raise Rejected(Cause.RESTART, "the step communicates with other ranks, so its memory is measured first")


def _on_device(step: Step) -> Any:
    if not step.transfer.streams:
        return step.batch
    hint = PrefetchHint(step.batch, "whole", lambda batch: lambda: batch)
    with step.transfer.feed([lambda: step.batch], hint) as next_part:
        return step.transfer.arrive(next_part())


def _backward(step: Step, loss: Any) -> Any:
    step.gradients.free_stale()
    take([leaf for leaf in step.gradients.zeroed if leaf.grad is not None])  # those of a backward pass inside the step
    seed = step.gradients.seed(loss)
    with no_autocast(step.device):
        loss.backward(seed)
    return seed
