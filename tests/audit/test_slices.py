"""What audits leave out to be quick changes no verdict."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.checkpoint import checkpoint

from slicewise import MicroBatch
from slicewise.state.compare import Sketch
from tests.support import Gate, Net, classify, fit, fit_both, points


def test_a_plain_backward_pass_is_not_followed_in_python(monkeypatch):
    modes, add = [], Sketch.add
    monkeypatch.setattr(Sketch, "add", lambda *args: (modes.append(_get_current_dispatch_mode()), add(*args)))
    fit_both(Net, points(12), MicroBatch(5), route="slices")
    assert modes.count(None) > len(modes) / 2


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand_like(gradient)


DRAWS_IN_BACKWARD = {
    "checkpoint": lambda x: checkpoint(lambda x: (x * torch.rand_like(x)).tanh(), x, use_reentrant=False),
    "function": Noisy.apply,
}


@pytest.mark.parametrize("name", DRAWS_IN_BACKWARD)
def test_draws_in_backward_are_neutralised_too(name):
    def step(m, batch):
        return F.cross_entropy(DRAWS_IN_BACKWARD[name](m.body(batch[0])), batch[1])

    run = fit(Net(step), points(12, 12), MicroBatch(5))
    assert [report.route for report in run.reports] == ["slices"] * 2


class AtMostFive(Gate):
    def forward(self, x):
        assert len(x) <= 5
        return super().forward(x)


def deep(step=None, gate=None):
    torch.manual_seed(0)
    return Net(step, *(nn.PReLU(init=0.9) for _ in range(50)), gate=gate)


def test_many_layers_in_little_memory_are_audited_unsliced():
    got, _ = fit_both(deep, points(12, 12), MicroBatch(5), route="slices")
    assert max(got.module.gate.seen()) == 12


def test_an_unsliced_audit_finds_a_coupling():
    def step(m, batch):
        return classify(m, (batch[0] - batch[0].mean(0), batch[1]))

    fit_both(lambda: deep(step), points(12), MicroBatch(5), route="recompute")


@pytest.mark.parametrize("gate", [lambda: Gate(most=5), AtMostFive], ids=["out of memory", "error"])
def test_many_layers_that_cannot_take_more_are_audited_in_slices(gate):
    run = fit(deep(gate=gate()), points(12, 12), MicroBatch(5))
    assert [report.route for report in run.reports] == ["slices"] * 2


def test_later_audits_at_size_four_call_the_model_three_times():
    got, _ = fit_both(Net, points(8, 8, 8), MicroBatch(4), route="slices")
    assert [[shape[0] for shape in calls] for calls in got.calls[1:]] == [[2, 2, 4, 4, 4]] * 2  # parts, whole, training
    assert max(got.module.gate.seen()) == 4


@pytest.mark.parametrize("where", ["before the model", "in the loss"])
def test_an_audit_of_even_parts_finds_a_coupling_that_has_just_begun(where):
    def step(m, batch):
        x, y = batch
        strength = float(m.global_step >= 2)  # the operations are the same on every step
        if where == "before the model":
            return classify(m, (x - strength * x.mean(0), y))
        scores = m.body(x)
        return F.cross_entropy(scores - strength * scores.mean(0), y)

    with pytest.warns(UserWarning, match="An audit at step 2 found that the loss compares or mixes samples"):
        fit_both(lambda: Net(step), points(8, 8, 8), MicroBatch(4), route=["slices", "slices", "recompute"])
