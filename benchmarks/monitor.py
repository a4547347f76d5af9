"""What `MemoryMonitor` adds to a step."""

import tempfile
from dataclasses import replace
from functools import partial

from lightning.pytorch.loggers import CSVLogger

from benchmarks import models
from benchmarks.harness import Build, Run, Setup
from benchmarks.page import Section
from benchmarks.timing import compare
from slicewise import MemoryMonitor

_ROUNDS = 50


def run(setup: Setup) -> Section:
    rows, count = [], setup.samples(24, 4)
    for name, build in (
        ("stock", partial(models.stock, models.transformer, count)),
        ("`MicroBatch`", partial(models.sliced, models.transformer, count, size=count // 4)),
    ):
        with tempfile.TemporaryDirectory() as folder:
            variants = {name: partial(_logged, build, folder, False), "watched": partial(_logged, build, folder, True)}
            times = compare(setup, variants, _ROUNDS)
        row = times.row(f"step time with `MemoryMonitor` added to {name}", "watched", name)
        total = times.rounds["watched"].sum() / times.rounds[name].sum()
        met = max(total, times.ratio("watched", name)) < 1.02
        rows.append(
            replace(
                row, measured=f"{row.measured}; {total:.3f}x in the sum of the rounds", target="under 1.02x", met=met
            )
        )
    method = f"""
        The transformer of [microbatch](#microbatch) trains on {count} samples for {_ROUNDS} rounds, with a `CSVLogger`
        at Lightning's default interval. A median would hide work that the monitor does only now and then, so the
        total time of the timed steps must meet the target too.
    """
    return Section(rows, method)


def _logged(build: Build, folder: str, watched: bool) -> Run:
    run = build()
    callbacks = [*run.callbacks, MemoryMonitor()] if watched else run.callbacks
    return replace(run, callbacks=callbacks, options={"logger": CSVLogger(folder, version=int(watched))})
