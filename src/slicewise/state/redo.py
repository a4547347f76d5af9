"""The way forward again, to the state that a restore has undone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slicewise.batch import tree


class Redo:
    """Values to put back. Those that hold a graph are left out, since it is the graph of an attempt that has failed.

    Attributes:
        steps: Each puts back one.
        tensors: The copies that it holds, on the host.
    """

    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []
        self.tensors: list[Tensor] = []

    def add(self, value: Any, step: Callable[[], object]) -> None:
        """Keep a step that puts back a value."""
        if all(tensor.grad_fn is None for tensor in tree.all_tensors(value)):
            self.steps.append(step)

    def add_contents(self, tensor: Tensor) -> None:
        """Keep the present values of a tensor."""
        self.tensors.append(copy := tensor.to("cpu", copy=True))
        self.steps.append(partial(torch.inference_mode()(tensor.copy_), copy))

    def apply(self) -> None:
        """Put them all back."""
        with torch._C.DisableTorchFunction():
            for step in self.steps:
                step()
