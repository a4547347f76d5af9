"""The memory of a rank with sharded weights, beside DDP's."""

import gc
import os
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection

import torch
from lightning.pytorch.strategies import DDPStrategy

from benchmarks import memory, models
from benchmarks.harness import Build, Child, Run, Setup, seeded
from benchmarks.page import Row, Section, mib
from benchmarks.timing import rank_environments
from slicewise import SlicedFSDPStrategy

_RANKS = 2
_STRATEGY, _DDP = "`SlicedFSDPStrategy`", "stock DDP"
_PATIENCE = timedelta(minutes=2)
_WIDTH, _SAMPLES = 1024, 32  # of the perceptron


def run(setup: Setup) -> Section:
    setup = replace(setup, threads=max(1, setup.threads // _RANKS))
    depth = setup.pick(32, 4)
    stock, sharded = (_peak(setup, way, depth) for way in (_DDP, _STRATEGY))
    rows = [
        Row(
            "peak memory of a rank, with AdamW",
            f"{_DDP}: {mib(stock)}",
            f"**{sharded / stock:.2f}x**: {mib(sharded)}",
            "at most 0.6x",
            sharded <= 0.6 * stock,
        ),
    ]
    method = f"""
        Two processes train a perceptron of {depth} layers of width {_WIDTH:,} under {_STRATEGY}, for three steps. The
        figure is the larger rank's, and counts everything from before the model is built.
    """
    return Section(rows, method)


def _measured(way: str, depth: int) -> Run:
    net, batch = models.perceptron(_SAMPLES, _WIDTH, depth)
    strategy = (DDPStrategy if way == _DDP else SlicedFSDPStrategy)(timeout=_PATIENCE)
    return Run(models.Supervised(net, models.ADAMW), batch, options={"strategy": strategy, "devices": _RANKS})


def _peak(setup: Setup, way: str, depth: int) -> int:
    builds = partial(_measured, way, depth), partial(_measured, way, 1)
    with ExitStack() as stack:
        ranks = [stack.enter_context(Child(setup, _grow, setup, *builds, place)) for place in rank_environments(_RANKS)]
        return max([rank.receive() for rank in ranks])


def _grow(connection: Connection, setup: Setup, build: Build, warm_up: Build, environment: dict[str, str]) -> None:
    """DDP makes its buckets, and FSDP drops the whole weights, before `fit` starts. So the gauge starts earlier."""
    os.environ.update(environment)
    memory.prepare(setup, warm_up)
    gc.collect()
    gauge = memory.ResidentSet()
    gauge.on_fit_start()
    seeded(build).fit(setup, 3)
    gauge.on_train_end()
    torch.distributed.barrier()
    connection.send(gauge.growth)
