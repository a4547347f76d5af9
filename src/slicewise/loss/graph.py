"""What the whole autograd graph of a step looks like.

This file and `tail.py` hold every use of autograd's semi-private names.
"""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

_LAYOUT = re.compile("View|Reshape|Clone|Copy|Alias|Expand|queeze|Transpose|Permute|AsStrided|Slice|^TBackward")
_GROUPING = re.compile("Split|^Cat|BatchNorm")
_LEAF, _MEAN = (vars(torch._C._functions)[name] for name in ("AccumulateGrad", "MeanBackward1"))


def now() -> int:
    """The number that the next node made by this thread will get."""
    return int(torch._C._autograd._get_sequence_nr())


def number(node: Any) -> int:
    """When a node was made, on the scale of `now`."""
    return int(node._sequence_nr())


@dataclass
class Survey:
    """The part of a graph that was made since some moment.

    Attributes:
        kinds: The types of its nodes. A loop that merely grows adds none.
        leaves: The tensors that get gradients from it.
        foreign: Whether it leads on into an older graph.
        widths: The sizes, after the first, of the tensors that it takes means of.
    """

    kinds: set[type] = field(default_factory=set)
    leaves: list[Tensor] = field(default_factory=list)
    foreign: bool = False
    widths: set[int] = field(default_factory=set)

    def has(self, *prefixes: str) -> bool:
        """Whether the name of some node starts in one of these ways."""
        return any(kind.__name__.startswith(prefixes) for kind in self.kinds)

    @property
    def operations(self) -> frozenset[str]:
        """Its kinds of arithmetic. Views, copies and the kernels of ghost groups come and go with the shape."""
        names = {name for kind in self.kinds if not _LAYOUT.search(name := kind.__name__)}
        if any("BatchNorm" in name for name in names):
            names = {"BatchNorm" if _GROUPING.search(name) else name for name in names}
        return frozenset(names)

    @property
    def reentrant(self) -> bool:
        """Whether a reentrant checkpoint hides a part of it."""
        return self.has("CheckpointFunctionBackward")


def survey(roots: Iterable[Any], since: int) -> Survey:
    """Walk from some nodes down to the leaves, or to the nodes that are older than `since`."""
    found, until = Survey(), now()
    seen = {root for root in roots if root is not None}
    stack = list(seen)
    while stack:
        node = stack.pop()
        if type(node) is _LEAF:
            found.leaves.append(node.variable)
        elif not since <= node._sequence_nr() < until:
            found.foreign = True
        else:
            found.kinds.add(type(node))
            if type(node) is _MEAN:
                found.widths.update(node._saved_self_sym_sizes[1:])
            for child, _ in node.next_functions:
                if child is not None and child not in seen:
                    seen.add(child)
                    stack.append(child)
    return found


def kinds_below(roots: list[Any]) -> list[frozenset[type]]:
    """For each node, the types of all nodes that it leads to, in one walk."""
    known: dict[Any, frozenset[type]] = {}
    stack = list(roots)
    while stack:
        children = [child for child, _ in stack[-1].next_functions if child is not None]
        if pending := [child for child in children if child not in known]:
            stack += pending
        else:
            node = stack.pop()
            known[node] = frozenset({type(node)}).union(*(known[child] for child in children))
    return [known[root] for root in roots]


def is_wanted(node: Any) -> bool:
    """Whether the running backward pass uses the gradient that flows into a node."""
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # raised for a leaf whose gradient `torch.autograd.grad` returns
        return True


def keeps_graph() -> bool:
    """Whether the running backward pass was asked to retain the graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def own_saved_tensors() -> AbstractContextManager[None]:
    """A block whose saved tensors no enclosing checkpoint sees. It would count them, and they are dropped anyway."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
