"""Lightning under both of its names."""

import importlib
import logging
import pickle
import sys

import lightning
import pytest
import pytorch_lightning
from lightning_utilities.core import rank_zero
from pytorch_lightning.cli import LightningCLI

from slicewise import MemoryMonitor, MicroBatch, SlicedDDPStrategy, SlicedStrategy
from slicewise.bridge import packages
from tests.reimport import slicewise_anew
from tests.support import QUIET, ROUNDING, Gate, Net, classify, distance, fit, points, serve, weights


class Other(pytorch_lightning.LightningModule):
    """`Net` in the other package. It runs out of memory on more than 4 samples."""

    def __init__(self):
        super().__init__()
        self.body = Net(gate=Gate(4)).body

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := classify(self, batch))
        return loss

    configure_optimizers = Net.configure_optimizers


def assert_trains_like_stock(trainer):
    trainer.fit(module := Other(), serve(points()))
    assert distance(weights(module), weights(fit(Net(), points()).module)) < ROUNDING


@pytest.mark.parametrize("kind", [MicroBatch, MemoryMonitor])
def test_a_callback_belongs_to_both_packages(kind):
    assert issubclass(kind, lightning.Callback)
    assert issubclass(kind, pytorch_lightning.Callback)


@pytest.mark.parametrize(
    "options",
    [lambda: {"callbacks": MicroBatch(4)}, lambda: {"strategy": SlicedStrategy(2)}, lambda: {"strategy": "sliced"}],
    ids=["callback", "strategy", "name"],
)
def test_a_trainer_of_the_other_package(options):
    assert_trains_like_stock(pytorch_lightning.Trainer(**options(), **QUIET))


def test_a_config_of_the_other_package(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    arguments = ["--trainer.callbacks=slicewise.MicroBatch", "--trainer.strategy=slicewise.SlicedStrategy"]
    options = {"run": False, "save_config_callback": None, "trainer_defaults": QUIET, "seed_everything_default": False}
    assert_trains_like_stock(LightningCLI(Other, args=[*arguments, "--trainer.strategy.prefetch=2"], **options).trainer)


def test_a_strategy_runs_the_code_of_its_trainers_package_in_a_spawned_process_too():
    class_of = {}
    for package in (lightning, pytorch_lightning):
        trainer = package.Trainer(strategy=SlicedDDPStrategy(3, start_method="spawn"), **QUIET)
        copy = pickle.loads(pickle.dumps(trainer.strategy))
        assert isinstance(copy, SlicedDDPStrategy)
        assert (copy._prefetch, copy._start_method) == (3, "spawn")
        class_of[package] = copy.configure_ddp.__module__
    assert list(class_of.values()) == ["lightning.pytorch.strategies.ddp", "pytorch_lightning.strategies.ddp"]


def test_without_the_lightning_package(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lightning.pytorch", None)
        with slicewise_anew() as slicewise:
            assert not issubclass(slicewise.MicroBatch, lightning.Callback)
            assert logging.getLogger("lightning.pytorch.slicewise").parent.name == "pytorch_lightning"
            assert_trains_like_stock(pytorch_lightning.Trainer(strategy=slicewise.SlicedStrategy(), **QUIET))


def test_a_trainer_that_is_too_old_is_refused_and_does_no_harm_beside_another(monkeypatch):
    monkeypatch.setattr(pytorch_lightning, "__version__", "2.3.3")
    with slicewise_anew() as slicewise:
        with pytest.raises(slicewise.SlicingError, match=r"needs Lightning 2\.4 .* `pytorch_lightning` 2\.3\.3"):
            pytorch_lightning.Trainer(callbacks=[slicewise.MicroBatch()], **QUIET).fit(Other(), serve(points()))
        assert max(fit(Net(), points(), slicewise.MicroBatch(4)).module.gate.seen()) <= 4


def test_importing_the_other_package_leaves_the_users_logger_in_charge(monkeypatch):
    import_module, log = importlib.import_module, rank_zero.log

    def taking_over(name):  # as the first import of either package does
        rank_zero.log = logging.getLogger(name)
        return import_module(name)

    monkeypatch.setattr(rank_zero, "log", log)
    monkeypatch.setattr(importlib, "import_module", taking_over)
    assert packages._import_packages() == packages.PACKAGES
    assert rank_zero.log is log
