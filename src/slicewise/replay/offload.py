"""Sends saved tensors away from the device, and fetches them ahead of backward.

Backward needs them in about the reverse of the order in which they left::

    forward    save a, b, c, d       a and b have left; c is on its way; d stays, since the quota is used up
    backward   use d, c, b, a        using d starts fetching c and b, as far as `in_flight` allows
"""

import math
import threading
import weakref
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef

from slicewise.errors import SlicingError
from slicewise.replay.saved import SavedActivation, View, bytes_of, version_of
from slicewise.replay.stores import Store, Wait
from slicewise.state import graph
from slicewise.stopwatch import timed


class _Parcel:
    """One storage that has left. It lives as long as a saved tensor lies in it."""

    def __init__(self, storage: torch.UntypedStorage, version: int, number: int, place: Any, sent: Wait) -> None:
        self.original = WeakIdRef(storage)
        self.size, self.device = storage.nbytes(), storage.device
        self.version, self.number, self.place, self.sent = version, number, place, sent
        self.back: Tensor | None = None


class Offloader:
    """Offloads the tensors that it is offered.

    Attributes:
        quota: Tensors stay on the device once this many bytes are away.
        in_flight: The most bytes that are still being sent, or that have been fetched before they are needed.
        most_away: The most bytes that have been away at once.
    """

    only_moves = True  # so it need not be hidden from a replay: see `graph.own_saved_tensors`

    def __init__(self, store: Store, device: torch.device) -> None:
        self.store = store
        self.quota: float = math.inf
        self.in_flight = self.most_away = 0
        self._device = device
        self._away = 0
        self._numbers = count()
        self._by_storage: weakref.WeakValueDictionary[int, _Parcel] = weakref.WeakValueDictionary()
        self._stack: list[weakref.ref[_Parcel]] = []  # those that backward has not reached, the latest last
        # The device memory of a copy under way is held here, since its parcel may be dropped at any time.
        self._leaving: deque[tuple[Tensor, Wait]] = deque()
        self._arriving: dict[int, tuple[Tensor, Wait, weakref.ref[_Parcel]]] = {}
        self._lock = threading.RLock()  # autograd has a thread for each device

    def pack(self, tensor: Tensor) -> SavedActivation:
        """The saved-tensor hook."""
        saved = SavedActivation(tensor)
        self.offer(saved)
        return saved

    def unpack(self, saved: SavedActivation) -> Tensor:
        """The other hook."""
        tensor = saved.get()
        with self._lock:
            self._look_ahead()
        return tensor

    def offer(self, saved: SavedActivation) -> None:
        """Offload a tensor, unless it is a parameter, is small, or the quota is used up."""
        tensor = saved.tensor
        if tensor is None or not saved.size or tensor.device.type != self._device.type:
            return
        storage, version = tensor.untyped_storage(), version_of(tensor)
        with self._lock:
            parcel = self._by_storage.get(saved.key)
            if parcel is None or parcel.original() is not storage or parcel.version != version:
                if self._away >= self.quota:
                    return
                parcel = self._by_storage[saved.key] = self._send(storage, version)
            saved.release(partial(self._receive, parcel, View.of(tensor)))

    def drain(self) -> None:
        """End the copies that are under way, and so free the device memory that only they hold."""
        with self._lock:
            self._limit_leaving(0)
            for number in list(self._arriving):
                self._arriving.pop(number)[1]()
            self._stack = [reference for reference in self._stack if reference() is not None]

    def abandon(self) -> None:
        """The same after an error, which a failed copy must not hide."""
        while self._leaving or self._arriving:
            with suppress(SlicingError):
                self.drain()

    @timed("transfers")
    def _send(self, storage: torch.UntypedStorage, version: int) -> _Parcel:
        data = bytes_of(storage)
        place, sent = self.store.put(data)
        parcel = _Parcel(storage, version, next(self._numbers), place, sent)
        self._away += parcel.size
        self.most_away = max(self.most_away, self._away)
        weakref.finalize(parcel, self._forget, parcel.size)
        self._stack.append(weakref.ref(parcel))
        self._leaving.append((data, sent))
        self._limit_leaving(self.in_flight)
        return parcel

    def _forget(self, size: int) -> None:
        self._away -= size

    def _limit_leaving(self, most: int) -> None:
        while sum(len(data) for data, _ in self._leaving) > most:
            try:
                self._leaving[0][1]()
            finally:
                self._leaving.popleft()

    @timed("transfers")
    def _receive(self, parcel: _Parcel, view: View, _: SavedActivation) -> Tensor:
        with self._lock:
            self._limit_leaving(0)
            storage = parcel.original()  # something else may have kept it, as the caller keeps the batch
            if storage is None:
                if parcel.back is None:
                    self._fetch(parcel)
                if parcel.number in self._arriving:
                    self._arriving[parcel.number][1]()
                    del self._arriving[parcel.number]
                assert parcel.back is not None
                storage = parcel.back.untyped_storage()
                if graph.keeps_graph():  # then autograd will not free it
                    parcel.back = None
            self._look_ahead()
        return view.on(storage)

    def _fetch(self, parcel: _Parcel) -> None:
        parcel.sent()  # raises again if it could not be stored
        back = torch.empty(parcel.size, dtype=torch.uint8, device=parcel.device)
        self._arriving[parcel.number] = back, self.store.get(parcel.place, back), weakref.ref(parcel)
        parcel.back = back

    def _look_ahead(self) -> None:
        self._limit_leaving(0)
        for number in [number for number, (_, _, parcel) in self._arriving.items() if parcel() is None]:
            self._arriving.pop(number)[1]()
        ahead = sum(len(back) for back, _, _ in self._arriving.values())
        while self._stack:
            parcel = self._stack[-1]()
            if parcel is not None and parcel.back is None and parcel.original() is None:
                if ahead + parcel.size > self.in_flight:
                    return
                self._fetch(parcel)
                ahead += parcel.size
            self._stack.pop()
