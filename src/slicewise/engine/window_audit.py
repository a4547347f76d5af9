"""Finds out how a step's batches can be cut in time. Windows change no forward value, so one must equal two."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from slicewise.batch.join import Joiner
from slicewise.batch.samples import copied
from slicewise.batch.timeline import Timeline, Treatment, Window
from slicewise.batch.tree import Path
from slicewise.engine.audit import Audit, Findings, Run
from slicewise.engine.auditor import audit_trial
from slicewise.engine.job import Job, Result
from slicewise.engine.observation import Observation, observe
from slicewise.engine.reader import Reader
from slicewise.engine.record import Plan, Unsliceable
from slicewise.engine.settings import WindowSettings
from slicewise.engine.window_parts import Walk
from slicewise.errors import SlicingError
from slicewise.layers.recurrent import Carrier, Hiddens, State
from slicewise.loss.compare import tolerance
from slicewise.memory.oom import is_out_of_memory
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import Trial


@dataclass
class WindowAudit:
    """Tries treatments on a few samples and at most one window's worth of steps.

    Attributes:
        job: The batch's job.
        timeline: The batch.
        settings: What the user asked.
        carrier: Carries the state.
        reader: Reads the loss.
        rows: How many samples to use; two at least, so that lengths can differ.
        time_major: Time comes before the samples.
        example: A state that the step has produced.
    """

    job: Job
    timeline: Timeline
    settings: WindowSettings
    carrier: Carrier
    reader: Reader
    rows: int
    time_major: bool
    example: Any = None

    def search(self, known: tuple[Treatment, Plan] | None) -> tuple[Treatment, Plan, Findings]:
        """The first treatment under which windows give what one call gives, trying the `known` one first.

        Raises:
            Unsliceable: There is none. If the step fails even uncut, that error is the cause.
        """
        objections: list[tuple[str, BaseException | None]] = []
        for autocast in (False, True)[: 1 + torch.is_autocast_enabled(self.job.device.type)]:
            objections = []
            for treatment, plan in [*([known] if known else []), *((found, Plan()) for found in self._treatments())]:
                with audit_trial(self.job, autocast) as running, self.job.norms.fixed():
                    try:
                        return treatment, plan, self._try(running, treatment, plan)
                    except Unsliceable as objection:
                        objections.append((str(objection), objection.__cause__))
                    except SlicingError:
                        raise
                    except Exception as error:
                        if is_out_of_memory(error):
                            raise
                        objections.append((f"the step fails on a window ({type(error).__name__}: {error})", None))
            if objections[-1][1] is None:
                break
        raise Unsliceable(objections[-1][0]) from objections[-1][1]

    def _treatments(self) -> Iterator[Treatment]:
        ends = {None: (True, False), "last": (True,), "every": (False,)}[
            self.settings.loss if self.job.trains else None
        ]
        packed = self.timeline.is_packed()
        for source in [*self.timeline.sources(), *([] if packed else [None])]:
            for last in ends:
                for drop in (True,) if packed else (False,) if last or source is None else (False, True):
                    yield Treatment(last, source, drop)

    def _short(self, treatment: Treatment, ragged: bool = True) -> tuple[Timeline, int]:
        """A condensed batch, and the steps that make two windows of it.

        What may be lengths is made to fit it even if the treatment leaves that leaf alone: lengths beyond the
        end would hide that the step uses them. Values stay in their range, in case they are classes.
        """
        overlap, count = self.settings.overlap, self.timeline.samples.count
        size = min(self.timeline.length, max(self.settings.steps, 2) + overlap)
        steps = min(math.ceil(0.6 * (size - overlap)), size - overlap - 1)
        rows = np.linspace(0, count - 1, self.rows).round().astype(int).tolist()
        source = next(iter(self.timeline.sources()), None) if treatment.lengths is None else treatment.lengths
        lengths = self.timeline.lengths(source)
        if lengths is not None:
            spread = np.linspace(size, overlap + (steps + 1) // 2 if ragged else size, len(rows)).round().astype(int)
            lengths = np.minimum(spread, lengths.max()) if treatment.lengths is None else spread
        return self.timeline.condensed(rows, size, source, lengths), steps

    def _try(self, running: Trial, treatment: Treatment, plan: Plan) -> Findings:
        source, bound = treatment.lengths, tolerance(self.job.module, self.job.device)
        short, steps = self._short(treatment)
        rows = range(short.samples.count)
        try:
            whole = self._observe(running, short, [Window(rows, 0, short.length)], None)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, SlicingError):
                raise
            raise Unsliceable(f"the step fails on {short.length} steps ({type(error).__name__}: {error})") from error
        if source is not None and not short.is_packed():
            even = self._observe(
                running, self._short(treatment, ragged=False)[0], [Window(rows, 0, short.length)], None
            )
            if whole.equals(even, 1e-9):
                raise Unsliceable("the step does not use the lengths")
        if isinstance(self.carrier, Hiddens):
            self._learn_axes(running, short, source, self.carrier)
        windows = short.windows(rows, steps, self.settings.overlap, treatment)
        if treatment.last:
            if not whole.equals(self._observe(running, short, windows, source), bound):
                raise Unsliceable("the last window does not give the loss of the whole sequence")
            return Findings()
        return self._every(running, short, windows, source, plan)

    def _every(
        self, running: Trial, short: Timeline, windows: list[Window], source: Path | None, plan: Plan
    ) -> Findings:
        rows = range(short.samples.count)
        walk = self._walk(len(rows))

        def call(window: Window, first: bool, source: Path | None) -> tuple[Result, float | None]:
            walk.state = State.empty(len(rows)) if first else walk.state
            part = self._part(short, window, source)
            denominator = self.reader.denominator(part, len(window.rows) * window.size)
            return walk.call(window, part), denominator

        parts = [Run(w.size - self.settings.overlap, partial(call, w, w is windows[0], source)) for w in windows]
        whole = Run(short.length - self.settings.overlap, partial(call, Window(rows, 0, short.length), True, None))
        appended = Snapshot(self.job.module)
        findings = Audit(self.job, running, plan, self.reader).compare(
            whole, parts, Joiner([part.count for part in parts], stands_for_all=-1)
        )
        if findings.value_differs:
            raise Unsliceable("the windows do not add up to the loss of the whole sequence")
        if findings.diverged:
            raise Unsliceable(f"the step changes `{(findings.changed or ['its state'])[0]}` in each call")
        if not self.job.trains and (
            findings.tensors or appended.appended() or (findings.numbers and not findings.merged)
        ):
            raise Unsliceable("what the step logs, keeps or returns cannot be joined from windows")
        return findings

    def _walk(self, count: int) -> Walk:
        return Walk(self.job, self.carrier, range(count), State.empty(count), self.time_major)

    def _part(self, short: Timeline, window: Window, source: Path | None) -> Any:
        whole = window.size == short.length and len(window.rows) == short.samples.count
        return self.job.feeder.send(copied(short.samples.batch if whole else short.take(window, source).batch))

    def _observe(self, running: Trial, short: Timeline, windows: list[Window], source: Path | None) -> Observation:
        """All that the last of some windows gives, with the gradient flowing through the state."""
        walk = self._walk(short.samples.count)
        for window in windows[:-1]:
            walk.call(window, self._part(short, window, source))
            running.generators.restore()
        seen = observe(self.job, running, partial(walk.call, windows[-1], self._part(short, windows[-1], source)))
        self.example = walk.state.detached().nest
        return seen

    def _learn_axes(self, running: Trial, short: Timeline, source: Path | None, carrier: Hiddens) -> None:
        rows, lengths = [*range(short.samples.count), 0], short.lengths(source)
        walk = self._walk(len(rows))
        window = Window(sorted(rows), 0, short.length, None if lengths is None else lengths[sorted(rows)])
        with torch.no_grad():
            walk.call(window, self._part(short, window, source))
        carrier.learn(self.example, walk.state.nest)
        running.rewind()


def refusal(job: Job, objection: Unsliceable) -> SlicingError:
    """Say why windows would change the result, naming the layers that commonly look across time."""
    suspects = [
        f"`{name}` ({'bidirectional ' * bool(getattr(layer, 'bidirectional', False))}{type(layer).__name__})"
        for name, layer in job.module.named_modules()
        if getattr(layer, "bidirectional", False)
        or isinstance(layer, nn.MultiheadAttention | nn.modules.conv._ConvNd)
        or "Attention" in type(layer).__name__
    ]
    return SlicingError(
        f"Windows would change this step's result: {objection}. Something looks across time without carried state: "
        "attention, a convolution, pooling or a shift over time, or a recurrent layer that is called for two "
        f"sequences{'; here perhaps ' + ', '.join(suspects[:3]) if suspects else ''}. Carry what it needs through a "
        '`hiddens` argument of the step, returned as `{"loss": ..., "hiddens": ...}`. A step that shifts its own '
        "targets needs `overlap=1`. Check `time_dim` too."
    )
