"""A module's state at one moment: what has changed since, and the way back."""

import random
import types
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves
from torchmetrics import Metric, MetricCollection

from slicewise.state.tensors import Observer, SavedTensors, identical

# torch's own bookkeeping, methods that are patched for the length of a call, and caches.
_IGNORED = frozenset(vars(nn.Module())) - {"training"} | {
    *("forward", "_call_impl", "_compiled_call_impl", "log", "manual_backward"),
    *("_flat_weights", "_flat_weight_refs", "_current_fx_name", "_metric_attributes", "_param_requires_grad_state"),
}
# Objects of these packages (trainers, loggers, optimizers, data sets, files) are not the module's state.
_FOREIGN = frozenset(
    {"lightning", "pytorch_lightning", "lightning_fabric", "torch", "logging", "threading", "multiprocessing"}
    | {"queue", "io", "_io", "pathlib", "enum", "functools", "unittest", "wandb", "mlflow", "tqdm", "omegaconf"}
)
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
_DEPTH, _MOST_ENTERED, _MOST_COPIED = 5, 64, 50_000
_MISSING = object()


@dataclass(eq=False)
class _Container:
    """A dictionary, list, deque or set, with a shallow copy of it. Lists too long to copy keep their length."""

    name: str
    live: Any
    before: Any
    quiet: bool
    ignored: frozenset[str] = frozenset()

    def changes(self, values: bool, appended_tensors: bool) -> Iterator[tuple[str, Any]]:
        live, before = self.live, self.before
        if isinstance(live, dict):
            for key in (live.keys() - self.ignored) | before.keys():
                old, new = before.get(key, _MISSING), live.get(key, _MISSING)
                if old is new or _equal(old, new, values) or _derived(key, live):
                    continue
                if old is not _MISSING or not isinstance(new, list) or (appended_tensors and _has_tensor(new)):
                    yield f"{self.name}.{key}".lstrip("."), new
        elif isinstance(live, set):
            if live != before:
                yield self.name, None
        elif not isinstance(before, int):
            now = list(live)
            kept = len(now) >= len(before) and all(old is new for old, new in zip(before, now, strict=False))
            if not kept or (appended_tensors and _has_tensor(now[len(before) :])):
                yield self.name, now

    def restore(self) -> None:
        live, before = self.live, self.before
        if isinstance(live, dict):
            for key in live.keys() - self.ignored - before.keys():
                del live[key]
            for key, value in before.items():
                if live.get(key, _MISSING) is not value:
                    live[key] = value
        elif isinstance(before, int):
            del live[before:]
        else:
            live.clear()
            (live.update if isinstance(live, set) else live.extend)(before)


class Snapshot:
    """Parameters, buffers, metrics, plain attributes, and the containers, objects and generators among them.

    Args:
        module: The module.
        batch: A batch to save as well; steps often edit theirs in place.
        copy_batch: Copy the batch's large tensors too. Otherwise an edit to them is noticed, but not undone.
        strict: Count edits to the batch, metric updates and tensors appended to lists as changes.
        exempt: Attributes of the module whose changes do not count. Names may be added later.
        others: More containers to save, by name.
    """

    def __init__(
        self,
        module: nn.Module | None,
        batch: Any = None,
        copy_batch: bool = False,
        strict: bool = False,
        exempt: Container[str] = (),
        others: Mapping[str, Any] | None = None,
    ) -> None:
        self._strict, self._exempt = strict, exempt
        self._containers: list[_Container] = []
        self._tensors = SavedTensors()
        self._arrays: list[tuple[str, np.ndarray, np.ndarray, bool]] = []
        self._generators: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        self._visit(module, "", False, False, _DEPTH)
        for name, other in (others or {}).items():
            self._visit(other, name, False, False, 2)
        self._visit(batch, "batch", not strict, copy_batch, _DEPTH + 2)
        self._tensors.seal()

    @property
    def partial(self) -> bool:
        """Whether there are large frozen tensors, whose first edit can be undone only under a `watcher`."""
        return self._tensors.partial

    def watcher(self) -> Observer:
        """An observer under which every edit to a tensor can be undone."""
        return self._tensors.watcher()

    def changed(self, values: bool = True) -> list[str]:
        """The names of what has changed, other than batch norm statistics, metrics and appends to lists.

        Without `values`, edits through `.data` go unseen, and only recurrent weights that have moved cost a sync.
        """
        arrays = [name for name, live, old, quiet in self._arrays if not quiet and live.tobytes() != old.tobytes()]
        return sorted(name for name, _ in self._changes(values)) + self._tensors.changed(values) + arrays

    def new_values(self) -> dict[str, Any]:
        """The present value of everything that has changed."""
        arrays = {
            n: live.copy() for n, live, old, quiet in self._arrays if not quiet and live.tobytes() != old.tobytes()
        }
        return {**dict(self._changes(values=True)), **self._tensors.new_values(), **arrays}

    def lists(self) -> dict[str, list[Any]]:
        """The lists of the module by name, with those that its dictionaries have got since."""
        found = {}
        for container in self._containers:
            if isinstance(live := container.live, list) and not container.quiet:
                found[container.name] = live
            elif isinstance(live, defaultdict):
                found.update({f"{container.name}.{k}": v for k, v in live.items() if isinstance(v, list)})
        return found

    def appended(self) -> bool:
        """Whether a list has grown."""
        lists = (c for c in self._containers if isinstance(c.live, list) and not c.quiet)
        return any(len(c.live) > (c.before if isinstance(c.before, int) else len(c.before)) for c in lists)

    def left_graph(self) -> bool:
        """Whether a tensor that carries a graph has been left on the module."""
        values = [value for _, value in self._changes(values=False)]
        return any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for leaf in tree_leaves(values))

    def restore(self) -> list[str]:
        """Go back. Returns the names of the tensors that were edited in place and had been too large to copy."""
        for container in self._containers:
            container.restore()
        for _, live, before, _ in self._arrays:
            np.copyto(live, before)
        for reset in self._generators:
            reset()
        return self._tensors.restore()

    def _changes(self, values: bool) -> Iterator[tuple[str, Any]]:
        for container in self._containers:
            if not container.quiet:
                yield from (c for c in container.changes(values, self._strict) if c[0] not in self._exempt)

    def _visit(self, value: Any, name: str, quiet: bool, copy: bool, depth: int) -> None:
        if type(value) in _ATOMS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self._tensors.add(name, value, quiet, copy)
        elif isinstance(value, nn.Module):
            self._visit_module(value, name, quiet)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not value.dtype.hasobject and (copy or value.nbytes <= 2**20):
                self._arrays.append((name, value, value.copy(), quiet))
        elif reset := _generator_reset(value):
            self._generators.append(reset)
        elif isinstance(value, dict | list | tuple | deque | set):
            self._visit_container(value, name, quiet, copy, depth)
        elif depth and not _is_foreign(value.__class__) and isinstance(getattr(value, "__dict__", None), dict):
            self._visit_container(vars(value), name, quiet, copy, depth)

    def _visit_container(self, value: Any, name: str, quiet: bool, copy: bool, depth: int) -> None:
        if len(value) > _MOST_COPIED:
            if isinstance(value, list):
                self._containers.append(_Container(name, value, len(value), quiet))
            return
        if not isinstance(value, tuple):
            before = dict(value) if isinstance(value, dict) else set(value) if isinstance(value, set) else list(value)
            self._containers.append(_Container(name, value, before, quiet))
        if depth and (len(value) <= _MOST_ENTERED or name.startswith("batch")):
            for key, member in value.items() if isinstance(value, dict) else enumerate(value):
                if type(member) not in _ATOMS:
                    self._visit(member, f"{name}.{key}", quiet, copy, depth - 1)

    def _visit_module(self, module: nn.Module, name: str, quiet: bool) -> None:
        metric, prefix = isinstance(module, Metric | MetricCollection), f"{name}." if name else ""
        quiet = quiet or (metric and not self._strict)
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
            return  # it changes its class on the first call, which cannot be undone
        if isinstance(module, nn.RNNBase):  # under cuDNN, each `flatten_parameters()` moves them to a new buffer
            for key, parameter in module.named_parameters():
                self._tensors.add(prefix + key, parameter, quiet, copy=False, movable=True)
        attributes = vars(module)
        own = {key: attributes[key] for key in attributes.keys() - _IGNORED}
        self._containers.append(_Container(name, attributes, own, quiet, _IGNORED))
        for key, value in own.items():
            if type(value) not in _ATOMS and not (metric and key.startswith("_")):
                self._visit(value, prefix + key, quiet, metric, _DEPTH)
        for table in (module._parameters, module._buffers, module._modules):
            if not table:
                continue
            statistics = table is module._buffers and isinstance(module, _BatchNorm)
            if isinstance(table, dict):  # TorchScript has tables of its own kind
                self._containers.append(_Container(name, table, dict(table), quiet or statistics))
            for key, value in table.items():
                self._visit(value, prefix + key, quiet or statistics, False, _DEPTH)


@cache
def _is_foreign(kind: type) -> bool:
    return issubclass(kind, _CODE) or (
        not issubclass(kind, LRScheduler)
        and any(base.__module__.partition(".")[0] in _FOREIGN for base in kind.__mro__)
    )


def _generator_reset(value: Any) -> Callable[[], object] | None:
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None


def _equal(old: Any, new: Any, values: bool) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return values and new.grad_fn is None and identical(old, new)
    return type(old) is type(new) and type(old) in _ATOMS and bool(old == new)


def _derived(key: Any, attributes: dict[Any, Any]) -> bool:
    """Whether an attribute is a weight that weight norm, spectral norm or pruning computes anew in each call."""
    parameters = attributes.get("_parameters", ())
    return f"{key}_v" in parameters or f"{key}_orig" in parameters


def _has_tensor(values: list[Any]) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(values))
