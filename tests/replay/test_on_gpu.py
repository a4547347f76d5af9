"""Real streams and pinned memory."""

import copy

import pytest
import torch
from torch import nn

from slicewise.replay.savings import Savings
from tests.replay.steps import WIDTH, assert_same, deep, manage, outcome, squares
from tests.support import SIMULATED

pytestmark = pytest.mark.gpu
SHRINK = 16 if SIMULATED else 1
CUDA = torch.device("cuda", 0)


def model_and_loss():
    model = deep(lambda: nn.Sequential(nn.BatchNorm1d(4 * WIDTH), nn.Dropout()), depth=16).to(CUDA)
    return model, squares(torch.randn(2**17 // SHRINK, WIDTH, device=CUDA))


def measured(run):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return run(), torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("way", ["checkpoint", "pinned", "file"])
def test_stocks_bits_in_a_quarter_of_the_memory(way, tmp_path):
    model, loss = model_and_loss()
    stock = copy.deepcopy(model)
    activations = manage(model, CUDA, checkpoint=True, directory=tmp_path if way == "file" else None)
    savings = activations.forced if way == "checkpoint" else Savings(offload_all=True, in_flight=2**26 // SHRINK)
    for _ in range(3):
        want, whole = measured(lambda: outcome(stock, loss))
        got, peak = measured(lambda: outcome(model, loss, activations.applied(savings)))
        assert_same(got, want)
    activations.close()
    assert peak < 0.25 * whole
