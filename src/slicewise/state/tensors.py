"""Saves tensors so that edits can be noticed and undone, copying only what can change."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

Observer = Callable[[Any, Any, Any], None]
"""Is shown an operation, with its arguments and keyword arguments, before it runs."""

_SMALL = 64 * 1024  # bytes
_GLIMPSE = 16  # elements
_edited = WeakIdKeyDictionary()  # large tensors that a step has been seen to edit


@dataclass(eq=False)
class _Saved:
    name: str
    tensor: Tensor
    quiet: bool
    data: Tensor  # the same memory, under a version counter of its own; it outlives `tensor.data = ...`
    version: int
    requires_grad: bool
    movable: bool = False
    whole: bool = False
    copy: Tensor | None = None

    def rebound(self) -> bool:
        return self.tensor.data_ptr() != self.data.data_ptr() or self.tensor.shape != self.data.shape

    def replaced(self) -> bool:
        return self.rebound() and not (self.movable and identical(self.tensor.data, self.data))

    def flat(self) -> Tensor:
        return self.data.reshape(-1) if self.whole else self.data.view(-1)[:_GLIMPSE]


class SavedTensors:
    """The values of many tensors.

    Batch norm and edits through `.data` bump no version counter, so values are compared too. Small tensors are
    copied, in one piece for each dtype. Of a large frozen tensor only a glimpse is, until it is known to change.
    """

    def __init__(self) -> None:
        self._saved: dict[int, _Saved] = {}
        self._packs: list[tuple[list[_Saved], Tensor]] = []

    def add(self, name: str, tensor: Tensor, quiet: bool, copy: bool, movable: bool = False) -> None:
        """Save a tensor; in full if `copy`.

        Changes to `quiet` ones are undone, but not reported. A `movable` one may take its values to other memory.
        """
        plain = tensor.layout == torch.strided and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        if id(tensor) in self._saved or not plain or nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested:
            return
        saved = _Saved(name, tensor, quiet, tensor.data, _version(tensor), tensor.requires_grad, movable)
        self._saved[id(tensor)] = saved
        small = not tensor.requires_grad and not tensor.is_quantized and tensor.nbytes <= _SMALL
        saved.whole = small or copy or tensor in _edited
        if saved.whole and not small:
            saved.copy = saved.data.clone()

    def seal(self) -> None:
        """Copy the small tensors and the glimpses."""
        groups = defaultdict(list)
        for saved in self._saved.values():
            data = saved.data
            glimpse = not saved.requires_grad and data.is_contiguous() and not data.is_quantized
            if saved.copy is None and (saved.whole or glimpse):
                groups[data.device, data.dtype, saved.quiet].append(saved)
        self._packs = [(group, torch.cat([saved.flat() for saved in group])) for group in groups.values()]

    @property
    def partial(self) -> bool:
        """Whether a tensor that is not being trained was too large to copy."""
        return any(not saved.whole and not saved.requires_grad for saved in self._saved.values())

    def changed(self, values: bool) -> list[str]:
        """The names of the tensors that have changed. Comparing `values` costs a host-device sync."""
        loud = [saved for saved in self._saved.values() if not saved.quiet]
        touched = {saved for saved in loud if saved.replaced() or _version(saved.tensor) != saved.version}
        if not values:
            return [saved.name for saved in loud if saved in touched]
        # An edit that left a copied tensor as it was, such as a clamp within its bounds, is no change.
        differing = {saved for saved, _ in self._differing(quiet=False)}
        return [s.name for s in loud if s in differing or (s in touched and (s.rebound() or not s.whole))]

    def new_values(self) -> dict[str, Tensor]:
        """A copy of each tensor that has changed."""
        names = set(self.changed(values=True))
        return {saved.name: saved.tensor.detach().clone() for saved in self._saved.values() if saved.name in names}

    def restore(self) -> list[str]:
        """Undo all changes, and return the names of the tensors for which there was no copy to do so."""
        lost = {s for s in self._saved.values() if not s.whole and _version(s.tensor) != s.version}
        for saved, before in list(self._differing(quiet=True)):
            if saved.whole:
                saved.data.copy_(before.view(saved.data.shape))
            else:
                lost.add(saved)
        for saved in self._saved.values():
            if saved.rebound():
                saved.tensor.data = saved.data
            if saved.tensor.requires_grad != saved.requires_grad and saved.tensor.is_leaf:
                saved.tensor.requires_grad_(saved.requires_grad)
            saved.version = _version(saved.tensor)
        _edited.update((saved.tensor, True) for saved in lost)
        return [saved.name for saved in lost]

    def watcher(self) -> Observer:
        """An observer that copies a large tensor just before an operation first writes to it."""
        return _Watch([saved for saved in self._saved.values() if not saved.whole])

    def _differing(self, quiet: bool) -> Iterator[tuple[_Saved, Tensor]]:
        for group, before in self._packs:
            if quiet or not group[0].quiet:
                now = [saved.data.view(-1)[:_GLIMPSE] if saved.copy is not None else saved.flat() for saved in group]
                if not identical(torch.cat(now), before):
                    for saved, new, old in zip(group, now, before.split([len(flat) for flat in now]), strict=True):
                        if saved.copy is None and not identical(new, old):
                            yield saved, old
        for saved in self._saved.values():
            if saved.copy is not None and (quiet or not saved.quiet) and not identical(saved.data, saved.copy):
                yield saved, saved.copy


def identical(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors hold the same values, NaN included."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(first, second) or bool(((first == second) | ((first != first) & (second != second))).all())


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@cache
def _written(func: Any) -> list[tuple[int, str]]:
    """The position and the name of each argument that an operation writes to."""
    arguments = enumerate(func._schema.arguments)
    return [(at, argument.name) for at, argument in arguments if argument.alias_info and argument.alias_info.is_write]


class _Watch:
    def __init__(self, saved: list[_Saved]) -> None:
        self._by_storage = defaultdict(list)
        for entry in saved:
            self._by_storage[entry.data.untyped_storage()._cdata].append(entry)

    def __call__(self, func: Any, args: Any, kwargs: Any) -> None:
        for position, name in _written(func):
            self._copy(args[position] if position < len(args) else kwargs.get(name))

    def _copy(self, written: Any) -> None:
        for tensor in tree_leaves(written):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                for saved in self._by_storage.pop(tensor.untyped_storage()._cdata, ()):
                    saved.whole, saved.copy = True, saved.data.clone()
                    _edited[saved.tensor] = True
