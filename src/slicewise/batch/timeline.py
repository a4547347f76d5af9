"""Finds the time axis of a batch, and cuts it into windows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from slicewise.batch import tree
from slicewise.batch.layout import Axes
from slicewise.batch.samples import Column, Indices, Samples, select
from slicewise.batch.splitters import packed_lengths
from slicewise.batch.tree import Array, Path
from slicewise.errors import SlicingError


@dataclass(frozen=True)
class Treatment:
    """How a step's batches are cut in time.

    Attributes:
        last: Only the end of each sequence is scored, so windows align to it.
        lengths: The leaf that gives the length of each sequence: as numbers, as a mask or as a packed sequence.
        drop: A window leaves out the sequences that have ended, as packing demands.
    """

    last: bool = False
    lengths: Path | None = None
    drop: bool = False


@dataclass(frozen=True)
class Window:
    """Some steps of some samples.

    Attributes:
        rows: The samples.
        start: The first step, or that of each sample.
        size: How many steps.
        lengths: How many of them are real in each sample, if that is known.
    """

    rows: Indices
    start: int | np.ndarray
    size: int
    lengths: np.ndarray | None = None


class Timeline:
    """A batch of sequences. Leaves without a time axis go whole to each window.

    Attributes:
        samples: The batch.
        length: Its time steps.
    """

    def __init__(self, samples: Samples, axes: dict[Path, int], length: int) -> None:
        self.samples, self.length, self._axes = samples, length, axes
        self._leaves = {path: leaf for path, leaf in tree.leaves(samples.batch) if path in axes}
        self._columns = {column.path: column for column in samples.columns}
        self._packed = {c.path: c.value for c in samples.columns if isinstance(c.value, PackedSequence)}
        self._leaves.update({path: pad_packed_sequence(p, total_length=length)[0] for path, p in self._packed.items()})
        self._lengths: dict[Path, np.ndarray | None] = {}

    @classmethod
    def of(cls, samples: Samples, time_dim: Axes, timeless: set[Path]) -> "Timeline":
        """Find the time axis. `timeless` remembers leaves without one, so that a coincidence cannot cut them."""
        sample_axes = {column.path: column.axis for column in samples.columns}
        packed = {c.path: len(c.value.batch_sizes) for c in samples.columns if isinstance(c.value, PackedSequence)}
        found: dict[Path, tuple[int, Any, bool]] = {}
        for path, leaf in tree.leaves(samples.batch):
            axis, named = time_dim.of(path)
            listed = any(path[:n] in sample_axes for n in range(len(path)))
            if isinstance(leaf, Array) and axis is not None and leaf.ndim and not listed:
                exact = -leaf.ndim <= axis < leaf.ndim
                axis = axis % leaf.ndim if exact else leaf.ndim - 1  # targets [N, T] beside inputs [N, C, T]
                if axis != sample_axes.get(path) and (named or path not in timeless):
                    found[path] = axis, leaf, named and exact
        if not found and not packed:
            raise SlicingError(
                "No tensor in the batch has a time axis where `time_dim` says. Correct `time_dim`; a list of "
                "sequences must be padded or packed first."
            )
        votes = Counter(leaf.shape[axis] for path, (axis, leaf, _) in found.items() if path in sample_axes)
        ranked = [
            (named, leaf.ndim > 2 and path in sample_axes, votes[leaf.shape[axis]], leaf.shape[axis])
            for path, (axis, leaf, named) in found.items()
        ]
        length = max(packed.values()) if packed else max(ranked)[-1]
        axes = {path: axis for path, (axis, leaf, _) in found.items() if leaf.shape[axis] == length}
        for path, (axis, leaf, named) in found.items():
            if named and path not in axes and path in time_dim.named:
                raise SlicingError(
                    f"`time_dim` gives {tree.dotted(path)!r} {leaf.shape[axis]} steps, and another leaf {length}. "
                    "Windows need one length: give None for a leaf without time."
                )
        timeless.update(found.keys() - axes.keys())
        return cls(samples, {**axes, **dict.fromkeys(packed, 0)}, length)

    def sources(self) -> list[Path]:
        """The leaves that could give the lengths of the sequences."""
        return list(self._packed)[:1] or [path for path in self._columns if self.lengths(path) is not None]

    def is_packed(self) -> bool:
        """Whether the batch holds a packed sequence."""
        return bool(self._packed)

    def lengths(self, source: Path | None) -> np.ndarray | None:
        """The lengths that a leaf gives, if it has the form for it. Reading them is a host-device sync."""
        if source is None or source not in self._columns:
            return None
        if source not in self._lengths:
            self._lengths[source] = self._read_lengths(self._columns[source])
        return self._lengths[source]

    def longest(self, source: Path | None) -> int:
        """The real steps of the longest sequence."""
        lengths = self.lengths(source)
        return self.length if lengths is None else int(lengths.max())

    def _giving(self, source: Path) -> list[Path]:
        """The leaves that give the same lengths as one, such as a mask beside the numbers."""
        own = self.lengths(source)
        return [path for path in self._columns if own is not None and np.array_equal(own, self.lengths(path))]  # type: ignore[arg-type]

    def _read_lengths(self, column: Column) -> np.ndarray | None:
        if column.path in self._packed:
            return packed_lengths(column.value).numpy()
        if not isinstance(column.value, Array) and not all(type(v) is int for v in _entries(column.value)):
            return None
        if getattr(getattr(column.value, "dtype", None), "kind", "f") not in "biuf":
            return None
        if getattr(column.value, "ndim", 1) > 2:
            return None
        values = torch.as_tensor(column.value)
        if column.path in self._axes and values.ndim == 2:
            values = values.movedim(column.axis, 0)
            lengths = (values != 0).sum(1)
            prefix = torch.arange(self.length, device=values.device) < lengths[:, None]
            return lengths.cpu().numpy() if bool((values == prefix).all() & (lengths > 0).all()) else None
        if values.ndim != 1 or values.is_floating_point() or values.dtype == torch.bool:
            return None
        found = values.cpu().numpy().astype(np.int64)
        return found if 0 < found.min() <= found.max() <= self.length else None

    def windows(self, rows: Indices, steps: int, overlap: int, treatment: Treatment) -> list[Window]:
        """The windows of some samples, in the order that they run."""
        found = self.lengths(treatment.lengths)
        lengths = None if found is None else found[list(rows)]
        if treatment.last and lengths is not None:
            return list(self._to_each_end(np.array(rows), lengths, steps, overlap))
        end = int(lengths.max()) if lengths is not None and treatment.drop else self.length
        scored = max(end - overlap, 1)
        starts = [0, *range(scored % steps or steps, scored, steps)] if treatment.last else range(0, scored, steps)
        windows = []
        for start, stop in zip(starts, [*starts[1:], scored], strict=True):
            size, live = min(stop + overlap, end) - start, rows
            real = None if lengths is None else np.clip(lengths - start, 0, size)
            if real is not None and treatment.drop and start and (real <= overlap).any():
                live, real = np.array(rows)[real > overlap].tolist(), real[real > overlap]
            windows.append(Window(live, start, size, real))
        return windows

    def _to_each_end(self, rows: np.ndarray, lengths: np.ndarray, steps: int, overlap: int) -> Iterator[Window]:
        """Windows that end where each sequence does. Before the last, all of a window's steps are real."""
        scored = np.maximum(lengths - overlap, 1)
        for remaining in range((int(scored.max()) - 1) // steps, 0, -1):
            stops = scored - remaining * steps
            for size in np.unique(np.minimum(stops[stops > 0], steps)):
                chosen = np.minimum(stops, steps) == size
                full = np.full(chosen.sum(), size + overlap)
                yield Window(rows[chosen].tolist(), stops[chosen] - size, int(size) + overlap, full)
        starts = np.maximum(scored - steps, 0)
        yield Window(rows.tolist(), starts, int((lengths - starts).max()), lengths - starts)

    def take(self, window: Window, source: Path | None) -> Samples:
        """The batch of one window, which may share memory with the whole."""
        span = np.arange(window.size)
        if isinstance(window.start, int):
            return self._build(window.rows, range(window.start, window.start + window.size), window.lengths, source)
        positions = np.minimum(window.start[:, None] + span, self.length - 1)
        return self._build(window.rows, positions, window.lengths, source)

    def condensed(
        self, rows: Indices, size: int, source: Path | None, early: int, in_range: bool = False
    ) -> "Timeline":
        """A short batch for checks: steps from all along the sequences, which keep the pattern of their padding.

        If `source` gives unequal lengths, the shortest sequence ends after `early` steps, and the longest at the
        end. With `in_range` no length grows past the greatest, in case they are really classes.
        """
        lengths = self.lengths(source)
        own = np.array([self.length]) if lengths is None else lengths[list(rows)]
        shortest, spans = int(own.min()), [(0, self.length - 1, size)]
        if shortest < self.length:
            end = self.length if in_range or own.max() == shortest else int(own.max())
            spans = [(0, shortest - 1, early), (shortest, end - 1, size - early)]
        positions = np.concatenate([np.linspace(*span) for span in spans]).round().astype(int)
        kept = None if lengths is None else (positions < lengths[list(rows), None]).sum(1)
        if in_range and kept is not None and lengths is not None:
            kept = np.minimum(kept, lengths.max())
        return Timeline(self._build(rows, positions.tolist(), kept, source), self._axes, size)

    def with_lengths(self, source: Path, lengths: np.ndarray) -> "Timeline":
        """The same batch, with other lengths in `source` and nothing else changed."""
        everything = range(self.samples.count), range(self.length)
        return Timeline(self._build(*everything, lengths, source, rewrite=True), self._axes, self.length)

    def _build(
        self, rows: Indices, positions: Any, lengths: np.ndarray | None, source: Path | None, rewrite: bool = False
    ) -> Samples:
        values = {path: column.take(rows) for path, column in self._columns.items() if path not in self._axes}
        for path, axis in self._axes.items():
            leaf, column = self._leaves[path], self._columns.get(path)
            across = 1 if path in self._packed else column.axis if column else None
            if isinstance(positions, np.ndarray) and across is not None:
                move: Any = torch.movedim if isinstance(leaf, torch.Tensor) else np.moveaxis
                picked = move(leaf, (across, axis), (0, 1))[np.array(rows)[:, None], positions]
                values[path] = move(picked, (0, 1), (across, axis))
            else:
                steps = select(leaf, axis, positions[0].tolist() if isinstance(positions, np.ndarray) else positions)
                values[path] = steps if across is None else select(steps, across, rows)
        if lengths is not None and source is not None:
            for path, packed in self._packed.items():
                ordered = packed.sorted_indices is None and bool((np.diff(lengths) <= 0).all())
                values[path] = pack_padded_sequence(values[path], torch.as_tensor(lengths), enforce_sorted=ordered)
            for path in self._giving(source):
                if path not in self._axes:
                    values[path] = _like(values[path], lengths)
                elif rewrite and path not in self._packed:
                    mask = np.arange(len(positions)) < lengths[:, None]
                    values[path] = _like(values[path], mask.T if self._columns[path].axis else mask)
        columns = [replace(c, value=values[c.path], count=len(rows)) for c in self.samples.columns]
        return Samples(tree.replace(self.samples.batch, values), columns)


def _entries(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _like(example: Any, values: np.ndarray) -> Any:
    if isinstance(example, torch.Tensor):
        return torch.as_tensor(values).to(example)
    return values.astype(example.dtype) if isinstance(example, np.ndarray) else type(example)(values.tolist())
