"""Optimizers that the step runs, and that the Trainer does not know."""

import pytest
import torch
from torch import nn

from slicewise import MicroBatch
from slicewise.state.tensors import copied_for_each_batch
from tests.support import ROUNDING, Net, classify, distance, fit, fit_both, out_of_memory, points


class PlainWrapper(torch.optim.Optimizer):
    """As many do, it leaves out the base class's `__init__`."""

    def __init__(self, base):
        self.base, self.param_groups = base, base.param_groups


class Wrapper(torch.optim.Optimizer):
    """As SAM does, it updates through a method of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.Adam(self.param_groups)
        self.plain = PlainWrapper(self.base)

    def update(self):
        self.plain.base.step()


class Wrapping(Net):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(classify(self, batch))
        self.optimizers().update()

    def configure_optimizers(self):
        return Wrapper(self.parameters())


class Keeping(Net):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.own.zero_grad()
        classify(self, batch).backward()
        self.own.step()
        self.schedule.step()

    def configure_optimizers(self):
        self.own = torch.optim.Adam(self.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.own, 0.5)


@pytest.mark.filterwarnings("ignore:.*configure_optimizers. returned .None")
@pytest.mark.parametrize("build", [Wrapping, Keeping])
@pytest.mark.parametrize(("arguments", "route"), [({}, "whole"), ({"size": 5}, "recompute")])
def test_trials_leave_the_state_of_any_optimizer_alone(build, arguments, route):
    fit_both(build, points(), MicroBatch(**arguments), route=route)


def test_a_retry_does_not_step_the_optimizer_of_a_critic_twice():
    def build(failures):
        def step(m, batch):
            optimizer.zero_grad()
            m.critic(batch[0]).square().mean().backward()
            optimizer.step()
            if m.global_step == 2 and failures:
                failures.pop()()
            return classify(m, batch)

        torch.manual_seed(1)
        module = Net(step, critic=nn.Linear(4, 1))
        optimizer = torch.optim.Adam(module.critic.parameters(), 0.1)
        return module

    got = fit(build([out_of_memory]), points(), MicroBatch())
    assert distance(got.moved, fit(build([]), points()).moved) < ROUNDING
    assert [no.cause for no in got.reports[2].rejected].count("out of memory") == 1


def test_the_update_of_manual_optimization_has_no_weight_copied_for_later_batches():
    def step(module, batch):
        module.optimizers().zero_grad()
        module.manual_backward(classify(module, batch))
        module.optimizers().step()

    def build():
        module = Net(step)
        module.automatic_optimization = False
        return module

    got, _ = fit_both(build, points(), MicroBatch(), route="whole")
    assert copied_for_each_batch(got.module.parameters()) == []
