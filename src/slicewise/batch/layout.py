"""Finds the samples in a batch.

Each part of the batch votes for the numbers of samples that it could hold. Parts that agree with the winner
are cut, and the others are shared by all slices. What earlier batches showed settles coincidences.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from slicewise.batch import tree
from slicewise.batch.samples import Column, Samples
from slicewise.batch.splitters import splitter_for
from slicewise.batch.tree import Array, Path
from slicewise.errors import SlicingError

Votes = list[tuple[int, float, Path]]
_MOST_VIEWS = 8  # a longer list of like things is more likely to hold samples
_MOST_FIELDS = 4


class Axes:
    """An axis for each leaf: one for all of them, or one by path. A path covers everything below it."""

    def __init__(self, argument: str, axes: int | Mapping[str, int | None], default: int) -> None:
        self.argument = argument
        self.default = axes if isinstance(axes, int) else default
        self.named = {} if isinstance(axes, int) else {tuple(filter(None, k.split("."))): v for k, v in axes.items()}

    def of(self, path: Path) -> tuple[int | None, bool]:
        """The axis of a leaf, and whether the user named it."""
        for length in range(len(path), -1, -1):
            if path[:length] in self.named:
                return self.named[path[:length]], True
        return self.default, False

    def check(self, batch: Any) -> None:
        """Refuse paths that lead nowhere."""
        if not self.named:
            return
        paths = [path for path, _ in tree.leaves(batch)]
        for named in self.named:
            if not any(path[: len(named)] == named for path in paths):
                raise SlicingError(
                    f"`{self.argument}` names {tree.dotted(named)!r}, which is not in the batch. Use one of "
                    f"{', '.join(repr(tree.dotted(path)) for path in paths[:12])}."
                )


class Layout:
    """Reads the batches of one loader."""

    def __init__(self, batch_dim: int | Mapping[str, int | None] = 0) -> None:
        self.axes = Axes("batch_dim", batch_dim, 0)
        self._shared: set[Path] = set()
        self._holds_samples: dict[Path, bool] = {}  # for lists, once a batch has left no doubt

    def read(self, batch: Any, loaders: Sequence[Path] = ((),), hint: int | None = None) -> Samples:
        """Find the samples.

        Args:
            batch: What the step would receive.
            loaders: Where the batch of each loader stands, if there are several.
            hint: The loader's batch size, which breaks ties.

        Raises:
            SlicingError: The batch holds an object that cannot be cut, or no clear number of samples.
        """
        columns: list[Column] = []
        for root in loaders:
            node = tree.at(batch, root)
            if node is not None:
                count = self._elect(self._votes(node, root, top=True), hint)
                columns += self._columns(node, root, count, self._anchored(node, root, count), top=True)
        if not columns:
            raise SlicingError("The batch holds no samples to cut. Name their axis with `batch_dim`.")
        return Samples(batch, columns)

    def _axis(self, array: Array, path: Path) -> int | None:
        axis, named = self.axes.of(path)
        if axis is None or array.ndim == 0:
            return None
        if -array.ndim <= axis < array.ndim:
            return axis % array.ndim
        if named and path in self.axes.named:
            raise SlicingError(
                f"`batch_dim` gives axis {axis} for {_name(path)}, whose shape is {tuple(array.shape)}. Correct it."
            )
        return array.ndim - 1  # one label for each sample, beside time-major inputs

    def _votes(self, node: Any, path: Path, top: bool = False) -> Votes:
        axis, named = self.axes.of(path)
        members = tree.children(node)
        if (axis is None and members is None) or (path in self._shared and not named):
            return []
        if splitter := splitter_for(node):
            return [(splitter.count(node), 100.0, path)]
        if isinstance(node, Array):
            axis = self._axis(node, path)
            return [] if axis is None else [(node.shape[axis], 100.0 if named else 1.0, path)]
        if members is None:
            return []
        inner = [vote for key, member in members.items() for vote in self._votes(member, (*path, str(key)))]
        if axis is None or not _alike(node, top) or self._holds_samples.get(path) is False:
            return inner
        if self._holds_samples.get(path) or len({count for count, _, _ in inner}) > 1:
            return [(len(node), 1.0, path)]
        if not inner:
            return [(len(node), 0.45, path)]
        views = len(node) <= _MOST_VIEWS or named
        return [(inner[0][0], 1.1 if views else 0.6, path), (len(node), 0.7 if views else 1.1, path)]

    def _elect(self, votes: Votes, hint: int | None) -> int:
        if not votes:
            raise SlicingError(
                "The batch holds no tensor, array or list of samples to cut. If it is an object of your own, "
                "describe it with `slicewise.register_splitter`."
            )
        totals: dict[int, float] = defaultdict(float)
        for count, weight, _ in votes:
            totals[count] += weight
        if hint in totals:
            totals[hint] += 0.5
        first, *others = sorted(totals, key=lambda count: -totals[count])
        if others and totals[others[0]] == totals[first]:
            where = [next(path for count, _, path in votes if count == tied) for tied in (first, others[0])]
            raise SlicingError(
                f"The number of samples is ambiguous: {_name(where[0])} suggests {first} and {_name(where[1])} "
                f"{others[0]}. Give the sample axis of each, or None for one that all samples share, as in "
                f"`batch_dim={{{tree.dotted(where[0])!r}: 0, {tree.dotted(where[1])!r}: None}}`."
            )
        return first

    def _anchored(self, node: Any, path: Path, count: int) -> bool:
        """False for a batch made of lists of samples alone, as in detection."""
        if _alike(node, True):
            return True
        members = [(member, (*path, str(key))) for key, member in (tree.children(node) or {}).items()]
        lists = [member for member, at in members if _alike(member) and not self._fits(member, at, count)]
        return any(isinstance(member, Array) for member, _ in members) or not any(len(m) == count for m in lists)

    def _fits(self, node: Any, path: Path, count: int) -> bool:
        """Whether every member of a list could be a batch of `count` samples."""
        inner = [self._votes(member, (*path, str(key))) for key, member in enumerate(node)]
        return all(any(found == count for found, _, _ in votes) for votes in inner)

    def _columns(self, node: Any, path: Path, count: int, anchored: bool, top: bool = False) -> Iterator[Column]:
        axis, named = self.axes.of(path)
        members = tree.children(node)
        if (axis is None and members is None) or (path in self._shared and not named):
            return
        if splitter := splitter_for(node):
            yield Column(path, node, splitter.count(node))
        elif isinstance(node, Array):
            axis = self._axis(node, path)
            if axis is not None and (node.shape[axis] == count or named):
                yield Column(path, node, node.shape[axis], axis)
            elif axis is not None and node.shape[axis] != 1:
                self._shared.add(path)
        elif members is None:
            _refuse_if_opaque(node, path)
        elif axis is not None and _alike(node, top) and self._lists_samples(node, path, count, anchored):
            yield Column(path, node, count)
        else:
            for key, member in members.items():
                yield from self._columns(member, (*path, str(key)), count, anchored)

    def _lists_samples(self, node: Sequence[Any], path: Path, count: int, anchored: bool) -> bool:
        if len(node) == count and self._holds_samples.get(path) is not False:
            if self._fits(node, path, count):  # two views of two samples
                return self._holds_samples.get(path, not anchored)
            self._holds_samples[path] = True
            return True
        self._holds_samples[path] = False
        return False


def _alike(node: Any, top: bool = False) -> bool:
    """Whether a node is a list of things of one kind. A short batch of arrays holds fields, however alike."""
    if not isinstance(node, list | tuple) or hasattr(node, "_fields") or not node:
        return False
    if top and len(node) <= _MOST_FIELDS and not isinstance(node[0], Mapping | tuple | str):
        return False
    kinds = {(type(member), getattr(member, "dtype", None)) for member in node if member is not None}
    return len(kinds) <= 1 or not any(isinstance(member, Array) or tree.children(member) for member in node)


def _refuse_if_opaque(node: Any, path: Path) -> None:
    """An unknown object passed whole to each slice would give the right gradient and save nothing."""
    if not callable(node) and tree.holds_arrays(node):
        kind = type(node).__name__
        share = f", or let all slices share it with `batch_dim={{{tree.dotted(path)!r}: None}}`" if path else ""
        raise SlicingError(
            f"Cannot cut {_name(path)}, a {kind}. Describe it with "
            f"`slicewise.register_splitter({kind}, count=..., take=...)`{share}."
        )


def _name(path: Path) -> str:
    return f"the batch's {tree.dotted(path)!r}" if path else "the batch"
