"""Joins the rows that each slice gave into those of the whole batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.samples import select
from slicewise.rejection import Cause, Rejected


@dataclass
class Joiner:
    """Joins tensors, arrays and lists along their sample axes.

    Attributes:
        counts: The samples in each part.
        order: The position in the joined parts of each sample of the batch, if they were reordered.
        dropped: For each part, the positions of padding that were cut off before and after its samples.
    """

    counts: Sequence[int]
    order: Sequence[int] | None = None
    dropped: Sequence[tuple[int, int]] | None = None

    def rows(self, parts: Sequence[Any], axis: int | None, repeats: int = 1) -> Any:
        """The parts as one. Each holds `repeats` runs of its rows. Without an `axis`, their sizes decide."""
        if isinstance(parts[0], list | tuple):
            items = [item for part in parts for item in part]
            return tree.rebuild_sequence(parts[0], [items[i] for i in self.order] if self.order else items)
        axis = self._guess(parts) if axis is None else axis
        if isinstance(parts[0], np.ndarray):
            joined: Any = np.concatenate(parts, axis)
        elif repeats == 1:
            joined = torch.cat(self._padded(parts, axis), axis)
        else:
            runs = [part.unflatten(axis, (repeats, -1)) for part in self._padded(parts, axis)]
            joined = torch.cat(runs, axis + 1).flatten(axis, axis + 1)
        if self.order and joined.shape[axis] != len(self.order):
            raise Rejected(Cause.USES_PADDING, "the step gives a tensor that has not one row for each sample")
        return select(joined, axis, self.order) if self.order else joined

    def _guess(self, parts: Sequence[Any]) -> int:
        sizes = [[part.shape[axis] for part in parts] for axis in range(parts[0].ndim)]
        return next((axis for axis, found in enumerate(sizes) if found == list(self.counts)), 0)

    def _padded(self, parts: Sequence[Tensor], axis: int) -> list[Tensor]:
        """Give parts of unequal length the same, with zeros where padding was dropped."""
        padded = list(parts)
        dropped = self.dropped or [(0, 0)] * len(parts)
        for other in range(parts[0].ndim):
            sizes = [part.shape[other] for part in parts]
            if other == axis or len(set(sizes)) == 1:
                continue
            trimmed = len({size + sum(cut) for size, cut in zip(sizes, dropped, strict=True)}) == 1
            for i, size in enumerate(sizes):
                margins = dropped[i] if trimmed else (0, max(sizes) - size)
                padded[i] = torch.nn.functional.pad(padded[i], (0, 0) * (parts[0].ndim - 1 - other) + margins)
        return padded
