"""Finds the slices that fit. All the routes of a loader share one sizer."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from slicewise.batch import tree
from slicewise.batch.cuts import SliceConstraints, balanced
from slicewise.batch.one_piece import known_count
from slicewise.batch.samples import Indices, Samples
from slicewise.batch.trim import Padding
from slicewise.memory.failures import users_code
from slicewise.memory.holdings import size_of
from slicewise.memory.meter import Meter
from slicewise.memory.oom import is_out_of_memory
from slicewise.memory.sizer import Sizer, SizeRequest
from slicewise.rejection import Cause, Rejected, Rejection, repeatable_errors
from slicewise.replay.savings import Savings
from slicewise.routes.base import Plan
from slicewise.routes.remedies import Remedies, Saving
from slicewise.routes.room import Room
from slicewise.settings import SliceSettings
from slicewise.state import graph
from slicewise.state.gradients import consumed
from slicewise.state.randomness import RandomState
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import no_autocast
from slicewise.step.cut import Cut
from slicewise.step.result import StepResult, is_differentiable
from slicewise.step.step import Step

# What one more slice costs, in positions of a sequence: a pass over the gradients, and idle lanes on an accelerator.
_SLICE_OVERHEAD = {"cpu": 128}
_ACCELERATOR_OVERHEAD = 2048
_ALWAYS_COPIED = 4 * 2**20  # bytes of batch


class SliceSizer:
    """Cuts the batches of one loader.

    Attributes:
        size: The user's limit on the samples in a slice.
        room: The memory that a slice may take.
        sizer: Predicts the memory of the whole step on a slice.
        edits_batch: The step has been seen to edit its batch in place.
        communicates: It has been seen to call a collective.
        kept: Bytes for each sample that stay until the batch ends, beside its outputs.
        refused: The finest cut of this batch, if even that does not fit.
    """

    def __init__(self, settings: SliceSettings, room: Room, remedies: Remedies) -> None:
        self.size, self.room, self.sizer = settings.size, room, Sizer(room.budget.device)
        self.edits_batch = self.communicates = False
        self.kept = 0.0
        self.refused: Cut | None = None
        self._multiple_of, self._remedies = settings.multiple_of, remedies
        self._prepared = False
        self._output = 0.0  # bytes for each sample
        self._cut: tuple[Samples, Cut | Rejection] | None = None  # several rungs ask for the same one

    def prepare(self, step: Step, samples: Samples) -> None:
        """Before the first plan: let lazy layers initialise, and see what the step writes and if it communicates."""
        if self._prepared:
            return
        self._prepared = True
        lazy = any(map(nn.parameter.is_lazy, (*step.module.parameters(), *step.module.buffers())))
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not (lazy or distributed or (step.trains and step.snapshot().partial)):
            return
        count = min(samples.count, SliceConstraints(self._multiple_of, max(2, samples.least)).smallest)

        def call() -> None:
            with step.trial(samples) as running, step.norms.silent(known_count(samples, count)):
                try:
                    with Meter(step.device, self.room.limit) if self.room.budget.strict else nullcontext():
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
        self.room.held = None  # lazy layers have weights now
        self.look(step)

    def begin(self) -> None:
        """A new batch has come."""
        self.room.insists = False
        self.sizer.backoff.count_batch()

    def copies(self, samples: Samples) -> bool:
        """Whether to copy a batch before the step gets all of it: if steps edit theirs, or if that costs little."""
        return self.edits_batch or samples.nbytes <= min(_ALWAYS_COPIED, self.room.budget.total / 256)

    def must_confirm(self, step: Step) -> bool:
        """Whether a size must have run in a trial first, since running out of memory could not be made good."""
        return step.mode == "manual" or self.communicates

    def look(self, step: Step) -> None:
        """Find the room for the next attempt. Without a reason to measure, it is enough to try and to shrink."""
        budget = self.room.budget
        automatic = self.size is None and (budget.strict or self.sizer.backoff.failures > 0)
        self.room.update(step, measure=automatic or budget.cap is not None or self.must_confirm(step))
        self.refused = self._cut = None

    def forget(self) -> None:
        """Measure anew, and count anew what is held."""
        self.sizer.forget()
        self.room.held = None

    def end(self) -> None:
        """Let go of the batch."""
        self.refused = self._cut = None

    def constraints(self, step: Step, samples: Samples) -> SliceConstraints:
        """What batch norm, `multiple_of`, the shortest of several loaders and the kernels allow."""
        if not step.norms.any_active():
            return SliceConstraints(self._multiple_of, max(samples.least, self.sizer.least), self._multiple_of)
        unit = math.lcm(step.norms.ghost or 1, self._multiple_of)
        return SliceConstraints(unit, max(2, samples.least), self._multiple_of)

    def cut(self, step: Step, samples: Samples, padding: Padding | None = None) -> Cut | Rejection:
        """Slices that fit as they are; sorted by length, if there is `padding` to drop."""
        if padding is not None:
            return self._fitting_cut(step, samples, padding)
        if self._cut is None or self._cut[0] is not samples:
            self._cut = samples, self._fitting_cut(step, samples, None)
        return self._cut[1]

    def cut_with_savings(self, step: Step, samples: Samples, level: Saving) -> tuple[Cut, Savings | None] | Rejection:
        """Slices that fit as they are, or else the smallest slices, with the savings that those need."""
        cut = self.cut(step, samples)
        if isinstance(cut, Cut):
            return cut, None
        finest = self.refused
        if finest is None or not step.trains or not self._remedies.offers(level):
            return cut
        heaviest = samples.subset(max(finest.slices, key=samples.load)) if len(finest.slices) > 1 else samples
        probe = partial(self.measure, step, heaviest)
        savings = self._remedies.fewest("slices", level, heaviest, probe, self.room.measured(step))
        return savings if isinstance(savings, Rejection) else (finest, savings)

    def update(self, plan: Plan, failure: Rejection | None) -> None:
        """Learn from a run of slices from `cut_with_savings`."""
        if plan.savings is not None:
            self._remedies.update("slices", plan.options.saving, failure)
        elif failure is None:
            self.sizer.passed(*plan.cut.heaviest())
        elif failure.cause is Cause.OUT_OF_MEMORY:
            self.sizer.failed(*plan.cut.heaviest())

    def has_grown(self, step: Step, samples: Samples) -> bool:
        """Whether the step needs clearly more memory than when it was measured."""
        return self.room.bytes is not None and self.sizer.has_grown(self.request(step, samples))

    def request(self, step: Step, samples: Samples) -> SizeRequest:
        """The question of how many of these samples fit at once."""
        constraints = self.constraints(step, samples)
        # Outputs wait for the end of the batch, and joining them makes a second copy.
        left = None if self.room.bytes is None else self.room.bytes - 2 * self._output * samples.count
        return SizeRequest(
            samples,
            most=min(samples.count, max(self.size or samples.count, constraints.smallest)),
            smallest=min(constraints.smallest, samples.count),
            room=left,
            probe=partial(self.probe, step, samples, limit=math.inf if left is None else left),
            confirm=self.must_confirm(step),
            unit=constraints.multiple_of,
        )

    def probe(self, step: Step, samples: Samples, count: int, limit: float = math.inf) -> list[float]:
        """The memory that a slice of the first samples takes during each operation, beside one set of gradients."""
        meter = self.measure(step, samples, nullcontext(), limit, count)
        taken = samples.take(range(count))
        waiting = self.kept * count
        if step.transfer.ahead:
            waiting += step.transfer.ahead * sum(t.nbytes for t in tree.tensors(taken, True) if not t.is_sparse)
        if step.device.type == "cpu":  # the meter sees tensors alone
            arrays = (leaf.nbytes for _, leaf in tree.leaves(taken) if isinstance(leaf, np.ndarray))
            waiting += (1 + step.transfer.ahead) * sum(arrays)
        return [held + waiting for held in meter.trace]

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
                    self._output = max(self._output, size_of(tree.tensors(returned, True), step.device) / count)
                backward_in_trial(step, result, since)
            self.communicates |= running.collectives.count > 0
        return meter

    def _fitting_cut(self, step: Step, samples: Samples, padding: Padding | None) -> Cut | Rejection:
        longest = padding.take(range(samples.count)) if padding else samples
        limit = self.limit(step, longest)
        constraints = self.constraints(step, samples)
        if padding is None or constraints.smallest > 1:
            slices = balanced(samples.count, limit, constraints, samples.load)
            cut = Cut(samples, slices, limit, constraints, padding, [longest] * len(slices))
        else:
            cut = self._cut_by_length(step, samples, constraints, padding)
        if self.sizer.broken and self.room.bytes is not None:
            return self.sizer.broken
        if self.sizer.keeps_failing(*cut.heaviest()) or not (self.room.insists or self._predicted_to_fit(step, cut)):
            self.refused = cut
            return Rejection(Cause.TOO_LARGE, f"a slice of {max(cut.sizes)} does not fit")
        cut.limit = max(cut.limit, constraints.smallest)
        return cut

    def _predicted_to_fit(self, step: Step, cut: Cut) -> bool:
        if cut.limit < min(cut.constraints.smallest, cut.samples.count):
            return False
        if self.room.bytes is None or cut.padding or max(cut.sizes) <= cut.limit:
            return True
        # The remainder has joined the last group, which makes that slice larger than the limit.
        return self.sizer.limit(replace(self.request(step, cut.samples), most=max(cut.sizes))) >= max(cut.sizes)

    def _cut_by_length(self, step: Step, samples: Samples, constraints: SliceConstraints, padding: Padding) -> Cut:
        order = padding.longest_first()
        overhead = _SLICE_OVERHEAD.get(step.device.type, _ACCELERATOR_OVERHEAD)
        slices: list[Indices] = []
        shapes, limits = [], []
        for run in [range(len(order))] if self.size else padding.runs(order, overhead):
            rest = order[run.start : run.stop]
            while rest:
                shapes.append(padding.take(rest))
                limits.append(self.limit(step, shapes[-1]))
                count = len(balanced(len(rest), limits[-1])[0])
                slices.append(rest[:count])
                rest = rest[count:]
        return Cut(samples, slices if len(slices) > 1 else [range(len(order))], limits[0], constraints, padding, shapes)

    def limit(self, step: Step, samples: Samples) -> int:
        """The most samples in a slice."""
        while True:  # a probe may show larger outputs or a collective, which changes the question
            output, request = self._output, self.request(step, samples)
            limit = self.sizer.limit(request)
            if self._multiple_of == 1 < self.sizer.group and samples.count % self.sizer.group == 0:
                self._multiple_of = self.sizer.group  # as in `view(-1, 4)`; the proof shows whether groups mix
                self.sizer.forget()
                continue
            if limit < samples.count and self.room.reserve_for_sums():
                continue
            if self._output <= 1.1 * output and request.confirm == self.must_confirm(step):
                return limit


def backward_in_trial(step: Step, result: StepResult, since: int) -> None:
    """Run backward, without freeing a graph that was made before the step."""
    if step.learns and is_differentiable(result.loss):
        foreign = graph.survey([result.loss.grad_fn], since).foreign
        with no_autocast(step.device), users_code():
            result.loss.backward(retain_graph=foreign)
