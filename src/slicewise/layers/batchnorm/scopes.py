"""Batch norm under slicing: ghost groups, and running statistics that move once a batch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from slicewise.layers.batchnorm.patched_forward import MODE_BY_SLOT, Normaliser, NormMode, PatchedForward, is_active
from slicewise.layers.batchnorm.running import Move, Pool
from slicewise.rejection import Restart


class BatchNorms:
    """The batch norm layers of a module, and the scopes that say how they treat a pass.

    Scopes nest, and the innermost decides, except that `silent` holds for all scopes inside it. They
    hold on every thread, autograd's included. Layers in eval mode are left alone.

    Args:
        module: The module. Its layers are looked up here, and again by `follow`.
        ghost: The samples in a group that is normalised by its own statistics; None for one group in each call.

    Example:
        >>> norms = BatchNorms(model, ghost=8)
        >>> with norms.pooled():
        ...     for part in batch.split(32):
        ...         with norms.slice(len(part)):
        ...             model(part).sum().backward()
    """

    def __init__(self, module: nn.Module, ghost: int | None) -> None:
        self.ghost = ghost
        self.layers: dict[str, _BatchNorm] = {}
        self._names: dict[_BatchNorm, str] = {}
        self._switched: set[_BatchNorm] = set()  # those that the step puts in training mode for a while
        self._mode = NormMode(ghost)
        self._slot: int | None = None  # Where the patched forwards read their mode, while they are installed.
        self.follow(module)

    def follow(self, module: nn.Module) -> None:
        """Between batches, take in the layers that the module has now. If they are others, `layers` is a new object."""
        layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, _BatchNorm)}
        if layers != self.layers and self._slot is None:
            self.layers, self._names = layers, {layer: name for name, layer in layers.items()}
            self._switched.intersection_update(self._names)
            vars(self).pop("_patches", None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes patches of its own."""
        state = {**vars(self), "_mode": NormMode(self.ghost), "_slot": None}
        state.pop("_patches", None)
        return state

    @cached_property
    def _patches(self) -> list[PatchedForward]:
        return [PatchedForward(name, layer) for name, layer in self.layers.items()]

    @property
    def samples(self) -> int | None:
        """The samples of the innermost scope."""
        return self._mode.samples

    def among(self, modules: Iterable[nn.Module]) -> list[str]:
        """The names of the layers that are among some modules."""
        return [self._names[module] for module in modules if isinstance(module, _BatchNorm) and module in self._names]

    def is_active(self, layer: _BatchNorm) -> bool:
        """Whether a layer normalises with batch statistics: now, or when the step calls it."""
        return is_active(layer) or layer in self._switched

    def any_active(self) -> bool:
        """Whether any layer is active."""
        return any(map(self.is_active, self.layers.values()))

    def active(self) -> list[str]:
        """The names of the layers that are active."""
        return [name for name, layer in self.layers.items() if self.is_active(layer)]

    def synced(self) -> list[str]:
        """The names of the active `SyncBatchNorm` layers. These are never regrouped or pooled."""
        return [name for name in self.active() if isinstance(self.layers[name], nn.SyncBatchNorm)]

    @contextmanager
    def refusing_switches(self) -> Iterator[None]:
        """A block that was planned for the layers that are active now.

        Raises:
            Restart: The step put another layer in training mode, and back again. That one is active from now on.
        """
        idle = [patch for patch in self._patches if not self.is_active(patch.layer)]
        for patch in idle:
            patch.normalised = False
        yield
        switched = [patch for patch in idle if patch.normalised]
        for patch in switched:
            self._switched.add(patch.layer)
        if switched:
            raise Restart(f"the step puts `{switched[0].name}` in training mode")

    def whole(self, samples: int | None) -> AbstractContextManager[None]:
        """A pass over a whole batch: running statistics move with each call, by the statistics of all its groups."""
        return self._enter(samples=samples, sink=Move.apply, pool=None)

    @contextmanager
    def pooled(self) -> Iterator[None]:
        """The slices of one batch: on a clean exit, running statistics move as they would have on all of it.

        Calls outside a `slice` are not recorded. Inside a slice of another pool, the moves count towards that slice.
        """
        held, sink = Pool(), self._mode.sink
        with self._enter(sink=None, pool=held):
            yield
        if sink is not None:
            held.merge()
            for move in held.moves.values():
                sink(move)

    @contextmanager
    def slice(self, samples: int | None) -> Iterator[None]:
        """One slice inside `pooled`, with its backward pass. It counts unless it raises.

        A model's own checkpoint runs its layers again in backward, which moves their statistics again, as in stock.
        """
        moves: list[Move] = []
        with self.pooled() if self._mode.pool is None else nullcontext():
            pool = self._mode.pool
            with self._enter(samples=samples, sink=moves.append):
                yield
            if pool is not None:
                pool.add(moves)

    def ungrouped(self) -> AbstractContextManager[None]:
        """Slices that may divide ghost groups. The layers are stock, so the proof sees any that mixes samples."""
        return nullcontext() if self._slot is None else self._enter(ghost=None, sink=Move.apply, pool=None)

    def silent(self, samples: int | None) -> AbstractContextManager[None]:
        """A pass that stock Lightning would not make, such as a replay: the same normalisation, but nothing moves."""
        return self._enter(samples=samples, silent=True)

    def normalising(
        self, normaliser: Normaliser, sink: Callable[[Move], None] | None = None
    ) -> AbstractContextManager[None]:
        """A pass in which the layers leave their work to a function, and their moves to a sink."""
        return self._enter(normaliser=normaliser, sink=sink, pool=None)

    def move(self, move: Move) -> None:
        """Treat a move that was held back as one that a layer makes now."""
        if self._mode.sink is not None:
            self._mode.sink(move)

    @property
    def mode(self) -> NormMode | None:
        """How the layers behave now, or None if they are stock."""
        return None if self._slot is None else self._mode

    def replaying(self, mode: NormMode) -> AbstractContextManager[None]:
        """Normalise as under an earlier `mode`, whose scope may have ended, and report no statistics."""
        return self._in_mode(replace(mode, sink=None, pool=None, silent=True))

    @contextmanager
    def _enter(self, **changes: Any) -> Iterator[None]:
        if not self.layers:
            yield
            return
        mode = replace(self._mode, **changes)
        sink = None if mode.silent else mode.sink
        axis = torch.empty((mode.samples, 0), device="cpu") if mode.samples and mode.ghost else None
        with self._in_mode(replace(mode, sample_axis=axis, sink=sink, immediate=sink is Move.apply)):
            yield

    @contextmanager
    def _in_mode(self, mode: NormMode) -> Iterator[None]:
        outer, slot = self._mode, self._slot
        try:
            self._mode = mode
            if slot is not None:
                MODE_BY_SLOT[slot] = mode
            # Even an idle patch would change what `torch.compile` makes of the model, so stock behaviour gets none.
            is_stock = self.ghost is None and mode.sink is Move.apply
            with nullcontext() if slot is not None or is_stock else self._installed(mode):
                yield
        finally:
            self._mode = outer
            if slot in MODE_BY_SLOT:
                MODE_BY_SLOT[slot] = outer

    @contextmanager
    def _installed(self, mode: NormMode) -> Iterator[None]:
        self._slot = slot = next(number for number in count() if MODE_BY_SLOT.setdefault(number, mode) is mode)
        try:
            for patch in self._patches:
                patch.install(slot)
            yield
        finally:
            self._slot = None
            del MODE_BY_SLOT[slot]
            for patch in self._patches:
                patch.remove()
