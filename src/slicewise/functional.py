"""Functions for losses that are too large to compute in one piece. They need no Trainer."""

import dis
import types
from collections.abc import Callable

import torch
from torch import Tensor

from slicewise.batch.cuts import balanced
from slicewise.errors import SlicingError
from slicewise.layers.logits.cross_entropy import linear_cross_entropy
from slicewise.replay.recorded import RecordedCall
from slicewise.replay.slice_replay import SliceFunction, SliceReplay

__all__ = ["linear_cross_entropy", "map_slices"]


def map_slices(fn: Callable[..., Tensor], *tensors: Tensor, size: int) -> Tensor:
    """Compute `torch.cat([fn(*rows) for each slice of rows])`, holding one slice's activations at a time.

    Backward runs `fn` again on each slice, with the same random draws and the same autocast. Gradients reach
    `tensors` and every tensor that `fn` closes over. Since it runs twice, `fn` should not change any state.

    Args:
        fn: Takes the same rows of each tensor and returns a tensor with at least one dimension.
        *tensors: Tensors with the same number of rows.
        size: The most rows in a slice.

    Example:
        >>> def per_anchor(anchors, targets):
        ...     return F.cross_entropy(anchors @ keys.T, targets, reduction="none")
        >>> loss = map_slices(per_anchor, queries, torch.arange(len(queries)), size=512).mean()
    """
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise ValueError(f"`size` must be a positive number of rows, not {size!r}.")
    if not tensors or not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in tensors):
        raise TypeError("`map_slices` cuts one or more tensors along their first axis. Let `fn` close over the rest.")
    if len({len(tensor) for tensor in tensors}) > 1:
        rows = ", ".join(str(len(tensor)) for tensor in tensors)
        raise ValueError(f"The tensors must have the same number of rows, but have {rows}. Let `fn` close over those.")

    pinned = _pinned(fn)

    def run(_: int, rows: tuple[Tensor, ...]) -> Tensor:
        result = pinned(*rows)
        if not isinstance(result, Tensor) or result.ndim == 0:
            raise TypeError('`fn` must return a tensor with a value for each row: use `reduction="none"`.')
        return result

    sizes = [len(rows) for rows in balanced(len(tensors[0]), size)]
    parts = list(zip(*(tensor.split(sizes) for tensor in tensors), strict=True))
    call = RecordedCall(None, tensors, tensors[0].device)
    return torch.cat(SliceReplay(SliceFunction(run, run, _failure, closure=True), call, parts).forward())


def _failure(reason: str) -> SlicingError:
    return SlicingError(
        f"The function of `map_slices` {reason}. Pass what it uses as arguments or bind it with `functools.partial`, "
        "leave that unchanged until backward, compute on one thread, and take gradients one by one."
    )


def _pinned(fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A copy of a function that keeps the present values of its closure. A loop may rebind them before backward."""
    if not isinstance(fn, types.FunctionType) or not fn.__closure__:
        return fn
    try:
        cells = tuple(types.CellType(cell.cell_contents) for cell in fn.__closure__)
    except ValueError:  # a variable that has no value yet
        return fn
    if any(
        instruction.opname == "STORE_DEREF" and instruction.argval in fn.__code__.co_freevars
        for instruction in dis.get_instructions(fn)
    ):
        return fn  # it assigns to one with `nonlocal`
    copy = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, cells)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy
