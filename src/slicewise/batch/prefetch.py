"""Reads the next parts of a batch on a thread, and copies them to the device while the current one computes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.samples import copied
from slicewise.batch.worker import start_worker

_OWNERS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
    torch.jagged: ("values", "offsets"),
}
"""By layout, the methods that give the tensors which own a tensor's memory."""


@dataclass
class _Part:
    """A part on its way."""

    reading: Future[Any]
    moved: tuple[Any, Any] | None = None  # on the device, with the event that ends its copy


class Prefetcher:
    """Delivers parts in order. On a device with streams they go through pinned memory, on a side stream.

    A step may edit its part in place, so it never gets the batch's own memory. torch's caching host allocator owns
    the pinned buffers, and reuses one only when its copy has finished.

    Args:
        device: The device.
        depth: How many parts may be in flight beside the one that is in use.
        move: Brings a part to the device. It may call the user's hooks, so it runs on the caller's thread.
        only_moves: It edits nothing, so what it takes off the host needs no other copy.
    """

    def __init__(self, device: torch.device, depth: int, move: Callable[[Any], Any], only_moves: bool) -> None:
        self.depth = depth
        self._device, self._move, self._only_moves = device, move, only_moves and device.type != "cpu"
        self._has_streams = device.type in ("cuda", "xpu")
        self._backend = torch.get_device_module(device if self._has_streams else "cpu")  # whose streams do nothing
        self._stream = self._backend.Stream(device)
        self._worker = start_worker("slicewise-prefetch")
        self._waiting: deque[Callable[[], Any]] = deque()
        self._flying: deque[_Part] = deque()
        self._returning = False

    @contextmanager
    def feed(self, parts: Iterable[Callable[[], Any]]) -> Iterator[Callable[[], Any]]:
        """A function that returns the next part at each call. It raises the error of reading that one, if any."""
        self._waiting = deque(parts)
        try:
            yield self._next
        finally:
            self._waiting.clear()
            while self._flying:
                self._flying.pop().reading.cancel()
            self.wait_for_outputs()

    def copy_ahead(self) -> None:
        """Start the copies of the parts that have been read by now."""
        for part in self._flying:
            if not part.reading.done() or part.reading.exception():
                break
            self._copy(part)

    def to_host(self, output: Any) -> Any:
        """Start copying an output back. Numbers are merged on the device, with one sync for all of them."""

        def copy(tensor: Tensor) -> Tensor:
            if not tensor.ndim:
                return tensor
            self._lend(tensor, self._stream)
            self._returning = self._has_streams
            return tensor.to("cpu", non_blocking=self._has_streams)

        self._stream.wait_stream(self._backend.current_stream(self._device))
        with self._backend.stream(self._stream):
            return tree.map_tensors(output, copy)

    def wait_for_outputs(self) -> None:
        """Wait on the host, if any output is on its way."""
        if self._returning:
            self._stream.synchronize()
        self._returning = False

    def close(self) -> None:
        """Stop the thread."""
        self._worker.shutdown(cancel_futures=True)

    def _next(self) -> Any:
        self._read_ahead(max(1, self.depth))
        part, event = self._copy(self._flying.popleft())
        self._read_ahead(self.depth)
        current = self._backend.current_stream(self._device)
        current.wait_event(event)
        for tensor in tree.all_tensors(part):
            self._lend(tensor, current)
        return part

    def _read_ahead(self, count: int) -> None:
        while self._waiting and len(self._flying) < count:
            self._flying.append(_Part(self._worker.submit(self._read, self._waiting.popleft())))

    def _read(self, take: Callable[[], Any]) -> Any:
        """On the worker thread, which would otherwise set up device 0."""
        with self._backend.device(self._device) if self._has_streams else nullcontext():
            return copied(take(), self._stage)

    def _stage(self, tensor: Tensor) -> Tensor:
        if not (self._has_streams and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested):
            return tensor.clone()
        if self._only_moves and tensor.is_contiguous() and tensor.is_pinned():
            return tensor
        # `pin_memory()` would keep the strides of a view, and so the gaps between its rows.
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    def _copy(self, part: _Part) -> tuple[Any, Any]:
        if part.moved is None:
            with self._backend.stream(self._stream):
                moved = self._move(part.reading.result())
            if self._only_moves:  # what has stayed on the host may be the batch's own
                moved = tree.map_tensors(moved, lambda tensor: tensor.clone() if tensor.is_cpu else tensor)
            part.moved = moved, self._stream.record_event()
        return part.moved

    def _lend(self, tensor: Tensor, stream: Any) -> None:
        """Keep the stream that made a tensor from reusing its memory while another stream works on it."""
        if self._has_streams and tensor.device == self._device:
            for owner in [getattr(tensor, method)() for method in _OWNERS.get(tensor.layout, ())] or [tensor]:
                owner.record_stream(stream)
