"""The losses of `torch.nn.functional` on deferred logits. They follow the rules of `reductions`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slicewise.layers.logits import chunked
from slicewise.layers.logits.block import BlockTensor
from slicewise.layers.logits.cross_entropy import REDUCTIONS, Criterion, loss_dtype, wide
from slicewise.layers.logits.expression import Expression, Given, Operation, Projection, Selection, projections_in
from slicewise.layers.logits.operators import class_place
from slicewise.layers.logits.reductions import readable, token_axes, with_autocast
from slicewise.proof.declared import row_by_row


def _classification_loss(
    func: Any,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """`cross_entropy` or `nll_loss`."""
    if not isinstance(input, BlockTensor) or size_average is not None or reduce is not None:
        return None
    place = class_place(input, min(1, input.ndim - 1))
    if place is None or not input.is_floating_point() or reduction not in REDUCTIONS or not 0 <= label_smoothing <= 1:
        return None
    if any(t is not None and t.device != input.device for t in (target, weight)):
        return None
    if weight is not None and (weight.requires_grad or weight.shape != (input.shape[place.axis],)):
        return None
    soft = func is F.cross_entropy and target.is_floating_point() and target.shape == input.shape and ignore_index < 0
    if not soft and (target.dtype not in (torch.int64, torch.uint8) or target.shape != place.rows.sizes):
        return None
    axes, tokens = token_axes(input, place.axis), token_axes(input, place.axis, keepdim=False)
    with row_by_row(func.__name__, (input, axes), (target, axes if soft else tokens), (weight, [None])) as declared:
        if (inputs := readable(input, [target] if soft else [])) is None:
            return None
        workspace = projections_in(inputs[0])[0].workspace
        criterion, dtype = Criterion(weight, ignore_index, reduction, label_smoothing, workspace), loss_dtype(input)
        if soft:
            dtype, scored = torch.promote_types(dtype, loss_dtype(target)), None
            losses = _unfused(func, criterion, inputs[0], inputs[1], place.rows.count, wide(dtype))
            target = losses.new_empty(place.rows.count, 0)
        else:
            target, scored = criterion.drop_ignored(target)
            losses = _by_class(
                func, criterion, inputs[0] if scored is None else Selection(inputs[0], scored), target, dtype
            )
        return criterion.reduce(losses, target, scored, place.rows.sizes, dtype, declared, tokens)


def _by_class(func: Any, criterion: Criterion, logits: Expression, target: Tensor, dtype: torch.dtype) -> Tensor:
    if (operands := _fold(logits, len(target), normalized=func is F.nll_loss)) is not None:
        return criterion.losses(*operands, target)
    return _unfused(func, criterion, logits, Given(target[:, None], (0, 1), copy=False), len(target), wide(dtype))


def _fold(logits: Expression, count: int, normalized: bool) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The operands of the fused kernel, if the logits are rows of one projection, with a log-softmax if need be."""
    selections, kinds, source = [], set(), logits
    while isinstance(source, Selection) or (isinstance(source, Operation) and source.kind):
        if isinstance(source, Selection):
            selections.append(source.rows)
        else:
            kinds.add(source.kind)
        source = source.inputs[0]
    if not isinstance(source, Projection) or (normalized and "log_softmax" not in kinds):
        return None
    hidden, weight, bias = source.operands(logits.differentiable)
    if not selections:
        return hidden[:count] if count < len(hidden) else hidden, weight, bias
    rows = selections[0][:count]
    for selected in selections[1:]:
        rows = selected[rows]
    return F.embedding(rows, hidden), weight, bias


def _unfused(
    func: Any, criterion: Criterion, logits: Expression, target: Expression, count: int, dtype: torch.dtype
) -> Tensor:
    """What `Criterion.losses` gives, by torch's own loss on each chunk."""
    weight = None if criterion.class_weight is None else criterion.class_weight.to(dtype)
    options = {"label_smoothing": criterion.smoothing} if criterion.smoothing else {}

    def losses(chunk: Tensor, wanted: Tensor) -> Any:
        wanted = wanted.to(dtype) if wanted.is_floating_point() else wanted.squeeze(1)
        return func(chunk.to(dtype), wanted, weight, reduction="none", **options)

    compute = chunked.each_row if criterion.reduction == "none" else chunked.total
    values: Tensor = compute(Operation(losses, logits, target), count)
    return values


def _elementwise_loss(
    func: Any, input: Tensor, target: Tensor, reduction: str = "mean", **options: Any
) -> Tensor | None:
    """`kl_div` and the like. Either side may be the deferred one."""
    reductions = ("sum", "mean", "batchmean") if func is F.kl_div else ("sum", "mean")
    if reduction not in reductions or input.shape != target.shape or input.numel() == 0:
        return None
    if any(isinstance(value, Tensor) for value in options.values()):
        return None
    if options.get("size_average") is not None or options.get("reduce") is not None:
        return None
    with row_by_row(func.__name__, (input, range(input.ndim)), (target, range(input.ndim))) as declared:
        if (total := _elementwise_sum(func, input, target, options)) is None:
            return None
        declared.total(total[0])
    count = len(input) if reduction == "batchmean" else input.numel()
    return (total[0] if reduction == "sum" else total[0] / count).to(total[1])


def _elementwise_sum(func: Any, input: Tensor, target: Tensor, options: Any) -> tuple[Tensor, torch.dtype] | None:
    """The sum of the losses, and the type that torch would give it."""
    logits, other = (input, target) if isinstance(input, BlockTensor) else (target, input)
    if not isinstance(logits, BlockTensor) or (inputs := readable(logits, [other])) is None:
        return None
    if logits is not input:
        inputs.reverse()
    empty = [torch.empty(0, dtype=t.dtype, device=t.device) for t in (input, target)]
    dtype = func(*empty, reduction="none", **options).dtype

    def losses(chunk: Tensor, wanted: Tensor) -> Any:
        return func(chunk, wanted, reduction="none", **options).sum(1, dtype=wide(dtype))

    place = logits._block.locate(logits)
    assert place is not None
    return chunked.total(Operation(with_autocast(losses, input.device), *inputs), place.rows.count).sum(), dtype


_ELEMENTWISE = (F.kl_div, F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits)
RULES: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((F.cross_entropy, F.nll_loss), _classification_loss),
    **dict.fromkeys(_ELEMENTWISE, _elementwise_loss),
}
