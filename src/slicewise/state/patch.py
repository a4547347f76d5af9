"""Temporary attributes. A patch that outlived its call would break pickling and deep copies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from slicewise.torch_names import Feature, has

F = TypeVar("F", bound=Callable[..., Any])

_ABSENT = object()


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an instance attribute for the duration of the block, then restore what was there."""
    attributes = vars(owner)
    previous = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = previous


def never_compiled(function: F) -> F:
    """Keep Dynamo from compiling a function by itself, or any that it calls. A caller's trace may still enter it."""
    if has(Feature.CORE):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
