"""Measures the memory that a piece of code needs, operation by operation.

The meter counts the storages that operations return for as long as they live, and adds what each kernel
allocates for itself. It works alike on every device and leaves the allocator's peak counters alone.
"""

import gc
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves
from typing_extensions import override

_CUDA_BLOCK = 512
_DROPOUT_STATE = torch.ops.aten._cudnn_init_dropout_state.default  # cuDNN keeps one, in place of the last


class OverBudget(torch.OutOfMemoryError):
    """A meter's limit was passed. The device itself may have memory left."""


class Meter(TorchDispatchMode):
    """Records how many bytes are held on a device, beyond those held at the start.

    Attributes:
        level: The bytes held now.
        trace: The most held during each operation outside `sliced` blocks.
        inner: The same inside such blocks, less what was held on entering them.
        held: The positions in `trace` at which such a block began or ended.
    """

    def __init__(self, device: torch.device, limit: float = math.inf) -> None:
        """Past `limit` bytes, an operation raises `OverBudget`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self.limit = device, limit
        self.level = 0
        self.trace: list[int] = []
        self.inner: list[int] = []
        self.held: list[int] = []
        self._base: int | None = None
        self._live: dict[int, weakref.ref[Any]] = {}

    @property
    def peak(self) -> int:
        """The most that was held outside `sliced` blocks."""
        return max(self.trace, default=0)

    @override
    def __enter__(self) -> "Meter":
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or func is _DROPOUT_STATE:
            return func(*args, **(kwargs or {}))
        before = self.level
        operation = partial(func, *args, **(kwargs or {}))
        result, during = (operation(), 0) if self._autotunes(func) else _with_peak(operation, self.device)
        given = {storage._cdata for storage in self._storages((args, kwargs))}
        for storage in self._storages(result):
            if storage._cdata not in given and storage._cdata not in self._live:
                self._follow(storage)
        most = max(self.level, before + during)
        if self._base is None:
            self.trace.append(most)
        else:
            self.inner.append(most - self._base)
        if most > self.limit:
            raise OverBudget("The memory budget is used up.")
        return result

    def _autotunes(self, func: Any) -> bool:
        """Whether cuDNN may try every algorithm here. It takes what is free for that, which is no measure of need."""
        return self.device.type == "cuda" and torch.backends.cudnn.benchmark and "convolution" in func.name()

    def _storages(self, values: Any) -> Iterator[torch.UntypedStorage]:
        for value in tree_leaves(values):
            plain = isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
            if plain and value.device.type == self.device.type and value.layout == torch.strided:
                yield value.untyped_storage()

    def _follow(self, storage: torch.UntypedStorage) -> None:
        key, size = storage._cdata, storage.nbytes()
        if self.device.type != "cpu":
            size = math.ceil(size / _CUDA_BLOCK) * _CUDA_BLOCK

        def freed(_: object) -> None:
            self.level -= size
            del self._live[key]

        self.level += size
        self._live[key] = weakref.ref(storage, freed)

    def _mark(self) -> None:
        self.held.append(len(self.trace))
        self.trace.append(self.level)


@contextmanager
def sliced(keeps: bool = False) -> Iterator[None]:
    """Tell the active meters that the memory of this block depends on the slice size, not on the batch's.

    With `keeps`, what the block leaves behind belongs to the whole batch and was held while it ran.
    """
    meters = [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Meter) and mode._base is None]
    for meter in meters:
        meter._mark()
        meter._base = meter.level
    try:
        yield
    finally:
        for meter in meters:
            meter._base = None
            if keeps:
                meter._mark()


def _with_peak(operation: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """Run one operation, and report the most that it had allocated at once: a convolution's workspace is large.

    Of torch's profilers only the legacy one starts in microseconds. While any profiler runs, or in a torch
    without that one, workspaces go uncounted.
    """
    autograd: Any = torch.autograd
    if device.type not in ("cpu", "cuda") or autograd._profiler_enabled() or _PROFILE_MEMORY is None:
        return operation(), 0
    collecting = gc.isenabled()
    gc.disable()  # the profiler prints a complaint when a tensor from before its start is freed
    autograd._enable_profiler_legacy(_PROFILE_MEMORY)
    try:
        result = operation()
    finally:
        threads = autograd._disable_profiler_legacy()
        if collecting:
            gc.enable()
    events = (event for thread in threads for event in thread if event.kind() == "memory_alloc")
    changes = (event.cpu_memory_usage() if device.type == "cpu" else event.cuda_memory_usage() for event in events)
    return result, max(accumulate(changes), default=0)


def _profiler_config() -> Any:
    autograd: Any = torch.autograd
    try:
        autograd._enable_profiler_legacy  # noqa: B018
        experimental = torch._C._profiler._ExperimentalConfig()
        return autograd.ProfilerConfig(autograd.ProfilerState.CPU, False, True, False, False, False, experimental)
    except (AttributeError, TypeError):
        return None


_PROFILE_MEMORY = _profiler_config()
