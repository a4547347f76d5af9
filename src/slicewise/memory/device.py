"""How much memory a device has, and how much of it is in use."""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

# Past the system's or a cgroup's limit Linux kills the process, and the heap fragments, so keep well clear.
_FATAL_SHARE = 0.8
_RECOVERABLE_SHARE = 0.95
# NCCL takes its buffers past torch's allocator, some only on the first use of a collective, and cannot try again.
_FOR_NCCL, _MOST_FOR_NCCL = 512 * 2**20, 0.05  # bytes, and a share of the device
_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
_NO_LIMIT = 2**62  # the first version of cgroups gives a number where the second says "max"


def capacity(device: torch.device) -> float:
    """All the memory that this process could have on the device."""
    if device.type == "cpu":
        return min(psutil.virtual_memory().total, _cgroup()[0], _rlimit()[0])
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return float(torch.get_device_module(device).mem_get_info(device)[1])


def allocated(device: torch.device) -> int | None:
    """The bytes in live tensors, where the allocator counts them."""
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    count = getattr(torch.get_device_module(device), "memory_allocated", None)
    return None if count is None else int(count(device))


def peak(device: torch.device) -> int | None:
    """The high-water mark of the allocator's live tensors, or on a CPU that of the process. None if there is none."""
    if device.type == "cpu":
        return _status("VmHWM")
    count = getattr(torch.get_device_module(device), "max_memory_allocated", None)
    return None if count is None else int(count(device))


def resident() -> int:
    """The host memory that this process has now, as `peak` counts it."""
    return _status("VmRSS") or 0


def _status(field: str) -> int | None:
    with contextlib.suppress(OSError, IndexError):  # only Linux has it
        return int(Path("/proc/self/status").read_bytes().split(f"{field}:".encode())[1].split()[0]) * 1024
    return None


def available(device: torch.device) -> float:
    """The bytes that can safely be allocated now, counting what the allocator holds unused."""
    if device.type == "cpu":
        unused = unused_heap()
        limit, used = _cgroup()
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)
        fatal = min(psutil.virtual_memory().available, limit - used) / sharers
        return min((fatal + unused) * _FATAL_SHARE, (_rlimit()[1] + unused) * _RECOVERABLE_SHARE)
    backend, live = torch.get_device_module(device), allocated(device)
    if live is None:
        return math.inf
    if device.type == "mps":
        return (capacity(device) - live) * _RECOVERABLE_SHARE
    free, total = backend.mem_get_info(device)
    fraction = getattr(backend, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    free -= min(_FOR_NCCL, _MOST_FOR_NCCL * total) if _uses_nccl() else 0
    return float(min(free + backend.memory_reserved(device), fraction * total) - live) * _RECOVERABLE_SHARE


def _uses_nccl() -> bool:
    return dist.is_available() and dist.is_initialized() and "nccl" in dist.get_backend_config()


def may_autotune(device: torch.device) -> bool:
    """Whether cuDNN or Triton may try out kernels on a new shape. They take what is free, and do with less."""
    return device.type != "cpu" and (torch.backends.cudnn.benchmark or "triton" in sys.modules)


def release_pinned() -> None:
    """Give the pinned memory that torch keeps for reuse back to the system."""
    if empty_cache := getattr(torch._C, "_host_emptyCache", None):  # only builds for CUDA and ROCm have it
        empty_cache()


def claim_workspaces(device: torch.device, backward: bool) -> None:
    """Have cuBLAS take now what it keeps from its first use on: tens of MiB for each direction."""
    if device.type == "cuda":
        with torch.inference_mode(False), torch.enable_grad():
            square = torch.ones(8, 8, device=device, requires_grad=True)
            total = torch.addmm(square[0], square, square @ square).sum()
            if backward:
                torch.autograd.grad(total, square)


def process_memory() -> int:
    """The host memory that this process uses for its own data, less what the allocator holds unused."""
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0)) - unused_heap()


def file_backed(tensors: Iterable[Tensor]) -> int:
    """The bytes of the tensors that are mapped from files. They join `process_memory` when they are first written."""
    spans = []
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:  # read whole, it would add MiBs to the process that is being kept within a cap
            addresses, _, _, _, inode, *_ = line.split()
            if inode != b"0":
                spans.append(range(*(int(address, 16) for address in addresses.split(b"-"))))
    plain = (t for t in tensors if type(t) in (Tensor, torch.nn.Parameter) and t.layout == torch.strided)
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in plain}
    return sum(size for start, size in sizes.items() if any(start in span for span in spans))


def _rlimit() -> tuple[float, float]:
    """The tightest limit on the address space, and what is left of it."""
    if sys.platform != "linux":
        return math.inf, math.inf
    import resource  # Windows has none

    limits = {"data": resource.getrlimit(resource.RLIMIT_DATA)[0], "vms": resource.getrlimit(resource.RLIMIT_AS)[0]}
    binding = [
        (limit, limit - getattr(psutil.Process().memory_info(), kind))
        for kind, limit in limits.items()
        if limit != resource.RLIM_INFINITY
    ]
    return min(binding, key=lambda pair: pair[1], default=(math.inf, math.inf))


def _cgroup(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> tuple[float, float]:
    """The limit of the tightest enclosing cgroup, and its use less the file cache that the kernel can drop."""
    tightest = math.inf, 0.0
    with contextlib.suppress(OSError):
        for line in own.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers:
                base, files = root, ("memory.max", "memory.current", "")
            elif "memory" in controllers.split(","):
                base, files = root / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
            else:
                continue
            for group in (Path(name.lstrip("/")), *Path(name.lstrip("/")).parents):
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    limit = int((base / group / files[0]).read_text())
                    if limit >= _NO_LIMIT:
                        continue
                    used = int((base / group / files[1]).read_text())
                    stat = dict(row.split() for row in (base / group / "memory.stat").read_text().splitlines())
                    used -= sum(int(stat.get(files[2] + kind, 0)) for kind in ("inactive_file", "active_file"))
                    tightest = min(tightest, (limit, used), key=lambda pair: pair[0] - pair[1])
    return tightest


class _HeapInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("after", ctypes.c_size_t))


@cache
def _libc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if sys.platform == "linux" else None


def address_space() -> float:
    """The bytes by which a limit on the address space, or on the data in it, lets this process grow."""
    return _rlimit()[1]


def stop_heap_growth() -> None:
    """Have glibc take large blocks from the system, and give them back, when its heap has no free one that fits."""
    if mallopt := getattr(_libc(), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**18)


def unused_heap() -> int:
    """What glibc keeps of freed tensors. The system counts it as used, but the next step gets it back."""
    mallinfo = getattr(_libc(), "mallinfo2", None)
    if mallinfo is None:
        return 0
    mallinfo.restype = _HeapInfo
    return int(mallinfo().free)
