"""Keeps the ranks' collectives matched, whatever each rank's step does.

Under FSDP every forward and backward holds collectives, and stock ranks hang unless all make the same ones. Here a
rank first says what it needs. If all need the same, as they mostly do, they go ahead. Otherwise the most urgent
request is carried out, the other ranks serve it, and then they ask again:

    rank 0:  gather 1   gather 2   reduce 2    verdict     verdict     verdict
    rank 1:  gather 1   gather 2   reduce 2    gather 1    reduce 1    verdict
    done:    together   together   together    0 sends     0 sends     together
                                               its shard   zeros

So ranks may differ in their slices, routes, trials and branches, and a failure reaches the others with their next
request.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from slicewise.errors import SlicingError
from slicewise.rejection import Restart
from slicewise.sharding.link import Link

MESSAGE_BYTES = 1024  # beside one bit for each parameter of a unit
_REASON_BYTES = 900


class Kind(IntEnum):
    """What a rank can ask for, the most urgent first. From `BEGIN` on they are meetings, which need every rank."""

    ABORT = 0
    RESTART = 1
    REDUCE = 2
    GATHER = 3
    BEGIN = 4
    COLLECTIVE = 5
    WEIGH = 6
    VERDICT = 7


class Request(NamedTuple):
    """What a rank needs next. For a reduction, `used` has a bit for each parameter of the unit that has a gradient."""

    kind: int
    unit: int = 0
    used: int = 0


Server = Callable[[Request], Callable[[], None]]
"""Allocates what it takes to serve another rank's request, and returns the function that does so."""


class Lockstep:
    """One rank's side of the protocol."""

    def __init__(self, link: Link, server: Server) -> None:
        self._link, self._server = link, server
        self._committed = False  # the ranks have met in this attempt, so none can repeat it alone
        self._overtaken: str | None = None  # why another rank has given up the attempt that is running here
        self._ended: str | None = None  # why the job cannot go on

    def wait_for(self, request: Request) -> None:
        """Serve the others until they are ready for this rank's collective, which must follow at once.

        Raises:
            Restart: Another rank has given up the attempt.
            SlicingError: Another rank cannot go on.
        """
        self._ask(request, None)

    def meet(self, kind: Kind, value: Any = None) -> list[Any]:
        """Serve the others until all have come to the same meeting, and return a value from each."""
        values = self._ask(Request(int(kind)), value)
        self._committed = kind in (Kind.COLLECTIVE, Kind.WEIGH)
        return values

    def restart(self) -> None:
        """This rank gives up its attempt. If the others have taken anything from it, they give up theirs."""
        if self._committed:
            self._ask(Request(int(Kind.RESTART)), None)
        self._overtaken = None

    def abort(self, error: Exception) -> None:
        """Tell the others that this rank cannot go on, unless they know."""
        if self._ended is None:
            reason = f"{type(error).__name__}: {error}".encode(errors="replace")[:_REASON_BYTES]
            self._exchange(Request(int(Kind.ABORT)), reason.decode(errors="ignore"))
            self._ended = "This rank has failed."

    def _ask(self, request: Request, value: Any) -> list[Any]:
        while True:
            self._raise_if_over()  # also if the step has swallowed the first error
            requests, values = self._exchange(request, value)
            chosen = min(requests)
            rank = requests.index(chosen)
            if chosen.kind == Kind.ABORT:
                self._ended = f"Rank {rank} cannot go on. {values[rank]}"
            elif chosen.kind == Kind.RESTART:
                self._committed = False
                if request == chosen:
                    return values
                self._overtaken = f"rank {rank} had to start the batch again"
            elif requests.count(chosen) == len(requests):
                return values
            elif chosen.kind >= Kind.BEGIN:
                self._ended = (
                    f"The step communicates with other ranks on rank {rank}, but not at the same point on all of "
                    "them. Every rank must call the same collectives."
                )
            elif self._serve(chosen, request) and request == chosen:
                return values

    def _serve(self, chosen: Request, own: Request) -> bool:
        """Serve a request, unless it is this rank's own. False if some rank had no memory for that."""
        try:
            serve = None if chosen == own else self._server(chosen)
        except Exception:
            self._link.exchange(False)
            raise
        ready = all(self._link.exchange(True))
        if ready and serve:
            serve()
        return ready

    def _exchange(self, request: Request, value: Any) -> tuple[list[Request], list[Any]]:
        try:
            messages = self._link.exchange((tuple(request), value))
        except SlicingError as error:
            self._ended = str(error)
            raise
        return [Request(*fields) for fields, _ in messages], [value for _, value in messages]

    def _raise_if_over(self) -> None:
        if self._ended is not None:
            raise SlicingError(self._ended)
        if self._overtaken is not None:
            raise Restart(self._overtaken)
