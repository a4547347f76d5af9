"""The page of results. It is its own record: a topic's rows and section are replaced, and the others stay."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import fill

from benchmarks import TOPICS

DOCS = Path(__file__).parents[1] / "docs"
PATHS = {"cpu": DOCS / "benchmarks.md", "cuda": DOCS / "benchmarks-cuda.md"}

_COLUMNS = ("topic", "benchmark", "baseline", "measured", "target", "result")
_INTRODUCTION = """\
# Benchmarks

`make bench` measures everything here and writes this page. `make bench ARGS="tbptt ghost"` replaces those topics
alone. Each topic's section gives its workload and its hardware. These are a CPU's figures: `--device cuda` writes
[those of a GPU](benchmarks-cuda.md). [Missed targets](misses.md) explains the misses."""
_CUDA_INTRODUCTION = """\
# Benchmarks on a GPU

`make bench ARGS="--device cuda"` writes this page, by [the same method](benchmarks.md#method) as on a CPU. Batch sizes
that no target fixes grow with the card's memory."""
_METHOD = """\
## Method

- **Runs.** Every figure comes from `Trainer.fit`, through the public API. A hand-written loop is a LightningModule
  with manual optimization, so it pays for the same Trainer. Precision is float32 and the optimizer is plain SGD,
  unless a section says otherwise.
- **Time.** Each variant trains in a process of its own, and they take turns, one step each, in rotating order. A
  step is a whole turn of Lightning's loop, by the wall clock. A ratio is the median of the rounds' ratios, with its
  quartiles in brackets; the times beside it are medians. Targets are for steps of 100 ms or more, and a row says so
  if its steps were shorter. glibc has its default settings. Whether it trims the heap between steps then differs from
  one process to the next, and the page faults that follow can move a ratio by several percent either way.
- **First steps.** A ratio in bold leaves out the first step and those that slicewise may measure or check again (1, 2,
  3, 4, 8 and so on). The ratio "over the first N steps" beside it has them all. Where a baseline made fewer steps, its
  median stands in for the rest. Peak memory includes sizing, probes and checks.
- **Memory** is measured in separate runs, never by slicewise's own meter. On a CPU it is the growth of the resident
  set's high-water mark in a child process, after a run that warms up the libraries. glibc's mmap threshold is fixed
  at 64 KiB, as by `MALLOC_MMAP_THRESHOLD_=65536`, so that the resident set follows live tensors, and the libraries'
  pages are locked. On CUDA it is `max_memory_allocated`. *Growth* is what a run adds to its weights and its batch;
  *activation memory* is growth less one set of gradients; *peak* is everything."""


@dataclass(frozen=True)
class Row:
    """A line of the table. `met` is None for a figure that is only there for comparison."""

    benchmark: str
    baseline: str
    measured: str
    target: str = "none"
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
    old = path.read_text(encoding="utf-8") if path.exists() else ""
    rows = {name: re.findall(rf"^\| \[{name}\]\(#{name}\) \|.*$", old, re.M) for name in TOPICS}
    texts = {name: re.findall(rf"^## {name}\n.*?(?=\n+^## |\n*\Z)", old, re.M | re.S) for name in TOPICS}

    rows[topic] = [_line([f"[{topic}](#{topic})", *_cells(row)]) for row in section.rows]
    paragraphs = [f"## {topic}", _wrapped(section.method), *section.tables, _wrapped(footer)]
    texts[topic] = ["\n\n".join(paragraphs)]

    results = "\n".join([table(_COLUMNS, []), *(row for name in TOPICS for row in rows[name])])
    head = [_CUDA_INTRODUCTION, results] if path.name == PATHS["cuda"].name else [_INTRODUCTION, results, _METHOD]
    parts = [*head, *(text for name in TOPICS for text in texts[name])]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def embed(path: Path, topic: str, text: str) -> None:
    """Put a table on a page of the manual, between the topic's two comments."""
    mark = f"<!-- written by benchmarks/{topic}.py -->"
    before, _, after = path.read_text(encoding="utf-8").split(mark)
    path.write_text(f"{before}{mark}\n\n{text}\n\n{mark}{after}", encoding="utf-8")


def _cells(row: Row) -> list[str]:
    missed = row.verdict == "missed"
    return [row.benchmark, row.baseline, row.measured, row.target, "**missed**" if missed else row.verdict]


def _line(cells: Sequence[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def _wrapped(text: str) -> str:
    return fill(" ".join(text.split()), 120, break_long_words=False, break_on_hyphens=False)
