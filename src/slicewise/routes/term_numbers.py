"""Notices a new term in a loss that has others of its kind, such as a penalty on activations beside weight decay."""

from collections import Counter, defaultdict

from slicewise.loss.tail import Key, Term

_MOST_NUMBERS = 8  # with as many, the terms come from a loop whose length varies


class TermNumbers:
    """How many terms of each kind the losses have had."""

    def __init__(self) -> None:
        self._known: dict[Key, set[int]] = defaultdict(set)
        self._new: set[tuple[Key, int]] = set()

    def begin(self) -> None:
        """An attempt begins."""
        self._new = set()

    def met(self, terms: list[Term]) -> bool:
        """Whether earlier batches have had as many terms of each kind."""
        numbers = Counter(term.key for term in terms).items()
        new = {(key, n) for key, n in numbers if n not in self._known[key] and len(self._known[key]) < _MOST_NUMBERS}
        self._new |= new
        return not new

    def accept(self) -> None:
        """The attempt has passed its audit."""
        for key, number in self._new:
            self._known[key].add(number)
