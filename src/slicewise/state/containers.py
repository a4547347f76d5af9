"""Shallow copies of containers and arrays: what has changed in one, and the way back."""

import copy
import enum
import operator
import types
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, MutableMapping
from functools import partial
from itertools import chain
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import override

from slicewise.batch import members, tree
from slicewise.state.redo import Redo
from slicewise.state.tensors import identical

MISSING: Any = object()
Change = tuple[str, Any]
"""A name, and its new value."""
_COMPARABLE = (*members.ATOMS, enum.Enum, np.number, np.dtype, PurePath, types.MethodType, set, frozenset)


class Saved:
    """Something that a step can edit in place.

    Attributes:
        name: Its path from the module.
        live: The thing itself.
        quiet: Changes to it are undone, but not reported.
        before: A copy.
    """

    def __init__(self, name: str, live: Any, quiet: bool) -> None:
        self.name, self.live, self.quiet = name, live, quiet
        self.before = self._copy()

    def _copy(self) -> Any:
        return self.live.copy()

    def untouched(self) -> bool:
        """Whether there is nothing to undo."""
        raise NotImplementedError

    def changes(self, values: bool, appended_tensors: bool) -> Iterator[Change]:
        """What has changed. Tensors are compared only with `values`, and appends count only if asked for."""
        if not self.untouched():
            yield self.name, self._copy()

    def restore(self) -> None:
        """Go back."""
        raise NotImplementedError

    def keep(self, redo: Redo) -> None:
        """Keep the way to how it is now."""
        if not self.untouched():
            now = copy.copy(self)
            now.before = self._copy()
            redo.add(now.before, now.restore)


class SavedDict(Saved):
    """A dictionary, or the attributes of an object, apart from some `ignored` keys."""

    def __init__(self, name: str, live: Any, quiet: bool, ignored: frozenset[str] = frozenset()) -> None:
        self._ignored = ignored
        super().__init__(name, live, quiet)

    @override
    def _copy(self) -> dict[Any, Any]:
        if self._ignored:
            return {key: value for key, value in self.live.items() if key not in self._ignored}
        return dict(self.live)

    @override
    def untouched(self) -> bool:
        now = self._copy() if self._ignored else self.live
        return _same_objects(now.values(), self.before.values()) and _same_objects(now, self.before)

    @override
    def changes(self, values: bool, appended_tensors: bool) -> Iterator[Change]:
        if self.untouched():
            return
        now = self._copy()
        for key in now.keys() | self.before.keys():
            old, new = self.before.get(key, MISSING), now.get(key, MISSING)
            if old is not new and is_change(self.live, key, old, values, appended_tensors):
                yield f"{self.name}.{key}".lstrip("."), new

    @override
    def restore(self) -> None:
        if self.untouched():
            return
        live = self.live
        for key in live.keys() - self._ignored - self.before.keys():
            del live[key]
        for key, value in self.before.items():
            if live.get(key, MISSING) is not value:
                live[key] = value
        if not self._ignored and list(live) != list(self.before):  # the order is state too, as in a cache
            for key in self.before:
                live[key] = live.pop(key)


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


class SavedList(Saved):
    """A list, a deque or a byte array."""

    @override
    def _copy(self) -> list[Any]:
        return list(self.live)

    @property
    def length(self) -> int:
        """How long it was."""
        return len(self.before)

    @override
    def untouched(self) -> bool:
        return _same_objects(self.live, self.before)

    def only_grown(self) -> bool:
        """Whether it still begins with the very members that it had."""
        return len(self.live) >= self.length and all(map(operator.is_, self.live, self.before))

    @override
    def changes(self, values: bool, appended_tensors: bool) -> Iterator[Change]:
        kept = (isinstance(self.live, list) and self.only_grown()) or equal(self.before, list(self.live), values)
        if not kept or (appended_tensors and tree.tensors(list(self.live)[self.length :])):
            yield self.name, list(self.live)

    @override
    def restore(self) -> None:
        if not self.untouched():
            self.live.clear()
            self.live.extend(self.before)


class SavedLength(SavedList):
    """A list that is too long to copy for every batch. Appends to it can be undone all the same."""

    @override
    def _copy(self) -> Any:
        return len(self.live)

    @property
    @override
    def length(self) -> int:
        return int(self.before)

    @override
    def untouched(self) -> bool:
        return len(self.live) == self.length

    @override
    def changes(self, values: bool, appended_tensors: bool) -> Iterator[Change]:
        if len(self.live) < self.length or (appended_tensors and tree.tensors(self.live[self.length :])):
            yield self.name, self.live[self.length :]

    @override
    def restore(self) -> None:
        del self.live[self.length :]

    @override
    def keep(self, redo: Redo) -> None:
        if tail := self.live[self.length :]:
            redo.add(tail, partial(self.live.__setitem__, slice(self.length, None), tail))


class SavedSet(Saved):
    """A set."""

    @override
    def untouched(self) -> bool:
        return bool(self.live == self.before)

    @override
    def restore(self) -> None:
        if not self.untouched():
            self.live.clear()
            self.live.update(self.before)


class SavedArray(Saved):
    """A NumPy array."""

    @override
    def untouched(self) -> bool:
        return _same_bytes(self.live, self.before)

    @override
    def restore(self) -> None:
        if not self.untouched():
            np.copyto(self.live, self.before)


class SavedFrame(Saved):
    """A pandas `DataFrame` or `Series`."""

    @override
    def untouched(self) -> bool:
        return bool(self.live.equals(self.before))

    @override
    def restore(self) -> None:
        if not self.untouched():
            self.live._update_inplace(self.before.copy())  # what `inplace=True` ends in; it also covers new rows


class SavedTogether:
    """Many saved dictionaries, lists and sets that seldom change, which one pass at the speed of C can confirm.

    Attributes:
        growing: Those that a step may append to: lists, and dictionaries that make lists on demand.
    """

    def __init__(self, saved: list[Saved]) -> None:
        self.saved = saved
        self.growing = [one for one in saved if isinstance(one.live, list | defaultdict)]
        self._containers = [one.live for one in saved]
        self._dictionaries = [live for live in self._containers if isinstance(live, dict)]
        self._sizes, self._contents = list(map(len, self._containers)), list(self._read())

    def touched(self) -> list[Saved]:
        """Those that have something to undo."""
        if list(map(len, self._containers)) == self._sizes and all(map(operator.is_, self._read(), self._contents)):
            return []
        return [one for one in self.saved if not one.untouched()]

    def have_grown(self) -> bool:
        """Whether any of the `growing` ones has another length."""
        return any(len(one.live) != len(one.before) for one in self.growing)

    def _read(self) -> Iterator[Any]:
        return chain.from_iterable(chain(self._containers, map(dict.values, self._dictionaries)))


def is_change(owner: Any, key: Any, old: Any, values: bool, appended_tensors: bool) -> bool:
    """Whether it matters that an entry of a dictionary is no longer the object `old`."""
    new = owner.get(key, MISSING)
    if old is MISSING and isinstance(new, list):
        is_append = isinstance(owner, defaultdict)  # the first to one of its keys
        return appended_tensors and bool(tree.tensors(new)) if is_append else bool(new)
    parameters = owner.get("_parameters", ())
    if f"{key}_v" in parameters or f"{key}_orig" in parameters:  # weight norm and pruning compute it in each call
        return False
    return not equal(old, new, values)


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
