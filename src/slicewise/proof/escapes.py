"""The ways out of a tensor that no dispatch mode sees: its values, its memory, and the size of a selection."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from slicewise.proof.places import caller
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.trace import Trace, running
from slicewise.state.patch import never_compiled, overridden

_BASE: Any = torch._C.TensorBase


@contextmanager
def escapes_watched(trace: Trace) -> Iterator[None]:
    """A block in which the running trace is shown what leaves a tensor."""
    with ExitStack() as stack:

        def watch_sizes() -> None:  # only once it is needed, since every read of a size then costs a call
            trace.on_selection = lambda: None
            for name, reader in _SIZES.items():
                stack.enter_context(overridden(Tensor, name, reader))

        for name, reader in _VALUES.items():
            stack.enter_context(overridden(Tensor, name, reader))
        trace.on_selection = watch_sizes
        yield


def _values(name: str, original: Callable[..., Any], by_value: bool) -> Callable[..., Any]:
    @never_compiled
    def read(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        trace = running.trace
        if trace is None or trace.paused:
            return original(tensor, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            tensor = trace.pull(tensor, name, caller(sys._getframe(1)), by_value)
        with trace.pausing():
            return original(tensor, *args, **kwargs)

    read.__name__ = name
    return read


def _size(name: str, original: Callable[..., Any], dims: Callable[..., Any] = lambda *_, **__: None) -> Any:
    @never_compiled
    def read(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        trace, frame = running.trace, sys._getframe(1)
        if trace is not None and not trace.paused and not frame.f_globals.get("__name__", "").startswith(_NOT_USERS):
            with trace.pausing(), torch._C.DisableTorchFunction():
                role, dim, rank = trace.marks.role(tensor), dims(*args, **kwargs), tensor.ndim
            if isinstance(role, Split) and role.selected and (dim is None or dim % rank == role.dim):
                trace.object(Mixed("gives Python the size of a selection of samples", name, caller(frame).place))
        return original(tensor, *args, **kwargs)

    return read


_NOT_USERS = ("torch.", "slicewise.")
_VALUES = {
    "tolist": _values("tolist", _BASE.tolist, by_value=True),
    "numpy": _values("numpy", _BASE.numpy, by_value=True),
    "data_ptr": _values("data_ptr", _BASE.data_ptr, by_value=False),
    "__dlpack__": _values("__dlpack__", Tensor.__dlpack__, by_value=False),
}
_SIZES = {
    "shape": property(_size("shape", _BASE.shape.__get__)),
    "size": _size("size", _BASE.size, lambda dim=None: dim),
    "numel": _size("numel", _BASE.numel),
    "nelement": _size("nelement", _BASE.nelement),
    "__len__": _size("len", Tensor.__len__, lambda: 0),
}
