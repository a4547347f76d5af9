"""The numbers at which a count stops adding up, such as the 10 of `count.clamp(min=10)` or of `if count > 10`.

Counts have no graph, and the few samples of an audit may all lie on one side of such a limit. So audits note what
the step compares its scalars with. Floors of 1 or less need no such evidence: see `weights.floored`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from slicewise.loss.tail import Scalar

TESTS = frozenset({"lt", "le", "gt", "ge"})
COMPARING = TESTS | {"clamp", "clamp_", "clamp_min", "clamp_min_", "clamp_max", "clamp_max_", "maximum", "minimum"}

_ROUNDING = 1e-6


class Comparison(NamedTuple):
    """An operation that compares or clamps scalars.

    Attributes:
        name: One of `COMPARING`.
        operands: Its operands.
        summed: Of how many elements the first of them is the sum; 0 if it is no sum, or has a gradient.
    """

    name: str
    operands: list[Scalar]
    summed: int

    def falls_short(self) -> bool:
        """Whether it tests a sum that is too small, though the sums of several such parts could be enough."""
        if not self.summed or self.name not in TESTS:
            return False
        total, limit = map(float, self.operands)
        return limit > 0 and total <= limit if self.name in ("gt", "le") else limit > 1 and total < limit


def of_factor(factors: Sequence[Scalar], comparisons: Sequence[Sequence[Comparison]]) -> frozenset[float]:
    """The limits of one factor of a loss, from its value and the comparisons in each of several calls."""
    operands, varies = [], len(set(map(_size, factors))) > 1
    for size, made in zip(map(_size, factors), comparisons, strict=True):
        # A constant factor may be a count at its limit. It may also be a weight that happens to equal a threshold.
        possible = (one for one in made if varies or one.summed)
        own = (one for one in possible if any(math.isclose(n, size, rel_tol=_ROUNDING) for n in one.operands))
        operands.append(frozenset(float(number) for one in own for number in one.operands))
    if len(set(operands)) == 1:  # nothing there depends on the samples, as with a weight that is warmed up
        return frozenset()
    return frozenset(limit for limit in frozenset.intersection(*operands) if limit > 1 + _ROUNDING)


def reached(limits: frozenset[float], factors: Sequence[Scalar]) -> float | None:
    """A limit that these values of a factor touch, or have between them."""
    sizes = list(map(_size, factors))
    low, high = min(sizes) * (1 - _ROUNDING), max(sizes) * (1 + _ROUNDING)
    return next((limit for limit in sorted(limits) if low <= limit <= high), None)


def of_branch(whole: Sequence[Comparison], in_parts: Sequence[Comparison]) -> float | None:
    """A limit that a count over all samples falls short of in some part, as in `if mask.sum() > 1`.

    Every slice of a batch may fall short of it while the batch does not, and then no guard would see a branch.
    """
    short = {float(one.operands[1]) for one in in_parts if one.falls_short()}
    return min((limit for limit in short if _most_summed(whole, limit) > _most_summed(in_parts, limit)), default=None)


def _most_summed(comparisons: Sequence[Comparison], limit: float) -> int:
    return max((one.summed for one in comparisons if one.operands[-1] == limit), default=0)


def _size(factor: Scalar) -> float:
    """The count behind a factor. A loss may be multiplied by its inverse."""
    value = abs(float(factor))
    return 1 / value if 0 < value < 1 else value
