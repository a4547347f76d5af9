"""What snapshots need to know about a set of tensors, worked out once."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from slicewise.state.operations import is_plain

_SMALL = 64 * 1024  # bytes; a frozen tensor up to this size is always copied
_SMALL_WEIGHT = 4 * 1024  # the same for a parameter. A frozen network has many, and steps seldom edit them.
_GLIMPSE = 128  # bytes
_UNCOUNTED: Any = SimpleNamespace(_version=0)  # stands in for an inference tensor, which has no version counter
_version, _shape, _requires_grad = map(operator.attrgetter, ("_version", "shape", "requires_grad"))


class NamedTensor(NamedTuple):
    """A tensor to save.

    Attributes:
        name: Its path from the module.
        tensor: The tensor.
        quiet: Changes to it are undone, but not reported.
        copy: Copy it however large it is.
    """

    name: str
    tensor: Tensor
    quiet: bool
    copy: bool


Pack = dict[int, Tensor]
"""Bytes of some tensors on one device, by their positions, which one `cat` copies."""


@contextmanager
def unobserved() -> Iterator[None]:
    """Bookkeeping that neither a tensor subclass nor a trial's dispatch modes should see."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class TensorTable:
    """Where some tensors have their memory. It serves many snapshots, for as long as it `is_current`.

    Attributes:
        named: The tensors with memory of their own. Positions refer to this list.
        tensors: The same without their names.
        aliases: The same memory, under version counters of its own. An alias outlives `tensor.data = ...`.
        positions: By the id of each tensor.
        packs: All the bytes of small frozen tensors.
        packed: The positions of those.
        glimpses: The first bytes of large frozen ones.
        copied: The positions of the tensors that every snapshot copies one by one.
    """

    def __init__(self, named: Sequence[NamedTensor]) -> None:
        with unobserved(), torch.inference_mode(False):
            self._all_named, self._all = named, [one.tensor for one in named]
            self.named = [one for one in named if _has_memory(one.tensor)]
            self.tensors = [one.tensor for one in self.named]
            self.aliases = [tensor.data for tensor in self.tensors]
            self.positions = {id(tensor): at for at, tensor in enumerate(self.tensors)}
            self._awaited = [tensor for tensor in self._all if id(tensor) not in self.positions and _is_dense(tensor)]
            self._counted = [_UNCOUNTED if tensor.is_inference() else tensor for tensor in self.tensors]
            self._flags, self._places = list(map(_requires_grad, self._all)), self._read_places()
            self.copied: list[int] = []
            self.packs, self.glimpses = self._pack()
            self.packed = {at for pack in self.packs for at in pack}

    def _pack(self) -> tuple[list[Pack], list[Pack]]:
        packs, glimpses = defaultdict[torch.device, Pack](dict), defaultdict[torch.device, Pack](dict)
        for at, (one, alias) in enumerate(zip(self.named, self.aliases, strict=True)):
            frozen = not one.tensor.requires_grad and not alias.is_quantized
            small = frozen and alias.nbytes <= (_SMALL_WEIGHT if isinstance(one.tensor, nn.Parameter) else _SMALL)
            flat = frozen and alias.is_contiguous() and not (alias.is_conj() or alias.is_neg())
            if flat and (small or not one.copy):
                piece = alias.as_strided((alias.numel(),), (1,)).view(torch.uint8)
                (packs if small else glimpses)[alias.device][at] = piece if small else piece[:_GLIMPSE]
            elif small or one.copy:
                self.copied.append(at)
        return list(packs.values()), list(glimpses.values())

    def is_current(self) -> bool:
        """Whether every tensor still has the memory and the `requires_grad` that it had."""
        with torch._C.DisableTorchFunction():
            return (
                self._read_places() == self._places and not self.flipped() and not any(map(_has_memory, self._awaited))
            )

    def versions(self) -> list[int]:
        """The version counter of each tensor."""
        return list(map(_version, self._counted))

    def moved(self) -> tuple[list[int], set[int]]:
        """The positions of the tensors that have other memory or another shape now, and of those that have none."""
        if self._read_places() == self._places:
            return [], set()
        freed = {at for at, alias in enumerate(self.aliases) if not _has_memory(alias)}
        pairs = enumerate(zip(self.tensors, self.aliases, strict=True))
        return [at for at, (now, old) in pairs if (now.data_ptr(), now.shape) != (old.data_ptr(), old.shape)], freed

    def flipped(self) -> list[NamedTensor]:
        """The parameters and other leaves that have been frozen or unfrozen."""
        with torch._C.DisableTorchFunction():
            differing = compress(self._all_named, map(operator.ne, map(_requires_grad, self._all), self._flags))
            return [one for one in differing if one.tensor.is_leaf]

    def _read_places(self) -> list[Any]:
        return [*map(Tensor.data_ptr, self.tensors), *map(_shape, self.tensors)]


def _is_dense(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.layout == torch.strided and not tensor.is_nested


def _has_memory(tensor: Tensor) -> bool:
    if not _is_dense(tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0  # sharding frees storages
