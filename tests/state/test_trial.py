"""A trial leaves no trace."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import CatMetric, SumMetric

from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import _without_tf32, trial

CPU = torch.device("cpu")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.total, self.seen = nn.BatchNorm1d(2), SumMetric(), CatMetric()
        self.large = nn.Parameter(torch.ones(100_000), requires_grad=False)
        self.count, self.history, self.table, self.array = 0, [1], {"a": {1}}, np.zeros(3)
        self.generator = torch.Generator().manual_seed(0)

    def routine(self):
        self.norm(torch.randn(4, 2)), self.total(1.0), self.seen(1.0), self.history.append(2)
        return torch.rand(1, generator=self.generator).item(), torch.rand(1).item(), random.random(), np.random.rand()

    def describe(self):
        tensors = {name: value.tolist() for name, value in self.state_dict().items()}
        plain = self.count, list(self.history), str(self.table), self.array.tolist(), self.training
        return tensors, plain, float(self.total.sum_value), len(self.seen.value), hasattr(self, "new")


EDITS = {
    "count": lambda m: setattr(m, "count", 1),
    "new": lambda m: setattr(m, "new", torch.ones(1)),
    "table.a": lambda m: m.table["a"].add(2),
    "history": lambda m: m.history.pop(0),
    "array": lambda m: m.array.fill(1),
    "large": lambda m: m.large.data[-1:].zero_(),
    "norm.weight": lambda m: setattr(m.norm.weight, "data", torch.zeros(2)),
    "norm.bias": lambda m: m.norm.bias.data.add_(1),
    "training": lambda m: setattr(m, "training", False),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_named_and_undone(name):
    module = Stateful()
    before = module.describe()
    with trial(Snapshot(module), CPU) as running:
        draws = module.routine()
        assert running.snapshot.changed() == []
        EDITS[name](module)
        assert running.snapshot.changed() == [name]
    assert module.describe() == before
    assert module.routine() == draws


def test_an_edit_that_could_not_be_undone_is_reported_and_can_be_the_next_time():
    module = Stateful()
    for lost in (["large"], []):
        snapshot = Snapshot(module)
        module.large.data.mul_(2)
        assert snapshot.restore() == lost
    assert module.large.unique().tolist() == [2]


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.dropout(x, 0.5),
        lambda x: x + torch.randn_like(x),
        lambda x: x * torch.bernoulli(torch.full_like(x, 0.4)),
        lambda x: x + torch.randint(9, (len(x),))[:, None, None],
        lambda x: F.gumbel_softmax(x),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    ],
)
def test_without_chance_a_sample_gets_the_same_draws_in_any_slice(draw):
    x = torch.randn(5, 3, 8, dtype=torch.float64)
    with trial(Snapshot(None), torch.device("cpu"), repeatable=True):
        torch.testing.assert_close(draw(x), torch.cat([draw(x[:2]), draw(x[2:])]))


def precisions_in_and_after_a_trial(switch):
    def now():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    if switch == "older":
        torch.set_float32_matmul_precision("high")
    else:
        torch.backends.fp32_precision = "tf32"
    with _without_tf32():
        inside = now()
    return inside, now()


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("switch", ["older", "newer"])
def test_reduced_precision_is_switched_off_and_back_on_by_either_of_its_switches(switch):
    with multiprocessing.get_context("fork").Pool(1) as fork:  # the switches are global
        inside, after = fork.apply_async(precisions_in_and_after_a_trial, [switch]).get(timeout=60)
    assert "tf32" not in inside
    assert after == ("tf32", "tf32")
