"""One call of a submodule, run slice by slice under the proof."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slicewise.batch import tree
from slicewise.batch.cuts import SliceConstraints, balanced
from slicewise.batch.join import Joiner
from slicewise.batch.samples import Samples
from slicewise.batch.tree import Path
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.layers.logits.deferred import DeferredLogits
from slicewise.layers.recompute.replay import ReachesOutside, Replay, Work
from slicewise.layers.recompute.rows import Arguments, find_rows, laid_out, split
from slicewise.layers.recompute.slicing import Slicing
from slicewise.memory.failures import users_code
from slicewise.proof.arguments import give
from slicewise.proof.proof import Again, Function, Proof, Prover, survive
from slicewise.proof.roles import Split
from slicewise.proof.run import Extent, Run
from slicewise.proof.trace import Trace
from slicewise.rejection import Cause, Rejected
from slicewise.state import graph
from slicewise.state.bounds import Trust, inputs_checked
from slicewise.state.collectives import Collectives, is_distributed
from slicewise.state.gradients import backward_into
from slicewise.state.hooks import ForwardHooks
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import trial


@dataclass
class SlicedCall:
    """A submodule, with the rows of its arguments.

    Attributes:
        module: The submodule.
        call: Calls it unsliced.
        rows: Its arguments.
        axis: Where its first tensor has the rows.
        prover: What is known of such calls.
        limit: The most rows in a slice.
        constraints: What no cut of the rows may break.
        per_sample: Rows for each sample, if that is a whole number.
        norms: The batch norm layers of the whole model.
        slicing: What the engine asks of this call of the step.
        refuse: Told why no replay can serve a backward pass.
    """

    module: nn.Module
    call: Callable[..., Any]
    rows: Samples
    axis: int
    prover: Prover
    limit: int
    constraints: SliceConstraints
    per_sample: int | None
    norms: BatchNorms
    slicing: Slicing
    refuse: Callable[[str], object]

    def run(self, keep_last: bool) -> tuple[Any, Replay]:
        """The joined output, and what will replay it. State changes once, as in a single call.

        Raises:
            Rejected: Slices would not give the output of the whole. The call is undone.
        """
        self.slices = balanced(self.rows.count, self.limit, self.constraints, self.rows.load)
        self._before, self._given = Snapshot(self.module), Snapshot(None, self.rows.batch, strict=True)
        self._forward_hooks, self._logged = ForwardHooks(self.module), len(self.slicing.logs)
        self._replay_limit, self._made = max(map(len, self.slices)), list[Any]()
        self._rewinds = self._stateful = self._closure = False
        extents = [Extent(len(piece)) for piece in self.slices]
        begin = partial(Proof, self.prover, self.slicing.device, extents, self.constraints, strict=True)
        try:
            return self.prover.prove(begin, partial(self._forward, keep_last), self.undo)
        except Rejected:
            self.undo()
            raise

    def undo(self) -> None:
        """After a failure, restore the state that the call found."""
        self._before.restore()
        self._before.remove_new_hooks()
        self._given.restore()
        del self.slicing.logs[self._logged :]
        self.slicing.is_typical = False

    def has_leaked(self) -> bool:
        """Whether a tensor of the first slice is still held, by a hook or a global."""
        return survive(self._made)

    def _forward(self, keep_last: bool, proof: Proof) -> tuple[Any, Replay]:
        self._proof = proof
        # A checkpoint inside the submodule runs its batch norm again in backward, and moves the statistics again.
        work = Work(self._first, self._again, self._closure, self._trainable, self._shrink, self._replaying)
        work.differentiating, work.before, work.refuse = self._differentiating, self._before_slice, self.refuse
        work.compares = True
        replay = Replay(work, split(self.rows, self.slices), self.slicing.device)
        try:
            with self.norms.pooled():
                outputs = replay.forward(keep_last and len(self.slices) > 1)
                proof.certify(force=len(outputs) == 1)
                proof.settle()
                if self.has_leaked():
                    raise Rejected(Cause.CHANGES_STATE, "a hook or a global keeps a tensor that it makes")
                return self._joined(proof, outputs), replay
        except ReachesOutside:  # such as a weight that the step computed before the call
            if self._closure:
                raise Rejected(Cause.UNREADABLE_LOSS, "it uses a graph that was made on another thread") from None
            self._closure = True
            raise Again from None
        finally:
            for run in proof.runs:
                run.without_tensors()

    def _joined(self, proof: Proof, outputs: list[Any]) -> Any:
        joiner, last = Joiner([len(piece) for piece in self.slices]), proof.runs[-1]
        for run, output in zip(proof.runs, outputs, strict=True):
            run.leaves.update((path, _at(output, path[1:])) for path in run.leaves if path[0] == "output")
        if len(outputs) == 1:
            return outputs[0]
        last.report = {"output": outputs[-1], "state": last.report["state"]}
        if not proof.is_constant("state"):
            raise Rejected(
                Cause.CHANGES_STATE, f"it changes `{next(iter(last.report['state']))}` by the number of rows"
            )
        return proof.joined("output", joiner)

    def _scope(self, enter: Callable[[int | None], AbstractContextManager[Any]], rows: int) -> Any:
        return enter(self.per_sample and rows // self.per_sample)

    def _before_slice(self, index: int) -> None:
        if index:
            self._proof.certify()
        if self._stateful:
            self._before.restore()
            self._before.remove_new_hooks()
        self._proof.generators.before(0)

    def _first(self, index: int, arguments: Arguments) -> Any:
        outputs, count = list[Any](), len(self.slices[index])
        function = partial(self._traced, arguments, outputs)
        with self._scope(self.norms.slice, count), inputs_checked(self.slicing.device, Trust(count, ())):
            run = self._proof.follow(function, self._probe, None if index else self._made)
        self._stateful |= run.has_written or bool(run.report["state"])
        self._check(run, outputs[0])
        run.without_graph()
        run.leaves.update({path: None for path, leaf in run.leaves.items() if isinstance(leaf, Tensor)})
        run.report = {"state": run.report["state"]}
        return outputs.pop()

    def _traced(self, arguments: Arguments, outputs: list[Any], trace: Trace) -> dict[str, Any]:
        with trace.pausing():
            args, kwargs = arguments = laid_out(self.rows, arguments)
        give(trace, arguments, self.rows, writable=False)
        trace.may_write = self._before.can_restore
        with users_code(), Collectives().watched(_refuse_collective) if is_distributed() else nullcontext():
            outputs.append(trace.call_of(self.module, self.call, *args, **kwargs))
        with trace.pausing():
            return {"output": outputs[-1], "state": self._before.changes()}

    def _check(self, run: Run, output: Any) -> None:
        """A call may give nothing but its rows."""
        if run.has_hooks:
            _try_backward(output)  # if memory runs out, smaller slices are the better answer
            raise Rejected(Cause.HOOK, "it registers a hook, which would see the gradient of one slice")
        for path, role in run.roles.items():
            if path[0] == "state":
                raise Rejected(Cause.CHANGES_STATE, f"it keeps `{path[1]}` from its input")
            if not isinstance(role, Split):
                raise Rejected(Cause.MIXES_SAMPLES, "it returns a sum over the samples, such as a loss")
        if any(isinstance(leaf, DeferredLogits) for leaf in run.leaves.values()):
            raise Rejected(Cause.OUTPUTS_DIFFER, "it returns deferred logits")
        if len(self.slicing.logs) != self._logged or self._before.appended():
            raise Rejected(Cause.CHANGES_STATE, "it logs, or appends to a list")
        if self._given.changed(values=False):
            raise Rejected(Cause.CHANGES_STATE, "it edits its arguments")

    @contextmanager
    def _probe(self, count: int) -> Iterator[Function]:
        self.slicing.is_typical, failed_inside = False, self.slicing.failed_inside
        try:
            with trial(Snapshot(self.module), self.slicing.device), self._scope(self.norms.silent, count):
                if self._stateful:
                    self._before.restore()
                    self._before.remove_new_hooks()
                with torch.no_grad():
                    part = self.rows.take([row % self.rows.count for row in range(count)])
                for column in self.rows.columns:
                    if getattr(column.value, "requires_grad", False):
                        tree.at(part, column.path).requires_grad_()
                yield partial(self._traced, part, [])
        finally:
            self._given.restore()
            self.slicing.failed_inside = failed_inside
            del self.slicing.logs[self._logged :]

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        """A replay must find the state of the forward pass, though the step may have changed modes since."""
        self._rewinds = self._stateful or bool(self._before.changed(values=False))
        present = Snapshot(self.module) if self._rewinds else None
        with self.norms.pooled(), self._forward_hooks.in_force():
            try:
                yield
            finally:
                if present is not None:
                    present.restore()

    @contextmanager
    def _differentiating(self, index: int) -> Iterator[None]:
        with self._scope(self.norms.slice, len(self.slices[index])), self._proof.runs[index].compiled_as_before():
            yield

    def _again(self, index: int, arguments: Arguments) -> Any:
        """Compiled code draws other random numbers, so a slice runs compiled just where it did at first."""
        if self._rewinds:
            self._before.restore()
        run, outputs = self._proof.runs[index], list[Any]()
        with self._scope(self.norms.silent, len(self.slices[index])):
            if len(self.slices[index]) > self._replay_limit and (
                rows := find_rows(laid_out(self.rows, arguments), self.axis)
            ):
                return replace(self, rows=rows, limit=self._replay_limit).run(keep_last=False)[0]
            if run.pulls or run.stepped_aside:
                self._proof.replay(partial(self._traced, arguments, outputs), run)
                return outputs.pop()
            args, kwargs = laid_out(self.rows, arguments)
            with run.compiled_as_before():
                return self.call(*args, **kwargs)

    def _shrink(self) -> bool:
        has_pulls = any(run.pulls for run in self._proof.runs)  # finer slices would have other totals
        if not self.slicing.may_shrink() or has_pulls or self._replay_limit <= self.constraints.smallest:
            return False
        self._replay_limit = max(self._replay_limit // 2, self.constraints.smallest)
        return True

    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]


def _at(nest: Any, path: Path) -> Any:
    for key in path:
        nest = {str(name): member for name, member in (tree.children(nest, objects=True) or {}).items()}[key]
    return nest


def _try_backward(output: Any) -> None:
    roots = [tensor for tensor in tree.tensors(output, objects=True) if tensor.requires_grad]
    if leaves := graph.leaves_below(roots):
        with users_code():
            backward_into(lambda *_: None, roots, list(map(torch.zeros_like, roots)), leaves, retain_graph=True)


def _refuse_collective() -> None:
    raise Rejected(Cause.COLLECTIVE, "it communicates with other ranks")
