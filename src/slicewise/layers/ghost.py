"""Batch normalisation by groups of consecutive rows.

The choice of kernel depends on the input alone, so that a checkpoint's second forward saves what its first did.
"""

import math
from typing import Any

import torch
from torch import Tensor

from slicewise.errors import SlicingError
from slicewise.layers.moments import Moments, merge, pool, wide

# From this many elements in a group, a call for each group costs a CPU less than copying them all for one call.
_LOOP_FROM = 8192


def normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rows: int | None, tracked: torch.dtype | None
) -> tuple[Tensor, Moments | None]:
    """Normalise each group by its own statistics, and return those of all of `x` with the result.

    Args:
        x: The input, with channels on its second axis.
        weight: The scale of each channel.
        bias: The shift of each channel.
        eps: Added to the variance.
        rows: The rows in a group, or None for one group. The remainder joins the last group.
        tracked: The type of the layer's running statistics. If None, no statistics are returned.
    """
    if rows is None or len(x) < 2 * rows or x.numel() == 0:
        y, mean, variance = _plain(x, weight, bias, eps, tracked)
        if mean is None or variance is None:
            return y, None
        return y, Moments(x.numel() // x.shape[1], mean, variance)

    size = rows * math.prod(x.shape[2:])
    if size == 1:
        raise SlicingError(
            f"A ghost group of one sample leaves batch norm one value per channel (its input is {tuple(x.shape)}), "
            "which has no variance. Give GhostBatchNorm a size of at least 2."
        )
    if x.device.type == "cpu" and not torch.compiler.is_compiling() and size * x.shape[1] >= _LOOP_FROM:
        return _looped(x, weight, bias, eps, rows, tracked)
    if len(x) % rows == 0:
        return _folded(x, weight, bias, eps, rows, tracked)

    last = rows + len(x) % rows
    (head, most), (tail, rest) = (
        normalise(part, weight, bias, eps, rows, tracked) for part in x.split([len(x) - last, last])
    )
    return torch.cat([head, tail]), merge([(most, rest)])[0] if most and rest else None


def _plain(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, tracked: torch.dtype | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Stock batch norm, with its mean and unbiased variance: at a momentum of 1 they are its running statistics."""
    if x.numel() == x.shape[1]:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
    mean, variance = (None, None) if tracked is None else x.new_zeros((2, x.shape[1]), dtype=tracked).unbind()
    # The operator, since a subclass that holds this layer has the public functions redirected.
    y = torch.ops.aten.batch_norm.default(x, weight, bias, mean, variance, True, 1.0, eps, torch.backends.cudnn.enabled)
    return (y, None, None) if mean is None or variance is None else (y, wide(mean), wide(variance))


def _layout(x: Tensor) -> torch.memory_format:
    """The layout that stock batch norm gives its output."""
    if x.dim() in (4, 5) and x.stride(1) == 1 and not x.is_contiguous():
        return torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


def _folded(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rows: int, tracked: torch.dtype | None
) -> tuple[Tensor, Moments | None]:
    """Equal groups in one call of the stock kernel: each group's channels become channels of their own."""
    groups, channels = len(x) // rows, x.shape[1]
    channels_last = _layout(x) != torch.contiguous_format
    source = x.movedim(1, -1) if channels_last else x
    split = source.reshape(groups, -1, channels) if channels_last else source.unflatten(0, (groups, rows))
    weight, bias = (None if p is None else p.expand(groups, channels).flatten() for p in (weight, bias))
    y, means, variances = _plain(split.transpose(0, 1).flatten(1, 2), weight, bias, eps, tracked)
    y = y.unflatten(1, (groups, channels)).transpose(0, 1).reshape(source.shape)
    y = y.contiguous().movedim(-1, 1) if channels_last else y.contiguous()
    if means is None or variances is None:
        return y, None
    return y, pool(x.numel() // (groups * channels), means.view(groups, -1), variances.view(groups, -1))


def _looped(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rows: int, tracked: torch.dtype | None
) -> tuple[Tensor, Moments | None]:
    """A call of the stock kernel for each group, which stays in the cache meanwhile."""
    groups = len(x) // rows
    lengths = [rows] * (groups - 1) + [rows + len(x) % rows]
    # The kernel returns its statistics in the precision of the weight.
    weight = wide(x.new_ones(x.shape[1]) if weight is None else weight)
    bias = None if bias is None else wide(bias)
    y, means, variances = _Loop.apply(x.contiguous(memory_format=_layout(x)), weight, bias, eps, lengths)
    if tracked is None:
        return y, None
    per_row = math.prod(x.shape[2:])
    if lengths[-1] == rows:
        return y, pool(rows * per_row, means, variances)
    most = pool(rows * per_row, means[:-1], variances[:-1])
    return y, merge([(most, Moments(lengths[-1] * per_row, means[-1], variances[-1]))])[0]


class _Loop(torch.autograd.Function):
    """Returns the output, which the groups write in place, and each group's mean and unbiased variance."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, lengths: list[int]
    ) -> tuple[Tensor, Tensor, Tensor]:
        y = torch.empty_like(x)
        means, scales, unused, variances = weight.new_zeros((4, len(lengths), x.shape[1]))
        parts = zip(x.split(lengths), y.split(lengths), means, scales, unused, variances, strict=True)
        for group, out, mean, scale, running_mean, variance in parts:
            torch.native_batch_norm(group, weight, bias, running_mean, variance, True, 1.0, eps, out=(out, mean, scale))
        ctx.save_for_backward(x, weight, means, scales)
        ctx.eps, ctx.lengths = eps, lengths
        ctx.mark_non_differentiable(means, variances)
        return y, means, variances

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, means, scales = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[:3])
        grad = grad.contiguous(memory_format=_layout(x))
        # The stock backward kernel has a derivative of its own, so this can be differentiated again.
        grads = [
            torch.ops.aten.native_batch_norm_backward.default(
                part, group, weight, None, None, mean, scale, True, ctx.eps, wanted
            )
            for part, group, mean, scale in zip(
                grad.split(ctx.lengths), x.split(ctx.lengths), means, scales, strict=True
            )
        ]
        of_x, of_weight, of_bias = zip(*grads, strict=True)
        return (
            torch.cat(of_x) if wanted[0] else None,
            torch.stack(of_weight).sum(0) if wanted[1] else None,
            torch.stack(of_bias).sum(0) if wanted[2] else None,
            None,
            None,
        )
