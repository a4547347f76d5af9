"""Tells how large an operation's result will be, before it runs."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from slicewise.state.operations import Operation
from slicewise.torch_names import tree_leaves, tree_map_only

_MOST_EXPANSION = 256  # how many times larger than its inputs a result is expected to be, at most
_MOST_KNOWN = 4096
_known: dict[Hashable, int] = {}  # a meta kernel can take milliseconds, and each measurement repeats the last


def most_bytes(operation: Operation, given: Sequence[Tensor], device: torch.device) -> int:
    """A quick bound on what an operation on some tensors returns."""
    with torch._C.DisableTorchFunction():
        own = [tensor for tensor in given if tensor.device.type == device.type]
        size = sum(tensor.nbytes for tensor in own)
        if not own or not own[0].is_floating_point():
            return _MOST_EXPANSION * size
        alike = torch.Tag.pointwise in operation.tags and all(tensor.shape == own[0].shape for tensor in own)
    return size if alike or operation.name == "cat" or "batch_norm" in operation.name else _MOST_EXPANSION * size


def result_bytes(operation: Operation, args: Any, kwargs: Any, call: Hashable) -> int:
    """The bytes of the new tensors that an operation will return; 0 if unknown. `call` is all that they depend on."""
    if call not in _known:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[call] = _on_meta_device(operation, args, kwargs)
    return _known[call]


def _on_meta_device(operation: Operation, args: Any, kwargs: Any) -> int:
    is_aten = getattr(operation.func, "namespace", None) == "aten"  # others may communicate, or run the user's code
    if not is_aten or operation.written or kwargs.get("device") is not None:
        return 0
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
