"""Real runs of a step that leave no trace, and what can be learnt from one: its time, and its gradient."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Literal

import torch
from torch import Tensor

from slicewise.state.collectives import Collectives
from slicewise.state.compare import Sketch
from slicewise.state.gradients import take
from slicewise.state.patch import overridden
from slicewise.state.randomness import RandomState
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import Trial, trial
from slicewise.step.step import Step

Purpose = Literal["memory", "time", "gradient"]

_KEEPS_BRANCHES = 1  # the variant of a trial whose single draws are close to 1, so that stochastic depth drops nothing
_MOST_TIMINGS, _ENOUGH_SECONDS = 3, 1.0


@contextmanager
def undone(step: Step, purpose: Purpose) -> Iterator[None]:
    """A block after which the module, the batch and the generators are as before. `.grad` is the caller's concern.

    For "time" no dispatch mode watches what is written, so a run for "memory" must have shown that. For "gradient"
    randomness is off, and a step that zeroes its own gradients keeps them.
    """
    manual, device = step.optimization.manual, step.device
    with ExitStack() as stack:
        stack.enter_context(step.function.muted())
        if manual:
            stack.enter_context(manual.disabled())
            for kind in set(map(type, manual.optimizers)) if purpose == "gradient" else ():
                stack.enter_context(overridden(kind, "zero_grad", lambda *_, **__: None))  # Lightning's wrappers too
        batch, module = Snapshot(None, step.batch), step.snapshot()
        if purpose == "time":
            running = Trial(module, RandomState(device), Collectives())
            stack.callback(batch.restore)
            stack.callback(running.rewind)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(running.collectives.faked())
            stack.enter_context(running.optimizers.watched())
        else:
            stack.enter_context(trial(batch, device))
            stack.enter_context(trial(module, device, purpose == "gradient", _KEEPS_BRANCHES))
        yield


def seconds_of(step: Step, run: Callable[[], object], too_long: float = math.inf) -> float:
    """The time of the quickest of a few runs, or of one that takes `too_long`.

    The first may still try a route that the next gives a rest.
    """
    times: list[float] = []
    while len(times) < _MOST_TIMINGS and sum(times) < (too_long if len(times) < 2 else _ENOUGH_SECONDS):
        with undone(step, "time"):
            start = _now(step.device)
            run()
            times.append(_now(step.device) - start)
    return min(times)


def gradient_of(step: Step, run: Callable[[], object]) -> Tensor:
    """A sketch of the gradient of a run with randomness off. A copy of the gradient itself might not fit."""
    leaves, sketch = step.gradients.leaves, Sketch()
    take(leaves)
    with undone(step, "gradient"):
        run()
    for position, gradient in enumerate(take(leaves)):
        if gradient is not None:
            sketch.add(position, gradient)
    return sketch.take(len(leaves))


def _now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return perf_counter()
