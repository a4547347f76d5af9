"""Sizes the slices of the recompute route."""

import itertools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np

from slicewise.batch import tree
from slicewise.batch.one_piece import known_count
from slicewise.batch.samples import Samples
from slicewise.memory.cost import Curve, Shape, growth
from slicewise.memory.meter import Meter, OverBudget
from slicewise.memory.oom import is_out_of_memory, release, retry_smaller
from slicewise.memory.sizer import Sizer, SizeRequest
from slicewise.rejection import Rejected, Restart, repeatable_errors
from slicewise.replay.slicing import Slicing
from slicewise.replay.submodules import Submodules
from slicewise.routes.sizing import SliceSizer, backward_in_trial
from slicewise.state import graph
from slicewise.step.cut import Cut
from slicewise.step.step import Step

_MOST_SEARCHES = 16  # beyond that, any result that is safe will do
_MOST_TRIES = 3  # for a measurement in which the proof takes no memory of its own
_FAR_ABOVE = 1.25  # times the room: an extrapolation that is above this needs no confirming


@dataclass(frozen=True)
class _Search:
    """For a batch of some shape, with its count first: the size that fitted in a room, or 0.

    `peak` is the most that the step took, and `held` the most that it held while a slice ran.
    """

    shape: Shape
    room: float
    size: float
    peak: float
    held: float


class RecomputeSizer:
    """Outside the slices, the submodules' outputs and the loss grow with the batch. Inside, activations grow with the
    slice. Both are predicted from a few samples where the step runs on those, and else measured on the whole batch.

    Attributes:
        last: The last run or probe.
        unmeasured: The step's error, if it cannot be measured at all.
    """

    def __init__(self, sizer: SliceSizer, submodules: Submodules, end_block: Callable[[], None]) -> None:
        self.last: Slicing | None = None
        self.unmeasured: str | None = None
        self._sizer, self._submodules, self._end_block = sizer, submodules, end_block
        self._outside, self._inside = Sizer(sizer.room.budget.device), Sizer(sizer.room.budget.device)
        self._held: dict[int, Curve] = {}  # for each of the outside's curves, what is held while a slice runs
        self._searches: list[_Search] = []
        self._outside_bytes: float = 0  # the most that the latest batch is expected to hold while a slice runs
        self._fits: float = 1  # samples that are known to fit
        self._rows_each: float = 1  # the most rows that a submodule has got for each sample

    def begin(self) -> None:
        """A new batch has come."""
        self._outside.backoff.count_batch()
        self._inside.backoff.count_batch()

    def slicing(self, step: Step, count: int, size: float) -> Slicing:
        """The instructions for one call of the step."""
        self._note_rows()
        self.last = Slicing(count, size, step.device, step.function.logs, self._end_block)
        return self.last

    def limiting(self, step: Step) -> AbstractContextManager[object]:
        """Surrounds a probe inside the step, which has only what the step leaves of the room."""
        room = self._sizer.room
        if room.budget.strict and room.bytes is not None:
            return Meter(step.device, room.bytes - self._outside_bytes, guards=True)
        return room.limiting(step)

    def size(self, step: Step, cut: Cut, predict: bool) -> float:
        """The samples' worth of rows in a slice, or 0 if nothing fits."""
        samples, room = cut.samples, self._sizer.room
        self._note_rows()
        least = self._least(cut)
        if self._outside.keeps_failing(samples, samples.count) or self._inside.keeps_failing(samples, least):
            return 0
        plain = self._sizer.cut(step, samples)
        self._fits = plain.limit if isinstance(plain, Cut) else 0
        most = self._sizer.size or (math.ceil(samples.count / 2) if samples.count > 1 else 0.5)
        most = max(least, min(most, self._inside.allowed(samples)))
        if room.bytes is None or self.unmeasured:
            return max(least, min(most, self._fits or most))
        # Gradients are summed inside the replays, so here they are part of what is measured.
        space = room.bytes + room.before_gradients(step)
        size: float | None = None
        on_parts = bool(known_count(samples)) and not samples.shared
        if predict and self._fits and on_parts:
            size = self._predicted(step, cut, math.ceil(most), space)
        if size is None:
            size = self._searched(step, cut, most, space, on_parts and not predict)
        return min(size, most) or (least if room.insists and not room.budget.strict else 0)

    def passed(self, samples: Samples, slicing: Slicing) -> None:
        """A batch has run."""
        self._inside.passed(samples, slicing.size)
        self._outside.passed(samples, samples.count)

    def failed(self, samples: Samples, slicing: Slicing) -> None:
        """A batch has run out of memory."""
        if slicing.failed_inside:
            self._inside.failed(samples, slicing.size)
        else:
            self._outside.failed(samples, samples.count)

    def _note_rows(self) -> None:
        if self.last is not None:
            self._rows_each = max(self._rows_each, self.last.most_rows / self.last.samples)

    def _least(self, cut: Cut) -> float:
        """The size below which slices get no smaller: one row, or what batch norm needs."""
        if cut.constraints.unit > cut.constraints.multiple_of:  # ghost groups
            return min(cut.constraints.smallest, cut.samples.count)
        return 1 / self._rows_each

    def _predicted(self, step: Step, cut: Cut, most: int, room: float) -> int | None:
        """The size by measurements on a few samples; None if those cannot tell."""
        samples, unit = cut.samples, cut.constraints.multiple_of
        smallest = min(cut.constraints.smallest, samples.count)

        def probe_inside(size: int) -> list[int]:  # two slices, so that gradients exist while the second runs
            return self._probe(step, samples, min(2 * size, samples.count), size, room).inner

        def size_inside(count: int) -> int:
            curve = self._held.get(id(self._outside.curve(samples.shape)[0]))
            self._outside_bytes = curve.at(count) if curve and curve.traces else 0
            left = room - self._outside_bytes
            confirm = self._sizer.must_confirm(step)
            return self._inside.limit(SizeRequest(samples, most, smallest, left, probe_inside, confirm, unit))

        def probe_outside(count: int) -> list[int]:
            meter = self._shrinking(step, cut, count, max(smallest, min(size_inside(count), self._fits)), room)[0]
            curve = self._held.setdefault(id(self._outside.curve(samples.shape)[0]), Curve())
            curve.traces[samples.load(range(count))] = np.array([meter.trace[at] for at in meter.held], dtype=float)
            return meter.trace

        request = SizeRequest(samples, samples.count, min(2 * smallest, samples.count), room, probe_outside, unit=unit)
        if self._outside.limit(request) < samples.count and not self._outside.broken:
            return 0
        size = 0 if self._outside.broken else size_inside(samples.count)
        return size if size >= smallest and not self._inside.broken else None

    def _searched(self, step: Step, cut: Cut, most: float, room: float, try_parts: bool) -> float:
        """The size by measurements on the whole batch, each of which stops where it passes the room."""
        samples = cut.samples
        elements = sum(tensor.numel() for tensor in tree.tensors(samples.batch))  # those of shared leaves too
        shape = (float(samples.count), *samples.shape, float(elements))
        for earlier in sorted(self._searches, key=lambda search: -search.size):
            low, high = growth(shape, earlier.shape)
            if not earlier.size and low >= 1 and room <= 1.04 * earlier.room:
                return 0
            close = (low >= 0.7 and room <= 1.25 * earlier.room) or len(self._searches) >= _MOST_SEARCHES
            if earlier.size and close and earlier.peak * max(high, 1) ** 2 <= room:
                self._outside_bytes = earlier.held * max(high, 1) ** 2
                return earlier.size
        size, held, peak = 0.0, 0, 0
        try:
            if not try_parts or self._extrapolated(step, cut, most, room) <= _FAR_ABOVE * room:
                meter, size = repeatable_errors(partial(self._shrinking, step, cut, samples.count, most, room))
                held = max((meter.trace[at] for at in meter.held), default=0)
                peak = max(meter.peak, held + max(meter.inner, default=0))
        except Rejected as rejected:  # a real fault shows again in the real run
            self.unmeasured = rejected.rejection.detail
            return most
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        if not size:
            release(step.device)
        self._outside_bytes = held
        self._searches.append(_Search(shape, room, size, min(peak, room), held))
        return size

    def _extrapolated(self, step: Step, cut: Cut, most: float, room: float) -> float:
        """The whole batch's peak outside the slices, from an eighth and a quarter of it; 0 if those cannot tell.

        A probe stops only after the operation that passes the room, and on the whole batch that one can be large.
        """
        samples, unit = cut.samples, cut.constraints.multiple_of
        few = samples.count // (8 * unit) * unit
        if few < max(2, cut.constraints.smallest):
            return 0
        try:
            small, large = (
                repeatable_errors(partial(self._shrinking, step, cut, count, min(most, few), room))[0].peak
                for count in (few, 2 * few)
            )
        except Rejected:
            return 0
        eighth, quarter, whole = (samples.load(range(count)) for count in (few, 2 * few, samples.count))
        return large + (large - small) * (whole - quarter) / (quarter - eighth) if quarter > eighth else 0

    def _shrinking(self, step: Step, cut: Cut, count: int, size: float, room: float) -> tuple[Meter, float]:
        """A probe in ever smaller slices, so that only what the whole batch holds can make it fail."""

        def shrink(error: Exception) -> bool:
            nonlocal size
            self._note_rows()
            if self.last is None or not self.last.failed_inside or size <= self._least(cut):
                return False
            if not isinstance(error, OverBudget):
                self._inside.failed(cut.samples, size)
            size = max(size / 2, self._least(cut))
            return True

        meter = retry_smaller(lambda: self._probe(step, cut.samples, count, size, room), shrink, step.device)
        return meter, size

    def _probe(self, step: Step, samples: Samples, count: int, size: float, room: float) -> Meter:
        for tries in itertools.count(1):
            slicing = self.slicing(step, count, size)
            slicing.is_measured = True
            try:
                with (
                    step.trial(samples),
                    step.norms.silent(known_count(samples, count)),
                    Meter(step.device, room) as meter,
                ):
                    part, since = step.part(samples, range(count)), graph.now()
                    with self._submodules.sliced(slicing):
                        backward_in_trial(step, step.call_on_part(part), since)
            except Restart:
                continue
            if slicing.is_typical or tries >= _MOST_TRIES:
                break
        return meter
