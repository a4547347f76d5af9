"""Compares the step on some samples with the step on their parts: in gradient, term by term, and in all it reports."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from slicewise.audit.learning import UNAUDITED, Again, NearlyAddsUp, RuleLearner, Seen
from slicewise.batch import tree
from slicewise.batch.join import Joiner, growing_axes, is_number
from slicewise.errors import Notices
from slicewise.loss import graph, limits
from slicewise.loss.compare import AMPLIFICATION, HALF_TOLERANCE, Sketch, adds_up, close, is_proportional, tolerance
from slicewise.loss.kinks import FadedKinks
from slicewise.loss.scalars import Scalars
from slicewise.loss.tail import Term
from slicewise.outputs.combination import Combination
from slicewise.outputs.metrics import MetricCalls
from slicewise.outputs.numbers import agree
from slicewise.outputs.reader import Reader
from slicewise.outputs.record import LearntRules, Record, name_of, settle
from slicewise.rejection import Cause, Rejected
from slicewise.state import gradients, statistics
from slicewise.state.hooks import new_hooks
from slicewise.state.operations import plain_backward
from slicewise.state.signs import COUNTS, ORDERS, RESEEDS
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import Trial, no_autocast
from slicewise.step.result import StepResult
from slicewise.step.step import Step, users_code

_SEPARATE_TERMS = 6  # with more, terms with graphs of the same kind share a backward pass
_SETTINGS = (bool, int, float, str)
_SELECTING = ("Topk", "Sort", "Kthvalue", "Median", "Nanmedian")


@dataclass(frozen=True)
class Run:
    """A call of the step.

    Attributes:
        count: Its samples or time steps.
        call: Gives its result and its declared denominator.
        around: Surrounds it and its backward passes, in which a checkpoint runs layers again.
        reference: It is the whole that parts are compared with.
        reversed_at: Its tests of a count against this number are to give the opposite answer.
    """

    count: int
    call: Callable[[], tuple[StepResult, float | None]]
    around: Callable[[], AbstractContextManager[None]] = nullcontext
    reference: bool = False
    reversed_at: float | None = None


@dataclass
class AuditResult:
    """What an audit found, short of a difference in the gradient, which raises `Rejected`.

    Attributes:
        changed: State that the step changed.
        diverged: The parts left another state than the whole did.
        doubt: Why the samples proved too little.
        value_differs: The parts do not add up to the value of the loss.
        selects: The step picks elements by rank, or loops over them, which a few samples may not show.
        numbers: Logs, metrics and returned numbers that cannot be merged.
        tensors: Returned tensors that cannot be joined.
        merged: How many numbers could be merged.
        count: The samples or time steps of the whole.
        values: The numbers that the step gave for the whole.
    """

    changed: list[str] = field(default_factory=list)
    diverged: bool = False
    doubt: str | None = None
    value_differs: bool = False
    selects: bool = False
    numbers: list[str] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)
    merged: int = 0
    count: int = 0
    values: dict[tree.Path, float] = field(default_factory=dict)

    def warn_of_unmergeable(self, parts: str, notices: Notices) -> None:
        """Warn by name of what is reported for the batch, but cannot be derived from its parts."""
        for name in self.numbers:
            notices.warn(
                f"`{name}` is no mean, sum or constant over the {parts} of a batch, so it now differs from its value "
                "on the whole batch. A torchmetrics object that is given predictions and targets would keep it exact."
            )
        for name in self.tensors:
            notices.warn(f"`{name}`, which the step returns, differs when it is joined from {parts}.")


class Audit:
    """One comparison, inside a trial. What it learns goes into `learnt`.

    Args:
        step: The step.
        running: The trial.
        learnt: The rules to add to.
        reader: Reads the loss.
        trust: Take the loss as the reader gives it, and look at the rest alone.
        lenient: Let the step change state that each call overwrites.
    """

    def __init__(
        self,
        step: Step,
        running: Trial,
        learnt: LearntRules,
        reader: Reader,
        trust: bool = False,
        lenient: bool = False,
    ) -> None:
        self._step, self._running, self._learnt, self._reader, self._trust = step, running, learnt, reader, trust
        self._lenient, self._exempt = lenient, learnt.recurrent
        self.bound = tolerance(step.module, step.device)
        self.result = AuditResult()
        self._since = graph.now()
        self._groups: list[list[int]] = []
        self._chained = self._faded = False
        self._changes: list[str] = []  # found by an earlier round, so that each part now starts from the same state

    def compare(self, whole: Run | None, parts: Sequence[Run], joiner: Joiner | None = None) -> AuditResult:
        """Audit one cut. Without the `whole`, which may not fit, the rules are a guess and the result says so.

        Parts with a `joiner` of their own are windows, each of which goes on from the graph of the last.
        """
        self._chained = joiner is not None
        try:
            return self._settled(whole, parts, joiner)
        except Rejected as rejected:
            if not self._lenient or rejected.rejection.cause is not Cause.CHANGES_STATE:
                raise
        self._learnt.overwritten = self._overwritten(parts[:2])
        self._exempt = self._exempt | self._learnt.overwritten
        self._running.rewind()
        return self._settled(whole, parts, joiner)

    def _settled(self, whole: Run | None, parts: Sequence[Run], joiner: Joiner | None) -> AuditResult:
        for _ in range(5):
            self.result, self._groups = AuditResult(self._changes), []
            try:
                self._compare(whole, parts, joiner)
                return self.result
            except Again as reason:
                self._faded |= isinstance(reason, NearlyAddsUp)
                self._running.rewind()
        raise Rejected(Cause.UNREADABLE_LOSS, "the number of terms in the loss depends on the samples")

    def _overwritten(self, parts: Sequence[Run]) -> set[str]:
        """The state that the last part leaves the same, whether or not the others have run before it."""
        states = []
        for runs in (parts[-1:], parts):
            self._running.rewind()
            for run in runs:
                self.examine(run, self._fresh_metrics())  # with backward, or the state would keep a whole graph alive
            states.append(tree.map_tensors(self._state(), torch.Tensor.detach))
        alone, after = states
        return {name for name in alone.keys() & after.keys() if close(alone[name], after[name], 0)}

    def _compare(self, whole: Run | None, parts: Sequence[Run], joiner: Joiner | None) -> None:
        metrics = self._fresh_metrics()
        seen, state = self._run_parts(parts, metrics)
        scoring = [one for one in seen if one.record.terms]
        elements = "time steps" if self._chained else "samples"
        learner = RuleLearner(self._learnt.rules, self._groups, self.bound, elements, self._faded)
        learns = self._step.learns and not self._trust
        if learns and seen[0].custom and not self._chained:
            self._check_proportion(parts[0], seen[0])
        if whole is None:
            self.result.doubt = UNAUDITED
            known = self._learnt.proved and all(self._learnt.rules.match(one.record.terms) for one in scoring)
            if learns and not known:
                learner.guess(scoring)
                self._learnt.proved = False
            return
        after_parts = self._step.snapshot()
        self._running.rewind()
        own_metrics = self._fresh_metrics()
        reference = self.examine(whole, own_metrics)
        self._compare_state(self._state(), state)
        if self.result.diverged and learns and not self._chained and self._step.gradients.weigh is None:
            raise Rejected(Cause.CHANGES_STATE, f"the step changes `{self.result.changed[0]}`")
        metric_states = own_metrics.states()
        after_parts.restore()
        fed = reference.record.report["fed"].keys()
        looped = {key.split("#")[0] for one in seen for key in fed ^ one.record.report["fed"].keys()}
        if looped - self._learnt.by_sample:
            self._learnt.by_sample |= looped
            raise Again
        if learns and not self._chained and reference.signs.counts([one.signs for one in seen]):
            raise Rejected(Cause.MIXES_SAMPLES, f"the step {COUNTS}", lasting=True)
        if learns:
            learner.learn(reference, scoring)
            self.result.doubt, self._learnt.proved = learner.doubt, not learner.doubt
        self._learn_reports(reference.record, [one.record for one in seen], metrics, joiner)
        self.result.numbers += metrics.differing(metric_states, 10 * self.bound)
        if learns and not self._chained and not self.result.doubt:
            self.result.doubt = self._hidden_mixing(parts[0], seen, reference)

    def _hidden_mixing(self, first: Run, seen: list[Seen], reference: Seen) -> str | None:
        """Why the step may mix samples, although the gradients of these have added up."""
        whole, signs = reference.signs, [one.signs for one in seen]
        if whole.orders(signs) or (reference.selects and whole.ranks(signs)):
            return f"the step {ORDERS}"
        if whole.reseeds(signs):
            return f"the step {RESEEDS}"
        if extents := whole.batch_statistics(signs):
            with self._running.signs.statistics.shifted(extents):
                if self._differs(first, seen[0]):
                    return f"the gradient of a batch {statistics.DEPENDS}"
        compared = [comparison for one in seen for comparison in one.record.comparisons]
        limit = limits.of_branch(reference.record.comparisons, compared)
        if limit and self._differs(replace(first, reversed_at=limit), seen[0]):
            return f"the step tests whether a count over its samples reaches {limit:g}"
        return None

    def _differs(self, run: Run, before: Seen) -> bool:
        """Whether a part that is run again, with some number changed, has other terms or another gradient."""
        self._running.rewind()
        forms = set(self._learnt.forms)
        try:
            after = self.examine(run, self._fresh_metrics())
        except Rejected as rejected:  # a sanity check of the step's own shows no other way to the loss
            return not isinstance(rejected.rejection.error, AssertionError | ValueError)
        finally:
            self._learnt.forms = forms
        if [term.key for term in after.record.terms] != [term.key for term in before.record.terms]:
            return True
        pairs = zip(before.gradients, after.gradients, strict=True)
        return any(new.isfinite().all() and not adds_up(old, [new], self.bound) for old, new in pairs)

    def _check_proportion(self, first: Run, seen: Seen) -> None:
        """The graph is made anew, since a custom function may have overwritten what it saved."""
        after_parts = self._step.snapshot()
        self._running.rewind()
        amplified = self.examine(first, self._fresh_metrics(), AMPLIFICATION)
        after_parts.restore()
        if not all(map(is_proportional, seen.gradients, amplified.gradients)):
            reason = "an autograd function or a backward hook clips or normalises its gradient"
            raise Rejected(Cause.UNREADABLE_LOSS, reason, lasting=True)

    def _run_parts(self, parts: Sequence[Run], metrics: MetricCalls) -> tuple[list[Seen], dict[str, Any]]:
        """Run the parts one after the other, as training would. Also returns the state that they leave."""
        seen, after_first = [], None
        for part in parts:
            seen.append(self.examine(part, metrics))
            if seen[-1].record.objection and not self._chained and self._step.gradients.weigh is None:
                raise Rejected(Cause.CHANGES_STATE, seen[-1].record.objection)
            if len(seen) == 1:  # a cache or a flag that the first call sets is harmless, if later calls keep it
                after_first = self._step.snapshot() if self._changed(self._running.snapshot) else None
            elif not self.result.changed:
                self.result.changed = self._changed(after_first or self._running.snapshot)
            if self.result.changed and not self._chained and self._step.learns and not self._trust:
                if self._step.gradients.weigh is None:
                    raise Rejected(Cause.CHANGES_STATE, f"the step changes `{self.result.changed[0]}`")
                self._running.rewind()  # slices are ruled out, but the ranks still need the loss's denominators
                if not self._changes:
                    self._changes = self.result.changed
                    raise Again
        if self._running.collectives.count:
            raise Rejected(Cause.COLLECTIVE, "the step communicates with other ranks", lasting=True)
        del after_first  # like the state, it may hold a copy of a whole network
        return seen, self._state()

    def _changed(self, since: Snapshot) -> list[str]:
        return [name for name in since.changed() if name not in self._exempt]

    def _compare_state(self, whole: dict[str, Any], parts: dict[str, Any]) -> None:
        """A setting that every call gives the same value is harmless."""
        result = self.result
        result.diverged = not close(whole, parts, self.bound if result.changed else 0)
        if result.diverged:
            result.changed = result.changed or list({**parts, **whole})
        self._learnt.harmless -= set(result.changed)
        self._learnt.set_once = set() if result.changed else set(parts)
        self._learnt.harmless |= {name for name in self._learnt.set_once if isinstance(parts[name], _SETTINGS)}

    def _state(self) -> dict[str, Any]:
        """What the step has changed, apart from a recurrent layer's state and what it may overwrite."""
        changed = self._running.snapshot.new_values()
        return {name: value for name, value in changed.items() if name not in self._exempt}

    def _fresh_metrics(self) -> MetricCalls:
        snapshot = self._running.snapshot
        metrics = MetricCalls(snapshot.metrics(), self._learnt.by_sample, snapshot.lists, snapshot.collections())
        for metric in metrics.metrics.values():
            metric.reset()
        return metrics

    def examine(self, run: Run, metrics: MetricCalls, seed: float = 1.0) -> Seen:
        """Call the step, and sketch the gradient of the raw sum of each group of terms."""
        with run.around():
            return self._examine(run, metrics, seed)

    def _examine(self, run: Run, metrics: MetricCalls, seed: float) -> Seen:
        self._running.generators.restore()
        self._running.signs.begin()
        hooks: list[object] = []
        with metrics.watching(), new_hooks(hooks), Scalars(run.reversed_at) as scalars:
            result, denominator = run.call()
        signs = self._running.signs.take()
        terms = self._reader.terms(result, denominator, self._learnt.rules)
        record = Record.of(result, run.count, terms, metrics, scalars)
        settle([record])
        if not terms or self._trust:
            return Seen(record, [], signs=signs)
        found = graph.survey([edge.node for term in terms for edge in term.edges], self._since)
        if found.foreign:
            raise Rejected(Cause.UNREADABLE_LOSS, "the loss depends on a graph that was made before the step")
        selects = found.has(*_SELECTING)
        # A loop that runs once for each class looks like one over the samples, on a few samples of different classes.
        self.result.selects |= selects or any(term.in_loop for term in terms)
        if not run.reference:
            self._learnt.forms.add((frozenset(found.kinds), frozenset(term.key for term in terms)))
        if found.has("ToCopy") and graph.has_half_precision(result.loss.grad_fn):  # the step's own autocast block
            self.bound = max(self.bound, HALF_TOLERANCE)
        if not self._groups and record.value == record.value:
            with no_autocast(self._step.device), users_code():
                if graph.injects_gradient([result.loss], found):
                    reason = "an autograd function adds a gradient of its own, which each slice would repeat"
                    raise Rejected(Cause.UNREADABLE_LOSS, reason, lasting=True)
        self._groups = self._groups or _grouped(terms)
        sketch, sketches = Sketch(), []
        plain = not (hooks or found.runs_python or self._chained)  # a window's graph goes on into the last one's
        around = FadedKinks if self._faded else plain_backward if plain else nullcontext
        gradients.take(self._step.gradients.leaves)
        with no_autocast(self._step.device), gradients.consumed(self._step.gradients.leaves, sketch.add):
            for group in self._groups:
                if roots := [root for at in group if at < len(terms) for root in terms[at].gradients(seed)]:
                    edges, seeds = zip(*roots, strict=True)
                    with users_code(), around():
                        torch.autograd.backward(edges, seeds, self._chained or group is not self._groups[-1])
                sketches.append(sketch.take(len(self._step.gradients.leaves)))
        return Seen(record, sketches, found.custom, signs, selects)

    def _learn_reports(self, whole: Record, parts: list[Record], metrics: MetricCalls, joiner: Joiner | None) -> None:
        learnt, bound = self._learnt, max(self.bound / 10, 1e-5) if self.bound < 0.01 else self.bound
        combination = Combination(parts, learnt)
        value = combination.value()
        if not self._trust and whole.terms:
            if value is None or not agree(value, float(whole.value), bound) or combination.simple_value() is None:
                learnt.needs_values, value = True, None
            value = value if value is not None else combination.value()
            if value is None or not agree(value, float(whole.value), bound):
                self.result.doubt = "the value of the loss does not follow from its values in the parts"
                self.result.value_differs = True
        value = float(whole.value) if value is None else value
        self.result.count = whole.count
        self.result.values = {path: float(number) for path, number in whole.numbers.items()}
        for path, number in self.result.values.items():
            if any(path in part.numbers for part in parts):
                learnt.merges.learn(path, combination.ways(path, value), number, bound)
        for name in ("output", "fed"):
            if given := [part.report[name] for part in parts if part.report[name] is not None]:
                learnt.axes.update(growing_axes(whole.report[name], given, (name,)))
        joined = combination.whole(value, joiner)
        joined.result(metrics)
        for path in sorted(combination.merged - joined.origins.keys()):
            if learnt.merges.impossible(path):
                self.result.numbers.append(name_of(path))
            else:
                self.result.merged += 1
        mine = dict(tree.leaves(joined.report["output"], True))
        for path, leaf in tree.leaves(whole.report["output"], True):
            if not is_number(leaf) and not close(leaf, mine.get(path), 10 * self.bound):
                self.result.tensors.append(tree.dotted(("output", *path)))


def _grouped(terms: list[Term]) -> list[list[int]]:
    if len(terms) <= _SEPARATE_TERMS:
        return [[at] for at in range(len(terms))]
    groups: dict[object, list[int]] = {}
    for at, kinds in enumerate(graph.kinds_below([term.edges[0].node for term in terms])):
        groups.setdefault((terms[at].key, kinds), []).append(at)
    return list(groups.values())
