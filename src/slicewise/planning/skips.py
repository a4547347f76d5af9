"""Tells the batches on which a step has returned early. What they took says nothing of the next batch."""

from slicewise.memory.meter import Meter

_MOST_WITHOUT_LAYERS = 64  # a step that has used no weights in its first so many batches has none


class Skips:
    """What the meters have seen of one loader's step."""

    def __init__(self) -> None:
        self._batches, self._has_layers = 0, False
        self._seen: set[bool] = set()  # whether each run of this batch has used the layers

    def note(self, meter: Meter) -> None:
        """The step has run under a meter, in an attempt or in a trial."""
        self._seen.add(meter.saw_layers)
        self._has_layers |= meter.saw_layers

    @property
    def is_skipping(self) -> bool:
        """Whether no run of this batch has used the layers."""
        return self._seen == {False} and (self._has_layers or self._batches < _MOST_WITHOUT_LAYERS)

    def end_batch(self) -> bool:
        """True if it was skipped."""
        was_skipped, self._seen = self.is_skipping, set()
        self._batches += 1
        return was_skipped
