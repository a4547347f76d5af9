"""The error of the gradient for many losses, under slicewise and under sample-weighted accumulation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import Run, Setup, call
from benchmarks.models import Accumulating, Supervised
from benchmarks.page import Row, Section, table
from slicewise import MicroBatch

_SAMPLES, _SIZE, _LENGTH, _CLASSES, _STEPS = 30, 8, 12, 5, 6
_ROUNDING = 1e-9
_IGNORED = -100
_FROZEN = partial(torch.optim.SGD, lr=0.0)

Loss = Callable[[Tensor, Tensor], Tensor]
"""From scores [samples, length, classes] and labels [samples, length], of which the padding is `_IGNORED`."""


def _by_sample(scores: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return F.cross_entropy(scores[:, 0], labels[:, 0], **options)


def _by_token(scores: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten(), **options)


def _targets(scores: Tensor, labels: Tensor) -> Tensor:
    return F.one_hot(labels.clamp(min=0), _CLASSES).to(scores)


def _squared(scores: Tensor, labels: Tensor) -> Tensor:
    return F.mse_loss(scores, _targets(scores, labels))


def _class_weights(scores: Tensor, labels: Tensor) -> Tensor:
    return _by_sample(scores, labels, weight=torch.logspace(0, 1, _CLASSES).to(scores))


def _masked(scores: Tensor, labels: Tensor) -> Tensor:
    mask = labels != _IGNORED
    return ((scores - _targets(scores, labels)).square().sum(-1) * mask).sum() / mask.sum()


def _selected(scores: Tensor, labels: Tensor) -> Tensor:
    return F.smooth_l1_loss(scores[labels > 0], _targets(scores, labels)[labels > 0])


def _focal(scores: Tensor, labels: Tensor) -> Tensor:
    losses = _by_token(scores, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).sum() / (labels > 0).sum().clamp(min=1)


def _distilled(scores: Tensor, labels: Tensor) -> Tensor:
    teacher = (2 * _targets(scores, labels)[:, 0]).softmax(-1)
    return F.kl_div(scores[:, 0].log_softmax(-1), teacher, reduction="batchmean")


def _infonce(scores: Tensor, labels: Tensor) -> Tensor:
    queries, keys = F.normalize(scores[:, :2], dim=-1).unbind(1)
    return F.cross_entropy(queries @ keys.T / 0.1, torch.arange(len(keys), device=keys.device))


def _hardest_triplet(scores: Tensor, labels: Tensor) -> Tensor:
    distances = (scores[:, None, 0] - scores[None, :, 0]).square().sum(-1)
    same = labels[:, None, 0] == labels[None, :, 0]
    return F.softplus((distances * same).amax(1) - distances.masked_fill(same, 1e3).amin(1)).mean()


def _dice(scores: Tensor, labels: Tensor) -> Tensor:
    predicted, truth = scores[..., 0].sigmoid(), labels > 0
    return 1 - 2 * (predicted * truth).sum() / (predicted.sum() + truth.sum())


def _hard_mining(scores: Tensor, labels: Tensor) -> Tensor:
    losses = _by_sample(scores, labels, reduction="none")
    return losses.topk(min(5, len(losses))).values.mean()


def _decorrelation(scores: Tensor, labels: Tensor) -> Tensor:
    return _by_sample(scores, labels) + torch.cov(scores[:, 0].T).triu(1).square().sum()


def _load_balance(scores: Tensor, labels: Tensor) -> Tensor:
    return _by_sample(scores, labels) + _CLASSES * scores[:, 1].softmax(-1).mean(0).square().sum()


def _cox(scores: Tensor, labels: Tensor) -> Tensor:
    risks = scores[(labels != _IGNORED).sum(1).argsort(descending=True, stable=True), 0, 0]
    return (risks.logcumsumexp(0) - risks).mean()


def _advantage(scores: Tensor, labels: Tensor) -> Tensor:
    rewards = (labels != _IGNORED).sum(1).to(scores)
    return (_by_sample(scores, labels, reduction="none") * (rewards - rewards.mean()) / rewards.std()).mean()


_SEPARABLE: dict[str, Loss] = {
    "cross-entropy, mean over samples": _by_sample,
    "mean squared error": _squared,
    "KL divergence, `batchmean`": _distilled,
    "cross-entropy, sum": partial(_by_sample, reduction="sum"),
    "cross-entropy with class weights": _class_weights,
    "mean over tokens, `ignore_index`": _by_token,
    "mean over tokens, label smoothing": partial(_by_token, label_smoothing=0.1),
    "masked sum over `mask.sum()`": _masked,
    "smooth L1 on a boolean selection": _selected,
    "focal loss over the number of positives": _focal,
}
_OTHERS: dict[str, Loss] = {
    "a token mean plus a sample mean": lambda *pair: _by_token(*pair) + 0.5 * _by_sample(*pair),
    "a mean plus a summed penalty": lambda scores, labels: _by_sample(scores, labels) + 1e-3 * scores.square().sum(),
    "root mean squared error": lambda *pair: _squared(*pair).sqrt(),
    "perplexity": lambda *pair: _by_token(*pair).exp(),
    "InfoNCE": _infonce,
    "batch-hard triplet": _hardest_triplet,
    "batch Dice": _dice,
    "the five hardest samples": _hard_mining,
    "a penalty on the batch's covariance": _decorrelation,
    "a load-balancing term": _load_balance,
    "Cox partial likelihood": _cox,
    "policy gradient with normalised advantages": _advantage,
}
_LOSSES = _SEPARABLE | _OTHERS


def run(setup: Setup) -> Section:
    names = setup.pick(list(_LOSSES), list(_LOSSES)[::7])
    found = call(setup, _measure_all, setup, names)
    ours, weighted, _ = zip(*found.values(), strict=True)
    passes = [found[name][2] for name in names if name in _SEPARABLE]
    wrong = [error for error in weighted if error > _ROUNDING]
    rows = [
        Row(
            f"gradient error, worst of {len(names)} losses",
            f"accumulation: {len(wrong)} are wrong, by up to {_error(max(weighted))}",
            f"**{_error(max(ours))}**",
            "rounding alone (1e-9)",
            all(error <= _ROUNDING for error in ours),
        ),
        Row(
            f"forward passes a step, most of {len(passes)} separable losses",
            "stock: 1",
            f"**{max(passes):.3g}**",
            "one pass",
            max(passes) == 1,
        ),
    ]
    method = f"""
        A small network scores {_SAMPLES} padded sequences in float64, under `MicroBatch(size={_SIZE})`, which is told
        nothing about the loss. Accumulation weighs each slice by its samples. Errors are the worst of {_STEPS} steps.
        The first {len(passes)} losses are separable: one sum or one mean.
    """
    lines = [[name, _error(theirs), _error(mine), f"{count:.3g}"] for name, (mine, theirs, count) in found.items()]
    return Section(rows, method, [table(["loss", "accumulation", "slicewise", "its passes"], lines)])


def _error(error: float) -> str:
    return f"{error:.1%}" if error >= 1e-3 else f"{error:.0e}" if error else "0"


def _measure_all(setup: Setup, names: list[str]) -> dict[str, tuple[float, float, float]]:
    found = {}
    for name in names:
        exact, _ = _train(setup, _LOSSES[name], Supervised)
        weighted, _ = _train(setup, _LOSSES[name], partial(Accumulating, size=_SIZE))
        ours, passes = _train(setup, _LOSSES[name], Supervised, MicroBatch(_SIZE))
        errors = (float(((other - exact).norm(dim=1) / exact.norm(dim=1)).max()) for other in (ours, weighted))
        found[name] = (*errors, passes)
    return found


def _train(setup: Setup, loss: Loss, kind: Callable[..., Supervised], *callbacks: Any) -> tuple[Tensor, float]:
    """The gradient of each step, and the forward passes of the last."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, _CLASSES)).double()
    padding = torch.arange(_LENGTH) >= torch.randint(2, _LENGTH + 1, (_SAMPLES, 1))
    labels = torch.randint(_CLASSES, padding.shape).masked_fill(padding, _IGNORED)
    inputs = torch.randn(_SAMPLES, _LENGTH, 8, dtype=torch.float64)

    gradients, seen = [], [0] * _STEPS

    def count(_: nn.Module, arguments: tuple[Tensor]) -> None:
        seen[len(gradients)] += len(arguments[0])

    module = kind(net, optimizer=_FROZEN)
    module.loss = lambda inputs, labels: loss(net(inputs), labels)
    module.on_before_optimizer_step = lambda _: gradients.append(
        torch.cat([p.grad.flatten() for p in net.parameters()])
    )
    net[0].register_forward_pre_hook(count)
    Run(module, (inputs, labels), callbacks).fit(setup, _STEPS)
    return torch.stack(gradients), seen[-1] / _SAMPLES
