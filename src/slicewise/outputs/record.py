"""What is kept of one call of the step, and what audits have learnt about such records."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.join import is_number
from slicewise.batch.tree import Path
from slicewise.errors import Notices
from slicewise.loss import weights
from slicewise.loss.limits import Comparison
from slicewise.loss.scalars import Scalars
from slicewise.loss.tail import Scalar, Term, scalar, to_floats
from slicewise.loss.weights import Rules
from slicewise.memory.cuda_graphs import keep
from slicewise.outputs.metrics import MetricCalls, Origin
from slicewise.outputs.numbers import Merges
from slicewise.step.result import Log, StepResult


@dataclass
class LearntRules:
    """What audits have found out about cutting a step one way: into slices, or into windows.

    Attributes:
        rules: For the terms of the loss.
        proved: They come from a comparison with a reference, and are no guess.
        merges: For logged and returned numbers.
        axes: For returned tensors.
        by_sample: Metrics and lists that are fed numbers in a loop.
        needs_values: The value of the loss does not follow from its values in the parts, but from its terms'.
        harmless: State that the step sets to the same value however often it runs.
        set_once: The same for state that may depend on the batch, so that it is harmless in the audited batch only.
        overwritten: State that each call replaces, whatever it held before, as in `self.attention = weights`. It is
            known only once the last resort of slices needs it.
        forms: The kinds of operations and the terms of each loss that was audited.
        recurrent: Attributes in which the step keeps a recurrent layer's state, as in `self.hidden`.
    """

    rules: Rules = field(default_factory=Rules)
    proved: bool = False
    merges: Merges = field(default_factory=Merges)
    axes: dict[Path, int | None] = field(default_factory=dict)
    by_sample: set[str] = field(default_factory=set)
    needs_values: bool = False
    harmless: set[str] = field(default_factory=set)
    set_once: set[str] = field(default_factory=set)
    overwritten: set[str] = field(default_factory=set)
    forms: set[tuple[frozenset[type], frozenset[object]]] = field(default_factory=set)
    recurrent: set[str] = field(default_factory=set)

    def denominators(self, record: "Record") -> list[float] | None:
        """What each term of a record's loss is a mean over, if that is known."""
        rules = self.rules.match(record.terms)
        return weights.denominators(rules, record.terms) if rules else None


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
        comparisons: The step's comparisons of scalars, if those were recorded.
        unsettled: The numbers that had to be merged by a guess, with how far off it may be.
        objection: Why the step did on this part what it would not do on the whole batch, if it did.
        doubt: Why the parts that it was combined from may have had wrong weights, if they may.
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
    comparisons: list[Comparison] = field(default_factory=list)
    unsettled: dict[Path, float] = field(default_factory=dict)
    objection: str | None = None
    doubt: str | None = None

    @classmethod
    def of(
        cls, result: StepResult, count: int, terms: list[Term], metrics: MetricCalls, seen: Scalars | None
    ) -> "Record":
        """Keep what one call gave."""
        logs, repeats = {}, Counter[str]()
        for log in result.logs:
            logs[f"{log.name}#{repeats[log.name]}"] = log
            repeats[log.name] += 1
        sources: dict[Path, Any] = {("logs", key, "value"): log.source for key, log in logs.items()}
        sources.update(tree.leaves(result.output, path=("output",)))
        report = {
            "output": tree.map_tensors(result.output, keep, objects=True),
            "logs": {
                key: {"value": log.value, "batch_size": log.options.get("batch_size")} for key, log in logs.items()
            },
            "fed": metrics.fed,
        }
        loss = keep(result.loss) if terms else None
        read = [log.name for log in result.logs if log.read_back]
        return cls(
            count=count,
            loss=loss,
            value=math.nan if loss is None else scalar(loss),
            terms=[replace(term, edges=[]) for term in terms],
            report=report,
            logs={key: replace(log, source=None) for key, log in logs.items()},
            numbers=numbers_in(report),
            origins={path: origin for path, source in sources.items() if (origin := metrics.origin(source))},
            parts=[_part(term, seen) for term in terms] if seen else None,
            divisors=seen.divisors if seen else [],
            quotients=seen.quotients if seen else [],
            comparisons=seen.comparisons if seen else [],
            objection=f"the step reads back its log `{read[0]}`" if read else metrics.objection,
        )

    def result(self, metrics: MetricCalls) -> StepResult:
        """Finish the metrics, and give what the step would have given for all of this record."""
        returned = metrics.finish(self.report["fed"])
        report = tree.replace(self.report, {path: returned[o] for path, o in self.origins.items() if o in returned})
        logs = []
        for key, log in self.logs.items():
            value, size = report["logs"][key]["value"], report["logs"][key]["batch_size"]
            options = log.options if size is None else {**log.options, "batch_size": round(float(size))}
            logs.append(replace(log, value=value, options=options))
        return StepResult(self.loss, report["output"], logs)

    def guessed(self) -> list[str]:
        """The names of the numbers that were merged by a guess which may be noticeably off."""
        return [name_of(path) for path, gap in self.unsettled.items() if gap > 1e-3]

    def warn_of_guesses(self, parts: str, notices: Notices) -> None:
        """Warn of those numbers by name."""
        for name in self.guessed():
            notices.warn(f"No audit has shown how `{name}` adds up over {parts}, so its value is a guess.")


def name_of(path: Path) -> str:
    """What the user calls the number at a path in a report."""
    return tree.dotted(path) if path[0] == "output" else path[1].split("#")[0]


def numbers_in(report: Any) -> dict[Path, Scalar]:
    """The single numbers in a report."""
    return {path: scalar(leaf) for path, leaf in tree.leaves(report, True) if is_number(leaf)}


def _part(term: Term, seen: Scalars) -> Scalar:
    return seen.value_of(term) * weights.coefficient(term.factors[: term.outer], term.powers[: term.outer])


def settle(records: Sequence[Record], others: Iterable[list[Scalar]] = ()) -> None:
    """Bring the numbers of records, and some other lists of numbers, to the host. It is a batch's one sync."""
    values = [[record.value, *record.numbers.values()] for record in records]
    lists = [*values, *others]
    for record in records:
        lists += [record.parts or [], record.divisors, record.quotients, *(one.operands for one in record.comparisons)]
        lists += [factors for term in record.terms for factors in (term.factors, *term.twins)]
    fetched = iter(to_floats([number for numbers in lists for number in numbers]))
    for numbers in lists:
        numbers[:] = [next(fetched) for _ in numbers]
    for record, (value, *numbers) in zip(records, values, strict=True):
        record.value, record.numbers = value, dict(zip(record.numbers, numbers, strict=True))
