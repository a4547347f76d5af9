"""The memory of `TruncatedBPTT` beside that of stock backpropagation through time."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import page
from benchmarks.harness import Run, Setup
from benchmarks.memory import usage
from benchmarks.models import Supervised
from benchmarks.page import Row, Section, mib
from slicewise import TruncatedBPTT

_WIDTH, _SYMBOLS, _WINDOW = 256, 96, 64
_LENGTHS = (256, 1024, 2560)
_PICTURE = "img/tbptt-memory.png"


def run(setup: Setup) -> Section:
    count = setup.pick(32 * max(1, setup.scale // 8), 2)  # stock must hold ten times the length
    lengths = setup.pick(_LENGTHS, (128, 1280))
    short = lengths[0]
    build = partial(_build, count)
    memory = {
        way: [
            usage(setup, partial(build, way, length), 1, partial(build, way, short)).activations for length in lengths
        ]
        for way in ("stock", "truncated", "full")
    }

    rows = []
    state = 2 * count * _WIDTH * 4  # bytes of an LSTM's h and c
    for way, label, stored in (("truncated", "truncated", 0), ("full", '`gradient="full"`', state)):
        one, ten = (memory[way][at] - stored * (lengths[at] // _WINDOW - 1) for at in (0, -1))
        aside = f", and {mib(memory[way][-1] - ten)} of stored states" if stored else ""
        name, figure = f"activation memory at ten times the length, {label}", f"**{ten / one:.2f}x**{aside}"
        rows.append(Row(name, f"{short} steps: {mib(one)}", figure, "within 10%", ten <= 1.1 * one))
    plotted = setup.device == "cpu" and not setup.quick
    if plotted:
        _plot(lengths, memory, count)
    method = f"An LSTM of width {_WIDTH} predicts each next symbol of {count} sequences, in windows of {_WINDOW} steps."
    picture = [f"![Measured memory against sequence length]({_PICTURE})"] * plotted
    return Section(rows, method, picture)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_SYMBOLS, _WIDTH)
        self.lstm = nn.LSTM(_WIDTH, _WIDTH, batch_first=True)
        self.out = nn.Linear(_WIDTH, _SYMBOLS)

    def forward(self, symbols: Tensor) -> Tensor:
        return self.out(self.lstm(self.embedding(symbols))[0]).flatten(0, 1)


class _NextSymbol(Supervised):
    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.net(inputs), targets.flatten())


def _build(count: int, way: str, length: int) -> Run:
    module = _NextSymbol(_Recurrent())
    batch = tuple(torch.randint(_SYMBOLS, (count, length)) for _ in range(2))
    return Run(module, batch, [TruncatedBPTT(_WINDOW, gradient=way)] if way in ("truncated", "full") else [])


def _plot(lengths: tuple[int, ...], memory: dict[str, list[int]], count: int) -> None:
    from matplotlib.figure import Figure

    styles = {
        "stock": ("stock Lightning", "#555555", "s-"),
        "full": (f'TruncatedBPTT({_WINDOW}, gradient="full")', "#d55e00", "^-"),
        "truncated": (f"TruncatedBPTT({_WINDOW})", "#0072b2", "o--"),
    }
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for way, (label, colour, style) in styles.items():
        sizes = [size / 2**20 for size in memory[way]]
        axes.plot(lengths, sizes, style, color=colour, label=label, markersize=5)
        offset = {"stock": (7, -3), "full": (7, 9), "truncated": (7, -3)}[way]
        end = lengths[-1], sizes[-1]
        axes.annotate(mib(memory[way][-1]), end, offset, textcoords="offset points", color=colour)
    axes.set(xlabel="Sequence length (steps)", ylabel="Activation memory (MiB)", xticks=lengths)
    axes.set(xlim=(0, 1.15 * lengths[-1]), ylim=(0, None))
    axes.set_title(f"Measured memory of an LSTM of width {_WIDTH}, on {count} sequences", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    path = page.DOCS / _PICTURE
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
