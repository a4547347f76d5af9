"""The way back to the start of a batch."""

from contextlib import AbstractContextManager, nullcontext

from slicewise.state.optimizers import OptimizerStates
from slicewise.state.randomness import RandomState
from slicewise.state.snapshot import Snapshot
from slicewise.step.step import Step


class Rollback:
    """The module, the random generators and perhaps the batch, as they were before the first attempt.

    Args:
        step: The step.
        retries: Whether there can be a second attempt. If not, the module and the batch go unsaved where they may.

    Attributes:
        snapshot: The module.
        lost: The tensors whose edits could not be undone.
    """

    def __init__(self, step: Step, retries: bool = True) -> None:
        read = retries or step.gradients.backward_hooks  # for those, the snapshot shows a graph left on the module
        self.snapshot = step.snapshot(may_lose=True) if read else Snapshot(None)
        self._retries = retries
        self.lost: list[str] = []
        self._step, self._generators = step, RandomState(step.device)
        self._batch: Snapshot | None = None
        self._optimizers = OptimizerStates(manual.optimizers if (manual := step.optimization.manual) else ())

    def attempt(self) -> AbstractContextManager[None]:
        """Surrounds an attempt at the batch."""
        return self._optimizers.watched() if self._retries else nullcontext()

    def save_batch(self, copy: bool) -> None:
        """Save the batch too, before the step gets the original. Slices are copies, and need no such care."""
        if self._retries and not self._step.transfer.streams:
            self._batch = self._batch or Snapshot(None, self._step.batch, copy, strict=True)

    def batch_edited(self) -> bool:
        """Whether the step has edited the batch that was saved."""
        return self._batch is not None and bool(self._batch.changed())

    def restore(self) -> None:
        """Drop this batch's gradients, and go back."""
        if self._step.optimization.manual:
            self._step.optimization.manual.undo()
        else:
            self._step.gradients.discard()
        self.lost += self.snapshot.restore() + (self._batch.restore() if self._batch else [])
        self.snapshot.remove_new_hooks()
        self._batch = None
        self._generators.restore()
        self._optimizers.restore()
