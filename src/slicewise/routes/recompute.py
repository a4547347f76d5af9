"""The route that calls the step once, while its submodules run slice by slice and are replayed in backward."""

import math
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from slicewise.batch.one_piece import known_count
from slicewise.batch.samples import Samples
from slicewise.memory.units import readable
from slicewise.planning.backoff import Backoff
from slicewise.planning.planner import Fit, Planner, work
from slicewise.planning.profiles import FORWARD
from slicewise.rejection import Cause, Rejection
from slicewise.replay.slicing import Slicing
from slicewise.replay.submodules import Submodules
from slicewise.routes.base import Outcome, Plan, Route, Variant
from slicewise.routes.whole import WholeRoute
from slicewise.step.cut import Cut
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step

TIMES = {Variant.PLAIN: 1 + FORWARD, Variant.CHECKPOINTED: 1 + 2 * FORWARD, Variant.OFFLOADED: math.inf}
"""The time of each variant, where a plain step takes 1."""

_SHARE_OF_A_SLICE = 0.8  # of the samples that fit in a slice of the step, since the outputs of all are held too


class RecomputeRoute(Route):
    """Also known as a gradient cache: exact for any loss, since only submodules that the proof accepts are sliced.

    Its time hardly depends on the size of its slices, so that is guessed. If memory runs out inside a slice, the next
    are half as large. If it runs out elsewhere, the batch does not fit this way.
    """

    def __init__(self, planner: Planner, whole: WholeRoute, submodules: Submodules) -> None:
        self._planner, self._whole, self._submodules = planner, whole, submodules
        self._last: Slicing | None = None
        self._rows_each: float = 1  # the most rows that a submodule has got for each sample

    def plan(self, step: Step, samples: Samples, variant: Variant) -> Plan | Rejection:
        planner = self._planner
        cut, inside = planner.uncut(step, samples), planner.backoff(("inside", variant), first_cut=0.5)
        least = self._least(cut)
        if self._outside(variant).rules_out(work(samples, samples.count)) or inside.rules_out(work(samples, least)):
            return Rejection(Cause.TOO_LARGE, _why_too_large(self._last), unfollowed=_unfollowed(self._last))
        size = max(least, min(self._guess(step, samples), inside.ceiling / work(samples, 1)))
        savings = None if variant is Variant.PLAIN else planner.remedies.most(step, variant is Variant.OFFLOADED)
        plan = Plan(self, variant, Fit(cut, savings, TIMES[variant], inside, work(samples, size)), size)
        sliced = partial(self._sliced, step, plan, is_measured=True)
        planner.rehearse(step, plan.fit, partial(self.update, plan), planner.room.before_gradients(step), sliced)
        return plan

    def run(self, step: Step, plan: Plan, start: Rollback, scope: ExitStack) -> Outcome:
        sliced, slicing = self._sliced(step, plan, is_measured=False), self._last
        assert slicing is not None
        slicing.can_restart = lambda: not step.irreversible
        slicing.limiting = partial(self._planner.room.limiting, step)
        scope.callback(setattr, slicing, "can_restart", lambda: False)  # these hold on to the batch
        scope.callback(setattr, slicing, "limiting", nullcontext)
        outcome = self._whole.call_once(step, plan, start, scope, sliced)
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
        samples = plan.cut.samples
        self._rows_each = max(self._rows_each, self._last.most_rows / samples.count)
        if failure is None or self._last.failed_inside:
            plan.fit.learn(failure)
        if failure is None or not self._last.failed_inside:
            replace(plan.fit, backoff=self._outside(plan.variant), size=work(samples, samples.count)).learn(failure)

    def _outside(self, variant: Variant) -> Backoff:
        return self._planner.backoff(("outside", variant))

    def _sliced(self, step: Step, plan: Plan, is_measured: bool) -> AbstractContextManager[None]:
        end_block = self._planner.remedies.activations.end_block
        self._last = Slicing(plan.cut.samples.count, plan.size, step.device, step.function.logs, end_block)
        self._last.is_measured = is_measured
        return self._submodules.sliced(self._last)

    def _least(self, cut: Cut) -> float:
        """The size below which slices get no smaller: one row, or what batch norm needs."""
        if cut.constraints.unit > cut.constraints.multiple_of:  # ghost groups
            return min(cut.constraints.smallest, cut.samples.count)
        return 1 / self._rows_each

    def _guess(self, step: Step, samples: Samples) -> float:
        """The samples' worth of rows in a slice, before any failure."""
        planner = self._planner
        most = planner.size or (math.ceil(samples.count / 2) if samples.count > 1 else 0.5)
        if planner.room.bytes is None and planner.size:
            return most
        fits = 0 if samples.shared else planner.limit(step, samples)  # each slice of the step would repeat those
        return most if fits >= most or not fits else math.ceil(_SHARE_OF_A_SLICE * fits)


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


def _why_too_large(slicing: Slicing | None) -> str:
    if slicing is None or slicing.failed_inside:
        detail = "the smallest slice of a submodule does not fit"
    elif slicing.outputs:
        name = max(slicing.outputs, key=lambda key: slicing.outputs[key])
        detail = (
            f"what the submodules return is kept for the whole batch (`{name}`: "
            f"{readable(slicing.outputs[name] / slicing.samples)} a sample), and so is what the step computes itself"
        )
    else:
        detail = "no submodule could run slice by slice"
    for name, objection in list(slicing.objections.items() if slicing else ())[:3]:
        detail += f"; `{name}` runs whole: {objection.detail}"
    return detail


def _unfollowed(slicing: Slicing | None) -> str | None:
    return next((one.unfollowed for one in slicing.objections.values() if one.unfollowed), None) if slicing else None
