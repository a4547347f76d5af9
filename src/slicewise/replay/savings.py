"""A choice of what to checkpoint and offload."""

from dataclasses import dataclass

from slicewise.memory.units import readable

BlockNames = tuple[str, ...]
"""What is recomputed as one: a submodule, or a run of them in which each takes the output of the one before."""

_MOST_NAMED = 3


@dataclass(frozen=True)
class Savings:
    """What a step does to need less memory. It is falsy if it checkpoints and offloads nothing.

    Attributes:
        blocks: The blocks to checkpoint.
        offloaded: The bytes of saved tensors that leave the device, the earliest first.
        offload_all: All of them leave. `offloaded` is then an estimate, or 0 if nothing has been measured.
        in_flight: The most bytes that may be on their way out or back, and so still take room on the device.
        norm_passes: Plain batch norm may run in slices, at the cost of passes for its statistics.
        sliced: The only blocks to run in slices, if those have been chosen.
    """

    blocks: tuple[BlockNames, ...] = ()
    offloaded: int = 0
    offload_all: bool = False
    in_flight: int = 0
    norm_passes: bool = False
    sliced: tuple[BlockNames, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.blocks) or self.offloads

    @property
    def offloads(self) -> bool:
        """Whether anything leaves the device."""
        return self.offload_all or self.offloaded > 0

    @property
    def checkpointed(self) -> tuple[str, ...]:
        """The names of the blocks."""
        return tuple(name_of(block) for block in self.blocks)

    def describe(self) -> str:
        """A phrase that can follow "with", such as "2 blocks checkpointed (`layers.0`, `layers.1`)"."""
        parts = []
        if self.blocks:
            names = ", ".join(f"`{name}`" for name in self.checkpointed[:_MOST_NAMED])
            if len(self.blocks) > _MOST_NAMED:
                names += ", ..."
            parts.append(f"{len(self.blocks)} {'block' if len(self.blocks) == 1 else 'blocks'} checkpointed ({names})")
        if self.offload_all:
            parts.append("all saved activations offloaded")
        elif self.offloaded:
            parts.append(f"{readable(self.offloaded)} of saved activations offloaded")
        return " and ".join(parts) or "nothing checkpointed or offloaded"


@dataclass(frozen=True)
class Shortfall:
    """No savings are enough.

    Attributes:
        needed: The least room that would do, or a lower bound on it.
        largest: The submodule or block that needs most, if one is known.
    """

    needed: float
    largest: str | None = None


def name_of(block: BlockNames) -> str:
    """A block's name for people: `layers.3`, or `features.4 to features.9`."""
    return block[0] if len(block) == 1 else f"{block[0]} to {block[-1]}"
