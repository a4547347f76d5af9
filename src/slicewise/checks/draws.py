"""Finds the random numbers that a step draws once for a whole sequence, as for mixup. Windows must repeat those."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from typing_extensions import override

from slicewise.proof.places import Place, caller, dispatching
from slicewise.proof.run import Draw
from slicewise.rejection import Cause, Rejected
from slicewise.state.operations import Interceptor, Operation
from slicewise.state.randomness import RandomState

HOST_GENERATORS = frozenset({"python", "numpy"})


class Drawn(NamedTuple):
    """What one call has drawn with torch, and all generators before and after it."""

    draws: Sequence[Draw]
    start: RandomState
    end: RandomState


class CannotRepeat(Exception):
    """Says what to do about a draw that windows cannot repeat."""


def repeated(shorter: Drawn, longer: Drawn, keeps_rows: bool, matter: Callable[[set[Place]], bool]) -> frozenset[str]:
    """The generators that draw as much for a shorter sequence as for a longer one.

    Args:
        shorter: One call.
        longer: Another, on the same samples.
        keeps_rows: All windows have the same samples, and so would give each of them the same draw.
        matter: Whether the draws at some places have an effect beyond the first window and the last.

    Raises:
        Rejected: Starting a generator anew in each window would not give the whole sequence's draws.
    """
    few, many = Counter(shorter.draws), Counter(longer.draws)
    once = {draw for draw, times in many.items() if few[draw] == times}
    growing = {draw.generator for draw in many.keys() - once}
    blocked = {draw.generator for draw in once if draw.generator in growing or not (draw.shared or keeps_rows)}
    places = {draw.place for draw in once if draw.generator in blocked}
    if places and matter(places):
        why = "and also for each step" if blocked & growing else "though windows leave out the samples that have ended"
        cure = CannotRepeat(
            "Make that draw in the loader, and put it in the batch. Or make it with NumPy, whose generator is another."
        )
        raise Rejected(Cause.MIXES_SAMPLES, f"it draws at {min(places)} once for the whole sequence, {why}", cure)
    on_host = (longer.start.moved(longer.end) - shorter.end.moved(longer.end)) & HOST_GENERATORS
    return frozenset(({draw.generator for draw in once} - blocked) | on_host)


class Filled(Interceptor):
    """Gives the draws at some places one value."""

    def __init__(self, places: Container[Place], value: int) -> None:
        super().__init__()
        self._places, self._value = places, value

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        result = self.proceed(operation, args, kwargs)
        if operation.draws and caller(dispatching()).place in self._places:
            (result if isinstance(result, Tensor) else result[0]).fill_(self._value)
        return result
