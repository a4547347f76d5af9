"""The places that activations and optimizer state are offloaded to: pinned host memory, or a file."""

import ctypes
import math
import shutil
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from io import RawIOBase
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from slicewise.batch.worker import InCaller, start_worker
from slicewise.errors import SlicingError
from slicewise.memory import device as devices
from slicewise.memory.units import readable

Wait = Callable[[], object]
"""Ends a copy. After it the computation may use, or free, the copy's memory on the device."""

_HOST = torch.device("cpu")


class Store(Protocol):
    """Holds bytes away from the device. Copies run in the background, in the order in which they were started."""

    def capacity(self) -> float:
        """The most bytes that it could hold now."""

    def put(self, data: Tensor) -> tuple[Any, Wait]:
        """Start copying bytes out, and return their place. That is free again when nothing refers to it."""

    def get(self, place: Any, into: Tensor) -> Wait:
        """Start copying them back."""

    def close(self) -> None:
        """Give up all resources."""

    def retire(self) -> None:
        """Give up all but what it holds. That can still be used, and goes when nothing refers to the store."""


class PinnedStore:
    """Copies to pinned host memory on a side stream. The host never waits: streams wait for each other.

    Device memory is allocated and freed on the compute stream only, so the allocator needs no `record_stream`.
    """

    def __init__(self, device: torch.device, backend: Any = None) -> None:
        self._device, self._backend = device, backend or torch.get_device_module(device)
        self._stream = self._backend.Stream(device)
        # torch rounds a pinned buffer up to a power of two, and keeps a freed one for the next of that size alone.
        self._in_use: Counter[int] = Counter()
        self._pinned: Counter[int] = Counter()
        self._granted = 0.0

    def capacity(self) -> float:
        """What the host has free. Rounding up may double every buffer."""
        return (_total(self._pinned) + devices.available(_HOST)) / 2

    def put(self, data: Tensor) -> tuple[Tensor, Wait]:
        """Start copying bytes out."""
        size = _rounded_up(len(data))
        if self._in_use[size] == self._pinned[size]:
            self._make_room(size)
            self._pinned[size] += 1
        place = self._allocate(len(data))
        self._in_use[size] += 1
        weakref.finalize(place, self._in_use.subtract, [size])
        return place, self._copy(place, data)

    def get(self, place: Tensor, into: Tensor) -> Wait:
        """Start copying them back."""
        if into.device.type != self._device.type:  # no stream orders a copy within the host
            self._stream.synchronize()
        return self._copy(into, place)

    def close(self) -> None:
        """Wait for the last copies, and give the pinned memory back to the system."""
        self._stream.synchronize()
        devices.release_pinned()

    retire = close

    def _make_room(self, size: int) -> None:
        """One more buffer is needed. Those of other sizes that lie unused go first, if the host is short."""
        if _total(self._pinned) + size <= self._granted:
            return
        free = devices.available(_HOST)  # it takes a millisecond, so it is asked rarely
        if size > free and self._pinned != self._in_use:
            self.close()
            self._pinned, free = self._in_use.copy(), devices.available(_HOST)
        if size > free:
            raise SlicingError(
                f"The host has no room for more than {readable(_total(self._in_use))} of offloaded activations. "
                "Set `offload_dir` to offload to a disk."
            )
        self._granted = _total(self._pinned) + free / 2

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=_HOST, pin_memory=True)

    def _copy(self, target: Tensor, source: Tensor) -> Wait:
        compute = self._backend.current_stream(self._device)
        self._stream.wait_stream(compute)  # for the values to be there, or for the last use of reused memory
        with self._backend.stream(self._stream):
            target.copy_(source, non_blocking=True)
        done = self._stream.record_event()

        def wait() -> None:
            compute.wait_event(done)
            if (current := self._backend.current_stream(self._device)) != compute:
                current.wait_event(done)

        return wait


class _Extent:
    """A part of the file."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


class FileStore:
    """Writes to one file on one thread. The file has no name, so the system removes it however the process ends."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file = open_scratch_file(directory)
        self._worker = start_worker("slicewise-offload")
        self._end = 0
        self._written = 0
        self._free: dict[int, list[int]] = defaultdict(list)  # offsets by size

    def capacity(self) -> float:
        """What the disk has free. The folder looks empty, so a cleaner may have removed it while the file lives on."""
        folder = next(path for path in (self._directory, *self._directory.absolute().parents) if path.exists())
        return self._written + shutil.disk_usage(folder).free

    def put(self, data: Tensor) -> tuple[_Extent, Wait]:
        """Start writing bytes."""
        size = _rounded_up(len(data))  # few sizes, so that parts are reused; what is never written takes no space
        if not self._free[size]:
            self._free[size].append(self._end)
            self._end += size
            self._written += len(data)
        place = _Extent(self._free[size].pop())
        weakref.finalize(place, self._free[size].append, place.offset)
        return place, self._start(self._write, place, data.cpu())

    def get(self, place: _Extent, into: Tensor) -> Wait:
        """Start reading them."""
        if into.device == _HOST:
            return self._start(self._read, place, into)
        staged = torch.empty_like(into, device=_HOST)
        read = self._start(self._read, place, staged)

        def wait() -> None:
            read()
            into.copy_(staged)

        return wait

    def close(self) -> None:
        """End the thread and remove the file."""
        self._worker.shutdown(cancel_futures=True)
        self._file.close()

    def retire(self) -> None:
        """End the thread. The file goes with the store."""
        self._worker.shutdown()
        self._worker = InCaller()
        weakref.finalize(self, self._file.close)

    def _start(self, transfer: Callable[[int, list[Tensor]], None], place: _Extent, data: Tensor) -> Wait:
        held = [data]  # emptied on the caller's thread, so that memory is freed at a known moment
        done = self._worker.submit(transfer, place.offset, held)

        def wait() -> None:
            try:
                done.result()
            except OSError as error:
                raise SlicingError(
                    f"Activations could not be offloaded to `{self._directory}`: {error.strerror or error}. They need "
                    f"at least {readable(self._written)} there. Free some space, or choose another `offload_dir`."
                ) from error
            held.clear()

        return wait

    def _write(self, offset: int, held: list[Tensor]) -> None:
        rest = _memory_of(held[0])
        self._file.seek(offset)
        while rest:
            rest = rest[self._file.write(rest) :]

    def _read(self, offset: int, held: list[Tensor]) -> None:
        rest = _memory_of(held[0])
        self._file.seek(offset)
        while rest:
            count = self._file.readinto(rest)
            if not count:
                raise OSError("the file is shorter than what was written to it")
            rest = rest[count:]


def open_scratch_file(directory: Path) -> RawIOBase:
    """A nameless file in a directory, which is made if it is missing.

    Raises:
        SlicingError: It cannot be written to.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=directory, buffering=0, prefix="slicewise-")
    except OSError as error:
        raise SlicingError(
            f"`offload_dir` is `{directory}`, where no file can be written: {error.strerror or error}. "
            "Choose a writable directory on a fast local disk."
        ) from error


def _memory_of(data: Tensor) -> memoryview:
    return memoryview((ctypes.c_ubyte * len(data)).from_address(data.data_ptr())).cast("B")


def _total(buffers: Counter[int]) -> int:
    return sum(size * count for size, count in buffers.items())


def _rounded_up(size: int) -> int:
    return 1 << math.ceil(math.log2(size))
