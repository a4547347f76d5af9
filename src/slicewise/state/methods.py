"""Patches on the methods of a user's module, which the step may copy while they are in force.

A target network is a deep copy, and meta-learning libraries clone a module by its `__dict__`. Either would take the
patch along, and with it the weights of the original.
"""

import copy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import repeat
from types import FrameType
from typing import Any

import torch
from torch import nn

from slicewise.errors import SlicingError
from slicewise.state.containers import Change, path_of
from slicewise.state.patch import patched


def replaced(layer: nn.Module, name: str, handler: Callable[..., Any]) -> AbstractContextManager[None]:
    """A block in which calls of a layer's method go to `handler`, which gets the method as its first argument."""
    return patched(layer, name, Replacement(layer, name, handler))


class Replacement:
    """Stands in for a method of one layer. Copies of the layer get the method itself.

    Attributes:
        earlier: What the instance had under this name, if anything.
    """

    def __init__(self, layer: nn.Module, name: str, handler: Callable[..., Any]) -> None:
        self.earlier = vars(layer).get(name)
        self.__wrapped__ = getattr(layer, name)  # some callers read its signature
        self._layer, self._name, self._handler = layer, name, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            clone = calling_clone(self._layer, self._name, sys._getframe(1), self)
            if clone is not None:
                return call_unpatched(clone, self._name, self.earlier, args, kwargs)
        return self._handler(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.__wrapped__,)


class Forwards:
    """The `forward` that each of some layers has been given, as it is now. Patches of ours come off by themselves."""

    def __init__(self, layers: dict[str, dict[str, Any]]) -> None:
        """`layers` has the attributes of each by its name."""
        self._layers = layers
        self._before = self._read()

    def changes(self) -> list[Change]:
        """Those that the step has replaced."""
        return [(path_of(name, "forward"), self._layers[name].get("forward")) for name, _ in self._replaced()]

    def restore(self) -> None:
        """Go back."""
        for name, before in self._replaced():
            if before is None:
                del self._layers[name]["forward"]
            else:
                self._layers[name]["forward"] = before

    def _read(self) -> list[Any]:
        return list(map(dict.get, self._layers.values(), repeat("forward")))

    def _replaced(self) -> list[tuple[str, Any]]:
        if (now := self._read()) == self._before:
            return []
        found = zip(self._layers, self._before, now, strict=True)
        others = [(name, old, new) for name, old, new in found if not _is_ours(new) and new is not _users(old)]
        return [(name, old) for name, old, new in others if old or not _is_original(new, self._layers[name])]


def _is_original(forward: Any, attributes: dict[str, Any]) -> bool:
    """Whether it is the layer's own method, which a step has put back after replacing it."""
    layer: Any = getattr(forward, "__self__", None)
    return getattr(layer, "__dict__", None) is attributes and forward.__func__ is type(layer).forward


def _is_ours(forward: Any) -> bool:
    return isinstance(forward, Replacement) or str(getattr(forward, "__module__", "")).startswith("slicewise.")


def _users(forward: Any) -> Any:
    while isinstance(forward, Replacement):
        forward = forward.earlier
    return None if _is_ours(forward) else forward


def calling_clone(layer: nn.Module, name: str, caller: FrameType, patch: object) -> nn.Module | None:
    """The shallow copy of a layer through which a patch was called, if any. Only the caller's frame can tell."""
    variables = caller.f_locals
    if variables.get("self") is layer:
        return None
    clones = {
        variable: value
        for variable, value in variables.items()
        if issubclass(type(value), nn.Module) and value is not layer and vars(value).get(name) is patch
    }
    if clones and "self" not in clones:
        raise SlicingError(
            f"The step clones a {type(layer).__name__} and then calls `.{name}` directly, so slicewise cannot tell "
            f"the clone from the original. Call the module itself: `{next(iter(clones))}(...)`."
        )
    return clones.get("self")


def call_unpatched(self: nn.Module, name: str, earlier: object, args: Any, kwargs: Any) -> Any:
    """Take a patch off a clone, and call what is left. That may be another patch, which looks here for `self`."""
    if earlier is None:
        del vars(self)[name]
    else:
        vars(self)[name] = earlier
    return getattr(self, name)(*args, **kwargs)


def _same(value: Any) -> Any:
    return value
