"""One call of a submodule, run slice by slice under the proof."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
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
from slicewise.memory.failures import is_users, summary, users_code
from slicewise.proof.arguments import give
from slicewise.proof.probes import Function, survive
from slicewise.proof.proof import Again, Proof, Prover
from slicewise.proof.roles import Split
from slicewise.proof.run import Extent, Run
from slicewise.proof.trace import Trace
from slicewise.rejection import Cause, Rejected
from slicewise.replay.replay import ReachesOutside, Replay, Work
from slicewise.replay.rows import Arguments, copied, find_rows, laid_out, split, taken
from slicewise.replay.slicing import Slicing
from slicewise.state import graph
from slicewise.state.bounds import Trust, inputs_checked
from slicewise.state.collectives import Collectives, is_distributed
from slicewise.state.gradients import backward_into
from slicewise.state.hooks import ForwardHooks
from slicewise.state.randomness import RandomState
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import trial


@dataclass(frozen=True)
class Callee:
    """A submodule that is being called.

    Attributes:
        module: The submodule.
        method: The method that is called, unpatched.
        alone: Surrounds all that runs it. No other submodule is sliced in there.
        refuse: Told why no replay can serve a backward pass.
        norms: The batch norm layers of the whole model.
        has_groups: Some layers inside normalise by ghost groups.
        is_checkpointed: The step has put the call in a checkpoint, which will make it again.
    """

    module: nn.Module
    method: Callable[..., Any]
    alone: Callable[[], AbstractContextManager[object]]
    refuse: Callable[[str], object]
    norms: BatchNorms
    has_groups: bool
    is_checkpointed: bool


@dataclass(frozen=True)
class RowCut:
    """How the arguments of a call are cut.

    Attributes:
        rows: The arguments.
        axis: Where the first tensor has the rows.
        limit: The most rows in a slice.
        constraints: What no cut of the rows may break.
        per_sample: The rows of each sample, if ghost groups are made of samples.
    """

    rows: Samples
    axis: int
    limit: int
    constraints: SliceConstraints
    per_sample: int | None

    def halved(self) -> "RowCut | None":
        """A cut into slices of half the size; None if there are no smaller ones."""
        limit, smallest = min(self.limit, self.rows.count), self.constraints.smallest
        return replace(self, limit=max(limit // 2, smallest)) if limit > smallest else None


class SlicedCall:
    """Traces each slice in the forward pass, and runs it again in backward.

    Attributes:
        slices: The rows of each slice.
    """

    def __init__(self, callee: Callee, cut: RowCut, prover: Prover, slicing: Slicing) -> None:
        self.slices = balanced(cut.rows.count, cut.limit, cut.constraints, cut.rows.load)
        self._callee, self._rows, self._prover, self._slicing = callee, cut.rows, prover, slicing
        self._cut = replace(cut, limit=max(map(len, self.slices)))  # a replay that runs out of memory makes it finer
        self._before, self._given = Snapshot(callee.module), Snapshot(None, cut.rows.batch, strict=True)
        self._forward_hooks, self._logged = ForwardHooks(callee.module), len(slicing.logs)
        self._generators = RandomState(slicing.device)
        self._made: list[weakref.ref[Any]] = []  # the memory of the first slice's tensors
        self._untraced: set[int] = set()  # the slices in which the proof stepped aside for the whole call
        self._present: Snapshot | None = None  # the state that backward has found, if a replay needs another
        self._changes_state = self._closes_over = False

    def run(self, keep_last: bool) -> tuple[Any, Replay]:
        """The joined output, and what will replay it. State changes once, as in a single call.

        Raises:
            Rejected: Slices would not give the output of the whole. The call is undone.
        """
        try:
            with self._callee.alone():
                return self._prover.prove(self._begin, partial(self._forward, keep_last), self.undo)
        except Rejected:
            self.undo()
            raise

    def undo(self) -> None:
        """After a failure, restore the state that the call found."""
        self._rewind()
        self._given.restore()
        self._generators.restore()
        del self._slicing.logs[self._logged :]
        self._slicing.is_typical = False

    def has_leaked(self) -> bool:
        """Whether a tensor of the first slice is still held, by a hook or a global."""
        self._slicing.end_block()
        return survive(self._made)

    # The forward pass

    def _begin(self) -> Proof:
        self._untraced.clear()
        extents = [Extent(len(piece)) for piece in self.slices]
        self._proof = Proof(self._prover, self._slicing.device, extents, self._cut.constraints, strict=True)
        self._proof.may_probe_all = len(extents) > 1 and not self._slicing.is_measured
        return self._proof

    def _forward(self, keep_last: bool, proof: Proof) -> tuple[Any, Replay]:
        callee = self._callee
        work = Work(
            self._first,
            self._again,
            closure=self._closes_over,
            hidden=self._trainable,
            shrink=self._shrink,
            replaying=self._replaying,
            differentiating=self._differentiating,
            refuse=callee.refuse,
            before=self._before_slice,
            compares=True,
        )
        replay, is_cut = Replay(work, split(self._rows, self.slices), self._slicing.device), len(self.slices) > 1
        try:
            with callee.norms.pooled() if callee.has_groups else callee.norms.ungrouped():
                outputs = replay.forward(keep_last and is_cut)
                if not is_cut:
                    self._certify()
                proof.settle()
                if self._changes_state or any(layer._forward_pre_hooks for layer in callee.module.modules()):
                    replay.drop()  # the step may go on to use a weight of the last slice's graph
                return self._joined(outputs) if is_cut else outputs[0], replay
        except ReachesOutside:  # such as a weight that the step computed before the call
            if self._closes_over:
                raise Rejected(Cause.UNREADABLE_LOSS, "it uses a graph that was made on another thread") from None
            self._closes_over = True
            raise Again from None
        finally:
            for run in proof.runs:
                run.without_tensors().leaves.clear()

    def _before_slice(self, index: int) -> None:
        if index == 1:
            self._certify()
        if self._changes_state:
            self._rewind()
        self._proof.generators.before(0)

    def _certify(self) -> None:
        """After the first slice, and before another can take the place of what a hook has kept of it."""
        if self.has_leaked():
            raise Rejected(Cause.CHANGES_STATE, "a hook or a global keeps a tensor of it")
        self._proof.certify(force=True)

    def _first(self, index: int, part: Arguments) -> Any:
        """Run a slice under the proof."""
        count, hooks = len(self.slices[index]), graph.hooks_registered()
        arguments, outputs = self._arguments(index, part), list[Any]()
        containers = Snapshot(None, arguments, strict=True) if index == 0 else None  # they are copies of the step's
        if index == 0:
            self._made += [weakref.ref(tensor.untyped_storage()) for tensor in _new_tensors(arguments, part)]
        function = partial(self._traced, index, arguments, outputs)
        probe = partial(SlicedCall._probe, weakref.proxy(self))  # the proof keeps it, and a cycle would keep the batch
        with self._scope(self._callee.norms.slice, count), inputs_checked(self._slicing.device, Trust(count, ())):
            run = self._proof.follow(function, probe, self._made if index == 0 else None)
        self._changes_state |= run.has_written or bool(run.report["state"]) or graph.hooks_registered() != hooks
        self._check(run, outputs[0])
        if self._given.changed(values=False) or (containers and containers.changed(values=False)):
            raise Rejected(Cause.CHANGES_STATE, "it edits its arguments")
        run.without_graph()
        run.leaves.update({path: None for path, leaf in run.leaves.items() if isinstance(leaf, Tensor)})
        run.report = {"state": tree.map_tensors(run.report["state"], lambda _: None, objects=True)}
        return outputs.pop()

    def _arguments(self, index: int, part: Arguments) -> Arguments:
        """The first slice has memory of its own, which shows whether anything keeps it."""
        return laid_out(self._rows, copied(self._rows, part) if index == 0 else part)

    def _traced(self, index: int | None, arguments: Arguments, outputs: list[Any], trace: Trace) -> dict[str, Any]:
        """The function that is proved. It leaves its output, with the graph, in `outputs`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if trace.paused and index is not None:
                self._untraced.add(index)
            return self._call(*args, **kwargs)

        args, kwargs = arguments
        give(trace, arguments, self._rows, writable=False)
        trace.may_write = self._before.can_restore
        torch.clear_autocast_cache()  # each trace must show the same casts
        with users_code(), Collectives().watched(_refuse_collective) if is_distributed() else nullcontext():
            outputs.append(trace.call_of(self._callee.module, call, *args, **kwargs))
        with trace.pausing():
            state = self._before.changes()
            if name := next((name for name, value in state.items() if _has_graph(value)), None):
                raise Rejected(Cause.CHANGES_STATE, f"it keeps `{name}`, which has a graph")
            return {"output": outputs[-1], "state": state}

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._slicing.inside():
            return self._callee.method(*args, **kwargs)

    def _check(self, run: Run, output: Any) -> None:
        """A call may give nothing but its rows."""
        for path, role in run.roles.items():
            if path[0] == "state":
                raise Rejected(Cause.CHANGES_STATE, f"it keeps `{path[1]}` from its input")
            if not isinstance(role, Split):
                raise Rejected(Cause.MIXES_SAMPLES, "it returns a sum over the samples, such as a loss")
        if any(isinstance(leaf, DeferredLogits) for leaf in run.leaves.values()):
            raise Rejected(Cause.OUTPUTS_DIFFER, "it returns deferred logits")
        if any(
            callable(leaf) or isinstance(leaf, Iterator) for path, leaf in run.leaves.items() if path[0] == "output"
        ):
            raise Rejected(Cause.OUTPUTS_DIFFER, "it returns a function or an iterator, which may hide one slice")
        if len(self._slicing.logs) != self._logged or self._before.appended():
            raise Rejected(Cause.CHANGES_STATE, "it logs, or appends to a list")
        if run.has_hooks:
            with self._slicing.inside():  # if memory runs out, smaller slices are the better answer
                _try_backward(output)
            raise Rejected(Cause.HOOK, "it registers a hook, which would see the gradient of one slice")
        if self._changes_state and self._callee.is_checkpointed:
            raise Rejected(Cause.CHANGES_STATE, "it changes state, which the checkpoint around it does a second time")

    @contextmanager
    def _probe(self, count: int) -> Iterator[Function]:
        """A block that is undone, with the call on so many rows."""
        slicing, rows = self._slicing, self._rows
        slicing.is_typical = False
        with ExitStack() as stack:
            stack.callback(setattr, slicing, "failed_inside", slicing.failed_inside)
            stack.callback(slicing.logs.__delitem__, slice(self._logged, None))
            stack.callback(self._given.restore)
            stack.enter_context(trial(Snapshot(self._callee.module), slicing.device))
            stack.enter_context(self._scope(self._callee.norms.silent, count))
            stack.enter_context(graph.own_saved_tensors())
            stack.enter_context(graph.one_thread())
            if count > self._cut.limit:
                stack.enter_context(slicing.limiting())
            if self._changes_state:
                self._rewind()
            yield partial(self._traced, None, taken(rows, count), [])

    def _joined(self, outputs: list[Any]) -> Any:
        proof, last = self._proof, self._proof.runs[-1]
        for run, output in zip(proof.runs, outputs, strict=True):
            run.leaves.update((path, _at(output, path[1:])) for path in run.leaves if path[0] == "output")
        last.report["output"] = outputs[-1]
        if not proof.is_constant("state"):
            name = next(iter(last.report["state"]))
            raise Rejected(Cause.CHANGES_STATE, f"it changes `{name}` by the number of rows")
        return proof.joined("output", Joiner([len(piece) for piece in self.slices]))

    # The backward pass

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        """A replay must find the state of the forward pass, though the step may have changed modes since."""
        callee, outer = self._callee, self._present
        with callee.alone(), callee.norms.pooled() if callee.has_groups else nullcontext():
            rewinds = self._changes_state or self._before.changed(values=False)
            present = self._present = Snapshot(callee.module) if rewinds else None
            with self._forward_hooks.in_force():
                try:
                    yield
                finally:
                    self._present = outer
                    if present is not None:
                        present.restore()

    def _again(self, index: int, part: Arguments) -> Any:
        try:
            return self._repeat(index, part)
        except Exception as error:
            if isinstance(error, Rejected) or is_users(error):
                self._callee.refuse(f"failed when it ran again in backward ({summary(error)})")
            raise

    def _repeat(self, index: int, part: Arguments) -> Any:
        """Compiled code draws other random numbers, so a slice runs compiled just where it did at first."""
        if self._present is not None:
            self._before.restore()
        run, arguments = self._proof.runs[index], self._arguments(index, part)
        with self._scope(self._callee.norms.silent, run.extent.size):
            if run.extent.size > self._cut.limit and (rows := find_rows(arguments, self._cut.axis)):
                finer = SlicedCall(self._callee, replace(self._cut, rows=rows), self._prover, self._slicing)
                return finer.run(keep_last=False)[0]
            if run.pulls or (run.stepped_aside and index not in self._untraced):
                outputs: list[Any] = []
                self._proof.replay(partial(self._traced, None, arguments, outputs), run).without_tensors()
                return outputs.pop()
            args, kwargs = arguments
            with run.compiled_as_before():
                return self._call(*args, **kwargs)

    @contextmanager
    def _differentiating(self, index: int) -> Iterator[None]:
        """A checkpoint inside the submodule runs its layers again here, and moves batch norm's statistics again."""
        run = self._proof.runs[index]
        with self._scope(self._callee.norms.slice, run.extent.size), run.compiled_as_before():
            yield

    def _shrink(self) -> bool:
        has_pulls = any(run.pulls for run in self._proof.runs)  # finer slices would have other totals
        if not self._slicing.may_shrink() or has_pulls or (finer := self._cut.halved()) is None:
            return False
        self._cut = finer
        return True

    def _rewind(self) -> None:
        self._before.restore()

    def _scope(
        self, enter: Callable[[int | None], AbstractContextManager[None]], rows: int
    ) -> AbstractContextManager[None]:
        """One of batch norm's scopes, for so many rows."""
        per_sample = self._cut.per_sample
        return enter(per_sample and rows // per_sample) if self._callee.has_groups else nullcontext()

    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._callee.module.parameters() if parameter.requires_grad]


def _new_tensors(arguments: Arguments, part: Arguments) -> list[Tensor]:
    pairs = zip(tree.tensors(arguments), tree.tensors(part), strict=True)
    return [new for new, old in pairs if new is not old]


def _has_graph(value: Any) -> bool:
    return any(tensor.grad_fn is not None for tensor in tree.tensors(value, objects=True))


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
