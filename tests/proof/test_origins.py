"""Python may choose between tensors by what it has of the samples, and run the same operations on either."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from slicewise import MicroBatch
from tests.proof.steps import ONE_CALL, SLICES, like_stock, reason, with_column
from tests.support import Net, fit_both, points


def heads(m, x, y, first):
    return F.cross_entropy((m.heads[0] if first else m.heads[1])(m.body(x)), y)


def blocks(m, x, y, first):
    return F.cross_entropy((m.blocks[0] if first else m.blocks[1])(m.body(x)), y)


def class_weights(m, x, y, first):
    return F.cross_entropy(m.body(x), y, weight=m.rising if first else m.falling)


def results(m, x, y, first):
    outputs = [head(m.body(x)) for head in m.heads]
    return F.cross_entropy(outputs[first], y)


def input_of_a_block(m, x, y, first):
    outputs = [head(m.body(x)) for head in m.heads]
    return F.cross_entropy(m.blocks[0](outputs[first]), y)


def rounds_of_a_loop(m, x, y, first):
    states = [m.body(x)]
    for _ in range(3):
        states.append(m.heads[0](states[-1]))
    return F.cross_entropy(states[2 + first], y)


def order_of_arguments(m, x, y, first):
    outputs = [head(m.body(x)) for head in m.heads]
    return F.cross_entropy(outputs[first] - outputs[not first], y)


def added_in_place(m, x, y, first):
    out, shifts = m.body(x), [head.bias for head in m.heads]
    out += shifts[first]
    return F.cross_entropy(out, y)


def losses(m, x, y, first):
    return [F.cross_entropy(head(m.body(x)), y) for head in m.heads][first]


def logs(m, x, y, first):
    both = [F.cross_entropy(head(m.body(x)), y) for head in m.heads]
    m.log("one", both[first].item())
    return both[0]


def packed(m, x, y, first):
    sequences = pack_padded_sequence(m.body(x)[..., None], y + 1, batch_first=True, enforce_sorted=False)
    return F.cross_entropy(m.rnns[first](sequences)[1][0], y)


def halves(m, x, y, first):
    return F.cross_entropy(m.body(x).repeat(1, 2).cumsum(1).chunk(2, dim=1)[first], y)


def rows_of_a_weight(m, x, y, first):
    return F.cross_entropy(m.body(x) * m.heads[0].weight.unbind()[first], y)


def results_of_one_call(m, x, y, first):
    out = m.body(x)
    return F.cross_entropy(out * torch.std_mean(out, dim=1, keepdim=True)[first], y)


def temperatures(m, x, y, first):
    out = m.body(x)
    return [F.cross_entropy(out / temperature, y) for temperature in (1, 2)][first]


def detached(m, x, y, first):
    out = m.body(x)
    return F.cross_entropy(m.blocks[0](out if first else out.detach()), y)


def without_gradients(m, x, y, first):
    with torch.set_grad_enabled(first):
        out = m.body(x)
    return F.cross_entropy(m.heads[0](out), y)


def frozen_for_a_while(m, x, y, first):
    m.blocks[0].requires_grad_(first)
    out = m.blocks[0](m.body(x))
    m.blocks[0].requires_grad_(True)
    return F.cross_entropy(out, y)


def a_setting_for_a_while(m, x, y, first):
    m.blocks[0][1].negative_slope = 0.1 if first else 0.5
    out = m.blocks[0](m.body(x))
    m.blocks[0][1].negative_slope = 0.1
    return F.cross_entropy(out, y)


def a_layer_for_a_while(m, x, y, first):
    own, m.blocks[0][0] = m.blocks[0][0], m.heads[first]
    out = m.blocks[0](m.body(x))
    m.blocks[0][0] = own
    return F.cross_entropy(out, y)


def reduction_of_a_log(m, x, y, first):
    loss = F.cross_entropy(m.body(x), y)
    m.log("loss", loss, on_step=False, on_epoch=True, reduce_fx="sum" if first else "mean", batch_size=1)
    return loss


CHOICES = [heads, blocks, class_weights, results, input_of_a_block, rounds_of_a_loop, order_of_arguments]
CHOICES += [added_in_place, losses, logs, packed, halves, rows_of_a_weight, results_of_one_call, temperatures]
CHOICES += [
    detached,
    without_gradients,
    frozen_for_a_while,
    a_setting_for_a_while,
    a_layer_for_a_while,
    reduction_of_a_log,
]
CONDITIONS = {
    "the size": (lambda x, names: len(x) > 5, ONE_CALL),
    "a list": (lambda x, names: "rare" in names, ONE_CALL),
    "nothing of the samples": (lambda x, names: x.shape[1] > 3, SLICES),
}


def layers():
    torch.manual_seed(1)
    return {
        "heads": nn.ModuleList(nn.Linear(6, 6) for _ in range(2)),
        "blocks": nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.LeakyReLU(0.1)) for _ in range(2)),
        "rnns": nn.ModuleList(nn.GRU(1, 6) for _ in range(2)),
        "rising": torch.arange(1.0, 7).double(),
        "falling": torch.arange(6.0, 0, -1).double(),
    }


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("choice", CHOICES)
def test_a_choice_between_tensors(choice, condition):
    holds, route = CONDITIONS[condition]
    batches = with_column(lambda at, n: ["rare" if row == 0 else "common" for row in range(n)], 12, 12)
    run = like_stock(lambda m, x, y, names: choice(m, x, y, holds(x, names)), None, batches, 4, **layers())
    assert {one.removeprefix("counted ") for one in run.routes} == {route}


def test_a_choice_between_submodules_that_the_user_vouches_for():
    options = {"independent": ["blocks.0", "blocks.1"]}
    like_stock(lambda m, x, y: blocks(m, x, y, len(x) > 5), ONE_CALL, options=options, **layers())


def test_layers_that_each_call_makes_are_no_choice():
    like_stock(lambda m, x, y: F.cross_entropy(nn.LayerNorm(6, dtype=x.dtype)(m.body(x)), y), SLICES)


def test_a_choice_between_parts_of_the_batch():
    def step(m, x, y, other):
        return F.cross_entropy(m.body(x if len(x) > 5 else other), y)

    run = like_stock(step, ONE_CALL, with_column(lambda at, n: torch.ones(n, 4).double(), 12))
    assert "does not choose the same tensors for every slice at" in reason(run).detail


def test_a_submodule_that_chooses_runs_whole_under_the_gradient_cache():
    class Chooser(nn.Module):
        def __init__(self):
            super().__init__()
            self.small, self.large = nn.Linear(12, 12), nn.Linear(12, 12)

        def forward(self, x):
            return (self.large if len(x) > 5 else self.small)(x).tanh()

    def build():
        torch.manual_seed(0)
        return Net(None, Chooser())

    got, _ = fit_both(build, points(12, 12), MicroBatch(4, recompute=True), route=ONE_CALL)
    assert "body" in got.reports[0].whole_submodules
