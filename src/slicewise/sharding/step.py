"""The user's step on a sharded module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from typing_extensions import override

from slicewise.batch import tree
from slicewise.errors import SlicingError
from slicewise.memory.holdings import Holdings, size_of
from slicewise.sharding.edits import unedited
from slicewise.sharding.root import Root
from slicewise.sharding.traffic import Traffic
from slicewise.state.trial import Trial
from slicewise.step.result import StepResult, is_differentiable
from slicewise.step.step import Step


@dataclass(kw_only=True)
class ShardedStep(Step):
    """A step whose weights are gathered from the other ranks as it goes."""

    root: Root
    traffic: Traffic

    @property
    @override
    def sharded(self) -> bool:
        return True

    @property
    @override
    def irreversible(self) -> bool:
        """Collectives can be repeated, since all ranks start again together."""
        return False

    @override
    def call(self, batch: Any, function: Callable[[Any], Any] | None = None) -> StepResult:
        if not self.traffic.in_trial:
            self.root.reduce_the_rest()
        self.root.reset()
        if self.root.input_dtype:
            batch = tree.map_tensors(batch, self._cast)
        result = super().call(batch, partial(self._as_forward, function or self.function.plain))
        if is_differentiable(result.loss):
            self.root.entries.hook(result.loss)
        return result

    def _as_forward(self, function: Callable[[Any], Any], batch: Any) -> Any:
        try:
            return self.root.call(function, batch)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise SlicingError(
                "The step uses a sharded weight outside the call of its block, where each rank has only a part of it. "
                "Call the block itself rather than its `forward` or its layers, or shard in `configure_model` and "
                "leave that block out."
            ) from error

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.root.input_dtype) if tensor.is_floating_point() else tensor

    @override
    def holdings(self, batch: Any) -> Holdings:
        units = self.root.units
        shards = [parameter for unit in units for parameter in unit.parameters]
        held = super().holdings(batch)  # it finds the units that stay whole in their gathered form
        also = size_of((p for unit in units if unit.stays_whole for p in unit.parameters), self.device)
        # A probe sees FSDP's buffers, but neither the weights that it fills from them nor the serving of other ranks.
        largest = max((unit.whole_bytes for unit in units if not unit.stays_whole), default=0)
        return replace(
            held,
            weights=held.weights + also,
            gradient_set=size_of((shard for shard in shards if shard.requires_grad), self.device),
            gathered=2 * largest,
        )

    @override
    @contextmanager
    def trial(self, *args: Any, **kwargs: Any) -> Iterator[Trial]:
        if not self.traffic.in_trial:
            self.root.reduce_the_rest()  # of a slice that has just run
        weights = dict(self.module.named_parameters())
        with self.traffic.trial(), super().trial(*args, **kwargs) as running, unedited(weights):
            try:
                yield running
            finally:
                self.root.reset()
