"""Later slices run a proved submodule untraced. Whatever enters or leaves it by another way is still followed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slicewise import MicroBatch
from slicewise.proof.trace import running
from tests.proof.steps import COUNTED, ONE_CALL, SLICES, like_stock, mean, train, with_column
from tests.support import in_trial, points

TRACED = []
CONTEXT = {}


class Block(nn.Module):
    """Notes whether each call is traced, and applies a function between two layers."""

    def __init__(self, between=lambda block, hidden: hidden):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(12, 12), nn.Linear(12, 12), between

    def forward(self, x):
        if running.trace is not None and not in_trial():
            TRACED.append(not running.trace.paused)
        return self.second(self.between(self, self.first(x)))


@pytest.fixture(autouse=True)
def _cleared():
    TRACED.clear()
    yield
    CONTEXT.clear()


def test_only_the_first_slice_of_each_batch_is_traced_inside():
    like_stock(mean, SLICES, middle=[Block()])
    assert TRACED == [True, False, False] * 2


def test_a_later_slice_draws_anew_inside():
    def step(m, x, y):
        return {"loss": (out := m.body(torch.ones_like(x))).square().mean(), "out": out.detach()}

    got = train(step, points(12), MicroBatch(4), middle=[Block(lambda block, hidden: hidden + torch.rand_like(hidden))])
    assert TRACED == [True, False, False]
    assert len(got.outputs[0]["out"].unique(dim=0)) == 12


def on_itself(block, hidden):
    block.kept = hidden.detach()
    return hidden


def in_a_global(block, hidden):
    CONTEXT["kept"] = hidden
    return hidden


def hooked():
    block = Block()
    block.first.register_forward_hook(lambda layer, args, output: in_a_global(layer, output))
    return block


LEAKS = {"attribute": lambda: Block(on_itself), "global": lambda: Block(in_a_global), "hook": hooked}


@pytest.mark.parametrize("leak", LEAKS)
@pytest.mark.parametrize(
    ("use", "route"),
    [(lambda kept: kept.square().mean(), SLICES), (lambda kept: kept.median(), ONE_CALL)],
    ids=["mean", "median"],
)
@pytest.mark.filterwarnings("ignore:slicewise.*saves no memory")
def test_a_tensor_that_leaves_by_another_way(leak, use, route):
    def step(m, x, y):
        loss = mean(m, x, y)
        return loss * (1 + use(m.body[3].kept)) if leak == "attribute" else loss + use(CONTEXT.pop("kept"))

    like_stock(step, route, middle=[LEAKS[leak]()], rows=5 if route == SLICES else 13)


def test_a_total_that_leaves_by_a_global():
    def balance(block, hidden):
        CONTEXT["balance"] = hidden.softmax(1).mean(0).square().sum()
        return hidden

    like_stock(lambda m, x, y: mean(m, x, y) + CONTEXT.pop("balance"), COUNTED, middle=[Block(balance)])


def test_an_attribute_that_only_the_user_reads_has_the_rows_of_the_batch():
    layers = [Block(on_itself)]
    got, want = like_stock(mean, SLICES, middle=layers), train(mean, points(13, 12), middle=layers)
    torch.testing.assert_close(got.module.body[3].kept, want.module.body[3].kept)


def test_a_hook_that_keeps_activations_gets_those_of_the_batch():
    like_stock(mean, ONE_CALL, middle=[hooked()], rows=13)
    assert len(CONTEXT["kept"]) == 12


def scaled(block, hidden):
    return hidden * CONTEXT["scale"]


@pytest.mark.parametrize(
    ("scale", "route"),
    [
        (lambda x, numbers: x[:, :1], SLICES),
        (lambda x, numbers: x.abs().max().item(), SLICES),
        (lambda x, numbers: x.abs().max(), ONE_CALL),
        (lambda x, numbers: max(numbers), [SLICES, ONE_CALL]),
    ],
    ids=["rows", "a total in Python", "a total", "from a list"],
)
@pytest.mark.filterwarnings("ignore:slicewise.*saves no memory")
def test_a_value_that_enters_by_a_global(scale, route):
    def step(m, x, y, numbers):
        CONTEXT["scale"] = scale(x, numbers)
        loss = mean(m, x, y)
        if route == SLICES:  # a global that keeps a tensor would rule them out
            CONTEXT.clear()
        return loss

    batches = with_column(lambda at, n: [1.0] * (n - 1) + [1.0 + at], 12, 12)
    like_stock(step, route, batches, middle=[Block(scaled)], rows=12)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.filterwarnings("ignore:slicewise.*saves no memory")
def test_a_branch_inside_on_a_sample_of_a_later_slice(size):
    def limited(block, hidden):
        return hidden - hidden.mean(0) if (hidden.abs() > 30).any() else hidden

    def step(m, x, y):
        return F.cross_entropy(m.body(m.block(x.repeat(1, 3))[:, :4]), y)

    batches = points(8, 8)
    batches[1][0][5] *= 100
    like_stock(step, [SLICES, ONE_CALL], batches, size, block=Block(limited))


def test_two_calls_of_one_submodule_are_proved_apart():
    def step(m, x, y):
        shared = m.block(m.body[1].weight.T)
        return F.cross_entropy(m.body(m.block(x.repeat(1, 3)) @ shared.T), y)

    like_stock(step, SLICES, size=4, block=Block())
    assert False in TRACED


class Stack(nn.Module):
    """Reads a total, and then runs two blocks with a function between them."""

    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = Block(), Block(), between

    def forward(self, x):
        scale = 2 if x.isfinite().all() else 1
        hidden = self.first(x)
        if running.trace is not None and not in_trial():
            TRACED.append(not running.trace.paused)
        return self.second(self.between(self, hidden * scale + x))


def test_the_rest_of_a_call_is_not_traced_after_its_last_total():
    like_stock(mean, SLICES, middle=[Stack(lambda stack, hidden: hidden)])
    assert TRACED == ([True] * 3 + [False] * 6) * 2


@pytest.mark.parametrize(
    ("use", "route"),
    [(lambda kept: kept.square().mean(), SLICES), (lambda kept: kept.median(), ONE_CALL)],
    ids=["mean", "median"],
)
@pytest.mark.filterwarnings("ignore:slicewise.*saves no memory")
def test_a_tensor_that_leaves_the_rest_of_a_call(use, route):
    def step(m, x, y):
        return mean(m, x, y) + use(CONTEXT.pop("kept"))

    like_stock(step, route, middle=[Stack(in_a_global)], rows=5 if route == SLICES else 13)
