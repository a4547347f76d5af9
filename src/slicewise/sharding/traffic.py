"""Carries weights and gradients between the ranks, in lockstep."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slicewise.sharding.link import Link
from slicewise.sharding.lockstep import Kind, Lockstep, Request
from slicewise.sharding.units import Unit
from slicewise.state.patch import patched
from slicewise.state.shards import local
from slicewise.step.gradients import scale


class Traffic:
    """Takes over the collectives of some units, and sums the reduced gradients of a batch.

    The sums are kept out of `.grad`, since another rank may add to them at any time, even during a trial here.

    Attributes:
        lockstep: The protocol.
        sums: For each unit, this rank's shard of each gradient, by the position of its parameter.
        in_trial: Gradients stay on this rank.
    """

    def __init__(self, units: Sequence[Unit], link: Link) -> None:
        self._units, self._link = units, link
        self.lockstep = Lockstep(link, self._prepare)
        self.sums: list[dict[int, Tensor]] = [{} for _ in units]
        self._weight: Callable[[], float] | None = None
        self.in_trial = False
        self._reducing = Request(Kind.REDUCE), 1.0

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A block in which FSDP's collectives come here."""
        with ExitStack() as stack:
            for index, unit in enumerate(self._units):
                gather, reduce = _Collective(partial(self._gather, index)), _Collective(self._reduce)
                stack.enter_context(unit.redirected(gather, reduce, partial(self._around_reduction, index)))
            yield

    @contextmanager
    def summing(self, weight: Callable[[], float]) -> Iterator[None]:
        """A block in which gradients are multiplied by this rank's `weight`, and summed over the ranks."""
        with patched(self, "_weight", weight):
            try:
                yield
            finally:
                self.clear()

    @contextmanager
    def trial(self) -> Iterator[None]:
        """A block whose gradients stay on this rank, in `.grad`. Its weights are the true ones."""
        with patched(self, "in_trial", True):
            yield

    def clear(self) -> None:
        """Drop the sums."""
        for sums in self.sums:
            sums.clear()

    def _gather(self, index: int, whole: Tensor, part: Tensor) -> None:
        self.lockstep.wait_for(Request(int(Kind.GATHER), index))
        self._link.gather(whole, part)

    def _around_reduction(self, index: int, post_backward: Callable[[], None]) -> None:
        """FSDP adds the reduced gradients to `.grad`, so the sums go there for the length of its call."""
        unit = self._units[index]
        if self.in_trial or self._weight is None or not (used := unit.used()):
            post_backward()
            return
        self._reducing = Request(int(Kind.REDUCE), index, used), self._weight()
        self._lend(index)
        try:
            post_backward()
        finally:
            for position, parameter in enumerate(unit.parameters):
                if parameter.grad is not None:
                    self.sums[index][position], parameter.grad = parameter.grad, None

    def _lend(self, index: int) -> None:
        parameters = self._units[index].parameters
        for position, total in self.sums[index].items():
            parameters[position].grad = total

    def _reduce(self, part: Tensor, whole: Tensor) -> None:
        if self.in_trial or self._weight is None:
            _fold(part, whole)
            return
        request, weight = self._reducing
        scale([whole], weight)
        self.lockstep.wait_for(request)
        self._link.reduce(part, whole)
        self._lend(request.unit)  # serving may have begun new sums meanwhile

    def _prepare(self, request: Request) -> Callable[[], None]:
        """Get ready to take part in another rank's collective."""
        unit = self._units[request.unit]
        with _aside():
            if request.kind == Kind.GATHER:
                part = unit.own_shard()
                whole = part.new_empty(self._link.size * len(part))
            else:
                part = unit.empty_shard(request.used)
                whole = part.new_zeros(self._link.size * len(part))
        return partial(self._serve, request, part, whole)

    def _serve(self, request: Request, part: Tensor, whole: Tensor) -> None:
        with _aside():
            if request.kind == Kind.GATHER:
                self._link.gather(whole, part)
                return
            self._link.reduce(part, whole)
            sums = self.sums[request.unit]
            for position, gradient in self._units[request.unit].split_shard(request.used, part):
                if position in sums:
                    local(sums[position]).add_(local(gradient))
                else:
                    sums[position] = gradient


@dataclass
class _Collective:
    """What FSDP takes for a custom all-gather or reduce-scatter."""

    run: Callable[[Tensor, Tensor], None]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.run(output_tensor, input_tensor)


def _fold(part: Tensor, whole: Tensor) -> None:
    """Mix all of a gradient into one shard, for a check to see. With equal factors, the rows of a softmax cancel."""
    part.zero_()
    for position, chunk in enumerate(whole.view(-1, len(part))):
        part.add_(chunk, alpha=(position + 1) ** -0.5)


@contextmanager
def _aside() -> Iterator[None]:
    """Work for another rank: unseen by a trial here, and after all that FSDP has queued on its own streams."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        _synchronize()
        yield
        _synchronize()


def _synchronize() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
