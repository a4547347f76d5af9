"""Calls on another number of samples than the slices have. They are undone, and show what Python does with it."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.tree import Path
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.proof import pulls, signatures
from slicewise.proof.run import Extent, Run
from slicewise.proof.totals import is_number
from slicewise.proof.trace import Trace, rejected
from slicewise.rejection import Cause, Rejected, repeatable_errors
from slicewise.state import graph

Function = Callable[[Trace], Mapping[str, Any]]
"""Gives a trace the roles of its arguments, and makes one call. Returns all that came of it, by kind."""
Probe = Callable[[int], AbstractContextManager[Function]]
"""Given a number of samples: a block that is undone, and the function on so many."""
Follow = Callable[[Function, Run, Run, bool, list[Any] | None], None]
"""Traces a function into a run, with the totals that Python had in another; strictly or not; and notes its tensors."""

_MOST_WITNESSES = 512


@dataclass
class Shown:
    """What the probes of earlier batches have shown of one function.

    Attributes:
        witnesses: By what a slice did: the probe that did the same, or None if none could run.
        structures: The forms of it that have been compared with a whole batch's, and the size of the largest.
        size_free: The Python numbers that have changed with its totals, and not with the number of samples.
        decimals: The most that each Python number has been seen with.
        copies: The Python numbers that two sizes have shown to be just what was read.
        needs_whole: It gives Python values that follow no law, so each batch is probed whole for them.
    """

    witnesses: dict[int, Run | None] = field(default_factory=dict)
    structures: dict[int, int] = field(default_factory=dict)
    size_free: set[Path] = field(default_factory=set)
    decimals: dict[Path, int] = field(default_factory=dict)
    copies: set[Path] = field(default_factory=set)
    needs_whole: bool = False

    def may_hide_size(self, path: Path) -> bool:
        """Whether Python may have compared the whole's totals with a slice's size to get a value."""
        return path not in self.size_free


class Probes:
    """The probes of one pass over a batch.

    Args:
        shown: What earlier ones have shown. It gets no news until `remember`.
        device: Where they run.
        extents: Those of the batch's parts.
        constraints: What a number of samples must keep to.
        probe: Makes one, on samples like those of the latest part.
        follow: Traces one.

    Attributes:
        made: The strict ones so far.
    """

    def __init__(
        self,
        shown: Shown,
        device: torch.device,
        extents: Sequence[Extent],
        constraints: SliceConstraints,
        probe: Probe,
        follow: Follow,
    ) -> None:
        self.made: list[Run] = []
        self._shown, self._news = shown, Shown()
        self._device, self._extents, self._constraints = device, extents, constraints
        self._probe, self._follow = probe, follow
        self._too_large: set[int] = set()

    def close(self) -> None:
        """No more are made. The proof that makes them holds this, and would wait for a collection."""
        vars(self).pop("_probe", None)
        vars(self).pop("_follow", None)

    def witness(self, run: Run, strict: bool, may_take_all: bool, branches: bool) -> Run | None:
        """The probe that shows how the numbers among a slice's totals grow, if the other slices do not.

        Each new form of the function gets one of the whole batch, and so does one that `branches` on a number.

        Raises:
            Rejected: The function must be `strict`ly the same for any number of samples, and is not.
        """
        sizes = [extent.size for extent in self._extents if extent.window == run.extent.window]
        alike, size, total = len(set(sizes)) == 1, run.extent.size, sum(sizes)
        if not strict and not (alike and any(map(is_number, run.numbers))):
            return None
        key = hash((tuple(run.signature if strict else run.tape.sources), size, repr(run.numbers) if alike else None))
        structure = hash(signatures.structure(run))
        takes_all = strict and may_take_all and (branches or self._shown.structures.get(structure, 0) < total)
        is_ambiguous = alike and size > 1 and size in run.numbers  # it was the size, and may now be a constant
        if key in self._shown.witnesses and not (takes_all or is_ambiguous):
            return self._shown.witnesses[key] if alike else None
        tensors: list[Any] = []
        witness = self.first_that_runs(run, [total] * takes_all + self.other_sizes(size), tensors=tensors)
        if strict:
            _require_the_same(run, witness, tensors)
        if takes_all:
            self._news.structures[structure] = total
        self._news.witnesses[key] = witness
        return witness

    def witness_of_values(self, last: Run) -> Run | None:
        """A probe in which Python has had the totals of the last slice, for the values that it reports."""
        if not any(leaf is not None for leaf in _python_values(last).values()):
            return None
        key, known = _key_of_values(last), self._shown.witnesses | self._news.witnesses
        if key in known and not _reads_numbers(last):
            return known[key]
        sizes = sorted(self.other_sizes(last.extent.size), key=lambda size: size != 3)  # thirds show rounding
        witness = self.first_that_runs(last, sizes)
        if not _reads_numbers(last):
            self._news.witnesses[key] = witness
        return witness

    def find_size_free(self, misled: Run, last: Run) -> None:
        """A slice has had other totals than the last. Note the numbers that changed with those, but not in a probe."""
        numbers = {path: one for path, one in _python_values(misled).items() if is_number(one)}
        for probe in self.made:
            if _is_other_size(probe, misled) and pulls.had_the_same(probe, misled):
                same = (path for path, one in numbers.items() if probe.leaves.get(path) == one != last.leaves.get(path))
                self._shown.size_free.update(same)

    def remember(self, last: Run) -> None:
        """The batch has held, so what its probes have shown holds for others like it."""
        shown, news = self._shown, self._news
        shown.structures.update(news.structures)
        others = [one for one in self.made if _is_other_size(one, last) and pulls.had_the_same(one, last)]
        if others and not _reads_numbers(last):
            news.witnesses.setdefault(_key_of_values(last), others[0])
        for key, witness in news.witnesses.items():
            if len(shown.witnesses) >= _MOST_WITNESSES:
                del shown.witnesses[next(iter(shown.witnesses))]
            shown.witnesses[key] = witness
            if witness is not None:
                witness.signature, witness.places, witness.sizes = [], [], {}

    def first_that_runs(
        self, like: Run, sizes: Sequence[int], strict: bool = True, tensors: list[Any] | None = None
    ) -> Run | None:
        """The trace of the first of some sizes that can run. `tensors` gets weak references for those that it made."""
        for size in (size for size in sizes if size not in self._too_large):
            for saves in (False, True):  # a step that takes gradients itself needs what it has saved
                try:
                    run = repeatable_errors(partial(self._run, like, size, saves, strict, tensors))
                except Exception as error:
                    if is_out_of_memory(error):
                        self._too_large.add(size)
                        break
                    if not isinstance(error, Rejected) or error.rejection.cause is not Cause.STEP_ERROR:
                        raise
                else:
                    self.made += [run] * strict
                    return run
            release(self._device)
        return None

    def other_sizes(self, size: int) -> list[int]:
        """Small numbers of samples to try beside this one. A step may need an even number, or groups of four."""
        unit, smallest, lone = self._constraints.unit, self._constraints.smallest, self._constraints.multiple_of
        least, largest = max(2 * unit, smallest), max(extent.size for extent in self._extents)
        sizes = [least, least + unit, 2 * least, largest // 2, largest, 2 * largest, smallest]
        allowed = (one for one in sizes if one != size and one >= smallest and not one % unit)
        found = sorted(dict.fromkeys(allowed), key=lambda one: (one <= lone, one > max(largest, least + unit)))
        return found + [unit + lone] * (lone < unit == size)  # a ghost group may have a remainder

    def _run(self, like: Run, size: int, saves: bool, strict: bool, tensors: list[Any] | None) -> Run:
        run = Run(like.extent._replace(size=size))
        with self._probe(size) as function, nullcontext() if saves else graph.nothing_saved():
            try:
                self._follow(function, run, like, strict, tensors)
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


def _python_values(run: Run) -> dict[Any, Any]:
    return {path: leaf for path, leaf in run.leaves.items() if path not in run.roles and not isinstance(leaf, Tensor)}


def _reads_numbers(run: Run) -> bool:
    return any(pull.given.dtype is not torch.bool or pull.given.ndim for pull in run.pulls.values())


def _key_of_values(run: Run) -> int:
    return hash(repr((run.extent, _python_values(run), [pull.given.tolist() for pull in run.pulls.values()])))


def _is_other_size(run: Run, other: Run) -> bool:
    return run.extent[1:] == other.extent[1:] and run.extent.size != other.extent.size
