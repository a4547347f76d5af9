"""Counts the time that slicewise adds to the steps, by the host's clock."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter
from typing import Literal, get_args

Activity = Literal["planning", "extra passes", "transfers"]

_PATIENCE = 2.0  # seconds of planning for one batch, after which it is shown
_running: "Stopwatch | None" = None  # no context variable, since autograd has threads of its own


class Display:
    """Shows the user what slicewise is doing. This one shows nothing."""

    def profile(self, activity: Activity) -> AbstractContextManager[object]:
        """Surrounds an activity, for a profiler."""
        return nullcontext()

    def show(self, doing: str) -> None:
        """Planning is taking long, and has come to its next part."""

    def hide(self) -> None:
        """The batch has ended."""


class Stopwatch:
    """The time of one loader's batches. Each moment counts for one activity: planning, or else the innermost.

    Attributes:
        seconds: The time of each activity so far.
    """

    def __init__(self, display: Display) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(get_args(Activity), 0.0)
        self._display = display
        self._open: list[Activity] = []
        self._before_batch = dict(self.seconds)
        self._batch_began = self._counted_until = perf_counter()

    def begin_batch(self) -> None:
        """What is `timed` from now on counts here, and so does the update that follows the batch."""
        global _running
        _running, self._before_batch, self._batch_began = self, dict(self.seconds), perf_counter()

    def end_batch(self) -> None:
        """There is no more to wait for."""
        self._display.hide()

    def write_off(self) -> None:
        """An attempt has failed, so all the batch's time so far was planning."""
        self.seconds.update(self._before_batch)
        self.seconds["planning"] += perf_counter() - self._batch_began

    def tell(self, doing: str) -> None:
        """Show what comes next, if the batch has been planned for a while."""
        self._count()
        if self.seconds["planning"] - self._before_batch["planning"] > _PATIENCE:
            self._display.show(doing)

    @contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        """Surrounds an activity."""
        if activity in self._open or "planning" in self._open:
            yield
            return
        self._count()
        self._open.append(activity)
        try:
            with self._display.profile(activity):
                yield
        finally:
            self._count()
            self._open.remove(activity)

    def _count(self) -> None:
        now = perf_counter()
        if self._open:
            self.seconds[self._open[-1]] += now - self._counted_until
        self._counted_until = now


@contextmanager
def timed(activity: Activity, doing: str = "") -> Iterator[None]:
    """Surrounds an activity of the running batch. A user who waits may be told what it is `doing`."""
    if _running and doing:
        _running.tell(doing)
    with _running.timing(activity) if _running else nullcontext():
        yield


def stop_timing() -> None:
    """The run has ended."""
    global _running
    _running = None
