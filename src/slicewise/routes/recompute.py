"""The route that calls the step once, while its submodules run slice by slice and are replayed in backward."""

import math
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from slicewise.batch import tree
from slicewise.batch.one_piece import known_count
from slicewise.batch.samples import Samples
from slicewise.memory.meter import OverBudget
from slicewise.memory.units import readable
from slicewise.planning.norm_passes import NormPlanner, asks_for_norm_passes
from slicewise.planning.planner import Fit, Planner, work
from slicewise.planning.profiles import FORWARD
from slicewise.rejection import Cause, Rejection
from slicewise.replay.savings import Savings
from slicewise.replay.slicing import Shortage, Slicing
from slicewise.replay.submodules import Submodules
from slicewise.routes.base import Outcome, Plan, Route, Variant
from slicewise.routes.whole import WholeRoute
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step

TIMES = {Variant.PLAIN: 1 + FORWARD, Variant.CHECKPOINTED: 1 + 2 * FORWARD, Variant.OFFLOADED: math.inf}
"""The time of each variant, where a plain step takes 1."""

_SHARE_OF_A_SLICE = 0.8  # of the samples that fit in a slice of the step, since the outputs of all are held too
_SHARE_OF_A_SAMPLE = 1 / 4  # in a batch of one
_GRADIENTS = 1.3  # what backward needs, over what forward has left
_THINNEST = 1 / 8  # of the size that should fit; if that fails under a cap, what lies outside takes nearly all
_AS_MUCH = 0.995
_FEW_TOKENS, _MANY_SLICES = 256, 64


class RecomputeRoute(Route):
    """Also known as a gradient cache: exact for any loss, since only submodules that the proof accepts are sliced.

    The size of its slices is guessed, and corrected by what they have held. If memory runs out inside a slice, the next
    are half as large. If it runs out elsewhere, or in the thinnest slice, the batch does not fit this way.
    """

    def __init__(self, planner: Planner, whole: WholeRoute, submodules: Submodules) -> None:
        self._planner, self._whole, self._submodules = planner, whole, submodules
        self._last: Slicing | None = None
        self._shortages: dict[Variant, Rejection] = {}  # why each has failed last
        self._stops: dict[Hashable, tuple[float, int]] = {}  # the last size and bytes of each operation and plan
        self._stubborn: set[int] = set()
        self._measured: tuple[float, float] | None = None  # the bytes outside and inside slices, by unit of work
        self._norms = NormPlanner(planner, submodules.chains)

    def begin(self, step: Step, samples: Samples) -> None:
        self._stops, self._stubborn = {}, set()

    def plan(self, step: Step, samples: Samples, variant: Variant) -> Plan | Rejection:
        planner = self._planner
        if planner.room.cap and planner.room.measured(step) <= 0:
            return Rejection(Cause.TOO_LARGE, "the budget leaves nothing for activations")
        outside = planner.backoff(("outside", variant))
        whole = Fit(planner.uncut(step, samples), backoff=outside, size=work(samples, samples.count))
        fits: Iterable[tuple[Fit, float, float]] = ()
        if variant in (Variant.BLOCKS, Variant.OFFLOADED_BLOCKS):
            found = self._norms.fits(step, whole, offload=variant is Variant.OFFLOADED_BLOCKS)
            fits = ((fit, size, size) for fit, size in found)
        elif not outside.rules_out(whole.size):
            fits = [(self._outermost(step, whole, variant), *self._guess(step, samples, variant))]
        for fit, guess, should_fit in fits:
            inside = planner.backoff(("inside", variant, _savings(fit).sliced), first_cut=0.5)
            least = max(_THINNEST * min(should_fit, guess) if planner.room.cap else 0, _finest(samples))
            if not inside.rules_out(work(samples, least)):
                size = max(least, min(guess, inside.ceiling / work(samples, 1)))
                plain = (1 + FORWARD) * planner.overhead(samples, samples.count / size)
                overhead = fit.overhead * guess / size if _savings(fit).sliced else plain
                sized = replace(fit, backoff=inside, size=work(samples, size), overhead=overhead)
                plan = Plan(self, variant, sized, size, outside=fit)
                sliced, gradients = partial(self._sliced, step, plan, True), planner.room.before_gradients(step)
                planner.rehearse(step, plan.fit, partial(self.update, plan), gradients, sliced)
                return plan
        return self._shortages.get(variant) or Rejection(Cause.TOO_LARGE, "no choice of blocks fits")

    def run(self, step: Step, plan: Plan, start: Rollback, scope: ExitStack) -> Outcome:
        sliced, slicing = self._sliced(step, plan, is_measured=False), self._last
        assert slicing is not None
        slicing.can_restart = lambda: not step.irreversible
        slicing.limiting = partial(self._planner.room.limiting, step)
        scope.callback(setattr, slicing, "can_restart", lambda: False)  # these hold on to the batch
        scope.callback(setattr, slicing, "limiting", nullcontext)
        outcome = self._whole.call_once(step, plan, start, scope, sliced)
        self._submodules.chains.check()
        outcome.execution = replace(
            outcome.execution,
            route="recompute",
            sizes=_sizes(slicing, known_count(plan.cut.samples)) or outcome.execution.sizes,
            submodules=tuple(slicing.rows),
            whole_submodules={name: objection.detail for name, objection in slicing.objections.items()},
        )
        return outcome

    def update(self, plan: Plan, failure: Rejection | None) -> None:
        assert self._last is not None
        if failure is not None:
            if isinstance(failure.error, OverBudget) and self._is_stubborn(failure.error, plan):
                self._last.shortage = min(self._last.shortage, Shortage.THINNEST_SLICE)
            self._shortages[plan.variant] = _too_large(self._last)
        elif self._last.widest:
            each = work(plan.cut.samples, 1)
            self._measured = sum(self._last.outputs.values()) / plan.cut.samples.count / each, self._last.widest / each
        if failure is None or self._last.shortage is Shortage.THICK_SLICE:
            plan.fit.learn(failure)
        if plan.outside and (failure is None or self._last.shortage is not Shortage.THICK_SLICE):
            plan.outside.learn(failure)

    def advice(self, plan: Plan) -> str | None:
        return self._norms.advice(plan.fit, plan.size, self._last.norm_calls if self._last else {})

    def _is_stubborn(self, stop: OverBudget, plan: Plan) -> bool:
        """Whether the operation that the meter has stopped is known to need as much in slices of half the size."""
        size, needed = self._stops.setdefault((stop.call, plan.fit.backoff), (plan.size, stop.needed))
        if stop.call and 2 * plan.size <= size and stop.needed >= _AS_MUCH * needed:
            self._stubborn.add(stop.call)
        self._stops[stop.call, plan.fit.backoff] = plan.size, stop.needed
        return stop.call in self._stubborn

    def _outermost(self, step: Step, whole: Fit, variant: Variant) -> Fit:
        """The savings that go with slices of the outermost submodules that can have them."""
        planner, saves = self._planner, variant in (Variant.CHECKPOINTED, Variant.OFFLOADED)
        savings = planner.remedies.most(step, variant is Variant.OFFLOADED) if saves else Savings()
        if variant is Variant.NORM_PASSES or asks_for_norm_passes(planner.settings, whole.cut.samples):
            savings = replace(savings, norm_passes=True)
            self._norms.profile(step, whole.cut)
        return replace(whole, savings=savings, time=TIMES.get(variant, math.inf))

    def _sliced(self, step: Step, plan: Plan, is_measured: bool) -> AbstractContextManager[None]:
        activations, savings = self._planner.remedies.activations, _savings(plan.fit)
        self._last = Slicing(
            plan.cut.samples.count,
            plan.size,
            step.device,
            step.function.logs,
            activations.end_block,
            is_measured=is_measured,
            by_tokens=bool(activations.can_checkpoint or activations.forced.blocks or self._planner.settings.recompute),
            norm_passes=savings.norm_passes,
            blocks=savings.sliced,
            wants_widest=self._measured is None and plan.variant is Variant.PLAIN and plan.size >= 1,
        )
        return self._submodules.sliced(self._last)

    def _guess(self, step: Step, samples: Samples, variant: Variant) -> tuple[float, int]:
        """The samples' worth of rows in a slice before any failure, and how many samples are known to fit."""
        planner = self._planner
        most = planner.size or (math.ceil(samples.count / 2) if samples.count > 1 else _SHARE_OF_A_SAMPLE)
        if (planner.room.bytes is None and planner.size) or samples.shared:  # each slice of the step would repeat those
            return most, 0
        fits = planner.limit(step, samples)
        guess = max(math.ceil(_SHARE_OF_A_SLICE * fits), 1) if fits < most else most
        if self._measured and variant is Variant.PLAIN and planner.room.bytes:  # a submodule needs less than the step
            outside, inside = (work(samples, size) for size in self._measured)
            guess = max(guess, int((planner.room.bytes - _GRADIENTS * outside * samples.count) / (_GRADIENTS * inside)))
        return min(most, guess), fits


def _finest(samples: Samples) -> float:
    """The share of a sample at which slices are both many and short. Thinner ones would save little and take hours."""
    longest = max((size for tensor in tree.tensors(samples.batch, objects=True) for size in tensor.shape), default=1)
    return min(1 / 2, samples.count / _MANY_SLICES, _FEW_TOKENS / max(longest, 1))


def _savings(fit: Fit) -> Savings:
    return Savings() if fit.savings is None else fit.savings


def _sizes(slicing: Slicing, samples: int | None) -> tuple[int, ...]:
    """The rows in each slice of the first call that had one row for each sample, or else of the first call."""
    calls = list(slicing.rows.values())
    for rows in calls:
        for stop in range(1, len(rows) + 1):
            if sum(rows[:stop]) >= (samples or 0):
                if sum(rows[:stop]) == samples:
                    return tuple(rows[:stop])
                break
    return tuple(calls[0]) if calls else ()


def _too_large(slicing: Slicing) -> Rejection:
    if slicing.shortage is not Shortage.OUTSIDE:
        detail = "the smallest slice of a submodule does not fit"
    elif slicing.outputs:
        name = max(slicing.outputs, key=lambda key: slicing.outputs[key])
        detail = (
            f"what the submodules return is kept for the whole batch (`{name}`: "
            f"{readable(slicing.outputs[name] / slicing.samples)} a sample), and so is what the step computes itself"
        )
    else:
        detail = "no submodule could run slice by slice"
    for name, objection in list(slicing.objections.items())[:3]:
        detail += f"; `{name}` runs whole: {objection.detail}"
    unfollowed = next((one.unfollowed for one in slicing.objections.values() if one.unfollowed), None)
    return Rejection(Cause.TOO_LARGE, detail, unfollowed=unfollowed)
