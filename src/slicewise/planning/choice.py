"""Chooses the savings that fit in the least time."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from slicewise.planning.forecast import Forecast, Span, candidates
from slicewise.replay.savings import BlockNames, Savings

_PRICES = 7  # how many prices of time in bytes are tried
OFFLOAD_WORK = 64  # for each byte; a bus or a disk is that much slower than the device's own memory
_MOST_REFINED = 4


@dataclass(frozen=True)
class Option:
    """A set of blocks, with the time that their replays take and the peak that is left."""

    blocks: tuple[BlockNames, ...]
    spans: Sequence[Span]
    work: float
    peak: float


class Chooser:
    """The choices for one profile.

    For a price of time in bytes, the best blocks that do not overlap are found exactly, by weighted interval
    scheduling. A high price picks what is cheap to redo, such as norms and activations; a price of zero picks all
    that saves anything. A limit on a block's size makes them finer, which lowers the peak of a replay.

    Args:
        forecast: The forecast.
        forced: The blocks to use, if there is no choice.
        allows: Whether a block may be chosen.
    """

    def __init__(
        self, forecast: Forecast, forced: Sequence[BlockNames] | None, allows: Callable[[BlockNames], bool]
    ) -> None:
        self.forecast = forecast
        self._allows = allows
        self._fixed = forced is not None
        self.plain = self._option(forced or ())
        self.options = [self.plain] if self._fixed else self._sweep()

    def lowest(self, most_offloaded: float) -> tuple[Savings, float]:
        """The savings with the lowest peak, and that peak."""
        peaks = [(self.forecast.peak(option.spans, most_offloaded), option) for option in self.options]
        peak, option = min(peaks, key=lambda pair: (pair[0], pair[1].work))
        offloaded = min(self.forecast.offloadable(option.spans).sum(), most_offloaded)
        return Savings(option.blocks, int(offloaded)), peak

    def fitting(self, room: float, most_offloaded: float) -> tuple[Savings, float] | None:
        """The quickest savings that fit, and their peak. Offloading takes only what checkpointing leaves."""
        fits = sorted((option for option in self.options if option.peak <= room), key=lambda option: option.work)
        if fits:
            best = fits[0] if fits[0] is self.plain else self._refined(fits[:_MOST_REFINED], room)
            return Savings(best.blocks), best.peak
        if not most_offloaded:
            return None
        plans = [plan for option in self.options if (plan := self._offloading(option, room, most_offloaded))]
        return min(plans, key=lambda plan: plan[0])[1:] if plans else None

    def _option(self, blocks: Sequence[BlockNames]) -> Option:
        blocks = tuple(dict.fromkeys(blocks))
        spans = self.forecast.spans([block for block in blocks if self._allows(block)])
        return Option(blocks, spans, sum(span.work for span in spans), self.forecast.peak(spans))

    def _sweep(self) -> list[Option]:
        found = [(span, gain) for span, gain in candidates(self.forecast) if self._allows(span.block)]
        if not found:
            return [self.plain]
        found.sort(key=lambda pair: pair[0].calls[-1].next_call)
        ends = [span.calls[-1].next_call for span, _ in found]
        earlier = [bisect_right(ends, span.calls[0].number) for span, _ in found]
        rates = [gain / span.work for span, gain in found]
        prices = np.geomspace(0.8 * max(rates), np.quantile(rates, 0.1), _PRICES)
        choices: dict[tuple[BlockNames, ...], None] = {}
        limit = self.plain.peak / 2
        while limit >= self.plain.peak / 200:
            for price in (*prices, 1e-3 * prices[-1]):
                values = [gain - price * span.work if span.size <= limit else 0 for span, gain in found]
                choices[tuple(found[at][0].block for at in _schedule(values, earlier))] = None
            limit /= 2
        return [self.plain, *(self._option(blocks) for blocks in choices if blocks)]

    def _refined(self, fits: Sequence[Option], room: float) -> Option:
        """Do no more than is needed: the later blocks stay as they are, or are taken from a quicker option."""
        quicker = sorted((option for option in self.options if option.work < fits[0].work), key=lambda o: o.peak)
        tails = [self.plain, *quicker[:2], *quicker[len(quicker) // 2 :][:1]]
        best = min((self._spliced(head, tail, room) for head in fits for tail in tails), key=lambda o: o.work)
        for span in sorted(best.spans, key=lambda span: span.size / span.work):
            if span.block in best.blocks and span.size <= 2 * (room - best.peak):
                without = self._option([block for block in best.blocks if block != span.block])
                if without.peak <= room:
                    best = without
        return best

    def _spliced(self, head: Option, tail: Option, room: float) -> Option:
        """As few of the first blocks of `head` as fit, followed by those of `tail`."""

        def splice(count: int) -> Option:
            end = head.spans[count - 1].calls[-1].next_call if count else 0
            spans = [*head.spans[:count], *(span for span in tail.spans if span.calls[0].number >= end)]
            return self._option([span.block for span in spans])

        option = splice(bisect_left(range(len(head.spans)), True, key=lambda count: splice(count).peak <= room))
        return option if option.peak <= room else head

    def _offloading(self, option: Option, room: float, most: float) -> tuple[float, Savings, float] | None:
        """The time, the savings and the peak if an option offloads as little as fits."""
        spare = room - self.forecast.peak(option.spans, most)
        if spare < 0:
            return None
        sizes = self.forecast.offloadable(option.spans)
        in_flight = int(min(2 * sizes.max(initial=0), spare / 2))
        quotas = np.minimum(np.cumsum(sizes), most)
        at = bisect_left(quotas, True, key=lambda quota: self.forecast.peak(option.spans, quota) + in_flight <= room)
        quota = math.ceil(quotas[min(at, len(quotas) - 1)])
        peak = self.forecast.peak(option.spans, quota) + in_flight
        return option.work + OFFLOAD_WORK * quota, Savings(option.blocks, quota, in_flight=in_flight), peak


def _schedule(values: Sequence[float], earlier: Sequence[int]) -> list[int]:
    """The intervals of the greatest total value. They are sorted by their ends, and `earlier` end before each."""
    best = [0.0]
    for value, before in zip(values, earlier, strict=True):
        best.append(max(best[-1], best[before] + value))
    chosen, at = [], len(values)
    while at:
        if best[at] == best[at - 1]:
            at -= 1
        else:
            chosen.append(at - 1)
            at = earlier[at - 1]
    return chosen[::-1]
