"""Gradients that are not autograd's usual ones, or that the user's code reads, against stock Lightning."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.autograd import forward_ad

from slicewise import ChunkedCrossEntropy, MicroBatch
from tests.support import ROUNDING, Net, Witness, distance, fit, fit_both, points

BACKWARDS = {
    "normalised": lambda gradient: gradient / gradient.norm(),
    "clipped hard": lambda gradient: gradient * (1e-6 / gradient.norm()).clamp(max=1),
    "clipped seldom": lambda gradient: gradient * (20 / gradient.norm()).clamp(max=1),
    "centred": lambda gradient: gradient - gradient.mean(0),
    "reversed": lambda gradient: -gradient,
}


class Backward(nn.Module):
    """Changes the gradient that passes, and nothing else."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, change):
            ctx.change = change
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return ctx.change(gradient), None

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, x):
        return self.Function.apply(x, BACKWARDS[self.kind])


def changing(kind, place):
    """A net whose step calls two submodules. The second changes its gradient at some place."""

    def step(m, batch):
        return 1e3 * F.cross_entropy(m.head(m.body(batch[0])), batch[1])

    torch.manual_seed(1)
    layers = [nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)]
    return Net(step, head=nn.Sequential(*layers[:place], Backward(kind), *layers[place:]))


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize(
    ("kind", "size"), [(kind, size) for kind in list(BACKWARDS)[:3] for size in (1, 4)] + [("centred", 4)]
)
def test_a_function_that_treats_the_gradient_as_a_whole_gets_all_of_it(kind, size, place):
    got, _ = fit_both(lambda: changing(kind, place), points(12, 12), MicroBatch(size), route="recompute")
    assert "head" not in got.reports[-1].submodules


@pytest.mark.parametrize("recompute", ["auto", True])
def test_a_linear_function_is_sliced(recompute):
    route = "slices" if recompute == "auto" else "recompute"
    got, _ = fit_both(lambda: changing("reversed", 2), points(12, 12), MicroBatch(4, recompute=recompute), route=route)
    assert route == "slices" or "head" in got.reports[-1].submodules


@pytest.mark.parametrize("name", ["body", "body.3"])
def test_a_backward_hook_sees_the_whole_gradient_once(name):
    def make():
        torch.manual_seed(1)
        net = Net(lambda m, batch: F.cross_entropy(m.body(m.stem(batch[0])), batch[1]), nn.Tanh(), stem=nn.Linear(4, 4))
        net.norms = []
        net.get_submodule(name).register_full_backward_hook(lambda _, __, out: net.norms.append(float(out[0].norm())))
        return net

    got, want = fit_both(make, points(12, 12), MicroBatch(4, recompute=True), route="recompute")
    assert got.module.norms == pytest.approx(want.module.norms)


def test_a_leaf_that_the_step_leaves_on_the_module_has_the_whole_gradient():
    class Free(Net):
        def training_step(self, batch, batch_idx):
            self.noise = self.delta.clone().requires_grad_()
            return F.cross_entropy(self.body(batch[0] + self.noise), batch[1])

        def on_after_backward(self):
            self.delta += 10 * self.noise.grad

    fit_both(lambda: Free(delta=torch.zeros(4).double()), points(12, 12), MicroBatch(4), route="recompute")


@pytest.mark.parametrize(
    "callback",
    [
        lambda: MicroBatch(4),
        lambda: MicroBatch(4, recompute=True),
        lambda: MicroBatch(checkpoint_activations=["body.3"]),
        lambda: ChunkedCrossEntropy(head="body.4"),
    ],
)
def test_forward_mode_keeps_its_tangents(callback):
    def step(m, batch):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(m.body(forward_ad.make_dual(batch[0], torch.ones_like(batch[0])))).tangent
        return F.cross_entropy(m.body(batch[0]), batch[1]) + (0 if tangent is None else tangent.square().mean())

    def train(*callbacks):
        torch.manual_seed(1)
        return fit(Net(step, nn.Sequential(Witness(12, 12), nn.Tanh())), points(12, 12), *callbacks)

    got = train(callback())
    assert distance(got.moved, train().moved) < ROUNDING
    assert got.routes[-1] != "whole" or got.reports[-1].checkpointed or got.reports[-1].deferred


def test_the_epoch_in_which_weight_averaging_skips_backward_is_as_in_stock():
    def train(*callbacks):
        averaging = StochasticWeightAveraging(0.05, swa_epoch_start=1)
        return fit(Net(None, nn.BatchNorm1d(12)), points(12, 12), averaging, *callbacks, max_epochs=2)

    assert distance(train(MicroBatch()).moved, train().moved) < ROUNDING


def test_a_head_that_is_frozen_for_one_call_gets_no_gradient_from_it():
    def step(m, batch):
        m.body[3].requires_grad_(False)
        scores = m.body(batch[0])
        m.body[3].requires_grad_(True)
        return F.cross_entropy(scores, batch[1])

    got, _ = fit_both(lambda: Net(step), points(12, 12), ChunkedCrossEntropy(head="body.3"), route="whole")
    assert got.reports[-1].deferred
