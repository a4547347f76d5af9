"""Finds the samples in a batch.

Each part of the batch votes for the numbers of samples that it could hold. Parts that agree with the winner
are cut, and the others are shared by all slices. What earlier batches showed settles coincidences.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from slicewise.batch import tree
from slicewise.batch.election import CERTAIN, Vote, describe, elect
from slicewise.batch.members import only_atoms
from slicewise.batch.samples import Column, Samples
from slicewise.batch.splitters import splitter_for
from slicewise.batch.tree import Array, Path
from slicewise.errors import SlicingError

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
        for named in self.named:
            if tree.at(batch, named) is not None:
                continue
            paths = [path for path, _ in tree.leaves(batch)]
            if not any(path[: len(named)] == named for path in paths):
                raise SlicingError(
                    f"`{self.argument}` names {tree.dotted(named)!r}, which is not in the batch. Use one of "
                    f"{', '.join(repr(tree.dotted(path)) for path in paths[:12])}."
                )


class _Constants:
    """The arrays and lists whose length has never changed and has never been that of the batch.

    They stay shared when a last, smaller batch happens to have their length. If that happens twice in a row,
    it is no last batch, and they hold samples after all.
    """

    def __init__(self) -> None:
        self._lengths: dict[Path, int | None] = {}  # None once a part has shown that it is no constant
        self._coincided: set[Path] = set()

    def has(self, path: Path, length: int) -> bool:
        """Whether earlier batches take a part of this length for a constant."""
        return self._lengths.get(path) == length

    def holds_samples(self, path: Path, length: int, count: int) -> bool:
        """Whether a part of a batch of `count` samples has one entry for each. Ask once for each batch."""
        if length != count:
            self._lengths[path] = length if self._lengths.get(path, length) == length else None
            self._coincided.discard(path)
            return False
        if self.has(path, length) and length > 1 and path not in self._coincided:
            self._coincided.add(path)
            return False
        if length > 1:  # one row may be a sample, or be broadcast
            self._lengths[path] = None
        return True


class Layout:
    """Reads the batches of one loader."""

    def __init__(self, batch_dim: int | Mapping[str, int | None] = 0) -> None:
        self.axes = Axes("batch_dim", batch_dim, 0)
        self._constants = _Constants()
        self._sample_lists: set[Path] = set()  # the lists that a batch has shown to hold samples, beyond doubt
        self._first_batch = True
        self._hint: int | None = None

    def read(self, batch: Any, loaders: Sequence[Path] = ((),), hint: int | None = None) -> Samples:
        """Find the samples.

        Args:
            batch: What the step would receive.
            loaders: Where the batch of each loader stands, if there are several.
            hint: The loader's batch size.

        Raises:
            SlicingError: The batch holds an object that cannot be cut, or no clear number of samples.
        """
        columns: list[Column] = []
        self._hint = hint
        for root in loaders:
            node = tree.at(batch, root)
            if node is not None:
                count = self._count(node, root)
                columns += self._columns(node, root, count, self._anchored(node, root, count), top=True)
        if not columns:
            raise SlicingError("The batch holds no samples to cut. Name their axis with `batch_dim`.")
        self._first_batch = False
        return Samples(batch, columns)

    def _count(self, node: Any, root: Path) -> int:
        if _is_zipped(node):
            self._sample_lists.update((*root, str(field)) for field in range(len(node)))
        votes = self._votes(node, root, top=True)
        if not votes:
            raise SlicingError(
                "The batch holds no tensor, array or list of samples to cut. If it is an object of your own, "
                "describe it with `slicewise.register_splitter`."
            )
        varying = [vote for vote in votes if vote.weight == CERTAIN or not self._constants.has(vote.path, vote.count)]
        return elect(varying or votes, self._hint, self._first_batch)

    def _axis(self, array: Array, path: Path) -> int | None:
        axis, named = self.axes.of(path)
        if axis is None or array.ndim == 0:
            return None
        if getattr(array, "is_nested", False):
            raise SlicingError(
                f"Cannot cut {describe(path)}, a nested tensor. Put a list of tensors in the batch, and nest them in "
                "the step."
            )
        if -array.ndim <= axis < array.ndim:
            return axis % array.ndim
        if named and path in self.axes.named:
            raise SlicingError(
                f"`batch_dim` gives axis {axis} for {describe(path)}, whose shape is {tuple(array.shape)}. Correct it."
            )
        return array.ndim - 1  # one label for each sample, beside time-major inputs

    def _votes(self, node: Any, path: Path, top: bool = False) -> list[Vote]:
        axis, named = self.axes.of(path)
        if splitter := splitter_for(node):
            return [] if axis is None else [Vote(path, splitter.count(node), CERTAIN)]
        if isinstance(node, Array):
            axis = self._axis(node, path)
            if axis is None:
                return []
            row = (*node.shape[:axis], *node.shape[axis + 1 :])
            return [Vote(path, node.shape[axis], CERTAIN if named else 1.0, row)]
        is_list = axis is not None and _alike(node, top)
        if is_list and path in self._sample_lists:
            return [Vote(path, len(node), 1.0)]
        inner = [vote for at, member in _members(node, path) for vote in self._votes(member, at)]
        if not is_list or self._constants.has(path, len(node)):
            return inner
        if not inner:
            return [Vote(path, len(node), 0.45)]
        if len({vote.count for vote in inner}) > 1:
            return inner if self._are_fields(node, path, inner, top) else [Vote(path, len(node), 1.0)]
        views = len(node) <= _MOST_VIEWS or named
        return [Vote(path, inner[0].count, 1.1 if views else 0.6), Vote(path, len(node), 0.7 if views else 1.1)]

    def _are_fields(self, node: Sequence[Any], path: Path, inner: list[Vote], top: bool) -> bool:
        """Whether like things of unequal lengths are fields, such as queries and passages, and not ragged samples."""
        if any(len(named) > len(path) and named[: len(path)] == path for named in self.axes.named):
            return True
        if not top or len(node) > _MOST_FIELDS or len(node) == self._hint:
            return False
        return isinstance(node, tuple) or any(vote.count == self._hint for vote in inner)

    def _anchored(self, node: Any, path: Path, count: int) -> bool:
        """False for a batch made of lists of samples alone, as in detection."""
        if _alike(node, True):
            return True
        members = _members(node, path)
        if any(isinstance(member, Array) for _, member in members):
            return True
        return not any(_alike(m) and len(m) == count and not self._fits(m, at, count) for at, m in members)

    def _fits(self, node: Sequence[Any], path: Path, count: int) -> bool:
        """Whether every member of a list could be a batch of `count` samples, or is None beside such members."""
        present = [(at, member) for at, member in _members(node, path) if member is not None]
        return bool(present) and all(any(v.count == count for v in self._votes(m, at)) for at, m in present)

    def _columns(self, node: Any, path: Path, count: int, anchored: bool, top: bool = False) -> Iterator[Column]:
        axis, named = self.axes.of(path)
        if splitter := splitter_for(node):
            if axis is not None:
                yield Column(path, node, splitter.count(node))
        elif isinstance(node, Array):
            axis = self._axis(node, path)
            if axis is not None and (named or self._constants.holds_samples(path, node.shape[axis], count)):
                yield Column(path, node, node.shape[axis], axis)
        elif axis is not None and _alike(node, top) and path in self._sample_lists:
            if len(node) == count:
                yield Column(path, node, count)
        elif axis is not None and _alike(node, top) and self._lists_samples(node, path, count, anchored):
            yield Column(path, node, count)
        elif tree.is_flat(node) or tree.children(node) is not None:
            for at, member in _members(node, path):
                yield from self._columns(member, at, count, anchored)
        elif axis is not None:
            _refuse_if_opaque(node, path)

    def _lists_samples(self, node: Sequence[Any], path: Path, count: int, anchored: bool) -> bool:
        if len(node) == count and self._fits(node, path, count):  # two views of two samples
            return not anchored and not self._constants.has(path, count)
        if not self._constants.holds_samples(path, len(node), count):
            return False
        if count > 1:
            self._sample_lists.add(path)
        return True


def _members(node: Any, path: Path) -> list[tuple[Path, Any]]:
    """The members of a container with their paths; none, if they are all numbers or strings."""
    members = None if tree.is_flat(node) else tree.children(node)
    return [((*path, str(key)), member) for key, member in (members or {}).items()]


def _alike(node: Any, top: bool = False) -> bool:
    """Whether a node is a list of things of one kind. If it is the `top` of a batch, they must be no fields."""
    if not isinstance(node, list | tuple) or hasattr(node, "_fields") or tree.is_value(node) or not node:
        return False
    if top and _holds_fields(node):
        return False
    if only_atoms(node):
        return True
    kinds = {_kind(member) for member in node if member is not None}
    return len(kinds) <= 1 or not any(isinstance(member, Array) or tree.children(member) for member in node)


def _holds_fields(batch: Sequence[Any]) -> bool:
    """A short batch of arrays holds fields, however alike. So does a tuple of tuples: samples come in a list."""
    if len(batch) <= _MOST_FIELDS:
        if not isinstance(batch[0], Mapping | tuple | str):
            return True
        if isinstance(batch, tuple) and isinstance(batch[0], tuple):
            return True
    return _is_zipped(batch)


def _kind(node: Any) -> tuple[type, Any]:
    return type(node), getattr(node, "dtype", None)


def _is_zipped(batch: Any) -> bool:
    """Whether a batch is `tuple(zip(*samples))`, a tuple for each field, and not a list with one for each sample."""
    if not isinstance(batch, list | tuple) or not batch:
        return False
    if not all(type(field) is tuple and len(field) == len(batch[0]) and _alike(field) for field in batch):
        return False
    fields_differ = len({_kind(field[0]) for field in batch}) > 1
    if len(batch[0]) > _MOST_FIELDS:
        return fields_differ or len(batch) <= _MOST_FIELDS
    # Short tuples may be views and their labels, as in ((x1, x2), (y1, y2)), which all have one length.
    members = [member for field in batch for member in field if member is not None]
    lengths = {len(member) if isinstance(member, Array) and member.ndim else None for member in members}
    return fields_differ and (len(lengths) > 1 or None in lengths)


def _refuse_if_opaque(node: Any, path: Path) -> None:
    """An unknown object passed whole to each slice would give the right gradient and save nothing."""
    if not callable(node) and tree.holds_arrays(node):
        kind = type(node).__name__
        share = f", or let all slices share it with `batch_dim={{{tree.dotted(path)!r}: None}}`" if path else ""
        raise SlicingError(
            f"Cannot cut {describe(path)}, a {kind}. Describe it with "
            f"`slicewise.register_splitter({kind}, count=..., take=...)`{share}."
        )
