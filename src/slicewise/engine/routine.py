"""Batches that are like ones which have just run as in stock Lightning.

For those the engine looks neither at samples and memory nor at the whole module. Where a step is bound by the host, as
on a fast GPU, that would cost a tenth of its time. It saves the generators, small buffers, the versions of tensors, the
root's own attributes, and what it has seen change. If such a batch fails and anything else is not as at the last look,
the run ends.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.members import ATOMS
from slicewise.batch.samples import Samples
from slicewise.engine.report import Report

_BETWEEN_LOOKS = 16  # batches
_MOST_KNOWN = 1024
_CONTAINERS = (list, tuple, Mapping)


class Routine:
    """The shapes of one loader's batches that have run unobserved, with no remedy and no cap to keep.

    Attributes:
        copies_batch: Whether a batch is copied before the step gets it.
    """

    def __init__(self) -> None:
        self.copies_batch = False
        self._reports: dict[Hashable, Report] = {}
        self._left, self._ran = 0, False

    @property
    def is_due(self) -> bool:
        """Whether batches have run as routine, and it is time for one of the few looks."""
        return self._ran and not self._left

    def report_for(self, batch: Any) -> Report | None:
        """That of an earlier batch, if this one may run as routine."""
        if not self._left:
            return None
        self._left, self._ran = self._left - 1, True
        return self._reports.get(_shapes(batch))

    def note(self, samples: Samples, report: Report, is_familiar: bool) -> None:
        """A batch that was looked at has run in that way. If the module `is_familiar`, it has had no surprises."""
        if len(self._reports) >= _MOST_KNOWN:
            self.end()
        if is_familiar and (shapes := _shapes(samples.batch)) is not None:
            self._reports[shapes], self._left = report, _BETWEEN_LOOKS
        else:
            self.pause()

    def pause(self) -> None:
        """Look at the next batch, since code that seldom runs may have changed the module."""
        self._left, self._ran = 0, False

    def end(self) -> None:
        """Look at every shape again."""
        self._reports.clear()
        self.pause()


def _shapes(node: Any, depth: int = 4) -> Hashable | None:
    """The shapes of a batch's tensors and the lengths of its lists; None if it holds any other kind of thing."""
    if type(node) is Tensor:
        return None if node.is_nested or node.is_sparse else node.shape
    if type(node) in ATOMS:
        return type(node).__name__
    if tree.is_flat(node):  # the step may make tensors of strings, and longer ones of longer strings
        return len(node), max((len(member) for member in node if type(member) is str), default=0).bit_length()
    members = tree.children(node) if depth and isinstance(node, _CONTAINERS) else None
    shapes = () if members is None else tuple([_shapes(member, depth - 1) for member in members.values()])
    return None if members is None or None in shapes else shapes
