"""A batch takes the first rung that is exact and fits."""

import gc
import re
import threading
import weakref
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from slicewise import GhostBatchNorm, MicroBatch, SlicingError, TruncatedBPTT
from tests.capped import Centre, Peak, Residual, clips, deep, fit_capped, pooled, stemmed
from tests.support import ROUNDING, Gate, Net, distance, fit, fit_both, in_trial, out_of_memory, points, weights


def test_one_sample_is_checkpointed_and_gets_the_bits_of_stock(said):
    got, want = fit_capped(deep(lambda: nn.Dropout(0.2)), clips(1, 4096), 0.5, route="whole")
    assert torch.equal(got.moved, want.moved)
    assert got.reports[-1].checkpointed
    assert len(said) == 1
    assert "checkpointed" in said[0]
    assert "checkpointed" in str(got.reports[-1])


def test_activations_use_the_room_of_gradients_that_do_not_exist_yet():
    def build():
        torch.manual_seed(0)
        layers = (nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256), Centre()) for _ in range(8))
        return Net(pooled, nn.Linear(12, 256), *layers, nn.Linear(256, 12))

    want = fit(build(), batches := clips(1, 256), accelerator="cpu")
    size = weights(want.module).nbytes  # 8 MiB, and as much again in activations
    with mock.patch("slicewise.memory.budget._MOST_GROWTH", 0):
        got = fit(build(), batches, MicroBatch(memory=int(3.45 * size)), peak := Peak(), accelerator="cpu")
    assert torch.equal(got.moved, want.moved)
    assert got.reports[-1].memory["activations"] < 0.45 * size
    assert peak.bytes <= 1.45 * size  # weights and momentum were there before


def test_a_loss_that_selects_by_a_mask_has_its_blocks_chosen():
    def step(module, batch):
        scores = module.body(batch[0])
        return scores[scores > 0].square().mean()

    got, _ = fit_capped(deep(step=step), clips(1, 4096), 0.85, route="whole")
    assert 0 < len(got.reports[-1].checkpointed) < 5  # without a profile, all ten would be


def test_a_looser_cap_recomputes_less():
    def calls(module):
        return [layer.path[1].seen() for layer in module.body if isinstance(layer, Residual)]

    def recomputed(share):
        forget = LambdaCallback(on_train_batch_start=lambda _, module, *__: [seen.clear() for seen in calls(module)])
        got, _ = fit_capped(deep(Gate), clips(1, 4096, batches=1) * 6, share, forget, route="whole")
        return sum(map(len, calls(got.module)))  # of the last batch, which has no trial

    assert recomputed(0.85) < recomputed(0.5)


def test_slices_come_before_checkpointing():
    got, _ = fit_capped(deep(), clips(8, 512), 0.5, route="slices")
    assert not got.reports[-1].checkpointed


def test_batch_norm_sees_the_whole_batch():
    got, _ = fit_capped(deep(lambda: nn.BatchNorm1d(512)), clips(8, 512), 0.5, route="whole")
    assert ("slices", "batch norm") in [(r.route, r.cause) for r in got.reports[-1].rejected]


@pytest.mark.filterwarnings("ignore:slicewise. Batch norm runs in slices")
@pytest.mark.parametrize(("looks", "sliced"), [(False, "body.3.conv to body.3.pool"), (True, "body")])
def test_only_the_stem_runs_in_slices_unless_the_model_looks_at_its_inner_results(looks, sliced):
    got, _ = fit_capped(lambda: stemmed(looks), clips(64, 32), 0.45, route="recompute", rows=64)
    assert got.reports[-1].submodules == (sliced,)


@pytest.mark.filterwarnings("ignore:slicewise. Batch norm runs in slices")
def test_a_stage_is_sliced_block_by_block():
    class Stage(nn.Module):  # as in timm's RegNet, no container shows that it is a stack
        def __init__(self):
            super().__init__()
            for name in "abcd":
                self.add_module(name, Residual(nn.BatchNorm1d(64)))

        def forward(self, x):
            for block in self.children():
                x = block(x)
            return x

    def build():
        torch.manual_seed(0)
        return Net(pooled, Stage(), Stage())

    got, _ = fit_capped(build, clips(64, 64), 0.24, route="recompute", rows=64)
    assert got.reports[-1].submodules
    assert all(re.fullmatch(r"body\.\d\.[a-d]( to .*)?", name) for name in got.reports[-1].submodules)


@pytest.mark.filterwarnings("ignore:slicewise. Batch norm runs in slices")
def test_optimizer_state_moves_before_batch_norm_takes_many_passes(tmp_path):
    def build():
        module = deep(lambda: nn.BatchNorm1d(64), depth=6)()
        module.table = nn.Parameter(torch.zeros(2**19, dtype=torch.float64))
        module.step = lambda m, batch: pooled(m, batch) + m.table[0]
        return module

    arguments = {"offload_dir": tmp_path, "offload_activations": False}
    got, _ = fit_capped(build, clips(64, 64), 0.22, route=None, rows=64, **arguments)
    assert got.reports[-1].offloaded_state


@pytest.mark.filterwarnings("ignore:slicewise. Batch norm runs in slices")
def test_a_stem_in_slices_goes_with_offloaded_optimizer_state(tmp_path):
    arguments = {"offload_optimizer": True, "offload_dir": tmp_path, "offload_activations": False}
    got, _ = fit_capped(stemmed, clips(32, 32), 0.5, route="recompute", rows=32, **arguments)
    assert got.reports[-1].submodules == ("body.3.conv to body.3.pool",)
    assert got.reports[-1].offloaded_state


@pytest.mark.parametrize(("samples", "share"), [(1, 0.12), (3, 0.08)])
def test_the_tokens_of_a_sequence_are_sliced_inside_checkpointed_blocks(samples, share, said):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.centre, self.mlp = Centre(), nn.Sequential(nn.Linear(12, 192), nn.Tanh(), nn.Linear(192, 12))

        def forward(self, x):
            return x + self.mlp(self.centre(x.tanh()))

    def build():
        torch.manual_seed(0)
        return Net(pooled, *(Layer() for _ in range(5)))

    got, _ = fit_capped(
        build, clips(samples, 2048), share, route="recompute", rows=samples, checkpoint_activations=True
    )
    assert got.reports[-1].checkpointed
    assert "body.3.mlp" in got.reports[-1].submodules
    assert samples > 1 or "tokens or other rows" in said[-1]


def test_batch_norm_fits_in_any_memory_and_the_warning_names_what_is_quicker():
    build, data = deep(lambda: nn.BatchNorm1d(64), depth=3), clips(64, 64, batches=1)
    with pytest.warns(UserWarning, match=r"times as long as in stock") as said:
        got, _ = fit_capped(build, data, 0.15, route="recompute")
    (advice,) = [str(one.message) for one in said if "slicewise" in str(one.message)]
    memory, size = re.search(r"`memory` of about ([\d.]+ \w+) .*`GhostBatchNorm\((\d+)", advice).groups()
    fit(build(), data, MicroBatch(memory=memory))
    fit(build(), data, MicroBatch(memory=got.reports[0].budget), GhostBatchNorm(int(size)), route="slices")


def test_sync_batch_norm_that_does_not_fit_is_refused_with_the_cure():
    with pytest.raises(SlicingError, match=r"without SyncBatchNorm, since only plain batch norm can run in slices"):
        fit_capped(deep(lambda: nn.SyncBatchNorm(64), depth=3), clips(64, 64, batches=1), 0.1, route="recompute")


def test_slices_of_one_sample_are_checkpointed():
    got, _ = fit_capped(deep(), clips(8, 1024), 0.1, route="slices")
    assert got.reports[-1].sizes == (1,) * 8
    assert got.reports[-1].checkpointed


def test_recompute_is_checkpointed():
    def contrast(m, batch):
        z = m.body(batch[0])[:, 0]
        return F.cross_entropy(z @ z.T, torch.arange(len(z)))

    got, _ = fit_capped(deep(step=contrast), clips(4, 1024), 0.2, route="recompute", recompute=True)
    assert got.reports[-1].checkpointed


def test_a_ghost_group_is_checkpointed():
    build, ghost = deep(lambda: nn.BatchNorm1d(512)), GhostBatchNorm(4)
    got, _ = fit_capped(build, clips(8, 512), 0.5, ghost, reference=[GhostBatchNorm(4)], route="whole")
    assert got.reports[-1].checkpointed


def test_a_window_is_checkpointed():
    def step(m, batch):
        return m.body(m.rnn(batch[0])[0]).pow(2).mean()

    def build():
        torch.manual_seed(0)
        module = deep(step=step, rnn=nn.RNN(4, 4, batch_first=True), depth=40)()
        for block in module.body[3:-1]:
            del block.path[-1]  # it looks across time
        return module

    data, windows = clips(1, 128), TruncatedBPTT(64, gradient="full")
    got = fit(build(), data, windows, MicroBatch(memory="2000KiB"), route="windows", accelerator="cpu")
    assert got.reports[-1].checkpointed
    assert distance(got.moved, fit(build(), data).moved) < ROUNDING


def test_manual_optimization_is_checkpointed():
    def step(m, batch):
        for _ in range(2):
            m.optimizers().zero_grad()
            m.manual_backward(pooled(m, batch))
            m.optimizers().step()

    got, _ = fit_capped(deep(step=step, automatic_optimization=False), clips(1, 4096), 0.5, route="whole")
    assert got.reports[-1].checkpointed


def test_a_batch_that_cannot_be_cut_keeps_the_cap():
    batches = [batch.__getitem__ for batch in clips(8, 512)]
    got, _ = fit_capped(deep(step=lambda m, read: pooled(m, (read(0), read(1)))), batches, 0.5, route=None)
    assert (got.reports[-1].samples, got.routes) == (None, ["whole"] * 2)
    assert got.reports[-1].checkpointed


def looping(m, batch):
    x = m.body[1](batch[0])
    for _ in range(30):
        x = (x + 0.1 * x @ m.body[-1].weight.T @ m.body[-1].weight).tanh()
    return x.pow(2).mean()


def test_a_step_without_blocks_is_offloaded_and_leaves_nothing_behind(tmp_path):
    threads = threading.active_count()
    got, _ = fit_capped(deep(step=looping, depth=0), clips(1, 8192), 0.3, route="whole", offload_dir=tmp_path)
    assert got.reports[-1].offloaded > 0
    assert not list(tmp_path.iterdir())
    assert threading.active_count() == threads


@pytest.mark.parametrize("blocks", [True, Residual, "Residual", ["body.3", "body.4"], "body.3, body.4"], ids=str)
def test_named_blocks_are_always_checkpointed(blocks):
    got, want = fit_both(deep(Gate, depth=3), clips(2, 8), MicroBatch(checkpoint_activations=blocks), route="whole")
    assert torch.equal(got.moved, want.moved)
    assert "body.3" in got.reports[-1].checkpointed[0]
    assert len(got.module.body[3].path[1].seen()) >= 2 * len(want.module.body[3].path[1].seen())


def test_mixed_precision_is_checkpointed_to_the_bit():
    data, build = [(x.float(), y) for x, y in clips(1, 4096)], deep(dtype=torch.float32)
    got, want = fit_capped(build, data, 0.5, route="whole", options={"precision": "bf16-mixed"})
    assert torch.equal(got.moved, want.moved)
    assert got.reports[-1].checkpointed


def test_checkpointing_ends_when_the_shortage_has_passed():
    class Shortage(L.Callback):
        """Memory runs out whenever the first block keeps its activations, in the first two batches."""

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            short[0] = batch_idx < 2

    class Needy(nn.Module):
        def forward(self, x):
            if short[0] and torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return x

    short, first = [False], iter([Needy, *[nn.Identity] * 3] * 2)
    build, data = deep(lambda: next(first)(), depth=4), clips(1, 256, batches=14)
    got = fit(build(), data, MicroBatch(), Shortage(), route="whole")
    assert distance(got.moved, fit(build(), data).moved) < ROUNDING
    assert got.reports[0].checkpointed
    assert not got.reports[-1].checkpointed


@pytest.mark.parametrize("words", [2000, 400])
def test_logits_are_deferred_before_a_language_model_is_refused(said, words):
    def step(m, batch):
        m.tokens += batch[0].numel()
        m.median = batch[0].median()  # rules out slices
        return F.cross_entropy(m.head(m.embed(batch[0]).tanh()).flatten(0, 1), batch[0].flatten())

    def build():
        torch.manual_seed(0)
        return Net(step, embed=nn.Embedding(words, 8), head=nn.Linear(8, words), tokens=0)

    got, _ = fit_capped(build, [(torch.randint(words, (16, 64)),)] * 2, 0.2, route=None)
    assert got.reports[-1].deferred == ("head",)
    assert got.module.tokens == 2 * 16 * 64
    assert "`head` deferred" in said[-1]


def refusal(build, batches, **arguments):
    with pytest.raises(SlicingError) as caught:
        fit(build(), batches, MicroBatch(**arguments), accelerator="cpu")
    return str(caught.value)


@pytest.mark.parametrize("checkpoint", ["auto", False])
def test_a_refusal_names_a_budget_that_will_do(checkpoint, close_figures):
    data = clips(1, 4096)
    text = refusal(deep(), data, memory="2MiB", checkpoint_activations=checkpoint)
    assert text.startswith("One sample does not fit. To make room")
    assert "The batch has 1 sample (axis 0 of `0`)" in text
    enough = float(re.search(r'raise `memory` to "([\d.]+)MiB"', text)[1])
    fit(deep()(), data, MicroBatch(memory=f"{enough}MiB", checkpoint_activations=checkpoint), route="whole")
    refusal(deep(), data, memory=f"{0.95 * enough}MiB", checkpoint_activations=checkpoint)


def test_a_refusal_that_has_waited_long_names_any_budget_that_will_do(close_figures):
    data = clips(1, 4096)
    with mock.patch("slicewise.dry.fits._PATIENCE", 0):
        text = refusal(deep(), data, memory="2MiB")
    enough = re.search(r'raise `memory` to "([\d.]+MiB)" \(less may do, and `DryRun` finds the least\)', text)[1]
    fit(deep()(), data, MicroBatch(memory=enough), route="whole")


def test_a_refusal_advises_only_what_would_fit():
    data = clips(1, 4096)
    assert "checkpoint_activations" in refusal(deep(), data, memory="12MiB", checkpoint_activations=False)
    assert "checkpoint_activations" not in refusal(deep(), data, memory="1MiB", checkpoint_activations=False)
    assert "offload_dir" in refusal(deep(step=looping, depth=0), data, memory="5MiB")
    assert "offload_dir" not in refusal(deep(step=looping, depth=0), data, memory="500KiB")


@pytest.mark.parametrize(
    "arguments",
    [
        {"checkpoint_activations": "bdoy"},
        {"recompute": "bdoy"},
        {"offload_activations": True},
        {"offload_dir": __file__},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_arguments_that_cannot_be_met_are_refused_before_training(arguments):
    module = Net()
    with pytest.raises(SlicingError, match=next(iter(arguments))):
        fit(module, points(), MicroBatch(**arguments), accelerator="cpu")
    assert module.trainer.fit_loop.epoch_loop.batch_progress.total.ready == 0


@pytest.mark.parametrize(
    "arguments",
    [{"checkpoint_activations": 3}, {"offload_activations": "disk"}, {"offload_dir": 7}, {"multiple_of": 0}],
    ids=str,
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        MicroBatch(**arguments)


class Greedy(nn.Module):
    """Needs 32 times its input for a moment, and saves nothing."""

    def forward(self, x):
        return x + x.detach().repeat(32, 1, 1).mean(0)


@pytest.mark.parametrize(
    ("middle", "step", "part"),
    [
        (Greedy, pooled, r"`body\.\d+\.path\.1`"),
        (
            nn.Identity,
            lambda m, b: m.body(b[0]).repeat(8, 1, 1).sin().sin().sin().sin().sin().sum(),
            "the step's own code",
        ),
    ],
)
def test_a_refusal_names_what_takes_the_memory(middle, step, part):
    with pytest.raises(SlicingError, match=f"the largest part in {part}"):
        fit(deep(middle, step, depth=3)(), clips(1, 1024), MicroBatch(memory="1MiB"))


def test_a_rung_that_learns_nothing_from_its_failures_is_given_up(monkeypatch):
    def step(m, batch):
        return m.body(batch[0]).sum() if in_trial() else out_of_memory()

    monkeypatch.setattr("slicewise.planning.planner.Fit.learn", lambda *_: None)
    monkeypatch.setattr("slicewise.engine.ladder._MOST_REPEATS", 3)
    with pytest.raises(SlicingError):
        fit(Net(step), points(3), slicer := MicroBatch(recompute=False, checkpoint_activations=False))
    assert "it has failed 3 times" in str(slicer.report)


def test_an_input_that_the_step_makes_differentiable_is_no_new_layer():
    def step(m, batch):
        return m.body(batch[0].clone().requires_grad_()).std(0).sum()

    got = fit(Net(step, gate=Gate(6)), points(), MicroBatch(), route="recompute")
    assert distance(got.moved, fit(Net(step), points()).moved) < ROUNDING
    assert [rejection.route for rejection in got.reports[0].rejected].count("whole") <= 3


@pytest.mark.parametrize(("length", "route"), [(16, "whole"), (1024, "slices")])
def test_slices_that_are_mostly_overhead_give_way_to_checkpointing(length, route, monkeypatch):
    """Both would fit. Each slice launches every operation again, which tells only where those are small."""
    monkeypatch.setattr("slicewise.planning.speeds._NOTICEABLE", 0)  # so that a shallow network will do
    got, _ = fit_capped(deep(depth=16), clips(32 if route == "whole" else 8, length, 1), 0.3, route=route)
    assert bool(got.reports[0].checkpointed) == (route == "whole")


@pytest.mark.parametrize("samples", [1, 2])
def test_a_refusal_does_not_take_the_gradients_of_a_tied_table_for_activations(samples):
    def step(m, batch):
        return F.linear(m.drop(m.table(batch[0])), m.table.weight).square().mean()

    def build():
        return Net(step, table=nn.Embedding(512, 64), drop=nn.Dropout())

    text = refusal(build, [(torch.randint(512, (samples, 16)),)], memory="900KiB")
    assert "the largest part in gradients of `table.weight`" in text


@pytest.mark.parametrize("ending", ["runs out of memory", "skips the batch"])
def test_a_checkpointed_graph_that_an_argument_holds_is_freed_without_backward(ending):
    class Caching(Residual):
        def forward(self, x, cache):
            cache.values = super().forward(x)
            return cache.values + 1

    class Cache:
        values = None

    def step(module, batch):
        x, cache = module.body[:-1](batch[0]), Cache()
        for block in module.blocks:
            x = block(x, cache)
        if not held and not in_trial():
            held.append(weakref.ref(cache))
            if ending == "runs out of memory":
                raise out_of_memory()
            if ending == "skips the batch":
                return None
        return x.square().mean()

    held, module = [], Net(step, blocks=nn.ModuleList(Caching(nn.Identity()) for _ in range(3)))
    got = fit(module, clips(4, 64, batches=4), MicroBatch(checkpoint_activations=True))
    assert got.reports[-1].checkpointed
    gc.collect()
    assert held[0]() is None
