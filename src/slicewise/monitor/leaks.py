"""Decides which holders leak, and says so.

A holder can grow in three ways. It is a "chain" if its graph leads back through earlier batches, a "pile" if it gains
tensors and keeps the old ones, and a "swell" if its bytes grow faster than the batches explain.
"""

import math
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

from torch.utils.weak import WeakIdRef

from slicewise.memory.units import readable
from slicewise.monitor import graphs
from slicewise.monitor.holders import Holding
from slicewise.monitor.trend import Point, Trend
from slicewise.state import graph

_RISES = 3
_GRAPH_PATIENCE, _PATIENCE = 60, 500  # batches; a replay buffer or a cache may be full by then
_SOON = 1000  # batches
_SCALAR = 16  # bytes; a history of single numbers is harmless
_UNSEEN_LOOKS, _UNSEEN_BYTES = 6, 64 * 2**20
_KERNEL_CACHES = 2048  # batches; until then, new shapes fill the host's caches of compiled kernels

Tidying = Literal["each epoch", "next epoch"] | None
"""Whether the user has hooks around epochs or validation. One at the start of the next does not follow the last."""


@dataclass(frozen=True)
class Moment:
    """The state of training at a census.

    Attributes:
        batch: How many batches have run.
        epoch: The epoch.
        batch_size: The bytes of the last batch.
        began: The autograd clock when that batch began.
        allocated: The bytes in use on the training device.
        on_host: That device is the CPU.
        to_go: The batches left in the epoch.
        room: The free bytes on the host (True) or on the accelerator (False).
        shared: The keys of the parameters' memory.
        tidying: The user's hooks, which may empty anything.
        ending: "finished" or "failed" if there will be no other census; "failed" means out of memory.
    """

    batch: int
    epoch: int
    batch_size: int
    began: int
    allocated: int
    on_host: bool
    to_go: float
    room: Callable[[bool], float]
    shared: Callable[[], set[int]]
    tidying: Tidying = None
    ending: str | None = None


@dataclass(frozen=True)
class Leak:
    """A holder that grows.

    Attributes:
        name: Its path; None if it was not found.
        fault: What it does.
        cure: What to do about it.
        growth: Bytes a batch.
        size: The bytes that it holds, as of the last census.
        left: The batches until memory runs out.
    """

    name: str | None
    fault: str
    cure: str
    growth: float
    size: float
    left: float

    def message(self, alike: int = 0) -> str:
        """The warning, for this leak and some more of the same name in other layers."""
        subject = f"`{self.name}`" if self.name else "Something outside the module and the callbacks"
        others = f" The same goes for {alike} more like it." if alike else ""
        left = f"about {float(f'{self.left:.2g}'):,.0f} steps" if self.left < 1e9 else "over a billion steps"
        return (
            f"{subject} {self.fault}. It grows by about {readable(self.growth)} a step, and at that rate there are "
            f"{left} left before memory runs out.{others} {self.cure}"
        )


class LeakFinder:
    """Follows holders from one census to the next. It keeps no tensor alive.

    Attributes:
        leaks: Those found so far.
    """

    def __init__(self) -> None:
        self.leaks: list[Leak] = []
        self._trends: dict[tuple[str, str], Trend] = {}
        self._witnesses: dict[str, list[weakref.ref[Any]]] = {}
        self._clock = deque([(0, graph.now())], maxlen=3)  # the batch and the autograd clock of each census
        self._rest: deque[Point] = deque(maxlen=_UNSEEN_LOOKS)
        self._batch_size = 0
        self._one_shape = True

    @property
    def suspicious(self) -> bool:
        """Whether something is growing that has not been reported."""
        return any(trend.rising(2) and not self._known(name) for (name, _), trend in self._trends.items())

    def update(self, holdings: dict[str, Holding], moment: Moment) -> list[str]:
        """Take in a census, and return the warnings that are due."""
        passed = moment.batch - self._clock[-1][0]
        self.leaks = [_aged(leak, holdings, passed) for leak in self.leaks]
        self._follow(holdings, moment)
        least = _RISES - (moment.ending == "failed")
        rising = [key for key, trend in self._trends.items() if trend.rising(least)]
        groups: dict[str, list[Leak]] = {}
        for name, kind in rising:
            if self._known(name) or any(_inside(other, name) for other, _ in rising):
                continue
            if leak := self._judge(name, kind, holdings[name], moment):
                self.leaks.append(leak)
                groups.setdefault(re.sub(r"(?<=[.\[])\d+", "", name), []).append(leak)
        messages = [group[0].message(len(group) - 1) for group in groups.values()]
        if not self.leaks and (leak := self._unseen(moment, explained=bool(rising))):
            self.leaks.append(leak)
            messages.append(leak.message())
        return messages

    def _known(self, name: str) -> bool:
        found = (leak.name for leak in self.leaks if leak.name)
        return any(other == name or _inside(other, name) or _inside(name, other) for other in found)

    def _follow(self, holdings: dict[str, Holding], moment: Moment) -> None:
        if self._clock[-1][0] < moment.batch:
            self._clock.append((moment.batch, graph.now()))
        # Attention's memory goes with the square of the length.
        longer = max(moment.batch_size / (self._batch_size or moment.batch_size or 1), 1) ** 2
        self._one_shape &= self._batch_size in (0, moment.batch_size)
        self._batch_size = moment.batch_size
        gone = {key: trend for key, trend in self._trends.items() if key[0] not in holdings}
        for key, trend in gone.items():
            trend.add(Point(moment.batch, moment.epoch, 0, 0))
            if key[1] != "pile" or trend.high <= 1:
                del self._trends[key]
        for name, holding in holdings.items():
            size, pile = holding.size, self._trends.get((name, "pile"))
            more = pile is not None and round(holding.count) > pile.last.level
            for kind, level in self._levels(name, holding, moment):
                point = Point(moment.batch, moment.epoch, level, size)
                if (name, kind) not in self._trends:
                    self._trends[name, kind] = Trend.at(point)
                    continue
                trend = self._trends[name, kind]
                replaced = kind == "pile" and all(ref() is None for ref in self._witnesses.get(name, ()))
                trend.add(point, replaced or (kind == "swell" and (more or level <= trend.last.level * longer)))
        self._witnesses = {name: _witnesses(holding) for name, holding in holdings.items()}

    def _levels(self, name: str, holding: Holding, moment: Moment) -> Iterator[tuple[str, float]]:
        chain = self._trends.get((name, "chain"))
        if chain or holding.graphs:
            age = 0.0
            if holding.graphs and len(self._clock) == 3 and not self._known(name):
                newest = max(holding.graphs, key=graph.number)
                if graphs.reaches(newest, self._clock[0][1], self._clock[1][1]):
                    age = chain.last.level + moment.batch - chain.last.batch if chain else 1
            yield "chain", age
        yield "pile", round(holding.count)
        yield "swell", round(holding.size)

    def _judge(self, name: str, kind: str, holding: Holding, moment: Moment) -> Leak | None:
        trend = self._trends[name, kind]
        if not trend.steady or (kind == "swell" and trend.last.level < 2 * trend.first.level):
            return None
        if not holding.graphs and (trend.growth <= _SCALAR or holding.size <= _SCALAR * holding.count):
            return None
        growth = self._growth(kind, trend, holding, moment)
        left, on_host = min((max(moment.room(host), 0) / rate, host) for host, rate in growth.items() if rate)
        # Lightning resets the metrics that are logged.
        settled = trend.outlived_epoch or not (moment.tidying or holding.metric)
        if moment.ending == "finished":
            due = trend.outlived_epoch or moment.tidying != "next epoch"
        elif moment.ending == "failed":
            due = True
        else:
            patient = trend.span < (_GRAPH_PATIENCE if holding.graphs else _PATIENCE)
            due = (settled and not patient) or left < min(_SOON, math.inf if settled else moment.to_go)
        if not due:
            return None
        return Leak(name, *_wording(kind, holding), growth[on_host], growth[on_host] * trend.span, left)

    def _growth(self, kind: str, trend: Trend, holding: Holding, moment: Moment) -> dict[bool, float]:
        """The bytes gained a batch, on the host (True) and on the accelerator (False)."""
        share = sum(b.size * b.weight for b in holding.allocations.values() if b.on_host) / (holding.size or 1)
        growth = {True: trend.growth * share, False: trend.growth * (1 - share)}
        if holding.graphs:
            newest = max(holding.graphs, key=graph.number)
            since = moment.began if graph.number(newest) >= moment.began else 0
            counted = () if kind == "chain" else holding.allocations
            host, device = graphs.weight(newest, since, moment.shared().union(counted))
            each = trend.rate * min(len(holding.graphs) / (len(holding.allocations) or 1), 1) if kind == "pile" else 1
            growth = {True: growth[True] + host * each, False: growth[False] + device * each}
        return growth

    def _unseen(self, moment: Moment, explained: bool) -> Leak | None:
        """Steady growth of the memory in use between batches, which no holder explains."""
        if explained or (self._rest and self._rest[-1].batch == moment.batch):
            self._rest.clear()
        self._rest.append(Point(moment.batch, moment.epoch, moment.allocated, moment.batch_size))
        first, last = self._rest[0], self._rest[-1]
        gained, span = last.level - first.level, last.batch - first.batch
        if len(self._rest) < _UNSEEN_LOOKS or gained < _UNSEEN_BYTES or last.size > first.size:
            return None
        if moment.on_host and not self._one_shape and first.batch < _KERNEL_CACHES:
            return None
        if any(b.level - a.level < gained / span * (b.batch - a.batch) / 2 for a, b in pairwise(self._rest)):
            return None
        left = max(moment.room(moment.on_host), 0) / gained * span
        if left > (min(_SOON, moment.to_go) if moment.tidying else _SOON) and first.batch < _PATIENCE:
            return None
        cure = "Look for tensors kept by closures, hooks, data sets and other modules' global variables."
        return Leak(None, "holds more memory after every batch", cure, gained / span, gained, left)


def _aged(leak: Leak, holdings: dict[str, Holding], batches: int) -> Leak:
    """A leak some batches later. Graphs are too dear to weigh again."""
    holding = holdings.get(leak.name, Holding()) if leak.name else None
    return replace(leak, size=leak.size + leak.growth * batches if holding is None or holding.graphs else holding.size)


def _witnesses(holding: Holding) -> list[weakref.ref[Any]]:
    """The allocations at both ends: whichever end a pile grows at, they are still there at the next census."""
    allocations = list(holding.allocations.values())
    return [WeakIdRef(allocation.owner) for allocation in allocations[:1] + allocations[-1:]]


def _inside(inner: str, outer: str) -> bool:
    return inner.startswith((f"{outer}.", f"{outer}["))


def _wording(kind: str, holding: Holding) -> tuple[str, str]:
    """The fault and its cure."""
    reset = f"Call `{holding.metric}.reset()` after each epoch, or pass the metric itself to `self.log`"
    if holding.metric:
        graphed = ", and update it with `.detach()`ed tensors" if holding.graphs else ""
        return "is the state of a metric that keeps what every step gives it", f"{reset}{graphed}."
    if kind == "chain":
        cure = "Add `.detach()` to what you store in it, or `.item()` for a running total."
        return "keeps the autograd graph of every step, each tied to the one before", cure
    if holding.graphs:
        return "keeps the autograd graph of every step", "Store `.item()` of a number, or `.detach()` of a tensor."
    return "piles up tensors", "Clear it once they have been used, bound it with `deque(maxlen=...)`, or keep a sum."
