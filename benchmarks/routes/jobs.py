"""Runs a case with stock Lightning, by hand or under slicewise, one batch at a time."""

import os
import pkgutil
import random
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import accumulate
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from benchmarks.harness import QUIET
from benchmarks.routes.cases import CASES
from benchmarks.routes.loops import WINDOW
from benchmarks.routes.networks import Size
from slicewise import MicroBatch

STOCK, HAND, OURS = "stock", "by hand", "slicewise"

_STRATEGIES = {
    ("ddp", HAND): {"class_path": "lightning.pytorch.strategies.DDPStrategy"},
    ("ddp", OURS): {"class_path": "lightning.pytorch.strategies.DDPStrategy"},
    ("fsdp", HAND): {
        "class_path": "lightning.pytorch.strategies.ModelParallelStrategy",
        "init_args": {"data_parallel_size": 2, "tensor_parallel_size": 1},
    },
    ("fsdp", OURS): {"class_path": "slicewise.SlicedFSDPStrategy"},
}


@dataclass(frozen=True)
class Job:
    """One run of a case.

    Attributes:
        way: `STOCK`, `HAND` or `OURS`.
        changing: Whether each batch has a shape of its own.
        start: The number of the first batch. A batch follows from its number.
    """

    route: str
    size: Size
    way: str = STOCK
    cli: bool = False
    compiled: bool = False
    changing: bool = False
    ranks: int = 1
    start: int = 0
    memory: int | None = None
    folder: str | None = None

    def run(self, observer: Callback, batches: int = 10**6) -> None:
        torch.manual_seed(0)
        model = {"route": self.route, "by_hand": self.way == HAND, "compiled": self.compiled}
        options = QUIET | {"accelerator": "cpu", "devices": self.ranks, "max_epochs": 1}
        parts = {"callbacks": self._callbacks()}
        if self.ranks > 1:
            parts["strategy"] = _STRATEGIES[CASES[self.route].kind, self.way]
        if self.cli:
            config = {"model": model | {"size": asdict(self.size)}, "trainer": options | parts, "seed_everything": 0}
            cli = LightningCLI(_Learner, args=config, run=False, save_config_callback=None)
            trainer, module = cli.trainer, cli.model
        else:
            module = _Learner(size=self.size, **model)
            trainer = Trainer(**options, **{name: _made(part) for name, part in parts.items()})
        trainer.callbacks.insert(0, observer)
        if CASES[self.route].kind == "validate":
            trainer.validate(module, _Batches(self, batches), verbose=False)
        else:
            trainer.fit(module, _Batches(self, batches))

    def _callbacks(self) -> list[dict[str, Any]]:
        case = CASES[self.route]
        if self.way != OURS:
            return []
        if case.kind == "windows":
            return [{"class_path": "slicewise.TruncatedBPTT", "init_args": {"steps": WINDOW, "gradient": "full"}}]
        arguments = {"memory": self.memory, "offload_dir": self.folder if case.offloads else None, **case.arguments}
        return [{"class_path": "slicewise.MicroBatch", "init_args": arguments}]


def _made(part: Any) -> Any:
    """The object that a config describes."""
    if isinstance(part, list):
        return [_made(member) for member in part]
    return pkgutil.resolve_name(part["class_path"])(**part.get("init_args", {}))


class _Learner(LightningModule):
    """Its learning rate is zero, so all runs keep the same weights."""

    def __init__(self, route: str, size: Size, by_hand: bool, compiled: bool) -> None:
        super().__init__()
        self.route, self.size, self.by_hand, self.automatic_optimization = route, size, by_hand, not by_hand
        self.net = CASES[route].network(size)
        for block in self.net.blocks if compiled else ():
            block.compile(backend="aot_eager")

    def configure_model(self) -> None:
        if self.by_hand and CASES[self.route].kind == "fsdp" and self.trainer.world_size > 1:
            for part in (*self.net.blocks, self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: Any) -> Tensor | None:
        if not self.by_hand:
            return self.validation_step(batch)
        self.optimizers().zero_grad()
        self.validation_step(batch)
        self.optimizers().step()
        return None

    def validation_step(self, batch: Any) -> Tensor:
        case = CASES[self.route]
        loss = case.loop(self, *batch) if self.by_hand else case.loss(self.net, *batch)
        self.log("loss", loss, batch_size=len(batch[0]))
        return loss

    def configure_optimizers(self) -> Any:
        return CASES[self.route].optimizers[self.by_hand](self.parameters(), lr=0.0)


@dataclass
class _Batches:
    job: Job
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        job = self.job
        for number in range(job.start, job.start + self.count):
            samples, length, chance = job.size.samples, job.size.length, random.Random(number)
            if job.changing:
                samples, length = samples - chance.randint(0, samples // 4), length - chance.randint(0, length // 2)
            torch.default_generator.manual_seed(number)
            yield CASES[job.route].batch(samples, length)


def peak(job: Job) -> int:
    """The most bytes that torch's allocator holds in two batches, from before the module is made."""
    os.environ["KINETO_LOG_LEVEL"] = "6"  # silent
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        job.run(Callback(), 2)
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


def take_turns(connection: Connection, job: Job, environment: dict[str, str]) -> None:
    """Answers True with one batch and its CPU time, and False with that batch's result and route."""
    os.environ.update(environment)
    job.run(_Turns(connection))


class _Turns(Callback):
    def __init__(self, connection: Connection) -> None:
        self._connection, self._start, self._output = connection, time.process_time(), None

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._connection.send(time.process_time() - self._start)
        while not self._connection.recv():
            self._connection.send((self._result(module), _route(trainer)))
        self._start = time.process_time()

    on_validation_batch_start = on_train_batch_start

    def on_validation_batch_end(self, trainer: Trainer, module: LightningModule, output: Tensor, *_: Any) -> None:
        self._output = output

    def _result(self, module: LightningModule) -> np.ndarray:
        """The gradient; in evaluation, the loss."""
        tensors = [parameter.grad for parameter in module.parameters()] if module.training else [self._output]
        whole = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
        return np.concatenate([tensor.numpy().ravel() for tensor in whole])


def _route(trainer: Trainer) -> str:
    report = next((callback.report for callback in trainer.callbacks if isinstance(callback, MicroBatch)), None)
    if report is None:
        return "windows"
    remedies = {
        "checkpointed": report.checkpointed,
        "offloaded": report.offloaded or report.offloaded_state,
        "deferred": report.deferred,
    }
    route = report.route if report.route == "whole" else f"{report.route} ({len(report.sizes)})"
    return ", ".join([route, *(name for name, used in remedies.items() if used)])
