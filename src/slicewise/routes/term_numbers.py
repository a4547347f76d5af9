"""Notices a new term in a loss that has others of its kind, such as a penalty on activations beside weight decay."""

from collections import Counter, defaultdict

from slicewise.loss.tail import Key, Term

_MOST_NUMBERS = 8  # with as many, the terms come from a loop whose length varies


class TermNumbers:
    """How many terms of each kind the losses have had.

    Attributes:
        new: The kinds and numbers of the running attempt that no earlier batch has had.
    """

    def __init__(self) -> None:
        self._known: dict[Key, set[int]] = defaultdict(set)
        self.new: set[tuple[Key, int]] = set()

    def begin(self) -> None:
        """An attempt begins."""
        self.new = set()

    def note(self, terms: list[Term]) -> None:
        """A part of the batch has these terms."""
        for key, number in Counter(term.key for term in terms).items():
            if number not in self._known[key] and len(self._known[key]) < _MOST_NUMBERS:
                self.new.add((key, number))

    def accept(self) -> None:
        """The attempt has passed its audit."""
        for key, number in self.new:
            self._known[key].add(number)
