"""The way forward again, to the state that a restore has undone."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


class Redo:
    """Values to put back. Those that hold a graph are left out, since it is the graph of an attempt that has failed.

    Attributes:
        steps: Each puts back one.
        tensors: The copies that it holds, on the host.
    """

    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []
        self.tensors: list[Tensor] = []

    def add_contents(self, tensor: Tensor, before: Tensor) -> None:
        """Keep the present values of a tensor, if they differ from those `before`."""
        copy = tensor.to("cpu", copy=True)
        if not torch.equal(copy, before.cpu()):
            self.tensors.append(copy)
            self.steps.append(partial(torch.inference_mode()(tensor.copy_), copy))

    def apply(self) -> None:
        """Put them all back."""
        with torch._C.DisableTorchFunction():
            for step in self.steps:
                step()
