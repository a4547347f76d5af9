"""The ways out of a tensor that no dispatch mode sees: its values, its memory, and some uses of its size."""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function
from typing_extensions import override

from slicewise.batch import tree
from slicewise.proof.origins import note_call, note_use
from slicewise.proof.places import caller
from slicewise.proof.recall import readers, through_memo
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.trace import Trace, running
from slicewise.state.patch import never_compiled, overridden, patched

_BASE: Any = torch._C.TensorBase
_GET_ITEM, _SET_ITEM = Tensor.__getitem__, Tensor.__setitem__
_SIZES = frozenset({"shape", "nbytes", "size", "numel", "nelement", "__len__", "kl_div"})
_SET_REQUIRES_GRAD = frozenset({_BASE.requires_grad_, _BASE.requires_grad.__set__})
_PUSH_HOOKS = torch._C._autograd._push_saved_tensors_default_hooks


@contextmanager
def escapes_watched() -> Iterator[None]:
    """A block in which the running trace is shown what leaves a tensor."""
    with ExitStack() as stack:
        for name, reader in _VALUES.items():  # a function mode would miss what torch's own Python code reads
            stack.enter_context(overridden(Tensor, name, reader))
        stack.enter_context(patched(torch._C._autograd, "_push_saved_tensors_default_hooks", _push_hooks))
        for module in (torch.overrides, torch.autograd):
            stack.enter_context(patched(module, "has_torch_function", _has_other_override))
        yield


def sizes_watched(trace: Trace) -> TorchFunctionMode:
    """A block in which a trace is shown each call of torch's functions."""
    trace.function_mode = _Calls()
    return trace.function_mode


@never_compiled
def _has_other_override(values: Any) -> bool:
    """Our mode must not keep `nn.Transformer` off its fast path, which gives other values at padded positions."""
    if torch.compiler.is_compiling() or running.trace is None:
        return has_torch_function(values)
    with running.trace.pausing():
        return has_torch_function(values)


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
    if is_users and running.trace is not None:
        running.trace.verdicts = None  # the hook runs inside torch's functions
    _PUSH_HOOKS(checked if is_users else pack, unpack)


class _Calls(TorchFunctionMode):
    @override
    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, kwargs = running.trace, kwargs or {}
        if trace is None or trace.paused or trace.function_mode is not self:
            return func(*args, **kwargs)
        if func in _SET_REQUIRES_GRAD:  # the weight may be used in a call that later slices skip
            note_use(trace, caller(sys._getframe(1)).place, args[0], None, *args[1:], *kwargs.values())
        if func in readers:
            return with_sizes_checked(trace, func, args, kwargs)
        start = len(trace.run.signature)
        result = through_memo(trace, func, args, kwargs, with_sizes_checked)
        if trace.strict and not trace.trusted:
            note_call(trace, start, (*args, *kwargs.values()) if kwargs else args, result)
        return result


def with_sizes_checked(trace: Trace, func: Any, args: Any, kwargs: Any) -> Any:
    """Make a call, and see the uses of a size that dispatch no operation."""
    if func is _GET_ITEM or func is _SET_ITEM:
        _check_index(trace, args[0], args[1] if isinstance(args[1], tuple | list) else (args[1],))
    elif trace.has_selections and args:
        _check_size(trace, func, args, kwargs)
    return func(*args, **kwargs)


def _check_index(trace: Trace, tensor: Tensor, indices: Any) -> None:
    """torch skips a `:8` that reaches the end of an axis, so `x[:8, 0]` seems to take all rows of a small slice."""
    if not any(type(index) is slice and index.stop is not None for index in indices):
        return
    with torch._C.DisableTorchFunction():
        role = trace.marks.role(tensor)
        index = _index_of_axis(indices, role.dim, tensor.ndim) if isinstance(role, Split) else None
        if isinstance(role, Split) and type(index) is slice and index.stop is not None:
            beyond, by = operator.index(index.stop) - tensor.shape[role.dim], caller(sys._getframe(1))
            if beyond > 0 or role.selected or (isinstance(index.stop, Tensor) and trace.marks.role(index.stop)):
                trace.object(Mixed("takes samples by their position", "slice", by.place))
            if beyond == 0:  # another number of rows shows whether that is by chance
                trace.sign("a stop at the last row", by.place)
                trace.run.has_numbers = True


def _index_of_axis(indices: Any, dim: int, rank: int) -> Any:
    """The member of an index that applies to one axis; None if there is none."""
    widths = [_axes_taken(index) for index in indices]
    for index, width in zip(indices, widths, strict=True):
        dim -= rank - sum(widths) if index is Ellipsis else width
        if dim < 0:
            return index
    return None


def _axes_taken(index: Any) -> int:
    if index is None or index is Ellipsis:
        return 0
    if type(index) in (int, slice):
        return 1
    with torch._C._DisableTorchDispatch():
        tensor = torch.as_tensor(index)
    return tensor.ndim if tensor.dtype in (torch.bool, torch.uint8) else 1


def _check_size(trace: Trace, func: Any, args: Any, kwargs: Any) -> None:
    """The size of a selection may be the same in all slices and probes by chance, so Python must not have it."""
    name = getattr(func, "__name__", "")
    name = getattr(func.__self__, "__name__", "") if name == "__get__" else name  # a property
    if name not in _SIZES or (name == "kl_div" and kwargs["reduction"] != "batchmean"):
        return
    with torch._C.DisableTorchFunction():
        role, rank = trace.marks.role(args[0]), args[0].ndim
    dim = next(iter([*args[1:], *kwargs.values()]), None) if name == "size" else 0 if name == "__len__" else None
    if getattr(role, "selected", False) and not (
        isinstance(role, Split) and dim is not None and dim % rank != role.dim
    ):
        by = caller(sys._getframe(1))
        if by.inside is None or name == "kl_div":  # torch itself reads sizes only to check them and to shape results
            trace.object(Mixed("gives Python the size of a selection of samples", name.strip("_"), by.place))


# Never `__getitem__`: once it has been set, even for a moment, Python takes every tensor for a sequence.
_VALUES = {
    "tolist": _values("tolist", _BASE.tolist, by_value=True),
    "numpy": _values("numpy", _BASE.numpy, by_value=True),
    "data_ptr": _values("data_ptr", _BASE.data_ptr, by_value=False),
    "__dlpack__": _values("__dlpack__", Tensor.__dlpack__, by_value=False),
    "as_subclass": _as_subclass,
}
