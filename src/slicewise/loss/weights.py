"""From the factors that a term has in each slice to those that it has in the whole batch."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import cast

import torch
from torch import Tensor

from slicewise.loss.tail import Key, Scalar, Term

_EPSILON = 1e-3  # the largest number that is taken for a guard against dividing by zero


class Kind(Enum):
    """How a factor of the whole follows from those of the parts."""

    SAME = "a constant"
    ADDS = "a count"
    INVERSE = "one over a count"


@dataclass(frozen=True)
class Rule:
    """What an audit found out about a term.

    Attributes:
        kinds: The kind of each factor.
        offsets: What each count has added to it, as in `count + 1e-8`.
        constant: Its raw sum does not depend on the batch, as with weight decay.
        by_samples: Its counts are those of the samples.
        limits: By position, the limits of the factors that have any.
    """

    kinds: tuple[Kind, ...]
    offsets: tuple[float, ...] = field(compare=False)
    constant: bool = False
    by_samples: bool = field(default=False, compare=False)
    limits: Mapping[int, frozenset[float]] = field(default_factory=dict, compare=False)

    def counts(self, factors: Sequence[Scalar], powers: Sequence[int]) -> Iterator[tuple[int, Scalar, int]]:
        """The position, value and power of each count among a term's factors."""
        for position, (kind, factor, power) in enumerate(zip(self.kinds, factors, powers, strict=True)):
            if kind is Kind.ADDS:
                yield position, factor, power
            elif kind is Kind.INVERSE:
                yield position, _inverse(factor), -power


@dataclass
class Rules:
    """The rules of all the terms of a loss, its loops (see `tail.fold`), and the keys that unlike terms have shared."""

    by_key: dict[Key, list[Rule]] = field(default_factory=dict)
    loops: dict[Key, bool] = field(default_factory=dict)
    mixed: set[Key] = field(default_factory=set)

    def match(self, terms: Sequence[Term]) -> list[Rule] | None:
        """The rule of each term, or None if this is not the loss that was audited. A loop may have grown."""
        found, seen, numbers = [], Counter[Key](), Counter(term.key for term in terms)
        for term in terms:
            rules = self.by_key.get(term.key, [])
            if len(rules) != numbers[term.key] and (len(rules) < 2 or term.key in self.mixed):
                return None
            found.append(rules[min(seen[term.key], len(rules) - 1)])
            seen[term.key] += 1
        return found


def numbers(term: Term) -> list[float]:
    """The factors of a term that have been brought to the host."""
    return cast(list[float], term.factors)


def learn(
    whole: Term,
    parts: Sequence[Term],
    sizes: Sequence[float],
    constant: bool,
    bound: float,
    earlier: Rule | None = None,
) -> Rule | None:
    """The rule that gives the factors of the whole from those of the parts, if there is one.

    A count that an `earlier` audit found stays one, even if these samples all leave it at its floor.
    """
    kinds, offsets, by_samples = [], [], True
    for position, factor in enumerate(numbers(whole)):
        values = [numbers(part)[position] for part in parts]
        empty = whole.powers[position] < 0 and not factor
        if earlier and position in floored(earlier, whole) and values == [factor] * len(values):
            kinds.append(earlier.kinds[position])
            offsets.append(earlier.offsets[position])
            by_samples &= earlier.by_samples
            continue
        if not empty and all(math.isclose(value, factor, rel_tol=bound) for value in values):
            kinds.append(Kind.SAME)
            offsets.append(0.0)
            continue
        for kind, change in ((Kind.ADDS, float), (Kind.INVERSE, _inverse)):
            counts, count = [float(change(value)) for value in values], float(change(factor))
            offset = (sum(counts) - count) / (len(counts) - 1)
            if abs(offset) <= max(bound * abs(count), min(1.01 * _EPSILON, _EPSILON * abs(count))):
                kinds.append(kind)
                offsets.append(offset if 0 < offset <= 1.01 * _EPSILON else 0.0)
                by_samples &= all(math.isclose(c, size, rel_tol=bound) for c, size in zip(counts, sizes, strict=True))
                break
        else:
            return None
    return Rule(tuple(kinds), tuple(offsets), constant, by_samples)


def totals(rule: Rule, parts: Sequence[Term]) -> list[float] | None:
    """The factors of the whole, or None if a constant differs between the parts."""
    found = []
    for position, (kind, offset) in enumerate(zip(rule.kinds, rule.offsets, strict=True)):
        values = [numbers(part)[position] for part in parts]
        if kind is Kind.SAME:
            if not all(math.isclose(value, values[0], rel_tol=1e-6) for value in values):
                return None
            found.append(values[0])
            continue
        counts = values if kind is Kind.ADDS else [float(_inverse(value)) for value in values]
        # The epsilon of an empty slice counts for nothing.
        real = [count - offset for count in counts if abs(count) > min(_EPSILON, 1e-5 * abs(sum(counts)))]
        count = sum(real) + offset if real and any(abs(c) > _EPSILON for c in counts) else max(counts)
        found.append(count if kind is Kind.ADDS else float(_inverse(count)))
    return found


def floored(rule: Rule | None, term: Term) -> list[int]:
    """The positions of divisors so small that they may be a floor, as in `count.clamp(min=1)`, not a count."""
    rule = rule or Rule(tuple(Kind.ADDS if power < 0 else Kind.SAME for power in term.powers), ())
    counts = rule.counts(term.factors, term.powers)
    return [at for at, count, power in counts if at < term.outer and power < 0 and _EPSILON < count <= 1 + _EPSILON]


def share(rule: Rule, part: Term, whole: Term) -> float:
    """The weight of a part's value of a term in the whole's."""
    result = 1.0
    ours, theirs = rule.counts(part.factors, part.powers), rule.counts(whole.factors, whole.powers)
    for (_, count, power), (_, total, _) in zip(ours, theirs, strict=True):
        if not count or not total:
            return 0.0
        result *= float(total / count) ** power
    return result


def denominators(rules: Sequence[Rule], terms: Sequence[Term]) -> list[float] | None:
    """What each term that depends on the batch is a mean over; None if one of them is no mean."""
    found = []
    for rule, term in zip(rules, terms, strict=True):
        counts = list(rule.counts(term.factors, term.powers))
        if len(counts) != (0 if rule.constant else 1) or any(power > 0 for _, _, power in counts):
            return None
        found += [float(count) if count > _EPSILON else 0.0 for _, count, _ in counts]
    return found


def rank_shares(table: Sequence[object]) -> list[float] | None:
    """Each rank's share of all that was scored, times the number of ranks. None if terms disagree on that.

    The table has each rank's denominators as a list; None if they are not known; anything else if it had no loss.
    """
    rows = [row for row in table if isinstance(row, list)]
    if None in table or len({len(row) for row in rows}) > 1:
        return None
    columns = []
    for term, total in enumerate(map(sum, zip(*rows, strict=True))):
        if total > 0:
            columns.append([row[term] * len(table) / total if isinstance(row, list) else 0.0 for row in table])
    for column in columns[1:]:
        if not all(math.isclose(share, first, rel_tol=1e-6) for share, first in zip(column, columns[0], strict=True)):
            return None
    return columns[0] if columns else [1.0] * len(table)


def coefficient(factors: Sequence[Scalar], powers: Sequence[int]) -> Scalar:
    """What a raw sum is multiplied by. An empty count has an empty sum, and is taken for 1."""
    result: Scalar = 1.0
    for factor, power in zip(factors, powers, strict=True):
        result = result * factor if power > 0 else result / nonzero(factor)
    return result


def estimate(rule: Rule, factors: Sequence[Scalar], fraction: float) -> list[Scalar]:
    """The factors of the whole, if this fraction of it is typical."""
    scales = {Kind.ADDS: 1 / fraction, Kind.INVERSE: fraction}
    return [f if kind is Kind.SAME else nonzero(f) * scales[kind] for kind, f in zip(rule.kinds, factors, strict=True)]


def nonzero(value: Scalar) -> Scalar:
    """The value, or 1 in place of 0."""
    return torch.where(value == 0, 1.0, value) if isinstance(value, Tensor) else value or 1.0


def _inverse(value: Scalar) -> Scalar:
    return 1 / value if isinstance(value, Tensor) or value else math.inf
