"""Runs under a cap, measured by torch's own profiler rather than by slicewise's meter."""

import gc
from itertools import accumulate
from unittest import mock

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

from slicewise import MicroBatch
from tests.support import ROUNDING, Net, Witness, distance, fit, weights


class Peak(L.Callback):
    """The most bytes that the last batch allocated at once, beyond what it found."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.profiler = None
        if batch_idx == trainer.num_training_batches - 1:
            gc.collect()  # what an earlier test has left would be freed in the middle
            self.profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
            self.profiler.start()

    def on_train_batch_end(self, *_):
        if profiler := vars(self).pop("profiler", None):
            profiler.stop()
            events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
            self.bytes = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"), default=0)

    on_exception = on_train_batch_end


class Centre(nn.Module):
    """Mixes the positions of a sample, as attention does."""

    def forward(self, x):
        return x - 0.5 * x.mean(1, keepdim=True)


class Residual(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.path = nn.Sequential(nn.Linear(12, 48), middle, nn.Tanh(), nn.Linear(48, 12), Centre())

    def forward(self, x):
        return x + 0.3 * self.path(x)


def pooled(module, batch):
    return F.cross_entropy(module.body(batch[0]).mean(1), batch[1])


def deep(middle=nn.Identity, step=pooled, depth=10, kind=Net, **attributes):
    """Builds a network of residual blocks, for inputs of [samples, length, 4]."""

    def build():
        torch.manual_seed(0)
        module = kind(step, *(Residual(middle()) for _ in range(depth)), **attributes)
        assert isinstance(module.body[1], Witness)
        return module

    return build


class Stemmed(nn.Module):
    """A wide stem of sibling layers, and narrow blocks."""

    def __init__(self, looks):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv1d(32, 512, 1), nn.BatchNorm1d(512), nn.ReLU(inplace=True)
        self.pool, self.looks = nn.AvgPool2d((16, 1)), looks
        self.blocks = nn.Sequential(*(Residual(nn.BatchNorm1d(32)) for _ in range(2)))

    def forward(self, x):
        x = self.norm(self.conv(x))
        assert not self.looks or x.shape[1] == 512
        return self.blocks(self.pool(self.relu(x)))


def stemmed(looks=False):
    """A network for clips of length 32. It may look at a result inside its stem."""
    torch.manual_seed(0)
    return Net(pooled, Stemmed(looks))


def clips(samples, length, batches=2):
    chance = torch.Generator().manual_seed(0)
    return [
        (torch.randn(samples, length, 4, generator=chance).double(), torch.randint(6, (samples,), generator=chance))
        for _ in range(batches)
    ]


def fit_capped(build, batches, share, *callbacks, route, rows=None, reference=(), options=None, **arguments):
    """Train in a share of stock's activation memory, and require that cap, stock's weights and stock's buffers."""
    options = {"accelerator": "cpu", **(options or {})}
    want = fit(build(), batches, *reference, whole := Peak(), **options)
    cap = int(3 * weights(want.module).nbytes + share * whole.bytes)
    callback = MicroBatch(
        memory=cap + sum(t.nbytes for t in batches[0]) if isinstance(batches[0], tuple) else cap, **arguments
    )
    with mock.patch("slicewise.memory.budget._MOST_GROWTH", 0):  # the test process grows for reasons of its own
        got = fit(build(), batches, callback, *callbacks, peak := Peak(), route=route, rows=rows, **options)
    assert peak.bytes <= cap, f"the peak is {peak.bytes / cap:.1%} of the cap"
    assert distance(got.moved, want.moved) < ROUNDING
    torch.testing.assert_close(dict(got.module.named_buffers()), dict(want.module.named_buffers()))
    return got, want
