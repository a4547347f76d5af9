"""The part of a module that stays the same from batch to batch: submodules, parameters, buffers and settings.

Walking a few hundred submodules takes longer than a GPU takes for a small step. So the walk is done once, and
laid out in flat lists that `map` can read and compare with no Python in the loop.
"""

import operator
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import compress, count, repeat
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchmetrics import Metric, MetricCollection

from slicewise.batch.members import ATOMS, only_atoms
from slicewise.state.containers import MISSING, Change, SavedTogether, is_change
from slicewise.state.redo import Redo
from slicewise.state.tensor_table import NamedTensor, TensorTable
from slicewise.state.walk import IGNORED, TRANSIENT, Manner, Walk, is_uninitialized

_TABLES = ("_parameters", "_buffers", "_modules")

_cache: "weakref.WeakValueDictionary[int, Skeleton]" = weakref.WeakValueDictionary()


class Entry(NamedTuple):
    """An attribute, a parameter, a buffer or a submodule. Changes to a `quiet` one are not reported."""

    owner: dict[str, Any]
    key: str
    name: str
    quiet: bool


class _Table(NamedTuple):
    """A dictionary of a module, and the keys that are no news in it."""

    owner: dict[str, Any]
    known: frozenset[str]
    prefix: str
    quiet: bool


class Skeleton:
    """One walk over a tree of modules.

    Attributes:
        entries: First the fixed ones, then the loose ones.
        fixed: The value of each fixed entry.
        loose: The entries that each snapshot must walk for itself: plain tensors, arrays, metrics, and whatever
            has been seen to change.
        settled: The containers and objects below the fixed entries, such as a model's configuration.
        tensors: The tensors of the fixed entries.
        parameters: Those of them that are plain parameters.
        annotated: Those that had attributes of their own at the last look.
        ids: Of all that is covered.
        is_calm: At the last look it still described the module, and its tensors have never moved.
        layers: The attributes of each module, by the prefix of their names.
        lazy: The layers that are left out until their first call.
    """

    def __init__(self, root: nn.Module, restless: set[str | int]) -> None:
        """`restless` has the names of entries that have got other values, and the ids of edited containers."""
        self.entries: list[Entry] = []
        self.fixed: list[Any] = []
        self.loose: list[Entry] = []
        self.ids: dict[int, None] = {id(root): None}
        self._root, self._restless = vars(root), restless
        self._tables: list[_Table] = []
        self._sizes: list[int] = []
        self._named: list[NamedTensor] = []
        self.lazy: list[nn.Module] = []
        self.layers: dict[str, dict[str, Any]] = {}
        self._add_module(root, "")
        self.settled = self._settle()
        self.entries += self.loose
        self.tensors = TensorTable(self._named)
        self.parameters = [one for one in self._named if type(one.tensor) is nn.Parameter]
        self.annotated: list[NamedTensor] = []
        self._owners, self._keys = [entry.owner for entry in self.entries], [entry.key for entry in self.entries]
        self.is_calm = self._has_moved = False
        self._dictionaries = [table.owner for table in self._tables]
        # The cache is weak, so that it keeps no module from being collected. This cycle makes a skeleton last from
        # one batch to the next, until the garbage collector makes one of its rare full passes.
        self._itself: Skeleton | None = self

    @staticmethod
    def of(module: nn.Module) -> tuple["Skeleton", list[Any]]:
        """A skeleton that describes the module as it is now, and the present value of each entry."""
        restless: set[str | int] = set()
        if (skeleton := _cache.get(id(vars(module)))) is not None:
            now = skeleton.read()
            if skeleton._catch_up(now):
                return skeleton, now
            restless, skeleton._itself = skeleton._restless, None
        skeleton = _cache[id(vars(module))] = Skeleton(module, restless)
        return skeleton, skeleton.read()

    def read(self) -> list[Any]:
        """The present value of each entry."""
        return list(map(dict.get, self._owners, self._keys, repeat(MISSING)))

    def seems_current(self) -> bool:
        """Whether the quickest checks find it as at the last look: of the root's attributes, lists, and what trains."""
        return self._tables[0].known.issuperset(self._root) and not (
            self.settled.have_grown() or self.tensors.flipped()
        )

    def unsaved(self, before: list[Any]) -> list[str]:
        """What is not as at the last look, and cannot be put back as it was when `read` gave `before`."""
        replaced = (at for at in _positions(self.fixed, before) if not _is_setting(before[at]))
        names = [self.entries[at].name for at in replaced] + [entry.name for entry in self._added(deleted=False)]
        names += [container.name for container in self.settled.touched()]
        return names + [self.tensors.named[at].name for at in self.tensors.moved()[0]]

    def changes(self, before: list[Any], values: bool, appended_tensors: bool) -> Iterator[Change]:
        """What has changed since `read` gave `before`."""
        for entry, old in self._differences(before, self.read()):
            if not entry.quiet and is_change(entry.owner, entry.key, old, values, appended_tensors):
                yield entry.name, entry.owner.get(entry.key, MISSING)
        for saved in self.settled.touched():
            if not saved.quiet:
                yield from saved.changes(values, appended_tensors)

    def rebound(self, before: list[Any]) -> list[tuple[Entry, Any]]:
        """The entries that hold other objects than when `read` gave `before`, with those of that time."""
        return self._differences(before, self.read())

    def restore(self, before: list[Any], redo: Redo | None) -> None:
        """Give each entry the value that it had when `read` gave `before`, and remove new ones."""
        for entry, old in self._differences(before, self.read()):
            if redo is not None:
                now = entry.owner.get(entry.key, MISSING)
                redo.add(None if isinstance(now, nn.Module) else now, partial(_put, entry, now))
            _put(entry, old)
        for saved in self.settled.touched():
            if redo is not None:
                saved.keep(redo)
            saved.restore()

    def _differences(self, before: list[Any], now: list[Any]) -> list[tuple[Entry, Any]]:
        moved = _positions(before, now)
        deleted = any(now[at] is MISSING for at in moved)
        return [(self.entries[at], before[at]) for at in moved] + [(new, MISSING) for new in self._added(deleted)]

    def _added(self, deleted: bool) -> list[Entry]:
        """The new entries. Unless some were `deleted`, a dictionary that has kept its size has none."""
        resized = map(operator.ne, map(len, self._dictionaries), self._sizes)
        return [
            Entry(table.owner, key, table.prefix + key, table.quiet)
            for table in (self._tables if deleted else compress(self._tables, resized))
            if not table.known.issuperset(table.owner)
            for key in table.owner.keys() - table.known
        ]

    def _catch_up(self, now: list[Any]) -> bool:
        """Take in new settings and tensors that have moved. False if the module must be walked again."""
        moved = _positions(self.fixed, now)
        rebuilt = [at for at in moved if not (_is_setting(self.fixed[at]) and _is_setting(now[at]))]
        self._restless.update(self.entries[at].name for at in rebuilt)
        edited = self.settled.touched()
        self._restless.update(id(saved.live) for saved in edited)
        deleted = any(value is MISSING for value in now[len(self.fixed) :])
        if rebuilt or edited or deleted or self._added(deleted=False) or not all(map(is_uninitialized, self.lazy)):
            return False
        for at in moved:
            self.fixed[at] = now[at]
        if not self.tensors.is_current():
            self._has_moved |= bool(self.tensors.moved()[0])  # as by `tensor.data = ...`, which will come again
            self.tensors = TensorTable(self._named)
        self.is_calm = not self._has_moved
        return True

    def _settle(self) -> SavedTogether:
        """Make fixed entries of the loose ones that lead only to containers which have never been seen to change."""
        candidates, self.loose, saved = self.loose, [], []
        for entry in candidates:
            value, known = entry.owner[entry.key], len(self.ids)
            if entry.name not in self._restless:
                walk = Walk(strict=False, seen=self.ids)
                walk.visit(value, entry.name, Manner(entry.quiet))
                if walk.only_containers() and self._restless.isdisjoint(id(one.live) for one in walk.saved):
                    saved += walk.saved
                    self.entries.append(entry)
                    self.fixed.append(value)
                    continue
            self.loose.append(entry)
            while len(self.ids) > known:
                self.ids.popitem()
        return SavedTogether(saved)

    def _add_module(self, module: nn.Module, prefix: str) -> None:
        self.layers[prefix] = vars(module)
        in_use = [table for table in _TABLES if vars(module)[table]]  # `del layers[0]` replaces a whole table
        self._add_table(vars(module), prefix, quiet=False, ignored=IGNORED.difference(in_use))
        # Under cuDNN, each `flatten_parameters()` moves the weights of a recurrent layer to a new buffer.
        self._add_table(module._parameters, prefix, quiet=False, movable=isinstance(module, nn.RNNBase))
        self._add_table(module._buffers, prefix, quiet=isinstance(module, _BatchNorm))
        self._add_table(module._modules, prefix, quiet=False)

    def _add_table(
        self, owner: Any, prefix: str, quiet: bool, movable: bool = False, ignored: frozenset[str] = frozenset()
    ) -> None:
        self._tables.append(_Table(owner, ignored.union(owner), prefix, quiet))
        self._sizes.append(len(owner.keys() - (ignored & TRANSIENT)))
        registered = not ignored
        for key, value in owner.items():
            if key in ignored:
                continue
            entry = Entry(owner, key, prefix + key, quiet)
            if registered and is_uninitialized(value):
                self.lazy.append(value)
            elif registered and has_skeleton(value):
                if id(value) not in self.ids:
                    self.ids[id(value)] = None
                    self._add_module(value, entry.name + ".")
            elif registered and isinstance(value, Tensor) and entry.name not in self._restless:
                if id(value) not in self.ids:
                    self.ids[id(value)] = None
                    self._named.append(NamedTensor(entry.name, value, quiet, movable=movable))
            elif not (_is_setting(value) or key in _TABLES):
                self.loose.append(entry)
                continue
            self.entries.append(entry)
            self.fixed.append(value)


def forget_modules() -> None:
    """Let go of all modules and tensors now. Call it when a run ends, since its tensors then leave the device."""
    for skeleton in list(_cache.values()):
        skeleton._itself = None
    _cache.clear()


def has_skeleton(value: Any) -> bool:
    """Whether a value is an ordinary module. Metrics replace their state all the time; TorchScript has no dicts."""
    if not isinstance(value, nn.Module) or isinstance(value, Metric | MetricCollection) or is_uninitialized(value):
        return False
    return all(isinstance(vars(value).get(table), dict) for table in _TABLES)


def _put(entry: Entry, value: Any) -> None:
    if value is MISSING:
        entry.owner.pop(entry.key, None)
    else:
        entry.owner[entry.key] = value


def _is_setting(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and only_atoms(value))


def _positions(before: list[Any], now: list[Any]) -> list[int]:
    """Where two lists hold different objects."""
    if not any(map(operator.is_not, before, now)):
        return []
    return list(compress(count(), map(operator.is_not, before, now)))
