"""A record of the operations on totals: from the sums of one slice to its loss, its logs and its branches."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from slicewise.proof.call import Reduced
from slicewise.proof.places import Place
from slicewise.proof.roles import Total
from slicewise.state.operations import Operation, is_plain

_LARGE = 1024  # elements

Key = tuple[Hashable, int]
"""A place, and how many of its kind it has made before."""


@dataclass(eq=False)
class Source:
    """Where a total begins.

    Attributes:
        kind: How the slices' values combine: "sum", "max" or "min". One that all share counts "once", and one that
            is "given" comes from elsewhere, as a metric's does.
        key: The same for the same source in each slice.
        value: That of this slice, in the widest type.
        differentiable: A gradient flows from it into the step's graph.
        factor: Of the value over the step's own tensor, which may be a mean.
        root: That tensor's place in the graph, or the tensor itself if it is a leaf.
        like: An empty tensor of its type, on its device.
    """

    kind: str
    key: Key
    value: Tensor
    differentiable: bool = False
    factor: Tensor | float = 1
    root: GradientEdge | Tensor | None = None
    like: Tensor | None = None


@dataclass(eq=False)
class Derived:
    """A function of other nodes and of constants. Its last arguments are passed by the `names`."""

    function: Callable[..., Any]
    arguments: list[Any]
    place: Place | None = None
    names: tuple[str, ...] = ()
    differentiable: bool = False
    result: int = 0  # which of several
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.name = getattr(self.function, "name", None) or self.function.__name__


Node = Source | Derived


class Tape:
    """The totals of one slice.

    Attributes:
        nodes: In the order that they were made.
        sources: Those that begin a total.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.sources: dict[Key, Source] = {}
        self._made: Counter[Hashable] = Counter()
        self._unrooted: list[tuple[Source, Tensor]] = []

    def total(self, node: Node, tensor: Tensor) -> Total:
        """The role of a new tensor that holds a node."""
        self.nodes.append(node)
        return Total(len(self.nodes) - 1, tuple(tensor.shape), tensor.stride())

    def source(self, kind: str, place: Hashable, value: Tensor, root: Tensor | None = None) -> Source:
        """Begin a total. A gradient flows into the `root`."""
        key = (place, kind), self._made[place, kind]
        self._made[place, kind] += 1
        source = self.sources[key] = Source(kind, key, widened(value.detach(), copy=True), root is not None)
        if root is not None:
            source.like = root.new_empty(0)
            self._unrooted.append((source, root))
        return source

    def reduced(self, how: Reduced, place: Place, result: Tensor, differentiable: bool) -> Node:
        """The node of a reduction over the samples."""
        root = result if differentiable and result.is_floating_point() else None
        if (formula := how.formula) is not None:
            sums = [self.source("sum", place, one, None if at else root) for at, one in enumerate(formula.sums)]
            sums[0].factor = formula.slope
            others = [self.source("once", place, one) if isinstance(one, Tensor) else one for one in formula.constants]
            return Derived(formula.function, [*sums, *others], place, differentiable=root is not None)
        if how.kind != "mean":
            return self.source(how.kind, place, result, root)
        summed = self.source("sum", place, result, root)
        weight = how.weight if isinstance(how.weight, Tensor) else summed.value.new_full((), how.weight)
        count = self.source("sum", place, weight)
        summed.factor, summed.value = count.value, torch.where(count.value == 0, 0, summed.value * count.value)
        return Derived(mean_of_sums, [summed, count], place, differentiable=summed.differentiable)

    def take_over(self, earlier: "Tape") -> None:
        """Add an earlier slice's large sums to this one's, and leave it zeros that take no memory.

        The whole's sums stay as they were, and so do the values that count once, which are the last slice's.
        """
        for key, old in earlier.sources.items():
            new = self.sources.get(key)
            if is_large(old.value) and old.kind in ("sum", "once") and new and new.value.shape == old.value.shape:
                new.value = new.value + old.value if old.kind == "sum" else new.value
                old.value = old.value.new_zeros(()).expand_as(old.value)

    def find_roots(self) -> None:
        """Autograd gives a result its place in the graph after the operation, and an edit in place takes it away."""
        for source, tensor in self._unrooted:
            if tensor.grad_fn is not None:
                source.root = get_gradient_edge(tensor)
            elif tensor.requires_grad:
                source.root = tensor
        self._unrooted.clear()

    def read(self, tensor: Tensor, role: Total) -> Node | None:
        """The node that a view of a total holds; None if its gradient does not come from the recorded operations."""
        node = self.nodes[role.node]
        if (tuple(tensor.shape), tensor.stride(), tensor.storage_offset()) != (role.shape, role.strides, 0):
            if is_plain(tensor) and tensor.untyped_storage().nbytes() != tensor.element_size() * _size(role.shape):
                return None
            node = Derived(view, [node, _Layouts(role, tensor)], differentiable=node.differentiable)
        if tensor.requires_grad and tensor.grad_fn is not None:
            return node if node.differentiable else None
        return Derived(torch.detach, [node]) if node.differentiable else node

    def shared(self, tensor: Tensor, place: Place) -> Node:
        """The node of a tensor that all slices have."""
        source = self.source("once", place, tensor, tensor if tensor.requires_grad else None)
        self.find_roots()
        return source

    def written(self, base: Node, role: Total, tensor: Tensor, node: Node) -> Node:
        """The node of a total, after a view of it has been given another."""
        differentiable = base.differentiable or node.differentiable
        return Derived(with_view, [base, node, _Layouts(role, tensor)], differentiable=differentiable)


class Functional:
    """An operator that leaves its inputs alone."""

    def __init__(self, operation: Operation) -> None:
        self.operation, self.name = operation, operation.name.removesuffix("_")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.operation.written and self.operation.written[0][0] == 0:
            args = (args[0].clone(), *args[1:])
        if (dtype := kwargs.get("dtype")) is not None and dtype.is_floating_point:
            kwargs["dtype"] = _widest(kwargs.get("device") or args[0].device)
        return self.operation.func(*args, **kwargs)


class _Layouts:
    """That of a total, and that of a view of it."""

    def __init__(self, role: Total, tensor: Tensor) -> None:
        self.base, self.view = (
            (role.shape, role.strides),
            (tuple(tensor.shape), tensor.stride(), tensor.storage_offset()),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Layouts) and (self.base[0], self.view[::2]) == (other.base[0], other.view[::2])

    def laid_out(self, value: Tensor) -> Tensor:
        return value.new_empty_strided(*self.base).copy_(value)


def view(value: Tensor, layouts: _Layouts) -> Tensor:
    """A view of a total."""
    return layouts.laid_out(value).as_strided(*layouts.view)


def with_view(value: Tensor, new: Tensor, layouts: _Layouts) -> Tensor:
    """A total in which a view has new values."""
    result = layouts.laid_out(value)
    result.as_strided(*layouts.view).copy_(new)
    return result


def mean_of_sums(summed: Tensor, count: Tensor) -> Tensor:
    """As in torch, a mean over nothing is NaN, and its gradient is not."""
    empty = count == 0
    return summed / count.masked_fill(empty, 1) + torch.zeros_like(count).masked_fill(empty, torch.nan)


def is_large(total: Tensor) -> bool:
    """Whether one for each slice would take memory that matters, as the mean image of `error.mean(0).sum()` does."""
    return total.numel() >= _LARGE


def widened(value: Tensor, copy: bool = False) -> Tensor:
    """Totals are kept in the widest type, in which many parts add up without loss."""
    plain = value.as_subclass(Tensor) if type(value) is not Tensor and is_plain(value) else value
    return plain.to(_widest(value.device) if value.is_floating_point() else value.dtype, copy=copy)


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _size(shape: tuple[int, ...]) -> int:
    return torch.Size(shape).numel()
