"""Logits that are computed only if something needs all their values at once.

To autograd, deferred logits are an ordinary tensor with the ordinary graph of a linear layer. Only their values are
put off, below autograd, in `__torch_dispatch__`. So in-place edits, hooks and custom Functions need no rules of their
own, and an operation that this module has never heard of is merely not deferred.

The one shortcut is taken above autograd, in `__torch_function__`: a reduction over the classes goes round that
graph, straight to the heads' operands, when it is certain that nothing else lies on the way.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from slicewise.errors import SlicingError
from slicewise.layers.logits import losses, reductions
from slicewise.layers.logits.cross_entropy import autocast
from slicewise.layers.logits.expression import Operand, Projection, projections_in
from slicewise.layers.logits.operators import rule_for
from slicewise.layers.logits.saving import saved_as_they_are
from slicewise.layers.logits.storage import LazyStorage, LazyTensor, compute, view_of
from slicewise.proof.declared import as_operation, following, row_by_row
from slicewise.state.operations import operation_of

aten = torch.ops.aten


class DeferredLogits(LazyTensor):
    """The output of a linear layer, not yet computed. It can be used like any tensor.

    Views, row indexing, pointwise operations, ``softmax`` and ``log_softmax`` stay deferred. Losses, and reductions
    and ``gather`` over the classes, work in chunks. Anything else computes the values, once.
    """

    computes_lazily = True  # so that meters follow what it computes, not what it is asked for

    def materialize(self) -> Tensor:
        """The logits as a plain, differentiable tensor with memory of its own."""
        with row_by_row("materialize", (self, range(self.ndim))) as declared:
            return declared.result(_Materialize.apply(self), range(self.ndim))  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredLogits(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialize().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.materialize().detach().requires_grad_(self.requires_grad)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SHORTCUTS and (result := _shortcut(func, args, kwargs)) is not None:
            return result
        if getattr(func, "__name__", None) in _READS_MEMORY:
            with row_by_row(func.__name__, (args[0], range(args[0].ndim))) as declared:
                plain = _real(args[0], func.__name__).detach().requires_grad_(args[0].requires_grad)
                declared.result(plain, range(plain.ndim))
            return func(plain, *args[1:], **kwargs)
        if func in _WATCHES_GRADIENT:
            _watch(args[0])
        elif func in _EDITS_GRAPH:
            for projection in projections_of(args[0]):
                projection.watched = True
        elif func is torch.autograd.grad:
            _watch(args[1])
        elif func is torch.autograd.backward or func is Tensor.backward:
            _watch(kwargs.get("inputs"))
        elif func == _SET_DATA:
            raise SlicingError("The `.data` of deferred logits cannot be replaced. Use `logits.materialize()` instead.")
        with torch._C.DisableTorchFunctionSubclass(), saved_as_they_are(cls):
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if following() and operation_of(func).is_composite:  # in inference mode: a trace has rules for its parts
            return func.decompose(*args, **kwargs)
        return as_operation(func, args, kwargs, partial(_dispatch, func, args, kwargs))


def _dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = None
    with torch._C.DisableTorchFunctionSubclass():
        if (rule := rule_for(func, args)) is not None:
            result = rule(func, *args, **kwargs)
        elif torch.is_inference_mode_enabled() or _any_inference(args):
            # It is autograd that breaks up `reshape`, `to` and the like, and here it did not run.
            result = func.decompose(*args, **kwargs)
        return _run(func, args, kwargs) if result is None or result is NotImplemented else result


def defer(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, report: Callable[[str], None], workspace: int | None = None
) -> DeferredLogits:
    """``F.linear(hidden, weight, bias)``, deferred.

    `report` is told of each operation that computes real logits. `workspace` is the bytes that a chunk may take.
    """
    # Copies guard the small operands against in-place edits. The weight is too large to copy on every call.
    rows = autocast(hidden).clone(memory_format=torch.contiguous_format).view(-1, hidden.shape[-1])
    given, weight, bias = weight, autocast(weight), None if bias is None else autocast(bias).clone()
    projection = Projection(rows, Operand(weight, private=weight is not given), bias, report, workspace)
    like = rows.new_empty(len(rows), len(weight), device="meta")
    logits = DeferredLogits(LazyStorage(projection, *like.shape), like, projection.differentiable)
    transposed = weight.T
    with torch.autocast(rows.device.type, enabled=False), _Substitute(logits):
        product = torch.mm(rows, transposed) if bias is None else torch.addmm(bias, rows, transposed)
    # Not a view to autograd, which restricts in-place edits of those. `matmul` does the same.
    shaped: DeferredLogits = aten._unsafe_view(product, (*hidden.shape[:-1], len(weight)))
    return shaped


def projections_of(logits: DeferredLogits) -> list[Projection]:
    """The calls of heads that these logits derive from."""
    return projections_in(logits._lazy.expression)


def _shortcut(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a loss or a reduction in chunks, or None if no rule covers the call."""
    rule, kwargs = _SHORTCUTS[func], {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
    if func in reductions.RULES and not (args and isinstance(args[0], DeferredLogits)):
        return None
    try:
        _signature(rule).bind(func, *args, **kwargs)
    except TypeError:
        return None
    with torch._C.DisableTorchFunctionSubclass():
        return rule(func, *args, **kwargs)


def _any_inference(args: Sequence[Any]) -> bool:
    return any(isinstance(arg, DeferredLogits) and arg.is_inference() for arg in args)


class _Substitute(TorchDispatchMode):
    """Lets autograd record a matrix product, and puts `result` in place of computing it."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.result = result

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.result if func in (aten.mm.default, aten.addmm.default) else func(*args, **(kwargs or {}))


class _Materialize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: DeferredLogits) -> Tensor:
        storage = logits._lazy
        if storage.memory is not None:
            return view_of(storage.memory, logits).clone()
        if (place := storage.locate(logits)) is None:
            return view_of(storage.compute(), logits).clone()
        values = compute(storage.read(place), place.rows.count).view(*place.rows.sizes, logits.shape[place.axis])
        return values.movedim(-1, place.axis).contiguous().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _real(logits: DeferredLogits, operation: str) -> Tensor:
    """The memory of the logits, with no graph. It is computed on first use."""
    storage = logits._lazy
    memory = storage.memory
    if memory is None:
        projections_of(logits)[0].report(operation)
        storage.fill(memory := storage.compute())
    return view_of(memory, logits)


def _run(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    originals: dict[int, DeferredLogits] = {}

    def unwrap(logits: DeferredLogits) -> Tensor:
        real = _real(logits, func.overloadpacket.__name__)
        originals[id(real)] = logits
        return real

    def rewrap(output: Tensor) -> Tensor:
        """An in-place operation returns its argument, whose shape it may have changed."""
        logits = originals.get(id(output))
        if logits is not None and (torch.Tag.inplace_view in func.tags or output.shape != logits.shape):
            _adopt(logits, output)
        return output if logits is None else logits

    real_args, real_kwargs = tree_map_only(DeferredLogits, unwrap, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    return tree_map_only(Tensor, rewrap, result) if func._schema.is_mutable else result


def _adopt(logits: DeferredLogits, real: Tensor) -> None:
    """Make the logits an alias of `real`."""
    logits._lazy = copy.copy(logits._lazy)
    logits._lazy.fill(real.as_strided((real.untyped_storage().nbytes() // real.element_size(),), (1,), 0))
    with torch._C._DisableTorchDispatch():
        logits.set_(real.untyped_storage(), real.storage_offset(), real.shape, real.stride())


def _watch(tensors: Any) -> None:
    """Keep later losses from going round these logits, since their gradient is wanted."""
    for logits in tree_leaves(tensors):
        if isinstance(logits, DeferredLogits):
            projections = projections_of(logits)
            if logits._attached and any(projection.bypassed for projection in projections):
                raise SlicingError(
                    "The gradient at the logits is wanted, but a loss was already computed without them. "
                    "Call `logits.retain_grad()` or `logits.register_hook(...)` before computing the loss."
                )
            for projection in projections:
                projection.watched = True


_SHORTCUTS = reductions.RULES | losses.RULES
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_signature = cache(inspect.signature)
_READS_MEMORY = {"data_ptr", "numpy", "tolist", "__array__", "__dlpack__"}  # by name, since a trace wraps them
_WATCHES_GRADIENT = {Tensor.register_hook, Tensor.retain_grad}
_EDITS_GRAPH = {
    Tensor.requires_grad_,
    Tensor.detach_,
    torch.detach_,
    inspect.getattr_static(Tensor, "requires_grad").__set__,
}
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__
