"""What `DryRun` predicts on some recipes, beside real runs."""

import importlib.util
import io
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

from benchmarks.harness import Setup, call, seeded
from benchmarks.memory import prepare
from benchmarks.page import Row, Section, mib, table
from benchmarks.recipes import RECIPES, Recipe, build_run, samples_of, train
from slicewise import DryRun, MicroBatch

_CHOSEN = ("Llama", "CLIP", "SimCLR")  # one for each route; a recipe takes minutes
_MEMORY, _SLOWDOWN = 0.10, 0.25
_COLUMNS = "recipe", "row", "memory", "real peak", "of tensors", "slowdown", "real slowdown"


@dataclass(frozen=True)
class Pair:
    """A row of a dry run's table, and the same figures of a real run."""

    row: str
    memory: int
    peak: int
    tensors: int | None
    slowdown: float
    real_slowdown: float


def run(setup: Setup) -> Section:
    chosen = [r for r in RECIPES if any(word in r.name for word in _CHOSEN) and importlib.util.find_spec(r.library)]
    lines, memory, slowdown, waits = [], [], [], []
    for recipe in setup.pick(chosen, [replace(first, count=8) for first in chosen[:1]]):
        pairs, wait = call(setup, compare, setup, recipe)
        for pair in pairs:
            times = f"{pair.slowdown:.2f}x", f"{pair.real_slowdown:.2f}x"
            tensors = mib(pair.tensors) if pair.tensors else ""
            lines.append([recipe.name, pair.row, mib(pair.memory), mib(pair.peak), tensors, *times])
        memory += [abs(pair.memory / pair.peak - 1) for pair in pairs]
        slowdown += [abs(pair.slowdown / pair.real_slowdown - 1) for pair in pairs[1:]]
        waits.append(wait)
    method = """
        Some [recipes](#recipes) get a dry run with an `offload_dir`. They then train as stock, and under the `memory`
        of the table's middle row and of its last. The real peak is the process's, and is what the target is held
        against; that of tensors is the report's. The real slowdown is that of a whole step, with its update, by the
        quicker of the last two steps of each run.
    """
    if not lines:
        return Section([], f"{method} Skipped, because their libraries are not installed.")
    wait = Row("time of a dry run", "a stock step", f"**{min(waits):.0f}x** to {max(waits):.0f}x")
    rows = [_row("predicted memory", memory, _MEMORY), _row("predicted slowdown", slowdown, _SLOWDOWN), wait]
    return Section(rows, method, [table(_COLUMNS, lines)])


def compare(setup: Setup, recipe: Recipe) -> tuple[list[Pair], float]:
    """The pairs of a recipe, the first of which is stock's, and the dry run's time in stock steps."""
    build = partial(build_run, recipe, samples_of(setup, recipe))
    with tempfile.TemporaryDirectory() as folder:
        micro_batch, dry_run = partial(MicroBatch, multiple_of=recipe.multiple_of, offload_dir=folder), DryRun()
        prepare(setup, partial(build, []))
        start = perf_counter()
        with redirect_stdout(io.StringIO()):
            seeded(partial(build, [micro_batch(), dry_run])).fit(setup, 1)
        wait, options = perf_counter() - start, dry_run.result.options
        stock = train(setup, recipe, None)
        step = min(stock.seconds[-2:])
        pairs = [Pair("stock", dry_run.result.stock, stock.peak, None, 1, 1)]
        for option in dict.fromkeys([options[len(options) // 2], options[-1]]):
            real = train(setup, recipe, callback := micro_batch(memory=option.memory))
            slowdowns = option.slowdown, min(real.seconds[-2:]) / step
            pairs.append(Pair(option.how, option.memory, real.peak, callback.report.peak, *slowdowns))
    return pairs, wait / step


def _row(benchmark: str, errors: list[float], most: float) -> Row:
    within = sum(error <= most for error in errors)
    measured = f"**{within}** of {len(errors)} within {most:.0%}; the worst is off by {max(errors):.0%}"
    return Row(benchmark, "a real run", measured, "all", within == len(errors))
