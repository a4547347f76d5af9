"""`independent` is the user's word for a submodule that cannot be followed."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jsonargparse import ArgumentParser
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from slicewise import MicroBatch, SlicingError
from tests.proof.steps import ONE_CALL, SLICES, like_stock, mean, reason
from tests.support import Net, classify, distance, fit, out_of_memory, points, sequences


class Kernel(nn.Module):
    """Treats rows independently, out of sight."""

    def forward(self, x):
        return x * torch.from_numpy(np.cos(x.detach().cpu().numpy())).to(x)


class Router(nn.Module):
    """Sends each row to one expert, in a Python loop."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(12, 12) for _ in range(3))

    def forward(self, x):
        chosen, out = x[:, :3].argmax(1), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows = (chosen == index).nonzero().flatten().tolist()
            out[rows] = expert(x[rows])
        return out


@pytest.mark.parametrize("named", ["Kernel", ["Kernel"], [Kernel], Kernel, ["body.3"], ("body",)], ids=str)
def test_a_submodule_is_named_by_its_class_or_its_path(named):
    like_stock(mean, SLICES, middle=[Kernel()], options={"independent": named})


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_router_runs_in_slices(size):
    like_stock(mean, SLICES, points(7, 6), size, middle=[Router()], options={"independent": ["Router"]})


def test_under_the_gradient_cache_too():
    options = {"independent": ["Kernel"], "recompute": True}
    assert like_stock(mean, ONE_CALL, middle=[Kernel()], options=options).reports[0].submodules == ("body",)


def test_without_the_word_the_report_names_the_submodule():
    assert reason(like_stock(mean, ONE_CALL, middle=[Kernel()], rows=13)).unfollowed == "Kernel"


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, y: mean(m, m.kernel(x - x.mean(0)), y),
        lambda m, x, y: mean(m, m.kernel(x).softmax(0), y),
        lambda m, x, y: mean(m, x - m.kernel(x.mean(0)), y),
    ],
    ids=["before", "after", "a total"],
)
def test_the_word_covers_nothing_around_the_submodule(step):
    like_stock(step, ONE_CALL, options={"independent": ["Kernel"]}, kernel=Kernel())


def test_a_submodule_that_returns_no_rows_is_not_believed():
    class Pooled(nn.Module):
        def forward(self, out, y):
            return F.cross_entropy(out, y)

    like_stock(lambda m, x, y: m.loss(m.body(x), y), ONE_CALL, options={"independent": ["loss"]}, loss=Pooled())


def test_a_selection_inside_the_submodule_has_no_bearing_on_what_follows():
    class Router(nn.Module):
        def forward(self, x):
            out, chosen = x.clone(), x[:, 0] > 0
            out[chosen] = x[chosen].tanh()
            return out

    def step(m, x, y):
        return mean(m, m.router(x) + torch.ones(len(x), 4), y)

    like_stock(step, SLICES, options={"independent": ["router"]}, router=Router())


def test_the_refusal_names_the_cure_and_the_cure_works():
    def step(m, batch):
        return out_of_memory() if len(batch[0]) > 5 else classify(m, batch)

    with pytest.raises(SlicingError, match=r'`numpy` at .*test_declared.py.*independent=\["Kernel"\]'):
        fit(Net(step, Kernel()), points(12), MicroBatch(5))
    fit(Net(step, Kernel()), points(12), MicroBatch(5, independent=["Kernel"]), route=SLICES)


@pytest.mark.parametrize("name", ["Kernal", "body.9", nn.GRU], ids=str)
def test_an_unknown_name_is_an_error_before_training(name):
    module = Net(None, Kernel())
    with pytest.raises(SlicingError, match="independent"):
        fit(module, points(12), MicroBatch(5, independent=[name]))
    assert not module.gate.seen()


@pytest.mark.parametrize("value", [True, 3, [3], {"Kernel": True}], ids=str)
def test_anything_but_names_and_classes_is_an_error(value):
    with pytest.raises(ValueError, match="`independent` must be"):
        MicroBatch(independent=value)


@pytest.mark.parametrize(
    ("text", "route"), [("Kernel", SLICES), ("[Kernel, body.1]", SLICES), ("[]", ONE_CALL), ("null", ONE_CALL)]
)
def test_forms_in_yaml(text, route):
    parser = ArgumentParser()
    parser.add_class_arguments(MicroBatch)
    options = {"independent": parser.parse_string(f"independent: {text}").independent}
    like_stock(mean, route, points(12), middle=[Kernel()], rows=5 if route == SLICES else 12, options=options)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("score", "route"),
    [(lambda s, b, h, q, k: s + (q - k), SLICES), (lambda s, b, h, q, k: s * (b + 1), ONE_CALL)],
    ids=["by position in the sequence", "by position in the batch"],
)
def test_flex_attention(score, route):
    def step(m, batch):
        heads = batch[0][:, None]  # a CPU has no backward for it, so it comes first
        return m.body(flex_attention(heads, heads, heads, score)[:, 0]).pow(2).mean()

    data = sequences(12, dtype=torch.float32)
    got, want = (fit(Net(step, dtype=torch.float32), data, *own) for own in ([MicroBatch(5)], []))
    assert distance(got.moved, want.moved) < 1e-4
    assert got.routes == [route]


def test_the_refusal_names_the_submodule_that_applies_an_autograd_function():
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(out := x.tanh())
            return out

        @staticmethod
        def backward(ctx, gradient):
            return torch.nan_to_num(gradient * (1 - ctx.saved_tensors[0] ** 2))

    class Fused(nn.Module):
        def forward(self, x):
            return Tanh.apply(x)

    def step(m, batch):
        return out_of_memory() if len(batch[0]) > 5 else classify(m, batch)

    with pytest.raises(SlicingError, match=r'independent=\["Fused"\]'):
        fit(Net(step, Fused()), points(12), MicroBatch(5))
    like_stock(mean, SLICES, middle=[Fused()], options={"independent": ["Fused"]})
