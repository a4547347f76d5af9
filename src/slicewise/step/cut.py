"""A batch, divided into slices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.join import Joiner
from slicewise.batch.samples import Indices, Samples
from slicewise.batch.trim import Padding


@dataclass
class Cut:
    """The slices of a batch.

    Attributes:
        samples: The batch.
        slices: The samples in each slice.
        limit: The most samples of the batch's own shape that fit.
        constraints: What no cut may break.
        padding: The padding to drop from each slice, if any.
        shapes: For each slice, a batch of its shape.
    """

    samples: Samples
    slices: Sequence[Indices]
    limit: int
    constraints: SliceConstraints
    padding: Padding | None = None
    shapes: list[Samples] = field(default_factory=list)

    @classmethod
    def whole(cls, samples: Samples) -> "Cut":
        """One slice of all the samples."""
        return cls(samples, [range(samples.count)], samples.count, SliceConstraints())

    @property
    def sizes(self) -> tuple[int, ...]:
        """The samples in each slice."""
        return tuple(map(len, self.slices))

    @property
    def is_whole(self) -> bool:
        """Whether the batch runs as it came."""
        return len(self.slices) == 1 and not (self.padding and any(self.padding.dropped(self.slices[0])))

    def part(self, index: int) -> Any:
        """One slice, which may share memory with the batch."""
        indices = self.slices[index]
        return self.padding.take(indices).batch if self.padding else self.samples.take(indices)

    def length(self, indices: Indices) -> int:
        """The positions that are left of some samples without their padding; 1 if none is dropped."""
        return self.padding.length - sum(self.padding.dropped(indices)) if self.padding else 1

    def heaviest(self) -> tuple[Samples, float]:
        """For the slice with the most work: a batch of its shape, and its load."""
        pairs = zip(self.shapes or [self.samples] * len(self.slices), self.slices, strict=True)
        loads = [(shape, len(at) if self.padding else shape.load(at)) for shape, at in pairs]
        return max(loads, key=lambda found: found[1] * sum(found[0].shape))

    def joiner(self) -> Joiner:
        """What puts the slices' outputs back in the batch's order and length."""
        if self.padding is None:
            return Joiner(self.sizes)
        order = np.argsort(np.concatenate([list(indices) for indices in self.slices])).tolist()
        return Joiner(self.sizes, order=order, dropped=[self.padding.dropped(indices) for indices in self.slices])
