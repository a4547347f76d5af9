"""What a rule is given, and what it may answer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from slicewise.proof.roles import Split
from slicewise.state.operations import Operation

BY_POSITION = "uses the position of a sample in the batch"
COMPARES = "compares samples with other samples"


class Mixes(Exception):
    """An operation gives no role to its result. The message is the rest of a sentence about it."""


class CannotFollow(Mixes):
    """The same, though it may well treat samples independently."""


class CountsRows(Mixes):
    """The result is the largest of an index, which stands for a number of rows."""


class Formula(NamedTuple):
    """The whole's result is `function(*sums, *constants)`.

    Attributes:
        function: It is given tensors of the widest type.
        sums: This slice's part of each sum.
        constants: They are the same in all slices.
        slope: The derivative of the first sum with respect to the slice's own result.
    """

    function: Callable[..., Tensor]
    sums: Sequence[Tensor]
    constants: Sequence[Tensor | float] = ()
    slope: Tensor | float = 1


class Reduced(NamedTuple):
    """The result is a "sum", "mean", "max" or "min" over the slices' results, or follows from sums by a `formula`.

    The results of a mean have this `weight`.
    """

    kind: str
    weight: Tensor | float = 1
    formula: Formula | None = None


class Call:
    """An operation that has run on split and shared tensors.

    Attributes:
        operation: The operator.
        args: Its positional arguments.
        tensors: Its inputs.
        out: Its first result.
        is_by_value: The rule has looked at values, so its answer holds for this call alone.
    """

    __slots__ = ("_kwargs", "_splits", "args", "is_by_value", "operation", "out", "tensors")

    def __init__(
        self, operation: Operation, args: Any, kwargs: Any, tensors: list[Tensor], splits: dict[int, Split], out: Tensor
    ) -> None:
        self.operation, self.tensors, self.out = operation, tensors, out
        self.args, self._kwargs, self._splits = args, kwargs, splits
        self.is_by_value = False

    def __getitem__(self, name: str | int) -> Any:
        """An argument by name or position; None if the operator has none of that name."""
        if isinstance(name, int):
            name = self.operation.arguments[name]
        return self.operation.argument(name, self.args, self._kwargs)

    def split(self, tensor: Tensor | None) -> Split | None:
        """The role of an input; None if it is shared."""
        return self._splits.get(id(tensor))

    def first_split(self) -> tuple[Tensor, Split]:
        """The first input that is split, and its role."""
        return next((tensor, role) for tensor in self.tensors if (role := self.split(tensor)))

    def count(self, mask: Tensor) -> int:
        """How many elements a mask selects. It is a host-device sync."""
        self.is_by_value = True
        return int(mask.count_nonzero())

    def only(self, *tensors: Tensor | None) -> None:
        """Require that no other input is split. One that is given twice, as in `conv1d(x, x)`, counts twice."""
        if sum(id(one) in self._splits for one in self.tensors) > sum(id(one) in self._splits for one in tensors):
            raise Mixes("uses samples as weights")

    def no_index(self, *values: Tensor | float | None) -> None:
        """Require that none of some arguments is an index into the rows."""
        if any((role := self._splits.get(id(value))) and role.target is not None for value in values):
            raise Mixes(BY_POSITION)

    def aligned(self, tensors: Iterable[Tensor | None], shape: Sequence[int]) -> Split:
        """The rows of some inputs that are broadcast to a shape, which must all be the same rows."""
        found: Split | None = None
        shared, rank = [], len(shape)
        for tensor in tensors:
            if tensor is None:
                continue
            if (role := self._splits.get(id(tensor))) is None:
                shared.append(tensor)
                continue
            dim = role.dim + rank - tensor.ndim
            if dim < 0 or tensor.shape[role.dim] != shape[dim] or (found and (dim, role.order) != found[:2]):
                raise Mixes(COMPARES)
            found = found or role.at(dim)
        if found is None:
            raise Mixes("uses samples as weights")
        for tensor in shared:
            same_for_all(tensor, found.dim - rank + tensor.ndim)
        return found

    def agreed(self, pairs: Iterable[tuple[Tensor | None, int]]) -> Split:
        """The rows of some inputs, each of which must have them on a given axis."""
        found, length = None, 0
        for tensor, dim in pairs:
            if tensor is None:
                continue
            if (role := self._splits.get(id(tensor))) is None:
                same_for_all(tensor, dim)
            elif role.dim != dim:
                raise Mixes("runs along the samples")
            elif found is None:
                found, length = role, tensor.shape[dim]
            elif (role.order, tensor.shape[dim]) != (found.order, length):
                raise Mixes(COMPARES)
        if found is None:
            raise Mixes("uses samples as weights")
        return found


Answer = Split | Reduced | list[Split | Reduced | None]
"""The role of all results that have the rows, or of each result. None is one that only backward has a use for."""
Rule = Callable[[Call], Answer]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
TAKES_INDICES: set[str] = set()
"""The operators whose rules know what to do with an index. For others it is the position of a sample."""


def rule(names: str, takes_indices: bool = False) -> Callable[[R], R]:
    """Make a function the rule of some operators, and of their in-place forms."""

    def register(function: R) -> R:
        for name in names.split():
            RULES[name] = RULES[f"{name}_"] = function
            if takes_indices:
                TAKES_INDICES.update((name, f"{name}_"))
        return function

    return register


def same_for_all(tensor: Tensor, dim: int) -> None:
    """Require that a shared tensor gives all rows along an axis the same values."""
    if 0 <= dim < tensor.ndim and tensor.shape[dim] != 1 and tensor.stride(dim):
        raise Mixes("gives each position in the batch a value of its own")


def axes(dims: int | Sequence[int] | None, rank: int) -> set[int]:
    """The axes that an argument names. None and an empty list name all."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return {dim % max(rank, 1) for dim in listed}
