"""The trial in which checks run, and all that one call of the step gives there."""

import math
import random
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from slicewise.batch import tree
from slicewise.memory.failures import users_code
from slicewise.memory.meter import Meter
from slicewise.state import gradients
from slicewise.state.compare import Sketch, close
from slicewise.state.trial import Trial, no_autocast
from slicewise.step.result import StepResult, is_differentiable
from slicewise.step.step import Step


@contextmanager
def checking(step: Step, autocast: bool, limit: float = math.inf, chance: bool = False) -> Iterator[Trial]:
    """A trial, without `chance` in torch's draws unless that is asked for, and within a limit on memory."""
    with ExitStack() as stack:
        running = stack.enter_context(step.trial(repeatable=not chance))
        if not autocast:
            stack.enter_context(no_autocast(step.device))
        if limit < math.inf:
            stack.enter_context(Meter(step.device, limit))
        yield running


@dataclass
class Observation:
    """What a call gave, by what users call it, and a sketch of its gradient."""

    values: dict[str, Any]
    gradient: Tensor

    def difference(
        self, other: "Observation", bound: float, but: Container[str] = (), near: float | None = None
    ) -> str | None:
        """The first thing in which two calls differ. Without a gradient to go by, values must be closer, or `near`."""
        near = near or (bound if self.gradient.any() else bound / 200)
        for name in {**self.values, **other.values}:
            if name not in but and not close(
                self.values.get(name), other.values.get(name), near if name == "the loss" else max(near, 1e-5)
            ):
                return name
        is_close = (self.gradient - other.gradient).norm() <= bound * other.gradient.norm()
        return None if is_close or not self.gradient.isfinite().all() else "the gradient"  # NaN shows nothing


def observe(step: Step, running: Trial, call: Callable[[], StepResult], backward: bool = True) -> Observation:
    """Make a call from the state at the start of a trial, and go back there. It may run `backward` by itself."""
    running.rewind()
    before, sketch = running.snapshot, Sketch()
    lengths = {name: len(found) for name, found in before.lists().items()}
    gradients.take(step.gradients.leaves)
    with gradients.consumed(step.gradients.leaves, sketch.add):
        result = call()
        if backward and is_differentiable(result.loss):
            with no_autocast(step.device), users_code():
                seed = step.gradients.seed(result.loss)
                result.loss.backward(seed, retain_graph=True)  # a part of the graph may be older than the step
    values = {
        "the loss": result.loss,
        "the output": result.output,
        "the draws of Python and NumPy": (random.getrandbits(30), int(np.random.randint(2**30))),
        **{f"the log `{log.name}`": log.value for log in result.logs},
        **{f"the entry of `{name}`": found[lengths.get(name, 0) :] for name, found in before.lists().items()},
        **{f"the new value of `{name}`": value for name, value in before.new_values().items()},
    }
    kept = tree.map_tensors(values, lambda tensor: tensor.detach().clone(), objects=True)
    observation = Observation(kept, sketch.take(len(step.gradients.leaves)))
    running.rewind()
    return observation
