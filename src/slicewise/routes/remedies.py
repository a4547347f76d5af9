"""Checkpointing, offloading and deferred logits. They assume nothing about the loss, and combine with any route."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import IntEnum

from slicewise.batch.samples import Samples
from slicewise.layers.logits.head import DeferredHeads
from slicewise.memory.meter import Meter
from slicewise.memory.units import readable
from slicewise.planning.planner import Planner, Probe
from slicewise.planning.profile import Recorder
from slicewise.rejection import Cause, Rejection
from slicewise.replay.blocks import all_blocks
from slicewise.replay.manager import Activations
from slicewise.replay.savings import Savings, Shortfall
from slicewise.routes.room import Room
from slicewise.step.step import Step

_IN_FLIGHT_SHARE = 0.1  # of the room
_RESERVE_SHARES = (1, 0.5, 0)  # of what a CPU's libraries have taken: savings leave the first that they can


class Saving(IntEnum):
    """How far a rung may go to shrink the activations. Each level includes the one before."""

    NONE = 0
    CHECKPOINT = 1
    OFFLOAD = 2


class Remedies:
    """The remedies of one loader.

    Attributes:
        activations: Checkpoints and offloads.
        heads: The output layers whose logits are deferred, if any are.
    """

    def __init__(self, activations: Activations, heads: DeferredHeads | None, room: Room) -> None:
        self.activations, self.heads = activations, heads
        self._room = room
        self._planners: dict[tuple[str, bool], Planner] = {}
        self._reserve_shares: dict[Planner, list[float]] = {}  # those that have not proved too much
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

    def defer(self, heads: DeferredHeads) -> None:
        """Defer logits from now on, in the running batch too."""
        self.heads = heads
        self._stack.enter_context(heads.installed(self._room.bytes))

    def applied(self, savings: Savings | None) -> AbstractContextManager[None]:
        """Surrounds an attempt with the savings of its plan."""
        return self.activations.applied(savings) if savings else nullcontext()

    def adds(self, level: Saving) -> bool:
        """Whether the user's arguments and the device let a level do more than the one before it."""
        return self.activations.can_offload if level is Saving.OFFLOAD else self.activations.can_checkpoint

    def offers(self, level: Saving) -> bool:
        """Whether a level can do anything at all."""
        return any(self.adds(lower) for lower in (Saving.CHECKPOINT, Saving.OFFLOAD) if lower <= level)

    def fewest(
        self, key: str, level: Saving, samples: Samples, probe: Probe, room: float, gradients: int = 0
    ) -> Savings | Rejection:
        """The cheapest savings under which all of some samples fit at once.

        Args:
            key: Names the kind of run.
            level: How far to go.
            samples: The samples.
            probe: Measures them.
            room: The room for activations.
            gradients: The bytes of gradients that the probe counts too, and that have room of their own.
        """
        planner = self._planner(key, level)
        shares = self._reserve_shares.setdefault(planner, list(_RESERVE_SHARES))
        while True:
            reserve = shares[0] * self._room.budget.forgone
            found = planner.plan(samples.shape, samples.count, room + gradients - reserve, probe)
            if not isinstance(found, Shortfall):
                return found
            if not reserve:
                break
            del shares[0]
        if room <= 0:
            return Rejection(Cause.TOO_LARGE, "the budget leaves nothing for activations")
        where = f", the largest part in `{found.largest}`" if found.largest else ""
        needed = readable(found.needed - gradients)
        return Rejection(Cause.TOO_LARGE, f"activations would still need at least {needed}{where}")

    def floor(self, measure: Callable[[AbstractContextManager[None]], Meter]) -> list[int]:
        """The memory of a run that saves nothing for backward, below which no savings can go."""
        return measure(Recorder(self.activations.module, self.activations.device).recording()).trace

    def most(self, step: Step, level: Saving) -> Savings:
        """Every block checkpointed, and at the last level everything offloaded."""
        forced = self.activations.forced
        blocks = all_blocks(step.module) if self.activations.can_checkpoint else forced.blocks
        if not (forced.offloads or (level is Saving.OFFLOAD and self.activations.can_offload)):
            return Savings(blocks)
        return Savings(blocks, offload_all=True, in_flight=int(_IN_FLIGHT_SHARE * max(self._room.measured(step), 0)))

    def update(self, key: str, level: Saving, failure: Rejection | None) -> None:
        """Learn how the savings from `fewest` fared."""
        if failure is None:
            self._planner(key, level).passed()
        elif failure.cause is Cause.OUT_OF_MEMORY:
            self._planner(key, level).failed()

    def forget(self) -> None:
        """Measure anew."""
        self._planners.clear()
        self._reserve_shares.clear()

    def _planner(self, key: str, level: Saving) -> Planner:
        offload = level is Saving.OFFLOAD and self.activations.can_offload
        if (key, offload) not in self._planners:
            self._planners[key, offload] = Planner(self.activations, offload)
        return self._planners[key, offload]
