"""Whether the automatic size keeps to the budget, and how much of it goes unused."""

from collections.abc import Callable
from functools import partial

from benchmarks import models
from benchmarks.harness import Setup, call, seeded
from benchmarks.memory import measure, prepare, usage
from benchmarks.models import ADAMW, by_hand, sliced
from benchmarks.page import Row, Section, mib, table

# The workload, its batch, and the budget in MiB.
_CASES = (
    ("convolutional network", models.convnet, 1024, 64),
    ("transformer", models.transformer, 256, 128),
    ("perceptron", partial(models.perceptron, width=256), 8192, 64),
)


def run(setup: Setup) -> Section:
    lines, fill, ours, halving = [], [], [], []
    for name, workload, count, mebibytes in setup.pick(_CASES, [("convolutional network", models.convnet, 192, 24)]):
        scale = max(1, setup.scale // 8)  # on a GPU, the libraries' workspaces alone would fill these budgets
        count, budget = count * scale, mebibytes * scale * 2**20
        build = partial(sliced, workload, optimizer=ADAMW, memory=budget)
        used = usage(setup, partial(build, count), warm_up=partial(build, count // 4))
        size = used.slice_size or count
        most = call(setup, _largest_slice, setup, workload, count, budget, size)
        halved = count
        while halved > most:
            halved //= 2
        fill.append(used.peak / budget)
        ours.append(size / most)
        halving.append(halved / most)
        sizes = f"{size} ({ours[-1]:.0%})", f"{halved} ({halving[-1]:.0%})"
        lines.append([name, count, mib(budget), f"{mib(used.peak)} ({fill[-1]:.0%})", most, *sizes])
        print(f"  {name} in {mib(budget)}: peak {mib(used.peak)}, slices of {size} where {most} fit", flush=True)

    rows = [
        Row(
            f"peak memory, worst of {len(lines)} cases",
            "the budget",
            f"**{max(fill):.1%}** of it (least: {min(fill):.1%})",
            "never over",
            max(fill) <= 1,
        ),
        Row(
            f"share of the largest size that fits, worst of {len(lines)} cases",
            f"halving: {min(halving):.0%} (best: {max(halving):.0%})",
            f"**{min(ours):.1%}** (best: {max(ours):.1%})",
            "at least 85%",
            min(ours) >= 0.85,
        ),
    ]
    method = """
        `MicroBatch(memory=...)` trains for two steps with AdamW. The largest slice that fits is found by bisection, on
        the measured peak of a hand-written loop. Halving starts from the batch, and stops at the first size that fits.
    """
    columns = "model", "batch", "budget", "slicewise's peak", "largest size that fits", "slicewise", "halving"
    return Section(rows, method, [table(columns, lines)])


def largest(fits: Callable[[int], bool], guess: int) -> int:
    """The largest size that fits, or up to 0.5% less."""
    low, high = 0, guess
    while fits(high):
        low, high = high, high + high // 8 + 1
    while high - low > max(1, low // 200):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _largest_slice(setup: Setup, workload: models.Workload, count: int, budget: int, guess: int) -> int:
    def fits(size: int) -> bool:
        # Two slices of the second step hold all that any will. The rest of the batch only takes up room.
        run = partial(by_hand, workload, 2 * size, size, ADAMW)
        prepare(setup, run)
        return measure(setup, seeded(run), 2).peak + (count - 2 * size) * sample <= budget

    sample = sum(tensor.nbytes for tensor in workload(1)[1])
    return largest(fits, guess)
