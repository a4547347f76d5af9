"""Gives an expression the shape of a tensor: which of its rows lies at each place of a view."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import Self

from slicewise.layers.logits.expression import (
    Expression,
    Given,
    Projection,
    RowFunction,
    Selection,
    constant,
    projections_in,
)
from slicewise.layers.logits.program import compile_rows


@dataclass(frozen=True)
class RowGrid:
    """A strided grid of row numbers."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    def flattened(self, order: Sequence[int] | None = None) -> "RowGrid":
        """The same numbers with the axes in this order, in as few axes as possible, so that equal rows are equal."""
        axes: list[tuple[int, int]] = []
        for dim in range(len(self.sizes)) if order is None else order:
            size, stride = self.sizes[dim], self.strides[dim]
            if axes and axes[-1][1] == size * stride:
                axes[-1] = (axes[-1][0] * size, stride)
            elif size != 1:
                axes.append((size, stride))
        return RowGrid(tuple(size for size, _ in axes), tuple(stride for _, stride in axes), self.offset)

    def numbers(self, device: torch.device) -> Tensor:
        extent = _extent(self.sizes, self.strides)
        return torch.arange(self.offset, self.offset + extent, device=device).as_strided(self.sizes, self.strides)

    def of(self, expression: Expression, device: torch.device) -> Expression:
        """These rows of an expression."""
        if self.offset == 0 and self.strides in ((), (1,)):
            return expression
        return Selection(expression, self.numbers(device).reshape(-1), key=self)


@dataclass(frozen=True)
class Placement:
    """Where a view lies in its storage."""

    axis: int  # the view's class axis
    rows: RowGrid  # along its other axes
    classes: slice


class LazyStorage:
    """An expression in place of memory. Views share one, and so see each other's in-place edits; copies do not.

    Its layout is ``(outer, classes, inner)``, contiguous. The rows of the expression are ``(outer, inner)``, flattened.
    """

    def __init__(self, expression: Expression, count: int, classes: int, inner: int = 1) -> None:
        self.count, self.classes, self.inner = count, classes, max(inner, 1)
        self.device = projections_in(expression)[0].hidden.device
        self.memory: Tensor | None = None
        self.edits = 0  # how many in-place operations were deferred
        self._inference = torch.is_inference_mode_enabled()
        self._parts: dict[RowGrid, Expression] = {}  # plainer expressions for some of the rows
        self._set(expression)

    def locate(self, view: Tensor) -> Placement | None:
        """None if the storage has been computed, or if the view has no axis that runs over classes alone."""
        inner, plane = self.inner, self.classes * self.inner
        axes = list(zip(view.shape, view.stride(), strict=True))
        axis = next((dim for dim, (size, stride) in enumerate(axes) if size > 1 and stride == inner), None)
        if self.memory is not None or axis is None:
            return None
        width, _ = axes.pop(axis)
        outer, within = divmod(int(view.storage_offset()), plane)
        first, within = divmod(within, inner)
        if first + width > self.classes:
            return None
        if within + sum((size - 1) * stride for size, stride in axes if size and stride % plane) >= inner:
            return None
        strides = tuple(stride if stride % plane else stride // self.classes for _, stride in axes)
        return Placement(
            axis, RowGrid(tuple(size for size, _ in axes), strides, outer * inner + within), slice(first, first + width)
        )

    def read(self, place: Placement, order: Sequence[int] | None = None) -> Expression:
        """What lies at a place, with its rows counted along the axes in this order."""
        rows = place.rows.flattened(order)
        expression = self._parts.get(rows) or rows.of(self.expression, self.device)
        if place.classes == slice(0, self.classes):
            return expression
        return RowFunction(lambda values: values[:, place.classes], expression)

    def write(self, parts: dict[RowGrid, Expression]) -> None:
        """Put expressions in the place of some rows. Other rows keep their values."""
        expression = self.expression
        for rows, part in parts.items():
            if rows.count == self.count and rows.strides in ((), (1,)):
                expression = part
                continue
            numbers = rows.numbers(self.device).reshape(-1)
            positions = numbers.new_full((self.count,), -1).index_copy(
                0, numbers, torch.arange(rows.count, device=self.device)
            )
            written = Given((positions >= 0)[:, None], (0, 1), copy=False)
            expression = RowFunction(
                torch.where, written, Selection(part, positions.clamp(min=0)), expression, pointwise=True
            )
        self._parts = parts
        self._set(expression)

    def compute(self) -> Tensor:
        """New memory with the storage's values, flat."""
        with inference_mode(self._inference):
            logits = compute(self.expression, self.count)
            return logits.view(self.count // self.inner, self.inner, self.classes).mT.reshape(-1)

    def fill(self, memory: Tensor) -> None:
        """From now on the storage is this memory, and its expression no longer says what it holds."""
        self.memory = memory
        for projection in projections_in(self.expression):
            projection.pending.discard(self)

    def _set(self, expression: Expression) -> None:
        self.expression = expression
        for projection in projections_in(expression):
            projection.pending.add(self)


class LazyTensor(Tensor):
    """A tensor that has a `LazyStorage` in place of memory."""

    _lazy: LazyStorage
    # Whether the graph behind this tensor is just that of the deferred operations. Not so after `detach` or a step
    # without gradients, which is also how the forward of a custom Function looks from here.
    _attached: bool

    def __new__(cls, storage: LazyStorage, like: Tensor, attached: bool) -> Self:
        self: Self = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=storage.device,
            storage_size=0,
        )
        self._lazy, self._attached = storage, attached
        return self

    def __init__(self, storage: LazyStorage, like: Tensor, attached: bool) -> None:
        """Logits in `storage`, with the shape, strides and dtype of `like`."""


def is_attached(logits: LazyTensor) -> bool:
    """Whether the expression gives the logits' own gradient now. `mark_dirty` shows in the version alone."""
    if not logits._attached or not torch.is_grad_enabled() or logits.is_inference():
        return False
    return logits._version == logits._lazy.edits


def stays_attached(tensors: Sequence[Tensor]) -> bool:
    """Whether a result made from these tensors would need a gradient, and its expression would give it."""
    needing = [tensor for tensor in tensors if tensor.requires_grad]
    if not needing or not torch.is_grad_enabled():
        return False
    return all(is_attached(tensor) for tensor in needing if isinstance(tensor, LazyTensor))


def align(tensor: Tensor, shape: Sequence[int], axis: int, order: Sequence[int], copy: bool) -> Expression | None:
    """A tensor, broadcast to `shape`, as an expression whose columns lie along `axis`. None if it cannot be one.

    Its rows are counted along the other axes, in this `order`. With `copy`, later edits of the tensor do no harm.
    """
    if isinstance(tensor, LazyTensor):
        place = tensor._lazy.locate(meta(tensor).expand(*shape) if tensor.shape != shape else tensor)
        if place is None or place.axis != axis:
            return None
        expression = tensor._lazy.read(place, order)
    elif type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested:
        expression = _given(tensor, shape, axis, order, copy)
    else:
        return None
    return expression if tensor.requires_grad and torch.is_grad_enabled() else constant(expression)


def _given(tensor: Tensor, shape: Sequence[int], axis: int, order: Sequence[int], copy: bool) -> Expression:
    if copy and 0 in tensor.stride() and not tensor.requires_grad:  # undo `expand`, to keep the copy small
        tensor = tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())]
    dims = [dim + (dim >= axis) for dim in order]
    given = Given(tensor, [*dims, axis], copy)
    padded = (1,) * (len(shape) - tensor.ndim) + tuple(tensor.shape)
    own = [padded[dim] for dim in dims]
    if math.prod(own) == 1:
        return given
    strides = tuple(0 if size == 1 else math.prod(own[i + 1 :]) for i, size in enumerate(own))
    return RowGrid(tuple(shape[dim] for dim in dims), strides).flattened().of(given, tensor.device)


def compute(expression: Expression, count: int) -> Tensor:
    """The values of an expression in new memory, ``(count, columns)``, with no graph."""
    program, operands = compile_rows(constant(expression), count)
    with torch.no_grad():
        values: Tensor = program.whole(operands) if isinstance(expression, Projection) else program.values(operands)
    return values


def meta(tensor: Tensor) -> Tensor:
    """A tensor with the same shape, strides, offset and dtype, and no values."""
    extent = _extent(tensor.shape, tensor.stride()) + int(tensor.storage_offset())
    return view_of(torch.empty(extent, dtype=tensor.dtype, device="meta"), tensor)


def view_of(memory: Tensor, like: Tensor) -> Tensor:
    """The view of flat memory that has the shape, strides and offset of `like`."""
    return memory.as_strided(like.shape, like.stride(), like.storage_offset())


@contextmanager
def inference_mode(enabled: bool) -> Iterator[None]:
    """Make inference tensors if, and only if, `enabled`. A view cannot differ from its base in that."""
    if enabled == torch.is_inference_mode_enabled():
        yield
    else:
        with torch.inference_mode(enabled), torch.no_grad():
            yield


def _extent(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
