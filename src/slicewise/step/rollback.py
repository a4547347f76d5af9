"""The way back to the start of a batch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from slicewise.errors import DoesNotFit
from slicewise.state.optimizers import OptimizerStates
from slicewise.state.randomness import RandomState
from slicewise.state.snapshot import Snapshot
from slicewise.state.writes import WriteWatcher
from slicewise.step.step import Step


class Rollback:
    """The module, the random generators and perhaps the batch, as they were before an attempt.

    Args:
        step: The step.
        retries: Whether there can be a second attempt. If not, the module and the batch go unsaved.

    Attributes:
        snapshot: The module.
    """

    def __init__(self, step: Step, retries: bool = True) -> None:
        self.snapshot = step.snapshot(may_lose=True) if retries else Snapshot(None)
        self._step, self._retries, self._generators = step, retries, RandomState(step.device)
        self._batch: Snapshot | None = None
        self._optimizers = OptimizerStates(manual.optimizers if (manual := step.optimization.manual) else ())
        self._lazy = self.snapshot.lazy()
        self._watcher: WriteWatcher | None = None
        self._watching = ExitStack()

    @contextmanager
    def attempt(self, watch: bool, observe: bool) -> Iterator[None]:
        """Surrounds an attempt. With `watch`, whatever it writes to is copied first, until `stop_watching`.

        That takes a dispatch mode, as does saving the rows of a huge tensor. There is none unless it may `observe`.
        """
        if not self._retries:
            yield
            return
        with self._optimizers.watched(), self._watching:
            if observe and (watch or self.snapshot.has_row_edits):
                self._watcher = self._watching.enter_context(WriteWatcher(self.snapshot.watcher()))
            yield

    def stop_watching(self) -> None:
        """Backward begins. It writes to no state, and under a dispatch mode it needs more time and memory."""
        self._watching.close()

    def save_batch(self, copy: bool) -> None:
        """Save the batch too, before the step gets the original. Slices are copies, and need no such care."""
        if self._retries and not self._step.transfer.streams and self._batch is None:
            self._batch = Snapshot(None, self._step.batch, copy, strict=True)
            if self._watcher is not None:
                self._watcher.observers.append(self._batch.watcher())

    def learn(self) -> bool:
        """The attempt has passed. Later ones will save what it edited. Returns whether it edited the batch."""
        self.snapshot.learn()
        return self._batch is not None and bool(self._batch.changed(values=False))

    def restore(self) -> None:
        """Drop the gradients of the attempt, and go back.

        Raises:
            DoesNotFit: The attempt changed something that was not saved.
        """
        if self._step.optimization.manual:
            self._step.optimization.manual.undo()
        else:
            self._step.gradients.discard()
        lost = self.snapshot.restore() + (self._batch.restore() if self._batch else [])
        self.snapshot.remove_new_hooks()
        self._batch = None
        # A lazy layer keeps the weights that it has drawn, and those after it must not get the same draws.
        if all(map(nn.parameter.is_lazy, self._lazy)):
            self._generators.restore()
        self._optimizers.restore()
        if lost:
            raise DoesNotFit(
                f"The batch must be run again, but its first run has edited `{lost[0]}` in place. No earlier batch did "
                "that, so there is no copy to go back to. Edit a clone, move the edit to `on_train_batch_end`, or "
                "leave more room with `MicroBatch(memory=...)`."
            )
