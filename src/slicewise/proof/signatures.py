"""Compares what two slices did. Python can hide the number of samples in any number, and can branch on it."""

from collections import defaultdict
from collections.abc import Hashable

from slicewise.proof.places import Place
from slicewise.proof.roles import Mixed
from slicewise.proof.run import Entry, Run

# torch picks among these by the shapes and strides of a product's operands.
_BY_SHAPE = frozenset(
    [
        "view",
        "expand",
        "permute",
        "squeeze",
        "unsqueeze",
        "as_strided",
        "as_strided_",
        "squeeze_",
        "mm",
        "bmm",
        "mv",
        "dot",
        "addmm",
        "baddbmm",
        "addmv",
    ]
)


def difference(first: Run, second: Run) -> Mixed | None:
    """The first place at which two slices have run other operations, or have given one other numbers."""
    if first.signature == second.signature:
        return None
    ours, theirs = (_by_place(run, numbers=first.extent.steps == second.extent.steps) for run in (first, second))
    for place in {**ours, **theirs}:
        one, other = ours[place], theirs[place]
        if _names(one) != _names(other):
            one, other = _essential(one), _essential(other)
        if _names(one) != _names(other):
            return Mixed("the step does not do the same for every slice", place=place)
        if name := next((a.name for a, b in zip(one, other, strict=True) if a != b), None):
            reason = "depends on the number of samples, or on values that Python has of them"
            return Mixed(reason, name, place)
    return None


def structure(run: Run) -> frozenset[Hashable]:
    """What a call did and where, however often and with whatever numbers."""
    pairs = zip(run.places, run.signature, strict=True)
    return frozenset((place, entry.name) for place, entry in pairs if entry.name not in _BY_SHAPE)


def _by_place(run: Run, numbers: bool) -> dict[Place, list[Entry]]:
    found = defaultdict(list)
    for place, entry in zip(run.places, run.signature, strict=True):
        found[place].append(entry if numbers else Entry(entry.name, entry.role, ()))
    return found


def _names(entries: list[Entry]) -> list[str]:
    return [entry.name for entry in entries]


def _essential(entries: list[Entry]) -> list[Entry]:
    return [one for one in entries if one.name not in _BY_SHAPE and (one.name not in ("add", "add_") or one.arguments)]
