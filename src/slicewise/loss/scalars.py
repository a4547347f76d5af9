"""Records the scalars that a step computes. The graph has a loss's factors, but not the values of its terms."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from slicewise.loss import graph
from slicewise.loss.limits import COMPARING, TESTS, Comparison
from slicewise.loss.tail import Scalar, Term, scalar
from slicewise.state.operations import Interceptor, Operation, is_plain
from slicewise.torch_names import _pop_mode, _push_mode

_OPENED = ("cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d", "l1_loss")  # whole under inference mode
_COUNTING = ("sum", "count_nonzero", "_to_copy")
_MEANS = ("mean", "mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits")


class Scalars(Interceptor):
    """The values of scalar nodes, and what scalars were divided by.

    Args:
        reversed_at: Tests of a sum against this number give the opposite answer.

    Attributes:
        divisors: In the order of the step's operations. They are the possible weights of a logged mean,
            such as an accuracy over tokens, which has no graph.
        quotients: What each division gave.
        comparisons: The operations that compared or clamped scalars.
    """

    needed_in_backward = False

    def __init__(self, reversed_at: float | None = None) -> None:
        super().__init__()
        self._reversed_at = reversed_at
        self.divisors: list[Scalar] = []
        self.quotients: list[Scalar] = []
        self.comparisons: list[Comparison] = []
        self._summed = WeakIdKeyDictionary()  # for each sum, of how many elements
        self._values: dict[int, Scalar] = {}

    def value_of(self, term: Term) -> Scalar:
        """The value of a term where it is reduced, before its outer factors."""
        total: Scalar = 0.0
        for edge in term.edges:
            total = total + self._values.get(graph.number(edge.node), float("nan"))
        return total

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        if operation.name in _OPENED and (result := self._decomposed(operation, args, kwargs)) is not NotImplemented:
            return result
        if operation.name in COMPARING:
            self._note_comparison(operation.name, [operand for operand in args if operand is not None])
        result = self.proceed(operation, args, kwargs)
        if operation.name in TESTS and self._reversed_at and self._is_reversed(args):
            return result.logical_not()
        if type(result) is Tensor and result.numel() != 1:  # by far the most
            return result
        if type(result) is Tensor and operation.name in _COUNTING and not args[0].requires_grad:
            self._summed[result] = self._summed.get(args[0], 0) if operation.name == "_to_copy" else args[0].numel()
        first = result[0] if isinstance(result, tuple) and result else result
        if is_plain(first) and first.numel() == 1 and first.is_floating_point() and not first.is_meta:
            with torch.no_grad(), torch._C.DisableTorchFunction():
                # Autograd numbered this operation's node just before. Later operations without one must not count.
                self._values.setdefault(graph.now() - 1, scalar(first.clone()))
                if first.ndim == 0:
                    self._note_divisor(operation.name, args, result)
                    if missing := len(self.divisors) - len(self.quotients):
                        self.quotients += [scalar(first.clone())] * missing
        return result

    def _decomposed(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        _push_mode(self)  # torch takes a mode off its stack while the mode runs
        try:
            return operation.func.decompose(*args, **kwargs)
        finally:
            _pop_mode()

    def _is_reversed(self, args: Any) -> bool:
        return bool(self._summed.get(args[0]) and _is_number(args[1]) and scalar(args[1]) == self._reversed_at)

    def _note_comparison(self, name: str, operands: list[Any]) -> None:
        with torch.no_grad(), torch._C.DisableTorchFunction():
            if all(map(_is_number, operands)):
                numbers = [scalar(one.clone() if isinstance(one, Tensor) else one) for one in operands]
                summed = self._summed.get(operands[0], 0) if isinstance(operands[0], Tensor) else 0
                self.comparisons.append(Comparison(name, numbers, summed))

    def _note_divisor(self, name: str, args: Any, result: Any) -> None:
        if name in ("div", "div_", "true_divide"):
            self.divisors.append(scalar(args[1].clone() if isinstance(args[1], Tensor) else args[1]))
        elif name in ("nll_loss_forward", "nll_loss2d_forward"):
            self.divisors.append(scalar(result[1]))
        elif name in _MEANS:
            self.divisors.append(float(args[0].numel()))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (is_plain(value) and value.numel() == 1 and not value.is_meta)
