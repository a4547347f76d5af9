"""The strategy for several devices."""

import math
from functools import partial
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from typing_extensions import override

from slicewise.bridge.interception import Interception
from slicewise.errors import Notices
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
        table = self.reduce(mine.to(self.root_device), reduce_op="sum").cpu()  # a sync: the ranks must decide alike
        terms, counts = table[:, 0], table[:, 1:]
        scored = counts[:, counts.sum(0) > 0]
        shares = scored / scored.sum(0)
        if terms.all() and (terms == terms[0]).all() and torch.allclose(shares, shares[:, :1], rtol=1e-6, atol=0):
            share = float(shares[self.global_rank, 0]) if shares.numel() else 1 / self.world_size
            return 1.0 if math.isclose(share * self.world_size, 1, rel_tol=1e-14) else share * self.world_size
        if self.is_global_zero:
            notices.warn(
                "The loss is not one mean over samples or tokens, so the ranks' losses are averaged, as in stock DDP. "
                "If it is a mean, state its denominator with `MicroBatch(reduction=...)`."
            )
        return 1.0


StrategyRegistry.register("sliced_ddp", SlicedDDPStrategy, "DDP with means over all ranks", override=True)
