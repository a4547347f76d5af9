"""The sum of the gradients of a batch's parts."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from slicewise.memory import cuda_graphs
from slicewise.state.compare import HALF_TYPES
from slicewise.state.gradients import consumed, take
from slicewise.state.shards import local
from slicewise.step.gradients import Gradients


class PartSums:
    """Keeps the sums out of `.grad` between backward passes, where a step that calls `zero_grad` would reach them.

    Gradients in half precision are summed in float32. In bfloat16, the 256th of many like parts would add nothing.
    """

    def __init__(self, gradients: Gradients) -> None:
        self._gradients, self._leaves = gradients, gradients.leaves
        self._halves = [leaf for leaf in self._leaves if leaf.dtype in HALF_TYPES and local(leaf) is leaf]
        self._sums: list[Tensor | None] = []
        self._wide: dict[int, Tensor] = {}  # by position in `_halves`

    def drop_others(self) -> bool:
        """Drop the gradients that a backward pass of the step's own has left, and say whether there were any."""
        return bool(take([leaf for leaf in self._leaves if leaf.grad is not None]))

    @contextmanager
    def adding(self, only: bool) -> Iterator[None]:
        """Surrounds the backward pass of one part, which may be the `only` one."""
        self._gradients.free_stale()
        fresh = [total is None for total in self._sums] if cuda_graphs.in_use() else None
        self._hand_back()
        with consumed(self._halves, self._add_wide) if self._halves and not only else nullcontext():
            yield
        self._sums = take(self._leaves)
        if cuda_graphs.in_use() and not only:  # autograd has taken the first gradient of each leaf without a copy
            for position, total in enumerate(self._sums):
                if total is not None and (not fresh or fresh[position]):
                    self._sums[position] = total.clone()

    def finish(self, factor: float) -> None:
        """Multiply the sums by a factor, and leave them in `.grad`."""
        if factor != 1:
            self._gradients.correct([*self._sums, *self._wide.values()], factor)
        self._hand_back()
        while self._wide:
            position, total = self._wide.popitem()
            self._halves[position].grad = total.to(self._halves[position].dtype)

    def _add_wide(self, position: int, gradient: Tensor) -> None:
        total = self._wide.get(position)
        if total is None:
            self._wide[position] = gradient.to(torch.float32)
        else:
            self._wide[position] = gradient.float() + total if total.is_sparse else total.add_(gradient)

    def _hand_back(self) -> None:
        for leaf, total in zip(self._leaves, self._sums, strict=False):
            if total is not None:
                leaf.grad = total
        self._sums = []
