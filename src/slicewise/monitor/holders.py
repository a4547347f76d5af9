"""Finds the attributes that hold tensors, at a cost that does not grow with what they hold."""

import types
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric

from slicewise.batch.members import ATOMS, CONTAINERS, MODULE_BOOKKEEPING, attributes, is_foreign, sample, values_of

_DEPTH = 8
_MOST_NAMED, _MOST_KEYS = 16, 128  # members of one container
_MOST_VISITS = 2000  # for one attribute


class Allocation(NamedTuple):
    """A piece of memory. It stands for `weight` like it, where only a sample was looked at."""

    owner: Any
    size: int
    on_host: bool
    weight: float = 1.0


def allocation_of(value: Any) -> tuple[int, Allocation] | None:
    """The memory behind a tensor or an array, with a key that its aliases share."""
    if isinstance(value, np.ndarray):
        base = value.base if isinstance(value.base, np.ndarray) else value
        return id(base), Allocation(base, base.nbytes, True)
    if not isinstance(value, Tensor) or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None  # wrappers have no memory
    try:
        storage = (value._values() if value.is_sparse else value).untyped_storage()
    except (RuntimeError, ValueError):  # lazy, inside `vmap`, or of a layout without a storage
        return None
    return None if value.is_meta else (storage._cdata, Allocation(storage, storage.nbytes(), value.is_cpu))


@dataclass
class Holding:
    """What can be reached from one attribute.

    Attributes:
        allocations: Its memory, less that of containers with a fixed capacity.
        graphs: The autograd nodes of its tensors, in the order they were found.
        metric: The path of the torchmetrics object that it is part of.
    """

    allocations: dict[int, Allocation] = field(default_factory=dict)
    graphs: list[Any] = field(default_factory=list)
    metric: str | None = None

    def add(self, member: "Holding", weight: float) -> None:
        """Count in a member that stands for `weight` like it. What two members share, the rest are taken to share."""
        self.graphs += member.graphs
        for key, allocation in member.allocations.items() if weight else ():
            self.allocations[key] = (
                allocation if key in self.allocations else allocation._replace(weight=allocation.weight * weight)
            )

    @property
    def count(self) -> float:
        """How many distinct tensors and arrays there are."""
        return sum(allocation.weight for allocation in self.allocations.values())

    @property
    def size(self) -> float:
        """Their bytes."""
        return sum(allocation.weight * allocation.size for allocation in self.allocations.values())


def census(roots: Mapping[str, Any]) -> dict[str, Holding]:
    """Every tensor attribute and container below some named objects, by its path. Parameters are left out."""
    taken = _Census(seen={id(root) for root in roots.values()})
    for name, root in roots.items():
        taken.enter(root, name, None)
    return taken.found


@dataclass
class _Census:
    seen: set[int]
    found: dict[str, Holding] = field(default_factory=dict)
    visits: int = 0

    def enter(self, owner: Any, name: str, metric: str | None) -> None:
        """Look at each attribute of a root or of a module by itself."""
        metric = metric or (name if isinstance(owner, Metric) else None)
        for key, value in _own_attributes(owner).items():
            if type(value) not in ATOMS:
                self.visits = 0
                self._visit(value, f"{name}.{key}", metric, _DEPTH)

    def _visit(self, value: Any, name: str | None, metric: str | None, depth: int) -> Holding:
        """What a value holds. That of a tensor or a container with a name is also recorded."""
        self.visits += 1
        kind, held = type(value), Holding(metric=metric)
        if issubclass(kind, Tensor | np.ndarray):
            if not issubclass(kind, nn.Parameter) and (allocation := allocation_of(value)):
                node = getattr(value, "grad_fn", None)
                held = Holding(dict([allocation]), [] if node is None else [node], metric)
        elif depth and self.visits < _MOST_VISITS and id(value) not in self.seen:
            self.seen.add(id(value))
            if issubclass(kind, nn.Module) and name:
                self.enter(value, name, metric)
            members, weight = _members(value, name)
            for path, member in members:
                if type(member) not in ATOMS:
                    held.add(self._visit(member, path, metric, depth - 1), weight)
        if name and (held.allocations or held.graphs) and issubclass(kind, (Tensor, np.ndarray, *CONTAINERS)):
            self.found[name] = held
        return held


def _own_attributes(owner: Any) -> dict[str, Any]:
    if isinstance(owner, type | types.ModuleType):
        return {key: own for key, own in vars(owner).items() if isinstance(own, CONTAINERS) and not key.startswith("_")}
    if not isinstance(owner, nn.Module):
        return attributes(owner)
    buffers = owner._buffers if isinstance(owner._buffers, dict) else {}  # TorchScript has tables of its own kind
    own = {key: value for key, value in vars(owner).items() if key not in MODULE_BOOKKEEPING}
    return own | buffers | dict(owner._modules.items())


def _members(value: Any, name: str | None) -> tuple[list[tuple[str | None, Any]], float]:
    """Some members, with a path for those that are followed by themselves, and how many each stands for."""
    kind: Any = type(value)
    if not issubclass(kind, CONTAINERS):
        named = {} if is_foreign(kind) else attributes(value)
        return [(name and f"{name}.{key}", member) for key, member in named.items()], 1
    values, keyed = values_of(value), issubclass(kind, dict)
    bounded = issubclass(kind, deque) and value.maxlen is not None
    if name and not bounded and len(values) <= (_MOST_KEYS if keyed else _MOST_NAMED):
        return [
            (f"{name}[{key!r}]" if isinstance(key, str) or not issubclass(type(member), Tensor) else None, member)
            for key, member in list(dict.items(value) if keyed else enumerate(values))
        ], 1
    some = sample(values)
    return [(None, member) for member in some], 0 if bounded else len(values) / max(len(some), 1)
