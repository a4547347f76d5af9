"""What the callbacks of one Trainer ask of its engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from slicewise.memory.units import Cap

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
