"""Memory, time and accuracy of a DenseNet on the digits, for each way to train it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks import page
from benchmarks.harness import Build, Run, Setup, call, seeded
from benchmarks.memory import usage
from benchmarks.page import Row, Section, duration, mib, table
from benchmarks.timing import compare
from examples.densenet import DenseNet
from examples.digits import digits
from slicewise import GhostBatchNorm, MicroBatch

_BATCH, _SIDE, _GROUP, _SUMMED = 288, 16, 16, 72
_STEPS_AN_EPOCH, _EPOCHS = 5, 12
_WHOLE = "whole batch"


def run(setup: Setup) -> Section:
    build = partial(_build, setup.pick(_BATCH, 48))
    variants = {
        _WHOLE: build,
        f"slices of {_SUMMED}, losses summed before one backward": partial(build, kind=_Summed),
        '`MicroBatch(memory="100MiB")`': partial(build, "100MiB"),
        f'`MicroBatch(memory="64MiB")`, `GhostBatchNorm({_GROUP})`': partial(build, "64MiB", _GROUP),
        f'`MicroBatch(memory="40MiB")`, `GhostBatchNorm({_GROUP})`': partial(build, "40MiB", _GROUP),
    }
    times = compare(setup, variants, rounds=3)
    used = {name: usage(setup, build) for name, build in variants.items()}
    steps = setup.pick(_EPOCHS * _STEPS_AN_EPOCH, 2)
    accuracy = {name: call(setup, _accuracy, setup, build, steps) for name, build in variants.items()}

    def summary(name: str) -> list[str]:
        return [mib(used[name].peak), duration(times.median(name)), f"{accuracy[name]:.1%}"]

    lines = [[name, used[name].slice_size or "", *summary(name)] for name in variants]
    row = Row(
        "peak memory, step time and accuracy of a DenseNet in ghost groups",
        f"{_WHOLE}: {', '.join(summary(_WHOLE))}",
        ", ".join(summary(list(variants)[-1])),
    )
    method = f"""
        The DenseNet of the example trains with AdamW for {_EPOCHS} epochs, on batches of {_BATCH} of scikit-learn's
        digits at {_SIDE}x{_SIDE}, from one seed. Accuracy is on 360 held-out images, so one image is 0.3%. The peak is
        that of the first two steps. Ghost groups give the same update under any budget up to rounding, which training
        in float32 can amplify.
    """
    results = table(["training", "slice size", "peak memory", "step time", "accuracy"], lines)
    if setup.quick:
        return Section([row], method, [results])
    page.embed(page.DOCS / "batch-norm.md", "densenet", results)
    return Section([row], method, ["The table is in [Batch norm](batch-norm.md#cost)."])


class _Summed(DenseNet):
    def training_step(self, batch: Any) -> Tensor:
        slices = zip(*(tensor.split(_SUMMED) for tensor in batch), strict=True)
        loss = sum(F.cross_entropy(self(images), labels, reduction="sum") for images, labels in slices) / len(batch[1])
        self.log("loss", loss)
        return loss


def _build(count: int, memory: str | None = None, group: int | None = None, kind: type[DenseNet] = DenseNet) -> Run:
    training, _ = digits(_SIDE)
    callbacks = [*([MicroBatch(memory=memory)] if memory else []), *([GhostBatchNorm(group)] if group else [])]
    loader = DataLoader(training, count, shuffle=True, generator=torch.Generator().manual_seed(0))
    return Run(kind(), None, callbacks, loader=loader)


def _accuracy(setup: Setup, build: Build, steps: int) -> float:
    run = seeded(build)
    run.fit(setup, steps)
    images, labels = digits(_SIDE)[1].tensors
    with torch.no_grad():
        return float((run.module.cpu().eval()(images).argmax(1) == labels).float().mean())
