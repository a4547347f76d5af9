"""What both strategies do: keep the batch on the host."""

from typing import Any

import torch
from typing_extensions import override

from slicewise.bridge import loop
from slicewise.bridge.interception import Interception
from slicewise.bridge.streaming import HostTransfer
from slicewise.callbacks import arguments
from slicewise.callbacks.micro_batch import MicroBatch
from slicewise.strategies.either_package import EitherPackage


class HostBatches(EitherPackage):
    """Leaves the transfer of each batch to the engine, which sends it part by part."""

    def _keep_on_host(self, prefetch: int, outputs_to_host: bool) -> None:
        self._prefetch = arguments.integer("prefetch", prefetch, 0)
        self._outputs_to_host = arguments.boolean("outputs_to_host", outputs_to_host)

    def _intercept(self) -> Interception:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        callbacks = loop.callbacks(trainer)
        if not any(isinstance(callback, MicroBatch) for callback in callbacks):
            callbacks.insert(0, MicroBatch())
        interception = Interception.of(trainer, type(self).__name__)
        interception.transfer = transfer = HostTransfer(trainer, self._prefetch, self._outputs_to_host)
        interception.patches.callback(transfer.close)
        return interception

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self._intercept()

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if loop.is_loop_transfer(self.lightning_module):
            return batch
        return super().batch_to_device(batch, device, dataloader_idx)
