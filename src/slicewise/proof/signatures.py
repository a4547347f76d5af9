"""Compares what two slices did. Python can hide the number of samples in any number, and can branch on it."""

from collections import defaultdict
from collections.abc import Hashable

from slicewise.proof.places import Place
from slicewise.proof.roles import Mixed
from slicewise.proof.run import Entry, Run

# torch picks among these by the shapes and strides of a product's operands.
_PRODUCTS = frozenset({"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"})
_BROADCASTS = frozenset({"expand", "as_strided", "as_strided_"})
_BY_SHAPE = _PRODUCTS | _BROADCASTS | {"view", "permute", "t", "transpose", "squeeze", "squeeze_", "unsqueeze"}


def difference(first: Run, second: Run) -> Mixed | None:
    """The first place at which two slices have run other operations, or have given one other numbers."""
    if first.signature == second.signature:
        return None
    ours, theirs = _by_place(first), _by_place(second)
    for place in {**ours, **theirs}:
        one, other = ours[place], theirs[place]
        if _names(one) != _names(other):
            only_views = all(entry.name in _BY_SHAPE - _PRODUCTS for entry in (*one, *other))
            one, other = (_without(_BROADCASTS if only_views else _BY_SHAPE, own) for own in (one, other))
        if first.extent.steps != second.extent.steps:  # so do the numbers, and the rounds of a loop over time
            one, other = (list(dict.fromkeys(Entry(*entry[:2], ()) for entry in own)) for own in (one, other))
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


def _by_place(run: Run) -> dict[Place, list[Entry]]:
    found = defaultdict(list)
    for place, entry in zip(run.places, run.signature, strict=True):
        found[place].append(entry)
    return found


def _names(entries: list[Entry]) -> list[str]:
    return [entry.name for entry in entries]


def _without(names: frozenset[str], entries: list[Entry]) -> list[Entry]:
    """A product's bias may be added by itself too."""
    return [one for one in entries if one.name not in names and (one.name not in ("add", "add_") or one.arguments)]
