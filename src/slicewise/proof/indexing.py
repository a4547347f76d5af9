"""The rules of operations that read or write by an index or a mask.

Along the samples, only an index that is known to point at rows of its own slice will do.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef

from slicewise.proof.call import BY_POSITION, COMPARES, Answer, Call, Formula, Mixes, Reduced, rule, same_for_all
from slicewise.proof.roles import Split

_MASKS = (torch.bool, torch.uint8)


def _points_at(call: Call, index: Tensor, source: Tensor, dim: int) -> Split | None:
    """The role of an index into one axis of a source, if it means the same in a slice as in the whole."""
    role, rows = call.split(index), call.split(source)
    if rows is None or rows.dim != dim:
        if role and role.target is not None:
            raise Mixes(BY_POSITION)
    elif role is None or role.target != source.shape[dim] or rows.order != 1:
        raise Mixes("picks samples by an index")
    return role


def _values_of(source: Split | None, rows: Split) -> Split:
    """Some rows that hold values of a source."""
    return rows._replace(target=source and source.target)


@rule("embedding", takes_indices=True)
def _embedding(call: Call) -> Answer:
    rows, role = call.split(call["weight"]), _points_at(call, call["indices"], call["weight"], 0)
    if role is None or (rows and (rows.dim or call["padding_idx"] >= 0)):
        raise Mixes("uses samples as weights")
    _no_frequencies(call)
    return _values_of(rows, role)


@rule("_embedding_bag _embedding_bag_forward_only", takes_indices=True)
def _embedding_bag(call: Call) -> Answer:
    """The offsets point at the first token of each bag."""
    tokens, offsets, factors = call["indices"], call["offsets"], call["per_sample_weights"]
    call.only(tokens, offsets, factors)
    call.no_index(tokens, factors)
    _no_frequencies(call)
    role = _points_at(call, offsets, tokens, 0)
    if role is None or role.target is None or role.order != 1 or call["include_last_offset"]:
        raise Mixes("takes samples by their position")
    call.agreed([(tokens, 0), (factors, 0)])
    return [role.plain()]


def _no_frequencies(call: Call) -> None:
    if call["scale_grad_by_freq"]:
        raise Mixes("scales gradients by how often a token occurs in the batch")


@rule("index_select", takes_indices=True)
def _index_select(call: Call) -> Answer:
    source, index = call[0], call["index"]
    dim = call["dim"] % max(source.ndim, 1)
    rows, role = call.split(source), _points_at(call, index, source, dim)
    if role is None:
        assert rows is not None
        return rows
    if rows is not None and rows.dim != dim:
        raise Mixes(COMPARES)
    return _values_of(rows, role.at(dim))


@rule("gather", takes_indices=True)
def _gather(call: Call) -> Answer:
    source, index = call[0], call["index"]
    dim = call["dim"] % max(source.ndim, 1)
    rows, role = call.split(source), _points_at(call, index, source, dim)
    if role is not None and role.dim == dim and (rows is None or rows.dim == dim):
        return _values_of(rows, role)
    found = call.agreed((tensor, next(filter(None, (rows, role))).dim) for tensor in (source, index))
    if found.dim == dim or source.shape[found.dim] != index.shape[found.dim]:
        raise Mixes("takes samples by their position")
    return _values_of(rows, found)


@rule("scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce", takes_indices=True)
def _scatter(call: Call) -> Answer:
    target, index = call[0], call["index"]
    values = call["source"] if call["src"] is None else call["src"]
    call.no_index(target, values, call["value"])
    dim, rows = call["dim"] % max(target.ndim, 1), call.split(target)
    role, by_element = _points_at(call, index, target, dim), call.operation.name.startswith("scatter")
    if rows is None:
        if not call.operation.name.startswith(("scatter_add", "index_add")):
            raise Mixes("writes samples to rows that all slices share")
        call.agreed([(index, dim if by_element else 0), (values, dim)])
        return _added(call, dim, index, values)
    if rows.dim == dim:
        call.agreed([(index, dim if by_element else 0), (values, dim)])
    elif by_element:
        call.agreed((tensor, rows.dim) for tensor in (target, index, values))
        if index.shape[rows.dim] != target.shape[rows.dim]:
            raise Mixes("takes samples by their position")
    elif role is not None:
        raise Mixes(COMPARES)
    else:
        call.agreed([(target, rows.dim), (values, rows.dim)])
    return rows


def _added(call: Call, dim: int, index: Tensor, values: Tensor) -> Reduced:
    """Samples are added to a shared tensor, as to the counts of experts. What it held before must count only once."""
    if call[0].requires_grad or call.out.dtype is torch.bool or call.split(index) is None:
        raise Mixes("writes samples to rows that all slices share")
    added, values = torch.zeros_like(call.out), values.detach()
    if call["alpha"] is None:
        added.scatter_add_(dim, index, values)
    else:
        added.index_add_(dim, index, values, alpha=call["alpha"])
    before = call.out.detach() - added if call.operation.written else call[0]
    return Reduced("sum", formula=Formula(torch.add, [added], [before]))


def _selection(mask: Tensor, role: Split, shape: Sequence[int], dim: int) -> Split:
    """The rows that a mask selects in some shape. They follow each other by slices only if the mask's do."""
    if role[:2] == (0, 1):
        return Split(dim, selected=True)
    version = 0 if mask.is_inference() else mask._version
    return Split(dim, (WeakIdRef(mask), version, role[:2], tuple(shape)), selected=True)


@rule("nonzero repeat_interleave")
def _positions(call: Call) -> Answer:
    """Each row's position comes as often as the row says. Of several axes, only one would give an index."""
    role = call.agreed([(call[0], 0)])
    if call[0].ndim > 1 or role.order != 1:
        raise Mixes(BY_POSITION)
    return Split(0, target=len(call[0]), selected=True)


@rule("masked_select", takes_indices=True)
def _masked_select(call: Call) -> Answer:
    shape = torch.broadcast_shapes(call[0].shape, call["mask"].shape)
    return _values_of(call.split(call[0]), _selection(call["mask"], call.aligned(call.tensors, shape), shape, 0))


@rule("masked_scatter")
def _masked_scatter(call: Call) -> Answer:
    role, source = call.aligned([call[0], call["mask"]], call.out.shape), call.split(call["source"])
    if role[:2] != (0, 1) or source is None or source[:2] != (0, 1):
        raise Mixes("hands out values in the order of the batch")
    if call.count(call["mask"].expand(call.out.shape)) != call["source"].numel():
        raise Mixes("leaves values over for later samples")
    return role


@rule("index _unsafe_index", takes_indices=True)
def _index(call: Call) -> Answer:
    return _values_of(call.split(call[0]), _indexed(call)[0])


@rule("index_put _index_put_impl", takes_indices=True)
def _index_put(call: Call) -> Answer:
    values, rows = call["values"], call.split(call[0])
    call.no_index(call[0], values)
    if rows is None:
        raise Mixes("writes samples to rows that all slices share")
    written, rank, length = _indexed(call)
    dim, role = written.dim - rank + values.ndim, call.split(values)
    if role is None:
        same_for_all(values, dim)
        return rows
    dim, count = (0, 1) if dim < 0 else (dim, values.shape[role.dim])  # `x[index] = values` drops the axis of one row
    if length is None and count == 1:  # it may have been broadcast
        length = call.count(next(index for index in call["indices"] if index is not None))
    if (role.dim, role.order) != (dim, written.order) or length not in (None, count):
        raise Mixes(COMPARES)
    return rows


def _indexed(call: Call) -> tuple[Split, int, int | None]:
    """Of `source[indices]`: the rows, the number of axes, and the number of rows unless a mask decides it."""
    source, rows = call[0], call.split(call[0])
    placed, dim = [], 0  # each index, and the axes of the source that it takes
    for index in call["indices"]:
        width = index.ndim if index is not None and index.dtype in _MASKS else 1
        if index is not None:
            placed.append((index, range(dim, dim + width)))
        dim += width
    taken = [axis for _, own in placed for axis in own]
    new = max(1 if index.dtype in _MASKS else index.ndim for index, _ in placed)
    start = taken[0] if taken == list(range(taken[0], taken[-1] + 1)) else 0  # where the new axes go
    rank = source.ndim - len(taken) + new

    if not any(call.split(index) for index, _ in placed):
        if rows is None or rows.dim in taken:
            raise Mixes("picks samples by an index")
        kept = rows.dim - sum(axis < rows.dim for axis in taken)
        return rows.at(kept + (new if start <= kept else 0)), rank, source.shape[rows.dim]
    if any(index.dtype in _MASKS for index, _ in placed):
        mask, role = placed[0][0], call.split(placed[0][0])
        if role is None or len(placed) > 1:
            raise Mixes("pairs a selection with other indices")
        call.agreed([(mask, role.dim), (source, start + role.dim)])
        return _selection(mask, role, mask.shape, start), rank, None
    if rows is not None and rows.dim not in taken:
        raise Mixes(COMPARES)
    for index, own in placed:
        _points_at(call, index, source, own[0])
    shape = torch.broadcast_shapes(*(index.shape for index, _ in placed))
    role = call.aligned((index for index, _ in placed), shape)
    return role.at(start + role.dim), rank, shape[role.dim]
