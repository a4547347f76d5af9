"""Makes the iterators that a module holds part of its state, as in `next(self.unlabelled)`."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


class _Rewindable:
    """Remembers what it has drawn. A snapshot restores its `position` like any other attribute."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.position = 0
        self.hidden: Callable[[], Any] = partial(tuple, (source, []))  # out of a snapshot's reach

    def __iter__(self) -> "_Rewindable":
        return self

    def __next__(self) -> Any:
        source, drawn = self.hidden()
        if self.position == len(drawn):
            drawn.append(next(source))
        self.position += 1
        return drawn[self.position - 1]

    def __getattr__(self, name: str) -> Any:
        return (
            getattr(vars(self)["hidden"]()[0], name) if "hidden" in vars(self) else object.__getattribute__(self, name)
        )


@contextmanager
def rewindable_iterators(module: nn.Module) -> Iterator[None]:
    """For one batch. An iterator that trials have run ahead in keeps its wrapper until it has caught up."""
    attributes = vars(module)
    for name, value in attributes.items():
        if hasattr(type(value), "__next__") and not isinstance(value, _Rewindable | io.IOBase):
            attributes[name] = _Rewindable(value)
    try:
        yield
    finally:
        for name, value in attributes.items():
            if isinstance(value, _Rewindable):
                source, drawn = value.hidden()
                del drawn[: value.position]
                value.position = 0
                attributes[name] = value if drawn else source
