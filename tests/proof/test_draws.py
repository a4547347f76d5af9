"""What is drawn for the whole batch is stock's. What is drawn for each sample differs from slice to slice."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slicewise import MicroBatch
from tests.proof.steps import ONE_CALL, SLICES, like_stock, mean, table, train
from tests.support import points


def seeded(x):
    torch.manual_seed(3)
    return x + torch.randn_like(x)


def set_back(x):
    with torch.random.fork_rng(devices=()):
        return x + torch.randn(x.shape).to(x)


@pytest.mark.parametrize("size", [1, 4])  # as many as a coin has values, and as there are features
@table(
    slices={
        "a coin": lambda x: x * torch.rand(1).to(x),
        "for each feature": lambda x: x * torch.rand(1, 4).to(x),
        "a shift": lambda x: x.roll(int(torch.randint(4, ())), 1),
        "Python's": lambda x: x * random.random(),
        "NumPy's": lambda x: x * np.random.rand(),
        "dropped weights": lambda x: x @ F.dropout(torch.eye(4), 0.3).to(x),
    },
    one_call={
        "a shuffle": lambda x: x + x[torch.randperm(len(x))],
        "a shuffle by ranks": lambda x: x + x[torch.rand(len(x)).argsort()],
        "NumPy's for each sample": lambda x: x * torch.from_numpy(np.random.rand(len(x), 1)).to(x),
        "for the batch and for samples": lambda x: x * torch.rand(4).to(x) + torch.randn(x.shape).to(x),
        "a seed": seeded,
        "a generator": lambda x: x + torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x),
        "set back": set_back,
    },
)
def test_the_draws_are_stocks(step, route, size):
    like_stock(lambda m, x, y: mean(m, step(x), y), route, points(8, 7), size)


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng], ids=["Python", "NumPy"])
def test_a_generator_on_the_module_moves_once_for_a_batch(make):
    def step(m, x, y):
        return mean(m, x, y) * (2 if m.chance.random() < 0.8 else 1)

    like_stock(step, SLICES, points(*[4] * 8), 2, chance=make(0))


@pytest.mark.parametrize("coin", [lambda: torch.rand(()), random.random], ids=["torch", "Python"])
def test_mixup_by_chance_mixes_the_whole_batch(coin):
    def step(m, x, y):
        return mean(m, 0.7 * x + 0.3 * x.flip(0) if coin() > 0.7 else x, y)

    assert set(like_stock(step, None, points(*[6] * 8), 3).routes) == {SLICES, ONE_CALL}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    "noise",
    [
        torch.randn_like,
        lambda x: torch.rand(len(x), 4, device=x.device),
        lambda x: torch.rand(len(x), device=x.device)[:, None],
        lambda x: F.dropout(torch.ones_like(x).repeat(1, 16)),
        lambda x: torch.rand(len(x), 32, device=x.device).argsort(1),
    ],
)
def test_each_sample_gets_draws_of_its_own(noise, size):
    def step(m, x, y):
        drawn = noise(x)
        return {"loss": mean(m, x + drawn[:, :4], y), "drawn": drawn}

    got = train(step, points(8, 8), MicroBatch(size))
    assert got.routes == [SLICES] * 2
    assert len(torch.cat([output["drawn"] for output in got.outputs]).unique(dim=0)) == 16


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
    ("function", "is_sliced"),
    [
        (lambda x, scale: scale * x * (torch.rand(1, 12) > 0.3).to(x), True),
        (lambda x, scale: scale * x + x[torch.rand(len(x)).argsort()], False),
        (scaled_by_size, False),
    ],
    ids=["one mask", "a shuffle", "the size"],
)
def test_a_submodule_under_the_gradient_cache(function, is_sliced):
    options = {"recompute": True}
    got = like_stock(mean, ONE_CALL, size=4, rows=4 if is_sliced else 13, middle=[Applies(function)], options=options)
    assert ("body" in got.reports[0].submodules) == is_sliced
