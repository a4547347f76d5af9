"""The loop that runs a batch. All the callbacks of a Trainer configure one engine."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from slicewise.activations.guards import ReplayFailed
from slicewise.activations.manager import Activations
from slicewise.batch import tree
from slicewise.engine import messages
from slicewise.engine.ladder import LADDER, Rung, Situation
from slicewise.engine.loader import LoaderState
from slicewise.engine.refusal import refusal
from slicewise.engine.report import Report
from slicewise.errors import Notices, SlicingError
from slicewise.layers.logits.deferred import DeferredLogits
from slicewise.memory.budget import Budget
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.rejection import Cause, Rejected, Rejection, StepFailed
from slicewise.routes.base import Outcome, Plan
from slicewise.settings import Settings, SliceSettings
from slicewise.state.skeleton import forget_modules
from slicewise.step.result import StepResult
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step

_CALL_THE_STEP_ONCE = ("whole", "recompute")  # an error on these routes is one that stock Lightning would meet too


class Engine:
    """Runs batches as the callbacks ask.

    Attributes:
        notices: Where messages go.
        settings: What the callbacks ask.
        publish: Is given the report of each batch.
        report: That of the last training batch.
        budget: The memory budget, once a batch has run.
        retries: How often memory has run out so far.
        coupled: Why training cannot run in slices, if this run or an earlier one has found that.
        stored_state: The recurrent state that an earlier run carried.
    """

    def __init__(self, notices: Notices) -> None:
        self.notices, self.settings = notices, Settings()
        self.publish: Callable[[Report], None] = lambda _: None
        self.report: Report | None = None
        self.budget: Budget | None = None
        self.retries = 0
        self.coupled: str | None = None
        self.stored_state: Mapping[str, Any] | None = None
        self._loaders: dict[tuple[str, int], LoaderState] = {}
        self._running: LoaderState | None = None
        self._activations: Activations | None = None

    def run(self, step: Step) -> StepResult:
        """Run one batch: choose a plan, run it, and on failure restore the state and choose again."""
        loader = self._running = self._loader(step)
        retries = self.settings.retries
        with step.gradients.collecting() if step.learns else nullcontext(), loader.batch(step) as samples:
            situation, start = Situation(self.settings, step, samples, loader.remedies), Rollback(step, retries)
            loader.sizer.room.copied = True
            while True:
                rung, plan = self._choose(loader, situation)
                try:
                    with loader.remedies.applied(plan.savings), start.attempt():
                        outcome = plan.route.run(step, plan, start)
                    step.gradients.agree(outcome.denominators)
                    break
                except Exception as error:
                    failure = self._rejection_for(error, users_own=rung.route in _CALL_THE_STEP_ONCE)
                    if failure is None or not retries:
                        raise
                    if step.irreversible:
                        raise messages.too_late(step) from error
                start.restore()  # outside `except`, whose traceback holds the attempt's tensors
                situation.reject(rung, failure.without_traceback())
                plan.route.update(plan, failure)
                self._recover(loader, situation, failure)
            plan.route.update(plan, None)
            report = self._report(loader, situation, plan, outcome)
            messages.announce(report, situation, plan, start.lost, self.notices)
            return self._deliver(loader, step, outcome)

    def _choose(self, loader: LoaderState, situation: Situation) -> tuple[Rung, Plan]:
        """The first rung of the ladder whose route has a plan."""
        while True:
            for rung in filter(lambda rung: rung.applies(situation), LADDER):
                if rung.drops_reserve and loader.sizer.room.budget.give_up_reserve():
                    break  # an earlier rung may fit now
                try:
                    answer = loader.routes[rung.route].plan(situation.step, situation.samples, situation.options(rung))
                except Exception as error:
                    if is_out_of_memory(error) or (answer := self._rejection_for(error, users_own=False)) is None:
                        raise
                if isinstance(answer, Plan):
                    return rung, answer
                if answer is not None:
                    situation.reject(rung, answer.without_traceback())
            else:
                if not loader.sizer.room.stretch():
                    raise refusal(self._report(loader, situation), situation, loader.sizer)
            loader.look(situation.step)

    def _rejection_for(self, error: Exception, users_own: bool) -> Rejection | None:
        """Why an attempt failed, or None for an error that must end the run."""
        if isinstance(error, Rejected):
            return error.rejection
        if isinstance(error, ReplayFailed):
            return Rejection(Cause.RESTART, str(error))
        if is_out_of_memory(error):
            return Rejection(Cause.OUT_OF_MEMORY, "memory ran out", error=error) if self.settings.slices else None
        if users_own or isinstance(error, SlicingError | StepFailed | Warning):
            return None
        self.notices.warn(messages.internal_error(error))
        return Rejection(Cause.INTERNAL_ERROR, f"slicewise itself failed ({type(error).__name__})", error=error)

    def _recover(self, loader: LoaderState, situation: Situation, failure: Rejection) -> None:
        """Get back the memory of a failed attempt, and find the room for the next."""
        if failure.cause is Cause.OUT_OF_MEMORY:
            self.retries += 1
            failures = sum(rejection.cause is Cause.OUT_OF_MEMORY for rejection in situation.rejected)
            release(situation.step.device, thorough=failures > 3)
            loader.sizer.room.budget.refresh()
        loader.look(situation.step)

    def _report(
        self, loader: LoaderState, situation: Situation, plan: Plan | None = None, outcome: Outcome | None = None
    ) -> Report:
        report = Report.of(situation, loader.sizer.room, plan, outcome)
        if situation.step.trains:
            self.report, self.coupled = report, loader.guard.coupled
        self.publish(report)
        return report

    def _deliver(self, loader: LoaderState, step: Step, outcome: Outcome) -> StepResult:
        result = outcome.result
        if step.learns:
            result.loss = step.gradients.deliver(result.loss, outcome.seed, outcome.denominators)
        elif loader.remedies.heads:
            result.output = tree.map_tensors(result.output, _real)
        return result

    def _loader(self, step: Step) -> LoaderState:
        key, asked = (step.source.stage, step.source.loader), self.settings.slices or SliceSettings()
        if key not in self._loaders:
            self.budget = self.budget or Budget(asked.cap, step.device)
            self._activations = self._activations or Activations(
                step.module, step.device, asked.activations, step.norms
            )
            loader = LoaderState(step, self.settings, self.budget, self._activations, self.notices)
            if step.learns and asked.reduction is None and asked.recompute is None:
                loader.guard.coupled = self.coupled
            if loader.windows and step.trains:
                loader.windows.stored = self.stored_state
            self._loaders[key] = loader
        return self._loaders[key]

    def close(self) -> None:
        """Drop what was cached of the module; end the thread and remove the file of offloading."""
        forget_modules()
        if self._activations:
            self._activations.close()

    def advance(self) -> tuple[bool, torch.Tensor | None]:
        """The update of a windowed run is made. Returns whether its batch is done, and then perhaps its loss."""
        return self._running.windows.advance() if self._running and self._running.windows else (True, None)

    def carried_state(self) -> Mapping[str, Any] | None:
        """The recurrent state that training carries, in plain types."""
        loader = self._loaders.get(("training", 0))
        return loader.windows.pack() if loader and loader.windows else self.stored_state


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.materialize() if isinstance(tensor, DeferredLogits) else tensor
