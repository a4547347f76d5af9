"""What snapshots need to know about a set of tensors, worked out once."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from slicewise.state.operations import is_plain

_SMALL = 64 * 1024  # bytes; a frozen tensor up to this size is always copied
_SMALL_WEIGHT = 4 * 1024  # the same for a parameter. A frozen network has many, and steps seldom edit them.
_GLIMPSE = 128  # bytes
_UNCOUNTED: Any = SimpleNamespace(_version=0)
_version, _shape, _requires_grad = map(operator.attrgetter, ("_version", "shape", "requires_grad"))


class NamedTensor(NamedTuple):
    """A tensor to save.

    Attributes:
        name: Its path from the module.
        tensor: The tensor.
        quiet: Changes to it are undone, but not reported.
        copy: Copy it however large it is.
        movable: It may take its values to other memory.
    """

    name: str
    tensor: Tensor
    quiet: bool
    copy: bool = False
    movable: bool = False


class _Pack(NamedTuple):
    """The bytes of small tensors, and the first bytes of large ones, which one `cat` copies."""

    quiet: bool
    positions: list[int]
    pieces: list[Tensor]


@contextmanager
def unobserved() -> Iterator[None]:
    """Bookkeeping that neither a tensor subclass nor a trial's dispatch modes should see."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class TensorTable:
    """Where some tensors have their memory. It serves many snapshots, for as long as it `is_current`.

    Attributes:
        named: The tensors with memory of their own. Positions refer to this list.
        aliases: The same memory, under version counters of its own. An alias outlives `tensor.data = ...`.
        packs: What every snapshot copies in one piece.
        packed: The positions of the tensors that are in a pack in full.
        copied: Those of the tensors that every snapshot copies one by one.
        flags: Every tensor, with its `requires_grad`.
    """

    def __init__(self, named: Sequence[NamedTensor]) -> None:
        with unobserved(), torch.inference_mode(False):
            self.flags = [(one, one.tensor.requires_grad) for one in named]
            self.named = [one for one in named if _has_memory(one.tensor)]
            self._awaited = [one.tensor for one in named if _is_dense(one.tensor) and not _has_memory(one.tensor)]
            self.tensors = [one.tensor for one in self.named]
            self.aliases = [tensor.data for tensor in self.tensors]
            self.positions = {id(tensor): at for at, tensor in enumerate(self.tensors)}
            # An inference tensor has no version counter. That of a stand-in never moves.
            self._counted = [_UNCOUNTED if tensor.is_inference() else tensor for tensor in self.tensors]
            # Batch norm's statistics are many, and never trained.
            self._flagged = [one.tensor for one in named if not one.quiet]
            self._flags = list(map(_requires_grad, self._flagged))
            self._pointers, self._shapes = list(map(Tensor.data_ptr, self.tensors)), list(map(_shape, self.tensors))
            self.packed: set[int] = set()
            self.copied: list[int] = []
            self.packs = self._pack()
            # What is copied and never reported needs no counter.
            for at in self.packed:
                self._counted[at] = _UNCOUNTED if self.named[at].quiet else self._counted[at]

    def _pack(self) -> list[_Pack]:
        packs: dict[tuple[torch.device, bool], _Pack] = {}
        for at, (one, alias) in enumerate(zip(self.named, self.aliases, strict=True)):
            frozen = not one.tensor.requires_grad and not alias.is_quantized
            small = frozen and alias.nbytes <= (_SMALL_WEIGHT if isinstance(one.tensor, nn.Parameter) else _SMALL)
            flat = frozen and alias.is_contiguous() and not (alias.is_conj() or alias.is_neg())
            if flat and (small or not one.copy):
                piece = alias.as_strided((alias.numel(),), (1,)).view(torch.uint8)
                pack = packs.setdefault((alias.device, one.quiet), _Pack(one.quiet, [], []))
                pack.positions.append(at)
                pack.pieces.append(piece if small else piece[:_GLIMPSE])
                if small:
                    self.packed.add(at)
            elif small or one.copy:
                self.copied.append(at)
        return list(packs.values())

    def is_current(self) -> bool:
        """Whether every tensor still has the memory and the `requires_grad` that it had."""
        with torch._C.DisableTorchFunction():
            return self._in_place() and not self.flipped() and not any(map(_has_memory, self._awaited))

    def versions(self) -> list[int]:
        """The version counter of each tensor."""
        return list(map(_version, self._counted))

    def _in_place(self) -> bool:
        pointers, shapes = list(map(Tensor.data_ptr, self.tensors)), list(map(_shape, self.tensors))
        return pointers == self._pointers and shapes == self._shapes

    def moved(self) -> tuple[list[int], set[int]]:
        """The positions of the tensors that have other memory or another shape now, and of those that have none."""
        if self._in_place():
            return [], set()
        freed = {at for at, alias in enumerate(self.aliases) if not _has_memory(alias)}
        pairs = enumerate(zip(self.tensors, self.aliases, strict=True))
        return [at for at, (now, old) in pairs if (now.data_ptr(), now.shape) != (old.data_ptr(), old.shape)], freed

    def flipped(self) -> list[NamedTensor]:
        """The parameters and other leaves that have been frozen or unfrozen."""
        if list(map(_requires_grad, self._flagged)) == self._flags:
            return []
        return [one for one, flag in self.flags if one.tensor.requires_grad != flag and one.tensor.is_leaf]


def _is_dense(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.layout == torch.strided and not tensor.is_nested


def _has_memory(tensor: Tensor) -> bool:
    if not _is_dense(tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0  # sharding frees storages
