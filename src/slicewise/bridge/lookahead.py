"""Looks at the next training batch before Lightning fetches it."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer

from slicewise.bridge import loop


class _Peekable:
    """An iterator whose next item, or next error, can be fetched early."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source = source
        self._early: list[Any] = []

    def peek(self) -> Any:
        if not self._early:
            try:
                self._early.append(next(self._source))
            except Exception as error:  # StopIteration too: it belongs to the next fetch
                self._early.append(error)
        return None if isinstance(self._early[0], Exception) else self._early[0][0]

    def __next__(self) -> Any:
        item = self._early.pop() if self._early else next(self._source)
        if isinstance(item, Exception):
            raise item
        return item

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)


def next_batch(trainer: Trainer) -> Any:
    """The batch that will be trained on next, or None if there is none or fetching it early would change the run."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    if not trainer.training or fetcher is None or trainer.fit_loop.epoch_loop._num_ready_batches_reached():
        return None
    if any(
        loop.overrides(owner, "on_before_batch_transfer")
        for owner in (trainer.lightning_module, loop.datamodule(trainer))
        if owner
    ):
        return None  # the step will get another batch than the loader's
    if fetcher.batches:  # Lightning itself fetches ahead from a loader without a length
        return fetcher.batches[0][0]
    # A loader with a state would be checkpointed one batch too far.
    if trainer.global_step + 1 == trainer.max_steps or any(
        hasattr(source, "state_dict") for source in fetcher.combined_loader.flattened
    ):
        return None
    if not isinstance(fetcher.iterator, _Peekable):
        fetcher.iterator = _Peekable(fetcher.iterator)
    return fetcher.iterator.peek()
