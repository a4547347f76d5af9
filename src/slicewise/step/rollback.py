"""The way back to the start of a batch."""

from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from slicewise.batch import tree
from slicewise.errors import DoesNotFit
from slicewise.state import graph
from slicewise.state.gradients import take
from slicewise.state.hooks import Hook, remove_gradient_hooks
from slicewise.state.optimizers import OptimizerStates
from slicewise.state.randomness import RandomState
from slicewise.state.redo import Redo
from slicewise.state.snapshot import Snapshot
from slicewise.state.writes import WriteWatcher
from slicewise.step.step import Step


class Rollback:
    """The module, the random generators and perhaps the batch, as they were before an attempt.

    Args:
        step: The step.
        retries: Whether there can be a second attempt. If not, the module and the batch go unsaved.
        routine: The batch is expected to fit, so little is saved but what has been seen to change.

    Attributes:
        snapshot: The module.
    """

    def __init__(self, step: Step, retries: bool = True, routine: bool = False) -> None:
        self.snapshot = step.snapshot(routine) if retries else Snapshot(None)
        self._step, self._retries, self._generators = step, retries, RandomState(step.device)
        self._batch: Snapshot | _PlainBatch | None = None
        self._optimizers = OptimizerStates(manual.optimizers if (manual := step.optimization.manual) else ())
        self._hooks = graph.hooks_registered()
        self._without_gradients = [leaf for leaf in step.gradients.untrained if leaf.grad is None]
        self._lazy = self.snapshot.lazy()
        self._watcher: WriteWatcher | None = None
        self._watching = ExitStack()

    def begin(self, attempt: ExitStack, watch: bool = False) -> None:
        """An attempt begins. With `watch`, a dispatch mode copies whatever it writes to, until `stop_watching`."""
        if not self._retries:
            return
        attempt.enter_context(self._optimizers.watched())
        if watch:
            step = self._step  # `self` would make a cycle, which keeps the batch
            watcher = WriteWatcher(self.snapshot.watcher(), is_too_late=lambda: step.irreversible)
            self._watcher = attempt.enter_context(self._watching).enter_context(watcher)

    def stop_watching(self) -> None:
        """Backward begins. It writes to no state, and under a dispatch mode it needs more time and memory."""
        self._watching.close()

    def save_batch(self, copy: bool) -> None:
        """Save the batch too, before the step gets the original. Slices are copies, and need no such care."""
        if self._retries and not self._step.transfer.streams and self._batch is None:
            self._batch = Snapshot(None, self._step.batch, copy, strict=True)
            if self._watcher is not None:
                self._watcher.observers.append(self._batch.watcher())

    def save_plain_batch(self, copy: bool) -> None:
        """The same, in less time, for a batch of nothing but containers, tensors, numbers and strings."""
        self._batch = _PlainBatch(self._step, copy)

    def learn(self, values: bool) -> bool:
        """The attempt has passed. Later ones will save what it edited. Returns whether it edited the batch."""
        if not self._step.irreversible:  # or else the step's own update would have every weight copied
            self.snapshot.learn(values)
        return isinstance(self._batch, Snapshot) and bool(self._batch.changed(values))

    def restore(self, redo: Redo | None = None) -> None:
        """Drop the gradients of the attempt, and go back.

        Hooks that have run after the step will not run again. The state that they have left is stock Lightning's, so
        a `redo` keeps it, to be put back when the next attempt's step has returned.

        Raises:
            DoesNotFit: The attempt may have changed something that was not saved.
        """
        if self._step.optimization.manual:
            self._step.optimization.manual.undo()
        else:
            self._step.gradients.discard()
        if redo is not None:
            redo.steps.append(RandomState(self._step.device).restore)
        lost = self.snapshot.restore(redo) + (self._batch.restore() if self._batch else [])
        self._batch = None
        lost += self._step.gradients.edits.undo(self._step.gradients.final)
        take(self._without_gradients)
        hooks = _remove_hooks(self._step, self._hooks)
        if redo is not None and hooks:  # the handles that the module gets back are these hooks'
            redo.steps.append(partial(_replace_hooks, self._step, graph.hooks_registered(), hooks))
        # A lazy layer keeps the weights that it has drawn, and those after it must not get the same draws.
        if all(map(nn.parameter.is_lazy, self._lazy)):
            self._generators.restore()
        self._optimizers.restore()
        _refuse_if(lost)

    def restore_module(self) -> None:
        """Put just the module back, between two parts of the batch."""
        _refuse_if(self.snapshot.restore())


def _remove_hooks(step: Step, since: int) -> list[Hook]:
    """Those that the step has put on weights. Those of callbacks stay, since they will not run again."""
    leaves = [*step.gradients.leaves, *step.gradients.untrained]
    return remove_gradient_hooks(leaves, range(since, step.hooks_registered))


def _replace_hooks(step: Step, since: int, hooks: list[Hook]) -> None:
    _remove_hooks(step, since)
    for table, key, hook in hooks:
        table[key] = hook


def _refuse_if(lost: list[str]) -> None:
    if lost:
        raise DoesNotFit(
            f"The batch must be run again, but `{lost[0]}` has changed. That was not expected, so it was not "
            "saved, and the batch could change it twice. Resume from a checkpoint with `MicroBatch(memory=...)` set "
            "below what the device has, or make that change between epochs."
        )


class _PlainBatch:
    """A copy of a batch's containers, and perhaps of its tensors, which the next attempt gets in its place."""

    def __init__(self, step: Step, copy: bool) -> None:
        self._step, self._copy = step, copy
        self._shared: list[tuple[Tensor, int]] = []
        self._saved = tree.map_tensors(step.batch, self._save)

    def _save(self, tensor: Tensor) -> Tensor:
        if tensor.is_inference() or (self._copy and not tensor.requires_grad):  # the former has no version counter
            return tensor.clone()
        self._shared.append((tensor, tensor._version))
        return tensor

    def restore(self) -> list[str]:
        self._step.batch = self._saved
        return ["batch"] if any(tensor._version != version for tensor, version in self._shared) else []
