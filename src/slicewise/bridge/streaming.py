"""Feeds the engine from a batch that stays on the host."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import override

from slicewise.batch import tree
from slicewise.batch.prefetch import Part, Prefetcher, link_to
from slicewise.bridge import loop
from slicewise.bridge.lookahead import Lookahead
from slicewise.bridge.packages import Trainer
from slicewise.errors import SlicingError
from slicewise.memory.device import release_pinned
from slicewise.step.transfer import PrefetchHint, Transfer


class HostTransfer(Transfer):
    """Sends parts through the user's batch-transfer hooks, and works ahead of the computation."""

    streams = True

    def __init__(self, trainer: Trainer, prefetch: int, outputs_to_host: bool) -> None:
        super().__init__()
        self._trainer, self._outputs_to_host = trainer, outputs_to_host
        own_transfer = loop.overrides_batch_hook(trainer, "transfer_batch_to_device")
        self._prefetcher = Prefetcher(link_to(trainer.strategy.root_device, own_transfer), prefetch)
        self._lookahead = Lookahead(trainer)
        self._can_use_next = True  # the last training batch was cut in a way that can be guessed for the next
        self._early: tuple[Any, object, Part] | None = None  # the next batch, what identifies its first part, and that

    def close(self) -> None:
        """Stop working ahead, and give back the pinned memory that it took."""
        self._early = None
        self._prefetcher.close()
        release_pinned()

    @property
    @override
    def ahead(self) -> int:
        return self._prefetcher.depth

    @override
    def begin(self, batch: Any) -> None:
        if not (self._trainer.training and self._prefetcher.depth and self._can_use_next):
            return
        self._can_use_next, before = False, _identity(batch)
        self._lookahead.fetch()
        if _identity(batch) != before:
            raise SlicingError(
                "The loader overwrote the running batch when it made the next one. Have it return new tensors, or "
                "use `prefetch=0`."
            )

    @override
    def move(self, batch: Any) -> Any:
        return self._hook("transfer_batch_to_device", batch, self._trainer.strategy.root_device)

    @override
    def arrive(self, batch: Any) -> Any:
        return self._hook("on_after_batch_transfer", batch)

    @override
    @contextmanager
    def feed(
        self, parts: Sequence[Callable[[], Any]], prefetch_hint: PrefetchHint | None = None
    ) -> Iterator[Callable[[], Any]]:
        first: Callable[[], Any] | Part = parts[0]
        self._can_use_next |= prefetch_hint is not None and self._trainer.training
        if prefetch_hint and self._early and self._trainer.training:
            if self._early[1] == (_identity(prefetch_hint.batch), prefetch_hint.key):
                first, self._early = self._early[2], None
            elif self._early[0] is not self._lookahead.next_batch():
                self._early = None

        def next_part() -> Any:
            part = self._prefetcher.next(self.move)
            if prefetch_hint and self._early is None and self._prefetcher.has_room:
                self._read_next_batch(prefetch_hint)
            return part

        self._prefetcher.begin([first, *parts[1:]])
        del first  # it would stay in memory for the whole pass
        try:
            yield next_part
        finally:
            self._prefetcher.end()
            self._prefetcher.link.drain()

    @override
    def copy_ahead(self) -> None:
        self._prefetcher.copy_ahead(self.move, self._early and self._early[2])

    @override
    def retrieve(self, output: Any, wait: bool = False) -> Any:
        if not self._outputs_to_host:
            return output
        output = self._prefetcher.link.to_host(output)
        if wait:
            self._prefetcher.link.drain()
        return output

    def _read_next_batch(self, prefetch_hint: PrefetchHint) -> None:
        """Guess that the next batch will be cut as this one was."""
        batch = self._lookahead.next_batch()
        # A hook could edit a writable array before the batch starts, and nothing would show it.
        editable = any(isinstance(leaf, np.ndarray) and leaf.flags.writeable for _, leaf in tree.coarse_leaves(batch))
        if batch is not None and not editable and (take := prefetch_hint.of(batch)):
            self._early = batch, (_identity(batch), prefetch_hint.key), self._prefetcher.read(take)

    def _hook(self, name: str, *args: Any) -> Any:
        attributes = vars(self._trainer.lightning_module)
        before = dict(attributes)
        part = loop.call_batch_hook(self._trainer, name, *args, self.loader)
        self.touched.update(key for key, value in attributes.items() if before.get(key, self) is not value)
        return part


def _identity(batch: Any) -> list[object]:
    """Changes if any leaf is replaced, or any tensor is edited."""
    return [(path, id(leaf), _edition(leaf)) for path, leaf in tree.coarse_leaves(batch)]


def _edition(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return 0 if leaf.is_inference() else leaf._version
    return copy.copy(leaf) if tree.is_flat(leaf) else None
