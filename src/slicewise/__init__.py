"""Train a batch of any size in the memory there is, with the update of the whole batch."""

from slicewise import torch_names  # noqa: F401  (first, so that an unsuitable torch gets a clear error)

# isort: split
from slicewise import functional
from slicewise.batch.splitters import register_splitter
from slicewise.callbacks.chunked_cross_entropy import ChunkedCrossEntropy
from slicewise.callbacks.dry_run import DryRun
from slicewise.callbacks.ghost_batch_norm import GhostBatchNorm
from slicewise.callbacks.memory_monitor import MemoryMonitor
from slicewise.callbacks.micro_batch import MicroBatch
from slicewise.callbacks.truncated_bptt import TruncatedBPTT
from slicewise.errors import LeakWarning, SlicingError
from slicewise.strategies.sliced import SlicedStrategy
from slicewise.strategies.sliced_ddp import SlicedDDPStrategy
from slicewise.strategies.sliced_fsdp import SlicedFSDPStrategy

__all__ = [
    "ChunkedCrossEntropy",
    "DryRun",
    "GhostBatchNorm",
    "LeakWarning",
    "MemoryMonitor",
    "MicroBatch",
    "SlicedDDPStrategy",
    "SlicedFSDPStrategy",
    "SlicedStrategy",
    "SlicingError",
    "TruncatedBPTT",
    "functional",
    "register_splitter",
]
