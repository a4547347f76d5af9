"""Batch normalisation by groups of consecutive rows.

The choice of kernel depends on the input alone, so that a checkpoint's second forward saves what its first did.
"""

import math

import torch
from torch import Tensor

from slicewise.errors import SlicingError
from slicewise.layers.batchnorm.running import Groups

# A loop over the groups is quicker than folding them, with its copies, if they are few or if a CPU has work in each.
_FEW, _LARGE = 4, 2**13  # groups; elements in a group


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
    count = x.shape[0]
    if rows is None or count < 2 * rows or x.numel() == 0:
        return _plain(x, weight, bias, eps, tracked)
    if rows * math.prod(x.shape[2:]) == 1:
        raise SlicingError(
            f"A ghost group of one sample leaves batch norm one value per channel (its input is {tuple(x.shape)}), "
            "which has no variance. Give GhostBatchNorm a size of at least 2."
        )
    groups, rest = count // rows, count % rows
    if not torch.compiler.is_compiling() and (groups <= _FEW or (x.is_cpu and x.numel() >= groups * _LARGE)):
        lengths = [rows] * (groups - 1) + [rows + rest]
        results = [_plain(group, weight, bias, eps, tracked) for group in x.split_with_sizes(lengths)]
    elif rest:
        head, tail = x.split([count - rows - rest, rows + rest])
        results = [_folded(head, weight, bias, eps, rows, tracked), _plain(tail, weight, bias, eps, tracked)]
    else:
        return _folded(x, weight, bias, eps, rows, tracked)
    return torch.cat([y for y, _ in results]), [part for _, seen in results for part in seen]


def _plain(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, tracked: torch.dtype | None
) -> tuple[Tensor, list[Groups]]:
    """One group, by the stock kernel. At a momentum of 1, the running statistics it leaves are those of the input."""
    shape = x.shape
    size = shape[0] * math.prod(shape[2:])
    if size == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {shape}")
    mean = variance = None
    if tracked is not None:
        mean, variance = x.new_zeros(shape[1], dtype=tracked), x.new_zeros(shape[1], dtype=tracked)
    # The public function is faster, but it is redirected while a subclass that holds this layer runs.
    kernel = torch.ops.aten.batch_norm.default if torch.overrides.has_torch_function_unary(x) else torch.batch_norm
    y = kernel(x, weight, bias, mean, variance, True, 1.0, eps, torch.backends.cudnn.enabled)
    return y, [] if mean is None or variance is None else [Groups(size, mean, variance)]


def _folded(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rows: int, tracked: torch.dtype | None
) -> tuple[Tensor, list[Groups]]:
    """Equal groups in one call of the stock kernel: a copy gives each group channels of its own."""
    groups, channels = x.shape[0] // rows, x.shape[1]
    weight = None if weight is None else weight.repeat(groups)
    bias = None if bias is None else bias.repeat(groups)
    if x.dim() in (4, 5) and x.stride(1) == 1 and not x.is_contiguous():  # stock batch norm keeps channels last
        pixels = x.movedim(1, -1)
        y, seen = _plain(pixels.reshape(groups, -1, channels).transpose(0, 1).flatten(1), weight, bias, eps, tracked)
        y = y.view(-1, groups, channels).transpose(0, 1).reshape(pixels.shape).contiguous().movedim(-1, 1)
    else:
        y, seen = _plain(x.unflatten(0, (groups, rows)).transpose(0, 1).flatten(1, 2), weight, bias, eps, tracked)
        y = y.reshape(rows, groups, -1).transpose(0, 1).reshape(x.shape).contiguous()
    return y, [Groups(size, means.view(groups, -1), variances.view(groups, -1)) for size, means, variances in seen]
