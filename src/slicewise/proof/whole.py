"""What a function would have given for the whole batch, from the traces of its parts."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.join import Joiner
from slicewise.batch.tree import Array, Path
from slicewise.memory.cuda_graphs import keep
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.run import Entry, Pull, Run
from slicewise.proof.tape import Key, Node, Source
from slicewise.proof.totals import Differs, Measures, Slices, TimeRules, Values, Windows, is_number, laws, scaled
from slicewise.proof.trace import Trace
from slicewise.state.compare import close
from slicewise.state.containers import equal

LOSS: Path = ("loss",)


class Each:
    """A leaf of a report that is not joined. The whole has a list of the parts' values."""

    __slots__ = ("get",)

    def __init__(self, value: Any) -> None:
        self.get = lambda: value  # out of the reach of whatever walks a nest


def read(trace: Trace, report: Any) -> None:
    """Keep what a call gave, with the role of each leaf."""
    run = trace.run
    if not all(equal(column.before, column.value, values=False) for column in trace.columns):
        trace.object(Mixed("the step edits a list or an array of its batch"))
    _read(trace, report, (), ())
    with trace.pausing():
        run.report = rebuilt(report, run.leaves)
    kinds = [(path, role.dim if isinstance(role, Split) else None) for path, role in run.roles.items()]
    shared = {path: leaf for path, leaf in run.leaves.items() if path not in run.roles}
    shapes = [tuple(leaf.shape) for leaf in shared.values() if isinstance(leaf, Tensor)]
    run.signature.append(Entry("the result", None, (*kinds, *shapes, *(one for one in shared if one[0] == "state"))))
    run.places.append(run.places[-1] if run.places else None)  # type: ignore[arg-type]


def _read(trace: Trace, node: Any, path: Path, above: tuple[int, ...]) -> None:
    axis = next((column.axis for column in trace.columns if column.value is node), None)
    members = None if axis is not None or id(node) in above else tree.children(node, objects=True)
    for key, member in (members or {}).items():
        _read(trace, member, (*path, str(key)), (*above, id(node)))
    if members:
        return
    role: Split | Node | Mixed | None = None if axis is None else Split(axis)
    if isinstance(node, Tensor):
        with torch._C.DisableTorchFunction():
            role = trace.role(node)
        with trace.pausing():
            node = keep(node)
    if isinstance(role, Split) and (role.target is not None or not isinstance(role.order, int)):
        role = Mixed(f"{described(path)} has the samples in an order that slices do not give")
    if isinstance(role, Mixed):
        trace.object(role)
    if role is not None:
        trace.run.roles[path] = role
    trace.run.leaves[path] = np.array(node) if isinstance(node, np.ndarray) else node


def rebuilt(nest: Any, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
    """A nest with other leaves."""
    if path in leaves:
        return leaves[path]
    members = tree.children(nest, objects=True) or {}
    return tree.rebuild(nest, {key: rebuilt(member, leaves, (*path, str(key))) for key, member in members.items()})


def measures(run: Run) -> Measures:
    """What a number in a slice may be in proportion to."""
    return run.extent.size, run.extent.size * run.extent.steps


class Whole:
    """The traces of all parts of a batch.

    Args:
        runs: The traces.
        witnesses: For a window, a trace of another number of its samples, which shows how Python numbers grow.
        time: What is known of the step's windows.
        times: The batch is taken this many times over.
        scale: Its sums that have a gradient are taken this many times over.

    Attributes:
        given: The value of each source that comes from elsewhere.
        decimals: The most that each Python number has been seen with.
        copies: The Python numbers that two sizes have shown to be just what was read.
        needs_whole: Some Python value has come out right only from a probe of the whole batch.
    """

    def __init__(
        self, runs: Sequence[Run], witnesses: Mapping[int, Run], time: TimeRules, times: int = 1, scale: float = 1
    ) -> None:
        self.runs, self.given, self.needs_whole = runs, dict[Key, Tensor](), False
        self.decimals: dict[Path, int] = {}
        self.copies: set[Path] = set()
        grouped = defaultdict(list)
        for run in [*runs] * times:
            grouped[run.extent.window].append(run)
        self._windows = [grouped[window] for window in sorted(grouped)]
        self._witnesses = [[witnesses[window]] if window in witnesses else [] for window in sorted(grouped)]
        pairs = zip(self._windows, self._witnesses, strict=True)
        self._slices = [Slices([measures(run) for run in (*own, *other)], len(own)) for own, other in pairs]
        self._steps = [own[-1].extent.steps for own in self._windows]
        self._lengths = [(steps, one.whole[1]) for steps, one in zip(self._steps, self._slices, strict=True)]
        self._time, self._references = time, [time.reference] if time.reference and len(grouped) > 1 else []
        self._lengths += [(run.extent.steps, measures(run)[1]) for run in self._references]
        self._sequence = Windows(self._lengths, len(grouped), time)
        self._values = Values(partial(_value_of, self.given, scale))
        for slices in self._slices if times > 1 else ():
            pulled = (pull.given for run in runs for pull in run.pulls.values())
            slices.counts = {one.item(): times for one in pulled if not one.ndim and one.dtype is not torch.bool}
        if len(grouped) > 1:
            self._find_loops()

    def node(self, name: Path | Key) -> Node:
        """The node of the whole for a path of the report, or for a pull."""
        if name[0] in self._time.reads_in_loop:
            raise Differs("Python reads a sum for each time step")
        merged = []
        for own, other, slices in zip(self._windows, self._witnesses, self._slices, strict=True):
            nodes = [node for run in (*own, *other) if (node := run.node(name)) is not None]
            if len(nodes) < len(own) + len(other):
                raise Differs("the step does not compute the same sums in every part of the batch")
            merged.append(slices.merge(nodes))
        for reference in self._references:
            if (node := reference.node(name)) is None:
                raise Differs("the step does not compute the same sums for a window as for the whole sequence")
            merged.append(node)
        return self._sequence.merge(merged)

    def value(self, name: Path | Key, like: Tensor) -> Tensor:
        """Its value."""
        return self._values.of(self.node(name)).to(like.device, like.dtype, copy=True)

    def coefficients(self) -> dict[Source, Tensor]:
        """The gradient of the whole's loss with respect to each part's sums."""
        return self._values.coefficients(self.node(LOSS)) if any(LOSS in run.roles for run in self.runs) else {}

    def joined(
        self,
        name: str,
        informed: Sequence[Run],
        joiner: Joiner,
        weights: Sequence[float] | None,
        is_wary: Callable[[Path], bool] = lambda _: False,
    ) -> Any:
        """One part of the report.

        Args:
            name: Its key.
            informed: Traces in which Python has had the whole's totals, so that its own values can be believed.
            joiner: Joins the slices' rows.
            weights: On the user's word, a number that cannot be followed is the parts' with these weights.
            is_wary: Whether a Python value needs all parts to bear it out, and not just the informed ones.
        """
        last = self.runs[-1]
        paths = [path for path in last.leaves if path[0] == name]
        for run in informed:
            if differing := {path for path in run.leaves if path[0] == name}.symmetric_difference(paths):
                raise Differs(f"only some parts of the batch give {described(min(differing))}")
        leaves = {}
        for path in paths:
            try:
                leaves[path] = self._leaf(path, informed, joiner, is_wary(path))
            except Differs as error:
                leaves[path] = self._averaged(path, weights, error)
        return rebuilt(last.report[name], leaves, (name,))

    def _find_loops(self) -> None:
        """Compare finished calls of unequal length."""
        runs = [run for run in (*(own[-1] for own in self._windows), *self._references) if run.leaves]
        if len({run.extent.steps for run in runs}) < 2:
            return
        sums = [[(source.key[0], source.value.shape) for source in run.tape.sources.values()] for run in runs]
        self._time.loops |= _varying(sums)
        self._time.reads_in_loop |= _varying([[(place, None) for place, _ in run.pulls] for run in runs])

    def _multiple(self, path: Path) -> Any:
        """The whole's number, if each window's is a multiple of what it has read at one place; else None."""
        runs, known = [*self.runs, *self._references], self._time.multiples
        for place in {key[0] for key in runs[-1].pulls} if self._references else {known.get(path)} - {None}:
            reads = [[pull.given for key, pull in run.pulls.items() if key[0] == place] for run in runs]
            if any(not own or any(one.ndim for one in own) for own in reads):
                continue
            sums = [sum(one.item() for one in own) for own in reads]
            shown = [(run, total) for run, total in zip(runs, sums, strict=True) if total and total == total]
            if not shown or not all(is_number(run.leaves.get(path)) for run in runs):
                continue
            with suppress(Differs):
                lengths = [(run.extent.steps, measures(run)[1]) for run, _ in shown]
                factor = self._sequence.number([run.leaves[path] / total for run, total in shown], (path,), lengths)
                in_loop = place in self._time.reads_in_loop
                total = sum(sums[: len(self.runs)]) if in_loop else self.value((place, 0), reads[0][0]).item()
                if len({total / run.extent.steps for run, total in shown}) > 1 < len({total for _, total in shown}):
                    known[path] = place
                if known.get(path) == place:
                    return round(factor * total) if isinstance(runs[0].leaves[path], int) else factor * total
        return None

    def _count(self, path: Path) -> Any:
        """The sum of the windows' numbers, if a reference has shown that to be the whole's; else None."""
        values: list[Any] = [run.leaves.get(path) for run in self.runs]
        if not all(map(is_number, values)):
            return None
        for reference in self._references:
            if sum(values) != reference.leaves.get(path):
                self._time.counts.discard(path)
            elif all(values):
                self._time.counts.add(path)
        return sum(values) if path in self._time.counts else None

    def _leaf(self, path: Path, informed: Sequence[Run], joiner: Joiner, wary: bool) -> Any:
        last = self.runs[-1]
        value, role = last.leaves[path], last.roles.get(path)
        if last.node(path) is not None:
            return self.value(path, value)
        if isinstance(value, Each):
            return [run.leaves[path].get() for run in self.runs]
        if role is not None:
            return self._rows(path, role if isinstance(role, Split) else None, joiner)
        if isinstance(value, Tensor) or (len(path) == 1 and path[0] != "output"):  # the report has nothing of a kind
            return value
        calls = list(dict.fromkeys([*self.runs, *informed]))
        if len(self._windows) == 1:
            if whole := next((run for run in informed if measures(run) == self._slices[0].whole), None):
                return self._read_from(whole, path)
            if is_number(value) and (number := self._explained(path, calls)) is not None:
                return number
            if wary and (is_number(value) or (value is not None and len({run.extent.size for run in calls}) < 2)):
                raise Differs(f"the parts do not show how {described(path)} grows")
        if is_number(value):
            return self._number(path, informed)
        if not all(close(run.leaves.get(path), value, 0) for run in (calls if wary else informed)):
            raise Differs(f"{described(path)} is another in each part of the batch")
        return value

    def _read_from(self, whole: Run, path: Path) -> Any:
        """A call on the whole batch has given the value. The caller is told if the parts alone would not have."""
        value, last = whole.leaves[path], self.runs[-1]
        if whole is not last and is_number(value):
            self.needs_whole |= self._explained(path, [*self.runs, whole]) is None
        elif whole is not last:
            self.needs_whole |= not all(close(run.leaves.get(path), value, 0) for run in self.runs)
        return value

    def _explained(self, path: Path, calls: Sequence[Run]) -> Any:
        """The whole's number, if in all calls it is a power of their size, perhaps times a total that Python has read.

        That may be added to the value that an attribute had. Returns None if there is no such law.
        """
        last = self.runs[-1]
        values: list[Any] = [run.leaves.get(path) for run in calls]
        if not all(map(is_number, values)):
            return None
        before = last.leaves.get(("before", *path[1:]), 0) if path[0] == "state" else 0
        for start, key in product(dict.fromkeys((0, before)), (None, *last.pulls)):
            factors = [1 if key is None else _scalar(run.pulls.get(key)) for run in calls]
            rows = list(zip(calls, values, factors, strict=True))
            if any(factor is None or (not factor and value != start) for _, value, factor in rows):
                continue
            shown = [(measures(run), (value - start) / factor) for run, value, factor in rows if factor]
            is_copy, sizes = key is not None and all(one == 1 for _, one in shown), {own[0] for own, _ in shown}
            if is_copy and len(sizes) > 1:
                self.copies.add(path)
            if len(sizes) < 2 and not (is_copy and shown and path in self.copies):
                continue
            if found := laws([one for _, one in shown], [own for own, _ in shown]):
                own = last.leaves[path]
                if not found[0][1]:
                    return own
                number = start + scaled(own - start, found[0], measures(last), self._slices[0].whole)
                self.decimals[path] = max(self.decimals.get(path, 0), *map(_decimals, values))
                return number if _decimals(number) <= self.decimals[path] else None  # else Python may round it
        return None

    def _rows(self, path: Path, role: Split | None, joiner: Joiner) -> Any:
        if any(path not in run.roles for run in self.runs) or not getattr(self.runs[-1].leaves[path], "ndim", 1):
            raise Differs(f"{described(path)} does not follow from the parts of the batch")
        pieces = []
        for own in self._windows:
            parts = [run.leaves[path] for run in own]
            repeats = role.order if role and isinstance(role.order, int) else 1
            pieces.append(
                parts[0] if len(self.runs) == len(self._windows) > 1 else joiner.rows(parts, role and role.dim, repeats)
            )
        if len(pieces) == 1 or not isinstance(pieces[0], Array):
            return pieces[-1]
        if len(set(self._steps)) > 1:
            sizes = enumerate(zip(*(piece.shape for piece in pieces), strict=False))
            self._time.axes[path] = next((axis for axis, own in sizes if len(set(own)) > 1), None)
        axis = self._time.axes.get(path)
        return pieces[-1] if axis is None else Joiner(self._steps).rows(pieces, axis)

    def _number(self, path: Path, informed: Sequence[Run]) -> Any:
        """It is what Python was given for a total, or else it grows with the batch by one of the laws."""
        last = self.runs[-1]
        for rule in (self._multiple, self._count) if len(self.runs) == len(self._windows) > 1 else ():
            if (number := rule(path)) is not None:
                with suppress(Differs):  # slices will need its law, which a reference shows
                    self._by_law(path, informed)
                return number
        is_multiple = self._time.laws.get((path,), (0, 0))[1]
        for key in () if is_multiple or len(self._windows) == 1 else last.pulls:
            pulled = [(run.pulls.get(key), run.leaves.get(path)) for run in self.runs]
            is_copy = all(pull and not pull.given.ndim and pull.given.item() == value for pull, value in pulled)
            if is_copy and len({value for _, value in pulled}) > 1:
                return type(last.leaves[path])(self.value(key, last.pulls[key].given).item())
        return self._by_law(path, informed)

    def _by_law(self, path: Path, informed: Sequence[Run]) -> Any:
        numbers, lengths = [], []
        for own, slices, length in zip(self._windows, self._slices, self._lengths, strict=False):
            heard = [run for run in informed if run.extent.window == own[0].extent.window]
            if heard and (len(own) == 1 or len({run.extent.size for run in heard}) > 1):
                numbers.append(slices.number([run.leaves[path] for run in heard], None, list(map(measures, heard))))
                lengths.append(length)
        if not numbers:
            raise Differs(f"no two slices of unequal size show how {described(path)} grows")
        numbers += [run.leaves.get(path) for run in self._references]
        lengths += self._lengths[len(self._windows) :]
        return numbers[0] if len(self._windows) == 1 else self._sequence.number(numbers, (None, path), lengths)

    def _averaged(self, path: Path, weights: Sequence[float] | None, error: Differs) -> Any:
        values: list[Any] = [run.leaves.get(path) for run in self.runs]
        if len(values) == 1:  # as when the last window alone is scored
            return values[0]
        if weights is None or not all(is_number(one) or getattr(one, "shape", None) == () for one in values):
            raise Differs(f"{described(path)} cannot be put together from the parts: {error}") from None
        return sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)


def _decimals(number: Any) -> int:
    return next((digits for digits in range(9) if math.isclose(round(number, digits), number, rel_tol=1e-13)), 9)


def _scalar(pull: Pull | None) -> Any:
    return pull.given.item() if pull is not None and not pull.given.ndim else None


def _value_of(given: Mapping[Key, Tensor], scale: float, source: Source) -> Tensor:
    if source.kind != "given":
        return source.value * scale if scale != 1 and source.differentiable and source.kind == "sum" else source.value
    if source.key not in given:
        raise Differs("the step computes with the value of a metric")
    return given[source.key]


def _varying(calls: Sequence[Sequence[tuple[Hashable, Hashable]]]) -> set[Hashable]:
    """The places that all calls pass, but not equally often or not with the same shapes."""
    counts = [Counter(own) for own in calls]
    everywhere = set.intersection(*({place for place, _ in own} for own in counts))
    return everywhere & {key[0] for own in counts for key in (own - counts[0]) + (counts[0] - own)}


def described(path: Path) -> str:
    """What the user calls a leaf of a report."""
    if path[0] == "output":
        return f"the output `{tree.dotted(path[1:])}`" if path[1:] else "the output"
    kinds = {"logs": "the log", "metrics": "the input of", "appended": "the entry of", "state": "the new value of"}
    return f"{kinds[path[0]]} `{path[1].split('#')[0]}`" if path[0] in kinds and path[1:] else f"the {path[0]}"
