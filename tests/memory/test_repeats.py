"""The meter steps aside for slices that repeat one, and for no others."""

import pytest
import torch

from slicewise.memory.meter import Meter, OverBudget
from slicewise.memory.repeats import Repeats
from slicewise.state.operations import active_interceptors

KIB = 256  # values


def doubled(x):
    return torch.cat([x, x]).sum()


def loop(function, parts, limit=2**20):
    """The meter, and whether it saw each slice."""
    seen = []
    with Meter(torch.device("cpu"), limit, guards=True) as meter:
        repeats = Repeats(len(parts))
        for part in parts:
            with repeats.one(part):
                seen.append(meter in active_interceptors())
                function(part)
    return meter, seen


def test_a_repeat_is_not_seen_but_counts():
    meter, seen = loop(doubled, [torch.ones(64 * KIB)] * 4 + [torch.ones(10 * KIB)])
    assert seen == [True, True, False, False, False]
    assert meter.trace[-1] == pytest.approx(128 * 1024, rel=0.01)


def test_a_larger_slice_is_stopped():
    with pytest.raises(OverBudget):
        loop(doubled, [torch.ones(64 * KIB)] * 3 + [torch.ones(600 * KIB)])


def test_a_slice_that_selects_more_is_stopped():
    few, many = torch.arange(400 * KIB) < 10, torch.ones(400 * KIB, dtype=torch.bool)
    values = torch.ones(400 * KIB)
    with pytest.raises(OverBudget):
        loop(lambda mask: doubled(values[mask]), [few] * 3 + [many])


def test_a_slice_that_reads_a_larger_size_from_its_values_is_stopped():
    with pytest.raises(OverBudget):
        loop(lambda size: torch.ones(size.tolist()[0] * KIB), torch.tensor([[10], [30], [20], [40], [2000]]).unbind())


def test_slices_that_leave_their_results_behind_are_stopped():
    kept = []
    with pytest.raises(OverBudget):
        loop(lambda x: kept.append(x + 1), [torch.ones(64 * KIB)] * 20)
    assert len(kept) <= 16
