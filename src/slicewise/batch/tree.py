"""Walks nested containers and rebuilds them with their types kept.

`torch.utils._pytree` does not serve: it takes dataclasses and `BatchEncoding` for leaves. A reference back to an
enclosing container is a leaf, and so is an object of another class when it is met for the second time.
"""

import copy
import dataclasses
import sys
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from slicewise.batch.members import ATOMS, CODE, CONTAINERS, attributes, only_atoms, sample, values_of

Path = tuple[str, ...]
Array = Tensor | np.ndarray
_DEPTH = 5  # how far below an object its tensors are looked for
_MOST_SEARCHED = 1000  # a longer container in an object, such as a vocabulary, is judged by a sample


def dotted(path: Path) -> str:
    """A path as users write it."""
    return ".".join(path)


def children(node: Any, objects: bool = False) -> dict[Any, Any] | None:
    """The members of a container by key, or None for a leaf.

    Args:
        node: Anything.
        objects: Also open instances of other classes, if their attributes lead to tensors.
    """
    if isinstance(node, Tensor | str):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True))
    if isinstance(node, list | tuple):
        return None if is_value(node) else dict(enumerate(node))
    is_dataclass = dataclasses.is_dataclass(node) and not isinstance(node, type)
    # A record that leads back to itself is no container: whoever descends through containers must come to an end.
    if (is_dataclass or isinstance(node, SimpleNamespace)) and not _leads_back(node):
        fields = dataclasses.fields(node) if is_dataclass else ()
        return {**{field.name: getattr(node, field.name, None) for field in fields}, **attributes(node)}
    if objects and _is_data(node) and holds_arrays(node):
        return attributes(node)
    return None


def is_value(node: Any) -> bool:
    """Whether a node is a tuple without tensors that cannot be rebuilt, since it has a constructor of its own."""
    own = isinstance(node, tuple) and isinstance(type(node).__new__, FunctionType) and not hasattr(node, "_fields")
    return own and not holds_arrays(node)


def _leads_back(node: Any) -> bool:
    return any(member is node for member in _below(node, sys.maxsize, _MOST_SEARCHED, _is_record_or_container))


def _is_record_or_container(node: Any) -> bool:
    return isinstance(node, (*CONTAINERS, Mapping, SimpleNamespace)) or dataclasses.is_dataclass(node)


def _is_data(node: Any) -> bool:
    """Being callable does not tell: PyG's `Data` is."""
    return type(node) not in ATOMS and not isinstance(node, (np.ndarray, nn.Module, *CODE))


def holds_arrays(node: Any) -> bool:
    """Whether a tensor or an array can be reached through the members or attributes of an object."""
    if type(node) in ATOMS:
        return False
    return isinstance(node, Array) or any(isinstance(member, Array) for member in _below(node, _DEPTH, _MOST_SEARCHED))


def all_tensors(node: Any) -> list[Tensor]:
    """Every tensor that a batch keeps alive, once each. Unlike `tensors`, it has a `PackedSequence`'s indices."""
    return [member for member in _below([node], sys.maxsize, sys.maxsize) if isinstance(member, Tensor)]


def _below(root: Any, depth: int, most: int, enters: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """Everything but atoms that can be reached from `root`, once each. Of over `most` members, a sample is followed."""
    seen = {}
    waiting = deque([(root, depth)])
    while waiting:
        node, depth = waiting.popleft()
        if not depth or isinstance(node, (Tensor, np.ndarray, *CODE)) or not enters(node):
            continue
        values = values_of(node) if isinstance(node, CONTAINERS) else attributes(node).values()
        values = sample(values) if len(values) > most else values
        for member in () if only_atoms(values) else values:
            if type(member) not in ATOMS and id(member) not in seen:
                seen[id(member)] = member
                waiting.append((member, depth - 1))
                yield member


def rebuild(node: Any, members: dict[Any, Any]) -> Any:
    """A container like `node` that holds `members`."""
    if isinstance(node, Mapping):
        return _rebuild_mapping(node, members)
    if isinstance(node, list | tuple):
        return rebuild_sequence(node, list(members.values()))
    return _with_attributes(copy.copy(node), members)


def _with_attributes(twin: Any, members: dict[str, Any]) -> Any:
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
        mirror = getattr(twin, "__dict__", {})  # some dictionaries mirror their items as attributes
        mirror.update({key: members[key] for key in members if key in mirror and mirror[key] is node[key]})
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
    return _map(node, change, (), {} if objects else None)


def _map(node: Any, change: Callable[[Tensor], Any], above: tuple[int, ...], twins: dict[int, Any] | None) -> Any:
    """`above` has the ids of the enclosing containers, and `twins` the copy of each object that has been opened."""
    if isinstance(node, Tensor):
        return change(node)
    if isinstance(node, PackedSequence):  # its other fields are bookkeeping, tied to particular devices
        return node._replace(data=change(node.data))
    if is_flat(node):
        return copy.copy(node)
    if id(node) in above:
        return node
    if (members := children(node)) is not None:
        above = (*above, id(node))
        return rebuild(node, {key: _map(member, change, above, twins) for key, member in members.items()})
    if twins is None:
        return node
    if id(node) not in twins and (members := children(node, objects=True)) is not None:
        twin = twins[id(node)] = copy.copy(node)  # before its members, which may refer back to it
        _with_attributes(twin, {key: _map(member, change, above, twins) for key, member in members.items()})
    return twins.get(id(node), node)


def is_flat(node: Any) -> bool:
    """Whether a node is a plain container of numbers or strings, which needs no look at each of them."""
    return type(node) in (list, tuple, dict) and only_atoms(values_of(node))


def leaves(node: Any, objects: bool = False, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path."""
    return _leaves(node, objects, path, skip_flat=False)


def coarse_leaves(node: Any) -> Iterator[tuple[Path, Any]]:
    """The same, but a plain container of numbers or strings is one leaf, however many it holds."""
    return _leaves(node, False, (), skip_flat=True)


def tensors(node: Any, objects: bool = False) -> list[Tensor]:
    """Every tensor, in the order that `map_tensors` visits them."""
    return [leaf for _, leaf in _leaves(node, objects, (), skip_flat=True) if isinstance(leaf, Tensor)]


def _leaves(root: Any, objects: bool, path: Path, skip_flat: bool) -> Iterator[tuple[Path, Any]]:
    opened: set[int] = set()
    waiting: list[tuple[Any, Path, tuple[int, ...]]] = [(root, path, ())]
    while waiting:
        node, path, above = waiting.pop()
        if isinstance(node, Tensor | str) or id(node) in above or (skip_flat and is_flat(node)):
            yield path, node
            continue
        members = {"data": node.data} if isinstance(node, PackedSequence) else children(node)
        if members is not None:
            above = (*above, id(node))
        elif objects and id(node) not in opened:
            opened.add(id(node))
            members = children(node, objects=True)
        if members is None:
            yield path, node
        else:
            waiting += [(member, (*path, str(key)), above) for key, member in reversed(members.items())]


def at(node: Any, path: Path) -> Any:
    """The member at a path, or None if there is none."""
    for key in path:
        node = {str(name): member for name, member in (children(node) or {}).items()}.get(key)
    return node


def replace(node: Any, changes: Mapping[Path, Any], path: Path = ()) -> Any:
    """A copy of the containers of `node`, with the members at some paths replaced."""
    ways = {changed[:length] for changed in changes for length in range(len(changed))}
    return _replace(node, changes, path, ways)


def _replace(node: Any, changes: Mapping[Path, Any], path: Path, ways: set[Path]) -> Any:
    if path in changes:
        return changes[path]
    if isinstance(node, PackedSequence):
        return node
    if path not in ways or (members := children(node)) is None:
        return map_tensors(node, lambda tensor: tensor)
    return rebuild(node, {key: _replace(member, changes, (*path, str(key)), ways) for key, member in members.items()})
