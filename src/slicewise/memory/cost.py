"""Predicts the memory of a step from measurements on a few samples."""

import math
from dataclasses import dataclass, field

import numpy as np

Shape = tuple[float, ...]


@dataclass
class Curve:
    """Memory against the number of samples, for inputs of one shape.

    The peak moves as the slice grows: a small slice peaks on a gradient, a large one on activations. So each
    operation of the step gets a line of its own, and the prediction is the highest of them.

    Attributes:
        traces: For each measured number of samples, the bytes held during each operation.
        over: For each number of samples that was stopped at the budget, that budget.
        straight: The last measurement was as predicted, and has not raised the prediction beyond it.
    """

    traces: dict[float, np.ndarray] = field(default_factory=dict)
    over: dict[float, float] = field(default_factory=dict)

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

    def limit(self, room: float, most: int) -> int:
        """The most samples, up to `most`, that are predicted to fit."""
        stopped = min((load for load, budget in self.over.items() if budget >= 0.95 * room), default=math.inf)
        low, high = 0, most
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.at(middle) <= room else (low, middle - 1)
        return low if low < stopped else int((min(self.top, stopped - 1) + stopped) / 2)


def growth(shape: Shape, measured: Shape) -> tuple[float, float]:
    """The least and the greatest ratio between the sizes in two shapes."""
    if len(shape) != len(measured):
        return 0, math.inf
    ratios = [max(new, 1) / max(old, 1) for new, old in zip(shape, measured, strict=True)]
    return min(ratios, default=1), max(ratios, default=1)
