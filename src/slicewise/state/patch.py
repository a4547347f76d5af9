"""Temporary attributes. A patch that outlived its call would break pickling and deep copies."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_ABSENT = object()
_INTERNAL = ("slicewise.", "torch._", "torch.distributed.", "torch.fx.", "torch.nn.parameter", "torch.autograd.")


class patched:
    """Sets an instance attribute for the duration of a block, then restores what was there."""

    __slots__ = ("_attributes", "_name", "_previous", "_value")

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._attributes: dict[str, Any] | None = vars(owner)
        self._name, self._value = name, value

    def __enter__(self) -> Any:
        assert self._attributes is not None
        self._previous = self._attributes.get(self._name, _ABSENT)
        self._attributes[self._name] = self._value
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def undo(self) -> None:
        """Restore it before the block ends."""
        attributes, self._attributes, self._value = self._attributes, None, None
        if attributes is not None and self._previous is _ABSENT:
            attributes.pop(self._name, None)
        elif attributes is not None:
            attributes[self._name] = self._previous


def never_compiled(function: F) -> F:
    """Keep Dynamo from compiling a function by itself, or any that it calls. A caller's trace may still enter it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@contextmanager
def overridden(kind: type, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of a class for the duration of a block."""
    previous = vars(kind).get(name, _ABSENT)
    setattr(kind, name, value)
    try:
        yield
    finally:
        if previous is _ABSENT:
            delattr(kind, name)
        else:
            setattr(kind, name, previous)


def attribute_watched(
    kind: type,
    name: str,
    read: Callable[[Any, Any, FrameType], Any],
    written: Callable[[Any], object] = id,
) -> AbstractContextManager[None]:
    """A block in which the user's code, and torch's on its behalf, uses an attribute of a class through two functions.

    `read` gets the instance, the value and the caller, and gives the value to return. `written` gets the instance.
    """
    inner = inspect.getattr_static(kind, name)

    @never_compiled
    def get(instance: Any) -> Any:
        value, caller = inner.__get__(instance), sys._getframe(1)
        return value if _is_internal(caller) else read(instance, value, caller)

    @never_compiled
    def put(instance: Any, value: Any) -> None:
        inner.__set__(instance, value)
        if not _is_internal(sys._getframe(1)):
            written(instance)

    return overridden(kind, name, property(get, put, inner.__delete__))


def _is_internal(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(_INTERNAL))
