"""Rounding that switches a ReLU is not taken for a mixing of samples, and real mixing beside it is still found."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slicewise import MicroBatch, TruncatedBPTT
from tests.support import Net, classify, fit_both, points, sequences, witness


class OnTheKink(nn.Module):
    """Puts one feature a rounding error above a kink, or below it for some shapes, as another kernel might."""

    def __init__(self, below, kink=0.0, scale=1.0):
        super().__init__()
        self.below, self.kink, self.scale = below, kink, scale

    def forward(self, x):
        first, others = x[..., :1], x[..., 1:]
        first = 0.05 * (first - first.detach()) + self.kink + (-1e-12 if self.below(x) else 1e-12)
        return self.scale * torch.cat([first, others], -1)


def few_rows(x):
    """Only audits and checks take so few."""
    return len(x) < 4


ACTIVATIONS = {
    "relu": (nn.ReLU, 0),
    "relu, in place": (lambda: nn.ReLU(inplace=True), 0),
    "relu6": (nn.ReLU6, 6),
    "leaky relu": (nn.LeakyReLU, 0),
    "prelu": (nn.PReLU, 0),
    "hardswish": (nn.Hardswish, -3),
    "hardsigmoid": (nn.Hardsigmoid, 3),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_unit_that_rounding_switches_does_not_rule_out_slices(name):
    activation, kink = ACTIVATIONS[name]
    fit_both(
        lambda: Net(classify, OnTheKink(few_rows, kink), activation()), points(20, 20), MicroBatch(10), route="slices"
    )


@pytest.mark.parametrize("scale", [1, 1e-5], ids=["ordinary activations", "tiny activations"])
def test_a_faint_mixing_before_the_kink_is_still_found(scale):
    def step(m, batch):
        x = m.body[:3](batch[0])
        faint = 0.01 * x.mean(0)
        x = x + (faint - faint.detach())  # it shows in the first layer's gradient alone
        return F.cross_entropy(m.body[5](m.body[3:5](x) / scale), batch[1])

    def build():
        return Net(step, OnTheKink(lambda x: False, scale=scale), nn.ReLU())

    got, _ = fit_both(build, points(20, 20), MicroBatch(10), route="recompute")
    assert "mixes samples" in str(got.reports[0])


def test_it_does_not_keep_a_submodule_from_being_sliced():
    def build():
        return Net(classify, OnTheKink(few_rows), nn.ReLU())

    got, _ = fit_both(build, points(20, 20), MicroBatch(10, recompute=True), route="recompute")
    assert got.reports[0].submodules == ("body",)


def test_it_does_not_switch_trimming_off():
    def step(m, batch):
        return F.cross_entropy(m.body(batch["x"]).flatten(0, 1), batch["y"].flatten())

    def build():
        return Net(step, OnTheKink(lambda x: len(x) == 2 and x.shape[1] == 7), nn.ReLU())

    batches = [{"x": x, "y": y, "mask": y != -100} for x, y in sequences(20, 20)]
    got, _ = fit_both(build, batches, MicroBatch(10, trim_padding="mask"), route="slices")
    assert all(report.trimmed for report in got.reports)


class Recurrent(L.LightningModule):
    def __init__(self, scored):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Sequential(nn.Linear(4, 12), OnTheKink(lambda x: x.shape[1] < 5), nn.ReLU())
        self.rnn, self.head, self.scored = nn.GRU(12, 8, batch_first=True), nn.Linear(8, 6), scored
        self.double()

    def training_step(self, batch, batch_idx):
        logits = self.head(self.rnn(self.embed(witness(batch[0])))[0])
        return F.cross_entropy(logits[:, self.scored].flatten(0, 1), batch[1][:, self.scored].flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


@pytest.mark.parametrize("scored", [slice(None), slice(-1, None)], ids=["every step", "the end"])
def test_it_does_not_get_windows_refused(scored):
    batches = [(x, y.clamp(min=0)) for x, y in sequences(20, 20, length=15)]
    fit_both(lambda: Recurrent(scored), batches, TruncatedBPTT(5, gradient="full"), route="windows")
