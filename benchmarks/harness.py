"""What all topics share: the settings, a description of a training run, and child processes."""

import logging
import multiprocessing
import platform
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import lightning
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm

T = TypeVar("T")

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}

_PATIENCE = 600  # seconds for a child to answer

# Each child is a fork of a process that has imported the libraries and computed nothing.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["slicewise", "torch._dynamo", "benchmarks.harness", "benchmarks.routes"])


@dataclass(frozen=True)
class Setup:
    """What the command line asks for."""

    device: str = "cpu"
    threads: int = 1
    quick: bool = False
    scale: int = 1  # a GPU needs more samples for a step of the same length

    def pick(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def samples(self, full: int, quick: int) -> int:
        """A batch size that no target fixes."""
        return quick if self.quick else full * self.scale


@dataclass
class Run:
    """A module, and how to train it.

    Attributes:
        module: The module.
        batch: The batch of every step.
        callbacks: The Trainer's callbacks.
        options: Its other arguments.
        loader: Used in place of `batch`.
    """

    module: LightningModule
    batch: Any
    callbacks: Sequence[Callback] = ()
    options: dict[str, Any] = field(default_factory=dict)
    loader: Any = None

    def fit(self, setup: Setup, steps: int, *observers: Callback) -> Trainer:
        options = QUIET | {"accelerator": setup.device, "devices": 1, "max_epochs": -1, "max_steps": steps}
        trainer = Trainer(callbacks=[*observers, *self.callbacks], limit_val_batches=0, **options | self.options)
        trainer.fit(self.module, self.loader or _Repeated(self.batch, steps))
        return trainer


Build = Callable[[], Run]
"""Makes a run in a child process, so it must be picklable: a module's function, or a `partial` of one."""


@dataclass
class _Repeated:
    batch: Any
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return (self.batch for _ in range(self.count))


def seeded(build: Build) -> Run:
    torch.manual_seed(0)
    return build()


class Child:
    """Runs `function(connection, *args)` in a new process, which ends with the `with` block."""

    def __init__(self, setup: Setup, function: Callable[..., Any], *args: Any) -> None:
        self._connection, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs, setup, function, args))
        self._process.start()
        theirs.close()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()  # Lightning catches SIGTERM
        self._process.join()
        self._connection.close()

    def send(self, message: Any) -> None:
        self._connection.send(message)

    def receive(self) -> Any:
        if not self._connection.poll(_PATIENCE):
            raise TimeoutError(f"A child process has not answered for {_PATIENCE} s.")
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise ChildProcessError(f"A child process ended with exit code {self._process.exitcode}.") from None
        if isinstance(message, ChildProcessError):
            raise message
        return message


def call(setup: Setup, function: Callable[..., T], *args: Any) -> T:
    """The result of `function(*args)` in a new process."""
    with Child(setup, _answer, function, *args) as child:
        return child.receive()


def _answer(connection: Connection, function: Callable[..., Any], *args: Any) -> None:
    connection.send(function(*args))


def _serve(connection: Connection, setup: Setup, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    torch.set_num_threads(setup.threads)
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed process would leave behind
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("default", "slicewise: (?!Batch norm)")
    try:
        function(connection, *args)
    except Exception:
        connection.send(ChildProcessError(traceback.format_exc()))


def hardware(setup: Setup) -> str:
    """The machine and the versions, in words."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    gpu = f"{torch.cuda.get_device_name()}, " if setup.device == "cuda" else ""
    return (
        f"{gpu}{name}, {setup.threads} thread{'s' * (setup.threads > 1)}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Lightning {lightning.__version__}"
    )
