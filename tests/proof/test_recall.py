"""A call of torch's that is like an earlier one is not followed. Whatever makes it unlike is noticed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from slicewise import MicroBatch
from slicewise.proof.trace import Trace
from tests.proof.steps import ONE_CALL, SLICES, like_stock, mean
from tests.support import Net, fit, points

pytestmark = pytest.mark.filterwarnings("ignore:slicewise.*saves no memory")
TWICE = points(12, 12)


def test_a_later_batch_follows_no_layer(monkeypatch):
    followed, follow = [], Trace.follow

    def noting(trace, operation, *rest):
        followed.append((module.global_step, operation.name))
        return follow(trace, operation, *rest)

    monkeypatch.setattr(Trace, "follow", noting)
    fit(module := Net(), TWICE, MicroBatch(4), route=SLICES)
    assert {step for step, name in followed if name == "addmm"} == {0}


CHANGES = {
    "a number": lambda out, later: out.softmax(0 if later else 1),
    "a keyword": lambda out, later: out.softmax(dim=0 if later else 1),
    "a function": lambda out, later: (torch.cumsum if later else torch.add)(out, 0),
    "a role": lambda out, later: (out.T if later else out).softmax(1).sum(int(not later)).unsqueeze(1) * out,
    "a slice": lambda out, later: out * out[: 1 if later else None],
    "a shared tensor's value": lambda out, later: out.softmax(torch.ones((), dtype=torch.long) * (not later)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_line_that_comes_to_mix_samples(name):
    def step(m, x, y):
        return F.cross_entropy(CHANGES[name](m.body(x), m.global_step > 0), y)

    like_stock(step, [SLICES, ONE_CALL], TWICE, 3, rows=12)


class Filling(nn.Module):
    """Puts a sample's first two features in place of those that are large."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(4, 4)

    def forward(self, x):
        return self.last(x.masked_scatter(x > 5, x[:, :2] * 1))


@pytest.mark.parametrize("row", [0, 5], ids=["the first slice", "a later slice"])
def test_a_rule_that_reads_values_is_asked_in_every_call(row):
    batches = points(12, 12)
    for x, _ in batches:
        x[:, 2:] += 10
    batches[1][0][row, 3] = 0
    like_stock(lambda m, x, y: mean(m, m.filling(x), y), [SLICES, ONE_CALL], batches, 4, rows=12, filling=Filling())


def test_a_line_that_comes_to_write_to_state():
    def step(m, x, y):
        (m.total if m.global_step else m.total.clone()).add_(1)
        return mean(m, x, y) * m.total.clone()

    like_stock(step, SLICES, TWICE, 4, total=torch.ones((), dtype=torch.float64))


def test_a_backward_pass_that_begins_in_a_later_batch():
    def step(m, x, y):
        out = m.body(x := x.clone().requires_grad_())
        if m.global_step:
            out = (
                out + torch.autograd.grad(out, x, torch.ones_like(out), create_graph=True)[0].sum(1, keepdim=True) * out
            )
        return F.cross_entropy(out, y)

    like_stock(step, SLICES, TWICE, 4, middle=[nn.LayerNorm(12)])


def test_a_dispatch_mode_that_the_step_comes_to_enter():
    class Centring(TorchDispatchMode):
        def __init__(self, is_on):
            super().__init__()
            self.is_on = is_on

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result - result.mean(0) if self.is_on else result

    def step(m, x, y):
        with Centring(m.global_step > 0):
            x = x.neg()
        return mean(m, x, y)

    like_stock(step, [SLICES, ONE_CALL], TWICE, 4, rows=12)


def test_a_weight_that_autocast_has_cast_for_a_call_that_was_not_followed():
    def step(m, batch):
        x, y = batch
        with torch.autocast("cpu"):
            first = F.linear(x, m.weight)
            second = F.linear(x[:, None].expand(-1, m.global_step + 1, -1).contiguous(), m.weight)
        return F.cross_entropy(first + second.mean(1), y)

    module = Net(step, weight=nn.Parameter(torch.randn(6, 4))).float()
    assert fit(module, points(12, 12, dtype=torch.float32), MicroBatch(4)).routes == [SLICES] * 2
