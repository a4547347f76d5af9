"""What the engine asks of the submodules in one call of a step, and what came of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch

from slicewise.memory.oom import is_out_of_memory
from slicewise.rejection import Rejection
from slicewise.replay.rows import MOST_VIEWS
from slicewise.replay.savings import BlockNames


class Shortage(IntEnum):
    """Where memory has run out. Smaller slices cure only the last."""

    OUTSIDE = 0
    THINNEST_SLICE = 1
    THICK_SLICE = 2


@dataclass
class Slicing:
    """How to slice the submodules in one call of a step, and what came of it.

    Attributes:
        samples: The samples in the batch; 1 if it cannot be cut.
        size: The most samples in a slice. It may be a fraction, even below 1, where a sample has many rows.
        device: Where the step runs.
        logs: What the step has logged so far.
        end_block: Makes activation checkpointing let go of the inputs of a block that has begun.
        can_restart: Whether the step can still be run again.
        is_measured: The step runs only for its memory to be measured, perhaps on a few of the samples.
        limiting: Surrounds a probe that is larger than a slice, and stops it before it takes too much memory.
        by_tokens: The positions of a sequence may be sliced.
        is_nested: A slice of one row is running, which counts as the one sample for the submodules inside it.
        norm_passes: Plain batch norm may run in slices, at the cost of passes for its statistics.
        blocks: The only blocks to slice; by default, the outermost submodules that can be.
        wants_widest: Measure `widest`.
        rows: For each submodule that was sliced, the rows in each slice of each call.
        objections: Why other submodules were not sliced.
        outputs: The bytes that each sliced submodule returned.
        widest: The most bytes that the forward pass of a slice has held for each sample's worth of rows.
        norm_calls: For each that took such passes, the calls of batch norm layers in one call of it.
        shortage: Where memory has run out, if it has.
    """

    samples: int
    size: float
    device: torch.device
    logs: list[Any]
    end_block: Callable[[], None] = lambda: None
    can_restart: Callable[[], bool] = lambda: True
    is_measured: bool = False
    limiting: Callable[[], AbstractContextManager[object]] = nullcontext
    by_tokens: bool = True
    is_nested: bool = False
    norm_passes: bool = False
    blocks: Sequence[BlockNames] = ()
    wants_widest: bool = False
    rows: dict[str, list[int]] = field(default_factory=dict)
    objections: dict[str, Rejection] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)
    widest: float = 0
    norm_calls: dict[str, int] = field(default_factory=dict)
    shortage: Shortage = Shortage.OUTSIDE

    def are_samples(self, rows: int) -> bool:
        """A few views of each sample count as samples themselves, as they do when the step passes them one by one."""
        return self.samples <= rows <= MOST_VIEWS * self.samples

    def rows_in_slice(self, rows: int) -> float:
        """How many of a call's rows make up `size` samples."""
        return (self.size if self.are_samples(rows) else self.size * rows / self.samples) + 1e-9

    def note(self, name: str, slices: Sequence[range], output_bytes: int, held: int) -> None:
        """A call of a submodule has run in slices, of which the first has `held` some bytes."""
        self.widest = max(self.widest, held / len(slices[0]) * self.rows_in_slice(slices[-1].stop) / self.size)
        self.rows.setdefault(name, []).extend(map(len, slices))
        self.outputs[name] = self.outputs.get(name, 0) + output_bytes

    @contextmanager
    def inside(self, could_be_thinner: bool) -> Iterator[None]:
        """A block whose memory depends on the size of a slice."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                self.ran_short(could_be_thinner)
            raise

    def ran_short(self, could_be_thinner: bool) -> None:
        """Memory has run out inside a slice."""
        self.shortage = max(self.shortage, Shortage.THICK_SLICE if could_be_thinner else Shortage.THINNEST_SLICE)
