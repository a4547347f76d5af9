"""Batch norm's running statistics, moved once by what all the groups and slices of a batch have seen.

Only deviations are squared: E[x²] - E[x]² cancels to noise under a large mean.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_HELD = 8  # slices whose statistics are kept apart before they are pooled, which takes a few operations


class Groups(NamedTuple):
    """Means and unbiased variances of groups of `size` values, with a row for each group. One needs no row."""

    size: int
    means: Tensor
    variances: Tensor


def pool(parts: Sequence[Groups]) -> Groups:
    """All the groups as a single one."""
    sizes = dict.fromkeys(part.size for part in parts if part.size)
    if not sizes:
        return parts[0]
    return reduce(_pool_two, (_pool_equal([part for part in parts if part.size == size]) for size in sizes))


def _pool_equal(parts: list[Groups]) -> Groups:
    size, dtype = parts[0].size, torch.promote_types(parts[0].means.dtype, torch.float32)
    means = _rows([part.means for part in parts]).to(dtype)
    variances = _rows([part.variances for part in parts]).to(dtype)
    if means.shape[0] == 1:
        return Groups(size, means, variances)
    total = size * means.shape[0]
    between, mean = torch.var_mean(means, 0, correction=0, keepdim=True)
    within = variances.sum(0, keepdim=True)
    return Groups(total, mean, between.mul_(total / (total - 1)).add_(within, alpha=(size - 1) / (total - 1)))


def _rows(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 and tensors[0].ndim == 2 else torch.vstack(tensors)


def _pool_two(a: Groups, b: Groups) -> Groups:
    total = a.size + b.size
    variance = (a.means - b.means).square_().mul_(a.size * b.size / total / (total - 1))
    for part in (a, b):
        variance.add_(part.variances, alpha=(part.size - 1) / (total - 1))
    return Groups(total, a.means.lerp(b.means, b.size / total), variance)


@dataclass(slots=True)
class Move:
    """What one call of a layer does to its buffers.

    Attributes:
        mean: The running mean.
        variance: The running variance.
        seen: The statistics of the call's input.
        momentum: Their weight, or None for a cumulative average over `counter` batches.
        counter: The layer's `num_batches_tracked`.
        increment: What the call adds to the counter.
    """

    mean: Tensor
    variance: Tensor
    seen: list[Groups]
    momentum: float | None
    counter: Tensor | None = None
    increment: Tensor | int = 1

    def apply(self) -> None:
        """Update the buffers as stock batch norm does."""
        if self.counter is not None:
            self.counter.add_(self.increment)
        size, mean, variance = pool(self.seen)
        if not size:
            return
        weight: Tensor | float = self.momentum or 0.0
        if self.momentum is None and self.counter is not None:
            weight = self.counter.to(mean.dtype).reciprocal().to(self.mean.dtype)
        # Through `.data`: the stock kernel bumps no version either, and a live graph may have saved these buffers.
        self.mean.data.lerp_(mean[0].to(self.mean.dtype), weight)
        self.variance.data.lerp_(variance[0].to(self.mean.dtype), weight)


class Pool:
    """One move for each call that the whole batch would have made: the j-th calls of a layer in all slices are one.

    Attributes:
        moves: By the layer's running mean and the number of the call. Each layer's are in call order.
    """

    def __init__(self) -> None:
        self.moves: dict[tuple[int, int], Move] = {}
        self._held = 0

    def add(self, moves: list[Move]) -> None:
        """Take over the moves of one slice, given in call order."""
        calls: Counter[int] = Counter()
        for move in moves:
            calls[id(move.mean)] += 1
            earlier = self.moves.setdefault((id(move.mean), calls[id(move.mean)]), move)
            if earlier is not move:
                earlier.seen = earlier.seen + move.seen
        self._held += 1
        if self._held > _MOST_HELD:
            self.merge()

    def merge(self) -> None:
        """Give each move a single group. Layers whose groups are alike are pooled together, as one of more channels."""
        alike, self._held = defaultdict(list), 0
        for move in self.moves.values():
            forms = ((part.size, part.means.shape[:-1], part.means.dtype) for part in move.seen)
            alike[(move.mean.device, *forms)].append(move)
        for moves in alike.values():
            parts = (zip(*groups, strict=True) for groups in zip(*(move.seen for move in moves), strict=True))
            size, means, variances = pool([Groups(n[0], torch.cat(m, -1), torch.cat(v, -1)) for n, m, v in parts])
            widths = [move.seen[0].means.shape[-1] for move in moves]
            for move, mean, variance in zip(moves, means.split(widths, -1), variances.split(widths, -1), strict=True):
                move.seen = [Groups(size, mean, variance)]
