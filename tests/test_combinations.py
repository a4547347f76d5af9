"""Callbacks in any combination, with failures at any time."""

import gc
import random

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from slicewise import ChunkedCrossEntropy, GhostBatchNorm, MemoryMonitor, MicroBatch, TruncatedBPTT
from tests.support import (
    ROUNDING,
    Gate,
    Net,
    assert_route,
    distance,
    fit,
    make_trainer,
    mixed,
    points,
    sequences,
    serve,
    weights,
)

GROUP = 3


class Tagger(Net):
    """Normalises a feature of each sample, runs a recurrent layer, and scores each position."""

    def __init__(self, loss, normed, by_hand, dtype, phase):
        super().__init__(None, Gate(phase=phase), dtype=dtype)
        self.rnn, self.norm = nn.GRU(4, 4, batch_first=True).to(dtype), nn.BatchNorm1d(4).to(dtype)
        self.loss, self.normed, self.by_hand = loss, normed, by_hand

    def training_step(self, batch, batch_idx):
        x, y = batch["x"], batch["y"]
        if self.normed:
            edges = list(range(GROUP, len(x) - GROUP + 1, GROUP)) if self.by_hand else []
            x = x + torch.cat([self.norm(group) for group in batch["static"].tensor_split(edges)])[:, None]
        hidden = self.body[:-1](self.rnn(x)[0])
        loss = F.cross_entropy(self.body[-1](hidden).flatten(0, 1), y.flatten())
        if self.loss == "counted":
            return loss + hidden[y > 2].pow(2).sum() / (y > 2).sum().clamp(min=1) / 12
        return loss + hidden[:, 0].std(0).mean() if self.loss == "coupled" else loss


class Shortages(L.Callback):
    def __init__(self, limits):
        self.limits = limits

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.body[3].allow(self.limits(batch_idx))


@settings(max_examples=25, phases=[Phase.generate])  # shrinking would take minutes
@given(
    loss=st.sampled_from(["mean", "counted", "coupled"]),
    parts=st.sets(st.sampled_from(["ghost", "windows", "chunked", "monitor", "trim", "host"])),
    size=st.sampled_from(["auto", 4, 7]),
    precision=st.sampled_from(["64", "64", "bf16-mixed", "16-mixed"]),
    accumulate=st.integers(1, 3),
    limits=st.lists(st.sampled_from([None, 5, 8]), min_size=4, max_size=4),
    phase=st.sampled_from(["forward", "backward"]),
    order=st.randoms(use_true_random=False),
)
def test_any_combination_gives_the_update_of_the_whole_batch(
    loss, parts, size, precision, accumulate, limits, phase, order
):
    parts -= {"windows"} if loss == "coupled" else set()  # refused, as tests/routes/test_windows.py shows
    dtype = torch.float64 if precision == "64" else torch.float32
    batches = sequences(13, 14, 12, 7, length=5, dtype=dtype)
    data = [{"x": x, "y": y, "mask": y >= 0, "static": x[:, 0] * 2} for x, y in batches]

    def run(by_hand, *callbacks, **options):
        plugins = [] if precision == "64" else [mixed(precision, 256.0)]
        module = Tagger(loss, "ghost" in parts, by_hand, dtype, phase)
        return fit(module, data, *callbacks, plugins=plugins, accumulate_grad_batches=accumulate, **options)

    optional = {
        "ghost": GhostBatchNorm(GROUP),
        "windows": TruncatedBPTT(3, gradient="full"),
        "chunked": ChunkedCrossEntropy("body.4"),
        "monitor": MemoryMonitor(),
    }
    trim = "mask" if "trim" in parts and "windows" not in parts else None
    callbacks = [MicroBatch(size, trim_padding=trim), *(optional[name] for name in optional if name in parts)]
    order.shuffle(callbacks)
    if loss == "coupled":  # the step calls the layers of `body` one by one, so only they can be sliced
        limits = [None] * 4
    got = run(False, *callbacks, Shortages(limits.__getitem__), strategy="sliced" if "host" in parts else "auto")
    want = run(True)
    assert distance(got.moved, want.moved) < (ROUNDING if precision == "64" else 0.04)
    assert got.module.global_step == want.module.global_step
    assert all(used <= (limit or 14) for used, limit in zip(got.sizes, limits, strict=True))
    if "windows" in parts:
        assert_route(got, "windows")
    elif "trim" not in parts:  # trimming may take a batch in one piece
        assert_route(got, got.routes)
    assert size != 4 or "whole" not in got.routes


@pytest.mark.slow
@pytest.mark.parametrize("coupled", [False, True])
def test_a_long_run_with_random_failures_loses_no_update_and_keeps_no_tensor(coupled):
    def step(m, batch):
        out = m.body(batch[0])
        return F.cross_entropy(out, batch[1]) + (0.1 * out.std(0).mean() if coupled else 0) + 0.1 * out.pow(2).mean()

    chance, census = random.Random(0), []

    class Census(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            gc.collect()
            census.append((sum(type(o) is torch.Tensor for o in gc.get_objects()), len(gc.get_objects())))

    got, want, data = Net(step, Gate(phase="backward")), Net(step, Gate()), serve(points(*[12] * 100))
    epochs = 4 if coupled else 8
    shortages = Shortages(lambda _: chance.choice([3, 5, 8]) if chance.random() < 0.1 else None)
    make_trainer(MicroBatch(), shortages, Census(), max_epochs=epochs).fit(got, data)
    make_trainer(max_epochs=epochs).fit(want, data)
    assert got.global_step == 100 * epochs
    assert min(got.gate.seen()[-1000:]) <= 4
    assert distance(weights(got), weights(want)) < 1e-7
    assert census[-1][0] <= census[1][0]
    assert census[-1][1] - census[1][1] < 200
