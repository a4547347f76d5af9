"""From the windows of a sequence to the whole of it. Only `TruncatedBPTT` has more than one."""

from collections import Counter
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from slicewise.batch.join import Joiner
from slicewise.batch.tree import Array, Path
from slicewise.proof.numbers import Law, is_number
from slicewise.proof.run import Differs, Measures, Run
from slicewise.proof.tape import Derived, Key, Node, Source, mean_of_sums
from slicewise.proof.totals import Slices, Values, fold, kind_of, unrolled

WholeValue = Callable[[Key, Tensor], Tensor]
"""Gives the whole's value of a pull, in the type of a tensor."""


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
        runs: The last slice of each window.
        positions: Those of each window, in all its slices.
        rules: Takes what they show.

    Attributes:
        references: The reference, if there is one to compare with. Its node comes after those of the windows.
    """

    def __init__(self, runs: Sequence[Run], positions: Sequence[float], rules: TimeRules) -> None:
        self.references = [rules.reference] if rules.reference and len(runs) > 1 else []
        self._runs, self._rules, self._values = [*runs, *self.references], rules, Values()
        positions = [*positions, *(run.extent.measures[1] for run in self.references)]
        super().__init__([(run.extent.steps, own) for run, own in zip(self._runs, positions, strict=True)], len(runs))
        self._shown: dict[Hashable, bool] = {}
        self._loops: dict[int, frozenset[Hashable]] = {}
        if len(runs) > 1:
            self._find_loops()

    def node(self, name: Path | Key, nodes: Sequence[Node]) -> Node:
        """The node of the sequence for a path of the report or for a pull, from that of each window."""
        references = [node for run in self.references if (node := run.node(name)) is not None]
        if len(references) < len(self.references):
            raise Differs("the step does not compute the same sums for a window as for the whole sequence")
        return self.merge([*nodes, *references])

    def rows(self, path: Path, pieces: Sequence[Any]) -> Any:
        """The windows' tensors, joined along time; the last one if they have no such axis."""
        steps = [run.extent.steps for run in self._runs[: self._count]]
        if len(pieces) == 1 or not isinstance(pieces[0], Array):
            return pieces[-1]
        if len(set(steps)) > 1:
            sizes = enumerate(zip(*(piece.shape for piece in pieces), strict=False))
            self._rules.axes[path] = next((axis for axis, own in sizes if len(set(own)) > 1), None)
        axis = self._rules.axes.get(path)
        return pieces[-1] if axis is None else Joiner(steps).rows(pieces, axis)

    def reported(self, path: Path, numbers: Sequence[Any], informed: Sequence[Run], total: WholeValue) -> Any:
        """A Python number of the sequence, from that of each window. Only the `informed` had the whole's totals."""
        numbers, found = [*numbers, *(run.leaves.get(path) for run in self.references)], None
        if all(map(is_number, numbers)):
            found = self._multiple(path, numbers, total)
            found = self._sum(path, numbers) if found is None else found
        heard = [at for at, run in enumerate(self._runs) if run in informed or run in self.references]
        try:  # in any case, so that a reference shows the law
            by_law = self.number([numbers[at] for at in heard], (None, path), [self._measures[at] for at in heard])
        except Differs:
            if found is None:
                raise
        return by_law if found is None else found

    def _multiple(self, path: Path, numbers: Sequence[Any], whole: WholeValue) -> Any:
        """The whole's number, if each window's is a multiple of what it has read at one place; else None."""
        known, runs = self._rules.multiples, self._runs
        for place in {key[0] for key in runs[-1].pulls} if self.references else {known.get(path)} - {None}:
            reads = [[pull.given for key, pull in run.pulls.items() if key[0] == place] for run in runs]
            if any(not own or any(one.ndim for one in own) for own in reads):
                continue
            sums = [sum(one.item() for one in own) for own in reads]
            if not (shown := [at for at, total in enumerate(sums) if total and total == total]):
                continue
            with suppress(Differs):
                factors, lengths = [numbers[at] / sums[at] for at in shown], [self._measures[at] for at in shown]
                factor, in_loop = self.number(factors, (path,), lengths), place in self._rules.reads_in_loop
                total = sum(sums[: self._count]) if in_loop else whole((place, 0), reads[0][0]).item()
                if len({sums[at] / self._measures[at][0] for at in shown}) > 1 < len({sums[at] for at in shown}):
                    known[path] = place
                if known.get(path) == place:
                    return round(factor * total) if isinstance(numbers[0], int) else factor * total
        return None

    def _sum(self, path: Path, numbers: Sequence[Any]) -> Any:
        """The sum of the windows' numbers, if a reference has shown that to be the whole's; else None."""
        own = numbers[: self._count]
        for reference in numbers[self._count :]:
            if sum(own) != reference:
                self._rules.counts.discard(path)
            elif all(own):
                self._rules.counts.add(path)
        return sum(own) if path in self._rules.counts else None

    def _find_loops(self) -> None:
        """Compare finished calls of unequal length."""
        runs = [run for run in self._runs if run.leaves]
        if len({run.extent.steps for run in runs}) < 2:
            return
        sums = [[(source.key[0], source.value.shape) for source in run.tape.sources.values()] for run in runs]
        self._rules.loops |= _varying(sums)
        self._rules.reads_in_loop |= _varying([[(place, None) for place, _ in run.pulls] for run in runs])

    def _choose(self, found: list[Law], key: Hashable, measures: Sequence[Measures]) -> Law:
        if len({own[0] for own in measures}) > 1:
            self._rules.laws[key] = found[0]
        known = self._rules.laws.get(key, found[0])
        return known if known in found else found[0]

    def _summed(self, nodes: Sequence[Node]) -> Node | None:
        parts, means = list(nodes[: self._count]), self._rules.means
        key = next(filter(None, map(self._over_loop, nodes)), None)
        if key is None and {kind_of(node) for node in nodes} == {"sum"}:
            key = _first_source(nodes[0]).key
        if key is None:
            return super()._summed(nodes)
        steps = tuple(own[0] for own in self._measures[: self._count])
        summed = fold("sum", parts)
        mean = Derived(_weighted, [parts, steps], differentiable=summed.differentiable)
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
        if kind_of(node) is not None or isinstance(node, Source):  # the only round of a window with one step
            return ("sum", loops) if kind_of(node) == "sum" else None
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


def _inputs(node: Derived) -> list[Node]:
    members = (one for value in node.arguments for one in (value if isinstance(value, list) else [value]))
    return [one for one in members if isinstance(one, Source | Derived)]


def _first_source(node: Node) -> Source:
    return node if isinstance(node, Source) else _first_source(_inputs(node)[0])


def _weighted(parts: list[Tensor], steps: Sequence[float]) -> Tensor:
    """The mean over the steps. That of a count which all windows share is exact."""
    if any(part.shape != parts[0].shape for part in parts):
        raise Differs("a sum over the samples has another shape in each window")
    total = torch.stack([part * own for part, own in zip(parts, steps, strict=True)]).sum(0, dtype=parts[0].dtype)
    return total.div(sum(steps), rounding_mode=None if total.is_floating_point() else "floor")


def _varying(calls: Sequence[Sequence[tuple[Hashable, Hashable]]]) -> set[Hashable]:
    """The places that all calls pass, but not equally often or not with the same shapes."""
    counts = [Counter(own) for own in calls]
    everywhere = set.intersection(*({place for place, _ in own} for own in counts))
    return everywhere & {key[0] for own in counts for key in (own - counts[0]) + (counts[0] - own)}
