"""Finds out whether a submodule computes in half precision, and runs it in float32 without converting it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from slicewise.batch import tree
from slicewise.memory.holdings import HALF_TYPES
from slicewise.state.operations import Interceptor, Operation
from slicewise.state.trial import no_autocast

_LOOKUPS = frozenset({"embedding", "index", "index_select", "gather"})  # they round nothing, and a table is large
_CONVOLUTIONS = [getattr(torch, f"{kind}{axes}d") for kind in ("conv", "conv_transpose") for axes in (1, 2, 3)]


class Precision(Interceptor):
    """Notes whether any operation rounds its result to half precision."""

    half = False

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        result = self.proceed(operation, args, kwargs)
        self.half |= _is_half(result) and not operation.is_view
        return result


@contextmanager
def single_precision(device: torch.device) -> Iterator[None]:
    """A block without gradients, in which torch's own operations get float32 in place of half precision.

    Each weight is copied only for the operation that reads it, so this takes no second copy of the model.
    """
    with torch.no_grad(), no_autocast(device), _Convolutions(), _Operations():
        yield


class _Operations(Interceptor):
    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        if operation.is_view or getattr(operation.func, "namespace", None) != "aten":
            return self.proceed(operation, args, kwargs)
        if operation.name in _LOOKUPS and not operation.written:
            return self._widened(self.proceed(operation, args, kwargs))
        written = {name for _, name in operation.written}  # a copy of those would lose the write
        args = [a if name in written else self._widened(a) for name, a in zip(operation.arguments, args, strict=False)]
        kwargs = {name: a if name in written else self._widened(a) for name, a in kwargs.items()}
        return self.proceed(operation, args, kwargs)

    def _widened(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._widened(member) for member in argument]
        if _is_half(argument):
            cast = Operation(torch.ops.aten._to_copy.default)
            return self.proceed(cast, (argument,), {"dtype": torch.float32})  # so that a meter counts the copy
        return torch.float32 if isinstance(argument, torch.dtype) and argument in HALF_TYPES else argument


class _Convolutions(TorchFunctionMode):
    """A convolution compares the types of its input and its bias before it reaches a dispatch mode."""

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CONVOLUTIONS:
            args, kwargs = tree.map_tensors((args, kwargs), lambda t: t.float() if _is_half(t) else t)
        return func(*args, **(kwargs or {}))


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF_TYPES
