"""What slicewise costs the host, on steps that are all Python and dispatch, as they are on a fast GPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import models
from benchmarks.deep_runs import Case, llama, resnet, rows
from benchmarks.harness import Run, Setup
from benchmarks.page import Row, Section, duration
from benchmarks.timing import compare, race
from slicewise import MicroBatch

_SAMPLES, _SLICES, _WIDTH = 16, 8, 16


def run(setup: Setup) -> Section:
    steps, depths, blocks = setup.pick(50, 6), setup.pick([3, 4, 6, 3], [1]), setup.pick(200, 4)
    text = partial(llama, layers=setup.pick(24, 1), width=_WIDTH, words=64, length=4)
    image = partial(resnet, side=8, embedding_size=4, hidden_sizes=[8] * len(depths), depths=depths)
    bulk = setup.pick(1, 0.001)
    found = [
        *rows(setup, Case("Llama", text, _SAMPLES, _SLICES), steps),
        *rows(setup, Case("ResNet-50", image, _SAMPLES, _SLICES, ghost=True), steps),
        _bulky(setup, "writing to a 256 MiB buffer", _with_bank, int(bulk * 2**28)),
        _bulky(setup, "50,000 words in the batch", _with_vocabulary, int(bulk * 50_000)),
        _bulky(setup, "10,000 string ids in the batch", _with_ids, int(bulk * 10_000)),
        _many_blocks(setup, blocks),
    ]
    method = f"""
        Steps that are all Python, as on a fast GPU: Hugging Face's Llama of 24 layers and its ResNet-50, at a toy
        width, on {_SAMPLES} samples with fused AdamW. A sliced batch has {_SLICES} slices. Bulky state is tried on
        one small layer, with a batch that fits.
    """
    return Section(found, method)


def _bulky(setup: Setup, what: str, build: Any, size: int) -> Row:
    times = compare(setup, {"stock": partial(build, size), "fits": partial(_fitting, build, size)}, rounds=12)
    stock, ours = times.median("stock"), times.median("fits")
    return Row(
        what,
        f"stock: {stock * 1000:.1f} ms",
        f"**{ours * 1000:.1f} ms**",
        "at most 2x + 5 ms",
        ours <= 2 * stock + 0.005,
    )


def _many_blocks(setup: Setup, blocks: int) -> Row:
    variants = {"stock": partial(_in_turn, blocks), "sliced": partial(_in_turn, blocks, _SAMPLES // 2)}
    with race(setup, variants, every_step=True) as started:
        times = started.run(5)
    step, first = times.median("stock"), times.total("sliced", 1)
    return Row(
        f"first sliced batch of {blocks} blocks",
        f"a stock step: {duration(step)}",
        f"**{first / step:.0f} steps**: {duration(first)}",
        "at most 30 steps",
        first <= 30 * step,
    )


class _FirstTwo(models.Supervised):
    def training_step(self, batch: Any) -> Tensor:
        return self.loss(*batch[:2])


class _Banked(models.Supervised):
    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        self.bank[: len(inputs)] = inputs
        return super().loss(inputs, targets)


class _InTurn(models.Supervised):
    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        for block in self.net:
            features = features + block(features)
        return F.cross_entropy(features, targets)


class _Vocabulary:
    def __init__(self, size: int) -> None:
        self.ids = {f"word{number}": number for number in range(size)}


def _batch(count: int = _SAMPLES) -> tuple[Tensor, Tensor]:
    return torch.randn(count, _WIDTH), torch.randint(_WIDTH, (count,))


def _with_bank(size: int) -> Run:
    module = _Banked(nn.Linear(_WIDTH, _WIDTH))
    module.register_buffer("bank", torch.zeros(size // (4 * _WIDTH), _WIDTH))
    return Run(module, _batch())


def _with_vocabulary(size: int) -> Run:
    return Run(_FirstTwo(nn.Linear(_WIDTH, _WIDTH)), (*_batch(), _Vocabulary(size)))


def _with_ids(size: int) -> Run:
    return Run(_FirstTwo(nn.Linear(_WIDTH, _WIDTH)), (*_batch(size), [f"id{number}" for number in range(size)]))


def _fitting(build: Any, size: int) -> Run:
    run = build(size)
    run.callbacks = [MicroBatch()]
    return run


def _in_turn(blocks: int, size: int | None = None) -> Run:
    net = nn.ModuleList(nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh()) for _ in range(blocks))
    return Run(_InTurn(net), _batch(), [MicroBatch(size)] if size else [])
