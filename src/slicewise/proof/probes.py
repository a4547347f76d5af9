"""Calls on another number of samples than the slices have. They are undone, and show what Python does with it."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from slicewise.batch.cuts import SliceConstraints
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.proof import pulls, signatures
from slicewise.proof.numbers import Numbers, is_number
from slicewise.proof.run import Extent, Run
from slicewise.proof.trace import rejected
from slicewise.proof.tracer import Function, Tracer
from slicewise.rejection import Cause, Rejected, repeatable_errors
from slicewise.state import graph

Probe = Callable[[int], AbstractContextManager[Function]]
"""Given a number of samples: a block that is undone, and the function on so many."""

_MOST_WITNESSES = 512
_NEGLIGIBLE = 16 * 2**20  # bytes
_AT_ONCE = 4  # a forward pass that saves nothing is taken to hold this many of its largest tensor


@dataclass
class Shown:
    """What the probes of earlier batches have shown of one function.

    Attributes:
        witnesses: By what a slice did: the probe that did the same, or None if none could run.
        structures: The forms of it that have been compared with a whole batch's, and the size of the largest.
        numbers: The laws of the Python values that it reports.
    """

    witnesses: dict[int, Run | None] = field(default_factory=dict)
    structures: dict[int, int] = field(default_factory=dict)
    numbers: Numbers = field(default_factory=Numbers)


class Probes:
    """The probes of one pass over a batch.

    Args:
        shown: What earlier ones have shown. It gets no new witness until `remember`.
        tracer: Traces them.
        extents: Those of the batch's parts.
        constraints: What a number of samples must keep to.

    Attributes:
        probe: Makes one, on samples like those of the latest part.
        are_small: Even one of the whole batch would take next to no memory.
    """

    def __init__(self, shown: Shown, tracer: Tracer, extents: Sequence[Extent], constraints: SliceConstraints) -> None:
        self.probe: Probe | None = None
        self.are_small = False
        self._shown, self._news, self._tracer = shown, Shown(), tracer
        self._extents, self._constraints = extents, constraints
        self._too_large: set[int] = set()

    def witness(self, run: Run, may_take_all: bool, branches: bool) -> Run | None:
        """The probe that shows how the numbers among a slice's totals grow, if the other slices do not.

        Each new form of the function gets one of the whole batch, and so does one that `branches` on a number.

        Raises:
            Rejected: The function must be the same for any number of samples, and is not.
        """
        sizes = [extent.size for extent in self._extents if extent.window == run.extent.window]
        alike, size, total, strict = len(set(sizes)) == 1, run.extent.size, sum(sizes), self._tracer.strict
        if not strict and not (alike and any(map(is_number, run.numbers))):
            return None
        key = hash((tuple(run.signature if strict else run.tape.sources), size, repr(run.numbers) if alike else None))
        structure = hash(signatures.structure(run))
        takes_all = strict and may_take_all and (branches or self._shown.structures.get(structure, 0) < total)
        is_ambiguous = alike and size > 1 and size in run.numbers  # it was the size, and may now be a constant
        if key in self._shown.witnesses and not (takes_all or is_ambiguous):
            return self._shown.witnesses[key] if alike else None
        tensors: list[Any] = []
        self.are_small = _AT_ONCE * max(run.nbytes, default=0) * total / size < _NEGLIGIBLE
        witness = self._first_that_runs(run, [total] * takes_all + self._other_sizes(size), tensors=tensors)
        if strict:
            _require_the_same(run, witness, tensors)
        if takes_all:
            self._news.structures[structure] = total
        self._news.witnesses[key] = witness
        return witness

    def compare_values(self, run: Run) -> None:
        """If a slice reports Python values that are new, find out how they grow."""
        if self._shown.numbers.has_news(run):
            self._first_that_runs(run, self._other_sizes(run.extent.size))

    def learn_sizes(self, like: Run) -> bool:
        """Find out which sizes in the function are the slice's. Returns whether that was news."""
        first = self._first_that_runs(like, self._other_sizes(0), for_sizes=True)
        second = first and self._first_that_runs(like, self._other_sizes(first.extent.size), for_sizes=True)
        news = bool(first and second and self._tracer.sites.learn(first.sizes, second.sizes))
        if news and first and like.extent.size <= self._tracer.group:  # now its reshapings are followed too
            self._first_that_runs(like, [first.extent.size], for_sizes=True)
        return news

    def remember(self) -> None:
        """The batch has held, so what its probes have shown holds for others like it."""
        shown, news = self._shown, self._news
        shown.structures.update(news.structures)
        for key, witness in news.witnesses.items():
            if len(shown.witnesses) >= _MOST_WITNESSES:
                del shown.witnesses[next(iter(shown.witnesses))]
            shown.witnesses[key] = witness
            if witness is not None:
                witness.signature, witness.places, witness.uses, witness.sizes, witness.nbytes = [], [], [], {}, []
                witness.leaves = {}  # one may be a module that the step has made

    def _first_that_runs(
        self, like: Run, sizes: Sequence[int], for_sizes: bool = False, tensors: list[Any] | None = None
    ) -> Run | None:
        """The trace of the first of some sizes that can run. `tensors` gets weak references for those that it made."""
        tracer = replace(self._tracer, strict=False, memo=None) if for_sizes else self._tracer
        for size in (size for size in sizes if size not in self._too_large):
            for saves in (False, True):  # a step that takes gradients itself needs what it has saved
                try:
                    run = repeatable_errors(partial(self._run, tracer, like, size, saves, tensors))
                except Exception as error:
                    if is_out_of_memory(error):
                        self._too_large.add(size)
                        break
                    if not isinstance(error, Rejected) or error.rejection.cause is not Cause.STEP_ERROR:
                        raise
                else:
                    if not for_sizes:
                        self._shown.numbers.compare([run, like])
                    return run
            release(tracer.device)
        return None

    def _other_sizes(self, size: int) -> list[int]:
        """Small numbers of samples to try beside this one. A step may need an even number, or groups of four."""
        unit, smallest, lone = self._constraints.unit, self._constraints.smallest, self._constraints.multiple_of
        least, largest = max(2 * unit, smallest), max(extent.size for extent in self._extents)
        sizes = [least, least + unit, 2 * least, largest // 2, largest, 2 * largest, smallest]
        allowed = (one for one in sizes if one != size and one >= smallest and not one % unit)
        found = sorted(dict.fromkeys(allowed), key=lambda one: (one <= lone, one > max(largest, least + unit)))
        return found + [unit + lone] * (lone < unit == size)  # a ghost group may have a remainder

    def _run(self, tracer: Tracer, like: Run, size: int, saves: bool, tensors: list[Any] | None) -> Run:
        assert self.probe is not None
        run = Run(like.extent._replace(size=size))
        with self.probe(size) as function, nullcontext() if saves else graph.nothing_saved():
            try:
                tracer.generators.before(run.extent.window)
                tracer.trace(function, run, pulls.as_in(like), made=tensors)
            finally:
                run.without_tensors()
        return run


def survive(made: list[Any]) -> bool:
    """Whether any of some weakly held things is still alive."""
    for generation in (1, 2):  # a cycle may hold it. The full collection takes long, so it comes last
        if not any(ref() for ref in made):
            return False
        gc.collect(generation)
    return any(ref() for ref in made)


def _require_the_same(run: Run, witness: Run | None, tensors: list[Any]) -> None:
    if witness is None and (run.has_numbers or any(map(is_number, run.numbers))):
        why = "no other number of samples can run, to show that the step's numbers do not depend on it"
        raise Rejected(Cause.UNREADABLE_LOSS, why)
    if witness is not None and (differs := signatures.difference(run, witness)):
        raise rejected(differs)
    if survive(tensors):
        raise Rejected(Cause.CHANGES_STATE, "a hook or a global keeps a tensor, and would keep that of one slice")
