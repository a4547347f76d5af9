"""The losses of `torch.nn.functional` on deferred logits. They follow the rules of `reductions`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slicewise.layers.logits import chunked
from slicewise.layers.logits.cross_entropy import REDUCTIONS, Criterion, loss_dtype
from slicewise.layers.logits.expression import RowFunction
from slicewise.layers.logits.operators import class_place
from slicewise.layers.logits.program import wide
from slicewise.layers.logits.reductions import readable, token_axes, with_autocast
from slicewise.layers.logits.storage import LazyTensor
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
    if not isinstance(input, LazyTensor) or size_average is not None or reduce is not None:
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
        dtype = torch.promote_types(loss_dtype(input), loss_dtype(target)) if soft else loss_dtype(input)
        criterion = Criterion(func, weight, ignore_index, reduction, label_smoothing, dtype)
        return criterion(inputs[0], inputs[1] if soft else target, place.rows.sizes, declared, tokens)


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
    logits, other = (input, target) if isinstance(input, LazyTensor) else (target, input)
    with row_by_row(func.__name__, (input, range(input.ndim)), (target, range(input.ndim))) as declared:
        if not isinstance(logits, LazyTensor) or (inputs := readable(logits, [other])) is None:
            return None
        empty = [torch.empty(0, dtype=t.dtype, device=t.device) for t in (input, target)]
        dtype = func(*empty, reduction="none", **options).dtype

        def losses(chunk: Tensor, wanted: Tensor) -> Any:
            return func(chunk, wanted, reduction="none", **options).sum(1, dtype=wide(dtype))

        place = logits._lazy.locate(logits)
        assert place is not None
        each = RowFunction(with_autocast(losses, input.device), *(inputs if logits is input else reversed(inputs)))
        total = declared.total(chunked.total(each, place.rows.count).sum())
    count = len(input) if reduction == "batchmean" else input.numel()
    return (total if reduction == "sum" else total / count).to(dtype)


_ELEMENTWISE = (F.kl_div, F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits)
RULES: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((F.cross_entropy, F.nll_loss), _classification_loss),
    **dict.fromkeys(_ELEMENTWISE, _elementwise_loss),
}
