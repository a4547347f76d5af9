"""Compares the step on some samples with the step on their parts: in gradient, term by term, and in all it reports."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.join import Joiner, growing_axes, is_number
from slicewise.engine.job import Job, Result
from slicewise.engine.metrics import MetricCalls
from slicewise.engine.numbers import agree
from slicewise.engine.reader import Reader, lower_floors
from slicewise.engine.record import Combination, Plan, Record, Unsliceable, name_of, settle
from slicewise.loss import graph, weights
from slicewise.loss.compare import Sketch, close, tolerance
from slicewise.loss.scalars import Scalars
from slicewise.loss.tail import Term
from slicewise.loss.weights import Kind, Rule
from slicewise.state import gradients
from slicewise.state.trial import Trial, no_autocast

_SEPARATE_TERMS = 6  # with more, terms with graphs of the same kind share a backward pass
_SELECTING = ("Topk", "Sort", "Kthvalue", "Median", "Nanmedian")


@dataclass(frozen=True)
class Run:
    """A call of the step.

    Attributes:
        count: Its samples or time steps.
        call: Gives its result and its declared denominator.
        around: Surrounds it and its backward passes, in which a checkpoint runs layers again.
    """

    count: int
    call: Callable[[], tuple[Result, float | None]]
    around: Callable[[], AbstractContextManager[None]] = nullcontext


@dataclass
class Findings:
    """What an audit found, short of a difference in the gradient, which raises `Unsliceable`.

    Attributes:
        changed: State that the step changed.
        diverged: The parts left another state than the whole did.
        doubt: Why the samples proved too little.
        value_differs: The parts do not add up to the value of the loss.
        selects: The step picks elements by rank, which a few samples may not show.
        numbers: Logs, metrics and returned numbers that cannot be merged.
        tensors: Returned tensors that cannot be joined.
        merged: How many numbers could be merged.
    """

    changed: list[str] = field(default_factory=list)
    diverged: bool = False
    doubt: str | None = None
    value_differs: bool = False
    selects: bool = False
    numbers: list[str] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)
    merged: int = 0


@dataclass
class _Seen:
    record: Record
    gradients: list[Tensor]  # a sketch for each group of terms


class _Again(Exception):
    """The plan has learnt of a loop, which changes how runs are read."""


class Audit:
    """One comparison, inside a trial. What it learns goes into the plan.

    Args:
        job: The batch.
        running: The trial.
        plan: The plan to add to.
        reader: Reads the loss.
        trust: Take the loss as the reader gives it, and look at the rest alone.
    """

    def __init__(self, job: Job, running: Trial, plan: Plan, reader: Reader, trust: bool = False) -> None:
        self._job, self._running, self._plan, self._reader, self._trust = job, running, plan, reader, trust
        self.bound = tolerance(job.module, job.device)
        self.findings = Findings()
        self._since = graph.now()
        self._groups: list[list[int]] = []
        self._chained = False

    def compare(self, whole: Run | None, parts: Sequence[Run], joiner: Joiner | None = None) -> Findings:
        """Audit one cut. Without the `whole`, which may not fit, the rules are a guess and the findings say so.

        Parts with a `joiner` of their own are windows, each of which goes on from the graph of the last.
        """
        self._chained = joiner is not None
        for _ in range(4):
            self.findings, self._groups = Findings(), []
            try:
                self._compare(whole, parts, joiner)
                return self.findings
            except _Again:
                self._running.rewind()
        raise Unsliceable("the number of terms in the loss depends on the samples")

    def _compare(self, whole: Run | None, parts: Sequence[Run], joiner: Joiner | None) -> None:
        metrics = self._fresh_metrics()
        seen, states = [], []
        for part in parts:
            seen.append(self.examine(part, metrics))
            states.append(self._state())
            repeatable = all(type(v) in (bool, int, float, str) for v in states[0].values()) and close(
                states[0], states[-1], 0
            )
            if not repeatable:
                self.findings.changed = self.findings.changed or list(states[-1] or states[0])
            if self.findings.changed and not self._chained and self._job.learns and not self._trust:
                if self._job.weigh is None:
                    raise Unsliceable(f"the step changes `{self.findings.changed[0]}`")
                self._running.rewind()  # slices are ruled out, but the ranks still need the loss's denominators
        if self._running.collectives.count:
            raise Unsliceable("the step communicates with other ranks", lasting=True)
        if whole is None:
            self._guess([one for one in seen if one.record.terms])
            return
        after_parts = self._job.snapshot()
        self._running.rewind()
        own_metrics = self._fresh_metrics()
        reference = self.examine(whole, own_metrics)
        self.findings.diverged = not close(self._state(), states[-1], self.bound if self.findings.changed else 0)
        self.findings.changed = self.findings.changed or (
            list({**states[-1], **self._state()}) if self.findings.diverged else []
        )
        self._plan.harmless = (
            self._plan.harmless - set(self.findings.changed)
            if self.findings.changed
            else self._plan.harmless | set(states[-1])
        )
        metric_states = own_metrics.states()
        after_parts.restore()
        looped = {
            key.split("#")[0]
            for one in seen
            for key in reference.record.report["fed"].keys() ^ one.record.report["fed"].keys()
        }
        if looped - self._plan.by_sample:
            self._plan.by_sample |= looped
            raise _Again
        if self._job.learns and not self._trust:
            self._learn_rules(reference, [one for one in seen if one.record.terms])
        self._learn_reports(reference.record, [one.record for one in seen], metrics, joiner)
        self.findings.numbers += metrics.differing(metric_states, 10 * self.bound)

    def _state(self) -> dict[str, Any]:
        """What the step has changed, apart from the attributes that hold a recurrent layer's state."""
        changed = self._running.snapshot.new_values()
        return {name: value for name, value in changed.items() if name not in self._plan.recurrent}

    def _fresh_metrics(self) -> MetricCalls:
        metrics = MetricCalls(self._job.module, self._plan.by_sample, self._running.snapshot.lists)
        for metric in metrics.metrics.values():
            metric.reset()
        return metrics

    def examine(self, run: Run, metrics: MetricCalls) -> _Seen:
        """Call the step, and sketch the gradient of the raw sum of each group of terms."""
        with run.around():
            return self._examine(run, metrics)

    def _examine(self, run: Run, metrics: MetricCalls) -> _Seen:
        self._running.generators.restore()
        with metrics.watching(), Scalars() as scalars:
            result, denominator = run.call()
        terms = self._reader.terms(result, denominator, self._plan.rules)
        record = Record.of(result, run.count, terms, metrics, scalars)
        settle([record])
        if not terms or self._trust:
            return _Seen(record, [])
        found = graph.survey([edge.node for term in terms for edge in term.edges], self._since)
        if found.foreign:
            raise Unsliceable("the loss depends on a graph that was made before the step")
        self.findings.selects |= found.has(*_SELECTING)
        self._groups = self._groups or _grouped(terms)
        sketch, sketches = Sketch(), []
        gradients.take(self._job.leaves)
        with no_autocast(self._job.device), gradients.consumed(self._job.leaves, sketch.add):
            for group in self._groups:
                if roots := [root for at in group if at < len(terms) for root in terms[at].gradients(1.0)]:
                    edges, seeds = zip(*roots, strict=True)
                    torch.autograd.backward(edges, seeds, retain_graph=self._chained or group is not self._groups[-1])
                sketches.append(sketch.take(len(self._job.leaves)))
        return _Seen(record, sketches)

    def _learn_rules(self, whole: _Seen, parts: list[_Seen]) -> None:
        terms, records = whole.record.terms, [part.record for part in parts]
        if not terms or len(parts) < 2:
            self.findings.doubt = "the step returned no loss for the audited samples"
            if not self._plan.rules.by_key:
                raise Unsliceable(self.findings.doubt)
            return
        self._learn_loops([whole.record, *records])
        rules: dict[int, Rule] = {}
        for index, group in enumerate(self._groups):
            unknown = next((terms[at].name for at in group if not terms[at].understood), None)
            constant = self._is_constant(whole.gradients[index], [part.gradients[index] for part in parts], unknown)
            for at in group:
                for _ in range(2):
                    pieces, sizes = [record.terms[at] for record in records], [record.count for record in records]
                    rule = weights.learn(terms[at], pieces, sizes, constant, max(self.bound / 100, 1e-6))
                    if rule is not None:
                        rules[at] = rule
                        break
                    for record in (whole.record, *records):
                        lower_floors(record, None)
                else:
                    raise Unsliceable("a factor of the loss is neither a constant nor a count")
                if any(
                    power < 0 and not factor for factor, power in zip(terms[at].factors, terms[at].powers, strict=True)
                ):
                    self.findings.doubt = "the audited samples had nothing to score"
        self._adopt(terms, rules)

    def _adopt(self, terms: list[Term], rules: dict[int, Rule]) -> None:
        self._plan.rules.by_key = {term.key: [] for term in terms}
        for at, term in enumerate(terms):
            self._plan.rules.by_key[term.key].append(rules[at])

    def _learn_loops(self, records: list[Record]) -> None:
        """A term whose number of copies varies comes from a loop over the samples or the time steps."""
        counts, loops = [Counter(term.key for term in record.terms) for record in records], self._plan.rules.loops
        varying = {key for key in counts[0] if len({count[key] for count in counts}) > 1}
        looping = {key for key in varying if counts[0][key] == sum(count[key] for count in counts[1:])} - loops.keys()
        if looping and all(count[key] for key in looping for count in counts):
            loops.update(dict.fromkeys(looping, True))
            raise _Again
        if any([term.key for term in record.terms] != [term.key for term in records[0].terms] for record in records):
            raise Unsliceable("the loss does not have the same terms in every slice")
        for term in (term for record in records for term in record.terms):
            key = term.name.removesuffix(" in a loop"), term.powers
            if loops.get(key) and any(twin != term.factors for twin in term.twins):
                loops[key] = False
                raise _Again

    def _is_constant(self, whole: Tensor, parts: list[Tensor], unknown: str | None) -> bool:
        """Whether a raw sum ignores the batch. Otherwise it must add up over the parts."""
        norms = [float(part.norm()) for part in parts]
        if whole.any() and all((part - whole).norm() <= 1e-6 * whole.norm() for part in parts):
            return True
        if unknown:
            reason = f"the loss passes through `{unknown}`, which is not a sum or a mean"
            raise Unsliceable(reason, lasting=bool(whole.any() and whole.isfinite().all()))
        difference = float((whole - torch.stack(parts).sum(0)).norm())
        if difference > self.bound * sum(norms):
            raise Unsliceable(
                f"the loss compares or mixes {'time steps' if self._chained else 'samples'}", lasting=True
            )
        if difference != difference and whole.isfinite().all():
            raise Unsliceable("the gradient of a part is not finite")
        if sum(norm > 0 for norm in norms) < 2 or difference != difference:
            self.findings.doubt = "a term of the loss had no gradient in the audit"
        return False

    def _guess(self, parts: list[_Seen]) -> None:
        """With single samples only, take the first axis of each mean, and divisors that vary, for counts."""
        self.findings.doubt = "two samples do not fit at once, so the loss could not be audited"
        if not self._job.learns or self._trust:
            return
        if len(parts) < 2 or len({tuple(term.key for term in part.record.terms) for part in parts}) > 1:
            raise Unsliceable(self.findings.doubt)
        terms, rules = parts[0].record.terms, {}
        for index, group in enumerate(self._groups):
            first = parts[0].gradients[index]
            constant = bool(first.any()) and all(torch.allclose(part.gradients[index], first) for part in parts)
            for at in group:
                term, kinds = terms[at], []
                for position, power in enumerate(term.powers):
                    values = {float(part.record.terms[at].factors[position]) for part in parts}
                    counts = power < 0 and not constant and (position == term.outer or len(values) > 1 or values == {1})
                    if not constant and (
                        not first.any() or not term.understood or (power < 0 and not counts and position < term.outer)
                    ):
                        raise Unsliceable(self.findings.doubt)
                    kinds.append(Kind.ADDS if counts else Kind.SAME)
                rules[at] = Rule(tuple(kinds), (0.0,) * len(kinds), constant)
        self._adopt(terms, rules)

    def _learn_reports(self, whole: Record, parts: list[Record], metrics: MetricCalls, joiner: Joiner | None) -> None:
        plan, bound = self._plan, max(self.bound / 10, 1e-5) if self.bound < 0.01 else self.bound
        combination = Combination(parts, plan)
        value = combination.value()
        if not self._trust and whole.terms:
            if value is None or not agree(value, float(whole.value), bound) or combination.simple_value() is None:
                plan.needs_values, value = True, None
            value = value if value is not None else combination.value()
            if value is None or not agree(value, float(whole.value), bound):
                self.findings.doubt = "the value of the loss does not follow from its values in the parts"
                self.findings.value_differs = True
        value = float(whole.value) if value is None else value
        for path, number in whole.numbers.items():
            if any(path in part.numbers for part in parts):
                plan.merges.learn(path, combination.ways(path, value), float(number), bound)
        for name in ("output", "fed"):
            if given := [part.report[name] for part in parts if part.report[name] is not None]:
                plan.axes.update(growing_axes(whole.report[name], given, (name,)))
        joined = combination.whole(value, joiner)
        joined.result(metrics)
        for path in sorted(combination.merged - joined.origins.keys()):
            if plan.merges.impossible(path):
                self.findings.numbers.append(name_of(path))
            else:
                self.findings.merged += 1
        mine = dict(tree.leaves(joined.report["output"], True))
        for path, leaf in tree.leaves(whole.report["output"], True):
            if not is_number(leaf) and not close(leaf, mine.get(path), 10 * self.bound):
                self.findings.tensors.append(tree.dotted(("output", *path)))


def _grouped(terms: list[Term]) -> list[list[int]]:
    if len(terms) <= _SEPARATE_TERMS:
        return [[at] for at in range(len(terms))]
    groups: dict[object, list[int]] = {}
    for at, kinds in enumerate(graph.kinds_below([term.edges[0].node for term in terms])):
        groups.setdefault((terms[at].key, kinds), []).append(at)
    return list(groups.values())
