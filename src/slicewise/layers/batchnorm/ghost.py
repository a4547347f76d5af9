"""Batch normalisation by groups of consecutive rows.

The choice of kernel depends on the input alone, so that a checkpoint's second forward saves what its first did.
"""

import math
from typing import Any

import torch
from torch import Tensor

from slicewise.errors import SlicingError
from slicewise.layers.batchnorm.moments import Groups, wide
from slicewise.state.operations import is_transformed

_MANY = 2**15  # elements; below that, the number of operations counts for more than the copies
_FEW = 4  # groups, up to which a loop takes fewer operations than folding


def normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rows: int | None, tracked: torch.dtype | None
) -> tuple[Tensor, list[Groups]]:
    """Normalise each group by its own statistics, and return these with the result.

    Args:
        x: The input, with channels on its second axis.
        weight: The scale of each channel.
        bias: The shift of each channel.
        eps: Added to the variance.
        rows: The rows in a group, or None for one group. The remainder joins the last group.
        tracked: The type of the layer's running statistics. If None, no statistics are returned.
    """
    if rows is None or x.shape[0] < 2 * rows or x.numel() == 0:
        return _plain(x, weight, bias, eps, tracked)
    size = rows * math.prod(x.shape[2:])
    if size == 1:
        raise SlicingError(
            f"A ghost group of one sample leaves batch norm one value per channel (its input is {tuple(x.shape)}), "
            "which has no variance. Give GhostBatchNorm a size of at least 2."
        )
    traced = torch.compiler.is_compiling() or is_transformed()
    if not traced and x.shape[0] // rows <= _FEW and not _broadcasts(x):
        return _looped(x, weight, bias, eps, rows, tracked)
    if x.shape[0] % rows:
        even = (len(x) // rows - 1) * rows
        head, tail = x.split([even, len(x) - even])
        head, most = normalise(head, weight, bias, eps, rows, tracked)
        tail, rest = _plain(tail, weight, bias, eps, tracked)
        return torch.cat([head, tail]), most + rest
    if traced:
        y, means, variances = _formula(x, weight, bias, eps, rows)
    elif _broadcasts(x):
        dense = x.contiguous(memory_format=_layout(x))
        y, means, variances = _DenseBatchNorm.apply(dense, weight, bias, eps, rows)  # type: ignore[no-untyped-call]
    else:
        return _folded(x, weight, bias, eps, rows, tracked)
    return y, [] if tracked is None else [Groups(size, means, variances)]


def stock_kernel(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Normalise by the statistics of all of `x`, and move `mean` and `variance` towards them."""
    # The public function is faster, but it is redirected while a subclass that holds this layer runs.
    kernel = torch.ops.aten.batch_norm.default if torch.overrides.has_torch_function_unary(x) else torch.batch_norm
    output: Tensor = kernel(x, weight, bias, mean, variance, True, momentum, eps, torch.backends.cudnn.enabled)
    return output


def _broadcasts(x: Tensor) -> bool:
    """Whether `_DenseBatchNorm` suits the input. On other devices it would launch too many kernels."""
    # It has to widen half precision first, which costs more than folding whole samples but less than folding pixels.
    return x.is_cpu and x.numel() >= _MANY and (x.dtype.itemsize >= 4 or _layout(x) != torch.contiguous_format)


def _layout(x: Tensor) -> torch.memory_format:
    """The layout that stock batch norm gives its output."""
    if x.dim() in (4, 5) and x.stride(1) == 1 and not x.is_contiguous():
        return torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


def _plain(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, tracked: torch.dtype | None
) -> tuple[Tensor, list[Groups]]:
    """One group, by the stock kernel. At a momentum of 1, the running statistics it leaves are those of the input."""
    shape = x.shape
    size = shape[0] * math.prod(shape[2:])
    if size == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {shape}")
    if tracked is None:
        return stock_kernel(x, weight, bias, None, None, 1.0, eps), []
    mean, variance = x.new_zeros(shape[1], dtype=tracked), x.new_zeros(shape[1], dtype=tracked)
    return stock_kernel(x, weight, bias, mean, variance, 1.0, eps), [Groups(size, mean, variance)]


def _formula(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Equal groups in plain operators, with their means and unbiased variances: for a compiler to fuse."""
    groups = wide(x).unflatten(0, (len(x) // rows, rows))
    variances, means = torch.var_mean(groups, (1, *range(3, groups.dim())), correction=0, keepdim=True)
    y = (groups - means) * (variances + eps).rsqrt()
    per_channel = (-1,) + (1,) * (x.dim() - 2)
    y = y if weight is None else y * weight.view(per_channel)
    y = y if bias is None else y + bias.view(per_channel)
    size = rows * math.prod(x.shape[2:])
    y = y.flatten(0, 1).to(x.dtype).contiguous(memory_format=_layout(x))
    return y, means.detach().flatten(1), variances.detach().flatten(1) * size / (size - 1)


def _looped(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rows: int, tracked: torch.dtype | None
) -> tuple[Tensor, list[Groups]]:
    """A call of the stock kernel for each group, and one more for the statistics of all."""
    lengths = [rows] * (x.shape[0] // rows)
    lengths[-1] += x.shape[0] % rows
    seen = [] if tracked is None else _plain(x.detach(), None, None, eps, tracked)[1]
    groups = [stock_kernel(group, weight, bias, None, None, 0.0, eps) for group in x.split_with_sizes(lengths)]
    return torch.cat(groups), seen


def _folded(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rows: int, tracked: torch.dtype | None
) -> tuple[Tensor, list[Groups]]:
    """Equal groups in one call of the stock kernel: a copy gives each group channels of its own."""
    groups, channels = x.shape[0] // rows, x.shape[1]
    weight = None if weight is None else torch.cat([weight] * groups)
    bias = None if bias is None else torch.cat([bias] * groups)
    if _layout(x) == torch.contiguous_format:
        folded = x.unflatten(0, (groups, rows)).transpose(0, 1).flatten(1, 2)
        y, seen = _plain(folded, weight, bias, eps, tracked)
        y = y.reshape(rows, groups, -1).transpose(0, 1).reshape(x.shape).contiguous()
    else:
        pixels = x.movedim(1, -1)
        y, seen = _plain(pixels.reshape(groups, -1, channels).transpose(0, 1).flatten(1), weight, bias, eps, tracked)
        y = y.view(-1, groups, channels).transpose(0, 1).reshape(pixels.shape).contiguous().movedim(-1, 1)
    return y, [Groups(size, means.view(groups, -1), variances.view(groups, -1)) for size, means, variances in seen]


class _Grid:
    """Sees dense tensors of one shape as (group, row, column), with no copy and with long rows for vector loops.

    A row is a pixel if channels come last, and otherwise a whole sample, with `run` adjacent columns to a channel.
    """

    def __init__(self, x: Tensor, rows: int) -> None:
        self.layout = _layout(x)
        self.groups, self.channels = len(x) // rows, x.shape[1]
        self.size = rows * math.prod(x.shape[2:])
        self.run = self.size // rows if self.layout == torch.contiguous_format else 1

    def view(self, x: Tensor) -> Tensor:
        """The tensor as a grid."""
        ordered = x if self.layout == torch.contiguous_format else x.movedim(1, -1)
        return ordered.view(self.groups, -1, self.channels * self.run)

    def sum(self, grid: Tensor) -> Tensor:
        """The sum for each group and channel."""
        columns = grid.sum(1)
        return columns if self.run == 1 else columns.view(self.groups, self.channels, self.run).sum(2)

    def spread(self, values: Tensor) -> Tensor:
        """A value for each group and channel, laid out to broadcast over a grid."""
        return values.unsqueeze(2).expand(-1, -1, self.run).reshape(self.groups, 1, -1)


class _DenseBatchNorm(torch.autograd.Function):
    """Equal groups by a few passes over the input where it lies. Also returns their means and unbiased variances.

    For a large input on a CPU, the copies of `_folded` and `_looped` can double the time of a layer. The tensor
    that takes each direction's result serves as its scratch space first.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rows: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        grid, source = _Grid(x, rows), wide(x)
        y = torch.empty_like(source)
        values, out = grid.view(source), grid.view(y)
        means = grid.sum(values).div_(grid.size)
        torch.ops.aten.mse_loss.out(values, grid.spread(means), 0, out=out)  # (x - mean)², unreduced, in one pass
        squares = grid.sum(out)
        precisions = (squares / grid.size).add_(eps).rsqrt_()
        scales = precisions if weight is None else precisions * weight
        shifts = -means * scales if bias is None else torch.addcmul(bias, means, scales, value=-1)
        torch.addcmul(grid.spread(shifts), values, grid.spread(scales), out=out)
        variances = squares.div_(grid.size - 1)
        ctx.save_for_backward(x, weight, bias, means, precisions)
        ctx.eps, ctx.rows = eps, rows
        ctx.mark_non_differentiable(means, variances)
        return y.to(x.dtype), means, variances

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, means, precisions = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        if torch.is_grad_enabled():
            # The gradient is to be differentiated in turn, which the stock kernel provides for. Aliases keep
            # autograd from also following the paths by which `x` depends on the parameters.
            inputs: list[Any] = [None if t is None else t.view_as(t) for t in (x, weight, bias)]
            x, weight, bias = inputs
            y = _folded(x, weight, bias, ctx.eps, ctx.rows, None)[0]
            leaves = [t for t, want in zip(inputs, wanted, strict=False) if want and t is not None]
            found = iter(torch.autograd.grad(y, leaves, grad, create_graph=True))
            return tuple(next(found) if want else None for want in wanted)

        grid, source = _Grid(x, ctx.rows), wide(x)
        result = torch.empty_like(source)
        values, out = grid.view(source), grid.view(result)
        slopes = grid.view(wide(grad).contiguous(memory_format=grid.layout))
        of_bias = grid.sum(slopes)
        of_weight = grid.sum(torch.mul(slopes, values, out=out)).addcmul_(means, of_bias, value=-1).mul_(precisions)
        if wanted[0]:
            # With z the normalised input, the gradient is scale * (dy - mean(dy) - z * mean(z * dy)): linear in x.
            scales = precisions if weight is None else precisions * weight
            share = scales / -grid.size
            factors = share * of_weight * precisions
            shifts = (share * of_bias).addcmul_(factors, means, value=-1)
            torch.addcmul(grid.spread(shifts), values, grid.spread(factors), out=out)
            out.addcmul_(slopes, grid.spread(scales))
        return (
            result.to(x.dtype) if wanted[0] else None,
            of_weight.sum(0) if wanted[1] else None,
            of_bias.sum(0) if wanted[2] else None,
            None,
            None,
        )
