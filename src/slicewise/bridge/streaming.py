"""Feeds the engine from a batch that stays on the host."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from typing_extensions import override

from slicewise.batch.prefetch import Prefetcher
from slicewise.bridge import loop
from slicewise.bridge.packages import Trainer
from slicewise.memory.device import release_pinned
from slicewise.step.transfer import Transfer
from slicewise.stopwatch import timed


class HostTransfer(Transfer):
    """Sends parts through the user's batch-transfer hooks, and works ahead of the computation."""

    streams = True

    def __init__(self, trainer: Trainer, prefetch: int, outputs_to_host: bool) -> None:
        super().__init__()
        self._trainer, self._outputs_to_host = trainer, outputs_to_host
        only_moves = not loop.overrides_batch_hook(trainer, "transfer_batch_to_device")
        self._prefetcher = Prefetcher(trainer.strategy.root_device, prefetch, self.move, only_moves)

    def close(self) -> None:
        """Stop working ahead, and give back the pinned memory that it took."""
        self._prefetcher.close()
        release_pinned()

    @property
    @override
    def ahead(self) -> int:
        return self._prefetcher.depth

    @override
    def move(self, batch: Any) -> Any:
        return self._hook("transfer_batch_to_device", batch, self._trainer.strategy.root_device)

    @override
    def arrive(self, batch: Any) -> Any:
        return self._hook("on_after_batch_transfer", batch)

    @override
    @contextmanager
    def feed(self, parts: Sequence[Callable[[], Any]]) -> Iterator[Callable[[], Any]]:
        with self._prefetcher.feed(parts) as next_part:
            yield timed("transfers")(next_part)

    @override
    def copy_ahead(self) -> None:
        self._prefetcher.copy_ahead()

    @override
    def retrieve(self, output: Any, wait: bool = False) -> Any:
        if not self._outputs_to_host:
            return output
        output = self._prefetcher.to_host(output)
        if wait:
            self._prefetcher.wait_for_outputs()
        return output

    def _hook(self, name: str, *args: Any) -> Any:
        attributes = vars(self._trainer.lightning_module)
        before = dict(attributes)
        part = loop.call_batch_hook(self._trainer, name, *args, self.loader)
        self.touched.update(key for key, value in attributes.items() if before.get(key, self) is not value)
        return part
