"""The layers and the parameters of a module, without a walk over it for each batch."""

import gc
from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn, optim
from torch.utils.weak import WeakIdKeyDictionary


class Members:
    """Walks a module again only when one of its tables of submodules or parameters holds something else.

    Attributes:
        layers: The module and all inside it.
        leaves: The parameters of the module and of its optimizers. Frozen ones count: a step may unfreeze them.
        optimized: Those of the first optimizer.
        outside: As its keys, the other tensors that a step has been seen to train.
    """

    def __init__(self) -> None:
        self.layers: list[nn.Module] = []
        self.leaves: list[Tensor] = []
        self.optimized: list[Tensor] = []
        self.outside = WeakIdKeyDictionary()
        self._tables: list[Any] = []
        self._found: list[object] = []
        self._sizes: set[int] | None = None

    def sizes(self) -> set[int]:
        """The sizes along every axis of the parameters and buffers."""
        if self._sizes is None:
            tensors = chain(self.layers[0].parameters(), self.layers[0].buffers())
            self._sizes = {size for tensor in tensors if not nn.parameter.is_lazy(tensor) for size in tensor.shape}
        return self._sizes

    def with_added(self, optimizers: Sequence[optim.Optimizer]) -> list[Tensor]:
        """The leaves, and the parameters that the step has given to the first optimizer, which will zero them."""
        now = [leaf for first in optimizers[:1] for group in first.param_groups for leaf in group["params"]]
        if len(now) == len(self.optimized) and all(map(is_, now, self.optimized)):
            return self.leaves
        return [*self.leaves, *now]

    def update(self, module: nn.Module, optimizers: Sequence[optim.Optimizer]) -> bool:
        """Follow a change, and say whether there was one."""
        groups = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
        found = [module, *gc.get_referents(*self._tables, *groups)]  # the quickest way to the members of them all
        if len(found) == len(self._found) and all(map(is_, found, self._found)):
            return False
        self.layers, self._sizes = list(module.modules()), None
        self._tables = [table for layer in self.layers for table in (layer._modules, layer._parameters)]
        self._found = [module, *gc.get_referents(*self._tables, *groups)]
        distinct = {id(leaf): leaf for leaf in chain(module.parameters(), *groups)}
        self.leaves = [leaf for leaf in distinct.values() if leaf.is_leaf]
        self.optimized = [leaf for first in optimizers[:1] for group in first.param_groups for leaf in group["params"]]
        if sorted(map(id, self.optimized)) == sorted(
            map(id, self.leaves)
        ):  # `Gradients.kept` then has nothing to look for
            self.leaves = self.optimized
        return True
