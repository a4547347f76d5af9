"""Watches the memory of one training run. Most batches cost it a counter and a comparison."""

import math
import statistics
import warnings
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn, optim

from slicewise.batch import tree
from slicewise.engine.core import Engine
from slicewise.errors import LeakWarning
from slicewise.memory import device as devices
from slicewise.memory.holdings import Holdings, size_of
from slicewise.monitor.holders import allocation_of, census
from slicewise.monitor.leaks import LeakFinder, Moment, Tidying
from slicewise.monitor.outputs import OutputWatch
from slicewise.monitor.plot import History, Sample, draw
from slicewise.monitor.table import Breakdown
from slicewise.monitor.usage import Gauge
from slicewise.state import graph

_EARLY, _EVERY = frozenset({1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64}), 128  # the batches that end with a census
_WATCHED = (1, 6)  # memory may run out in the first, but only a later one is free of the sizer's trials
_LARGER = 1.25
_PLOT_BYTES = 96 * 2**20  # matplotlib calls BLAS, which ends the process if it cannot allocate
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Training:
    """What the monitor needs to know of the training loop.

    Attributes:
        module: The model.
        device: Its device.
        place: That, with the rank, in words.
        roots: The objects that may hold tensors, by name.
        optimizers: Gives the optimizers.
        position: Gives the epoch, and the batches left in it.
        engine: That of the other callbacks. It is idle if there are none.
        in_use: The names of the classes of the callbacks and the strategy.
        tidying: When the user's hooks may empty a holder.
    """

    module: nn.Module
    device: torch.device
    place: str
    roots: Mapping[str, Any]
    optimizers: Callable[[], Sequence[optim.Optimizer]]
    position: Callable[[], tuple[int, float]]
    engine: Engine
    in_use: Collection[str]
    tidying: Tidying

    @property
    def budget(self) -> float | None:
        """The engine's, in bytes."""
        budget = self.engine.budget
        return budget.total if budget and budget.total < math.inf else None


class Monitor:
    """Takes censuses, measures activations and keeps a history, each on a few batches only.

    Attributes:
        gauge: The device's counters.
    """

    def __init__(self, training: Training, plot: Path | None) -> None:
        self.gauge = Gauge(training.device)
        self._training, self._plot, self._on_host = training, plot, training.device.type == "cpu"
        self._finder, self._history = LeakFinder(), History()
        self._count = self._began = 0
        self._due = False
        self._batch: Any = None
        self._sizes: deque[int] = deque(maxlen=32)  # of the batches that ended with a census
        self._watching: OutputWatch | None = None
        self._outputs: tuple[int, Counter[str]] = 0, Counter()
        self._watched = self._watched_size = 0
        self._marks: list[tuple[int, str]] = []
        self._pending: list[str] = []
        self._budgeted = 0  # what a budget counts of the memory that is held between batches

    def begin_batch(self, batch: Any, first: bool) -> None:
        """A training batch begins, perhaps the `first` of an epoch."""
        self.stop_watching()  # a batch that was skipped has no end
        self._count += 1
        self._batch, self._began = batch, graph.now()
        self._due = self._count in _EARLY or self._count % _EVERY == 0 or (first and self._finder.suspicious)
        if self._due:
            self._sizes.append(size := _bytes(batch))
            usual = self._count in _WATCHED and size * _LARGER >= self._watched_size
            if usual or size > self._watched_size * _LARGER:
                self._watching = OutputWatch(self._training.module, self._training.device)
                self._watched, self._watched_size = self._count, size

    def end_batch(self) -> None:
        """It has ended."""
        self._batch = None
        if self._plot and self._count % self._history.stride == 0:
            self._sample()
        if self._due:
            self.stop_watching()
            self._look(None)
            self.warn()

    def stop_watching(self) -> None:
        """Remove the hook that measures activations, if there is one."""
        if self._watching:
            self._watching.close()
            self._outputs, self._watching = (self._watching.total, self._watching.most), None

    def finish(self, failed: bool) -> str:
        """Take a last census and return the table. `failed` means that memory ran out."""
        self.stop_watching()
        if self._sizes:
            self._look("failed" if failed else "finished")
        training, held = self._training, self._holdings()
        if self._batch is None:
            held = replace(held, batch=self._watched_size)
        breakdown = Breakdown(
            training.module,
            held,
            *self._outputs,
            self._finder.leaks,
            self.gauge.read(),
            self._on_host,
            training.budget,
            training.in_use,
            failed,
        )
        if failed:
            self._marks.append((self._count, "out of memory"))
        event = "memory ran out" if failed else "memory"
        when = f" {'in' if self._batch is not None else 'after'} training batch {self._count}" if self._count else ""
        return breakdown.table(f"slicewise: {event} on {training.place}{when}", self._notes(failed))

    def warn(self) -> None:
        """Warn of the leaks that have been found since the last call."""
        while self._pending:
            warnings.warn(f"slicewise: {self._pending.pop(0)}", LeakWarning, stacklevel=2)

    def write_plot(self) -> None:
        """Write the plot, if one was asked for. A failure does not end the run."""
        if self._plot:
            if not self._history.samples or self._history.samples[-1].batch < self._count:
                self._sample()
            title = f"Memory of {type(self._training.module).__name__} on {self._training.place}"
            try:
                if devices.available(_HOST) < _PLOT_BYTES:
                    raise MemoryError("too little memory is left")
                draw(self._plot, self._history.samples, title, self._on_host, self._marks)
            except (OSError, RuntimeError, MemoryError) as error:
                warnings.warn(f'slicewise: The plot could not be written to "{self._plot}": {error}', stacklevel=2)

    def _notes(self, failed: bool) -> list[str]:
        notes = []
        if self._outputs[0]:
            notes.append(f"Activations are the most that submodules' outputs took at once, in batch {self._watched}.")
        report, retries = self._training.engine.report, self._training.engine.retries
        if report and len(report.sizes) > 1:
            notes.append(
                f"The last batch ran in {len(report.sizes)} slices of up to {report.size}. Retries: {retries}."
            )
        elif retries:
            notes.append(f"Retries: {retries}.")
        usual = statistics.median(self._sizes or [0])
        if failed and (size := _bytes(self._batch)) > usual * _LARGER > 0:
            notes.append(f"This batch is {size / usual:.1f} times the usual size.")
        return notes

    def _holdings(self) -> Holdings:
        training = self._training
        held = Holdings.of(training.module, training.optimizers(), None, training.device)
        return replace(held, batch=_bytes(self._batch))

    def _sample(self) -> None:
        engine, usage, budget = self._training.engine, self.gauge.read(), self._training.budget or math.nan
        if budget > 0 and self._on_host:  # the usage is that of the process, and the budget that of training alone
            if self._due:
                held = self._holdings()
                self._budgeted = held.weights + held.gradients + held.optimizer
            budget += max(usage.allocated - self._budgeted, 0)
        size = engine.report.size if engine.report else 0
        self._history.add(Sample(self._count, usage, budget, size or math.nan, engine.retries))

    def _look(self, ending: str | None) -> None:
        training, known = self._training, len(self._finder.leaks)
        epoch, to_go = training.position()
        moment = Moment(
            batch=self._count - (self._batch is not None),  # one that failed has added nothing to go by
            epoch=epoch,
            batch_size=self._sizes[-1],
            began=self._began,
            allocated=self.gauge.read().allocated,
            on_host=self._on_host,
            to_go=to_go,
            room=self._room,
            shared=lambda: {found[0] for found in map(allocation_of, training.module.parameters()) if found},
            tidying=training.tidying,
            ending=ending,
        )
        self._pending += self._finder.update(census(training.roots), moment)
        self._marks += [(self._count, f"leak: {leak.name or 'unknown'}") for leak in self._finder.leaks[known:][:1]]

    def _room(self, on_host: bool) -> float:
        """The bytes that a leak can take before a batch no longer fits."""
        if on_host and not self._on_host:
            return devices.available(_HOST)
        device, budget = self._training.device, self._training.budget
        room, live = devices.available(device), devices.allocated(device)
        if budget and live is not None:
            room = min(room, budget - live)
        return room - (0 if "MicroBatch" in self._training.in_use else self._outputs[0])  # slices would shrink


def _bytes(batch: Any) -> int:
    """The size of a batch, wherever it is."""
    try:
        tensors = tree.tensors(batch, objects=True)
    except RecursionError:  # objects that refer to each other
        return 0
    return sum(size_of([tensor], tensor.device) for tensor in tensors)
