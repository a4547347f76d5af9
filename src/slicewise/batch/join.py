"""Joins what a step returned for each slice into what it would have returned for the whole batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from slicewise.batch import tree
from slicewise.batch.samples import select
from slicewise.batch.tree import Array, Path


def growing_axes(whole: Any, parts: Sequence[Any], path: Path = ()) -> dict[Path, int | None]:
    """For each array and list in an output, the axis along which the parts add up to the whole, if there is one."""
    found: dict[Path, int | None] = {}
    if isinstance(whole, Array):
        if all(isinstance(part, Array) and part.ndim == whole.ndim for part in parts):
            sums = [sum(part.shape[axis] for part in parts) for axis in range(whole.ndim)]
            found[path] = next((axis for axis, size in enumerate(whole.shape) if size == sums[axis]), None)
        return found
    members, others = tree.children(whole, True), [tree.children(part, True) or {} for part in parts]
    if isinstance(whole, list | tuple) and members is not None and not isinstance(whole, PackedSequence):
        found[path] = 0 if whole and len(whole) == sum(map(len, others)) else None
    if members and found.get(path) is None and all(other.keys() == members.keys() for other in others):
        for key, member in members.items():
            found.update(growing_axes(member, [other[key] for other in others], (*path, str(key))))
    return found


def is_number(value: Any) -> bool:
    """Whether a value is one real number."""
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.is_complex() and value.dtype != torch.bool
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


@dataclass
class Joiner:
    """Joins outputs along their sample axes.

    Attributes:
        counts: The samples in each part.
        axes: What `growing_axes` found. For other paths the sizes of the parts decide.
        number: Merges the single numbers at a path. By default the first stands for all.
        order: The position in the joined parts of each sample of the batch, if they were reordered.
        dropped: For each part, the positions of padding that were cut off before and after its samples.
        stands_for_all: The part to take what has no axis from.
    """

    counts: Sequence[int]
    axes: Mapping[Path, int | None] = field(default_factory=dict)
    number: Callable[[Path, Sequence[Any]], Any] | None = None
    order: Sequence[int] | None = None
    dropped: Sequence[tuple[int, int]] | None = None
    stands_for_all: int = 0

    def join(self, parts: Sequence[Any], path: Path = ()) -> Any:
        """The output of the whole batch."""
        first = parts[self.stands_for_all]
        if all(map(is_number, parts)) and self.axes.get(path) is None:
            return self.number(path, parts) if self.number else first
        if all(isinstance(part, Array) for part in parts):
            return self._arrays(parts, path)
        if isinstance(first, PackedSequence):
            rows = self._reordered([row for part in parts for row in unpack_sequence(part)])
            return pack_sequence(rows, enforce_sorted=first.sorted_indices is None and self.order is None)
        is_sequence = isinstance(first, list | tuple) and not hasattr(first, "_fields") and not tree.is_value(first)
        if is_sequence and self._lists_samples(parts, path):
            return tree.rebuild_sequence(first, self._reordered([item for part in parts for item in part]))
        members = [tree.children(part, True) or {} for part in parts]
        if not any(members):
            return first
        keys = dict.fromkeys(key for found in members for key in found)
        joined = {key: self.join([m[key] for m in members if key in m], (*path, str(key))) for key in keys}
        return tree.rebuild(first, joined)

    def _lists_samples(self, parts: Sequence[Any], path: Path) -> bool:
        if path in self.axes:
            return self.axes[path] is not None
        lengths = [len(part) for part in parts]
        return len(set(lengths)) > 1 or (lengths == list(self.counts) and isinstance(parts[0], list))

    def _reordered(self, items: list[Any]) -> list[Any]:
        return [items[i] for i in self.order] if self.order and len(items) == len(self.order) else items

    def _arrays(self, parts: Sequence[Any], path: Path) -> Any:
        rank = max(part.ndim for part in parts)
        parts = [part if part.ndim == rank else part[None] for part in parts]  # a lone sample, squeezed
        axis = self.axes[path] if path in self.axes else self._guess(parts)
        if axis is None:
            return parts[self.stands_for_all]
        if isinstance(parts[0], Tensor):
            joined: Any = torch.cat(self._padded(parts, axis), axis)
        else:
            joined = np.concatenate(parts, axis)
        if self.order and joined.shape[axis] == len(self.order):
            return select(joined, axis, self.order)
        return joined

    def _guess(self, parts: Sequence[Any]) -> int | None:
        sizes = [[part.shape[axis] for part in parts] for axis in range(parts[0].ndim)]
        matching = (axis for axis, found in enumerate(sizes) if found == list(self.counts))
        return next(matching, 0 if sizes else None)

    def _padded(self, parts: Sequence[Tensor], axis: int) -> list[Tensor]:
        """Give parts of unequal length the same, with zeros where padding was dropped."""
        padded = list(parts)
        dropped = self.dropped if self.dropped and len(self.dropped) == len(parts) else [(0, 0)] * len(parts)
        for other in range(parts[0].ndim):
            sizes = [part.shape[other] for part in parts]
            if other == axis or len(set(sizes)) == 1:
                continue
            trimmed = len({size + sum(cut) for size, cut in zip(sizes, dropped, strict=True)}) == 1
            for i, size in enumerate(sizes):
                margins = dropped[i] if trimmed else (0, max(sizes) - size)
                padded[i] = torch.nn.functional.pad(padded[i], (0, 0) * (parts[0].ndim - 1 - other) + margins)
        return padded
