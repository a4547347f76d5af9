"""Predicts the memory of a step from measurements on a few samples."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.samples import Samples
from slicewise.memory.meter import OverBudget
from slicewise.memory.oom import release
from slicewise.rejection import Rejected, Rejection, repeatable_errors

Shape = tuple[float, ...]
Probe = Callable[[int], Sequence[float]]
"""Runs so many samples, leaves no trace, and returns the bytes held during each operation."""

_LEAP = 8  # how far one measurement is trusted to reach
_TRUST = 1.1  # how far beyond the last measurement a size is used without another
_STRAIGHT_TRUST = 3  # the same, if that measurement was as predicted
_MOST_BROKEN = 64  # a step that raises an error on up to this many samples cannot be measured


@dataclass
class Curve:
    """Memory against the number of samples, for inputs of one shape.

    The peak moves as the slice grows: a small slice peaks on a gradient, a large one on activations. So each
    operation of the step gets a line of its own, and the prediction is the highest of them.

    Attributes:
        traces: For each measured load, in samples of mean size, the bytes held during each operation.
        counts: The numbers of samples that have been measured.
        over: For each number of samples that was stopped at the budget, that budget.
        straight: The last measurement was as predicted, and has not raised the prediction beyond it.
    """

    traces: dict[float, np.ndarray] = field(default_factory=dict)
    counts: set[int] = field(default_factory=set)
    over: dict[int, float] = field(default_factory=dict)
    straight: bool = False

    def add(self, samples: float, trace: np.ndarray) -> None:
        """Take in a measurement."""
        peak = trace.max(initial=0)
        self.straight = len(self.traces) > 1 and samples > self.top and abs(self.at(samples) - peak) <= 0.01 * peak
        foreseen = self.at(2 * samples) if self.straight else 0
        self.traces[samples] = trace
        # A kernel that changes with the size adds entries, and `at` then takes a fixed cost for one that grows.
        self.straight = self.straight and self.at(2 * samples) <= 1.25 * foreseen

    @property
    def top(self) -> float:
        """The most samples that were measured."""
        return max(self.traces, default=0)

    def at(self, samples: float) -> float:
        """The predicted peak."""
        loads = sorted(self.traces)
        high = next((load for load in loads if load >= samples), loads[-1])
        upper = self.traces[high]
        if high == loads[0]:
            return float(upper.max(initial=0)) * max(1, samples / high)
        low = loads[loads.index(high) - 1]
        lower = self.traces[low]
        if samples > high:  # the widest base gives the steadiest slope
            low = max((load for load in loads if load <= high / 1.5), default=loads[0])
            lower = self.traces[low]
        if len(lower) != len(upper):  # the step loops over samples or branches on them
            lower, upper = lower.max(initial=0, keepdims=True), upper.max(initial=0, keepdims=True)
            if samples > high:
                lower = np.minimum(lower, upper * low / high)
        line = upper + np.maximum(upper - lower, 0) / (high - low) * (samples - high)
        if samples > high:  # what compares all pairs of samples grows faster than a line
            power = np.log(np.maximum(upper, 1) / np.maximum(lower, 1)) / math.log(high / low)
            line = np.where(power > 1, upper * (samples / high) ** np.clip(power, 1, 2), line)
        return float(line.max(initial=0))

    def bound(self, samples: float) -> float:
        """What the peak stays under even if it grows with the square of the samples."""
        return self.at(samples) if samples <= self.top else self.at(self.top) * (samples / self.top) ** 2

    def first_stopped(self, room: float) -> float:
        """The fewest samples that are known to need more than this room."""
        return min((count for count, budget in self.over.items() if budget >= 0.95 * room), default=math.inf)

    def limit(self, room: float, most: int) -> int:
        """The most samples, up to `most`, that are predicted to fit."""
        fitting, stopped = bisect_right(range(1, most + 1), room, key=self.at), self.first_stopped(room)
        return fitting if fitting < stopped else int((min(self.top, stopped - 1) + stopped) / 2)

    def next_count(self, room: float, most: int) -> int:
        """The samples to measure before `limit` can be relied on; 0 if it can be already."""
        top, fitting = max(self.counts, default=1), self.limit(room, most)
        if len(self.traces) == 1:  # one point does not tell the fixed cost
            return min(2 * top, most) if fitting > top or not self.over else 0
        if fitting <= top * (_STRAIGHT_TRUST if self.straight else _TRUST):
            return 0
        return min(fitting, top * _LEAP, max(2 * top, math.ceil(fitting / _STRAIGHT_TRUST)))


class Curves:
    """Finds how many samples fit, by measuring a few of each shape and predicting the rest.

    Attributes:
        broken: The step's error, if it fails on the samples that a measurement needs.
        least: 2 if two samples fit and one does not. A CPU convolves a single sample with a far larger workspace.
    """

    def __init__(self, device: torch.device) -> None:
        self.broken: Rejection | None = None
        self.least = 1
        self._device = device
        self._curves: dict[Shape, Curve] = {}
        self._first = 1  # the step has failed on fewer samples
        self._error: Rejection | None = None

    @property
    def group(self) -> int:
        """The samples that the step seems to take a multiple of, since it ran on so many and failed on others."""
        ran = any(curve.traces for curve in self._curves.values())
        return self._first if ran and (self._first > 2 or self.broken) else 1  # many steps fail on one sample alone

    def limit(self, samples: Samples, constraints: SliceConstraints, most: int, room: float, probe: Probe) -> int:
        """The most samples, up to `most`, that are predicted to fit; `most` itself if the step cannot be measured."""
        if room <= 0:
            return 0
        if any(_is_roomy(curve, growth(samples.shape, shape)[1], most, room) for shape, curve in self._curves.items()):
            return most
        curve, scale = self._nearest(samples.shape)
        room /= scale
        while not (self.broken or _is_roomy(curve, 1, most, room)):
            first = min(max(constraints.smallest, self._first, self.least), most)
            count = curve.next_count(room, most) if curve.traces else first
            if first < count < samples.count:
                count -= count % constraints.multiple_of
            if not count or count in curve.counts:
                return curve.limit(room, most)
            if count < curve.first_stopped(room):
                self._measure(curve, samples, count, most, room, probe)
            elif curve.traces:
                return curve.limit(room, most)
            elif self._error and first > 2 * constraints.smallest:  # it has failed on all that might fit
                self.broken = self._error
            else:
                return 0
        return most

    def stopped(self, samples: Samples, room: float) -> None:
        """A real run of all the samples was stopped, since it would have passed this room."""
        self._nearest(samples.shape)[0].over[samples.count] = room

    def was_stopped(self, samples: Samples, room: float) -> bool:
        """Whether all the samples are known to need more than this room."""
        return samples.count >= self._nearest(samples.shape)[0].first_stopped(room)

    def _nearest(self, shape: Shape) -> tuple[Curve, float]:
        """The curve of the nearest shape, and the factor that makes it safe for this one; or a new curve."""
        near = [(growth(shape, known), curve) for known, curve in self._curves.items()]
        near = [(ratios, curve) for ratios, curve in near if 0.87 <= ratios[0] <= ratios[1] <= 1.05]
        if not near:
            return self._curves.setdefault(shape, Curve()), 1.0
        (_, most), curve = min(near, key=lambda found: max(1 / found[0][0], found[0][1] ** 2))
        return curve, max(1, most) ** 2

    def _measure(self, curve: Curve, samples: Samples, count: int, most: int, room: float, probe: Probe) -> None:
        try:
            trace = repeatable_errors(partial(probe, count))
        except Rejected as rejected:  # the step's own error; a real fault shows again in the real run
            self._first = self._first if curve.traces else 2 * count
            self._error = rejected.rejection.without_traceback()
            if curve.traces or count >= min(_MOST_BROKEN, most):
                self.broken = self._error
        except OverBudget as error:
            if not curve.traces:
                self.least = (
                    2 if error.by_workspace and count == 1 and min(most, curve.first_stopped(room) - 1) >= 2 else 1
                )
            if count >= self.least:
                curve.over[count] = room
        else:
            curve.add(samples.load(range(count)), np.asarray(trace, dtype=float))
            curve.counts.add(count)
            return
        release(self._device)


def _is_roomy(curve: Curve, longer: float, count: int, room: float) -> bool:
    """Whether so many samples fit even on the worst reading of a curve, if they are so many times `longer`."""
    return bool(curve.traces) and count < curve.first_stopped(room) and curve.bound(count) * max(1, longer) ** 2 <= room


def growth(shape: Shape, measured: Shape) -> tuple[float, float]:
    """The least and the greatest ratio between the sizes in two shapes."""
    if len(shape) != len(measured):
        return 0, math.inf
    ratios = [max(new, 1) / max(old, 1) for new, old in zip(shape, measured, strict=True)]
    return min(ratios, default=1), max(ratios, default=1)
