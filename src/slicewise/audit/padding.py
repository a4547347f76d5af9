"""Checks that a step does not notice when padding is dropped."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from slicewise.audit.observation import audit_trial, observe, observe_pair
from slicewise.audit.schedule import AuditSchedule
from slicewise.batch.trim import Padding
from slicewise.loss.compare import tolerance
from slicewise.memory.oom import is_out_of_memory
from slicewise.rejection import Rejected
from slicewise.step.cut import Cut
from slicewise.step.result import StepResult
from slicewise.step.step import Step


class PaddingAuditor:
    """Audits the trimming of one loader's batches.

    Attributes:
        harmless: Whether dropping padding changes nothing; None until a batch has shown that.
        reason: Why it is not harmless, if it is not.
    """

    def __init__(self) -> None:
        self.harmless: bool | None = None
        self.reason = (
            "the result changes when padding is dropped. The step uses padded positions, for instance by pooling or "
            "averaging without the mask"
        )
        self._schedule = AuditSchedule()
        self._audited: set[Hashable] = set()  # the pad values of the batches that passed

    def audit_again(self) -> None:
        """The step does something new, which may use the padding."""
        self._audited.clear()

    def may_drop(self, step: Step, padding: Padding, cut: Cut) -> bool:
        """Whether this batch can be trimmed."""
        if padding.pad_values not in self._audited or self._schedule.due:
            try:
                found = _compare(step, padding, min(2, cut.limit), cut.constraints.multiple_of)
            except Rejected as rejected:
                found, self.reason = False, f"it could not be checked, since {rejected.rejection.detail}"
            self.harmless = self.harmless if found is None else found
            if found:
                self._audited.add(padding.pad_values)
        self._schedule.count_batch()
        return bool(self.harmless) and padding.pad_values in self._audited


def _compare(step: Step, padding: Padding, count: int, group: int) -> bool | None:
    """Compare a few samples with and without their padding. None if this batch cannot tell.

    In training the gradients must agree; in evaluation, all that the step logs, keeps and returns.

    Raises:
        Rejected: The step fails on those samples.
    """
    order = padding.longest_first()
    # The shortest samples lose the most padding, but may have nothing to score.
    for indices in (order[-count:], order[len(order) // 2 :][:count]):
        if group > 1:
            first = min(indices[0], padding.samples.count - group) // group * group
            indices = list(range(first, first + group))
        if not any(padding.dropped(indices)):
            continue
        for autocast in (False, True):
            try:
                with audit_trial(step, autocast) as running, step.norms.fixed():
                    parts = padding.samples.take(indices), padding.take(indices).batch
                    whole, cut = (partial(observe, step, running, partial(_call, step, part)) for part in parts)
                    bound = tolerance(step.module, step.device)
                    padded, trimmed = observe_pair(whole, cut, bound)
            except Exception as error:
                if not (isinstance(error, Rejected) or is_out_of_memory(error)):
                    raise
                if not autocast:
                    continue
                if isinstance(error, Rejected):
                    raise
                return None
            if not step.learns:
                return padded.equals(trimmed, bound) and not padded.appended
            if padded.gradient.any() and padded.gradient.isfinite().all():
                return padded.same_gradient(trimmed, bound)
            break
    return None


def _call(step: Step, part: Any) -> StepResult:
    return step.call_on_part(step.send(part))
