"""The memory that a batch's activations may take."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from torch import Tensor

from slicewise.batch import tree
from slicewise.memory import device as devices
from slicewise.memory.budget import Budget
from slicewise.memory.holdings import Holdings, size_of
from slicewise.memory.meter import Meter
from slicewise.memory.optimizers import OptimizerNeeds
from slicewise.state.compare import HALF_TYPES
from slicewise.state.tensors import edits_seen
from slicewise.step.step import Step

_RECOUNT = 64  # attempts between counts of the weights and the optimizer state, while nothing is seen to change
_SMALL = 256  # the optimizer is not measured if the budget holds this many sets of gradients


class Room:
    """What the budget leaves beside weights, gradients, optimizer state and the batch.

    Attributes:
        budget: The budget.
        bytes: The room, or None while sizes are not measured.
        limit: All that an attempt may hold beside weights, optimizer state and the batch, with no margin.
        gradients: The bytes of that which the gradients of earlier batches take when it begins.
        held: What takes the rest of the budget, as of the last measurement.
        insists: No route was predicted to fit, so this batch tries its smallest slices all the same.
    """

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.bytes: float | None = None
        self.held: Holdings | None = None
        self.limit, self.gradients = math.inf, 0
        self.insists = False
        self._updates = 0
        self._optimizers = OptimizerNeeds(budget.device)
        self._counted: object = None  # what was trained at the last count
        self._wide_sums, self._reserved = 0, False

    def update(self, step: Step, measure: bool) -> None:
        """Find the room for the next attempt."""
        self.bytes, self._reserved = None, False
        if self.budget.cap or step.device.type != "cpu":
            step.gradients.free_stale()
        if not measure:
            return
        if self.held is None:
            self.budget.prepare(step.module, step.learns)
        states = [len(optimizer.state) for optimizer in step.optimization.optimizers]
        trained = [leaf.requires_grad for leaf in step.gradients.leaves], states, edits_seen()
        if self.held is None or trained != self._counted or self._updates % _RECOUNT == 0:
            self.held, self._counted = self._count(step), trained
        held = self.held = holdings(step, self.held)
        self._updates += 1
        spare = size_of(step.gradients.stale, step.device)
        self.bytes = self.budget.room(held, spare) - (held.gradient_set if step.learns else 0) - held.copies
        self.limit, self.gradients = self.budget.left + held.gradients, held.gradients + spare
        if self.bytes < 4 * spare:
            step.gradients.free_stale()

    def _count(self, step: Step) -> Holdings:
        held, optimizers = holdings(step), step.optimization.optimizers
        halves = (leaf for leaf in step.gradients.leaves if leaf.requires_grad and leaf.dtype in HALF_TYPES)
        self._wide_sums = size_of(halves, step.device) if step.learns else 0
        if not step.trains or _SMALL * held.gradient_set < (self.budget.cap or devices.capacity(step.device)):
            return held
        held = replace(held, optimizer_to_come=self._optimizers.state_to_come(optimizers))
        if self.budget.cap:
            fixed = held.weights + held.gradient_set + held.optimizer + held.optimizer_to_come + held.batch
            self.budget.update = fixed + self._optimizers.update_peak(optimizers)
        return held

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
        return self.before_gradients(step) if step.recomputes else 0

    def limiting(self, step: Step) -> AbstractContextManager[object]:
        """Surrounds a trial that must not take more than there is, where running out would not stop it."""
        if not self.budget.strict:
            return nullcontext()
        limit = Room(self.budget).measured(step) if self.bytes is None else self.bytes  # this room stays unmeasured
        return Meter(step.device, limit, guards=True)

    def stretch(self) -> bool:
        """When no route fits, give up a safety margin. False if none is left; the user's cap is never passed."""
        if self.budget.give_up_reserve():
            return True
        if self.insists or self.bytes is None or self.budget.total == self.budget.cap:
            return False
        self.insists = True
        return True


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
