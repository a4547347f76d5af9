"""The most memory that each submodule's outputs take at one time."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import nn

from slicewise.batch import tree
from slicewise.monitor.holders import allocation_of


class OutputWatch:
    """Follows outputs for as long as they live, so slices, trials and replays of one batch do not add up.

    The hook is torch's global one: the module can be copied or pickled meanwhile.

    Attributes:
        most: The peak of each submodule, by name. An output belongs to the innermost one that returns it.
        total: The peak of all together.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.most: Counter[str] = Counter()
        self.total = 0
        self._names = {id(layer): name for name, layer in module.named_modules() if name}
        self._device = device
        self._now: Counter[str] = Counter()
        self._level = 0
        self._live: dict[int, weakref.ref[Any]] = {}
        # torch warns of global hooks around a compiled module, whose layers have no outputs to see anyway.
        compiled = any(hasattr(layer, "_orig_mod") for layer in module.modules())
        self._hook = None if compiled else nn.modules.module.register_module_forward_hook(self._note)

    def close(self) -> None:
        """Stop watching."""
        if self._hook:
            self._hook.remove()
        self._live.clear()

    def _note(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or (name := self._names.get(id(layer))) is None:
            return
        given = {
            found[0] for found in map(allocation_of, [*tree.tensors(inputs), *layer._parameters.values()]) if found
        }
        for tensor in tree.tensors(output):
            found = allocation_of(tensor) if tensor.device.type == self._device.type else None
            if found and found[0] not in given and found[0] not in self._live:
                self._follow(name, found[0], found[1].owner, found[1].size)

    def _follow(self, name: str, key: int, storage: Any, size: int) -> None:
        def freed(_: object) -> None:
            self._now[name] -= size
            self._level -= size
            self._live.pop(key, None)

        self._live[key] = weakref.ref(storage, freed)
        self._now[name] += size
        self._level += size
        self.most[name], self.total = max(self.most[name], self._now[name]), max(self.total, self._level)
