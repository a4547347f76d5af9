"""The terms of a step's loss: read off its graph, or as the user declared them."""

from typing import Any

import torch

from slicewise.errors import SlicingError
from slicewise.loss import tail, weights
from slicewise.loss.tail import Term
from slicewise.loss.weights import Kind, Rule, Rules
from slicewise.outputs.record import Record
from slicewise.rejection import Cause, Rejected
from slicewise.settings import Reduction
from slicewise.step.result import StepResult, is_differentiable
from slicewise.step.step import users_code

_NAME = "declared"


class Reader:
    """Reads losses. With a declared `reduction`, the whole loss is one term."""

    def __init__(self, reduction: Reduction | None) -> None:
        self.reduction = reduction

    @property
    def declared(self) -> Rules | None:
        """The rules that follow from the user's `reduction`."""
        if self.reduction is None:
            return None
        kinds = (Kind.SAME,) if self.reduction == "sum" else (Kind.SAME, Kind.ADDS)
        return Rules({(_NAME, (1, -1)[: len(kinds)]): [Rule(kinds, (0.0,) * len(kinds))]})

    def denominator(self, part: Any, count: int) -> float | None:
        """The declared denominator of a part's loss. Ask before the step, which may edit the part."""
        if not callable(self.reduction):
            return float(count) if self.reduction == "mean" else None
        with users_code():
            found = self.reduction(part)
        try:
            if float(found) >= 0:
                return float(found)
        except (TypeError, ValueError, RuntimeError):
            pass
        raise SlicingError(f"`reduction` must return the denominator of a slice's loss, one number, not {found!r}.")

    def terms(self, result: StepResult, denominator: float | None, rules: Rules) -> list[Term]:
        """The terms; none if the step returned no loss."""
        if result.loss is None:
            return []
        if not is_differentiable(result.loss):
            if self.reduction is not None and isinstance(result.loss, torch.Tensor) and not denominator:
                return []
            raise Rejected(Cause.UNREADABLE_LOSS, "the loss of a slice is not one number with a gradient")
        if self.reduction is None:
            return tail.fold(tail.read(result.loss), rules.loops)
        edges = [torch.autograd.graph.get_gradient_edge(result.loss)]
        if denominator is None:
            return [Term(_NAME, edges, [1.0], (1,))]
        return [Term(_NAME, edges, [1.0, denominator], (1, -1), inner=1, declared=True)]


def floors(record: Record, rules: list[Rule] | None) -> list[tuple[int, int]]:
    """The term and the factor of each divisor in a settled record that may be a floor rather than a count."""
    lone = len(record.terms) == 1 and record.count == 1 and record.value != 0
    return [
        (position, at)
        for position, term in enumerate(record.terms)
        for at in weights.floored(rules[position] if rules else None, term)
        if not (lone and rules and rules[position].by_samples)
    ]


def lower_floors(record: Record, rules: list[Rule] | None) -> bool:
    """Take a doubtful divisor for 0 where its term is exactly 0. False if the terms' values are not known."""
    for position, at in floors(record, rules):
        if record.parts is None and len(record.terms) > 1:
            return False
        counts_the_sample = record.count == 1 and rules is not None and rules[position].by_samples
        if (record.parts[position] if record.parts else record.value) == 0 and not counts_the_sample:
            term = record.terms[position]
            term.factors[at] = 0.0 if term.powers[at] < 0 else float("inf")
    return True
