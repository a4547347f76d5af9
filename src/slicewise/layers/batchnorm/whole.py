"""Batch norm by the statistics of the whole batch, for a function that runs on one slice at a time.

Once its moments are known, a norm treats each sample by itself. They take a pass over the slices, and so do the two
sums over the batch that the gradient of its input needs::

    forward    a pass for the moments of each norm, first to last; then one for the outputs
    backward   a pass for the sums of each norm, last to first; then one for the gradients

The first pass is the proof's. It runs to the end, with each slice's own moments in place of those that are not known.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

from slicewise.layers.batchnorm.ghost import normalise
from slicewise.layers.batchnorm.patched_forward import NormInput
from slicewise.layers.batchnorm.running import Groups, Move, pool
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.proof.declared import following, row_by_row
from slicewise.proof.roles import Mixed, Split
from slicewise.rejection import Cause, Rejected

_OTHER_NORMS = "calls other batch norm layers from slice to slice"
_MOVED = Mixed("it reads running statistics that the whole batch would have moved")


class Gathered(BaseException):
    """Ends the run of a slice at the norm whose moments are wanted. The user's `except Exception` must not catch it."""


@dataclass(eq=False)
class _NormCall:
    """One call of a layer, as the whole batch would have made it.

    Attributes:
        seen: The statistics of each slice, and in the end those of all.
        moments: The mean and the biased variance.
        correction: The weight and the bias of a norm that gives what the moments add to the input's gradient.
        lacked_correction: A backward pass has come through before that was known.
    """

    name: str
    eps: float
    has_gradient: bool
    seen: list[Groups] = field(default_factory=list)
    moments: tuple[Tensor, Tensor] | None = None
    correction: tuple[Tensor, Tensor] | None = None
    lacked_correction: bool = False


class WholeBatchNorms:
    """The batch norm of one call that runs in slices.

    Args:
        norms: The layers of the whole model.
        failure: Takes why a slice cannot run again, and gives what to raise.

    Attributes:
        calls: The calls of layers, in order.
    """

    def __init__(self, norms: BatchNorms, failure: Callable[[str], BaseException]) -> None:
        self.calls: list[_NormCall] = []
        self._norms, self._failure = norms, failure
        self._moves: list[Move] = []
        self._wanted: _NormCall | None = None  # the one that this pass is for
        self._affine: list[Tensor] = []  # its weight and bias in this slice, whose gradients are the two sums
        self._sums: list[Tensor] = []

    @contextmanager
    def proving(self, index: int | None) -> Iterator[None]:
        """Surrounds the first run of a slice, or a probe, which has no `index`."""
        made: list[_NormCall] = []
        with self._norms.normalising(partial(self._prove, made, index), partial(self._hold, index)):
            yield
        if any(call.lacked_correction for call in made):
            raise Rejected(Cause.BATCH_NORM, "it takes a gradient through batch norm itself")
        if index == 0:
            self.calls = made
        elif index is not None and [call.name for call in made] != [call.name for call in self.calls]:
            raise Rejected(Cause.BATCH_NORM, f"it {_OTHER_NORMS}")

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Surrounds any later run of a slice."""
        remaining = iter(self.calls)
        with self._norms.normalising(lambda given: (self._repeat(next(remaining, None), given), [])):
            yield
        if next(remaining, None):
            raise self._failure(_OTHER_NORMS)

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Surrounds the backward pass of a slice."""

        def refuse(given: NormInput) -> Any:
            raise self._failure(f"runs `{given.name}` again in backward, as a checkpoint of its own does")

        with self._norms.normalising(refuse):
            yield

    def passes_for_moments(self) -> Iterator[None]:
        """After the first pass: yields for each further one that is needed. Its runs end with `Gathered`."""
        for call in self.calls:
            if call is not self.calls[0]:
                yield
            call.seen[:] = [pool(call.seen)]
            if call.seen[0].size < 2:
                raise Rejected(Cause.BATCH_NORM, f"`{call.name}` gets no more than one value for each channel")
            call.moments = _moments(call.seen[0])

    def move_statistics(self) -> None:
        """Move the running statistics, as the whole batch would have."""
        for move in self._moves:
            self._norms.move(move)

    def passes_for_sums(self) -> Iterator[None]:
        """Yields for each pass that must come before that for the gradients. Each of its runs is to `add_sums`."""
        try:
            for call in reversed([call for call in self.calls if call.has_gradient]):
                assert call.moments is not None
                self._wanted, self._sums = call, [torch.zeros_like(moment) for moment in call.moments]
                yield
                scale = self._affine[0].detach() * (call.moments[1] + call.eps).rsqrt() / -call.seen[0].size
                call.correction = scale * self._sums[0], scale * self._sums[1]
        finally:
            self._wanted = None

    def add_sums(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Run backward from the outputs of a slice, as far as the norm that this pass is for."""
        found = torch.autograd.grad(outputs, self._affine, gradients, allow_unused=True)
        for total, part in zip(self._sums, found, strict=True):
            if part is not None:
                total += part

    def _prove(self, made: list[_NormCall], index: int | None, given: NormInput) -> tuple[Tensor, list[Groups]]:
        x, axes = given.x, [0, None, *range(2, given.x.ndim)]
        if (trace := following()) is not None:
            trace.sign("batch_norm", None, given.name, given.eps)
            with torch._C.DisableTorchFunction():
                role = trace.role(x)
            if not isinstance(role, Split) or role.dim == 1:
                trace.object(role if isinstance(role, Mixed) else Mixed(f"`{given.name}` gets no rows of samples"))
        with row_by_row("batch_norm", (x, axes), (given.weight, [None]), (given.bias, [None])) as declared:
            own = _statistics(x, given.eps)
            made.append(call := _NormCall(given.name, given.eps, x.requires_grad and torch.is_grad_enabled()))
            if len(made) == 1 and index is not None:  # no guess has gone into its input
                (self.calls or made)[0].seen.append(own)
            return declared.result(_normalised(call, _moments(own), x, given.weight, given.bias), axes), call.seen

    def _hold(self, index: int | None, move: Move) -> None:
        """Keep the move of the first slice. Its statistics are its call's own list, so they will be the whole's."""
        if index == 0:
            self._moves.append(move)
        if (trace := following()) is not None:
            with trace.pausing():
                trace.give(move.mean, _MOVED, writable=False)
                trace.give(move.variance, _MOVED, writable=False)

    def _repeat(self, call: _NormCall | None, given: NormInput) -> Tensor:
        if call is None or call.name != given.name:
            raise self._failure(_OTHER_NORMS)
        if call.moments is None:
            call.seen.append(_statistics(given.x, given.eps))
            raise Gathered
        if call is not self._wanted:
            return _normalised(call, call.moments, given.x, given.weight, given.bias)
        mean = call.moments[0]
        weight = torch.ones_like(mean) if given.weight is None else given.weight.detach().to(mean.dtype)
        bias = torch.zeros_like(mean) if given.bias is None else given.bias.detach().to(mean.dtype)
        self._affine = [weight.requires_grad_(), bias.requires_grad_()]
        return _normalised(call, call.moments, given.x, weight, bias)


def _statistics(x: Tensor, eps: float) -> Groups:
    dtype = torch.promote_types(x.dtype, torch.float32)
    if x.numel() > x.shape[1]:
        return pool(normalise(x.detach(), None, None, eps, None, dtype)[1])
    mean = x.detach().sum([0, *range(2, x.ndim)], dtype=dtype)[None]
    return Groups(x.numel() // x.shape[1], mean, torch.zeros_like(mean))


def _moments(group: Groups) -> tuple[Tensor, Tensor]:
    return group.means[0], group.variances[0] * (1 - 1 / max(group.size, 1))


def _normalised(
    call: _NormCall, moments: tuple[Tensor, Tensor], x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    mean, variance = moments
    weight, bias = (None if one is None else one.to(mean.dtype) for one in (weight, bias))
    x = _ThroughMoments.apply(x, call)  # type: ignore[no-untyped-call]
    return F.batch_norm(x, mean, variance, weight, bias, eps=call.eps)


class _ThroughMoments(torch.autograd.Function):
    """Adds the gradient that reaches a norm's input through the moments, which its kernel takes for constants."""

    @staticmethod
    @override
    def forward(ctx: Any, x: Tensor, call: _NormCall) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        call = ctx.call
        if call.correction is None:
            call.lacked_correction = True
            return gradient, None
        (mean, variance), (weight, bias) = call.moments, call.correction
        return F.batch_norm(ctx.saved_tensors[0], mean, variance, weight, bias, eps=call.eps).add_(gradient), None
