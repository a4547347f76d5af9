"""Puts checkpointing and offloading in force around a step."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from slicewise.errors import SlicingError
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.replay.blocks import all_blocks, named_blocks
from slicewise.replay.checkpointer import Checkpointer
from slicewise.replay.compiled import calls_sent_to
from slicewise.replay.offload import Offloader
from slicewise.replay.refusals import Refusals
from slicewise.replay.savings import BlockNames, Savings
from slicewise.replay.settings import ActivationSettings
from slicewise.replay.stores import FileStore, PinnedStore, open_scratch_file
from slicewise.state.patch import patched

_IN_FLIGHT = 32 * 2**20  # bytes, where no budget says how many


class Activations:
    """The checkpointing and offloading of one module.

    Attributes:
        forced: What the settings demand of every batch.
        can_checkpoint: Whether a planner may choose blocks.
        can_offload: Whether a planner may choose to offload.
        refusals: Which blocks have proved unrepeatable, and why.

    Raises:
        SlicingError: The settings cannot be met.

    Example:
        >>> activations = Activations(model, device, ActivationSettings(checkpoint=True), BatchNorms(model, None))
        >>> with activations.applied(activations.forced):
        ...     model(batch).sum().backward()
    """

    def __init__(
        self, module: nn.Module, device: torch.device, settings: ActivationSettings, norms: BatchNorms
    ) -> None:
        self.module, self.device = module, device
        self.refusals = Refusals(module)
        self._norms = norms
        self._directory = None if settings.directory is None else Path(settings.directory).expanduser()
        self._offloader: Offloader | None = None
        self._savings = Savings()  # those in force
        self._checkpointer: Checkpointer | None = None

        has_store = self._directory is not None or device.type not in ("cpu", "mps")
        if settings.offload and not has_store:
            raise SlicingError(
                f"`offload_activations=True` has nowhere to offload to: on `{device.type}` the device's memory is the "
                "host's. Set `offload_dir` to a directory on a fast local disk."
            )
        if self._directory is not None and settings.offload is not False:
            open_scratch_file(self._directory).close()
        self.can_checkpoint = settings.checkpoint is None
        self.can_offload = settings.offload is None and has_store

        blocks: tuple[BlockNames, ...] = ()
        if settings.checkpoint is True:
            blocks = all_blocks(module)
        elif settings.checkpoint:
            blocks = named_blocks(module, settings.checkpoint)
        self.forced = Savings(blocks, offload_all=True, in_flight=_IN_FLIGHT) if settings.offload else Savings(blocks)

    @contextmanager
    def applied(self, savings: Savings) -> Iterator[None]:
        """Use these savings in every forward pass inside the block, in place of those of an enclosing one."""
        if savings == self._savings:
            yield
            return
        with ExitStack() as stack:
            if self._checkpointer is not None:
                stack.enter_context(patched(self._checkpointer, "active", False))
            if self._offloader is not None:
                stack.enter_context(patched(self._offloader, "quota", 0))
            stack.enter_context(patched(self, "_savings", savings))
            offloader = stack.enter_context(self._offloading(savings)) if savings.offloads else None
            if savings.blocks:
                stack.enter_context(self._checkpointing(savings.blocks, offloader))
            yield

    def end_block(self) -> None:
        """Close the checkpointed block that has begun, and end the copies under way. Both hold tensors until then."""
        if self._checkpointer is not None:
            self._checkpointer.finish()
        if self._offloader is not None:
            self._offloader.drain()

    @property
    def offloaded(self) -> int:
        """The most bytes that were off the device at once, in the last block that offloaded."""
        return self._offloader.most_away if self._offloader else 0

    def offload_capacity(self) -> float:
        """The most bytes that the host or the disk could take now."""
        return self._open_offloader().store.capacity()

    def close(self) -> None:
        """End the thread and remove the file of offloading. Both come back if they are needed again."""
        offloader, self._offloader = self._offloader, None
        if offloader is not None:
            offloader.store.close()

    @contextmanager
    def _checkpointing(self, blocks: tuple[BlockNames, ...], offloader: Offloader | None) -> Iterator[None]:
        layers = {name: self.module.get_submodule(name) for block in blocks for name in block}
        checkpointer = Checkpointer(self.module, blocks, self.device, self._norms, self.refusals, offloader)
        with ExitStack() as stack:
            stack.enter_context(patched(self, "_checkpointer", checkpointer))
            stack.enter_context(calls_sent_to(checkpointer.call, self.module, layers))
            stack.callback(setattr, checkpointer, "active", False)  # a reference to a patch may outlive it
            yield
            checkpointer.finish()

    @contextmanager
    def _offloading(self, savings: Savings) -> Iterator[Offloader]:
        offloader = self._open_offloader()
        offloader.in_flight, offloader.most_away = savings.in_flight, 0
        quota = math.inf if savings.offload_all else savings.offloaded
        with patched(offloader, "quota", quota), saved_tensors_hooks(offloader.pack, offloader.unpack):
            try:
                yield offloader
            except BaseException:
                offloader.abandon()
                raise
            offloader.drain()

    def _open_offloader(self) -> Offloader:
        if self._offloader is None:
            store = PinnedStore(self.device) if self._directory is None else FileStore(self._directory)
            self._offloader = Offloader(store, self.device)
        return self._offloader
