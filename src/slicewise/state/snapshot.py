"""A module's state at one moment: what has changed since, and the way back."""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from slicewise.batch import tree
from slicewise.errors import SlicingError
from slicewise.state.containers import MISSING, CopyGroup, DictCopy, ShallowCopy
from slicewise.state.inventory import Habits, Inventory, SaveOptions
from slicewise.state.lazy import when_initialized
from slicewise.state.methods import Forwards
from slicewise.state.operations import Observer, Operation
from slicewise.state.redo import Redo
from slicewise.state.settled import Settled
from slicewise.state.tensor_table import TensorTable
from slicewise.state.tensors import SavedTensors
from slicewise.state.writes import targets

_MOST_COPIED_AS_ROUTINE = 128 * 2**20  # bytes of one tensor; steps write only a few rows of a larger one


class Snapshot:
    """Parameters, buffers, metrics, hooks, plain attributes, and the containers, objects and generators among them.

    Args:
        module: The module.
        batch: A batch to save as well; steps often edit theirs in place.
        copy_batch: Copy the batch's large tensors too. Otherwise an edit to them is noticed, but not undone.
        strict: Count edits to the batch and to its metrics, and tensors appended to lists, as changes.
        exempt: Attributes of the module whose changes do not count. Names may be added later.
        others: More containers to save, by name.
        routine: Copy no huge tensor, and take bulky values and submodules' containers to be as at the last look,
            unless they are known to change. Such a snapshot can only `restore`, which names what differs.
        for_replay: Copy no large tensor, and never wait for the device.

    Attributes:
        is_familiar: Apart from what is known to change, the module is as the last snapshot found it.
    """

    def __init__(
        self,
        module: nn.Module | None,
        batch: Any = None,
        copy_batch: bool = False,
        strict: bool = False,
        exempt: Container[str] = (),
        others: Mapping[str, Any] | None = None,
        routine: bool = False,
        for_replay: bool = False,
    ) -> None:
        self._again = partial(Snapshot, module, batch, copy_batch, others=others, for_replay=for_replay)
        self._strict, self._exempt, self._for_replay = strict, exempt, for_replay
        settled = None if module is None else Settled.of(module, routine)
        self.is_familiar = settled is not None and settled.is_reused
        self._habits = settled.habits if settled else Habits()

        own = Inventory(self._habits, settled.inventory.seen if settled else (), strict)
        for attribute in settled.inventory.restless if settled else ():
            own.add_restless(attribute)
        for name, other in (others or {}).items():
            own.add(other, name, SaveOptions(depth=2))
        own.add(batch, "batch", SaveOptions(quiet=not strict, copy=copy_batch, depth=7, in_batch=True))

        self._inventories, self._trusted = [own], settled if routine else None
        self._groups = [CopyGroup(list(chain.from_iterable(own.copies.values())))]
        tables = [TensorTable(own.tensors)] if own.tensors else []
        if settled:
            self._inventories.append(settled.inventory)
            self._groups[:0] = [settled.near] if routine else [settled.near, settled.far]
            tables.append(settled.tensors)
        self._most_copied = 0 if for_replay else _MOST_COPIED_AS_ROUTINE if routine else float("inf")
        self._tensors = [SavedTensors(table, self._most_copied) for table in tables]
        self._forwards = [Forwards(found.layers) for found in self._inventories]
        self._resets = [reset for found in self._inventories for reset in map(_reset_of, found.generators)]
        for found in () if for_replay else self._inventories:
            self._await_lazy_layers(found)

    @property
    def partial(self) -> bool:
        """Whether a frozen tensor was too large to copy, so that only a `watcher` can undo its first edit."""
        return any(tensors.partial for tensors in self._tensors)

    def lazy(self) -> list[Tensor]:
        """The parameters that have yet to take shape."""
        layers = [layer for found in self._inventories for layer in found.lazy.values()]
        return [tensor for layer in layers for tensor in layer.parameters() if nn.parameter.is_lazy(tensor)]

    def watcher(self) -> Observer:
        """An observer that copies each tensor before its first write."""
        by_storage = defaultdict(list)
        for tensors in self._tensors:
            for at, storage in tensors.uncopied():
                by_storage[storage].append(partial(tensors.copy_before_write, at))

        def watch(operation: Operation, args: Any, kwargs: Any) -> None:
            for target in targets(operation, args, kwargs):
                for copy in by_storage.get(target.untyped_storage()._cdata, ()):
                    copy()

        return watch

    def changes(self, values: bool = False) -> dict[str, Any]:
        """The live value of all that has changed, other than batch norm statistics, metrics, hooks and appends.

        Comparing `values` costs a host-device sync. Without, edits through `.data` go unseen.
        """
        found = [change for one in self._touched() if not one.quiet for change in one.changes(values, self._strict)]
        found += [change for forwards in self._forwards for change in forwards.changes()]
        changes = {name: value for name, value in sorted(found, key=lambda pair: pair[0]) if name not in self._exempt}
        for tensors in self._tensors:
            changes.update(tensors.changes(values))
        return changes

    def changed(self, values: bool = True) -> list[str]:
        """The names of those."""
        return list(self.changes(values))

    def new_values(self) -> dict[str, Any]:
        """Those with their tensors copied."""
        return dict(tree.map_tensors(self.changes(values=True), lambda tensor: tensor.detach().clone()))

    def lost(self) -> list[str]:
        """The tensors that were too large to copy and have been edited, as their version counters tell."""
        return [one.name for tensors in self._tensors for one in tensors.lost(values=False)]

    def learn(self, values: bool = False) -> None:
        """A batch has run. Later snapshots will copy the tensors that it edited. Comparing `values` costs a sync."""
        self._habits.batches += 1
        for tensors in self._tensors:
            tensors.learn(values)

    def copies(self) -> list[Tensor]:
        """The tensors that it has made."""
        return [copy for tensors in self._tensors for copy in tensors.copies()]

    def can_restore(self, tensor: Tensor) -> bool:
        """Whether all of a tensor's memory has been copied."""
        return any(tensors.has_copy_of(tensor) for tensors in self._tensors)

    def rebound(self) -> dict[str, tuple[Any, Any, Any]]:
        """For each attribute or entry that has got another object: its dictionary, its key, and the old object."""
        touched = [one for one in self._touched() if isinstance(one, DictCopy) and not one.quiet]
        return {
            name: (one.live, key, one.before.get(key, MISSING))
            for one in touched
            for name, key in one.rebound().items()
        }

    def has_generators(self) -> bool:
        """Whether the module has random generators of its own."""
        return bool(self._resets)

    def metrics(self) -> dict[str, Metric]:
        """Every metric by name, also those in plain containers and those inside other metrics."""
        return {name: metric for found in self._inventories for name, metric in found.metrics.items()}

    def collections(self) -> list[MetricCollection]:
        """Every collection of metrics."""
        return [collection for found in self._inventories for collection in found.collections]

    def queues(self) -> dict[str, deque[Any]]:
        """The deques of the module by name."""
        return {one.name: one.live for one in self._growing() if isinstance(one.live, deque)}

    def lists(self) -> dict[str, list[Any]]:
        """The lists of the module by name, with those that its dictionaries have got since."""
        found = {}
        for one in self._growing():
            if isinstance(one.live, list):
                found[one.name] = one.live
            elif isinstance(one.live, defaultdict):
                found.update({f"{one.name}.{k}": v for k, v in one.live.items() if isinstance(v, list)})
        return found

    def appended(self) -> bool:
        """Whether a list has grown."""
        return any(isinstance(one.live, list) and len(one.live) > len(one.before) for one in self._growing())

    def restore(self, redo: Redo | None = None) -> list[str]:
        """Go back, and return the names of what has changed and was not saved. A `redo` is given what is undone.

        It needs no memory of an accelerator, since it is needed most when none is left there.

        Raises:
            SlicingError: It failed. That must never pass for a shortage, after which the batch would run again.
        """
        try:
            lost = self._trusted.surprises() if self._trusted else []
            if lost:
                return lost
            for one in self._touched():
                if redo is not None and (now := one.again()):
                    redo.steps.append(now.restore)
                one.restore()
            self._restore_classes(redo)
            for reset in (*self._resets, *(forwards.restore for forwards in self._forwards)):
                reset()
            for tensors in self._tensors:
                lost += [] if self._for_replay else tensors.learn(values=True)
                tensors.restore(redo)
            return self.lost() if self._for_replay else lost
        except Exception as error:
            raise SlicingError(
                f"The module could not be put back as it was before the step ({type(error).__name__}: {error}). Resume "
                "from a checkpoint, with more room: `MicroBatch(memory=...)`."
            ) from error

    @contextmanager
    def reinstated(self) -> Iterator[None]:
        """A block that finds this state, and leaves the present one unchanged."""
        present = self._again()
        try:
            self.restore()
            yield
        finally:
            present.restore()

    def _restore_classes(self, redo: Redo | None) -> None:
        for reference, kind in chain.from_iterable(found.classes for found in self._inventories):
            if (layer := reference()) is not None and type(layer) is not kind:
                if redo is not None:
                    redo.steps.append(partial(setattr, layer, "__class__", type(layer)))
                layer.__class__ = kind

    def _await_lazy_layers(self, inventory: Inventory) -> None:
        for name, layer in inventory.lazy.items():
            when_initialized(name, layer, self._add_layer)

    def _add_layer(self, name: str, layer: nn.Module) -> None:
        """A lazy layer has taken shape in the step. Save its attributes and its tensors, such as statistics."""
        covered = {one for found in self._inventories for one in found.seen} - {id(layer)}
        with torch._C.DisableTorchFunction():
            found = Inventory(self._habits, covered, self._strict)
            found.add(layer, name, SaveOptions())
            self._groups.append(CopyGroup(found.copies[""]))
            self._tensors.append(SavedTensors(TensorTable(found.tensors), self._most_copied))
        self._await_lazy_layers(found)

    def _touched(self) -> list[ShallowCopy]:
        return [one for group in self._groups for one in group.touched()]

    def _growing(self) -> list[ShallowCopy]:
        return [one for group in self._groups for one in group.growing]


def _reset_of(generator: Any) -> Callable[[], object]:
    """What makes a generator repeat its draws."""
    if isinstance(generator, torch.Generator | np.random.RandomState):
        return partial(generator.set_state, generator.get_state())  # type: ignore[arg-type]
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    return object if isinstance(generator, random.SystemRandom) else partial(generator.setstate, generator.getstate())
