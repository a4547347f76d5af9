"""All that one call of the step gives, for audits that compare two calls outright."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from slicewise.batch import tree
from slicewise.engine.job import Job, Result, is_differentiable
from slicewise.loss.compare import Sketch, close
from slicewise.state import gradients
from slicewise.state.trial import Trial, no_autocast


@dataclass
class Observation:
    """A call's loss, output, logs and changes of state; a sketch of its gradient; and whether it added to a list."""

    values: Any
    gradient: Tensor
    appended: bool

    def same_gradient(self, other: "Observation", bound: float) -> bool:
        """Whether two calls gave the same gradient."""
        return bool((self.gradient - other.gradient).norm() <= bound * self.gradient.norm())

    def equals(self, other: "Observation", bound: float) -> bool:
        """Whether two calls gave the same in every way. Without a gradient to go by, values must be closer."""
        return self.same_gradient(other, bound) and close(
            self.values, other.values, bound if self.gradient.any() else bound / 200
        )


def observe(job: Job, running: Trial, call: Callable[[], Result]) -> Observation:
    """Make a call from the state at the start of a trial, and go back there."""
    running.rewind()
    before, sketch = job.snapshot(strict=True), Sketch()
    result = call()
    if is_differentiable(result.loss):
        gradients.take(job.leaves)
        with no_autocast(job.device), gradients.consumed(job.leaves, sketch.add):
            result.loss.backward(retain_graph=True)  # a part of the graph may be older than the step
    values = result.loss, result.output, [log.value for log in result.logs], before.new_values()
    kept = tree.map_tensors(values, lambda tensor: tensor.detach().clone(), objects=True)
    observation = Observation(kept, sketch.take(len(job.leaves)), before.appended())
    running.rewind()
    return observation
