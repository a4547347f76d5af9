"""Finds the rows in the arguments of a submodule, and cuts them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.samples import Column, Samples
from slicewise.batch.splitters import splitter_for
from slicewise.batch.tree import Array, Path
from slicewise.replay.saved import View, storage_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

MOST_VIEWS = 4
"""More rows than this for each sample are its tokens or tiles, and no longer a few views of it."""


def sample_axes(arguments: Arguments, samples: int) -> list[tuple[int, Samples]]:
    """The leading axes that may hold the samples of a call, each with its rows. The likelier comes first."""
    ways = [(0, first)] if (first := find_rows(arguments, 0, samples)) else []
    if (second := find_rows(arguments, 1, samples)) and second.count == samples:
        ways.append((1, second))
    return sorted(ways, key=lambda way: way[1].count != samples)


def token_axes(arguments: Arguments, first: int, shortest: int) -> list[tuple[int, Samples]]:
    """The axes from the `first` on that may hold tokens, rays, points or tiles: the earliest, and the longest.

    The last is taken for features unless it is the longest, as it is for points that follow their channels.
    """
    shape = next((tensor.shape for tensor in tree.tensors(arguments) if not tensor.is_nested), ())
    axes = [axis for axis in range(first, len(shape)) if shape[axis] >= shortest and len(shape) > 2]
    earliest = [axis for axis in axes[:1] if axis < len(shape) - 1]
    longest = sorted(axes, key=lambda axis: -shape[axis])[:1]
    return [(axis, rows) for axis in dict.fromkeys(earliest + longest) if (rows := find_rows(arguments, axis, 1))]


def find_rows(arguments: Arguments, axis: int, samples: int) -> Samples | None:
    """Take one axis of the first tensor for the rows, and cut whatever else has as many."""
    if any(tensor.is_nested for tensor in tree.tensors(arguments)):
        return None
    count = next(_counts(arguments, axis, samples), 0)
    columns = [column for i, group in enumerate(arguments) for column in _columns(group, (str(i),), axis, count, True)]
    return Samples(arguments, columns) if count > 1 and columns else None


def _counts(node: Any, axis: int, samples: int = 0, depth: int = 0) -> Iterator[int]:
    if splitter := splitter_for(node):
        yield splitter.count(node)
    elif isinstance(node, Array):
        yield from node.shape[axis : axis + 1]
    elif depth > 1 and isinstance(node, list) and _lists_rows(node, samples):
        yield len(node)
    else:
        for member in (tree.children(node) or {}).values():
            yield from _counts(member, axis, samples, depth + 1)


def _lists_rows(node: list[Any], samples: int) -> bool:
    """A detector takes a list of images, but a feature pyramid is a short list of tensors that each have all rows."""
    return len(node) > 8 or len(node) == samples > 1 or (bool(node) and isinstance(node[0], str | dict))


def _columns(node: Any, path: Path, axis: int, count: int, top: bool = False) -> Iterator[Column]:
    if splitter := splitter_for(node):
        if splitter.count(node) == count:
            yield Column(path, node, count)
    elif isinstance(node, Array):
        matching = [other for other, size in enumerate(node.shape[: max(2, axis + 1)]) if size == count]
        if matching:
            yield Column(path, node, count, axis if axis in matching else matching[0])
    elif not top and isinstance(node, list) and len(node) == count and next(_counts(node[0], axis), 0) != count:
        yield Column(path, node, count)
    else:
        for key, member in (tree.children(node) or {}).items():
            yield from _columns(member, (*path, str(key)), axis, count)


def signature(rows: Samples) -> tuple[Any, ...]:
    """What the way through a submodule may depend on: which arguments are cut and how, and the flags among the rest."""
    cut = {column.path: (column.axis, getattr(column.value, "ndim", None)) for column in rows.columns}
    flags = [
        (path, leaf if isinstance(leaf, bool | str | None) else type(leaf))
        for path, leaf in tree.leaves(rows.batch)
        if not any(path[: len(at)] == at for at in cut)
    ]
    return tuple(cut.items()), tuple(flags)


def split(rows: Samples, slices: Sequence[range]) -> list[Arguments]:
    """The arguments of each slice. One `split` has one backward node; a view each would have a full-size gradient."""
    sizes = [len(piece) for piece in slices]
    pieces = {
        column.path: column.value.split(sizes, column.axis)
        if isinstance(column.value, Tensor) and column.value.layout == torch.strided
        else [column.take(piece) for piece in slices]
        for column in rows.columns
    }
    return [tree.replace(rows.batch, {path: cut[i] for path, cut in pieces.items()}) for i in range(len(slices))]


def activations(rows: Samples) -> dict[Path, Tensor]:
    """The tensors that are cut and get gradients, so that nothing else may keep them until backward."""
    plain = {c.path: c.value for c in rows.columns if type(c.value) is Tensor and storage_of(c.value)[1]}
    return {path: tensor for path, tensor in plain.items() if tensor.requires_grad and torch.is_grad_enabled()}


def with_tensors(rows: Samples, tensors: dict[Path, Tensor]) -> Samples:
    """The same rows, with other tensors at some paths."""
    columns = [replace(column, value=tensors.get(column.path, column.value)) for column in rows.columns]
    return Samples(tree.replace(rows.batch, tensors), columns)


def taken(rows: Samples, count: int) -> Arguments:
    """The arguments for any number of rows, which repeat if need be. Their graphs do not lead back to the whole's."""
    with torch.no_grad():
        part = laid_out(rows, rows.take([row % rows.count for row in range(count)]))
    for column in rows.columns:
        if isinstance(column.value, Tensor) and column.value.requires_grad:
            tree.at(part, column.path).requires_grad_()
    return part


def apart(rows: Samples, part: Arguments) -> Arguments:
    """A slice's arguments, in which each dense tensor that was cut has a storage that nothing else refers to."""
    dense = (c for c in rows.columns if isinstance(c.value, Tensor) and c.value.layout == torch.strided)
    own = {column.path: _in_own_storage(tree.at(part, column.path)) for column in dense}
    return tree.replace(part, own) if own else part


def _in_own_storage(tensor: Tensor) -> Tensor:
    """A range of a storage is another storage, on the same memory."""
    if type(tensor) is not Tensor or not storage_of(tensor)[1]:
        return tensor.clone()
    alias = View.of(tensor).on(tensor.untyped_storage()[:])
    if not tensor.requires_grad or not torch.is_grad_enabled():
        return alias
    view = tensor.view_as(tensor)
    view.data = alias
    return view


def laid_out(rows: Samples, part: Arguments) -> Arguments:
    """A slice's arguments, contiguous where the whole ones are: `view` and cuDNN's recurrent layers rely on it."""
    strided = (c for c in rows.columns if c.axis and isinstance(c.value, Tensor) and c.value.layout == torch.strided)
    dense = {c.path: tree.at(part, c.path).contiguous() for c in strided if c.value.is_contiguous()}
    return tree.replace(part, dense) if dense else part
