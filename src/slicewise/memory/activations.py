"""Which layers make the activations."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from slicewise.batch import tree
from slicewise.memory.holdings import storages


@contextmanager
def output_sizes(module: nn.Module, device: torch.device) -> Iterator[dict[str, int]]:
    """The bytes that each innermost layer returns inside the block, by name."""
    sizes: dict[str, int] = {}

    def note(name: str, _: nn.Module, inputs: Any, output: Any) -> None:
        given = storages(tree.tensors(inputs), device)
        made = (size for key, size in storages(tree.tensors(output), device).items() if key not in given)
        sizes[name] = sizes.get(name, 0) + sum(made)

    with ExitStack() as stack:
        for name, layer in module.named_modules():
            if name and next(layer.children(), None) is None and not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_hook(partial(note, name)))
        yield sizes
