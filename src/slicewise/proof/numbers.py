"""The Python values that a function logs, returns or keeps. Any of them may hide the number of samples.

There is one rule. In calls that have had the same totals, a value must be the same, or a number in proportion to their
size or to its inverse. It must keep to that law in all batches, and is compared again whenever it changes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from slicewise.batch.tree import Path
from slicewise.proof.run import Differs, Each, Measures, Run, described
from slicewise.state.compare import close

_MOST_REMEMBERED = 10_000


class Law(NamedTuple):
    """Which of a part's measures a number grows with, and to which power. One that `adds` is a running sum."""

    measure: int
    power: int
    adds: bool = False

    def scaled(self, value: Any, own: Measures, other: Measures, before: float = 0) -> Any:
        """A part's number, as another would have it. A running sum had a value `before`."""
        if not self.power:
            return value
        start, (above, below) = before if self.adds else 0, (other[self.measure], own[self.measure])[:: self.power]
        result = start + (value - start) * above / below
        return round(result) if isinstance(value, int) and float(result).is_integer() else result


CONSTANT = Law(0, 0)
_LAWS = CONSTANT, Law(0, 1), Law(1, 1), Law(0, -1), Law(1, -1), Law(0, 1, adds=True), Law(1, 1, adds=True)


def is_number(value: Any) -> bool:
    """Whether a value is a real number of Python's or NumPy's."""
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def laws(values: Sequence[Any], measures: Sequence[Measures], before: float = 0) -> list[Law]:
    """The laws that some parts' values follow, the simplest first."""
    first, parts = values[0], list(zip(values, measures, strict=True))
    if not all(map(is_number, values)):
        return [CONSTANT] if all(value is first or value == first for value in values) else []
    return [
        law
        for law in _LAWS
        if all(_is_near(law.scaled(first, measures[0], own, before), value) for value, own in parts)
    ]


class Numbers:
    """What has been shown of the Python values that one function reports."""

    def __init__(self) -> None:
        self._laws: dict[Path, list[Law]] = {}
        self._compared: set[int] = set()

    def compare(self, calls: Sequence[Run]) -> None:
        """Rule out the laws that some calls do not follow. Python has had the same totals in them."""
        if len(self._compared) > _MOST_REMEMBERED:
            self._compared.clear()
        for kind in {path[0] for path in calls[-1].leaves} - {"before"}:
            require_same_paths(calls, kind)
        for path in _python_paths(calls[-1]):
            values, found = [run.leaves[path] for run in calls], list[Law]()
            if all(map(is_number, values)):
                found = laws(values, [run.extent.measures for run in calls], before(calls[-1], path))
            elif all(close(value, values[0], 0) for value in values):
                found = [CONSTANT]
            self._laws[path] = [law for law in self._laws.get(path, found) if law in found]
            if len({run.extent.size for run in calls}) > 1:
                self._compared.update(_fingerprint(run, path) for run in calls)

    def has_news(self, run: Run) -> bool:
        """Whether a call has a value that only a call of another size can give a law."""
        return any(self._laws.get(path) != [] and not self._is_shown(run, path) for path in _python_paths(run))

    def laws_of(self, run: Run) -> dict[Path, Law]:
        """The law of each of a call's values that has one."""
        shown = (path for path in _python_paths(run) if self._is_shown(run, path))
        return {path: self._laws[path][0] for path in shown if self._laws.get(path)}

    def adds(self, name: str) -> bool:
        """Whether an attribute may be a running sum of sizes."""
        found = self._laws.get(("state", name), ())
        return CONSTANT not in found and any(law.adds for law in found)

    def _is_shown(self, run: Run, path: Path) -> bool:
        """A total that is reported just as it was read, as `loss.item()` is, needs no probe for each new value."""
        is_copy = self._laws.get(path) == [CONSTANT] and _was_read(run, path)
        return run.leaves[path] is None or is_copy or _fingerprint(run, path) in self._compared


def vary(calls: Sequence[Run]) -> bool:
    """Whether some calls report a number that follows no law, and is not just a total that each of them has read."""
    last, measures = calls[-1], [run.extent.measures for run in calls]
    numbers = (path for path in _python_paths(last) if is_number(last.leaves[path]))
    computed = (path for path in numbers if not all(_was_read(run, path) for run in calls))
    return not all(laws([run.leaves.get(path) for run in calls], measures, before(last, path)) for path in computed)


def require_same_paths(calls: Sequence[Run], kind: str) -> None:
    """Raise `Differs` unless some reports have the same leaves under one key."""
    first, *others = ({path for path in run.leaves if path[0] == kind} for run in calls)
    if differing := next((first ^ other for other in others if other != first), None):
        raise Differs(f"only some parts of the batch give {described(max(differing))}")


def _python_paths(run: Run) -> list[Path]:
    """Where a call's report has Python values."""
    leaves = (
        path for path, leaf in run.leaves.items() if path not in run.roles and not isinstance(leaf, Tensor | Each)
    )
    return [path for path in leaves if path[0] == "output" or (path[1:] and path[0] != "before")]


def before(run: Run, path: Path) -> Any:
    """The number that an attribute had before a call; 0 for anything else."""
    return run.leaves.get(("before", *path[1:]), 0) if path[0] == "state" else 0


def _was_read(run: Run, path: Path) -> bool:
    value = run.leaves.get(path)
    return is_number(value) and any(not pull.given.ndim and pull.given.item() == value for pull in run.pulls.values())


def _fingerprint(run: Run, path: Path) -> int:
    return hash((path, run.extent.measures, repr(run.leaves[path]), repr(before(run, path))))


def _is_near(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-12) or (first != first and second != second)
