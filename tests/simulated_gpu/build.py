"""Compiles the device. Nothing here imports torch."""

import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
TORCH = Path(importlib.util.find_spec("torch").origin).parent
RELEASE = "2.13."  # the device implements private C++ interfaces of torch


def obstacle():
    """Why the device cannot be built here, or None."""
    version = importlib.metadata.version("torch")
    if sys.platform != "linux" or shutil.which("g++") is None:
        return "the simulated GPU needs Linux and g++"
    if any((TORCH / "lib").glob("libtorch_cuda*")) or any((TORCH / "lib").glob("libtorch_hip*")):
        return "the simulated GPU needs a CPU-only build of torch"
    if not version.startswith(RELEASE):
        return f"the simulated GPU is written for torch {RELEASE}x, not {version}"
    return None


def library():
    """The path of the compiled device. It is built once for each version of its source and each torch."""
    sources = b"".join((HERE / name).read_bytes() for name in ("device.cpp", "memory.h"))
    digest = hashlib.sha256(sources + f"{TORCH}{importlib.metadata.version('torch')}".encode()).hexdigest()
    target = Path(tempfile.gettempdir()) / f"slicewise-simulated-gpu-{digest[:16]}.so"
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            unfinished = target.with_suffix(".part")
            flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{TORCH}/include"]
            links = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *flags, HERE / "device.cpp", "-o", unfinished, *links], check=True)
            unfinished.replace(target)
    return target
