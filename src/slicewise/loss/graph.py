"""What the whole autograd graph of a step looks like.

This file and `tail.py` hold every use of autograd's semi-private names.
"""

import gc
import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from slicewise.state.gradients import backward_into
from slicewise.torch_names import find

_LAYOUT = re.compile("View|Reshape|Clone|Copy|Alias|Expand|queeze|Transpose|Permute|AsStrided|Slice|^TBackward")
_GROUPING = re.compile("Split|^Cat|BatchNorm")
_KERNELS = re.compile("ScaledDotProduct|Cudnn|Mkldnn|Miopen|^(Mm|Mv|Bmm|Addmm|Baddbmm|CompiledFunction)Backward")
_LEAF, _MEAN = find("torch._C._functions.AccumulateGrad"), find("torch._C._functions.MeanBackward1")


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
    """The part of a graph that was made since some moment.

    Attributes:
        kinds: The types of its nodes. A loop that merely grows adds none.
        fingerprint: A hash of the types of all its nodes in order, views included.
        leaves: The tensors that get gradients from it.
        foreign: Whether it leads on into an older graph, or into one that another thread made.
        widths: The sizes, after the first, of the tensors that it takes means of.
    """

    kinds: set[type] = field(default_factory=set)
    fingerprint: int = 0
    leaves: list[Tensor] = field(default_factory=list)
    foreign: bool = False
    widths: set[int] = field(default_factory=set)

    def has(self, *prefixes: str) -> bool:
        """Whether the name of some node starts in one of these ways."""
        return any(kind.__name__.startswith(prefixes) for kind in self.kinds)

    @property
    def operations(self) -> frozenset[str]:
        """Its kinds of arithmetic."""
        return operations(self.kinds)

    @property
    def functions(self) -> frozenset[str]:
        """The autograd functions in it that are written in Python, other than ours and `torch.compile`'s."""
        made_by = (getattr(kind, "_forward_cls", None) for kind in self.kinds)
        names = (f"{function.__module__}.{function.__qualname__}" for function in made_by if function)
        return frozenset(name for name in names if not name.startswith(("slicewise.", "torch._functorch.")))

    @property
    def custom(self) -> bool:
        """Whether it has such a function, whose backward pass may do anything."""
        return bool(self.functions)

    @property
    def runs_python(self) -> bool:
        """Whether it has any autograd function that is written in Python."""
        return any(hasattr(kind, "_forward_cls") for kind in self.kinds)

    @property
    def reentrant(self) -> bool:
        """Whether a reentrant checkpoint hides a part of it."""
        return self.has("CheckpointFunctionBackward")


def operations(kinds: Iterable[type]) -> frozenset[str]:
    """The arithmetic among some types of nodes. Views, copies and ghost groups' kernels come and go with the shape."""
    names = {name for kind in kinds if not _LAYOUT.search(name := kind.__name__)}
    if any("BatchNorm" in name for name in names):
        names = {"BatchNorm" if _GROUPING.search(name) else name for name in names}
    return frozenset(names)


def in_some_only(graphs: Sequence[frozenset[type]]) -> frozenset[str]:
    """The arithmetic that some graphs have and others lack, apart from kernels that torch picks for itself."""
    first, *others = map(operations, graphs)
    return frozenset(name for name in first.union(*others) - first.intersection(*others) if not _KERNELS.search(name))


def survey(roots: Iterable[Any], since: int) -> Survey:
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


def _survey(roots: Iterable[Any], since: int) -> Survey:
    found, until, order = Survey(), now(), []
    stack = list(dict.fromkeys(root for root in roots if root is not None))
    seen = {None, *stack}
    while stack:
        node = stack.pop()
        kind = type(node)
        if kind is _LEAF:
            found.leaves.append(node.variable)
        elif not since <= node._sequence_nr() < until:
            found.foreign = True
        else:
            order.append(kind)
            if kind is _MEAN:
                found.widths.update(node._saved_self_sym_sizes[1:])
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    stack.append(child)
    found.kinds, found.fingerprint = set(order), hash(tuple(order))
    return found


def leaves_below(roots: Iterable[Any]) -> list[Tensor]:
    """Every tensor that gets a gradient from some tensors or gradient edges, however old the graph in between."""
    stack: list[Any] = [get_gradient_edge(root).node if isinstance(root, Tensor) else root.node for root in roots]
    seen, leaves = {None, *stack}, []
    while stack:
        node = stack.pop()
        if type(node) is _LEAF:
            leaves.append(node.variable)
        new = {child for child, _ in node.next_functions} - seen
        seen |= new
        stack += new
    return leaves


def injects_gradient(outputs: Sequence[Tensor], found: Survey) -> bool:
    """Whether backward from zero seeds gives anything but zero. `found` is the survey of the outputs' graph.

    A custom function can add a gradient of its own, as mixtures of experts do for their balancing loss. It would
    count once for each slice. This takes a backward pass if there is such a function, and leaves the graph intact.
    """
    leaves = [leaf for leaf in found.leaves if leaf.requires_grad]
    if not found.custom or not leaves:
        return False
    nonzero: list[Tensor] = []

    def note(_: int, gradient: Tensor) -> None:
        nonzero.append((gradient.coalesce().values() if gradient.is_sparse else gradient).ne(0).any())

    seeds = [torch.zeros_like(output) for output in outputs]
    backward_into(note, outputs, seeds, leaves, found.reentrant, retain_graph=True)
    return any(nonzero)


def has_half_precision(root: Any) -> bool:
    """Whether anything below a node was computed in float16 or bfloat16."""
    stack, seen = [root], {root}
    while stack:
        node = stack.pop()
        if any(output.dtype in (torch.float16, torch.bfloat16) for output in node._input_metadata):
            return True
        new = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= new
        stack += new
    return False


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
    """A block whose saved tensors no enclosing checkpoint sees. It would count them, and they are dropped anyway.

    Offloading counts nothing, and stays in force.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(getattr(hooks[0], "__self__", None), "only_moves", False):
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
