"""A linear layer and cross-entropy in one, with the logits of one chunk of rows at a time.

torch 2.13 has a chunked operator of its own. It is not used: it builds the full logits for label smoothing, gives
NaN gradients when no row is scored, refuses a second backward by default, and older versions lack it.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slicewise.layers.logits.chunks import chunk_rows, chunks
from slicewise.proof.declared import Rows, row_by_row
from slicewise.proof.tape import mean_of_sums

REDUCTIONS = ("mean", "sum", "none")


_Gradients = list[Tensor | None]  # of the hidden states, the weight and the bias


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Cross-entropy of ``F.linear(input, linear_weight, linear_bias)``, without ever holding those logits.

    Ignored rows are dropped before the projection, and the rest are scored a chunk at a time. Under autocast
    the projection runs in low precision, while the softmax and all sums are in float32.

    The full logits are still built for a `linear_weight` of more than two dimensions, for a `target` or `weight` that
    requires a gradient, and in a backward pass with ``create_graph=True``.

    Args:
        input: Hidden states, ``(..., features)``, with any leading dimensions.
        linear_weight: The output layer's weight, ``(classes, features)``. It may be tied or frozen.
        target: Class indices, ``(...)``, or class probabilities, ``(..., classes)``.
        linear_bias: The output layer's bias, ``(classes,)``.
        weight: A weight for each class, ``(classes,)``.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. As in torch, a mean over no rows is NaN, with zero gradients.
        ignore_index: The class index of rows that are not scored. The default is -100.
        label_smoothing: The share of each target that is spread evenly over all classes.

    Returns:
        The loss: a scalar, or with ``reduction="none"`` one value for each row, which is 0 where it is ignored.

    Example:
        >>> hidden = encoder(ids)  # (batch, length, features)
        >>> loss = linear_cross_entropy(hidden, head.weight, labels, linear_bias=head.bias)
    """
    _check(input, linear_weight, target, linear_bias, weight, reduction, ignore_index, label_smoothing)
    ignore_index = -100 if ignore_index is None else ignore_index
    if linear_weight.ndim > 2 or any(t is not None and t.requires_grad for t in (target, weight)):
        logits = F.linear(input, linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten())
        if linear_weight.ndim > 2:
            logits = logits.unflatten(-1, linear_weight.shape[:-1])
        elif input.ndim > 1:
            logits, target = logits.movedim(-1, 1), target.movedim(-1, 1) if target.is_floating_point() else target
        return F.cross_entropy(logits, target, weight, None, ignore_index, None, reduction, label_smoothing)

    input, linear_weight = autocast(input), autocast(linear_weight)
    bias = None if linear_bias is None else autocast(linear_bias)
    criterion = Criterion(weight, ignore_index, reduction, label_smoothing)
    loss: Tensor = criterion(input, linear_weight, bias, target, loss_dtype(input))
    return loss


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take this tensor."""
    return torch.get_autocast_dtype(tensor.device.type) if _is_autocast(tensor) else tensor.dtype


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would hand it to a matrix product."""
    return tensor.to(product_dtype(tensor))


def loss_dtype(logits: Tensor) -> torch.dtype:
    """The dtype that `F.cross_entropy` would return."""
    return torch.float32 if _is_autocast(logits) else logits.dtype


@dataclass(frozen=True)
class Criterion:
    """The options of cross-entropy. Calling it takes operands that are already checked and cast."""

    class_weight: Tensor | None
    ignore_index: int
    reduction: str
    smoothing: float
    workspace: int | None = None  # the bytes that a chunk may take

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # the number of scored rows depends on the data
    def __call__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """The loss, in `dtype`."""
        shape, scored, tokens = hidden.shape[:-1], None, range(hidden.ndim - 1)
        given = (hidden, [*tokens, None]), (target, [*tokens, None][: target.ndim]), (weight, [None, None])
        with row_by_row("linear_cross_entropy", *given, (bias, [None]), (self.class_weight, [None])) as declared:
            hidden = hidden.reshape(shape.numel(), hidden.shape[-1])
            if target.is_floating_point():
                target = target.reshape(len(hidden), len(weight))
            else:
                target, scored = self.drop_ignored(target)
            if scored is not None:
                hidden = hidden.index_select(0, scored)
            return self.reduce(
                self.losses(hidden, weight, bias, target), target, scored, shape, dtype, declared, tokens
            )

    def drop_ignored(self, target: Tensor) -> tuple[Tensor, Tensor | None]:
        """The class indices that count, flat; and their rows, unless that is all of them."""
        target = target.reshape(-1).long()
        counts = target != self.ignore_index
        if self.class_weight is not None and not self.smoothing:
            counts &= self.class_weight.index_select(0, target * counts) != 0
        scored = counts.nonzero().squeeze(1)  # the one host-device sync: it buys not projecting the ignored rows
        return (target, None) if len(scored) == len(target) else (target[scored], scored)

    def losses(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
        """The loss of each row; or, unless the reduction is "none", a vector with the same sum."""
        grad = torch.is_grad_enabled()
        losses: Tensor = _ChunkedLoss.apply(hidden, weight, bias, target, self, grad)  # type: ignore[no-untyped-call]
        return losses

    def reduce(
        self,
        losses: Tensor,
        target: Tensor,
        scored: Tensor | None,
        shape: Sequence[int],
        dtype: torch.dtype,
        declared: Rows,
        axes: Sequence[int | None],
    ) -> Tensor:
        """The result in `dtype`, with its role `declared`. It has these `axes` if it is not reduced."""
        if self.reduction == "none":
            if scored is not None:
                losses = losses.new_zeros(math.prod(shape)).index_copy(0, scored, losses)
            return declared.result(losses.view(shape).to(dtype), axes)
        if self.reduction == "sum":
            return declared.total(losses.sum().to(dtype))
        if target.is_floating_point() or self.class_weight is None:
            count = losses.new_full((), len(target))
        else:
            count = self.class_weight[target].sum(dtype=losses.dtype)
        return declared.total(mean_of_sums(losses.sum(), count).to(dtype), count)

    def score_(self, logits: Tensor, target: Tensor, differentiate: bool) -> Tensor:
        """Each row's loss. Overwrites `logits`: if `differentiate`, with the gradient of those losses.

        Let q be the target distribution, smoothed and times the class weights, and m its sum over the classes. Then
        the loss is ``-q @ log_softmax(z)``, and its gradient is ``m * softmax(z) - q``. For a class index, q is
        `peak` at that class plus `floor` everywhere.
        """
        _log_softmax_(logits)
        if self.class_weight is None and not self.smoothing and not target.is_floating_point():
            picked = logits.gather(1, target[:, None])  # the usual case, in the fewest kernels
            if differentiate:
                logits.exp_().scatter_(1, target[:, None], picked.expm1())
            return picked.neg_().squeeze(1)

        classes = logits.shape[1]
        weights = logits.new_ones(classes) if self.class_weight is None else self.class_weight.to(logits.dtype)
        peak = floor = None
        if target.is_floating_point():
            floor = (target.to(logits.dtype) * (1 - self.smoothing)).add_(self.smoothing / classes).mul_(weights)
            mass, matched = floor.sum(1), torch.linalg.vecdot(floor, logits)
        else:
            mass = peak = weights[target] * (1 - self.smoothing)
            matched = peak * logits.gather(1, target[:, None]).squeeze(1)
            if self.smoothing:
                floor = weights * (self.smoothing / classes)
                mass, matched = mass + floor.sum(), matched + logits @ floor
        if differentiate:
            logits.exp_().mul_(mass[:, None])
            if floor is not None:
                logits -= floor
            if peak is not None:
                logits.scatter_(1, target[:, None], logits.gather(1, target[:, None]) - peak[:, None])
        losses: Tensor = -matched
        return losses


class _ChunkedLoss(torch.autograd.Function):
    """The loss of each row; or, unless the reduction is "none", their total as a vector of one element.

    To save backward from projecting again, forward keeps the smaller of two things: the gradient at the logits (their
    slopes), or the finished gradients. The latter need one factor for all rows, and in float16 they would underflow,
    since the loss scale arrives only with backward. In those two cases backward does project again.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, criterion: Criterion, grad: bool
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, target)
        ctx.criterion, ctx.slopes, ctx.gradients = criterion, None, None
        needs, reduced = ctx.needs_input_grad[:3], criterion.reduction != "none"
        sweep = _Sweep(hidden, weight, bias, target, criterion)
        training = grad and any(needs) and len(hidden) > 0
        with torch.autocast(hidden.device.type, enabled=False):
            if training and len(hidden) <= min(weight.shape[1], sweep.most_rows):
                ctx.slopes = list(sweep.score([slice(0, len(hidden))]))
            elif training and reduced and weight.dtype != torch.float16:
                ctx.gradients = sweep.gradients(sweep.score(), needs)
            else:
                deque(sweep.score(differentiate=False), maxlen=0)
        return sweep.losses.sum(0, keepdim=True) if reduced else sweep.losses

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, target = ctx.saved_tensors
        sweep, needs = _Sweep(hidden, weight, bias, target, ctx.criterion), ctx.needs_input_grad[:3]
        # What was kept is scaled in place and given away, with no copy. A second backward computes it anew.
        slopes, gradients, ctx.slopes, ctx.gradients = ctx.slopes, ctx.gradients, None, None
        # One for each row. So where there are no rows, the infinite factor of their mean meets nothing.
        factors = factor.expand(len(hidden))
        with torch.autocast(factor.device.type, enabled=False):
            if torch.is_grad_enabled():
                gradients = sweep.differentiable_gradients(needs, factors)
            elif gradients is None:
                gradients = sweep.gradients(slopes or sweep.score(), needs, factors)
            else:
                gradients = [g if g is None else g.mul_(factor) for g in gradients]
        return (*gradients, None, None, None)


class _Sweep:
    """One pass over the scored rows. Products are in the dtype of the weight; all else is at least float32."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, criterion: Criterion
    ) -> None:
        self.hidden, self.weight, self.bias, self.target, self.criterion = hidden, weight, bias, target, criterion
        self.wide = wide(weight.dtype)
        self.losses = hidden.new_empty(len(hidden), dtype=self.wide)
        # A narrow product, and the slopes cast back, lie beside the buffer.
        itemsize = self.wide.itemsize + (0 if weight.dtype == self.wide else 2 * weight.dtype.itemsize)
        self.most_rows = chunk_rows(len(weight) * itemsize, weight.device, criterion.workspace)

    def score(self, parts: list[slice] | None = None, differentiate: bool = True) -> Iterator[tuple[slice, Tensor]]:
        """Fill in `losses`, and yield each chunk's slopes, in a buffer that the next chunk overwrites."""
        weight, bias = self.weight, self.bias
        parts = parts or chunks(len(self.hidden), self.most_rows)
        buffer = self.losses.new_empty(parts[0].stop if parts else 0, len(weight))
        # A bias that is wider than the product is added after it, so as not to be rounded.
        inside, after = (bias, None) if bias is None or bias.dtype == weight.dtype else (None, bias)
        for part in parts:
            rows = self.hidden[part]
            logits = buffer[: len(rows)]
            if weight.dtype != self.wide:
                logits.copy_(F.linear(rows, weight, inside))
            elif inside is None:
                torch.mm(rows, weight.T, out=logits)
            else:
                torch.addmm(inside, rows, weight.T, out=logits)
            if after is not None:
                logits += after
            self.losses[part] = self.criterion.score_(logits, self.target[part], differentiate)
            yield part, logits

    def gradients(
        self, scored: Iterable[tuple[slice, Tensor]], needs: Sequence[bool], factors: Tensor | None = None
    ) -> _Gradients:
        """The needed gradients of the sum of the losses, each times its factor."""
        weight = self.weight
        of_hidden = self.losses.new_empty(self.hidden.shape) if needs[0] else None
        of_weight = self.losses.new_zeros(weight.shape) if needs[1] else None
        of_bias = self.losses.new_zeros(len(weight)) if needs[2] else None
        for part, slopes in scored:
            if factors is not None:
                slopes *= factors[part, None]
            narrow = slopes.to(weight.dtype)
            if of_hidden is not None:
                of_hidden[part] = narrow @ weight
            if of_weight is not None and weight.dtype == self.wide:
                of_weight.addmm_(narrow.T, self.hidden[part])
            elif of_weight is not None:
                of_weight += narrow.T @ self.hidden[part]
            if of_bias is not None:
                of_bias += slopes.sum(0)
        return [of_hidden, of_weight, of_bias]

    def differentiable_gradients(self, needs: Sequence[bool], factors: Tensor) -> _Gradients:
        """The same by ordinary operations, for ``create_graph=True``."""
        # Aliases stop the gradient of a tied weight from also taking the path through the hidden states.
        hidden, weight = self.hidden.view_as(self.hidden), self.weight.view_as(self.weight)
        bias = None if self.bias is None else self.bias.view_as(self.bias)
        logits, class_weight = F.linear(hidden, weight).to(self.wide), self.criterion.class_weight
        losses = F.cross_entropy(
            logits if bias is None else logits + bias,
            self.target,
            None if class_weight is None else class_weight.to(self.wide),
            reduction="none",
            label_smoothing=self.criterion.smoothing,
        )
        inputs = [t for t, needed in zip((hidden, weight, bias), needs, strict=True) if needed and t is not None]
        found = iter(torch.autograd.grad(losses, inputs, factors, create_graph=True))
        return [next(found) if needed else None for needed in needs]


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of this one are kept."""
    return torch.promote_types(dtype, torch.float32)


def _log_softmax_(logits: Tensor) -> None:
    if logits.device.type in ("cpu", "cuda"):  # these kernels have reduced a row before they write to it
        torch.log_softmax(logits, 1, out=logits)
    else:
        logits.copy_(logits.log_softmax(1))


def _is_autocast(tensor: Tensor) -> bool:
    return (
        tensor.is_floating_point() and tensor.dtype != torch.float64 and torch.is_autocast_enabled(tensor.device.type)
    )


def _check(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    reduction: str,
    ignore_index: int | None,
    smoothing: float,
) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"`reduction` must be one of {REDUCTIONS}, not {reduction!r}.")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"`label_smoothing` must be between 0 and 1, not {smoothing}.")
    if hidden.ndim < 1 or weight.ndim < 2 or hidden.shape[-1] != weight.shape[-1]:
        raise ValueError(
            "`input` must be (..., features) and `linear_weight` (classes, features), "
            f"but they are {tuple(hidden.shape)} and {tuple(weight.shape)}."
        )
    if weight.ndim > 2 and hidden.ndim != 2:
        raise ValueError("With a `linear_weight` of more than two dimensions, `input` must be (rows, features).")
    soft = target.is_floating_point()
    if soft and ignore_index is not None:
        raise ValueError("`ignore_index` applies to class indices, but `target` holds probabilities.")
    if not soft and target.dtype not in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8):
        raise ValueError(f"`target` must hold class indices or probabilities, not {target.dtype}.")
    expected = {
        "target": (target, hidden.shape[:-1] + weight.shape[0 if soft else 1 : -1]),
        "linear_bias": (bias, weight.shape[:-1]),
        "weight": (class_weight, weight.shape[:1]),
    }
    for name, (tensor, shape) in expected.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"`{name}` must have shape {tuple(shape)}, not {tuple(tensor.shape)}.")
