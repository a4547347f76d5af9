"""The calls of the step for a batch in slices."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.samples import Samples
from slicewise.batch.tree import Path
from slicewise.memory.failures import users_code
from slicewise.memory.repeats import Repeats
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.run import Extent
from slicewise.proof.trace import Trace
from slicewise.rejection import Cause
from slicewise.replay.recorded import calls_discarded
from slicewise.routes.passes import Part, Sweep
from slicewise.step.cut import Cut
from slicewise.step.result import StepResult
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step


class SliceParts:
    """One call for each slice. Slices are copies, so what the step does to them is done to the batch in the end."""

    def __init__(self, step: Step, cut: Cut) -> None:
        self.constraints, self.joiner = cut.constraints, cut.joiner()
        self.extents: Sequence[Extent] = [Extent(len(indices), cut.length(indices)) for indices in cut.slices]
        self._step, self._cut = step, cut
        self._hands_back = step.trains and cut.padding is None and not step.transfer.streams
        self._edited: dict[Path, list[Tensor]] = defaultdict(list)
        self._gradients: dict[Path, list[Tensor]] = defaultdict(list)

    def run(self, sweep: Sweep) -> None:
        """Run forward and backward on each slice."""
        cut = self._cut
        self._edited.clear()
        self._gradients.clear()
        repeats = Repeats(len(cut.slices))
        with sweep.feed([partial(cut.part, at) for at in range(len(cut.slices))]) as next_part:
            for index in range(len(cut.slices)):
                self._one(sweep, next_part, index, repeats)
                sweep.proof.certify()

    def hand_back(self, start: Rollback, factor: float) -> None:
        """Give the batch the step's edits, and the gradients that it asked for."""
        samples = self._cut.samples
        if self._edited:
            start.save_batch(copy=True)
        for found, is_edit in ((self._edited, True), (self._gradients, False)):
            for column in samples.columns if found else ():
                if len(parts := found.get(column.path, ())) == len(self.extents):
                    joined = torch.cat(parts, column.axis)
                    if is_edit:
                        column.value.detach().copy_(joined)
                    else:
                        column.value.requires_grad_().grad = joined.mul_(factor)

    def _one(self, sweep: Sweep, next_part: Callable[[], Any], index: int, repeats: Repeats) -> None:
        samples, batch = self._cut.samples, next_part()
        own = {
            c.path: tree.at(batch, c.path) for c in samples.columns if isinstance(c.value, Tensor) and self._hands_back
        }
        versions = {path: tensor._version for path, tensor in own.items()}

        def call(trace: Trace, arrived: Any) -> StepResult:
            if any(tensor.requires_grad for tensor in own.values()):
                trace.object(Mixed("the batch has a graph that was made before the step"), Cause.UNREADABLE_LOSS)
            result = self._step.call_on_part(arrived)
            for path, tensor in own.items():
                if tensor._version != versions[path] and not isinstance(role := trace.role(tensor), Split):
                    trace.object(role if isinstance(role, Mixed) else Mixed("the step overwrites its batch"))
            return result

        with calls_discarded(), repeats.one(batch), self._step.norms.slice(self.extents[index].size):
            sweep.backward(sweep.forward(Part(batch, samples, call), partial(self._other, index)), index)
        for path, tensor in own.items():
            if tensor._version != versions[path] and tensor.shape[1:] == tree.at(samples.batch, path).shape[1:]:
                self._edited[path].append(tensor.detach())
            if tensor.is_leaf and tensor.grad is not None:
                self._gradients[path].append(tensor.grad)

    def _other(self, index: int, size: int) -> Part:
        """So many samples in the shape of a slice."""
        cut = self._cut
        with users_code():
            samples: Samples = cut.padding.take(cut.slices[index]) if cut.padding else cut.samples
            taken = samples.take(range(size) if size <= samples.count else [i % samples.count for i in range(size)])
        return Part(self._step.move(taken), cut.samples, lambda _, batch: self._step.call_on_part(batch))
