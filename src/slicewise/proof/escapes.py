"""The ways out of a tensor that no dispatch mode sees: its values, its memory, and the size of a selection."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.proof.places import caller
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.trace import Trace, running
from slicewise.state.patch import never_compiled, overridden, patched

_BASE: Any = torch._C.TensorBase
_PUSH_HOOKS = torch._C._autograd._push_saved_tensors_default_hooks


@contextmanager
def escapes_watched(trace: Trace) -> Iterator[None]:
    """A block in which the running trace is shown what leaves a tensor."""
    with ExitStack() as stack:

        def watch_sizes() -> None:  # only once it is needed, since every read of a size then costs a call
            trace.on_selection = lambda: None
            stack.enter_context(patched(torch, "numel", _SIZES["numel"]))
            for name, reader in _SIZES.items():
                stack.enter_context(overridden(Tensor, name, reader))

        for name, reader in _VALUES.items():
            stack.enter_context(overridden(Tensor, name, reader))
        stack.enter_context(patched(torch._C._autograd, "_push_saved_tensors_default_hooks", _push_hooks))
        trace.on_selection = watch_sizes
        yield


def _values(name: str, original: Callable[..., Any], by_value: bool) -> Callable[..., Any]:
    @never_compiled
    def read(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        trace = running.trace
        if trace is None or trace.paused:
            return original(tensor, *args, **kwargs)
        by = caller(sys._getframe(1))
        with torch._C.DisableTorchFunction():
            given = trace.pull(tensor, name, by, by_value)
            mark = trace.marks.of(tensor)
        with trace.pausing():
            result = original(given, *args, **kwargs)
        outlasts_call = mark is None or mark.visit is None
        if name == "numpy" and outlasts_call and trace.strict and not (trace.trusted or by.is_bookkeeping):
            result.flags.writeable = False  # each slice would repeat an edit, unseen. So it fails, and one call is made
        return result

    read.__name__ = name
    return read


@never_compiled
def _as_subclass(tensor: Tensor, /, cls: type) -> Any:
    """It makes an alias that no operation announces. The layout of a lone sample does not tell its axis."""
    trace = running.trace
    if trace is None or trace.paused:
        return _BASE.as_subclass(tensor, cls)
    with trace.pausing(), torch._C.DisableTorchFunction():
        result, role = _BASE.as_subclass(tensor, cls), trace.marks.role(tensor)
        if isinstance(role, Split | Mixed):
            trace.marks.view(result, role)
    return result


def _push_hooks(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
    """What the step's own hook saves for backward must follow from the slice too."""

    def checked(tensor: Tensor) -> Any:
        packed, trace = pack(tensor), running.trace
        if trace is not None and not trace.paused and not isinstance(trace.marks.role(tensor), Mixed):
            for role in map(trace.marks.role, tree.tensors(packed, objects=True)):
                if isinstance(role, Mixed):
                    trace.object(role)
        return packed

    is_users = not getattr(pack, "__module__", "").startswith(("torch.", "slicewise."))
    _PUSH_HOOKS(checked if is_users else pack, unpack)


def _size(name: str, original: Callable[..., Any], dims: Callable[..., Any] = lambda *_, **__: None) -> Any:
    @never_compiled
    def read(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        trace, frame = running.trace, sys._getframe(1)
        if trace is not None and not trace.paused and _may_compute_with_sizes(frame):
            with trace.pausing(), torch._C.DisableTorchFunction():
                role, dim, rank = trace.marks.role(tensor), dims(*args, **kwargs), tensor.ndim
            is_other_axis = isinstance(role, Split) and dim is not None and dim % rank != role.dim
            if getattr(role, "selected", False) and not is_other_axis:
                trace.object(Mixed("gives Python the size of a selection of samples", name, caller(frame).place))
        return original(tensor, *args, **kwargs)

    return read


def _may_compute_with_sizes(frame: FrameType) -> bool:
    """torch reads sizes to check them and to shape results. Only `kl_div` divides by one, for its "batchmean"."""
    is_users = not frame.f_globals.get("__name__", "").startswith(("torch.", "slicewise."))
    return is_users or frame.f_code.co_name == "kl_div"


# Never `__getitem__`: once it has been set, even for a moment, Python takes every tensor for a sequence.
_VALUES = {
    "tolist": _values("tolist", _BASE.tolist, by_value=True),
    "numpy": _values("numpy", _BASE.numpy, by_value=True),
    "data_ptr": _values("data_ptr", _BASE.data_ptr, by_value=False),
    "__dlpack__": _values("__dlpack__", Tensor.__dlpack__, by_value=False),
    "as_subclass": _as_subclass,
}
_SIZES = {
    "shape": property(_size("shape", _BASE.shape.__get__)),
    "nbytes": property(_size("nbytes", _BASE.nbytes.__get__)),
    "size": _size("size", _BASE.size, lambda dim=None: dim),
    "numel": _size("numel", _BASE.numel),
    "nelement": _size("nelement", _BASE.nelement),
    "__len__": _size("len", Tensor.__len__, lambda: 0),
}
