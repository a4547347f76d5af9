"""Compares the totals that Python has read in two traces, and what it has made of them."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from slicewise.proof.numbers import is_number
from slicewise.proof.run import Run
from slicewise.proof.tape import Key, Node


def as_in(run: Run) -> Callable[[Key, Node, Tensor], Tensor]:
    """Gives Python the totals that it had in an earlier trace."""

    def answer(key: Key, node: Node, own: Tensor) -> Tensor:
        pull = run.pulls.get(key)
        return pull.given if pull and pull.given.shape == own.shape else own

    return answer


def had_the_same(run: Run, first: Run) -> bool:
    """Whether Python has so far had the same totals in two traces."""
    return all(key in first.pulls and same(pull.given, first.pulls[key].given) for key, pull in run.pulls.items())


def as_text(run: Run) -> str:
    """The totals that Python has had in a trace, to their last bit."""
    return repr([pull.given.tolist() for pull in run.pulls.values()])


def chooses_numbers(run: Run, last: Run) -> bool:
    """Whether two traces differ in a number among their totals that is neither what Python has read nor a size."""
    read = [one.given.item() for own in (run, last) for one in own.pulls.values() if is_number(one.given.tolist())]
    explained = *read, run.extent.size, last.extent.size
    differing: set[Any] = {*filter(is_number, run.numbers)} ^ {*filter(is_number, last.numbers)}
    return bool(read) and not all(any(math.isclose(one, own, rel_tol=1e-3) for own in explained) for one in differing)


def after_pulls(run: Run) -> set[Hashable]:
    """What a trace did once Python had read a total, with the real numbers that it used."""
    start = min((pull.position for pull in run.pulls.values()), default=len(run.signature))
    entries = zip(run.places[start:], run.signature[start:], strict=True)
    return {
        (place, one.name, tuple(value for value in one.arguments if type(value) is float)) for place, one in entries
    }


def same(first: Tensor, second: Tensor) -> bool:
    """Sums on a GPU differ in their last bits from run to run."""
    if first is second or first.shape != second.shape:
        return first is second
    with torch._C._DisableTorchDispatch():
        if not first.is_floating_point():
            return torch.equal(first, second)
        return torch.allclose(first, second, 16 * torch.finfo(first.dtype).eps, 0, equal_nan=True)
