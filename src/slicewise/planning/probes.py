"""Runs the step on some samples, in a trial, for the memory that it takes."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from slicewise.batch import tree
from slicewise.batch.one_piece import known_count
from slicewise.batch.samples import Samples
from slicewise.memory.failures import users_code
from slicewise.memory.holdings import size_of
from slicewise.memory.meter import Meter
from slicewise.memory.oom import is_out_of_memory
from slicewise.planning.skips import Skips
from slicewise.rejection import Rejected, repeatable_errors
from slicewise.state import graph
from slicewise.state.gradients import consumed
from slicewise.state.randomness import RandomState
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import no_autocast
from slicewise.step.result import is_differentiable
from slicewise.step.step import Step


class MemoryProbes:
    """The probes of one loader's step, and what they have seen it do.

    Attributes:
        edits_batch: It edits its batch in place.
        communicates: It calls a collective.
        output: The bytes that it returns for each sample.
        skips: The batches on which it returns early.
    """

    def __init__(self) -> None:
        self.edits_batch = self.communicates = False
        self.output, self.skips = 0.0, Skips()

    def look_first(self, step: Step, samples: Samples, count: int, limit: float) -> bool:
        """Let lazy layers initialise, and see what the step writes and if it communicates. False if needless."""
        lazy = any(map(nn.parameter.is_lazy, (*step.module.parameters(), *step.module.buffers())))
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not (lazy or distributed or (step.trains and step.snapshot().partial)):
            return False

        def call() -> None:
            with step.trial(samples) as running, step.norms.silent(known_count(samples, count)):
                try:
                    with Meter(step.device, limit) if limit < math.inf else nullcontext():
                        step.call_on_part(step.part(samples, range(count)))
                finally:
                    self.communicates |= running.collectives.count > 0
                    if lazy:  # keep the generators' state from after lazy initialisation
                        running.generators = RandomState(step.device)

        try:
            repeatable_errors(call)
        except Exception as error:  # the routes will meet these again
            if not (isinstance(error, Rejected) or is_out_of_memory(error)):
                raise
        return True

    def measure(
        self,
        step: Step,
        samples: Samples,
        around: AbstractContextManager[Any],
        limit: float,
        count: int | None = None,
        gradients: bool = False,
    ) -> Meter:
        """Run forward and backward on the first samples, or on all, in a trial and under a meter.

        Each gradient is dropped at once, as it is when a slice adds to earlier ones, unless `gradients` are to count.
        """
        count = count or samples.count
        with (
            step.trial(samples) as running,
            step.norms.silent(known_count(samples, count)),
            consumed(step.gradients.leaves, lambda *_: None) if step.learns and not gradients else nullcontext(),
            Meter(step.device, limit) as meter,
        ):
            part = step.part(samples, range(count))
            before, since = Snapshot(None, part, strict=True), graph.now()
            with around:
                result = step.call_on_part(part)
                self.edits_batch = self.edits_batch or bool(before.changed())
                returned = step.transfer.retrieve(result.output, wait=True)
                if count > 1:
                    self.output = max(self.output, size_of(tree.tensors(returned, True), step.device) / count)
                if step.learns and is_differentiable(result.loss):
                    older_graph = graph.survey([result.loss.grad_fn], since).foreign  # must not be freed
                    with no_autocast(step.device), users_code():
                        result.loss.backward(retain_graph=older_graph)
            self.communicates |= running.collectives.count > 0
        self.skips.note(meter)
        return meter

    def trace(
        self, step: Step, samples: Samples, limit: float, kept: float, count: int, around: AbstractContextManager[Any]
    ) -> list[float]:
        """What a slice of the first samples holds during each operation, if `kept` bytes of each one stay."""
        meter = self.measure(step, samples, around, limit, count)
        taken, waiting = samples.take(range(count)), kept * count
        if step.transfer.ahead:
            waiting += step.transfer.ahead * sum(t.nbytes for t in tree.tensors(taken, True) if not t.is_sparse)
        if step.device.type == "cpu":  # the meter sees tensors alone
            arrays = (leaf.nbytes for _, leaf in tree.leaves(taken) if isinstance(leaf, np.ndarray))
            waiting += (1 + step.transfer.ahead) * sum(arrays)
        return [held + waiting for held in meter.trace]
