"""What is kept of one call of the step, and how the records of parts combine into that of the whole."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.join import Joiner, is_number
from slicewise.batch.tree import Path
from slicewise.engine.job import Log, Result
from slicewise.engine.metrics import MetricCalls, Origin
from slicewise.engine.numbers import BY_DIVISOR, OWN_DIVISOR, Merges, agree, ways
from slicewise.loss import weights
from slicewise.loss.scalars import Scalars
from slicewise.loss.tail import Scalar, Term, scalar, to_floats
from slicewise.loss.weights import Rule, Rules

_SETTLED = 1e-5  # an audit could not tell ways apart that are closer than this


class Unsliceable(Exception):
    """Weighted slices would not give the result of the whole batch. The message says why.

    Attributes:
        lasting: The reason is the form of the loss, not something about this batch.
        doubt: They probably would, but this cannot be shown.
    """

    def __init__(self, reason: str, lasting: bool = False, doubt: bool = False) -> None:
        super().__init__(reason)
        self.lasting, self.doubt = lasting, doubt


@dataclass
class Plan:
    """What audits have found out about cutting a step one way: into slices, or into windows.

    Attributes:
        rules: For the terms of the loss.
        merges: For logged and returned numbers.
        axes: For returned tensors.
        by_sample: Metrics and lists that are fed numbers in a loop.
        needs_values: The value of the loss does not follow from its values in the parts, but from its terms'.
        harmless: State that the step sets to the same value however often it runs.
        recurrent: Attributes in which the step keeps a recurrent layer's state, as in `self.hidden`.
    """

    rules: Rules = field(default_factory=Rules)
    merges: Merges = field(default_factory=Merges)
    axes: dict[Path, int | None] = field(default_factory=dict)
    by_sample: set[str] = field(default_factory=set)
    needs_values: bool = False
    harmless: set[str] = field(default_factory=set)
    recurrent: set[str] = field(default_factory=set)


@dataclass
class Record:
    """One call of the step, or several combined, without any graph.

    Attributes:
        count: Its samples, or its time steps.
        loss: Its loss, if it has one.
        value: The same as a number.
        terms: The terms of the loss.
        report: A nest of what else it gave: its `output`, its `logs`, and what it `fed` to metrics and lists.
        logs: Its calls of `self.log`, under their keys in the report.
        numbers: The single numbers in the report.
        origins: For those that a metric returned, the call.
        parts: What each term adds to the loss, if that was recorded.
        divisors: What the step divided scalars by, if that was recorded.
        quotients: What those divisions gave.
        unsettled: The numbers that had to be merged by a guess, with how far off it may be.
    """

    count: int
    loss: Tensor | None
    value: Scalar
    terms: list[Term]
    report: dict[str, Any]
    logs: dict[str, Log]
    numbers: dict[Path, Scalar]
    origins: dict[Path, Origin]
    parts: list[Scalar] | None = None
    divisors: list[Scalar] = field(default_factory=list)
    quotients: list[Scalar] = field(default_factory=list)
    unsettled: dict[Path, float] = field(default_factory=dict)

    @classmethod
    def of(cls, result: Result, count: int, terms: list[Term], metrics: MetricCalls, seen: Scalars | None) -> "Record":
        """Keep what one call gave."""
        logs, repeats = {}, Counter[str]()
        for log in result.logs:
            logs[f"{log.name}#{repeats[log.name]}"] = log
            repeats[log.name] += 1
        sources: dict[Path, Any] = {("logs", key, "value"): log.source for key, log in logs.items()}
        sources.update(tree.leaves(result.output, path=("output",)))
        report = {
            "output": tree.map_tensors(result.output, Tensor.detach, objects=True),
            "logs": {
                key: {"value": log.value, "batch_size": log.options.get("batch_size")} for key, log in logs.items()
            },
            "fed": metrics.fed,
        }
        loss = result.loss.detach() if terms else None
        return cls(
            count=count,
            loss=loss,
            value=math.nan if loss is None else scalar(loss),
            terms=[replace(term, edges=[]) for term in terms],
            report=report,
            logs={key: replace(log, source=None) for key, log in logs.items()},
            numbers=_numbers(report),
            origins={path: origin for path, source in sources.items() if (origin := metrics.origin(source))},
            parts=[_part(term, seen) for term in terms] if seen else None,
            divisors=seen.divisors if seen else [],
            quotients=seen.quotients if seen else [],
        )

    def result(self, metrics: MetricCalls) -> Result:
        """Finish the metrics, and give what the step would have given for all of this record."""
        returned = metrics.finish(self.report["fed"])
        report = tree.replace(self.report, {path: returned[o] for path, o in self.origins.items() if o in returned})
        logs = []
        for key, log in self.logs.items():
            value, size = report["logs"][key]["value"], report["logs"][key]["batch_size"]
            options = log.options if size is None else {**log.options, "batch_size": round(float(size))}
            logs.append(replace(log, value=value, options=options))
        return Result(self.loss, report["output"], logs)


def name_of(path: Path) -> str:
    """What the user calls the number at a path in a report."""
    return tree.dotted(path) if path[0] == "output" else path[1].split("#")[0]


def _numbers(report: Any) -> dict[Path, Scalar]:
    return {path: scalar(leaf) for path, leaf in tree.leaves(report, True) if is_number(leaf)}


def _part(term: Term, seen: Scalars) -> Scalar:
    return seen.value_of(term) * weights.coefficient(term.factors[: term.outer], term.powers[: term.outer])


def settle(records: Sequence[Record], others: Iterable[list[Scalar]] = ()) -> None:
    """Bring the numbers of records, and some other lists of numbers, to the host. It is a batch's one sync."""
    values = [[record.value, *record.numbers.values()] for record in records]
    lists = [*values, *others]
    for record in records:
        lists += [record.parts or [], record.divisors, record.quotients]
        lists += [factors for term in record.terms for factors in (term.factors, *term.twins)]
    fetched = iter(to_floats([number for numbers in lists for number in numbers]))
    for numbers in lists:
        numbers[:] = [next(fetched) for _ in numbers]
    for record, (value, *numbers) in zip(records, values, strict=True):
        record.value, record.numbers = value, dict(zip(record.numbers, numbers, strict=True))


class Combination:
    """The settled records of the parts of a whole, and what they add up to.

    Raises:
        Unsliceable: A factor that should be constant is not.
    """

    def __init__(self, records: Sequence[Record], plan: Plan) -> None:
        self.records, self.plan = records, plan
        self.scoring = [record for record in records if record.terms]
        first = self.scoring[0].terms if self.scoring else []
        rules = plan.rules.match(first)
        if rules is None or any([t.key for t in r.terms] != [t.key for t in first] for r in self.scoring):
            raise Unsliceable("the loss does not have the same terms in every slice")
        self.rules: list[Rule] = rules
        self.terms = [self._total(position, rule) for position, rule in enumerate(rules)]
        self.shares = [
            [weights.share(rule, record.terms[position], term) if record.terms else 0.0 for record in records]
            for position, (rule, term) in enumerate(zip(rules, self.terms, strict=True))
        ]
        self.merged: set[Path] = set()
        self._varying = [position for position, rule in enumerate(rules) if not rule.constant]

    def _total(self, position: int, rule: Rule) -> Term:
        parts = [record.terms[position] for record in self.scoring]
        factors = weights.totals(rule, parts)
        if factors is None or any(twin != part.factors for part in parts for twin in part.twins):
            raise Unsliceable("a factor of the loss differs between slices, and is no count")
        return replace(parts[0], factors=list(factors), twins=[])

    def simple_value(self) -> float | None:
        """The loss of the whole from the losses of the parts, if one weight for each part is enough."""
        counts = [record.count if record.terms else 0 for record in self.records]
        lead = self.shares[self._varying[0]] if self._varying else [count / sum(counts) for count in counts]
        if not any(lead):  # nothing was scored at all
            return float(self.scoring[0].value)
        for position, shares in enumerate(self.shares):
            if position in self._varying:
                same = all(agree(ours, theirs, 1e-7) for ours, theirs in zip(shares, lead, strict=True))
            else:
                same = agree(sum(lead), 1, 1e-7) and all(agree(share, 1, 1e-7) for share in shares if share)
            if not same:
                return None
        return sum(share * float(record.value) for share, record in zip(lead, self.records, strict=True) if share)

    def parts(self) -> list[float] | None:
        """What each term that depends on the batch adds to the loss of the whole, if the parts recorded theirs."""
        if any(record.parts is None for record in self.scoring):
            return None
        return [
            sum(share * float((r.parts or [])[at]) for share, r in zip(shares, self.records, strict=True) if share)
            for at, shares in enumerate(self.shares)
        ]

    def value(self) -> float | None:
        """The loss of the whole; None if that needs the values of the terms, and they were not recorded."""
        simple = self.simple_value() if self.scoring else math.nan
        if simple is not None and not (self.plan.needs_values and self.scoring):
            return simple
        parts = self.parts()
        if parts is None:
            return None
        # What is left (weight decay, numbers without a gradient) is averaged.
        rests = [
            (float(r.value) - sum(float((r.parts or [])[at]) for at in self._varying), r.count) for r in self.scoring
        ]
        rests = [(rest, count) for rest, count in rests if math.isfinite(rest)] or [(0.0, 1)]
        rest = sum(rest * count for rest, count in rests) / sum(count for _, count in rests)
        return sum(parts[at] for at in self._varying) + rest

    def ways(self, path: Path, loss: float) -> dict[str, float]:
        """Each way to merge the number at a path."""
        records = self.records
        values = [None if (value := record.numbers.get(path)) is None else float(value) for record in records]
        by: dict[str, Sequence[float | None]] = {f"term {at}": self.shares[at] for at in self._varying[:16]}
        by["samples"] = [record.count for record in records]
        if path[0] == "logs" and path[-1] == "value":
            by["batch_size"] = [float(record.numbers.get((*path[:-1], "batch_size"), 0)) for record in records]
        for at in range(min(64, *(len(record.divisors) for record in records))):
            by[f"{BY_DIVISOR} {at}"] = [float(record.divisors[at]) for record in records]
        is_loss = self.scoring and all(
            agree(value, float(r.value), 1e-6)
            for value, r in zip(values, records, strict=True)
            if r.terms and value is not None
        )
        found = ways(values, by)
        own = next((at for at in range(min(len(r.quotients) for r in records)) if self._is_quotient(values, at)), None)
        if own is not None:
            found = {OWN_DIVISOR: self._quotient(own), **found}
        return {"loss": loss, **found} if is_loss else found

    def _is_quotient(self, values: Sequence[float | None], at: int) -> bool:
        pairs = zip(values, self.records, strict=True)
        return any(values) and all(v is not None and agree(v, float(r.quotients[at]), 1e-7) for v, r in pairs)

    def _quotient(self, at: int) -> float:
        """What a division would give for the whole, if its divisor is a count."""
        pairs = [(float(r.quotients[at]), float(r.divisors[at])) for r in self.records if r.divisors[at]]
        return sum(value * count for value, count in pairs) / (sum(count for _, count in pairs) or math.nan)

    def whole(self, value: float, joiner: Joiner | None = None) -> Record:
        """The record of the whole, given its loss."""
        records, unsettled = self.records, {path: gap for r in self.records for path, gap in r.unsettled.items()}
        origins = {path: origin for record in records for path, origin in record.origins.items()}

        def number(path: Path, parts: Sequence[Any]) -> Any:
            self.merged.add(path)
            merged, gap = self.plan.merges.merge(path, self.ways(path, value))
            if gap > _SETTLED and path not in origins:
                unsettled[path] = max(gap, unsettled.get(path, 0))
            return _like(parts[0], merged)

        joiner = replace(joiner or Joiner([record.count for record in records]), axes=self.plan.axes, number=number)
        report = {
            name: joiner.join([r.report[name] for r in records if r.report[name] is not None] or [None], (name,))
            for name in ("output", "logs", "fed")
        }
        loss, divisors = self.scoring[0].loss if self.scoring else None, [record.divisors for record in records]
        return Record(
            count=sum(record.count for record in records),
            loss=None if loss is None else torch.full_like(loss, value),
            value=value,
            terms=self.terms,
            report=report,
            logs={key: log for record in records for key, log in record.logs.items()},
            numbers=_numbers(report),
            origins=origins,
            parts=list(parts) if (parts := self.parts()) is not None else None,
            divisors=[sum(map(float, column)) for column in zip(*divisors, strict=False)],
            quotients=[self._quotient(at) for at in range(min(map(len, divisors)))],
            unsettled=unsettled,
        )


def _like(example: Any, value: float) -> Any:
    if isinstance(example, Tensor):
        whole = example.is_floating_point() or float(value).is_integer()
        return torch.full_like(example, value, dtype=None if whole else torch.get_default_dtype())
    return type(example)(value) if isinstance(example, float) or float(value).is_integer() else value
