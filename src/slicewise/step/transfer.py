"""How the parts of a batch get to the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from slicewise.batch.samples import copied


class Transfer:
    """Gets parts of the batch to the device. This one is for a batch that is there already.

    Attributes:
        streams: The batch is on the host.
        loader: The index of its loader.
        touched: The module's attributes that transfer hooks have set, which are not the step's doing.
    """

    streams = False
    loader = 0

    def __init__(self) -> None:
        self.touched: set[str] = set()

    def move(self, batch: Any) -> Any:
        """Bring one part to the device."""
        return batch

    def arrive(self, batch: Any) -> Any:
        """Make a part that has been moved ready for the step. That may compute with it, so a proof must see it."""
        return batch

    @contextmanager
    def feed(self, parts: Sequence[Callable[[], Any]]) -> Iterator[Callable[[], Any]]:
        """A function that moves a copy of the next part at each call. `parts` may return views of the batch."""
        remaining = list(reversed(parts))
        yield lambda: self.move(copied(remaining.pop()()))

    def copy_ahead(self) -> None:
        """The device has work queued, so now is the time to copy the next parts."""

    def retrieve(self, output: Any, wait: bool = False) -> Any:
        """Put a part's output where it should stay. Unless told to `wait`, it is there when the feed ends."""
        return output

    @property
    def ahead(self) -> int:
        """How many parts may be on the device beside the one that is running."""
        return 0
