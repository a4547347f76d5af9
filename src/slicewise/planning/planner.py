"""Predicts what fits. All the routes of a loader share one planner.

A prediction need not be right. The attempt runs under the meter or against the allocator, and one that fails lowers the
ceiling of its kind of plan. Only an attempt that could not be stopped and undone is rehearsed in a trial first.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from slicewise.batch.cuts import SliceConstraints, balanced
from slicewise.batch.samples import Indices, Samples
from slicewise.batch.trim import Padding
from slicewise.memory.meter import OverBudget
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.memory.units import readable
from slicewise.planning.backoff import Backoff
from slicewise.planning.curves import Curves, Shape, growth
from slicewise.planning.probes import MemoryProbes
from slicewise.planning.profiles import FORWARD, Needs, Profiles
from slicewise.planning.remedies import Remedies
from slicewise.planning.room import Room
from slicewise.planning.speeds import SliceTimes
from slicewise.rejection import Cause, Rejected, Rejection, Restart, repeatable_errors
from slicewise.replay.blocks import is_compiled
from slicewise.replay.savings import Savings, Shortfall
from slicewise.settings import SliceSettings
from slicewise.step.cut import Cut
from slicewise.step.step import Step

# What one more slice costs, in positions of a sequence: a pass over the gradients, and idle lanes on an accelerator.
_SLICE_OVERHEAD = {"cpu": 128}
_ACCELERATOR_OVERHEAD = 2048
_ALWAYS_COPIED = 4 * 2**20  # bytes of batch


@dataclass(frozen=True)
class Fit:
    """Slices and savings that are predicted to fit.

    Attributes:
        cut: The slices.
        savings: What to checkpoint and offload; None if the slices fit without.
        time: The predicted time, where a plain step takes 1.
        overhead: What launching the operations again for each slice adds to that.
        backoff: Learns how the attempt fares.
        size: The size of the attempt, in the unit of `backoff`.
    """

    cut: Cut
    savings: Savings | None = None
    time: float = 1
    backoff: Backoff | None = None
    size: float = 0
    overhead: float = 0

    @property
    def total_time(self) -> float:
        """What plans are compared by."""
        return self.time + self.overhead

    def learn(self, failure: Rejection | None) -> None:
        """The attempt has passed, or failed."""
        if self.backoff and failure is None:
            self.backoff.passed(self.size)
        elif self.backoff and failure and failure.cause is Cause.OUT_OF_MEMORY:
            self.backoff.failed(self.size, by_meter=isinstance(failure.error, OverBudget))


class Planner:
    """Sizes the batches of one loader.

    Attributes:
        settings: What the user asks.
        size: The user's limit on the samples in a slice.
        room: The memory that an attempt may take.
        probes: Measure the step.
        kept: Bytes for each sample that stay until the batch ends, beside its outputs.
        last_time: The predicted time of the last batch that ran; infinite before the first.
        refused: The finest cut of this batch, if even that does not fit.
    """

    def __init__(self, settings: SliceSettings, room: Room, remedies: Remedies) -> None:
        self.size, self.room, self.remedies, self.probes = settings.size, room, remedies, MemoryProbes()
        self.kept, self.last_time = 0.0, math.inf
        self.refused: Cut | None = None
        self.settings, self._multiple_of = settings, settings.multiple_of
        self._is_prepared = self._has_run_out = self._distrusts = False
        self._is_compiled: bool | None = None
        self._cut: tuple[Samples, Cut | Rejection] | None = None  # several rungs ask for the same one
        self.forget()

    def forget(self) -> None:
        """The step's work has changed, so measure anew."""
        self._curves, self._cut = Curves(self.room.device), None
        self._times = SliceTimes(self.room.device)
        self._profiles: dict[bool, Profiles] = defaultdict(partial(Profiles, self.remedies.activations))
        self._backoffs: dict[Hashable, Backoff] = {}
        self._rehearsed: dict[Hashable, list[Shape]] = defaultdict(list)

    def prepare(self, step: Step, samples: Samples) -> None:
        """Comes before the first plan."""
        if self._is_prepared:
            return
        self._is_prepared = True
        count = min(samples.count, SliceConstraints(self._multiple_of, max(2, samples.least)).smallest)
        if self.probes.look_first(step, samples, count, self.room.limit if self.room.is_strict else math.inf):
            self.room.recount()  # lazy layers have weights now
            self.update_room(step)

    def begin_batch(self) -> None:
        """A new batch has come."""
        self._distrusts = False
        for backoff in self._backoffs.values():
            backoff.count_batch()

    def end_batch(self) -> None:
        """Let go of the batch, and of what was measured on one that the step has skipped."""
        if self.probes.skips.end_batch():
            self.forget()
        self.refused = self._cut = None

    def update_room(self, step: Step) -> None:
        """Find the room for the next attempt. Without a reason to measure, it is enough to try and to shrink."""
        automatic = self.size is None and (self.room.is_strict or self._has_run_out)
        if self.room.update(step, measure=automatic or self.room.cap is not None or self.cannot_retry(step)):
            self.forget()
        self.refused = self._cut = None

    def ran_short(self, samples: Samples, failure: Rejection) -> None:
        """An attempt has run out of memory, or the whole batch has been stopped at the cap."""
        self.room.refresh()
        self._has_run_out = True
        if failure.cause is Cause.TOO_LARGE:
            self._curves.stopped(samples, self.room.limit)

    def give_up_reserve(self) -> bool:
        """Leave less room for a CPU's libraries. False if none was left for them."""
        if not self.room.give_up_reserve():
            return False
        self._backoffs, self._cut = {}, None  # measurements hold in any room, but failures do not
        return True

    def distrust_predictions(self) -> bool:
        """Before a refusal: trust no earlier batch, and unless a cap binds, no prediction. False the second time."""
        for backoff in self._backoffs.values():
            backoff.forget_earlier_batches()
        distrusted, self._distrusts = self._distrusts, True
        if not distrusted and self.room.device.type != "cpu":  # its allocator counts what old cycles hold
            release(self.room.device, thorough=True)
        return not distrusted

    def backoff(self, kind: Hashable, **options: Any) -> Backoff:
        """What failures have shown of one kind of plan."""
        return self._backoffs.setdefault(kind, Backoff(**options))

    def copies(self, samples: Samples) -> bool:
        """Whether to copy a batch before the step gets all of it: if steps edit theirs, or if that costs little."""
        return self.probes.edits_batch or samples.nbytes <= min(_ALWAYS_COPIED, self.room.total / 256)

    def cannot_retry(self, step: Step) -> bool:
        """Whether running out of memory could not be made good, since the step updates weights or communicates."""
        return step.mode == "manual" or self.probes.communicates

    def is_compiled(self, step: Step) -> bool:
        """Whether the step, or any submodule, is compiled."""
        if self._is_compiled is None:
            self._is_compiled = step.function.is_compiled or any(map(is_compiled, step.module.modules()))
        return self._is_compiled

    def cannot_meter(self, step: Step) -> bool:
        """Whether the meter must not stop a real attempt. It cannot see inside compiled code."""
        return self.is_compiled(step) or step.sharded or self.cannot_retry(step)

    def constraints(self, step: Step, samples: Samples) -> SliceConstraints:
        """What batch norm, `multiple_of`, the shortest of several loaders and the kernels allow."""
        if not step.norms.any_active():
            return SliceConstraints(self._multiple_of, max(samples.least, self._curves.least), self._multiple_of)
        unit = math.lcm(step.norms.ghost or 1, self._multiple_of)
        return SliceConstraints(unit, max(2, samples.least), self._multiple_of)

    # Slices

    def limit(self, step: Step, samples: Samples) -> int:
        """The most samples in a slice. Less than the smallest slice means that even that is predicted not to fit."""
        constraints = self.constraints(step, samples)
        return self._limit(step, samples, min(samples.count, max(self.size or samples.count, constraints.smallest)))

    def whole(self, step: Step, samples: Samples) -> Fit | Rejection:
        """All samples at once, as they are. A step that fails on parts of its batch is simply tried."""
        cut = self._plain_cut(step, samples)
        is_broken = isinstance(cut, Rejection) and cut.cause is Cause.STEP_ERROR
        has_failed = self._curves.was_stopped(samples, self.room.limit)
        if is_broken and not (has_failed or self.backoff("slices").rules_out(work(samples, samples.count))):
            cut = self.uncut(step, samples)
        if isinstance(cut, Cut) and cut.is_whole:
            return self._confirmed(step, self.plain(cut), always=is_broken)
        return Rejection(Cause.TOO_LARGE, "the whole batch does not fit")

    def slices(self, step: Step, samples: Samples, even_one: bool = False) -> Fit | Rejection | None:
        """Slices that fit as they are, or else the smallest, with savings. None for one slice, unless `even_one`."""
        cut = self._plain_cut(step, samples)
        if isinstance(cut, Cut):
            return None if cut.is_whole and not even_one else self._confirmed(step, self.plain(cut), always=False)
        finest = self.refused
        if finest is None or not self.remedies.can_save(step) or (finest.is_whole and not even_one):
            return cut
        fit = self._with_savings(step, finest, gradients=0)
        # The smallest slices leave a device idle, so routes that run the forward pass twice come first.
        overhead = self.overhead(samples, len(finest.slices))
        return replace(fit, time=fit.time + FORWARD, overhead=overhead) if isinstance(fit, Fit) else fit

    def trimmed(self, step: Step, samples: Samples, padding: Padding) -> Fit | Rejection:
        """Slices that are sorted by length, and fit without their padding."""
        cut = self._fitting_cut(step, samples, padding)
        return self._confirmed(step, self.plain(cut), always=False) if isinstance(cut, Cut) else cut

    def uncut(self, step: Step, samples: Samples) -> Cut:
        """One slice of all the samples."""
        return replace(Cut.whole(samples), constraints=self.constraints(step, samples))

    def plain(self, cut: Cut) -> Fit:
        """A cut that runs without savings."""
        overhead = self.overhead(cut.samples, len(cut.slices))
        return Fit(cut, backoff=self.backoff("slices"), size=work(*cut.heaviest()), overhead=overhead)

    def overhead(self, samples: Samples, slices: float) -> float:
        """The time that running so many slices adds, where a plain step takes 1."""
        return self._times.overhead(work(samples, samples.count), slices)

    def has_slow_slices(self, step: Step, samples: Samples) -> bool:
        """Whether the slices that fit are so many that running the forward pass twice would clearly be quicker."""
        cut = self._plain_cut(step, samples)
        return isinstance(cut, Cut) and self.overhead(samples, len(cut.slices)) > 1.5 * FORWARD

    def _plain_cut(self, step: Step, samples: Samples) -> Cut | Rejection:
        if self._cut is None or self._cut[0] is not samples:
            self._cut = samples, self._fitting_cut(step, samples, None)
        return self._cut[1]

    def _fitting_cut(self, step: Step, samples: Samples, padding: Padding | None) -> Cut | Rejection:
        longest = padding.take(range(samples.count)) if padding else samples
        limit, constraints = self.limit(step, longest), self.constraints(step, samples)
        if padding is None or constraints.smallest > 1:
            slices = balanced(samples.count, limit, constraints, samples.load)
            cut = Cut(samples, slices, limit, constraints, padding, [longest] * len(slices))
        else:
            cut = self._cut_by_length(step, samples, constraints, padding)
        if self._curves.broken and self.room.bytes is not None:
            return self._curves.broken
        ignores_forecast = self._distrusts and self.room.total != self.room.cap
        if self.backoff("slices").rules_out(work(*cut.heaviest())) or not (ignores_forecast or self._fits(step, cut)):
            self.refused = cut
            return Rejection(Cause.TOO_LARGE, f"a slice of {max(cut.sizes)} does not fit")
        return replace(cut, limit=max(cut.limit, constraints.smallest))

    def _fits(self, step: Step, cut: Cut) -> bool:
        if cut.limit < min(cut.constraints.smallest, cut.samples.count):
            return False
        if self.room.bytes is None or cut.padding or max(cut.sizes) <= cut.limit:
            return True
        # The remainder has joined the last group, which makes that slice larger than the limit.
        return self._limit(step, cut.samples, max(cut.sizes)) >= max(cut.sizes)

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

    def _limit(self, step: Step, samples: Samples, most: int) -> int:
        backoff = self.backoff("slices")
        while True:  # a probe may show larger outputs or groups of samples, which changes the question
            constraints, output = self.constraints(step, samples), self.probes.output
            smallest = min(constraints.smallest, samples.count)
            allowed = max(smallest, int(min(most, backoff.ceiling / work(samples, 1) + 1e-6)))
            if self.room.bytes is None or backoff.rules_out(work(samples, smallest)):
                return allowed
            # Outputs wait for the end of the batch, and joining them makes a second copy.
            room = self.room.bytes - 2 * output * samples.count
            try:
                limit = self._curves.limit(
                    samples, constraints, allowed, room, partial(self._trace, step, samples, room)
                )
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                limit = None
            if limit is None:
                release(step.device)
            elif self._multiple_of == 1 < self._curves.group and samples.count % self._curves.group == 0:
                self._multiple_of = self._curves.group  # as in `view(-1, 4)`; the proof shows whether groups mix
                self._curves = Curves(step.device)
            elif not (limit < samples.count and self.room.reserve_for_sums()) and self.probes.output <= 1.1 * output:
                return limit

    def _trace(self, step: Step, samples: Samples, room: float, count: int) -> list[float]:
        try:
            timing = self._times.measuring(work(samples, samples.load(range(count))))
            return self.probes.trace(step, samples, room, self.kept, count, timing)
        except Exception as error:
            if is_out_of_memory(error) and not isinstance(error, OverBudget):
                self.backoff("slices").failed(work(samples, count), by_meter=False)
            raise

    # Savings

    def checkpointed(self, step: Step, samples: Samples) -> Fit | Rejection:
        """All samples at once, with savings. Gradients come as activations go, so the two share their room."""
        self.room.measured(step)
        step.gradients.free_stale()
        return self._with_savings(step, self.uncut(step, samples), self.room.shared_with_gradients(step))

    def needs(self, step: Step, samples: Samples, limit: float, gradients: int) -> Needs:
        """What some samples would need under each remedy."""
        probe = partial(self.probes.measure, step, samples, gradients=gradients > 0)
        return self._profiles[gradients > 0].needs(probe, limit, gradients)

    def _with_savings(self, step: Step, cut: Cut, gradients: int) -> Fit | Rejection:
        room, samples = self.room.measured(step), _heaviest(cut)
        backoff, profiling = self.backoff(("savings", cut.is_whole)), self.backoff(("profile", cut.is_whole))
        if profiling.rules_out(work(samples, samples.count)):
            return Rejection(Cause.TOO_LARGE, "memory runs out even if no activations are saved")
        probe = partial(self.probes.measure, step, samples, gradients=gradients > 0)
        try:
            size = samples.shape, samples.count
            found = self._profiles[gradients > 0].choose(size, room + gradients, backoff.ceiling, probe)
        except Exception as error:
            if is_out_of_memory(error):
                profiling.failed(work(samples, samples.count), by_meter=False)
            raise
        if not isinstance(found, Shortfall):
            if backoff.rules_out(found.peak):
                return Rejection(Cause.TOO_LARGE, "even the most that can be saved is not enough")
            return self._confirmed(step, Fit(cut, found.savings, found.time, backoff, found.peak), True, gradients)
        if room <= 0:
            return Rejection(Cause.TOO_LARGE, "the budget leaves nothing for activations")
        where = f", the largest part in `{found.largest}`" if found.largest else ""
        needed = readable(found.needed - gradients)
        return Rejection(Cause.TOO_LARGE, f"activations would still need at least {needed}{where}")

    # Rehearsals

    def rehearse(
        self,
        step: Step,
        fit: Fit,
        learn: Callable[[Rejection], None],
        gradients: int,
        around: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """Run an attempt's largest slice in a trial, if the real one could not be stopped and none as large has run.

        Raises:
            Restart: It does not fit, and `learn` has been told.
        """
        if not self.cannot_retry(step) and not (self.room.is_strict and self.cannot_meter(step)):
            return
        samples, passed = _heaviest(fit.cut), self._rehearsed[fit.backoff, fit.savings]
        shape = (samples.count, fit.size, *samples.bulk)
        if any(growth(shape, earlier)[1] <= 1 for earlier in passed):
            return
        limit = self.room.measured(step) + gradients + self.room.tolerance

        def run() -> None:
            with self.remedies.applied(fit.savings):
                self.probes.measure(step, samples, around(), limit, gradients=gradients > 0)

        try:
            repeatable_errors(run)
        except Rejected:  # the step's own error, which a real run shows again
            pass
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            learn(Rejection(Cause.OUT_OF_MEMORY, "memory ran out", error=error))
            raise Restart("memory ran out in a trial") from None
        passed.append(shape)

    def _confirmed(self, step: Step, fit: Fit, always: bool, gradients: int = 0) -> Fit:
        """A prediction from a curve is trusted, unless a failure would be final."""
        if always or self.cannot_retry(step):
            self.rehearse(step, fit, fit.learn, gradients)
        return fit


def work(samples: Samples, load: float) -> float:
    """The size of a slice of so many samples, in a unit that compares across shapes."""
    return load * max(1, sum(samples.shape))


def _heaviest(cut: Cut) -> Samples:
    """The largest slice, as a batch of its own."""
    samples = cut.samples
    if cut.padding:
        return cut.padding.take(max(cut.slices, key=lambda indices: len(indices) * cut.length(indices)))
    return samples.subset(max(cut.slices, key=samples.load)) if len(cut.slices) > 1 else samples
