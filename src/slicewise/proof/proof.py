"""Proves that a function gives on the slices of a batch what it would give on the whole.

Each slice is traced. That shows all that the function does with tensors, and leaves what it does in Python:

- with a total that it has read. The last slice gets the whole's value, which is known by then. If it does what the
  others did, the value made no difference. If not, all run again with it.
- with the number of samples. A *probe*, a call on another number of them that is undone, must do the same.
"""

import gc
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.join import Joiner
from slicewise.batch.tree import Path
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.proof import signatures
from slicewise.proof.calls import Calls
from slicewise.proof.draws import Generators
from slicewise.proof.escapes import escapes_watched
from slicewise.proof.functions import functions_proved
from slicewise.proof.packed import packing_followed
from slicewise.proof.run import Extent, Pull, Run
from slicewise.proof.sites import Sites
from slicewise.proof.tape import Key, Node
from slicewise.proof.totals import Differs, TimeRules, is_number
from slicewise.proof.trace import Trace, rejected
from slicewise.proof.whole import Whole, read
from slicewise.rejection import Cause, Rejected, Rejection, repeatable_errors
from slicewise.state import graph
from slicewise.state.compare import close
from slicewise.state.hooks import new_hooks

T = TypeVar("T")
Function = Callable[[Trace], Mapping[str, Any]]
"""Gives a trace the roles of its arguments, and makes one call. Returns all that came of it, by kind."""
Probe = Callable[[int], AbstractContextManager[Function]]
"""Given a number of samples: a block that is undone, and the function on so many."""

_MOST_PASSES, _MOST_WITNESSES = 8, 512
_MAY_BE_A_WRONG_SIZE = Cause.MIXES_SAMPLES, Cause.UNREADABLE_LOSS, Cause.CHANGES_STATE


class Again(Exception):
    """The parts must run again, with what this pass has found."""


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
        witnesses: By what a slice did: the probe that did the same, or None if none could run.
        structures: The forms of it that have been compared with a whole batch's, and the size of the largest.
        size_free: The Python numbers that have changed with its totals, and not with the number of samples.
        needs_whole: It gives Python values that follow no law, so each batch is probed whole for them.
    """

    module: nn.Module
    independent: Sequence[nn.Module] = ()
    closes_over: bool = False
    sites: Sites = field(default_factory=Sites)
    time: TimeRules = field(default_factory=TimeRules)
    guesses: dict[Key, Tensor] = field(default_factory=dict)
    witnesses: dict[int, Run | None] = field(default_factory=dict)
    structures: dict[int, int] = field(default_factory=dict)
    size_free: set[Path] = field(default_factory=set)
    needs_whole: bool = False

    def may_hide_size(self, path: Path) -> bool:
        """Whether Python may have compared the whole's totals with a slice's size to get a value."""
        return path not in self.size_free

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
            with closing(proof):
                try:
                    result = attempt(proof)
                    proof.remember()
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
                if failure and not proof.learn_sizes():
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
        calls: What earlier passes have shown of its submodules, if that may be used.

    Attributes:
        strict: As given.
        runs: The traces so far.
        witnesses: By window, the probe that shows how the numbers among its totals grow.
        known: The whole's values of the totals that go to Python, from an earlier pass.
        is_spoilt: A part has had a wrong one of those, and it has made a difference. The pass will be made again.
        branches: Python has branched on a number that it has read. It may have compared that with a size.
        informs: Python is given the whole's totals. If not, each part gets its own.
        parts: Their number.
        may_probe_all: A probe may take the whole batch, if that fits.
    """

    def __init__(
        self,
        prover: Prover,
        device: torch.device,
        extents: Sequence[Extent],
        constraints: SliceConstraints,
        strict: bool,
        calls: Calls | None = None,
    ) -> None:
        self.runs: list[Run] = []
        self.known: dict[Key, Tensor] = {}
        self.is_spoilt = self.branches = self.may_probe_all = False
        self.informs = True
        self.parts = len(extents)
        self.generators = Generators(device)
        self._prover, self._device, self._extents, self.strict = prover, device, extents, strict
        self._constraints = constraints
        self._calls = calls or Calls(prover.module.modules(), prover.independent, by_position=strict)
        self._first: dict[int, Run] = {}
        self.witnesses: dict[int, Run] = {}
        self._fresh: list[Run] = []
        self._new_witnesses: dict[int, Run | None] = {}
        self._new_structures: dict[int, int] = {}
        self._too_large: set[int] = set()
        self._latest: tuple[Run, Probe] | None = None
        self._whole: Whole | None = None
        self._truths: dict[Key, Tensor] = {}
        self._reshapes = dict(prover.sites.reshapes)

    @property
    def is_complete(self) -> bool:
        """Whether all parts have been traced."""
        return len(self.runs) == len(self._extents)

    def close(self) -> None:
        """Let go of the batch. No more probes can be made."""
        self._latest = None

    def remember(self) -> None:
        """The batch has held, so what its probes have shown holds for others like it."""
        prover = self._prover
        prover.structures.update(self._new_structures)
        last = self.runs[-1]
        if not last.pulls and (others := [one for one in self._fresh if _is_other_size(one, last)]):
            self._new_witnesses.setdefault(_key_of_values(last), others[0])
        for key, witness in self._new_witnesses.items():
            if len(prover.witnesses) >= _MOST_WITNESSES:
                del prover.witnesses[next(iter(prover.witnesses))]
            prover.witnesses[key] = witness
            if witness is not None:
                witness.signature, witness.places, witness.sizes = [], [], {}

    def share_of(self, run: Run) -> float:
        """How much of the batch a part is."""
        return run.extent.size * run.extent.steps / sum(extent.size * extent.steps for extent in self._extents)

    def follow(self, function: Function, probe: Probe, made: list[Any] | None = None) -> Run:
        """Trace the next part. `made` gets a weak reference for each new tensor that is not shared."""
        run = Run(self._extents[len(self.runs)])
        self._latest = run, probe
        is_last = len(self.runs) == len(self._extents) - 1
        first = self._first.get(run.extent.window, run)

        def answer(key: Key, node: Node, own: Tensor) -> Tensor:
            if not self.informs:
                return own
            known = self.known.get(key)
            known = known if known is not None and known.shape == own.shape else None
            if is_last and (truth := self._truth([*self.runs, run], key, node, own)) is not None:
                return known if known is not None and _same(known, truth) else truth
            if known is None and own.dtype is torch.bool and not own.ndim:
                return self._prover.guesses.setdefault(key, own)
            return own if known is None else known

        self.generators.before(run.extent.window)
        self._trace(function, run, answer, lambda: _had_the_same(run, first), made=made)
        self._first[run.extent.window] = first
        self.runs.append(run)
        self.generators.note(run.draws)
        why = signatures.difference(first, run) if self.strict else None
        if not _had_the_same(run, first):
            self.is_spoilt |= why is not None or (run.extent == first.extent and run.numbers != first.numbers)
            self.branches |= why is not None and any(one.given.dtype is not torch.bool for one in run.pulls.values())
        elif why:
            raise rejected(why, Cause.USES_PADDING if run.extent.steps != first.extent.steps else None)
        return run

    def replay(self, function: Function, run: Run) -> Run:
        """Trace a part again, as it ran before."""
        again, first = Run(run.extent), self._first[run.extent.window]
        return self._trace(
            function, again, _as_in(run), (lambda: _had_the_same(again, first)) if run.stepped_aside else None
        )

    def certify(self, force: bool = False) -> None:
        """After a part: if it is the first of several slices, or with `force`, compare it with one of another size."""
        assert self._latest is not None
        run, probe = self._latest
        sizes = [extent.size for extent in self._extents if extent.window == run.extent.window]
        if run is not self._first[run.extent.window] or (len(sizes) == 1 and not force):
            return
        alike = len(set(sizes)) == 1
        if not self.strict and not (alike and any(map(is_number, run.numbers))):
            return
        signature = tuple(run.signature) if self.strict else tuple(run.tape.sources)
        key = hash((signature, run.extent.size, repr(run.numbers) if alike else None))
        structure, total = hash(signatures.structure(run)), sum(sizes)
        is_new = self.branches or self._prover.structures.get(structure, 0) < total
        takes_all = self.strict and self.may_probe_all and is_new
        is_ambiguous = alike and run.extent.size > 1 and run.extent.size in run.numbers  # a size, or now a constant
        if takes_all or is_ambiguous or key not in self._prover.witnesses:
            witness = self._compare_sizes(run, probe, [total] * takes_all)
            self._new_witnesses[key] = witness
            self._new_structures.update({structure: total} if takes_all else {})
        else:
            witness = self._prover.witnesses[key] if alike else None
        if witness is not None:
            self.witnesses[run.extent.window] = witness

    def settle(self) -> Whole:
        """After the last part: the whole that they give.

        Raises:
            Again: Python has had a wrong value of a total, and it may have made a difference.
        """
        if self._whole is None:
            whole, last = self.whole(), self.runs[-1]
            for key, pull in last.pulls.items() if self.informs else ():
                if (truth := self._truth(self.runs, key, pull.node, pull.given, whole)) is not None:
                    self._truths[key] = pull.given if _same(pull.given, truth) else truth
            self._prover.guesses.update((key, one) for key, one in self._truths.items() if one.dtype is torch.bool)
            misled = [run for run in self.runs if not self._is_informed(run)]
            if misled and (self.is_spoilt or last in misled or not self._made_no_difference(misled, whole)):
                self.known = self._truths
                self.branches |= any(_chooses_numbers(run, last) for run in misled)
                raise Again
            if self.strict and len(self._first) == 1 and (self.is_spoilt or last.pulls.keys() - self._truths.keys()):
                raise Differs("the step gives Python a sum that does not follow from those of its slices")
            self._find_size_free()
            self._whole = whole
        return self._whole

    def whole(self, times: int = 1, scale: float = 1) -> Whole:
        """The parts so far as one batch. See `Whole` for the arguments."""
        return Whole(self.runs, self.witnesses, self._prover.time, times, scale)

    def joined(self, name: str, joiner: Joiner, weights: Sequence[float] | None = None) -> Any:
        """What the whole would have given under one key of the report."""
        whole, prover = self.settle(), self._prover
        may_probe_all = self.may_probe_all and len(self._first) == 1 and not weights
        try:
            for with_witness in () if prover.needs_whole and may_probe_all else (False, True):
                with suppress(Differs):
                    return whole.joined(name, self.informed(with_witness), joiner, None, prover.may_hide_size)
            if may_probe_all:
                self._probe_all()
            return whole.joined(name, self.informed(with_witness=True), joiner, weights)
        finally:
            prover.needs_whole |= whole.needs_whole

    def informed(self, with_witness: bool = False) -> list[Run]:
        """The traces in which Python has had the whole's totals, perhaps with a probe so that there are two sizes."""
        last = self.runs[-1]
        informed = [run for run in (*self.runs, *self._fresh) if self._is_informed(run)]
        sizes = {run.extent.size for run in informed if run.extent.window == last.extent.window}
        has_values = any(leaf is not None for leaf in _python_values(last).values())
        needs_witness = with_witness and has_values and len(sizes) == 1 and len(self._first) < len(self.runs)
        if needs_witness and (witness := self._witness_of_numbers(last)):
            self._fresh += [witness] * (witness not in self._fresh)
            informed.append(witness)
        return informed

    def is_constant(self, name: str) -> bool:
        """Whether the whole would have given, under one key of the report, the Python values that the last part did."""
        own = self.runs[-1].report[name]
        return not own or close(self.joined(name, Joiner(())), own, 0)

    def learn_sizes(self) -> bool:
        """After a failure, find out which sizes in the function are the slice's. Returns whether that was news."""
        if self._latest is None or not self.strict:
            return False
        run, probe = self._latest
        sites, lone = self._prover.sites, self._is_lone(run.extent.size)
        if not run.sizes and not lone:
            return False
        first = self._probed(run, probe, self._other_sizes(0), strict=False)
        second = first and self._probed(run, probe, self._other_sizes(first.extent.size), strict=False)
        news = bool(first and second and sites.learn(first.sizes, second.sizes))
        if news and first and lone:  # now its reshapings are followed too
            self._probed(run, probe, [first.extent.size], strict=False)
        return news or (lone and sites.reshapes != self._reshapes)

    def _trace(
        self,
        function: Function,
        run: Run,
        answer: Callable[[Key, Node, Tensor], Tensor],
        may_step_aside: Callable[[], bool] | None,
        strict: bool = True,
        made: list[Any] | None = None,
    ) -> Run:
        prover, strict, hooks = self._prover, strict and self.strict, list[object]()
        lone = self._is_lone(run.extent.size)
        trace = Trace(run, self._device, prover.sites, answer, strict, lone, prover.closes_over)
        trace.marks.made = made
        with ExitStack() as stack:
            stack.enter_context(new_hooks(hooks))
            stack.enter_context(escapes_watched(trace))
            stack.enter_context(functions_proved())
            stack.enter_context(packing_followed(only_if_off=True))
            stack.enter_context(self._calls.followed(trace, run.extent.window if strict else None, may_step_aside))
            stack.enter_context(trace.active())
            read(trace, function(trace))
            if conflict := trace.draws.conflict():
                trace.object(conflict)
        run.tape.find_roots()
        run.has_hooks = bool(hooks)
        return run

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

    def _find_size_free(self) -> None:
        first, last = self.runs[0], self.runs[-1]
        for probe in self._fresh if not self._is_informed(first) else ():
            if _is_other_size(probe, first) and _had_the_same(probe, first):
                numbers = {path: one for path, one in _python_values(first).items() if is_number(one)}
                same = (path for path, one in numbers.items() if probe.leaves.get(path) == one != last.leaves.get(path))
                self._prover.size_free.update(same)

    def _is_informed(self, run: Run) -> bool:
        return all(_same(pull.given, self._truths[key]) for key, pull in run.pulls.items() if key in self._truths)

    def _made_no_difference(self, misled: list[Run], whole: Whole) -> bool:
        """Slices of one window have been compared in full. Others must have computed with the last one's numbers."""
        last = self.runs[-1]
        for run in misled:
            is_compared = self.strict and run.extent.window == last.extent.window
            if not is_compared and _after_pulls(run) != _after_pulls(last):
                return False
        try:
            for path in filter(last.node, last.roles):
                whole.node(path)
        except Differs:
            return False
        return True

    def _compare_sizes(self, run: Run, probe: Probe, preferred: list[int]) -> Run | None:
        """The probe that does what a slice did."""
        sizes = [*preferred, *self._other_sizes(run.extent.size)]
        made: list[Any] = []
        witness = self._probed(run, probe, sizes, made=made)
        if not self.strict:
            return witness
        if witness is None and (run.has_numbers or any(map(is_number, run.numbers))):
            why = "no other number of samples can run, to show that the step's numbers do not depend on it"
            raise Rejected(Cause.UNREADABLE_LOSS, why)
        if witness is not None and (differs := signatures.difference(run, witness)):
            raise rejected(differs)
        if survive(made):
            raise Rejected(Cause.CHANGES_STATE, "a hook or a global keeps a tensor, and would keep that of one slice")
        return witness

    def _witness_of_numbers(self, last: Run) -> Run | None:
        """An informed probe that has given Python numbers as the last slice did."""
        assert self._latest is not None
        key, known = _key_of_values(last), {**self._prover.witnesses, **self._new_witnesses}
        if key in known and not last.pulls:
            return known[key]
        witness = self._probed(last, self._latest[1], self._other_sizes(last.extent.size))
        self._new_witnesses.update({} if last.pulls else {key: witness})
        return witness

    def _probe_all(self) -> None:
        """Have Python compute its values from the whole's totals and the whole's size, if such a probe fits."""
        assert self._latest is not None
        total = sum(extent.size for extent in self._extents)
        if total not in self._too_large and all(run.extent.size != total for run in self.informed()):
            self._probed(self.runs[-1], self._latest[1], [total])

    def _probed(
        self, like: Run, probe: Probe, sizes: Sequence[int], strict: bool = True, made: list[Any] | None = None
    ) -> Run | None:
        """The trace of the first of some sizes that can run, without its tensors."""
        for size in sizes:
            for saves in (False, True):  # a step that takes gradients itself needs what it has saved
                run = Run(like.extent._replace(size=size))

                def attempt(size: int = size, saves: bool = saves, run: Run = run) -> None:
                    vars(run).update(vars(Run(run.extent)))
                    with probe(size) as function, nullcontext() if saves else graph.nothing_saved():
                        self.generators.before(run.extent.window)
                        self._trace(function, run, _as_in(like), None, strict, made).without_graph()

                try:
                    repeatable_errors(attempt)
                except Exception as error:
                    if is_out_of_memory(error):
                        self._too_large.add(size)
                        break
                    if not isinstance(error, Rejected) or error.rejection.cause is not Cause.STEP_ERROR:
                        raise
                else:
                    self._fresh += [run] * strict
                    return run.without_tensors()
                finally:
                    run.without_tensors()
            release(self._device)
        return None

    def _other_sizes(self, size: int) -> list[int]:
        """Small numbers of samples to try beside this one. A step may need an even number, or groups of four."""
        unit, largest = self._constraints.unit, max(extent.size for extent in self._extents)
        least = max(2 * unit, self._constraints.smallest)
        sizes = [least, least + unit, 2 * least, largest // 2, largest, 2 * largest, self._constraints.smallest]
        allowed = (one for one in sizes if one != size and one >= self._constraints.smallest and not one % unit)
        return sorted(dict.fromkeys(allowed), key=lambda one: (self._is_lone(one), one > max(largest, least + unit)))

    def _is_lone(self, size: int) -> bool:
        return size <= self._constraints.multiple_of


def survive(made: list[Any]) -> bool:
    """Whether any of some weakly held things is still alive."""
    for generation in (1, 2):  # a cycle may hold it. The full collection takes long, so it comes last
        if not any(ref() for ref in made):
            return False
        gc.collect(generation)
    return any(ref() for ref in made)


def _python_values(run: Run) -> dict[Any, Any]:
    return {path: leaf for path, leaf in run.leaves.items() if path not in run.roles and not isinstance(leaf, Tensor)}


def _key_of_values(run: Run) -> int:
    return hash(repr((run.extent, _python_values(run))))


def _is_other_size(run: Run, other: Run) -> bool:
    return run.extent[1:] == other.extent[1:] and run.extent.size != other.extent.size


def _as_in(run: Run) -> Callable[[Key, Node, Tensor], Tensor]:
    """Gives Python the totals that it had in an earlier trace."""

    def answer(key: Key, node: Node, own: Tensor) -> Tensor:
        pull = run.pulls.get(key)
        return pull.given if pull and pull.given.shape == own.shape else own

    return answer


def _had_the_same(run: Run, first: Run) -> bool:
    """Whether Python has so far had the same totals in two traces."""
    return all(key in first.pulls and _same(pull.given, first.pulls[key].given) for key, pull in run.pulls.items())


def _chooses_numbers(run: Run, last: Run) -> bool:
    """Whether two traces differ in a number among their totals that is neither what Python has read nor a size."""
    read = [one.given.item() for own in (run, last) for one in own.pulls.values() if is_number(one.given.tolist())]
    explained = *read, run.extent.size, last.extent.size
    differing: set[Any] = {*filter(is_number, run.numbers)} ^ {*filter(is_number, last.numbers)}
    return bool(read) and not all(any(math.isclose(one, own, rel_tol=1e-3) for own in explained) for one in differing)


def _after_pulls(run: Run) -> set[Hashable]:
    start = min((pull.position for pull in run.pulls.values()), default=len(run.signature))
    entries = zip(run.places[start:], run.signature[start:], strict=True)
    return {
        (place, one.name, tuple(value for value in one.arguments if type(value) is float)) for place, one in entries
    }


def _same(first: Tensor, second: Tensor) -> bool:
    """Sums on a GPU differ in their last bits from run to run."""
    if first is second or first.shape != second.shape:
        return first is second
    with torch._C._DisableTorchDispatch():
        if not first.is_floating_point():
            return torch.equal(first, second)
        return torch.allclose(first, second, 16 * torch.finfo(first.dtype).eps, 0, equal_nan=True)
