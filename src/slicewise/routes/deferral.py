"""The rung that turns on deferred logits."""

from collections.abc import Callable
from contextlib import ExitStack

from slicewise.batch.samples import Samples
from slicewise.errors import Notices
from slicewise.layers.logits.head import DeferredHeads, has_wide_head
from slicewise.rejection import Cause, Rejected, Rejection
from slicewise.routes.base import Options, Outcome, Plan, Route
from slicewise.routes.remedies import Remedies
from slicewise.step.cut import Cut
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step


class Deferral(Route):
    """Runs nothing itself. It does what `ChunkedCrossEntropy` does, and sends the batch back to the first rung.

    Deferral stays on for the loader, since it costs little and every measurement depends on it.
    """

    def __init__(self, remedies: Remedies, forget: Callable[[], None], notices: Notices) -> None:
        self._remedies, self._forget, self._notices = remedies, forget, notices
        self._promising: bool | None = None

    def plan(self, step: Step, samples: Samples, options: Options) -> Plan | None:
        if self._promising is None:
            self._promising = has_wide_head(step.module)
        return Plan(self, options, Cut.whole(samples)) if self._promising and not self._remedies.heads else None

    def run(self, step: Step, plan: Plan, start: Rollback, scope: ExitStack) -> Outcome:
        self._remedies.defer(DeferredHeads(step.module, None, self._notices))
        raise Rejected(Cause.RESTART, "the logits are deferred from here on")

    def update(self, plan: Plan, failure: Rejection | None) -> None:
        self._forget()
