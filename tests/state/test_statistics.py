"""Statistics of a batch that are neutral in every audit, and matter in a later batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slicewise import MicroBatch
from tests.support import Net, Witness, fit_both, points


def with_weights():
    """Batches whose samples have a weight of 1, but for one sample of the sixth batch, which no audit takes."""
    batches = [(x, y, torch.ones(len(x), dtype=torch.float64)) for x, y in points(*[12] * 7)]
    batches[5][0][2] *= 50
    batches[5][2][2] = 4
    return batches


def each(out, y):
    return F.cross_entropy(out, y, reduction="none")


def in_place(m, x, y, w):
    w = w.clone()
    w /= w.mean()
    return (each(m.body(x), y) * w).mean()


MIXING = {
    "by the mean": lambda m, x, y, w: (each(m.body(x), y) * (w / w.mean())).mean(),
    "in place": in_place,
    "by the largest": lambda m, x, y, w: (each(m.body(x), y) / w.max(0).values * w).mean(),
    "by a whole number": lambda m, x, y, w: (each(m.body(x), y) * w / w.long().max()).mean(),
    "an input": lambda m, x, y, w: F.cross_entropy(m.body(x / (x.abs().max() / 10).clamp(min=1)), y),
    "an output": lambda m, x, y, w: F.cross_entropy((out := m.body(x)) / (out * w[:, None]).max().clamp(min=2), y),
}

HARMLESS = {
    "a shift of the logits": lambda m, x, y, w: F.cross_entropy((out := m.body(x)) - out.max().detach(), y),
    "a mean that is added": lambda m, x, y, w: (each(out := m.body(x), y) + out.square().mean()).mean(),
    "a statistic that is not used": lambda m, x, y, w: (x - x.mean(), F.cross_entropy(m.body(x), y))[1],
    "of each sample": lambda m, x, y, w: F.cross_entropy(m.body(torch.stack([row / row.norm() for row in x])), y),
    "of some weights": lambda m, x, y, w: F.cross_entropy(m.body(x) / m.body[1].weight.norm(), y),
    "a denominator": lambda m, x, y, w: (each(m.body(x), y) * w).sum() / w.sum(),
}


@pytest.mark.parametrize("size", [1, 3, 6])
@pytest.mark.parametrize("name", MIXING)
def test_a_step_that_applies_a_statistic_of_its_batch_is_called_once(name, size):
    def build():
        return Net(lambda m, batch: MIXING[name](m, *batch))

    got, _ = fit_both(build, with_weights(), MicroBatch(size), route="recompute")
    assert "a statistic of all its samples" in str(got.reports[0])


@pytest.mark.parametrize("size", [1, 6])
@pytest.mark.parametrize("name", HARMLESS)
def test_a_statistic_that_cannot_change_the_gradient_leaves_the_batch_in_slices(name, size):
    def build():
        return Net(lambda m, batch: HARMLESS[name](m, *batch))

    batches = [(x, y, w * 2) for x, y, w in with_weights()]
    fit_both(build, batches, MicroBatch(size), route="slices")


class Limited(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(Witness(4, 6), nn.Tanh())

    def forward(self, x):
        return self.inner(x / (x.abs().max() / 10).clamp(min=1))


@pytest.mark.parametrize("arguments", [{}, {"recompute": True}])
def test_a_submodule_that_applies_a_statistic_of_its_rows_runs_whole(arguments):
    def build():
        torch.manual_seed(1)
        return Net(lambda m, batch: F.cross_entropy(m.limited(batch[0]), batch[1]), limited=Limited())

    got, _ = fit_both(build, with_weights(), MicroBatch(4, **arguments), route="recompute")
    assert list(got.reports[5].submodules) == ["limited.inner"]
