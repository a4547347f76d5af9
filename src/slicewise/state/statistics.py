"""Follows statistics of a batch that flow back into its samples, as in `weights / weights.mean()`.

That mixes the samples, but values do not show it while the weights are all alike, as they may be in every audit.
So a trial notes such statistics, and can run once more with them changed, to see whether they matter.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef

from slicewise.state.operations import Operation, is_plain
from slicewise.state.patch import patched

DEPENDS = "depends on a statistic of all its samples, such as a mean or a maximum"

_REDUCTIONS = frozenset(
    {"sum", "nansum", "count_nonzero", "mean", "std", "var", "median", "linalg_vector_norm", "logsumexp"}
    | {"max", "min", "amax", "amin"}
)
_DIVISIONS = ("div", "div_")


class Statistics:
    """The single numbers that a call reduces tensors to. Each is known by its *extent*: the size of that tensor."""

    def __init__(self) -> None:
        self._extents: dict[int, tuple[WeakIdRef, int]] = {}  # by id, for statistics and what is computed from them
        self._spread: set[int] = set()
        self._shifted: frozenset[int] = frozenset()

    def take(self) -> frozenset[int]:
        """The extents of those that were applied to a larger tensor, since this was last asked."""
        spread, self._spread, self._extents = frozenset(self._spread), set(), {}
        return spread

    @contextmanager
    def shifted(self, extents: frozenset[int]) -> Iterator[None]:
        """A block in which the statistics with these extents get another value before they are applied."""
        with patched(self, "_shifted", extents):
            yield

    def before(self, operation: Operation, args: Any) -> None:
        """An operation is about to run."""
        if not (self._extents and operation.pointwise):
            return
        for operand in args:
            extent = self._extent(operand)
            if extent and _spreads(operation, operand, extent, args):
                self._spread.add(extent)
                if extent in self._shifted:  # in place, since autograd has saved it already
                    with torch._C.DisableTorchFunction():
                        operand.mul_(2).add_(1)

    def after(self, operation: Operation, args: Any, result: Any) -> None:
        """An operation has given a result."""
        reduces = operation.name in _REDUCTIONS
        if not (reduces or self._extents):
            return
        first = result[0] if reduces and isinstance(result, tuple) else result
        if type(first) is Tensor and first.numel() == 1:
            extent = max(map(self._extent, args), default=0)
            if reduces and is_plain(args[0]) and args[0].ndim:
                extent = max(extent, args[0].numel())
            if extent:
                self._extents[id(first)] = WeakIdRef(first), extent

    def _extent(self, value: Any) -> int:
        reference, extent = self._extents.get(id(value), (None, 0))
        return extent if reference is not None and reference() is value else 0


def _spreads(operation: Operation, statistic: Tensor, extent: int, args: Any) -> bool:
    """Whether a statistic is applied to a larger tensor. A part of one sample may have none that is larger."""
    # A whole number that is not divided by is more likely an index or a length, which must not be changed.
    is_value = statistic.is_floating_point() or (operation.name in _DIVISIONS and statistic.dtype != torch.bool)
    return is_value and (extent == 1 or any(isinstance(other, Tensor) and other.numel() > 1 for other in args))
