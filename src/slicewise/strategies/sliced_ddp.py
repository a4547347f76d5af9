"""The strategy for several devices."""

import math
from functools import partial
from typing import Any

import torch
from typing_extensions import override

from slicewise.bridge.interception import Interception
from slicewise.bridge.packages import DDPStrategy
from slicewise.errors import Notices
from slicewise.proof.ranks import rank_shares
from slicewise.strategies.either_package import register
from slicewise.strategies.host import HostBatches

_MOST_TERMS = 64  # the exchange has a fixed size, so that ranks on different routes cannot mismatch


class SlicedDDPStrategy(HostBatches, DDPStrategy):
    """Lightning's DDP, with batches kept on the host and means taken over the samples or tokens of all ranks.

    Stock DDP averages the ranks' losses, which weighs a rank with few tokens like one with many. Here N ranks
    make the update that one process would make on their joined batches. It adds a default `MicroBatch` if the
    Trainer has none. Also available as `strategy="sliced_ddp"`.

    Args:
        prefetch: How many slices are read and copied ahead of the computation.
        outputs_to_host: Send the tensors that a step returns back to the host, slice by slice.
        **kwargs: The arguments of Lightning's `DDPStrategy`.

    Example:
        >>> trainer = Trainer(strategy=SlicedDDPStrategy(find_unused_parameters=True), devices=4)
    """

    def __init__(self, prefetch: int = 1, *, outputs_to_host: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._keep_on_host(prefetch, outputs_to_host)

    @override
    def _intercept(self) -> Interception:
        interception = super()._intercept()
        if self.world_size > 1:
            interception.weigh = partial(self._weigh, interception.engine.notices)
        return interception

    def _weigh(self, notices: Notices, denominators: list[float] | None) -> float:
        """The factor that turns DDP's average over ranks into a mean over all that they scored."""
        mine = torch.zeros(self.world_size, 1 + _MOST_TERMS, dtype=torch.float64)
        if denominators is not None and len(denominators) <= _MOST_TERMS:
            row = [1.0 + len(denominators), *denominators]  # 0 stands for a loss that is not understood
            mine[self.global_rank, : len(row)] = torch.tensor(row, dtype=torch.float64)
        table = self.reduce(mine.to(self.root_device), reduce_op="sum").tolist()  # a sync: the ranks must decide alike
        if shares := rank_shares([row[1 : int(row[0])] if row[0] else None for row in table]):
            return 1.0 if math.isclose(shares[self.global_rank], 1, rel_tol=1e-14) else shares[self.global_rank]
        if self.is_global_zero:
            notices.warn(
                "The loss is not one mean over samples or tokens, so the ranks' losses are averaged, as in stock DDP. "
                "If it is a mean, state its denominator with `MicroBatch(reduction=...)`."
            )
        return 1.0


register("sliced_ddp", SlicedDDPStrategy, "DDP with means over all ranks")
