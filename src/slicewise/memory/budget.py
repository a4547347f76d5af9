"""The room that a batch has for its activations."""

import math
import time

import torch

from slicewise.memory import device as devices
from slicewise.memory.holdings import Holdings
from slicewise.memory.units import Cap

_MARGIN = 0.96  # for what differs between batches of one shape
_REFRESH = 0.25  # seconds between looks at the system, which cost about a millisecond


class Budget:
    """All that training may hold on a device: the user's cap, or else what the device has.

    Attributes:
        cap: The user's cap in bytes, if there is one.
        total: The budget as of the last batch.
    """

    def __init__(self, cap: Cap | None, device: torch.device) -> None:
        self.device = device
        self.cap = None if cap is None else cap.amount * (devices.capacity(device) if cap.relative else 1)
        self.total = self.cap or math.inf
        self._has = math.inf
        self._looked = -math.inf

    @property
    def strict(self) -> bool:
        """Whether going over must be foreseen: no allocator enforces a cap, and Linux kills rather than raises."""
        return self.cap is not None or self.device.type == "cpu"

    def room(self, holdings: Holdings) -> float:
        """The bytes left beside what is held now and what the optimizer will add."""
        held = devices.allocated(self.device)
        if held is None:
            held = holdings.weights + holdings.gradients + holdings.optimizer + holdings.batch
        if time.monotonic() - self._looked > _REFRESH:
            self._looked = time.monotonic()
            has = held + devices.available(self.device)
            if not 0.97 * has <= self._has <= 1.03 * has:  # small drifts must not change the slices' shapes
                self._has = has
        self.total = min(self.cap or math.inf, self._has)
        return (self.total - held - holdings.optimizer_to_come) * (_MARGIN if self.total == self.cap else 1)

    def refresh(self) -> None:
        """Look at the system again before the next batch."""
        self._looked = -math.inf
