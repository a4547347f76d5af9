"""The share of a 1,000-step run that goes to audits."""

from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import Callback

from benchmarks import models
from benchmarks.harness import Build, Setup, call, seeded
from benchmarks.page import Row, Section, duration, table
from benchmarks.timing import Times, is_audited, now

_RUN, _MEASURED = 1000, 72
_STAND_INS = {128: 64, 256: 16, 512: 64}  # audits beyond the measured steps, and a measured one of the same kind


def run(setup: Setup) -> Section:
    rows, lines = [], []
    audited = [step for step in range(_MEASURED) if is_audited(step)]
    for name, workload, count in (
        ("convolutional network", models.convnet, setup.samples(192, 4)),
        ("transformer", models.transformer, setup.samples(24, 4)),
    ):
        warm_up = partial(models.stock, workload, count // 4)
        times = call(setup, _step_times, setup, partial(models.sliced, workload, count, size=count // 4), warm_up)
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
        lines.append([name, *(f"{extra[index] / step:.1f}" for index in audited)])
    method = f"""
        The sliced runs of [microbatch](#microbatch). The share is summed from measured steps, not taken from a run of
        1,000: a run of {_MEASURED} steps gives what each audited step takes beyond the median of the others, and all
        that the first step adds counts as audit. Steps 128 and 512 are counted as step 64, and step 256, which has a
        wide audit, as step 16. The table gives the time that each audit adds, in steps.
    """
    return Section(rows, method, [table(["at step", *map(str, audited)], lines)])


class _Clock(Callback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self.marks.append(now(module.device))

    on_train_end = on_train_batch_start


def _step_times(setup: Setup, build: Build, warm_up: Build) -> np.ndarray:
    seeded(warm_up).fit(setup, 2)
    clock = _Clock()
    seeded(build).fit(setup, _MEASURED, clock)
    return np.diff(clock.marks)
