"""Running sums that a step keeps in Python, as in `self.seen += len(x)`. It may branch on one once it has added to it.

Each slice finds the sum as the batch did. In the last, `+=` also adds the other slices' parts, and so gives the whole
batch's value. If that takes it over a threshold, it does something that the first has not, and is found out.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from typing_extensions import override

from slicewise.proof.numbers import is_number
from slicewise.state.containers import MISSING

Entry = tuple[Any, Any, Any]
"""A dictionary, a key in it, and the value that the batch found there."""


class Counters:
    """The numbers that the slices of one batch have changed.

    Args:
        adds: Whether the attribute of some name has been seen to grow by a slice's size.
    """

    def __init__(self, adds: Callable[[str], bool]) -> None:
        self._adds = adds
        self._added: dict[str, tuple[Entry, Any]] = {}

    def note(self, rebound: Mapping[str, Entry]) -> None:
        """A slice has given some attributes other values."""
        for name, (table, key, old) in rebound.items():
            if is_number(old) and is_number(new := table.get(key)):
                earlier = self._added[name][1] if name in self._added else 0
                self._added[name] = (table, key, old), earlier + new - old

    @contextmanager
    def advanced(self) -> Iterator[None]:
        """Surrounds the last slice, and leaves each sum with that slice's part alone added."""
        sums = []
        for name, ((table, key, old), added) in self._added.items():
            if type(old) in _KINDS and self._adds(name):
                table[key] = stand_in = _KINDS[type(old)](old)
                stand_in.old, stand_in.others = old, added
                sums.append((table, key, stand_in))
        yield
        for table, key, stand_in in sums:
            if (now := table.get(key)) is stand_in or now is stand_in.whole:
                table[key] = stand_in.old + stand_in.own
            elif stand_in.whole is not MISSING and is_number(now):  # it has added twice, or begun again
                table[key] = now - stand_in.others
            stand_in.others = 0  # the step may have kept it


class _Sum:
    """Reads as the number that the batch found. `+=` adds the `others` slices' parts too."""

    old: Any
    others: Any
    own: Any = 0
    whole: Any = MISSING

    def __iadd__(self, part: Any) -> Any:
        self.own, self.whole = part, self.old + self.others + part
        return self.whole

    @override
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self.old), (self.old,)


_KINDS: dict[type, Any] = {kind: type(kind.__name__, (_Sum, kind), {}) for kind in (int, float)}
