"""What a dry run says is compared with real fits, and it leaves no trace."""

import copy
import re
import signal
import sys
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from slicewise import DryRun, GhostBatchNorm, MicroBatch, SlicingError, TruncatedBPTT
from slicewise.dry import fits, survey, undone
from tests.processes import launch
from tests.support import ROUNDING, Net, fit, make_trainer, sequences, serve

DATA = sequences(4, 4, 4, length=64)


@pytest.fixture(autouse=True)
def one_timing(monkeypatch):
    monkeypatch.setattr(undone, "_MOST_TIMINGS", 1)


@pytest.fixture
def coarse(monkeypatch):
    """For tests that need no close figure."""
    monkeypatch.setattr(survey, "PRECISION", 3)
    monkeypatch.setattr(survey, "_ROWS", 2)


def tag(module, batch):
    return F.cross_entropy(module.body(batch[0]).flatten(0, 1), batch[1].flatten())


class Wide(Net):
    def __init__(self, *middle, step=tag):
        torch.manual_seed(0)
        super().__init__(step, nn.Linear(12, 128), *middle, nn.Tanh(), nn.Linear(128, 12))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def dry_run(module, *callbacks, data=DATA, ckpt_path=None, plot=None, **options):
    callback = DryRun(plot)
    make_trainer(*callbacks, callback, **options).fit(module, serve(data), ckpt_path=ckpt_path)
    return callback.result


def test_each_option_trains_and_little_less_than_the_last_does_not(capsys, close_figures):
    options = {"accumulate_grad_batches": 2, "accelerator": "cpu"}
    result = dry_run(Wide(), **options)
    assert [option.route for option in result.options[:2]] == ["whole", "slices"]
    assert result.error < ROUNDING
    for option in result.options:
        report = fit(Wide(), DATA, MicroBatch(memory=option.memory), **options).reports[1]  # it holds the first's too
        assert report.route == option.route
        assert report.peak <= option.memory
    with pytest.raises(SlicingError) as refusal:
        fit(Wide(), DATA, MicroBatch(memory=int(0.95 * option.memory)), **options)
    fit(Wide(), DATA, MicroBatch(memory=re.search(r'`memory` to "(.*?)"', str(refusal.value))[1]), **options)
    assert str(result) in capsys.readouterr().out


def test_the_largest_batch_runs_whole_and_a_larger_one_does_not(coarse, tmp_path):
    largest = dry_run(Wide(), MicroBatch(memory="4MiB"), plot=tmp_path / "a.svg", accelerator="cpu").largest_batch
    assert "stock Lightning" in (tmp_path / "a.svg").read_text()
    for rows, route in ((largest, "whole"), (int(1.1 * largest) + 1, "slices")):
        fit(Wide(), sequences(rows, rows, length=64), MicroBatch(memory="4MiB"), route=route, accelerator="cpu")


def test_a_hasty_search_that_was_wrong_is_made_good(coarse, monkeypatch):
    monkeypatch.setattr(fits, "_PROMISING_CALLS", 0)
    with pytest.raises(SlicingError) as refusal:
        fit(Wide(), DATA, MicroBatch(memory="64KiB"), accelerator="cpu")
    fit(Wide(), DATA, MicroBatch(memory=re.search(r'`memory` to "(.*?)"', str(refusal.value))[1]), accelerator="cpu")


@pytest.mark.filterwarnings("ignore:slicewise. Batch norm runs in slices")
def test_caps_that_need_too_many_passes_are_not_tried_to_the_end(monkeypatch):
    monkeypatch.setattr(survey, "_ROWS", 2)
    monkeypatch.setattr(fits, "monotonic", count(step=100).__next__)  # each pass is too long
    result = dry_run(Wide(nn.BatchNorm1d(64)), data=(data := sequences(16, length=64)), accelerator="cpu")
    assert "at a useful speed" in str(result)
    least = result.options[-1].memory
    fit(Wide(nn.BatchNorm1d(64)), data, MicroBatch(memory=least), accelerator="cpu")
    fit(Wide(nn.BatchNorm1d(64)), data, MicroBatch(memory=least // 2), route="recompute", rows=16, accelerator="cpu")


def test_nothing_is_changed_or_written(coarse, tmp_path):
    def step(module, batch):
        module.seen.append(batch[0].mul_(0.5).mean().item())
        return tag(module, batch)

    def build():
        module = Wide(nn.BatchNorm1d(64), nn.Dropout(), step=step)
        module.seen = []
        return module

    fit(build(), DATA[:1]).module.trainer.save_checkpoint(path := tmp_path / "start.ckpt")
    module, saved, generator = build(), torch.load(path), torch.get_rng_state()
    callbacks = MicroBatch(offload_dir=tmp_path / "offloaded"), ModelCheckpoint(tmp_path / "new", save_last=True)
    result = dry_run(module, *callbacks, ckpt_path=path, enable_checkpointing=True, max_epochs=2)
    assert result.error < ROUNDING
    exactly = {"rtol": 0, "atol": 0, "check_device": False}
    torch.testing.assert_close(module.state_dict(), saved["state_dict"], **exactly)
    state = module.trainer.optimizers[0].state_dict()["state"]
    torch.testing.assert_close(state, saved["optimizer_states"][0]["state"], **exactly)
    assert torch.equal(generator, torch.get_rng_state())
    assert (module.seen, module.trainer.global_step) == ([], 1)
    assert all(parameter.grad is None for parameter in module.parameters())
    assert not (tmp_path / "new").exists()


class Noisy(nn.Module):
    def forward(self, x):
        heads = x.unsqueeze(1)
        x = x + F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3).squeeze(1)
        kept = (0.7 + torch.rand(len(x), 1, 1, device=x.device)).floor()
        return F.dropout(x, 0.2) * kept + torch.randn_like(x)


class Manual(Wide):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(tag(self, batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


@pytest.mark.parametrize(
    ("build", "callbacks", "route"),
    [
        (lambda: Wide(Noisy()), [], "slices"),
        (lambda: Wide(nn.BatchNorm1d(64)), [GhostBatchNorm(2)], "slices"),
        (Manual, [], "recompute"),
    ],
    ids=["randomness", "ghost groups", "manual optimization"],
)
def test_an_exact_run_shows_no_error(coarse, build, callbacks, route):
    module = build()
    before = copy.deepcopy(module.state_dict())
    result = dry_run(module, MicroBatch(2), *callbacks)
    assert route in [option.route for option in result.options]
    assert all(option.error < ROUNDING for option in result.options)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0, check_device=False)


def test_a_wrong_declaration_is_named(coarse):
    module = Wide(step=lambda m, batch: m.body(batch[0]).flatten(0, 1).std(0).log().mean())
    result = dry_run(module, MicroBatch(2, reduction="sum"))
    assert result.error > 0.01
    assert "`reduction`" in result.verdict


def test_truncation_is_named(coarse):
    module = Net(lambda m, batch: m.rnn(batch[0])[0].square().mean(), rnn=nn.RNN(4, 4, batch_first=True))
    result = dry_run(module, TruncatedBPTT(3), data=sequences(1, length=6))
    assert {option.route for option in result.options} == {"windows"}
    assert result.error > 0.01
    assert 'unless `gradient="full"`' in result.verdict


@pytest.mark.parametrize("rows", [2, 0])
def test_it_goes_on_where_stock_runs_out_of_memory(coarse, rows):
    class Needy(nn.Module):
        def forward(self, x):
            if len(x) > rows and (rows or torch._C._autograd._top_saved_tensors_default_hooks(False) is None):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return x

    result = dry_run(Wide(nn.Sequential(Needy(), nn.Tanh(), nn.Linear(128, 128), nn.Tanh())))
    assert result.options
    if rows:
        whole = dry_run(Wide(nn.Sequential(nn.Tanh(), nn.Linear(128, 128), nn.Tanh())))
        assert result.stock == pytest.approx(whole.stock, rel=0.05)
        assert result.error < ROUNDING
    else:
        assert result.stock is result.error is None


@pytest.mark.gpu
def test_on_a_gpu_the_least_memory_trains_and_is_kept():
    def step(module, batch):
        return tag(module, (batch[0].repeat(1, 32, 1), batch[1].repeat(1, 32)))

    result = dry_run(Wide(nn.Dropout(), step=step), accelerator="cuda")
    assert result.error < ROUNDING
    least = result.options[-1]
    assert least.memory < result.stock
    torch.cuda.reset_peak_memory_stats()
    fit(Wide(nn.Dropout(), step=step), DATA, MicroBatch(memory=least.memory), accelerator="cuda")
    assert torch.cuda.max_memory_allocated() <= least.memory


@pytest.mark.simulated
def test_a_card_that_stock_overflows_is_enough_also_for_a_resumed_run(card, coarse, tmp_path):
    data, options = sequences(16, 16, length=1024), {"accelerator": "cuda", "max_epochs": 2}
    fit(Wide(), DATA[:1], accelerator="cpu").module.trainer.save_checkpoint(path := tmp_path / "start.ckpt")
    whole = dry_run(Wide(), data=data, accelerator="cuda")
    torch.cuda.empty_cache()
    card.resize(torch.cuda.memory_reserved() + whole.stock // 2)
    result = dry_run(Wide(), data=data, ckpt_path=path, **options)
    assert result.stock == pytest.approx(whole.stock, rel=0.1)
    assert result.error < ROUNDING
    fit(Wide(), data, MicroBatch(memory=result.options[-1].memory), ckpt_path=path, **options)


RANKS = """
from tests.dry.test_dry_run import *

def step(module, batch):
    return tag(module, batch) * module.all_gather(batch[0].mean()).sum() if gathers else tag(module, batch)

fits.PRECISION = 3
for strategy, gathers in (("ddp", True), ("sliced_ddp", False)):
    data = sequences(4, 6, length=64)
    assert dry_run(Wide(step=step), data=data, strategy=strategy, devices=2, accelerator="cpu").error < ROUNDING
"""


@pytest.mark.slow
def test_ranks_examine_their_batches_alone_and_one_prints(tmp_path):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    code, text = launch(script)
    assert (code, text.count("a dry run of")) == (0, 2), text


def test_a_fit_without_a_batch_says_so():
    with pytest.warns(UserWarning, match="examined nothing"):
        assert dry_run(Net(), limit_train_batches=0) is None


def test_bad_input_is_refused_before_the_first_batch(monkeypatch):
    with pytest.raises(ValueError, match="`plot` must be the path"):
        DryRun(plot=True)
    with pytest.raises(ValueError, match="must name a picture file"):
        dry_run(Net(), plot="options.txt")
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        dry_run(Net(), plot="options.png")


def test_sigterm_ends_a_dry_run():
    def step(m, batch):
        signal.raise_signal(signal.SIGTERM)
        return tag(m, batch)

    with pytest.raises(SystemExit):
        dry_run(Wide(step=step))
