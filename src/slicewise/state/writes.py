"""Sees which tensors an operation is about to overwrite, so that they can be copied first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from slicewise.state.operations import Interceptor, Observer, Operation, is_plain


class WriteWatcher(Interceptor):
    """Shows some observers each operation that writes, in a real call of the step. Compiled code stays compiled."""

    def __init__(self, observer: Observer, is_too_late: Callable[[], bool]) -> None:
        """Nothing is shown once it `is_too_late` to go back."""
        super().__init__()
        self.observers, self._is_too_late, self.sees_trials = [observer], is_too_late, False

    @classmethod
    @override
    def ignore_compile_internals(cls) -> bool:
        return True

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        if operation.written and not (self.paused or self._is_too_late()):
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
