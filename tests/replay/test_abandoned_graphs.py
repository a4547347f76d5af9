"""A checkpointed graph that gets no backward pass is freed. No collector sees a cycle that leads through a graph."""

import gc

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from slicewise import MicroBatch
from slicewise.replay.checkpointed import CheckpointedBlock
from tests.capped import Residual, clips
from tests.support import Gate, Net, fit_both, in_trial, out_of_memory


class Cache:
    last = None


class Caching(Residual):
    """Leaves its result in an argument, as attention does in a key-value cache."""

    def forward(self, x, cache=None):
        x = super().forward(x)
        if cache is not None:
            cache.last = x
        return x


def features(module, x, cache=None):
    return module.block(module.body[1](x), cache)


def loss_of(module, hidden, labels):
    return F.cross_entropy(module.body[-1](hidden).mean(1), labels)


def fails_after_its_loss(module, batch):
    """The proof's totals then have their places in the graph, and the block has the proof's patches."""
    hidden = features(module, batch[0])
    return loss_of(module, module.limit(hidden), batch[1]).sqrt()


def fails_with_a_cache(module, batch):
    return loss_of(module, module.limit(features(module, batch[0], Cache())), batch[1])


def fails_in_a_trial(module, batch):
    hidden = features(module, batch[0], Cache())
    if in_trial() and torch.is_grad_enabled() and len(hidden) == 2:
        out_of_memory()
    return loss_of(module, hidden, batch[1])


def needs_counting(module, batch):
    """The first pass ends before its last backward pass, and the counting pass of the next batch runs none."""
    assert living_blocks() <= module.blocks_before
    hidden = features(module, batch[0], Cache())
    return loss_of(module, hidden, batch[1]) * hidden.square().mean()


def living_blocks():
    gc.collect()
    return sum(type(one) is CheckpointedBlock for one in gc.get_objects())


@pytest.mark.parametrize(
    ("step", "arguments", "route"),
    [
        (fails_after_its_loss, {"size": 8}, "slices"),
        (fails_with_a_cache, {"size": 8}, "slices"),
        (fails_in_a_trial, {"memory": "1MiB"}, "slices"),
        (needs_counting, {"size": 8}, "counted slices"),
    ],
)
def test_no_block_outlives_its_batch(step, arguments, route):
    limits, living, before = iter([None, 4]), [], living_blocks()

    def build():
        torch.manual_seed(0)
        return Net(step, block=Caching(nn.Identity()), limit=Gate(next(limits), "backward"), blocks_before=before)

    counter = LambdaCallback(on_train_batch_end=lambda *_: living.append(living_blocks() - before))
    callback = MicroBatch(checkpoint_activations=["block"], **arguments)
    fit_both(build, clips(16, 100), callback, counter, route=route, accelerator="cpu")
    assert callback.report.checkpointed == ("block",)
    assert living == [0, 0]
