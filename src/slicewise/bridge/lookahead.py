"""Looks at the next training batch before Lightning fetches it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from slicewise.bridge import loop
from slicewise.bridge.packages import Trainer
from slicewise.state.randomness import RandomState


class _Peekable:
    """An iterator whose next item, or next error, can be fetched early. Every fetch goes through `fetch`."""

    def __init__(self, source: Iterator[Any], fetch: Callable[[Iterator[Any]], Any]) -> None:
        self._source, self._fetch = source, fetch
        self._early: list[Any] = []

    def fetch_early(self) -> None:
        if not self._early:
            try:
                self._early.append(self._fetch(self._source))
            except Exception as error:  # StopIteration too: it belongs to the next fetch
                self._early.append(error)

    def peek(self) -> Any:
        return self._early[0][0] if self._early and not isinstance(self._early[0], Exception) else None

    def __next__(self) -> Any:
        item = self._early.pop() if self._early else self._fetch(self._source)
        if isinstance(item, Exception):
            raise item
        return item

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)


class Lookahead:
    """Fetches training batches one step early, where that does not change the run.

    A loader without workers may draw from the generators that the step draws from, and fetching early would change
    the order of their draws. So it takes an ordinary fetch without a draw to start, and any draw ends it for good.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._loader_draws: bool | None = None

    def fetch(self) -> None:
        """Fetch the next batch. Call this before a batch saves the generators, so that no rewind undoes a draw."""
        fetcher = self._fetcher()
        if fetcher is None or fetcher.batches or self._loader_draws:
            return
        # A loader with a state would be checkpointed one batch too far.
        if self._trainer.global_step + 1 == self._trainer.max_steps or any(
            hasattr(source, "state_dict") for source in fetcher.combined_loader.flattened
        ):
            return
        if not isinstance(fetcher.iterator, _Peekable):
            fetcher.iterator = _Peekable(fetcher.iterator, self._watched_next)
        if self._loader_draws is False:
            fetcher.iterator.fetch_early()

    def next_batch(self) -> Any:
        """The batch that will be trained on next, or None if it has not been fetched."""
        fetcher = self._fetcher()
        if fetcher is None:
            return None
        if fetcher.batches:  # Lightning itself fetches ahead from a loader without a length
            return fetcher.batches[0][0]
        return fetcher.iterator.peek() if isinstance(fetcher.iterator, _Peekable) else None

    def _fetcher(self) -> Any:
        """Lightning's fetcher, if another batch follows and the step will get it as the loader made it."""
        trainer = self._trainer
        if not trainer.training or trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            return None
        if loop.overrides_batch_hook(trainer, "on_before_batch_transfer"):
            return None
        return trainer.fit_loop._data_fetcher

    def _watched_next(self, source: Iterator[Any]) -> Any:
        if self._loader_draws:
            return next(source)
        generators = RandomState(torch.device("cpu"))
        item = next(source)
        self._loader_draws = bool(generators.moved())
        return item
