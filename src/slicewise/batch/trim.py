"""Drops the padding that all the samples of a slice share.

The mask speaks for its own leaf alone. Another leaf of that length may have lengths of its own, as the labels of
a translation do, so a position goes only if every leaf holds its pad value there. A leaf without a pad value, such
as position ids or features with noise under the mask, is left to the check.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.samples import Column, Indices, Samples, select
from slicewise.batch.tree import Array
from slicewise.errors import SlicingError

_IGNORE_INDEX = -100
_RUN = 3  # a value that a sample repeats this often at its padded end is taken for a pad value


class Padding:
    """Where the real positions of each sample lie: under a mask that is nonzero on them, or in any other leaf.

    Attributes:
        pad_values: That of each leaf that is trimmed. A check holds only for batches with the values that it saw.
    """

    def __init__(self, samples: Samples, mask_path: str) -> None:
        self.samples = samples
        mask = _find_mask(samples, mask_path)
        real = (torch.as_tensor(mask.value) != 0).movedim(mask.axis, 0)
        self.length = real.shape[1]
        self._axes = {c.path: axes for c in samples.columns if (axes := _length_axes(c, mask, self.length))}

        # Shapes depend on these values, so the host waits for the device here, before any work is queued.
        before, after = real.cumsum(1) == 0, real.flip(1).cumsum(1).flip(1) == 0
        found: dict[Hashable, float | None] = {}
        for column in samples.columns:
            for axis in () if column is mask else self._axes.get(column.path, ()):
                values = _by_position(column, axis)
                pad = None if values is None else _pad_value(values, before.to(values.device), after.to(values.device))
                if values is not None and pad is not None:
                    real = real | (values != pad).any(2).to(real.device)
                found[column.path, axis] = pad
        self.pad_values: Hashable = frozenset(found.items())

        positions = torch.arange(self.length, device=real.device)
        if None in found.values():  # the lengths of a leaf without a pad value may be given as numbers
            for lengths in _possible_lengths(samples, self.length):
                real = real | (positions + 1 == lengths.to(real.device)[:, None])
        bounds = torch.stack([positions.where(real, self.length).amin(1), (positions + 1).where(real, 0).amax(1)])
        self._first, self._stop = bounds.cpu().numpy()
        self.lengths = np.maximum(self._stop - self._first, 1)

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


def _as_tensor(value: Any) -> Tensor | None:
    """The numbers of a dense array."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.array(value)) if value.dtype.kind in "bif" or value.dtype == np.uint8 else None
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_complex():
        return None
    return value.detach().as_subclass(Tensor)


def _by_position(column: Column, axis: int) -> Tensor | None:
    """A leaf as [samples, length, features]. NaN, which equals nothing, becomes infinity."""
    values = _as_tensor(column.value)
    if values is None or not values.numel():
        return None
    values = values.movedim((column.axis, axis), (0, 1))
    values = values.reshape(*values.shape[:2], -1)
    return values.nan_to_num(torch.inf, torch.inf, -torch.inf) if values.is_floating_point() else values


def _pad_value(values: Tensor, before: Tensor, after: Tensor) -> float | None:
    """What a leaf is padded with. `before` and `after` mark the positions on each side of the mask's real ones."""
    if values.dtype.is_signed and (values == _IGNORE_INDEX).all(2).any():
        return _IGNORE_INDEX
    changes = (values[:, 1:] != values[:, :-1]).any(2)
    if not (changes & (before[:, :-1] | after[:, 1:])).any():  # the outermost real values are merely repeated
        return None
    zeros = (values == 0).all(2)
    if (zeros & (before | after)).any() and ((values == 0) | (values == 1)).all():  # another mask
        return 0
    runs = torch.cat([values[before[:, 0], :_RUN], values[after[:, -1], -_RUN:]]).flatten(1)
    repeated = runs[(runs == runs[:, :1]).all(1), 0].cpu()
    return repeated.mode().values.item() if len(repeated) else None


def _possible_lengths(samples: Samples, length: int) -> list[Tensor]:
    """The columns with one integer for each sample that could be a length. Taking classes for lengths does no harm."""
    found = []
    for column in samples.columns:
        is_list = isinstance(column.value, list | tuple) and set(map(type, column.value)) == {int}
        values = _as_tensor(np.array(column.value) if is_list else column.value)
        if values is not None and values.numel() == samples.count and not values.is_floating_point():
            lengths = values.flatten().long()
            if lengths.max() <= length:
                found.append(lengths)
    return found


def _length_axes(column: Column, mask: Column, length: int) -> tuple[int, ...]:
    """The axis that a leaf shares with the mask: in the mask's position, or else the only one of that length."""
    if not isinstance(column.value, Array):
        return ()
    matching = tuple(axis for axis, size in enumerate(column.value.shape) if size == length and axis != column.axis)
    return (1 - mask.axis,) if 1 - mask.axis in matching else matching
