"""Runs a plain torch step with and without savings."""

import copy
import math
import random
from contextlib import nullcontext

import numpy as np
import torch
from torch import nn

from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.memory.meter import Meter
from slicewise.replay.manager import Activations
from slicewise.replay.settings import ActivationSettings
from slicewise.state.gradients import set_aside
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import trial

CPU = torch.device("cpu")
WIDTH = 16


class Block(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        middle = middle or nn.Identity()
        self.body = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), middle, nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        return x + 0.3 * self.body(x)


def deep(middle=nn.Identity, depth=4):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *(Block(middle()) for _ in range(depth)))


def squares(x):
    return lambda model: model(x).square().mean()


def manage(model, device=CPU, ghost=None, **settings):
    return Activations(model, device, ActivationSettings(**settings), BatchNorms(model, ghost))


class Probe:
    """The probe that a planner needs. It counts its calls and keeps the highest peak."""

    def __init__(self, model, loss, device=CPU):
        self.model, self.loss, self.device, self.calls = model, loss, device, 0

    def __call__(self, around=None, limit=math.inf):
        self.calls += 1
        with trial(Snapshot(self.model), self.device), set_aside(list(self.model.parameters())):  # noqa: SIM117
            with around or nullcontext(), Meter(self.device, limit) as meter:
                self.loss(self.model).backward()
        return meter


def outcome(model, loss, around=None):
    """The gradients, the buffers and the next random draws after one step."""
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    model.zero_grad()
    with around or nullcontext():
        loss(model).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return gradients, dict(model.named_buffers()), (torch.rand(()), random.random(), np.random.rand())


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def assert_saves_like_stock(model, loss, share=0.75, savings=None, **settings):
    """A step has stock's bits in at most `share` of its memory. Returns the twin that ran with stock."""
    stock, activations = copy.deepcopy(model), manage(model, **settings)
    savings = savings or activations.forced
    assert_same(outcome(model, loss, activations.applied(savings)), outcome(stock, loss))
    assert Probe(model, loss)(activations.applied(savings)).peak <= share * Probe(stock, loss)().peak
    activations.close()
    return stock
