"""The share of a 1,000-step run that goes to audits."""

from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import Callback

from benchmarks import models
from benchmarks.harness import Build, Setup, call, seeded
from benchmarks.page import Row, Section, duration, table
from benchmarks.timing import Times, now

_RUN, _MEASURED, _SLICES = 1000, 72, 4
# Audits beyond the measured steps, each with a measured one of the same kind.
_STAND_INS = {128: 64, 210: 64, 256: 16, 512: 64}


def run(setup: Setup) -> Section:
    rows, lines = [], []
    for name, workload, count in (
        ("convolutional network", models.convnet, setup.samples(192, 4)),
        ("transformer", models.transformer, setup.samples(24, 4)),
    ):
        warm_up = partial(models.stock, workload, count // _SLICES)
        build = partial(models.sliced, workload, count, size=count // _SLICES)
        times, calls = call(setup, _steps, setup, build, warm_up)
        audited = np.flatnonzero(calls > _SLICES)
        plain = np.delete(times, audited)
        step = float(np.median(plain))
        extra = np.maximum(times - step, 0)
        cost = float(extra[[*audited, *_STAND_INS.values()]].sum())
        share = cost / (_RUN * step + cost)
        rows.append(
            Row(
                f"audits' share of a 1,000-step run, {name}",
                Times({"a step without one": plain}).describe("a step without one"),
                f"**{share:.2%}**: {duration(cost)}",
                "under 2%",
                share < 0.02,
            )
        )
        lines.append([name, ", ".join(f"{index}: {extra[index] / step:.1f}" for index in audited)])
    method = f"""
        The sliced runs of [microbatch](#microbatch). The share is summed from measured steps, not taken from a run of
        1,000: a run of {_MEASURED} steps gives what each audited step takes beyond the median of the others, and all
        that the first step adds counts as audit. Steps 128, 210 and 512 are counted as step 64, and step 256, which
        has a wide audit, as step 16. A step counts as audited if it calls the network more often than it has
        slices.
    """
    return Section(rows, method, [table(["model", "audited step: the time that it adds, in steps"], lines)])


class _Clock(Callback):
    """Notes the time, and the calls of the network so far, between steps."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []
        self._calls = 0

    def count(self, *_: Any) -> None:
        self._calls += 1

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self.marks.append((now(module.device), self._calls))

    on_train_end = on_train_batch_start


def _steps(setup: Setup, build: Build, warm_up: Build) -> np.ndarray:
    """The time of each step, and its calls of the network."""
    seeded(warm_up).fit(setup, 2)
    run, clock = seeded(build), _Clock()
    run.module.net.register_forward_pre_hook(clock.count)
    run.fit(setup, _MEASURED, clock)
    return np.diff(clock.marks, axis=0).T
