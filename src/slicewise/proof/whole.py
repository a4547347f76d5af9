"""What a function would have given for the whole batch, from the traces of its parts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slicewise.batch.join import Joiner
from slicewise.batch.tree import Path
from slicewise.proof.numbers import before, is_number, require_same_paths
from slicewise.proof.roles import Split
from slicewise.proof.run import Differs, Each, Run, described, rebuilt
from slicewise.proof.tape import Key, Node, Source
from slicewise.proof.totals import Slices, Values
from slicewise.proof.windows import TimeRules, Windows
from slicewise.state.compare import close

LOSS: Path = ("loss",)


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
    """

    def __init__(
        self, runs: Sequence[Run], witnesses: Mapping[int, Run], time: TimeRules, times: int = 1, scale: float = 1
    ) -> None:
        self.runs, self.given = runs, dict[Key, Tensor]()
        grouped = defaultdict(list)
        for run in [*runs] * times:
            grouped[run.extent.window].append(run)
        self._windows = [grouped[window] for window in sorted(grouped)]
        self._witnesses = [[witnesses[window]] if window in witnesses else [] for window in sorted(grouped)]
        pairs = zip(self._windows, self._witnesses, strict=True)
        self._slices = [Slices([run.extent.measures for run in (*own, *other)], len(own)) for own, other in pairs]
        self._lasts, self._time = [own[-1] for own in self._windows], time
        self._sequence = Windows(self._lasts, [slices.whole[1] for slices in self._slices], time)
        self._values = Values(partial(_value_of, self.given, scale))
        for slices in self._slices if times > 1 else ():
            pulled = (pull.given for run in runs for pull in run.pulls.values())
            slices.counts = {one.item(): times for one in pulled if not one.ndim and one.dtype is not torch.bool}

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
        return self._sequence.node(name, merged)

    def value(self, name: Path | Key, like: Tensor) -> Tensor:
        """Its value."""
        return self._values.of(self.node(name)).to(like.device, like.dtype, copy=True)

    def coefficients(self) -> dict[Source, Tensor]:
        """The gradient of the whole's loss with respect to each part's sums."""
        return self._values.coefficients(self.node(LOSS)) if any(LOSS in run.roles for run in self.runs) else {}

    def joined(self, name: str, informed: Sequence[Run], joiner: Joiner, weights: Sequence[float] | None) -> Any:
        """One part of the report.

        Args:
            name: Its key.
            informed: Traces in which Python has had the whole's totals, so that its own values can be believed.
            joiner: Joins the slices' rows.
            weights: On the user's word, a number that cannot be followed is the parts' with these weights.
        """
        last = self.runs[-1]
        paths = [path for path in last.leaves if path[0] == name]
        require_same_paths([*informed, last], name)
        leaves = {}
        for path in paths:
            try:
                leaves[path] = self._leaf(path, informed, joiner)
            except Differs as error:
                leaves[path] = self._averaged(path, weights, error)
        return rebuilt(last.report[name], leaves, (name,))

    def _leaf(self, path: Path, informed: Sequence[Run], joiner: Joiner) -> Any:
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
        if is_number(value) and len(self._windows) > 1:
            numbers = [self._over_slices(run, path) for run in self._lasts]
            return self._sequence.reported(path, numbers, informed, self.value)
        others = () if is_number(value) else informed if len(self._windows) > 1 else self.runs
        if not all(close(run.leaves.get(path, value), value, 0) for run in others):
            raise Differs(f"{described(path)} is another in each part of the batch")
        return self._over_slices(last, path)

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
        return self._sequence.rows(path, pieces)

    def _over_slices(self, run: Run, path: Path) -> Any:
        """A slice's Python value, as all the samples of its window would have it."""
        at = next(at for at, own in enumerate(self._windows) if own[0].extent.window == run.extent.window)
        value = run.leaves.get(path)
        if len(self._windows[at]) == 1 or value is None:
            return value
        if law := run.laws.get(path):
            whole = law.scaled(value, run.extent.measures, self._slices[at].whole, before(run, path))
            if isinstance(whole, int) or not isinstance(value, int):  # else Python has rounded it
                return whole
        raise Differs("it is not shown to be the same for any number of samples, or in proportion to it")

    def _averaged(self, path: Path, weights: Sequence[float] | None, error: Differs) -> Any:
        values: list[Any] = [run.leaves.get(path) for run in self.runs]
        if len(values) == 1:  # as when the last window alone is scored
            return values[0]
        if weights is None or not all(is_number(one) or getattr(one, "shape", None) == () for one in values):
            raise Differs(f"{described(path)} cannot be put together from the parts: {error}") from None
        return sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)


def _value_of(given: Mapping[Key, Tensor], scale: float, source: Source) -> Tensor:
    if source.kind != "given":
        return source.value * scale if scale != 1 and source.differentiable and source.kind == "sum" else source.value
    if source.key not in given:
        raise Differs("the step computes with the value of a metric")
    return given[source.key]
