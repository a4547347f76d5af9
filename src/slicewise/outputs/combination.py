"""Combines the records of the parts of a batch into the record of the whole."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from slicewise.batch.join import Joiner
from slicewise.batch.tree import Path
from slicewise.loss import limits, weights
from slicewise.loss.tail import Term
from slicewise.loss.weights import Rule
from slicewise.outputs.numbers import BY_DIVISOR, OWN_DIVISOR, agree, ways
from slicewise.outputs.reader import floors, lower_floors
from slicewise.outputs.record import LearntRules, Record, numbers_in
from slicewise.rejection import Cause, Rejected

_SETTLED = 1e-5  # an audit could not tell ways apart that are closer than this


class Combination:
    """The settled records of the parts of a whole, and what they add up to.

    Raises:
        Rejected: A factor that should be constant is not.
    """

    def __init__(self, records: Sequence[Record], learnt: LearntRules) -> None:
        self.records, self.learnt = records, learnt
        self.scoring = [record for record in records if record.terms]
        first = self.scoring[0].terms if self.scoring else []
        rules = learnt.rules.match(first)
        if rules is None or any([t.key for t in r.terms] != [t.key for t in first] for r in self.scoring):
            raise Rejected(Cause.UNREADABLE_LOSS, "the loss does not have the same terms in every slice")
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
            raise Rejected(Cause.UNREADABLE_LOSS, "a factor of the loss differs between slices, and is no count")
        return replace(parts[0], factors=list(factors), twins=[])

    def doubt(self) -> str | None:
        """Why the weights may be wrong: the parts and the whole do not all stay clear of a count's limit."""
        for at, rule in enumerate(self.rules if len(self.records) > 1 else ()):
            for position, own in rule.limits.items():
                terms = [self.terms[at], *(record.terms[at] for record in self.scoring)]
                if limit := limits.reached(own, [term.factors[position] for term in terms]):
                    return f"a count in the loss reaches its limit of {limit:g}, where it no longer adds up"
        return next((record.doubt for record in self.records if record.doubt), None)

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
        if simple is not None and not (self.learnt.needs_values and self.scoring):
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
            merged, gap = self.learnt.merges.merge(path, self.ways(path, value))
            if gap > _SETTLED and path not in origins:
                unsettled[path] = max(gap, unsettled.get(path, 0))
            return _like(parts[0], merged)

        joiner = replace(joiner or Joiner([record.count for record in records]), axes=self.learnt.axes, number=number)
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
            numbers=numbers_in(report),
            origins=origins,
            parts=list(parts) if (parts := self.parts()) is not None else None,
            divisors=[sum(map(float, column)) for column in zip(*divisors, strict=False)],
            quotients=[self._quotient(at) for at in range(min(map(len, divisors)))],
            unsettled=unsettled,
            objection=next((record.objection for record in records if record.objection), None),
            doubt=self.doubt(),
        )


def combine(records: list[Record], learnt: LearntRules, joiner: Joiner, accept_doubt: bool) -> Record | None:
    """The record of a whole, or None if it turns out that the terms' values must be recorded.

    Raises:
        Rejected: The parts leave a doubt, and `accept_doubt` is off.
    """
    scoring = [record for record in records if record.terms]
    if scoring and len(scoring) < len(records) and not accept_doubt:
        raise Rejected(Cause.DOUBT, "the step returned no loss for some slices")
    rules = learnt.rules.match(scoring[0].terms) if scoring else None
    doubtful = [r for r in scoring if rules and len(records) > 1 and len(r.terms) == len(rules) and floors(r, rules)]
    if doubtful and not accept_doubt:
        raise Rejected(Cause.DOUBT, "a slice's loss is divided by 1 or less, which may be a floor and not a count")
    resolved = [lower_floors(record, rules) for record in doubtful]
    combination = Combination(records, learnt)
    if not accept_doubt and (doubt := combination.doubt()):
        raise Rejected(Cause.DOUBT, doubt)
    value = combination.value() if all(resolved) else None
    if value is None:
        learnt.needs_values = True
        return None
    return combination.whole(value, joiner)


def _like(example: Any, value: float) -> Any:
    if isinstance(example, Tensor):
        whole = example.is_floating_point() or float(value).is_integer()
        return torch.full_like(example, value, dtype=None if whole else torch.get_default_dtype())
    return type(example)(value) if isinstance(example, float) or float(value).is_integer() else value
