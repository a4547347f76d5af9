"""Train a batch of any size in the memory there is, with the update of the whole batch."""

from slicewise import functional
from slicewise.batch.splitters import register_splitter
from slicewise.callbacks.chunked_cross_entropy import ChunkedCrossEntropy
from slicewise.callbacks.ghost_batch_norm import GhostBatchNorm
from slicewise.callbacks.micro_batch import MicroBatch
from slicewise.errors import LeakWarning, SlicingError

__all__ = [
    "ChunkedCrossEntropy",
    "GhostBatchNorm",
    "LeakWarning",
    "MicroBatch",
    "SlicingError",
    "functional",
    "register_splitter",
]
