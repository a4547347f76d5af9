"""A step that mixes its samples is called once, from the first batch on which it does, and the report says where."""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slicewise import MicroBatch, SlicingError
from tests.proof.steps import ONE_CALL, SLICES, each, like_stock, mean, reason, table, with_column
from tests.support import Net, Witness, classify, fit, fit_both, out_of_memory, points


def without_the_worst(m, x, y):
    losses = each(m, x, y)
    return losses[losses.detach().argsort()[: len(x) - len(x) // 20]].mean()


def in_the_gradient_alone(m, x, y):
    hidden = m.body[:3](x)
    faint = 1e-6 * hidden.mean(0)
    return F.cross_entropy(m.body[3](hidden + (faint - faint.detach())), y)


def through_an_alias(m, x, y):
    own = x.clone()
    own.view(-1)[:4] = x[-1]
    return mean(m, own, y)


def two_views_in_one_call(m, x, y):
    first, second = m.body(torch.cat([x, x.flip(1)])).chunk(2)
    return F.cross_entropy(first + second, y)


@pytest.mark.parametrize("size", [1, 5])
@table(
    one_call={
        "flip": lambda m, x, y: mean(m, x + m.global_step * x.flip(0), y),
        "roll": lambda m, x, y: mean(m, x + m.global_step * x.roll(1, 0), y),
        "centring": lambda m, x, y: mean(m, x - m.global_step * x.mean(0), y),
        "softmax": lambda m, x, y: (each(m, x, y) * x[:, 0].softmax(0)).sum(),
        "top losses": lambda m, x, y: each(m, x, y).topk(len(x) - len(x) // 20).values.mean(),
        "ranks": without_the_worst,
        "gradient": in_the_gradient_alone,
        "alias": through_an_alias,
        "first sample": lambda m, x, y: mean(m, x - x[:1], y),
        "class counts": lambda m, x, y: (each(m, x, y) / torch.bincount(y, minlength=6)[y]).sum(),
        "a further row": lambda m, x, y: F.pad(each(m, x, y), (0, 1)).mean(),
        "loop over samples": lambda m, x, y: mean(m, torch.stack([row / row.norm() for row in x]), y),
        "loop over classes": lambda m, x, y: sum(each(m, x, y)[y == k].mean() for k in y.unique()),
    },
    slices={
        "flip of features": lambda m, x, y: mean(m, x.flip(1).roll(1, -1), y),
        "top classes": lambda m, x, y: F.cross_entropy((out := m.body(x)) + out.topk(2).values[:, 1:], y),
        "unused ranks": lambda m, x, y: ((losses := each(m, x, y)).topk(1), losses.mean())[1],
        "unused statistic": lambda m, x, y: (x - x.mean(), mean(m, x, y))[1],
        "norm of weights": lambda m, x, y: F.cross_entropy(m.body(x) / m.body[1].weight.norm(), y),
        "vmap": lambda m, x, y: torch.vmap(lambda row: row.square().sum())(m.body(x)).mean(),
        "one-hot targets": lambda m, x, y: (m.body(x) - F.one_hot(y, 6)).square().mean(),
    },
)
def test_what_mixes_samples_takes_one_call(step, route, size):
    like_stock(step, route, points(*((7, 6) if size > 1 else (3, 4))), size)


def test_two_views_may_share_a_call():
    like_stock(two_views_in_one_call, SLICES, rows=10)


def in_place(m, x, y, w):
    w = w.clone()
    w /= w.mean()
    return (each(m, x, y) * w).mean()


def weights(at, n):
    """All are 1, but for one sample of the last batch."""
    return torch.ones(n).double().index_fill(0, torch.tensor(2), 4 if at == 2 else 1)


@table(
    one_call={
        "by the mean": lambda m, x, y, w: (each(m, x, y) * (w / w.mean())).mean(),
        "in place": in_place,
        "by the largest": lambda m, x, y, w: (each(m, x, y) / w.max(0).values * w).mean(),
        "by a whole number": lambda m, x, y, w: (each(m, x, y) * w / w.long().max()).mean(),
        "an input": lambda m, x, y, w: mean(m, x / (w.max() / 2).clamp(min=1), y),
    },
    slices={"a denominator": lambda m, x, y, w: (each(m, x, y) * w).sum() / w.sum()},
)
def test_a_statistic_that_is_neutral_on_the_first_batches(step, route):
    like_stock(step, route, with_column(weights, 12, 12, 12), 3)


@pytest.mark.parametrize(
    ("late", "route"),
    [(lambda x: 0.7 * x + 0.3 * x.flip(0), ONE_CALL), (lambda x: 0.7 * x + 0.3 * x.flip(1), SLICES)],
    ids=["samples", "features"],
)
def test_mixing_on_one_late_batch(late, route):
    def step(m, x, y):
        return mean(m, late(x) if m.global_step == 3 else x, y)

    like_stock(step, [SLICES] * 3 + [route, SLICES], points(*[12] * 5))


def test_a_late_batch_of_another_layout():
    def step(m, x, y, extra):
        return mean(m, x + extra[: len(x)], y)

    batches = with_column(lambda at, n: torch.randn(n + (at == 2), 4).double(), 12, 12, 12)
    like_stock(step, [SLICES, SLICES, ONE_CALL], batches, options={"batch_dim": {0: 0}})


class Limited(nn.Module):
    """Scales a call down if it has an outlier."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(Witness(4, 6), nn.Tanh())

    def forward(self, x):
        return self.inner(x / (x.abs().max() / 10).clamp(min=1))


@pytest.mark.parametrize("options", [{}, {"recompute": True}], ids=str)
def test_the_part_of_a_submodule_that_mixes_runs_whole(options):
    batches = points(12, 12, 12)
    batches[2][0][2] *= 50

    def step(m, x, y):
        return F.cross_entropy(m.limited(x), y)

    got = like_stock(step, ONE_CALL, batches, options=options, limited=Limited())
    assert got.reports[2].submodules == ("limited.inner",)


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.filterwarnings("ignore:slicewise.*saves no memory")
def test_batch_norm_that_is_in_training_mode_only_within_the_step(first):
    def step(m, batch):
        m.body.train(m.global_step >= first)
        loss = classify(m, batch)
        m.body.eval()
        return loss

    routes = [SLICES] * first + [ONE_CALL] * (3 - first)
    fit_both(lambda: Net(step, nn.BatchNorm1d(12)).eval(), points(12, 12, 12), MicroBatch(3), route=routes, rows=12)


@pytest.mark.filterwarnings("ignore:slicewise.*saves no memory")
def test_batch_norm_that_is_added_during_the_run():
    class Growing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                self.body.append(nn.BatchNorm1d(6, affine=False).to(self.device, torch.float64))

    got, _ = fit_both(Growing, points(12, 12, 12), MicroBatch(3), route=[SLICES, ONE_CALL, ONE_CALL], rows=12)
    assert got.module.body[4].num_batches_tracked == 2


def test_batch_norm_that_the_step_never_calls():
    assert set(like_stock(mean, None, spare=nn.BatchNorm1d(4)).routes) <= {SLICES, ONE_CALL}


def normalised(m, x, y):
    out = m.body(x)
    out = out.softmax(0)
    return F.cross_entropy(out, y)


PLACE = f"`_softmax` at .*test_trace.py:{inspect.getsourcelines(normalised)[1] + 2} runs along the samples"


def test_the_report_and_the_message_name_the_operation_and_its_line(said):
    got = like_stock(normalised, ONE_CALL)
    assert reason(got).cause == "mixes samples"
    for text in (str(got.reports[0]), *said):
        assert re.search(PLACE, text)
    assert len(said) == 1


def test_so_does_the_refusal():
    def step(m, batch):
        return out_of_memory() if len(batch[0]) > 5 else normalised(m, *batch)

    with pytest.raises(SlicingError, match=PLACE):
        fit(Net(step), points(12), MicroBatch(5))


def test_a_step_that_catches_errors_is_stopped_all_the_same():
    def step(m, x, y):
        try:
            return mean(m, x * max(x[:, 0].tolist()), y)
        except Exception:
            return mean(m, x, y)

    like_stock(step, ONE_CALL)


@pytest.mark.parametrize("precision", ["own block", "16-true", "bf16-true"])
def test_half_precision_runs_in_slices(precision):
    def step(m, batch):
        with torch.autocast(m.device.type, torch.bfloat16, enabled=precision == "own block"):
            out = m.body(batch[0])
        return F.cross_entropy(out.float(), batch[1])

    options = {} if precision == "own block" else {"precision": precision}
    batches = points(dtype=torch.float32)
    fit_both(lambda: Net(step, dtype=torch.float32), batches, MicroBatch(5), route=SLICES, bound=0.1, **options)


@pytest.mark.filterwarnings("ignore:slicewise.*saves no memory")
def test_a_branch_on_the_size_of_a_large_batch_is_seen():
    def step(m, x, y):
        wide = x.repeat(1, 2**13)  # a quarter of a MiB for each sample
        return F.cross_entropy(m.body(wide[:, :4] * (2 if len(x) > 64 else 1)), y)

    like_stock(step, ONE_CALL, points(96), 8)
