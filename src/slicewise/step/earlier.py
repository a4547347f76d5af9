"""Shows the step the gradients of earlier batches, which are out of `.grad` while a batch's own are collected there."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from torch import Tensor, nn

from slicewise.errors import SlicingError
from slicewise.state.patch import attribute_watched


@dataclass
class EarlierGradients:
    """What one module's step does with the gradients that it finds.

    Attributes:
        are_read: It has been seen to read them, so those of the last update are kept until it has run.
    """

    are_read: bool = False

    @contextmanager
    def shown(self, hidden: Mapping[int, Tensor], cleared: set[int], are_lost: bool) -> Iterator[None]:
        """Surrounds a call of the step.

        Args:
            hidden: By the id of each parameter, the gradient that it would have.
            cleared: Takes the id of each parameter whose gradient the step drops.
            are_lost: Those of the last update have been freed.
        """
        dropped: set[int] = set()

        def read(parameter: Tensor, found: Tensor | None, caller: FrameType) -> Tensor | None:
            if found is not None or id(parameter) in dropped:
                return found
            if caller.f_code.co_name == "zero_grad":
                dropped.add(id(parameter))
                return None
            self.are_read = True
            if are_lost and parameter.requires_grad:
                raise SlicingError(
                    "The step reads the gradients of the last update, which were freed to make room. Read them in "
                    "`on_before_optimizer_step` and keep what the step needs, or set `MicroBatch(size=...)`."
                )
            return hidden.get(id(parameter))

        with attribute_watched(nn.Parameter, "grad", read, lambda parameter: dropped.add(id(parameter))):
            yield
        cleared |= dropped
