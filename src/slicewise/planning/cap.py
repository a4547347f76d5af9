"""Keeps the cap by making it a shortage like any other.

An attempt that is larger than any that has passed runs for real under a meter, which raises before an operation would
pass the cap. If it finishes, it is done, and attempts that are no larger run unobserved.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from slicewise.batch.samples import Samples
from slicewise.memory.meter import Meter, raise_if_caught
from slicewise.planning.curves import Shape, growth
from slicewise.planning.room import Room
from slicewise.planning.skips import Skips
from slicewise.step.step import Step

_MOST_KEPT = 64  # sizes for each kind of plan
_MOST_GROWTH = 16  # a step that could take this many times its peak is not metered again
# Powers of two alone would never meet what a step does on every third or fifth batch.
_OFF_BEAT = (3, 210)
_STEADY_GAP = 1021  # a prime


@dataclass(frozen=True)
class AttemptSize:
    """How large an attempt is.

    Attributes:
        kind: What else its memory depends on. Only attempts of one kind compare.
        rows: The samples in the batch, and in its largest slice.
        shape: The sizes of a sample, and of what the samples share.
    """

    kind: Hashable
    rows: Shape
    shape: Shape

    def over(self, other: "AttemptSize") -> float:
        """The most times the memory of another that this one can need. Attention and pairs grow with the square."""
        if self == other:
            return 1
        return (max(1, growth(self.rows, other.rows)[1]) * max(1, growth(self.shape, other.shape)[1])) ** 2


@dataclass(frozen=True)
class _Passed:
    """An attempt that has run. It has `held` some bytes, and could `peak` with other values, with its `gradients`."""

    extent: AttemptSize
    held: int
    peak: float
    gradients: int


class CapGuard:
    """Knows which attempts at one loader's batches have passed, and meters the others."""

    def __init__(self, room: Room, skips: Skips, batches_vary: bool) -> None:
        self._room, self._skips, self._batches_vary = room, skips, batches_vary
        self._passed: dict[Hashable, list[_Passed]] = defaultdict(list)
        self._seen: deque[AttemptSize] = deque(maxlen=_MOST_KEPT)
        self._batches = 0

    def extent(self, kind: Hashable, samples: Samples, largest: float) -> AttemptSize:
        """The size of an attempt of some `kind`, with so many samples in its `largest` slice."""
        trained = self._room.held.gradient_set if self._room.held else 0
        # A CPU convolves a single sample with a far larger workspace.
        return AttemptSize((kind, trained, largest == 1), (samples.count, largest), samples.bulk)

    def covers(self, extent: AttemptSize, margin: float = 1) -> bool:
        """Whether what has passed shows that an attempt fits, even if it needs `margin` times as much."""
        room = self._room
        if not room.is_strict:  # nothing has been measured
            return any(extent.over(passed.extent) == 1 for passed in self._passed[extent.kind])
        return any(
            margin * passed.peak * extent.over(passed.extent) + max(0, room.gradients - passed.gradients) <= room.limit
            for passed in reversed(self._passed[extent.kind])
        )

    def must_meter(self, extent: AttemptSize, as_stock: bool) -> bool:
        """Whether to meter an attempt. A step may come to do more, so now and then one that has passed is."""
        if self._room.cap is None:
            return as_stock and self._room.is_strict and not self.covers(extent)
        return not self.covers(extent, margin=_MOST_GROWTH if self._batches_vary and _is_due(self._batches) else 1)

    def is_new(self, extent: AttemptSize) -> bool:
        """Whether this is the first attempt of its size in a long while."""
        if is_new := extent not in self._seen:
            self._seen.append(extent)
        return is_new

    @contextmanager
    def guarding(
        self, step: Step, extent: AttemptSize, copies: Callable[[], list[Tensor]], metered: bool, as_stock: bool
    ) -> Iterator[None]:
        """Surrounds an attempt, with its backward pass. `copies` gives what is kept to undo it."""
        room, held, peak, was_skipped = self._room, 0, 0.0, False
        if metered:
            with ExitStack() as stack:
                # The meter cannot see inside compiled code.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                meter = Meter(step.device, room.for_tensors(as_stock), guards=True)
                meter.count([*step.gradients.earlier, *step.gradients.stale, *copies()])  # `zero_grad` frees some
                with meter:
                    yield
                    raise_if_caught()
            held, peak = meter.highest, meter.worst if room.cap else meter.highest
            self._skips.note(meter)
            was_skipped = bool(room.cap) and (self._skips.is_skipping or (step.resumes and not meter.saw_backward))
        else:
            yield
        self._batches += 1
        if not was_skipped and (metered or not (room.is_strict or self.covers(extent))):
            others = [passed for passed in self._passed[extent.kind] if passed.extent != extent]
            self._passed[extent.kind] = [*others[-_MOST_KEPT:], _Passed(extent, held, peak, room.gradients)]

    def metered(self, extent: AttemptSize) -> int:
        """The most bytes that the meter has counted in an attempt of this size, or else of its kind; 0 if none."""
        passed = self._passed[extent.kind]
        return max((one.held for one in [one for one in passed if one.extent == extent] or passed), default=0)

    def failed(self, extent: AttemptSize) -> None:
        """An attempt did not fit, so none that is as large has passed."""
        self._passed[extent.kind] = [
            passed for passed in self._passed[extent.kind] if 1 < extent.over(passed.extent) < math.inf
        ]

    def forget(self) -> None:
        """The step's work has changed."""
        self._passed.clear()


def _is_due(batch: int) -> bool:
    """At batches 0, 1, 2, 4, 8 and so on up to 512, at 3 and 210, and at every 1,021st."""
    is_power_of_two = batch & (batch - 1) == 0 and batch < _STEADY_GAP
    return is_power_of_two or batch in _OFF_BEAT or batch % _STEADY_GAP == 0
