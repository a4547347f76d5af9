"""Hugging Face's Llama and ResNet-50 at any width, whole and in slices, timed from their first step."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import models
from benchmarks.harness import Build, Run, Setup
from benchmarks.page import Row, duration
from benchmarks.timing import race
from slicewise import GhostBatchNorm

_ADAMW = partial(torch.optim.AdamW, lr=1e-4, fused=True)
_HAND = "hand-written loop"


@dataclass(frozen=True)
class Case:
    """A model and its batch. With `ghost`, it is also timed in two ghost groups."""

    name: str
    workload: models.Workload
    samples: int
    slices: int
    ghost: bool = False
    precision: str = "32-true"


def rows(setup: Setup, case: Case, steps: int) -> list[Row]:
    """Its steady steps and its whole run."""
    workload, count, size = case.workload, case.samples, case.samples // case.slices
    builds = {
        "stock": partial(models.stock, workload, count),
        "fits": partial(models.sliced, workload, count),
        _HAND: partial(models.by_hand, workload, count, size),
        "sliced": partial(models.sliced, workload, count, size=size),
    }
    if case.ghost:
        builds["sliced"] = partial(_with_ghost_groups, builds["sliced"], size)  # as in the hand-written loop
        builds["ghost"] = partial(models.stock, workload, count, partial(GhostBatchNorm, count // 2))
    variants = {name: partial(_as_users_train, build, case.precision) for name, build in builds.items()}
    with race(setup, variants, every_step=True) as started:
        times = started.run(steps)
    ours, hand = times.total("sliced", steps), times.total(_HAND, steps)
    first = times.total("sliced", 1) / times.median(_HAND)
    found = [
        times.row(f"{case.name}, a batch that fits", "fits", "stock", 1.03),
        times.row(f"{case.name} in slices", "sliced", _HAND, 1.25),
        Row(
            f"{case.name} in slices, {steps} steps",
            f"{_HAND}: {duration(hand)}",
            f"**{ours / hand:.2f}x**",
            "at most 1.3x",
            ours <= 1.3 * hand,
        ),
        Row(
            f"{case.name} in slices, first batch", times.describe(_HAND), f"**{first:.1f}x**", "at most 4x", first <= 4
        ),
    ]
    if case.ghost:
        found.append(times.row(f"{case.name} in ghost groups", "ghost", "stock", 1.6))
    return found


def _as_users_train(build: Build, precision: str) -> Run:
    run = build()
    run.module.make_optimizer = _ADAMW
    return replace(run, options={"precision": precision})


class _Logits(nn.Module):
    """The class scores of a Hugging Face model; for a language model, those at the last position."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        logits = self.model(inputs).logits
        return logits[:, -1] if logits.ndim == 3 else logits


def llama(count: int, layers: int, width: int, words: int, length: int) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": max(2, width // 64)}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=words, num_hidden_layers=layers, use_cache=False, **sizes))
    return _Logits(model), (torch.randint(words, (count, length)), torch.randint(words, (count,)))


def resnet(count: int, side: int, **config: object) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    """ResNet-50, but for what `config` changes."""
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=5, **config))
    return _Logits(model), (torch.randn(count, 3, side, side), torch.randint(5, (count,)))


def _with_ghost_groups(build: Build, size: int) -> Run:
    run = build()
    run.callbacks = [*run.callbacks, GhostBatchNorm(size)]
    return run
