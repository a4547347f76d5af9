"""Drops the padding that all the samples of a slice share."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from slicewise.batch import tree
from slicewise.batch.samples import Column, Indices, Samples, select
from slicewise.batch.tree import Array
from slicewise.errors import SlicingError


class Padding:
    """Where the real positions of each sample lie, according to a mask that is nonzero on them."""

    def __init__(self, samples: Samples, mask_path: str) -> None:
        self.samples = samples
        mask = _find_mask(samples, mask_path)
        real = (torch.as_tensor(mask.value) != 0).movedim(mask.axis, 0)
        self.length = real.shape[1]
        positions = torch.arange(self.length, device=real.device)
        bounds = torch.stack([positions.where(real, self.length).amin(1), (positions + 1).where(real, 0).amax(1)])
        self._first, self._stop = bounds.cpu().numpy()  # one host-device sync: shapes depend on it
        self.lengths = np.maximum(self._stop - self._first, 1)
        self._axes = {c.path: axis for c in samples.columns if (axis := _length_axes(c, mask, self.length))}

    def dropped(self, indices: Indices) -> tuple[int, int]:
        """How many positions go from the start and from the end of these samples.

        Left padding keeps one position, from which a step that shifts its targets predicts the first token.
        Two positions remain at least, for the same steps.
        """
        chosen = list(indices)
        first = min(max(0, int(self._first[chosen].min()) - 1), max(0, self.length - 2))
        stop = min(self.length, max(int(self._stop[chosen].max()), first + 2))
        return first, self.length - stop

    def take(self, indices: Indices) -> Samples:
        """Some samples without their common padding."""
        before, after = self.dropped(indices)
        kept, columns = range(before, self.length - after), []
        for column in self.samples.columns:
            value = column.take(indices)
            for axis in self._axes.get(column.path, ()):
                value = select(value, axis, kept)
            columns.append(replace(column, value=value, count=len(indices)))
        batch: Any = tree.replace(self.samples.batch, {column.path: column.value for column in columns})
        return Samples(batch, columns)

    def longest_first(self) -> list[int]:
        """The samples by falling length."""
        return [int(i) for i in np.argsort(-self.lengths, kind="stable")]

    def runs(self, order: list[int], overhead: float) -> list[range]:
        """Divide samples of falling length so that the least work is done.

        A run costs its samples times its greatest length, plus `overhead` positions for being a slice.
        """
        lengths = self.lengths[order]
        edges = np.concatenate([[0], np.flatnonzero(np.diff(lengths)) + 1, [len(order)]])
        cost, previous = np.zeros(len(edges)), np.zeros(len(edges), dtype=int)
        for stop in range(1, len(edges)):
            options = cost[:stop] + overhead + (edges[stop] - edges[:stop]) * lengths[edges[:stop]]
            cost[stop], previous[stop] = options.min(), options.argmin()
        runs, stop = [], len(edges) - 1
        while stop:
            runs.append(range(edges[previous[stop]], edges[stop]))
            stop = previous[stop]
        return runs[::-1]


def _find_mask(samples: Samples, path: str) -> Column:
    masks = {tree.dotted(c.path): c for c in samples.columns if isinstance(c.value, Array) and c.value.ndim == 2}
    if path not in masks:
        raise SlicingError(
            f"`trim_padding` names {path!r}, which is not a [samples, length] mask in the batch. "
            + (f"Use one of {', '.join(map(repr, masks))}." if masks else "Add one, nonzero on real positions.")
        )
    if samples.least > 1:
        raise SlicingError("`trim_padding` needs the same number of samples in every part of the batch. Remove it.")
    return masks[path]


def _length_axes(column: Column, mask: Column, length: int) -> tuple[int, ...]:
    """The axis that a leaf shares with the mask: in the mask's position, or else the only one of that length."""
    if not isinstance(column.value, Array):
        return ()
    matching = tuple(axis for axis, size in enumerate(column.value.shape) if size == length and axis != column.axis)
    return (1 - mask.axis,) if 1 - mask.axis in matching else matching
