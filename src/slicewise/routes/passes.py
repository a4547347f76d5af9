"""Runs the step on each part of a batch, under the proof, and gives what it would have given for the whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.join import Joiner
from slicewise.batch.samples import Samples
from slicewise.memory.failures import users_code
from slicewise.outputs.counters import Counters
from slicewise.outputs.effects import Effects
from slicewise.outputs.metrics import MetricCalls, NoRoomForMetric
from slicewise.planning.room import Room
from slicewise.proof import ranks
from slicewise.proof.arguments import give
from slicewise.proof.places import Place
from slicewise.proof.proof import Proof, Prover
from slicewise.proof.roles import Mixed
from slicewise.proof.run import Extent, Run
from slicewise.proof.trace import Trace, rejected
from slicewise.proof.tracer import Function
from slicewise.proof.whole import LOSS
from slicewise.rejection import Cause, Rejected
from slicewise.replay.recorded import calls_discarded
from slicewise.routes.accumulator import Accumulator, Coefficients
from slicewise.routes.reduction import Declared
from slicewise.step.result import StepResult, is_differentiable
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step
from slicewise.stopwatch import timed

T = TypeVar("T")

_CALM = 8  # batches with proportional coefficients after which the counting pass is dropped

CallOnPart = Callable[[Trace, Any], StepResult]
"""Calls the step on a part that has arrived on the device."""


class Part(NamedTuple):
    """A part of the batch on its device, the samples that it is of, and how to call the step on it."""

    batch: Any
    samples: Samples
    call: CallOnPart


class Parts(Protocol):
    """The calls of the step that make up a batch.

    Attributes:
        extents: Those of the calls that are scored, in order.
        constraints: What a number of samples must keep to.
        joiner: Joins the rows of the slices.
    """

    extents: Sequence[Extent]
    constraints: SliceConstraints
    joiner: Joiner

    def run(self, sweep: "Sweep") -> None:
        """Make the calls."""


@dataclass
class Sweep:
    """One pass over the parts of a batch.

    Attributes:
        step: The step.
        proof: Traces the calls.
        effects: Takes what they do.
        declared: The user's word on the loss, if it is given.
        room: The memory that a probe may take.
        accumulator: Runs backward; None in evaluation.
        counts: This is a counting pass, so backward does not run.
        weights: Of the parts so far, for a number that cannot be followed.
    """

    step: Step
    proof: Proof
    effects: Effects
    declared: Declared | None
    room: Room
    accumulator: Accumulator | None
    counts: bool
    weights: list[float] = field(default_factory=list)

    @property
    def runs_backward(self) -> bool:
        """Whether gradients are still of use in this pass."""
        return self.accumulator is not None and not self.counts and not self.proof.is_spoilt

    @contextmanager
    def feed(self, parts: Sequence[Callable[[], Any]]) -> Iterator[Callable[[], Any]]:
        """A function that returns the next part at each call. Reading and sending one run the user's code."""
        with self.step.transfer.feed(parts) as next_part:
            yield users_code()(next_part)

    def forward(self, part: Part, other: Callable[[int], Part]) -> Run:
        """Call the step on the next part. `other` makes one like it, of another number of samples."""

        @contextmanager
        def probe(size: int) -> Iterator[Function]:
            needs_no_meter = proof.probes.are_small and self.room.bytes is None
            limiting: Any = nullcontext if needs_no_meter else self.room.limiting
            with self.step.trial(), self.step.norms.silent(size), limiting(self.step):
                yield partial(self._call, other(size), True)

        proof = self.proof
        run = proof.follow(partial(self._call, part, False), probe)
        self.step.transfer.copy_ahead()
        outputs = {path: leaf for path, leaf in run.leaves.items() if path[0] == "output" and path in run.roles}
        run.leaves.update(self.step.transfer.retrieve(outputs))
        run.report = run.report if proof.is_complete else None
        if self.accumulator:
            self.accumulator.look(run, proof.share_of(run))
            if proof.is_complete:
                self.accumulator.conclude(proof)
        return run

    def replay(self, part: Part, run: Run) -> Run:
        """Call the step on a part again, for its graph."""
        return self.proof.replay(partial(self._call, part, True), run)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Surrounds a call of the step that is not traced, and whose effects are dropped."""
        self.effects.undo()
        yield
        self.effects.drop()

    def backward(self, run: Run | None, index: int, also: Sequence[tuple[Tensor, Tensor]] = ()) -> None:
        """Run backward for a part, and from other tensors with it."""
        if self.accumulator and self.runs_backward:
            with run.compiled_as_before() if run else nullcontext():
                self.accumulator.add(run, index, self.proof.parts == 1 and not also, also)
            if run and run.has_hooks and self.proof.strict:  # only now, since a lack of memory has a cheaper cure
                raise Rejected(Cause.HOOK, "the step registers a hook, which must see the gradient of the whole batch")
        if run:
            run.without_graph()

    def _call(self, part: Part, is_extra: bool, trace: Trace) -> dict[str, Any]:
        step, extent = self.step, trace.run.extent
        give(trace, part.batch, part.samples)
        weight: float = extent.size * extent.steps

        def call() -> StepResult:
            nonlocal weight
            with users_code():
                batch = step.transfer.arrive(part.batch)
            if self.declared:
                with trace.pausing():
                    weight = self.declared.weight(batch, weight)
            return part.call(trace, batch)

        with step.checking_inputs(extent.size):
            report = self.effects.call(trace, call, is_extra, is_last=len(self.proof.runs) == self.proof.parts - 1)
        if not is_extra:
            self.weights.append(weight)
        if (loss := report["loss"]) is not None:
            self._read_loss(trace, loss, weight)
        return report

    def _read_loss(self, trace: Trace, loss: Any, weight: float) -> None:
        if not is_differentiable(loss) and not (self.declared and isinstance(loss, Tensor) and not weight):
            raise Rejected(Cause.UNREADABLE_LOSS, "the loss of a slice is not one number with a gradient")
        if self.declared:
            return self.declared.assign(trace, loss, weight)
        role, tape = trace.role(loss), trace.run.tape
        if role is None:
            with trace.pausing():
                source = tape.shared(loss, Place("the loss", 0))
            trace.assign(loss, tape.total(source, loss))
        elif isinstance(role, Mixed | tuple):  # also where only the totals are wanted
            raise rejected(role if isinstance(role, Mixed) else Mixed("the loss is that of one sample"))


class Done(NamedTuple):
    """A batch whose parts have all run. Its gradients are in `.grad`.

    Attributes:
        sweep: The last pass.
        seed: The gradient that backward started from.
        factor: What the gradients that backward gave have been multiplied by.
        counted: There was a counting pass.
        denominators: What each term of the loss is a mean over, if the ranks need to know and it is.
    """

    sweep: Sweep
    seed: Tensor | None
    factor: float
    counted: bool
    denominators: list[float] | None


class Passes:
    """Runs batches part by part: in one pass, or after a counting pass if the coefficients cannot be guessed.

    Attributes:
        prover: What is known of the step.
        declared: The user's word on the loss, if it is given.
        always_counts: Every batch gets a counting pass, so that no gradient is corrected after backward.
        is_ragged: The parts of one run are joined with others, of other lengths.
    """

    def __init__(self, prover: Prover, declared: Declared | None, room: Room) -> None:
        self.prover, self.declared, self._room = prover, declared, room
        self.always_counts = self.is_ragged = False
        self._counting = 0  # batches for which the counting pass is kept
        self._scale, self._is_mean = 1.0, True
        self._merges_metrics = False

    def run(self, step: Step, start: Rollback, parts: Parts, finish: Callable[[Done], T], learns: bool = True) -> T:
        """Run a batch, and have `finish` make something of it. Unless it `learns`, there is no backward pass."""
        known: Coefficients | None = None
        learns = learns and step.learns
        counts = learns and (self.always_counts or self._counting > 0)
        extents = parts.extents
        samples = sum(extent.size for extent in extents if extent.window == extents[0].window)
        ragged = (
            len({(extent.steps, extent.window) for extent in extents}) > 1
            or parts.joiner.dropped is not None
            or self.is_ragged
        )
        sliced = len({extent.window for extent in extents}) < len(extents)

        def begin() -> Proof:
            proof = Proof(self.prover, step.device, extents, parts.constraints, strict=sliced and not self.declared)
            proof.informs = not self.declared
            proof.may_probe_all = not ragged and not step.transfer.streams and not step.sharded
            return proof

        def attempt(proof: Proof) -> T:
            nonlocal known
            snapshot = start.snapshot
            metrics = MetricCalls(snapshot.metrics(), snapshot.collections(), samples, ragged, self._room_for_metrics())
            is_one_window = len({extent.window for extent in extents}) == 1
            counters = Counters(self.prover.shown.numbers.adds) if proof.strict and is_one_window else None
            effects = Effects(step, start, metrics, counters, guards_state=not self.declared)
            accumulator = Accumulator(step, known, self._scale, self._is_mean) if learns else None
            sweep = Sweep(step, proof, effects, self.declared, self._room, accumulator, counts and known is None)
            try:
                with step.collectives.watched(_refuse_collective), step.norms.pooled():
                    with calls_discarded(), timed("extra passes") if sweep.counts else nullcontext():
                        parts.run(sweep)
                    if sweep.counts:
                        proof.run_again()
                    done = self._done(sweep, counted=known is not None)
                return finish(done)
            except NoRoomForMetric:
                self._merges_metrics = True
                raise
            finally:
                known = accumulator.truth if accumulator and proof.runs_again else None
                self._scale = accumulator.scale if accumulator and 1e-30 < abs(accumulator.scale) < 1e30 else 1.0

        return self.prover.prove(begin, attempt, start.restore)

    def _room_for_metrics(self) -> float:
        if self._merges_metrics:
            return 0
        return math.inf if self._room.bytes is None else self._room.bytes

    def _done(self, sweep: Sweep, counted: bool) -> Done:
        step, proof, accumulator = sweep.step, sweep.proof, sweep.accumulator
        proof.settle()
        if accumulator is None:
            return Done(sweep, None, 1.0, False, None)
        if counted:
            self._counting = max(self._counting - 1, 0) if accumulator.is_guessable(proof) else _CALM
        denominators = None
        if step.gradients.weigh and LOSS in proof.runs[-1].roles:
            denominators = ranks.denominators(proof)
            self._is_mean = denominators is not None
        return Done(sweep, accumulator.seed, accumulator.finish(), counted, denominators)


def result_of(done: Done, joiner: Joiner) -> StepResult:
    """Have the whole batch's effects take place, and give its result."""
    sweep = done.sweep
    proof, last = sweep.proof, sweep.proof.runs[-1]
    join = partial(proof.joined, joiner=joiner, weights=shares(sweep))
    sweep.effects.assign(join, last)
    return sweep.effects.finish(join, proof.settle().given)


def shares(sweep: Sweep) -> list[float] | None:
    """The weight of each part's value of a number that cannot be followed, if the user's word allows one."""
    if sweep.declared and sweep.declared.is_sum:
        return [1.0] * len(sweep.weights)
    if sweep.declared:
        return [weight / (sum(sweep.weights) or 1) for weight in sweep.weights]
    return None


def _refuse_collective() -> None:
    raise Rejected(Cause.COLLECTIVE, "the step communicates with other ranks")
