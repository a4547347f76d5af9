"""Spares a loop over slices most of the cost of the meter, which can be several times that of the slices."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from slicewise.batch import tree
from slicewise.memory.meter import Meter
from slicewise.state.operations import active_interceptors, stepping_aside

_NEGLIGIBLE = 1 / 200  # of the limit


class _Metered(NamedTuple):
    """A slice with tensors of some `sizes` has `needed` some bytes, and has `left` some behind."""

    sizes: list[int]
    needed: int
    left: int


class Repeats:
    """One loop over `count` slices. The meter that guards an attempt steps aside for those that repeat an earlier one.

    An example must have needed just what the slice before it did, since a step can read sizes from its values. Nor may
    it leave much behind: the meter would not see when that is freed.
    """

    def __init__(self, count: int) -> None:
        meters = [one for one in active_interceptors() if isinstance(one, Meter) and not one.paused]
        self._meter = meters[0] if len(meters) == 1 and meters[0].guards else None
        self._count = count
        self._last: _Metered | None = None
        self._example: _Metered | None = None

    @contextmanager
    def one(self, arguments: Any) -> Iterator[None]:
        """Surrounds the work on one slice."""
        meter, example = self._meter, self._example
        if meter is None:
            yield
            return
        tensors = tree.tensors(arguments, objects=True)
        sizes = [size for tensor in tensors if not tensor.is_nested for size in tensor.shape]
        before, start, selections = meter.level, len(meter.trace), meter.selections
        if example and _is_within(sizes, example.sizes) and before + example.needed <= meter.limit:
            with stepping_aside(meter):
                yield
            meter.assume(before + example.needed, before + example.left)
            return
        yield
        metered = _Metered(sizes, max(meter.trace[start:], default=before) - before, max(meter.level - before, 0))
        is_typical = sizes and self._last and metered[:2] == self._last[:2] and meter.selections == selections
        if is_typical and metered.left * self._count <= _NEGLIGIBLE * meter.limit:
            self._example = metered
        self._last = metered


def _is_within(sizes: list[int], others: list[int]) -> bool:
    """A single row is no smaller than several: a CPU convolves it with a far larger workspace."""
    pairs = zip(sizes, others, strict=False)
    return len(sizes) == len(others) and all(size == other or 1 < size < other for size, other in pairs)
