"""Walks containers and objects, and saves each thing in them that a step can edit in place."""

import random
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric, MetricCollection

from slicewise.batch import members, tree
from slicewise.batch.members import ATOMS
from slicewise.state import containers
from slicewise.state.containers import Saved
from slicewise.state.tensor_table import NamedTensor

# Objects of these packages (trainers, loggers, optimizers, data sets, files) are not the module's state.
_FOREIGN = frozenset(
    {"lightning", "pytorch_lightning", "lightning_fabric", "torch", "logging", "threading", "multiprocessing"}
    | {"queue", "io", "_io", "pathlib", "enum", "functools", "unittest", "wandb", "mlflow", "tqdm", "omegaconf"}
)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
# Methods that are patched for the length of a call, and caches.
TRANSIENT = frozenset(
    {"forward", "_call_impl", "_compiled_call_impl", "log", "manual_backward", "_flat_weights", "_flat_weight_refs"}
    | {"_current_fx_name", "_metric_attributes", "_param_requires_grad_state"}
)
IGNORED = _BOOKKEEPING | TRANSIENT
"""The attributes of a module that are not its state."""
DEPTH = 5
# Past these limits a value is bulky: too dear to save for every batch, unless steps are known to change it.
MOST_ENTERED, _MOST_COPIED, _MOST_BYTES = 64, 50_000, 2**20
_MOST_SHARED = 1000  # in place of `_MOST_COPIED`, inside an object that only comes along with a batch


class Manner(NamedTuple):
    """How to save a value and what is below it.

    Attributes:
        quiet: Changes are undone, but not reported.
        copy: Copy tensors and arrays however large they are.
        wide: Enter every member of a container, however many it has.
        bulky: Leave out nothing for its size.
        most_copied: The length past which a container is bulky.
    """

    quiet: bool = False
    copy: bool = False
    wide: bool = False
    bulky: bool = False
    most_copied: int = _MOST_COPIED


class Bulky(NamedTuple):
    """A value that a walk left out for its size, and what is needed to go on from there."""

    name: str
    value: Any
    manner: Manner
    depth: int


class Walk:
    """What has been saved so far.

    Attributes:
        saved: Containers and arrays.
        tensors: The tensors to save.
        generators: Each one resets a random generator.
        metrics: The torchmetrics objects by name.
        bulky: What was left out.
        seen: The ids of all that has been visited.
    """

    def __init__(self, strict: bool, seen: dict[int, None]) -> None:
        """Unless `strict`, changes to metrics are not reported."""
        self.saved: list[Saved] = []
        self.tensors: list[NamedTensor] = []
        self.generators: list[Callable[[], object]] = []
        self.metrics: dict[str, Metric] = {}
        self.collections: list[MetricCollection] = []
        self.bulky: list[Bulky] = []
        self.seen, self._strict = seen, strict
        self._met_lazy = False

    def only_containers(self) -> bool:
        """Whether all that was found is dictionaries, lists and sets."""
        if self.tensors or self.generators or self.metrics or self.bulky or self._met_lazy:
            return False
        return all(isinstance(saved.live, dict | list | set) for saved in self.saved)

    def visit(self, value: Any, name: str, manner: Manner, depth: int = DEPTH) -> None:
        """Save a value and what is below it, unless that has been done."""
        if type(value) not in ATOMS and id(value) not in self.seen:
            self.seen[id(value)] = None
            self.enter(value, name, manner, depth)

    def enter(self, value: Any, name: str, manner: Manner, depth: int) -> None:
        """Save a value and what is below it."""
        kind: Any = type(value)
        if issubclass(kind, Tensor):
            self.tensors.append(NamedTensor(name, value, manner.quiet, manner.copy))
        elif issubclass(kind, (*members.CONTAINERS, bytearray)):
            self._container(value, name, manner, depth)
        elif issubclass(kind, nn.Module):
            self._module(value, name, manner)
        elif issubclass(kind, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._array(containers.SavedArray, value.nbytes, value, name, manner)
        elif _is_frame(kind):
            self._array(containers.SavedFrame, 64 * value.size, value, name, manner)  # a cell may hold a string
        elif reset := _generator_reset(value):
            self.generators.append(reset)
        elif depth and not _is_foreign(kind):
            self._object(value, name, manner, depth)

    def _array(self, saver: type[Saved], size: int, value: Any, name: str, manner: Manner) -> None:
        if size <= _MOST_BYTES or manner.copy or manner.bulky:
            self.saved.append(saver(name, value, manner.quiet))
        else:
            self.bulky.append(Bulky(name, value, manner, 0))

    def _container(self, value: Any, name: str, manner: Manner, depth: int) -> None:
        values = members.values_of(value)
        if len(values) > manner.most_copied and not manner.bulky:
            self.bulky.append(Bulky(name, value, manner, depth))
            if isinstance(value, list):
                self.saved.append(containers.SavedLength(name, value, manner.quiet))
            return
        if isinstance(value, dict):
            self.saved.append(containers.SavedDict(name, value, manner.quiet))
        elif isinstance(value, list | deque | bytearray):
            self.saved.append(containers.SavedList(name, value, manner.quiet))
        elif isinstance(value, set):
            self.saved.append(containers.SavedSet(name, value, manner.quiet))
        if not depth or members.only_atoms(values):
            return
        if len(values) > MOST_ENTERED and not (manner.wide or manner.bulky):
            self.bulky.append(Bulky(name, value, manner, depth))
            return
        for key, member in dict.items(value) if isinstance(value, dict) else enumerate(values):
            if type(member) not in ATOMS:
                self.visit(member, f"{name}.{key}", manner, depth - 1)

    def _object(self, value: Any, name: str, manner: Manner, depth: int) -> None:
        if manner.wide and not tree.holds_arrays(value):  # a tokenizer, say, and no part of the data
            manner = manner._replace(wide=False, most_copied=_MOST_SHARED)
        kind: type = type(value)
        for attributes in (members.instance_dict(value), containers.Slots(value) if members.slots(kind) else None):
            if attributes is not None and id(attributes) not in self.seen:
                self.seen[id(attributes)] = None
                self._attributes(containers.SavedDict(name, attributes, manner.quiet), manner, depth - 1)

    def _attributes(self, saved: containers.SavedDict, manner: Manner, depth: int, private: bool = True) -> None:
        self.saved.append(saved)
        for key, value in saved.before.items():
            if type(value) not in ATOMS and (private or not key.startswith("_")):
                self.visit(value, f"{saved.name}.{key}".lstrip("."), manner, depth)

    def _module(self, module: nn.Module, name: str, manner: Manner) -> None:
        """A module that no skeleton covers."""
        if is_uninitialized(module):
            self._met_lazy = True
            return
        metric = isinstance(module, Metric | MetricCollection)
        manner = manner._replace(quiet=manner.quiet or (metric and not self._strict), copy=False)
        if isinstance(module, Metric):
            self.metrics[name] = module
        if isinstance(module, MetricCollection):
            self.collections.append(module)
        # A metric's private attributes are defaults and caches. A collection's hold its compute groups.
        attributes = containers.SavedDict(name, vars(module), manner.quiet, IGNORED)
        self._attributes(attributes, manner._replace(copy=metric), DEPTH, private=not isinstance(module, Metric))
        for table in (module._parameters, module._buffers, module._modules):
            quiet = manner.quiet or (table is module._buffers and isinstance(module, _BatchNorm))
            if isinstance(table, dict):  # TorchScript has tables of its own kind
                self.saved.append(containers.SavedDict(name, table, quiet))
            for key, value in table.items():
                path = f"{name}.{key}".lstrip(".")
                if isinstance(module, nn.RNNBase) and isinstance(value, Tensor) and id(value) not in self.seen:
                    self.seen[id(value)] = None
                    self.tensors.append(NamedTensor(path, value, quiet, movable=True))
                self.visit(value, path, manner._replace(quiet=quiet))


def is_uninitialized(value: Any) -> bool:
    """Whether a value is a lazy layer before its first call, which initialises all of it and must not be undone."""
    if not isinstance(value, nn.Module) or hasattr(value, "training_step"):
        return False
    own = (*value._parameters.values(), *value._buffers.values())
    return any(tensor is not None and nn.parameter.is_lazy(tensor) for tensor in own)


@cache
def _is_foreign(kind: type) -> bool:
    return issubclass(kind, members.CODE) or (not issubclass(kind, LRScheduler) and bool(_packages(kind) & _FOREIGN))


@cache
def _is_frame(kind: type) -> bool:
    return "pandas" in _packages(kind) and hasattr(kind, "_update_inplace")


def _packages(kind: type) -> set[str]:
    return {str(base.__module__).partition(".")[0] for base in kind.__mro__}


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
