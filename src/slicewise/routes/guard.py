"""Decides whether a batch's slices can be trusted: by audits, by the form of each loss, and by the module's state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from itertools import zip_longest

from slicewise.audit.learning import UNAUDITED
from slicewise.audit.parts import AuditResult
from slicewise.audit.schedule import AuditSchedule
from slicewise.audit.slices import SliceAuditor
from slicewise.errors import Notices
from slicewise.loss import graph
from slicewise.loss.tail import Term
from slicewise.outputs.record import Record
from slicewise.rejection import Cause, Rejected
from slicewise.routes.remedies import Remedies
from slicewise.routes.room import Room
from slicewise.routes.term_numbers import TermNumbers
from slicewise.state.hooks import new_hooks
from slicewise.state.patch import patched
from slicewise.state.snapshot import Snapshot
from slicewise.step.cut import Cut
from slicewise.step.step import Step

_MOST_EXTRA_AUDITS = 8  # for logs alone

# A graph's kinds of nodes, its terms with their rules, and the batch's layout.
_Form = tuple[frozenset[type], frozenset[object], object]


class Width(IntEnum):
    """How much of a batch an audit takes."""

    NONE = 0
    NARROW = 1
    WIDE = 2


class SliceGuard:
    """Checks the slices of one loader's batches. A check that fails raises `Rejected`.

    Attributes:
        learnt: The rules that the audits have found.
        coupled: Why no batch can run in slices, once that is known.
    """

    def __init__(self, auditor: SliceAuditor, room: Room, remedies: Remedies, notices: Notices) -> None:
        self.learnt = auditor.learnt
        self.coupled: str | None = None
        self._auditor, self._room, self._remedies, self._notices = auditor, room, remedies, notices
        self._declared = auditor.reader.declared is not None  # the user vouches for the loss and the state
        self._schedule, self._result = AuditSchedule(), AuditResult()
        self._frugal = False  # the last audit needed the remedies, so a plain one would only run into the cap
        self._audited = self._requested = Width.NONE  # for this batch
        self._known_graphs: set[_Form] = set()
        self._numbers = TermNumbers()
        self._known_layouts: set[object] = set()
        self._graphs: set[_Form] = set()  # those of the running attempt
        self._functions: set[object] = set()  # those that it called on its slices
        self._hooks: list[object] = []  # those that it registered
        self._last_resort = False  # it may leave the last slice's values on the module
        self._layout: object = None
        self._trusted_steps: list[int] = []  # the first and the last that relied on audits
        self._extra_audits = 0
        self._after_call: Callable[[], object] = tuple

    def begin(self) -> None:
        """A new batch has come."""
        self._audited = self._requested = Width.NONE
        self.learnt.set_once, self.learnt.merges.audited = set(), {}

    def request_audit(self, width: Width) -> None:
        """Have the next attempt at this batch audited. That audit is the batch's last."""
        self._requested = width

    def audit_if_due(self, step: Step, cut: Cut, last_resort: bool = False) -> None:
        """An attempt begins. As a `last_resort`, it may leave the last slice's values on the module."""
        self._last_resort = last_resort and step.learns and not self._declared
        self._numbers.begin()
        self._graphs, self._functions, self._hooks, self._layout = set(), set(), [], cut.samples.layout
        if self._requested:
            self._audit(step, cut, self._requested is Width.WIDE)
            self._audited, self._requested = Width.WIDE, Width.NONE
        elif self._schedule.due and not self._audited:
            self._audit(step, cut, self._schedule.wide and not step.transfer.streams)

    def heed_audit(self, step: Step, accept_doubt: bool) -> None:
        """Act on what the last audit found."""
        result = self._result
        self.check_state(step, result.changed)
        if result.doubt and step.learns and not self._declared:
            if not accept_doubt:
                raise Rejected(Cause.DOUBT, result.doubt)
            self._schedule.unsure = False  # there is no other route, so auditing every batch would be of no use
        if result.tensors and not step.learns:
            raise Rejected(Cause.OUTPUTS_DIFFER, f"`{result.tensors[0]}` for a sample depends on the other samples")
        if (result.numbers or result.diverged or result.doubt) and not (step.learns or accept_doubt):
            raise Rejected(Cause.DOUBT, "what the step logs or keeps cannot be merged from slices")
        result.warn_of_unmergeable("slices", self._notices)

    @contextmanager
    def watching(self, step: Step) -> Iterator[None]:
        """Surrounds the call of the step on a slice."""
        if self._declared or not step.learns:
            yield
            return
        check = partial(self._check_preamble, step)
        with new_hooks(self._hooks), self._auditor.preamble.watching(self._functions, check):
            yield
        check()
        self._after_call()

    @contextmanager
    def following_settings(self, start: Snapshot) -> Iterator[None]:
        """Surrounds the slices. A setting is harmless only for as long as the first and the last leave it the same."""
        first: list[dict[str, object]] = []

        def note_first() -> None:
            if self.learnt.harmless and not first:
                first.append(start.new_settings(self.learnt.harmless))

        with patched(self, "_after_call", note_first):
            yield
        if first:
            last = start.new_settings(self.learnt.harmless)
            self.learnt.harmless -= {name for name, value in last.items() if first[0].get(name) != value}

    def _check_preamble(self, step: Step) -> None:
        if not self._functions <= self._auditor.preamble.audited:
            reason = "the step prepares this batch in a way that no audit has met"
            if self._audited is Width.WIDE:
                raise Rejected(Cause.DOUBT, reason)
            self._restart(step, reason)

    def check_hooks(self) -> None:
        """A hook on the loss or on an activation would be skipped, or would see the gradient of a slice."""
        hooks, self._hooks = self._hooks, []
        if hooks:
            raise Rejected(Cause.HOOK, "the step registers a hook, which must see the gradient of the whole batch")

    def check_graph(self, step: Step, terms: list[Term], since: int, count: int) -> None:
        """The graph of a slice of `count` samples must have audited terms, and audited kinds of operations."""
        if self._declared:
            return
        found = graph.survey([edge.node for term in terms for edge in term.edges], since)
        if found.foreign:
            raise Rejected(Cause.UNREADABLE_LOSS, "the loss depends on a graph that was made before the step")
        if any(term.in_loop and len(term.edges) % count for term in terms):
            raise Rejected(Cause.UNREADABLE_LOSS, "a loop in the loss does not run equally often for each sample")
        # The last audit may have met another form, whose terms look the same and have other rules.
        rules = self.learnt.rules.match(terms)
        form = frozenset(found.kinds), frozenset(zip_longest((term.key for term in terms), rules or ())), self._layout
        self._numbers.note(terms)
        known = not self._numbers.new and form in self._known_graphs and rules is not None
        self._graphs.add(form)
        # A narrow audit vouches for the first graph of a run alone: other samples may have taken another branch.
        vouched = self._audited is Width.NARROW and not self._known_graphs and len(self._graphs) == 1
        if not (known or vouched or self._audited is Width.WIDE):
            self._restart(step, "the graph has changed since the last audit")
        if self._audited is Width.WIDE and len(self._graphs) > 1:
            self._check_branches()

    def _check_branches(self) -> None:
        """Dropout and autocast add operations that no audit meets, but they add them to every slice."""
        branches = graph.in_some_only([kinds for kinds, _, _ in self._graphs])
        if branches.difference(*(graph.operations(kinds) for kinds, _ in self.learnt.forms)):
            raise Rejected(Cause.DOUBT, "the step takes a branch on some slices that no audit has met")

    def check_state(self, step: Step, changed: list[str]) -> None:
        """The step must leave the module alone, since each slice would repeat a change."""
        changed = [name for name in changed if name not in self.learnt.harmless | self.learnt.set_once]
        if changed and self._last_resort and not self._result.doubt and self.learnt.overwritten.issuperset(changed):
            self._notices.warn(
                f"The step overwrites `{changed[0]}`, and only slices fit, so it is left with the last slice's values. "
                "If a later step or a hook reads it, results differ from those of the whole batch."
            )
            return
        if changed and step.learns and not self._declared:
            self._schedule.unsure = True
            raise Rejected(Cause.CHANGES_STATE, f"the step changes `{changed[0]}`")
        if changed and (step.learns or self._result.diverged):
            self._notices.warn(f"The step changes `{changed[0]}`, and now does so once for each slice.")

    def check_logs(self, step: Step, whole: Record, accept_doubt: bool) -> None:
        """Every logged number needs a known way to merge it. Another audit may find one."""
        exhausted = self._audited is Width.WIDE and (self._auditor.covered or not whole.guessed())
        if whole.unsettled and not exhausted and self._extra_audits < _MOST_EXTRA_AUDITS:
            self._extra_audits += 1
            self._restart(step, "no audit has shown how a logged number adds up")
        if whole.guessed() and not (step.learns or accept_doubt):
            raise Rejected(Cause.DOUBT, "what the step logs cannot be merged from slices")
        whole.warn_of_guesses("slices", self._notices)

    def passed(self, step: Step) -> None:
        """A batch has relied on the audits."""
        self._known_graphs |= self._graphs
        self._numbers.accept()
        self._known_layouts.add(self._layout)
        # An audit of all the samples is no proof either, since its parts are not the slices.
        self._trusted_steps = [*self._trusted_steps[:1], step.source.step]
        self._schedule.count_batch()

    def _restart(self, step: Step, reason: str) -> None:
        narrow = step.transfer.streams and len(self._graphs) <= 1  # a wide audit needs the batch on the device
        self.request_audit(Width.NARROW if narrow else Width.WIDE)
        raise Rejected(Cause.RESTART, reason)

    def _audit(self, step: Step, cut: Cut, wide: bool) -> None:
        scheduled, self._schedule.unsure = self._schedule.due and not self._audited, True
        met, room = self._met(), self._room.bytes
        if room is not None:  # an audit keeps no gradients
            room += self._room.before_gradients(step)
        try:
            audit = partial(self._auditor.audit, step, cut, room, wide, lenient=self._last_resort)
            self._result = AuditResult(doubt=UNAUDITED) if self._frugal else audit()
            if self._result.doubt == UNAUDITED:  # one slice fits, but not the two that an audit compares
                self._result = self._audit_frugally(step, audit)
                self._frugal = self._result.doubt != UNAUDITED
        except Rejected as rejected:
            if self._trusted_steps and rejected.rejection.lasting:  # the cause may lie in a submodule that once passed
                self._auditor.submodules.check_again()
            if not self._declared:
                # If the step does something new, that is the coupling, and earlier batches did not have it.
                unchanged = scheduled and met == self._met() and self._layout in self._known_layouts
                if rejected.rejection.lasting and unchanged and self._trusted_steps:
                    self._warn_of_late_coupling(step, rejected.rejection.detail)
                raise
        if self._result.count == cut.samples.count:
            self.learnt.merges.audited = self._result.values
        self._schedule.unsure = bool(self._result.doubt) and not self._declared
        self._audited = Width.WIDE if wide or self._auditor.covered else Width.NARROW

    def _audit_frugally(self, step: Step, audit: Callable[[], AuditResult]) -> AuditResult:
        """Audit again with every remedy on. Deferral can give a loss other terms, and then that proves nothing."""
        guessed = self.learnt.rules.by_key
        self._auditor.submodules.check_again()  # one that returns deferred logits cannot be sliced
        with self._remedies.for_audit(step):
            result = audit()
        if self.learnt.rules.by_key.keys() == guessed.keys():
            return result
        self.learnt.rules.by_key = guessed
        return self._result

    def _met(self) -> tuple[int, int]:
        return len(self.learnt.forms), len(self._auditor.preamble.audited)

    def _warn_of_late_coupling(self, step: Step, reason: str) -> None:
        first, last = self._trusted_steps[0], self._trusted_steps[-1]
        steps = f"step {first}" if first == last else f"any of steps {first} to {last}"
        self._notices.warn(
            f"An audit at step {step.source.step} found that {reason}. Earlier audits took samples that did not show "
            f"it, so {steps} may have had a wrong gradient. "
            "It is exact from here on; `MicroBatch(recompute=True)` is exact from the start."
        )
