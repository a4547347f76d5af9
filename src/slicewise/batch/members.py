"""What the members of an object are. Every walk over a batch or a module goes by this file."""

import random
import types
from collections import deque
from collections.abc import Collection, Iterable
from functools import cache, partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size}
    | {np.bool_, np.int32, np.int64, np.float32, np.float64, np.str_}
)
"""Types whose values have no members and never change."""
CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType, partial)
CONTAINERS = (list, dict, tuple, deque, set)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}
"""The attributes that every module has."""
_FOREIGN = frozenset(
    {"lightning", "pytorch_lightning", "lightning_fabric", "torch", "logging", "threading", "multiprocessing"}
    | {"queue", "io", "_io", "pathlib", "enum", "functools", "unittest", "wandb", "mlflow", "tqdm", "omegaconf"}
)
_RUNS, _RUN = 5, 6  # the sample of a long container


def only_atoms(values: Iterable[Any]) -> bool:
    """Whether there is nothing to walk into. This runs at the speed of C, so ask it before looping over members."""
    return ATOMS.issuperset(map(type, values))


@cache
def is_foreign(kind: type) -> bool:
    """Whether objects of a class are code, trainers, loggers, optimizers, data sets or files, and so nobody's state."""
    return issubclass(kind, CODE) or (not issubclass(kind, LRScheduler) and bool(packages(kind) & _FOREIGN))


def packages(kind: type) -> set[str]:
    """Those that define a class and its bases."""
    return {str(base.__module__).partition(".")[0] for base in kind.__mro__}


def values_of(container: Any) -> Collection[Any]:
    """The members of one of the `CONTAINERS`, without their keys."""
    if isinstance(container, tuple) and type(container) is not tuple:  # it may have no `len`, as e3nn's `Irrep`
        return tuple(tuple.__iter__(container))
    values: Collection[Any] = dict.values(container) if isinstance(container, dict) else container
    return values


def sample(values: Collection[Any]) -> list[Any]:
    """Runs of neighbours, as even steps could fall in with a pattern. Of a dictionary, only the ends are in reach."""
    if len(values) <= _RUNS * _RUN or isinstance(values, set):
        return list(islice(values, _RUNS * _RUN))
    if isinstance(values, list | tuple):
        starts = (run * (len(values) - _RUN) // (_RUNS - 1) for run in range(_RUNS))
        return [member for start in starts for member in values[start : start + _RUN]]
    last = list(islice(reversed(values), _RUN))  # type: ignore[call-overload]
    return [*islice(values, _RUN), *reversed(last)]


def attributes(value: Any) -> dict[str, Any]:
    """An object's attributes, slots included, read without running any code of its own."""
    found = dict(instance_dict(value) or {})
    kind: type = type(value)
    for name, slot in slots(kind).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:  # not set
            continue
    return found


def instance_dict(value: Any) -> dict[str, Any] | None:
    """The object's own `__dict__`, if it has one."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if isinstance(found, dict) else None


@cache
def slots(kind: type) -> dict[str, Any]:
    """The descriptor of each slot that instances of a class have."""
    declared = chain.from_iterable(vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return {name: member for name, member in declared if isinstance(member, types.MemberDescriptorType)}
