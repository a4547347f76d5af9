"""What lasts from batch to batch. All the callbacks of a Trainer configure one engine."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from slicewise.engine.batch import BatchRun
from slicewise.engine.loader import LoaderState
from slicewise.engine.report import Report
from slicewise.errors import Notices
from slicewise.memory.budget import Budget
from slicewise.rejection import Cause
from slicewise.replay.manager import Activations
from slicewise.settings import Settings, SliceSettings
from slicewise.state.bounds import stop_checking
from slicewise.state.settled import forget_modules
from slicewise.step.step import Step
from slicewise.stopwatch import Display, Stopwatch, stop_timing
from slicewise.updates.manager import Updates


class Engine:
    """Runs batches as the callbacks ask.

    Attributes:
        notices: Where messages go.
        settings: What the callbacks ask.
        publish: Is given the report of each batch.
        report: That of the last training batch.
        budget: The memory budget, once a batch has run.
        updates: Offloads optimizer state, in a fit with `MicroBatch`.
        retries: How often memory has run out so far.
        stored_state: The recurrent state that an earlier run carried.
    """

    def __init__(self, notices: Notices, display: Display) -> None:
        self.notices, self.settings, self._display = notices, Settings(), display
        self.publish: Callable[[Report], None] = lambda _: None
        self.report: Report | None = None
        self.budget: Budget | None = None
        self.updates: Updates | None = None
        self.retries = 0
        self.stored_state: Mapping[str, Any] | None = None
        self._loaders: dict[tuple[str, int], LoaderState] = {}
        self._running: LoaderState | None = None
        self._activations: Activations | None = None

    def routine_for(self, stage: str, index: int, batch: Any, starts_epoch: bool) -> Report | None:
        """The report of an earlier batch of the same loader, if this one may run as routine."""
        loader = self._loaders.get((stage, index))
        return loader.routine.report_for(batch) if loader and loader is self._running and not starts_epoch else None

    def begin(self, step: Step, routine: Report | None) -> BatchRun:
        """Start on a batch. The caller must `finish` or `close` it."""
        loader = self._running = self._loader(step)
        return BatchRun(step, loader, self.settings, self.notices, self._note, routine)

    def _note(self, report: Report) -> None:
        self.retries += sum(rejection.cause is Cause.OUT_OF_MEMORY for rejection in report.rejected)
        if report.stage == "training":
            self.report = report
        self.publish(report)

    def _loader(self, step: Step) -> LoaderState:
        key = step.source.stage, step.source.loader
        if key not in self._loaders:
            asked = self.settings.slices or SliceSettings()
            self.budget = self.budget or Budget(asked.cap, step.device)
            self._activations = self._activations or Activations(
                step.module, step.device, asked.activations, step.norms
            )
            stopwatch = Stopwatch(self._display)
            loader = LoaderState(step, self.settings, self.budget, self._activations, self.notices, stopwatch)
            if loader.windows and step.trains:
                loader.windows.stored = self.stored_state
            self._loaders[key] = loader
        return self._loaders[key]

    def close(self) -> None:
        """Drop what was cached of the module; end the thread and remove the file of offloading."""
        forget_modules()
        stop_checking()
        stop_timing()
        if self._activations:
            self._activations.close()
        if self.updates:
            self.updates.close()

    def advance(self) -> tuple[bool, torch.Tensor | None]:
        """The update of a windowed run is made. Returns whether its batch is done, and then perhaps its loss."""
        return self._running.windows.advance() if self._running and self._running.windows else (True, None)

    def carried_state(self) -> Mapping[str, Any] | None:
        """The recurrent state that training carries, in plain types."""
        loader = self._loaders.get(("training", 0))
        return loader.windows.pack() if loader and loader.windows else self.stored_state
