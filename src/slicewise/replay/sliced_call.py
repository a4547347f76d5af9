"""One call of a submodule, run slice by slice under the proof."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from slicewise.batch import tree
from slicewise.batch.cuts import SliceConstraints, balanced
from slicewise.batch.join import Joiner
from slicewise.batch.samples import Samples
from slicewise.batch.tree import Path
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.layers.batchnorm.whole import WholeBatchNorms
from slicewise.layers.logits.deferred import DeferredLogits
from slicewise.memory.failures import is_users, summary, users_code
from slicewise.memory.meter import Meter
from slicewise.memory.oom import is_out_of_memory
from slicewise.proof.arguments import give
from slicewise.proof.probes import survive
from slicewise.proof.proof import Proof, Prover
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.run import Extent, Run
from slicewise.proof.trace import Trace
from slicewise.proof.tracer import Function
from slicewise.rejection import Cause, Rejected
from slicewise.replay.branches import branches_on_rows
from slicewise.replay.joined import InPlaceJoiner
from slicewise.replay.recorded import RecordedCall
from slicewise.replay.rows import Arguments, activations, apart, find_rows, laid_out, split, taken, with_tensors
from slicewise.replay.saved import SavedActivation, saved_by_autograd
from slicewise.replay.slice_replay import ReachesOutside, SliceFunction, SliceReplay
from slicewise.replay.slicing import Shortage, Slicing
from slicewise.state import graph
from slicewise.state.bounds import Trust, inputs_checked
from slicewise.state.collectives import Collectives, is_distributed
from slicewise.state.gradients import backward_into
from slicewise.state.randomness import RandomState
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import trial

_NOT_ROWS = Mixed("a submodule in slices takes or returns something other than the rows of samples")


@dataclass(frozen=True)
class Callee:
    """A submodule that is being called.

    Attributes:
        name: Its name.
        module: The submodule.
        inside: It and all its layers.
        method: The method that is called, unpatched.
        alone: Surrounds all that runs it. No other submodule is sliced in there.
        failure: Takes why no replay can serve a backward pass, and gives what to raise.
        norms: The batch norm layers of the whole model.
        active_norms: The names of those inside that normalise by the statistics of their input.
        is_checkpointed: The call is in a checkpoint of the step, or in a slice, which will make it again.
    """

    name: str
    module: nn.Module
    inside: list[nn.Module]
    method: Callable[..., Any]
    alone: Callable[[], AbstractContextManager[object]]
    failure: Callable[[str], BaseException]
    norms: BatchNorms
    active_norms: list[str]
    is_checkpointed: bool

    @property
    def has_groups(self) -> bool:
        """Whether it normalises by ghost groups."""
        return bool(self.active_norms and self.norms.ghost)

    @property
    def needs_passes(self) -> bool:
        """Whether it normalises by the whole batch."""
        return bool(self.active_norms) and not self.norms.ghost


@dataclass(frozen=True)
class RowCut:
    """How the arguments of a call are cut.

    Attributes:
        rows: The arguments.
        axis: Where the first tensor has the rows.
        limit: The most rows in a slice.
        constraints: What no cut of the rows may break.
        per_sample: The rows of each sample, if ghost groups are made of samples.
        can_nest: Below one row, the submodules inside can be sliced by tokens.
        is_outer: They are. No probe may then take more than a few rows, which they would take for tokens.
    """

    rows: Samples
    axis: int
    limit: int
    constraints: SliceConstraints
    per_sample: int | None = None
    can_nest: bool = False
    is_outer: bool = False

    @property
    def can_be_thinner(self) -> bool:
        """Whether a smaller `size` would make a slice need less."""
        return (self.can_nest and not self.is_outer) or self.halved() is not None

    def halved(self) -> "RowCut | None":
        """A cut into slices of half the size; None if there are no smaller ones."""
        limit, smallest = min(self.limit, self.rows.count), self.constraints.smallest
        return replace(self, limit=max(limit // 2, smallest)) if limit > smallest else None


class SlicedCall:
    """Traces each slice in the forward pass, and runs it again in backward.

    Attributes:
        slices: The rows of each slice.
        norms: Its batch norm, if that is the whole batch's.
        held: The most bytes that the forward pass of the first slice has held, if they were wanted.
    """

    def __init__(self, callee: Callee, cut: RowCut, prover: Prover, slicing: Slicing) -> None:
        self.slices = balanced(cut.rows.count, cut.limit, cut.constraints, cut.rows.load)
        self._callee, self._rows, self._prover, self._slicing = callee, cut.rows, prover, slicing
        self._cut = replace(cut, limit=max(map(len, self.slices)))  # a replay that runs out of memory makes it finer
        with callee.alone():
            self._call = RecordedCall(callee.module, cut.rows.batch, slicing.device, callee.norms)
        self._before, self._given = self._call.snapshot, Snapshot(None, cut.rows.batch, strict=True)
        self._logged, self._generators = len(slicing.logs), RandomState(slicing.device)
        self._made: list[weakref.ref[Any]] = []  # the memory of the first slice's tensors
        self._has_tokens = not slicing.are_samples(cut.rows.count)
        self._begun: list[Run] = []  # the traces of the slices in this pass
        self._untraced: set[int] = set()  # the slices in which the proof stepped aside for the whole call
        self._axes: list[int | None] = []  # where each output of the latest slice has its rows
        self._changes_state = self._closes_over = False
        self._is_uneventful = False  # Python has got no value of the first slice, so it cannot branch on another's
        self._shortages: dict[int, tuple[Exception, Shortage]] = {}  # by the rows of each probe that met one
        self.norms: WholeBatchNorms | None = None
        self.held = 0

    def run(self, is_replay: bool = False) -> Any:
        """The joined output. State changes once, as in a single call.

        The replay of a checkpoint ends at the last tensor that it needs, so there the inputs are saved first.

        Raises:
            Rejected: Slices would not give the output of the whole. The call is undone.
        """
        inputs = activations(self._rows)
        saved = saved_by_autograd(list(inputs.values())) if inputs and is_replay else None
        try:
            with self._callee.alone(), self._uncompiled():
                output, replay = self._prover.prove(self._begin, self._forward, self.undo)
        except Rejected:
            del self._proof  # its last trace would pass for a hook that keeps a tensor
            self.undo()
            raise
        if self.norms:
            self.norms.move_statistics()
        if inputs:
            self._release(replay, inputs, saved or saved_by_autograd(list(inputs.values())))
        return output

    def show(self, trace: Trace, rows: Samples, output: Any) -> None:
        """After a `run` on some rows: give its output roles in a trace around the call, which has paused for it.

        The proof here has shown that the call treats all its slices alike, so that trace need follow only one.
        """
        tensors, count = tree.tensors(output, objects=True), len(self.slices[0])
        found: list[Any] = [_NOT_ROWS] * len(tensors)
        if all(isinstance(column.value, Tensor) for column in rows.columns):
            with trace.pausing():
                after, generators = Snapshot(self._callee.module), RandomState(self._slicing.device)
                self._generators.restore()
                args, kwargs = part = taken(rows, count)
                for column in rows.columns:
                    trace.assign(tree.at(part, column.path), _as_rows(trace.role(column.value)))
            norms = self.norms.repeating() if self.norms else self._scope(self._callee.norms.silent, count)
            with self._callee.alone(), norms, graph.nothing_saved():
                found = list(map(trace.role, tree.tensors(self._method(*args, **kwargs), objects=True)))
            with trace.pausing():
                after.restore()
                generators.restore()
        trace.draws.lose_track()
        for tensor, role in zip(tensors, found, strict=True):
            trace.assign(tensor, _as_rows(role))

    def _release(self, replay: SliceReplay, inputs: dict[Path, Tensor], saved: Callable[[], Sequence[Tensor]]) -> None:
        """Hold the inputs through autograd alone, where checkpointing and offloading reach them."""
        paths, slices = list(inputs), self.slices
        shapes = {path: torch.empty_strided(t.shape, t.stride(), device="meta") for path, t in inputs.items()}
        rows = self._rows = with_tensors(self._rows, shapes)
        self._cut = replace(self._cut, rows=rows)
        replay.release(paths, lambda: split(with_tensors(rows, dict(zip(paths, saved(), strict=True))), slices))
        for kept in self._call.inputs:
            kept.release(SavedActivation.get)  # only its version is of use
        del self._given

    def undo(self) -> None:
        """After a failure, restore the state that the call found."""
        self._before.restore()
        self._given.restore()
        self._generators.restore()
        del self._slicing.logs[self._logged :]

    def has_leaked(self) -> bool:
        """Whether a tensor of the first slice is still held, by a hook or a global."""
        self._slicing.end_block()
        return survive(self._made)

    # The forward pass

    def _begin(self) -> Proof:
        self._untraced.clear()
        if self._callee.needs_passes:
            self.norms = WholeBatchNorms(self._callee.norms, self._callee.failure)
        extents = [Extent(len(piece)) for piece in self.slices]
        self._proof = Proof(self._prover, self._slicing.device, extents, self._cut.constraints, strict=True)
        self._proof.may_probe_all = len(extents) > 1 and not (self._slicing.is_measured or self._cut.is_outer)
        return self._proof

    def _forward(self, proof: Proof) -> tuple[Any, SliceReplay]:
        callee, joiner = self._callee, InPlaceJoiner([len(piece) for piece in self.slices])
        function = SliceFunction(
            self._first,
            self._again,
            callee.failure,
            closure=self._closes_over,
            shrink=self._shrink,
            starting=self._starting,
            replaying=self._replaying,
            differentiating=self._differentiating,
            norms=self.norms,
        )
        replay = SliceReplay(function, self._call, split(self._rows, self.slices))
        try:
            with callee.norms.pooled() if callee.has_groups else callee.norms.ungrouped():
                outputs = replay.forward(lambda index, at, tensor: joiner.keep(index, at, tensor, self._axes[at]))
                if len(outputs) > 1:
                    return self._joined(outputs, joiner), replay
                self._certify()
                proof.settle()
                return outputs[0], replay
        except ReachesOutside:  # such as a weight that the step computed before the call
            if self._closes_over:
                raise Rejected(Cause.UNREADABLE_LOSS, "it uses a graph that was made on another thread") from None
            self._closes_over = True
            proof.run_again()
        finally:
            while self._begun:  # a checkpointed block in its graph refers to the trace, which no collector sees
                self._begun.pop().without_tensors().leaves.clear()

    @contextmanager
    def _starting(self, index: int) -> Iterator[None]:
        if index == 1:
            self._certify()
        if self._changes_state:
            self._before.restore()
        self._proof.generators.before(0)
        with self._scope(self._callee.norms.slice, len(self.slices[index])):
            yield

    def _certify(self) -> None:
        """After the first slice, and before another can take the place of what a hook has kept of it."""
        if self.has_leaked():
            raise Rejected(Cause.CHANGES_STATE, "a hook or a global keeps a tensor of it")
        try:
            self._proof.certify(force=True)
        except Rejected:
            if self._cut.is_outer and 2 in self._shortages:  # two rows may fit with thinner slices inside
                error, self._slicing.shortage = self._shortages.pop(2)
                raise error from None
            raise
        callee, rows = self._callee, self._rows
        # A size of batch is seldom branched on, but a length often. What the user vouches for may read any memory.
        if self._has_tokens and rows.count in self._shortages and not self._prover.independent:
            with self._undone(rows.count):
                if branches_on_rows(callee.module, callee.method, rows, len(self.slices[0])):
                    raise Rejected(Cause.OUTPUTS_DIFFER, "it does other things with all its rows than with a slice")

    def _first(self, index: int, part: Arguments) -> Any:
        """Run a slice under the proof, unless it must do what the first has done. The last shows what has changed."""
        if 0 < index < len(self.slices) - 1 and self._is_uneventful and not self._changes_state:
            return self._like_the_first(index, laid_out(self._rows, part))
        hooks, outputs = graph.hooks_registered(), list[Any]()
        # Storages of its own show whether anything keeps a tensor of the first slice.
        arguments = laid_out(self._rows, apart(self._rows, part) if index == 0 else part)
        containers = Snapshot(None, arguments, strict=True) if index == 0 else None  # they are copies of the step's
        if index == 0:
            pairs = zip(tree.tensors(arguments), tree.tensors(part), strict=True)
            self._made += [weakref.ref(new.untyped_storage()) for new, old in pairs if new is not old]
        function = partial(self._traced, index, arguments, outputs)
        probe = partial(SlicedCall._probe, weakref.proxy(self))  # the proof keeps it, and a cycle would keep the batch
        with (
            Meter(self._slicing.device) if index == 0 and self._slicing.wants_widest else nullcontext() as meter,
            inputs_checked(self._slicing.device, Trust(len(self.slices[index]), ())),
            self._unsaving(),
        ):
            run = self._proof.follow(function, probe, self._made if index == 0 else None)
        self._changes_state |= run.has_written or bool(run.report["state"]) or graph.hooks_registered() != hooks
        self._check(run, outputs[0])
        if self._given.changed(values=False) or (containers and containers.changed(values=False)):
            raise Rejected(Cause.CHANGES_STATE, "it edits its arguments")
        paths = (path for path, leaf in tree.leaves(outputs[0], True, ("output",)) if isinstance(leaf, Tensor))
        self._axes = [_plain_axis(run.roles.get(path)) for path in paths]
        run.without_graph()
        run.leaves.update({path: None for path, leaf in run.leaves.items() if isinstance(leaf, Tensor)})
        run.report = {"state": tree.map_tensors(run.report["state"], lambda _: None, objects=True)}
        if index == 0:
            self._is_uneventful &= all(_plain_axis(role) is not None for role in run.roles.values())
            self.held = meter.peak if meter else 0
        return outputs.pop()

    def _like_the_first(self, index: int, arguments: Arguments) -> Any:
        first, (args, kwargs) = self._proof.runs[0], arguments
        run = replace(first, extent=Extent(len(self.slices[index])), leaves=dict(first.leaves), stepped_aside=True)
        self._proof.runs.append(run)
        self._begun.append(run)
        self._untraced.add(index)
        with self.norms.proving(index) if self.norms else nullcontext(), self._unsaving(), users_code():
            return self._method(*args, **kwargs)

    def _traced(self, index: int | None, arguments: Arguments, outputs: list[Any], trace: Trace) -> dict[str, Any]:
        """The function that is proved. It leaves its output, with the graph, in `outputs`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if trace.paused and index is not None:
                self._untraced.add(index)
            return self._method(*args, **kwargs)

        args, kwargs = arguments
        if index is not None:
            self._begun.append(trace.run)
        give(trace, arguments, self._rows, writable=False)
        trace.may_write = self._before.can_restore
        torch.clear_autocast_cache()  # each trace must show the same casts
        with (
            self.norms.proving(index) if self.norms else nullcontext(),
            users_code(),
            Collectives().watched(_refuse_collective) if is_distributed() else nullcontext(),
        ):
            outputs.append(trace.call_of(self._callee.module, call, *args, **kwargs))
        if index == 0:
            self._is_uneventful = not trace.events and all(isinstance(c.value, Tensor) for c in self._rows.columns)
        if self.norms and (trace.run.pulls or trace.has_selections):  # the proof has had other values than the whole
            raise Rejected(Cause.BATCH_NORM, "it has batch norm, and a sum or a selection that Python may branch on")
        with trace.pausing():
            state = self._before.changes()
            if name := next((name for name, value in state.items() if _has_graph(value)), None):
                raise Rejected(Cause.CHANGES_STATE, f"it keeps `{name}`, which has a graph")
            return {"output": outputs[-1], "state": state}

    def _method(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._inside():
            return self._callee.method(*args, **kwargs)

    def _inside(self) -> AbstractContextManager[None]:
        return self._slicing.inside(self._cut.can_be_thinner)

    def _uncompiled(self) -> AbstractContextManager[Any]:
        """The passes for batch norm end at a layer, and count its calls, which a compiled graph cannot do."""
        return torch.compiler.set_stance("force_eager") if self._callee.needs_passes else nullcontext()

    def _unsaving(self) -> AbstractContextManager[Any]:
        """Nor could the replay of a checkpointed block tell which calls are its own. Hooks keep checkpointing away."""
        return saved_tensors_hooks(SavedActivation, SavedActivation.get) if self.norms else nullcontext()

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
            with self._inside():  # if memory runs out, smaller slices are the better answer
                _try_backward(output)
            raise Rejected(Cause.HOOK, "it registers a hook, which would see the gradient of one slice")
        if self._changes_state and self._callee.is_checkpointed:
            raise Rejected(Cause.CHANGES_STATE, "it changes state, which the checkpoint around it does a second time")

    @contextmanager
    def _probe(self, count: int) -> Iterator[Function]:
        """A block that is undone, with the call on so many rows."""
        slicing, earlier = self._slicing, self._slicing.shortage
        try:
            with self._undone(count), slicing.limiting() if count > self._cut.limit else nullcontext():
                yield partial(self._traced, None, taken(self._rows, count), [])
        except Exception as error:
            if is_out_of_memory(error):
                self._shortages[count] = type(error)(*error.args), slicing.shortage  # without the traceback
            raise
        finally:
            slicing.shortage = earlier

    @contextmanager
    def _undone(self, count: int) -> Iterator[None]:
        slicing = self._slicing
        with ExitStack() as stack:
            stack.callback(slicing.logs.__delitem__, slice(self._logged, None))
            stack.callback(self._given.restore)
            stack.enter_context(trial(Snapshot(self._callee.module), slicing.device))
            stack.enter_context(self._scope(self._callee.norms.silent, count))
            stack.enter_context(graph.own_saved_tensors())
            stack.enter_context(graph.one_thread())
            if self._changes_state:
                self._before.restore()
            yield

    def _joined(self, outputs: list[Any], joiner: Joiner) -> Any:
        proof, last = self._proof, self._proof.runs[-1]
        proof.settle()
        for run, output in zip(proof.runs, outputs, strict=True):
            run.leaves.update((path, _at(output, path[1:])) for path in run.leaves if path[0] == "output")
        last.report["output"] = outputs[-1]
        if not proof.is_constant("state"):
            name = next(iter(last.report["state"]))
            raise Rejected(Cause.CHANGES_STATE, f"it changes `{name}` by the number of rows")
        return proof.joined("output", joiner)

    # The backward pass

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        callee = self._callee
        with callee.alone(), callee.norms.pooled() if callee.has_groups else nullcontext():
            yield

    def _again(self, index: int, part: Arguments) -> Any:
        try:
            return self._repeat(index, laid_out(self._rows, part))
        except Exception as error:
            if isinstance(error, Rejected) or is_users(error):
                raise self._callee.failure(f"failed when it ran again in backward ({summary(error)})") from error
            raise

    def _repeat(self, index: int, arguments: Arguments) -> Any:
        """Compiled code draws other random numbers, so a slice runs compiled just where it did at first."""
        run, (args, kwargs) = self._proof.runs[index], arguments
        if self.norms:
            with self.norms.repeating(), self._unsaving(), users_code():
                return self._method(*args, **kwargs)
        if run.extent.size > self._cut.limit and (rows := find_rows(arguments, self._cut.axis, run.extent.size)):
            with self._scope(self._callee.norms.silent, run.extent.size):
                return SlicedCall(self._callee, replace(self._cut, rows=rows), self._prover, self._slicing).run()
        is_partly_compiled = run.stepped_aside and index not in self._untraced and _has_compiled()
        if run.has_foreign_totals or is_partly_compiled:
            outputs: list[Any] = []
            self._proof.replay(partial(self._traced, None, arguments, outputs), run).without_tensors()
            return outputs.pop()
        with run.compiled_as_before():
            return self._method(*args, **kwargs)

    @contextmanager
    def _differentiating(self, index: int) -> Iterator[None]:
        """A checkpoint inside the submodule runs its layers again here, and moves batch norm's statistics again."""
        run = self._proof.runs[index]
        scope = self.norms.differentiating() if self.norms else self._scope(self._callee.norms.slice, run.extent.size)
        with scope, run.compiled_as_before():
            yield

    def _shrink(self) -> bool:
        has_pulls = any(run.pulls for run in self._proof.runs)  # finer slices would have other totals
        self._slicing.ran_short(self._cut.can_be_thinner)
        if self._slicing.can_restart() or has_pulls or self.norms or (finer := self._cut.halved()) is None:
            return False
        self._cut = finer
        return True

    def _scope(
        self, enter: Callable[[int | None], AbstractContextManager[None]], rows: int
    ) -> AbstractContextManager[None]:
        """One of batch norm's scopes, for so many rows."""
        per_sample = self._cut.per_sample
        return enter(per_sample and rows // per_sample) if self._callee.has_groups else nullcontext()


def _plain_axis(role: object) -> int | None:
    """The axis on which the whole has the rows of one slice after those of another, if it is that simple."""
    return role.dim if isinstance(role, Split) and role.order == 1 and not role.selected else None


def _as_rows(role: object) -> Split | Mixed | None:
    """A role that holds for a tensor of any length."""
    if role is None or isinstance(role, Mixed) or (isinstance(role, Split) and role == Split(role.dim)):
        return role
    return _NOT_ROWS


def _has_compiled() -> bool:
    """Whether the process has compiled anything. A compiled function inside a submodule shows in no other way."""
    return torch._dynamo.convert_frame.FRAME_COUNTER > 0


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
