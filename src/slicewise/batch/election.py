"""Chooses the number of samples among the lengths that the parts of a batch have.

A wrong choice costs time but no exactness: slices of the wrong leaves fail their proof.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from slicewise.batch import tree
from slicewise.batch.tree import Path
from slicewise.errors import SlicingError

CERTAIN = 100.0
"""The weight of an axis that the user named, and of an object that counts its own samples."""
_SMALL = 8  # the most numbers in a row of a small column, and how many times larger the bulk of a batch is
_SMALL_WEIGHT = 0.01
_HINT_WEIGHT = 0.5


@dataclass(frozen=True)
class Vote:
    """A part of a batch could hold `count` samples. If it is an array, `row` is the shape of one of them."""

    path: Path
    count: int
    weight: float
    row: tuple[int, ...] | None = None

    @property
    def width(self) -> int:
        """The numbers in a row of an array; 0 for other parts."""
        return 0 if self.row is None else math.prod(self.row)

    @property
    def size(self) -> int:
        """The numbers in an array."""
        return self.count * self.width


def elect(votes: list[Vote], hint: int | None, first_batch: bool) -> int:
    """The count with the most votes, where inputs outweigh any number of labels, boxes and indices.

    Args:
        votes: At least one.
        hint: The loader's batch size.
        first_batch: Refuse an ambiguity. In a later batch it is a coincidence, and no reason to end the run.
    """
    if len({vote.count for vote in votes}) == 1:
        return votes[0].count
    certain = [vote for vote in votes if vote.weight == CERTAIN]
    votes = certain or _without_smaller_sets(votes)
    bulk = max(votes, key=lambda vote: 0 if _may_be_edges(vote) else vote.size)
    totals: dict[int, float] = defaultdict(float)
    sizes: dict[int, int] = defaultdict(int)
    for vote in votes:
        totals[vote.count] += _SMALL_WEIGHT if _is_small(vote, bulk) else vote.weight
        sizes[vote.count] += vote.size
    if hint is not None and hint in totals:
        totals[hint] += _HINT_WEIGHT
    winner, *others = sorted(totals, key=lambda count: (totals[count], sizes[count]), reverse=True)
    if not others:
        return winner

    # Patches, atoms and time steps outnumber the samples. So do crops, but those are inputs beside mere names.
    if hint is not None and hint in others and hint < winner and not certain:
        inputs = {vote.count for vote in votes if vote.width > _SMALL}
        has_targets = any(vote.count == hint and vote.row is not None for vote in votes)
        time_major = bulk.count == winner and bulk.row is not None and bulk.row[:1] == (hint,)
        if hint in inputs or time_major or (has_targets and winner not in inputs):
            return hint

    rival = others[0]
    tied = (totals[winner], sizes[winner]) == (totals[rival], sizes[rival])
    alone = [vote for vote in votes if vote.count == winner] == [bulk]
    may_be_time_major = alone and bulk.row is not None and bulk.row[:1] == (rival,) and winner != hint
    if first_batch and (tied or may_be_time_major):
        ours, theirs = (next(vote for vote in votes if vote.count == count) for count in (winner, rival))
        raise SlicingError(
            f"The number of samples is ambiguous: {describe(ours.path)} suggests {winner} and {describe(theirs.path)} "
            f"{rival}. Give the sample axis of each, or None for one that all samples share, as in "
            f"`batch_dim={{{tree.dotted(ours.path)!r}: 0, {tree.dotted(theirs.path)!r}: None}}`."
        )
    return winner


def describe(path: Path) -> str:
    """A part of the batch, for messages."""
    return f"the batch's {tree.dotted(path)!r}" if path else "the batch"


def _without_smaller_sets(votes: list[Vote]) -> list[Vote]:
    """Of two sets of like images, such as labelled and unlabelled ones, cutting the smaller would save little."""
    images = [vote for vote in votes if vote.row is not None and len(vote.row) > 1]
    largest = max(images, key=lambda vote: vote.size, default=None)
    if largest is None:
        return votes
    smaller = {vote.count for vote in images if vote.row == largest.row and vote.count < largest.count}
    return [vote for vote in votes if vote.count not in smaller]


def _may_be_edges(vote: Vote) -> bool:
    """The edges of graphs come as a [2, edges] matrix, which is large but no pair of samples."""
    return vote.count == 2 and vote.row is not None and len(vote.row) == 1


def _is_small(vote: Vote, bulk: Vote) -> bool:
    if vote.row is None or vote.weight == CERTAIN:
        return False
    return vote.width <= _SMALL and _SMALL * vote.width <= bulk.width and _SMALL * vote.size <= bulk.size
