"""`TruncatedBPTT` beside a hand-written truncated loop and stock backpropagation through time."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import page
from benchmarks.harness import Run, Setup
from benchmarks.memory import usage
from benchmarks.models import Supervised
from benchmarks.page import Row, Section, mib, table
from benchmarks.timing import race
from slicewise import TruncatedBPTT

_WIDTH, _SYMBOLS, _WINDOW = 256, 96, 64
_LENGTHS = (256, 512, 1280, 2560)
_PICTURE = "img/tbptt-memory.png"
_HAND = "hand-written truncated loop"


def run(setup: Setup) -> Section:
    count = setup.pick(32 * max(1, setup.scale // 8), 2)  # stock must hold ten times the length
    lengths = setup.pick(_LENGTHS, (128, 1280))
    short, long = lengths[0], lengths[-1]
    build = partial(_build, count)

    variants = {way: partial(build, way, short) for way in ("stock", _HAND, "truncated", "full")}
    variants |= {f"long {way}": partial(build, way, long) for way in ("truncated", "full")}
    with race(setup, variants) as started:
        times = started.run(setup.pick(20, 1), "stock", _HAND, "truncated", "full")
        longer = {way: started.run(setup.pick(3, 1), way, f"long {way}") for way in ("truncated", "full")}
    memory = {
        way: [usage(setup, partial(build, way, length), 1, variants[way]).activations for length in lengths]
        for way in ("stock", "truncated", "full")
    }

    rows = [
        times.row("step time, truncated", "truncated", _HAND, 1.05),
        times.row('step time, `gradient="full"`', "full", "stock", 1.5),
    ]
    state = 2 * count * _WIDTH * 4  # bytes of an LSTM's h and c
    for way, label, stored in (("truncated", "truncated", 0), ("full", '`gradient="full"`', state)):
        one, ten = (memory[way][at] - stored * (lengths[at] // _WINDOW - 1) for at in (0, -1))
        aside = f", and {mib(memory[way][-1] - ten)} of stored states" if stored else ""
        rows += [
            Row(
                f"activation memory at ten times the length, {label}",
                f"{short} steps: {mib(one)}",
                f"**{ten / one:.2f}x**: {mib(ten)}{aside}",
                "within 10%",
                ten <= 1.1 * one,
            ),
            longer[way].row(f"step time at ten times the length, {label}", f"long {way}", way, 10.5),
        ]
    plotted = setup.device == "cpu" and not setup.quick
    if plotted:
        _plot(lengths, memory, count)
    method = f"""
        An LSTM of width {_WIDTH} predicts each next symbol of {count} sequences, in windows of {_WINDOW} steps, with
        one update a batch. Sequences have {short} steps, or {long:,} at ten times the length. The table
        gives the activation memory of one step, with its check and the stored states.
    """
    lines = [[way, *map(mib, sizes)] for way, sizes in memory.items()]
    picture = [f"![Measured memory against sequence length]({_PICTURE})"] * plotted
    return Section(rows, method, [table(["length", *(f"{length:,}" for length in lengths)], lines), *picture])


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_SYMBOLS, _WIDTH)
        self.lstm = nn.LSTM(_WIDTH, _WIDTH, batch_first=True)
        self.out = nn.Linear(_WIDTH, _SYMBOLS)

    def forward(self, symbols: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        features, state = self.lstm(self.embedding(symbols), state)
        return self.out(features).flatten(0, 1), state


class _NextSymbol(Supervised):
    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.net(inputs)[0], targets.flatten())


class _Truncating(Supervised):
    def __init__(self, net: nn.Module) -> None:
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch: Any) -> None:
        optimizer, state, total = self.optimizers(), None, 0.0
        optimizer.zero_grad()
        for inputs, targets in zip(*(tensor.split(_WINDOW, 1) for tensor in batch), strict=True):
            scores, state = self.net(inputs, state)
            loss = F.cross_entropy(scores, targets.flatten()) * (targets.numel() / batch[1].numel())
            self.manual_backward(loss)
            state, total = tuple(part.detach() for part in state), total + loss.detach()
        optimizer.step()
        self.log("loss", total)


def _build(count: int, way: str, length: int) -> Run:
    module = (_Truncating if way == _HAND else _NextSymbol)(_Recurrent())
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
