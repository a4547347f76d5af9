"""A batch whose samples have been found, and the taking of some of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.members import only_atoms
from slicewise.batch.splitters import splitter_for
from slicewise.batch.tree import Array, Path

Indices = Sequence[int]


@dataclass(frozen=True)
class Column:
    """A part of a batch that has one entry for each sample: an array, a list, or an object with a splitter."""

    path: Path
    value: Any
    count: int
    axis: int = 0

    def take(self, indices: Indices) -> Any:
        """The entries of some samples; a view where that is possible."""
        if splitter := splitter_for(self.value):
            return splitter.take(self.value, list(indices))
        if isinstance(self.value, Array):
            return select(self.value, self.axis, indices)
        return tree.rebuild_sequence(self.value, [self.value[i] for i in indices])

    def sizes(self) -> list[int] | None:
        """The number of elements in each sample, if samples can differ in it."""
        if splitter := splitter_for(self.value):
            return splitter.sizes(self.value) if splitter.sizes else None
        if isinstance(self.value, Array):
            return None
        if set(map(type, self.value)) == {str} or all(map(tree.is_flat, self.value)):
            return list(map(len, self.value))
        if only_atoms(self.value):
            return [1] * len(self.value)
        return [sum(_size(leaf) for _, leaf in tree.coarse_leaves(entry)) for entry in self.value]


def select(array: Any, axis: int, indices: Indices) -> Any:
    """Some positions along one axis of a tensor or a NumPy array."""
    if isinstance(array, Tensor) and array.layout != torch.strided:
        return array.to_sparse_coo().index_select(axis, torch.tensor(indices, device=array.device))
    which: slice | list[int] | Tensor
    if isinstance(indices, range):
        which = slice(indices.start, indices.stop, indices.step)
    elif isinstance(array, Tensor):  # MONAI's MetaTensor takes no list
        which = torch.tensor(indices, dtype=torch.long)
    else:
        which = list(indices)
    return array[(*[slice(None)] * axis, which)]


def copied(batch: Any, copy: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """A copy that a step may edit in place. Each tensor is copied by `copy`."""
    arrays = {path: np.array(leaf) for path, leaf in tree.coarse_leaves(batch) if isinstance(leaf, np.ndarray)}
    return tree.map_tensors(tree.replace(batch, arrays) if arrays else batch, copy)


class Samples:
    """A batch, and the columns that hold its samples. Whatever else it holds is shared by all slices.

    The columns of several loaders can differ in length. The longest gives the count, and the others are
    cut in proportion.
    """

    def __init__(self, batch: Any, columns: list[Column]) -> None:
        self.batch, self.columns = batch, columns
        self.count = max(column.count for column in columns)
        self.least = math.ceil(self.count / max(1, min(column.count for column in columns)))
        """The fewest samples in a slice that has something of every column."""

    @property
    def axes(self) -> dict[str, int]:
        """The sample axis of each column, by dotted path."""
        return {tree.dotted(column.path): column.axis for column in self.columns}

    @cached_property
    def shared(self) -> list[str]:
        """The dotted paths of the arrays that every slice gets whole."""
        rest = tree.replace(self.batch, {column.path: None for column in self.columns})
        return [tree.dotted(path) for path, leaf in tree.coarse_leaves(rest) if isinstance(leaf, Array)]

    def large_shared(self, part: Any) -> list[str]:
        """The shared tensor that is most of the batch, or of a `part` of it, if there is one."""
        leaves = tree.leaves(part) if self.shared else ()
        sizes = {
            tree.dotted(path): leaf.nbytes
            for path, leaf in leaves
            if isinstance(leaf, Tensor) and leaf.layout is torch.strided
        }
        return [path for path in self.shared if 2 * sizes.get(path, 0) > sum(sizes.values())]

    def take(self, indices: Indices) -> Any:
        """A batch of some samples, which may share memory with the whole."""
        taken = {column.path: column.take(self._scaled(indices, column.count)) for column in self.columns}
        part = tree.replace(self.batch, taken)
        encodings = getattr(part, "_encodings", None)  # a BatchEncoding's offsets and word ids
        if isinstance(encodings, list) and len(encodings) == self.count:
            part._encodings = [encodings[i] for i in indices]
        return part

    def subset(self, indices: Indices) -> "Samples":
        """Some samples, as a batch of their own."""
        part = self.take(indices)
        counts = [len(self._scaled(indices, column.count)) for column in self.columns]
        columns = [replace(c, value=tree.at(part, c.path), count=n) for c, n in zip(self.columns, counts, strict=True)]
        return Samples(part, columns)

    @cached_property
    def shape(self) -> tuple[float, ...]:
        """The mean size of a sample in each column: what the memory that a sample needs depends on."""
        dense = [_size(c.value) / self.count for c in self.columns if isinstance(c.value, Array) and self.count]
        return (*dense, float(self._ragged.mean())) if self._ragged is not None else tuple(dense)

    @cached_property
    def nbytes(self) -> int:
        """The bytes of all the dense tensors in the batch."""
        tensors = tree.tensors(self.batch, objects=True)
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor.layout is torch.strided)

    @cached_property
    def bulk(self) -> tuple[float, ...]:
        """`shape`, with the bytes outside the dense columns, and the size of the largest sample."""
        dense = [c.value for c in self.columns if isinstance(c.value, Tensor) and c.value.layout is torch.strided]
        rest = self.nbytes - sum(value.nbytes for value in dense)
        return (*self.shape, rest) if self._ragged is None else (*self.shape, rest, float(self._ragged.max()))

    def load(self, indices: Indices) -> float:
        """How many samples of mean size these amount to."""
        if self._ragged is None:
            return len(indices)
        dense = sum(self.shape[:-1])
        return float((self._ragged[list(indices)] + dense).sum() / (self.shape[-1] + dense))

    @cached_property
    def _ragged(self) -> np.ndarray | None:
        sizes = [found for column in self.columns if column.count == self.count and (found := column.sizes())]
        return np.sum(sizes, axis=0) + 1 if sizes else None

    def _scaled(self, indices: Indices, count: int) -> Indices:
        if count == self.count:
            return indices
        if isinstance(indices, range) and indices.step == 1:
            return range(indices.start * count // self.count, indices.stop * count // self.count)
        return [i * count // self.count for i in indices if (i + 1) * count // self.count > i * count // self.count]


def _size(leaf: Any) -> int:
    if isinstance(leaf, Array):
        return math.prod(leaf.shape)
    return len(leaf) if isinstance(leaf, str | bytes) or tree.is_flat(leaf) else 1
