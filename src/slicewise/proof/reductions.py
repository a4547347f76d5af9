"""The rules of reductions and losses, which give totals where they run over the samples."""

import math
from typing import Any

import torch
from torch import Tensor

from slicewise.proof.call import BY_POSITION, Answer, Call, CountsRows, Formula, Mixes, Reduced, axes, rule
from slicewise.proof.run import Differs
from slicewise.proof.tape import widened

_NONE, _MEAN = 0, 1  # torch's codes for `reduction`
_REDUCTIONS = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), "sum"),
    **dict.fromkeys(("amax", "max", "any", "_is_any_true"), "max"),
    **dict.fromkeys(("amin", "min", "all", "_is_all_true"), "min"),
    "mean": "mean",
}
_BY_ELEMENT = (
    "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss"
)
_BY_ROW = "nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward"
_PLAIN_NORMS = {0: "sum", 1: "sum", math.inf: "max", -math.inf: "min"}
_NO_SUMS = "takes a statistic of the batch that does not follow from sums"
_LOSSES = frozenset(f"{_BY_ELEMENT} {_BY_ROW}".split())


def is_reduction(call: Call) -> bool:
    """Whether an operation's results on parts of what it reduces give its result on the whole."""
    name = call.operation.name
    if name in _LOSSES:
        return bool(call["reduction"] != _NONE)
    return name == "dot" or (name in _REDUCTIONS and len(call.tensors) == 1)


def reduction_of(call: Call, results: list[Tensor]) -> Reduced:
    """How they do."""
    name, first = call.operation.name, call.tensors[0]
    if name in _REDUCTIONS:
        return Reduced(_REDUCTIONS[name], first.numel() // max(call.out.numel(), 1))
    if call["reduction"] != _MEAN:
        return Reduced("sum")
    if name.startswith("nll_loss"):
        weight = results[1].clone()
        results[1].masked_fill_(weight == 0, 1)  # backward divides by it, also in a slice with nothing to score
        return Reduced("mean", weight)
    if name in _BY_ROW.split():
        return Reduced("mean", math.prod(first.shape[:-1]))
    return Reduced("mean", math.prod(torch.broadcast_shapes(call[0].shape, call[1].shape)))


REDUCES = Reduced("")
"""A rule's answer for an operation that reduces the samples in the way that `reduction_of` gives."""


@rule(" ".join(_REDUCTIONS), takes_indices=True)
@rule("aminmax var std var_mean std_mean linalg_vector_norm norm")
@rule("prod logsumexp argmax argmin median nanmedian kthvalue mode")
def _reduction(call: Call) -> Answer:
    name = call.operation.name
    if name == "max" and not call.out.ndim and call.first_split()[1].target is not None:
        raise CountsRows(BY_POSITION)
    call.no_index(*call.tensors)
    if len(call.tensors) > 1:  # `max(a, b)`
        return call.aligned(call.tensors, call.out.shape)
    role, over = call.first_split()[1], axes(call["dim"], call[0].ndim)
    if call["dim"] == [] and name in ("any", "all"):  # these alone take that for no axis
        return role
    if role.dim not in over:
        return role if call["keepdim"] else role.at(role.dim - sum(dim < role.dim for dim in over))
    if name in _REDUCTIONS:
        return REDUCES
    if name == "aminmax":
        return [Reduced("min"), Reduced("max")]
    if name.startswith(("var", "std")) and not call[0].is_complex():
        return _spread(call, sorted(over))
    if name.endswith("norm"):
        return _norm(call)
    raise Mixes(_NO_SUMS)


def _norm(call: Call) -> Reduced:
    """Its power is a sum."""
    power = next((given for given in (call["ord"], call["p"]) if given is not None), 2)
    if power in _PLAIN_NORMS:
        return Reduced(_PLAIN_NORMS[power])
    if power < 1:
        raise Mixes(_NO_SUMS)
    own = widened(call.out.detach())
    return Reduced("sum", formula=Formula(_root, [own**power], [power], slope=power * own ** (power - 1)))


def _root(summed: Tensor, power: float) -> Tensor:
    """As in torch, a norm of zero has no gradient."""
    is_zero = summed == 0
    return summed.masked_fill(is_zero, 1).pow(1 / power).masked_fill(is_zero, 0)


def _spread(call: Call, over: list[int]) -> Answer:
    """A variance follows from the number of values, their sum, and the sum of their squares."""
    values, count = call[0].detach(), math.prod(call[0].shape[dim] for dim in over)
    squares = summed = widened(call.out.new_zeros(call.out.shape))
    if values.numel():
        precise = values.to(torch.promote_types(values.dtype, torch.float32))
        variance, mean = map(widened, torch.var_mean(precise, over, correction=0, keepdim=call["keepdim"]))
        squares, summed = count * (variance + mean**2), count * mean
    correction = 1 if call["correction"] is None else call["correction"]
    power = 0.5 if call.operation.name.startswith("std") else 1
    formula = Formula(_variance, [squares, summed, summed.new_full((), count)], [correction, power])
    return [Reduced("sum", formula=formula), Reduced("mean", count)]


def _variance(squares: Tensor, summed: Tensor, count: Tensor, correction: float, power: float) -> Tensor:
    variance = (squares - summed**2 / count).clamp(min=0) / (count - correction).clamp(min=0)
    result: Tensor = _NotInTheLoss.apply(variance**power)  # type: ignore[no-untyped-call]
    return result


class _NotInTheLoss(torch.autograd.Function):
    """The graph of a slice has its own variance, and not the sums that the whole's gradient would have to enter."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise Differs("the loss has the gradient of a variance over the batch")


@rule("bincount")
def _histogram(call: Call) -> Answer:
    call.aligned(call.tensors, call[0].shape)
    return Reduced("sum")


@rule(_BY_ELEMENT)
def _loss_by_element(call: Call) -> Answer:
    role = call.aligned(call.tensors, torch.broadcast_shapes(call[0].shape, call[1].shape))
    return role if call["reduction"] == _NONE else REDUCES


@rule(_BY_ROW)
def _loss_by_row(call: Call) -> Answer:
    """The classes are on the second axis of the scores, and on none of the targets'."""
    scores, targets = call[0], call[1]
    call.only(scores, targets)
    role = call.split(scores)
    if role is None or role.dim == 1 or scores.ndim == 1:
        raise Mixes("takes samples for classes")
    dim = role.dim - (role.dim > 1)
    call.agreed([(scores, role.dim), (targets, dim)])
    return [role.at(dim), None] if call["reduction"] == _NONE else REDUCES


@rule("_ctc_loss _cudnn_ctc_loss")
def _ctc(call: Call) -> Answer:
    """Time comes first in the scores. Lengths in Python would differ between slices, which rules those out."""
    targets = call[1]
    by_sample = call.tensors[1:] if targets.ndim > 1 else call.tensors[2:]
    role = call.agreed([(call[0], 1), *((tensor, 0) for tensor in by_sample)])
    flat = call.split(targets)  # those of all samples, one after the other
    if targets.ndim == 1 and (flat is None or flat.order != 1 or role.order != 1):
        raise Mixes("takes the targets of all samples in one row")
    return [role.at(0), None]
