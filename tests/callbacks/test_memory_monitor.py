import copy
import pickle
import re
import sys
import warnings
from collections import defaultdict, deque
from types import SimpleNamespace

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn import functional as F
from torchmetrics import CatMetric, MeanMetric

from slicewise import ChunkedCrossEntropy, LeakWarning, MemoryMonitor, MicroBatch, SlicingError
from slicewise.memory import device as devices
from tests.support import ACCELERATOR

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::UserWarning:pytorch_lightning")


class Steps:
    """A classifier that hands its logits and its loss to `keep` in every step."""

    def __init__(self, keep=None, classes=7):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, classes))
        self.keep = keep
        self.kept, self.table, self.total, self.rows = [], defaultdict(list), 0.0, torch.zeros(0, 7, device=ACCELERATOR)
        self.stats, self.recent = SimpleNamespace(inner=SimpleNamespace(seen=[])), deque(maxlen=1000)
        self.net[1].maps, self.cat, self.mean = [], CatMetric(), MeanMetric()

    def training_step(self, batch, batch_idx):
        out = self.net(batch[0])
        loss = F.cross_entropy(out, batch[1])
        if self.keep:
            self.keep(self, out, loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Model(Steps, L.LightningModule):
    pass


class ClearsAtEnd(Model):
    def on_train_epoch_end(self):
        self.kept.clear()
        self.cat.reset()
        self.total = 0.0


class ClearsAtStart(Model):
    def on_train_epoch_start(self):
        self.kept, self.total = [], 0.0
        self.cat.reset()


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, params):
        pass


def fit(model, callbacks=None, sizes=(8,) * 20, package=L, **options):
    """Train, and return the leak warnings."""
    rng = torch.Generator().manual_seed(0)
    batches = [(torch.randn(n, 5, generator=rng), torch.randint(7, (n,), generator=rng)) for n in sizes]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"accelerator": ACCELERATOR, "max_epochs": 1, "enable_model_summary": False, **quiet, **options}
    trainer = package.Trainer(callbacks=[MemoryMonitor()] if callbacks is None else callbacks, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LeakWarning)
        trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    return [str(warning.message) for warning in caught if warning.category is LeakWarning]


def row(table, label):
    return re.search(rf"^ +{re.escape(label)}.*?  +(\S+ \S+)$", table, re.MULTILINE)[1]


def keep_loss(m, out, loss):
    m.kept.append(loss)


def add_loss(m, out, loss):
    m.total += loss


def run_out_above(rows):
    def keep(m, out, loss):
        if len(out) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    return keep


LEAKS = {
    "self.kept` keeps the autograd graph": keep_loss,
    "self.total` keeps the autograd graph": add_loss,
    "self.kept` piles up": lambda m, out, loss: m.kept.append({"out": out.detach().cpu().numpy()}),
    "self.table` piles up": lambda m, out, loss: m.table.update({f"step {m.global_step}": out.detach()}),
    "self.table['loss']` keeps": lambda m, out, loss: m.table["loss"].append(loss),
    "self.stats.inner.seen` piles up": lambda m, out, loss: m.stats.inner.seen.insert(0, out.detach()),
    "self.net.1.maps` piles up": lambda m, out, loss: m.net[1].maps.append(out.detach()),
    "self.rows` piles up": lambda m, out, loss: setattr(m, "rows", torch.cat([m.rows, out.detach()])),
    "self.cat.value` is the state of a metric": lambda m, out, loss: m.cat.update(out.detach()),
}


@pytest.mark.parametrize("expected", LEAKS)
def test_a_leak_is_named_once_with_its_growth_and_the_steps_left(expected):
    (message,) = fit(Model(LEAKS[expected]))
    assert expected in message
    assert re.search(r"about [\d.]+ (B|KiB) a step, .* steps left", message)


def test_a_leak_is_named_when_batches_run_in_parts():
    (message,) = fit(Model(add_loss), [MemoryMonitor(), MicroBatch(4)], sizes=[8] * 12)
    assert re.search(r"`self\.total` keeps the autograd graph", message)


@pytest.mark.parametrize("options", [{"sizes": range(2, 42)}, {"sizes": [8], "max_epochs": 12}])
def test_a_leak_is_named_among_growing_batches_and_short_epochs(options):
    assert len(fit(Model(keep_loss), **options)) == 1


def test_a_leak_in_a_callback_is_named():
    class Collector(L.Callback):
        def __init__(self):
            self.batches = []

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.batches.append(batch[0].repeat(64, 1))

    (message,) = fit(Model(), [Collector(), MemoryMonitor()], sizes=[8] * 40)
    assert "`Collector.batches` piles up tensors. It grows by about 10.0 KiB a step" in message


def test_an_undetached_hidden_state_is_named_with_what_its_graph_saved():
    class Recurrent(Model):
        hidden = torch.zeros(256, 256, device=ACCELERATOR)

        def training_step(self, batch, batch_idx):
            self.hidden = torch.tanh(self.hidden + self.net(batch[0]).mean())
            return self.net(batch[0]).mean()

    (message,) = fit(Recurrent())
    tens = 26 if ACCELERATOR == "cpu" else 25
    assert re.search(rf"`self.hidden` keeps the autograd graph.* about {tens}\d\.\d KiB a step.*detach", message)


def test_a_kept_graph_is_reported_while_the_run_goes_on():
    with warnings.catch_warnings():
        warnings.simplefilter("error", LeakWarning)
        model, batches = Model(keep_loss), [(torch.randn(2, 5), torch.tensor([0, 1]))] * 500
        trainer = L.Trainer(callbacks=[MemoryMonitor()], accelerator="cpu", barebones=True, max_epochs=1)
        with pytest.raises(LeakWarning):
            trainer.fit(model, iter(batches))
    assert len(model.kept) < 100


def test_a_list_that_would_fill_memory_before_it_is_cleared_is_reported(monkeypatch):
    monkeypatch.setattr(devices, "available", lambda device: 10 * 2**20)
    (message,) = fit(ClearsAtEnd(lambda m, out, loss: m.kept.append(out.new_zeros(2**18))))
    assert "1.0 MiB a step, and at that rate there are about 10 steps left" in message


def keep_the_last_ten(m, out, loss):
    m.kept = [*m.kept[-9:], out.detach()]


def flush(m, out, loss):
    m.kept = [] if len(m.kept) == 13 else [*m.kept, out.detach()]


CLEAN = {
    "numbers": lambda m, out, loss: m.kept.extend([loss.item(), loss.detach()]),
    "detached total": lambda m, out, loss: setattr(m, "total", m.total + loss.detach()),
    "bounded deque": lambda m, out, loss: m.recent.append(out),
    "bounded list": keep_the_last_ten,
    "flushed list": flush,
    "warm-up": lambda m, out, loss: m.global_step < 15 and m.kept.append(out.detach()),
    "last output": lambda m, out, loss: setattr(m, "last", out),
    "last pairs": lambda m, out, loss: setattr(m, "last", (out @ out.T).detach()),
    "last rows": lambda m, out, loss: setattr(m, "last", [each * 2 for each in out]),
    "aliases": lambda m, out, loss: m.kept.append(m.net[0].weight.detach()),
    "running metric": lambda m, out, loss: m.mean(loss),
}


@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_run_with_growing_batches_is_silent(name):
    assert not fit(Model(CLEAN[name]), sizes=range(2, 42))


@pytest.mark.parametrize("kind", [ClearsAtEnd, ClearsAtStart])
@pytest.mark.parametrize(("batches", "epochs"), [(70, 1), (15, 4)])
def test_what_is_cleared_each_epoch_is_no_leak(kind, batches, epochs):
    model = kind(lambda m, out, loss: (keep_loss(m, out, loss), add_loss(m, out, loss), m.cat.update(out.detach())))
    assert not fit(model, sizes=[8] * batches, max_epochs=epochs)


def test_memory_is_logged_at_the_trainers_steps_and_at_the_end():
    logger = Rows()
    fit(Model(), sizes=[8] * 14, logger=logger, log_every_n_steps=3, accumulate_grad_batches=2)
    assert [step for step, _ in logger.rows] == [2, 5, 6]
    for _, metrics in logger.rows:
        assert 0 < metrics["memory/allocated_MiB"] <= metrics["memory/reserved_MiB"] <= metrics["memory/peak_MiB"]


def test_training_is_unchanged_and_the_module_can_be_copied_at_any_time():
    class Copies(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            assert not any(layer._forward_hooks for layer in copy.deepcopy(module.net).modules())
            pickle.dumps(trainer.callbacks[1])

    stock, watched = Model(), Model()
    fit(stock, [])
    fit(watched, [Copies(), MemoryMonitor()])
    assert all(map(torch.equal, stock.parameters(), watched.parameters()))
    assert not nn.modules.module._global_forward_hooks


def test_the_table_gives_each_part_and_the_callback_that_would_help(capsys):
    fit(Model(), sizes=[1024] * 2)
    table = capsys.readouterr().out
    assert row(table, "parameters") == row(table, "gradients") == "3.3 KiB"  # 839 floats
    assert row(table, "optimizer state") == "6.6 KiB"
    assert row(table, "batch") == "28.0 KiB"
    assert row(table, "net.0") == "256.0 KiB"
    assert "help most: `MicroBatch()`" in table


def test_the_table_gives_the_present_size_of_a_leak_that_was_found_early(monkeypatch, capsys):
    monkeypatch.setattr(devices, "available", lambda device: 10 * 2**20)
    fit(Model(lambda m, out, loss: m.kept.append(out.new_zeros(2**18))))
    assert row(capsys.readouterr().out, "leaked by self.kept") == "20.0 MiB"


def test_the_table_counts_the_activations_of_one_slice(capsys):
    fit(Model(), [MicroBatch(256), MemoryMonitor()], sizes=[1024] * 6)
    table = capsys.readouterr().out
    assert row(table, "net.1") == "64.0 KiB"
    assert "4 slices of up to 256" in table


def test_wide_logits_point_to_chunked_cross_entropy_until_it_is_in_use(capsys):
    fit(Model(classes=4096), sizes=[256])
    assert "help most: `ChunkedCrossEntropy()`" in capsys.readouterr().out
    fit(Model(classes=4096), [MemoryMonitor(), ChunkedCrossEntropy()], sizes=[256])
    assert not re.search("ChunkedCrossEntropy|net.2", capsys.readouterr().out)


def test_running_out_of_memory_on_a_long_batch_prints_the_table_and_blames_the_batch(capsys, tmp_path):
    with pytest.raises(torch.OutOfMemoryError):
        fit(Model(run_out_above(8)), [MemoryMonitor(tmp_path / "memory.png")], sizes=[8, 8, 8, 8, 32])
    table = capsys.readouterr().out
    assert re.search(rf"memory ran out on {ACCELERATOR}(:0)? in training batch 5", table)
    assert "4.0 times the usual size" in table
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")


def test_running_out_of_memory_after_a_leak_names_the_leak(capsys):
    def keep(m, out, loss):
        run_out_above(8)(m, out, loss)
        m.kept.append(torch.zeros(2**16))

    model, batches = ClearsAtEnd(keep), [(torch.randn(n, 5), torch.zeros(n).long()) for n in [8] * 8 + [9]]
    trainer = L.Trainer(callbacks=[MemoryMonitor()], accelerator="cpu", barebones=True, max_epochs=1)
    with pytest.warns(LeakWarning, match="self.kept"), pytest.raises(torch.OutOfMemoryError):
        trainer.fit(model, iter(batches))
    assert "mend `self.kept` first" in capsys.readouterr().out


def test_the_table_is_printed_when_no_slice_fits(capsys):
    with pytest.raises(SlicingError):
        fit(Model(run_out_above(0)), [MicroBatch(), MemoryMonitor()])
    table = capsys.readouterr().out
    assert table.count("optimizer state  ") == 1
    assert "help most: `MicroBatch()`" not in table


def test_another_error_prints_nothing_and_leaves_no_hook(capsys):
    with pytest.raises(ZeroDivisionError):
        fit(Model(lambda *_: 1 / 0))
    assert not capsys.readouterr().out
    assert not nn.modules.module._global_forward_hooks


def test_it_runs_under_the_other_package(capsys):
    kind = type("Twin", (Steps, pytorch_lightning.LightningModule), {})
    assert len(fit(kind(keep_loss), package=pytorch_lightning)) == 1
    assert "optimizer state" in capsys.readouterr().out


def test_the_plot_shows_budget_slices_and_retries_and_keeps_names_as_text(tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    path, model = tmp_path / "new" / "memory.svg", type("Cost$_{$", (Model,), {})(run_out_above(4))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        fit(model, [MicroBatch(8, memory="100MiB"), MemoryMonitor(plot=str(path))], sizes=[8] * 4)
    for text in ("Cost$_{$", "allocated", "reserved", "peak", "budget", "slice size", "retries (1)"):
        assert text in path.read_text()


@pytest.mark.filterwarnings("ignore:slicewise.*plot could not be written")
def test_the_plot_is_given_up_when_the_host_has_no_memory_left_for_it(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(devices, "available", lambda device: 2**20)
    with pytest.raises(torch.OutOfMemoryError):
        fit(Model(run_out_above(0)), [MemoryMonitor(tmp_path / "memory.png")])
    assert "optimizer state" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_a_plot_that_cannot_be_made_is_refused_before_training(monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="path of a picture"):
        MemoryMonitor(plot=True)
    with pytest.raises(ValueError, match="picture file"):
        fit(Model(), [MemoryMonitor(tmp_path / "memory.txt")])
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install matplotlib"):
        fit(Model(), [MemoryMonitor(tmp_path / "memory.png")])
