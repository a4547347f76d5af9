"""The operations whose result is deferred too. They apply below autograd, which records them as usual.

Each rule returns None for a case that it does not cover, bad arguments included, so that torch raises its usual errors.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from slicewise.layers.logits.expression import Expression, RowFunction, Selection, projections_in
from slicewise.layers.logits.storage import (
    LazyStorage,
    LazyTensor,
    Placement,
    align,
    inference_mode,
    is_attached,
    meta,
    stays_attached,
)

aten = torch.ops.aten

_LARGEST_EXPRESSION = 256  # beyond this, as in a long loop, real logits are the better deal
_MOST_PARTS = 4  # that are stacked, or reduced across tokens. Each is computed for every chunk.


def rule_for(func: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    """The rule for a call of an operator of ATen, if it has one."""
    if func in _JOINS:
        return _join
    if func in _RULES:
        return _RULES[func] if isinstance(args[0], LazyTensor) and args[0]._lazy.memory is None else None
    return _pointwise_rule(func)


@cache
def _pointwise_rule(func: Any) -> Callable[..., Any] | None:
    pointwise = torch.Tag.pointwise in func.tags or func.overloadpacket in (aten.masked_fill, aten.masked_fill_)
    if not pointwise or torch.Tag.nondeterministic_seeded in func.tags:
        return None
    schema = func._schema
    if [str(result.type) for result in schema.returns] != ["Tensor"] or any(a.is_out for a in schema.arguments):
        return None
    return _edit if schema.is_mutable else _pointwise


def _view(func: Any, logits: LazyTensor, *args: Any, **kwargs: Any) -> Any:
    attached = is_attached(logits) and func is not aten.detach.default
    with inference_mode(logits.is_inference()):
        views = func(meta(logits), *args, **kwargs)
        return tree_map_only(Tensor, lambda view: type(logits)(logits._lazy, view, attached), views)


def _create(func: Any, logits: LazyTensor, *args: Any, **options: Any) -> Any:
    """`new_zeros` and the like read only the dtype and the device."""
    return func(torch.empty(0, dtype=logits.dtype, device=logits.device), *args, **options)


def _pointwise(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    like = _result_like(func, args, kwargs)
    return None if like is None else _apply(_of_tensors(func, args, kwargs), tensors, like, pointwise=True)


def _edit(func: Any, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """A pointwise operation in place. It gives the storage a new expression, which all its views then see."""
    if not isinstance(logits, LazyTensor) or _result_like(func, (logits, *args), kwargs) is None:
        return None
    storage, tensors = logits._lazy, [logits, *(arg for arg in args if isinstance(arg, Tensor))]
    place = storage.locate(logits)
    if place is None or place.classes != slice(0, storage.classes) or 0 in logits.stride() or logits.numel() == 0:
        return None
    # An edit that autograd does not see, as through `.data`, changes the values but not their gradient.
    if storage.expression.differentiable and not (is_attached(logits) and stays_attached(tensors)):
        return None
    order = _memory_order(logits, place.axis)
    if (inputs := _inputs(tensors, logits.shape, place.axis, order)) is None:
        return None
    edit = _of_tensors(func, (logits, *args), kwargs)
    edited = RowFunction(lambda values, *others: edit(values.clone(), *others), *inputs, pointwise=True)
    logits._attached = stays_attached(tensors)
    storage.write({place.rows.flattened(order): edited})
    storage.edits += 1
    return logits


def _copy(func: Any, logits: LazyTensor, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor | None:
    if options.get("device", logits.device) != logits.device or options.get("pin_memory"):
        return None
    if options.get("layout", torch.strided) != torch.strided:
        return None
    dtype = dtype or logits.dtype
    like = torch.empty_like(meta(logits), dtype=dtype, memory_format=options.get("memory_format"))
    if dtype == logits.dtype:
        return _apply(None, [logits], like)
    return _apply(Tensor.float if dtype == torch.float32 else lambda values: values.to(dtype), [logits], like, True)


def _softmax(func: Any, logits: LazyTensor, dim: int, half_to_float: bool) -> Tensor | None:
    if class_place(logits, dim) is None or not logits.is_floating_point():
        return None
    like = torch.empty(logits.shape, dtype=torch.float32 if half_to_float else logits.dtype, device="meta")
    return _apply(lambda values: func(values, 1, half_to_float), [logits], like)


def _across(func: Any, logits: LazyTensor, dims: Sequence[int] | None, keepdim: bool = False, **options: Any) -> Any:
    """A reduction along a short axis of tokens, such as that of a stack, is pointwise in its parts."""
    place, like = logits._lazy.locate(logits), _result_like(func, (logits, dims, keepdim), options)
    if place is None or like is None or not dims or len(dims) > 1:
        return None
    dim = dims[0] % logits.ndim
    if dim == place.axis or not 0 < logits.shape[dim] <= _MOST_PARTS:
        return None
    parts = _view(aten.split.Tensor, logits, 1, dim) if keepdim else _view(aten.unbind.int, logits, dim)
    for part in parts:  # autograd has not seen these views
        part.requires_grad = logits.requires_grad and not part.is_inference()
    return _apply(lambda *values: func(torch.stack(values), [0], **options), parts, like, pointwise=True)


def _join(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """`stack`, or `cat` along an axis of tokens."""
    parts = [tensor for tensor in tensors if isinstance(tensor, LazyTensor) and tensor.numel() > 0]
    if len(parts) != len(tensors) or len(parts) > _MOST_PARTS or len({(p.dtype, p.device) for p in parts}) > 1:
        return None
    first, like = parts[0]._lazy.locate(parts[0]), _result_like(func, (parts, dim), {})
    if first is None or like is None:
        return None
    dim, stacks = dim % like.ndim, func is aten.stack.default
    axis = first.axis + (stacks and first.axis >= dim)
    order = range(parts[0].ndim - 1)
    inputs = [_inputs([part], part.shape, first.axis, order) for part in parts]
    expressions = [found[0] for found in inputs if found is not None]
    if axis == dim or len(expressions) < len(parts):
        return None
    # Until the other parts are written, every row is the first row of the first.
    count = like.numel() // like.shape[axis]
    filler = Selection(expressions[0], torch.zeros(count, dtype=torch.long, device=parts[0].device))
    storage = LazyStorage(filler, count, like.shape[axis], like.stride(axis))
    views = like.unbind(dim) if stacks else like.split([part.shape[dim] for part in parts], dim)
    places = [place for view in views if (place := storage.locate(view)) is not None]
    storage.write({place.rows.flattened(): expression for place, expression in zip(places, expressions, strict=True)})
    return type(parts[0])(storage, like, stays_attached(parts))


def _index(func: Any, logits: LazyTensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    place = class_place(logits, -1)
    indexed = sum(i.ndim if i is not None and i.dtype in (torch.bool, torch.uint8) else 1 for i in indices)
    if place is None or indexed >= logits.ndim:
        return None
    return _select(logits, place, func(_row_numbers(logits, place), indices))


def _index_select(func: Any, logits: LazyTensor, dim: int, index: Tensor) -> Tensor | None:
    place = class_place(logits, -1)
    if place is None or not 0 <= (dim := dim + logits.ndim if dim < 0 else dim) < logits.ndim - 1:
        return None
    return _select(logits, place, func(_row_numbers(logits, place), dim, index))


def _select(logits: LazyTensor, place: Placement, rows: Tensor) -> Tensor | None:
    if (inputs := _inputs([logits], logits.shape, place.axis, range(logits.ndim - 1))) is None:
        return None
    like = torch.empty(*rows.shape, logits.shape[-1], dtype=logits.dtype, device="meta")
    storage = LazyStorage(Selection(inputs[0], rows.reshape(-1)), rows.numel(), logits.shape[-1])
    return type(logits)(storage, like, stays_attached([logits]))


def class_place(logits: LazyTensor, dim: int) -> Placement | None:
    """Where the logits lie in their storage, if `dim` is their class axis."""
    place = logits._lazy.locate(logits)
    return place if place is not None and dim in (place.axis, place.axis - logits.ndim) else None


def _row_numbers(logits: LazyTensor, place: Placement) -> Tensor:
    """The tokens of the logits, numbered in their own order."""
    return torch.arange(place.rows.count, device=logits.device).view(place.rows.sizes)


def _apply(
    function: Callable[..., Tensor] | None, tensors: Sequence[Tensor], like: Tensor, pointwise: bool = False
) -> Tensor | None:
    """New logits in a storage of their own: a function of the same rows of `tensors`, or a copy. `like` is dense."""
    logits = next(tensor for tensor in tensors if isinstance(tensor, LazyTensor))
    if (place := logits._lazy.locate(logits)) is None:
        return None
    axis = place.axis + like.ndim - logits.ndim
    if (inputs := _inputs(tensors, like.shape, axis, _memory_order(like, axis))) is None:
        return None
    expression = inputs[0] if function is None else RowFunction(function, *inputs, pointwise=pointwise)
    storage = LazyStorage(expression, like.numel() // like.shape[axis], like.shape[axis], like.stride(axis))
    return type(logits)(storage, like, stays_attached(tensors))


def _inputs(
    tensors: Sequence[Tensor], shape: Sequence[int], axis: int, order: Sequence[int]
) -> list[Expression] | None:
    storages = [tensor._lazy for tensor in tensors if isinstance(tensor, LazyTensor)]
    if any(tensor.device != storages[0].device and not (tensor.is_cpu and tensor.ndim == 0) for tensor in tensors):
        return None
    # Autograd's own formulas read saved logits too. The gradients that they return must be real.
    if projections_in(storages[0].expression)[0].backward_pass != torch._C._current_graph_task_id():
        return None
    if sum(storage.expression.size for storage in storages) > _LARGEST_EXPRESSION:
        return None
    aligned = [align(tensor, shape, axis, order, copy=True) for tensor in tensors]
    inputs = [expression for expression in aligned if expression is not None]
    return inputs if len(inputs) == len(tensors) else None


def _memory_order(tensor: Tensor, axis: int) -> list[int]:
    """The axes other than `axis`, renumbered without it, from the slowest in memory to the fastest."""
    strides = tensor.stride()[:axis] + tensor.stride()[axis + 1 :]
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _result_like(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The shape, strides and dtype that the result would have."""
    if any(isinstance(value, Tensor) for value in kwargs.values()):
        return None
    try:
        like: Tensor = func(*tree_map_only(Tensor, meta, args), **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None
    return like


def _of_tensors(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """The call as a function of its tensors. It holds none of them."""
    slots = [position for position, arg in enumerate(args) if isinstance(arg, Tensor)]
    others = [None if isinstance(arg, Tensor) else arg for arg in args]

    def call(*tensors: Tensor) -> Any:
        arguments = list(others)
        for position, tensor in zip(slots, tensors, strict=True):
            arguments[position] = tensor
        return func(*arguments, **kwargs)

    return call


_VIEWS = (
    aten._reshape_alias.default,
    aten._unsafe_view.default,
    aten.alias.default,
    aten.detach.default,
    aten.expand.default,
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.t.default,
    aten.transpose.int,
    aten.unbind.int,
    aten.unsqueeze.default,
    aten.view.default,
)
_JOINS = (aten.stack.default, aten.cat.default)
_FACTORIES = (aten.new_empty.default, aten.new_full.default, aten.new_ones.default, aten.new_zeros.default)
_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_VIEWS, _view),
    **dict.fromkeys(_FACTORIES, _create),
    **dict.fromkeys((aten._to_copy.default, aten.clone.default), _copy),
    **dict.fromkeys((aten._softmax.default, aten._log_softmax.default), _softmax),
    **dict.fromkeys((aten.sum.dim_IntList, aten.mean.dim, aten.logsumexp.default), _across),
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
}
