"""The functions that reduce logits over their classes, in chunks. They apply above autograd, and make their own graph.

Each rule gives a function from a chunk of logits to a few values a row. What follows, such as a mean over tokens, is
done by ordinary operations, which the proof follows. A rule returns None for a case that it does not
cover, bad arguments included, so that torch raises its usual errors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from slicewise.layers.logits import chunked
from slicewise.layers.logits.expression import Expression, Given, RowFunction
from slicewise.layers.logits.operators import class_place
from slicewise.layers.logits.program import wide
from slicewise.layers.logits.storage import LazyTensor, Placement, align, is_attached
from slicewise.proof.declared import row_by_row


def readable(logits: LazyTensor, others: Sequence[Tensor] = ()) -> list[Expression] | None:
    """The logits and some tensors of their shape as expressions, if a reduction can stand in for their graph."""
    tensors, place = [logits, *others], logits._lazy.locate(logits)
    if place is None or any(tensor.device != logits.device for tensor in others):
        return None
    for tensor in tensors:
        needs_graph = tensor.requires_grad and torch.is_grad_enabled()
        if needs_graph and isinstance(tensor, LazyTensor) and not is_attached(tensor):
            return None
    aligned = [align(tensor, logits.shape, place.axis, range(logits.ndim - 1), copy=False) for tensor in tensors]
    expressions = [expression for expression in aligned if expression is not None]
    if len(expressions) < len(tensors) or not chunked.bypass(Expression(*expressions)):
        return None
    return expressions


def with_autocast(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """The function under the present state of autocast, whenever it is called."""
    if not torch.is_autocast_enabled(device.type):
        return function
    dtype = torch.get_autocast_dtype(device.type)

    def call(*args: Tensor) -> Any:
        with torch.autocast(device.type, dtype):
            return function(*args)

    return call


def _sum(func: Any, logits: LazyTensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """`sum` or `mean`. Partial results are kept in at least float32, as torch keeps its own."""
    dtype = func(torch.empty(0, 1, dtype=logits.dtype, device=logits.device), 1, dtype=dtype).dtype
    partial = wide(dtype) if dtype.is_floating_point else dtype
    result = _in_two_steps(lambda *args: func(*args, dtype=partial), logits, dim, keepdim)
    return None if result is None else result.to(dtype)


def _in_two_steps(func: Any, logits: LazyTensor, dim: Any = None, keepdim: bool = False) -> Any:
    """A reduction that can run over the classes first, and then over any other axes."""
    dims = list(range(logits.ndim)) if dim is None else list(dim) if isinstance(dim, tuple | list) else [dim]
    place = logits._lazy.locate(logits)
    if place is None or not all(isinstance(d, int) and -logits.ndim <= d < logits.ndim for d in dims):
        return None
    if place.axis not in [d % logits.ndim for d in dims]:
        return None
    if len(dims) == 1:
        return _over_classes(func, logits, place.axis, keepdim)
    per_token = _over_classes(func, logits, place.axis, True)
    return None if per_token is None else func(per_token, dims, keepdim)


def _extreme(func: Any, logits: LazyTensor, dim: Any = None, keepdim: bool = False) -> Any:
    """`max` or `min`. Over all elements they share the gradient among ties, which two steps would not do evenly."""
    if dim is None and not (logits.requires_grad and torch.is_grad_enabled()):
        return _in_two_steps(torch.amax if func.__name__ == "max" else torch.amin, logits)
    return _named(func, _over_classes(func, logits, dim, keepdim))


def _position(func: Any, logits: LazyTensor, dim: Any, keepdim: bool = False) -> Any:
    """`argmax` or `argmin`."""
    with torch.no_grad():
        return _over_classes(func, logits, dim, keepdim)


def _truth(func: Any, logits: LazyTensor, dim: Any = None, keepdim: bool = False) -> Any:
    """`any` or `all`."""
    with torch.no_grad():
        return _in_two_steps(func, logits, dim, keepdim)


def _over_classes(func: Any, logits: LazyTensor, dim: Any, keepdim: bool = False) -> Any:
    return _per_token(lambda chunk: func(chunk, 1, True), logits, dim, keepdim)


def _spread(func: Any, logits: LazyTensor, dim: Any, *, keepdim: bool = False, **options: Any) -> Any:
    """`var` or `std`."""
    if options.keys() - {"unbiased", "correction"}:
        return None
    return _per_token(lambda chunk: func(chunk, 1, keepdim=True, **options), logits, dim, keepdim)


def _topk(func: Any, logits: LazyTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _named(func, _per_token(lambda chunk: func(chunk, k, 1, largest, sorted), logits, dim))


def _gather(func: Any, logits: LazyTensor, dim: Any, index: Tensor) -> Any:
    place = class_place(logits, dim) if type(dim) is int else None
    if place is None or type(index) is not Tensor or index.dtype != torch.long or index.device != logits.device:
        return None
    if index.ndim != logits.ndim or index.shape[: place.axis] + index.shape[place.axis + 1 :] != place.rows.sizes:
        return None
    axes = token_axes(logits, place.axis)
    with row_by_row("gather", (logits, axes), (index, axes)) as declared:
        columns = index.movedim(place.axis, -1).reshape(place.rows.count, index.shape[place.axis])
        if (inputs := readable(logits)) is None:
            return None
        if columns.shape[1] == 1 and inputs[0].pointwise:
            return declared.result(_shaped(chunked.pick(inputs[0], columns), place), axes)
        gathered = RowFunction(lambda chunk, at: chunk.gather(1, at), *inputs, Given(columns, (0, 1), copy=False))
        return declared.result(_shaped(chunked.each_row(gathered, len(columns)), place), axes)


def token_axes(logits: Tensor, classes: int, keepdim: bool = True) -> list[int | None]:
    """The axes of some logits as the proof is told them: all but that of the classes keep their rows apart."""
    return [None if axis == classes else axis for axis in range(logits.ndim) if keepdim or axis != classes]


def _take_along_dim(func: Any, logits: LazyTensor, indices: Tensor, dim: Any) -> Any:
    if type(dim) is not int or type(indices) is not Tensor:
        return None
    return _gather(func, logits, dim, _from_the_start(indices, logits, dim))


def _getitem(func: Any, logits: LazyTensor, indices: Any) -> Any:
    """``logits[torch.arange(tokens), labels]``: one index for every axis."""
    if type(indices) is not tuple or len(indices) != logits.ndim or logits.ndim < 2 or not class_place(logits, -1):
        return None
    tensors = [torch.arange(i.start, i.stop, i.step) if isinstance(i, range) else i for i in indices]
    if not all(type(t) is Tensor and t.dtype == torch.long and t.ndim > 0 for t in tensors):
        return None
    *tokens, classes = torch.broadcast_tensors(*(t.to(logits.device) for t in tensors))
    rows = logits[tuple(tokens)]
    if not isinstance(rows, LazyTensor):
        return None
    picked = _gather(func, rows, -1, _from_the_start(classes, logits, -1)[..., None])
    return None if picked is None else picked.squeeze(-1)


def _from_the_start(indices: Tensor, logits: Tensor, dim: int) -> Tensor:
    return torch.where(indices < 0, indices + logits.size(dim), indices)


def _per_token(function: Callable[[Tensor], Any], logits: LazyTensor, dim: Any, keepdim: bool = True) -> Any:
    """Apply a function from ``(rows, classes)`` to one or more ``(rows, k)``, if `dim` is the class axis."""
    place = class_place(logits, dim) if type(dim) is int else None
    if place is None:
        return None
    with row_by_row("a reduction", (logits, token_axes(logits, place.axis))) as declared:
        if (inputs := readable(logits)) is None:
            return None
        result = chunked.each_row(RowFunction(with_autocast(function, logits.device), *inputs), place.rows.count)
        axes = token_axes(logits, place.axis, keepdim)
        if isinstance(result, tuple):
            return tuple(declared.result(_shaped(values, place, keepdim), axes) for values in result)
        return declared.result(_shaped(result, place, keepdim), axes)


def _shaped(values: Tensor, place: Placement, keepdim: bool = True) -> Tensor:
    """From ``(rows, k)`` to the shape of the logits, with k in place of the classes."""
    if not keepdim:
        return values.view(place.rows.sizes)
    return values.view(*place.rows.sizes, values.shape[1]).movedim(-1, place.axis).contiguous()


def _named(func: Any, result: tuple[Tensor, ...] | None) -> Any:
    """With the fields `values` and `indices`."""
    return None if result is None else getattr(torch.return_types, func.__name__)(result)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "all": _truth,
    "amax": _over_classes,
    "amin": _over_classes,
    "any": _truth,
    "argmax": _position,
    "argmin": _position,
    "gather": _gather,
    "logsumexp": _in_two_steps,
    "max": _extreme,
    "mean": _sum,
    "min": _extreme,
    "std": _spread,
    "sum": _sum,
    "take_along_dim": _take_along_dim,
    "topk": _topk,
    "var": _spread,
}
RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(owner, name): rule for owner in (torch, Tensor) for name, rule in _BY_NAME.items()},
    Tensor.__getitem__: _getitem,
}
