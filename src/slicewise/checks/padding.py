"""Checks that a step does not notice when padding is dropped."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from slicewise.batch.trim import Padding
from slicewise.checks.observation import checking, observe
from slicewise.memory.oom import is_out_of_memory
from slicewise.rejection import Rejected
from slicewise.state.compare import tolerance
from slicewise.step.cut import Cut
from slicewise.step.result import StepResult
from slicewise.step.step import Step

_PADDED = ("the output",)  # in training, zeros take the place of what the step returns for padding


class PaddingCheck:
    """Checks the trimming of one loader's batches.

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
        self._passed: set[Hashable] = set()  # the pad values of the batches that passed
        self._done: set[Hashable] = set()  # what the step did in those
        self._is_fresh = False

    def refuse(self, reason: str) -> None:
        """Trimmed slices have been seen to differ in more than their length."""
        self.harmless, self.reason = False, reason

    def is_new(self, done: frozenset[Hashable]) -> bool:
        """Whether the step has done something that no check has met, so that the batch must be checked."""
        if self._is_fresh or done <= self._done:
            self._done |= done
            return False
        self._passed.clear()
        return True

    def may_drop(self, step: Step, padding: Padding, cut: Cut) -> bool:
        """Whether this batch can be trimmed."""
        self._is_fresh = padding.pad_values not in self._passed
        if self._is_fresh:
            try:
                found = _compare(step, padding, min(2, cut.limit), cut.constraints.multiple_of)
            except Rejected as rejected:
                found, self.reason = False, f"it could not be checked, since {rejected.rejection.detail}"
            self.harmless = self.harmless if found is None else found
            if found:
                self._passed.add(padding.pad_values)
        return bool(self.harmless) and padding.pad_values in self._passed


def _compare(step: Step, padding: Padding, count: int, group: int) -> bool | None:
    """Compare a few samples with and without their padding. None if this batch cannot tell.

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
                with checking(step, autocast) as running:
                    parts = padding.samples.take(indices), padding.take(indices).batch
                    padded, trimmed = (observe(step, running, partial(_call, step, part)) for part in parts)
                    bound = tolerance(step.module, step.device)
            except Exception as error:
                if not (isinstance(error, Rejected) or is_out_of_memory(error)):
                    raise
                if not autocast:
                    continue
                if isinstance(error, Rejected):
                    raise
                return None
            if not step.learns:
                return padded.difference(trimmed, bound) is None
            if padded.gradient.any() and padded.gradient.isfinite().all():
                return padded.difference(trimmed, bound, but=_PADDED) is None
            break
    return None


def _call(step: Step, part: Any) -> StepResult:
    return step.call_on_part(step.send(part))
