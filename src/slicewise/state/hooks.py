"""Hooks that a model registers while it runs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

# The last registers hooks on the graph that it traces, whenever torch.compile meets a new shape.
_NOT_THE_USERS = ("slicewise.", "torch.distributed.", "torch._functorch._aot_autograd.")


def has_forward_hooks(layers: Iterable[nn.Module]) -> bool:
    """Whether the output of any of these layers goes to a hook."""
    return any(layer._forward_hooks for layer in layers)


def has_backward_hooks(layers: Iterable[nn.Module]) -> bool:
    """Whether the gradients of any of these layers go to a hook."""
    return any(layer._backward_hooks or layer._backward_pre_hooks for layer in layers)


def is_collecting(since: Context) -> bool:
    """Whether a context variable has been given something that hooks could add to, as Hugging Face's models do."""
    new = (value for variable, value in copy_context().items() if since.get(variable) is not value)
    return any(isinstance(value, dict | list) and value for value in new)


@contextmanager
def new_hooks(found: list[object]) -> Iterator[None]:
    """Add to `found` the gradient hooks that the block registers and leaves in place."""
    tables: list[tuple[Any, int]] = []
    original = RemovableHandle.__init__

    def noting(handle: RemovableHandle, table: Any, **options: Any) -> None:
        original(handle, table, **options)
        if "extra_dict" not in options:  # as only a module's forward hooks have
            tables.append((table, handle.id))

    RemovableHandle.__init__ = noting  # type: ignore[assignment]  # every way to register a hook ends here
    try:
        yield
    finally:
        RemovableHandle.__init__ = original  # type: ignore[method-assign]
    for hook in (table[key] for table, key in tables if key in table):
        owner = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if not owner.startswith(_NOT_THE_USERS):
            found.append(hook)
