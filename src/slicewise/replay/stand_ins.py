"""Leaves that stand in for computed tensors, so that the backward pass of a slice stops at them."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from typing_extensions import override

from slicewise.state import graph


class StandIns:
    """The stand-ins of one sliced call."""

    def __init__(self) -> None:
        self._leaves: dict[int, Tensor] = {}  # by the id of the tensor that each replaces
        self._sources: dict[int, Tensor] = {}  # by the id of the leaf that replaces each

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._leaves

    def leaf(self, tensor: Tensor) -> Tensor:
        """The stand-in of a tensor; the tensor itself if it has no graph."""
        with torch._C.DisableTorchFunction():
            if tensor.grad_fn is None:
                return tensor
            if tensor not in self:
                leaf = self._leaves[id(tensor)] = tensor.detach().requires_grad_()
                self._sources[id(leaf)] = tensor
        return self._leaves[id(tensor)]

    def source(self, leaf: Tensor) -> Tensor:
        """The tensor that a leaf stands in for; the leaf itself if it is no stand-in."""
        return self._sources.get(id(leaf), leaf)

    def empty(self, leaf: Tensor) -> None:
        """Let go of the tensor that a leaf stands in for, and of its memory."""
        self._leaves.pop(id(self._sources.pop(id(leaf))), None)
        leaf.data = leaf.new_empty(0)

    def fill(self, leaf: Tensor, source: Tensor) -> None:
        """Give an emptied leaf that tensor again."""
        leaf.data, self._sources[id(leaf)] = source.detach(), source


class Closure(TorchFunctionMode):
    """Replaces each tensor whose graph was not made in this block, on this thread, by its stand-in.

    Attributes:
        used: The ids of the tensors that were replaced.
    """

    def __init__(self, stand_ins: StandIns) -> None:
        super().__init__()
        self.used: set[int] = set()
        self._stand_ins, self._since = stand_ins, graph.now()

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._replace, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _replace(self, tensor: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():  # an enclosing replay would answer for its own stand-in
            node = tensor.grad_fn
        if node is None:
            return tensor
        # A replay may run on another thread than the forward pass did, where an old node's number can look new.
        if tensor not in self._stand_ins and self._since <= graph.number(node) < graph.now():
            return tensor
        self.used.add(id(tensor))
        return self._stand_ins.leaf(tensor)
