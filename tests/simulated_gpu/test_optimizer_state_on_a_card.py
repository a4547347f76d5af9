"""A card that is too small for the optimizer's state, with no cap to say so."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import optim

from slicewise import MicroBatch
from tests.capped import clips, pooled
from tests.simulated_gpu.shortage import Shrink
from tests.support import ROUNDING, distance, fit, points, weights
from tests.updates.test_offloaded_state import Heavy, assert_identical

pytestmark = pytest.mark.simulated

FOREACH = partial(optim.AdamW, foreach=True)
DATA, SIZE = points(4, 4, 4), weights(Heavy(depth=12)).nbytes


@pytest.mark.parametrize(("times", "on_disk"), [(2.5, False), (2.5, True), (4.7, False)])
def test_the_first_shortage_is_in_the_first_update(card, times, on_disk, tmp_path):
    card.caching, build = False, partial(Heavy, FOREACH, depth=12)
    callbacks = MicroBatch(offload_dir=tmp_path if on_disk else None), Shrink(card, int(times * SIZE))
    got = fit(build(), DATA, *callbacks, route="whole", accelerator="cuda", gradient_clip_val=0.1)
    assert_identical(got, fit(build(), DATA, accelerator="cuda", gradient_clip_val=0.1))
    assert bool(got.reports[-1].offloaded_state) == (times < 4)
    assert {type(t) for state in got.module.trainer.optimizers[0].state.values() for t in state.values()} == {
        torch.Tensor
    }


def test_a_checkpoint_resumes_on_it(card, tmp_path):
    card.caching, build = False, partial(Heavy, FOREACH, depth=12)

    def short():
        return MicroBatch(), Shrink(card, int(2.5 * SIZE))

    fit(build(), DATA, *short(), ModelCheckpoint(tmp_path, "last"), enable_checkpointing=True, accelerator="cuda")
    got = fit(build(), DATA, *short(), ckpt_path=tmp_path / "last.ckpt", max_epochs=2, accelerator="cuda")
    assert_identical(got, fit(build(), DATA, max_epochs=2, accelerator="cuda"))


def test_a_longer_sample_gets_the_room_of_the_state(card):
    card.caching, build = False, partial(Heavy, partial(optim.AdamW, fused=True), depth=12, step=pooled)
    data = [*clips(1, 4), *clips(1, 128)]
    callback = MicroBatch(checkpoint_activations=False, offload_activations=False, recompute=False)
    got = fit(build(), data, callback, Shrink(card, int(4.6 * SIZE)), accelerator="cuda")
    assert [bool(report.offloaded_state) for report in got.reports] == [False, False, True, True]
    assert distance(got.moved, fit(build(), data, accelerator="cuda").moved) < ROUNDING
