"""What the engine asks of the submodules in one call of a step, and what came of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from slicewise.memory.oom import is_out_of_memory
from slicewise.rejection import Rejection
from slicewise.replay.savings import BlockNames

_MOST_VIEWS = 4  # more rows than this for each sample are its tokens or tiles, which a slice should hold together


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
        by_tokens: The positions of a lone sequence may be sliced.
        norm_passes: Plain batch norm may run in slices, at the cost of passes for its statistics.
        blocks: The only blocks to slice; by default, the outermost submodules that can be.
        rows: For each submodule that was sliced, the rows in each slice of each call.
        most_rows: The rows of the largest call that was sliced, also if it ran out of memory.
        objections: Why other submodules were not sliced.
        outputs: The bytes that each sliced submodule returned.
        norm_calls: For each that took such passes, the calls of batch norm layers in one call of it.
        failed_inside: Memory ran out inside a slice.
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
    norm_passes: bool = False
    blocks: Sequence[BlockNames] = ()
    rows: dict[str, list[int]] = field(default_factory=dict)
    most_rows: int = 0
    objections: dict[str, Rejection] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)
    norm_calls: dict[str, int] = field(default_factory=dict)
    failed_inside: bool = False

    def in_rows(self, samples: float, rows: int) -> int:
        """How many of a call's rows make up some samples: their share of the batch, and at least one.

        A few views of each sample count as samples themselves, as they do when the step passes them one by one.
        """
        if not self.samples <= rows <= _MOST_VIEWS * self.samples:
            samples = samples * rows / self.samples
        return max(1, int(samples + 1e-9))

    def note(self, name: str, slices: Sequence[range], output_bytes: int) -> None:
        """A call of a submodule has run in slices."""
        self.rows.setdefault(name, []).extend(map(len, slices))
        self.outputs[name] = self.outputs.get(name, 0) + output_bytes

    @contextmanager
    def inside(self) -> Iterator[None]:
        """A block whose memory depends on the size of a slice."""
        try:
            yield
        except Exception as error:
            self.failed_inside |= is_out_of_memory(error)
            raise

    def may_shrink(self) -> bool:
        """Note that a replay ran out of memory, and say whether it must try smaller slices on the spot."""
        self.failed_inside = True
        return not self.can_restart()
