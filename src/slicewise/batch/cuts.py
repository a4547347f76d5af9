"""Divides a number of samples into slices."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class SliceConstraints:
    """What no cut may break.

    Attributes:
        unit: Slices are made of groups of this many samples; the remainder joins the last group.
        least: The fewest samples in a slice.
        multiple_of: The step itself takes whole groups of this many only. It divides `unit`.
    """

    unit: int = 1
    least: int = 1
    multiple_of: int = 1

    @property
    def smallest(self) -> int:
        """The size of the smallest slice that is allowed."""
        return math.ceil(self.least / self.unit) * self.unit


def balanced(
    count: int,
    limit: float,
    constraints: SliceConstraints | None = None,
    load: Callable[[range], float] = len,
    start: int = 0,
) -> list[range]:
    """The fewest slices whose load is within the limit, or the finest that the constraints allow.

    Their sizes differ by one group at most, so that a compiled model sees few shapes. Small ones come last.
    """
    constraints = constraints or SliceConstraints()
    groups = count // constraints.unit
    most = max(1, groups // (constraints.smallest // constraints.unit))
    pieces = min(most, math.ceil(groups / max(1, min(limit, count) // constraints.unit))) or 1
    while True:
        size, extra = divmod(groups, pieces)
        edges = [
            *accumulate([start] + [(size + (i < extra)) * constraints.unit for i in range(pieces - 1)]),
            start + count,
        ]
        slices = [range(*edge) for edge in pairwise(edges)]
        if pieces == most or all(load(piece) <= limit or len(piece) <= constraints.smallest for piece in slices):
            return slices
        pieces = min(most, pieces + math.ceil(pieces / 16))
