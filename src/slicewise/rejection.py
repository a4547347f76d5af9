"""Why a route did not run a batch."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TypeVar

T = TypeVar("T")


class Cause(str, Enum):
    """The kinds of reason. Each equals its text, so that users can test for one without an import."""

    TOO_LARGE = "too large"
    OUT_OF_MEMORY = "out of memory"
    RESTART = "restart"  # something was learnt on the way, and the route can try again with it
    CANNOT_CUT = "cannot be cut"
    USES_PADDING = "uses padding"
    MIXES_SAMPLES = "mixes samples"
    UNREADABLE_LOSS = "unreadable loss"
    CHANGES_STATE = "changes state"
    HOOK = "hook"
    BATCH_NORM = "batch norm"
    COLLECTIVE = "collective"
    OUTPUTS_DIFFER = "outputs differ"
    STEP_ERROR = "step error"
    INTERNAL_ERROR = "internal error"


@dataclass(frozen=True)
class Rejection:
    """Why one way to run a batch was not taken, or was given up.

    Attributes:
        cause: The kind of reason. Code tests this, never `detail`.
        detail: The reason in words that can follow "because".
        error: The exception behind it.
        route: The way that was rejected.
        unfollowed: The class of a submodule that could not be followed, and that `independent` could name.
        is_inherited: It was found for an earlier batch.
    """

    cause: Cause
    detail: str
    error: BaseException | None = None
    route: str = ""
    unfollowed: str | None = None
    is_inherited: bool = False

    @property
    def allows_retry(self) -> bool:
        """Whether the same route may try again, with what it has learnt."""
        return self.cause in (Cause.OUT_OF_MEMORY, Cause.RESTART)

    @property
    def is_shortage(self) -> bool:
        """Whether memory ran out, or would have passed the cap."""
        return self.cause in (Cause.OUT_OF_MEMORY, Cause.TOO_LARGE)

    @property
    def rules_out_slices(self) -> bool:
        """Whether it speaks against calling the step on parts of the batch, however much memory there is."""
        return not self.allows_retry and self.cause not in (Cause.TOO_LARGE, Cause.USES_PADDING, Cause.BATCH_NORM)

    def without_traceback(self) -> "Rejection":
        """Make it safe to keep. Its error's traceback would hold the failed call's tensors, so only the text stays."""
        error = self.error
        if error is not None and error.__traceback__ is not None:
            error.__cause__ = _TracebackText("\n" + "".join(traceback.format_exception(error)))
            error.__context__ = error.__traceback__ = None
        return self


class _TracebackText(Exception):
    """Shows where an error was first raised."""


class Rejected(Exception):
    """Ends an attempt at a batch. The engine restores the state and chooses again.

    Attributes:
        rejection: Why.
        repeated: The step's error has come twice on the same samples.
    """

    def __init__(
        self, cause: Cause, detail: str, error: BaseException | None = None, unfollowed: str | None = None
    ) -> None:
        super().__init__(detail)
        self.rejection = Rejection(cause, detail, error, unfollowed=unfollowed)
        self.repeated = False


class Restart(BaseException):
    """Something has been learnt on the way, so the step must start again. Its text can follow "because".

    It passes through the user's code, whose `except Exception` must not catch it.
    """


class StepFailed(Exception):
    """Carries an error of the step's own, as its cause, past the engine's fallbacks and out to the user."""


def repeatable_errors(attempt: Callable[[], T]) -> T:
    """Make an attempt that leaves no trace. If the step fails in it, make it again.

    An error that comes back is taken to be about running on a part of the batch. One that does not, such as a
    failed read, would have ended a stock run, and must not be swallowed. The attempt must take the same samples each
    time, so code that picks some calls this function itself, after it has picked them.
    """
    try:
        return attempt()
    except Rejected as rejected:
        if rejected.rejection.cause is not Cause.STEP_ERROR or rejected.repeated:
            raise
        first = rejected.rejection.without_traceback().error
    try:
        attempt()
    except Rejected as rejected:
        rejected.repeated = True
        raise
    raise StepFailed from first
