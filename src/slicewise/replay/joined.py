"""Writes the outputs of slices straight into the tensors that they are joined in, so that they never exist twice."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from slicewise.batch.join import Joiner
from slicewise.replay.saved import storage_of


class InPlaceJoiner(Joiner):
    """A `Joiner` that is shown each part as it comes. What does not fit its pattern is copied, and joined as usual."""

    def __init__(self, counts: Sequence[int]) -> None:
        super().__init__(counts)
        self._firsts: dict[int, Tensor] = {}  # by position among the outputs
        self._wholes: dict[int, Tensor] = {}

    def keep(self, index: int, position: int, tensor: Tensor, axis: int | None) -> Tensor:
        """A copy of one output of a slice, which has its rows on an `axis`, and no graph."""
        if axis is None or type(tensor) is not Tensor or not storage_of(tensor)[1]:
            return tensor.clone()
        if index == 0:  # the probes that follow it may need the room
            return self._firsts.setdefault(position, tensor.clone())
        if (first := self._firsts.pop(position, None)) is not None and first.shape[axis] % self.counts[0] == 0:
            shape = list(first.shape)
            shape[axis] = shape[axis] // self.counts[0] * sum(self.counts)
            self._wholes[position] = torch.empty(
                shape, dtype=first.dtype, device=first.device, memory_format=_layout(first)
            )
            first.data = self._write(0, position, first.detach(), axis)
        return self._write(index, position, tensor, axis) if position in self._wholes else tensor.clone()

    @override
    def rows(self, parts: Sequence[Any], axis: int | None, repeats: int = 1) -> Any:
        keys = {storage_of(part)[0] if isinstance(part, Tensor) else 0 for part in parts}
        whole = next((whole for whole in self._wholes.values() if keys == {storage_of(whole)[0]}), None)
        if whole is None or len(parts) != len(self.counts):
            return super().rows(parts, axis, repeats)
        return _AlreadyJoined.apply([whole], axis, *parts)  # type: ignore[no-untyped-call]

    def _write(self, index: int, position: int, tensor: Tensor, axis: int) -> Tensor:
        whole = self._wholes[position]
        each = whole.shape[axis] // sum(self.counts)
        place = whole.narrow(axis, each * sum(self.counts[:index]), each * self.counts[index]).detach()
        return place.copy_(tensor) if (place.shape, place.dtype) == (tensor.shape, tensor.dtype) else tensor.clone()


def _layout(tensor: Tensor) -> torch.memory_format:
    """The one that `torch.cat` would give its result."""
    layouts = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return next((one for one in layouts if tensor.is_contiguous(memory_format=one)), torch.contiguous_format)


class _AlreadyJoined(torch.autograd.Function):
    """`torch.cat` of parts that lie in its result."""

    @staticmethod
    @override
    def forward(ctx: Any, whole: list[Tensor], axis: int, *parts: Tensor) -> Tensor:
        ctx.axis, ctx.sizes = axis, [part.shape[axis] for part in parts]
        ctx.set_materialize_grads(False)
        return whole[0].detach()

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        return None, None, *([None] * len(ctx.sizes) if gradient is None else gradient.split(ctx.sizes, ctx.axis))
