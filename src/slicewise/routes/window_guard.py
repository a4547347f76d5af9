"""Checks every batch that runs in windows for what the audits have not met."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

from slicewise.audit.preamble import Preamble
from slicewise.errors import Notices
from slicewise.loss import graph
from slicewise.loss.tail import Term
from slicewise.outputs.record import Record
from slicewise.rejection import Cause, Rejected
from slicewise.routes.term_numbers import TermNumbers
from slicewise.state.hooks import new_hooks
from slicewise.step.step import Step


class WindowGuard:
    """Watches the calls of one loader's step. There is no other route, so what is new asks for an audit.

    Args:
        declared: The user vouches for the loss.
        notices: For warnings.
    """

    def __init__(self, declared: bool, notices: Notices) -> None:
        self._declared, self._notices = declared, notices
        self._preamble = Preamble()
        self._known: set[object] = set()  # kinds of operations, functions, and names of state that changes
        self._met: set[object] = set()  # those of the running attempt
        self._hooks: list[object] = []
        self._calls = 0
        self._numbers = TermNumbers()

    def begin(self) -> None:
        """An attempt begins."""
        self._met, self._hooks, self._calls = set(), [], 0
        self._numbers.begin()

    @contextmanager
    def watching(self, step: Step) -> Iterator[None]:
        """Surrounds the call of the step on a window."""
        self._calls += 1
        if self._declared or not step.learns:
            yield
            return
        first = not self._known and self._calls == 1
        with (
            new_hooks(self._hooks),
            self._preamble.learning(step.module) if first else self._preamble.watching(self._met),
        ):
            yield

    def check_graph(self, step: Step, terms: list[Term], since: int, count: int) -> None:
        """Note the kinds of operations of a window."""
        if step.learns and not self._declared:
            self._met |= graph.survey([edge.node for term in terms for edge in term.edges], since).kinds
            self._numbers.note(terms)

    def check(self, whole: Record, changed: list[str], harmless: Container[str], audited: bool) -> None:
        """All windows have run.

        Raises:
            Rejected: The step has a hook, or does something new and was not `audited` for that.
        """
        if self._hooks and self._calls > 1:
            raise Rejected(Cause.HOOK, "the step registers a hook, which must see the whole gradient", lasting=True)
        changed = [name for name in changed if name not in harmless]
        met = self._met | self._preamble.audited | set(changed)
        if self._known and not audited and (self._numbers.new or not met <= self._known):
            raise Rejected(Cause.RESTART, "the step does something that no audit has met")
        self._known |= met
        self._numbers.accept()
        if changed and self._calls > 1:
            self._notices.warn(f"The step changes `{changed[0]}`, and now does so once for each window.")
        if whole.objection and self._calls > 1:
            self._notices.warn(f"The step now runs once for each window, although {whole.objection}.")
        if whole.doubt:
            self._notices.warn(f"The gradient in windows may be wrong, since {whole.doubt}.")
