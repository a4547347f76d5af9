"""Peak memory as the operating system or the CUDA allocator sees it."""

import ctypes
import gc
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

from benchmarks.harness import Build, Run, Setup, call, seeded

_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
_MLOCK_ONFAULT = 1


@dataclass(frozen=True)
class Usage:
    """The memory of a run, in bytes.

    Attributes:
        held: Weights, buffers and the batch.
        gradients: One set of gradients.
        growth: The most that the run added to `held`.
        slice_size: What `MicroBatch` last logged.
    """

    held: int
    gradients: int
    growth: int
    slice_size: int | None

    @property
    def peak(self) -> int:
        return self.held + self.growth

    @property
    def activations(self) -> int:
        return self.growth - self.gradients


def usage(setup: Setup, build: Build, steps: int = 2, warm_up: Build | None = None) -> Usage:
    """Measure a run in a new process. `warm_up` is a cheaper run that uses the same kernels."""
    with tqdm(desc="  measuring memory", bar_format="{desc}", leave=False, disable=None):
        return call(setup, _warm_and_measure, setup, build, steps, warm_up or build)


def _warm_and_measure(setup: Setup, build: Build, steps: int, warm_up: Build) -> Usage:
    prepare(setup, warm_up)
    return measure(setup, seeded(build), steps)


def prepare(setup: Setup, warm_up: Build) -> None:
    """Make this process follow its tensors, and let the libraries load their code and start their threads."""
    if setup.device == "cpu":
        if platform.libc_ver()[0] != "glibc":
            raise RuntimeError("Measuring memory on a CPU takes Linux with glibc.")
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 65536)
    seeded(warm_up).fit(setup, 1)
    if setup.device == "cpu":
        _keep_code_resident()


def _keep_code_resident() -> None:
    """The system may drop a library's pages at any time, and they would count as growth when they come back.

    Without the right to lock that much memory, this does nothing.
    """
    for line in Path("/proc/self/maps").read_text().splitlines():
        if ".so" in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            ctypes.CDLL(None).mlock2(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MLOCK_ONFAULT)


def measure(setup: Setup, run: Run, steps: int) -> Usage:
    """Measure a run in this process, after `prepare`."""
    parameters = list(run.module.parameters())
    held = _bytes([*parameters, *run.module.buffers(), *tree_leaves(run.batch)])
    gauge = _Allocator(held) if setup.device == "cuda" else ResidentSet()
    gc.collect()
    size = run.fit(setup, steps, gauge).callback_metrics.get("slice_size")
    return Usage(held, _bytes(p for p in parameters if p.requires_grad), gauge.growth, size and int(size))


class ResidentSet(Callback):
    def on_fit_start(self, *_: Any) -> None:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # lowers the high-water mark to the resident set
        self._start = self._mark()

    def on_train_end(self, *_: Any) -> None:
        self.growth = self._mark() - self._start

    def _mark(self) -> int:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


class _Allocator(Callback):
    def __init__(self, held: int) -> None:
        self._held = held

    def setup(self, *_: Any, **__: Any) -> None:  # the weights are still on the host
        torch.cuda.reset_peak_memory_stats()
        self._start = torch.cuda.memory_allocated() + self._held

    def on_train_end(self, *_: Any) -> None:
        self.growth = torch.cuda.max_memory_allocated() - self._start


def _bytes(leaves: Iterable[Any]) -> int:
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))
