"""Importing this, before torch, loads the device and makes `torch.cuda` describe it."""

import ctypes
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

from tests.simulated_gpu import build

assert "torch" not in sys.modules, "the simulated GPU must be loaded before torch"
_library = ctypes.PyDLL(str(build.library()))

import numpy as np  # noqa: E402
import torch  # noqa: E402
import torch._dynamo  # noqa: E402  (it lists the functions of `torch.cuda` on import, and needs the real ones)

from tests.simulated_gpu import kernels  # noqa: E402


def _variable(name):
    cell = ctypes.c_int64.in_dll(_library, f"sim_{name}")
    return property(lambda _: cell.value, lambda _, value: setattr(cell, "value", int(value)))


class Card:
    """The device's counters and switches. memory.h and device.cpp say what each means."""

    limit, reserved, allocated, peak = map(_variable, ("limit", "reserved", "allocated", "peak"))
    failures, caching = map(_variable, ("failures", "caching"))
    assertions, warn_of_syncs = map(_variable, ("assertions", "warn_of_syncs"))

    def __init__(self):
        self.resize(self.limit)

    def resize(self, size):
        """Make it a card of so many bytes."""
        self.total = int(size)
        self.set_fraction(1.0)

    def set_fraction(self, fraction, device=None):
        self.fraction, self.limit = fraction, fraction * self.total

    @property
    def last_assertion(self):
        return (ctypes.c_char * 400).in_dll(_library, "sim_last_assertion").value.decode()


card = Card()


def _nothing(*args, **kwargs):
    pass


class _Stream:
    """Everything runs at once, so streams and events have nothing to do."""

    __init__ = wait_stream = wait_event = synchronize = record_event = _nothing


class _Selection(nullcontext):
    """There is one device and one stream to select."""


_STATE_BYTES, _STREAM = len(torch.get_rng_state()), _Stream()


def _get_rng_state(device=None):
    state = np.empty(_STATE_BYTES, np.uint8)
    _library.sim_read_generator(ctypes.c_void_p(state.ctypes.data))
    return torch.from_numpy(state)


def _set_rng_state(state, device=None):
    _library.sim_write_generator(ctypes.c_void_p(state.data_ptr()))


def _memory_stats(device=None):
    return {
        "allocated_bytes": {"all": {"current": card.allocated, "peak": card.peak}},
        "reserved_bytes": {"all": {"current": card.reserved}},
    }


_FUNCTIONS = {
    **dict.fromkeys(("_lazy_init", "init", "set_device", "synchronize"), _nothing),
    **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), lambda *args, **kwargs: True),
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "current_stream": lambda device=None: _STREAM,
    "is_current_stream_capturing": lambda: False,
    "get_device_capability": lambda device=None: (7, 0),
    "get_device_name": lambda device=None: "simulated",
    "get_device_properties": lambda device=None: SimpleNamespace(total_memory=card.total, major=7, minor=0),
    "set_sync_debug_mode": lambda mode: setattr(card, "warn_of_syncs", mode == "warn"),
    "empty_cache": lambda: _library.sim_empty_cache(),
    "mem_get_info": lambda device=None: (card.total - card.reserved, card.total),
    "memory_allocated": lambda device=None: card.allocated,
    "memory_stats_as_nested_dict": _memory_stats,
    "memory_reserved": lambda device=None: card.reserved,
    "max_memory_allocated": lambda device=None: card.peak,
    "reset_peak_memory_stats": lambda device=None: setattr(card, "peak", card.allocated),
    "get_per_process_memory_fraction": lambda device=None: card.fraction,
    "set_per_process_memory_fraction": card.set_fraction,
    **dict.fromkeys(("manual_seed", "manual_seed_all"), lambda seed: _library.sim_seed(ctypes.c_uint64(seed))),
    "get_rng_state": _get_rng_state,
    "set_rng_state": _set_rng_state,
    "get_rng_state_all": lambda: [_get_rng_state()],
    "set_rng_state_all": lambda states: _set_rng_state(states[0]),
}
for _name, _function in _FUNCTIONS.items():
    setattr(torch.cuda, _name, partial(_function))  # Dynamo refuses one function under two names
torch.cuda.Stream, torch.cuda.stream, torch.cuda.device = _Stream, _Selection, _Selection
torch.Tensor.record_stream = _nothing
torch._C._cuda_getCurrentRawStream = lambda device: 0


def _clone_storage(storage):
    """This build cannot construct a CUDA storage from Python, which `deepcopy` does."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


torch.UntypedStorage.clone = _clone_storage
_kernels = kernels.register()
