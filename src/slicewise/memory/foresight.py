"""Tells how large an operation's result will be, before it runs."""

import warnings
from typing import Any

import torch
from torch import Tensor

from slicewise.state.operations import Operation
from slicewise.torch_names import tree_leaves, tree_map_only


def result_bytes(operation: Operation, args: Any, kwargs: Any) -> int:
    """The bytes of the new tensors that an operation will return, by running it on the meta device; 0 if unknown."""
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
