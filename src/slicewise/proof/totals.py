"""From the tapes of all parts of a batch to the values of the whole, and to each sum's coefficient in the loss."""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from slicewise.proof.numbers import Law, is_number, laws
from slicewise.proof.run import Differs, Measures, Run
from slicewise.proof.tape import Node, Source, Step, mean_of_sums, widened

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
        kinds = {_kind(node) for node in nodes}
        if kinds == {None}:
            return None
        if len(kinds) > 1:
            raise Differs("the loss or a log does not have the same terms in every part of the batch")
        parts, kind = list(nodes[: self._count]), kinds.pop()
        return parts[-1] if kind in ("once", "given") else _fold(str(kind), parts)

    def _same_step(self, nodes: Sequence[Any]) -> Generator[Any, Any, Node]:
        last = nodes[self._count - 1]
        if any((node.name, node.names, node.result) != (last.name, last.names, last.result) for node in nodes):
            raise Differs("the loss or a log does not have the same terms in every part of the batch")
        arguments = yield from self._arguments([node.arguments for node in nodes], (last.place, last.name))
        return replace(last, arguments=arguments)  # type: ignore[no-any-return]

    def _arguments(self, values: Sequence[Any], key: tuple[Any, ...]) -> Generator[Any, Any, Any]:
        if all(isinstance(value, Source | Step) for value in values):
            return (yield self._merge(values))
        if not all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
            return self.number(values, key)
        merged = []
        for position, members in enumerate(zip(*values, strict=True)):
            merged.append((yield from self._arguments(members, (*key, position))))
        return merged


@dataclass
class TimeRules:
    """What windows have shown of one step.

    Attributes:
        reference: During a check, the trace of one call on the sequences whose windows are running.
        means: For each sum that a reference has shown: whether the whole's is the mean of the windows', not their sum.
        doubts: The sums that have had a value, though no reference has shown that of them.
        loops: The places whose totals come once for each time step.
        reads_in_loop: Those at which Python reads a total for each time step. It must be given its own window's.
        laws: How each Python number grows.
        multiples: For a Python number that is in proportion to what has been read at one place, that place.
        counts: The Python numbers that add up over the windows, as the size of a selection does.
        axes: The time axis of each returned tensor that has one.
    """

    reference: Run | None = None
    means: dict[Hashable, bool] = field(default_factory=dict)
    doubts: set[Hashable] = field(default_factory=set)
    loops: set[Hashable] = field(default_factory=set)
    reads_in_loop: set[Hashable] = field(default_factory=set)
    laws: dict[Hashable, Law] = field(default_factory=dict)
    multiples: dict[Hashable, Hashable] = field(default_factory=dict)
    counts: set[Hashable] = field(default_factory=set)
    axes: dict[Hashable, int | None] = field(default_factory=dict)


class Windows(Slices):
    """Makes one node of a whole sequence from the nodes of its windows.

    The time axis is not followed. So a sum over the samples may be one over the steps too, as in `x.sum(1).mean()`, or
    a mean over them, as in `x.mean(1).mean()`. The reference shows which, and a numerical check that this is right.

    Args:
        measures: Those of each window, and then that of the reference if its node comes after theirs.
        count: The number of windows.
        rules: Takes what they show.
    """

    def __init__(self, measures: Sequence[Measures], count: int, rules: TimeRules) -> None:
        super().__init__(measures, count)
        self._rules, self._values = rules, Values()
        self._shown: dict[Hashable, bool] = {}
        self._loops: dict[int, frozenset[Hashable]] = {}

    def _choose(self, found: list[Law], key: Hashable, measures: Sequence[Measures]) -> Law:
        if len({own[0] for own in measures}) > 1:
            self._rules.laws[key] = found[0]
        known = self._rules.laws.get(key, found[0])
        return known if known in found else found[0]

    def _summed(self, nodes: Sequence[Node]) -> Node | None:
        parts, means = list(nodes[: self._count]), self._rules.means
        key = next(filter(None, map(self._over_loop, nodes)), None)
        if key is None and {_kind(node) for node in nodes} == {"sum"}:
            key = _first_source(nodes[0]).key
        if key is None:
            return super()._summed(nodes)
        steps = tuple(own[0] for own in self._measures[: self._count])
        summed = _fold("sum", parts)
        mean = Step(_weighted, [parts, steps], differentiable=summed.differentiable)
        if len(nodes) > self._count:
            self._learn(key, *map(self._values.of, (nodes[-1], summed, mean)))
        elif key not in means and self._values.of(summed).nan_to_num().any():  # a host-device sync, until it is shown
            self._rules.doubts.add(key)
        return mean if means.get(key) else summed

    def _learn(self, key: Hashable, truth: Tensor, summed: Tensor, mean: Tensor) -> None:
        """Zeros and NaNs show nothing."""
        if truth.shape != summed.shape:
            raise Differs("a sum over the samples has another shape in each window")
        by_sum, by_mean = (float((truth - one).abs().nan_to_num().sum()) for one in (summed, mean))
        if by_sum != by_mean:
            is_mean = self._rules.means[key] = by_mean < by_sum
            if self._shown.setdefault(key, is_mean) != is_mean:
                raise Differs("the same terms of a loop over time are both summed and averaged")

    def _over_loop(self, node: Node) -> Hashable:
        """A name for a node that adds up or averages all rounds of a loop over the time steps; None for any other."""
        if not self._rules.loops or not (loops := unrolled(self._loops_in(node))):
            return None
        if _kind(node) is not None or isinstance(node, Source):  # the only round of a window with one step
            return ("sum", loops) if _kind(node) == "sum" else None
        if node.function is mean_of_sums or node.name == "add":
            below = [unrolled(self._loops_in(one)) for one in _inputs(node)]
            return ("sum", loops) if len(below) == 2 and below[0] & below[1] else None
        return (node.name, loops) if node.name in ("sum", "mean") else None

    def _loops_in(self, node: Node) -> Generator[Any, Any, frozenset[Hashable]]:
        if isinstance(node, Source):
            return frozenset({node.key[0]} & self._rules.loops)
        if id(node) not in self._loops:
            found: frozenset[Hashable] = frozenset()
            for one in _inputs(node):
                found |= yield self._loops_in(one)
            self._loops[id(node)] = found
        return self._loops[id(node)]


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
        if not isinstance(node, Source | Step):
            return node
        if node not in self._values and isinstance(node, Source):
            value = self._edit(node)
            self._values[node] = value.detach().requires_grad_() if node.differentiable else value
        elif node not in self._values and isinstance(node, Step):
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
        stacked = torch.stack(parts)
        if self.kind == "sum":
            return stacked.sum(0, dtype=stacked.dtype)
        return stacked.amax(0) if self.kind == "max" else stacked.amin(0)


def _fold(kind: str, parts: list[Node]) -> Node:
    return Step(_Fold(kind), [parts], differentiable=any(part.differentiable for part in parts))


def _kind(node: Node) -> str | None:
    return node.kind if isinstance(node, Source) else node.function.kind if isinstance(node.function, _Fold) else None


def _inputs(node: Step) -> list[Node]:
    members = (one for value in node.arguments for one in (value if isinstance(value, list) else [value]))
    return [one for one in members if isinstance(one, Source | Step)]


def _first_source(node: Node) -> Source:
    return node if isinstance(node, Source) else _first_source(_inputs(node)[0])


def _weighted(parts: list[Tensor], steps: Sequence[float]) -> Tensor:
    """The mean over the steps. That of a count which all windows share is exact."""
    total: Tensor = _Fold("sum")([part * own for part, own in zip(parts, steps, strict=True)])
    return total.div(sum(steps), rounding_mode=None if total.is_floating_point() else "floor")
