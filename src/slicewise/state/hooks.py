"""Hooks that a model registers while it runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

# The last registers hooks on the graph that it traces, whenever torch.compile meets a new shape.
_NOT_THE_USERS = ("slicewise.", "torch.distributed.", "torch._functorch._aot_autograd.")

Hook = tuple[Any, int, Any]
"""A dictionary of hooks, a key in it, and the function there."""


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
    found += filter(_is_users, (table[key] for table, key in tables if key in table))


def gradient_hook_tables(leaves: Iterable[Tensor]) -> list[Any]:
    """The dictionaries in which some tensors have hooks."""
    return [table for leaf in leaves for table in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks) if table]


def remove_gradient_hooks(leaves: Iterable[Tensor], numbers: range) -> list[Hook]:
    """Take the user's hooks off some tensors, if their handles have some `numbers`. Returns them."""
    hooks = _hooks_in(gradient_hook_tables(leaves)) if numbers else []
    removed = [(table, key, hook) for table, key, hook in hooks if key in numbers and _is_users(hook)]
    for table, key, _ in removed:
        del table[key]
    return removed


def gradient_hooks_muted(leaves: Iterable[Tensor]) -> AbstractContextManager[object]:
    """Silence the hooks of some tensors while a step runs, which may remove one for good."""
    return hooks_wrapped(gradient_hook_tables(leaves), lambda _, hook: _Muted(hook))


@contextmanager
def hooks_wrapped(tables: Iterable[Any], wrap: Callable[[int, Any], Any]) -> Iterator[list[Hook]]:
    """A block in which each hook gives way to `wrap(key, hook)`. Yields them. One that it removes stays removed."""
    hooks = _hooks_in(tables)
    for table, key, hook in hooks:
        table[key] = wrap(key, hook)
    try:
        yield hooks
    finally:
        for table, key, hook in hooks:
            if key in table:
                table[key] = hook


class _Muted:
    def __init__(self, hook: Any) -> None:
        self.func: Any = hook.func if isinstance(hook, _Muted | partial) else hook

    def __call__(self, _: Tensor) -> None:
        return None


def _hooks_in(tables: Iterable[Any]) -> list[Hook]:
    return [(table, key, hook) for table in tables for key, hook in table.items()]


def _is_users(hook: Any) -> bool:
    return not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_NOT_THE_USERS)
