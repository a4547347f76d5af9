"""Every kind of loss gets the whole batch's gradient, by the cheapest route that is exact."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_metric_learning import losses, miners
from torch import nn
from torchmetrics import MeanSquaredError

from slicewise import MicroBatch, SlicingError, functional
from tests.support import ROUNDING, Gate, Net, assert_route, distance, fit, fit_both, points, sequences


def tokens(out, y, **options):
    return F.cross_entropy(out.transpose(1, 2), y, **options)


def each(out, y):
    return tokens(out, y, reduction="none")


def scored(y):
    return (y >= 0).double()


def decay(m):
    return sum(p.pow(2).sum() for p in m.parameters())


def contrast(out):
    return F.cross_entropy(out[:, 0] @ out[:, 1].T, torch.arange(len(out), device=out.device))


def net(loss, *middle, **options):
    return lambda: Net(lambda m, batch: loss(m, m.body(batch[0]), batch[1]), *middle, **options)


ONE_PASS = {
    "token mean": lambda m, out, y: tokens(out, y),
    "smoothed and weighted": lambda m, out, y: tokens(out, y, label_smoothing=0.2, weight=torch.arange(1.0, 7).to(out)),
    "soft targets": lambda m, out, y: F.cross_entropy(out[:, 0], F.one_hot(y[:, 0], 6).double()),
    "sum": lambda m, out, y: 0.02 * tokens(out, y, reduction="sum"),
    "sum with an offset": lambda m, out, y: 1 + 0.02 * tokens(out, y, reduction="sum"),
    "sum and weight decay": lambda m, out, y: 0.02 * tokens(out, y, reduction="sum") + 0.01 * decay(m),
    "masked mean": lambda m, out, y: (each(out, y) * scored(y)).sum() / scored(y).sum(),
    "epsilon": lambda m, out, y: each(out, y).sum() / (scored(y).sum() + 1e-4),
    "python count": lambda m, out, y: each(out, y).sum() / int((y >= 0).sum()) / 3,
    "reciprocal": lambda m, out, y: (1 / scored(y).sum()) * each(out, y).sum(),
    "mean times count": lambda m, out, y: 0.1 * out.pow(2).mean() * len(out),
    "selection": lambda m, out, y: out[y >= 0].abs().mean(),
    "mean then sum": lambda m, out, y: 0.1 * out.pow(2).mean(0).sum(),
    "dot": lambda m, out, y: each(out, y).flatten() @ scored(y).flatten() / scored(y).sum(),
    "regression": lambda m, out, y: F.mse_loss(out, out.detach().sin()) - 0.5 * F.huber_loss(out, -out.detach()),
    "binary": lambda m, out, y: F.binary_cross_entropy_with_logits(out[..., 0], (y > 2).double()),
    "margin": lambda m, out, y: F.multi_margin_loss(out[:, 0], y[:, 0]),
    "nanmean": lambda m, out, y: out[..., 0].masked_fill(y < 0, torch.nan).nanmean(),
    "norm of weights": lambda m, out, y: tokens(out, y) + 0.1 * sum(p.norm() for p in m.parameters()),
    "prior over the batch size": lambda m, out, y: out.pow(2).mean() + decay(m) / 1000,
    "loop over time": lambda m, out, y: sum(out[:, t].pow(2).mean() for t in range(7)) / 7,
    "root": lambda m, out, y: out.pow(2).mean().sqrt(),
    "flooding": lambda m, out, y: (tokens(out, y) - 1.7).abs() + 1.7,
    "learnt weight": lambda m, out, y: tokens(out, y) * m.body[1].bias[0].exp(),
    "annealed": lambda m, out, y: out.pow(2).mean() + min(m.global_step / 2, 1) * out.abs().mean(),
}
COUNTED = {
    "tokens and samples": lambda m, out, y: tokens(out, y) + out.pow(2).mean(),
    "two masks": lambda m, out, y: out[y > 1].pow(2).mean() + out[y < 2].abs().mean() + 0.01 * decay(m),
    "mean and sum": lambda m, out, y: tokens(out, y) + 0.003 * out.pow(2).sum(),
    "dice": lambda m, out, y: 1 - (out[..., 0].sigmoid() * (y > 2)).sum() / (out[..., 0].sigmoid() + (y > 2)).sum(),
}
COUPLED = {
    "variance": lambda m, out, y: tokens(out, y) + (1 - out[:, 0].std(0)).relu().mean(),
    "info nce": lambda m, out, y: contrast(out),
    "loop over samples": lambda m, out, y: torch.stack(
        [F.cross_entropy(o, t) for o, t in zip(out, y, strict=True)]
    ).mean(),
    "top ten": lambda m, out, y: each(out, y).sum(1).topk(min(10, len(out))).values.mean(),
    "batch weights": lambda m, out, y: (each(out, y) * scored(y) / scored(y).sum(0).clamp(min=1)).sum(),
    "halves": lambda m, out, y: out[: len(out) // 2].pow(2).mean() + out[len(out) // 2 :].abs().mean(),
    "supervised contrastive": lambda m, out, y: losses.SupConLoss()(out[:, 0], y[:, 0]),
    "mined triplets": lambda m, out, y: losses.TripletMarginLoss()(
        out[:, 0], y[:, 0], miners.BatchHardMiner()(out[:, 0], y[:, 0])
    ),
    "fixed batch size": lambda m, out, y: out.view(19 if m.global_step < 3 else 11, -1, 6)[:, :7].pow(2).mean(),
}


@pytest.mark.parametrize(
    ("loss", "route"),
    [
        pytest.param(loss, route, id=name)
        for table, route in [(ONE_PASS, "slices"), (COUNTED, "counted slices"), (COUPLED, "recompute")]
        for name, loss in table.items()
    ],
)
def test_the_gradient_is_that_of_the_whole_batch(loss, route):
    got, _ = fit_both(net(loss), sequences(), MicroBatch(size=5), route=route)
    assert max(got.module.gate.seen()) <= 5


@pytest.mark.parametrize(
    ("loss", "size", "route"),
    [
        (ONE_PASS["token mean"], 1, "slices"),
        (ONE_PASS["token mean"], 2, "slices"),
        (COUNTED["tokens and samples"], 1, "recompute"),  # single samples do not show that its 2 is a constant
        (COUNTED["tokens and samples"], 2, "counted slices"),
        (COUPLED["info nce"], 1, "recompute"),
        (COUPLED["info nce"], 2, "recompute"),
    ],
)
def test_the_proof_fits_wherever_training_does(loss, route, size):
    got = fit(net(loss, gate=Gate(size))(), sequences(7, 7), MicroBatch(), route=route)
    assert distance(got.moved, fit(net(loss)(), sequences(7, 7)).moved) < ROUNDING


def test_single_samples_are_weighed_where_no_two_fit():
    def step(m, batch):
        return tokens(m.body(batch[0]), m.limit(batch[1]))

    got = fit(Net(step, limit=Gate(1)), sequences(5, 5), MicroBatch(), route="slices")
    assert distance(got.moved, fit(Net(step, limit=Gate()), sequences(5, 5)).moved) < ROUNDING


EMPTY = {
    **{name: ONE_PASS[name] for name in ("token mean", "masked mean", "epsilon", "selection", "norm of weights")},
    "floor": lambda m, out, y: each(out, y).sum() / scored(y).sum().clamp(min=1),
    "python floor": lambda m, out, y: each(out, y).sum() / max(int(scored(y).sum()), 1),
    "none": lambda m, out, y: tokens(out, y) if (y >= 0).any() else None,
    "zero": lambda m, out, y: tokens(out, y) if (y >= 0).any() else out.sum() * 0,
    "counted": COUNTED["tokens and samples"],
}


@pytest.mark.parametrize("name", EMPTY)
@pytest.mark.parametrize("first", [0, 3])
def test_slices_with_nothing_to_score(name, first):
    data = sequences(19, 19, 19, 19)
    for _, y in data[first:]:
        y[:8] = -100
    fit_both(net(EMPTY[name]), data, MicroBatch(size=4), route="counted slices" if name == "counted" else "slices")


@pytest.mark.parametrize("name", ["floor", "none"])
def test_an_empty_slice_needs_no_room_for_one_call(name):
    def step(m, batch):
        return EMPTY[name](m, m.limit(m.body(batch[0])), batch[1])

    data = sequences(19, 19)
    data[1][1][:8] = -100
    got = fit(Net(step, limit=Gate(6)), data, MicroBatch(size=4), route="slices")
    assert distance(got.moved, fit(Net(step, limit=Gate()), data).moved) < ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["token mean", "masked mean", *COUNTED])
def test_on_a_gpu(name):
    route = "counted slices" if name in COUNTED else "slices"
    fit_both(net({**ONE_PASS, **COUNTED}[name]), sequences(), MicroBatch(size=5), route=route, accelerator="cuda")


def test_a_batch_with_nothing_to_score_moves_only_by_weight_decay():
    data = sequences(*[19] * 6)
    data[5][1][:] = -100
    fit_both(net(ONE_PASS["norm of weights"]), data, MicroBatch(size=5), route="slices")


@pytest.mark.parametrize("start", [3, 5])
def test_a_term_that_is_added_later_is_seen_at_once(start):
    def loss(m, out, y):
        return tokens(out, y) + contrast(out) if m.global_step >= start else tokens(out, y)

    routes = ["slices"] * start + ["recompute"] * (7 - start)
    fit_both(net(loss), sequences(*[12] * 7), MicroBatch(size=5), route=routes)


def test_a_term_under_a_condition_on_the_batch():
    def loss(m, out, y):
        rare = y[:, 0] == 0
        return tokens(out, y) + out[rare].pow(2).mean() if rare.any() else tokens(out, y)

    fit_both(net(loss), sequences(*[12] * 8), MicroBatch(size=3), route="counted slices")


def test_a_head_that_starts_at_zero_does_not_hide_a_coupling():
    def build():
        module = net(lambda m, out, y: out.add(1).pow(2).mean() + contrast(out))()
        nn.init.zeros_(module.body[-1].weight), nn.init.zeros_(module.body[-1].bias)
        return module

    fit_both(build, sequences(), MicroBatch(size=5), route="recompute")


def test_triplets_that_a_few_samples_lack():
    def loss(m, out, y):
        z, label = out[:, 0], y[:, 0]
        return out.pow(2).mean() + ((z[:, None] - z).pow(2).sum(-1) * (label[:, None] == label)).sum() / 100

    data = sequences(12, 12, 12)
    for _, y in data:
        y[:, 0] = torch.arange(12) % 6
    fit_both(net(loss), data, MicroBatch(size=3), route="recompute")


def test_a_coupling_with_a_weight_of_zero_takes_one_call_from_the_start():
    def loss(m, out, y):
        return (out - (m.global_step >= 2) * out.detach().mean(0)).pow(2).mean()

    fit_both(net(loss), sequences(), MicroBatch(size=5), route="recompute")


def test_dropout_and_noise_run_in_slices():
    def loss(m, out, y):
        return tokens(out + torch.randn_like(out), y.masked_fill(torch.rand(y.shape, device=y.device) < 0.3, -100))

    fit(net(loss, nn.Dropout(0.5))(), sequences(), MicroBatch(size=8), route="slices")


def test_mixing_shuffled_samples_is_recomputed_with_the_draws_of_stock():
    def step(m, batch):
        (x, y), order, share = batch, torch.randperm(len(batch[0])), torch.rand(()).item()
        out = m.body(share * x + (1 - share) * x[order])
        return share * F.cross_entropy(out, y) + (1 - share) * F.cross_entropy(out, y[order])

    fit_both(lambda: Net(step), points(), MicroBatch(size=5), route="recompute")


def test_a_loss_that_is_a_metric():
    build = net(
        lambda m, out, y: m.error(out[:, 0, 0], y[:, 0].double()), error=MeanSquaredError().set_dtype(torch.float64)
    )
    fit_both(build, sequences(), MicroBatch(size=5), bound=1e-6, route="recompute")


def test_token_frequency_scaling_is_kept():
    def build():
        torch.manual_seed(1)
        embed = nn.Embedding(6, 4, scale_grad_by_freq=True)
        return Net(lambda m, batch: F.cross_entropy(m.body(m.embed(batch[1])), batch[1].roll(0)), embed=embed)

    fit_both(build, points(), MicroBatch(size=5), route="recompute")


@pytest.mark.parametrize(
    ("reduction", "name"),
    [("mean", "regression"), ("sum", "sum"), (lambda batch: (batch[1] >= 0).sum(), "token mean")],
)
def test_a_declared_reduction_needs_no_readable_loss(reduction, name):
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient)

    build = net(lambda m, out, y: Opaque.apply(ONE_PASS[name](m, out, y)))
    fit_both(build, sequences(), MicroBatch(size=5, reduction=reduction), route="slices")
    fit_both(build, sequences(), MicroBatch(size=5), route="recompute")


def test_without_recompute_a_coupled_loss_is_refused():
    with pytest.raises(SlicingError, match=r"compares.*recompute=False"):
        fit(net(COUPLED["info nce"])(), sequences(), MicroBatch(size=5, recompute=False))


def test_a_loss_that_does_not_fit_points_to_map_slices_which_cures_it():
    def step(m, batch, sliced=False):
        z = m.body(batch[0])

        def per_anchor(anchors, targets):
            return F.cross_entropy(m.limit(anchors @ z.T), targets, reduction="none")

        targets = torch.arange(len(z), device=z.device).flip(0)
        return (functional.map_slices(per_anchor, z, targets, size=3) if sliced else per_anchor(z, targets)).mean()

    with pytest.raises(SlicingError, match="map_slices"):
        fit(Net(step, limit=Gate(6)), points(), MicroBatch())
    got = fit(
        Net(lambda m, b: step(m, b, True), gate=Gate(6), limit=Gate(6)), points(), MicroBatch(), route="recompute"
    )
    assert distance(got.moved, fit(Net(step, limit=Gate()), points()).moved) < ROUNDING


def test_the_route_is_said_once_with_its_reason(said):
    fit(net(COUPLED["top ten"])(), sequences(), MicroBatch(size=5))
    assert len(said) == 1
    assert "`body` in slices of up to 5" in said[0]
    assert "`topk` at" in said[0]


ELEMENTS = [each, lambda out, y: out.pow(2).sum(-1), lambda out, y: (out - out.mean(0)).abs().sum(-1)]
MASKS = [lambda y: y >= 0, lambda y: y > 3, lambda y: y > -200, lambda y: (y == 0) & (y.roll(1, 1) == 1)]
REDUCTIONS = [
    lambda x, mask: 0.01 * (x * mask).sum(),
    lambda x, mask: (x * mask).mean(),
    lambda x, mask: (x * mask).sum() / len(x),
    lambda x, mask: (x * mask).sum() / mask.sum().clamp(min=1),
    lambda x, mask: (x * mask).sum() / (mask.sum().double() + 1e-9),
    lambda x, mask: x[mask].mean() if mask.any() else 0.0,
    lambda x, mask: ((x * mask).sum(1) / mask.sum(1).clamp(min=1)).mean(),
    lambda x, mask: ((x * mask).mean() + 1).log(),
    lambda x, mask: (x * mask).sum(1).max(),
]
TERMS = st.tuples(*map(st.sampled_from, (ELEMENTS, MASKS, REDUCTIONS, [1.0, 0.3, -0.1, 0.0])))


@settings(max_examples=20)
@given(st.lists(TERMS, min_size=1, max_size=3), st.integers(1, 8), st.integers(0, 99), st.sampled_from(["auto", False]))
def test_any_composition_gives_the_whole_gradient_or_a_refusal(terms, size, seed, recompute):
    def loss(m, out, y):
        return 0.01 * decay(m) + sum(
            factor * reduce(element(out, y), mask(y)) for element, mask, reduce, factor in terms
        )

    data = sequences(9, 10, 9, 11, seed=seed)
    try:
        got = fit(net(loss)(), data, MicroBatch(size=size, recompute=recompute))
    except SlicingError:
        assert recompute is False
    else:
        assert distance(got.moved, fit(net(loss)(), data).moved) < 1e-7
        assert "whole" not in got.routes
        assert_route(got, got.routes)


@pytest.mark.parametrize("name", ["python count", "mean times count"])
def test_a_number_in_the_loss_is_not_guessed_where_only_single_samples_can_run(name):
    def step(m, batch):
        return ONE_PASS[name](m, m.body(batch[0]), m.limit(batch[1]))

    with pytest.raises(SlicingError, match="no other number of samples can run"):
        fit(Net(step, limit=Gate(1)), sequences(9, 9), MicroBatch())
