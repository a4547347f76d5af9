"""Notices communication between ranks, which can be neither repeated nor undone.

Every function of `torch.distributed` ends in a method of `ProcessGroup`, however it was imported.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

_GATHERING = ("allgather", "_allgather_base", "all_gather_single", "gather")
_SCATTERING = ("scatter", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single")
_EXCHANGING = ("alltoall", "alltoall_base", "all_to_all_single")
_IN_PLACE = ("allreduce", "allreduce_coalesced", "broadcast", "reduce", "barrier", "send", "recv")


class Collectives:
    """Counts the collectives of a block.

    Attributes:
        count: How many were called.
    """

    def __init__(self) -> None:
        self.count = 0

    @contextmanager
    def watched(self, before: Callable[[], None] | None = None) -> Iterator[None]:
        """Let them run, unless `before` raises. Those that an inner block fakes are not seen."""

        def call(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
            if before is not None:
                before()
            self.count += 1
            return original(*args, **kwargs)

        with _intercepted(call):
            yield

    @contextmanager
    def faked(self) -> Iterator[None]:
        """Answer them as if every rank held this rank's tensors, so that a trial needs no other rank."""

        def call(name: str, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
            self.count += 1
            if name not in _IN_PLACE:
                _fill(args[0], args[1])
            return _Finished()

        with _intercepted(call):
            yield


class _Finished:
    def wait(self, *_: Any) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def _fill(outputs: Any, inputs: Any) -> None:
    source = next((leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)), None)
    for output in tree_leaves(outputs):
        if source is not None and source.numel():
            with torch.no_grad():
                repeated = source.reshape(-1).repeat(-(-output.numel() // source.numel()))
                output.copy_(repeated[: output.numel()].view(output.shape))


@contextmanager
def _intercepted(call: Callable[..., Any]) -> Iterator[None]:
    if not (dist.is_available() and dist.is_initialized()):
        yield
        return
    methods = vars(dist.ProcessGroup)
    originals = {name: methods[name] for name in _GATHERING + _SCATTERING + _EXCHANGING + _IN_PLACE if name in methods}

    def replacement(name: str) -> Callable[..., Any]:
        original = getattr(dist.ProcessGroup, name)
        return lambda *args, **kwargs: call(name, original, *args, **kwargs)

    for name in originals:
        setattr(dist.ProcessGroup, name, replacement(name))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(dist.ProcessGroup, name, original)
