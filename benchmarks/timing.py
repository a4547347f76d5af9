"""Step times of Trainers that take turns, so that a change in the machine's speed meets all of them alike."""

import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from tqdm import tqdm

from benchmarks.harness import Build, Child, Setup, seeded
from benchmarks.page import Row, duration

_PAUSE = 0.02  # seconds for the last variant's threads to stop spinning
_ENDLESS = 10**6
_ALL_STEPS = "all steps"  # asks a variant for the time of each step so far


def is_checked(step: int) -> bool:
    """Whether slicewise measures or checks this step again, of the first 1,000."""
    return step & (step - 1) == 0 or step in (3, 210)


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@dataclass(frozen=True)
class Times:
    """Step times by variant.

    Attributes:
        rounds: The steady step of each round.
        runs: Every step from the first, with sizing and checks.
    """

    rounds: Mapping[str, np.ndarray]
    runs: Mapping[str, np.ndarray] = field(default_factory=dict)

    def median(self, name: str) -> float:
        return float(np.median(self.rounds[name]))

    def ratio(self, name: str, baseline: str) -> float:
        return float(np.median(self.rounds[name] / self.rounds[baseline]))

    def total(self, name: str, steps: int) -> float:
        """The time of the first steps. A variant without checks has made fewer, and its median stands in for those."""
        made = self.runs[name][:steps]
        return float(made.sum()) + (steps - len(made)) * self.median(name)

    def row(self, benchmark: str, name: str, baseline: str, most: float | None = None) -> Row:
        """The time of a variant as a multiple of its baseline's, which is to be at most `most`."""
        verdict = () if most is None else (f"at most {most:g}x", self.ratio(name, baseline) <= most)
        return Row(benchmark, self.describe(baseline), self._figure(name, baseline, ""), *verdict)

    def speed_up(self, benchmark: str, name: str, baseline: str, least: float | None = None) -> Row:
        """How many times faster a variant is than its baseline, which is to be at least `least`."""
        verdict = () if least is None else (f"at least {least:g}x", self.ratio(baseline, name) >= least)
        return Row(benchmark, self.describe(baseline), self._figure(baseline, name, " as fast"), *verdict)

    def describe(self, name: str) -> str:
        return f"{name}: {duration(self.median(name))}"

    def _figure(self, above: str, below: str, words: str) -> str:
        low, middle, high = np.quantile(self.rounds[above] / self.rounds[below], [0.25, 0.5, 0.75])
        steady = f"**{middle:.2f}x**{words} [{low:.2f}, {high:.2f}]"
        if not self.runs:
            return steady
        steps = max(len(self.runs[above]), len(self.runs[below]))
        return f"{steady}, {self.total(above, steps) / self.total(below, steps):.2f}x over {steps} steps"


class Race:
    """Variants that each wait in their training loop for a turn."""

    def __init__(self, teams: Mapping[str, list[Child]]) -> None:
        self._teams = teams

    def run(self, rounds: int, *names: str, lead: int = 0) -> Times:
        """Time some variants, or all. Each timed step follows `lead` others without a pause."""
        names = names or tuple(self._teams)
        times: dict[str, list[float]] = {name: [] for name in names}
        for index in tqdm(range(rounds), "  timing", unit="round", leave=False, disable=None):
            first = index % len(names)
            for name in names[first:] + names[:first]:
                time.sleep(_PAUSE)
                times[name].append(self._ask(name, lead))
        rounds = {name: np.array(values) for name, values in times.items()}
        return Times(rounds, {name: self._ask(name, _ALL_STEPS) for name in names})

    def _ask(self, name: str, request: int | str) -> Any:
        """A step takes as long as its slowest rank."""
        for child in self._teams[name]:
            child.send(request)
        return np.max([child.receive() for child in self._teams[name]], axis=0)


@contextmanager
def race(setup: Setup, variants: Mapping[str, Build], ranks: int = 1, every_step: bool = False) -> Iterator[Race]:
    """Start a Trainer for each variant, or one for each of its ranks. Time steady steps, or `every_step`."""
    with ExitStack() as stack:
        teams = {}
        for name, build in variants.items():
            places = rank_environments(ranks) if ranks > 1 else [{}]
            teams[name] = [
                stack.enter_context(Child(setup, _train, setup, build, place, every_step)) for place in places
            ]
            for child in teams[name]:
                child.receive()
        yield Race(teams)


def compare(setup: Setup, variants: Mapping[str, Build], rounds: int, ranks: int = 1, lead: int = 0) -> Times:
    with race(setup, variants, ranks) as started:
        return started.run(setup.pick(rounds, min(rounds, 2)), lead=lead)


def rank_environments(ranks: int) -> list[dict[str, str]]:
    """The variables that make processes meet on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    return [shared | {"WORLD_SIZE": str(ranks), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


class _Turns(Callback):
    """Holds the loop until it is given a turn, then lets it run until a step that counts has been timed."""

    def __init__(self, connection: Connection, checks: bool, every_step: bool = False) -> None:
        self._connection, self._checks, self._every_step = connection, checks, every_step
        self._start, self._lead = 0.0, 0
        self._steps: list[float] = []

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        elapsed, last = now(module.device) - self._start, trainer.global_step - 1
        if last >= 0:
            self._steps.append(elapsed)
        if last < 0:
            self._wait(None)
        elif self._lead:
            self._lead -= 1
        elif self._every_step or (last > 0 and not (self._checks and is_checked(last))):
            self._wait(elapsed)
        self._start = now(module.device)

    def _wait(self, result: float | None) -> None:
        self._connection.send(result)
        while (request := self._connection.recv()) == _ALL_STEPS:
            self._connection.send(self._steps)
        self._lead = request


def _train(connection: Connection, setup: Setup, build: Build, environment: dict[str, str], every_step: bool) -> None:
    os.environ.update(environment)
    run = seeded(build)
    checks = any(type(callback).__name__ in ("MicroBatch", "TruncatedBPTT") for callback in run.callbacks)
    run.fit(setup, _ENDLESS, _Turns(connection, checks, every_step))
