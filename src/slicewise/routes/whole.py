"""The route that calls the step once, on the whole batch, as stock Lightning does."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from slicewise.batch.one_piece import known_count
from slicewise.batch.samples import Samples
from slicewise.planning.planner import Fit, Planner
from slicewise.rejection import Cause, Rejection, Restart
from slicewise.routes.base import Execution, Outcome, Plan, Route, Variant
from slicewise.routes.weighing import Weighing
from slicewise.state.gradients import take
from slicewise.state.trial import no_autocast
from slicewise.step.result import is_differentiable
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step


class WholeRoute(Route):
    """Runs a batch that fits. Backward is left to the training loop."""

    def __init__(self, planner: Planner, weighing: Weighing, is_sized: bool) -> None:
        """Unless it `is_sized`, every batch is taken to fit, and none is run again."""
        self._planner, self._weighing, self._is_sized = planner, weighing, is_sized

    def plan(self, step: Step, samples: Samples, variant: Variant) -> Plan | Rejection:
        planner, fit = self._planner, Fit(self._planner.uncut(step, samples))
        if planner.size and samples.count > max(planner.size, 2 * fit.cut.constraints.smallest - 1):
            return Rejection(Cause.TOO_LARGE, f"`size` is {planner.size}")
        if not self._is_sized:
            return Plan(self, variant, fit)
        found = planner.checkpointed(step, samples) if variant is Variant.CHECKPOINTED else planner.whole(step, samples)
        return Plan(self, variant, found) if isinstance(found, Fit) else found

    def run(self, step: Step, plan: Plan, start: Rollback, scope: ExitStack) -> Outcome:
        return self.call_once(step, plan, start, scope)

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
        start.save_batch(copy=self._planner.copies(cut.samples))
        batch = _on_device(step)
        if sliced:
            scope.enter_context(sliced)
        scope.enter_context(step.norms.whole(count))  # a model's own checkpoint runs its layers again in backward
        with step.collectives.watched(self._before_collective if plan.variant is Variant.STOCK else None):
            if step.gradients.weigh and count:
                result, denominators = self._weighing.call(step, cut, batch)
            else:
                result, denominators = step.call(batch, None if sliced else step.function.compiled), lambda: None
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
        if self._is_sized and not self._planner.probes.communicates:
            self._planner.probes.communicates = True
            raise Restart("the step communicates with other ranks, so its memory is measured first")


def _on_device(step: Step) -> Any:
    if not step.transfer.streams:
        return step.batch
    with step.transfer.feed([lambda: step.batch]) as next_part:
        return step.transfer.arrive(next_part())


def _backward(step: Step, loss: Any) -> Any:
    step.gradients.free_stale()
    take([leaf for leaf in step.gradients.zeroed if leaf.grad is not None])  # those of a backward pass inside the step
    seed = step.gradients.seed(loss)
    with no_autocast(step.device):
        loss.backward(seed)
    return seed
