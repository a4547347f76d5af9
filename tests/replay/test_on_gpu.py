"""Real streams, pinned memory and allocation failures."""

import copy
import math

import pytest
import torch
from torch import nn

from slicewise.planning.planner import Planner
from slicewise.replay.savings import Savings
from tests.replay.steps import WIDTH, Probe, assert_same, deep, manage, outcome, squares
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


def test_real_failures_escalate_until_the_step_fits():
    model, loss = model_and_loss()
    want, whole = measured(lambda: outcome(copy.deepcopy(model), loss))
    activations = manage(model, CUDA)
    planner, start = Planner(activations, offload=True), copy.deepcopy(model.state_dict())
    planner.plan((), 1, math.inf, Probe(model, loss, CUDA))
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 0.4 * whole
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    got, failures = None, 0
    try:
        while got is None:
            savings = planner.plan((), 1, math.inf, Probe(model, loss, CUDA))
            model.load_state_dict(start)
            try:
                got = outcome(model, loss, activations.applied(savings))
            except torch.OutOfMemoryError:
                planner.failed()
                failures += 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        activations.close()
    assert 1 <= failures <= 3
    assert_same(got, want)
