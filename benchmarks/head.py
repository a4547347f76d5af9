"""A language model's head alone: chunked cross-entropy beside full logits and torch's own operator."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import Run, Setup
from benchmarks.memory import usage
from benchmarks.models import Supervised
from benchmarks.page import Row, Section, duration, mib, table
from benchmarks.timing import compare
from slicewise import functional

TORCH = "torch's `F.linear_cross_entropy`"
HAS_TORCH = hasattr(F, "linear_cross_entropy")
TORCH_CHUNK = 512

_OURS = "`functional.linear_cross_entropy`"


def run(setup: Setup) -> Section:
    tokens, width, classes = shape = setup.pick((2304, 768, 30_522), (256, 64, 4096))
    functions = {"stock": _full_logits, _OURS: functional.linear_cross_entropy}
    if HAS_TORCH:
        functions[TORCH] = torch_chunked
    rows, lines = [], []
    for share, least in ((0.15, 6), (1, 1)):
        variants = {name: partial(_build, function, share, *shape) for name, function in functions.items()}
        times = compare(setup, variants, rounds=3)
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
        lines += [[f"{share:.0%}", name, duration(times.median(name)), mib(memory[name])] for name in functions]
    method = f"""
        {tokens:,} tokens of width {width} are scored against {classes:,} classes. A step computes the gradients of
        the features, the weight and the bias, and updates them. Memory is that beyond weights and gradients.
    """
    if HAS_TORCH:
        method += f"torch's operator is given chunks of {TORCH_CHUNK} rows, "
        method += "since without `options` it does not chunk at all."
    return Section(rows, method, [table(["scored", "loss", "step time", "activation memory"], lines)])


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
