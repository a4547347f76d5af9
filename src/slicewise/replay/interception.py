"""Catches the calls of submodules."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from slicewise.state.methods import Replacement

_Patch = tuple[nn.Module, str, Replacement]


class CallPatches:
    """A block in which the calls of some submodules go to a handler.

    Args:
        layers: The submodules by name.
        handler: Takes the name, the submodule, its own method, and the arguments of a call.
        entries: The methods of a submodule to replace. By default its own hooks stay outside, and so fire once.
    """

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        handler: Callable[..., Any],
        entries: Callable[[nn.Module], list[str]] = lambda layer: [outside_compiler(layer, "forward")],
    ) -> None:
        self._patches: dict[nn.Module, list[_Patch]] = {}
        for name, layer in layers.items():
            own = filter(partial(hasattr, layer), entries(layer))
            patches = [(layer, entry, Replacement(layer, entry, partial(handler, name, layer))) for entry in own]
            self._patches.setdefault(layer, patches)

    def __enter__(self) -> "CallPatches":
        _put_on([patch for patches in self._patches.values() for patch in patches])
        return self

    def __exit__(self, *_: object) -> None:
        """A method that the step has put in the place of ours stays."""
        self._take_off(self._patches)
        self._patches = {}

    @contextmanager
    def lifted(self, layers: Iterable[nn.Module]) -> Iterator[None]:
        """A block in which some layers have their own methods. `torch.compile` would break its graph at ours."""
        taken = self._take_off(layers)
        try:
            yield
        finally:
            _put_on(taken)

    def _take_off(self, layers: Iterable[nn.Module]) -> list[_Patch]:
        patches = (patch for layer in layers for patch in self._patches.get(layer, ()))
        taken = [(layer, entry, ours) for layer, entry, ours in patches if vars(layer).get(entry) is ours]
        for layer, entry, ours in taken:
            if ours.earlier is None:
                del vars(layer)[entry]
            else:
                vars(layer)[entry] = ours.earlier
        return taken


def outside_compiler(layer: nn.Module, method: str) -> str:
    """The method to replace in place of one that `layer.compile()` would trace."""
    return "_compiled_call_impl" if layer._compiled_call_impl else method


def _put_on(patches: list[_Patch]) -> None:
    for layer, entry, ours in patches:
        if vars(layer).get(entry) is ours.earlier:
            vars(layer)[entry] = ours
