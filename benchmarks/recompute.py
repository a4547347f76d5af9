"""The recompute route beside a hand-written gradient cache and sentence-transformers' own."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import Run, Setup
from benchmarks.models import Encoder, Supervised
from benchmarks.page import Section
from benchmarks.timing import compare
from slicewise import MicroBatch

_LENGTH, _SCALE = 16, 20.0
_HAND, _LIBRARY = "hand-written gradient cache", "sentence-transformers' `CachedMultipleNegativesRankingLoss`"


def run(setup: Setup) -> Section:
    count = setup.samples(64, 8)
    builds = {_HAND: _by_hand, "slicewise": _sliced}
    if find_spec("sentence_transformers"):
        builds[_LIBRARY] = _library
    times = compare(setup, {name: partial(build, count, count // 4) for name, build in builds.items()}, rounds=18)
    rows = [times.row("step time of InfoNCE by recompute", "slicewise", _HAND, 1)]
    if _LIBRARY in builds:
        rows.append(times.row("step time of InfoNCE by recompute", "slicewise", _LIBRARY))
    method = f"""
        A transformer of two layers and width 256, with dropout, embeds {count} pairs of {_LENGTH} tokens for InfoNCE,
        in four slices a side. `MicroBatch(size={count // 4})` finds the route by itself. All variants train the same
        encoder on the same loss, and replay its dropout masks.
    """
    return Section(rows, method)


def _infonce(queries: Tensor, keys: Tensor) -> Tensor:
    scores = F.normalize(queries) @ F.normalize(keys).T * _SCALE
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


class _Contrastive(Supervised):
    def loss(self, queries: Tensor, keys: Tensor) -> Tensor:
        return _infonce(self.net(queries), self.net(keys))


class _GradientCache(Supervised):
    def __init__(self, net: nn.Module, size: int) -> None:
        super().__init__(net)
        self.size, self.automatic_optimization = size, False

    def training_step(self, batch: Any) -> None:
        optimizer, generator = self.optimizers(), torch.cuda if self.on_gpu else torch
        optimizer.zero_grad()
        slices, states, embedded = [part for side in batch for part in side.split(self.size)], [], []
        with torch.no_grad():
            for part in slices:
                states.append(generator.get_rng_state())
                embedded.append(self.net(part))
        cache = torch.cat(embedded).requires_grad_()
        loss = _infonce(*cache.chunk(2))
        loss.backward()
        for part, state, gradient in zip(slices, states, cache.grad.split(self.size), strict=True):
            generator.set_rng_state(state)
            self.net(part).backward(gradient)
        optimizer.step()
        self.log("loss", loss.detach())


class _SentenceEncoder(Encoder):
    def forward(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"sentence_embedding": super().forward(features["input_ids"])}


class _LibraryLoss(Supervised):
    def loss(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.net([{"input_ids": queries}, {"input_ids": keys}], None)


def _pairs(count: int) -> tuple[Tensor, ...]:
    return tuple(torch.randint(1000, (count, _LENGTH)) for _ in range(2))


def _sliced(count: int, size: int) -> Run:
    return Run(_Contrastive(Encoder(128)), _pairs(count), [MicroBatch(size)])


def _by_hand(count: int, size: int) -> Run:
    return Run(_GradientCache(Encoder(128), size), _pairs(count))


def _library(count: int, size: int) -> Run:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    model = SentenceTransformer(modules=[_SentenceEncoder(128)], device="cpu").train()
    loss = CachedMultipleNegativesRankingLoss(model, scale=_SCALE, mini_batch_size=size)
    return Run(_LibraryLoss(loss), _pairs(count))
