"""Puts a program into the autograd graph as one node, which goes round the graph of the logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slicewise.layers.logits.expression import Expression, differentiable_leaves, projections_in
from slicewise.layers.logits.program import ByHand, Program, Tensors, compile_rows, zero_gradients
from slicewise.layers.logits.saving import in_checkpoint


def bypass(expression: Expression) -> bool:
    """Claim the way round the logits, straight to their operands. False if the gradient would then be different."""
    if not expression.differentiable:
        return True
    projections = projections_in(expression)
    if any(projection.watched for projection in projections) or in_checkpoint():
        return False
    if any(leaf.changed for leaf in differentiable_leaves(expression)):
        return False
    for projection in projections:
        projection.bypassed = True
    return True


def each_row(expression: Expression, count: int, by_hand: ByHand | None = None) -> Any:
    """The value of an expression with few columns. Of a tuple of values, the first is differentiable."""
    program, operands = compile_rows(expression, count, by_hand)
    if not expression.differentiable:
        return program.values(operands)
    return _Rows.apply(program, *operands)  # type: ignore[no-untyped-call]


def total(expression: Expression, count: int, by_hand: ByHand | None = None) -> Any:
    """A vector with the same sum as a loss that has one value a row.

    A total has one factor for all rows, so forward can finish its gradients and save backward a projection. But they
    are larger than the logits of few rows, and in float16 they would underflow without the loss scale.
    """
    projections = projections_in(expression)
    few = any(count <= projection.hidden.shape[1] for projection in projections)
    underflows = any(projection.hidden.dtype == torch.float16 for projection in projections)
    if underflows or not count or not expression.differentiable or (few and by_hand is None):
        return each_row(expression, count, by_hand)
    program, operands = compile_rows(expression, count, by_hand)
    return _Total.apply(program, few and len(program.chunks) == 1, *operands)  # type: ignore[no-untyped-call]


def pick(expression: Expression, columns: Tensor) -> Tensor:
    """One column of each row of a pointwise expression, without computing the others."""
    program, operands = compile_rows(expression, len(columns))
    values: Tensor = program.whole(operands, columns)
    return values


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, *operands: Tensor | None) -> Any:
        ctx.program = program
        ctx.save_for_backward(*operands)
        return program.values(operands)

    @staticmethod
    def backward(ctx: Any, factors: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx.program, ctx.saved_tensors, ctx.needs_input_grad[1:], factors)


class _Total(torch.autograd.Function):
    """Forward keeps the finished gradients, or else the slopes of its one chunk."""

    @staticmethod
    def forward(ctx: Any, program: Program, keeps_slopes: bool, *operands: Tensor | None) -> Tensor:
        ctx.program, ctx.slopes, ctx.gradients = program, None, None
        ctx.save_for_backward(*operands)
        if keeps_slopes:
            value, ctx.slopes = program.slopes(operands, ctx.needs_input_grad[2:], program.chunks[0], None)
        else:
            value, ctx.gradients = program.gradients(operands, ctx.needs_input_grad[2:], None)
        return value

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        # What was kept is scaled in place and given away, with no copy. A second backward computes it anew.
        slopes, gradients, ctx.slopes, ctx.gradients = ctx.slopes, ctx.gradients, None, None
        needs, operands = ctx.needs_input_grad[2:], ctx.saved_tensors
        if torch.is_grad_enabled() or not (slopes or gradients):
            gradients = _gradients(ctx.program, operands, needs, factor.expand(ctx.program.count))
        elif slopes:
            gradients = zero_gradients(operands, needs)
            ctx.program.accumulate(gradients, operands, [(read, rows, at.mul_(factor)) for read, rows, at in slopes])
        else:
            gradients = [None if gradient is None else gradient.mul_(factor[0]) for gradient in gradients]
        return None, None, *gradients


def _gradients(program: Program, operands: Tensors, needs: Sequence[bool], factors: Tensor) -> Tensors:
    if not torch.is_grad_enabled():
        return program.gradients(operands, needs, factors)[1]
    # For `create_graph=True`. Aliases stop the gradient of a tied weight from also going through the hidden states.
    aliases = [None if t is None else t.view_as(t) for t in operands]
    result = program.whole(aliases)
    inputs = [t for t, needed in zip(aliases, needs, strict=True) if needed and t is not None]
    values = result[0] if isinstance(result, tuple) else result
    found = iter(torch.autograd.grad(values, inputs, factors, create_graph=True, allow_unused=True))
    return [next(found) if needed else None for needed in needs]
