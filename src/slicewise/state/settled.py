"""The part of a module that stays the same from batch to batch: submodules, parameters, buffers and settings.

Walking a few hundred submodules takes longer than a GPU takes for a small step. So the walk is done once, and each
snapshot only confirms it. An attribute that turns out to change is left out from then on, and walked for each snapshot.
"""

import operator

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from slicewise.batch.members import MODULE_BOOKKEEPING
from slicewise.state.containers import CopyGroup, DictCopy, ShallowCopy
from slicewise.state.inventory import Habits, Inventory, SaveOptions, is_uninitialized
from slicewise.state.tensor_table import TensorTable, unobserved

_BULKY, _HUGE = 2**20, 64 * 2**20  # the size of all that one attribute leads to, but for tensors
_TRUSTED_AFTER = 8  # batches

_cache = WeakIdKeyDictionary()  # by module


class Settled:
    """One walk over a module.

    Attributes:
        habits: Those of the module.
        inventory: What was found.
        near: The copies that every snapshot confirms: of the root's own attributes, unless they are bulky.
        far: The others, which would take a routine batch too long.
        tensors: Where the tensors have their memory.
        is_reused: The last snapshot found it up to date.
    """

    def __init__(self, module: nn.Module, habits: Habits) -> None:
        self.habits, self.inventory = habits, Inventory(habits)
        self.inventory.add(module, "", SaveOptions())
        near: list[ShallowCopy] = []
        far: list[ShallowCopy] = []
        self._huge = set()
        for attribute, copies in self.inventory.copies.items():
            size = sum(one.size for one in copies) if attribute else 0
            for one in copies:
                is_roots = "." not in attribute if attribute else not one.name
                (near if is_roots and size <= _BULKY else far).append(one)
            if size > _HUGE:
                self._huge.add(attribute)
        self.near, self.far = CopyGroup(near), CopyGroup(far)
        # A callback may assign to a layer before any batch. These three lists show that with no Python in the loop.
        tables = [one for one in self.inventory.copies[""] if one.name]
        entries = [(one, key) for one in tables for key in one.before if key not in MODULE_BOOKKEEPING]
        self._owners, self._keys = [one.live for one, _ in entries], [key for _, key in entries]
        self._values = [one.before[key] for one, key in entries]
        self.tensors = TensorTable(self.inventory.tensors)
        self.is_reused = False

    @staticmethod
    def of(module: nn.Module, routine: bool) -> "Settled":
        """One that describes the module as it is now. For a `routine` batch, much is taken on trust."""
        settled: Settled | None = _cache.get(module)
        if settled is not None and settled._is_current(routine):
            settled.is_reused = not settled.tensors.flipped() if routine else settled.tensors.is_current()
            if not settled.is_reused:
                settled.tensors = TensorTable(settled.inventory.tensors)
        else:
            settled = _cache[module] = Settled(module, settled._learnt() if settled else Habits())
        return settled

    def surprises(self) -> list[str]:
        """The names of what a routine batch has taken on trust, and is not as at the last look."""
        touched = self.far.touched()
        names = [name for one in touched for name in (one.rebound() if isinstance(one, DictCopy) else ()) or [one.name]]
        with unobserved():
            return names + [self.tensors.named[at].name for at in self.tensors.moved()[0]]

    def _is_current(self, routine: bool) -> bool:
        if self.near.touched() or not all(map(is_uninitialized, self.inventory.lazy.values())):
            return False
        if routine:
            return all(map(operator.is_, map(dict.get, self._owners, self._keys), self._values))
        return not (self.far.touched() or (self._huge and self.habits.batches >= _TRUSTED_AFTER))

    def _learnt(self) -> Habits:
        """The habits, with what has changed since the walk."""
        touched = {*self.near.touched(), *self.far.touched()}
        for attribute, copies in self.inventory.copies.items():
            for one in touched.intersection(copies):
                if attribute:
                    self.habits.restless.add(attribute)
                elif isinstance(one, DictCopy):  # `train()` and `eval()` come too seldom to be worth it
                    self.habits.restless.update(name for name, key in one.rebound().items() if key != "training")
        if self.habits.batches >= _TRUSTED_AFTER:
            self.habits.constant |= self._huge
        return self.habits


def forget_modules() -> None:
    """Let go of all modules and tensors. Call it when a run ends, or a module that leads back to itself will stay."""
    _cache.clear()
