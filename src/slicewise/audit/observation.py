"""The trial in which audits run, and all that one call of the step gives there."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from slicewise.batch import tree
from slicewise.loss.compare import Sketch, adds_up, close
from slicewise.loss.kinks import FadedKinks, nearly_adds_up
from slicewise.memory.meter import Meter
from slicewise.state import gradients
from slicewise.state.trial import Trial, no_autocast
from slicewise.step.result import StepResult, is_differentiable
from slicewise.step.step import Step, users_code


@contextmanager
def audit_trial(step: Step, autocast: bool, limit: float = math.inf) -> Iterator[Trial]:
    """A trial in which a sample gives the same result in any part, within a limit on memory."""
    with ExitStack() as stack:
        running = stack.enter_context(step.trial(repeatable=True))
        if not step.norms.ghost:  # ghost groups are the same in any cut, and the audit should see that they are
            stack.enter_context(step.norms.fixed())
        if not autocast:
            stack.enter_context(no_autocast(step.device))
        if limit < math.inf:
            stack.enter_context(Meter(step.device, limit))
        yield running


@dataclass
class Observation:
    """A call's loss, output, logs and changes of state; a sketch of its gradient; and whether it added to a list."""

    values: Any
    gradient: Tensor
    appended: bool

    def same_gradient(self, other: "Observation", bound: float) -> bool:
        """Whether two calls gave the same gradient."""
        return adds_up(self.gradient, [other.gradient], bound)

    def equals(self, other: "Observation", bound: float) -> bool:
        """Whether two calls gave the same in every way. Without a gradient to go by, values must be closer."""
        return self.same_gradient(other, bound) and close(
            self.values, other.values, bound if self.gradient.any() else bound / 200
        )


def observe(step: Step, running: Trial, call: Callable[[], StepResult]) -> Observation:
    """Make a call from the state at the start of a trial, and go back there."""
    running.rewind()
    before, sketch = step.snapshot(strict=True), Sketch()
    result = call()
    if is_differentiable(result.loss):
        gradients.take(step.gradients.leaves)
        with no_autocast(step.device), gradients.consumed(step.gradients.leaves, sketch.add), users_code():
            result.loss.backward(retain_graph=True)  # a part of the graph may be older than the step
    values = result.loss, result.output, [log.value for log in result.logs], before.new_values()
    kept = tree.map_tensors(values, lambda tensor: tensor.detach().clone(), objects=True)
    observation = Observation(kept, sketch.take(len(step.gradients.leaves)), before.appended())
    running.rewind()
    return observation


def observe_pair(
    first: Callable[[], Observation], second: Callable[[], Observation], bound: float, known: Observation | None = None
) -> tuple[Observation, Observation]:
    """Two observations to compare. If rounding at kinks may be all that parts them, they are made again without it.

    `known` is what `first` gives, if it has been called.
    """
    pair = known or first(), second()
    if not nearly_adds_up(pair[0].gradient, [pair[1].gradient], bound):
        return pair
    with FadedKinks():
        return first(), second()
