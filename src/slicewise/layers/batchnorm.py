"""Batch norm under slicing: ghost groups, and running statistics that move once a batch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from slicewise.errors import SlicingError
from slicewise.layers.ghost import normalise
from slicewise.layers.running import Move, Pool
from slicewise.state.patch import patched


@dataclass
class Recording:
    """What the layers saw in one slice."""

    moves: list[Move] = field(default_factory=list)
    discarded: bool = False

    def discard(self) -> None:
        """Keep this slice out of the running statistics."""
        self.discarded = True


@dataclass(frozen=True)
class _Scope:
    """How the layers behave for now. `sink` takes each call's move; `silent` and `fixed` pass to inner scopes."""

    samples: int | None = None
    sink: Callable[[Move], None] | None = Move.apply
    pool: Pool | None = None
    silent: bool = False
    fixed: bool = False

    @property
    def immediate(self) -> bool:
        """Whether running statistics move with each call, as in stock."""
        return self.sink is Move.apply


class BatchNorms:
    """The batch norm layers of a module, and the scopes that say how they treat a pass.

    Scopes nest, and the innermost decides, except that `silent` and `fixed` hold for all scopes inside them. They
    hold on every thread, autograd's included. Layers in eval mode are left alone.

    Args:
        module: The module. Its layers are looked up once, here.
        ghost: The samples in a group that is normalised by its own statistics; None for one group in each call.

    Example:
        >>> norms = BatchNorms(model, ghost=8)
        >>> with norms.pooled():
        ...     for part in batch.split(32):
        ...         with norms.slice(len(part)):
        ...             model(part).sum().backward()
    """

    def __init__(self, module: nn.Module, ghost: int | None) -> None:
        self.ghost = ghost
        self.layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, _BatchNorm)}
        self._scope = _Scope()
        self._patched = False

    def active(self) -> list[str]:
        """The names of the layers that now normalise with batch statistics."""
        return [name for name, layer in self.layers.items() if _is_active(layer)]

    def synced(self) -> list[str]:
        """The names of the active `SyncBatchNorm` layers. These are never regrouped or pooled."""
        return [name for name in self.active() if isinstance(self.layers[name], nn.SyncBatchNorm)]

    def whole(self, samples: int | None) -> AbstractContextManager[None]:
        """A pass over a whole batch: running statistics move with each call, by the statistics of all its groups."""
        return self._enter(samples=samples, sink=Move.apply, pool=None)

    @contextmanager
    def pooled(self) -> Iterator[None]:
        """The slices of one batch: on a clean exit, running statistics move as they would have on all of it.

        Calls outside a `slice` are not recorded. Inside a slice of another pool, the moves count towards that slice.
        """
        pool, sink = Pool(), self._scope.sink
        with self._enter(sink=None, pool=pool):
            yield
        if sink is not None:
            for move in pool.moves():
                sink(move)

    @contextmanager
    def slice(self, samples: int | None) -> Iterator[Recording]:
        """One slice inside `pooled`. It counts unless it raises or is discarded."""
        recording = Recording()
        with self.pooled() if self._scope.pool is None else nullcontext():
            with self._enter(samples=samples, sink=recording.moves.append):
                yield recording
            if self._scope.pool is not None and not recording.discarded:
                self._scope.pool.add(recording.moves)
        recording.moves.clear()

    def silent(self, samples: int | None) -> AbstractContextManager[None]:
        """A replay, or a backward pass that may recompute: the same normalisation, but nothing moves."""
        return self._enter(samples=samples, silent=True)

    def fixed(self) -> AbstractContextManager[None]:
        """An audit: layers treat each sample alone, by their running statistics or zero mean and unit variance."""
        return self._enter(silent=True, fixed=True)

    @contextmanager
    def _enter(self, **changes: Any) -> Iterator[None]:
        if not self.layers:
            yield
            return
        scope = replace(self._scope, **changes)
        if scope.silent:
            scope = replace(scope, sink=None)
        with ExitStack() as stack:
            stack.enter_context(patched(self, "_scope", scope))
            # Even an idle patch would change what `torch.compile` makes of the model, so stock behaviour gets none.
            if not self._patched and not (scope.immediate and self.ghost is None):
                stack.enter_context(patched(self, "_patched", True))
                for name, layer in self.layers.items():
                    stack.enter_context(patched(layer, "forward", partial(self._forward, name, layer, layer.forward)))
            yield

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, name: str, layer: _BatchNorm, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scope, synced = self._scope, isinstance(layer, nn.SyncBatchNorm)
        if not _is_active(layer) or (scope.immediate and (self.ghost is None or synced)):
            return forward(*args, **kwargs)
        if scope.fixed:
            with patched(layer, "training", False), _Redirect(_per_sample):
                return forward(*args, **kwargs)
        if synced:
            with _copied(layer, "running_mean", "running_var", "num_batches_tracked"):
                return forward(*args, **kwargs)
        if getattr(forward, "__func__", None) is _BatchNorm.forward:
            return self._stock_forward(layer, *args, **kwargs)
        return self._own_forward(name, layer, partial(forward, *args, **kwargs))

    def _stock_forward(self, layer: _BatchNorm, input: Tensor) -> Tensor:
        """`_BatchNorm.forward`, by groups, with its move handed to the scope."""
        layer._check_input_dim(input)
        mean, variance = (layer.running_mean, layer.running_var) if layer.track_running_stats else (None, None)
        tracked = None if mean is None else mean.dtype
        output, moments = normalise(input, layer.weight, layer.bias, layer.eps, self._rows(input), tracked)
        if self._scope.sink and moments and mean is not None and variance is not None:
            self._scope.sink(Move(mean, variance, moments, layer.momentum, layer.num_batches_tracked))
        return output

    def _own_forward(self, name: str, layer: _BatchNorm, call: Callable[[], Any]) -> Any:
        """Run a subclass's forward once, with its batch norm calls by groups and their moves handed to the scope."""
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
            output, moments = normalise(x, weight, bias, eps, self._rows(x), None if mean is None else mean.dtype)
            if moments and mean is not None and variance is not None:
                moves.append(Move(mean, variance, moments, momentum))
            return output

        counter, before = layer.num_batches_tracked, _versions(layer)
        with _copied(layer, "num_batches_tracked"), _Redirect(by_groups):
            output = call()
            counted = layer.num_batches_tracked
        if _versions(layer) != before:
            raise SlicingError(
                f"`{name}` ({type(layer).__name__}) updates its running statistics by itself, so they cannot be "
                "pooled over groups or slices. Have it call `torch.nn.functional.batch_norm`, or put it in eval mode."
            )
        if self._scope.sink is None:
            return output
        if moves and counter is not None and counted is not None:
            # A cumulative momentum came from a counter that lacks the moves still held back.
            momentum = None if layer.momentum is None else moves[0].momentum
            moves[0] = replace(moves[0], momentum=momentum, counter=counter, increment=counted - counter)
        for move in moves:
            self._scope.sink(move)
        return output

    def _rows(self, x: Tensor) -> int | None:
        """The rows of `x` in a ghost group."""
        samples = self._scope.samples
        if self.ghost is None or not samples or len(x) % samples:
            return self.ghost
        return self.ghost * (len(x) // samples)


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


def _is_active(layer: _BatchNorm) -> bool:
    return layer.training or (layer.running_mean is None and layer.running_var is None)


def _per_sample(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    if mean is None or variance is None:
        like = x if weight is None else weight
        mean, variance = like.new_zeros(x.shape[1]), like.new_ones(x.shape[1])
    return F.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)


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
