"""From the tapes of all parts of a batch to the values of the whole, and to each sum's coefficient in the loss."""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from slicewise.proof.numbers import Law, is_number, laws
from slicewise.proof.run import Differs, Measures
from slicewise.proof.tape import Derived, Node, Source, is_large, widened

T = TypeVar("T")


def unrolled(start: Generator[Any, Any, T]) -> T:
    """Run a recursion in which each level yields the generator of the next. A loop over time makes deep tapes."""
    stack, result = [start], None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    return result  # type: ignore[return-value]


class Slices:
    """Makes one node of the whole from the nodes of its slices.

    Args:
        measures: Those of each slice, and then of other calls on some samples, which only show how numbers grow.
        count: The number of slices.

    Attributes:
        counts: For some numbers that Python has had from totals, how many times as large the whole's are.
    """

    def __init__(self, measures: Sequence[Measures], count: int) -> None:
        self._measures, self._count = measures, count
        self.whole: Measures = sum(own[0] for own in measures[:count]), sum(own[1] for own in measures[:count])
        self.counts: dict[float, int] = {}
        self._merged: dict[tuple[int, ...], tuple[Node, Sequence[Node]]] = {}

    def merge(self, nodes: Sequence[Node]) -> Node:
        """The node of the whole."""
        return nodes[0] if len(nodes) == 1 else unrolled(self._merge(nodes))

    def number(self, values: Sequence[Any], key: Hashable, measures: Sequence[Measures] | None = None) -> Any:
        """A Python value of the whole, from its values in calls with some `measures`."""
        measures = measures or self._measures
        if is_number(values[0]) and values[0] in self.counts:
            return values[0] * self.counts[values[0]]
        if not (found := laws(values, measures)):
            where = f" at {key[0]}" if isinstance(key, tuple) and key[0] else ""
            raise Differs(f"a number{where} is neither the same in all parts of the batch nor in proportion to them")
        return self._choose(found, key, measures).scaled(values[0], measures[0], self.whole)

    def _choose(self, found: list[Law], key: Hashable, measures: Sequence[Measures]) -> Law:
        return found[0]

    def _merge(self, nodes: Sequence[Node]) -> Generator[Any, Any, Node]:
        key = tuple(map(id, nodes))
        if key not in self._merged:
            self._merged[key] = self._summed(nodes) or (yield from self._same_step(nodes)), nodes
        return self._merged[key][0]

    def _summed(self, nodes: Sequence[Node]) -> Node | None:
        """The whole's node, if it is made of the parts' values and not of their arguments."""
        kinds = {kind_of(node) for node in nodes}
        if kinds == {None}:
            return None
        if len(kinds) > 1:
            raise Differs("the loss or a log does not have the same terms in every part of the batch")
        parts, kind = list(nodes[: self._count]), kinds.pop()
        return parts[-1] if kind in ("once", "given") else fold(str(kind), parts)

    def _same_step(self, nodes: Sequence[Any]) -> Generator[Any, Any, Node]:
        last = nodes[self._count - 1]
        if any((node.name, node.names, node.result) != (last.name, last.names, last.result) for node in nodes):
            raise Differs("the loss or a log does not have the same terms in every part of the batch")
        arguments = yield from self._arguments([node.arguments for node in nodes], (last.place, last.name))
        return replace(last, arguments=arguments)  # type: ignore[no-any-return]

    def _arguments(self, values: Sequence[Any], key: tuple[Any, ...]) -> Generator[Any, Any, Any]:
        if all(isinstance(value, Source | Derived) for value in values):
            return (yield self._merge(values))
        if not all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
            return self.number(values, key)
        merged = []
        for position, members in enumerate(zip(*values, strict=True)):
            merged.append((yield from self._arguments(members, (*key, position))))
        return merged


class Values:
    """Evaluates nodes.

    Args:
        edit: Gives the value to use for a source.
    """

    def __init__(self, edit: Callable[[Source], Tensor] = lambda source: source.value) -> None:
        self._edit = edit
        self._values: dict[Node, Tensor] = {}

    def of(self, node: Node) -> Tensor:
        """The value of a node, without a graph."""
        with torch.enable_grad():  # `coefficients` may go on from what is computed here
            value: Tensor = unrolled(self._value(node))
        return value.detach()

    def coefficients(self, loss: Node) -> dict[Source, Tensor]:
        """The gradient of a loss with respect to each source that it has one for."""
        with torch.enable_grad():
            value = unrolled(self._value(loss))
            sources = [node for node in self._values if isinstance(node, Source) and node.differentiable]
            if not value.requires_grad:
                return {}
            leaves = [self._values[source] for source in sources]
            found = torch.autograd.grad(value.sum(), leaves, retain_graph=True, allow_unused=True)
        coefficients = {source: one for source, one in zip(sources, found, strict=True) if one is not None}
        if extreme := next((source for source in coefficients if source.kind in ("max", "min")), None):
            raise Differs(f"the loss has the gradient of a {extreme.kind}imum over the batch, at {extreme.key[0][0]}")  # type: ignore[index]
        return coefficients

    def _value(self, node: Any) -> Generator[Any, Any, Any]:
        if isinstance(node, list):
            members = []
            for member in node:
                members.append((yield self._value(member)))
            return members
        if not isinstance(node, Source | Derived):
            return node
        if node not in self._values and isinstance(node, Source):
            value = self._edit(node)
            self._values[node] = value.detach().requires_grad_() if node.differentiable else value
        elif node not in self._values and isinstance(node, Derived):
            arguments = yield self._value(node.arguments)
            first = len(arguments) - len(node.names)
            result = node.function(*arguments[:first], **dict(zip(node.names, arguments[first:], strict=True)))
            self._values[node] = widened(result if isinstance(result, Tensor) else result[node.result])
        return self._values[node]


class _Fold:
    """The sum, the maximum or the minimum of the parts' values."""

    def __init__(self, kind: str) -> None:
        self.kind, self.name = kind, f"{kind} of parts"

    def __call__(self, parts: list[Tensor]) -> Tensor:
        if any(part.shape != parts[0].shape for part in parts):
            raise Differs("a sum over the samples has another shape in each part of the batch")
        if self.kind == "sum" and is_large(parts[0]):
            return reduce(torch.add, parts)
        stacked = torch.stack(parts)
        if self.kind == "sum":
            return stacked.sum(0, dtype=stacked.dtype)
        return stacked.amax(0) if self.kind == "max" else stacked.amin(0)


def fold(kind: str, parts: list[Node]) -> Node:
    """The node of the sum, the maximum or the minimum of some parts."""
    return Derived(_Fold(kind), [parts], differentiable=any(part.differentiable for part in parts))


def kind_of(node: Node) -> str | None:
    """How the values of a source or of a fold combine; None for any other node."""
    return node.kind if isinstance(node, Source) else node.function.kind if isinstance(node.function, _Fold) else None
