"""Tells how much memory an operation will take, before it runs."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from slicewise.state.operations import Operation, is_plain
from slicewise.torch_names import tree_leaves, tree_map_only

_MOST_EXPANSION = 256  # how many times larger than its inputs an operation's memory is expected to be, at most
_MOST_KNOWN = 4096
_LEAST_REHEARSED = 8  # rows
_SHARED_BY_ROWS = ("weight", "bias", "mat2")
_known: dict[Hashable, int] = {}  # a meta kernel can take milliseconds, and each measurement repeats the last


def most_bytes(operation: Operation, given: Sequence[Tensor], device: torch.device) -> float:
    """A quick bound on what an operation on some tensors takes."""
    if "device" in operation.arguments:  # it makes a tensor of any size, or brings one
        return math.inf
    with torch._C.DisableTorchFunction():
        own = [tensor for tensor in given if tensor.device.type == device.type]
        size = sum(tensor.nbytes for tensor in own)
        if not own or not own[0].is_floating_point():
            return _MOST_EXPANSION * size
        if torch.Tag.pointwise in operation.tags and any(tensor.shape != own[0].shape for tensor in own):
            return math.inf if sum(tensor.numel() > 1 for tensor in own) > 1 else size  # broadcasting can square it
    alike = torch.Tag.pointwise in operation.tags or operation.name == "cat" or "batch_norm" in operation.name
    return size if alike else _MOST_EXPANSION * size


def result_bytes(operation: Operation, args: Any, kwargs: Any, call: Hashable, device: torch.device) -> int:
    """The bytes of the new tensors that an operation will return; 0 if unknown. `call` is all that they depend on."""
    first = next((leaf for leaf in args if isinstance(leaf, Tensor)), None)
    target = kwargs.get("device") or (first.device if first is not None else None)
    if target is not None and target.type != device.type:
        return 0
    if call not in _known:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[call] = _on_meta_device(operation, args, kwargs)
    return _known[call]


def rehearsed_peak(operation: Operation, args: Any, kwargs: Any, peak_of: Callable[[Callable[[], Any]], int]) -> int:
    """What an operation will take with its kernel's workspace, by two runs on a few rows; 0 if those cannot tell.

    A convolution on a CPU can take many times its result. `peak_of` runs a function, and gives the most that it held.
    """
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    harmless = not (
        operation.written or operation.draws or operation.pointwise or "running_mean" in operation.arguments
    )
    if not (tensors and harmless and _is_aten(operation)) or any(map(_may_index, tensors)):
        return 0
    named = zip(operation.arguments, args, strict=False)
    by_rows = [at for at, (name, value) in enumerate(named) if name not in _SHARED_BY_ROWS and _has_rows(value)]
    rows = max((len(args[at]) for at in by_rows), default=0)
    if rows < _LEAST_REHEARSED:
        return 0

    def run(count: int) -> int:
        few = [value[:count] if at in by_rows and len(value) == rows else value for at, value in enumerate(args)]
        return peak_of(lambda: operation.run(*few, **kwargs))

    count = max(2, rows // 64)
    try:
        with torch._C.DisableTorchFunction():
            small, large = run(count), run(2 * count)
    except (RuntimeError, IndexError, ValueError):  # its first axis is tied to something else
        return 0
    return large + (large - small) * (rows - 2 * count) // count


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1


def _may_index(tensor: Tensor) -> bool:
    return not (is_plain(tensor) and tensor.layout is torch.strided and tensor.is_floating_point()) or tensor.is_nested


def _is_aten(operation: Operation) -> bool:
    """Other operators may communicate, or run the user's code."""
    return getattr(operation.func, "namespace", None) == "aten"


def _on_meta_device(operation: Operation, args: Any, kwargs: Any) -> int:
    if not _is_aten(operation) or operation.written:
        return 0
    if "device" in operation.arguments:
        kwargs = {**kwargs, "device": torch.device("meta"), "pin_memory": None}
        kwargs = {name: value for name, value in kwargs.items() if name in operation.arguments and name != "generator"}
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            args, kwargs = tree_map_only(Tensor, _without_data, (args, kwargs))
            made = _storages(operation.func(*args, **kwargs)) - _storages((args, kwargs))
        except Exception:  # there is no meta kernel, or the size depends on values
            return 0
    return sum(storage.nbytes() for storage in made)


def _without_data(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}
