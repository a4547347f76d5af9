"""Tells how much memory an operation will take, before it runs."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from slicewise.state.operations import Operation, is_plain

_MOST_EXPANSION = 256  # how many times larger than its inputs an operation's memory is expected to be, at most
_MOST_KNOWN = 4096
_LEAST_REHEARSED = 8  # rows
_MARGIN = 2  # on what a like call has taken
_SHARED_BY_ROWS = ("weight", "bias", "mat2")
_UNCHECKED = ("mkldnn_", "cudnn_", "_cudnn_", "miopen_", "_thnn_")  # they trust their shapes to agree, and crash if not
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


class Rehearsals:
    """Finds what operations take with their kernels' workspaces. A CPU's convolution can take many times its result.

    Args:
        peak_of: Runs a function, and gives the most that it held.
    """

    def __init__(self, peak_of: Callable[[Callable[[], Any]], int]) -> None:
        self._peak_of = peak_of
        self._ratios: dict[Hashable, float] = {}  # of the peak to the arguments and the result, for each kind of call

    def peak(self, operation: Operation, args: Any, kwargs: Any, result: int, room: float) -> int:
        """The bytes that an operation with such a `result` will take; 0 if that is unknown, or well within the room."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not (tensors and _is_harmless(operation)) or any(map(_may_index, tensors)):
            return 0
        given = dict(zip(operation.arguments, args, strict=False))
        kernel = given["weight"].shape[2:] if isinstance(given.get("weight"), Tensor) else None
        kind, size = (operation, tensors[0].dtype, kernel), max(1, result + sum(tensor.nbytes for tensor in tensors))
        # A library keeps a kernel for each shape that it has met, so rehearse no more than is needed.
        if _MARGIN * self._ratios.get(kind, math.inf) * size <= room:
            return 0
        with torch._C.DisableTorchFunction():
            found = self._extrapolated(operation, given, kwargs)
        self._ratios[kind] = max(self._ratios.get(kind, 0), found / size)
        return found

    def _extrapolated(self, operation: Operation, given: dict[str, Any], kwargs: Any) -> int:
        """By two runs on a few rows."""
        axis = _axis_of_rows([value for value in given.values() if isinstance(value, Tensor)])
        lengths = {
            name: value.shape[axis] for name, value in given.items() if name not in _SHARED_BY_ROWS and _has_rows(value)
        }
        rows = max(lengths.values(), default=0)
        if rows < _LEAST_REHEARSED:
            return 0

        def run(count: int) -> int:
            few = [_first(value, axis, count) if lengths.get(name) == rows else value for name, value in given.items()]
            return self._peak_of(lambda: operation.run(*few, **kwargs))

        count = max(2, rows // 64)
        try:
            small, large = run(count), run(2 * count)
        except (RuntimeError, IndexError, ValueError):  # that axis is tied to something else
            return 0
        return large + (large - small) * (rows - 2 * count) // count


def _is_harmless(operation: Operation) -> bool:
    """Whether it can run once more, and may have a workspace. Batch norm writes without saying so."""
    changes_state = operation.written or operation.draws or "running_mean" in operation.arguments
    return _is_aten(operation) and not (changes_state or operation.pointwise or operation.name.startswith(_UNCHECKED))


def _axis_of_rows(tensors: list[Tensor]) -> int:
    """The first, unless that is short, as in a batch of one. Another can be cut only where all shapes agree."""
    if len({tensor.shape for tensor in tensors}) != 1:
        return 0
    return next((axis for axis, length in enumerate(tensors[0].shape) if length >= _LEAST_REHEARSED), 0)


def _first(tensor: Tensor, axis: int, count: int) -> Tensor:
    """Some rows, with no gaps that the whole lacks: a kernel would copy them, which would pass for its workspace."""
    rows = tensor.narrow(axis, 0, count)
    return rows.contiguous() if tensor.is_contiguous() else rows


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
