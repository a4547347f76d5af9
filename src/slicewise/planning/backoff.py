"""What failed attempts have shown about the size that fits."""

import math

_FIRST_PATIENCE, _MOST_PATIENCE = 8, 512  # batches


class Backoff:
    """A ceiling on the size of one kind of plan, in any unit that grows with its memory.

    After memory has run out, the ceiling closes in between what has run and what has failed, and in time it rises
    again, since the shortage may pass. The meter would stop the same plan again, so after that it drops and stays.

    Attributes:
        has_failed: A failure is remembered.
    """

    def __init__(self, first_cut: float = 0.85) -> None:
        """A plan that the meter has stopped is followed by one of `first_cut` times its size."""
        self._first_cut = first_cut
        self.reset()

    def reset(self) -> None:
        """Lift the ceiling."""
        self.has_failed = self._is_settled = False
        self._failed, self._good = math.inf, 0.0
        self._calm = 0  # batches since the last failure
        self._repeats = 0  # failures in a row that were no smaller
        self._patience, self._cut = _FIRST_PATIENCE, self._first_cut

    @property
    def ceiling(self) -> float:
        """The largest size to try next."""
        if self._calm >= self._patience:
            return self._failed * 1.25 ** min(self._calm - self._patience, 64)
        if not self._good:
            return self._failed / 2
        is_close = self._is_settled or self._calm == 0 or self._good >= 0.9 * self._failed
        return self._good if is_close else (self._good + self._failed) / 2

    def failed(self, size: float, by_meter: bool) -> None:
        """A plan of this size has run out of memory, or has been stopped by the meter."""
        if self._calm >= self._patience:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._repeats = self._repeats + 1 if size >= self._failed else 1
        self._failed, self._calm = min(size, self._failed), 0
        self.has_failed, self._is_settled = True, by_meter
        if by_meter:
            self._good, self._cut = self._cut * self._failed, max(self._cut**2, 0.5)
            self._repeats, self._patience = 2, _MOST_PATIENCE
        elif self._good >= size:
            self._good = 0.0

    def passed(self, size: float) -> None:
        """A plan of this size has run."""
        if size >= self._failed:
            self.reset()
        elif self.has_failed:
            self._good, self._cut = max(self._good, size), self._first_cut

    def count_batch(self) -> None:
        """A new batch has come."""
        self._calm += self.has_failed

    def forget_earlier_batches(self) -> None:
        """Keep only what the running batch has shown."""
        if self._calm:
            self.reset()

    def rules_out(self, size: float) -> bool:
        """Whether a plan of this size has just failed twice, the second time after memory was released."""
        return self._repeats >= 2 and size >= self._failed and self._calm < self._patience
