"""Shows the step the gradients of earlier batches, which are out of `.grad` while a batch's own are collected there."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from slicewise.errors import SlicingError
from slicewise.state.patch import attribute_watched


@dataclass
class EarlierGradients:
    """What one module's step does with the gradients that it finds.

    Attributes:
        are_read: It has been seen to read them, so those of the last update are kept until it has run.
        are_edited: It has been seen to change them in place, so they are copied before it runs.
    """

    are_read: bool = False
    are_edited: bool = False

    @contextmanager
    def shown(
        self, hidden: Mapping[int, Tensor], cleared: set[int], are_lost: bool, copies: bool = False
    ) -> Iterator[None]:
        """Surrounds a call of the step.

        Args:
            hidden: By the id of each parameter, the gradient that it would have.
            cleared: Takes the id of each parameter whose gradient the step drops.
            are_lost: Those of the last update have been freed.
            copies: The step gets copies, which it may edit, as `clip_grad_norm_` does.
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
            gradient = hidden.get(id(parameter))
            return gradient.clone() if copies and gradient is not None else gradient

        with attribute_watched(nn.Parameter, "grad", read, lambda parameter: dropped.add(id(parameter))):
            yield
        cleared |= dropped


class GradientEdits:
    """Undoes what the attempts at one batch do in place to the gradients of earlier batches."""

    def __init__(self) -> None:
        self._copies: list[tuple[WeakIdRef, Tensor]] = []
        self._are_lost = False

    @contextmanager
    def watched(self, gradients: list[Tensor], use: EarlierGradients) -> Iterator[None]:
        """Surrounds a call of the step. The list is emptied, so that `zero_grad` frees its members."""
        if use.are_edited and not self._copies:
            self._copies = [(WeakIdRef(gradient), gradient.clone()) for gradient in gradients]
        versions = [(WeakIdRef(gradient), gradient._version) for gradient in gradients]
        gradients.clear()
        try:
            yield
        finally:
            if any((now := old()) is not None and now._version != was for old, was in versions):
                use.are_edited, self._are_lost = True, self._are_lost or not self._copies

    def undo(self, final: Sequence[Tensor]) -> list[str]:
        """Go back, but for those that backward has made `final`. Names what was changed with no copy, if anything."""
        copies, self._copies, spared = self._copies, [], set(map(id, final))
        for reference, copy in copies:
            if (gradient := reference()) is not None and id(gradient) not in spared:
                gradient.copy_(copy)
        return [".grad"] if self._are_lost else []
