"""Proves that a function gives on the slices of a batch what it would give on the whole.

Each slice is traced. That shows all that the function does with tensors, and leaves what it does in Python:

- with a total that it has read. The last slice gets the whole's value, which is known by then. If it does what the
  others did, the value made no difference. If not, all run again with it.
- with the number of samples. A *probe*, a call on another number of them that is undone, must do the same.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.join import Joiner
from slicewise.proof import pulls, signatures
from slicewise.proof.draws import Generators
from slicewise.proof.memo import Memo
from slicewise.proof.numbers import vary
from slicewise.proof.probes import Probe, Probes, Shown
from slicewise.proof.run import Again, Differs, Extent, Pull, Run
from slicewise.proof.sites import Sites
from slicewise.proof.summaries import Summaries
from slicewise.proof.tape import Key, Node
from slicewise.proof.trace import rejected
from slicewise.proof.tracer import Function, Tracer, watching
from slicewise.proof.whole import Whole
from slicewise.proof.windows import TimeRules
from slicewise.rejection import Cause, Rejected, Rejection
from slicewise.state.compare import close

T = TypeVar("T")

_MOST_PASSES = 8
_MAY_BE_A_WRONG_SIZE = Cause.MIXES_SAMPLES, Cause.UNREADABLE_LOSS, Cause.CHANGES_STATE


@dataclass
class Prover:
    """What lasts from batch to batch for one function.

    Attributes:
        module: Holds the submodules that the function calls.
        independent: Those that the user vouches for.
        closes_over: See `Marks`.
        sites: Which sizes of new tensors are the slice's.
        time: What is known of its windows.
        guesses: What its tests of totals gave in the last batch.
        shown: What its probes have shown.
        memo: What its traces have found of torch's functions.
    """

    module: nn.Module
    independent: Sequence[nn.Module] = ()
    closes_over: bool = False
    sites: Sites = field(default_factory=Sites)
    time: TimeRules = field(default_factory=TimeRules)
    guesses: dict[Key, Tensor] = field(default_factory=dict)
    shown: Shown = field(default_factory=Shown)
    memo: Memo = field(default_factory=Memo)

    def prove(self, begin: Callable[[], "Proof"], attempt: Callable[["Proof"], T], undo: Callable[[], object]) -> T:
        """Make passes over the parts of a batch until one holds.

        Raises:
            Rejected: Slices would not give the result of the whole, or that cannot be shown.
        """
        known: dict[Key, Tensor] = {}
        branches = False
        for _ in range(_MOST_PASSES):
            proof, failure = begin(), None
            proof.known, proof.branches = known, branches
            with closing(proof), watching():
                try:
                    result = attempt(proof)
                    proof.probes.remember()
                    self.memo.is_old = True
                    return result
                except Again:
                    known, branches = proof.known, proof.branches
                except Differs as error:
                    failure = Rejection(Cause.OUTPUTS_DIFFER, str(error))
                except Rejected as error:
                    if error.rejection.cause not in _MAY_BE_A_WRONG_SIZE:
                        raise
                    failure = error.rejection
                undo()
                if failure and not self.memo.forget() and not proof.learn_sizes():
                    self.guesses.clear()
                    raise Rejected(failure.cause, failure.detail, unfollowed=failure.unfollowed)
        raise Rejected(Cause.UNREADABLE_LOSS, "the sums of the step change whenever its slices are run again")


class Proof:
    """One pass over the parts of a batch.

    Args:
        prover: What is known of the function.
        device: Where it runs.
        extents: Those of the parts, in the order that they run.
        constraints: What a number of samples must keep to.
        strict: Prove the samples independent. If not, only the totals are wanted.
        summaries: What earlier passes have shown of its submodules, if that may be used.

    Attributes:
        strict: As given.
        runs: The traces so far.
        witnesses: By window, the probe that shows how the numbers among its totals grow.
        known: The whole's values of the totals that go to Python, from an earlier pass.
        is_spoilt: A part has had a wrong one of those, and it has made a difference. The pass will be made again.
        runs_again: It has ended so that another can be made.
        branches: Python has branched on a number that it has read. It may have compared that with a size.
        informs: Python is given the whole's totals. If not, each part gets its own.
        parts: Their number.
        may_probe_all: A probe may take the whole batch, if that fits.
        probes: Makes them.
    """

    def __init__(
        self,
        prover: Prover,
        device: torch.device,
        extents: Sequence[Extent],
        constraints: SliceConstraints,
        strict: bool,
        summaries: Summaries | None = None,
    ) -> None:
        self.runs: list[Run] = []
        self.witnesses: dict[int, Run] = {}
        self.known: dict[Key, Tensor] = {}
        self.is_spoilt = self.runs_again = self.branches = self.may_probe_all = False
        self.informs = True
        self.parts = len(extents)
        self.generators = Generators(device)
        self._prover, self._extents, self.strict = prover, extents, strict
        memo = None if summaries else prover.memo  # a call that is no part of `prove` cannot be made again
        summaries = summaries or Summaries(prover.module.modules(), prover.independent, by_position=strict)
        group = constraints.multiple_of
        self._tracer = Tracer(device, prover.sites, memo, summaries, self.generators, group, strict, prover.closes_over)
        self.probes = Probes(prover.shown, self._tracer, extents, constraints)
        self._first: dict[int, Run] = {}
        self._latest: Run | None = None
        self._informed: list[Run] | None = None
        self._whole: Whole | None = None
        self._truths: dict[Key, Tensor] = {}
        self._reshapes = dict(prover.sites.reshapes)

    @property
    def is_complete(self) -> bool:
        """Whether all parts have been traced."""
        return len(self.runs) == len(self._extents)

    def close(self) -> None:
        """Let go of the batch. No more probes can be made."""
        self.probes.probe = None

    def run_again(self) -> NoReturn:
        """End this pass. `Prover.prove` undoes it and makes another, with what this one has found."""
        self.runs_again = True
        raise Again

    def share_of(self, run: Run) -> float:
        """How much of the batch a part is."""
        return run.extent.size * run.extent.steps / sum(extent.size * extent.steps for extent in self._extents)

    def follow(self, function: Function, probe: Probe, made: list[Any] | None = None) -> Run:
        """Trace the next part. `made` gets a weak reference for each new tensor that is not shared."""
        run = Run(self._extents[len(self.runs)])
        self._latest, self.probes.probe = run, probe
        is_last = len(self.runs) == len(self._extents) - 1
        first = self._first.get(run.extent.window, run)

        def answer(key: Key, node: Node, own: Tensor) -> Tensor:
            if not self.informs:
                return own
            known = self.known.get(key)
            known = known if known is not None and known.shape == own.shape else None
            if is_last and (truth := self._truth([*self.runs, run], key, node, own)) is not None:
                return known if known is not None and pulls.same(known, truth) else truth
            if known is None and own.dtype is torch.bool and not own.ndim:
                return self._prover.guesses.setdefault(key, own)
            return own if known is None else known

        self.generators.before(run.extent.window)
        self._tracer.trace(function, run, answer, lambda: pulls.had_the_same(run, first), made)
        self._first[run.extent.window] = first
        if self.runs and self.runs[-1].extent.window == run.extent.window:
            run.tape.take_over(self.runs[-1].tape)
        self.runs.append(run)
        self.generators.note(run.draws)
        why = signatures.difference(first, run) if self.strict else None
        if not pulls.had_the_same(run, first):
            self.is_spoilt |= why is not None or (run.extent == first.extent and run.numbers != first.numbers)
            self.branches |= why is not None and any(one.given.dtype is not torch.bool for one in run.pulls.values())
        elif why:
            raise rejected(why, Cause.USES_PADDING if run.extent.steps != first.extent.steps else None)
        return run

    def replay(self, function: Function, run: Run) -> Run:
        """Trace a part again, as it ran before."""
        again, first = Run(run.extent), self._first[run.extent.window]
        may_step_aside = (lambda: pulls.had_the_same(again, first)) if run.stepped_aside else None
        return self._tracer.trace(function, again, pulls.as_in(run), may_step_aside)

    def certify(self, force: bool = False) -> None:
        """After a part: if it is the first of several slices, or with `force`, compare it with one of another size."""
        run = self.runs[-1]
        is_alone = sum(extent.window == run.extent.window for extent in self._extents) == 1
        if run is not self._first[run.extent.window] or (is_alone and not force):
            return
        witness = self.probes.witness(run, self.may_probe_all, self.branches)
        if witness is not None:
            self.witnesses[run.extent.window] = witness

    def settle(self) -> Whole:
        """After the last part: the whole that they give. They run again if a wrong total may have misled Python."""
        if self._whole is None:
            whole, last = self.whole(), self.runs[-1]
            for key, pull in last.pulls.items() if self.informs else ():
                if (truth := self._truth(self.runs, key, pull.node, pull.given, whole)) is not None:
                    self._truths[key] = pull.given if pulls.same(pull.given, truth) else truth
            self._prover.guesses.update((key, one) for key, one in self._truths.items() if one.dtype is torch.bool)
            misled = [run for run in self.runs if not self._is_informed(run)]
            if misled and (self.is_spoilt or last in misled or not self._made_no_difference(misled, whole)):
                self.known = self._truths
                self.branches |= any(pulls.chooses_numbers(run, last) for run in misled)
                self.run_again()
            if self.strict and len(self._first) == 1 and (self.is_spoilt or last.pulls.keys() - self._truths.keys()):
                raise Differs("the step gives Python a sum that does not follow from those of its slices")
            self._whole = whole
        return self._whole

    def whole(self, times: int = 1, scale: float = 1) -> Whole:
        """The parts so far as one batch. See `Whole` for the arguments."""
        return Whole(self.runs, self.witnesses, self._prover.time, times, scale)

    def joined(self, name: str, joiner: Joiner, weights: Sequence[float] | None = None) -> Any:
        """What the whole would have given under one key of the report."""
        return self.settle().joined(name, self.informed(), joiner, weights)

    def informed(self) -> list[Run]:
        """After the last part: those in which Python has had the whole's totals. All get the laws of their values."""
        if self._informed is None:
            self.settle()
            numbers, self._informed = self._prover.shown.numbers, list(filter(self._is_informed, self.runs))
            if len(self._first) < len(self.runs):
                alike = defaultdict(list)  # totals that differ in their last bit would break a law for good
                for run in self._informed:
                    alike[run.extent.window, self.informs and pulls.as_text(run)].append(run)
                for calls in alike.values():
                    numbers.compare(calls)
                self.probes.compare_values(self.runs[-1])
            laws = numbers.laws_of(self.runs[-1])
            for run in self.runs:
                run.laws = laws
        return self._informed

    def is_constant(self, name: str) -> bool:
        """Whether the whole would have given, under one key of the report, the Python values that the last part did."""
        own = self.runs[-1].report[name]
        return not own or close(self.joined(name, Joiner(())), own, 0)

    def learn_sizes(self) -> bool:
        """After a failure, find out which sizes in the function are the slice's. Returns whether that was news."""
        if self._latest is None or not self.strict:
            return False
        lone = self._latest.extent.size <= self._tracer.group
        news = bool(self._latest.sizes or lone) and self.probes.learn_sizes(self._latest)
        return news or (lone and self._prover.sites.reshapes != self._reshapes)

    def _truth(self, runs: list[Run], key: Key, node: Node, like: Tensor, whole: Whole | None = None) -> Tensor | None:
        """The whole's value of a total that goes to Python; None if the parts do not give it."""
        last = runs[-1]
        if len(runs) == 1:
            return like
        if key not in last.pulls:
            last.pulls[key] = Pull(node, like, len(last.signature))
        try:
            return (whole or Whole(runs, self.witnesses, self._prover.time)).value(key, like)
        except Differs:
            return None

    def _is_informed(self, run: Run) -> bool:
        return all(pulls.same(pull.given, self._truths[key]) for key, pull in run.pulls.items() if key in self._truths)

    def _made_no_difference(self, misled: list[Run], whole: Whole) -> bool:
        """Slices of one window have been compared in full. Others must have computed with the last one's numbers."""
        last = self.runs[-1]
        if self.strict and last.has_columns and vary([*misled, last]):  # by their totals, or by their parts of a list
            return False
        for run in misled:
            is_compared = self.strict and run.extent.window == last.extent.window
            if not is_compared and pulls.after_pulls(run) != pulls.after_pulls(last):
                return False
        try:
            for path in filter(last.node, last.roles):
                whole.node(path)
        except Differs:
            return False
        return True
