"""The history of a run's memory and its picture, and the picture of a dry run's options."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from slicewise.monitor.usage import Usage

_MOST_SAMPLES = 512
_FAR = 4  # a budget this many times the peak would flatten every curve


class Sample(NamedTuple):
    """The state after one batch. `budget` and `size` are NaN where there is none; `retries` is a running count."""

    batch: int
    usage: Usage
    budget: float
    size: float
    retries: int


class History:
    """Samples at even steps, which widen so that any run takes the same memory.

    Attributes:
        samples: The samples.
        stride: The batches from one to the next.
    """

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.stride = 1

    def add(self, sample: Sample) -> None:
        """Keep a sample."""
        self.samples.append(sample)
        if len(self.samples) >= _MOST_SAMPLES:
            self.samples, self.stride = self.samples[1::2], 2 * self.stride


def check_drawable(path: Path) -> None:
    """Fail now rather than at the end of training.

    Raises:
        ModuleNotFoundError: matplotlib is missing.
        ValueError: The path names no file that it can write.
    """
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ModuleNotFoundError("`plot` needs matplotlib. Install it with `pip install matplotlib`.") from error
    if path.is_dir() or path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f'`plot` must name a picture file, such as "memory.png" or "memory.svg", not "{path}".')


def draw(path: Path, samples: Sequence[Sample], title: str, on_host: bool, marks: Sequence[tuple[int, str]]) -> None:
    """Write the picture.

    Args:
        path: The file.
        samples: The history.
        title: The title.
        on_host: The samples are those of a whole process.
        marks: Batches to point out, each with its label.
    """
    sliced = any(sample.size > 0 or sample.retries for sample in samples)
    with _panels(path, heights=[2, 1][: 1 + sliced]) as panels:
        _draw_memory(panels[0], samples, on_host, marks)
        if sliced:
            _draw_slices(panels[1], samples)
        panels[0].set_title(title, loc="left")
        panels[-1].set_xlabel("training step (batches)")
        panels[-1].xaxis.get_major_locator().set_params(integer=True)


def draw_options(path: Path, options: Sequence[tuple[int, float, str]], stock: int | None) -> None:
    """Write the picture of time against memory. Each option is its bytes, its slowdown and its label."""
    scale, unit = _unit(max(stock or 0, *(memory for memory, _, _ in options)))
    with _panels(path, heights=[1]) as (panel,):
        panel.plot([memory / scale for memory, _, _ in options], [time for _, time, _ in options], color="#BBBBBB")
        for memory, slowdown, label in options:
            panel.plot(memory / scale, slowdown, "o", label=label.replace(", ", ",\n"))
        if stock:
            panel.plot(stock / scale, 1, "kx", label="stock Lightning")
        panel.set(xlabel=f"memory ({unit})", ylabel="time of a step (stock Lightning: 1)", xlim=(0, None))


@contextmanager
def _panels(path: Path, heights: list[int]) -> Iterator[Any]:
    """Panels above each other to draw in, which are then written to a file."""
    import matplotlib
    from matplotlib.figure import Figure  # unlike pyplot, it needs no display and has no global state

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}):
        figure = Figure(figsize=(9, 2.5 + 1.5 * len(heights)), layout="constrained")
        panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        yield panels
        for panel in panels:
            panel.set_ylim(0, panel.get_ylim()[1] * 1.05)
            panel.grid(alpha=0.25)
            panel.spines[["top", "right"]].set_visible(False)
            panel.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)


def _unit(most: float) -> tuple[int, str]:
    return (2**30, "GiB") if most >= 2**32 else (2**20, "MiB")


def _draw_memory(panel: Any, samples: Sequence[Sample], on_host: bool, marks: Sequence[tuple[int, str]]) -> None:
    top = max(max(sample.usage) for sample in samples)
    scale, unit = _unit(top)
    batches, dot = [sample.batch for sample in samples], "o" if len(samples) == 1 else None
    for name, colour, width in (("peak", "#D55E00", 1.5), ("reserved", "#56B4E9", 3), ("allocated", "#0072B2", 1.5)):
        levels = [getattr(sample.usage, name) / scale for sample in samples]
        panel.plot(batches, levels, color=colour, linewidth=width, marker=dot, label=name)
    budgets = [sample.budget / scale for sample in samples]
    if known := [budget for budget in budgets if math.isfinite(budget)]:
        if min(known) * scale <= _FAR * top:
            label = "budget, on top of\nthe rest of the process" if on_host else "budget"
            panel.plot(batches, budgets, "k--", linewidth=1.2, marker=dot, label=label)
        else:
            panel.plot([], [], "k--", linewidth=1.2, label=f"budget, off the\nscale: {known[-1]:,.0f} {unit}")
    for batch, label in marks:
        short = label if len(label) <= 40 else f"{label[:12]}…{label[-27:]}"
        panel.axvline(batch, color="#CC79A7", linestyle=":", label=short)
    panel.set_ylabel(f"memory ({unit})")


def _draw_slices(panel: Any, samples: Sequence[Sample]) -> None:
    batches, sizes = [sample.batch for sample in samples], [sample.size for sample in samples]
    panel.step(
        batches, sizes, where="mid", color="#009E73", marker="o" if len(sizes) == 1 else None, label="slice size"
    )
    before = [0, *(sample.retries for sample in samples)]
    retried = [sample for sample, count in zip(samples, before, strict=False) if sample.retries > count]
    heights = [sample.size if sample.size > 0 else 0 for sample in retried]
    label = f"retries ({samples[-1].retries})"
    panel.plot([sample.batch for sample in retried], heights, "x", color="#D55E00", clip_on=False, label=label)
    panel.yaxis.get_major_locator().set_params(integer=True)
    panel.set_ylabel("samples")
