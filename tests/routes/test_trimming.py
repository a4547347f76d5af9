"""`trim_padding` saves the work on padding and changes nothing else."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from slicewise import ChunkedCrossEntropy, GhostBatchNorm, MicroBatch, SlicingError
from tests.support import Net, assert_same_logs, distance, fit, fit_both, sequences, witness


def padded(*sizes, length=40, left=False):
    batches = [{"x": x, "y": y, "mask": y >= 0} for x, y in sequences(*sizes, length=length)]
    return [{key: value.flip(1) if left else value for key, value in batch.items()} for batch in batches]


class Tagger(Net):
    def __init__(self, *middle, pool=False):
        super().__init__(None, *middle)
        shapes = []
        self.shapes, self.pool = lambda: shapes, pool

    def training_step(self, batch, batch_idx):
        self.shapes().append(batch["x"].shape[:2])
        out = self.body(batch["x"]) * batch["mask"][..., None]
        loss = F.cross_entropy((out + self.pool * out.mean(1, keepdim=True)).transpose(1, 2), batch["y"])
        self.log(f"loss {self.training}", loss, on_epoch=True, batch_size=len(out))
        return {"loss": loss, "out": out.detach(), "real": batch["mask"].sum(1)} if self.training else None

    validation_step = training_step


@pytest.mark.parametrize("left", [False, True])
def test_outputs_keep_the_order_and_the_length_of_the_batch(left):
    data = padded(left=left)
    got, want = fit_both(Tagger, data, MicroBatch(size=4, trim_padding="mask"), validation=data[:1], route="slices")
    torch.testing.assert_close(got.outputs, want.outputs)
    assert_same_logs(got, want)
    assert sum(n * t for n, t in got.module.shapes()[-5:]) < 0.75 * 19 * 40


def test_a_batch_that_fits_is_cut_where_that_saves_work_and_short_slices_hold_more():
    data = padded(60, 60, length=100)
    for batch in data:
        batch["y"][6:, 5:], batch["mask"][6:, 5:] = -100, False
    got, _ = fit_both(Tagger, data, MicroBatch(trim_padding="mask"), route="slices")
    (few, long), (many, short) = got.module.shapes()[-len(got.reports[-1].sizes)], got.module.shapes()[-1]
    assert few <= 6 < 54 <= many
    assert short <= 5 < long


def test_a_step_that_pools_over_padding_is_not_trimmed():
    with pytest.warns(UserWarning, match="trim_padding"):
        got, _ = fit_both(lambda: Tagger(pool=True), padded(), MicroBatch(size=4, trim_padding="mask"), route="slices")
    assert got.module.shapes()[-1][1] == 40


def test_a_late_term_that_pools_over_padding_ends_the_trimming_at_once():
    class Late(Tagger):
        def training_step(self, batch, batch_idx):
            out = self.body(batch["x"])
            loss = F.cross_entropy(out.transpose(1, 2), batch["y"])
            return loss + out.mean(1).square().mean() if batch_idx >= 5 else loss

    data, routes = padded(*[12] * 6), ["slices"] * 5 + ["counted slices"]
    with pytest.warns(UserWarning, match="trim_padding"):
        got, _ = fit_both(Late, data, MicroBatch(size=4, trim_padding="mask"), route=routes)
    assert [report.trimmed for report in got.reports] == [True] * 5 + [False]


def test_batch_norm_groups_are_not_sorted():
    class First(nn.BatchNorm1d):
        def forward(self, x):
            return x + super().forward(x[:, 0])[:, None]

    want = fit(Tagger(First(12)), padded(), GhostBatchNorm(4))
    got = fit(Tagger(First(12)), padded(), GhostBatchNorm(4), MicroBatch(size=4, trim_padding="mask"), route="slices")
    assert distance(got.moved, want.moved) < 1e-9
    assert min(t for _, t in got.module.shapes()[-2:]) < 40


def test_a_path_that_is_no_mask_lists_those_that_are():
    with pytest.raises(SlicingError, match="'y', 'mask'"):
        fit(Tagger(), padded(), MicroBatch(trim_padding="attention_mask"))


@pytest.mark.parametrize("strategy", ["auto", "sliced"])
def test_a_language_model_with_everything_on(strategy, said):
    class Language(Net):
        def training_step(self, batch, batch_idx):
            witness(batch["input_ids"])
            return self.model(**batch).loss

        def validation_step(self, batch, batch_idx):
            self.log("validation", self.training_step(batch, batch_idx), batch_size=1)

    def build():
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=300, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
        return Language(model=GPT2LMHeadModel(config))

    data = [
        {"input_ids": b["y"].clamp(min=0), "attention_mask": b["mask"].long(), "labels": b["y"]}
        for b in padded(9, 9, length=20)
    ]
    callbacks = MicroBatch(size=3, trim_padding="attention_mask"), ChunkedCrossEntropy()
    got = fit(build(), data, *callbacks, validation=data, strategy=strategy, route="slices")
    want = fit(build(), data, validation=data)
    assert distance(got.moved, want.moved) < 1e-5
    assert_same_logs(got, want)
    assert not [message for message in said if "real output" in message]


def test_a_step_that_fails_on_a_few_samples_is_not_said_to_use_padding():
    class Fussy(Tagger):
        def training_step(self, batch, batch_idx):
            assert len(batch["x"]) == 8, "eight samples"
            return super().training_step(batch, batch_idx)

    with pytest.warns(UserWarning, match="switched off: it could not be checked.*eight samples"):
        fit_both(Fussy, padded(8), MicroBatch(size=4, trim_padding="mask"), route="recompute")
