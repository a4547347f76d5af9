"""Plans the savings for each batch of one loader: measure, choose, confirm, and learn from failures."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from slicewise.errors import SlicingError
from slicewise.memory.meter import Meter, OverBudget
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.planning.blame import largest_part
from slicewise.planning.choice import Chooser
from slicewise.planning.forecast import Forecast
from slicewise.planning.profile import Recorder
from slicewise.replay.blocks import all_blocks
from slicewise.replay.guards import ReplayFailed
from slicewise.replay.manager import Activations
from slicewise.replay.savings import Savings, Shortfall

Probe = Callable[[AbstractContextManager[Any], float], Meter]
"""Runs forward and backward inside a context and under a meter with a limit, and leaves no trace."""

Size = tuple[tuple[float, ...], int]
"""The shape of a sample, and the number of samples."""

_SHARES = (1, 0.7, 0.45, 0)  # of the room, after so many real failures; 0 asks for the lowest peak there is
_FIRST_PATIENCE, _MOST_PATIENCE = 8, 512  # batches
_SMALLER, _LARGER = 0.8, 1.12  # how far a measurement is trusted
_STEP = 1.04  # rooms that differ by less share a plan
_MOST_PROBES, _MOST_OVERRUNS = 6, 3
_MOST_REMEMBERED = 4096


@dataclass(frozen=True)
class _Plan:
    """Savings, with the peak that they lead to, for a room."""

    savings: Savings
    peak: float
    room: float
    lowest: bool = False

    def serves(self, room: float) -> bool:
        return self.peak <= room and (room <= _STEP * self.room or self.room == math.inf)


@dataclass
class _Measurement:
    """What is known of one size.

    Attributes:
        forecast: None if the step could not be profiled.
        error: By how many bytes real peaks have passed their forecasts.
        plans: Plans by the number of failures that they answer.
    """

    forecast: Forecast | None
    chooser: Chooser | None = None
    error: float = 0
    plans: list[tuple[int, _Plan]] = field(default_factory=list)


class Planner:
    """Finds the quickest savings that keep a step within its room.

    A new size costs two probes: one to profile the step, and one to confirm the choice. Near sizes cost none.

    Args:
        activations: The module's checkpointing and offloading.
        offload: Whether to offload what checkpointing leaves.
    """

    def __init__(self, activations: Activations, offload: bool) -> None:
        self._activations = activations
        self._offload = offload and activations.can_offload
        self._measurements: dict[Size, _Measurement] = {}
        self._answers: dict[Size, _Plan] = {}
        self._shortfalls: dict[Size, tuple[float, Shortfall]] = {}  # each with the room that was too small
        self._real_failure_age: int | None = None  # in plans, since a probe really ran out of memory
        self._refusals = 0
        self._last: _Plan | None = None
        self._failures = 0
        self._calm = 0  # batches since the number of failures changed
        self._patience = _FIRST_PATIENCE
        self._relaxed = False

    def plan(self, shape: tuple[float, ...], count: int, room: float, probe: Probe) -> Savings | Shortfall:
        """The savings for `count` samples of a shape, whose activations may take `room` bytes."""
        self._heed_refusals()
        if self._failures >= len(_SHARES):
            self.passed()  # nothing else would ever end the wait
            return Shortfall(_beyond(room, self._last.peak if self._last else 0))
        size = shape, count
        plan: _Plan | Shortfall | None = self._answers.get(size)
        if not isinstance(plan, _Plan) or not plan.serves(room):
            plan = self._known_shortfall(size, room) or self._from_near(size, room) or self._own(size, room, probe)
            if isinstance(plan, Shortfall):
                self._shortfalls.setdefault(size, (room, plan))
                return plan
            if len(self._answers) >= _MOST_REMEMBERED:
                self._answers.clear()
            self._answers[size] = plan
        self._last = plan
        return plan.savings

    def failed(self) -> None:
        """The last plan ran out of memory. The next ones will leave more room."""
        if self._relaxed:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        exhausted = self._last is not None and self._last.lowest
        self._set_failures(len(_SHARES) if exhausted else self._failures + 1, relaxed=False)

    def passed(self) -> None:
        """A batch ran. After enough of them, try whether the shortage has passed."""
        self._calm += 1
        if self._calm >= self._patience:
            if self._failures:
                self._set_failures(min(self._failures, len(_SHARES)) - 1, relaxed=True)
            else:
                self._relaxed, self._patience = False, _FIRST_PATIENCE

    def forget(self) -> None:
        """Measure anew, since the step's work has changed."""
        self._measurements.clear()
        self._answers.clear()
        self._shortfalls.clear()

    def _set_failures(self, failures: int, relaxed: bool) -> None:
        self._failures, self._calm, self._relaxed = failures, 0, relaxed
        self._answers.clear()
        self._shortfalls.clear()

    def _heed_refusals(self) -> bool:
        """Drop the plans that may hold a block which has since proved unrepeatable. True if there is a new one."""
        if self._refusals == len(self._activations.guards.refused):
            return False
        self._refusals = len(self._activations.guards.refused)
        self._answers.clear()
        for measurement in self._measurements.values():
            measurement.chooser, measurement.plans = None, []
        return True

    def _known_shortfall(self, size: Size, room: float) -> Shortfall | None:
        """What did not fit does not fit when it is larger."""
        if self._real_failure_age is not None:  # a shortage of real memory may pass
            self._real_failure_age += 1
            if self._real_failure_age > self._patience:
                self._shortfalls.clear()
                self._real_failure_age, self._patience = None, min(2 * self._patience, _MOST_PATIENCE)
        for known, (tried, shortfall) in self._shortfalls.items():
            if _growth(size, known)[0] >= 1 and (room <= tried or room < min(shortfall.needed, _STEP * tried)):
                return shortfall
        self._shortfalls.pop(size, None)
        return None

    def _from_near(self, size: Size, room: float) -> _Plan | None:
        """A plan from the measurement of a size that is close to this one, on the worst reading of the difference."""
        if size in self._measurements:
            return None
        near = [(*_growth(size, known), measurement) for known, measurement in self._measurements.items()]
        for least, most, measurement in sorted(near, key=lambda found: max(1 / max(found[0], 1e-9), found[1] ** 2)):
            if most > _LARGER or not measurement.plans:
                continue
            scale = _STEP ** math.ceil(math.log(max(most, 1) ** 2, _STEP))  # attention grows with the square
            plan = self._remembered(measurement, room / scale)
            if plan is None and least >= _SMALLER and (plan := self._choose(measurement, room / scale)):
                measurement.plans.append((self._failures, plan))
            if plan is not None and (least >= _SMALLER or not plan.savings):
                savings = replace(plan.savings, offloaded=math.ceil(plan.savings.offloaded * scale))
                return _Plan(savings, plan.peak * scale, room, plan.lowest)
        return None

    def _remembered(self, measurement: _Measurement, room: float) -> _Plan | None:
        plans = (plan for failures, plan in measurement.plans if failures == self._failures and plan.serves(room))
        return next(plans, None)

    def _own(self, size: Size, room: float, probe: Probe) -> _Plan | Shortfall:
        """A plan from a measurement of this very size, confirmed by running it."""
        if size not in self._measurements:
            measured = self._measure(room, probe)
            if isinstance(measured, Shortfall):
                return measured
            self._measurements[size] = measured
        measurement = self._measurements[size]
        if plan := self._remembered(measurement, room):
            return plan
        overruns = 0
        for _ in range(_MOST_PROBES):
            chosen = self._choose(measurement, room * (1 - 0.03 * overruns**2)) if overruns < _MOST_OVERRUNS else None
            plan = chosen or self._lowest(measurement)
            if plan.peak - measurement.error > 1.05 * room:
                return self._shortfall(measurement, room)
            peak = self._confirm(plan, room, probe)
            if self._heed_refusals():
                continue
            if peak <= room:
                if measurement.forecast is not None:
                    measurement.error += max(0, peak - plan.peak)
                plan = _Plan(plan.savings, peak, room if plan.savings or self._failures else math.inf, plan.lowest)
                measurement.plans.append((self._failures, plan))
                return plan
            if plan.lowest:
                break
            overruns += 1
        return self._shortfall(measurement, room)

    def _measure(self, room: float, probe: Probe) -> _Measurement | Shortfall:
        activations = self._activations
        recorder = Recorder(activations.module, activations.device)

        @contextmanager
        def around() -> Iterator[None]:
            with activations.applied(Savings()), recorder.recording():
                yield

        try:
            recorder.profile.floor = list(probe(around(), room).trace)
            return _Measurement(Forecast(recorder.profile))
        except SlicingError:
            raise
        except Exception as error:
            if not is_out_of_memory(error):  # it cannot bear zeros or hooks; a real fault shows again
                return _Measurement(None)
            if not isinstance(error, OverBudget):
                self._real_failure_age = 0
        release(activations.device)
        reached = recorder.meter.peak if recorder.meter else 0
        return Shortfall(_beyond(room, reached), recorder.running[-1] if recorder.running else None)

    def _confirm(self, plan: _Plan, room: float, probe: Probe) -> float:
        """The real peak of a plan; infinite if it does not fit."""
        try:
            return probe(self._activations.applied(plan.savings), room).peak
        except ReplayFailed:
            return math.inf
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not isinstance(error, OverBudget):
                self._real_failure_age = 0
        release(self._activations.device)
        return math.inf

    def _chooser(self, measurement: _Measurement) -> Chooser | None:
        if measurement.chooser is None and measurement.forecast is not None:
            activations = self._activations
            forced = None if activations.can_checkpoint else activations.forced.blocks
            measurement.chooser = Chooser(measurement.forecast, forced, activations.guards.allows)
        return measurement.chooser

    def _choose(self, measurement: _Measurement, room: float) -> _Plan | None:
        chooser = self._chooser(measurement)
        if chooser is None:
            return None
        target = room if not self._failures else _SHARES[self._failures] * min(room, chooser.plain.peak)
        found = chooser.fitting(target - measurement.error, self._most_offloaded())
        if found is None:
            return None
        return _Plan(self._with_forced(found[0]), found[1] + measurement.error, room)

    def _lowest(self, measurement: _Measurement) -> _Plan:
        chooser = self._chooser(measurement)
        if chooser is not None:
            savings, peak = chooser.lowest(self._most_offloaded())
        else:
            activations = self._activations
            blocks = all_blocks(activations.module) if activations.can_checkpoint else activations.forced.blocks
            savings, peak = Savings(blocks, offload_all=self._offload), 0
        return _Plan(self._with_forced(savings), peak + measurement.error, 0, lowest=True)

    def _shortfall(self, measurement: _Measurement, room: float) -> Shortfall:
        lowest, largest = self._lowest(measurement), None
        if measurement.forecast is not None:
            largest = largest_part(measurement.forecast, measurement.forecast.spans(lowest.savings.blocks))
        return Shortfall(_beyond(room, lowest.peak), largest)

    def _most_offloaded(self) -> float:
        if self._activations.forced.offload_all:
            return math.inf
        return self._activations.offload_capacity() if self._offload else 0

    def _with_forced(self, savings: Savings) -> Savings:
        return replace(savings, offload_all=True) if self._activations.forced.offload_all else savings


def _beyond(room: float, peak: float) -> float:
    """A lower bound on what is needed, given a peak and a room that was not enough."""
    return peak if room == math.inf else max(peak, room + 1)


def _growth(size: Size, known: Size) -> tuple[float, float]:
    """The least and the greatest ratio between the tensors of two sizes."""
    (shape, count), (known_shape, known_count) = size, known
    if len(shape) != len(known_shape):
        return 0, math.inf
    ratios = [max(new, 1) / max(old, 1) for new, old in zip(shape, known_shape, strict=True)] or [1]
    samples = count / known_count
    # Fewer samples make up for longer ones only in part, since the cost of a length may be its square.
    return min(ratios) * samples, max(ratios) * (samples if samples > 1 else math.sqrt(samples))
