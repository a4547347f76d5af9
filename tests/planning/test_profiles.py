"""A plan keeps to its room, does no more than that needs, and takes few probes."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn

from slicewise.planning.profiles import Profiles
from slicewise.replay.savings import Savings, Shortfall
from slicewise.state.settled import forget_modules
from tests.replay.steps import WIDTH, Probe, assert_same, deep, manage, outcome, squares
from tests.replay.test_checkpointing import Function

ROWS = 2048


def rows(count=ROWS):
    return squares(torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(0)))


def flat():
    return nn.Sequential(
        *(m for _ in range(16) for m in (nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(True)))
    )


class Setup:
    def __init__(self, model, **settings):
        self.model, self.activations = model, manage(model, **settings)
        self.profiles, self.probe = Profiles(self.activations), Probe(model, rows())
        self.whole = Probe(model, rows())().peak

    def plan(self, share, count=ROWS, ceiling=math.inf):
        self.probe.loss = rows(count)
        found = self.profiles.choose(((count * WIDTH,), 1), share * self.whole, ceiling * self.whole, self.probe)
        return found if isinstance(found, Shortfall) else found.savings

    def share(self, savings, count=ROWS):
        return Probe(self.model, rows(count))(self.activations.applied(savings)).peak / self.whole


@pytest.mark.parametrize(
    ("build", "share"), [(lambda: deep(nn.Dropout, 8), 0.7), (lambda: deep(depth=8), 0.3), (flat, 0.5)]
)
def test_a_plan_fills_its_room_with_stocks_bits_after_one_probe(build, share):
    setup = Setup(build())
    stock, savings = copy.deepcopy(setup.model), setup.plan(share)
    assert share - 0.12 < setup.share(savings) <= share
    assert_same(outcome(setup.model, rows(), setup.activations.applied(savings)), outcome(stock, rows()))
    assert setup.plan(share) is savings
    assert setup.probe.calls == 1


def test_sizes_near_one_that_is_far_from_fitting_are_not_probed():
    setup = Setup(deep(depth=16))
    assert all(isinstance(setup.plan(0.1, count), Shortfall) for count in range(ROWS, ROWS - 200, -25))
    assert setup.probe.calls == 1


def test_a_step_that_fits_needs_nothing():
    assert Setup(deep()).plan(1.01) == Savings()


def test_the_last_blocks_stay_as_they_are():
    savings = Setup(deep(depth=8)).plan(0.75)
    assert {name[0] for block in savings.blocks for name in block} <= set("0123")


def test_what_is_cheap_to_redo_goes_first():
    calls = []

    def costly(self, x):
        calls.append(1)
        return self.down(self.up(x.view(-1, 16 * 64))).view(x.shape)

    class Cheap(nn.Module):
        def forward(self, x):
            return x.relu().mul(2).relu().mul(2).relu() * 2

    layers = [Function(costly, up=nn.Linear(1024, 1024), down=nn.Linear(1024, 1024)) for _ in range(2)]
    model = nn.Sequential(layers[0], Cheap(), layers[1], Cheap(), Cheap(), Cheap()).requires_grad_(False)
    loss = squares(torch.randn(ROWS, 64, requires_grad=True))
    for layer in layers:
        layer.down.bias.requires_grad_()
    activations, probe = manage(model), Probe(model, loss)
    savings = Profiles(activations).choose(((), 1), 0.75 * probe().peak, math.inf, probe).savings
    calls.clear()
    outcome(model, loss, activations.applied(savings))
    assert savings.blocks
    assert len(calls) == 2


def test_offloading_takes_what_checkpointing_leaves(tmp_path):
    setup = Setup(deep(depth=16), directory=tmp_path)
    assert not setup.plan(0.3).offloaded
    savings = setup.plan(0.15)
    assert savings.blocks
    assert 0 < savings.offloaded < 0.1 * setup.whole
    assert setup.share(savings) <= 0.15
    assert "checkpointed" in savings.describe()
    assert "offloaded" in savings.describe()
    setup.activations.close()


def test_only_offloading_if_checkpointing_is_off(tmp_path):
    setup = Setup(deep(depth=8), checkpoint=False, directory=tmp_path)
    savings = setup.plan(0.4)
    assert not savings.blocks
    assert 0.3 < setup.share(savings) <= 0.4
    setup.activations.close()


def test_a_shortfall_gives_a_room_that_would_do():
    setup = Setup(deep(depth=16))
    shortfall = setup.plan(0.15)
    assert isinstance(shortfall, Shortfall)
    assert setup.plan(0.15) == shortfall
    assert setup.probe.calls == 1
    assert setup.profiles.needs(setup.probe, math.inf).largest is not None
    assert setup.share(setup.plan(1.001 * shortfall.needed / setup.whole)) <= 1.001 * shortfall.needed / setup.whole


def test_a_room_below_the_floor_stops_the_probe():
    setup = Setup(deep())
    shortfall = setup.plan(0.1)
    assert 0.1 * setup.whole < shortfall.needed < setup.whole
    assert shortfall.largest.startswith("1.body")


def test_many_lengths_take_few_probes_and_all_fit():
    setup = Setup(deep(depth=6))
    lengths = torch.randint(ROWS // 2, ROWS, (40,)).tolist()
    plans = [setup.plan(0.45, length) for length in lengths]
    assert setup.probe.calls <= 5
    assert all(setup.share(plan, length) <= 0.45 for plan, length in list(zip(plans, lengths, strict=True))[::2])


def test_a_ceiling_asks_for_more_savings_down_to_the_lowest_peak():
    setup = Setup(deep(depth=8))
    shares = [setup.share(setup.plan(0.9, ceiling=ceiling)) for ceiling in (1, 0.5, 0.01)]
    assert 0.9 >= shares[0] > 0.5 >= shares[1] > shares[2]
    assert shares[-1] <= setup.share(manage(setup.model, checkpoint=True).forced)


def test_offloading_is_predicted_to_take_longer_than_checkpointing(tmp_path):
    setup = Setup(deep(depth=16), directory=tmp_path)
    size = (ROWS * WIDTH,), 1
    times = [setup.profiles.choose(size, share * setup.whole, math.inf, setup.probe).time for share in (2, 0.8, 0.15)]
    assert 1 == times[0] < times[1] < 4 / 3 < times[2]
    setup.activations.close()


def test_a_step_that_cannot_be_profiled_gets_every_block():
    def picky(gradient):
        assert gradient.any()

    def loss(model):
        first = model[0](torch.ones(ROWS, WIDTH))
        first.register_hook(picky)
        return model[1:](first).square().mean()

    setup = Setup(deep(depth=8))
    savings = setup.profiles.choose(((), 1), 0.5 * setup.whole, math.inf, Probe(setup.model, loss)).savings
    assert savings.checkpointed == tuple("12345678")


def test_a_profile_that_is_stopped_leaves_nothing_behind():
    setup = Setup(deep())
    assert isinstance(setup.plan(0.1), Shortfall)
    model = weakref.ref(setup.model)
    del setup
    forget_modules()
    gc.collect()
    assert model() is None
