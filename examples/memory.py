"""Measures and limits real memory through the operating system, without relying on slicewise's own figures."""

import ctypes
import gc
import logging
import platform
import sys
import warnings
from copy import deepcopy
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch.distributed.tensor import DTensor

M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


class PeakMemory(Callback):
    """Measures the most that `fit` holds: weights, gradients, optimizer state, batches and activations.

    Args:
        warm_up: On a CPU, rehearse a batch first, so that the libraries' code does not count as training's memory.
    """

    def __init__(self, warm_up: bool = True):
        self.warm_up = warm_up
        self.peak = None
        self.method = "it takes CUDA, XPU, or a CPU under Linux with glibc"
        self._read = None

    def on_fit_start(self, trainer, pl_module):
        device = trainer.strategy.root_device
        if device.type in ("cuda", "xpu"):
            backend = torch.get_device_module(device)
            backend.reset_peak_memory_stats(device)
            self.method = "max_memory_allocated"
            self._read = lambda: backend.max_memory_allocated(device)
        elif device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            weights = 0
            for parameter in pl_module.parameters():
                own = parameter.to_local() if isinstance(parameter, DTensor) else parameter
                own.detach().sum()  # pretrained weights are mapped from their file, and resident once read
                weights += own.nbytes
            settle()
            if self.warm_up:
                rehearse(trainer, pl_module)
                settle()
            try:
                Path("/proc/self/clear_refs").write_text("5")  # lowers the high-water mark to the resident set
            except OSError:
                self.method = "this kernel cannot reset the resident set's high-water mark"
                return
            start = status("VmHWM")
            self.method = "the weights, plus the growth of the resident set's high-water mark"
            self._read = lambda: weights + status("VmHWM") - start

    def on_train_end(self, trainer, pl_module):
        if self._read:
            self.peak = self._read()


class DataLimit(Callback):
    """Makes allocations fail once the process has grown by `mebibytes`, as on a full accelerator. Linux only."""

    def __init__(self, mebibytes: int):
        if sys.platform != "linux":
            raise RuntimeError("Only Linux applies RLIMIT_DATA to tensors. Remove DataLimit from the config.")
        self.mebibytes = mebibytes

    def on_fit_start(self, trainer, pl_module):
        import resource  # absent on Windows

        settle()
        rehearse(trainer, pl_module)
        settle()
        self._previous = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + self.mebibytes * 2**20, self._previous[1]))

    def on_fit_end(self, trainer, pl_module):
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, self._previous)


def rehearse(trainer, module):
    """Run one batch on a copy of the module: libraries load code, compile kernels and start threads on first use."""
    callbacks = [callback for callback in trainer.callbacks if from_slicewise(callback)]
    if any(type(callback).__name__ == "DryRun" for callback in callbacks):
        return  # nothing trains, so there is no peak to measure
    loaders = trainer.datamodule.train_dataloader(), trainer.datamodule.val_dataloader()
    logging.disable(logging.WARNING)
    try:
        with isolate_rng(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            Trainer(
                accelerator="cpu",
                strategy="sliced" if from_slicewise(trainer.strategy) else "auto",
                callbacks=deepcopy(callbacks),
                fast_dev_run=True,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(deepcopy(module), *loaders)
    finally:
        logging.disable(logging.NOTSET)


def from_slicewise(instance):
    return type(instance).__module__.startswith("slicewise.")


def settle():
    """Make the process grow and shrink with its tensors from now on."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        # By default glibc raises this threshold as it goes, and then keeps freed tensors for itself.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 65536)
        libc.malloc_trim(0)


def status(field):
    """One of the kernel's figures for this process, in bytes."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024
