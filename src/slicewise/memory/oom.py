"""What counts as running out of memory."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from slicewise.memory.meter import active_meters
from slicewise.state.modes import modes_kept

T = TypeVar("T")

# Only CUDA, ROCm and XPU allocators raise `torch.OutOfMemoryError`; the rest raise a plain RuntimeError.
_SIGNS = (
    "cuda out of memory",
    "cuda error: out of memory",
    "cuda driver error: out of memory",
    "[cuda]: out of memory",  # Triton
    "[hip]: out of memory",
    "nvml_success == r internal assert failed",  # on a MIG device, the allocator fails while wording its error
    "hip out of memory",
    "hip error: out of memory",
    "hiperroroutofmemory",
    "mps backend out of memory",
    "invalid buffer size",  # MPS, for one tensor that is too large
    "xpu out of memory",
    "out_of_device_memory",
    "out_of_host_memory",
    "ur_result_error_out_of_resources",
    "defaultcpuallocator",
    "can't allocate memory",
    "cannot allocate memory",
    "std::bad_alloc",
    "could not create a primitive",  # oneDNN; "... primitive descriptor" is about shapes and is excluded below
    "_status_alloc_failed",  # cuBLAS, cuDNN, cuSPARSE, hipBLAS
    "cufft_alloc_failed",
    "miopenstatusallocfailed",
    "cudnn_status_not_supported",  # what cuDNN reports when no algorithm's workspace fits
    "unable to find an engine to execute this computation",  # the same in its newer interface
    "_allocation_failed",  # cuDNN 9
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error, or the error that it was raised from, is a failed allocation on any device."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    home, text = type(error).__module__, str(error).lower()
    if home.startswith("slicewise.") or not isinstance(error, Exception):
        return False
    is_torchs = type(error) is RuntimeError or home.startswith("torch")
    if is_torchs and any(sign in text for sign in _SIGNS) and "primitive descriptor" not in text:
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def retry_smaller(attempt: Callable[[], T], shrink: Callable[[Exception], bool], device: torch.device) -> T:
    """Repeat an attempt for as long as it runs out of memory and `shrink` can make it need less."""
    while True:
        try:
            with modes_kept():
                return attempt()
        except Exception as error:
            if not is_out_of_memory(error) or not shrink(error):
                raise
        release(device)  # outside `except`, whose traceback holds the failed attempt's tensors


def release(device: torch.device, thorough: bool = False) -> None:
    """Free what a failed attempt left in autograd's queue, in reference cycles and in the allocator's cache.

    A `thorough` collection looks at every object in the process, which can take a second.
    """
    for meter in active_meters():
        meter.stop = None
    for place in {torch.device("cpu"), device}:
        _drain(place)
    gc.collect(2 if thorough else 1)
    if empty_cache := getattr(torch.get_device_module(device), "empty_cache", None):
        empty_cache()


def _drain(device: torch.device) -> None:
    """Run a backward pass that allocates nothing. Its thread first drops the tasks of one that has failed."""
    with torch.inference_mode(False), torch.enable_grad():
        nothing = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
        last = nothing.view(0)
        assert last.grad_fn is not None
        last.grad_fn._set_sequence_nr(0)  # type: ignore[attr-defined]  # the queue gives the newest node first
        torch.autograd.grad(last, nothing, nothing.detach())
