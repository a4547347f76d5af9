"""Saves tensors so that edits can be noticed and undone, copying only what can change."""

import operator
import weakref
from collections.abc import Iterable
from functools import partial
from itertools import compress, count

import torch
from torch import Tensor

from slicewise.state.operations import is_plain
from slicewise.state.redo import Redo
from slicewise.state.tensor_table import NamedTensor, Pack, TensorTable, unobserved

_edited: set[int] = set()  # the ids of the large tensors that a step has been seen to edit
_in_use: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()  # copies of those, by address


class SavedTensors:
    """The values of the tensors of a table.

    Batch norm and edits through `.data` bump no version counter, so values are compared too. Small frozen tensors are
    copied. Of a large one only a glimpse is, and of a trainable one nothing, until it is known to change. Even then,
    one of over `most_copied` bytes is not.
    """

    def __init__(self, table: TensorTable, most_copied: float) -> None:
        self._table = table
        with unobserved():
            self._versions = table.versions()
            self._packs = [(pack, torch.cat(list(pack.values()))) for pack in table.packs]
            self._glimpses = [(pack, torch.cat(list(pack.values()))) for pack in table.glimpses]
        with torch._C.DisableTorchFunction():
            self._copies = {at: _copy(table.aliases[at]) for at in table.copied}
            for at in map(table.positions.__getitem__, table.positions.keys() & _edited):
                if not self._is_copied(at) and table.aliases[at].nbytes <= most_copied:
                    self._copies[at] = _shared_copy(table.aliases[at])

    @property
    def partial(self) -> bool:
        """Whether a tensor that is not being trained was too large to copy."""
        return any(not self._is_copied(at) and not t.requires_grad for at, t in enumerate(self._table.tensors))

    def changes(self, values: bool) -> dict[str, Tensor | bool]:
        """What has changed, by name. Comparing `values` costs a host-device sync."""
        table = self._table
        with unobserved():
            changed, (rebound, freed) = self._bumped(), table.moved()
            if values:  # an edit that left a copied tensor as it was, such as a clamp within its bounds, is no change
                changed = {at for at in changed if not self._is_copied(at)}
                changed |= _differing([*self._packs, *self._glimpses], freed)
                changed |= {at for at in self._copies.keys() - freed if not _holds(table.aliases[at], self._copies[at])}
            for at in rebound:  # under cuDNN, `flatten_parameters()` moves a recurrent layer's weights in each call
                tensor = table.tensors[at]
                if not (isinstance(tensor, torch.nn.Parameter) and identical(tensor.data, table.aliases[at])):
                    changed.add(at)
            named = map(table.named.__getitem__, sorted(changed))
            flags = {f"{one.name}.requires_grad": one.tensor.requires_grad for one in table.flipped() if not one.quiet}
            return {**{one.name: one.tensor for one in named if not one.quiet}, **flags}

    def lost(self, values: bool) -> list[NamedTensor]:
        """The tensors without a copy whose version counters, or whose `values`, show an edit."""
        with unobserved():
            edited = self._bumped()
            if values and self._glimpses:
                edited |= _differing(self._glimpses, self._table.moved()[1])
        return [self._table.named[at] for at in sorted(edited) if not self._is_copied(at)]

    def learn(self, values: bool) -> list[str]:
        """Have later snapshots copy those, and give their names."""
        lost = self.lost(values)
        for one in lost:
            note_edit(one.tensor)
        return [one.name for one in lost]

    def restore(self, redo: Redo | None) -> None:
        """Undo the changes to all that was copied. A `redo` is given what is undone."""
        table = self._table
        with unobserved():
            rebound, freed = table.moved()
            pairs = [(table.aliases[at], copy) for at, copy in self._copies.items() if at not in freed]
            for pack, before in self._packs:
                if not freed.intersection(pack) and not (before.is_cpu and torch.equal(_on_host(pack), before)):
                    pairs += zip(pack.values(), before.split([len(piece) for piece in pack.values()]), strict=True)
            # Comparing allocates on an accelerator, and writing does not. On a CPU the memory may be read-only.
            pairs = [
                (now, old) for now, old in pairs if not (torch.equal(now, old) if now.is_cpu else 0 in now.stride())
            ]
        with torch._C.DisableTorchFunction():
            if redo is not None:
                for now, old in pairs:
                    redo.add_contents(now, old)
                redo.steps += [partial(setattr, table.tensors[at], "data", table.tensors[at].data) for at in rebound]
                redo.steps += [partial(one.tensor.requires_grad_, one.tensor.requires_grad) for one in table.flipped()]
            if pairs:
                with torch.inference_mode(), unobserved():  # the only mode in which every tensor may be written to
                    torch._foreach_copy_([now for now, _ in pairs], [old for _, old in pairs])
            for at in rebound:
                table.tensors[at].data = table.aliases[at]
            for one in table.flipped():
                one.tensor.requires_grad_(not one.tensor.requires_grad)
            # Autograd goes by the version counters, and so does an older snapshot that has no copy.
            for at in filter(self._is_copied, self._bumped()):
                torch._C._autograd._unsafe_set_version_counter((table.tensors[at],), (self._versions[at],))

    def uncopied(self) -> list[tuple[int, int]]:
        """The position of each tensor that needs `copy_before_write`, and the key of its storage."""
        with unobserved():
            aliases = enumerate(self._table.aliases)
            return [(at, alias.untyped_storage()._cdata) for at, alias in aliases if not self._is_copied(at)]

    def copy_before_write(self, at: int) -> None:
        """An operation is about to write to the memory of a tensor."""
        if at not in self._copies:
            self._copies[at] = _shared_copy(self._table.aliases[at])
            note_edit(self._table.tensors[at])

    def copies(self) -> list[Tensor]:
        """The tensors that it has made."""
        return [*(copy for _, copy in (*self._packs, *self._glimpses)), *self._copies.values()]

    def has_copy_of(self, tensor: Tensor) -> bool:
        """Whether a tensor looks at the memory of one that has been copied."""
        if not is_plain(tensor) or tensor.layout is not torch.strided:
            return False
        storage, aliases = tensor.untyped_storage(), self._table.aliases
        return any(aliases[at].untyped_storage() is storage for at in (*self._table.packed, *self._copies))

    def _is_copied(self, at: int) -> bool:
        return at in self._table.packed or at in self._copies

    def _bumped(self) -> set[int]:
        return set(compress(count(), map(operator.ne, self._table.versions(), self._versions)))


def _differing(packs: list[tuple[Pack, Tensor]], freed: set[int]) -> set[int]:
    """The positions at which some packs differ from their copies. What has been `freed` cannot be read."""
    found: set[int] = set()
    for pack, before in packs:
        if not freed.intersection(pack) and not torch.equal(now := _on_host(pack), before := before.cpu()):
            sizes = [len(piece) for piece in pack.values()]
            found.update(compress(pack, map(Tensor.any, (now != before).split(sizes))))
    return found


def identical(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors hold the same values, NaN included."""
    with torch._C.DisableTorchFunction():
        if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
            return False
        if first.layout != torch.strided or second.layout != torch.strided or first.is_nested:
            return False
        return torch.equal(first, second) or bool(((first == second) | ((first != first) & (second != second))).all())


def edits_seen() -> int:
    """A number that grows whenever another tensor turns out to need a copy."""
    return len(_edited)


def copied_for_each_batch(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The large ones that steps edit, such as the weights of a momentum encoder."""
    return [tensor for tensor in tensors if id(tensor) in _edited]


def _shared_copy(tensor: Tensor) -> Tensor:
    """A trial starts where its batch did, so it can use the batch's copy."""
    copy = _in_use.get(tensor.data_ptr())
    if copy is None or not _holds(tensor, copy):
        copy = _in_use[tensor.data_ptr()] = _copy(tensor)
    return copy


def _on_host(pack: Pack) -> Tensor:
    """Its pieces, joined. If an accelerator has no room to join them, they come one by one."""
    try:
        return torch.cat(list(pack.values())).cpu()
    except torch.OutOfMemoryError:
        return torch.cat([piece.cpu() for piece in pack.values()])


def _copy(tensor: Tensor) -> Tensor:
    """A copy beside the tensor, or on the host if an accelerator has no room for one."""
    try:
        return tensor.clone()
    except torch.OutOfMemoryError:
        if tensor.is_cpu:
            raise
    return tensor.cpu()


def _holds(tensor: Tensor, copy: Tensor) -> bool:
    """Whether a tensor has the values of a copy, which may be on the host."""
    try:
        return identical(tensor.to(copy.device), copy)
    except torch.OutOfMemoryError:  # for the mask that an accelerator makes
        return identical(tensor.cpu(), copy.cpu())


def note_edit(tensor: Tensor) -> None:
    """Steps edit this tensor, so snapshots copy it from now on."""
    if id(tensor) not in _edited:
        _edited.add(id(tensor))
        weakref.finalize(tensor, _edited.discard, id(tensor))
