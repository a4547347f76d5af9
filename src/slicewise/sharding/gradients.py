"""Weighs the ranks' gradients, which are mixed after every slice, before their true weights are known.

Before the first reduction the ranks exchange what they estimate their denominators to be, and each weighs its
gradients by its share of those. With one mean over samples or tokens, every raw sum then has the same coefficient on
all ranks, and one common factor corrects it at the end. Where one factor cannot, the batch is run again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from slicewise.errors import Notices, SlicingError
from slicewise.proof.ranks import rank_shares
from slicewise.rejection import Restart
from slicewise.sharding.lockstep import Kind
from slicewise.sharding.root import Root
from slicewise.sharding.traffic import Traffic
from slicewise.state.patch import patched
from slicewise.step.gradients import Gradients, scale

_MOST_TERMS = 64  # as many as fit in a message
_MOST_REPEATS = 3
_NO_LOSS = "no loss"

Counts = list[float] | str | None
"""A rank's denominators; None if its loss is no mean, or `_NO_LOSS`."""


class ShardedGradients(Gradients):
    """The gradients of one batch, on a sharded module.

    Attributes:
        agreed: The ranks have finished the batch, and no longer listen to each other.
    """

    def __init__(self, plain: Gradients, root: Root, traffic: Traffic, notices: Notices) -> None:
        super().__init__(**vars(plain))
        if self.leaves:  # the module may show gathered weights in place of its shards
            self.leaves = [parameter for unit in root.units for parameter in unit.parameters]
        self.find_leaves = lambda: self.leaves
        self.agreed = False
        self._root, self._traffic, self._notices = root, traffic, notices
        self._rank, self._ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        if self._ranks > 1 and self.leaves:
            self.weigh = lambda _: 1.0  # makes the routes find the denominators; `agree` does the weighing
        self._learns = False
        self._known: float | None = None  # the weight that an earlier attempt found to be right
        self._repeats = 0
        self._factor = 1.0  # what the sums lack
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._estimates: Counts = _NO_LOSS
        self._weight: float | None = None
        self._correction = 1.0

    @override
    @contextmanager
    def collecting(self) -> Iterator[None]:
        self._learns = True
        with super().collecting(), self._traffic.summing(self._weight_for_reduction):
            yield

    @override
    def notice(self, loss: Any) -> None:
        if self._traffic.in_trial:
            gathered = [whole for unit in self._root.units for whole in unit.wholes()]
            with patched(self, "leaves", [*self.leaves, *gathered]):
                super().notice(loss)

    @override
    def expect(self, denominators: Callable[[], list[float] | None]) -> None:
        self._estimates = _sendable(denominators()) if self._ranks > 1 else None

    @override
    def correct(self, sums: Sequence[Tensor | None], factor: float) -> None:
        self._correction = factor

    @override
    def discard(self) -> None:
        self._root.reset()
        self._traffic.clear()
        self._traffic.lockstep.restart()
        self._begin_attempt()

    @override
    def agree(self, denominators: list[float] | None) -> None:
        if not self._learns:
            self._traffic.lockstep.meet(Kind.VERDICT)
            self.agreed = True
            return
        self._root.reduce_the_rest()
        counts = _NO_LOSS if self._estimates == _NO_LOSS else _sendable(denominators)
        rows = self._traffic.lockstep.meet(Kind.VERDICT, (counts, self._correction, self._weigh()))
        shares = rank_shares([counts for counts, _, _ in rows])
        weights = shares or [1.0] * self._ranks
        needed = [weight * correction for weight, (_, correction, _) in zip(weights, rows, strict=True)]
        scoring = [(need, used) for need, (counts, _, used) in zip(needed, rows, strict=True) if counts != _NO_LOSS]
        factor = _common_factor(scoring, 1e-12 if self.leaves[0].dtype == torch.float64 else 1e-6)
        if factor is None:
            raise self._repeat(needed[self._rank])
        self._factor, self.agreed = factor / self._ranks, True
        if shares is None and self._rank == 0 and self._ranks > 1:
            self._notices.warn(
                "The loss is not one mean over samples or tokens, so the ranks' losses are averaged, as in stock FSDP. "
                "If it is a mean, state its denominator with `MicroBatch(reduction=...)`."
            )

    @override
    def deliver(self, loss: Any, seed: Tensor | None, denominators: list[float] | None) -> Any:
        for unit, sums in zip(self._root.units, self._traffic.sums, strict=True):
            scale(sums.values(), self._factor)
            parameters = unit.parameters
            for position, total in sums.items():
                parameters[position].grad = total
        if loss is None and any(self._traffic.sums):  # this rank skipped the batch, but its shards must learn
            loss = torch.zeros((), device=self._root.device)
            seed = self.seed(loss)
        self._traffic.clear()
        return super().deliver(loss, seed, denominators)

    def _weight_for_reduction(self) -> float:
        if self._root.in_step or self._estimates == _NO_LOSS:
            raise SlicingError(
                "The step runs a backward pass of its own into the weights, which FSDP would mix into the update. Use "
                "`torch.autograd.grad` for gradients of inputs, or use `SlicedDDPStrategy`."
            )
        return self._weigh()

    def _weigh(self) -> float:
        """The factor on this rank's gradients. The ranks meet to find it, once in each attempt."""
        if self._weight is None:
            shares = rank_shares(self._traffic.lockstep.meet(Kind.WEIGH, self._estimates))
            self._weight = shares[self._rank] if shares else 1.0
            if self._known is not None:
                self._weight = self._known
        return self._weight

    def _repeat(self, weight: float) -> BaseException:
        """Note the right weight for the next attempt, and return what ends this one."""
        self._known, self._repeats = weight, self._repeats + 1
        if self._repeats > _MOST_REPEATS:
            return SlicingError(
                "The denominators of the loss change whenever the batch is run again, so the ranks cannot be weighed. "
                "State them with `MicroBatch(reduction=...)`."
            )
        return Restart("the ranks' estimates of their denominators were wrong in different ways")


def _sendable(denominators: list[float] | None) -> Counts:
    return denominators if denominators is not None and len(denominators) <= _MOST_TERMS else None


def _common_factor(weights: list[tuple[float, float]], bound: float) -> float | None:
    """Given the weight that each rank needs and the one that it used, the factor that makes up for all, if any."""
    factor = next((needed / used for needed, used in weights if used), 1.0)
    fits = all(math.isclose(needed, factor * used, rel_tol=bound) for needed, used in weights)
    return factor if fits else None
