"""Audits slices, on as many samples as fit.

A narrow audit takes about one slice's worth of samples. A wide one takes as much of the batch as fits, with the
submodules sliced so that no graph is larger than a slice's.
"""

import math
import operator
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from slicewise.audit.observation import audit_trial
from slicewise.audit.parts import Audit, AuditResult, Run
from slicewise.audit.preamble import Preamble
from slicewise.batch.cuts import SliceConstraints, uneven
from slicewise.batch.samples import Samples
from slicewise.layers.recompute.submodules import Restart, Slicing, Submodules
from slicewise.memory.budget import Budget
from slicewise.memory.meter import Meter
from slicewise.memory.oom import is_out_of_memory, retry_smaller
from slicewise.outputs.reader import Reader
from slicewise.outputs.record import LearntRules
from slicewise.rejection import Cause, Rejected, repeatable_errors
from slicewise.state.trial import Trial
from slicewise.step.cut import Cut
from slicewise.step.result import StepResult
from slicewise.step.step import Step

_NARROW = 5  # samples at least: parts of two and three
_NARROW_ONCE_AGREED = 4  # parts of two and two, where that spares slicing the submodules
_SPARE = 32 * 2**20  # bytes that a wide audit may always use
_SPARE_IF_NARROW = 4 * 2**20
_MANY_SUBMODULES = 50
_MOST_UNSLICED = 128  # samples; a meter would stop a loss over all pairs of many only after it has taken their memory


@dataclass
class _Attempt:
    """The sizes of one try at an audit. They shrink until it fits."""

    width: int
    size: int
    constraints: SliceConstraints
    limit: float  # bytes
    plain: int  # samples that should fit in one call
    autocast: bool = False
    reference: bool = True
    checkpointed: bool = False
    unsliced: bool = False  # the reference takes all its samples at once, however many they are
    wide_call: Slicing | None = None  # set while the reference runs

    def shrink(self, autocast_available: bool) -> bool:
        """Need less memory next time, giving up the least. False if nothing is left to give up."""
        call, constraints = self.wide_call, self.constraints
        if call is not None and not call.failed_inside and self.width > 2 * constraints.smallest:
            self.width = max(self.width // 2, 2 * constraints.smallest)
        elif self.size > constraints.smallest:
            self.size = max(min(self.size, self.width) // 2, constraints.smallest)
        elif autocast_available and not self.autocast:
            self.autocast = True
        elif call is not None and constraints.unit > constraints.multiple_of:  # do without ghost groups
            self.constraints = replace(constraints, unit=constraints.multiple_of)
            self.width = max(constraints.unit, 2 * self.constraints.smallest)
        elif call is not None and self.plain >= 2 * constraints.smallest:  # sliced submodules need their own gradients
            self.width = self.size = 2 * constraints.smallest
            self.plain = 0
        elif call is not None:
            self.reference, self.width = False, 4 * constraints.smallest
        elif not self.checkpointed:  # a graph that is kept for a second term needs more than it does in training
            self.checkpointed = True
        elif self.limit < math.inf:  # the smallest slice trains within the cap, and its audit needs little more
            self.limit = math.inf
        else:
            return False
        return True


@dataclass(frozen=True)
class _Probed:
    """The bytes that the step took on `count` samples of some shape."""

    peak: float
    count: int
    shape: tuple[float, ...]

    def covers(self, samples: Samples) -> bool:
        """Whether these samples are no larger."""
        return len(samples.shape) == len(self.shape) and all(map(operator.le, samples.shape, self.shape))

    def widest(self, room: float) -> int:
        """The most samples for a wide audit, if all of the peak is held outside sliced submodules.

        Backward needs about as much again, and half the room is for the slices. A loss may compare all pairs.
        """
        return int(self.count * math.sqrt(room / 4 / max(self.peak, 1)))


class SliceAuditor:
    """Audits the slices of one loader's batches.

    Args:
        reader: Reads the loss.
        submodules: Run slice by slice, so that a wide audit fits.
        probe: Measures the memory of the step on a number of samples.
        budget: Has the cap, and is told if an audit must do without it.
        saving: Surrounds a call with all the checkpointing and offloading that is allowed.

    Attributes:
        learnt: What the audits have found.
        preamble: What they have seen the step do to its batch.
        covered: The last audit saw all that it may: the batch, or the shorter half of a trimmed one.
    """

    def __init__(
        self,
        reader: Reader,
        submodules: Submodules,
        probe: Callable[[Step, Samples, int], list[float]],
        budget: Budget,
        saving: Callable[[Step], AbstractContextManager[None]],
    ) -> None:
        self.learnt = LearntRules(reader.declared) if reader.declared else LearntRules()
        self.preamble = Preamble()
        self.covered = False
        self._last_wide, self._repeats = -1, 0  # the step of the last wide audit, and how many it had before that
        self.reader, self.submodules, self._probe, self._saving = reader, submodules, probe, saving
        self._budget = budget
        self._probed: _Probed | None = None
        self._must_slice = False
        self._agreed = False  # the last audit left no doubt

    def audit(self, step: Step, cut: Cut, room: float | None, wide: bool, lenient: bool) -> AuditResult:
        """Audit a batch, widely if a narrow audit proves too little.

        A `lenient` audit lets the step change state that each call overwrites.

        Raises:
            Rejected: The gradients differ, or the step fails on a part.
        """
        if self.reader.declared is None and any(getattr(m, "scale_grad_by_freq", False) for m in step.module.modules()):
            reason = "an embedding scales gradients by how often a token occurs in the batch"
            raise Rejected(Cause.MIXES_SAMPLES, reason, lasting=True)
        self._repeats = self._repeats + 1 if wide and self._last_wide == step.source.step else 0
        self._last_wide = step.source.step if wide else -1
        even, self._agreed = self._agreed and not wide, False
        result = self._fitted(step, cut, room, wide, even, lenient)
        if not wide and not self.covered and (result.doubt or result.selects):
            result = self._fitted(step, cut, room, wide=True, even=False, lenient=lenient)
        self._agreed = not result.doubt
        return result

    def _fitted(self, step: Step, cut: Cut, room: float | None, wide: bool, even: bool, lenient: bool) -> AuditResult:
        """Parts may be `even` once an audit has found the weights, which takes parts of different sizes."""
        samples = cut.samples
        if cut.padding and cut.constraints.multiple_of == 1:  # the shorter samples show as much, for far less
            samples = cut.padding.take(cut.padding.longest_first()[-max(samples.count // 2, 2 * _NARROW + 2) :])
        constraints = replace(cut.constraints, least=samples.least)
        pairs = cut.constraints.least > constraints.smallest and not step.norms.any_active()
        if pairs and samples.count >= 2 * cut.constraints.least:  # the kernels need more memory for a single sample
            constraints = replace(constraints, unit=cut.constraints.least)
        autocast = torch.is_autocast_enabled(step.device.type)
        # A graph that is kept for a second term needs more than a training slice, and so does full precision.
        share = (0.6 if room else 1) * (0.5 if autocast else 1)
        size = max(constraints.smallest, int(min(cut.limit, samples.count) * share))
        if size < _NARROW_ONCE_AGREED:  # every reference has sliced submodules, so only their checks can see inside
            self.submodules.check_again()
        narrow = size if even and size == _NARROW_ONCE_AGREED else _NARROW
        width = min(samples.count, max(min(size, samples.count // 2), narrow, 2 * constraints.smallest))
        capped = self._budget.cap is not None
        attempt = _Attempt(width, size, constraints, room if room and capped else math.inf, plain=cut.limit)

        def run(attempt: _Attempt) -> AuditResult:
            while True:
                attempt.wide_call = None
                self._budget.lifted |= capped and attempt.limit == math.inf
                try:
                    with (
                        self._saving(step) if attempt.checkpointed else nullcontext(),
                        audit_trial(step, attempt.autocast, attempt.limit) as running,
                        step.norms.fixed() if attempt.constraints != constraints else nullcontext(),
                    ):
                        return self._run(step, running, samples, attempt, lenient)
                except Restart:
                    continue
                except Rejected as rejected:
                    if rejected.rejection.cause is not Cause.STEP_ERROR or attempt.autocast or not autocast:
                        raise
                    attempt.autocast = True  # inputs in half precision need it

        if room is None:
            if wide and width < samples.count and not self._is_small(samples):
                self._measure(step, samples, constraints, size)
            if unsliced := self._unsliced(step, samples, attempt, wide):
                try:
                    return repeatable_errors(partial(run, unsliced))
                except Exception as error:
                    if not _may_be_too_many(error):
                        raise
                    self._must_slice = True
        if wide and width < samples.count:
            attempt.width = max(width, self._widest(step, samples, constraints, size, room))
        checked = partial(repeatable_errors, partial(run, attempt))
        return retry_smaller(checked, lambda _: attempt.shrink(autocast), step.device)

    def _measure(self, step: Step, samples: Samples, constraints: SliceConstraints, size: int) -> None:
        count, self._probed = min(size, _fewest(samples, constraints)), None
        try:
            peak = max(repeatable_errors(partial(self._probe, step, samples, count)))
            self._probed = _Probed(peak, count, samples.shape)
        except Exception as error:
            if not (isinstance(error, Rejected) or is_out_of_memory(error)):  # the audit itself will meet those
                raise

    def _is_small(self, samples: Samples) -> bool:
        """Whether a wide audit can take all samples, whatever share of the step's memory lies outside submodules."""
        probed = self._probed
        return probed is not None and probed.covers(samples) and probed.widest(_SPARE) >= samples.count

    def _unsliced(self, step: Step, samples: Samples, attempt: _Attempt, wide: bool) -> _Attempt | None:
        """An attempt without sliced submodules, if it takes little memory and spares many checks and replays."""
        width, probed = samples.count if wide else attempt.width, self._probed
        if self._must_slice or not probed or not probed.covers(samples) or width <= attempt.size:
            return None
        spare, growth = _SPARE if wide else _SPARE_IF_NARROW, width / probed.count
        if probed.peak * growth > spare or width > _MOST_UNSLICED or _layers(step.module) < _MANY_SUBMODULES:
            return None
        limit = math.inf if probed.peak * growth**2 <= spare else spare  # a loss may compare all pairs
        return replace(attempt, width=width, limit=limit, unsliced=True)

    def _run(self, step: Step, running: Trial, samples: Samples, attempt: _Attempt, lenient: bool) -> AuditResult:
        constraints, whole = attempt.constraints, attempt.width >= samples.count
        width = samples.count if whole else attempt.width // constraints.unit * constraints.unit
        draws = random.Random(step.source.step + (self._repeats << 32))  # a repeat learns only from other samples
        start = draws.randrange((samples.count - width) // constraints.unit + 1) * constraints.unit
        self.covered = whole and attempt.reference

        def run(indices: range, reference: bool = False) -> Run:
            # The reference holds the outputs of all its samples, so its slices are smaller.
            size = max(attempt.size // 2, min(constraints.unit, 2)) if width > 2 * attempt.size else attempt.size
            slicing = Slicing(len(indices), size, step.device, step.function.logs, attempt.size)
            sliced = reference and len(indices) > attempt.size and not attempt.unsliced

            def call() -> tuple[StepResult, float | None]:
                attempt.wide_call = slicing if reference else None
                part = step.part(samples, indices)
                denominator = self.reader.denominator(part, len(indices))
                # Slicing a submodule's input would count as something that the step does to its batch.
                with nullcontext() if sliced else self.preamble.learning(step.module):
                    return step.call_on_part(part), denominator

            return Run(
                len(indices), call, partial(self._scopes, step, len(indices), slicing if sliced else None), reference
            )

        parts = [run(indices) for indices in uneven(width, attempt.size, constraints, start)]
        audit = Audit(step, running, self.learnt, self.reader, self.reader.declared is not None, lenient)
        return audit.compare(run(range(start, start + width), reference=True) if attempt.reference else None, parts)

    @contextmanager
    def _scopes(self, step: Step, count: int, slicing: Slicing | None) -> Iterator[None]:
        with step.norms.silent(count), self.submodules.sliced(slicing) if slicing else nullcontext():
            yield

    def _widest(
        self, step: Step, samples: Samples, constraints: SliceConstraints, size: int, room: float | None
    ) -> int:
        """The most samples whose outputs and loss fit in a part of the room, or of what a training slice takes."""
        if room is None:
            if self._probed is None:
                return 0
            if self._is_small(samples):
                return samples.count
            room = max(self._probed.peak * size / self._probed.count, _SPARE)
        count = _fewest(samples, constraints)
        try:
            held = repeatable_errors(partial(self._held_outside, step, samples, count, size, room))
        except Exception as error:
            if isinstance(error, Rejected) or is_out_of_memory(error):  # the audit itself will meet it
                return 0
            raise
        return _Probed(held, count, samples.shape).widest(room)

    def _held_outside(self, step: Step, samples: Samples, count: int, size: int, room: float) -> int:
        while True:
            slicing = Slicing(count, size, step.device, step.function.logs, size)
            meter = Meter(step.device, room)
            with suppress(Restart), audit_trial(step, autocast=True), meter, self._scopes(step, count, slicing):
                step.call_on_part(step.part(samples, range(count)))
            if not slicing.checked:  # a check's own memory is not the step's
                return meter.peak


def _fewest(samples: Samples, constraints: SliceConstraints) -> int:
    """The fewest samples to measure the step on."""
    return min(samples.count, SliceConstraints(constraints.multiple_of, max(2, samples.least)).smallest)


def _layers(module: nn.Module) -> int:
    """How many submodules a step may call one after the other."""
    containers = nn.ModuleList | nn.ModuleDict | nn.Sequential
    return sum(_layers(child) if isinstance(child, containers) else 1 for child in module.children())


def _may_be_too_many(error: Exception) -> bool:
    """Whether an error may only mean that the model cannot take more than `size` samples."""
    return is_out_of_memory(error) or (isinstance(error, Rejected) and error.rejection.cause is Cause.STEP_ERROR)
