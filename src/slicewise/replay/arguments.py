"""The arguments of a call as they were, for its replay.

Containers and plain objects are copied. A DenseNet appends to a list after passing it, and an attention layer adds
to the key-value cache that it is given.
"""

import copy
import operator
import random
import types
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slicewise.batch import tree
from slicewise.replay.saved import Saved, is_wrapper

ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
DEPTH = 6
# Objects of these packages (trainers, loggers, optimizers, files) are not what a block computes with.
_FOREIGN = frozenset(
    {"lightning", "pytorch_lightning", "lightning_fabric", "torch", "slicewise", "logging", "threading", "queue"}
    | {"multiprocessing", "io", "_io", "pathlib", "enum", "functools", "unittest", "wandb", "mlflow", "omegaconf"}
)
_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)


@dataclass(eq=False)
class _Input:
    """Stands for a tensor. Without `saved`, it is the output of the call before."""

    saved: Saved | None
    requires_grad: bool
    kind: type[Tensor]
    attributes: dict[str, Any]

    def tensor(self, previous: Tensor | None) -> Tensor:
        if self.saved is None:
            assert previous is not None
            return previous
        tensor = self.saved.get().detach()
        if type(tensor) is not self.kind:
            tensor = tensor.as_subclass(self.kind)
        vars(tensor).update(self.attributes)
        return tensor.requires_grad_(self.requires_grad)


class Arguments:
    """A copy of `(args, kwargs)`.

    Args:
        arguments: What to copy.
        previous: A tensor that need not be kept, since the replay will have made it.

    Attributes:
        inputs: The tensors.
        modules: Modules among the arguments.
        continues: Whether `previous` is among them.
        plain: False if a tensor has no storage of its own.
    """

    def __init__(self, arguments: Any, previous: Tensor | None = None) -> None:
        self.inputs: list[Saved] = []
        self.modules: list[nn.Module] = []
        self.continues, self.plain = False, True

        def replace(value: Any) -> Any:
            if isinstance(value, nn.Module):
                self.modules.append(value)
            if not isinstance(value, Tensor) or type(value) is nn.Parameter:
                return value
            if is_wrapper(value):
                self.plain = False
                return None
            if value is previous:
                self.continues = True
                return _Input(None, value.requires_grad, type(value), {})
            self.inputs.append(Saved(value))
            return _Input(self.inputs[-1], value.requires_grad, type(value), dict(vars(value)))

        self._copy = _copied(arguments, replace, {}, DEPTH + 2)

    def restored(self, previous: Tensor | None) -> Any:
        """A new copy, with the tensors in it again."""

        def replace(value: Any) -> Any:
            return value.tensor(previous) if isinstance(value, _Input) else value

        return _copied(self._copy, replace, {}, DEPTH + 2)


@cache
def is_plain_object(kind: type) -> bool:
    """Whether the instances of a class are the user's data, with their state in their `__dict__`."""
    foreign = any(base.__module__.partition(".")[0] in _FOREIGN for base in kind.__mro__)
    return not foreign and not issubclass(kind, _CODE) and kind.__dictoffset__ != 0


def copy_of_generator(generator: Any) -> Any:
    """A generator that will repeat the draws of this one."""
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).set_state(generator.get_state())
    return generator if isinstance(generator, random.SystemRandom) else copy.deepcopy(generator)


def _copied(value: Any, replace: Callable[[Any], Any], done: dict[int, Any], depth: int) -> Any:
    """Copy containers and plain objects, and `replace` everything else. What was one object stays one."""
    kind: Any = type(value)
    if kind in ATOMS:
        return value
    if id(value) in done:
        return done[id(value)]

    def inner(member: Any) -> Any:
        return _copied(member, replace, done, depth - 1)

    twin: Any
    if depth == 0 or kind is _Input or isinstance(value, Tensor):
        twin = replace(value)
    elif isinstance(value, tuple):
        members = [inner(member) for member in value]
        twin = value if all(map(operator.is_, members, value)) else tree.rebuild_sequence(value, members)
    elif isinstance(value, list | deque):
        twin = done[id(value)] = copy.copy(value)
        twin.clear()
        twin.extend(inner(member) for member in value)
    elif isinstance(value, dict):
        twin = done[id(value)] = copy.copy(value)
        for key, member in value.items():
            if (new := inner(member)) is not member:
                twin[key] = new
    elif isinstance(value, set):
        twin = copy.copy(value)
    elif isinstance(value, GENERATORS):
        twin = copy_of_generator(value)
    elif _can_copy(kind):
        twin = done[id(value)] = kind.__new__(kind)
        vars(twin).update({key: inner(member) for key, member in vars(value).items()})
    else:
        twin = replace(value)
    done[id(value)] = twin
    return twin


@cache
def _can_copy(kind: Any) -> bool:
    if not is_plain_object(kind) or hasattr(kind, "__del__") or any(getattr(b, "__slots__", ()) for b in kind.__mro__):
        return False
    return kind.__new__ is object.__new__ or kind is types.SimpleNamespace
