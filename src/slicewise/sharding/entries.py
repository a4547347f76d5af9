"""Gathers a unit wherever backward enters its part of the graph.

FSDP hooks only the tensors that a block returns. A loss may also reach into a block by another way: an auxiliary loss
that it left on itself, or a feature that a forward hook took. Backward would then read weights that have no memory.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from slicewise.state import graph


@dataclass(eq=False)
class _Call:
    before_backward: Callable[[Any], None]


class Entries:
    """Follows the calls of the units during one call of the step."""

    def __init__(self) -> None:
        self._moments: list[int] = [0]
        self._running: list[tuple[_Call, ...]] = [()]  # from each moment on, the outermost first

    def clear(self) -> None:
        """Forget all calls."""
        del self._moments[1:], self._running[1:]

    def enter(self, before_backward: Callable[[Any], None]) -> None:
        """A unit's call begins."""
        self._moments.append(graph.now())
        self._running.append((*self._running[-1], _Call(before_backward)))

    def leave(self) -> None:
        """The innermost call ends."""
        self._moments.append(graph.now())
        self._running.append(self._running[-1][:-1])

    def hook(self, loss: Tensor) -> None:
        """Put a hook on each node of a loss's graph that a call made, and that something outside that call uses."""
        known: dict[Any, tuple[_Call, ...]] = {}
        edges: list[tuple[tuple[_Call, ...], Any]] = [((), loss.grad_fn)]
        while edges:
            above, node = edges.pop()
            if node is None or not (children := node.next_functions):
                continue
            if node not in known:
                known[node] = self._running[bisect_right(self._moments, graph.number(node)) - 1]
                edges += [(known[node], child) for child, _ in children]
            for call in known[node]:
                if call not in above:
                    node.register_prehook(call.before_backward)
