"""When to measure a step again, which may have come to do more."""

# Powers of two alone would never meet what a step does on every third or fifth batch.
_OFF_BEAT = (3, 210)
_STEADY_GAP = 1021  # a prime


class Schedule:
    """Is due at batches 0, 1, 2, 4, 8 and so on up to 512, at 3 and 210, and at every 1,021st."""

    def __init__(self) -> None:
        self._age = 0

    @property
    def due(self) -> bool:
        """Whether this batch is one of those."""
        power_of_two = self._age & (self._age - 1) == 0 and self._age < _STEADY_GAP
        return power_of_two or self._age in _OFF_BEAT or self._age % _STEADY_GAP == 0

    def count_batch(self) -> None:
        """A batch has run."""
        self._age += 1
