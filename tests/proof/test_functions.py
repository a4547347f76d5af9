"""A backward pass of the user's own runs in slices only if it is linear and keeps the samples apart."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from slicewise import MicroBatch
from tests.proof.steps import ONE_CALL, SLICES, like_stock, mean, reason, table, train
from tests.support import points


def with_backward(backward, aliased=False):
    """An identity whose gradient is `backward(gradient, input)`."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, ctx.saved_tensors[0])

    return Custom.apply if aliased else lambda x: Custom.apply(x)


def first_column(make, value):
    def backward(g, x):
        result = make(g, x)
        result[..., 0] = value(g)
        return result

    return backward


def filled_in_parts(g, x):
    result = torch.empty_like(g)
    result[..., :3], result[..., 3:] = g[..., 3:], -g[..., :3]
    return result


ANYWHERE = {
    "clipped": lambda g, x: g.clamp(-0.01, 0.01),
    "with a term of its own": lambda g, x: g + 0.01 * x,
    "normalised": lambda g, x: g / g.norm(),
    "scaled if large": lambda g, x: 0.1 * g if g.abs().max() > 0.1 else g,
}


@table(
    slices={
        "reversed": lambda g, x: -g,
        "masked": lambda g, x: torch.where(x > 0, g, 0),
        "one part doubled": first_column(lambda g, x: g.clone(), lambda g: 2 * g[:, 0]),
        "filled in parts": filled_in_parts,
    },
    one_call={
        **ANYWHERE,
        "centred": lambda g, x: g - g.mean(0),
        "over the size": lambda g, x: g / len(g),
        "by a statistic in Python": lambda g, x: g * x.max().item(),
        "rounded": lambda g, x: (50 * g).long().to(g) / 50,
        "floored": lambda g, x: 0.02 * torch.div(g, 0.02, rounding_mode="floor"),
        "padded with a constant": lambda g, x: F.pad(g[:, 1:], (0, 1), value=0.01),
        "plus a mask": lambda g, x: g + (x > 0),
        "clipped but for one part": first_column(lambda g, x: g.clamp(-0.01, 0.01), lambda g: g[:, 0]),
        "linear in one part alone": first_column(lambda g, x: 0.01 * x, lambda g: g[:, 0]),
    },
)
def test_a_function_of_the_samples(step, route):
    function = with_backward(step)
    like_stock(lambda m, x, y: F.cross_entropy(function(m.body(x)), y), route)


@table(slices={"straight through": lambda g, x: g * (x.abs() < 0.2)}, one_call=ANYWHERE)
def test_a_function_of_the_weights(step, route):
    function = with_backward(step)
    like_stock(lambda m, x, y: F.cross_entropy(m.body(x) * function(m.body[3].bias), y), route)


def test_a_gradient_that_a_function_injects_counts_once():
    class Inject(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, side: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: (gradient, gradient.new_ones(())))

    def step(m, x, y):
        out = m.body(x)
        return F.cross_entropy(Inject.apply(out, 1e-7 * out.pow(2).mean()), y)

    assert "`Inject` at" in reason(like_stock(step, ONE_CALL)).detail


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("owner", ["module", "class"])
def test_a_function_that_counts_its_calls(owner, phase):
    class Warming(torch.autograd.Function):
        calls = 0

        @staticmethod
        def forward(ctx, x, m):
            ctx.counter = m if owner == "module" else Warming
            ctx.counter.calls += phase == "forward"
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            ctx.counter.calls += phase == "backward"
            return gradient * (1 + (ctx.counter.calls - 1) % 2), None

    like_stock(lambda m, x, y: F.cross_entropy(Warming.apply(m.body(x), m), y), ONE_CALL, calls=0)
    assert Warming.calls == (4 if owner == "class" else 0)


@pytest.mark.parametrize("reentrant", [True, False])
@table(slices={"each sample": torch.tanh}, one_call={"all": lambda out: out - out.mean(0)})
def test_what_a_checkpoint_holds_is_followed(step, route, reentrant):
    like_stock(lambda m, x, y: F.cross_entropy(checkpoint(step, m.body(x), use_reentrant=reentrant), y), route)


def test_noise_in_backward_runs_in_slices():
    noisy = with_backward(lambda g, x: g * torch.rand_like(g))
    assert train(lambda m, x, y: F.cross_entropy(noisy(m.body(x)), y), points(12), MicroBatch(5)).routes == [SLICES]


def test_saved_tensors_that_are_compressed_by_a_statistic_of_the_batch():
    def pack(tensor):
        step = tensor.detach().abs().max() / 4
        return (tensor / step).round() * step if tensor.is_floating_point() and tensor.ndim else tensor

    def step(m, x, y):
        out = m.body(x)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            out = out.tanh()
        return F.cross_entropy(out, y)

    like_stock(step, ONE_CALL)


def test_a_penalty_on_the_gradient_of_each_sample():
    def step(m, x, y):
        out = m.body(x := x.clone().requires_grad_())
        (slope,) = torch.autograd.grad(out, x, torch.ones_like(out), create_graph=True)
        return F.cross_entropy(out, y) + slope.square().sum(1).mean()

    like_stock(step, SLICES)


@pytest.mark.parametrize("where", ["loss", "activation", "node"])
def test_a_hook_that_the_step_registers_sees_the_whole_batch(where):
    def step(m, x, y):
        out = m.body(x)
        loss = F.cross_entropy(out, y) + 0.1 * out.pow(2).mean()
        if m.global_step == 1 and where == "node":
            loss.grad_fn.register_prehook(lambda gradients: (0.2 * gradients[0],))
        elif m.global_step == 1:
            (loss if where == "loss" else out).register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return loss

    assert reason(like_stock(step, [SLICES, ONE_CALL, SLICES], points(12, 12, 12)), 1).cause == "hook"


def test_a_backward_hook_of_a_layer_sees_the_whole_batch():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda layer, given, _: (given[0] / given[0].norm(),))
    like_stock(mean, ONE_CALL, middle=[layer], rows=13)


def doubled(layer, args, output):
    return 2 * output


@pytest.mark.parametrize(("recompute", "route"), [("auto", SLICES), (True, ONE_CALL)])
def test_a_forward_hook_that_the_step_removes_again(recompute, route):
    def step(m, x, y):
        with m.body[2].register_forward_hook(doubled):
            return mean(m, x, y)

    like_stock(step, route, options={"recompute": recompute})


@pytest.mark.parametrize(("size", "route"), [(5, SLICES), ("auto", "whole")])
def test_a_hook_that_the_first_call_installs_is_there_once(size, route):
    def step(m, x, y):
        if not hasattr(m, "hooked"):
            m.body[2].register_forward_hook(doubled)
            m.hooked = True
        return mean(m, x, y)

    like_stock(step, route, size=size)


def test_a_function_that_is_called_by_another_name():
    function = with_backward(ANYWHERE["normalised"], aliased=True)
    like_stock(lambda m, x, y: F.cross_entropy(function(m.body(x)), y), ONE_CALL)
