"""Calculates from a profile what checkpointing some blocks, and offloading some bytes, would take."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slicewise.planning.profile import NEVER, ModuleCall, Profile, Storage
from slicewise.replay.checkpointed import worth_dropping
from slicewise.replay.savings import BlockNames

_CALL_OPERATIONS, _INPUT_OPERATIONS = 80, 4  # our own overhead for a call and for an input, as so many operations


@dataclass(eq=False)
class Span:
    """One occurrence of a block, and what checkpointing it would do.

    Attributes:
        dropped: The storage of each saved tensor that it drops.
        held: The storages that it keeps for its replay.
        size: The bytes that it drops.
        work: The time that its replay takes.
        replay: When the replay happens.
        level: The floor at that moment.
        done: When the last of its dropped tensors has been used.
    """

    calls: Sequence[ModuleCall]
    dropped: np.ndarray
    held: np.ndarray
    size: int
    work: float
    replay: int
    level: int
    done: int

    @cached_property
    def block(self) -> BlockNames:
        """The block."""
        return tuple(call.name for call in self.calls)

    @property
    def bookkeeping(self) -> int:
        """The bytes of its samples, its copies of buffers and its generator states, roughly."""
        return 1024 * len(self.dropped) + 6 * 1024 * len(self.calls)

    @cached_property
    def storages(self) -> np.ndarray:
        """The dropped storages, each once."""
        return np.unique(self.dropped)


class Forecast:
    """The memory of one step under any savings: its floor, plus each storage for as long as it is held."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.floor = np.array([*profile.floor, 0], dtype=float)
        self._end = len(profile.floor)
        storages = profile.storages
        self.sizes = np.array([storage.size for storage in storages], dtype=float)
        self.saves = np.array([storage.saves for storage in storages], dtype=int)
        self.freed = self._times(storage.freed for storage in storages)
        self._done = self._times(storage.done or (NEVER if storage.saves else 0) for storage in storages)
        self._needed = np.minimum(self._times(storage.needed for storage in storages), self._done)
        self._spans: dict[tuple[int, int], Span | None] = {}
        self._transients: dict[Span, float] = {}
        self._by_name: dict[str, list[ModuleCall]] = {}
        for call in profile.calls:
            self._by_name.setdefault(call.name, []).append(call)
        self.following = {call.after: call for call in profile.calls if call.after is not None}

    def span(self, calls: Sequence[ModuleCall]) -> Span | None:
        """What checkpointing some consecutive calls would do, or None if it cannot be done or drops nothing."""
        key = calls[0].number, len(calls)
        if key not in self._spans:
            self._spans[key] = self._span(calls)
        return self._spans[key]

    def spans(self, blocks: Sequence[BlockNames]) -> list[Span]:
        """The spans that checkpointing these blocks gives. As in a real run, one inside another does not count."""
        starts = {block[0]: block for block in reversed(blocks)}
        found, free = [], 0
        for call in sorted((call for name in starts for call in self._by_name.get(name, ())), key=lambda c: c.number):
            if call.number < free:
                continue
            calls = [call]
            for name in starts[call.name][1:]:
                following = self.following.get(calls[-1])
                if following is None or following.name != name:
                    break
                calls.append(following)
            free = calls[-1].next_call
            if span := self.span(calls):
                found.append(span)
        return found

    def peak(self, spans: Sequence[Span], quota: float = 0) -> float:
        """The most bytes held at once, not counting copies in flight."""
        saves, held_until, first_replay = self._holders(spans)
        kept = saves > 0
        away = self._offloaded(kept | (held_until > 0), quota)
        changes = np.zeros(self._end + 2)

        def hold(which: np.ndarray, start: np.ndarray | int, stop: np.ndarray | int) -> None:
            sizes = self.sizes[which] * np.less(start, stop)
            np.add.at(changes, np.broadcast_to(start, sizes.shape), sizes)
            np.add.at(changes, np.broadcast_to(stop, sizes.shape), -sizes)

        # The floor has a saved storage from when it is needed until it is done with.
        everything = np.arange(len(self.sizes))
        start = np.maximum(self.freed, np.where(away, first_replay, 0))
        hold(everything, start, np.where(kept, self._needed, np.minimum(held_until, self._needed)))
        hold(everything, np.maximum(start, self._done), held_until)
        for span in spans:
            own = span.storages
            hold(own, self.freed[own], np.where(kept[own], 0, span.calls[-1].end))
            twice = kept[own] | (self.freed[own] > span.replay)  # the replay makes a second copy
            hold(own, span.replay, np.where(twice, span.done, self._needed[own]))
            changes[span.calls[0].start] += span.bookkeeping
            changes[max(span.done, span.calls[0].start)] -= span.bookkeeping
        added = np.cumsum(changes)[:-1]
        replays = (span.level + added[span.replay] - span.size + self.transient(span) for span in spans)
        return float(max((self.floor + added).max(), max(replays, default=0)))

    def offloadable(self, spans: Sequence[Span]) -> np.ndarray:
        """The sizes of the storages that could be offloaded, in the order in which they would leave."""
        saves, held_until, _ = self._holders(spans)
        sizes: np.ndarray = self.sizes[(saves > 0) | (held_until > 0)]
        return sizes

    def kept(self, spans: Sequence[Span]) -> np.ndarray:
        """For each storage, whether autograd still holds it."""
        return self._holders(spans)[0] > 0

    def _holders(self, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each storage: how often autograd still holds it, until when a block does, and when one needs it."""
        saves, held_until = self.saves.copy(), np.zeros_like(self.saves)
        first_replay = np.full_like(self.saves, self._end)
        for span in spans:
            np.subtract.at(saves, span.dropped, 1)
            held_until[span.held] = np.maximum(held_until[span.held], span.done)
            first_replay[span.held] = np.minimum(first_replay[span.held], span.replay)
        return saves, held_until, first_replay

    def _offloaded(self, offered: np.ndarray, quota: float) -> np.ndarray:
        sizes = self.sizes * offered
        away: np.ndarray = offered & (np.cumsum(sizes) - sizes < quota)
        return away

    def _span(self, calls: Sequence[ModuleCall]) -> Span | None:
        first, last = calls[0], calls[-1]
        held = set(first.inputs)
        for call in calls[1:]:
            assert call.after is not None
            others = set(call.inputs) - set(call.after.outputs)
            if others and not call.keeps_inputs:
                return None
            held |= others
        if not first.keeps_inputs or not all(call.repeatable for call in calls):
            return None
        saves = [save for call in calls for save in self.profile.saves[call.first_save : call.next_save]]
        storages = [(save.storage.number, save.storage.size) if save.storage else (0, 0) for save in saves]
        chosen = worth_dropping(storages, {storage.number for storage in (*held, *last.outputs)})
        if not chosen:
            return None
        dropped = [saves[at] for at in chosen]
        asked = min(dropped, key=lambda save: save.needed)
        done = min(max(save.done for save in dropped), self._end)
        overhead = self.profile.speeds.operation * (_CALL_OPERATIONS * len(calls) + _INPUT_OPERATIONS * len(held))
        return Span(
            calls,
            dropped=np.array([storages[at][0] for at in chosen], dtype=int),
            held=np.array([storage.number for storage in held], dtype=int),
            size=sum(dict(storages[at] for at in chosen).values()),
            work=overhead + (0 if asked.needed == NEVER else dropped[-1].work - first.work),
            replay=min(asked.needed, self._end),
            level=asked.level,
            done=done,
        )

    def transient(self, span: Span) -> float:
        """The most that a replay holds: what the first run did, if neither its inputs nor its saves were freed."""
        if span not in self._transients:
            start, end = span.calls[0].start, span.calls[-1].end
            levels = self.floor[start:end] - span.calls[0].level
            for number in (*span.storages, *span.held):
                levels[max(self.freed[number] - start, 0) :] += self.sizes[number]
            self._transients[span] = float(levels.max(initial=span.size))
        return self._transients[span]

    def _times(self, times: Iterable[int]) -> np.ndarray:
        return np.minimum(np.array(list(times), dtype=np.int64), self._end)


def candidates(forecast: Forecast) -> Iterator[tuple[Span, float]]:
    """Every submodule's call and many runs of calls, each with the bytes that checkpointing it alone would save."""
    calls = forecast.profile.calls
    # Blocks that take the same tensor, as the layers of a DenseNet do, share the cost of keeping it.
    takers: Counter[tuple[Storage, int]] = Counter((s, call.name.count(".")) for call in calls for s in call.inputs)
    longest = max(8, 3 * math.isqrt(len(calls)))
    for call in calls:
        run = [call]
        while len(run) <= longest:
            if (len(run) <= 8 or len(run) % 4 == 0) and (span := forecast.span(tuple(run))):
                numbers, counts = np.unique(span.dropped, return_counts=True)
                freed = (counts == forecast.saves[numbers]) & (forecast.freed[numbers] <= span.replay)
                held = (forecast.profile.storages[number] for number in span.held)
                cost = sum(
                    storage.size / max(1, takers[storage, call.name.count(".")])
                    for storage in held
                    if not storage.saves and storage.freed <= span.replay
                )
                if (gain := float(forecast.sizes[numbers[freed]].sum()) - cost) > 0:
                    yield span, gain
            if run[-1] not in forecast.following:
                break
            run.append(forecast.following[run[-1]])
