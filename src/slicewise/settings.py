"""What the callbacks of one Trainer ask of its engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from slicewise.memory.units import Cap
from slicewise.replay.settings import ActivationSettings

Reduction = Literal["mean", "sum"] | Callable[[Any], Any]


@dataclass(frozen=True)
class SliceSettings:
    """The arguments of `MicroBatch`, checked. None stands for "auto"."""

    size: int | None = None
    cap: Cap | None = None
    reduction: Reduction | None = None
    recompute: bool | None = None
    submodules: tuple[str, ...] | None = None
    batch_dim: int | Mapping[str, int | None] = 0
    mask: str | None = None
    multiple_of: int = 1
    independent: tuple[str | type, ...] = ()
    activations: ActivationSettings = field(default_factory=ActivationSettings)
    offload_optimizer: bool | None = None


@dataclass(frozen=True)
class WindowSettings:
    """The arguments of `TruncatedBPTT`, checked. None stands for "auto"."""

    steps: int
    time_dim: int | Mapping[str, int | None] = 1
    loss: Literal["every", "last"] | None = None
    full: bool = False
    each_updates: bool = False
    carry: bool = False
    overlap: int = 0

    @property
    def sample_axes(self) -> int | dict[str, int | None]:
        """Where time comes first, the samples come second."""
        if isinstance(self.time_dim, int):
            return int(self.time_dim == 0)
        return {path: 1 for path, axis in self.time_dim.items() if axis == 0}


@dataclass
class Settings:
    """What all the callbacks of a Trainer ask. None stands for a callback that it lacks.

    Attributes:
        slices: From `MicroBatch`.
        windows: From `TruncatedBPTT`.
        ghost: From `GhostBatchNorm`: the samples in a group.
        heads: From `ChunkedCrossEntropy`: the names of the output layers, or none to find them.
        is_dry: The batches are all alike and are undone, and nobody reads the details of a refusal.
    """

    slices: SliceSettings | None = None
    windows: WindowSettings | None = None
    ghost: int | None = None
    heads: tuple[str, ...] | None = None
    is_dry: bool = False

    @property
    def retries(self) -> bool:
        """Whether a batch may need a second attempt. Ghost groups alone have one way to run."""
        return self.slices is not None or self.windows is not None or self.heads is not None

    @property
    def idle(self) -> bool:
        """Whether nothing is asked of the engine."""
        return not self.retries and self.ghost is None
