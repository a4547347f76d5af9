"""The route that calls the step once, while its submodules run slice by slice and are replayed in backward."""

from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from slicewise.batch.one_piece import known_count
from slicewise.batch.samples import Samples
from slicewise.memory.units import readable
from slicewise.rejection import Cause, Rejection
from slicewise.replay.slicing import Slicing
from slicewise.replay.submodules import Submodules
from slicewise.routes.base import Options, Outcome, Plan, Route
from slicewise.routes.recompute_sizing import RecomputeSizer
from slicewise.routes.remedies import Remedies, Saving
from slicewise.routes.sizing import SliceSizer
from slicewise.routes.whole import WholeRoute
from slicewise.step.cut import Cut
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step


class RecomputeRoute(Route):
    """Also known as a gradient cache: exact for any loss, since only submodules that the proof accepts are sliced."""

    def __init__(self, sizer: SliceSizer, remedies: Remedies, whole: WholeRoute, submodules: Submodules) -> None:
        self._sizer, self._remedies, self._whole, self._submodules = sizer, remedies, whole, submodules
        self._sizers: dict[Saving, RecomputeSizer] = {}
        self._keep_last = True  # keeping the last slice's graph has not run out of memory
        self._running: tuple[RecomputeSizer, Slicing] | None = None

    def begin(self, step: Step, samples: Samples) -> None:
        for sizer in self._sizers.values():
            sizer.begin()

    def forget(self) -> None:
        self._sizers.clear()

    def plan(self, step: Step, samples: Samples, options: Options) -> Plan | Rejection:
        cut = replace(Cut.whole(samples), constraints=self._sizer.constraints(step, samples))
        plan = self._sized(step, Plan(self, replace(options, saving=Saving.NONE), cut))
        if isinstance(plan, Rejection) and step.trains and self._remedies.offers(options.saving):
            return self._sized(step, Plan(self, options, cut, self._remedies.most(step, options.saving)))
        return plan

    def run(self, step: Step, plan: Plan, start: Rollback, scope: ExitStack) -> Outcome:
        sizer, room = self._sizer_for(plan), self._sizer.room
        slicing = sizer.slicing(step, plan.cut.samples.count, plan.size)
        slicing.keep_last = self._keep_last and step.trains and not (room.bytes is not None and room.budget.strict)
        slicing.can_restart = lambda: not step.irreversible
        slicing.limiting = partial(sizer.limiting, step)
        self._running = sizer, slicing
        scope.callback(setattr, slicing, "can_restart", lambda: False)  # these hold on to the batch
        scope.callback(setattr, slicing, "limiting", nullcontext)
        outcome = self._whole.call_once(step, plan, start, scope, self._submodules.sliced(slicing))
        outcome.execution = replace(
            outcome.execution,
            route="recompute",
            sizes=_sizes(slicing, known_count(plan.cut.samples)) or outcome.execution.sizes,
            submodules=tuple(slicing.rows),
            whole_submodules={name: objection.detail for name, objection in slicing.objections.items()},
        )
        return outcome

    def update(self, plan: Plan, failure: Rejection | None) -> None:
        assert self._running is not None
        sizer, slicing = self._running
        if failure is None:
            sizer.passed(plan.cut.samples, slicing)
        elif failure.cause is Cause.OUT_OF_MEMORY and slicing.keep_last and not slicing.failed_inside:
            self._keep_last = False
        elif failure.cause is Cause.OUT_OF_MEMORY:
            sizer.failed(plan.cut.samples, slicing)

    def _sized(self, step: Step, plan: Plan) -> Plan | Rejection:
        sizer = self._sizer_for(plan)
        with self._remedies.applied(plan.savings) if plan.savings else nullcontext():
            size = sizer.size(step, plan.cut, predict=plan.savings is None)
        if not size:
            return Rejection(Cause.TOO_LARGE, _why_too_large(sizer.last), unfollowed=_unfollowed(sizer.last))
        return replace(plan, size=size, unmeasured=sizer.unmeasured)

    def _sizer_for(self, plan: Plan) -> RecomputeSizer:
        key = plan.options.saving
        if key not in self._sizers:
            self._sizers[key] = RecomputeSizer(self._sizer, self._submodules, self._remedies.activations.end_block)
        return self._sizers[key]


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
