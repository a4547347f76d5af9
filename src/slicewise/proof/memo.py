"""What the traces of one function have found of its calls of torch's functions."""

from collections.abc import Hashable
from typing import NamedTuple

from slicewise.proof.places import Place
from slicewise.proof.roles import Split
from slicewise.proof.run import Draw, Entry

_MOST_VERDICTS = 20_000


class Verdict(NamedTuple):
    """The roles of a call's results, and what it adds to a run."""

    roles: list[Split | None]
    signature: list[Entry]
    places: list[Place]
    draw: Draw | None
    has_numbers: bool


class Memo:
    """Verdicts, by all that they depend on.

    Attributes:
        is_off: The function runs a backward pass, which needs the roles of the tensors that a call saves for itself.
        is_old: A batch has held since it was last emptied.
    """

    def __init__(self) -> None:
        self.is_off = self.is_old = False
        self._tables: dict[Hashable, dict[Hashable, Verdict]] = {}

    def table(self, kind: Hashable) -> dict[Hashable, Verdict] | None:
        """The verdicts for one kind of trace, which adds its own."""
        if sum(map(len, self._tables.values())) > _MOST_VERDICTS:
            self._tables.clear()
        return None if self.is_off else self._tables.setdefault(kind, {})

    def forget(self) -> bool:
        """A batch has failed. Returns whether that may be the fault of old verdicts, as of other kernels."""
        was_old, self.is_old, self._tables = self.is_old, False, {}
        return was_old
