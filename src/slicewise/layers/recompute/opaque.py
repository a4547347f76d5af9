"""Looks into the parts of an output that cannot be opened and joined, such as closures and lazy distributions."""

import gc
from typing import Any

from slicewise.batch import tree
from slicewise.batch.members import ATOMS, instance_dict
from slicewise.batch.tree import Array


def differ_inside(first: Any, second: Any) -> bool:
    """Whether such a part of one output cannot stand in for the same part of another."""
    theirs = dict(tree.leaves(second, True))
    return any(
        not _interchangeable(leaf, theirs.get(path))
        for path, leaf in tree.leaves(first, True)
        if type(leaf) not in ATOMS and not isinstance(leaf, Array)
    )


def _interchangeable(first: Any, second: Any) -> bool:
    """They must be built alike, and lead to the very same tensors: one that a call made has its rows or its graph."""
    waiting, seen = [(first, second)], set()
    while waiting:
        ours, theirs = waiting.pop()
        if ours is theirs or (id(ours), id(theirs)) in seen:
            continue
        if type(ours) is not type(theirs) or isinstance(ours, Array):
            return False
        seen.add((id(ours), id(theirs)))
        members, others = _referents(ours), _referents(theirs)
        if len(members) != len(others) or (not members and ours != theirs):
            return False
        waiting += zip(members, others, strict=True)
    return True


def _referents(value: Any) -> list[Any]:
    instance_dict(value)  # Python makes it on demand, and lists the attributes themselves until then
    return [member for member in gc.get_referents(value) if member is not type(value)]
