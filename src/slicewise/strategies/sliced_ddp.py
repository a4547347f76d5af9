"""The strategy for several devices."""

import math
from functools import partial
from typing import Any

from typing_extensions import override

from slicewise.bridge.interception import Interception
from slicewise.bridge.packages import DDPStrategy
from slicewise.proof.ranks import rank_shares
from slicewise.strategies.either_package import register
from slicewise.strategies.host import HostBatches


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
            interception.weigh = partial(self._weigh, interception)
        return interception

    def _weigh(self, interception: Interception, denominators: list[float] | None) -> float:
        """The factor that turns DDP's average over ranks into a mean over all that they scored."""
        if shares := rank_shares(interception.gather(denominators)):  # a sync: the ranks must decide alike
            return 1.0 if math.isclose(shares[self.global_rank], 1, rel_tol=1e-14) else shares[self.global_rank]
        if self.is_global_zero:
            interception.engine.notices.warn(
                "The loss is not one mean over samples or tokens, so the ranks' losses are averaged, as in stock DDP. "
                "If it is a mean, state its denominator with `MicroBatch(reduction=...)`."
            )
        return 1.0


register("sliced_ddp", SlicedDDPStrategy, "DDP with means over all ranks")
