"""slicewise under the Tuner, in a copied Trainer, and where Lightning's own code runs out of memory."""

import copy
import pickle

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import Precision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from slicewise import MicroBatch, SlicingError, TruncatedBPTT
from slicewise.memory.oom import is_out_of_memory
from tests.support import ROUNDING, Net, classify, distance, fit, make_trainer, out_of_memory, points, serve


class Recurrent(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.lr = nn.GRU(4, 4, batch_first=True).double(), 0.1

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.rnn(batch)[0], batch.sin())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


SERIES = [torch.linspace(0, 1 + i, 4 * 8 * 4).double().view(4, 8, 4) for i in range(4)]


def test_lr_find_sees_each_batch_in_windows(tmp_path):
    def losses(*callbacks):
        tuner = Tuner(make_trainer(*callbacks, default_root_dir=tmp_path))
        options = {"num_training": 4, "max_lr": 1e-7, "early_stop_threshold": None, "update_attr": False}
        return tuner.lr_find(Recurrent(), serve(SERIES), **options).results["loss"]

    assert losses(TruncatedBPTT(4, gradient="full"), MicroBatch(2)) == pytest.approx(losses())


def test_a_refusal_counts_as_a_lack_of_memory_for_the_batch_size_finder(tmp_path):
    def step(module, batch):
        return classify(module, batch) if len(batch[0]) <= 8 else out_of_memory()

    class Sized(Net):
        def train_dataloader(self):
            return DataLoader(TensorDataset(*points(64)[0]), self.batch_size)

        def training_step(self, batch, batch_idx):  # slices do not help
            return step(self, batch) if self.batch_size <= 8 else out_of_memory()

    tuner = Tuner(make_trainer(MicroBatch(), default_root_dir=tmp_path))
    assert tuner.scale_batch_size(Sized(batch_size=2), steps_per_trial=1, init_val=8) == 8
    with pytest.raises(SlicingError) as refusal:
        make_trainer(MicroBatch()).fit(Sized(batch_size=16))
    for error in (refusal.value, pickle.loads(pickle.dumps(refusal.value))):
        assert "CUDA" not in str(error)
        assert not is_out_of_memory(error)


@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy], ids=["pickle", "copy"])
def test_a_running_trainer_can_be_copied_and_the_copy_is_stock(duplicate):
    copies = []

    class Send(L.Callback):
        def on_train_start(self, trainer, module):
            trainer.callbacks.remove(self)
            copies.append(duplicate(trainer))

    make_trainer(MicroBatch(2), TruncatedBPTT(4, update="window"), Send()).fit(Recurrent(), serve(SERIES[:1]))
    strategy = copies[0].strategy
    assert strategy.training_step(SERIES[0].to(strategy.root_device), 0).grad_fn.name() == "MseLossBackward0"


def test_running_out_of_memory_in_the_update_is_explained():
    class Greedy(Net):
        def on_before_optimizer_step(self, optimizer):
            out_of_memory()

    with pytest.raises(SlicingError, match=r"optimizer's update.*Weights take 1.1 KiB.*foreach=False"):
        fit(Greedy(), points(19), MicroBatch(5))


def test_running_out_of_memory_in_the_transfer_is_explained():
    class Greedy(Net):
        def transfer_batch_to_device(self, *_):
            out_of_memory()

    with pytest.raises(SlicingError, match=r"moved the batch \(40.0 KiB\).*SlicedStrategy"):
        fit(Greedy(), points(1024), MicroBatch(5))


def test_transformer_engines_plugin_is_refused_before_any_step():
    class TransformerEnginePrecision(Precision):
        pass

    module = Net()
    with pytest.raises(SlicingError, match="bf16-mixed"):
        fit(module, points(19), MicroBatch(), plugins=[TransformerEnginePrecision()])
    assert not module.gate.seen()


def test_transformer_engines_layers_are_refused_only_in_fp8():
    class Layer(nn.Identity):
        __module__ = "transformer_engine.pytorch.module.linear"
        fp8 = False

    fit(Net(None, Layer()), points(19), MicroBatch(5), route="slices")
    Layer.fp8 = True
    with pytest.raises(SlicingError, match="fp8_autocast"):
        fit(Net(None, Layer()), points(19), MicroBatch(5))


@pytest.mark.parametrize(("size", "route"), [("auto", "whole"), (5, "slices")])
def test_an_optimizer_whose_step_is_compiled(size, route):
    class Compiling(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.step = torch.compile(optimizer.step, backend="eager")
            return optimizer

    got = fit(Compiling(), points(19, 19), MicroBatch(size), route=route)
    assert distance(got.moved, fit(Net(), points(19, 19)).moved) < ROUNDING
