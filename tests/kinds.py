"""Things that people do in a training step, as parts that `test_differential.py` puts together at random."""

import collections
import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy

from tests.support import Gate

FEATURES, WIDTH, CLASSES, GROUP = 4, 8, 6, 2
KINDS = []


@dataclass
class Call:
    """The local variables of one call of the step."""

    batch: dict
    x: Tensor
    hidden: Tensor = None
    logits: Tensor = None
    loss: Tensor = None

    @property
    def pooled(self):
        """The mean of each sample's features, without its padding."""
        mask = self.batch["mask"][..., None]
        return (self.hidden * mask).sum(1) / mask.sum(1)

    @property
    def scored(self):
        """The logits and the classes of the real positions."""
        return self.logits[self.batch["mask"]].detach(), self.batch["y"][self.batch["mask"]]


class Kind:
    """One part of a step. It keeps its state on the module."""

    one_call = False  # it needs one call of the step for the batch, so slicewise may refuse where that is ruled out
    whole_time = False  # it needs whole sequences, so windows may be refused
    uses_padding = False
    needs_targets = False  # it fails on nothing but padding
    norms = False
    evaluates = False  # the validation step does it too

    def __init_subclass__(cls):
        KINDS.append(cls)

    def build(self, m):
        """Add attributes to the module."""

    def extend(self, batch, chance, active):
        """Add leaves to a batch."""

    def before(self, m, call):
        """Before the encoder."""

    def between(self, m, call):
        """Between the encoder and the head."""

    def after(self, m, call):
        """After the loss."""


# Losses


class SampleMean(Kind):
    whole_time = evaluates = True

    def after(self, m, call):
        call.loss = call.loss + 0.3 * F.cross_entropy(call.pooled, call.batch["label"])


class Sum(Kind):
    evaluates = True

    def after(self, m, call):
        call.loss = call.loss + 0.002 * call.hidden[call.batch["mask"]].pow(2).sum()


class SelectedMean(Kind):
    evaluates = True

    def after(self, m, call):
        chosen = call.batch["y"] > 2
        call.loss = call.loss + 0.1 * call.hidden[chosen].pow(2).sum() / chosen.sum().clamp(min=1)


class UnmaskedMean(Kind):
    uses_padding = evaluates = True

    def after(self, m, call):
        call.loss = call.loss + call.hidden.pow(2).mean()


class WeightDecay(Kind):
    def after(self, m, call):
        call.loss = call.loss + 0.01 * sum(p.pow(2).sum() for p in m.encoder.parameters())


class Annealed(Kind):
    def after(self, m, call):
        call.loss = call.loss + 0.2 * m.global_step * call.hidden[call.batch["mask"]].abs().mean()


class MeanForEachClass(Kind):
    one_call = whole_time = evaluates = True

    def after(self, m, call):
        each, label = call.pooled.pow(2).sum(1), call.batch["label"]
        call.loss = call.loss + 0.2 * sum(each[label == c].mean() for c in label.unique())


class MeanForEachSample(Kind):
    one_call = whole_time = True

    def after(self, m, call):
        rows = zip(call.hidden, call.batch["mask"], strict=True)
        call.loss = call.loss + sum(row[mask].pow(2).mean() for row, mask in rows) / len(call.hidden)


class Contrastive(Kind):
    one_call = whole_time = evaluates = True

    def after(self, m, call):
        a, b = call.pooled.chunk(2, 1)
        call.loss = call.loss + 0.3 * F.cross_entropy(a @ b.T, torch.arange(len(a), device=a.device))


class Centred(Kind):
    """Couples the samples by a value without a graph."""

    one_call = whole_time = True

    def after(self, m, call):
        call.loss = call.loss + (call.pooled - call.pooled.detach().mean(0)).pow(2).mean()


class RootOfMean(Kind):
    whole_time = evaluates = True

    def after(self, m, call):
        call.loss = call.loss + call.hidden[call.batch["mask"]].pow(2).mean().sqrt()


class Mixup(Kind):
    one_call = uses_padding = True

    def before(self, m, call):
        call.x = 0.7 * call.x + 0.3 * call.x.flip(0)


class MixupByChance(Kind):
    one_call = uses_padding = True

    def before(self, m, call):
        if random.random() < 0.3:
            call.x = 0.7 * call.x + 0.3 * call.x[torch.randperm(len(call.x))]


# Gradients


class Unfreezing(Kind):
    one_call = True

    def build(self, m):
        m.encoder.rnn.requires_grad_(False)

    def before(self, m, call):
        m.encoder.rnn.requires_grad_(True)


class HookOnLoss(Kind):
    one_call = True

    def after(self, m, call):
        call.loss.register_hook(lambda gradient: gradient * 0.2)


class HookOnActivation(Kind):
    one_call = True

    def between(self, m, call):
        call.hidden.register_hook(lambda gradient: gradient.clamp(-0.002, 0.002))


class _Inject(torch.autograd.Function):
    """Adds a loss in backward, as mixtures of experts do with the one that balances them."""

    @staticmethod
    def forward(ctx, hidden, loss):
        ctx.save_for_backward(loss)
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones_like(ctx.saved_tensors[0])


class _Router(nn.Linear):
    def forward(self, hidden):
        return _Inject.apply(hidden, 0.3 * super().forward(hidden).pow(2).mean())


class InjectedGradient(Kind):
    one_call = uses_padding = True

    def build(self, m):
        m.router = _Router(WIDTH, 2)

    def between(self, m, call):
        call.hidden = m.router(call.hidden)


class ReversedGradient(Kind):
    def between(self, m, call):
        call.hidden = 1.5 * call.hidden.detach() - 0.5 * call.hidden


# State


class Counter(Kind):
    whole_time = True

    def build(self, m):
        m.calls = 0

    def between(self, m, call):
        m.calls += 1
        call.hidden = call.hidden * (1 + 0.1 * m.calls)


class MovingAverage(Kind):
    one_call = True

    def build(self, m):
        m.register_buffer("centre", torch.zeros(WIDTH))

    def between(self, m, call):
        m.centre.lerp_(call.hidden[call.batch["mask"]].detach().mean(0), 0.5)
        call.hidden = call.hidden - m.centre


class LargeArray(Kind):
    one_call = True

    def build(self, m):
        m.visits = np.zeros(140_000)  # over 1 MiB

    def after(self, m, call):
        m.visits[77_777] += 1
        call.loss = call.loss / m.visits[77_777]


class ManyMembers(Kind):
    one_call = True

    def build(self, m):
        m.members = [{"calls": 0} for _ in range(70)]

    def after(self, m, call):
        m.members[67]["calls"] += 1


@dataclass(slots=True)
class Slotted:
    calls: int = 0


class SlottedState(Kind):
    one_call = True

    def build(self, m):
        m.slotted = Slotted()

    def after(self, m, call):
        m.slotted.calls += 1
        call.loss = call.loss * (1 + 0.1 * m.slotted.calls)


class Queue(Kind):
    one_call = whole_time = True

    def build(self, m):
        m.queue = collections.deque(maxlen=2)

    def after(self, m, call):
        if m.queue:
            call.loss = call.loss + (call.pooled @ torch.cat(list(m.queue)).T).pow(2).mean()
        m.queue.append(call.pooled.detach())


class SettingSetOnce(Kind):
    def before(self, m, call):
        if not hasattr(m, "scale"):
            m.scale = 1.5
        call.x = call.x * m.scale


class StatisticSetOnce(Kind):
    one_call = True

    def build(self, m):
        m.spread = None

    def before(self, m, call):
        if m.spread is None:
            m.spread = call.x[call.batch["mask"]].detach().abs().mean()
        call.x = call.x / m.spread


class AppendedLoss(Kind):
    evaluates = True

    def build(self, m):
        m.history = []

    def after(self, m, call):
        m.history.append(call.hidden[call.batch["mask"]].abs().mean().item())


# Logs and metrics


class Logs(Kind):
    one_call = needs_targets = evaluates = True

    def after(self, m, call):
        logits, y = call.scored
        m.note("accuracy", (logits.argmax(1) == y).double().mean())
        m.note("tokens", float(len(y)))
        m.note("largest", logits.max())
        m.note("perplexity", F.cross_entropy(logits, y).exp())


class LoggedRareEvent(Kind):
    """A count that is 0 on most batches, where it looks like a constant, a mean and a maximum."""

    evaluates = True

    def extend(self, batch, chance, active):
        batch["rare"] = batch["mask"] & (torch.rand(batch["mask"].shape, generator=chance) < 0.02)

    def after(self, m, call):
        m.note("rare", call.batch["rare"].sum().double())


class LoggedMedian(Kind):
    one_call = evaluates = True

    def after(self, m, call):
        m.note("median", call.scored[0].median())


def _accuracy(top_k=1):
    return MulticlassAccuracy(CLASSES, top_k=top_k, average="micro")


class MetricInModule(Kind):
    needs_targets = True

    def build(self, m):
        m.metric = _accuracy()

    def after(self, m, call):
        m.metric(*call.scored)
        m.log("metric", m.metric, on_step=True, on_epoch=True)


class MetricInDict(Kind):
    evaluates = True

    def build(self, m):
        m.metrics = {"size": MeanMetric().set_dtype(torch.float64)}

    def after(self, m, call):
        m.note("size", m.metrics["size"](call.scored[0].abs().cpu()))


class Collection(Kind):
    needs_targets = True

    def build(self, m):
        m.collection = MetricCollection({"top1": _accuracy(), "top2": _accuracy(2)})

    def after(self, m, call):
        m.log_dict(m.collection(*call.scored), batch_size=1)


class MetricReset(Kind):
    one_call = needs_targets = True

    def build(self, m):
        m.recent = _accuracy(3)

    def after(self, m, call):
        m.recent.update(*call.scored)
        m.note("recent", m.recent.compute())
        m.recent.reset()


class MetricReadByLoss(Kind):
    one_call = True

    def build(self, m):
        m.level = MeanMetric().set_dtype(torch.float64)

    def after(self, m, call):
        m.level.update(call.scored[0].abs())
        call.loss = call.loss * (0.5 + m.level.compute())


# Batches


class ChangingLayout(Kind):
    """Each sample has one image, but on some batches the first has two."""

    one_call = True

    def extend(self, batch, chance, active):
        batch["images"] = torch.randn(len(batch["x"]) + active, 3, 3, generator=chance, dtype=torch.float64)

    def build(self, m):
        m.eye = nn.Linear(9, FEATURES)
        m.always.append(self.look)

    @staticmethod
    def look(m, call):
        call.x = call.x + m.eye(call.batch["images"].flatten(1))[-len(call.x) :, None]


class SharedLeaf(Kind):
    def extend(self, batch, chance, active):
        batch["mixer"] = torch.randn(FEATURES, FEATURES, generator=chance, dtype=torch.float64)

    def before(self, m, call):
        call.x = call.x @ call.batch["mixer"]


class Translation(Kind):
    """Targets that are padded to the length of the source, but have lengths of their own."""

    whole_time = evaluates = True

    def build(self, m):
        m.decoder = nn.Linear(WIDTH, CLASSES)

    def extend(self, batch, chance, active):
        count, length = batch["mask"].shape
        padding = torch.arange(length) >= torch.randint(1, length + 1, (count, 1), generator=chance)
        batch["target"] = torch.randint(CLASSES, (count, length), generator=chance).masked_fill(padding, -100)

    def after(self, m, call):
        target = call.batch["target"]
        logits = m.decoder(call.pooled)[:, :, None].expand(-1, -1, target.shape[1])
        call.loss = call.loss + F.cross_entropy(logits, target)


# Batch norm


class _Norm(nn.Module):
    """`by_hand` does what `GhostBatchNorm` promises: groups, with running statistics that move once."""

    def __init__(self, by_hand):
        super().__init__()
        self.linear, self.norm, self.by_hand = nn.Linear(FEATURES, FEATURES), nn.BatchNorm1d(FEATURES, 0.1), by_hand
        self.gate = Gate()

    def forward(self, x):
        x = self.gate(self.linear(x))
        if not (self.by_hand and self.training):
            return self.norm(x).tanh()
        with torch.no_grad():
            self.norm(x)
        groups = x.tensor_split(list(range(GROUP, len(x) - GROUP + 1, GROUP)))
        weight, bias, eps = self.norm.weight, self.norm.bias, self.norm.eps
        return torch.cat([F.batch_norm(group, None, None, weight, bias, True, eps=eps) for group in groups]).tanh()


class BatchNorm(Kind):
    norms = evaluates = True

    def build(self, m):
        m.norm = _Norm(m.by_hand)

    def before(self, m, call):
        call.x = call.x + m.norm(call.batch["static"])[:, None]


class CheckpointedBatchNorm(Kind):
    norms = True

    def build(self, m):
        m.inner_norm = _Norm(m.by_hand)

    def before(self, m, call):
        call.x = call.x + checkpoint(m.inner_norm, call.batch["static"], use_reentrant=False)[:, None]
