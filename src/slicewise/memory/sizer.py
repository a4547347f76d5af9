"""Finds how many samples fit, by measuring a few and predicting the rest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch

from slicewise.memory.backoff import OomBackoff
from slicewise.memory.cost import Curve, Shape, growth
from slicewise.memory.meter import OverBudget
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.rejection import Rejected, Rejection, repeatable_errors

_LEAP = 8  # how far one measurement is trusted to reach
_TRUST = 1.1  # how far beyond the last measurement a size is used without another
_STRAIGHT_TRUST = 3  # the same, if that measurement was as predicted
_GROWN = 1.25
_MOST_BROKEN = 64  # a step that raises an error on up to this many samples cannot be measured


class Measurable(Protocol):
    """What the sizer needs to know of a batch."""

    count: int

    @property
    def shape(self) -> Shape: ...

    def load(self, indices: Sequence[int]) -> float: ...


@dataclass(frozen=True)
class SizeRequest:
    """What to find a size for.

    Attributes:
        samples: The batch.
        most: The largest size that is of any use.
        smallest: The smallest size that is allowed.
        room: The bytes that a slice may take; None not to measure.
        probe: Runs this many samples, leaves no trace, and returns the bytes held during each operation.
        confirm: A failure would be final, so only sizes that have run are used.
        unit: The step takes multiples of this many samples only.
    """

    samples: Measurable
    most: int
    smallest: int
    room: float | None
    probe: Callable[[int], Sequence[float]]
    confirm: bool = False
    unit: int = 1


class Sizer:
    """Sizes the slices of one kind of pass.

    Attributes:
        backoff: What failures have shown.
        broken: The step's error, if it fails on the samples that a measurement needs.
        least: 2 if two samples fit and one does not. A CPU convolves a single sample with a far larger workspace.
    """

    def __init__(self, device: torch.device) -> None:
        self.backoff = OomBackoff()
        self.broken: Rejection | None = None
        self.least = 1
        self._device = device
        self._curves: dict[Shape, Curve] = {}
        self._first = 1
        self._error: Rejection | None = None

    def forget(self) -> None:
        """Measure anew."""
        self.broken, self._error, self._curves, self._first = None, None, {}, 1
        self.least = 1
        self.backoff.reset()

    @property
    def group(self) -> int:
        """The samples that the step seems to take a multiple of, since it ran on so many and failed on others."""
        ran = any(curve.traces for curve in self._curves.values())
        return self._first if ran and (self._first > 2 or self.broken) else 1  # many steps fail on one sample alone

    def has_grown(self, request: SizeRequest) -> bool:
        """Whether the smallest measurement for this shape, taken again, needs clearly more than it did."""
        curve, scale = self.curve(request.samples.shape)
        if not curve.traces or self.broken:
            return False
        count = min(request.samples.count, max(request.smallest, round(min(curve.traces))))
        expected = curve.at(request.samples.load(range(count))) * scale
        try:
            return max(request.probe(count), default=0) > _GROWN * expected
        except Rejected:
            return False
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return isinstance(error, OverBudget) and _GROWN * expected < (request.room or 0)

    def limit(self, request: SizeRequest) -> int:
        """The most samples in a slice. Less than the smallest size means that even that is predicted not to fit."""
        while True:
            size = self._allowed(request)
            if request.room is None or self.broken:
                return size
            if not request.confirm and any(self._roomy(request, size, *known) for known in self._curves.items()):
                return size
            curve, scale = self.curve(request.samples.shape)
            size, probe = self._next(request, size, curve, request.room / scale)
            if probe is None:
                return size
            news = self._measure(request, probe, curve, scale)
            if news is None:  # it has been measured
                return size
            if not news:  # it does not fit, and that was known
                return min(size, probe - 1)

    def failed(self, samples: Measurable, load: float) -> None:
        """A slice of this load ran out of memory."""
        self.backoff.failed(_work(samples, load))

    def stopped(self, samples: Measurable, room: float) -> None:
        """A real run of all the samples was stopped, since it would have passed this room."""
        self.curve(samples.shape)[0].over[samples.count] = room

    def passed(self, samples: Measurable, load: float) -> None:
        """A batch ran in slices of at most this load."""
        self.backoff.passed(_work(samples, load))

    def keeps_failing(self, samples: Measurable, load: float) -> bool:
        """Whether there is no use in trying a slice of this load again."""
        return self.backoff.keeps_failing(_work(samples, load))

    def curve(self, shape: Shape) -> tuple[Curve, float]:
        """The curve of the nearest shape, and the factor that makes it safe for this one; or a new curve."""
        near = [(growth(shape, known), curve) for known, curve in self._curves.items()]
        near = [(ratios, curve) for ratios, curve in near if 0.87 <= ratios[0] <= ratios[1] <= 1.05]
        if not near:
            return self._curves.setdefault(shape, Curve()), 1.0
        (_, most), curve = min(near, key=lambda found: max(1 / found[0][0], found[0][1] ** 2))
        return curve, max(1, most) ** 2

    def allowed(self, samples: Measurable) -> float:
        """The most samples to try at once, after the failures so far."""
        return self.backoff.ceiling / _work(samples, 1)

    def _allowed(self, request: SizeRequest) -> int:
        return max(request.smallest, int(min(request.most, self.allowed(request.samples) + 1e-6)))

    def _roomy(self, request: SizeRequest, size: int, shape: Shape, curve: Curve) -> bool:
        """Whether `size` samples fit even on the worst reading of what another shape needed."""
        most = max(1, growth(request.samples.shape, shape)[1])
        if any(count <= size and budget >= (request.room or 0) for count, budget in curve.over.items()):
            return False
        return bool(curve.traces) and most < math.inf and curve.bound(size) * most**2 <= (request.room or 0)

    def _next(self, request: SizeRequest, size: int, curve: Curve, room: float) -> tuple[int, int | None]:
        """The size that is predicted to fit, and the size to measure before relying on that."""
        first = min(max(request.smallest, self._first, self.least), size)
        if not curve.traces:
            stopped = any(count <= first and budget >= room for count, budget in curve.over.items())
            if stopped and first > 2 * request.smallest:  # it has failed on all that might fit
                self.broken = self._error
            return (0, None) if stopped else (first, first)
        fitting = curve.limit(room, size)
        if len(curve.traces) == 1 and not curve.over and curve.at(curve.top) <= room and curve.top < size:
            fitting = max(fitting, math.floor(curve.top) + 1)  # one point does not tell the fixed cost
        top = max(self._count(request, curve.top), 1)
        if request.confirm or len(curve.traces) == 1:
            return fitting, min(fitting, top * (2 if len(curve.traces) == 1 else _LEAP)) if fitting > top else None
        if fitting <= top * (_STRAIGHT_TRUST if curve.straight else _TRUST):
            return fitting, None
        return fitting, min(fitting, top * _LEAP, max(2 * top, math.ceil(fitting / _STRAIGHT_TRUST)))

    def _count(self, request: SizeRequest, load: float) -> int:
        """The most leading samples whose load has been measured."""
        count = min(request.samples.count, math.ceil(load) * 4)
        low = 0
        while low < count:
            middle = (low + count + 1) // 2
            low, count = (middle, count) if request.samples.load(range(middle)) <= load else (low, middle - 1)
        return max(low, math.floor(load))

    def _measure(self, request: SizeRequest, count: int, curve: Curve, scale: float) -> bool | None:
        """Learn from one probe. False if it failed and nothing new can come of another; None if none was needed."""
        if count < request.samples.count:
            count = max(request.smallest, count - count % request.unit)
        load = request.samples.load(range(count))
        if load in curve.traces:
            return None
        try:
            curve.add(load, np.asarray(repeatable_errors(partial(request.probe, count)), dtype=float))
            return True
        except OverBudget as error:
            news = self._stopped(request, count, curve, scale, error.by_workspace)
        except Rejected as rejected:  # the step's own error; a real fault shows again in the real run
            self._first = self._first if curve.traces else 2 * count
            self._error = rejected.rejection.without_traceback()
            if curve.traces or count >= min(_MOST_BROKEN, self._allowed(request)):
                self.broken = self._error
            return True
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.failed(request.samples, count)
            news = count > request.smallest or not self.keeps_failing(request.samples, count)
        release(self._device)
        return news

    def _stopped(self, request: SizeRequest, count: int, curve: Curve, scale: float, by_workspace: bool) -> bool:
        """Learn from a probe that passed the room; False if that was known."""
        if not curve.traces:
            self.least = 2 if by_workspace and count == 1 < self._allowed(request) else 1
            if self.least > count:
                return True
        known, curve.over[count] = count in curve.over, (request.room or 0) / scale
        return not (known and curve.traces)  # without a measurement, `_next` draws the conclusion


def _work(samples: Measurable, load: float) -> float:
    return load * max(1, sum(samples.shape))
