"""Saves tensors so that edits can be noticed and undone, copying only what can change."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import accumulate, compress, count
from typing import Any

import torch
from torch import Tensor

from slicewise.state.operations import Operation, is_plain
from slicewise.state.patch import patched
from slicewise.state.redo import Redo
from slicewise.state.tensor_table import TensorTable, unobserved
from slicewise.state.writes import Write, partial_undo

_HUGE = 32 * 2**20  # bytes; a tensor over this size is worth saving piece by piece

# The tensors that a step has been seen to edit, by id: True if it edits more than a small part of a huge one.
_edited: dict[int, bool] = {}
_in_use: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()  # copies of those, by address


class SavedTensors:
    """The values of the tensors of a table.

    Batch norm and edits through `.data` bump no version counter, so values are compared too. Small tensors are
    copied. Of a large frozen tensor only a glimpse is, and of a trainable one nothing, until it is known to change.
    With `may_lose`, a huge tensor of which steps edit only a small part is not copied even then.
    """

    def __init__(self, table: TensorTable, may_lose: bool = False) -> None:
        self._table = table
        self._undo: dict[int, list[Write]] = defaultdict(list)
        self._watched = self._undoing = False
        with unobserved():
            self._versions = table.versions()
            self._packs = [torch.cat(pack.pieces) for pack in table.packs]
        known = table.positions.keys() & _edited.keys() if _edited else set()
        edited = {table.positions[key] for key in known if _edited[key] or not may_lose}
        self.has_row_edits = len(edited) < len(known)
        with torch._C.DisableTorchFunction():
            self._copies = {at: _copy(table.aliases[at]) for at in table.copied}
            for at in edited - table.packed - self._copies.keys():
                self._copies[at] = _shared_copy(table.aliases[at]) if may_lose else _copy(table.aliases[at])

    @property
    def partial(self) -> bool:
        """Whether a tensor that is not being trained was too large to copy."""
        return any(not self._is_whole(at) and not t.requires_grad for at, t in enumerate(self._table.tensors))

    def changes(self, values: bool, quiet: bool = False) -> dict[str, Any]:
        """What has changed, by name, with `quiet` tensors or without. Comparing `values` costs a host-device sync."""
        table = self._table
        with unobserved():
            changed, (rebound, freed) = self._bumped(), table.moved()
            if values:  # an edit that left a copied tensor as it was, such as a clamp within its bounds, is no change
                changed = {at for at in changed if not self._is_whole(at)} | self._differing(quiet, freed).keys()
            for at in rebound:
                if not (table.named[at].movable and identical(table.tensors[at].data, table.aliases[at])):
                    changed.add(at)
            named = [table.named[at] for at in sorted(changed | self._undo.keys())]
            found: dict[str, Any] = {one.name: one.tensor for one in named if quiet or not one.quiet}
            for one in table.flipped():
                if quiet or not one.quiet:
                    found[f"{one.name}.requires_grad"] = one.tensor.requires_grad
        return found

    def copies(self) -> list[Tensor]:
        """The tensors that it has made."""
        return [*self._packs, *self._copies.values()]

    def learn(self, values: bool) -> None:
        """Have later snapshots copy the large tensors whose version counters, or whose `values`, show an edit."""
        with unobserved():
            edited = self._bumped().union(self._differing_packs(True, self._table.moved()[1]) if values else ())
        for at in edited:
            if not self._is_whole(at) and at not in self._undo:
                note_edit(self._table.tensors[at], much=self._table.aliases[at].nbytes <= _HUGE)

    def restore(self, redo: Redo | None = None) -> list[str]:
        """Undo all changes, and return the names of the tensors for which there was no copy to do so."""
        table = self._table
        with unobserved():
            rebound, freed = table.moved()
            differing, bumped = self._differing_packs(True, freed), self._bumped()
            # Comparing allocates on an accelerator, and writing does not. On a CPU the memory may be read-only.
            for at, copy in self._copies.items():
                alias = table.aliases[at]
                if at not in freed and not (torch.equal(alias, copy) if alias.is_cpu else 0 in alias.stride()):
                    differing[at] = alias, copy
        lost = [at for at in sorted(bumped | differing.keys()) if not self._is_whole(at) and at not in self._undo]
        with torch._C.DisableTorchFunction():
            if redo is not None:
                for now, _ in differing.values():
                    redo.add_contents(now)
                redo.steps += [partial(setattr, table.tensors[at], "data", table.tensors[at].data) for at in rebound]
                redo.steps += [partial(one.tensor.requires_grad_, one.tensor.requires_grad) for one in table.flipped()]
            with torch.inference_mode():  # the only mode in which every tensor may be written to
                pairs = [pair for at, pair in differing.items() if at in table.packed]
                if pairs:
                    torch._foreach_copy_([now for now, _ in pairs], [before for _, before in pairs])
                for at in differing.keys() & self._copies.keys():
                    table.aliases[at].copy_(self._copies[at])
                self._undo_writes()
            for at in rebound:
                table.tensors[at].data = table.aliases[at]
            for one in table.flipped():
                one.tensor.requires_grad_(not one.tensor.requires_grad)
            # An older snapshot may have no copy of what a trial wrote to, and goes by the version counters.
            for at in bumped.difference(table.packed, lost) if self._watched else ():
                torch._C._autograd._unsafe_set_version_counter((table.tensors[at],), (self._versions[at],))
            self._versions = table.versions()
        for at in lost:
            note_edit(table.tensors[at], much=True)
        return [table.named[at].name for at in lost]

    def watch(self) -> list[tuple[int, int]]:
        """Begin a trial. Returns the position of each tensor that needs `before_write`, and the key of its storage."""
        self._watched = True
        with unobserved():
            aliases = enumerate(self._table.aliases)
            return [(at, alias.untyped_storage()._cdata) for at, alias in aliases if not self._is_whole(at)]

    def before_write(self, at: int, operation: Operation, args: Any, target: Tensor) -> None:
        """Save what an operation is about to overwrite in `target`, which shares memory with the tensor `at`."""
        if at in self._copies or self._undoing:
            return
        alias, write = self._table.aliases[at], None
        if alias.nbytes > _HUGE:
            write = partial_undo(
                operation, args, target, alias.nbytes // 4 - sum(w.size for w in self._undo.get(at, ()))
            )
        if write is None:
            self._copies[at] = _copy(alias)
        else:
            self._undo[at].append(write)
        note_edit(self._table.tensors[at], much=write is None)

    def _undo_writes(self) -> None:
        """A full copy that was taken after some partial writes has them in it, so it is mended as well."""
        with patched(self, "_undoing", True):
            for at, writes in self._undo.items():
                for write in reversed(writes):
                    write.undo()
                if at in self._copies:
                    self._copies[at].copy_(self._table.aliases[at])
        self._undo.clear()

    def has_copy_of(self, tensor: Tensor) -> bool:
        """Whether a tensor looks at the memory of one that has been copied whole."""
        if not is_plain(tensor) or tensor.layout is not torch.strided:
            return False
        storage, aliases = tensor.untyped_storage(), self._table.aliases
        return any(aliases[at].untyped_storage() is storage for at in (*self._table.packed, *self._copies))

    def _is_whole(self, at: int) -> bool:
        return at in self._table.packed or at in self._copies

    def _bumped(self) -> set[int]:
        return set(compress(count(), map(operator.ne, self._table.versions(), self._versions)))

    def _differing(self, quiet: bool, freed: set[int]) -> dict[int, tuple[Tensor, Tensor]]:
        """By position, the memory whose values have changed, and its copy. What has been `freed` cannot be read."""
        table, found = self._table, self._differing_packs(quiet, freed)
        for at, copy in self._copies.items():
            if (quiet or not table.named[at].quiet) and at not in freed and not _holds(table.aliases[at], copy):
                found[at] = table.aliases[at], copy
        return found

    def _differing_packs(self, quiet: bool, freed: set[int]) -> dict[int, tuple[Tensor, Tensor]]:
        """The same for the packs alone. They are compared on the host."""
        found = {}
        for pack, before in zip(self._table.packs, self._packs, strict=True):
            if (pack.quiet and not quiet) or freed.intersection(pack.positions):
                continue
            now, earlier = _on_host([*pack.pieces, before]).view(2, len(before))
            if not torch.equal(now, earlier):
                sizes = [piece.numel() for piece in pack.pieces]
                ends = torch.tensor(list(accumulate(sizes)), device="cpu")
                owners = torch.bucketize((now != earlier).nonzero(), ends, right=True).unique_consecutive()
                copies = before.split(sizes)
                found.update({pack.positions[i]: (pack.pieces[i], copies[i]) for i in owners.tolist()})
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
    return sum(_edited.values())


def copied_for_each_batch(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The large ones that steps edit, such as the weights of a momentum encoder."""
    return [tensor for tensor in tensors if _edited.get(id(tensor))]


def _shared_copy(tensor: Tensor) -> Tensor:
    """A trial starts where its batch did, so it can use the batch's copy."""
    copy = _in_use.get(tensor.data_ptr())
    if copy is None or not _holds(tensor, copy):
        copy = _in_use[tensor.data_ptr()] = _copy(tensor)
    return copy


def _on_host(pieces: list[Tensor]) -> Tensor:
    """Some flat tensors, joined. If an accelerator has no room to join them, they come one by one."""
    try:
        return torch.cat(pieces).cpu()
    except torch.OutOfMemoryError:
        return torch.cat([piece.cpu() for piece in pieces])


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


def note_edit(tensor: Tensor, much: bool) -> None:
    """Steps edit this tensor: `much` of it, or a small part. So snapshots save it from now on."""
    if id(tensor) not in _edited:
        weakref.finalize(tensor, _edited.pop, id(tensor), None)
    _edited[id(tensor)] = much or _edited.get(id(tensor), False)
