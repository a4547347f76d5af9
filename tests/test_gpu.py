"""What a CPU cannot show: fused and cuDNN kernels, reduced precision, host-device syncs and NCCL."""

import os
import warnings
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slicewise import ChunkedCrossEntropy, GhostBatchNorm, MicroBatch, SlicedDDPStrategy, TruncatedBPTT
from tests.support import SIMULATED, Net, Witness, assert_route, distance, fit, in_trial, sequences, witness

pytestmark = pytest.mark.gpu

GPU = {"accelerator": "cuda"}
WORDS = 1000 if SIMULATED else 4000
BOUNDS = {"32-true": 5e-3, "bf16-mixed": 5e-2, "16-mixed": 1e-2}


@pytest.fixture(autouse=True)
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


class Model(Net):
    def __init__(self, step, build):
        super().__init__(step, dtype=torch.float32)
        self.body = build()


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes))


def texts(count=48, length=16 if SIMULATED else 256):
    chance = torch.Generator().manual_seed(0)
    ids = torch.randint(WORDS, (3, count, length), generator=chance)
    masks = torch.arange(length) < torch.randint(8, length + 1, (3, count, 1), generator=chance)
    return [
        {"input_ids": x, "attention_mask": m.long(), "labels": x.where(m, -100)}
        for x, m in zip(ids, masks, strict=True)
    ]


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("lean", [False, True])
def test_a_language_model_takes_one_pass(precision, lean):
    def step(m, batch):
        witness(batch["input_ids"])
        return m.body(**batch).loss

    def run(*callbacks):
        return fit(Model(step, llama), texts(), *callbacks, precision=precision, **GPU)

    got = run(MicroBatch(12, trim_padding="attention_mask"), ChunkedCrossEntropy()) if lean else run(MicroBatch(12))
    assert distance(got.moved, run().moved) < BOUNDS[precision]
    assert_route(got, "slices")


def convolutions():
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.GELU(), nn.Conv2d(32, 32, 3, 2), nn.BatchNorm2d(32)]
    return nn.Sequential(*layers, nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), Witness(32, 6))


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("coupled", [False, True])
def test_ghost_groups_match_a_loop_over_them(precision, layout, coupled):
    def run(forward, *callbacks):
        def step(m, batch):
            out = forward(m.body, batch[0].contiguous(memory_format=layout))
            return F.cross_entropy(out, batch[1]) + (out.std(0).mean() if coupled else 0)

        return fit(Model(step, convolutions).to(memory_format=layout), data, *callbacks, precision=precision, **GPU)

    torch.manual_seed(0)
    data = [(torch.randn(64, 3, 16, 16) + torch.randn(64, 3, 1, 1), torch.randint(6, (64,))) for _ in range(3)]
    got = run(lambda body, x: body(x), MicroBatch(16), GhostBatchNorm(8))
    want = run(lambda body, x: torch.cat([body(group) for group in x.split(8)]))
    assert distance(got.moved, want.moved) < BOUNDS[precision]
    assert_route(got, "recompute" if coupled else "slices")


@pytest.mark.real_gpu
def test_the_workspace_of_autotuning_is_not_held_against_a_budget():
    def step(m, batch):
        return F.cross_entropy(m.body(batch[0]), batch[1])

    def wide():
        layers = [nn.Conv2d(3, 128, 3), nn.Conv2d(128, 128, 5), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return nn.Sequential(*layers)

    data = [(torch.randn(256, 3, 48, 48), torch.randint(6, (256,)))] * 2
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        got = fit(Model(step, wide), data, MicroBatch(memory="400MiB"), **GPU)
    assert 16 < got.sizes[-1] < 256
    assert distance(got.moved, fit(Model(step, wide), data, **GPU).moved) < BOUNDS["32-true"]


class Dropping(nn.Module):
    """Dropout inside a fused kernel. Each output of a real pass is noted under its input."""

    def __init__(self, kind, seen):
        super().__init__()
        self.note = lambda x, y: seen.setdefault(torch._C.TensorBase.numpy(x.detach().cpu()).tobytes(), []).append(
            y.detach().cpu()
        )
        self.inner = nn.Linear(4, 64)
        self.attends = kind == "attention"
        options = {"dropout": 0.5, "batch_first": True}
        self.layer = nn.TransformerEncoderLayer(64, 2, 64, **options) if self.attends else nn.LSTM(64, 64, 2, **options)

    def forward(self, x):
        y = self.layer(self.inner(x)) if self.attends else self.layer(self.inner(x))[0]
        if not in_trial():
            with torch._C._DisableTorchDispatch():  # out of the proof's sight
                self.note(x, y)
        return y


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize(("kind", "windows"), [("attention", False), ("recurrent", False), ("recurrent", True)])
def test_a_replay_draws_the_masks_of_fused_kernels_again(kind, windows, precision):
    def step(m, batch):
        out = m.body(batch[0])
        return out.pow(2).mean() if windows else out.std(0).mean()

    seen, callback = {}, TruncatedBPTT(8, gradient="full") if windows else MicroBatch(4)
    data = sequences(16, 16, length=32, dtype=torch.float32)
    fit(Model(step, lambda: Dropping(kind, seen)), data, callback, precision=precision, **GPU)
    replayed = [outputs[-2:] for outputs in seen.values() if len(outputs) > 1]
    assert len(replayed) >= 6
    for first, second in replayed:
        torch.testing.assert_close(first, second)


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_windows_of_cudnn_layers_give_the_full_gradient(precision, kind):
    def step(m, batch):
        return F.cross_entropy(m.body[1](m.body[0](witness(batch[0]))[0]).transpose(1, 2), batch[1])

    def run(*callbacks):
        module = Model(step, lambda: nn.ModuleList([kind(4, 64, 2, batch_first=True), nn.Linear(64, 6)]))
        return fit(module, sequences(16, 16, length=40, dtype=torch.float32), *callbacks, precision=precision, **GPU)

    got = run(TruncatedBPTT(8, gradient="full"), MicroBatch(8))
    assert distance(got.moved, run().moved) < BOUNDS[precision]
    assert got.sizes == [8, 8]
    assert_route(got, "windows")


def tokens(m, batch):
    loss = F.cross_entropy(m.body(batch[0]).transpose(1, 2), batch[1])
    m.log("loss", loss)
    return loss


class Syncs(L.Callback):
    """Counts the host-device syncs of each batch."""

    def on_train_batch_start(self, *_):
        self.catching = warnings.catch_warnings(record=True)
        self.caught = self.catching.__enter__()
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")

    def on_train_batch_end(self, *_):
        torch.cuda.set_sync_debug_mode("default")
        self.catching.__exit__(None, None, None)
        self.places = [f"{w.filename}:{w.lineno}" for w in self.caught if "called a synchronizing" in str(w.message)]


@pytest.mark.parametrize("strategy", ["auto", "sliced"])
@pytest.mark.parametrize("recompute", ["auto", True])
def test_syncs_do_not_grow_with_the_slices(recompute, strategy):
    def syncs(*callbacks, **options):
        counter = Syncs()
        fit(Net(tokens, nn.BatchNorm1d(7)), sequences(*[32] * 4), counter, *callbacks, **options, **GPU)
        return counter.places

    few, many = (syncs(MicroBatch(n, recompute=recompute), GhostBatchNorm(4), strategy=strategy) for n in (16, 4))
    assert few == many
    assert len(many) <= len(syncs()) + 2, many


@pytest.mark.parametrize("recompute", ["auto", True])
def test_a_compiled_network(recompute):
    def run(*callbacks, compiled=False):
        module = Net(tokens, dtype=torch.float32)
        module.body = module.body[1:]
        if compiled:
            module.body.compile()
        return fit(module, sequences(16, 16, 16, dtype=torch.float32), *callbacks, **GPU)

    got = run(MicroBatch(4, recompute=recompute), compiled=True)
    assert distance(got.moved, run().moved) < BOUNDS["32-true"]
    assert got.sizes == [4] * 3


@pytest.mark.real_gpu
@mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1", NCCL_SOCKET_IFNAME="lo")
def test_one_rank_over_nccl():
    try:
        got = fit(
            Net(tokens), sequences(), MicroBatch(5), strategy=SlicedDDPStrategy(), use_distributed_sampler=False, **GPU
        )
        assert torch.distributed.get_backend() == "nccl"
    finally:
        torch.distributed.destroy_process_group()
    assert distance(got.moved, fit(Net(tokens), sequences()).moved) < 1e-9
    assert max(got.sizes) == 5
    assert_route(got, "slices")
