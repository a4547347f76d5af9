"""Carries recurrent state from one window to the next: through torch's own layers, or through `hiddens`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from slicewise.batch import tree
from slicewise.batch.samples import Indices
from slicewise.errors import SlicingError
from slicewise.state.methods import replaced
from slicewise.state.patch import patched

RECURRENT = (nn.RNNBase, nn.RNNCellBase)

# A layer has this attribute until its first call in a window. A checkpoint brings attributes back for its replay.
_IS_FIRST = "_slicewise_awaits_state"


@dataclass(frozen=True)
class State:
    """The recurrent state of some samples.

    Attributes:
        has: For each sample, whether it has a state yet. The others have zeros in `nest`.
        nest: Any nest of tensors; None if no sample has a state.
        axes: The sample axis of each tensor, or None for one without.
    """

    has: np.ndarray
    nest: Any = None
    axes: tuple[int | None, ...] = ()

    @classmethod
    def empty(cls, count: int) -> "State":
        """The state of samples at the start of their sequences."""
        return cls(np.zeros(count, dtype=bool))

    def take(self, rows: Indices, zeros: bool = False) -> "State":
        """The state of some samples. Those beyond the last have none.

        With `zeros`, there is a nest even if none of them has a state: all slices of a batch must be given the same.
        """
        chosen, count = np.array(rows), len(self.has)
        if len(chosen) == count and (chosen == np.arange(count)).all():
            return self
        has = self.has[np.minimum(chosen, count - 1)] & (chosen < count)
        if self.nest is None or not (zeros or has.any()):
            return State.empty(len(chosen))

        def pick(tensor: Tensor, axis: int) -> Tensor:
            picked = tensor.index_select(axis, _spread(np.minimum(chosen, count - 1), count, tensor, axis))
            return picked if has.all() else picked * _mask(has, picked, axis)

        return State(has, self._map(pick), self.axes)

    def put(self, rows: Indices, new: "State") -> "State":
        """This state, with that of some samples replaced."""
        count = len(self.has)
        if new.nest is None or len(rows) == count:
            return self if new.nest is None else new
        olds = iter(tree.tensors(self.nest, objects=True))
        axes = iter(new.axes)

        def place(tensor: Tensor) -> Tensor:
            old, axis = next(olds, None), next(axes)
            if axis is None:
                return tensor
            _spread(np.zeros(0), len(rows), tensor, axis)  # refuses a state that is not by sample
            if old is None:
                shape = list(tensor.shape)
                shape[axis] = shape[axis] // len(rows) * count
                old = tensor.new_zeros(shape)
            return old.index_copy(axis, _spread(np.array(rows), count, old, axis), tensor.to(old.dtype))

        has = self.has.copy()
        has[list(rows)] |= new.has
        return State(has, tree.map_tensors(new.nest, place, objects=True), new.axes)

    def detached(self, differentiable: bool = False) -> "State":
        """The same without a graph. If `differentiable`, its tensors collect gradients."""

        def detach(tensor: Tensor) -> Tensor:
            # A view of a layer's whole output would keep all of that alive.
            own = tensor.untyped_storage().nbytes() <= 2 * tensor.nbytes
            alone = tensor.detach() if own else tensor.detach().clone()
            return alone.requires_grad_(differentiable and tensor.is_floating_point())

        return replace(self, nest=tree.map_tensors(self.nest, detach, objects=True))

    def _map(self, change: Callable[[Tensor, int], Tensor]) -> Any:
        axes = iter(self.axes)
        return tree.map_tensors(self.nest, lambda t: t if (axis := next(axes)) is None else change(t, axis), True)


def _spread(rows: np.ndarray, count: int, tensor: Tensor, axis: int) -> Tensor:
    """The positions of some samples along an axis on which each has one or more consecutive rows."""
    each, rest = divmod(tensor.shape[axis], count)
    if rest or not each:
        raise SlicingError(
            f"A recurrent state of shape {tuple(tensor.shape)} does not have rows for each of {count} samples. "
            "Carry it yourself, through a `hiddens` argument of the step."
        )
    return torch.as_tensor((rows[:, None] * each + np.arange(each)).ravel(), dtype=torch.long, device=tensor.device)


def _mask(has: np.ndarray, tensor: Tensor, axis: int) -> Tensor:
    rows = torch.as_tensor(has.repeat(tensor.shape[axis] // len(has)), device=tensor.device)
    return rows.view(-1, *[1] * (tensor.ndim - axis - 1))


class Carrier(Protocol):
    """Gets a state into a call of the step, and the next one out of it."""

    def call(self, step: Callable[..., Any], state: State) -> tuple[Any, State]:
        """What the step returns, and the state after it."""

    def axes(self, nest: Any) -> tuple[int | None, ...]:
        """The sample axis of each tensor in a state."""


class Layers:
    """Replaces the state in each recurrent layer's first call in a window, and keeps that of its last."""

    def __init__(self, module: nn.Module) -> None:
        self.layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, RECURRENT)}
        if not self.layers:
            raise SlicingError(
                "The module has none of torch's recurrent layers, so there is no state to carry between windows. "
                'Give the step an argument `hiddens`, and return `{"loss": ..., "hiddens": ...}`.'
            )

    def call(self, step: Callable[..., Any], state: State) -> tuple[Any, State]:
        """What the step returns, and the state after it."""
        finals: dict[str, Any] = {}
        takers = [finals]
        with ExitStack() as stack:
            stack.callback(takers.clear)  # a checkpoint keeps the patch, which must not keep that checkpoint's graph
            for name, layer in self.layers.items():
                stack.enter_context(patched(layer, _IS_FIRST, True))
                stack.enter_context(replaced(layer, "forward", partial(self._forward, name, state, takers)))
            output = step()
        found = {**(state.nest or {}), **finals}
        nest = {name: found[name] for name in self.layers if name in found}
        return output, State(np.ones_like(state.has), nest, self.axes(nest))

    def axes(self, nest: Any) -> tuple[int | None, ...]:
        """Layers have the samples on axis 1 and cells on axis 0, unless their input has no batch axis."""
        ranks = [
            (3 if isinstance(self.layers[name], nn.RNNBase) else 2, t)
            for name in nest
            for t in tree.tensors(nest[name])
        ]
        return tuple(rank - 2 if tensor.ndim == rank else None for rank, tensor in ranks)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(
        self, name: str, state: State, takers: list[Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        layer = self.layers[name]
        if getattr(layer, "bidirectional", False):
            raise SlicingError(
                f"`{name}` is bidirectional: each step depends on all later ones, which a window does not hold. "
                "Make it unidirectional, or remove TruncatedBPTT."
            )
        if vars(layer).pop(_IS_FIRST, False) and state.nest and name in state.nest:
            given = kwargs.pop("hx", args[1] if len(args) > 1 else None)
            carried = state.nest[name]
            if given is not None and not state.has.all():  # samples that start here get the step's own state
                axes, own = iter(self.axes({name: carried})), iter(tree.tensors(given))
                carried = tree.map_tensors(carried, lambda t: t.where(_mask(state.has, t, next(axes) or 0), next(own)))
            args = (args[0] if args else kwargs.pop("input"), carried, *args[2:])
        output = forward(*args, **kwargs)
        for finals in takers:
            finals[name] = output[1] if isinstance(layer, nn.RNNBase) else output
        return output


class Hiddens:
    """Passes the state to the step as `hiddens`, and takes the next from what it returns under that key."""

    def __init__(self) -> None:
        self._axes: tuple[int | None, ...] = ()

    def call(self, step: Callable[..., Any], state: State) -> tuple[Any, State]:
        """What the step returns less its `hiddens`, and the state after it."""
        output = step(hiddens=tree.map_tensors(state.nest, Tensor.clone, objects=True))
        if not isinstance(output, Mapping) or "hiddens" not in output:
            raise SlicingError('The step takes `hiddens`, so it must return the next: `{"loss": ..., "hiddens": ...}`.')
        rest = {key: value for key, value in output.items() if key != "hiddens"}
        return rest, State(np.ones_like(state.has), output["hiddens"], self.axes(output["hiddens"]))

    def axes(self, nest: Any) -> tuple[int | None, ...]:
        """As `learn` found them."""
        count = len(tree.tensors(nest, objects=True))
        return self._axes if len(self._axes) == count else (None,) * count

    def learn(self, first: Any, second: Any) -> None:
        """Find the sample axes, from the states of two numbers of samples."""
        pairs = zip(tree.tensors(first, objects=True), tree.tensors(second, objects=True), strict=False)
        differing = (
            [axis for axis, (m, n) in enumerate(zip(a.shape, b.shape, strict=False)) if m != n] for a, b in pairs
        )
        self._axes = tuple(axes[0] if axes else None for axes in differing)
