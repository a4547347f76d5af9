"""Finds what to checkpoint and offload, from one profile of the step for each size of input."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from slicewise.errors import SlicingError
from slicewise.memory.meter import Meter, OverBudget
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.planning.blame import Blame
from slicewise.planning.choice import OFFLOAD_WORK, Chooser
from slicewise.planning.curves import Shape, growth
from slicewise.planning.forecast import Forecast
from slicewise.planning.profile import Recorder
from slicewise.replay.blocks import all_blocks
from slicewise.replay.manager import Activations
from slicewise.replay.savings import Savings, Shortfall

Probe = Callable[[AbstractContextManager[Any], float], Meter]
"""Runs forward and backward inside a context and under a meter with a limit, and leaves no trace."""

Size = tuple[Shape, int]
"""The shape of a sample, and the number of samples."""

FORWARD = 1 / 3
"""The share of a step's time that its forward pass takes."""

_SMALLER, _LARGER = 0.8, 1.12  # how far a profile is trusted
_MOST_KEPT = 64
_CLOSE = 1.04  # rooms that differ by less share a choice, and a forecast may be too high by as much


@dataclass(frozen=True)
class Choice:
    """Savings, with the peak and the time that they are predicted to lead to. A plain step takes the time 1."""

    savings: Savings
    peak: float
    time: float


@dataclass(frozen=True)
class Needs:
    """The peak bytes of activations: as they are, with the best checkpointing, and with offloading too.

    `largest` names the submodule that needs most, or the weight whose gradient does; None stands for the step's
    own code.
    """

    plain: float
    checkpointed: float
    offloaded: float
    largest: str | None


@dataclass
class _Profiled:
    """The forecast for one size, and the choices that have been made from it, each with the peak that it aimed at."""

    forecast: Forecast
    chooser: Chooser | None = None
    choices: list[tuple[float, Choice]] = field(default_factory=list)
    lowest: Choice | None = None


class Profiles:
    """Finds the quickest savings that keep a step within its room. A new size costs one probe, and a near one none."""

    def __init__(self, activations: Activations) -> None:
        self._activations = activations
        self._profiled: dict[Size, _Profiled] = {}
        self._too_large: list[tuple[Size, float, Shortfall]] = []  # each with the room that its floor has passed
        self._out_of_reach: deque[tuple[Size, Shortfall]] = deque(maxlen=_MOST_KEPT)  # with all possible savings
        self._is_opaque = False  # the step cannot bear a profile
        self._refusals = 0

    def choose(self, size: Size, room: float, ceiling: float, probe: Probe) -> Choice | Shortfall:
        """The quickest savings within the room and the `ceiling`; else the lowest, if those are within the room."""
        self._heed_refusals()
        for known, tried, earlier in self._too_large:
            if _least_share(size, known) == 1 and room <= _CLOSE * tried:
                return earlier
        if size not in self._profiled and not self._is_opaque:
            for known, least in self._out_of_reach:
                if (needed := least.needed * _least_share(size, known)) > _CLOSE * room:
                    return Shortfall(needed)
            if near := self._from_near(size, min(room, ceiling)):
                return near
            if shortfall := self._profile(size, room, probe):
                return shortfall
        if self._is_opaque:
            return self._blind(room, ceiling)
        profiled = self._profiled[size]
        if found := self._fitting(profiled, min(room, ceiling)):
            return found
        lowest = self._lowest(profiled, room)
        if isinstance(lowest, Shortfall):
            self._out_of_reach.append((size, lowest))
        return lowest

    def needs(self, probe: Probe, limit: float, gradients: int = 0) -> Needs:
        """What a step would need under each remedy, beyond the bytes of `gradients` that the probe counts too."""
        blame = Blame(self._activations.module, self._activations.device)
        forecast = self._forecast(blame, probe, limit)
        chooser = Chooser(forecast, None, self._activations.refusals.allows)
        savings, checkpointed = chooser.lowest(0)
        peaks = chooser.plain.peak, checkpointed, chooser.lowest(math.inf)[1]
        plain, checkpointed, offloaded = (max(peak - gradients, 0) for peak in peaks)
        largest = blame.largest_part(forecast, forecast.spans(savings.blocks), gradients)
        return Needs(plain, checkpointed, offloaded, largest)

    def _heed_refusals(self) -> None:
        """Drop the choices that may hold a block which has since proved unrepeatable."""
        if self._refusals != len(self._activations.refusals.reasons):
            self._refusals = len(self._activations.refusals.reasons)
            self._profiled = {size: _Profiled(profiled.forecast) for size, profiled in self._profiled.items()}

    def _from_near(self, size: Size, target: float) -> Choice | None:
        """A choice from the profile of a size that is close to this one, on the worst reading of the difference."""
        near = [(*_growth(size, known), profiled) for known, profiled in self._profiled.items()]
        near = [(least, most, profiled) for least, most, profiled in near if least >= _SMALLER and most <= _LARGER]
        if not near:
            return None
        _, most, profiled = min(near, key=lambda found: max(1 / found[0], found[1] ** 2))
        scale = _CLOSE ** math.ceil(math.log(max(most, 1) ** 2, _CLOSE))  # attention grows with the square
        if (found := self._fitting(profiled, target / scale)) is None:
            return None
        savings = replace(found.savings, offloaded=math.ceil(found.savings.offloaded * scale))
        return Choice(savings, found.peak * scale, found.time)

    def _profile(self, size: Size, room: float, probe: Probe) -> Shortfall | None:
        recorder = Recorder(self._activations.module, self._activations.device)
        try:
            self._profiled[size] = _Profiled(self._forecast(recorder, probe, room))
        except OverBudget:
            reached = recorder.meter.peak if recorder.meter else 0
            shortfall = Shortfall(max(reached, room + 1), recorder.running[-1] if recorder.running else None)
        except Exception as error:
            if isinstance(error, SlicingError) or is_out_of_memory(error):
                raise
            self._is_opaque = True  # it cannot bear zeros or hooks; a real fault shows again
            return None
        else:
            return None
        release(self._activations.device)
        self._too_large.append((size, room, shortfall))
        return shortfall

    def _forecast(self, recorder: Recorder, probe: Probe, limit: float) -> Forecast:
        with self._activations.applied(Savings()):
            recorder.profile.floor = list(probe(recorder.recording(), limit).trace)
        return Forecast(recorder.profile)

    def _chooser(self, profiled: _Profiled) -> Chooser:
        if profiled.chooser is None:
            activations = self._activations
            forced = None if activations.can_checkpoint else activations.forced.blocks
            profiled.chooser = Chooser(profiled.forecast, forced, activations.refusals.allows)
        return profiled.chooser

    def _fitting(self, profiled: _Profiled, target: float) -> Choice | None:
        for aimed, choice in profiled.choices:
            if choice.peak <= target and (target <= _CLOSE * aimed or not choice.savings):
                return choice
        if (found := self._chooser(profiled).fitting(target, self._most_offloaded())) is None:
            return None
        profiled.choices.append((target, self._timed(profiled.forecast, *found)))
        return profiled.choices[-1][1]

    def _lowest(self, profiled: _Profiled, room: float) -> Choice | Shortfall:
        forecast = profiled.forecast
        if profiled.lowest is None:
            profiled.lowest = self._timed(forecast, *self._chooser(profiled).lowest(self._most_offloaded()))
        lowest = profiled.lowest
        if lowest.peak <= _CLOSE * room:
            return lowest
        return Shortfall(lowest.peak)

    def _timed(self, forecast: Forecast, savings: Savings, peak: float) -> Choice:
        saves = forecast.profile.saves
        forward = max(saves[-1].work if saves else 0, 1)
        replayed = min(sum(span.work for span in forecast.spans(savings.blocks)), forward)
        if self._activations.forced.offload_all:  # every other plan pays for that too
            return Choice(replace(savings, offload_all=True), peak, 1 + FORWARD * replayed / forward)
        return Choice(savings, peak, 1 + FORWARD * (replayed + OFFLOAD_WORK * savings.offloaded) / forward)

    def _blind(self, room: float, ceiling: float) -> Choice:
        """Without a forecast: every block, and once that has failed, everything offloaded too."""
        activations = self._activations
        blocks = all_blocks(activations.module) if activations.can_checkpoint else activations.forced.blocks
        if ceiling >= room or not activations.can_offload:
            return Choice(Savings(blocks, offload_all=activations.forced.offload_all), room, 1 + FORWARD)
        return Choice(Savings(blocks, offload_all=True), 1, math.inf)

    def _most_offloaded(self) -> float:
        if self._activations.forced.offload_all:
            return math.inf
        return self._activations.offload_capacity() if self._activations.can_offload else 0


def _growth(size: Size, known: Size) -> tuple[float, float]:
    """The least and the greatest ratio between the tensors of two sizes."""
    (least, most), samples = growth(size[0], known[0]), size[1] / known[1]
    # Fewer samples make up for longer ones only in part, since the cost of a length may be its square.
    return least * samples, most * (samples if samples > 1 else math.sqrt(samples))


def _least_share(size: Size, known: Size) -> float:
    """The share of another size's memory that one needs at least. Some of it is fixed, and some grows with squares."""
    ratios = growth(size[0], known[0])[0], size[1] / known[1]
    return min(math.prod(min(ratio, ratio**2) for ratio in ratios), 1)
