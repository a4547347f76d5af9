"""What an autograd graph that outlives its step keeps alive."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn

from slicewise.monitor.holders import Allocation, allocation_of
from slicewise.state.graph import number

_NODE = 600  # about the bytes that a node takes on the host
_MOST_NODES = 20_000


def reaches(root: Any, since: int, until: int) -> bool:
    """Whether a graph that was made after `until` leads on to a node that was made between the two moments."""
    return number(root) >= until and any(number(node) < until for node in _nodes(root, since))


def weight(root: Any, since: int, shared: set[int]) -> tuple[int, int]:
    """The bytes on the host and on accelerators of the part of a graph that was made since some moment.

    Backward frees the tensors that nodes have saved, unless it retains the graph or never reaches them. Allocations
    with a key in `shared` would be there anyway.
    """
    allocations: dict[int, Allocation] = {}
    count = 0
    for node in _nodes(root, since):
        count += 1
        allocations.update(found for found in map(allocation_of, _saved(node)) if found and found[0] not in shared)
    host = sum(allocation.size for allocation in allocations.values() if allocation.on_host)
    return host + count * _NODE, sum(allocation.size for allocation in allocations.values()) - host


def _nodes(root: Any, since: int) -> Iterator[Any]:
    """Depth first and oldest first, which runs down a chain of steps without entering each of them."""
    seen, stack = {root}, [root]
    while stack and len(seen) < _MOST_NODES:
        yield (node := stack.pop())
        children = [child for child, _ in node.next_functions if child is not None and child not in seen]
        seen.update(children)
        if len(children) > 1:
            children.sort(key=number, reverse=True)
        stack += [child for child in children if number(child) >= since]


def _saved(node: Any) -> list[Any]:
    # The `_saved_` attributes would unpack, which under activation checkpointing reruns the forward pass.
    found = [leaf for leaf in [getattr(node, "variable", None)] if not isinstance(leaf, nn.Parameter)]
    for name in _raw_names(node.__class__):
        with contextlib.suppress(RuntimeError, AttributeError):  # freed
            raw = getattr(node, name)
            found += [saved.data for saved in (raw if isinstance(raw, tuple) else (raw,))]
    return found


@cache
def _raw_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
