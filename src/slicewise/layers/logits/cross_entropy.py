"""A linear layer and cross-entropy in one, with the logits of one chunk of rows at a time.

torch 2.13 has a chunked operator of its own. It is not used: it builds the full logits for label smoothing, gives
NaN gradients when no row is scored, refuses a second backward by default, and older versions lack it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slicewise.layers.logits import chunked
from slicewise.layers.logits.expression import Expression, Given, Operand, Projection, RowFunction, Selection
from slicewise.layers.logits.program import wide
from slicewise.proof.declared import Rows, row_by_row
from slicewise.proof.tape import mean_of_sums

REDUCTIONS = ("mean", "sum", "none")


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

    The full logits are still built for a `linear_weight` of more than two dimensions, for a `weight` that requires a
    gradient, and in a backward pass with ``create_graph=True``.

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
    if linear_weight.ndim > 2 or (weight is not None and weight.requires_grad):
        logits = F.linear(input, linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten())
        if linear_weight.ndim > 2:
            logits = logits.unflatten(-1, linear_weight.shape[:-1])
        elif input.ndim > 1:
            logits, target = logits.movedim(-1, 1), target.movedim(-1, 1) if target.is_floating_point() else target
        return F.cross_entropy(logits, target, weight, None, ignore_index, None, reduction, label_smoothing)

    criterion = Criterion(F.cross_entropy, weight, ignore_index, reduction, label_smoothing, loss_dtype(input))
    bias = None if linear_bias is None else autocast(linear_bias)
    loss: Tensor = _in_chunks(criterion, autocast(input), autocast(linear_weight), bias, target)
    return loss


@torch.compiler.disable  # type: ignore[untyped-decorator]  # the number of scored rows depends on the data
def _in_chunks(criterion: "Criterion", hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
    shape, tokens = hidden.shape[:-1], range(hidden.ndim - 1)
    given = (hidden, [*tokens, None]), (target, [*tokens, None][: target.ndim]), (weight, [None, None])
    with row_by_row("linear_cross_entropy", *given, (bias, [None]), (criterion.class_weight, [None])) as declared:
        logits = Projection(hidden.reshape(shape.numel(), hidden.shape[-1]), Operand(weight), bias)
        soft = Given(target, range(target.ndim), copy=False) if target.is_floating_point() else None
        return criterion(logits, soft or target, shape, declared, tokens)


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
    """`F.cross_entropy` or `F.nll_loss`, with its options and the dtype of its result."""

    function: Callable[..., Tensor]
    class_weight: Tensor | None
    ignore_index: int
    reduction: str
    smoothing: float
    dtype: torch.dtype

    def __call__(
        self,
        logits: Expression,
        target: Tensor | Expression,
        shape: Sequence[int],
        declared: Rows,
        axes: Sequence[int | None],
    ) -> Tensor:
        """The loss for class indices, or for an expression of probabilities, with its role `declared`.

        It has this `shape` and these `axes` if it is not reduced.
        """
        count, scored, classes = math.prod(shape), None, None
        if isinstance(target, Tensor):
            classes, scored = self._drop_ignored(target)
            count, target = len(classes), Given(classes[:, None], (0, 1), copy=False)
        losses = self._losses(logits if scored is None else Selection(logits, scored), target, count, classes is None)
        if self.reduction == "none":
            if scored is not None:
                losses = losses.new_zeros(math.prod(shape)).index_copy(0, scored, losses)
            return declared.result(losses.view(shape).to(self.dtype), axes)
        if self.reduction == "sum":
            return declared.total(losses.sum().to(self.dtype))
        if classes is None or self.class_weight is None:
            weight = losses.new_full((), count)
        else:
            weight = self.class_weight[classes].sum(dtype=losses.dtype)
        return declared.total(mean_of_sums(losses.sum(), weight).to(self.dtype), weight)

    def _drop_ignored(self, target: Tensor) -> tuple[Tensor, Tensor | None]:
        """The class indices that count, flat; and their rows, unless that is all of them."""
        target = target.reshape(-1).long()
        counts = target != self.ignore_index
        if self.class_weight is not None and not self.smoothing:
            counts &= self.class_weight.index_select(0, target * counts) != 0
        scored = counts.nonzero().squeeze(1)  # the one host-device sync: it buys not projecting the ignored rows
        return (target, None) if len(scored) == len(target) else (target[scored], scored)

    def _losses(self, logits: Expression, target: Expression, count: int, soft: bool) -> Any:
        """The loss of each row; or, unless the reduction is "none", a vector with the same sum."""
        compute = chunked.each_row if self.reduction == "none" else chunked.total
        is_usual = self.function is F.cross_entropy and not soft and self.class_weight is None and not self.smoothing
        if is_usual and _is_output_of_head(logits):
            return compute(RowFunction(_usual_losses, logits, target), count, _usual_losses_and_slopes)
        dtype = wide(self.dtype)
        weight = None if self.class_weight is None else self.class_weight.to(dtype)
        options = {"label_smoothing": self.smoothing} if self.smoothing else {}

        def losses(chunk: Tensor, wanted: Tensor) -> Tensor:
            wanted = wanted.to(dtype) if soft else wanted.squeeze(1)
            return self.function(chunk.to(dtype), wanted, weight, reduction="none", **options)

        return compute(RowFunction(losses, logits, target), count)


def _is_output_of_head(logits: Expression) -> bool:
    """Whether these are some rows of one call of a head, at most cast to float32. A loss may overwrite their chunks."""
    while isinstance(logits, Selection) or (isinstance(logits, RowFunction) and logits.function is Tensor.float):
        logits = logits.inputs[0]
    return isinstance(logits, Projection)


def _usual_losses(logits: Tensor, classes: Tensor) -> Tensor:
    return -_log_softmax_(logits).gather(1, classes).squeeze(1)


def _usual_losses_and_slopes(logits: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The slopes are the softmax, less 1 at the target. They take the logits' memory, where torch needs three more."""
    log_probabilities = _log_softmax_(logits)
    picked = log_probabilities.gather(1, classes)
    return -picked.squeeze(1), log_probabilities.exp_().scatter_(1, classes, picked.expm1())


def _log_softmax_(logits: Tensor) -> Tensor:
    """In at least float32, and in place if it can be."""
    logits = logits.to(wide(logits.dtype))
    if logits.requires_grad or logits.device.type not in ("cpu", "cuda"):
        return logits.log_softmax(1)
    return torch.log_softmax(logits, 1, out=logits)  # these kernels have reduced a row before they write to it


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
