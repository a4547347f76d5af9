"""Walks nested containers and rebuilds them with their types kept.

`torch.utils._pytree` does not serve: it takes dataclasses and `BatchEncoding` for leaves.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Path = tuple[str, ...]
Array = Tensor | np.ndarray


def dotted(path: Path) -> str:
    """A path as users write it."""
    return ".".join(path)


def children(node: Any, objects: bool = False) -> dict[Any, Any] | None:
    """The members of a container by key, or None for a leaf.

    Args:
        node: Anything.
        objects: Also open instances of other classes, if their attributes lead to tensors.
    """
    if isinstance(node, Tensor):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True))
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
        return {**fields, **getattr(node, "__dict__", {})}
    if isinstance(node, SimpleNamespace) or (objects and hasattr(node, "__dict__") and holds_arrays(node)):
        return None if callable(node) else dict(vars(node))
    return None


def holds_arrays(node: Any, depth: int = 5) -> bool:
    """Whether a tensor or an array can be reached through the members or attributes of an object."""
    if isinstance(node, Array):
        return True
    if depth == 0 or isinstance(node, type | str | bytes):
        return False
    members = children(node)
    if members is None:
        slots = [name for kind in type(node).__mro__ for name in getattr(kind, "__slots__", ())]
        members = {**getattr(node, "__dict__", {}), **{name: getattr(node, name, None) for name in slots}}
    return any(holds_arrays(member, depth - 1) for member in members.values())


def rebuild(node: Any, members: dict[Any, Any]) -> Any:
    """A container like `node` that holds `members`."""
    if isinstance(node, Mapping):
        return _rebuild_mapping(node, members)
    if isinstance(node, list | tuple):
        return rebuild_sequence(node, list(members.values()))
    twin = copy.copy(node)
    for name, member in members.items():
        object.__setattr__(twin, name, member)  # frozen dataclasses refuse setattr
    return twin


def rebuild_sequence(node: Sequence[Any], items: list[Any]) -> Any:
    """A list or tuple like `node` that holds `items`."""
    if isinstance(node, list):
        twin = copy.copy(node)
        twin[:] = items
        return twin
    kind: Any = type(node)
    return kind._make(items) if hasattr(node, "_make") else kind(items)


def _rebuild_mapping(node: Mapping[Any, Any], members: dict[Any, Any]) -> Any:
    kind: Any = type(node)
    if kind is dict:
        return members
    if isinstance(node, dict | UserDict):
        try:
            twin = copy.copy(node)
            for key, member in members.items():
                twin[key] = member
        except (TypeError, KeyError):  # frozen, or attribute look-ups raise KeyError
            return kind(members)
        attributes = getattr(twin, "__dict__", {})  # some dictionaries mirror their items as attributes
        attributes.update({key: members[key] for key in members if key in attributes and attributes[key] is node[key]})
        return twin
    # Any other mapping keeps its items in a dictionary of its own, which a shallow copy would share.
    for name, inner in getattr(node, "__dict__", {}).items():
        if isinstance(inner, dict) and inner.keys() == members.keys():
            twin = object.__new__(kind)
            vars(twin).update(vars(node), **{name: rebuild(inner, members)})
            return twin
    return kind(members)


def map_tensors(node: Any, change: Callable[[Tensor], Any], objects: bool = False) -> Any:
    """A copy of the containers of `node`, with each tensor replaced by `change(tensor)`."""
    if isinstance(node, Tensor):
        return change(node)
    if isinstance(node, PackedSequence):  # its other fields are bookkeeping, tied to particular devices
        return node._replace(data=change(node.data))
    members = children(node, objects)
    if members is None:
        return node
    return rebuild(node, {key: map_tensors(member, change, objects) for key, member in members.items()})


def leaves(node: Any, objects: bool = False, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path."""
    members = {"data": node.data} if isinstance(node, PackedSequence) else children(node, objects)
    if members is None:
        yield path, node
        return
    for key, member in members.items():
        yield from leaves(member, objects, (*path, str(key)))


def tensors(node: Any, objects: bool = False) -> list[Tensor]:
    """Every tensor, in the order that `map_tensors` visits them."""
    return [leaf for _, leaf in leaves(node, objects) if isinstance(leaf, Tensor)]


def at(node: Any, path: Path) -> Any:
    """The member at a path, or None if there is none."""
    for key in path:
        node = {str(name): member for name, member in (children(node) or {}).items()}.get(key)
    return node


def replace(node: Any, changes: Mapping[Path, Any], path: Path = ()) -> Any:
    """A copy of the containers of `node`, with the members at some paths replaced."""
    if path in changes:
        return changes[path]
    members = None if isinstance(node, PackedSequence) else children(node)
    if members is None:
        return node
    return rebuild(node, {key: replace(member, changes, (*path, str(key))) for key, member in members.items()})
