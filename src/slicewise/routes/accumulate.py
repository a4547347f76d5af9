"""The route that calls the step on each slice, and accumulates the gradients."""

from contextlib import ExitStack

from torch import Tensor

from slicewise.audit.padding import PaddingAuditor
from slicewise.batch import tree
from slicewise.batch.samples import Samples
from slicewise.batch.trim import Padding
from slicewise.outputs.reader import Reader
from slicewise.rejection import Cause, Rejected, Rejection, StepFailed, repeatable_errors
from slicewise.routes.base import Execution, Options, Outcome, Plan, Route
from slicewise.routes.guard import SliceGuard
from slicewise.routes.passes import Passes, SliceParts
from slicewise.routes.sizing import SliceSizer
from slicewise.settings import SliceSettings
from slicewise.step.cut import Cut
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step

_LONGEST_PAUSE = 64  # batches


class AccumulateRoute(Route):
    """Runs batches in slices, for as long as that is shown to be exact.

    After guards have failed on several batches in a row, it pauses for ever more batches before it tries again.
    """

    def __init__(self, settings: SliceSettings, sizer: SliceSizer, guard: SliceGuard, reader: Reader) -> None:
        self._settings, self._sizer, self._guard = settings, sizer, guard
        self._passes, self._padding = Passes(reader), PaddingAuditor()
        self._last_failure: Rejection | None = None
        self._pause = self._next_pause = 0

    def begin(self, step: Step, samples: Samples) -> None:
        self._pause = max(0, self._pause - 1)

    def plan(self, step: Step, samples: Samples, options: Options) -> Plan | Rejection | None:
        if synced := step.norms.synced():
            return Rejection(Cause.COLLECTIVE, f"`{synced[0]}` is a SyncBatchNorm, which takes all samples at once")
        if not options.split_norms and not step.norms.ghost and step.norms.any_active():
            return Rejection(Cause.BATCH_NORM, f"batch norm (`{step.norms.active()[0]}`) mixes the samples")
        found = (
            self._trimmed(step, samples)
            if options.trim
            else self._sizer.cut_with_savings(step, samples, options.saving)
        )
        if not isinstance(found, tuple):
            return found
        cut, savings = found
        if cut.is_whole:  # the rungs of the whole batch see to that
            return None
        if step.gradients.needs_one_call:
            return Rejection(Cause.UNREADABLE_LOSS, step.gradients.needs_one_call)
        chooses = not options.accept_doubt and self._settings.recompute is None and self._settings.batch_dim == 0
        if chooses and (others := _other_samples(samples)):
            return Rejection(Cause.CANNOT_CUT, f"`{others}` seems to hold other samples, which each slice would repeat")
        if not options.accept_doubt and self._settings.recompute is not False:
            if self._guard.coupled:
                return Rejection(Cause.MIXES_SAMPLES, self._guard.coupled, lasting=True)
            if self._pause:
                return self._last_failure
        return Plan(self, options, cut, savings)

    def run(self, step: Step, plan: Plan, start: Rollback, scope: ExitStack) -> Outcome:
        accept_doubt = plan.options.accept_doubt or self._settings.reduction is not None

        def attempt() -> Outcome:
            try:
                with step.norms.refusing_switches():
                    return self._run(step, plan.cut, start, accept_doubt)
            except Rejected as rejected:
                if rejected.rejection.cause is Cause.STEP_ERROR:
                    start.restore()
                    self._guard.begin()
                raise

        try:
            return repeatable_errors(attempt)
        except Rejected as rejected:
            error = rejected.rejection.error
            if error and (accept_doubt or self._settings.recompute is False):
                raise StepFailed from error  # no other route will show whether the fault is the step's own
            raise

    def update(self, plan: Plan, failure: Rejection | None) -> None:
        self._sizer.update(plan, failure)
        if failure is None:
            self._next_pause = self._next_pause if plan.options.accept_doubt else 0
        elif failure.cause is Cause.RESTART:
            self._padding.audit_again()
        elif failure.is_failed_guard:
            self._last_failure = failure
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause or 2, _LONGEST_PAUSE)
            self._guard.coupled = failure.detail if failure.lasting else None

    def _run(self, step: Step, cut: Cut, start: Rollback, accept_doubt: bool) -> Outcome:
        guard = self._guard
        guard.audit_if_due(step, cut, last_resort=accept_doubt)
        guard.heed_audit(step, accept_doubt)
        with guard.following_settings(start.snapshot):
            done = self._passes.run(step, start, SliceParts(cut, guard.learnt), accept_doubt, guard)
        if done.record.objection:
            raise Rejected(Cause.CHANGES_STATE, done.record.objection)
        guard.check_hooks()
        guard.check_state(step, start.snapshot.changed())
        if step.learns and not done.record.terms and not accept_doubt:
            raise Rejected(Cause.DOUBT, "the step returned no loss for any slice")
        guard.check_logs(step, done.record, accept_doubt)
        guard.passed(step)
        route = "counted slices" if self._passes.counted else "slices"
        execution = Execution(route, cut.sizes, cut.padding is not None, split_norms=step.split_norms(cut.sizes))
        return Outcome(done.record.result(done.metrics), execution, done.seed, guard.learnt.denominators(done.record))

    def _trimmed(self, step: Step, samples: Samples) -> tuple[Cut, None] | Rejection | None:
        mask = self._settings.mask
        assert mask is not None
        if self._guard.coupled or (not step.learns and tree.at(step.batch, tuple(mask.split("."))) is None):
            return None
        if self._padding.harmless is not False:
            padding = Padding(samples, mask)
            cut = self._sizer.cut(step, samples, padding)
            if isinstance(cut, Rejection):
                return cut
            if self._padding.may_drop(step, padding, cut):
                return cut, None
        if self._padding.harmless is not False:
            return None
        return Rejection(Cause.USES_PADDING, self._padding.reason, lasting=True)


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
