"""Memory really runs out, at any point of a batch."""

import copy
import gc

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples.densenet import DenseNet
from examples.digits import Digits
from slicewise import GhostBatchNorm, MicroBatch, SlicingError
from slicewise.state.snapshot import Snapshot
from tests.capped import clips, deep, pooled, stemmed
from tests.simulated_gpu.shortage import MIB, Needs, Shrink, fit_short
from tests.support import assert_route, distance, fit, make_trainer, serve

pytestmark = pytest.mark.simulated


def norm():
    return nn.BatchNorm1d(32)


@pytest.mark.parametrize("share", [0.2, 0.45, 0.7, 0.98])
@pytest.mark.parametrize(("middle", "route"), [(nn.Identity, "slices"), (norm, "whole")])
def test_a_card_of_any_size(card, share, middle, route):
    card.caching = False
    got, _ = fit_short(card, deep(middle), clips(32, 32, 3), share, MicroBatch())
    assert_route(got, route)


@pytest.mark.filterwarnings("ignore:slicewise. Batch norm runs in slices")
@pytest.mark.parametrize(("share", "blocks"), [(0.1, 2), (0.4, 0)])
def test_batch_norm_runs_in_slices_on_a_card_that_is_too_small_for_its_stem(card, share, blocks):
    card.caching = False
    got, _ = fit_short(card, stemmed, clips(64, 32, 2), share, MicroBatch())
    assert got.reports[-1].submodules == ("body.3.conv to body.3.pool", *(f"body.3.blocks.{n}" for n in range(blocks)))


@pytest.mark.parametrize("size", [26, 44, 50])
def test_a_card_with_segments(card, size):
    data = clips(128, 64, 3)
    got = fit(deep()(), data, MicroBatch(), Shrink(card, size * MIB), route="slices", accelerator="cuda")
    assert card.failures
    assert distance(got.moved, fit(deep()(), data).moved) < 1e-9


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("share", [0.5, 0.99], ids=["in forward", "near the peak"])
def test_a_shortage_that_comes_late(card, share, accumulate):
    card.caching = False
    options = {"from_batch": 5, "accumulate_grad_batches": accumulate}
    got, _ = fit_short(card, deep(depth=4), clips(32, 16, 7), share, MicroBatch(), **options)
    assert_route(got, ["whole"] * 5 + ["slices"] * 2)


@pytest.mark.parametrize("share", [0.35, 0.6])
def test_failed_attempts_and_trials_leave_no_edits(card, share):
    def step(m, batch):
        m.calls += 1
        m.bank[0] += 1
        return pooled(m, batch)

    card.caching = False
    build = deep(norm, step, calls=0)

    def with_bank():
        module = build()
        module.register_buffer("bank", torch.zeros(2**15))
        return module

    got, _ = fit_short(card, with_bank, clips(32, 32, 3), share, MicroBatch())
    assert (got.module.calls, got.module.bank[0]) == (3, 3)


def test_restoring_needs_no_memory(card):
    card.caching = False
    module = nn.Sequential(nn.BatchNorm1d(8), nn.Embedding(4096, 8).requires_grad_(False)).cuda()
    batch = torch.zeros(2**16, device="cuda")
    before, snapshot = copy.deepcopy(module.state_dict()), Snapshot(module, batch, copy_batch=True)
    module[0](torch.randn(4, 8, device="cuda"))
    batch += 1
    card.resize(card.reserved)
    assert snapshot.restore() == []
    card.resize(2**30)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not batch.any()


def test_a_restore_that_fails_ends_the_run(card, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    card.caching = False
    monkeypatch.setattr("slicewise.state.tensors.SavedTensors.restore", fail)
    with pytest.raises(SlicingError, match="could not be put back"):
        fit_short(card, deep(), clips(32, 32), 0.5, MicroBatch())


def test_evaluation_recovers(card):
    class Validated(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = deep()().body

        def validation_step(self, batch, batch_idx):
            self.log("loss", pooled(self, batch), batch_size=len(batch[0]))

    def loss(*callbacks):
        trainer = make_trainer(*callbacks, accelerator="cuda")
        return trainer.validate(Validated(), serve(clips(128, 32)), verbose=False)[0]["loss"]

    card.caching = False
    assert loss(MicroBatch(), Shrink(card, 3 * MIB)) == pytest.approx(loss())
    assert card.failures


def test_the_digits_densenet_with_ghost_groups(card):
    data = Digits(batch_size=96, side=16)
    data.setup("fit")
    batches = [(x.double(), y) for (x, y), _ in zip(data.train_dataloader(), range(2), strict=False)]

    def build():
        torch.manual_seed(0)
        return DenseNet().double()

    got, _ = fit_short(card, build, batches, 0.5, MicroBatch(), reference=lambda: [GhostBatchNorm(16)], bound=1e-6)
    assert got.routes == ["slices"] * 2


@pytest.mark.parametrize("samples", [11, 22])
def test_a_cap_counts_whole_blocks(card, samples):
    """A tensor of 11 MiB gets a block of 12, since a remainder of up to 1 MiB is not split off."""

    def step(m, batch):
        x = batch[0].mul(m.body[1].bias[0]).repeat(1, 2**7)
        for _ in range(10):
            x = x.tanh()
        return x.mean()

    data = [(torch.randn(samples, 2**10, dtype=torch.float64),)] * 2
    got = fit(deep(step=step)(), data, MicroBatch(memory="140MiB"), needs := Needs(), accelerator="cuda")
    assert needs.peak <= 140 * MIB
    assert got.routes == ["slices"] * 2


def test_a_cap_counts_what_a_library_allocates_out_of_sight(card):
    def step(m, batch):
        with torch._C._DisableTorchDispatch():
            workspace[:] = workspace or [torch.zeros(MIB // 2, dtype=torch.uint8, device="cuda")]
        return pooled(m, batch)

    workspace, plain = [], Needs()
    fit(deep()(), data := clips(16, 64, 2), plain, accelerator="cuda")
    gc.collect()
    cap = plain.peak + MIB // 4
    fit(deep(step=step)(), data, MicroBatch(memory=cap), needs := Needs(), accelerator="cuda")
    assert needs.peak <= cap


def test_a_cap_just_above_stocks_peak_changes_nothing(card):
    card.caching = False
    data = clips(32, 32, 4)
    want = fit(deep()(), data, needs := Needs(), accelerator="cuda")
    cap = torch.cuda.memory_allocated() + int(1.02 * needs.peak)
    got = fit(deep()(), data, MicroBatch(memory=cap), route="whole", accelerator="cuda")
    assert torch.equal(got.moved, want.moved)
    assert not any(report.rejected for report in got.reports)


def test_what_autotuning_takes_is_not_held_against_a_cap(card):
    """As cuDNN does under `benchmark=True`, the convolution takes a large workspace once for each shape."""
    seen, plain = set(), torch.library.get_kernel("aten::convolution", "CUDA")

    def convolution(keys, x, *args):
        if torch.backends.cudnn.benchmark and x.shape not in seen:
            seen.add(x.shape)
            torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
        return plain.call_boxed(keys, x, *args)

    def step(m, batch):
        return pooled(m, (F.conv1d(batch[0], m.filter), batch[1]))

    module = deep(step=step, filter=nn.Parameter(torch.eye(32)[..., None]))()
    with torch.library._scoped_library("aten", "IMPL") as library, torch.backends.cudnn.flags(True, benchmark=True):
        library.impl("convolution", convolution, "CUDA", with_keyset=True)
        got = fit(module, clips(64, 32, 3), MicroBatch(memory="8MiB"), route="slices", accelerator="cuda")
    assert card.peak > 100 * MIB
    assert len(set(got.sizes)) == 1
