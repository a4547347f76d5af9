"""Where the rows of samples lie in a view."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from slicewise.proof.call import COMPARES, CannotFollow, Mixes
from slicewise.proof.roles import Split
from slicewise.state.operations import Operation

RESHAPES = frozenset({"view", "_unsafe_view", "_reshape_alias"})
CUTS = frozenset({"slice", "split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes"})
_SAME = frozenset(
    {"detach", "detach_", "alias", "lift_fresh", "view_as_real", "view_as_complex", "_conj", "_neg_view"}
    | {"record_stream"}
)
_TO_THE_END = 2**62
_BY_POSITION = "takes samples by their position"

Argument = Callable[[str], Any]


def is_view(operation: Operation) -> bool:
    """Whether an operator gives a tensor that looks at the memory of its first input."""
    return operation.is_view or operation.is_inplace_view or operation.name in RESHAPES or operation.name in CUTS


def through(operation: Operation, given: Argument, shape: Sequence[int], role: Split, out: Tensor) -> Split:
    """The role of a view of a split tensor of this shape. Reshaping is for `reshaped`."""
    name, rank = operation.name.removesuffix("_"), len(shape)
    if name in _SAME and role.dim < out.ndim and (name != "view_as_complex" or role.dim < rank - 1):
        return role
    if name in ("t", "transpose"):
        first, second = (0, rank - 1) if name == "t" else (given("dim0") % rank, given("dim1") % rank)
        return role.at({first: second, second: first}.get(role.dim, role.dim))
    if name == "permute":
        return role.at([dim % rank for dim in given("dims")].index(role.dim))
    if name == "unsqueeze":
        return role.at(role.dim + (given("dim") % (rank + 1) <= role.dim))
    if name == "squeeze":
        named = given("dim")
        dims = range(rank) if named is None else [named] if isinstance(named, int) else named
        dropped = {dim % rank for dim in dims if shape[dim] == 1}
        if role.dim in dropped:
            raise Mixes("drops the axis of a lone sample")
        return role.at(role.dim - sum(dim < role.dim for dim in dropped))
    if name == "expand":
        dim = role.dim + out.ndim - rank
        if out.shape[dim] != shape[role.dim]:
            raise Mixes(COMPARES)
        return role.at(dim)
    if name in ("select", "unbind", "unfold"):
        dim = given("dimension" if name == "unfold" else "dim") % rank
        if dim == role.dim:
            raise (Mixes if name == "unfold" else CannotFollow)(_BY_POSITION)  # as a loop over the samples does
        return role.at(role.dim - (dim < role.dim and name != "unfold"))
    if name == "diagonal":
        dims = {given("dim1") % rank, given("dim2") % rank}
        if role.dim in dims:
            raise Mixes(_BY_POSITION)
        return role.at(role.dim - sum(dim < role.dim for dim in dims))
    if name in CUTS:
        return role if given("dim") % rank != role.dim else _cut(name, given, shape[role.dim], role, out)
    if name == "as_strided" and out.shape == tuple(shape) and _keeps_places(given("self"), out):
        return role
    if operation.name == "as_strided" and role.dim == 0 and _stays_in_rows(given("self"), out):
        return role
    raise CannotFollow("has no rule")


def without_lengths(operation: Operation, args: Any, kwargs: Any, rank: int, role: Split) -> Any:
    """The arguments of a cut that all slices must share. Of one along the rows, only a stride and its start are."""
    if operation.argument("dim", args, kwargs) % rank != role.dim:
        return args
    step = operation.argument("step", args, kwargs) or 1
    return (operation.argument("start", args, kwargs), step) if step > 1 else ()


def _keeps_places(source: Tensor, out: Tensor) -> bool:
    """Whether only the strides of axes of size 1 have changed. torch does that to give a tensor its memory format."""
    if source._cdata == out._cdata:  # the old strides are gone, so this must be the result of a global pooling
        return out.ndim > 3 and math.prod(out.shape[2:]) == 1 and out.stride()[:2] == (out.shape[1], 1)
    strides = zip(out.shape, source.stride(), out.stride(), strict=True)
    return source.storage_offset() == out.storage_offset() and all(n == 1 or old == new for n, old, new in strides)


def _stays_in_rows(source: Tensor, out: Tensor) -> bool:
    """Whether each row looks only at its own memory, as with sliding windows."""
    if not source.is_contiguous() or (out.shape[:1], out.stride()[:1]) != (source.shape[:1], source.stride()[:1]):
        return False
    start = int(out.storage_offset() - source.storage_offset())
    reach = sum((size - 1) * stride for size, stride in zip(out.shape[1:], out.stride()[1:], strict=True))
    return 0 <= start < math.prod(source.shape[1:]) - reach


def _cut(name: str, given: Argument, length: int, role: Split, out: Tensor) -> Split:
    """A part of the rows must be whole runs of them, as a half of `cat([a, b])` is; or every second one, say."""
    size = out.shape[role.dim]
    if name == "slice":
        start, end, step = given("start") or 0, given("end"), given("step")
        end = _TO_THE_END if end is None else end
        if length < end < _TO_THE_END or start < -length:  # the whole batch is longer
            raise Mixes(_BY_POSITION)
        if step > 1:
            if role.order != 1 or not 0 <= start < step or end < length or length % step:
                raise Mixes(_BY_POSITION)
            return role
        edges = [start % length if start < 0 else start, size]
    else:
        edges = given("split_sizes") or [given("split_size")]
    if size == length and all(edge in (0, length) for edge in edges):
        return role
    run = length // role.order if isinstance(role.order, int) else 0
    if not run or not size or any(edge % run or edge > length for edge in edges):
        raise Mixes(_BY_POSITION)
    return role._replace(order=size // run)


def reshaped(shape: Sequence[int], role: Split, asked: Sequence[int], out: Tensor, lone: bool) -> list[Split]:
    """The roles that a reshaped tensor can have, the likeliest first. There are several only for a `lone` sample.

    The rows begin after as many elements as before. That the axes after them are no sizes of the batch shows when
    the sizes of another slice are compared.
    """
    sizes, length = out.shape, shape[role.dim]
    before = math.prod(shape[: role.dim])
    if not isinstance(role.order, int):
        same = (dim for dim, size in enumerate(sizes) if size == length and math.prod(sizes[:dim]) == before)
        found = [role.at(dim) for dim in same]
    else:
        found, passed, before = [], 1, before * role.order
        for dim, size in enumerate(sizes):
            order, rest = divmod(before, passed) if passed else (0, 1)
            if order and not rest and not size % order:
                found.append(role._replace(dim=dim, order=order))
            passed *= size
    if not found:
        raise Mixes("regroups values across samples")
    if len(found) == 1:
        return found

    def doubts(one: Split) -> tuple[bool, ...]:
        size = sizes[one.dim]
        if lone or length == role.order:
            has_moved = sizes[: one.dim] != tuple(shape[: role.dim])
            return size != 1, has_moved, sizes[one.dim + 1 :] != tuple(shape[role.dim + 1 :]), one.order != 1
        return (size == one.order and (size > 1 or asked[one.dim] != -1),)  # several samples would be one row

    found.sort(key=doubts)
    return found if lone else found[:1]
