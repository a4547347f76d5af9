"""Every route beside a hand-written loop in the same memory, on networks that slicewise was not tuned to."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.harness import Child, Setup, call
from benchmarks.page import Row, Section, duration, mib, table
from benchmarks.routes.cases import CASES
from benchmarks.routes.jobs import HAND, OURS, STOCK, Job, peak, take_turns
from benchmarks.timing import is_checked, rank_environments

_FIRST, _LATER, _CHANGING, _TEN_TIMES, _TOLERANCE = 6, 1.1, 1.2, 11, 1e-4  # the targets
_BATCHES = {"small": 8, "large": 7, "compiled": 8, "changing": 200}


@dataclass(frozen=True)
class Result:
    """The CPU time of each batch by hand and under slicewise, a stock step's, and slicewise's last batch."""

    hand: np.ndarray
    ours: np.ndarray
    stock: float
    error: float
    route: str

    @property
    def first(self) -> float:
        return self.ours[0] / self.stock

    @property
    def later(self) -> float:
        steady = [step for step in range(len(self.ours)) if not is_checked(step)] or [-1]
        return float(np.median(self.ours[steady] / self.hand[steady]))

    @property
    def total(self) -> float:
        return self.ours.sum() / self.hand.sum()


# Each column of figures: its trial, its field of a `Result`, and its target.
_COLUMNS = {
    "first, small": ("small", "first", _FIRST),
    "first, large": ("large", "first", _FIRST),
    "later, small": ("small", "later", _LATER),
    "later, large": ("large", "later", _LATER),
    "later, compiled": ("compiled", "later", _LATER),
    "changing shapes": ("changing", "total", _CHANGING),
}


def run(setup: Setup) -> Section:
    setup = replace(setup, threads=1)
    with tempfile.TemporaryDirectory() as folder:
        results = {route: try_route(setup, route, folder) for route in list(CASES)[:: setup.pick(1, 6)]}
    rows = [_worst(column, results) for column in _COLUMNS]
    done = [result for own in results.values() for result in own.values()]
    error, runs = max(result.error for result in done), len(results) * len(_BATCHES)
    rows += [
        Row("runs that ended without an error", "", f"**{len(done)}** of {runs}", "all", len(done) == runs),
        Row("gradient error, worst", "stock", f"**{error:.0e}**", f"at most {_TOLERANCE:g}", error <= _TOLERANCE),
        _ten_times(setup, "slices", "depth"),
        _ten_times(setup, "checkpointing", "depth"),
        _ten_times(setup, "slices", "parameters"),
    ]
    method = f"""
        Each line is a job of [benchmarks/routes](../benchmarks/routes), with the loop that one would write for it.
        slicewise gets that loop's peak, by torch's profiler, as its `memory`, and chooses its route; only offloading is
        forced. Times are CPU time on one thread, so they leave out waiting. The *first* batch of a new process is in
        stock steps, and *later* ones are over the loop's. Large networks are set up by LightningCLI, and small ones by
        the Trainer. Compiled blocks use `aot_eager`, which shows the host's cost but not that of lost fusion. Changing
        shapes give the whole run over the loop's: {_BATCHES["changing"]} batches. Brackets hold the number of slices.
    """
    lines = [_line(route, own) for route, own in results.items()]
    return Section(rows, method, [table(["job", "route, large", *_COLUMNS], lines)])


def try_route(setup: Setup, route: str, folder: str, trials: tuple[str, ...] = tuple(_BATCHES)) -> dict[str, Result]:
    """The result of each trial that ended without an error."""
    case = CASES[route]
    small = _capped(setup, Job(route, case.small, folder=folder))
    large = _capped(setup, replace(small, size=case.large)) if "large" in trials and not setup.quick else small
    jobs = {
        "small": small,
        "large": replace(large, cli=True),
        "compiled": replace(small, compiled=True),
        "changing": replace(small, changing=True),
    }
    results = {}
    for trial in trials:
        name = f"  {route}, {trial}, in {mib(jobs[trial].memory)}"
        try:
            results[trial] = found = _compare(setup, jobs[trial], setup.pick(_BATCHES[trial], 2))
        except ChildProcessError as error:
            print(f"{name}: {str(error).splitlines()[-1]}", flush=True)
            continue
        times = f"stock {duration(found.stock)}, by hand {duration(np.median(found.hand))}, first {found.first:.1f}x"
        print(f"{name}: {found.route}; {times}, later {found.later:.2f}x, all {found.total:.2f}x", flush=True)
    return results


def _capped(setup: Setup, job: Job) -> Job:
    """The loop's peak is that of one process. A rank's buffers take one more copy of the weights."""
    case = CASES[job.route]
    buffers = sum(weight.nbytes for weight in case.network(job.size).parameters()) if case.ranks > 1 else 0
    return replace(job, ranks=case.ranks, memory=call(setup, peak, replace(job, way=HAND, ranks=1)) + buffers)


class _Team:
    """The ranks of a job. All get the same batch, so their gradient is that of one process."""

    def __init__(self, stack: ExitStack, setup: Setup, job: Job) -> None:
        places = rank_environments(job.ranks) if job.ranks > 1 else [{}]
        self._ranks = [stack.enter_context(Child(setup, take_turns, job, place)) for place in places]
        self.times: list[float] = []
        for rank in self._ranks:
            rank.receive()

    def step(self) -> None:
        self.times.append(max(self._ask(True)))

    def result(self) -> tuple[np.ndarray, str]:
        return self._ask(False)[0]

    def _ask(self, request: bool) -> list:
        for rank in self._ranks:
            rank.send(request)
        return [rank.receive() for rank in self._ranks]


def _compare(setup: Setup, job: Job, batches: int) -> Result:
    with ExitStack() as stack:
        hand, ours = (_Team(stack, setup, replace(job, way=way)) for way in (HAND, OURS))
        for _ in range(batches):
            hand.step()
            ours.step()
        plain = replace(job, way=STOCK, ranks=1, cli=False, compiled=False, start=len(ours.times) - 1)
        stock = _Team(stack, setup, plain)
        stock.step()
        (expected, _), (by_hand, _), (gradient, route) = stock.result(), hand.result(), ours.result()
        for _ in range(3):
            stock.step()
    if _distance(by_hand, expected) > _TOLERANCE:
        raise RuntimeError(f"The loop for {job.route} does not give stock's gradient, so it is no baseline.")
    step = float(np.median(stock.times[1:]))
    return Result(np.array(hand.times), np.array(ours.times), step, _distance(gradient, expected), route)


def _distance(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.nan_to_num(np.linalg.norm(found - expected) / np.linalg.norm(expected), nan=np.inf))


def _worst(column: str, results: dict[str, dict[str, Result]]) -> Row:
    trial, field, most = _COLUMNS[column]
    figures = {route: getattr(own[trial], field) for route, own in results.items() if trial in own}
    worst, met = max(figures, key=figures.get), sum(figure <= most for figure in figures.values())
    measured = f"**{figures[worst]:.2f}x** for {worst}; {met} of {len(results)} within the target"
    baseline = "a stock step" if field == "first" else "the loop"
    return Row(f"{column}, worst", baseline, measured, f"at most {most:g}x", met == len(results))


def _line(route: str, own: dict[str, Result]) -> list[str]:
    cells = [route, own["large"].route if "large" in own else ""]
    for trial, field, _ in _COLUMNS.values():
        cells.append(
            f"{getattr(own[trial], field):.{1 if field == 'first' else 2}f}x" if trial in own else "**failed**"
        )
    return cells


def _ten_times(setup: Setup, route: str, what: str) -> Row:
    size, factor, firsts = CASES[route].small, setup.pick(10, 2), []
    grown = {"depth": size.depth * factor} if what == "depth" else {"width": round(size.width * factor**0.5)}
    for own in (size, replace(size, **grown)):
        with ExitStack() as stack:
            team = _Team(stack, setup, _capped(setup, Job(route, own, OURS)))
            team.step()
        firsts += team.times
    ratio, target = firsts[1] / firsts[0], f"at most {_TEN_TIMES}x"
    name = f"first batch at ten times the {what}, {route}"
    return Row(name, f"small: {duration(firsts[0])}", f"**{ratio:.1f}x**", target, ratio <= _TEN_TIMES)
