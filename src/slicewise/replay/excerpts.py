"""Tells whether a replay gave the values of the first run, by a few elements of each tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SAMPLED = 61  # elements; a prime, so that they do not all fall into one column
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4}  # kernels that add atomically do not repeat their last bits
_HALF_TOLERANCE = 5e-2


def excerpt_of(tensor: Tensor) -> Tensor:
    """A copy of a few elements from all over a dense tensor."""
    with torch._C.DisableTorchFunction():  # a subclass may take any range for samples
        tensor = tensor.detach()
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if span > tensor.numel() or not tensor.numel():  # it has gaps, which may hold anything
            last = tensor[(-1,) * (tensor.ndim - 1)] if tensor.numel() else tensor.flatten()
            return last[:_SAMPLED].clone()
        step = max(1, span // _SAMPLED - 1) | 1
        return tensor.as_strided((min(_SAMPLED, (span - 1) // step + 1),), (step,)).clone()


def differ(first: Sequence[Tensor], second: Sequence[Tensor], autocast: bool = False) -> Tensor:
    """Whether the excerpts of two runs differ by more than rounding. Reading the answer is a host-device sync."""
    if not first or list(map(len, first)) != list(map(len, second)):
        return torch.tensor(bool(first or second))
    tolerance = _HALF_TOLERANCE if autocast else max(_TOLERANCE.get(one.dtype, _HALF_TOLERANCE) for one in first)
    old, new = (torch.cat([one.to(first[0].device) for one in run]).nan_to_num(0, 0, 0) for run in (first, second))
    return ((old - new).abs() > tolerance * (old.abs() + old.abs().mean())).sum() > len(old) * tolerance
