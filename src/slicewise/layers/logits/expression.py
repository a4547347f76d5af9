"""What stands behind deferred logits in place of memory: an expression that can compute any of their rows.

Every expression is a matrix with one row for each token, and no row of it depends on another. The soft-capped logits
of all but the last position of each sequence are::

    Projection(hidden, weight) -> RowFunction(div) -> RowFunction(tanh) -> RowFunction(mul) -> Selection(rows)
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from slicewise.errors import SlicingError


class Operand:
    """A tensor that is read later than the user's code would have read it, and may have changed by then."""

    def __init__(self, tensor: Tensor, private: bool = False) -> None:
        """A `private` tensor is one that no other code can reach."""
        self.tensor = tensor
        self._version = self._current_version()
        self._copy = tensor.detach() if private else None

    @property
    def changed(self) -> bool:
        return self._current_version() != self._version

    @property
    def differs_from_copy(self) -> bool:
        """Also sees what bumps no version counter, as fused optimizers do not. It costs a host-device sync."""
        return self._copy is not None and not torch.equal(self._copy, self.tensor)

    def preserve(self) -> None:
        """Copy the value, ahead of a change."""
        if self._copy is None and not self.changed:
            self._copy = self.tensor.detach().clone()

    def value(self) -> Tensor:
        """The value that the tensor had at first, with no graph."""
        if self._copy is not None:
            return self._copy
        if self.changed:
            raise SlicingError(
                "The head's weight was changed in place between the head's call and a use of its deferred logits. "
                "Use the logits first, or keep `logits.materialize()` instead."
            )
        return self.tensor.detach()

    def _current_version(self) -> int:
        return 0 if self.tensor.is_inference() else self.tensor._version


class Expression:
    """A matrix that is not yet computed.

    Attributes:
        inputs: The expressions that it is made from.
        projections: The calls of heads among them, at any depth.
        size: The number of expressions in it, counting each as often as it is used.
        differentiable: Whether it needs a gradient.
        pointwise: Whether each of its columns can be computed by itself.
    """

    def __init__(self, *inputs: "Expression") -> None:
        self.inputs = inputs
        self.projections: list[Projection] = list(dict.fromkeys(p for i in inputs for p in projections_in(i)))
        self.size: int = 1 + sum(i.size for i in inputs)
        self.differentiable: bool = any(i.differentiable for i in inputs)
        self.pointwise: bool = all(i.pointwise for i in inputs)


class Projection(Expression):
    """One call of a head. Autocast is already applied, and nothing edits `hidden`, ``(rows, features)``, or `bias`."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Operand,
        bias: Tensor | None,
        report: Callable[[str], object] = id,
        workspace: int | None = None,
    ) -> None:
        super().__init__()
        self.hidden, self.weight, self.bias = hidden, weight, bias
        needs = [t.requires_grad for t in (hidden, weight.tensor, bias) if t is not None]
        self.differentiable = torch.is_grad_enabled() and any(needs)
        self._frozen = not weight.tensor.requires_grad  # the step may unfreeze it before it takes the loss
        self.report = report  # is told which operation needed real logits
        self.workspace = workspace  # the bytes that a chunk may take
        self.backward_pass = torch._C._current_graph_task_id()  # the one in which the head was called, or -1
        self.watched = False  # the user wants the gradient at the logits, so no reduction may go round them
        self.bypassed = False  # a reduction went round the logits, straight to the operands
        self.preserved = False  # an optimizer may have stepped since the call
        self.pending: WeakSet[Any] = WeakSet()  # the storages that may yet be computed from it

    @property
    def changed(self) -> bool:
        """Whether the weight is no longer the one of the call."""
        return self.weight.changed or (self.preserved and self.weight.differs_from_copy)

    def preserve(self) -> None:
        """Keep the logits that are still deferred right through a change of the weight."""
        if self.pending:
            self.weight.preserve()
            self.preserved = True

    def operands(self, differentiable: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """The hidden states, the weight and the bias, with or without their graph."""
        if differentiable:
            return self.hidden, self.weight.tensor.detach() if self._frozen else self.weight.tensor, self.bias
        return self.hidden.detach(), self.weight.value(), None if self.bias is None else self.bias.detach()


class Given(Expression):
    """An ordinary tensor among the operands, such as a mask, a bias or a temperature."""

    def __init__(self, tensor: Tensor, dims: Sequence[int], copy: bool) -> None:
        """`dims` orders the axes, after broadcasting, so that the columns come last. `copy` guards against edits."""
        super().__init__()
        self._operand, self._dims, self._copied = Operand(tensor), dims, copy
        self.differentiable = torch.is_grad_enabled() and tensor.requires_grad
        if copy:
            self._operand.preserve()

    @property
    def changed(self) -> bool:
        return self._operand.changed

    def operand(self, differentiable: bool) -> Tensor:
        """The tensor as ``(..., columns)``. One with no axes stays so, since that matters to type promotion."""
        if differentiable:
            tensor = self._operand.tensor.clone() if self._copied else self._operand.tensor
        else:
            tensor = self._operand.value()
        return tensor if tensor.ndim == 0 else tensor[(None,) * (len(self._dims) - tensor.ndim)].permute(*self._dims)


class Selection(Expression):
    """Some rows of another expression. Selections with equal keys take the same rows."""

    def __init__(self, source: Expression, rows: Tensor, key: Hashable = None) -> None:
        super().__init__(source)
        self.rows, self.key = rows, object() if key is None else key


class RowFunction(Expression):
    """A function of the same rows of other expressions."""

    def __init__(self, function: Callable[..., Any], *inputs: Expression, pointwise: bool = False) -> None:
        super().__init__(*inputs)
        self.function = function
        self.pointwise &= pointwise


def projections_in(expression: Expression) -> list[Projection]:
    """The calls of heads that an expression is made from. There is at least one behind any logits."""
    return [expression] if isinstance(expression, Projection) else expression.projections


def constant(expression: Expression) -> Expression:
    """The same values, through which no gradient flows."""
    if not expression.differentiable:
        return expression
    detached = RowFunction(torch.detach, expression, pointwise=True)
    detached.differentiable = False
    return detached


def differentiable_leaves(expression: Expression) -> set[Projection | Given]:
    """The projections and tensors that a gradient of the expression reaches."""
    if not expression.differentiable:
        return set()
    if isinstance(expression, Projection | Given):
        return {expression}
    return {leaf for source in expression.inputs for leaf in differentiable_leaves(source)}
