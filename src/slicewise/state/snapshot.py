"""A module's state at one moment: what has changed since, and the way back.

A snapshot is taken for every batch, so it saves three kinds of things in three ways:

- submodules, parameters, buffers and settings through a `Skeleton`, which is walked once and then only checked;
- metrics, arrays and the containers that steps change through a `Walk` of its own;
- bulky values, such as a large array or a vocabulary, only for a trial, and from then on if the trial changed them.
  Those that the trial found cheap to save are saved from then on as well.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric, MetricCollection

from slicewise.batch import tree
from slicewise.errors import SlicingError
from slicewise.state.containers import MISSING, Change, Saved, SavedDict, SavedList
from slicewise.state.hooks import remove_module_hooks
from slicewise.state.operations import Observer, Operation
from slicewise.state.redo import Redo
from slicewise.state.sidelines import Sidelines
from slicewise.state.skeleton import Skeleton, has_skeleton
from slicewise.state.tensor_table import TensorTable
from slicewise.state.tensors import SavedTensors
from slicewise.state.walk import DEPTH, Bulky, Manner, Walk
from slicewise.state.writes import targets

# A bulky value that is dear to save is no longer saved once some trials have left it alone.
_DEAR_OBJECTS, _DEAR_BYTES, _ENOUGH_TRIALS = 20_000, 64 * 2**20, 4
_CHEAP_OBJECTS, _CHEAP_BYTES = 1000, 4 * 2**20


class _Part:
    """All that one walk has saved."""

    def __init__(self, walk: Walk, may_lose: bool) -> None:
        self.saved, self.generators, self.metrics = walk.saved, walk.generators, walk.metrics
        self.collections = walk.collections
        self.tensors = [SavedTensors(TensorTable(walk.tensors), may_lose)] if walk.tensors else []

    def edited(self) -> bool:
        """Whether anything has happened to it, appends aside."""
        kept = (saved.only_grown() if isinstance(saved, SavedList) else saved.untouched() for saved in self.saved)
        return not all(kept) or any(tensors.changes(values=True, quiet=True) for tensors in self.tensors)


@dataclass
class _History:
    """What trials have shown of one bulky value.

    Attributes:
        edited: Steps change it, so every snapshot saves it.
        cheap: It can be saved for every batch.
        trials_left: How many more trials will save it, if that is dear.
        found: The copy of the trial that saw it change. The snapshots that were taken before then use it too.
    """

    edited: bool = False
    cheap: bool = False
    trials_left: int = _ENOUGH_TRIALS
    found: _Part | None = None


_histories = WeakIdKeyDictionary()  # for each module, by name


class Snapshot:
    """Parameters, buffers, metrics, plain attributes, and the containers, objects and generators among them.

    Args:
        module: The module.
        batch: A batch to save as well; steps often edit theirs in place.
        copy_batch: Copy the batch's large tensors too. Otherwise an edit to them is noticed, but not undone.
        strict: Count edits to the batch, metric updates and tensors appended to lists as changes.
        exempt: Attributes of the module whose changes do not count. Names may be added later.
        others: More containers to save, by name.
        may_lose: Do not copy a huge tensor of which steps write only a few rows, such as a memory bank. That is
            for a trial, which saves those rows, and for a caller who acts on what `restore` returns.
        trusted: The module's skeleton, to be taken on trust for all that has not been seen to change. Such a snapshot
            can only be restored, and `restore` names whatever else differs.

    Attributes:
        module: As given.
        skeleton: That of the module, if it is an ordinary one.
    """

    def __init__(
        self,
        module: nn.Module | None,
        batch: Any = None,
        copy_batch: bool = False,
        strict: bool = False,
        exempt: Container[str] = (),
        others: Mapping[str, Any] | None = None,
        may_lose: bool = False,
        trusted: Skeleton | None = None,
    ) -> None:
        self._strict, self._exempt, self._may_lose = strict, exempt, may_lose
        self.module, self._next_hook = module, RemovableHandle.next_id
        self.skeleton: Skeleton | None = None
        self._values: list[Any] = []
        self._fixed_tensors: list[SavedTensors] = []
        walk = Walk(strict, {})
        self._is_trusting = trusted is not None
        self._sidelines: Sidelines | None = None
        if module is not None and (trusted or has_skeleton(module)):
            self.skeleton, self._values = (trusted, trusted.read()) if trusted else Skeleton.of(module)
            self._sidelines = Sidelines(self.skeleton, looks=not trusted)
            self._fixed_tensors.append(SavedTensors(self.skeleton.tensors, may_lose))
            walk.seen = self.skeleton.ids.copy()
            for entry in self.skeleton.loose:
                walk.visit(entry.owner.get(entry.key), entry.name, Manner(entry.quiet))
            for one in self.skeleton.annotated:
                walk.visit(vars(one.tensor), one.name, Manner(one.quiet))
        else:
            walk.visit(module, "", Manner())
        for name, other in (others or {}).items():
            walk.visit(other, name, Manner(), depth=2)
        walk.visit(batch, "batch", Manner(quiet=not strict, copy=copy_batch, wide=True), DEPTH + 2)
        self._seen, self._own = walk.seen, [_Part(walk, self._may_lose)]

        self._histories: dict[str, _History] = {}
        if module is not None and walk.bulky:
            self._histories = _histories.setdefault(module, {})
        self._left_out: list[tuple[Bulky, _History]] = []
        self._on_trial: list[tuple[str, _History, _Part]] = []
        for bulky in walk.bulky:
            history = self._histories.setdefault(bulky.name, _History())
            if history.edited or history.cheap:
                self._own.append(self._save(bulky))
            else:
                self._left_out.append((bulky, history))

    @property
    def partial(self) -> bool:
        """Whether something was too large to copy, so that its first edit can be undone only under a `watcher`."""
        return bool(self._left_out) or any(tensors.partial for tensors in self._tensors())

    @property
    def has_row_edits(self) -> bool:
        """Whether steps write to a few rows of a tensor that is too large to copy, which only a `watcher` can undo."""
        return any(tensors.has_row_edits for tensors in self._tensors())

    def lazy(self) -> list[Tensor]:
        """The parameters that have yet to take shape."""
        layers = self.skeleton.lazy if self.skeleton else [self.module] if self.module is not None else []
        return [tensor for layer in layers for tensor in layer.parameters() if nn.parameter.is_lazy(tensor)]

    def watcher(self) -> Observer:
        """Save the bulky values now, and return an observer under which every edit to a tensor can be undone."""
        for bulky, history in self._left_out:
            if history.trials_left and history.found is None:
                visited = len(self._seen)
                self._own.append(part := self._save(bulky))
                self._on_trial.append((bulky.name, history, part))
                objects, size = len(self._seen) - visited, sum(sys.getsizeof(saved.before) for saved in part.saved)
                history.cheap = objects <= _CHEAP_OBJECTS and size <= _CHEAP_BYTES
                if objects > _DEAR_OBJECTS or size > _DEAR_BYTES:
                    history.trials_left -= 1
        by_storage = defaultdict(list)
        for tensors in self._tensors():
            for at, storage in tensors.watch():
                by_storage[storage].append((tensors, at))

        def watch(operation: Operation, args: Any, kwargs: Any) -> None:
            for target in targets(operation, args, kwargs):
                for tensors, at in by_storage.get(target.untyped_storage()._cdata, ()):
                    tensors.before_write(at, operation, args, target)

        return watch

    def changed(self, values: bool = True) -> list[str]:
        """The names of what has changed, other than batch norm statistics, metrics and appends to lists.

        Without `values`, edits through `.data` go unseen, and only recurrent weights that have moved cost a sync.
        """
        names = sorted({name for name, _ in self._changes(values)})
        return names + [name for tensors in self._tensors() for name in tensors.changes(values)]

    def copies(self) -> list[Tensor]:
        """The tensors that it has made."""
        return [copy for tensors in self._tensors() for copy in tensors.copies()]

    def learn(self, values: bool = False) -> None:
        """Have later snapshots save whatever has been edited since this one. Comparing `values` costs a sync."""
        for name, history, part in self._on_trial:
            if history.found is None and part.edited():
                history.found, self._histories[name] = part, _History(edited=True)
        for tensors in self._fixed_tensors:
            tensors.learn(values)

    def new_values(self) -> dict[str, Any]:
        """The present value of everything that has changed."""
        found = dict(self._changes(values=True))
        for tensors in self._tensors():
            found.update(tree.map_tensors(tensors.changes(values=True), lambda tensor: tensor.detach().clone()))
        return found

    def changes(self) -> dict[str, Any]:
        """The same with the live values, and without a sync. Edits through `.data` go unseen."""
        found = dict(self._changes(values=False))
        for tensors in self._tensors():
            found.update(tensors.changes(values=False))
        return found

    def can_restore(self, tensor: Tensor) -> bool:
        """Whether all of a tensor's memory has been copied."""
        return any(tensors.has_copy_of(tensor) for tensors in self._tensors())

    def rebound(self) -> dict[str, tuple[Any, Any, Any]]:
        """For each attribute or entry that has got another object: its dictionary, its key, and the old object."""
        entries = self.skeleton.rebound(self._values) if self.skeleton else []
        found = {entry.name: (entry.owner, entry.key, old) for entry, old in entries}
        for saved in (*(self.skeleton.settled.touched() if self.skeleton else ()), *self._saved()):
            for key, new in saved.live.items() if isinstance(saved, SavedDict) and not saved.quiet else ():
                if (old := saved.before.get(key, MISSING)) is not new:
                    found[f"{saved.name}.{key}".lstrip(".")] = saved.live, key, old
        return found

    def queues(self) -> dict[str, deque[Any]]:
        """The deques of the module by name."""
        return {saved.name: saved.live for saved in self._saved() if isinstance(saved.live, deque)}

    def has_generators(self) -> bool:
        """Whether the module has random generators of its own."""
        return any(part.generators for part in self._parts())

    def metrics(self) -> dict[str, Metric]:
        """Every metric by name, also those in plain containers and those inside other metrics."""
        return {name: metric for part in self._parts() for name, metric in part.metrics.items()}

    def collections(self) -> list[MetricCollection]:
        """Every collection of metrics."""
        return [collection for part in self._parts() for collection in part.collections]

    def lists(self) -> dict[str, list[Any]]:
        """The lists of the module by name, with those that its dictionaries have got since."""
        found = {}
        for saved in self._growing():
            if isinstance(live := saved.live, list) and not saved.quiet:
                found[saved.name] = live
            elif isinstance(live, defaultdict):
                found.update({f"{saved.name}.{k}": v for k, v in live.items() if isinstance(v, list)})
        return found

    def appended(self) -> bool:
        """Whether a list has grown."""
        lists = (saved for saved in self._growing() if isinstance(saved, SavedList) and not saved.quiet)
        return any(isinstance(saved.live, list) and len(saved.live) > saved.length for saved in lists)

    def remove_new_hooks(self) -> None:
        """Remove the hooks that have been registered on submodules since, when a whole call is undone."""
        if self.module is not None and RemovableHandle.next_id != self._next_hook:
            remove_module_hooks(self.module, self._next_hook)

    def restore(self, redo: Redo | None = None) -> list[str]:
        """Go back. Returns the names of the tensors that were edited in place and had been too large to copy.

        It needs no memory of an accelerator, since it is needed most when none is left there. A `redo` is
        given what is undone.

        Raises:
            SlicingError: It failed. That must never pass for a shortage, after which the batch would run again.
        """
        try:
            if self.skeleton is not None and self._is_trusting and (unsaved := self.skeleton.unsaved(self._values)):
                return unsaved
            self.learn()
            if self.skeleton is not None:
                self.skeleton.restore(self._values, redo)
            if self._sidelines is not None:
                self._sidelines.restore()
            for part in self._parts():
                for saved in part.saved:
                    if redo is not None:
                        saved.keep(redo)
                    saved.restore()
                for reset in part.generators:
                    reset()
            return [name for tensors in self._tensors() for name in tensors.restore(redo)]
        except Exception as error:
            raise SlicingError(
                f"The module could not be put back as it was before the step ({type(error).__name__}: {error}). Resume "
                "from a checkpoint, with more room: `MicroBatch(memory=...)`."
            ) from error

    def _save(self, bulky: Bulky) -> _Part:
        walk = Walk(self._strict, self._seen)
        walk.enter(bulky.value, bulky.name, bulky.manner._replace(bulky=True), bulky.depth)
        return _Part(walk, self._may_lose)

    def _parts(self) -> list[_Part]:
        found = [history.found for _, history in self._left_out if history.found is not None]
        return self._own + [part for part in found if part not in self._own]

    def _growing(self) -> list[Saved]:
        return (self.skeleton.settled.growing if self.skeleton else []) + self._saved()

    def _saved(self) -> list[Saved]:
        return [saved for part in self._parts() for saved in part.saved]

    def _tensors(self) -> list[SavedTensors]:
        return self._fixed_tensors + [tensors for part in self._parts() for tensors in part.tensors]

    def _changes(self, values: bool) -> Iterator[Change]:
        changes = list(self.skeleton.changes(self._values, values, self._strict)) if self.skeleton else []
        changes += self._sidelines.changes() if self._sidelines else ()
        for saved in self._saved():
            if not saved.quiet:
                changes += saved.changes(values, self._strict)
        return (change for change in changes if change[0] not in self._exempt)
