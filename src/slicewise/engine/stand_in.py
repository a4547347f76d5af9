"""A loss whose backward pass has already run.

The training loop calls `zero_grad` between the step and backward, so the step cannot leave gradients in `.grad`.
The stand-in hands them over when the loop runs backward. Accumulation, the scaler, clipping, hooks and DDP's
all-reduce then happen once, as they would have.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from slicewise.errors import SlicingError
from slicewise.loss import graph
from slicewise.state import gradients


def stand_in(loss: Tensor, seed: Tensor, leaves: Sequence[Tensor]) -> Tensor:
    """Take the gradients out of `leaves`, and return a loss of the same value that delivers them.

    `seed` is the gradient that their backward pass started from.
    """
    used = [leaf for leaf in leaves if leaf.grad is not None]
    anchor = torch.zeros((), requires_grad=True)  # so that backward works even if nothing got a gradient
    deliver: Callable[..., Tensor] = _Deliver.apply
    return deliver(loss.detach(), seed, gradients.take(used), anchor, *used)


def scale(tensors: Iterable[Tensor | None], factor: float | Tensor) -> None:
    """Multiply gradients in place. A factor of 0 clears a NaN too."""
    by_device = defaultdict(list)
    for tensor in tensors:
        if tensor is not None:
            by_device[tensor.device].append(tensor._values() if tensor.is_sparse else tensor)
    for device, group in by_device.items():
        if isinstance(factor, Tensor):
            torch._foreach_mul_(group, factor.to(device))
        elif factor == 0:
            torch._foreach_zero_(group)
        elif factor != 1:
            torch._foreach_mul_(group, factor)


class _Deliver(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, value: Tensor, seed: Tensor, sums: list[Tensor], *_: Tensor) -> Tensor:
        ctx.seed, ctx.sums = seed, sums
        return value.clone()

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or ctx.sums is None:
            raise SlicingError(
                "The loss of a sliced batch has no graph left, so it supports neither `create_graph=True` nor a "
                "second backward pass without `retain_graph=True`. Use `MicroBatch(recompute=True)`."
            )
        if graph.keeps_graph():
            sums = [total.clone() for total in ctx.sums]
        else:  # with no other reference left, autograd takes them without a copy
            sums = list(ctx.sums)
            ctx.sums.clear()
            ctx.sums = None
        # A hook or a plugin may have scaled the loss. On an accelerator, multiplying by 1 is cheaper than a sync.
        if gradient.device.type != "cpu" or not torch.equal(gradient, ctx.seed):
            scale(sums, (gradient / ctx.seed).reshape(()))
        return (None, None, None, None, *sums)
