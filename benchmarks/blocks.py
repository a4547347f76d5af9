"""Step time against activation memory: checkpointing, offloading, batch norm in slices, and slices of tokens."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import page
from benchmarks.deep_models import Deep, checkpoint_by_hand, llama, torchvision_resnet
from benchmarks.harness import Build, Run, Setup, call, seeded
from benchmarks.memory import Usage, measure, prepare
from benchmarks.models import Supervised
from benchmarks.page import Row, Section, duration, mib, table
from benchmarks.timing import Times, compare, race
from slicewise import ChunkedCrossEntropy, GhostBatchNorm, MicroBatch, SlicingError

_STOCK, _HAND = "stock", "every block by hand"
_ROUNDS, _GROUP = 2, 4
_TOLERANCE, _MARGIN = 1e-5, 10
_PICTURE = "img/activations-time.png"


@dataclass(frozen=True)
class Budget:
    """A share of the activation memory of a baseline, and the most times its time that a step may take in it."""

    share: float
    most: float | None = None
    of: str = _STOCK
    offload: bool = False
    ghost: bool = False

    @property
    def name(self) -> str:
        remedy = ", offloading" * self.offload + f", `GhostBatchNorm({_GROUP})`" * self.ghost
        return f"`MicroBatch` in {self.share:g}" + " of the memory by hand" * (self.of == _HAND) + remedy


@dataclass
class Measured:
    """The variants of one model that were not refused.

    Attributes:
        errors: The distance of each exact one's gradient from stock's.
        rounding: That of stock's own, with the samples in reverse order.
    """

    builds: dict[str, Build] = field(default_factory=dict)
    used: dict[str, Usage] = field(default_factory=dict)
    budgets: dict[str, int] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    rounding: float = 0

    def share(self, name: str, of: str = _STOCK) -> float:
        return self.used[name].activations / self.used[of].activations

    def is_sound(self, name: str) -> bool:
        is_exact = self.errors[name] <= max(_TOLERANCE, _MARGIN * self.rounding)
        return is_exact and self.used[name].peak <= self.budgets[name]


def run(setup: Setup) -> Section:
    count, side, length = setup.samples(24, 12), setup.pick(128, 96), setup.pick(1024, 512) * max(1, setup.scale // 4)
    resnet18 = partial(torchvision_resnet, 18, side=side)
    texts = [Budget(0.5, 1.25), Budget(1, 1, _HAND), Budget(0.5, 1.15, _HAND, offload=True)]
    curve = [Budget(0.7), Budget(0.35, 1.45), Budget(0.25), Budget(0.25, ghost=True)]
    cases = {
        "ResNet-18": (partial(resnet18, count), setup.pick(curve, [Budget(0.5, 1.45), Budget(0.5, ghost=True)])),
        "ResNet-50": (partial(torchvision_resnet, 50, count // 2, side), [Budget(0.15, 2.5, offload=True)]),
        "a Llama": (partial(llama, length, 256, setup.pick(6, 2), 3.5, 8192), texts[setup.pick(0, 2) :]),
    }
    rows, lines, results = [], [], {}
    with tempfile.TemporaryDirectory() as folder:
        directory = folder if setup.device == "cpu" else None
        for model, (make, budgets) in list(cases.items())[:: setup.pick(1, 2)]:
            measured = call(setup, _measure_all, setup, make, budgets, directory)
            times = compare(setup, measured.builds, _ROUNDS)
            rows += [_row(model, budget, measured, times) for budget in budgets if budget.most]
            lines += [_line(model, name, measured, times) for name in measured.builds]
            results[model] = measured, times
    few = count // 4
    rows.append(_many_times_the_batch(setup, resnet18, few, setup.pick(10, 2)))

    columns = "model", "training", "activation memory", "peak / cap", "step time", "gradient error"
    tables = [table(columns, lines)]
    if setup.device == "cpu" and not setup.quick:
        _plot(results)
        tables.append(f"![Step time against activation memory]({_PICTURE})")
    method = f"""
        torchvision's ResNets train on {count} and {count // 2} images of {side}x{side}, and a Llama of 6 layers and
        width 256 on one sequence of {length:,} tokens. By hand, each block is checkpointed and the Llama's loss is
        chunked. In float32 a ResNet's gradient depends on rounding, so stock's own error is shown, with the samples
        reversed. A target is met only within the cap, and within {_MARGIN} times that error or {_TOLERANCE:g}. The
        larger batch starts from {few} images, and its time is that of its second step alone.
    """
    return Section(rows, method, tables)


def _row(model: str, budget: Budget, measured: Measured, times: Times) -> Row:
    baseline = "its activation memory" if budget.of == _STOCK else "the memory of checkpointing by hand"
    benchmark = f"{model} in {budget.share:g} of {baseline}" + ", offloading" * budget.offload
    if budget.name not in measured.builds:
        return Row(benchmark, times.describe(budget.of), "refused", f"at most {budget.most:g}x", False)
    timed = times.row(benchmark, budget.name, budget.of, budget.most)
    return replace(timed, met=timed.met and measured.is_sound(budget.name))


def _line(model: str, name: str, measured: Measured, times: Times) -> list[str]:
    used, error = measured.used[name], measured.rounding if name == _STOCK else measured.errors.get(name)
    return [
        model,
        name,
        f"{mib(used.activations)} ({measured.share(name):.2f})",
        f"{used.peak / measured.budgets[name]:.1%}" if name in measured.budgets else "",
        f"{times.ratio(name, _STOCK):.2f}x",
        "another result" if error is None else f"{error:.0e}" if error else "0",
    ]


def _many_times_the_batch(setup: Setup, make: Callable[[int], Deep], count: int, times: int) -> Row:
    benchmark = f"step time of ResNet-18 at {times} times the batch, in the activation memory of one"
    large = partial(make, times * count)
    one, memory = call(setup, _memory_of_one, setup, partial(make, count), times)
    variants = {_STOCK: partial(_build, large), "ours": partial(_build, large, memory=memory)}
    with race(setup, variants, every_step=True) as started:
        started.run(1)
        timed = started.run(1)
    figure = f"**{timed.ratio('ours', _STOCK):.1f}x**: {duration(timed.median('ours'))}"
    return Row(benchmark, timed.describe(_STOCK), f"{figure}, under a cap of {mib(one.activations)} for activations")


def _memory_of_one(setup: Setup, make: Callable[[], Deep], times: int) -> tuple[Usage, int]:
    """What stock takes for a batch, and the budget that leaves a larger batch as much for its activations."""
    prepare(setup, partial(_build, make))
    run = seeded(partial(_build, make))
    used = measure(setup, run, steps=2)
    return used, used.peak + (times - 1) * run.batch[0].nbytes


def _plot(results: dict[str, tuple[Measured, Times]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (model, (measured, times)) in zip(figure.subplots(1, len(results)), results.items(), strict=True):
        exact = sorted((name for name in measured.budgets if name in measured.errors), key=measured.share)
        series = (
            ("stock Lightning", "#555555", "s", [_STOCK]),
            ("every block checkpointed by hand", "#d55e00", "^", [_HAND]),
            ("MicroBatch", "#0072b2", "o-", exact),
        )
        for label, colour, style, names in series:
            ratios = [times.ratio(name, _STOCK) for name in names]
            axes.plot([measured.share(name) for name in names], ratios, style, color=colour, label=label)
        axes.set(xlabel="Activation memory (share of stock's)", xlim=(0, 1.05), ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.set_title(model.removeprefix("a "), loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    figure.axes[0].set_ylabel("Step time (multiple of stock's)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(page.DOCS / _PICTURE, dpi=130)


def _build(make: Callable[[], Deep], how: str = "", **arguments: Any) -> Run:
    net, batch, blocks = make()
    callbacks: list[Any] = [MicroBatch(**arguments)] if arguments else []
    if how == "by hand":
        checkpoint_by_hand(blocks)
        callbacks += [] if batch[0].is_floating_point() else [ChunkedCrossEntropy()]
    callbacks += [GhostBatchNorm(_GROUP)] if how == "ghost" else []
    return Run(Supervised(net), tuple(part.flip(0) for part in batch) if how == "reversed" else batch, callbacks)


def _measure_all(setup: Setup, make: Callable[[], Deep], budgets: list[Budget], directory: str | None) -> Measured:
    prepare(setup, partial(_build, make))
    measured, expected = Measured(), _gradient(setup, partial(_build, make))

    def error(build: Build) -> float:
        return float((_gradient(setup, build) - expected).norm() / expected.norm())

    def add(name: str, build: Build, is_exact: bool = True) -> None:
        distance = error(build)  # this run also warms up the kernels
        measured.builds[name], measured.used[name] = build, measure(setup, seeded(build), steps=2)
        measured.errors |= {name: distance} if is_exact else {}

    measured.rounding = error(partial(_build, make, "reversed"))
    add(_STOCK, partial(_build, make))
    add(_HAND, partial(_build, make, "by hand"))
    for budget in budgets:
        stock, activations = measured.used[_STOCK], measured.used[budget.of].activations
        memory = measured.budgets[budget.name] = stock.held + stock.gradients + int(budget.share * activations)
        offloading = {"offload_dir": directory} if budget.offload else {"offload_activations": False}
        with suppress(SlicingError):
            add(
                budget.name,
                partial(_build, make, "ghost" * budget.ghost, memory=memory, **offloading),
                not budget.ghost,
            )
    return measured


def _gradient(setup: Setup, build: Build) -> Tensor:
    run = seeded(build)
    run.fit(setup, 1)
    return torch.cat([parameter.grad.flatten().cpu() for parameter in run.module.parameters()])
