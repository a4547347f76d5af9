"""A loss or a log that is a function of sums over the samples is the whole batch's, and runs in slices."""

import pytest
import torch
import torch.nn.functional as F

from slicewise import MicroBatch
from tests.capped import fit_capped
from tests.proof.steps import COUNTED, SLICES, each, like_stock, mean, table
from tests.support import Net, fit_both, points, sequences


def in_a_table(m, x, y):
    terms = x.new_zeros(2)
    terms[0], terms[1] = mean(m, x, y), m.body(x).square().mean()
    return terms.sum()


def edited_in_place(m, x, y):
    loss = each(m, x, y).sum()
    loss /= len(x)
    loss += 1
    return loss.log_()


@table(
    slices={
        "a sum over a length": lambda m, x, y: each(m, x, y).sum() / len(x),
        "a product with ones": lambda m, x, y: each(m, x, y) @ x.new_ones(len(x)) / len(x),
        "over its own value": lambda m, x, y: (loss := mean(m, x, y)) / loss.detach(),
        "over a maximum": lambda m, x, y: mean(m, x, y) / x.abs().max(),
        "by a whole quotient": lambda m, x, y: mean(m, x, y) * (1 + y.sum() // 7),
        "by a sum of booleans": lambda m, x, y: mean(m, x, y) * (1 + (y > 3).sum(dtype=torch.bool)),
        "in a table": in_a_table,
        "edited in place": edited_in_place,
    },
    counted={
        "a product of means": lambda m, x, y: (out := m.body(x)).exp().mean() * out.square().mean(),
        "a covariance": lambda m, x, y: (m.body(x).T @ x / len(x)).square().sum(),
        "a mean that may be empty": lambda m, x, y: each(m, x, y)[y == 5].mean().nan_to_num() + mean(m, x, y),
    },
    one_call={
        "a maximum": lambda m, x, y: each(m, x, y).max(),
        "a log of summed exponentials": lambda m, x, y: each(m, x, y).logsumexp(0),
        "a total for each sample": lambda m, x, y: (each(m, x, y) + m.body(x).square().mean()).mean(),
    },
)
def test_functions_of_sums(step, route):
    like_stock(step, route)


def with_lengths(*lengths):
    """Batches of 12 sequences, of which so many steps are scored."""
    batches = sequences(*[12] * len(lengths), length=12)
    return [
        (x, torch.where(torch.arange(12) < torch.tensor(own).reshape(-1, 1), y.clamp(min=0), -100))
        for (x, y), own in zip(batches, lengths, strict=True)
    ]


def checked(total, count):
    assert count > 0
    assert total / count < 100
    return total / count


LIMITS = {
    "floor": lambda total, count: total / count.clamp(min=10),
    "floor in place": lambda total, count: total / count.double().clamp_min_(10),
    "floor in Python": lambda total, count: total / max(count, 10),
    "maximum": lambda total, count: total / torch.maximum(count, torch.tensor(10)),
    "where": lambda total, count: total * (1 / torch.where(count < 10, 10, count).double()),
    "ceiling": lambda total, count: total / count.clamp(max=100),
    "assertions": checked,
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_on_a_count_applies_to_the_whole_batch(name):
    def step(m, x, y):
        return LIMITS[name](F.cross_entropy(m.body(x).transpose(1, 2), y, reduction="sum"), (y >= 0).sum())

    # One slice is below the floor; then the batch is above the ceiling, and below the floor.
    like_stock(step, SLICES, with_lengths(7, [1] * 3 + [7] * 9, 12, [1, 0, 0] * 4), 3)


def test_a_late_term_beside_others_that_look_like_it():
    def step(m, x, y):
        penalties = sum(weight.square().sum() for weight in m.parameters())
        if m.global_step in (1, 3):
            penalties = penalties + m.body(x).square().sum()
        return each(m, x, y).sum() / 10 + penalties / 100

    like_stock(step, SLICES, points(*[12] * 4), 3)


def test_a_head_with_nothing_to_score_gets_a_gradient_of_zero():
    def step(m, x, y):
        return mean(m, x, y) + F.cross_entropy(m.second(x), y * 0 - 100 if m.global_step else y)

    like_stock(step, [SLICES, COUNTED], second=torch.nn.Linear(4, 6))


def test_batches_that_divide_by_their_size_and_by_a_constant_in_turn():
    def step(m, batch):
        return each(m, batch["x"], batch["y"]).sum() / batch.get("divisor", len(batch["y"]))

    batches = [{"x": x, "y": y} | ({"divisor": 3} if at % 2 else {}) for at, (x, y) in enumerate(points(*[12] * 4))]
    fit_both(lambda: Net(step), batches, MicroBatch(3), route=SLICES)


def test_a_declared_mean_weighs_a_loss_that_is_logged_as_a_number():
    def step(m, x, y):
        m.log("loss", (loss := mean(m, x, y)).item())
        return loss

    like_stock(step, SLICES, options={"reduction": "mean"})


def test_an_empty_slice_of_a_declared_mean_adds_no_nan():
    def step(m, x, y):
        return (m.body(x).square().sum(-1) * (y >= 0)).sum() / (y >= 0).sum() / 2

    options = {"reduction": lambda batch: (batch[1] >= 0).sum()}
    like_stock(step, SLICES, with_lengths([0] * 3 + [7] * 9), 3, options=options)


@pytest.mark.parametrize(("power", "route"), [(1, SLICES), (2, COUNTED)])
def test_a_large_sum_is_held_once_and_not_for_each_slice(power, route):
    def step(m, batch):
        images = m.body(batch[0]).repeat(1, 1000).tanh()
        return (images.mean(0) - m.target).pow(power).sum()

    def build():
        return Net(step, target=torch.linspace(0, 1, 6000).double())

    fit_capped(build, points(256, 256), 0.04, route=route)
