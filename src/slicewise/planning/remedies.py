"""Checkpointing, offloading and deferred logits. They assume nothing about the loss, and combine with any route."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from slicewise.errors import Notices
from slicewise.layers.logits.head import DeferredHeads, has_wide_head
from slicewise.planning.room import Room
from slicewise.replay.blocks import all_blocks
from slicewise.replay.manager import Activations
from slicewise.replay.savings import Savings
from slicewise.step.step import Step

_IN_FLIGHT_SHARE = 0.1  # of the room


class Remedies:
    """The remedies of one loader.

    Attributes:
        activations: Checkpoints and offloads.
        heads: The output layers whose logits are deferred, if any are.
    """

    def __init__(self, activations: Activations, heads: DeferredHeads | None, room: Room) -> None:
        self.activations, self.heads = activations, heads
        self._room = room
        self._may_defer = heads is None
        self._stack = ExitStack()

    @contextmanager
    def installed(self, step: Step) -> Iterator[None]:
        """Surrounds a batch with the remedies that it always has."""
        with self._stack:
            if step.trains and self.activations.forced:
                self._stack.enter_context(self.activations.applied(self.activations.forced))
            if self.heads:
                self._stack.enter_context(self.heads.installed(self._room.bytes))
            yield

    def defer_logits(self, step: Step, notices: Notices) -> bool:
        """Defer logits from now on, in the running batch too, if that is new and there is a wide head.

        It stays on for the loader, since it costs little and every measurement depends on it.
        """
        is_new, self._may_defer = self._may_defer, False
        if not (is_new and has_wide_head(step.module)):
            return False
        self.heads = DeferredHeads(step.module, None, notices)
        self._stack.enter_context(self.heads.installed(self._room.bytes))
        return True

    def applied(self, savings: Savings | None) -> AbstractContextManager[None]:
        """Surrounds an attempt with the savings of its plan."""
        return self.activations.applied(savings) if savings else nullcontext()

    def can_save(self, step: Step) -> bool:
        """Whether the user's arguments and the device leave any savings to choose."""
        return step.trains and (self.activations.can_checkpoint or self.activations.can_offload)

    def most(self, step: Step, offload: bool) -> Savings:
        """Every block checkpointed, and perhaps everything offloaded."""
        forced = self.activations.forced
        blocks = all_blocks(step.module) if self.activations.can_checkpoint else forced.blocks
        if not (forced.offloads or offload):
            return Savings(blocks)
        in_flight = 2 ** int(_IN_FLIGHT_SHARE * max(self._room.measured(step), 1)).bit_length() // 2
        return Savings(blocks, offload_all=True, in_flight=in_flight)
