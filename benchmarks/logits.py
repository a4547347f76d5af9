"""Losses other than plain cross-entropy on deferred logits: DPO, distillation and a soft cap."""

from collections.abc import Callable
from functools import partial

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import Run, Setup
from benchmarks.memory import usage
from benchmarks.models import SGD
from benchmarks.page import Row, Section, mib
from benchmarks.timing import compare
from slicewise import ChunkedCrossEntropy

_SEQUENCES = 8
_OURS = "`ChunkedCrossEntropy`"
_NARROW, _FEW = 4, 512  # the width and the tokens with which the workspace is measured


def run(setup: Setup) -> Section:
    tokens, width, classes = setup.pick((2048, 128, 32_000), (1024, 16, 4096))
    rows = []
    for case, loss in (("DPO", _dpo), ("KL distillation", _distillation), ("a soft cap", _soft_cap)):
        build = partial(_build, loss, width, classes)
        variants = {"stock": partial(build, tokens, False), _OURS: partial(build, tokens, True)}
        stock, ours = (
            usage(setup, variants[name], 1, partial(build, 64, name == _OURS)).activations for name in variants
        )
        measured = f"**{ours / stock:.3f}x**: {mib(ours)}"
        rows += [
            compare(setup, variants, rounds=2).row(f"step time of {case}", _OURS, "stock", 1.35),
            Row(f"activation memory of {case}", f"stock: {mib(stock)}", measured, "at most a fifth", ours <= stock / 5),
        ]
    rows.append(_workspace(setup, "DPO", _dpo, classes))
    method = f"""
        A head of width {width} scores {tokens:,} tokens against {classes:,} classes, with and without {_OURS}. DPO and
        distillation also have a frozen head. The workspace is the activation memory of a head of width {_NARROW}.
    """
    return Section(rows, method)


def _workspace(setup: Setup, case: str, loss: "_Loss", classes: int) -> Row:
    build = partial(_build, loss, _NARROW, classes)
    once, tenfold = (
        usage(setup, partial(build, n, True), 1, partial(build, 64, True)).activations for n in (_FEW, 10 * _FEW)
    )
    measured = f"**{tenfold / once:.2f}x**: {mib(tenfold)}"
    baseline = f"{_FEW:,} tokens: {mib(once)}"
    return Row(
        f"workspace of {case}, ten times the tokens", baseline, measured, "at most 1.05x", tenfold <= 1.05 * once
    )


class _Heads(LightningModule):
    def __init__(self, loss: "_Loss", tokens: int, width: int, classes: int) -> None:
        super().__init__()
        self.loss, self.features = loss, nn.Parameter(torch.randn(_SEQUENCES, tokens // _SEQUENCES, width))
        self.head = nn.Linear(width, classes, bias=False)
        self.frozen = nn.Linear(width, classes, bias=False).requires_grad_(False)

    def training_step(self, labels: Tensor) -> Tensor:
        return self.loss(self, labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return SGD([self.features, self.head.weight])


_Loss = Callable[[_Heads, Tensor], Tensor]


def _dpo(module: _Heads, labels: Tensor) -> Tensor:
    def log_probabilities(head: nn.Module) -> Tensor:
        return head(module.features).log_softmax(-1).gather(-1, labels[..., None]).sum((1, 2))

    with torch.no_grad():
        baseline = log_probabilities(module.frozen)
    chosen, rejected = (log_probabilities(module.head) - baseline).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def _distillation(module: _Heads, labels: Tensor) -> Tensor:
    with torch.no_grad():
        target = (module.frozen(module.features) / 2).softmax(-1)
    return 4 * F.kl_div((module.head(module.features) / 2).log_softmax(-1), target, reduction="sum") / labels.numel()


def _soft_cap(module: _Heads, labels: Tensor) -> Tensor:
    return F.cross_entropy((torch.tanh(module.head(module.features) / 30) * 30).flatten(0, 1), labels.flatten())


def _build(loss: _Loss, width: int, classes: int, tokens: int, deferred: bool) -> Run:
    labels = torch.randint(classes, (_SEQUENCES, tokens // _SEQUENCES))
    return Run(_Heads(loss, tokens, width, classes), labels, [ChunkedCrossEntropy()] if deferred else [])
