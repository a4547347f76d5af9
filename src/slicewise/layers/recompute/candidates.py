"""Finds the submodules that may be sliced, and intercepts their calls."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torchmetrics import Metric

from slicewise.errors import SlicingError
from slicewise.state.methods import Replacement

# They keep nothing for backward but their input, which a sliced call would keep as well.
_NOTHING_TO_SAVE = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.PReLU)


def automatic(module: nn.Module) -> dict[str, nn.Module]:
    """Every submodule with parameters, since a step may call any of them."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if next(layer.parameters(), None) is not None
        and not isinstance(layer, Metric)
        and ".parametrizations" not in f".{name}"
    }


def by_name(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The submodule of this name, or the members of a list or a dictionary of modules."""
    try:
        layer = module.get_submodule(name)
    except AttributeError:
        known = ", ".join(f"`{child}`" for child, _ in module.named_children())
        raise SlicingError(f"`recompute` names `{name}`, which is not a submodule. Use one of {known}.") from None
    if isinstance(layer, nn.ModuleList | nn.ModuleDict):
        for child, _ in layer.named_children():
            yield from by_name(module, f"{name}.{child}")
    else:
        yield name, layer


def saves_nothing(layer: nn.Module) -> bool:
    """Whether slicing this layer by itself would cost a forward pass and save no memory."""
    altered = layer._forward_pre_hooks or layer._forward_hooks or "forward" in vars(layer)
    return type(layer) in _NOTHING_TO_SAVE and not altered


class Patches:
    """The methods that have been replaced on submodules. Each can be lifted for a while."""

    def __init__(self) -> None:
        self._patches: dict[int, dict[str, Replacement]] = {}  # by module and attribute

    def add(self, layer: nn.Module, enter: Callable[..., Any], with_hooks: bool) -> None:
        """Send the calls of a layer to `enter`, with the original method as its first argument."""
        entries = ["forward"]
        if with_hooks:
            entries.append("_compiled_call_impl" if layer._compiled_call_impl else "_call_impl")
        patches = self._patches[id(layer)] = {}
        for entry in filter(partial(hasattr, layer), entries):
            vars(layer)[entry] = patches[entry] = Replacement(layer, entry, enter)

    def remove(self, layers: Iterable[nn.Module]) -> list[tuple[nn.Module, dict[str, Replacement]]]:
        """Take the patches off some layers, and return them."""
        removed = [(layer, self._patches.pop(id(layer))) for layer in layers if id(layer) in self._patches]
        for layer, patches in removed:
            for entry, ours in patches.items():
                if ours.earlier is None:
                    vars(layer).pop(entry, None)
                else:
                    vars(layer)[entry] = ours.earlier
        return removed

    @contextmanager
    def lifted(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        """A block in which some layers have their own methods. `torch.compile` would break its graph at ours."""
        removed = self.remove(layers)
        try:
            yield
        finally:
            for layer, patches in removed:
                self._patches[id(layer)] = patches
                vars(layer).update(patches)
