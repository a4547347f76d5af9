"""Keeps backward passes of our own away from the gradients and hooks that belong to the user."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from slicewise.state.compare import HALF_TYPES
from slicewise.state.hooks import gradient_hook_tables
from slicewise.state.shards import local


def hooks_suspended(leaves: Sequence[Tensor]) -> AbstractContextManager[None]:
    """Silence the gradient hooks of some tensors, so that they fire once, when the sum is delivered."""
    return tables_emptied(gradient_hook_tables(leaves))


def run_accumulation_hooks(leaf: Tensor) -> None:
    """Call the hooks that autograd calls once it has added to a tensor's `.grad`."""
    with torch.no_grad():
        for hook in list((leaf._post_accumulate_grad_hooks or {}).values()):
            hook(leaf)


def placeholder_for(gradient: Tensor) -> Tensor:
    """`torch.autograd.grad` holds what a hook returns until it is done: give it a single element."""
    return gradient if gradient.is_sparse else gradient.new_empty(()).expand_as(gradient)


@contextmanager
def tables_emptied(tables: Sequence[Any]) -> Iterator[None]:
    """Silence the hooks in some of a tensor's dictionaries of hooks."""
    saved = [dict(table) for table in tables]
    for table in tables:
        table.clear()  # autograd holds the dictionary itself, so it cannot be swapped
    try:
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


@contextmanager
def set_aside(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Start from no gradients and no hooks, and put both back afterwards."""
    before = take(leaves)
    try:
        with hooks_suspended(leaves):
            yield
    finally:
        for leaf, gradient in zip(leaves, before, strict=True):
            leaf.grad = gradient


def take(leaves: Sequence[Tensor]) -> list[Tensor | None]:
    """Remove the gradients from some tensors, and return them."""
    taken = []
    for leaf in leaves:
        taken.append(gradient := leaf.grad)
        if gradient is not None:
            leaf.grad = None
    return taken


@contextmanager
def consumed(leaves: Sequence[Tensor], use: Callable[[int, Tensor], None]) -> Iterator[None]:
    """Hand each gradient to `use`, with the position of its tensor, and drop it at once."""

    positions = {id(leaf): position for position, leaf in enumerate(leaves)}

    def consume(leaf: Tensor) -> None:
        if leaf.grad is not None:
            use(positions[id(leaf)], local(leaf.grad))
        leaf.grad = None

    with _removed(leaf.register_post_accumulate_grad_hook(consume) for leaf in leaves if leaf.requires_grad):
        yield


@contextmanager
def _removed(registering: Iterable[RemovableHandle]) -> Iterator[None]:
    """Remove some hooks afterwards. An `ExitStack` would take longer than the backward pass of a small layer."""
    handles: list[RemovableHandle] = []
    try:
        with torch._C.DisableTorchFunction():  # a lazy parameter would refuse
            handles.extend(registering)  # which keeps those that came before an error
        yield
    finally:
        for handle in handles:
            handle.remove()


def backward_into(
    use: Callable[[int, Tensor], None],
    outputs: Sequence[Tensor],
    seeds: Sequence[Tensor],
    leaves: Sequence[Tensor],
    reentrant: bool = False,
    retain_graph: bool = False,
) -> None:
    """Run backward, and hand each leaf's gradient to `use` with the leaf's position. None is kept.

    Accumulating into `.grad` would wake DDP's reducer. Only a `reentrant` checkpoint, which refuses
    `torch.autograd.grad`, makes that necessary.
    """
    if reentrant:
        with set_aside(leaves), consumed(leaves, use):
            torch.autograd.backward(outputs, seeds, retain_graph)
        return

    def absorb(position: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        use(position, gradient)
        return placeholder_for(gradient)

    hooks = (leaf.register_hook(partial(absorb, position)) for position, leaf in enumerate(leaves))
    with hooks_suspended(leaves), _removed(hooks):
        torch.autograd.grad(outputs, leaves, seeds, retain_graph, allow_unused=True)


def added(total: Tensor | None, gradient: Tensor) -> Tensor:
    """The sum of two gradients, in the memory of the first where that is possible."""
    if total is None:
        return gradient
    return gradient.to(total.dtype) + total if total.is_sparse else total.add_(gradient)


class GradientSums:
    """Sums the gradients of many backward passes in one copy, apart from `.grad`, where `zero_grad` would reach them.

    Gradients in half precision are summed in float32. In bfloat16, the 256th of many like parts would add nothing.

    Attributes:
        totals: By the id of each leaf.
    """

    def __init__(self) -> None:
        self.totals: dict[int, Tensor] = {}

    def add(
        self, outputs: Sequence[Tensor], seeds: Sequence[Tensor], leaves: Sequence[Tensor], reentrant: bool = False
    ) -> None:
        """Run backward from `outputs` to `leaves`, unheard by their hooks and by DDP."""
        backward_into(partial(self._add, leaves), outputs, seeds, leaves, reentrant)

    @contextmanager
    def adding(self, leaves: Sequence[Tensor], only: bool, copies: bool) -> Iterator[None]:
        """Surrounds a backward pass into `.grad`, which may be the `only` one. That needs no Python for each leaf.

        Autograd takes the first gradient of a leaf as it is. If its memory will be reused, this takes `copies`.
        """
        halves = {} if only else {id(t): t for t in leaves if t.dtype in HALF_TYPES and local(t) is t}
        known = set(self.totals)
        for leaf in leaves if known else ():
            if id(leaf) in known and id(leaf) not in halves:
                leaf.grad = self.pop(leaf)
        with consumed(narrow := list(halves.values()), partial(self._add, narrow)):
            yield
        for leaf in leaves:  # one at a time, so that no two sets exist
            if (total := leaf.grad) is not None:
                leaf.grad = None
                self.totals[id(leaf)] = total.clone() if copies and not only and id(leaf) not in known else total

    def pop(self, leaf: Tensor) -> Tensor | None:
        """The sum for one tensor, which is forgotten here so that autograd can take it without a copy."""
        total = self.totals.pop(id(leaf), None)
        return total if total is None or total.dtype == leaf.dtype else total.to(leaf.dtype)

    def _add(self, leaves: Sequence[Tensor], position: int, gradient: Tensor) -> None:
        total = self.totals.get(key := id(leaves[position]))
        if total is None:
            self.totals[key] = gradient.clone()  # it may be a view of another gradient
        else:
            self.totals[key] = added(total.float() if total.dtype in HALF_TYPES else total, gradient)
