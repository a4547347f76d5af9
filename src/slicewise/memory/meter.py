"""Measures the memory that a piece of code needs, operation by operation.

The meter counts the storages that operations return for as long as they live, and adds what each kernel
allocates for itself. It works alike on every device and leaves the allocator's peak counters alone.
"""

import gc
import math
import sys
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from typing_extensions import override

from slicewise.memory import device as devices
from slicewise.memory.foresight import Rehearsals, most_bytes, result_bytes
from slicewise.state import graph
from slicewise.state.collectives import is_reducing
from slicewise.state.operations import Interceptor, Operation, active_interceptors, is_plain
from slicewise.state.patch import patched

_USED_UP = "The memory budget is used up."
_CUDA_BLOCK = 512
_UNSPLIT = 2**20  # CUDA's allocator leaves a remainder of up to this in a block that is larger than this
_MOST_SELECTED = 16  # times what a selection has taken
_TUNERS = ("triton.testing", "triton.runtime.autotuner", "torch._inductor.runtime.benchmarking")
_OPTIONS = (int, float, type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_DROPOUT_STATE = "_cudnn_init_dropout_state"  # cuDNN keeps one, in place of the last
_DEPENDS_ON_VALUES = frozenset({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})
_MAKE_ZEROS = frozenset({"sum", "mean", "mul", "view", "select", "detach"})
_PACKING = "_pack_padded_sequence"  # it lacks such a tag


class OverBudget(torch.OutOfMemoryError):
    """A meter's limit was passed. The device itself may have memory left."""

    def __init__(self, *args: object, by_workspace: bool = False, call: int = 0, needed: int = 0) -> None:
        """It was a `call` with this hash of its operator and shapes that `needed` so many bytes.

        If `by_workspace`, the tensors alone would have fitted.
        """
        super().__init__(*args)
        self.by_workspace, self.call, self.needed = by_workspace, call, needed


class _Followed(weakref.ref[torch.UntypedStorage]):
    """A storage that a meter counts."""

    __slots__ = ("key", "size")
    key: int
    size: int


class Meter(Interceptor):
    """Records how many bytes are held on a device, beyond those held at the start.

    Attributes:
        trace: The most held during each operation.
        highest: The most held anywhere.
        saw_layers: An operation has used a weight, other than to make a zero of it, as a step may that skips its batch.
        saw_backward: One has run in a backward pass.
        stop: Makes the error that it has raised last, until the attempt has been freed.
    """

    sees_inside_composites = True

    def __init__(self, device: torch.device, limit: float = math.inf, guards: bool = False) -> None:
        """An operation that passes `limit` bytes raises `OverBudget`: before it runs, if that can be foreseen.

        A meter that `guards` a real run, and does not measure for a prediction, ignores trials. It also counts what the
        allocator has added to each block, which is no line that could be extended to other sizes.
        """
        super().__init__()
        self.device, self.limit, self.guards, self.sees_trials = device, limit, guards, not guards
        self.highest = 0
        self.saw_layers = self.saw_backward = False
        self.stop: Callable[[], OverBudget] | None = None
        self._selections: list[tuple[int, float]] = []  # the level before each, and how much larger it could have been
        self._allocated = devices.allocated(device) if guards and device.type == "cuda" else None
        self.trace: list[int] = []
        self._kind = device.type
        self._level = 0
        self._live: dict[int, _Followed] = {}
        self._freed: list[_Followed] = []
        self._rehearsals = Rehearsals(lambda run: _with_peak(run, device)[1] or 0)
        self._without_workspace: set[tuple[Any, ...]] = set()

    @property
    def level(self) -> int:
        """The bytes held now."""
        while self._freed:
            followed = self._freed.pop()
            self._level -= followed.size
            if self._live.get(followed.key) is followed:
                del self._live[followed.key]
        return self._level

    @property
    def peak(self) -> int:
        """The most that was held."""
        return max(self.trace, default=0)

    @property
    def worst(self) -> float:
        """What `highest` could be with other values, on which the size of `x[mask]` and of all after it depends."""
        return self.highest + max(
            ((self.highest - level) * (factor - 1) for level, factor in self._selections), default=0
        )

    @property
    def selections(self) -> int:
        """How many results so far have had a size that depends on values."""
        return len(self._selections)

    def assume(self, most: int, level: int) -> None:
        """Operations that it has not seen have held so many bytes at `most`, and have left it at this `level`."""
        unseen = level - self.level
        self._level += unseen
        self._record(None, most, grew=False)

    def count(self, tensors: Iterable[Tensor]) -> None:
        """Before the first operation: count some tensors that exist already, for as long as they live."""
        allocated, self._allocated = self._allocated, None
        self.highest = counted = self._follow(list(tensors), [])
        self._allocated = None if allocated is None else allocated - counted

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        if not self.saw_layers and not self.paused and operation.name not in _MAKE_ZEROS:
            self.saw_layers = any(isinstance(leaf, torch.nn.Parameter) for leaf in tree_leaves(args))
        if operation.is_view or operation.name == _DROPOUT_STATE or self.paused or _times_a_kernel(operation):
            return self.proceed(operation, args, kwargs)
        self.saw_backward = self.saw_backward or graph.in_backward()
        before, unseen = self.level, 0
        given: list[Tensor] = []
        with torch._C.DisableTorchFunction():
            call = operation, _describe((*args, *kwargs.values()), given)
        if self.limit < math.inf and before + most_bytes(operation, given, self.device) > self.limit:
            unseen = self._unseen()
            before += unseen
            self._foresee(operation, args, kwargs, call, before)
        # Looking for a workspace costs more than most operations do, and deep models repeat their calls.
        if call in self._without_workspace or self._autotunes(operation):
            result, during = self.proceed(operation, args, kwargs), None
        else:
            result, during = _with_peak(partial(self.proceed, operation, args, kwargs), self.device)
        with torch._C.DisableTorchFunction():
            made = self._follow(result, given)
        by_values = not _DEPENDS_ON_VALUES.isdisjoint(operation.tags) or operation.name == _PACKING
        if during is not None and during <= made and operation.arguments and not by_values:
            self._without_workspace.add(call)
        if by_values and given and (operation.name != "index" or any(t.dtype is torch.bool for t in given[1:])):
            self._note_selection(before, given[0], result)
        self._record(
            call, self.level + unseen, before + (made if during is None else during), grew=bool(made or during)
        )
        return result

    def _unseen(self) -> int:
        """What the allocator has handed out beyond the count, as to a trial or to a library. It is slow to ask."""
        if self._allocated is None:
            return 0
        return max((devices.allocated(self.device) or 0) - self._allocated - self.level, 0)

    def _note_selection(self, level: int, source: Tensor, result: Any) -> None:
        selected = result[0] if isinstance(result, tuple) else result
        if isinstance(selected, Tensor):
            self._selections.append((level, min(max(source.numel() / max(selected.numel(), 1), 1), _MOST_SELECTED)))

    def _foresee(self, operation: Operation, args: Any, kwargs: Any, call: tuple[Any, ...], before: int) -> None:
        """Stop before an operation that would pass the limit."""
        tensors = result_bytes(operation, args, kwargs, call, self.device)
        if self._allocated is not None and tensors > _UNSPLIT:
            tensors += _UNSPLIT
        if before + tensors > self.limit:
            self._record(call, before + tensors)
        elif call not in self._without_workspace and not self._autotunes(operation):
            expected = before + self._rehearsals.peak(operation, args, kwargs, tensors, self.limit - before)
            if expected > self.limit:
                self._record(call, before + tensors, expected)

    def _record(self, call: Hashable, tensors: int, with_workspace: int = 0, grew: bool = True) -> None:
        most = max(tensors, with_workspace)
        self.highest = max(self.highest, most)
        self.trace.append(most)
        if most > self.limit and grew and not (self.guards and is_reducing()):  # DDP could not go on from there
            # The error itself is not kept: its traceback would hold the call's tensors.
            self.stop = partial(OverBudget, _USED_UP, by_workspace=tensors <= self.limit, call=hash(call), needed=most)
            raise self.stop()

    def _autotunes(self, operation: Operation) -> bool:
        """Whether cuDNN may try every algorithm here. It takes what is free for that, which is no measure of need."""
        return "convolution" in operation.name and self._kind == "cuda" and torch.backends.cudnn.benchmark

    def _follow(self, result: Any, given: list[Tensor]) -> int:
        """Count the new storages in a result for as long as they live. Returns their bytes."""
        if isinstance(result, list | tuple):
            return sum(self._follow(member, given) for member in result)
        if not _has_storage(result) or not (result.is_cpu if self._kind == "cpu" else result.device.type == self._kind):
            return 0
        storage = result.untyped_storage()
        known = self._live.get(storage._cdata)
        if known is not None and known() is not None:
            return 0
        for tensor in given:
            if tensor.untyped_storage() is storage:
                return 0
        # The callback is not Python code, in which Ctrl-C could be raised only to be ignored.
        followed = self._live[storage._cdata] = _Followed(storage, self._freed.append)
        followed.key, followed.size = storage._cdata, storage.nbytes()
        if self._kind not in ("cpu", "meta"):
            followed.size = math.ceil(followed.size / _CUDA_BLOCK) * _CUDA_BLOCK
        if self._allocated is not None and followed.size > _UNSPLIT:
            followed.size += min(max(self._unseen() - followed.size, 0), _UNSPLIT)
        self._level += followed.size
        return int(followed.size)


def active_meters() -> list[Meter]:
    """Those that see this thread's operations."""
    return [mode for mode in active_interceptors() if isinstance(mode, Meter)]


def raise_if_caught() -> None:
    """A step has returned. If its own `except` has caught a meter's error, that was not meant for it."""
    for meter in active_meters():
        if meter.stop is not None:
            raise meter.stop()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A block that cannot be undone half way. If it passes a meter's limit, `OverBudget` comes after it."""
    meters = active_meters()
    with ExitStack() as stack:
        for meter in meters:
            stack.enter_context(patched(meter, "limit", math.inf))
        yield
    for meter in meters:
        if meter.highest > meter.limit:
            meter.stop = partial(OverBudget, _USED_UP)
            raise meter.stop()


def _times_a_kernel(operation: Operation) -> bool:
    """Whether Triton's autotuner is making the large buffer with which it flushes the caches between timings."""
    if operation.name != "empty" or "triton" not in sys.modules:
        return False
    return any(frame.f_globals.get("__name__") in _TUNERS for frame, _ in traceback.walk_stack(None))


def _describe(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """All about some arguments that a kernel's workspace can depend on. Their dense tensors are added to `tensors`."""
    found: list[Any] = []
    for value in values:
        if _has_storage(value):
            tensors.append(value)
            found += value.shape, value.stride(), value.dtype, value.is_cpu
        elif isinstance(value, list | tuple):
            found.append(_describe(value, tensors))
        elif isinstance(value, _OPTIONS):
            found.append(value)
        else:
            found.append(object())  # equal to nothing, so such a call is always measured
    return tuple(found)


def _has_storage(value: Any) -> bool:
    return is_plain(value) and value.layout is torch.strided and not value.is_nested


def _with_peak(operation: Callable[[], Any], device: torch.device) -> tuple[Any, int | None]:
    """Run one operation, and report the most that it had allocated at once: a convolution's workspace is large.

    Of torch's profilers only the legacy one starts in microseconds. While any profiler runs, or in a torch
    without that one, workspaces go uncounted.
    """
    autograd: Any = torch.autograd
    available = _PROFILE_MEMORY is not None
    if device.type not in ("cpu", "cuda") or not available or autograd._profiler_enabled():
        return operation(), None
    collecting = gc.isenabled()
    try:  # Ctrl-C can come between any two lines
        gc.disable()  # the profiler prints a complaint when a tensor from before its start is freed
        autograd._enable_profiler_legacy(_PROFILE_MEMORY)
        result = operation()
    finally:
        try:
            threads = autograd._disable_profiler_legacy() if autograd._profiler_enabled() else []
        finally:
            if collecting:
                gc.enable()
    events = (event for thread in threads for event in thread if event.kind() == "memory_alloc")
    changes = (event.cpu_memory_usage() if device.type == "cpu" else event.cuda_memory_usage() for event in events)
    return result, max(accumulate(changes), default=0)


def _profiler_config() -> Any:
    autograd: Any = torch.autograd
    try:
        experimental = torch._C._profiler._ExperimentalConfig()
        return autograd.ProfilerConfig(autograd.ProfilerState.CPU, False, True, False, False, False, experimental)
    except (AttributeError, TypeError):
        return None


_PROFILE_MEMORY = _profiler_config()
