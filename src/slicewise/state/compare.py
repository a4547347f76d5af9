"""Tells a real difference between two runs from rounding."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slicewise.batch import tree
from slicewise.batch.tree import Array
from slicewise.state.operations import is_plain

HALF_TYPES = torch.float16, torch.bfloat16


def close(first: Any, second: Any, bound: float) -> bool:
    """Whether two outputs have the same structure and, up to a relative `bound`, the same values."""
    ours, theirs = dict(tree.leaves(first, True)), dict(tree.leaves(second, True))
    return ours.keys() == theirs.keys() and all(_close(ours[path], theirs[path], bound) for path in ours)


def _close(first: Any, second: Any, bound: float) -> bool:
    if isinstance(first, Array | float) and isinstance(second, Array | float):
        if getattr(getattr(first, "dtype", None), "kind", "f") not in "biufc":  # NumPy strings or objects
            return bool(repr(first) == repr(second))
        a, b = _on_host(first), _on_host(second)
        if a.shape != b.shape:
            return False
        if not (a.is_floating_point() or a.is_complex()):
            return torch.equal(a, b)
        a, b = (t.to(torch.promote_types(t.dtype, torch.float32)).nan_to_num(0.0, 1e9, -1e9) for t in (a, b))
        # Masked scores are huge and would hide everything else.
        a, b = (t if t.is_complex() else t.asinh() for t in (a, b))
        return bool((a - b).norm() <= bound * a.norm())
    if isinstance(first, deque) and isinstance(second, deque):
        return close(list(first), list(second), bound)
    if isinstance(first, str | bytes | int | np.generic | set | frozenset | range | Enum | PurePath | None):
        return bool(first == second)
    return type(first) is type(second)


def _on_host(value: Array | float) -> Tensor:
    """As a plain tensor: a subclass such as MONAI's `MetaTensor` has rules of its own for arithmetic."""
    tensor = torch.as_tensor(value).detach().to_dense().cpu()
    return tensor.as_subclass(Tensor) if is_plain(tensor) and type(tensor) is not Tensor else tensor


def tolerance(module: nn.Module, device: torch.device) -> float:
    """The relative difference that rounding can explain between two runs. A float64 model may use float32 too."""
    own = {parameter.dtype for parameter in module.parameters()}
    if own.intersection(HALF_TYPES) or torch.is_autocast_enabled(device.type):
        return 5e-2
    return 1e-5 if torch.float64 in own and torch.float32 not in own else 1e-3


class Sketch:
    """A few fixed projections of each gradient. They add up as gradients do, in no memory to speak of."""

    PROJECTIONS = 4

    def __init__(self) -> None:
        self._rows: dict[int, Tensor] = {}  # by position

    def add(self, position: int, gradient: Tensor) -> None:
        """Add the gradient of the tensor at some position."""
        with _plain_arithmetic():
            dense = gradient.to_dense() if gradient.is_sparse else gradient
            matrix = torch.atleast_2d(torch.view_as_real(dense) if dense.is_complex() else dense).flatten(1)
            matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
            chance = torch.Generator().manual_seed(position)
            left, right = (torch.randn(self.PROJECTIONS, n, generator=chance, device="cpu") for n in matrix.shape)
            row = (left.to(matrix) @ matrix * right.to(matrix)).sum(1)
            self._rows[position] = row + self._rows.get(position, 0)

    def take(self, positions: int) -> Tensor:
        """What has been added, as one vector on the host; then start again."""
        with _plain_arithmetic():
            vector = torch.zeros(positions, self.PROJECTIONS, dtype=torch.float64, device="cpu")
            while self._rows:
                position, row = self._rows.popitem()
                vector[position] = row.cpu()
            return vector.flatten()


@contextmanager
def _plain_arithmetic() -> Iterator[None]:
    """Without autocast, the rules of tensor subclasses, or a trial's modes, which would cost more than the work."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield
