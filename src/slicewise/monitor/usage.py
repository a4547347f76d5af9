"""The memory in use on a device, read without resetting a counter or waiting for the device."""

from typing import NamedTuple

import psutil
import torch

from slicewise.memory import device as devices


class Usage(NamedTuple):
    """Bytes on a device. On a CPU they are those of the whole process, libraries and data included.

    Attributes:
        allocated: In use now.
        reserved: The same, plus what the allocator keeps for reuse.
        peak: The most in use since the process began, or since its owner last reset the counter.
    """

    allocated: int
    reserved: int
    peak: int


class Gauge:
    """Reads the usage of one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._most = 0

    def read(self) -> Usage:
        """The usage now. Where nothing counts the peak, it is the largest reading so far."""
        device = self._device
        allocated = devices.allocated(device)
        if allocated is None:
            reserved = psutil.Process().memory_info().rss
            allocated = max(reserved - devices.unused_heap(), 0)
        elif device.type == "mps":
            reserved = torch.mps.driver_allocated_memory()
        else:
            reserved = torch.get_device_module(device).memory_reserved(device)
        self._most = max(self._most, allocated)
        return Usage(allocated, reserved, max(devices.peak(device) or self._most, allocated))
