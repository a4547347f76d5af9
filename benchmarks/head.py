"""A language model's head alone: chunked cross-entropy beside full logits, torch's own operator and Liger's."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import Run, Setup, call
from benchmarks.memory import usage
from benchmarks.models import Supervised
from benchmarks.page import Row, Section, mib
from benchmarks.timing import compare
from slicewise import functional

TORCH = "torch's `F.linear_cross_entropy`"
HAS_TORCH = hasattr(F, "linear_cross_entropy")
TORCH_CHUNK = 512

_OURS = "`functional.linear_cross_entropy`"
_LIGER = "Liger's fused loss"
_LARGE = (16_384, 2048, 128_000)  # tokens, width and classes
_LARGE_CASE = "a head of 16,384 tokens, width 2,048 and 128,000 classes in bf16"
_LARGE_NEEDS = 32 * 2**30  # for all variants at once, as they take turns


def run(setup: Setup) -> Section:
    tokens, width, classes = shape = setup.pick((2304, 768, 30_522), (256, 64, 4096))
    functions = {"stock": _full_logits, _OURS: functional.linear_cross_entropy}
    if HAS_TORCH:
        functions[TORCH] = torch_chunked
    rows = []
    for share, least in ((0.15, 6), (1, 1)):
        variants = {name: partial(_build, function, share, *shape) for name, function in functions.items()}
        times = compare(setup, variants, rounds=2)
        memory = {
            name: usage(setup, variants[name], 1, partial(_build, function, share, 64, width, 1024)).activations
            for name, function in functions.items()
        }
        case = f"a head, {share:.0%} scored"
        part = memory[_OURS] / memory["stock"]
        verdict = ("at most an eighth", part <= 1 / 8) if share < 1 else ()
        rows += [
            times.speed_up(f"step time of {case}", _OURS, "stock", least),
            Row(
                f"activation memory of {case}",
                f"stock: {mib(memory['stock'])}",
                f"**{part:.3f}x**: {mib(memory[_OURS])}",
                *verdict,
            ),
        ]
        if HAS_TORCH:
            rows.append(times.speed_up(f"step time of {case}", _OURS, TORCH))
    rows += _large(setup, functions)
    method = f"""
        {_OURS} scores {tokens:,} tokens of width {width} against {classes:,} classes. torch's own operator is given
        chunks of {TORCH_CHUNK} rows, since by default it does not chunk.
    """
    return Section(rows, method)


def _large(setup: Setup, functions: dict[str, Callable[..., Tensor]]) -> list[Row]:
    """A head of the size that users have, which only a GPU can run."""
    speed, memory = f"step time of {_LARGE_CASE}", f"activation memory of {_LARGE_CASE}"
    if not setup.quick and (setup.device != "cuda" or call(setup, _card_memory) < _LARGE_NEEDS):
        return []
    if setup.device == "cuda" and find_spec("liger_kernel"):
        functions = functions | {_LIGER: _liger}
    shape = setup.pick(_LARGE, (64, 16, 4096))
    variants = {name: partial(_build_in_bf16, function, *shape) for name, function in functions.items()}
    times = compare(setup, variants, rounds=10)
    used = {name: usage(setup, build, 1).activations for name, build in variants.items()}
    rows = []
    for name in (name for name in variants if name != _OURS):
        part = used[_OURS] / max(used[name], 1)
        verdict = ("at most a tenth", part <= 1 / 10) if name == "stock" else ()
        rows += [
            times.speed_up(speed, _OURS, name, 1 if name == "stock" else None),
            Row(memory, f"{name}: {mib(used[name])}", f"**{part:.3f}x**: {mib(used[_OURS])}", *verdict),
        ]
    return rows


def _card_memory() -> int:
    return torch.cuda.mem_get_info()[1]


def _liger(features: Tensor, weight: Tensor, targets: Tensor, linear_bias: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(weight, features, targets, linear_bias)


def torch_chunked(features: Tensor, weight: Tensor, targets: Tensor, linear_bias: Tensor | None = None) -> Tensor:
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=TORCH_CHUNK, chunking_method=None)
    return F.linear_cross_entropy(features, weight, targets, linear_bias=linear_bias, options=options)


def _full_logits(features: Tensor, weight: Tensor, targets: Tensor, linear_bias: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(features, weight, linear_bias), targets)


class _Head(Supervised):
    def __init__(self, function: Callable[..., Tensor], tokens: int, width: int, classes: int) -> None:
        super().__init__(nn.Linear(width, classes))
        self.function, self.features = function, nn.Parameter(torch.randn(tokens, width))

    def training_step(self, targets: Tensor) -> Tensor:
        return self.function(self.features, self.net.weight, targets, linear_bias=self.net.bias)


def _build(function: Callable[..., Tensor], share: float, tokens: int, width: int, classes: int) -> Run:
    targets = torch.randint(classes, (tokens,))
    targets[torch.randperm(tokens)[round(share * tokens) :]] = -100
    return Run(_Head(function, tokens, width, classes), targets)


def _build_in_bf16(function: Callable[..., Tensor], tokens: int, width: int, classes: int) -> Run:
    run = _build(function, 1, tokens, width, classes)
    run.module.bfloat16()
    run.options["precision"] = "bf16-true"
    return run
