"""The page of results. A run replaces its topic's section. What comes before the topics is written by hand."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import fill

from benchmarks import TOPICS

DOCS = Path(__file__).parents[1] / "docs"
PATHS = {"cpu": DOCS / "benchmarks.md", "cuda": DOCS / "benchmarks-cuda.md"}

_COLUMNS = ("benchmark", "baseline", "measured", "target")
_CUDA_INTRODUCTION = """\
# Benchmarks on a GPU

`make bench ARGS="--device cuda"` writes this page, by [the same method](benchmarks.md#method) as on a CPU. Batch sizes
that no target fixes grow with the card's memory."""


@dataclass(frozen=True)
class Row:
    """A line of a topic's table. `met` is None for a figure that is only there for comparison."""

    benchmark: str
    baseline: str
    measured: str
    target: str = ""
    met: bool | None = None

    @property
    def verdict(self) -> str:
        return "reported" if self.met is None else "met" if self.met else "missed"


@dataclass(frozen=True)
class Section:
    """What a topic found: its rows, a paragraph on how, and any tables or pictures of its own."""

    rows: list[Row]
    method: str
    tables: list[str] = field(default_factory=list)


def mib(size: float) -> str:
    return f"{size / 2**20:,.{0 if size >= 100 * 2**20 else 1}f} MiB"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(_line, [columns, ["---"] * len(columns), *rows]))


def update(path: Path, topic: str, section: Section, footer: str) -> None:
    """Put a topic's results on the page, in place of its earlier ones."""
    old = path.read_text(encoding="utf-8") if path.exists() else _CUDA_INTRODUCTION
    introduction, *found = re.split(rf"^## ({'|'.join(TOPICS)})\n", old, flags=re.M)
    texts = dict(zip(found[::2], found[1::2], strict=True))
    results = table(_COLUMNS, map(_cells, section.rows))
    texts[topic] = "\n\n".join([_wrapped(section.method), results, *section.tables, _wrapped(footer)])
    parts = [introduction.strip(), *(f"## {name}\n\n{texts[name].strip()}" for name in TOPICS if name in texts)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _cells(row: Row) -> list[str]:
    verdict = {"reported": "", "met": ": met", "missed": ": **missed**"}[row.verdict]
    return [row.benchmark, row.baseline, row.measured, row.target + verdict]


def _line(cells: Sequence[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def _wrapped(text: str) -> str:
    return fill(" ".join(text.split()), 120, break_long_words=False, break_on_hyphens=False)
