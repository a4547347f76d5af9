"""The route that calls the step on each slice, and accumulates the gradients."""

from contextlib import ExitStack, suppress
from dataclasses import replace

from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.samples import Samples
from slicewise.batch.trim import Padding
from slicewise.checks.padding import PaddingCheck
from slicewise.errors import Notices
from slicewise.planning.planner import Fit, Planner
from slicewise.proof import signatures
from slicewise.rejection import Cause, Rejected, Rejection, Restart, StepFailed, repeatable_errors
from slicewise.routes.base import Execution, Outcome, Plan, Route, Variant
from slicewise.routes.passes import Done, Passes, result_of
from slicewise.routes.slice_parts import SliceParts
from slicewise.settings import SliceSettings
from slicewise.state import graph
from slicewise.step.cut import Cut
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step

_LONGEST_PAUSE = 64  # batches


class AccumulateRoute(Route):
    """Runs batches in slices, for as long as that is proved to be exact.

    After the proof has failed on several batches in a row, it pauses for ever more batches before it tries again.
    """

    def __init__(self, settings: SliceSettings, planner: Planner, passes: Passes, notices: Notices) -> None:
        self._settings, self._planner, self._passes, self._notices = settings, planner, passes, notices
        self._padding = PaddingCheck()
        self._last_failure: Rejection | None = None
        self._pause = self._next_pause = 0
        self._norms_called: dict[tuple[str, ...], bool] = {}

    def begin(self, step: Step, samples: Samples) -> None:
        self._pause = max(0, self._pause - 1)

    def plan(self, step: Step, samples: Samples, variant: Variant) -> Plan | Rejection | None:
        if synced := step.norms.synced():
            return Rejection(Cause.COLLECTIVE, f"`{synced[0]}` is a SyncBatchNorm, which takes all samples at once")
        if not step.norms.ghost and step.norms.any_active() and self._calls_norm(step, samples):
            return Rejection(Cause.BATCH_NORM, f"batch norm (`{step.norms.active()[0]}`) mixes the samples")
        fit = self._trimmed(step, samples) if variant is Variant.TRIMMED else self._planner.slices(step, samples)
        if not isinstance(fit, Fit):
            return fit
        if fit.cut.is_whole:  # the rungs of the whole batch see to that
            return None
        if step.gradients.needs_one_call:
            return Rejection(Cause.UNREADABLE_LOSS, step.gradients.needs_one_call)
        chooses = self._settings.recompute is None and self._settings.batch_dim == 0
        if chooses and (others := _other_samples(samples)):
            return Rejection(Cause.CANNOT_CUT, f"`{others}` seems to hold other samples, which each slice would repeat")
        if self._pause and variant is not Variant.LAST_RESORT:
            return self._last_failure
        return Plan(self, variant, fit)

    def run(self, step: Step, plan: Plan, start: Rollback, scope: ExitStack) -> Outcome:
        def attempt() -> Outcome:
            try:
                with step.norms.refusing_switches():
                    return self._run(step, plan.cut, start)
            except Rejected as rejected:
                if rejected.rejection.cause is Cause.STEP_ERROR:
                    start.restore()
                raise

        try:
            return repeatable_errors(attempt)
        except Rejected as rejected:
            error = rejected.rejection.error
            if error and (self._passes.declared or self._settings.recompute is False):
                raise StepFailed from error  # no other route will show whether the fault is the step's own
            raise

    def update(self, plan: Plan, failure: Rejection | None) -> None:
        super().update(plan, failure)
        if failure is None:
            self._pause = self._next_pause = 0
        elif failure.cause is Cause.USES_PADDING:
            self._padding.refuse(failure.detail)
        elif failure.rules_out_slices:
            self._last_failure = replace(failure, error=None, is_inherited=True)
            self._pause, self._next_pause = self._next_pause, min(4 * self._next_pause or 4, _LONGEST_PAUSE)

    def _run(self, step: Step, cut: Cut, start: Rollback) -> Outcome:
        parts = SliceParts(step, cut)

        def finish(done: Done) -> Outcome:
            if cut.padding and self._padding.is_new(signatures.structure(done.sweep.proof.runs[0])):
                raise Restart("the step does something new, which may use the padding")
            if self._passes.declared and (changed := done.sweep.effects.changed):
                self._notices.warn(f"The step changes `{next(iter(changed))}`, and does so once for each slice.")
            result = result_of(done, parts.joiner)
            parts.hand_back(start, done.factor)
            execution = Execution("counted slices" if done.counted else "slices", cut.sizes, cut.padding is not None)
            return Outcome(result, execution, done.seed, done.denominators)

        return self._passes.run(step, start, parts, finish)

    def _calls_norm(self, step: Step, samples: Samples) -> bool:
        """Whether the step uses its batch norm. The proof would tell too, but only after slices have been sized."""
        names = tuple(step.norms.active())
        if names not in self._norms_called:
            self._norms_called[names] = True
            with suppress(Exception), ExitStack() as stack:  # a step that fails here cannot have slices either
                stack.enter_context(step.trial(samples))
                stack.enter_context(self._planner.room.limiting(step))
                stack.enter_context(graph.nothing_saved())
                for name in names:
                    stack.enter_context(step.norms.layers[name].register_forward_pre_hook(_stop))
                step.call_on_part(step.part(samples, range(min(samples.count, self._settings.multiple_of))))
                self._norms_called[names] = False
        return self._norms_called[names]

    def _trimmed(self, step: Step, samples: Samples) -> Fit | Rejection | None:
        mask = self._settings.mask
        assert mask is not None
        if self._pause or (not step.learns and tree.at(step.batch, tuple(mask.split("."))) is None):
            return None
        if self._padding.harmless is not False:
            padding = Padding(samples, mask)
            fit = self._planner.trimmed(step, samples, padding)
            if isinstance(fit, Rejection) or self._padding.may_drop(step, padding, fit.cut):
                return fit
        if self._padding.harmless is not False:
            return None
        return Rejection(Cause.USES_PADDING, self._padding.reason)


def _stop(*_: object) -> None:
    raise Rejected(Cause.BATCH_NORM, "the step calls batch norm")


def _other_samples(samples: Samples) -> str | None:
    """The path of a shared leaf whose rows look like the samples of a column, as a second set of images does."""
    kinds = {(c.value.shape[1:], c.value.dtype) for c in samples.columns if isinstance(c.value, Tensor) and not c.axis}
    for path in samples.shared:
        leaf = tree.at(samples.batch, tuple(path.split(".")))
        if isinstance(leaf, Tensor) and leaf.ndim > 1 and (leaf.shape[1:], leaf.dtype) in kinds:
            square = leaf.ndim == 2 and leaf.shape[0] == leaf.shape[1]  # more likely a matrix to multiply by
            if len(leaf) > 1 and not square:
                return path
    return None
