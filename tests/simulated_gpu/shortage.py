"""Runs on a simulated card that has a share of what stock Lightning needs."""

import gc

import lightning as L
import torch

from tests.support import ROUNDING, distance, fit

MIB = 2**20


class Needs(L.Callback):
    """The bytes that a run holds before an update, and at its peak, beyond those of earlier runs."""

    def __init__(self):
        self.held = self.peak = 0

    def setup(self, *_, **__):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self._before = torch.cuda.memory_allocated()

    def on_train_batch_end(self, *_):
        self.held = max(self.held, torch.cuda.memory_allocated() - self._before)
        self.peak = torch.cuda.max_memory_allocated() - self._before

    def at(self, share):
        """What is held, and a share of the activations."""
        return int(self.held + share * (self.peak - self.held))


class Shrink(L.Callback):
    """Leaves a run so many bytes, from its start or from some batch on."""

    def __init__(self, card, size, from_batch=None):
        self._card, self._size, self._from_batch = lambda: card, size, from_batch

    def setup(self, *_, **__):
        gc.collect()
        torch.cuda.empty_cache()
        self._size += torch.cuda.memory_reserved()
        if self._from_batch is None:
            self._card().resize(self._size)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == self._from_batch:
            torch.cuda.empty_cache()
            self._card().resize(self._size)

    def teardown(self, *_, **__):
        self._card().resize(2**30)

    on_exception = teardown


def fit_short(card, build, batches, share, *callbacks, reference=tuple, from_batch=None, bound=ROUNDING, **options):
    """Train on a card with a share of stock's activations, and require a real shortage and stock's weights."""
    want = fit(build(), batches, *reference(), needs := Needs(), accelerator="cuda", **options)
    shrink, failures = Shrink(card, needs.at(share), from_batch), card.failures
    got = fit(build(), batches, *callbacks, *reference(), shrink, accelerator="cuda", **options)
    assert card.failures > failures
    assert distance(got.moved, want.moved) < bound
    torch.testing.assert_close(dict(got.module.named_buffers()), dict(want.module.named_buffers()))
    return got, want
