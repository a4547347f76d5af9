"""Shallow copies of containers and arrays: what has changed in one, and the way back."""

import copy
import enum
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from itertools import compress, repeat
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor, nn
from typing_extensions import override

from slicewise.batch import members, tree
from slicewise.state.tensors import identical

MISSING: Any = object()
Change = tuple[str, Any]
"""A name, and its new value."""
_COMPARABLE = (*members.ATOMS, enum.Enum, np.number, np.dtype, PurePath, types.MethodType, set, frozenset)
_MEMBER_BYTES = 256  # comparing one member of a container is taken to cost as much as this many bytes of an array


class ShallowCopy:
    """Of something that a step can edit in place.

    Attributes:
        name: Its path from the module.
        live: The thing itself.
        quiet: Changes to it are undone, but not reported.
        before: The copy.
    """

    def __init__(self, name: str, live: Any, quiet: bool) -> None:
        self.name, self.live, self.quiet = name, live, quiet
        self.before = self._copy()

    def _copy(self) -> Any:
        return self.live.copy()

    @property
    def size(self) -> int:
        """What it costs to compare, in bytes of an array."""
        return _MEMBER_BYTES * (1 + len(self.before))

    def views(self) -> list[tuple[Iterable[Any], Iterable[Any]]]:
        """Live members, each with their copy. If all hold the same objects, and the length is kept, it is untouched."""
        return [(self.live, list(self.before))]

    def untouched(self) -> bool:
        """Whether there is nothing to undo."""
        raise NotImplementedError

    def changes(self, values: bool, appended_tensors: bool) -> Iterator[Change]:
        """What has changed in a touched one. Tensors are compared only with `values`; appends count only if asked."""
        yield self.name, self._copy()

    def restore(self) -> None:
        """Go back."""
        raise NotImplementedError

    def again(self) -> "ShallowCopy | None":
        """A copy of how it is now, but for what holds a graph."""
        now = copy.copy(self)
        now.before = self._copy()
        return None if _holds_graph(now.before) else now


class DictCopy(ShallowCopy):
    """Of a dictionary, or of the attributes of an object: all keys, or those that it `covers`."""

    def __init__(self, name: str, live: Any, quiet: bool, covers: Callable[[Any], bool] | None = None) -> None:
        self._covers, self._order = covers, list(live)
        super().__init__(name, live, quiet)

    @override
    def _copy(self) -> dict[Any, Any]:
        if self._covers is None:
            return dict(self.live)
        return {key: self.live[key] for key in filter(self._covers, self.live)}

    @override
    def views(self) -> list[tuple[Iterable[Any], Iterable[Any]]]:
        kind: Any = next(kind for kind in (OrderedDict, dict, Slots) if isinstance(self.live, kind))
        return [(kind.keys(self.live), list(self.before)), (kind.values(self.live), list(self.before.values()))]

    @override
    def untouched(self) -> bool:
        now = self._copy()
        return _same_objects(now.values(), self.before.values()) and _same_objects(now, self.before)

    def rebound(self) -> dict[str, Any]:
        """The keys that have got another object, or have come or gone, by their paths."""
        now, before = self._copy(), self.before
        keys = (key for key in now.keys() | before.keys() if now.get(key, MISSING) is not before.get(key, MISSING))
        return {path_of(self.name, key): key for key in keys}

    @override
    def changes(self, values: bool, appended_tensors: bool) -> Iterator[Change]:
        for name, key in self.rebound().items():
            old, new = self.before.get(key, MISSING), self.live.get(key, MISSING)
            parameters = self.live.get("_parameters", ())
            if old is MISSING and isinstance(new, list) and isinstance(self.live, defaultdict):  # a first append
                matters = appended_tensors and bool(tree.tensors(new))
            elif old is MISSING and isinstance(new, list):
                matters = bool(new)
            else:  # weight norm and pruning compute their weight in each call
                matters = not (f"{key}_v" in parameters or f"{key}_orig" in parameters or equal(old, new, values))
            if matters:
                yield name, new

    @override
    def restore(self) -> None:
        live = self.live
        for key in self.rebound().values():
            if key in self.before:
                live[key] = self.before[key]
            else:
                del live[key]
        if (order := [key for key in self._order if key in live]) != list(live)[: len(order)]:
            for key in order:  # that is state too, as in a cache or a `Sequential`
                live[key] = live.pop(key)

    @override
    def again(self) -> ShallowCopy:
        now = ((key, self.live.get(key)) for key in self.rebound().values())
        keys = {key for key, value in now if not (isinstance(value, nn.Module) or _holds_graph(value))}
        return DictCopy(self.name, self.live, self.quiet, keys.__contains__)


class Slots(MutableMapping[str, Any]):
    """The slots of an object, as `vars` would give them if they were ordinary attributes."""

    def __init__(self, owner: Any) -> None:
        kind: type = type(owner)
        self._owner, self._slots = owner, members.slots(kind)

    @override
    def __getitem__(self, name: str) -> Any:
        try:
            return self._slots[name].__get__(self._owner)
        except AttributeError:
            raise KeyError(name) from None

    @override
    def __setitem__(self, name: str, value: Any) -> None:
        self._slots[name].__set__(self._owner, value)

    @override
    def __delitem__(self, name: str) -> None:
        self._slots[name].__delete__(self._owner)

    @override
    def __iter__(self) -> Iterator[str]:
        return (name for name in self._slots if name in self)

    @override
    def __len__(self) -> int:
        return sum(1 for _ in self)


class ListCopy(ShallowCopy):
    """Of a list, a deque or a byte array."""

    @override
    def _copy(self) -> list[Any]:
        return list(self.live)

    @override
    def untouched(self) -> bool:
        return _same_objects(self.live, self.before)

    @override
    def changes(self, values: bool, appended_tensors: bool) -> Iterator[Change]:
        now, length = self._copy(), len(self.before)
        kept = (isinstance(self.live, list) and _same_objects(now[:length], self.before)) or equal(
            self.before, now, values
        )
        if not kept or (appended_tensors and tree.tensors(now[length:])):
            yield self.name, now

    @override
    def restore(self) -> None:
        self.live.clear()
        self.live.extend(self.before)


class SetCopy(ShallowCopy):
    """Of a set."""

    @override
    def untouched(self) -> bool:
        return bool(self.live == self.before)

    @override
    def restore(self) -> None:
        self.live.clear()
        self.live.update(self.before)


class ArrayCopy(ShallowCopy):
    """Of a NumPy array, or of a pandas `DataFrame` or `Series`."""

    @property
    @override
    def size(self) -> int:
        return int(self.before.nbytes if isinstance(self.before, np.ndarray) else 64 * self.before.size)

    @override
    def untouched(self) -> bool:
        return (
            _same_bytes(self.live, self.before) if isinstance(self.live, np.ndarray) else self.live.equals(self.before)
        )

    @override
    def restore(self) -> None:
        if isinstance(self.live, np.ndarray):
            np.copyto(self.live, self.before)
        else:
            self.live._update_inplace(self.before.copy())  # what `inplace=True` ends in; it also covers new rows


class CopyGroup:
    """Many copies, among which those that have something to undo are found with no Python in the loop.

    Attributes:
        copies: As given.
        growing: Those that a step may append to: lists, deques, and dictionaries that make lists on demand.
    """

    def __init__(self, copies: list[ShallowCopy]) -> None:
        self.copies = copies
        self.growing = [one for one in copies if isinstance(one.live, list | deque | defaultdict) and not one.quiet]
        self._arrays = [one for one in copies if isinstance(one, ArrayCopy)]
        self._containers = [one for one in copies if not isinstance(one, ArrayCopy)]
        self._live = [one.live for one in self._containers]
        self._lengths = [len(one.before) for one in self._containers]
        views = [(one, *view) for one in self._containers if one.before for view in one.views()]
        self._owners: list[ShallowCopy] = [one for one, _, _ in views]
        self._views, self._members = [live for _, live, _ in views], [before for _, _, before in views]

    def touched(self) -> list[ShallowCopy]:
        """Those that have something to undo."""
        resized = compress(self._containers, map(operator.ne, map(len, self._live), self._lengths))
        refilled = compress(self._owners, map(any, map(map, repeat(operator.is_not), self._views, self._members)))
        return [one for one in dict.fromkeys((*resized, *refilled, *self._arrays)) if not one.untouched()]


def path_of(name: str, key: Any) -> str:
    """The name of a member. The module itself has an empty one."""
    return f"{name}.{key}" if name else str(key)


def equal(old: Any, new: Any, values: bool, depth: int = 4) -> bool:
    """Whether a value is as good as the one that it replaced. Tensors are compared only with `values`."""
    if old is new:
        return True
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return values and not new.requires_grad and identical(old, new)  # a hook may read a new leaf's `.grad`
    if type(old) is not type(new) or not depth:
        return False
    if isinstance(old, _COMPARABLE):
        return bool(old == new)
    if isinstance(old, np.ndarray):
        return _same_bytes(old, new)
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(equal(old[key], new[key], values, depth - 1) for key in old)
    if isinstance(old, list | tuple | deque):
        old, new = members.values_of(old), members.values_of(new)
        return len(old) == len(new) and all(equal(a, b, values, depth - 1) for a, b in zip(old, new, strict=True))
    return False


def _holds_graph(value: Any) -> bool:
    return any(tensor.grad_fn is not None for tensor in tree.all_tensors(value))


def _same_objects(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first.nbytes <= 2**20 or first.size == 1:
        return first.tobytes() == second.tobytes()
    if len(first) == 1:
        return _same_bytes(first[0], second[0])
    half = len(first) // 2  # piece by piece, since `tobytes` copies
    return _same_bytes(first[:half], second[:half]) and _same_bytes(first[half:], second[half:])
