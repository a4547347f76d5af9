"""The room that a batch has for its activations."""

import math
import time
from collections.abc import Callable

import torch
from torch import nn

from slicewise.memory import device as devices
from slicewise.memory.holdings import Holdings
from slicewise.memory.units import Cap

_MARGIN, _LEAST_MARGIN = 0.04, 0.01  # for what differs between batches of one shape
_GAPS = 0.05  # of a device, between the blocks of a full allocator
_NEW_KERNELS = 1.5 * 2**20  # bytes that a CPU's libraries may add within a batch
_MOST_GROWTH = 0.4  # of the cap; more than that is not training's doing
_PROCESS_NOISE, _PROCESS_SLACK = 16 * 2**20, 0.05  # bytes and a share of the cap, by which a process's peak is unsure
_LEAST_FOLLOWED = _PROCESS_NOISE  # no reserve could keep a process within a smaller cap
_RESERVE_SHARES = (1, 0.5, 0)  # of what a CPU's libraries have taken, as less and less can be spared
# A tensor needs a little more than the hole that its like has left in glibc's heap, so the heap can fill a limited
# address space with holes. They stay for good, and large tensors must be kept out of it from the start.
_SMALL_ADDRESS_SPACE = 4 * 2**30
_REFRESH = 0.25  # seconds between looks at the system, which cost about a millisecond
_REFRESH_WITHOUT_CAP = 1.0  # the libraries' growth need not be followed then


class Budget:
    """All that training may hold on a device: the user's cap, or else what the device has.

    Attributes:
        cap: The user's cap in bytes, if there is one.
        total: The budget as of the last batch.
        left: What it left then beside what was held and what the optimizer will add, with no margin.
        reserve: The part of that which is left to a CPU's libraries.
        for_new_kernels: The least that is left to them, even by an attempt as stock.
        margin: The part of it that plans leave besides.
        peak: The real peak of the last batch that went over the cap.
        overruns: How many batches have.
        is_tuning: The running batch may compile code or try out kernels, so its peak says nothing of later ones.
    """

    def __init__(self, cap: Cap | None, device: torch.device) -> None:
        self.device = device
        self.cap = None if cap is None else cap.amount * (devices.capacity(device) if cap.relative else 1)
        self.total = self.left = self.cap or math.inf
        self.reserve = self.for_new_kernels = self.margin = 0.0
        self.peak = self.overruns = self._batch = 0
        self.is_tuning = False
        self._earlier_peak: int | None = None
        self._lasting = 0  # the bytes of tensors that the running batch leaves, at least
        self._earlier_resident = 0
        self._unseen = 0.0  # what batches took beyond their measurements
        self._has = self._other = math.inf
        self._growth, self._shares = 0.0, list(_RESERVE_SHARES)
        self._mapped = 0
        self._follows_process = device.type == "cpu" and (self.cap or 0) > _LEAST_FOLLOWED
        self._looked = -math.inf
        if device.type == "cpu" and devices.address_space() < _SMALL_ADDRESS_SPACE:
            devices.stop_heap_growth()

    def prepare(self, module: nn.Module, learns: bool) -> None:
        """Account for memory that will appear once work begins, and that is no slice's."""
        devices.claim_workspaces(self.device, backward=learns)
        if self._follows_process:  # pretrained weights are often mapped from their file
            self._mapped = devices.file_backed(p for p in module.parameters() if p.requires_grad)

    def room(self, holdings: Holdings, spare: int = 0) -> float:
        """The bytes left beside what is held now and what the optimizer will add. `spare` ones can be freed."""
        self._earlier_peak = devices.peak(self.device) if self.cap else None
        if self.cap and self.device.type == "cpu":
            self._earlier_resident = max(self._earlier_resident, devices.resident())
        held = devices.allocated(self.device)
        if held is None:
            held = holdings.weights + holdings.gradients + holdings.optimizer + holdings.batch
        else:
            held -= spare
        self._lasting, self._batch = held, holdings.batch
        if time.monotonic() - self._looked > (_REFRESH if self.cap else _REFRESH_WITHOUT_CAP):
            self._looked = time.monotonic()
            has = held + spare + devices.available(self.device)
            if not 0.97 * has <= self._has <= 1.03 * has:  # small drifts must not change the slices' shapes
                self._has = has
            if self.cap and self._follows_process:
                self._note_growth(held, self.cap)
        self.total = min(self.cap or math.inf, self._has)
        left = self.total - held - holdings.optimizer_to_come - holdings.gathered
        self.left = left = left - min(self._unseen, max(left, 0) / 2)
        self.reserve = self.for_new_kernels = self.margin = 0
        if self.total == self.cap:
            growth = self._growth * self._shares[0]
            if self._follows_process:
                self.for_new_kernels = min(_NEW_KERNELS, 2 * _LEAST_MARGIN * self.total)
            self.reserve = growth + self.for_new_kernels
            self.margin = max(_MARGIN * left - growth, _LEAST_MARGIN * left, 0)
        return left - self.reserve - self.margin

    def free(self, count: Callable[[], Holdings]) -> float:
        """The bytes that an update may add to what is held at this moment. A CPU's tensors have to be counted."""
        free, held = devices.available(self.device), devices.allocated(self.device)
        if held is not None:  # the allocator rounds sizes up, and cannot use every gap
            return min(free - _GAPS * (held + free), ((self.cap or math.inf) - held) * (1 - _MARGIN))
        if self.cap is None:
            return free
        holdings = count()
        return min(free, self.cap - holdings.weights - holdings.gradients - holdings.optimizer - self._batch)

    def check_peak(self) -> None:
        """A batch has run. If it raised the peak above the cap, leave that much less room from now on."""
        earlier, self._earlier_peak = self._earlier_peak, None
        resident, self._earlier_resident = self._earlier_resident, 0
        peak = None if earlier is None else devices.peak(self.device)
        tuned, self.is_tuning = self.is_tuning, False
        if self.cap is None or earlier is None or peak is None or peak <= earlier or tuned:
            return
        tolerated = self.cap
        if self.device.type == "cpu":
            # Count what came and went. What stays may be code or caches, and what only went may be an earlier model.
            peak += self._lasting - max(resident, devices.resident())
            tolerated += _PROCESS_NOISE + _PROCESS_SLACK * self.cap
        if peak > tolerated:
            self.peak, self.overruns = peak, self.overruns + 1
            self._unseen += peak - self.cap

    def _note_growth(self, held: float, cap: float) -> None:
        """On a CPU, libraries keep kernels and buffers for each shape that they meet. Make room for those."""
        other = devices.process_memory() - held
        self._other = min(self._other, other)
        step = _LEAST_MARGIN * cap  # in steps, and never back, so that the slices keep their shapes
        grown = (other - self._other - self._mapped) // step * step
        self._growth = max(self._growth, min(grown, _MOST_GROWTH * cap))

    def give_up_reserve(self) -> bool:
        """Leave less room for the libraries, since training cannot do without it. False if none was left."""
        if not self._growth * self._shares[0]:
            return False
        del self._shares[0]
        return True

    def refresh(self) -> None:
        """Memory has run short. Look at the system again before the next attempt."""
        self._looked = -math.inf
