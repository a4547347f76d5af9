"""Temporary attributes. A patch that outlived its call would break pickling and deep copies."""

from collections.abc import Iterator
from contextlib import contextmanager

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
