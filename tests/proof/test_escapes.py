"""Python gets the whole batch's value of a total. The values of samples, and the size of a selection, take one call."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics

from tests.proof.steps import ONE_CALL, SLICES, each, like_stock, mean, reason, table, with_column
from tests.support import points


def ranked(values):
    return torch.as_tensor(np.argsort(values))


@table(
    slices={
        "a divisor": lambda m, x, y: (loss := mean(m, x, y)) / loss.item(),
        "a threshold for samples": lambda m, x, y: ((e := each(m, x, y)) * (e > 0.9 * e.max().item())).sum() / 10,
        "a branch on the loss": lambda m, x, y: (loss := mean(m, x, y)) * (2 if loss > 1.8 else 1),
        "a test of membership": lambda m, x, y: mean(m, x, y) * (2 if 5 in y else 1),
        "the classes present": lambda m, x, y: mean(m, x, y) * len([k for k in range(6) if (y == k).any()]),
        "a majority": lambda m, x, y: mean(m, x, y) * (2 if (y > 2).sum() > len(y) / 2 else 1),
        "a list of totals": lambda m, x, y: mean(m, x, y) * max(x.sum(0).tolist()),
        "the weights": lambda m, x, y: mean(m, x, y) * m.body[1].bias.detach().cpu().numpy().max(),
    },
    one_call={
        "tolist": lambda m, x, y: (each(m, x, y) * ranked(y.tolist()).to(x)).mean(),
        "numpy": lambda m, x, y: (each(m, x, y) * ranked(y.cpu().numpy()).to(x)).mean(),
        "asarray": lambda m, x, y: (each(m, x, y) * ranked(np.asarray(y.cpu())).to(x)).mean(),
        "dlpack": lambda m, x, y: mean(m, x, y) * np.from_dlpack(y.cpu()).max(),
        "item": lambda m, x, y: mean(m, x, y) * (1 + y[0].item()),
        "deepcopy": lambda m, x, y: (each(m, x, y) * copy.deepcopy(x)[:, 0].softmax(0)).sum(),
    },
)
def test_values_that_go_to_python(step, route):
    like_stock(step, route, points(13, 12, 13))


@pytest.mark.parametrize(("size", "sizes"), [(1, (4, 4)), (2, (6, 6, 6)), (5, (13, 15, 13))])
@pytest.mark.parametrize(
    "test",
    [lambda y: int((y > 2).sum()) > len(y) / 2, lambda y: int((y > 0).sum()) == len(y)],
    ids=["majority", "all"],
)
def test_a_count_that_python_compares_with_the_number_of_samples(test, size, sizes):
    got = like_stock(lambda m, x, y: mean(m, x, y) * (2 if test(y) else 1), None, points(*sizes), size)
    assert set(got.routes) <= {SLICES, ONE_CALL}


NUMBERS = {
    "accuracy": lambda e, y: (y > 2).sum().item() / len(y),
    "perplexity": lambda e, y: math.exp(e.mean().item()),
    "mean times size": lambda e, y: e.mean().item() * len(y),
    "rate with a ceiling": lambda e, y: min(1.0, 2 * (y > 4).sum().item() / len(y)),
    "errors": lambda e, y: float(len(y) - (y > 0).sum().item()),
    "rounded percent": lambda e, y: round(100 * (y > 2).sum().item() / len(y), 1),
    "rounded as text": lambda e, y: float(f"{e.mean():.2f}"),
}


@pytest.mark.parametrize(("size", "sizes"), [(1, (4, 4)), (5, (13, 15))])
@pytest.mark.parametrize("name", NUMBERS)
def test_a_log_that_python_computes_from_totals(name, size, sizes):
    def step(m, x, y):
        m.log("value", NUMBERS[name](losses := each(m, x, y), y))
        return losses.mean()

    got = like_stock(step, None, points(*sizes), size)
    assert set(got.routes) <= (
        {SLICES, ONE_CALL} if name in ("rate with a ceiling", "errors", "rounded percent") else {SLICES}
    )


@pytest.mark.parametrize(("flagged", "route"), [((), SLICES), ((5,), ONE_CALL)])
def test_a_log_from_a_list_of_the_batch_beside_one_from_a_total(flagged, route):
    def step(m, x, y, flags):
        m.log("accuracy", (y > 2).sum().item() / len(y))
        m.log("flagged", float(sum(flags)))
        return mean(m, x, y)

    batches = with_column(lambda at, n: [int(at and row in flagged) for row in range(n)], 12, 12)
    like_stock(step, [SLICES, route], batches, 4)


def one_in_each_slice(at, n):
    return torch.arange(n) % 5 == 0 if at else torch.ones(n, dtype=torch.bool)


def divergence(m, x, y, chosen):
    return F.kl_div(m.body(x)[chosen].log_softmax(1), x[chosen].repeat(1, 2)[:, :6].softmax(1), reduction="batchmean")


@table(
    one_call={
        "len": lambda m, x, y, chosen: (own := each(m, x, y)[chosen]).sum() / len(own),
        "shape": lambda m, x, y, chosen: (own := each(m, x, y)[chosen]).sum() / own.shape[0],
        "torch.numel": lambda m, x, y, chosen: (own := each(m, x, y)[chosen]).sum() / torch.numel(own),
        "batchmean": divergence,
    },
    slices={
        "another axis": lambda m, x, y, chosen: (own := m.body(x)[chosen]).square().mean() / own.size(1),
        "a sum of ones": lambda m, x, y, chosen: (own := each(m, x, y)[chosen]).sum() / torch.ones_like(own).sum(),
    },
)
def test_the_size_of_a_selection_that_is_the_same_in_all_slices(step, route):
    like_stock(step, route, with_column(one_in_each_slice, 15, 15))


def rare_class(at, n):
    """Only the second batch has it: twice, and far apart."""
    return (torch.arange(n) % 11 == 0) & (at == 1)


@pytest.mark.parametrize(
    "enough", [lambda rare: rare.sum() > 1, lambda rare: torch.count_nonzero(rare).float() >= 2], ids=["sum", "count"]
)
def test_a_term_that_needs_more_of_some_samples_than_any_slice_has(enough):
    def step(m, x, y, rare):
        return mean(m, x, y) + (m.body(x)[rare].var(0).mean() if enough(rare) else 0)

    like_stock(step, [SLICES, ONE_CALL, SLICES], with_column(rare_class, 12, 12, 12), 3)


def test_a_branch_that_one_slice_alone_would_take():
    def step(m, x, y, easy):
        losses = each(m, x, y)
        return (losses.topk(2).values if easy.all() else losses).mean()

    like_stock(step, SLICES, with_column(lambda at, n: torch.arange(n) // 4 == 1 + at, 12, 12), 4)


def test_a_batch_is_skipped_for_its_own_loss():
    def step(m, x, y):
        return None if (loss := mean(m, x, y)) > 1.85 else loss

    got = like_stock(step, SLICES, points(*[6] * 6), 2)
    assert len({"loss" in output for output in got.outputs}) == 2


def test_an_edit_of_a_tensor_of_the_module_through_numpy_is_made_once():
    def step(m, x, y):
        m.visits.numpy()[0] += 1
        return mean(m, x, y)

    like_stock(step, ONE_CALL, visits=torch.zeros(2))


class Tagged(torch.Tensor):
    pass


def test_a_lone_sample_is_followed_into_a_subclass():
    def step(m, x, y):
        return mean(m, x[:, None].transpose(0, 1).as_subclass(Tagged)[0], y).as_subclass(torch.Tensor)

    like_stock(step, SLICES, points(3, 3), 1)


def test_rounding_that_no_slice_shows():
    def step(m, x, y):
        m.log("percent", round(100 * (y > 2).sum().item() / len(y), 1))
        return mean(m, x, y)

    like_stock(step, ONE_CALL, points(32, 32, 32, 32), 8)


def test_the_samples_are_indexed_by_a_range():
    like_stock(lambda m, x, y: -m.body(x).log_softmax(1)[range(len(y)), y].mean(), SLICES)


def test_a_reason_inside_a_library_gives_the_users_line_too():
    def step(m, x, y):
        m.log("share", np.asarray(torchmetrics.functional.auroc(x[:, 0], y % 2, "binary")).item())
        return mean(m, x, y)

    assert "called from tests/proof/test_escapes.py" in reason(like_stock(step, ONE_CALL)).detail


def test_hooks_that_the_first_call_installs_outlast_a_probe():
    def step(m, x, y):
        if not m.installed:
            m.installed, _ = True, m.body.register_forward_hook(lambda _, __, out: 2 * out)
        m.log("rate", (y > 2).sum().item() / len(y))
        return mean(m, x, y)

    like_stock(step, SLICES, points(15, 15), installed=False)


def test_a_list_of_scalars_still_makes_a_tensor_after_a_trace():
    like_stock(mean, SLICES)
    assert torch.tensor([torch.tensor(1), torch.tensor(2)]).tolist() == [1, 2]
