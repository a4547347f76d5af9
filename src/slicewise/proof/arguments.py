"""The roles of the tensors in a slice of a batch."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from slicewise.batch import tree
from slicewise.batch.samples import Column, Samples
from slicewise.batch.splitters import is_graphs, splitter_for
from slicewise.batch.tree import Path
from slicewise.proof import packed
from slicewise.proof.roles import Mixed, Split, identity
from slicewise.proof.trace import PythonColumn, Trace


def give(trace: Trace, part: Any, samples: Samples, writable: bool = True) -> None:
    """Tell a trace of a part of some samples. Its tensors are `writable` if they are copies."""
    columns = {column.path: column for column in samples.columns}
    waiting: list[tuple[Any, Path, tuple[int, ...]]] = [(part, (), ())]
    with trace.pausing():
        while waiting:
            node, path, above = waiting.pop()
            if path in columns:
                _column(trace, node, columns[path], writable)
            elif isinstance(node, Tensor):
                unknown = Mixed(f"`{tree.dotted(path)}` comes from a transfer hook that cannot be followed")
                whole = tree.at(samples.batch, path)
                trace.give(node, unknown if whole is None else None, writable, _origin(whole))
            elif not tree.is_flat(node) and id(node) not in above:
                members = reversed((tree.children(node) or {}).items())
                waiting += [(member, (*path, str(key)), (*above, id(node))) for key, member in members]


def _column(trace: Trace, value: Any, column: Column, writable: bool) -> None:
    name = tree.dotted(column.path) or "batch"
    if isinstance(value, Tensor):
        trace.give(value, Split(column.axis), writable, _origin(column.value))
    elif isinstance(value, PackedSequence):
        packed.declare(trace, value)
    elif is_graphs(value):
        _graphs(trace, value, name)
    elif splitter := splitter_for(value):
        whole, count = dict(tree.leaves(column.value, objects=True)), splitter.count(value)
        for path, leaf in tree.leaves(value, objects=True):
            if isinstance(leaf, Tensor) and leaf is not whole.get(path):
                sizes = enumerate(zip(leaf.shape, getattr(whole.get(path), "shape", ()), strict=False))
                dim = next((dim for dim, pair in sizes if pair == (count, column.count)), None)
                unknown = Mixed(f"`{name}` has a tensor without one row for each sample")
                trace.give(leaf, unknown if dim is None else Split(dim), writable, _origin(whole.get(path)))
    else:
        trace.columns.append(PythonColumn(value, column.axis, copy.copy(value)))
        for leaf in tree.tensors(value, objects=True):
            trace.give(leaf, Mixed(f"`{name}` has tensors of its own for each sample"), writable)


def _origin(whole: Any) -> Hashable:
    """A part is known by the whole's storage, since some parts are copies and others are views."""
    with torch._C.DisableTorchFunction():
        return identity(whole) if isinstance(whole, Tensor) else 0


def _graphs(trace: Trace, batch: Any, name: str) -> None:
    """PyTorch Geometric joins each attribute along one axis, and shifts those that point at nodes."""
    trace.has_graphs = True
    for store in batch.stores:
        for key, value in store.items():
            for tensor in tree.tensors(value):
                role: Split | Mixed | None = _attribute(batch, store, key, tensor) if tensor is value else None
                role = role or Mixed(f"`{name}.{key}` cannot be followed from graph to graph")
                trace.give(tensor, role, origin=(name, key))


def _attribute(batch: Any, store: Any, key: str, value: Tensor) -> Split | None:
    if key == "ptr" or key.endswith("_ptr") or len(batch.stores) > 1 or not value.ndim:
        return None
    if key == "batch" or key.endswith("_batch"):
        return Split(0, target=batch.num_graphs)
    dim, shift = batch.__cat_dim__(key, value, store), batch.__inc__(key, value, store)
    if not isinstance(dim, int | None) or not isinstance(shift, int) or shift not in (0, batch.num_nodes):
        return None
    return Split((dim or 0) % value.ndim, target=shift or None)
