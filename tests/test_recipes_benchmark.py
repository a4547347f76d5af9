"""The recipes topic says what became of a recipe, also when that is bad."""

import platform

import pytest
import torch
from torch import nn

from benchmarks import recipes
from benchmarks.harness import Setup, call
from benchmarks.libraries.vision import Supervised

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads the resident set under glibc")


def perceptron(count, layer=nn.Tanh):
    model = nn.Sequential(nn.Linear(4, 256), layer(), nn.Linear(256, 4))
    return Supervised(model, nn.MSELoss()), [torch.randn(count, 4), torch.randn(count, 4)]


def unrepeatable(count):
    return perceptron(count, RandomSigns)


class RandomSigns(nn.Module):
    """Draws from a generator that no run seeds, so two runs differ."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator()
        generator.seed()
        self.register_buffer("signs", torch.randn(256, generator=generator).sign())

    def forward(self, x):
        return x.tanh() * self.signs


def outcome(workload, count):
    return call(Setup(quick=True), recipes.compare, Setup(quick=True), recipes.Recipe("", "torch", workload, count))


@pytest.mark.slow
def test_an_exact_recipe_gives_its_route_and_its_error():
    result = outcome(perceptron, 2**16)
    assert "slices" in result.cells[0]
    assert float(result.cells[1]) < 1e-5
    assert "gradient" not in result.verdict


def test_a_gradient_that_differs_is_recorded():
    assert "gradient differs" in outcome(unrepeatable, 2**16).verdict
