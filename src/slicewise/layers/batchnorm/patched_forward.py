"""The forward that a batch norm layer has while a scope is open."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import _StopRecomputationError
from typing_extensions import override

from slicewise.errors import SlicingError
from slicewise.layers.batchnorm.ghost import normalise
from slicewise.layers.batchnorm.relay import address_of, relay
from slicewise.layers.batchnorm.running import Groups, Move, Pool
from slicewise.proof.declared import following, row_by_row
from slicewise.state.methods import call_unpatched, calling_clone
from slicewise.state.patch import never_compiled


class NormInput(NamedTuple):
    """What a layer of some name is to normalise, and with which parameters."""

    name: str
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float


Normaliser = Callable[[NormInput], tuple[Tensor, list[Groups]]]
"""Gives a layer's output, and the list of the statistics that its buffers are to move by."""


@dataclass(frozen=True)
class NormMode:
    """How the layers are to behave for now.

    Attributes:
        ghost: The samples in a group.
        samples: The samples of the pass, if they are known.
        sample_axis: As long as that. Dynamo lets a length vary, but would compile anew for each integer.
        sink: Takes the move of each call, or is None if nothing is to move.
        immediate: Whether the sink applies moves at once, as stock layers do.
        pool: Takes the moves of slices.
        silent: Nothing moves in inner scopes either.
        normaliser: Takes the place of the statistics of each call's own input.
    """

    ghost: int | None
    samples: int | None = None
    sample_axis: Tensor | None = None
    sink: Callable[[Move], None] | None = Move.apply
    immediate: bool = True
    pool: Pool | None = None
    silent: bool = False
    normaliser: Normaliser | None = None

    def rows(self, x: Tensor) -> int | None:
        """The rows of `x` in a group."""
        if self.ghost is None or self.sample_axis is None:
            return self.ghost
        samples, rows = self.sample_axis.shape[0], x.shape[0]
        return self.ghost if rows == samples or rows % samples else self.ghost * (rows // samples)


MODE_BY_SLOT: dict[int, NormMode] = {}
"""Patched forwards find their mode here, by a number that is reused from step to step.

A tensor that Dynamo reaches through a layer has a fixed shape, which would make a graph for each count of samples.
"""


def is_active(layer: _BatchNorm) -> bool:
    """Whether the layer now normalises with batch statistics."""
    return layer.training or (layer.running_mean is None and layer.running_var is None)


class PatchedForward:
    """Runs a layer under the mode of the moment. `torch.compile` traces it, unless the layer has its own forward."""

    def __init__(self, name: str, layer: _BatchNorm) -> None:
        self.name, self.layer, self.address = name, layer, address_of(self)
        self.slot = -1
        self.normalised = False  # by the statistics of a call, since this was last reset
        self.earlier: Callable[..., Any] | None = None  # a forward that the instance had of its own

        # A method around a closure: Dynamo guards on its code, where any other callable would compile for each patch.
        def forward(layer: _BatchNorm, /, *args: Any, **kwargs: Any) -> Any:
            if layer is self.layer and not torch.compiler.is_compiling():
                clone = calling_clone(layer, "forward", sys._getframe(1), self._forward)
                if clone is not None:
                    return call_unpatched(clone, "forward", self.earlier, args, kwargs)
            # A deep copy of the layer, or a reference to its forward, may outlive the patch.
            if layer is not self.layer or self.slot not in MODE_BY_SLOT:
                return type(layer).forward(layer, *args, **kwargs)
            mode = MODE_BY_SLOT[self.slot]
            if not is_active(layer) or (mode.ghost is None and mode.immediate):
                return self._original(*args, **kwargs)
            if not torch.compiler.is_compiling():
                self.normalised = True
            if self.earlier is None and type(layer).forward is _BatchNorm.forward:
                return self._stock_forward(mode, *args, **kwargs)
            return self._own_forward(mode, args, kwargs)

        # Like torch's own layers, it is traced as part of a caller but never alone. After a graph break, Dynamo
        # would otherwise compile it for each width of layer, up to its limit.
        self._forward = MethodType(never_compiled(forward), layer)

    def install(self, slot: int) -> None:
        """Become the layer's forward, under the modes of a slot."""
        attributes = vars(self.layer)
        self.slot, self.earlier = slot, attributes.get("forward")
        attributes["forward"] = self._forward

    def remove(self) -> None:
        """Give the layer its own forward back."""
        if self.earlier is None:
            vars(self.layer).pop("forward", None)
        else:
            vars(self.layer)["forward"] = self.earlier
        self.slot = -1

    def observe(self, seen: list[Groups]) -> None:
        """Hand the move of one call to the sink."""
        layer, sink = self.layer, MODE_BY_SLOT[self.slot].sink if self.slot in MODE_BY_SLOT else None
        mean, variance = layer._buffers["running_mean"], layer._buffers["running_var"]
        if sink is not None and mean is not None and variance is not None:
            sink(Move(mean, variance, seen, layer.momentum, layer._buffers["num_batches_tracked"]))

    def _original(self, *args: Any, **kwargs: Any) -> Any:
        if self.earlier is None:
            return type(self.layer).forward(self.layer, *args, **kwargs)
        return self.earlier(*args, **kwargs)

    def _stock_forward(self, mode: NormMode, input: Tensor) -> Tensor:
        """`_BatchNorm.forward`, by groups, with its move handed to the sink."""
        layer = self.layer
        layer._check_input_dim(input)
        weight, bias, mean = layer.weight, layer.bias, layer._buffers["running_mean"]
        tracked = mean.dtype if layer.track_running_stats and mean is not None else None
        if torch.compiler.is_compiling():
            output, seen = normalise(input, weight, bias, layer.eps, mode.rows(input), tracked)
            if seen:
                relay(self.address, seen)
            return output
        return _observed(self.observe, NormInput(self.name, input, weight, bias, layer.eps), mode, tracked)

    @torch.compiler.disable(reason="a subclass of batch norm, under slicewise")  # type: ignore[untyped-decorator]
    def _own_forward(self, mode: NormMode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = partial(self._original, *args, **kwargs)
        if not isinstance(self.layer, nn.SyncBatchNorm):
            return self._redirected(mode, call)
        if mode.immediate:
            return call()
        with _copied(self.layer, "running_mean", "running_var", "num_batches_tracked"):
            return call()

    def _redirected(self, mode: NormMode, call: Callable[[], Any]) -> Any:
        """Run a subclass's forward once, with its batch norm calls by groups and their moves handed to the sink."""
        layer = self.layer
        moves: list[Move] = []

        def by_groups(
            x: Tensor,
            mean: Tensor | None,
            variance: Tensor | None,
            weight: Tensor | None,
            bias: Tensor | None,
            momentum: float,
            eps: float,
        ) -> Tensor:
            def observe(seen: list[Groups]) -> None:
                if mean is not None and variance is not None:
                    moves.append(Move(mean, variance, seen, momentum))

            given = NormInput(self.name, x, weight, bias, eps)
            return _observed(observe, given, mode, None if mean is None else mean.dtype)

        counter, before = layer.num_batches_tracked, _versions(layer)
        with _copied(layer, "num_batches_tracked"), _Redirect(by_groups):
            try:
                output = call()
            finally:  # a checkpoint ends its second forward pass with an exception
                if moves and counter is not None and layer.num_batches_tracked is not None:
                    moves[0].counter, moves[0].increment = counter, layer.num_batches_tracked - counter
                    if layer.momentum is None:  # its weight came from a counter that lacks the moves still held back
                        moves[0].momentum = None
                for move in moves:
                    if mode.sink:
                        mode.sink(move)
        if _versions(layer) != before:
            raise SlicingError(
                f"`{self.name}` ({type(layer).__name__}) updates its running statistics by itself, so they cannot be "
                "pooled over groups or slices. Have it call `torch.nn.functional.batch_norm`, or put it in eval mode."
            )
        return output


def _observed(
    observe: Callable[[list[Groups]], None], given: NormInput, mode: NormMode, tracked: torch.dtype | None
) -> Tensor:
    """Normalise by groups, and show the statistics to `observe` if they are `tracked`."""
    if mode.normaliser is not None:
        output, seen = mode.normaliser(given)
        if tracked is not None:
            observe(seen)
        return output
    _, x, weight, bias, eps = given

    def by_groups() -> Tensor:
        try:
            output, seen = normalise(x, weight, bias, eps, mode.rows(x), tracked)
        except _StopRecomputationError:  # a checkpoint has all that it needs. A stock layer has made its move by now.
            if tracked is not None:
                with torch.no_grad():
                    observe(normalise(x, weight, bias, eps, mode.rows(x), tracked)[1])
            raise
        if seen:
            observe(seen)
        return output

    if following() is None:
        return by_groups()
    axes = [0, *[None] * (x.ndim - 1)]
    with row_by_row("batch_norm", (x, axes), (weight, [None]), (bias, [None])) as declared:
        declared.require_groups(mode.ghost and (mode.samples or len(x)), len(x))
        return declared.result(by_groups(), axes)


class _Redirect(TorchFunctionMode):
    """Sends calls that use batch statistics to a function with the arguments of `F.batch_norm`, less `training`."""

    def __init__(self, target: Callable[..., Tensor]) -> None:
        super().__init__()
        self._target = target

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm or func is torch.batch_norm:
            statistics, affine = ("running_mean", "running_var"), ("weight", "bias")
            order = (*statistics, *affine) if func is F.batch_norm else (*affine, *statistics)
            given = dict(zip(("input", *order, "training", "momentum", "eps"), args, strict=False), **kwargs)
            if given["training"]:
                return self._target(*(given[key] for key in ("input", *statistics, *affine, "momentum", "eps")))
        return func(*args, **kwargs)


def _versions(layer: _BatchNorm) -> list[tuple[int, int]]:
    return [(id(buffer), buffer._version) for buffer in (layer.running_mean, layer.running_var) if buffer is not None]


@contextmanager
def _copied(layer: nn.Module, *names: str) -> Iterator[None]:
    """Let the layer work on copies of these buffers."""
    originals = {name: buffer for name in names if (buffer := layer._buffers.get(name)) is not None}
    layer._buffers.update({name: buffer.clone() for name, buffer in originals.items()})
    try:
        yield
    finally:
        layer._buffers.update(originals)
