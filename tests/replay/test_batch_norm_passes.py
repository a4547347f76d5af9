"""Batch norm in slices by the statistics of the whole batch, against plain torch in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from slicewise.rejection import Restart
from tests.replay.test_submodules import Apply, Pair, block, body, coupled, gradient, rows
from tests.support import Gate, distance


class Custom(nn.Module):
    """Two norms, and a function that says what to do with them."""

    def __init__(self, function, **options):
        super().__init__()
        self.function, self.first, self.second = function, block(), block()
        self.a, self.b = nn.BatchNorm1d(4, **options), nn.BatchNorm1d(4, **options)
        for parameter in (*self.a.parameters(), *self.b.parameters()):
            nn.init.normal_(parameter)

    def forward(self, x):
        return self.function(self, x)


class NormAndActivation(nn.BatchNorm1d):
    def forward(self, x):
        self.num_batches_tracked.add_(1)
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True, 0.3).relu_()


def stacked(m, x):
    return m.b(m.second(m.a(m.first(x)).relu_()))


def frozen():
    module = Custom(stacked)
    for layer in (module.first, module.b):
        layer.requires_grad_(False)
    return module


def as_teacher(m, x):
    with torch.no_grad():
        target = m.a(m.first(x))
    return m.b(m.second(x)) * target


BODIES = {
    "stacked": partial(Custom, stacked),
    "without weights": partial(Custom, stacked, affine=False),
    "without buffers": partial(Custom, stacked, track_running_stats=False),
    "called twice": partial(Custom, lambda m, x: m.a(m.second(m.a(m.first(x)).tanh())), momentum=None),
    "parallel": partial(Custom, lambda m, x: m.a(m.first(x)) * m.b(m.second(x))),
    "on the input": partial(Custom, lambda m, x: m.second(m.a(x))),
    "unused": partial(Custom, lambda m, x: (m.a(m.first(x)), m.b(m.second(x)))[1]),
    "over time": partial(Custom, lambda m, x: m.a(m.first(x).T[None])[0].T),
    "frozen": frozen,
    "teacher": partial(Custom, as_teacher),
    "subclass": lambda: nn.Sequential(block(), NormAndActivation(4), block(), NormAndActivation(4)),
}


@pytest.mark.parametrize(("name", "size"), [*((name, 5) for name in BODIES), ("stacked", 1)])
def test_gradients_and_running_statistics_are_those_of_the_whole_batch(name, size):
    slicing = Pair(body=BODIES[name]).exact(body, 12, size, norm_passes=True)
    assert list(slicing.rows) == ["body"]
    assert max(slicing.rows["body"]) <= size


def test_a_call_without_gradients():
    def step(m):
        with torch.no_grad():
            target = m.body(rows(12))
        return coupled(m.body(2 * rows(12)) * target)

    assert Pair(body=partial(Custom, stacked)).exact(step, 12, 6, norm_passes=True).rows == {"body": [6] * 4}


def test_dropout_draws_the_same_masks_in_every_pass():
    def build(dropout):
        return Custom(lambda m, x: dropout(m.b(dropout(m.second(m.a(dropout(m.first(x))))))))

    pair = Pair(body=partial(build, partial(F.dropout, p=0.3)))
    torch.manual_seed(1)
    assert pair.sliced(body, 12, 4, norm_passes=True).rows == {"body": [4] * 3}
    torch.manual_seed(1)
    by_slice = [[F.dropout(torch.ones(4, 4).double(), 0.3) for _ in range(3)] for _ in range(3)]
    masks = map(torch.cat, zip(*by_slice, strict=True))
    stock = Pair(body=partial(build, lambda x: x * next(masks))).stock
    body(stock).backward()
    assert distance(gradient(pair.model), gradient(stock)) < 1e-10
    torch.testing.assert_close(list(pair.model.buffers()), list(stock.buffers()))


def test_autocast():
    def step(m):
        with torch.autocast("cpu", torch.bfloat16):
            return coupled(m.body(rows(48).float()).float())

    pair = Pair(dtype=torch.float32, body=lambda: nn.Sequential(block(), nn.BatchNorm1d(4), block(), nn.BatchNorm1d(4)))
    assert list(pair.sliced(step, 48, 16, norm_passes=True).rows) == ["body"]
    step(pair.stock).backward()
    assert distance(gradient(pair.model), gradient(pair.stock)) < 0.05
    torch.testing.assert_close(list(pair.model.buffers()), list(pair.stock.buffers()), rtol=1e-2, atol=1e-3)


def differentiates(m, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(m.a(m.first(x)).tanh().sum(), x, create_graph=True)[0]


NOT_IN_SLICES = {
    "reads the statistics": lambda m, x: m.a(m.first(x)) + m.a.running_mean,
    "skips small batches": lambda m, x: m.a(m.first(x)) if len(x) > 4 else m.first(x),
    "normalises shared rows": lambda m, x: m.first(x) @ m.a(m.second[1].weight).T,
    "moves by mixed rows": lambda m, x: (m.a(m.first(x).flip(0) * x), m.second(x))[1],
    "branches on a sum": lambda m, x: m.b(m.second(x) * float(m.a(m.first(x)).detach().abs().mean())),
    "selects rows": lambda m, x: m.b(m.a(m.first(x))[x[:, 0] > -1]),
    "takes a gradient": differentiates,
}


@pytest.mark.parametrize("name", NOT_IN_SLICES)
def test_what_passes_cannot_give_runs_whole(name):
    assert "body" in Pair(body=partial(Custom, NOT_IN_SLICES[name])).exact(body, 12, 4, norm_passes=True).objections


def penalised(m):
    x = rows(12).requires_grad_()
    return torch.autograd.grad(coupled(m.body(x)), x, create_graph=True)[0].square().sum()


@pytest.mark.parametrize(
    ("function", "step"),
    [
        (stacked, penalised),
        (lambda m, x: checkpoint(m.a, m.first(x), use_reentrant=False), body),
        (lambda m, x: checkpoint(m.a, m.first(x), use_reentrant=True), body),
    ],
)
def test_a_backward_pass_that_passes_cannot_serve_starts_the_step_again(function, step):
    pair = Pair(body=partial(Custom, function))
    with pytest.raises(Restart):
        pair.sliced(step, 12, 4, norm_passes=True)
    pair.model.load_state_dict(pair.stock.state_dict())
    pair.model.zero_grad()
    assert "body" in pair.exact(step, 12, 4, norm_passes=True).objections


# Runs of sibling calls

STEM = ("linear", "norm", "relu", "gate")


def siblings():
    return Pair(
        linear=partial(nn.Linear, 4, 4), norm=partial(nn.BatchNorm1d, 4), relu=partial(nn.ReLU, True), gate=Gate
    )


def through_stem(pair, between, m):
    x = rows(12)
    inner = m.norm(m.linear(x))
    extra = between(m, x, inner)
    out = m.gate(m.relu(inner))
    del inner
    pair.submodules.chains.check()
    return coupled(out) * (extra if isinstance(extra, int) else 1)


def test_a_run_of_sibling_calls_is_sliced_as_one():
    pair = siblings()
    slicing = pair.exact(partial(through_stem, pair, lambda *_: 1), 12, 4, norm_passes=True, blocks=[STEM])
    assert slicing.rows == {"linear to gate": [4] * 3}
    assert max(pair.model.gate.seen()) == 4


@pytest.mark.parametrize("function", [F.gelu, lambda x: F.leaky_relu(x.tanh(), 0.3)])
def test_a_function_between_sibling_calls_is_a_part_of_their_run(function):
    def step(m):
        early = m.gate(m.relu(m.norm(function(m.linear(rows(12))))))
        late = m.gate(function(m.relu(m.norm(m.linear(rows(12))))))
        return coupled(early) * coupled(late)

    assert siblings().exact(step, 12, 4, norm_passes=True, blocks=[STEM]).rows == {"linear to gate": [4] * 6}


@pytest.mark.parametrize(
    "between",
    [
        lambda m, x, inner: inner.shape[1],
        lambda m, x, inner: torch.cat([x, inner]),
        lambda m, x, inner: inner,
        lambda m, x, inner: F.relu(inner, inplace=True),
        lambda m, x, inner: m.relu(x),
        lambda m, x, inner: x.mul_(2),
        lambda m, x, inner: m.norm.eval(),
    ],
    ids=["shape", "operation", "kept", "in place", "other call", "edited input", "changed layer"],
)
def test_anything_else_inside_a_run_breaks_it(between):
    pair = siblings()
    with pytest.raises(Restart, match="`norm`"):
        pair.sliced(partial(through_stem, pair, between), 12, 4, norm_passes=True, blocks=[STEM])
    assert pair.submodules.chains.broken == {"norm"}


def test_a_run_that_mixes_samples_runs_whole():
    pair = Pair(linear=partial(nn.Linear, 4, 4), flip=partial(Apply, lambda x: x.flip(0) * x))
    slicing = pair.exact(lambda m: coupled(m.flip(m.linear(rows(12)))), 12, 4, blocks=[("linear", "flip")])
    assert list(slicing.objections) == ["linear to flip"]
