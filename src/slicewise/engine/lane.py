"""Runs the batches of one loader in one stage: chooses a route, and tries again for as long as memory runs out."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn

from slicewise.batch import tree
from slicewise.batch.cuts import Grain
from slicewise.batch.layout import Layout
from slicewise.batch.samples import Samples, copied
from slicewise.batch.trim import Padding
from slicewise.engine import messages
from slicewise.engine.auditor import Auditor, is_due
from slicewise.engine.cut import Cut, Cutter
from slicewise.engine.guarded import GuardedSlices, Turn
from slicewise.engine.job import Job, Outcome, Undo
from slicewise.engine.once import run_once
from slicewise.engine.reader import Reader
from slicewise.engine.recompute import Recompute
from slicewise.engine.record import Unsliceable
from slicewise.engine.settings import SliceSettings
from slicewise.engine.trimming import trimming_is_harmless
from slicewise.errors import Notices, SlicingError
from slicewise.layers.submodules import Restart, Slicing, Submodules
from slicewise.memory.budget import Budget
from slicewise.memory.holdings import size_of
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.state.randomness import RandomState

_ALWAYS_COPIED = 4 * 2**20  # bytes of batch


@dataclass
class Attempt:
    """What is being tried, so that a failure can be laid at the right door."""

    cut: Cut | None = None
    slicing: Slicing | None = None
    outputs_too_large: Slicing | None = None
    second_chance: bool = True
    failures: int = 0


Route = Callable[[Turn, Samples, Attempt], Outcome]


class Lane:
    """The sizes, audits and routes of one loader.

    Attributes:
        cutter: Cuts its batches.
        slices: The route of weighted slices.
    """

    def __init__(self, settings: SliceSettings, budget: Budget, submodules: Submodules, notices: Notices) -> None:
        self.settings, self.budget, self.notices = settings, budget, notices
        self.layout, self.reader = Layout(settings.batch_dim), Reader(settings.reduction)
        self.cutter = Cutter(settings.size, budget.device)
        self.slices = GuardedSlices(self.reader, Auditor(self.reader, self.cutter, submodules), notices)
        self._recompute = Recompute(settings.size, self.cutter, submodules, budget.device)
        self._submodules = submodules
        self._prepared = False
        self._trims: bool | None = None
        self._trimmed = 0
        self._gradient_set = 0

    def run(self, job: Job) -> Outcome:
        """Run one batch."""
        self.layout.axes.check(job.batch)
        try:
            samples = self.layout.read(job.batch, job.loaders, job.hint)
        except SlicingError as refusal:
            if self.settings.size or self.settings.cap:
                raise
            return self._uncut(job, refusal)
        return self.retry(job, samples, self._route) if samples.count else run_once(job, None)

    def retry(self, job: Job, samples: Samples, route: Route, sized: Job | None = None) -> Outcome:
        """Take a route, in smaller slices for as long as memory runs out. `sized` is the job that samples are of."""
        self._prepare(sized or job, samples)
        turn, attempt = Turn(job, Undo(job), capped=self.budget.cap is not None), Attempt()
        while True:
            turn.room, attempt.cut, attempt.slicing = self._room(job), None, None
            try:
                outcome = route(turn, samples, attempt)
                break
            except Restart:
                failure = None
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if job.final or (job.updates and not job.updates.undo()):
                    raise messages.too_late(job) from error
                failure = type(error)(str(error))  # the original's traceback pins the failed slice's tensors
            if attempt.slicing:
                attempt.slicing.last = None
            turn.undo.rewind()
            if failure:
                release(job.device, thorough=attempt.failures > 2)
                attempt.failures += 1
                self.budget.refresh()
                self._shrink(sized or job, samples, attempt, failure)
        if attempt.cut:
            shape, load, _ = attempt.cut.heaviest()
            self.cutter.sizer.passed(shape, attempt.slicing.size if attempt.slicing else load)
        for name in turn.undo.lost:
            self.notices.warn(
                f"`{name}` was edited in place by an attempt that had to be repeated, so it was edited twice."
            )
        return outcome

    def cut(self, job: Job, samples: Samples, room: float | None, padding: Padding | None = None) -> Cut:
        """Slices that fit, and that batch norm allows."""
        normed = job.norms.active()
        grain = Grain(job.norms.ghost or 1 if normed else 1, max(2 if normed else 1, samples.least))
        cut = self.cutter.cut(job, samples, grain, room, padding)
        if cut.limit < min(grain.smallest, samples.count) and room is not None and self.budget.total == self.budget.cap:
            raise messages.smallest_slice(job, samples, min(grain.smallest, samples.count), self.budget, room)
        cut.limit = max(cut.limit, grain.smallest)
        if len(cut.slices) > 1 and normed:
            if synced := job.norms.synced():
                raise SlicingError(
                    f"`{synced[0]}` is a SyncBatchNorm, which needs every rank to run the same slices at once. "
                    "Use `GhostBatchNorm` in place of `sync_batchnorm`, or a batch that fits."
                )
            if not job.norms.ghost:
                self.notices.warn(
                    f"Batch norm (`{normed[0]}`) now normalises each slice by its own statistics, so results depend "
                    "on the slice size. Running statistics still move once a batch, over all of it. Add "
                    "`GhostBatchNorm(size)` to make results independent of the slices.",
                    key="batch norm",
                )
        return cut

    def announce(self, job: Job, count: int, outcome: Outcome, how: str) -> None:
        """Say once how batches are run."""
        self.notices.info(f"{job.lane[0]}: a batch of {count} runs {how}.", key=f"{job.lane} {outcome.route}")

    def _route(self, turn: Turn, samples: Samples, attempt: Attempt) -> Outcome:
        job, settings = turn.job, self.settings
        forced = job.updates is not None or bool(settings.recompute)
        slices_first = not forced and (
            job.learns or job.feeder.streams or settings.recompute is False or self._may_trim(job)
        )
        if slices_first and turn.objection is None:
            cut = attempt.cut = self._trimmed_cut(turn, samples)
            if not cut.is_whole:
                turn.objection = None if settings.recompute is False else self.slices.standing_objection()
                if turn.objection is None and (outcome := self._in_slices(turn, cut, lenient=False)):
                    return outcome
        if attempt.cut is None or attempt.cut.padding:
            attempt.cut = self.cut(job, samples, turn.room)
        cut = attempt.cut
        if cut.is_whole:
            return self._once(turn, cut, None)
        may_recompute = settings.recompute is not False and not attempt.outputs_too_large
        if may_recompute and (outcome := self._recomputed(turn, cut, attempt)):
            return outcome
        attempt.slicing, objection = None, turn.objection
        may_slice = job.updates is None and (objection.doubt if objection else not job.learns)
        if may_slice and (outcome := self._in_slices(turn, cut, lenient=True)):
            if objection and job.learns:
                self.notices.warn(
                    f"The batch cannot be recomputed, so it runs in slices although {objection}. "
                    "State the loss's denominator with `MicroBatch(reduction=...)` to remove the doubt."
                )
            return outcome
        if settings.recompute is False:
            raise messages.no_exact_route(str(turn.objection))
        raise messages.whole_batch(
            self._reason(turn), samples.count, attempt.outputs_too_large or self._recompute.last_probe
        )

    def _reason(self, turn: Turn) -> str:
        if turn.job.updates is not None:
            return "it uses manual optimization"
        if turn.objection:
            return str(turn.objection)
        return "`recompute` asks for that" if turn.job.learns else "that keeps every logged number exact"

    def _in_slices(self, turn: Turn, cut: Cut, lenient: bool) -> Outcome | None:
        try:
            outcome = self.slices.run(turn, cut, lenient)
        except Unsliceable as objection:
            if objection.__cause__ and (lenient or self.reader.declared or self.settings.recompute is False):
                raise objection.__cause__ from None  # no other route will show whether the fault is the step's own
            turn.objection = self.slices.note(objection)
        else:
            counted = ", after a counting pass, since its terms have different denominators"
            trimmed = ", sorted by length and without their padding" if cut.padding else ""
            how = f"as {outcome.slices} slices of up to {outcome.size}{trimmed}"
            self.announce(turn.job, cut.samples.count, outcome, how + (counted if outcome.route != "slices" else ""))
            return outcome
        turn.undo.rewind()
        return None

    def _recomputed(self, turn: Turn, cut: Cut, attempt: Attempt) -> Outcome | None:
        job, recompute, count = turn.job, self._recompute, cut.samples.count
        # Gradients are summed inside the replays, so here they are part of what is measured.
        room = None if turn.room is None else turn.room + self._gradient_set
        size = recompute.size(job, cut, room)
        optional = not job.trains or (turn.objection is not None and turn.objection.doubt)
        if optional and recompute.outside.shortage.ceiling < count * max(1, sum(cut.samples.shape)):
            recompute.outside.passed(cut.samples, 0)
            return None
        if size < min(cut.grain.smallest, count) and (optional or self.budget.strict):
            return None
        keep_last = recompute.keep_last and job.trains and not (room is not None and self.budget.strict)
        slicing = Slicing(count, max(size, 1), job.device, job.logs, cut.limit, keep_last, lambda: not job.final)
        attempt.slicing = slicing
        outcome = self._once(turn, cut, slicing)
        slicing.last = None
        recompute.count_batch()
        recompute.outside.passed(cut.samples, count)
        outcome.route, outcome.slices = "recompute", math.ceil(count / slicing.size)
        outcome.size = math.ceil(count / outcome.slices)
        again = " and again in backward" if job.trains else ""
        how = f"in one call of the step, with {messages.submodules_used(slicing)}{again}, because {self._reason(turn)}"
        self.announce(job, count, outcome, how)
        return outcome

    def _once(self, turn: Turn, cut: Cut, slicing: Slicing | None) -> Outcome:
        job, reading = turn.job, None
        if job.weigh and not self.slices.coupled:
            # A batch that is too small to cut is audited as two copies of itself.
            samples, tiny = cut.samples, cut.samples.count < 2 * cut.grain.smallest
            try:
                twice = [*range(samples.count)] * (2 * cut.grain.smallest)
                self.slices.keep_audited(turn, replace(cut, samples=samples.subset(twice)) if tiny else cut)
                reading = self.reader, self.slices.auditor.plan.rules
            except Unsliceable as objection:
                self.slices.note(objection)
        small = size_of(tree.tensors(job.batch, True), job.device) <= _ALWAYS_COPIED
        turn.undo.guard_batch(copy=small or self.cutter.edits_batch is not False)
        sliced = self._submodules.sliced(slicing) if slicing else None
        outcome = run_once(job, cut.samples.count, turn.undo, sliced, reading)
        if reading:
            self.slices.count_batch()
        if self.cutter.edits_batch is None:
            self.cutter.edits_batch = turn.undo.batch_edited()
        return outcome

    def _may_trim(self, job: Job) -> bool:
        if self.settings.mask is None or self._trims is False or self.slices.coupled:
            return False
        return job.learns or tree.at(job.batch, tuple(self.settings.mask.split("."))) is not None

    def _trimmed_cut(self, turn: Turn, samples: Samples) -> Cut:
        job = turn.job
        if self.settings.mask is None or not self._may_trim(job):
            return self.cut(job, samples, turn.room)
        padding = Padding(samples, self.settings.mask)
        cut = self.cut(job, samples, turn.room, padding)
        if self._trims is None or is_due(self._trimmed):
            harmless = trimming_is_harmless(job, padding, min(2, cut.limit))
            self._trims = self._trims if harmless is None else harmless
        if self._trims is False and job.learns:
            self.notices.warn(
                "`trim_padding` is switched off: the gradient changes when padding is dropped. The step uses padded "
                "positions, for instance by pooling or averaging without the mask."
            )
        self._trimmed += 1
        return cut if self._trims else self.cut(job, samples, turn.room)

    def _room(self, job: Job) -> float | None:
        """The bytes that a slice may take; None where it is enough to try, and to shrink on failure."""
        automatic = self.settings.size is None and (self.budget.strict or self.cutter.sizer.shortage.failures > 0)
        if not (automatic or self.budget.cap or self.cutter.must_confirm(job)):
            return None
        held = job.holdings()
        self._gradient_set = held.gradient_set if job.learns else 0
        return self.budget.room(held) - self._gradient_set

    def _shrink(self, job: Job, samples: Samples, attempt: Attempt, failure: Exception) -> None:
        slicing, cut = attempt.slicing, attempt.cut
        if slicing and not slicing.failed_inside:
            if slicing.keep_last:
                self._recompute.keep_last = False
            else:
                attempt.outputs_too_large = slicing
                self._recompute.outside.failed(samples, samples.count)
            return
        shape, load, count = cut.heaviest() if cut else (samples, 1.0, 1)
        if slicing:
            load = count = math.ceil(samples.count / math.ceil(samples.count / slicing.size))
        self.cutter.sizer.failed(shape, load)
        grain = cut.grain if cut else Grain()
        # The remainder joins the last group, so the smallest slices can be larger than one group.
        finest = grain.smallest + (samples.count % grain.smallest if grain.smallest > 1 else 0)
        if count <= finest:
            if not attempt.second_chance:
                raise messages.smallest_slice(job, shape, count, self.budget, math.inf) from failure
            attempt.second_chance = False

    def _prepare(self, job: Job, samples: Samples) -> None:
        """Let lazy layers initialise, and see what the step writes to and whether it talks to other ranks."""
        if self._prepared:
            return
        self._prepared = True
        lazy = any(map(nn.parameter.is_lazy, (*job.module.parameters(), *job.module.buffers())))
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not (lazy or distributed or (job.trains and Undo(job).snapshot.partial)):
            return
        count = min(samples.count, max(2, samples.least))
        with (
            job.trial() as running,
            job.norms.silent(count),
            contextlib.suppress(Exception),
        ):  # the real run will meet it
            job.call(job.feeder.send(copied(samples.take(range(count)))))
            if lazy:  # the draws that initialised them are spent
                running.generators = RandomState(job.device)
        self.cutter.communicates |= running.collectives.count > 0

    def _uncut(self, job: Job, refusal: SlicingError) -> Outcome:
        """A batch that cannot be cut is no trouble for as long as it fits."""
        try:
            return run_once(job, None)
        except Exception as error:
            if is_out_of_memory(error):
                raise refusal from error
            raise
