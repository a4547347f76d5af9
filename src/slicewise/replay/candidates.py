"""Finds the submodules that may be sliced, and intercepts their calls."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torchmetrics import Metric

from slicewise.errors import SlicingError
from slicewise.state.methods import Replacement

# They keep nothing for backward but their input, which a sliced call would keep as well.
_NOTHING_TO_SAVE = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.PReLU, nn.Conv1d, nn.Conv2d, nn.Conv3d)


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
    forward = vars(layer).get("forward")
    while isinstance(forward, Replacement):
        forward = forward.earlier
    altered = layer._forward_pre_hooks or layer._forward_hooks or forward is not None
    return type(layer) in _NOTHING_TO_SAVE and not altered


class _Patch(NamedTuple):
    attributes: dict[str, Any]
    entry: str
    ours: Replacement


class Patches:
    """The methods that have been replaced on submodules. Each can be lifted for a while."""

    def __init__(self) -> None:
        self._patches: dict[int, list[_Patch]] = {}  # by the id of the layer

    def add(self, layer: nn.Module, enter: Callable[..., Any], with_hooks: bool) -> None:
        """Send the calls of a layer to `enter`, with the original method as its first argument."""
        entries = ["forward"]
        if with_hooks:
            entries.append("_compiled_call_impl" if layer._compiled_call_impl else "_call_impl")
        patches = self._patches[id(layer)] = []
        for entry in filter(partial(hasattr, layer), entries):
            ours = vars(layer)[entry] = Replacement(layer, entry, enter)
            patches.append(_Patch(vars(layer), entry, ours))

    def remove_all(self) -> None:
        """Take the patches off. A method that the step has put in the place of one stays."""
        for patches in self._patches.values():
            _take_off(patches)
        self._patches.clear()

    @contextmanager
    def lifted(self, layers: Iterable[nn.Module]) -> Iterator[None]:
        """A block in which some layers have their own methods. `torch.compile` would break its graph at ours."""
        taken = _take_off([patch for layer in layers for patch in self._patches.get(id(layer), ())])
        try:
            yield
        finally:
            for attributes, entry, ours in taken:
                if attributes.get(entry) is ours.earlier:
                    attributes[entry] = ours


def _take_off(patches: list[_Patch]) -> list[_Patch]:
    """Take off those that are on, and return them."""
    taken = [patch for patch in patches if patch.attributes.get(patch.entry) is patch.ours]
    for attributes, entry, ours in taken:
        if ours.earlier is None:
            del attributes[entry]
        else:
            attributes[entry] = ours.earlier
    return taken
