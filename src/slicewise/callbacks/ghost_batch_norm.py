"""The callback that gives batch norm groups of a fixed size."""

from typing_extensions import override

from slicewise.bridge import loop
from slicewise.bridge.interception import Interception
from slicewise.bridge.packages import LightningModule, Trainer
from slicewise.callbacks import arguments
from slicewise.callbacks.base import EngineCallback
from slicewise.errors import SlicingError


class GhostBatchNorm(EngineCallback):
    """Normalises groups of consecutive samples by their own statistics, so that results do not depend on slices.

    Running statistics move once a batch, pooled over all of it. No module is replaced: the state dict and eval
    mode are those of the plain model.

    Args:
        size: The samples in a group. The remainder of a batch joins its last group.

    Example:
        >>> trainer = Trainer(callbacks=[MicroBatch(), GhostBatchNorm(size=16)])
    """

    def __init__(self, size: int = 32) -> None:
        self._size = arguments.integer("size", size, 1)

    @override
    def _configure(self, interception: Interception, trainer: Trainer, module: LightningModule, stage: str) -> None:
        synced = loop.syncs_batch_norm(trainer) or any("SyncBatchNorm" in loop.lineage(m) for m in module.modules())
        if synced and stage == "fit":
            raise SlicingError(
                "GhostBatchNorm normalises small groups, and SyncBatchNorm the samples of all ranks. Use one of them."
            )
        interception.engine.settings.ghost = self._size
