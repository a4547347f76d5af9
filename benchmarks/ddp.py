"""Two ranks, sliced, beside a hand-written `no_sync` loop."""

import os
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from benchmarks import models
from benchmarks.harness import Build, Child, Run, Setup, seeded
from benchmarks.page import Row, Section
from benchmarks.timing import compare, rank_environments
from slicewise import SlicedDDPStrategy

_RANKS = 2
_HAND, _CALLBACK, _STRATEGY = "hand-written `no_sync` loop", "`MicroBatch` under `ddp`", "`SlicedDDPStrategy`"
_STOCK, _FITS = "stock `ddp`", "a batch that fits"
_SLICE_COUNTS = (2, 8)


def run(setup: Setup) -> Section:
    setup = replace(setup, threads=max(1, setup.threads // _RANKS))
    count = setup.pick(16 * setup.threads, 4)
    variants = {way: partial(_build, way, count, 4) for way in (_HAND, _CALLBACK, _STRATEGY)}
    times = compare(setup, variants, rounds=18, ranks=_RANKS)
    by_hand = _reduced(setup, partial(_build, _HAND, 8, 2))
    whole = compare(setup, {way: partial(_build_whole, way, count) for way in (_STOCK, _FITS)}, rounds=18, ranks=_RANKS)
    rows = [whole.row(f"step time on two ranks of {_FITS}, {_CALLBACK}", _FITS, _STOCK)]
    for way in (_CALLBACK, _STRATEGY):
        sizes = [_reduced(setup, partial(_build, way, 8, slices)) for slices in _SLICE_COUNTS]
        rows += [
            times.row(f"step time on two ranks, {way}", way, _HAND, 1.1),
            Row(
                f"bytes reduced in an update, {way}",
                f"{_HAND}: {by_hand:,}",
                "; ".join(f"**{size:,}** in {n} slices" for size, n in zip(sizes, _SLICE_COUNTS, strict=True)),
                "no growth with the slice count",
                sizes[-1] <= sizes[0],
            ),
        ]
    method = f"""
        Two CPU processes share torch's threads and talk over gloo on loopback. Each trains
        the transformer of [microbatch](#microbatch) on {count} samples, in four slices; a step takes as long as its
        slower rank. Bytes are those that one rank passes to `all_reduce` in an update, DDP's buckets included. Across
        a real network the loop and stock would gain more, since their all-reduce overlaps the last backward and
        slicewise's does not.
    """
    return Section(rows, method)


def _build(way: str, count: int, slices: int) -> Run:
    run = (models.by_hand if way == _HAND else models.sliced)(models.transformer, count, size=count // slices)
    return _on_ranks(run, way)


def _build_whole(way: str, count: int) -> Run:
    return _on_ranks((models.stock if way == _STOCK else models.sliced)(models.transformer, count), way)


def _on_ranks(run: Run, way: str) -> Run:
    strategy = (SlicedDDPStrategy if way == _STRATEGY else DDPStrategy)(timeout=timedelta(minutes=2))
    return replace(run, options={"strategy": strategy, "devices": _RANKS})


def _reduced(setup: Setup, build: Build) -> int:
    with ExitStack() as stack:
        ranks = [stack.enter_context(Child(setup, _count, setup, build, place)) for place in rank_environments(_RANKS)]
        return max([rank.receive() for rank in ranks])


class _Traffic(Callback):
    """Counts the bytes that the last batch reduces."""

    def __init__(self) -> None:
        self.running = self.total = 0
        self._all_reduce = dist.all_reduce

    def all_reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self.running += tensor.nbytes
        return self._all_reduce(tensor, *args, **kwargs)

    def on_train_start(self, trainer: Any, _: Any) -> None:
        trainer.model.register_comm_hook(None, allreduce_hook)  # what DDP does anyway, but in Python

    def on_train_batch_start(self, *_: Any) -> None:
        self.running = 0

    def on_train_batch_end(self, *_: Any) -> None:
        self.total = self.running


def _count(connection: Connection, setup: Setup, build: Build, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    traffic = _Traffic()
    with mock.patch.object(dist, "all_reduce", traffic.all_reduce):
        seeded(build).fit(setup, 4, traffic)
    connection.send(traffic.total)
