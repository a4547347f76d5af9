"""The moment at which a lazy layer has taken shape, and has yet to run. What it changes from then on can be undone."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from slicewise.state.inventory import is_uninitialized

Listener = Callable[[str, nn.Module], None]


class _Waiting(NamedTuple):
    """One hook serves all listeners, or each would save those of the others as part of the layer."""

    hook: RemovableHandle
    listeners: list[tuple[str, weakref.WeakMethod[Listener]]]


_waiting = weakref.WeakKeyDictionary[nn.Module, _Waiting]()


def when_initialized(name: str, layer: nn.Module, method: Listener) -> None:
    """Call a method at that moment, if its object still lives. The hook goes with the last such object."""
    if layer not in _waiting:
        _waiting[layer] = _Waiting(layer.register_forward_pre_hook(_announce), [])
    hook, listeners = _waiting[layer]
    reference = weakref.ref(layer)

    def leave(dead: weakref.WeakMethod[Listener]) -> None:
        listeners[:] = [one for one in listeners if one[1] is not dead]
        if not listeners and (alive := reference()) is not None:
            _waiting.pop(alive, None)
            hook.remove()

    listeners.append((name, weakref.WeakMethod(method, leave)))


def _announce(layer: nn.Module, _: Any) -> None:
    if torch.compiler.is_compiling() or is_uninitialized(layer) or layer not in _waiting:
        return
    hook, listeners = _waiting.pop(layer)
    hook.remove()
    for name, reference in list(listeners):
        if method := reference():
            method(name, layer)
