"""Measures stock Lightning on as many of a batch's samples as the device holds, and extends that to all."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from slicewise.batch.layout import Layout
from slicewise.batch.one_piece import OnePiece, known_count
from slicewise.batch.samples import Samples
from slicewise.dry.undone import gradient_of, seconds_of, undone
from slicewise.errors import SlicingError
from slicewise.memory.budget import Budget
from slicewise.memory.failures import is_users
from slicewise.memory.meter import Meter
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.memory.optimizers import OptimizerNeeds
from slicewise.planning.curves import Curve
from slicewise.planning.probes import MemoryProbes
from slicewise.planning.room import Room
from slicewise.settings import Settings, SliceSettings
from slicewise.state.gradients import set_aside, take
from slicewise.state.trial import no_autocast
from slicewise.step.step import Step

_STRIDE = 4  # times as many samples as have fitted
_MOST_FILLED = 0.9  # of the device, so that what has fitted once will fit again
_MOST_SAMPLES = 2**30


class Stock:
    """The user's step as Lightning would run it alone. Only ghost groups stay, since they are a part of the model.

    Attributes:
        samples: The batch's.
        fitted: The most of them that have run at once; 0 if none have.
        held: The bytes beside activations, by what takes them.
    """

    def __init__(self, step: Step, settings: Settings, accumulates: bool) -> None:
        asked = settings.slices or SliceSettings()
        self._step = replace(step, optimization=replace(step.optimization, updates=None))
        self._accumulates, self._curve, self._update = accumulates, Curve(), 0
        self._needs = OptimizerNeeds(step.device)
        self.samples, self.fitted = _samples_of(step, settings), 0
        room = Room(Budget(None, step.device))
        first = min(self.samples.count, asked.multiple_of * math.ceil(max(2, self.samples.least) / asked.multiple_of))
        MemoryProbes().look_first(step, self.samples, first, room.measured(self._step))  # lazy layers take shape
        room.recount()
        room.update(self._step, measure=True)
        held, self._limit = room.held, _MOST_FILLED * room.limit
        assert held is not None
        self.held = {
            "weights": held.weights,
            "gradients": held.gradient_set,
            "optimizer state": held.optimizer + self._needs.state_to_come(step.optimization.optimizers),
            "batch": self.samples.nbytes,
        }
        # A device's allocator also knows of what is none of those. The meter counts gradients and a copy of the batch.
        others = room.total - room.limit - held.weights - held.optimizer - held.optimizer_to_come - held.batch
        self._unmetered = others + held.weights + self.held["optimizer state"]
        self._measure(first, asked.multiple_of)

    def memory(self) -> int | None:
        """The most bytes that training would hold; None if the fewest samples are too many to tell."""
        if not self.fitted:
            return None
        update = self.held["gradients"] + self.held["batch"] + self._update
        return round(self._unmetered + max(self._curve.at(self.samples.count), update))

    def largest_batch(self, budget: float) -> int | None:
        """The most samples whose step would fit a budget; None for a batch whose samples are not known."""
        if isinstance(self.samples, OnePiece):
            return None
        return self._curve.limit(budget - self._unmetered, _MOST_SAMPLES) if self.fitted else 0

    def seconds(self) -> float:
        """The time of the whole batch's step and backward pass."""
        with set_aside(self._step.gradients.leaves):
            seconds = seconds_of(self._step, partial(self._run, self.fitted))
        return seconds * self.samples.count / self.samples.load(range(self.fitted))

    def gradient(self, other_draws: bool = False) -> Tensor:
        """A sketch of that of the `fitted` samples, with randomness off. What stays random can take `other_draws`."""

        def run() -> None:
            for device in {torch.device("cpu"), self._step.device} if other_draws else ():
                torch.rand(1, device=device)
            self._run(self.fitted)

        with set_aside(self._step.gradients.leaves):
            return gradient_of(self._step, run)

    def _measure(self, count: int, unit: int) -> None:
        """Go up to the whole batch. Where memory runs out, or one point is all that there is, take half."""
        tried: set[int] = set()
        while count and count not in tried and (count > self.fitted or len(self._curve.traces) < 2):
            tried.add(count)
            goes_up = count < self.samples.count
            try:
                self._curve.add(self.samples.load(range(count)), self._trace(count))
                self.fitted = max(self.fitted, count)
            except Exception as error:
                if is_out_of_memory(error):
                    goes_up = False
                elif not (goes_up and is_users(error)):  # many steps fail on a few samples
                    raise
            release(self._step.device)
            count = min(_STRIDE * count, self.samples.count) if goes_up else count // 2 // unit * unit

    def _trace(self, count: int) -> np.ndarray:
        """The bytes held during each operation of two batches, since the second finds the gradients of the first."""
        step, meter = self._step, Meter(self._step.device, self._limit)
        with set_aside(step.gradients.leaves):
            with undone(step, "memory"), meter:
                self._run(count)
                self._run(count)
            self._update = max(map(self._needs.update_peak, step.optimization.optimizers), default=0)
        return np.asarray(meter.trace, dtype=float)

    def _run(self, count: int) -> None:
        step = self._step
        function = partial(step.function.plain, hiddens=None) if step.function.takes_hiddens else None
        with step.norms.whole(known_count(self.samples, count)):
            part = step.transfer.arrive(step.move(self.samples.take(range(count))))
            loss = step.call(part, function).loss
            if step.learns and loss is not None:
                take(() if self._accumulates else step.gradients.leaves)
                with no_autocast(step.device):
                    loss.backward()


def _samples_of(step: Step, settings: Settings) -> Samples:
    axes = (settings.slices or SliceSettings()).batch_dim
    layout = Layout(settings.windows.sample_axes if settings.windows and axes == 0 else axes)
    try:
        return layout.read(step.batch, step.source.paths, step.source.batch_size)
    except SlicingError as error:
        return OnePiece(step.batch, str(error))
