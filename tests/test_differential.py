"""Steps and callbacks drawn from a seed. The result is that of stock Lightning, or slicewise says why not.

`SEEDS=100:3000 pytest tests/test_differential.py` runs a range of seeds.
"""

import os
import random
import re
import warnings
from dataclasses import dataclass
from functools import cache

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import Metric, MetricCollection

from slicewise import ChunkedCrossEntropy, GhostBatchNorm, MemoryMonitor, MicroBatch, SlicingError, TruncatedBPTT
from slicewise.errors import DoesNotFit
from tests.kinds import CLASSES, FEATURES, GROUP, KINDS, WIDTH, Call, Slotted
from tests.support import ROUNDING, Gate, Witness, distance, fit, sequences

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:30").split(":")))

NO_TARGETS = "tensor of 0 elements|non-zero size|numel\\(\\) == 0"
ONE_SIZE = "no two slices of unequal size|no other number of samples can run"

# The batches on which a part of the step is active.
SCHEDULES = {"always": range(7), "every third": (2, 5), "late": (5, 6), "early": (0, 1)}


@dataclass
class Case:
    """A step, its batches, and the callbacks to run it with."""

    seed: int
    kinds: dict  # the name of each one's schedule
    sizes: list
    micro_batch: dict | None  # its arguments
    others: list
    limits: list  # the rows beyond which memory runs out, for each batch
    phase: str
    accumulate: int
    validates: bool

    def any_kind(self, quality):
        return any(getattr(kind, quality) for kind in self.kinds)

    def asks(self, argument):
        return (self.micro_batch or {}).get(argument)


def draw(seed):
    chance = random.Random(seed)
    kinds = {
        kind: chance.choice(["always"] * 3 + list(SCHEDULES))
        for kind in chance.choices(KINDS, [1 if kind.one_call else 2 for kind in KINDS], k=chance.randint(1, 3))
    }
    odds = {"ghost": 0.1, "windows": 0.12, "chunked": 0.25, "monitor": 0.1, "host": 0.3}
    odds["ghost"] += 0.6 * any(kind.norms for kind in kinds)
    others = [name for name in odds if chance.random() < odds[name]]
    micro_batch = {
        **chance.choice([{}, {"size": 4}, {"size": 4}, {"size": 6}, {"memory": chance.randrange(60_000, 120_000)}]),
        **chance.choice([{}] * 5 + [{"trim_padding": "mask"}] * 3 + [{"recompute": True}, {"recompute": False}]),
        **chance.choice([{}] * 4 + [{"multiple_of": 2}]),
        **chance.choice([{}] * 4 + [{"checkpoint_activations": ["encoder"]}]),
    }
    if others and "host" not in others and chance.random() < 0.1:
        micro_batch = None
    count = 7 if set(kinds.values()) & {"every third", "late"} else chance.choice([3, 4, 7])
    unit = (micro_batch or {}).get("multiple_of", 1)
    sizes = [size - size % unit for size in [chance.choice([8, 10, 11])] * (count - 1) + [chance.choice([6, 7, 8])]]
    short = micro_batch is not None and chance.random() < (0.2 if {"size", "memory"} & set(micro_batch) else 0.8)
    limits = [chance.choice([None, 3, 5]) if short else None for _ in sizes]
    phase, accumulate = chance.choice(["forward", "backward"]), chance.choice([1, 1, 2, 3])
    return Case(seed, kinds, sizes, micro_batch, others, limits, phase, accumulate, chance.random() < 0.2)


def batches_of(case):
    chance, batches = torch.Generator().manual_seed(case.seed), []
    for index, (x, y) in enumerate(sequences(*case.sizes, length=5, seed=case.seed)):
        batch = {"x": x * (y >= 0)[..., None], "y": y, "mask": y >= 0, "static": 2 * x[:, 0, :], "label": y[:, 0] % 3}
        for kind, schedule in case.kinds.items():
            kind().extend(batch, chance, index in SCHEDULES[schedule])
        batches.append(batch)
    return batches


class Encoder(nn.Module):
    def __init__(self, phase):
        super().__init__()
        self.rnn = nn.RNN(FEATURES, FEATURES, batch_first=True)
        self.out = nn.Sequential(Witness(FEATURES, WIDTH), Gate(phase=phase), nn.Tanh())

    def forward(self, x):
        return self.out(self.rnn(x)[0])


class Drawn(L.LightningModule):
    """Scores each position of a sequence, and does what its kinds add to that."""

    def __init__(self, case, by_hand):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.head = Encoder(case.phase), nn.Linear(WIDTH, CLASSES)
        self.by_hand, self.always = by_hand, []
        self.kinds = [(kind(), SCHEDULES[schedule]) for kind, schedule in case.kinds.items()]
        self.not_state = {*vars(self), "not_state"}
        for kind, _ in self.kinds:
            kind.build(self)
        self.double()

    def note(self, name, value):
        self.log(name if self.training else f"val_{name}", value, batch_size=1)

    def run(self, batch, kinds):
        call = Call(batch, batch["x"])
        for action in [*self.always, *(kind.before for kind in kinds)]:
            action(self, call)
        call.hidden = self.encoder(call.x)
        for kind in kinds:
            kind.between(self, call)
        call.logits = self.head(call.hidden)
        call.loss = F.cross_entropy(call.logits.flatten(0, 1), batch["y"].flatten())
        for kind in kinds:
            kind.after(self, call)
        self.note("loss", call.loss)
        return call.loss

    def training_step(self, batch, batch_idx):
        return self.run(batch, [kind for kind, active in self.kinds if batch_idx in active])

    def validation_step(self, batch, batch_idx):
        self.run(batch, [kind for kind, _ in self.kinds if kind.evaluates])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.8)

    def state(self):
        """All but the weights."""
        attributes = {name: value for name, value in vars(self).items() if name not in self.not_state}
        metrics = {name: child for name, child in self.named_children() if isinstance(child, Metric | MetricCollection)}
        kept = {name: value for name, value in attributes.items() if not name.startswith("_")}
        return plain({**kept, **metrics, **dict(self.named_buffers())})


def plain(value):
    """Nested lists and dictionaries of numbers."""
    if isinstance(value, Metric):
        return plain(value.metric_state)
    if isinstance(value, Slotted):
        return value.calls
    if hasattr(value, "items"):
        return {name: plain(member) for name, member in value.items()}
    if isinstance(value, torch.Tensor | np.ndarray | int | float | None):
        return value
    return [plain(member) for member in value]


class Surroundings(L.Callback):
    """Limits the memory of each batch, and gives it the same random draws in both runs."""

    def __init__(self, seed, limits, has_groups):
        self.seed, self.limits, self.has_groups = seed, limits, has_groups

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.encoder.out[1].allow(self.limits[batch_idx])
        if hasattr(module, "norm") and not self.has_groups:  # plain batch norm must then run in slices
            module.norm.gate.allow(self.limits[batch_idx])
        random.seed(7 * self.seed + batch_idx)
        torch.manual_seed(7 * self.seed + batch_idx)


def callbacks_of(case):
    optional = {
        "ghost": lambda: GhostBatchNorm(GROUP),
        "windows": lambda: TruncatedBPTT(2, gradient="full", time_dim=time_axes(case)),
        "chunked": lambda: ChunkedCrossEntropy("head"),
        "monitor": MemoryMonitor,
    }
    callbacks = [optional[name]() for name in case.others if name in optional]
    callbacks += [] if case.micro_batch is None else [MicroBatch(**case.micro_batch)]
    random.Random(case.seed).shuffle(callbacks)
    return callbacks


def time_axes(case):
    return {name: 1 if name in ("x", "y", "mask", "rare") else None for name in batches_of(case)[0]}


def train(case, stock, *more, **options):
    batches = batches_of(case)
    module = Drawn(case, by_hand=stock and "ghost" in case.others)
    return fit(
        module,
        batches,
        Surroundings(case.seed, [None] * len(batches) if stock else case.limits, "ghost" in case.others),
        *([] if stock else callbacks_of(case)),
        *more,
        validation=batches[-2:] if case.validates else None,
        limit_val_batches=2 if case.validates else 0,
        accumulate_grad_batches=case.accumulate,
        strategy="sliced" if "host" in case.others and not stock else "auto",
        **options,
    )


def may_refuse(case, error):
    """Whether the case has something that the manual says is refused."""
    one_call = case.any_kind("one_call") or (case.any_kind("norms") and "ghost" not in case.others)
    if "windows" in case.others and case.any_kind("needs_targets") and re.search(NO_TARGETS, str(error)):
        return True  # the step's own error, on a window that holds nothing but padding
    if not isinstance(error, SlicingError):
        return False
    if case.asks("multiple_of") and 3 in case.limits and re.search(ONE_SIZE, str(error)):
        return True  # only one group fits, even without saved tensors
    if "windows" in case.others:
        return one_call or case.any_kind("whole_time")
    if isinstance(error, DoesNotFit) and not (case.any_kind("norms") and case.asks("recompute") is False):
        return bool(case.asks("memory")) and (one_call or case.asks("recompute") is True)
    return one_call and case.asks("recompute") is False


def fits(warning, case):
    """No warning excuses another result. These say that a saving is given up."""
    if "`trim_padding` is switched off" in warning:
        return case.any_kind("uses_padding")
    if "Batch norm runs in slices" in warning:
        return case.any_kind("norms") and "ghost" not in case.others
    return "validation runs on whole sequences" in warning and "windows" in case.others


@cache
def compare(seed):
    """Train a drawn case both ways, require the same result, and say how it ran."""
    case = draw(seed)
    print(case)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        want = train(case, stock=True)
        try:
            got = train(case, stock=False)
        except (RuntimeError, IndexError) as error:
            if not may_refuse(case, error):
                raise
            got = None
    return assert_same(case, got, want, caught)


def assert_same(case, got, want, caught):
    """Require stock's result of a run, which is None if it was refused, and say how it ran."""
    messages = [str(warning.message) for warning in caught if str(warning.message).startswith("slicewise")]
    assert [message for message in messages if not fits(message, case)] == []
    if got is None:
        return "refused"
    routes = [report.route for report in got.reports if report]
    print(routes)
    assert distance(got.moved, want.moved) < ROUNDING
    assert got.module.global_step == want.module.global_step
    torch.testing.assert_close(got.logs, want.logs, rtol=1e-5, atol=1e-6)  # Lightning keeps logs in float32
    torch.testing.assert_close(got.module.state(), want.module.state(), rtol=1e-6, atol=1e-9)
    cut = any(calls[-1][:2].numel() < shape[:2].numel() for calls, shape in zip(got.calls, got.shapes, strict=True))
    if not cut:
        return "whole"
    return "step in parts" if {"slices", "counted slices", "windows"} & set(routes) else "submodules in parts"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_step_trains_as_in_stock_lightning_or_is_told_why_not(seed):
    print(compare(seed))


def test_most_drawn_steps_really_run_in_parts():
    results = [compare(seed) for seed in range(20)]
    assert results.count("step in parts") >= 8
    assert results.count("submodules in parts") >= 3
