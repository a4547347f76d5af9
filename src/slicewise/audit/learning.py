"""Learns the rule of each term of a loss, from its gradient and its factors in a whole and in its parts."""

from collections import Counter
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from slicewise.loss import limits, weights
from slicewise.loss.compare import adds_up
from slicewise.loss.kinks import nearly_adds_up
from slicewise.loss.tail import Term
from slicewise.loss.weights import Kind, Rule, Rules
from slicewise.outputs.reader import lower_floors
from slicewise.outputs.record import Record
from slicewise.rejection import Cause, Rejected
from slicewise.state.signs import Signs

UNAUDITED = (
    "two samples do not fit at once in an audit, which needs more than training, so the loss could not be audited"
)


@dataclass
class Seen:
    """A call's record, and a sketch of the gradient of each group of its terms."""

    record: Record
    gradients: list[Tensor]
    custom: bool = False  # its graph has custom functions
    signs: Signs = field(default_factory=Signs)
    selects: bool = False  # its graph picks elements by rank


class Again(Exception):
    """Something was learnt, such as a loop, that changes how runs are made or read."""


class NearlyAddsUp(Again):
    """The gradients differ by no more than rounding at the kinks of activation functions could explain."""


@dataclass
class RuleLearner:
    """Updates the rules of a loss.

    Attributes:
        rules: The rules.
        groups: The terms that share a sketch.
        bound: The relative difference that rounding can explain.
        elements: What the parts are made of, for messages.
        faded: The gradients were taken with their kinks faded out.
        doubt: Why the evidence proved too little, if it did.
    """

    rules: Rules
    groups: list[list[int]]
    bound: float
    elements: str
    faded: bool = False
    doubt: str | None = None

    def learn(self, whole: Seen, parts: list[Seen]) -> None:
        """Find the rules that give the whole from its parts.

        Raises:
            Rejected: There are none.
        """
        terms, records = whole.record.terms, [part.record for part in parts]
        if not terms or len(parts) < 2:
            self.doubt = "the step returned no loss for the audited samples"
            if not self.rules.by_key:
                raise Rejected(Cause.UNREADABLE_LOSS, self.doubt)
            return
        self._learn_loops([whole.record, *records])
        rules: dict[int, Rule] = {}
        earlier = self.rules.match(terms)
        for index, group in enumerate(self.groups):
            unknown = next((terms[at].name for at in group if not terms[at].understood), None)
            constant = self._is_constant(whole.gradients[index], [part.gradients[index] for part in parts], unknown)
            for at in group:
                for _ in range(2):
                    pieces, sizes = [record.terms[at] for record in records], [record.count for record in records]
                    bound, known = max(self.bound / 100, 1e-6), earlier[at] if earlier else None
                    rule = weights.learn(terms[at], pieces, sizes, constant, bound, known)
                    if rule is not None:
                        rules[at] = replace(rule, limits=_limits([whole.record, *records], at))
                        break
                    for record in (whole.record, *records):
                        lower_floors(record, None)
                else:
                    raise Rejected(Cause.UNREADABLE_LOSS, "a factor of the loss is neither a constant nor a count")
                if any(
                    power < 0 and not factor for factor, power in zip(terms[at].factors, terms[at].powers, strict=True)
                ):
                    self.doubt = "the audited samples had nothing to score"
        self._adopt(terms, rules)

    def _adopt(self, terms: list[Term], rules: dict[int, Rule]) -> None:
        self.rules.by_key = {term.key: [] for term in terms}
        for at, term in enumerate(terms):
            self.rules.by_key[term.key].append(rules[at])
        self.rules.mixed.update(key for key, own in self.rules.by_key.items() if len(set(own)) > 1)

    def _learn_loops(self, records: list[Record]) -> None:
        """A term whose number of copies varies comes from a loop over the samples or the time steps."""
        counts, loops = [Counter(term.key for term in record.terms) for record in records], self.rules.loops
        varying = {key for key in counts[0] if len({count[key] for count in counts}) > 1}
        looping = {key for key in varying if counts[0][key] == sum(count[key] for count in counts[1:])} - loops.keys()
        if looping and all(count[key] for key in looping for count in counts):
            loops.update(dict.fromkeys(looping, True))
            raise Again
        if any([term.key for term in record.terms] != [term.key for term in records[0].terms] for record in records):
            raise Rejected(Cause.UNREADABLE_LOSS, "the loss does not have the same terms in every slice")
        for term in (term for record in records for term in record.terms):
            key = term.name.removesuffix(" in a loop"), term.powers
            if loops.get(key) and any(twin != term.factors for twin in term.twins):
                loops[key] = False
                raise Again

    def _is_constant(self, whole: Tensor, parts: list[Tensor], unknown: str | None) -> bool:
        """Whether a raw sum ignores the batch. Otherwise it must add up over the parts."""
        if whole.any() and all(adds_up(whole, [part], 1e-6) for part in parts):
            return True
        finite = [bool(gradient.isfinite().all()) for gradient in (whole, *parts)]
        if unknown:
            reason = f"the loss passes through `{unknown}`, which is not a sum or a mean"
            raise Rejected(Cause.UNREADABLE_LOSS, reason, lasting=bool(whole.any()) and finite[0])
        if all(finite) and not adds_up(whole, parts, self.bound):
            if not self.faded and nearly_adds_up(whole, parts, self.bound):
                raise NearlyAddsUp
            raise Rejected(Cause.MIXES_SAMPLES, f"the loss compares or mixes {self.elements}", lasting=True)
        if finite[0] and not all(finite):
            raise Rejected(Cause.UNREADABLE_LOSS, "the gradient of a part is not finite")
        if sum(bool(part.any()) for part in parts) < 2 or not finite[0]:
            self.doubt = "a term of the loss had no gradient in the audit"
        return False

    def guess(self, parts: list[Seen]) -> None:
        """With single samples only, take the first axis of each mean, and divisors that vary, for counts."""
        if len(parts) < 2 or len({tuple(term.key for term in part.record.terms) for part in parts}) > 1:
            raise Rejected(Cause.UNREADABLE_LOSS, UNAUDITED)
        terms, rules = parts[0].record.terms, {}
        for index, group in enumerate(self.groups):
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
                        raise Rejected(Cause.UNREADABLE_LOSS, UNAUDITED)
                    kinds.append(Kind.ADDS if counts else Kind.SAME)
                rules[at] = Rule(tuple(kinds), (0.0,) * len(kinds), constant)
        self._adopt(terms, rules)


def _limits(records: list[Record], at: int) -> dict[int, frozenset[float]]:
    """The limits of the factors of one term. What a reduction divides by itself has none."""
    comparisons = [record.comparisons for record in records]
    found = {
        position: limits.of_factor([record.terms[at].factors[position] for record in records], comparisons)
        for position in range(records[0].terms[at].outer)
    }
    return {position: own for position, own in found.items() if own}
