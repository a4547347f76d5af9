"""The state of a block when it was called, which its replay must see and must not change.

Unlike a `Snapshot`, this never compares or overwrites values, so it needs no host-device sync. A replay gets
copies of the small tensors in place of the real ones. Large ones must stay as they are.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slicewise.replay.arguments import ATOMS, DEPTH, GENERATORS, copy_of_generator, is_plain_object
from slicewise.replay.saved import is_wrapper, version_of

_BOOKKEEPING = frozenset(vars(nn.Module()))
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_MOST_COPIED = 256 * 1024  # bytes
_MOST_ENTERED = 64  # members of a container


class BlockState:
    """The attributes of some modules, and the containers, objects, tensors and generators among them.

    Attributes:
        hooks: For each module with forward hooks: the module, its table of them, and the table that a replay gets.
        shared: The tensors that a replay uses as they are.
        replayable: False if a module is about to initialise itself, or is TorchScript, whose graph changes.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.hooks: list[tuple[nn.Module, dict[int, Any], dict[int, Any]]] = []
        self.shared: list[Tensor] = []
        self.replayable = True
        self._containers: list[tuple[Any, Any]] = []  # each with a shallow copy
        self._places: list[tuple[Any, Any, int]] = []  # a shallow copy, a key in it, and the id of a copied value
        self._copies: dict[int, Any] = {}
        self._seen: set[int] = set()
        for module in modules:
            self._visit(module, DEPTH)
        self._marks = self._mark()
        self._trained = [tensor.requires_grad for tensor in self.shared]

    @property
    def edited(self) -> bool:
        """Whether a tensor that was not copied has changed."""
        return self._mark() != self._marks

    @contextmanager
    def reinstated(self) -> Iterator[None]:
        """Go back to this state for the duration of the block."""
        fresh = {key: _copy(value) for key, value in self._copies.items()}
        for contents, key, copied in self._places:
            contents[key] = fresh[copied]
        present = [(live, _contents(live)) for live, _ in self._containers]
        toggled = [t for t, trained in zip(self.shared, self._trained, strict=True) if t.requires_grad != trained]
        try:
            for live, contents in self._containers:
                _fill(live, contents)
            for tensor in toggled:
                tensor.requires_grad_(not tensor.requires_grad)
            yield
        finally:
            for tensor in toggled:
                tensor.requires_grad_(not tensor.requires_grad)
            for live, contents in present:
                _fill(live, contents)

    def _mark(self) -> list[int]:
        return [version_of(tensor) for tensor in self.shared]

    def _visit(self, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if nn.parameter.is_lazy(value):
                self.replayable = False
            else:
                self.shared.append(value)
        elif isinstance(value, nn.Module):
            self._visit_module(value)
        elif depth == 0:
            return
        elif isinstance(value, tuple):
            for member in islice(value, _MOST_ENTERED):
                self._visit(member, depth - 1)
        elif isinstance(value, dict | list | deque | set):
            contents = self._note(value)
            if len(contents) <= _MOST_ENTERED and not isinstance(value, set):
                self._visit_members(contents, list(contents) if isinstance(value, dict) else range(len(value)), depth)
        elif is_plain_object(value.__class__):
            self._visit(vars(value), depth)

    def _visit_module(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self.replayable = False
            return
        attributes = self._note(vars(module))
        self._visit_members(attributes, attributes.keys() - _BOOKKEEPING, DEPTH)
        for table in (module._parameters, module._buffers):
            if table:
                self._visit_members(self._note(table), table, DEPTH)
        for child in module._modules.values():
            self._visit(child, DEPTH)
        for name in _HOOK_TABLES:
            table = attributes[name]
            attributes[name] = type(table)(table)
            if table:
                self.hooks.append((module, table, attributes[name]))

    def _visit_members(self, contents: Any, keys: Any, depth: int) -> None:
        for key in keys:
            value = contents[key]
            if type(value) in ATOMS:
                continue
            if _is_copied(value):
                if id(value) not in self._copies:
                    self._copies[id(value)] = _copy(value)
                self._places.append((contents, key, id(value)))
            else:
                self._visit(value, depth - 1)

    def _note(self, container: Any) -> Any:
        self._containers.append((container, _contents(container)))
        return self._containers[-1][1]


def _is_copied(value: Any) -> bool:
    if isinstance(value, Tensor):
        if value.requires_grad or value.layout != torch.strided or nn.parameter.is_lazy(value):
            return False
        return type(value) in (Tensor, nn.Parameter) and not is_wrapper(value) and value.nbytes <= _MOST_COPIED
    if isinstance(value, np.ndarray):
        return value.nbytes <= _MOST_COPIED
    return isinstance(value, GENERATORS)


def _copy(value: Any) -> Any:
    if isinstance(value, nn.Parameter):
        return nn.Parameter(value.clone(), requires_grad=False)
    if isinstance(value, Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else copy_of_generator(value)


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _fill(container: Any, contents: Any) -> None:
    if type(container) is dict:
        container.clear()
        container.update(contents)
    elif isinstance(container, dict):  # some kinds are frozen, so touch only what differs
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            if key not in container or container[key] is not value:
                container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
