"""What the user allows or demands."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ActivationSettings:
    """The arguments about checkpointing and offloading. None stands for "auto".

    Attributes:
        checkpoint: All repeated blocks, none, or those with these dotted names, classes, class names or import paths.
        offload: All saved tensors, or none.
        directory: Offload to a file here, not to pinned host memory.
    """

    checkpoint: bool | tuple[str | type, ...] | None = None
    offload: bool | None = None
    directory: Path | None = None
