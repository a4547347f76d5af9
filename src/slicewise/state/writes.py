"""What an operation is about to overwrite, so that just that can be saved."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from slicewise.state.operations import Interceptor, Observer, Operation, is_plain

_BY_INDICES = ("index_put_", "_index_put_impl_")
_BY_ROWS = ("index_copy_", "index_add_", "index_fill_", "index_reduce_")
_BY_ELEMENTS = ("scatter_", "scatter_add_", "scatter_reduce_")


class Write(NamedTuple):
    """The bytes that were saved before a write, and what puts them back."""

    size: int
    undo: Callable[[], object]


class WriteWatcher(Interceptor):
    """Shows some observers each operation that writes, in a real call of the step. Compiled code stays compiled."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.observers, self.sees_trials = [observer], False

    @classmethod
    @override
    def ignore_compile_internals(cls) -> bool:
        return True

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        if operation.written and not self.paused:
            with torch._C.DisableTorchFunction(), self.through_outer():  # a meter counts the copies
                for observer in self.observers:
                    observer(operation, args, kwargs)
        return self.proceed(operation, args, kwargs)


def targets(operation: Operation, args: Any, kwargs: Any) -> list[Tensor]:
    """The dense tensors that an operation writes to."""
    found: list[Any] = []
    for position, name in operation.written:
        given = args[position] if position < len(args) else kwargs.get(name)
        found += given if isinstance(given, list | tuple) else [given]
    return [tensor for tensor in found if is_plain(tensor) and tensor.layout == torch.strided]


def partial_undo(operation: Operation, args: Any, target: Tensor, most: int) -> Write | None:
    """Save the part of `target` that an operation will write to. None if that is more than `most` bytes."""
    name, alias = operation.name, target.data
    undo: Callable[[Tensor], object]
    if name in _BY_INDICES:
        indices = [None if index is None else index.clone() for index in args[1]]
        old, undo = torch.ops.aten.index(alias, indices), partial(torch.ops.aten.index_put_, alias, indices)
    elif name in _BY_ROWS or name == "embedding_renorm_":
        axis, index = args[1:3] if name in _BY_ROWS else (0, args[1])
        rows = index.flatten().long() % alias.shape[axis]
        if len(rows) * math.ceil(alias.nbytes / alias.shape[axis]) > most:
            return None
        old, undo = alias.index_select(axis, rows), partial(alias.index_copy_, axis, rows)
    elif name in _BY_ELEMENTS:
        old, undo = alias.gather(args[1], args[2]), partial(alias.scatter_, args[1], args[2].clone())
    elif alias.nbytes <= most:  # a view of a few rows
        old, undo = alias.clone(), alias.copy_
    else:
        return None
    return Write(old.nbytes, partial(undo, old)) if old.nbytes <= most else None
