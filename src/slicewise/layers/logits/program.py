"""Computes an expression a chunk of rows at a time, and does so again in backward to find its gradients."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slicewise.layers.logits.chunks import chunk_rows
from slicewise.layers.logits.expression import (
    Expression,
    Given,
    Projection,
    RowFunction,
    Selection,
    differentiable_leaves,
    projections_in,
)
from slicewise.layers.logits.saving import saved_privately

Index = slice | Tensor
Tensors = Sequence[Any]  # the operands of a program, or their gradients, with None for what is absent


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of this one are kept."""
    return torch.promote_types(dtype, torch.float32)


@dataclass
class _Project:
    """Calls a head. Its hidden states, weight and bias are the three operands from `first` on."""

    first: int

    def read(self, operands: Tensors, rows: Index, columns: Tensor | None) -> Tensor:
        hidden, weight, bias = operands[self.first : self.first + 3]
        if columns is None:
            return F.linear(hidden[rows], weight, bias)
        left, right = hidden[rows][:, None], F.embedding(columns, weight).mT
        products = torch.bmm(left, right) if bias is None else torch.baddbmm(bias[columns][:, None], left, right)
        return products.squeeze(1)

    def accumulate(self, gradients: Tensors, operands: Tensors, rows: Index, slopes: Tensor) -> None:
        hidden, weight, _ = operands[self.first : self.first + 3]
        of_hidden, of_weight, of_bias = gradients[self.first : self.first + 3]
        if of_bias is not None:
            of_bias += slopes.sum(0, dtype=of_bias.dtype)
        slopes = slopes.to(weight.dtype)
        if of_hidden is not None:
            _add_rows(of_hidden, rows, slopes @ weight)
        if of_weight is not None and of_weight.dtype == weight.dtype:
            of_weight.addmm_(slopes.T, hidden[rows])
        elif of_weight is not None:
            of_weight += slopes.T @ hidden[rows]


@dataclass
class _Read:
    """Takes rows of the operand `first`, which is ``(..., columns)``. A single row stands for all."""

    first: int

    def read(self, operands: Tensors, rows: Index, columns: Tensor | None) -> Tensor:
        tensor: Tensor = operands[self.first]
        if tensor.ndim == 0:
            return tensor.view(())
        count, width = tensor.shape[:-1].numel(), tensor.shape[-1]
        if count == 1:
            values = tensor.reshape(1, width)
        elif tensor.ndim == 2 or width == 1 or tensor.is_contiguous():
            values = tensor.reshape(count, width)[rows]
        else:  # `reshape` would copy it all
            numbers = torch.arange(rows.start, rows.stop, device=tensor.device) if isinstance(rows, slice) else rows
            values = tensor[torch.unravel_index(numbers, tensor.shape[:-1])]
        return values if columns is None or width == 1 else torch.take_along_dim(values, columns, 1)

    def accumulate(self, gradients: Tensors, operands: Tensors, rows: Index, slopes: Tensor) -> None:
        gradient = gradients[self.first]
        if gradient.shape[:-1].numel() == 1:
            gradient += slopes.view(gradient.shape)
        else:
            _add_rows(gradient.view(-1, gradient.shape[-1]), rows, slopes)


class _Step(NamedTuple):
    """Makes the next value from some earlier ones. Value 0 is the chunk's rows."""

    action: _Project | _Read | Callable[..., Any]
    inputs: list[int]


Slopes = list[tuple[_Project | _Read, Index, Tensor]]
"""For one chunk: the gradient at each value that was made from operands, with the rows that it took of them."""

ByHand = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a head's own output and targets to losses and their gradient at that output, which it may overwrite."""


@dataclass
class Program:
    """An expression as a list of steps. It holds no operands, so that autograd alone decides how long they live.

    Attributes:
        steps: The last gives the result.
        chunks: The rows of each. All but the last are full, so that fewer rows never need more memory.
        device: Where it runs.
        by_hand: Takes the place of the last step and of autograd, where gradients are wanted.
    """

    steps: list[_Step]
    chunks: list[slice]
    device: torch.device
    by_hand: ByHand | None

    @property
    def count(self) -> int:
        """The number of rows."""
        count: int = self.chunks[-1].stop
        return count

    def whole(self, operands: Tensors, columns: Tensor | None = None) -> Any:
        """All rows at once, by ordinary operations; only some `columns`, ``(rows, k)``, if they are given."""
        return self._run(self.steps, operands, slice(0, self.count), columns)[0]

    def values(self, operands: Tensors) -> Any:
        """All rows, with no graph. The last step may return a tuple of tensors, and so does this."""
        outputs: list[Tensor] = []
        for chunk in self.chunks:
            result = self._run(self.steps, operands, chunk)[0]
            pieces = result if isinstance(result, tuple) else (result,)
            outputs = outputs or [piece.new_empty(self.count, *piece.shape[1:]) for piece in pieces]
            for output, piece in zip(outputs, pieces, strict=True):
                output[chunk] = piece
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    def gradients(self, operands: Tensors, needs: Sequence[bool], factors: Tensor | None) -> tuple[Tensor, Tensors]:
        """The total of the values, and the needed gradients of their sum, each value times its factor."""
        gradients = zero_gradients(operands, needs)
        total: Any = 0
        for chunk in self.chunks:
            subtotal, slopes = self.slopes(operands, needs, chunk, None if factors is None else factors[chunk])
            self.accumulate(gradients, operands, slopes)
            total = total + subtotal
            del slopes  # before the next chunk's are made
        return total, gradients

    def slopes(
        self, operands: Tensors, needs: Sequence[bool], chunk: slice, factors: Tensor | None
    ) -> tuple[Tensor, Slopes]:
        """The total of one chunk's values, and the slopes of their sum, each value times its factor."""
        operands = [None if t is None else t.detach() for t in operands]
        if self.by_hand:
            steps = [*self.steps[:-1], _Step(self.by_hand, self.steps[-1].inputs)]
            (values, at_logits), leaves = self._run(steps, operands, chunk, needs=needs)
            found: Tensors = [at_logits if factors is None else at_logits.mul_(factors[:, None])]
        else:
            with torch.enable_grad(), saved_privately():
                result, leaves = self._run(self.steps, operands, chunk, needs=needs)
            values = result[0] if isinstance(result, tuple) else result
            seed = torch.ones_like(values) if factors is None else factors
            found = torch.autograd.grad(values, [leaf for _, _, leaf in leaves], seed, allow_unused=True)
        slopes = [
            (read, rows, slope) for (read, rows, _), slope in zip(leaves, found, strict=True) if slope is not None
        ]
        return values.detach().sum(0, keepdim=True), slopes

    def accumulate(self, gradients: Tensors, operands: Tensors, slopes: Slopes) -> None:
        """Add what one chunk gives to the operands' gradients."""
        with torch.autocast(self.device.type, enabled=False):
            for read, rows, slope in slopes:
                read.accumulate(gradients, operands, rows, slope)

    def _run(
        self,
        steps: list[_Step],
        operands: Tensors,
        chunk: slice,
        columns: Tensor | None = None,
        needs: Sequence[bool] = (),
    ) -> tuple[Any, Slopes]:
        """The result for one chunk; and as leaves, the values made from an operand that `needs` a gradient."""
        last_use = {used: number for number, step in enumerate(steps, 1) for used in step.inputs}
        values: dict[int, Any] = {0: chunk}
        leaves: Slopes = []
        with torch.autocast(self.device.type, enabled=False):
            for number, (action, inputs) in enumerate(steps, 1):
                if isinstance(action, _Project | _Read):
                    values[number] = action.read(operands, values[inputs[0]], columns)
                    if any(needs[action.first : action.first + (3 if isinstance(action, _Project) else 1)]):
                        leaf = values[number].requires_grad_(torch.is_grad_enabled())
                        leaves.append((action, values[inputs[0]], leaf))
                else:
                    values[number] = action(*(values[used] for used in inputs))
                values = {used: value for used, value in values.items() if last_use.get(used, math.inf) > number}
        return values[len(steps)], leaves


def zero_gradients(operands: Tensors, needs: Sequence[bool]) -> Tensors:
    """A sum for each operand that needs a gradient."""
    return [
        t.new_zeros(t.shape, dtype=wide(t.dtype)) if need else None for t, need in zip(operands, needs, strict=True)
    ]


def compile_rows(expression: Expression, count: int, by_hand: ByHand | None = None) -> tuple[Program, Tensors]:
    """The program for the first `count` rows of an expression, and its operands."""
    compiler = _Compiler(differentiable_leaves(expression))
    compiler.add(expression, 0)
    projections = projections_in(expression)
    first = projections[0]
    row = max(len(p.weight.tensor) * wide(p.hidden.dtype).itemsize for p in projections)
    held = compiler.tensors + 2  # with two gradients
    if by_hand:  # the logits' own memory, and a copy if they are cast
        held = 1 if compiler.tensors == 2 and first.hidden.dtype == wide(first.hidden.dtype) else 2
    most = chunk_rows(row * held, first.hidden.device, first.workspace)
    chunks = [slice(start, min(start + most, count)) for start in range(0, max(count, 1), most)]
    return Program(compiler.steps, chunks, first.hidden.device, by_hand), compiler.operands


class _Compiler:
    """Lists the steps of an expression, so that what it uses twice is computed once."""

    def __init__(self, differentiable: set[Projection | Given]) -> None:
        self.steps: list[_Step] = []
        self.operands: list[Tensor | None] = []
        self.tensors = 0  # the steps whose value may be as large as the logits
        self._differentiable = differentiable
        self._numbers: dict[tuple[Hashable, int], int] = {}
        self._readers: dict[Expression, _Project | _Read] = {}

    def add(self, expression: Expression, rows: int) -> int:
        """The number of the value that holds some rows of the expression, given that of the value that lists them."""
        key = expression.key if isinstance(expression, Selection) else expression, rows
        if key not in self._numbers:
            self.steps.append(self._step(expression, rows))
            self._numbers[key] = len(self.steps)
        number = self._numbers[key]
        return self.add(expression.inputs[0], number) if isinstance(expression, Selection) else number

    def _step(self, expression: Expression, rows: int) -> _Step:
        if isinstance(expression, Selection):
            return _Step(expression.rows.__getitem__, [rows])
        self.tensors += not isinstance(expression, Given)
        if isinstance(expression, RowFunction):
            return _Step(expression.function, [self.add(source, rows) for source in expression.inputs])
        assert isinstance(expression, Projection | Given)
        if expression not in self._readers:
            self._readers[expression] = (_Read if isinstance(expression, Given) else _Project)(len(self.operands))
            for operand in self._operands_of(expression):
                unsavable = self._differentiable and operand is not None and operand.is_inference()
                self.operands.append(operand.clone() if unsavable and operand is not None else operand)
        return _Step(self._readers[expression], [rows])

    def _operands_of(self, leaf: Projection | Given) -> Sequence[Tensor | None]:
        if isinstance(leaf, Given):
            return [leaf.operand(leaf in self._differentiable)]
        if self._differentiable and leaf not in self._differentiable:
            # Stock backward would not read this weight, so the step is free to edit it, as a moving average does.
            leaf.weight.preserve()
        return leaf.operands(leaf in self._differentiable)


def _add_rows(total: Tensor, rows: Index, values: Tensor) -> None:
    if isinstance(rows, slice):
        total[rows].add_(values)
    else:
        total.index_add_(0, rows, values.to(total.dtype))
