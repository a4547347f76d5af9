"""Runs backward part by part, before the sums of the whole batch are known."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from slicewise.memory.failures import users_code
from slicewise.proof.proof import Proof
from slicewise.proof.run import Run
from slicewise.proof.tape import Key, Source
from slicewise.proof.totals import Values
from slicewise.proof.whole import LOSS
from slicewise.rejection import Cause, Rejected
from slicewise.state.gradients import GradientSums
from slicewise.state.trial import no_autocast
from slicewise.step.step import Step

Coefficients = dict[tuple[int, Key], Tensor]
"""The gradient of the whole's loss with respect to each sum of each part."""

_SAFE_UNDER_SCALER = 8  # a guess that is further off may have overflowed or underflowed in float16
_REPEATED = 1e-4  # how far a coefficient may move when the parts are run again


class Accumulator:
    """Sums the gradients of the parts of one batch into `.grad`.

    Backward starts at each sum over the samples, with its coefficient in the loss. Unless a counting pass has found
    those, they are guessed from the first part, and corrected at the end by one common factor.

    Args:
        step: The step.
        known: The coefficients that a counting pass found.
        scale: A part's own coefficients, times its share of the batch and this, are likely to be the whole's.
        is_mean: The last batch's loss was a mean.

    Attributes:
        seed: The gradient that the training loop would have fed into the loss.
        truth: The true coefficients, once the last part has been traced.
    """

    def __init__(self, step: Step, known: Coefficients | None, scale: float, is_mean: bool) -> None:
        self.seed: Tensor | None = None
        self.truth: Coefficients | None = None
        self.scale = scale
        self._step, self._known, self._is_mean = step, known, is_mean
        self._guesses: dict[Hashable, Tensor] | None = None
        self._used: Coefficients = {}
        self._added: set[int] = set()
        self._ratio, self._bound = 1.0, 1e-6
        self._sums = GradientSums()

    def look(self, run: Run, share: float) -> None:
        """A part has been traced, which is this share of the batch."""
        if self._guesses is None and (loss := run.node(LOSS)) is not None:
            found = Values(_not_empty).coefficients(loss)
            guesses = {s.key: c.nan_to_num(0, 0, 0) * (share * self.scale) for s, c in found.items() if s.kind == "sum"}
            self._guesses = {name: guess for key, guess in guesses.items() for name in (key, key[0])}
            self._bound = 1e-12 if run.leaves[LOSS].dtype is torch.float64 else 1e-6
            self.seed = self._step.gradients.seed(run.leaves[LOSS])
            first = (
                guesses
                if self._known is None
                else {key: c for (i, key), c in self._known.items() if not i and key in guesses}
            )
            self._step.gradients.expect(lambda: _denominators(list(first.values())) if self._is_mean else None)

    def conclude(self, proof: Proof) -> None:
        """All parts have been traced. They run again if one factor cannot correct their gradients."""
        positions = {
            source: (index, key) for index, run in enumerate(proof.runs) for key, source in run.tape.sources.items()
        }
        self.truth = {positions[source]: found for source, found in proof.settle().coefficients().items()}
        if self._added:
            earlier = {at: found for at, found in self.truth.items() if at[0] in self._added}
            ratio = common_factor(earlier, self._used, self._bound if self._known is None else _REPEATED)
            if ratio and self._known is None:
                self.scale *= ratio
            if not ratio or (self._step.gradients.scaled and abs(math.log(abs(ratio), _SAFE_UNDER_SCALER)) > 1):
                proof.run_again()
            self._ratio = ratio if self._known is None else 1.0

    def is_guessable(self, proof: Proof) -> bool:
        """Whether guesses would have done, without the counting pass."""
        parts = range(len(proof.runs) - 1)
        guessed = {
            (i, s.key): c
            for i in parts
            for s in proof.runs[i].tape.sources.values()
            if (c := self._guess(s)) is not None
        }
        truth = {at: found for at, found in (self.truth or {}).items() if at[0] in parts}
        ratio = common_factor(truth, guessed, self._bound)
        self.scale *= ratio or 1
        return bool(ratio)

    def add(self, run: Run | None, index: int, only: bool, also: Sequence[tuple[Tensor, Tensor]] = ()) -> None:
        """Run backward for a part, which may be the `only` one, and from other tensors with it."""
        roots: list[tuple[Any, Tensor]] = list(also)
        for source in run.tape.sources.values() if run else ():
            if (coefficient := self._coefficient(index, source)) is not None and source.root is not None:
                assert source.like is not None
                assert self.seed is not None
                gradient = coefficient * source.factor * self.seed.reshape(()).to(coefficient.device)
                roots.append((source.root, gradient.to(source.like.dtype)))
        if run and self.truth is None:
            self._added.add(index)
        if self._step.gradients.drop_own() and not self._step.gradients.zeroed:
            raise Rejected(Cause.UNREADABLE_LOSS, "the step runs a backward pass of its own")
        if roots:
            with self._step.gradients.adding_to(self._sums, only), no_autocast(self._step.device), users_code():
                torch.autograd.backward([root for root, _ in roots], [gradient for _, gradient in roots])

    def finish(self) -> float:
        """Correct the guesses, and return the factor."""
        self._step.gradients.take_over(self._sums, 1.0 if math.isclose(self._ratio, 1, rel_tol=1e-15) else self._ratio)
        return self._ratio

    def _coefficient(self, index: int, source: Source) -> Tensor | None:
        at = index, source.key
        if self.truth is not None:
            return self.truth[at] / self._ratio if at in self.truth else None
        found = self._guess(source) if self._known is None else self._known.get(at)
        if found is not None and found.shape == source.value.shape:
            self._used[at] = found
        return self._used.get(at)

    def _guess(self, source: Source) -> Tensor | None:
        """A later window may have more rounds of a loop than the first, or sums of another length."""
        guesses = self._guesses or {}
        guess = guesses.get(source.key, guesses.get(source.key[0]) if self._loops(source) else None)
        if guess is None or guess.shape == source.value.shape:
            return guess
        return guess.flatten()[0].expand(source.value.shape) if guess.numel() else None

    def _loops(self, source: Source) -> bool:
        return source.differentiable and source.key[1] > 0


def _not_empty(source: Source) -> Tensor:
    """The first part may have nothing to score. Its counts are then taken for 1."""
    is_count = source.kind == "sum" and not source.differentiable
    return source.value.masked_fill(source.value == 0, 1) if is_count else source.value


def _denominators(coefficients: list[Tensor]) -> list[float]:
    largest = torch.stack([one.abs().max() for one in coefficients]).tolist() if coefficients else []
    return [1 / one for one in largest if one]


def common_factor(truth: Coefficients, used: Coefficients, bound: float) -> float | None:
    """The one factor that turns some coefficients into the true ones, if there is one. It is a host-device sync."""
    zeros = {at: torch.zeros_like(one) for at, one in (truth | used).items() if at not in truth or at not in used}
    truth, used = zeros | truth, zeros | used
    filled = list({(id(truth[at]), id(used[at])): (truth[at], used[at]) for at in truth}.values())  # parts share them
    if not filled:
        return 1.0
    device = filled[0][0].device
    true, ours = torch.stack([torch.cat([pair[side].flatten().to(device) for pair in filled]) for side in (0, 1)]).cpu()
    if torch.allclose(true, ours, 1e-15, 0, equal_nan=True):
        return 1.0
    lead = ours.abs().argmax()
    ratio = float((true[lead] / ours[lead]).real)
    return ratio if math.isfinite(ratio) and torch.allclose(true, ratio * ours, bound, 0) else None
