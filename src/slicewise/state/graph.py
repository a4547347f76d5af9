"""What the whole autograd graph of a step looks like."""

import gc
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

_LEAF = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def now() -> int:
    """The number that the next node made by this thread will get."""
    return int(torch._C._autograd._get_sequence_nr())


def number(node: Any) -> int:
    """When a node was made, on the scale of `now`."""
    return int(node._sequence_nr())


def one_thread() -> AbstractContextManager[Any]:
    """A block whose nodes are all numbered on the scale of `now`. Whatever `survey` is to walk must be made in one.

    Each thread counts for itself, and `torch.autograd.grad(create_graph=True)` makes its nodes on the thread that
    autograd keeps for the device.
    """
    return torch.autograd.set_multithreading_enabled(False)


def hooks_registered() -> int:
    """How many hooks the process has registered so far, on tensors, nodes or modules."""
    return RemovableHandle.next_id


@dataclass
class Survey:
    """A graph, or the part of it that was made since some moment.

    Attributes:
        leaves: The tensors that get gradients from it.
        foreign: Whether it leads on into an older graph, or into one that another thread made.
        reentrant: Whether a reentrant checkpoint hides a part of it.
    """

    leaves: list[Tensor] = field(default_factory=list)
    foreign: bool = False
    reentrant: bool = False


def survey(roots: Iterable[Any], since: int | None = None) -> Survey:
    """Walk from some nodes down to the leaves, or to the nodes that are older than `since`."""
    # The walk holds an object for each node. Collections would move them all to the oldest generation, and so bring
    # on full ones, each of which takes as long as many steps of a large model on a GPU.
    collecting = gc.isenabled()
    try:
        gc.disable()
        return _survey(roots, since)
    finally:
        if collecting:
            gc.enable()


def _survey(roots: Iterable[Any], since: int | None) -> Survey:
    found, until = Survey(), now()
    stack = list(dict.fromkeys(root for root in roots if root is not None))
    seen = {None, *stack}
    while stack:
        node = stack.pop()
        if type(node) is _LEAF:
            found.leaves.append(node.variable)
        elif since is not None and not since <= node._sequence_nr() < until:
            found.foreign = True
        else:
            found.reentrant |= type(node).__name__ == "CheckpointFunctionBackward"
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    stack.append(child)
    return found


def leaves_below(roots: Iterable[Any]) -> list[Tensor]:
    """Every tensor that gets a gradient from some tensors or gradient edges."""
    return survey(get_gradient_edge(root).node if isinstance(root, Tensor) else root.node for root in roots).leaves


def is_wanted(node: Any) -> bool:
    """Whether the running backward pass uses the gradient that flows into a node."""
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # raised for a leaf whose gradient `torch.autograd.grad` returns
        return True


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Whether the running backward pass was asked to retain the graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def own_saved_tensors() -> AbstractContextManager[None]:
    """A block whose saved tensors no enclosing checkpoint sees. It would count them, and they are dropped anyway.

    Offloading counts nothing, and stays in force.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(getattr(hooks[0], "__self__", None), "only_moves", False):
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


class _Dropping:
    def pack(self, tensor: Tensor) -> None:
        return None

    def unpack(self, _: None) -> Tensor:
        raise RuntimeError("This forward pass has saved nothing for a backward pass.")


def nothing_saved() -> AbstractContextManager[None]:
    """A block that makes its graph as ever, in the memory of one without gradients."""
    dropping = _Dropping()
    return torch.autograd.graph.saved_tensors_hooks(dropping.pack, dropping.unpack)
