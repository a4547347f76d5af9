"""Weights that start at or near zero, and so hide what comes before them: a zeroed head, LayerScale, a gate."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from slicewise.state.tensor_table import unobserved

_SMALL = 0.2


def dormant(module: nn.Module) -> list[nn.Parameter]:
    """The trained weights whose elements all have one small value. A bias hides nothing."""
    weights = [
        weight
        for name, weight in module.named_parameters()
        if type(weight) is nn.Parameter and weight.requires_grad and weight.is_floating_point()
        if weight.layout == torch.strided and weight.numel() and "bias" not in name.rpartition(".")[2]
    ]
    found = []
    with unobserved():
        for device in {weight.device for weight in weights}:  # one sync for each
            own = [weight for weight in weights if weight.device == device]
            ranges = torch.stack([end for weight in own for end in weight.data.aminmax()]).view(-1, 2).tolist()
            found += [w for w, (low, high) in zip(own, ranges, strict=True) if low == high and abs(low) < _SMALL]
    return found


@contextmanager
def woken(weights: Sequence[nn.Parameter]) -> Iterator[None]:
    """Give dormant weights the size of trained ones. One element each is enough to restore them.

    They are written through `.data`, so graphs that have saved them stay valid.
    """
    with unobserved():
        values = [weight.data[(0,) * weight.ndim].clone() for weight in weights]
    try:
        with unobserved():
            for weight in weights:
                _fill(weight.data)
        yield
    finally:
        with unobserved():
            for weight, value in zip(weights, values, strict=True):
                weight.data.fill_(value)
        torch.clear_autocast_cache()


def _fill(weight: Tensor) -> None:
    generator = torch.Generator(weight.device).manual_seed(0)
    inputs = math.prod(weight.shape[1:]) if weight.squeeze().ndim > 1 else 1
    low, high = (0.5, 1.0) if inputs == 1 else (-(inputs**-0.5), inputs**-0.5)
    weight.uniform_(low, high, generator=generator)
