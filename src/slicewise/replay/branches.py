"""Finds a Python branch on the number of a call's rows, where no probe of them all fits.

The call is made on tensors that have shapes and no memory: once with the rows of a slice, and once with all. It must
call the same functions of torch, on the same weights and numbers. Nothing shows after a value is read from the rows.
"""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from typing_extensions import override

from slicewise.batch.samples import Samples
from slicewise.replay.rows import with_tensors
from slicewise.state import graph


class _Calls(TorchFunctionMode):
    """Lists the functions that are called, each followed by its numbers and by the ids of its `weights`."""

    def __init__(self, weights: Container[int]) -> None:
        super().__init__()
        self.seen: list[object] = []
        self.is_complete = True
        self._weights = weights

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(func)
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, slice):
                self.seen += leaf.start, leaf.stop, leaf.step
            elif isinstance(leaf, int | float | str):
                self.seen.append(leaf if leaf == leaf else "nan")
            elif id(leaf) in self._weights:
                self.seen.append(id(leaf))
        return func(*args, **(kwargs or {}))


def branches_on_rows(module: nn.Module, method: Callable[..., Any], rows: Samples, few: int) -> bool:
    """Whether a method of a module does other things with all its rows than with a few. Call this in a trial."""
    if not all(type(column.value) is Tensor and column.value.layout == torch.strided for column in rows.columns):
        return False
    weights = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    part, whole = (_calls(method, rows, count, weights) for count in (few, rows.count))
    if part.is_complete and whole.is_complete and len(part.seen) != len(whole.seen):
        return True

    def agree(one: Any, other: Any) -> bool:
        are_sizes = type(one) is type(other) is int
        return one == other or (are_sizes and (one * rows.count == other * few or one - few == other - rows.count))

    return not all(map(agree, part.seen, whole.seen))


def _calls(method: Callable[..., Any], rows: Samples, count: int, weights: Container[int]) -> _Calls:
    calls, fakes = _Calls(weights), {}
    with _disable_current_modes(), graph.nothing_saved():
        # The call itself is outside this mode, so what it makes and may cache without its rows is real.
        with FakeTensorMode(allow_non_fake_inputs=True):
            for column in rows.columns:
                like = column.value
                shape = *like.shape[: column.axis], count, *like.shape[column.axis + 1 :]
                fakes[column.path] = torch.empty(shape, dtype=like.dtype, device=like.device)
        args, kwargs = with_tensors(rows, fakes).batch
        try:
            with calls:
                method(*args, **kwargs)
        except Exception:
            calls.is_complete = False
    return calls
