"""Runs the step on each part of a batch, and weighs the parts by the terms of the loss."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from slicewise.loss import graph
from slicewise.loss.scalars import Scalars
from slicewise.loss.tail import Term
from slicewise.loss.weights import Rules
from slicewise.outputs.combination import combine
from slicewise.outputs.metrics import MetricCalls
from slicewise.outputs.reader import Reader
from slicewise.outputs.record import LearntRules, Record, settle
from slicewise.rejection import Cause, Rejected
from slicewise.routes.accumulator import Accumulator
from slicewise.routes.guard import SliceGuard
from slicewise.routes.window_guard import WindowGuard
from slicewise.step.cut import Cut
from slicewise.step.result import StepResult
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step, users_code
from slicewise.step.transfer import PrefetchHint

_CALM = 8  # batches with proportional denominators after which the counting pass is dropped


@dataclass
class Sweep:
    """One pass over the parts of a batch.

    Attributes:
        step: The step.
        reader: Reads losses.
        rules: Say which terms come from loops.
        metrics: Follows the module's metrics.
        recording: Record the values of terms and the step's divisors.
        accumulator: Runs backward; None in a counting pass and in evaluation.
        guard: Checks each call.
    """

    step: Step
    reader: Reader
    rules: Rules
    metrics: MetricCalls
    recording: bool
    accumulator: Accumulator | None = None
    guard: SliceGuard | WindowGuard | None = None

    @contextmanager
    def feed(self, parts: Sequence[Callable[[], Any]], hint: PrefetchHint | None) -> Iterator[Callable[[], Any]]:
        """A function that returns the next part at each call. Reading and sending one run the user's code."""
        with self.step.transfer.feed(parts, hint) as next_part:
            yield users_code()(next_part)

    def call(
        self, part: Any, size: int, count: int, call: Callable[[Any], StepResult]
    ) -> tuple[Record, Any, list[Term]]:
        """Call the step on a part of `size` elements; its record gets this `count`."""
        denominator, since = self.reader.denominator(part, size), graph.now()
        with ExitStack() as stack:
            stack.enter_context(self.metrics.watching())
            stack.enter_context(self.step.checking_inputs(size))
            if self.recording:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            scalars = stack.enter_context(Scalars()) if self.recording else None
            if self.guard:
                stack.enter_context(self.guard.watching(self.step))
            result = call(part)
        self.step.transfer.copy_ahead()
        terms = self.reader.terms(result, denominator, self.rules)
        if self.guard and terms:
            self.guard.check_graph(self.step, terms, since, count)
        record = Record.of(result, count, terms, self.metrics, scalars)
        record.report["output"] = self.step.transfer.retrieve(record.report["output"])
        return record, result.loss, terms


class Parts(Protocol):
    """The calls of the step that make up a batch."""

    @property
    def all_learnt(self) -> Sequence[LearntRules]:
        """One for each way in which the batch is cut."""

    def run(self, sweep: Sweep) -> list[Record]:
        """Make the calls."""

    def combine(self, records: list[Record], accept_doubt: bool) -> Record | None:
        """The record of the batch from the settled records of the calls, as `combine` gives it."""


@dataclass
class SliceParts:
    """One call for each slice."""

    cut: Cut
    learnt: LearntRules

    @property
    def all_learnt(self) -> Sequence[LearntRules]:
        """The rules for slices."""
        return [self.learnt]

    def run(self, sweep: Sweep) -> list[Record]:
        """Run forward and backward on each slice."""
        with sweep.feed(
            [partial(self.cut.part, index) for index in range(len(self.cut.slices))], self.cut.prefetch_hint()
        ) as next_part:
            return [self._one(sweep, next_part, len(indices)) for indices in self.cut.slices]

    def _one(self, sweep: Sweep, next_part: Callable[[], Any], count: int) -> Record:
        with sweep.step.norms.slice(count):
            record, loss, terms = sweep.call(next_part(), count, count, sweep.step.call_on_part)
            if sweep.accumulator:
                sweep.accumulator.add(loss, terms, [count / self.cut.samples.count])
        return record

    def combine(self, records: list[Record], accept_doubt: bool) -> Record | None:
        """The record of the batch."""
        return combine(records, self.learnt, self.cut.joiner(), accept_doubt)


class Done(NamedTuple):
    """The record of a batch, its calls of metrics, and the seed of its gradients, which are in `.grad`."""

    record: Record
    metrics: MetricCalls
    seed: torch.Tensor | None


class Passes:
    """Runs batches part by part: in one pass, or after a counting pass if the terms have unlike denominators."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._counting = 0  # batches for which the counting pass is kept

    @property
    def counted(self) -> bool:
        """Whether batches get a counting pass."""
        return self._counting > 0

    def run(
        self,
        step: Step,
        start: Rollback,
        parts: Parts,
        accept_doubt: bool,
        guard: SliceGuard | WindowGuard | None = None,
        metrics: MetricCalls | None = None,
    ) -> Done:
        """Run a batch. A pass that shows its estimates to be wrong serves as the counting pass of the next."""
        all_learnt, known, recorded = parts.all_learnt, None, list[Record]()
        by_sample = set[str]().union(*(learnt.by_sample for learnt in all_learnt))
        start.snapshot.save_cheap()
        for attempt in range(4):
            counting = step.learns and self.counted and attempt == 0
            needs_values = any(learnt.needs_values or learnt.merges.need_divisors for learnt in all_learnt)
            recording = not recorded and (needs_values or not step.learns)
            lists = start.snapshot.lists
            if metrics:
                calls = metrics.fork(lists)
            else:
                calls = MetricCalls(start.snapshot.metrics(), by_sample, lists, start.snapshot.collections())
            accumulator = None
            if step.learns and not counting:
                accumulator = Accumulator(step, [learnt.rules for learnt in all_learnt], known)
            with step.collectives.watched(_refuse_collective), step.norms.pooled():
                records = parts.run(Sweep(step, self.reader, all_learnt[0].rules, calls, recording, accumulator, guard))
            settle(records, accumulator.pending if accumulator else ())
            for record, earlier in zip(records, recorded, strict=False):
                record.parts, record.divisors, record.quotients = earlier.parts, earlier.divisors, earlier.quotients
            whole = parts.combine(records, accept_doubt)
            if whole is not None and not counting and (accumulator is None or accumulator.finish(whole)):
                if accumulator and known:
                    self._counting = self._counting - 1 if accumulator.guessable(whole) else _CALM
                return Done(whole, calls, accumulator.seed if accumulator else None)
            del accumulator
            start.restore()
            known = whole
            if whole is not None:
                recorded, self._counting = records if recording else recorded, max(self._counting, 1)
        raise Rejected(Cause.UNREADABLE_LOSS, "the denominators of the loss change when a slice is run again")


def _refuse_collective() -> None:
    raise Rejected(Cause.COLLECTIVE, "the step communicates with other ranks", lasting=True)
