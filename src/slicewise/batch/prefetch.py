"""Reads the next parts of a batch on a thread, and copies them to the device while the current one computes."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from slicewise.batch import tree
from slicewise.batch.samples import copied
from slicewise.batch.worker import start_worker


class Channel:
    """The way from the host to a device. This one is for devices without streams, where it adds nothing.

    A step may edit its part in place, so it must never get the batch's own memory.

    Args:
        moves: The transfer does nothing but move tensors off the host, which is all the copy that they need.
    """

    def __init__(self, moves: bool = False) -> None:
        self._moves = moves

    def stage(self, part: Any) -> Any:
        """Make a part ready for the transfer, with at most one copy on the host. This runs on the worker thread."""
        return copied(part, self._stage)

    def _stage(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._moves and tensor.device.type == "cpu" else tensor.clone()

    def settle(self, part: Any) -> Any:
        """After the transfer, copy the tensors that it has left on the host, if they are still the batch's own."""
        if not self._moves:
            return part
        return tree.map_tensors(part, lambda tensor: tensor.clone() if tensor.device.type == "cpu" else tensor)

    def copying(self) -> AbstractContextManager[Any]:
        """A block whose copies do not hold up the computation."""
        return nullcontext()

    def mark(self) -> Any:
        """A token for the end of the copies so far."""

    def wait(self, token: Any, part: Any) -> None:
        """Make the computation wait for a part's copy."""

    def to_host(self, output: Any) -> Any:
        """Start copying an output back."""
        return tree.map_tensors(output, lambda tensor: tensor.cpu() if tensor.ndim else tensor)

    def drain(self) -> None:
        """Wait until all outputs are back."""


class StreamLink(Channel):
    """Copies through pinned memory on a side stream.

    torch's caching host allocator owns the pinned buffers, and reuses one only when its copy has finished.
    """

    def __init__(self, device: torch.device, moves: bool, backend: Any = None) -> None:
        super().__init__(moves)
        self._device, self._backend = device, backend or torch.get_device_module(device)
        self._stream = self._backend.Stream(device)
        self._returning = False

    def stage(self, part: Any) -> Any:
        """Pin its tensors."""
        with self._backend.device(self._device):  # a new thread would otherwise set up device 0
            return super().stage(part)

    def _stage(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_nested:
            return super()._stage(tensor)
        if self._moves and tensor.is_contiguous() and self._is_pinned(tensor):
            return tensor
        return self._pinned_copy(tensor)

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def _pinned_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        # `pin_memory()` would keep the strides of a view, and so the gaps between its rows.
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    def copying(self) -> AbstractContextManager[Any]:
        """The side stream."""
        context: AbstractContextManager[Any] = self._backend.stream(self._stream)
        return context

    def mark(self) -> Any:
        """An event on the side stream."""
        return self._stream.record_event()

    def wait(self, token: Any, part: Any) -> None:
        """Wait on the device, and keep the side stream from reusing the part's memory while it computes."""
        current = self._backend.current_stream(self._device)
        current.wait_event(token)
        for tensor in tree.all_tensors(part):
            self._lend(tensor, current)

    def to_host(self, output: Any) -> Any:
        """Copy to pinned memory on the side stream."""

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.ndim:  # numbers are merged on the device, with one sync for all of them
                return tensor
            self._lend(tensor, self._stream)
            self._returning = True
            return tensor.to("cpu", non_blocking=True)

        self._stream.wait_stream(self._backend.current_stream(self._device))
        with self.copying():
            return tree.map_tensors(output, copy)

    def drain(self) -> None:
        """Wait on the host, if any output is on its way."""
        if self._returning:
            self._stream.synchronize()
        self._returning = False

    def _lend(self, tensor: torch.Tensor, stream: Any) -> None:
        if tensor.device == self._device:
            for dense in _dense_parts(tensor):
                dense.record_stream(stream)


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that own the memory of a sparse one."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.layout == torch.jagged:
        jagged: Any = tensor
        return [jagged.values(), jagged.offsets()]
    return [tensor]


def link_to(device: torch.device, own_transfer: bool) -> Channel:
    """The fastest link that a device has. With `own_transfer` a hook of the user's gets each part, and may edit it."""
    moves = device.type != "cpu" and not own_transfer
    return StreamLink(device, moves) if device.type in ("cuda", "xpu") else Channel(moves)


@dataclass
class _Part:
    """A part on its way."""

    reading: "Future[Any]"
    copied: tuple[Any, Any] | None = None  # on the device, and the token of its copy


class Prefetcher:
    """Delivers parts in order, with at most `depth` of them in flight beside the one that is in use.

    Args:
        link: The way to the device.
        depth: How far to work ahead.
    """

    def __init__(self, link: Channel, depth: int) -> None:
        self.link, self.depth = link, depth
        self._worker: Executor | None = None
        self._waiting: deque[Callable[[], Any]] = deque()
        self._flying: deque[_Part] = deque()

    def begin(self, parts: Iterable[Callable[[], Any]]) -> None:
        """Start on the parts of a pass."""
        self.end()
        self._waiting.extend(parts)

    def next(self, transfer: Callable[[Any], Any]) -> Any:
        """The next part, on the device. `transfer` may call the user's hooks, so it runs on this thread."""
        self._fill(max(1, self.depth))
        current = self._flying.popleft()
        part, token = self._copy(current, transfer)
        self._fill(self.depth)
        self.link.wait(token, part)
        return part

    def copy_ahead(self, transfer: Callable[[Any], Any]) -> None:
        """Start the copies of the parts that have been read by now."""
        for part in self._flying:
            if not part.reading.done() or part.reading.exception():
                break
            self._copy(part, transfer)

    def end(self) -> None:
        """Drop what is in flight, as after a failed attempt."""
        self._waiting.clear()
        while self._flying:
            self._flying.pop().reading.cancel()

    def close(self) -> None:
        """Stop the thread."""
        self.end()
        if self._worker is not None:
            self._worker.shutdown(cancel_futures=True)
            self._worker = None

    def _fill(self, count: int) -> None:
        while self._waiting and len(self._flying) < count:
            self._flying.append(self._read(self._waiting.popleft()))

    def _read(self, take: Callable[[], Any]) -> _Part:
        """Read and stage a part on the worker thread. An error there is raised when the part is asked for."""
        self._worker = self._worker or start_worker("slicewise-prefetch")
        return _Part(self._worker.submit(lambda: self.link.stage(take())))

    def _copy(self, part: _Part, transfer: Callable[[Any], Any]) -> tuple[Any, Any]:
        if part.copied is None:
            staged = part.reading.result()
            with self.link.copying():
                part.copied = self.link.settle(transfer(staged)), self.link.mark()
        return part.copied
