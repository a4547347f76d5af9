"""Compares what two slices did. Python can hide the number of samples in any number, and can branch on it."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from slicewise.proof import views
from slicewise.proof.places import Place
from slicewise.proof.roles import Mixed, Older, Split
from slicewise.proof.run import Entry, Run, Use
from slicewise.state.operations import Operation

_SIZED = frozenset({"size", "stride", "repeats", "N", "input_size", "input_sizes"})
# torch picks among these by the shapes and strides of a product's operands.
_PRODUCTS = frozenset({"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"})
_BROADCASTS = frozenset({"expand", "as_strided", "as_strided_"})
_BY_SHAPE = _PRODUCTS | _BROADCASTS | {"view", "permute", "t", "transpose", "squeeze", "squeeze_", "unsqueeze"}
ONLY_VIEWS = _BY_SHAPE - _PRODUCTS


def entry(operation: Operation, args: Any, kwargs: Any, role: Any, sizes: tuple[float, ...]) -> Entry:
    """An operation with the role and the `sizes` of its result. Of a mixed one, only the name counts."""
    name = "view" if operation.name in views.RESHAPES else operation.name
    if type(role) is Mixed:
        return Entry(name, "Mixed", ())
    named = zip(operation.arguments, args, strict=False)
    arguments = [comparable(value) for key, value in named if not isinstance(value, Tensor) and key not in _SIZED]
    if kwargs:
        arguments += [comparable(value) for value in kwargs.values() if not isinstance(value, Tensor)]
    kind = (role.dim, role.order if type(role.order) is int else 0) if type(role) is Split else type(role).__name__
    return Entry(name, kind, tuple(arguments), sizes)


def comparable(value: Any) -> Hashable:
    """An argument, as far as it is not made of tensors."""
    if type(value) is int or value is None:
        return value
    if isinstance(value, list | tuple):
        return tuple(None if isinstance(member, Tensor) else comparable(member) for member in value)
    if isinstance(value, float):
        return value if value == value else "nan"
    return value if isinstance(value, int | str | complex | torch.dtype) else type(value).__name__


def difference(first: Run, second: Run) -> Mixed | None:
    """The first place at which two slices have run other operations, or have given one other numbers or tensors."""
    return _other_operations(first, second) or _other_tensors(first, second)


def _other_operations(first: Run, second: Run) -> Mixed | None:
    if first.signature == second.signature:
        return None
    ours, theirs = _by_place(first), _by_place(second)
    for place in {**ours, **theirs}:
        one, other = ours[place], theirs[place]
        if _names(one) != _names(other):
            only_views = all(each.name in ONLY_VIEWS for each in (*one, *other))
            one, other = (_without(_BROADCASTS if only_views else _BY_SHAPE, own) for own in (one, other))
        if first.extent.steps != second.extent.steps:  # so do the numbers, and the rounds of a loop over time
            one, other = (list(dict.fromkeys(Entry(*each[:2], ()) for each in own)) for own in (one, other))
        if _names(one) != _names(other):
            return Mixed("the step does not do the same for every slice", place=place)
        if name := next((a.name for a, b in zip(one, other, strict=True) if a != b), None):
            reason = "depends on the number of samples, or on values that Python has of them"
            return Mixed(reason, name, place) if name.isidentifier() else Mixed(f"{name} at {place} {reason}")
    return None


def _other_tensors(first: Run, second: Run) -> Mixed | None:
    if first.uses == second.uses:
        return None
    ours, theirs = first.uses, second.uses
    if first.extent.steps != second.extent.steps:  # a loop over time has other rounds, so only older tensors count
        ours, theirs = _of_older_tensors(ours), _of_older_tensors(theirs)
    differing = set(ours) ^ set(theirs)
    place = next((use[0] for use in (*ours, *theirs) if use in differing), None)
    return place and Mixed("the step does not choose the same tensors for every slice", place=place)


def _of_older_tensors(uses: list[Use]) -> list[Use]:
    return [(place, (origin,)) for place, origins in uses for origin in origins if type(origin) is Older]


def structure(run: Run) -> frozenset[Hashable]:
    """What a call did and where, however often and with whatever numbers."""
    pairs = zip(run.places, run.signature, strict=True)
    return frozenset((place, one.name) for place, one in pairs if one.name not in _BY_SHAPE)


def _by_place(run: Run) -> dict[Place, list[Entry]]:
    found = defaultdict(list)
    for place, one in zip(run.places, run.signature, strict=True):
        found[place].append(one)
    return found


def _names(entries: list[Entry]) -> list[str]:
    return [one.name for one in entries]


def _without(names: frozenset[str], entries: list[Entry]) -> list[Entry]:
    """A product's bias may be added by itself too."""
    return [one for one in entries if one.name not in names and (one.name not in ("add", "add_") or one.arguments)]
