"""Finds all that a step can edit in place below some values, and copies the containers among it."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchmetrics import Metric, MetricCollection

from slicewise.batch import members, tree
from slicewise.batch.members import ATOMS
from slicewise.state.containers import ArrayCopy, DictCopy, ListCopy, SetCopy, ShallowCopy, Slots, path_of
from slicewise.state.tensor_table import NamedTensor

_TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = frozenset(
    {"_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_backward_pre_hooks", "_backward_hooks"}
    | {"_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"}
)
_NOT_ENTERED = members.MODULE_BOOKKEEPING - _HOOKS
# Methods that are patched for the length of a call, and caches.
_TRANSIENT = frozenset(
    {"forward", "_call_impl", "_compiled_call_impl", "log", "manual_backward", "_flat_weights", "_flat_weight_refs"}
    | {"_current_fx_name", "_metric_attributes", "_param_requires_grad_state"}
)
_DEPTH = 5
LONG = 64
"""The length past which a container is not searched for iterators, and may be taken for a history."""


class SaveOptions(NamedTuple):
    """How to save a value and what is below it.

    Attributes:
        quiet: Changes are undone, but not reported.
        copy: Copy tensors however large they are.
        depth: How many containers and objects below it are entered.
        attribute: The name of the nearest attribute of a module that leads to it.
        in_batch: It belongs to a batch.
        most_entered: The members of a longer container are not looked at.
    """

    quiet: bool = False
    copy: bool = False
    depth: int = _DEPTH
    attribute: str = ""
    in_batch: bool = False
    most_entered: float = float("inf")


@dataclass
class Habits:
    """What has been seen of one module's attributes, by their names.

    Attributes:
        restless: Those that have changed between two snapshots.
        constant: Huge ones that have not, and go unsaved.
        lengths: The first length of each long container.
        batches: How many batches have been looked at.
    """

    restless: set[str] = field(default_factory=set)
    constant: set[str] = field(default_factory=set)
    lengths: dict[str, int] = field(default_factory=dict)
    batches: int = 0


class Attribute(NamedTuple):
    """An attribute, a parameter, a buffer or a submodule: the dictionary that has it, and the name of its module."""

    owner: dict[str, Any]
    key: str
    module: str
    options: SaveOptions


class Inventory:
    """What has been found so far.

    Args:
        habits: Those of the module.
        covered: The ids of what another inventory has. Without one, restless attributes are only listed.
        strict: Changes to metrics are reported.

    Attributes:
        copies: By the attribute that leads to them. Those of the modules' own dictionaries have no name there.
        tensors: The tensors.
        generators: The random generators.
        metrics: The torchmetrics objects by name.
        collections: The collections of those.
        layers: The attributes of each module, by its name.
        classes: The class of each module. A parametrization gives it another.
        lazy: By name, the layers that are left out until they have been initialised, which must not be undone.
        restless: The attributes that were left out, since they would soon be out of date.
        seen: The ids of all that has been visited.
    """

    def __init__(self, habits: Habits, covered: Container[int] | None = None, strict: bool = False) -> None:
        self.copies: dict[str, list[ShallowCopy]] = defaultdict(list)
        self.tensors: list[NamedTensor] = []
        self.generators: list[Any] = []
        self.metrics: dict[str, Metric] = {}
        self.collections: list[MetricCollection] = []
        self.layers: dict[str, dict[str, Any]] = {}
        self.classes: list[tuple[weakref.ref[nn.Module], type]] = []
        self.lazy: dict[str, nn.Module] = {}
        self.restless: list[Attribute] = []
        self.seen: set[int] = set()
        self._habits, self._covered, self._strict = habits, covered, strict

    def add(self, value: Any, name: str, options: SaveOptions) -> None:
        """Take in a value and what is below it, unless that has been done."""
        kind: Any = type(value)
        if kind in ATOMS or not self._is_new(value):
            return
        if issubclass(kind, Tensor):
            self.tensors.append(NamedTensor(name, value, options.quiet, options.copy))
            if kind is nn.Parameter:
                self._add_attributes(DictCopy(name, vars(value), options.quiet, _is_users), options)
        elif issubclass(kind, (*members.CONTAINERS, bytearray)):
            self._add_container(value, name, options)
        elif issubclass(kind, nn.Module):
            self._add_module(value, name, options)
        elif issubclass(kind, np.ndarray) or _is_frame(kind):
            if getattr(value.flags, "writeable", True) and not issubclass(kind, np.memmap):
                self.copies[options.attribute].append(ArrayCopy(name, value, options.quiet))
        elif issubclass(kind, members.GENERATORS):
            self.generators.append(value)
        elif options.depth and not members.is_foreign(kind):
            if options.in_batch and not tree.holds_arrays(value):  # a tokenizer, say, and no part of the data
                options = options._replace(most_entered=1000)
            for attributes in (members.instance_dict(value), Slots(value) if members.slots(kind) else None):
                if attributes is not None and self._is_new(attributes):
                    self._add_attributes(DictCopy(name, attributes, options.quiet), options)

    def add_restless(self, attribute: Attribute) -> None:
        """Take in an attribute that another inventory has left out."""
        owner, key, module, options = attribute
        self.copies[""].append(DictCopy(module, owner, options.quiet, partial(operator.eq, key)))
        self.add(owner.get(key), options.attribute, options)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self.seen and id(value) not in (self._covered or ())
        self.seen.add(id(value))
        return is_new

    def _add_container(self, value: Any, name: str, options: SaveOptions) -> None:
        if not isinstance(value, tuple):
            kind = DictCopy if isinstance(value, dict) else SetCopy if isinstance(value, set) else ListCopy
            self.copies[options.attribute].append(kind(name, value, options.quiet))
        values = members.values_of(value)
        if not options.depth or len(values) > options.most_entered or members.only_atoms(values):
            return
        # A long container that grows is a history, such as an epoch's outputs. Each batch would pay for all of it.
        is_history = len(values) > LONG and self._habits.lengths.setdefault(name, len(values)) != len(values)
        older = len(values) - LONG if is_history and not options.in_batch else 0
        options = options._replace(depth=options.depth - 1)
        for position, (key, member) in enumerate(dict.items(value) if isinstance(value, dict) else enumerate(values)):
            if position >= older or type(member) is list:
                self.add(member, path_of(name, key), options)

    def _add_attributes(self, copy: DictCopy, options: SaveOptions) -> None:
        self.copies[options.attribute].append(copy)
        for key, value in copy.before.items():
            self.add(value, path_of(copy.name, key), options._replace(depth=max(0, options.depth - 1)))

    def _add_module(self, module: nn.Module, name: str, options: SaveOptions) -> None:
        if is_uninitialized(module):
            self.lazy[name] = module
            return
        self.layers[name] = vars(module)
        self.classes.append((weakref.ref(module), type(module)))
        if isinstance(module, Metric):
            self.metrics[name] = module
        if isinstance(module, MetricCollection):
            self.collections.append(module)
        is_metric = isinstance(module, Metric | MetricCollection)
        options = SaveOptions(quiet=options.quiet or (is_metric and not self._strict), copy=is_metric)
        # A metric's private attributes are defaults and caches. A collection's hold its compute groups.
        private = {key for key in vars(module) if key.startswith("_")} if isinstance(module, Metric) else ()
        self._add_table(vars(module), name, options, _TRANSIENT, not_entered=private or _NOT_ENTERED)
        for table in (getattr(module, key) for key in _TABLES):
            quiet = options.quiet or (table is module._buffers and isinstance(module, _BatchNorm))
            if isinstance(table, dict):
                self._add_table(table, name, options._replace(quiet=quiet))
            else:  # TorchScript has tables of its own kind
                for key, value in table.items():
                    self.add(value, path_of(name, key), options)

    def _add_table(
        self,
        owner: dict[str, Any],
        module: str,
        options: SaveOptions,
        left_out: frozenset[str] = frozenset(),
        not_entered: Container[str] = (),
    ) -> None:
        """One dictionary of a module."""
        for key, value in list(owner.items()):
            if key in left_out or key in _TABLES:
                continue
            name = path_of(module, key)
            is_restless = name in self._habits.restless or isinstance(value, torch.jit.ScriptModule)
            if not is_restless and (type(value) in ATOMS or key in not_entered or name in self._habits.constant):
                continue
            below = SaveOptions(True, depth=0, attribute=name) if key in _HOOKS else options._replace(attribute=name)
            if is_restless and self._covered is None:
                self.restless.append(Attribute(owner, key, module, below))
                left_out |= {key}
            else:
                self.add(value, name, below)
        covers = (lambda key: key not in left_out) if left_out else None
        self.copies[""].append(DictCopy(module, owner, options.quiet, covers))


def is_uninitialized(module: nn.Module) -> bool:
    """Whether a module is a lazy layer before its first call."""
    own: tuple[Any, ...] = (*module._parameters.values(), *module._buffers.values())
    return any(map(nn.parameter.is_lazy, own)) and not hasattr(module, "training_step")


def _is_users(attribute: str) -> bool:
    """Of a parameter."""
    return not attribute.startswith(("_dynamo", "_slicewise"))


@cache
def _is_frame(kind: type) -> bool:
    return "pandas" in members.packages(kind) and hasattr(kind, "_update_inplace")
