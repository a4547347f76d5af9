"""One call of a submodule, run slice by slice."""

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from slicewise.batch import tree
from slicewise.batch.cuts import SliceConstraints, balanced
from slicewise.batch.join import Joiner, is_number
from slicewise.batch.samples import Samples
from slicewise.errors import SlicingError
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.layers.recompute.opaque import differ_inside
from slicewise.layers.recompute.replay import ReachesOutside, Replay, Trace, Work
from slicewise.layers.recompute.rows import Arguments, find_rows, laid_out, split
from slicewise.layers.recompute.verdict import HIDES, HOOKS, REDUCES, Verdict, fails_on_part, shared_outputs
from slicewise.loss import graph
from slicewise.loss.compare import close
from slicewise.memory.oom import is_out_of_memory
from slicewise.state.bounds import Trust, inputs_checked
from slicewise.state.hooks import ForwardHooks, remove_module_hooks
from slicewise.state.snapshot import Snapshot

_BRANCHES = "does not do the same for every slice"
_MOST_CLEARED = 12  # with more graphs than this, a submodule has a loop whose length depends on its input


@dataclass(eq=False)
class Unforeseen(Exception):
    """The slices did something that the check had not seen, so it must run again. The call is undone.

    Attributes:
        traits: What to accept from now on, if the check passes.
        suspects: Two slices whose graphs differ.
        stateful: The submodule wrote to its state.
        graphs: Those of the suspects, if they have the same operations.
    """

    traits: frozenset[Hashable] = frozenset()
    suspects: tuple[range, range] | None = None
    stateful: bool = False
    graphs: frozenset[Hashable] = frozenset()


class SlicesDisagree(Exception):
    """The slices show what the check of a few rows did not. The message is the objection, and the call is undone."""


@dataclass
class SlicedCall:
    """A submodule, with the rows of its arguments.

    Attributes:
        module: The submodule.
        call: Calls it unsliced.
        rows: Its arguments.
        axis: Where its first tensor has the rows.
        verdict: What its check found.
        limit: The most rows in a slice.
        constraints: What no cut of the rows may break.
        per_sample: Rows for each sample, if that is a whole number.
        norms: The batch norm layers of the whole model.
        device: Where it runs.
        may_shrink: Told when a replay runs out of memory; says whether to try smaller slices on the spot.
        refuse: Told why no replay can serve a backward pass.
        guarded: Whether another check can be asked for. In a replay that is cut finer, it is too late.
    """

    module: nn.Module
    call: Callable[..., Any]
    rows: Samples
    axis: int
    verdict: Verdict
    limit: int
    constraints: SliceConstraints
    per_sample: int | None
    norms: BatchNorms
    device: torch.device
    may_shrink: Callable[[], bool]
    refuse: Callable[[str], object]
    guarded: bool = True

    def run(self, keep_last: bool) -> tuple[Any, Replay]:
        """The joined output, and what will replay it. State changes once, as in a single call."""
        self.slices = balanced(self.rows.count, self.limit, self.constraints, self.rows.load)
        self._before, self._hooks = Snapshot(self.module), graph.hooks_registered()
        self._forward_hooks = ForwardHooks(self.module)
        self._replay_limit, self._rewinds = max(map(len, self.slices)), False
        try:
            return self._forward(keep_last, closure=False)
        except ReachesOutside:  # such as a weight that the step computed before the call
            self.undo()
        try:
            return self._forward(keep_last, closure=True)
        except ReachesOutside:
            self.undo()
            raise SlicesDisagree("uses a graph that was made before the call, or on another thread") from None

    def undo(self) -> None:
        """After a failure, restore the state that the call found."""
        self._before.restore()
        remove_module_hooks(self.module, self._hooks)

    def _forward(self, keep_last: bool, closure: bool) -> tuple[Any, Replay]:
        # A checkpoint inside the submodule runs its batch norm again in backward, and moves the statistics again.
        differentiating = partial(self._scope, self.norms.slice)
        work = Work(self._first, self._again, closure, self._trainable, self._shrink, self._replaying, differentiating)
        work.refuse = self.refuse
        if self.guarded and not self.verdict.repeats:  # once for each check, since it is a host-device sync
            work.repeated = partial(setattr, self.verdict, "repeats", True)
        replay = Replay(work, split(self.rows, self.slices), self.device)
        with self.norms.pooled():
            outputs = replay.forward(keep_last and not self.verdict.stateful)
            try:
                self._compare(outputs, replay.traces)
                if self.guarded:
                    self._compare_with_check(replay.traces, hooked=graph.hooks_registered() != self._hooks)
            except (SlicesDisagree, Unforeseen):
                self.undo()
                raise
        if len(outputs) == 1:
            return outputs[0], replay
        return Joiner([len(piece) for piece in self.slices], self.verdict.axes).join(outputs), replay

    def _compare(self, outputs: list[Any], traces: list[Trace]) -> None:
        """Require that all slices use the same tensors, and give the same value in each output that has no rows."""
        if _branched(traces):
            raise SlicesDisagree(_BRANCHES)
        if not self.verdict.checked and any(map(is_number, tree.tensors(outputs[0], True))):
            raise SlicesDisagree(REDUCES)
        if not self.verdict.checked and differ_inside(outputs[0], outputs[-1]):
            raise SlicesDisagree(HIDES)
        if self.verdict.axes and len(outputs) > 1:
            first = shared_outputs(outputs[0], self.verdict.axes)
            others = (shared_outputs(output, self.verdict.axes) for output in outputs[1:])
            if any(getattr(leaf, "requires_grad", False) for leaf in first.values()):  # unfrozen since the check
                raise SlicesDisagree(REDUCES)
            if first and not all(close(first, other, 0) for other in others):
                raise SlicesDisagree(REDUCES)

    def _compare_with_check(self, traces: list[Trace], hooked: bool) -> None:
        """Ask for another check if there are new hooks or autograd functions, or slices whose graphs differ.

        Views and kernels come and go with the shape of a slice, and loops with its content. But a branch that a rare
        sample triggers looks no different, so the rows of two such slices are checked together.
        """
        cleared = self.verdict.cleared
        traits: set[Hashable] = {function for trace in traces for function in trace.survey.functions}
        if hooked and traces:
            traits.add(HOOKS)
        if traits - cleared:
            raise Unforeseen(frozenset(traits))

        arithmetic = [trace.survey.operations for trace in traces]
        if pair := _differing(arithmetic, self.verdict.arithmetic):
            if arithmetic[pair[0]] in cleared:  # the check ran, and its rows never took this branch
                raise SlicesDisagree(_BRANCHES)
            raise Unforeseen(frozenset({arithmetic[pair[0]]}), (self.slices[pair[0]], self.slices[pair[1]]))

        graphs = [trace.survey.fingerprint for trace in traces]
        if len(self.verdict.graphs) < _MOST_CLEARED and (pair := _differing(graphs, self.verdict.graphs)):
            suspects = self.slices[pair[0]], self.slices[pair[1]]
            raise Unforeseen(suspects=suspects, graphs=frozenset(graphs[at] for at in pair))

    def _scope(self, enter: Callable[[int | None], AbstractContextManager[Any]], index: int) -> Any:
        return enter(self.per_sample and len(self.slices[index]) // self.per_sample)

    def _first(self, index: int, arguments: Arguments) -> Any:
        if index and self.verdict.stateful:
            self._before.restore()
        args, kwargs = laid_out(self.rows, arguments)
        try:
            with self._scope(self.norms.slice, index), inputs_checked(self.device, Trust(len(self.slices[index]), ())):
                output = self.call(*args, **kwargs)
        except Exception as error:  # a fault that is not the slice's shows again in the whole call
            if isinstance(error, SlicingError) or is_out_of_memory(error):
                raise
            self.undo()
            raise SlicesDisagree(fails_on_part(error)) from None
        last = index == len(self.slices) - 1  # values are compared once, since that is a host-device sync
        if (last or not index) and not self.verdict.stateful and self._before.changed(values=last):
            self.undo()
            raise Unforeseen(stateful=True)
        return output

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        """A replay must find the state of the forward pass, though the step may have changed modes since."""
        self._rewinds = self.verdict.stateful or bool(self._before.changed(values=False))
        present = Snapshot(self.module) if self._rewinds else None
        with self.norms.pooled(), self._forward_hooks.in_force():
            try:
                yield
            finally:
                if present is not None:
                    present.restore()

    def _again(self, index: int, arguments: Arguments) -> Any:
        if self._rewinds:
            self._before.restore()
        args, kwargs = arguments = laid_out(self.rows, arguments)
        rows = find_rows(arguments, self.axis) if len(self.slices[index]) > self._replay_limit else None
        with self._scope(self.norms.silent, index):
            if rows is None:
                return self.call(*args, **kwargs)
            return replace(self, rows=rows, limit=self._replay_limit, guarded=False).run(keep_last=False)[0]

    def _shrink(self) -> bool:
        regroups = self.constraints.least > 1 and self.constraints.unit == 1  # batch norm would see other statistics
        if not self.may_shrink() or regroups or self._replay_limit <= self.constraints.smallest:
            return False
        self._replay_limit = max(self._replay_limit // 2, self.constraints.smallest)
        return True

    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]


def _branched(traces: list[Trace]) -> bool:
    """Whether slices differ in the tensors that they use, or in the width of a mean."""
    used = set()
    widths: dict[Hashable, set[int]] = {}
    for trace in traces:
        parameters = {id(leaf) for leaf in trace.survey.leaves if isinstance(leaf, nn.Parameter)}
        used.add(frozenset(parameters | trace.closed_over))
        if widths.setdefault(trace.shapes, trace.survey.widths) != trace.survey.widths:
            return True
    return len(used) > 1


def _differing(values: Sequence[Hashable], known: Container[Hashable]) -> tuple[int, int] | None:
    """The position of a value that is not known, and that of a different one."""
    new = next((at for at, value in enumerate(values) if value not in known), None)
    if new is None:
        return None
    other = next((at for at, value in enumerate(values) if value != values[new]), None)
    return None if other is None else (new, other)
