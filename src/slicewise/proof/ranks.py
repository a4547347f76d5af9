"""Weighs the losses of several ranks, so that their average is the loss of their joined batches."""

import math
from collections.abc import Sequence

import torch

from slicewise.proof.proof import Proof
from slicewise.proof.run import Differs

_NEARLY = 1e-3  # a count may have an epsilon added


def denominators(proof: Proof) -> list[float] | None:
    """For each sum in a loss, a number in proportion to the count that it is divided by; None unless all are means.

    A mean has the same gradient in a batch that is taken twice, and its coefficient does not depend on any sum's value.
    """
    if any(run.compares_samples for run in proof.runs):
        return None
    try:
        found, twice, other = (proof.whole(**how).coefficients() for how in ({}, {"times": 2}, {"scale": 3.0}))
    except Differs:
        return None
    terms = {source.key: source for source in found if source.kind == "sum"}
    if not terms:
        return None
    sizes = {key: torch.stack([one.value.abs().sum() for one in found if one.key == key]).sum() for key in terms}
    rows = [
        torch.stack([*(own[one].abs().max() for own in (found, twice, other)), sizes[key]])
        for key, one in terms.items()
    ]
    counts = []
    for own, doubled, scaled, size in torch.stack(rows).tolist():  # a host-device sync
        is_mean = math.isclose(own, doubled, rel_tol=_NEARLY)
        if not math.isfinite(own) or (not size and not is_mean):  # nothing was scored
            counts.append(0.0)
        elif not (is_mean and math.isclose(own, scaled, rel_tol=1e-9)):
            return None
        elif own:
            counts.append(1 / own)
    return counts


def rank_shares(table: Sequence[object]) -> list[float] | None:
    """Each rank's share of all that was scored, times the number of ranks. None if terms disagree on that.

    The table has each rank's denominators as a list; None if they are not known; anything else if it had no loss.
    """
    rows = [row for row in table if isinstance(row, list)]
    if None in table or len({len(row) for row in rows}) > 1:
        return None
    columns = []
    for term, total in enumerate(map(sum, zip(*rows, strict=True))):
        if total > 0:
            columns.append([row[term] * len(table) / total if isinstance(row, list) else 0.0 for row in table])
    for column in columns[1:]:
        if not all(math.isclose(share, first, rel_tol=1e-6) for share, first in zip(column, columns[0], strict=True)):
            return None
    return columns[0] if columns else [1.0] * len(table)
