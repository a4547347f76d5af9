"""The memory that a batch's activations may take."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from torch import Tensor, nn

from slicewise.batch import tree
from slicewise.memory import device as devices
from slicewise.memory.budget import Budget
from slicewise.memory.holdings import Holdings, size_of
from slicewise.memory.meter import Meter, active_meters
from slicewise.state.compare import HALF_TYPES
from slicewise.state.tensors import edits_seen
from slicewise.step.step import Step

_RECOUNT = 64  # attempts between counts of the weights and the optimizer state, while nothing is seen to change
_SMALL = 256  # the optimizer is not measured if the budget holds this many sets of gradients


class Room:
    """What the budget leaves of one loader's batches, beside weights, gradients, optimizer state and the batch.

    Attributes:
        device: The device.
        cap: The user's cap in bytes, if there is one.
        is_strict: Going over must be foreseen: no allocator enforces a cap, and Linux kills rather than raises.
        bytes: The room that plans aim at, or None while sizes are not measured.
        limit: All that an attempt may hold beside weights, optimizer state and the batch, with no margin.
        gradients: The bytes of that which the gradients of earlier batches take when it begins.
        held: What takes the rest of the budget, as of the last measurement.
    """

    def __init__(self, budget: Budget) -> None:
        self.device, self.cap = budget.device, budget.cap
        self.is_strict = self.cap is not None or self.device.type == "cpu"
        self.bytes: float | None = None
        self.held: Holdings | None = None
        self.limit, self.gradients = math.inf, 0
        self._budget, self._updates = budget, 0
        self._counted: object = None  # what was trained at the last count
        self._most_trained, self._overruns = 0, budget.overruns
        self._wide_sums, self._reserved = 0, False

    @property
    def total(self) -> float:
        """The whole budget."""
        return self._budget.total

    def has_overrun(self) -> bool:
        """Whether a batch has been seen to pass the cap since the last call, so that measurements are wrong."""
        earlier, self._overruns = self._overruns, self._budget.overruns
        return earlier < self._overruns

    def for_tensors(self, as_stock: bool) -> float:
        """The `limit`, less what is left to a CPU's libraries. A batch that may fit as it is leaves them the least."""
        return self.limit - (self._budget.for_new_kernels if as_stock else self._budget.reserve)

    @property
    def tolerance(self) -> float:
        """By how much an attempt may pass the room that its plan has aimed at."""
        return self._budget.margin

    def update(self, step: Step, measure: bool) -> bool:
        """Find the room for the next attempt. True if more layers train than ever before."""
        self.bytes, self._reserved = None, False
        if self.cap or step.device.type != "cpu":
            step.gradients.free_stale()
        if not measure:
            return False
        if self.held is None:
            self._budget.prepare(step.module, step.learns)
        updates = step.optimization.updates
        states = [len(optimizer.state) for optimizer in step.optimization.optimizers], updates and len(updates.away)
        trained = [leaf.requires_grad for leaf in step.gradients.leaves], states, edits_seen()
        if self.held is None or trained != self._counted or self._updates % _RECOUNT == 0:
            self.held, self._counted = self._count(step), trained
        held = self.held = holdings(step, self.held)
        self._updates += 1
        spare = size_of(step.gradients.stale, step.device)
        self.bytes = self._budget.room(held, spare) - (held.gradient_set if step.learns else 0) - held.copies
        self.limit, self.gradients = self._budget.left + held.gradients, held.gradients + spare
        if updates and self.limit < (held.gradient_set if step.trains else 0) and updates.make_room(self.bytes):
            return self.update(step, measure)  # no batch at all could have run beside that state
        if self.bytes < 4 * spare:
            step.gradients.free_stale()
        # Parameters only: an input that the step makes differentiable is a new leaf in each call.
        weights = sum(leaf.requires_grad for leaf in step.gradients.leaves if isinstance(leaf, nn.Parameter))
        earlier, self._most_trained = self._most_trained, max(self._most_trained, weights)
        return 0 < earlier < self._most_trained

    def recount(self) -> None:
        """Count anew what is held."""
        self.held = None

    def refresh(self) -> None:
        """Memory has run short. Look at the system again before the next attempt."""
        self._budget.refresh()

    def give_up_reserve(self) -> bool:
        """Leave less room for a CPU's libraries. False if none was left for them."""
        return self._budget.give_up_reserve()

    def offload_state(self, step: Step) -> bool:
        """Give the batch room that optimizer state takes. False if none of that can move."""
        updates = step.optimization.updates
        return updates is not None and updates.make_room(self.measured(step))

    def note_new_shapes(self, is_compiled: bool) -> None:
        """The running batch gives the kernels shapes that they may not have met."""
        self._budget.is_tuning |= is_compiled or devices.may_autotune(self.device)

    def _count(self, step: Step) -> Holdings:
        held, updates = holdings(step), step.optimization.updates
        halves = (leaf for leaf in step.gradients.leaves if leaf.requires_grad and leaf.dtype in HALF_TYPES)
        self._wide_sums = size_of(halves, step.device) if step.learns else 0
        is_small = _SMALL * held.gradient_set < (self.cap or devices.capacity(step.device))
        if updates is None or (is_small and not updates.away):
            return held
        return replace(held, optimizer_to_come=updates.needs.state_to_come(step.optimization.optimizers, updates.away))

    def reserve_for_sums(self) -> bool:
        """The batch needs slices, whose half-precision gradients are summed in float32. True if that takes room."""
        if self.bytes is None or self._reserved or not self._wide_sums:
            return False
        self.bytes, self._reserved = self.bytes - self._wide_sums, True
        return True

    def measured(self, step: Step) -> float:
        """The room, also for a batch that had no reason to measure it so far."""
        if self.bytes is None:
            self.update(step, measure=True)
        assert self.bytes is not None
        return self.bytes

    def before_gradients(self, step: Step) -> int:
        """What a batch may use on top of the room, until its first backward pass has made the gradients."""
        return self.held.gradient_set if self.held and step.learns else 0

    def shared_with_gradients(self, step: Step) -> int:
        """The same, if a measurement of one backward pass shows when the gradients come. That of shards does not."""
        return self.before_gradients(step) if not step.sharded else 0

    def limiting(self, step: Step) -> AbstractContextManager[object]:
        """Surrounds a trial that must not take more than there is, where running out would not stop it."""
        if not self.is_strict:
            return nullcontext()
        room = Room(self._budget).measured(step) if self.bytes is None else self.bytes  # this room stays unmeasured
        return Meter(step.device, min([room, *(meter.limit - meter.level for meter in active_meters())]), guards=True)


def holdings(step: Step, earlier: Holdings | None = None) -> Holdings:
    """What is on the device apart from activations. What seldom changes is taken from an `earlier` count."""
    batch = None if step.transfer.streams else step.batch
    if earlier is None:
        return step.holdings(batch)
    waiting: Sequence[Tensor | None] = step.gradients.earlier
    if not step.learns:
        groups = (group for optimizer in step.optimization.optimizers for group in optimizer.param_groups)
        waiting = [parameter.grad for group in groups for parameter in group["params"]]
    present = size_of((gradient for gradient in waiting if gradient is not None), step.device)
    return replace(earlier, gradients=present, batch=size_of(tree.tensors(batch, objects=True), step.device))
