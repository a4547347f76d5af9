"""How the parts of a batch get to the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from slicewise.batch.samples import copied


@dataclass(frozen=True)
class PrefetchHint:
    """The first part of a pass, described so that a transfer can make the same part of the next batch early.

    Attributes:
        batch: The running batch.
        key: Equal for parts that are made in the same way.
        of: Given another batch, a function that makes its part; None if that batch is not alike.
    """

    batch: Any
    key: object
    of: Callable[[Any], Callable[[], Any] | None]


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

    def begin(self, batch: Any) -> None:
        """A batch is about to run, and nothing of its state has been saved yet."""

    def move(self, batch: Any) -> Any:
        """Bring one part to the device."""
        return batch

    def arrive(self, batch: Any) -> Any:
        """Make a part that has been moved ready for the step. That may compute with it, so a proof must see it."""
        return batch

    @contextmanager
    def feed(
        self, parts: Sequence[Callable[[], Any]], prefetch_hint: PrefetchHint | None = None
    ) -> Iterator[Callable[[], Any]]:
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
