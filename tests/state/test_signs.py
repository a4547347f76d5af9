"""Mixing that a few samples, or draws without chance, do not show in the gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slicewise import MicroBatch
from tests.support import Net, classify, fit, fit_both, points


def each(m, x, y):
    return F.cross_entropy(m.body(x), y, reduction="none")


def detached_ranks(m, x, y):
    losses = each(m, x, y)
    return losses[losses.detach().argsort()[: len(x) - len(x) // 20]].mean()


def without_the_worst(m, x, y):
    losses = each(m, x, y)
    return losses[losses.argsort()[: len(x) - len(x) // 20]].mean()


def seeded(m, x, y):
    return classify(m, (x + torch.randn(x.shape, generator=torch.Generator().manual_seed(m.global_step)), y))


def seeded_globally(m, x, y):
    torch.manual_seed(m.global_step)
    return classify(m, (x + torch.randn_like(x), y))


RANKING = [
    without_the_worst,
    lambda m, x, y: classify(m, (x + x[torch.rand(len(x)).argsort()], y)),
    lambda m, x, y: classify(m, (x.where(torch.rand(len(x), 1) > 0.3, x[torch.randperm(len(x))]), y)),
    detached_ranks,
    lambda m, x, y: each(m, x, y).topk(len(x) - len(x) // 20).values.mean(),
    lambda m, x, y: classify(m, (x + m.global_step * x.roll(1, 0), y)),
    lambda m, x, y: classify(m, (x + m.global_step * x.flip(0), y)),
]


@pytest.mark.parametrize(
    ("step", "reason"),
    [(step, "ranks or shuffles") for step in RANKING] + [(seeded, "seeds a"), (seeded_globally, "seeds a")],
)
def test_such_a_step_is_called_once(step, reason):
    def build():
        return Net(lambda m, batch: step(m, *batch))

    got, _ = fit_both(build, points(12, 24), MicroBatch(4), route="recompute")
    assert reason in str(got.reports[0])


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, y: classify(m, (x + torch.randn_like(x), y)),
        lambda m, x, y: classify(m, (x.gather(1, torch.rand(x.shape).argsort(1)), y)),
        lambda m, x, y: classify(m, (x + torch.randn(4, generator=torch.Generator().manual_seed(0)), y)),
        lambda m, x, y: classify(m, (x + torch.randn_like(x) * torch.rand(4, generator=torch.Generator()), y)),
        lambda m, x, y: ((losses := each(m, x, y)).topk(1), losses.mean())[1],
        lambda m, x, y: classify(m, (x.flip(1).roll(1, -1), y)),
        lambda m, x, y: F.cross_entropy((out := m.body(x)) + out.topk(2).values[:, 1:], y),
        lambda m, x, y: classify(m, (x[order := y.argsort()], y[order])),
        lambda m, x, y: classify(m, (torch.func.grad(lambda x: (x * torch.rand_like(x)).square().sum())(x), y)),
    ],
)
def test_draws_and_rankings_within_each_sample_leave_the_batch_in_slices(step):
    fit(Net(lambda m, batch: step(m, *batch)), points(12, 12), MicroBatch(4), route="slices")


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return self.function(x, self.scale)


def scaled_by_size(x, scale):
    factor = 1e-5 / x.numel() ** 0.5
    return x * ((scale - scale * factor).detach() + scale * factor)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, scale: scale * x * (torch.rand(1, 12) > 0.3), "one random draw for all"),
        (lambda x, scale: scale * x + x[torch.rand(len(x)).argsort()], "ranks or shuffles"),
        (scaled_by_size, "depends on the number of samples"),
    ],
)
def test_such_a_submodule_runs_whole(function, reason):
    def build():
        return Net(None, Applies(function))

    got, _ = fit_both(build, points(12, 12), MicroBatch(4, recompute=True), route="recompute", rows=12)
    assert reason in got.reports[0].whole_submodules["body"]
