"""These fail when torch renames the autograd nodes and attributes that the reader relies on."""

import math

import pytest
import torch
import torch.nn.functional as F

from slicewise.loss import graph, tail, weights
from slicewise.loss.scalars import Scalars

LABELS = torch.tensor([0, 2, -100, 1])


@pytest.mark.parametrize(
    ("loss", "coefficients"),
    [
        (lambda x: x.mean(), [1 / 12]),
        (lambda x: x.mean(-1).mean(0), [1 / 12]),
        (lambda x: x.mean(0).sum(), [1 / 4]),
        (lambda x: 1 - 3 * x.sum().float() / torch.tensor(6), [-1 / 2]),
        (lambda x: torch.sub(x.sum(), x.mean(), alpha=2), [1, -1 / 6]),
        (lambda x: torch.stack([x.sum(), -x.mean()]).mean(), [1 / 2, -1 / 24]),
        (lambda x: F.cross_entropy(x, LABELS), [1 / 3]),
        (lambda x: F.cross_entropy(x, LABELS, weight=torch.tensor([1.0, 2, 4]).double()), [1 / 7]),
        (lambda x: F.cross_entropy(x[..., None], LABELS[:, None], reduction="sum"), [1]),
        (lambda x: F.mse_loss(x, -x.detach()), [1 / 12]),
        (lambda x: F.smooth_l1_loss(x.detach(), -x), [1 / 12]),
        (lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)), [1 / 12]),
        (lambda x: F.kl_div(x, torch.ones_like(x), reduction="batchmean"), [1 / 4]),
        (lambda x: F.multi_margin_loss(x, LABELS.clamp(min=0)), [1 / 4]),
    ],
)
def test_known_reductions(loss, coefficients):
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    value = loss(x)
    terms = tail.read(value)
    assert all(term.understood for term in terms)
    assert [weights.coefficient(term.factors, term.powers) for term in terms] == pytest.approx(coefficients)
    roots = [
        root for term, coefficient in zip(terms, coefficients, strict=True) for root in term.gradients(coefficient)
    ]
    (want,) = torch.autograd.grad(value, x, retain_graph=True)
    torch.autograd.backward(*zip(*roots, strict=True))
    torch.testing.assert_close(x.grad, want)


class Mean(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.mean())


@pytest.mark.parametrize(
    "loss", [torch.norm, torch.max, Mean.apply, lambda x: 1 / x.sum(), lambda x: x.sum() * x.sum()]
)
def test_anything_else_is_not_understood(loss):
    assert not any(term.understood for term in tail.read(loss(torch.ones(4, requires_grad=True))))


def test_the_values_of_terms_are_recorded_inside_composite_operations():
    x = torch.zeros(4, 3, requires_grad=True)
    with Scalars() as seen:
        loss = F.cross_entropy(x, LABELS, label_smoothing=0.3)
        loss += 1
    assert [seen.value_of(term) for term in tail.read(loss)] == pytest.approx([math.log(3), 9 * math.log(3)])


def test_a_survey_stops_at_an_older_graph():
    x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    older, since = x.exp(), graph.now()
    found = graph.survey([(older * y).topk(1).values.grad_fn], since)
    assert found.foreign
    assert found.has("Topk")
    assert not found.has("Exp")
    assert [id(leaf) for leaf in found.leaves] == [id(y)]
