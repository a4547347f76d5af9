"""Notices communication between ranks, which can be neither repeated nor undone.

Every function of `torch.distributed` ends in a method of `ProcessGroup`, however it was imported. Functional
collectives, which `DTensor` and compiled code use, are operators that go past those methods.
"""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from slicewise.batch import tree
from slicewise.state import graph

_GATHERING = ("allgather", "_allgather_base", "all_gather_single", "gather")
_SCATTERING = ("scatter", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single")
_EXCHANGING = ("alltoall", "alltoall_base", "all_to_all_single")
_IN_PLACE = ("allreduce", "allreduce_coalesced", "broadcast", "reduce", "barrier", "send", "recv")
_FUNCTIONAL = (
    *("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_", "broadcast", "broadcast_"),
    *("all_gather_into_tensor", "all_gather_into_tensor_coalesced", "all_to_all_single"),
    *("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced"),
)
_OF_OBJECTS = ("broadcast_object_list", "scatter_object_list", "recv_object_list")

Answer = Callable[[], Any]


class NeedsOtherRanks(Exception):
    """A trial cannot go on: the step waits for an object from another rank, and none can be made up."""


class _Interception(NamedTuple):
    """A block that intercepts collectives. `choose` is given the real call and a faked one, and runs either."""

    thread: int
    choose: Callable[[Answer, Answer], Any]


_blocks: list[_Interception] = []


class Collectives:
    """Counts the collectives of a block.

    Attributes:
        count: How many were called.
    """

    def __init__(self) -> None:
        self.count = 0

    def watched(
        self, before: Callable[[], None] | None = None, in_backward: bool = False
    ) -> AbstractContextManager[None]:
        """Let them run, unless `before` raises. Not seen: those that an inner block fakes, and DDP's `in_backward`."""
        if not is_distributed():
            return nullcontext()

        def choose(real: Answer, faked: Answer) -> Any:
            if in_backward and is_reducing():
                return real()
            if before is not None:
                before()
            self.count += 1
            return real()

        return _intercepted(choose)

    @contextmanager
    def faked(self) -> Iterator[None]:
        """Answer them as if every rank held this rank's tensors, so that a trial needs no other rank.

        Raises:
            NeedsOtherRanks: This rank would receive an object.
        """

        def choose(real: Answer, faked: Answer) -> Any:
            self.count += 1
            return faked()

        with _intercepted(choose):
            yield


def is_reducing() -> bool:
    """Whether a backward pass is storing a gradient or ending, which is where DDP's reducer works."""
    if not graph.in_backward():
        return False
    node = torch._C._current_autograd_node()
    return node is None or type(node).__name__ == "AccumulateGrad"


def is_distributed() -> bool:
    """Whether there is a process group."""
    return dist.is_available() and dist.is_initialized()


@contextmanager
def _intercepted(choose: Callable[[Answer, Answer], Any]) -> Iterator[None]:
    with ExitStack() as stack:
        if is_distributed():
            if not _blocks:
                _intercept_operators()
                _intercept_methods(stack)
            _blocks.append(block := _Interception(threading.get_ident(), choose))
            stack.callback(_blocks.remove, block)
        yield


def _answer(real: Answer, faked: Answer) -> Any:
    """Ask the blocks, from the innermost out. Another thread's collectives, as of a checkpoint, are not the step's."""
    in_backward = graph.in_backward()  # which a device runs on a thread of its own
    for block in _blocks:
        if in_backward or block.thread == threading.get_ident():
            real = partial(block.choose, real, faked)
    return real()


def _intercept_methods(stack: ExitStack) -> None:
    def replacement(name: str) -> Callable[..., Any]:
        original = getattr(dist.ProcessGroup, name)
        return lambda *args, **kwargs: _answer(partial(original, *args, **kwargs), partial(_fake_method, name, *args))

    methods = vars(dist.ProcessGroup)
    for name in methods.keys() & {*_GATHERING, *_SCATTERING, *_EXCHANGING, *_IN_PLACE}:
        stack.callback(setattr, dist.ProcessGroup, name, methods[name])
        setattr(dist.ProcessGroup, name, replacement(name))


@cache
def _intercept_operators() -> torch.library.Library:
    """Put a kernel in front of each functional collective. Registering is slow, so they stay; idle, they pass it on."""
    below = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)

    def kernel(operator: Any, keys: Any, *args: Any) -> Any:
        real = partial(operator.redispatch, keys & below, *args)
        if any(tensor.is_meta for tensor in tree.tensors(args)):  # only its shapes are asked for
            return real()
        return _answer(real, partial(_fake_operator, operator, args))

    library = torch.library.Library("_c10d_functional", "IMPL")
    for name in _FUNCTIONAL:
        operator = getattr(torch.ops._c10d_functional, name).default
        library.impl(name, partial(kernel, operator), "BackendSelect", with_keyset=True)
    return library


class _Finished:
    def wait(self, *_: Any) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def _fake_method(name: str, group: Any, *args: Any) -> _Finished:
    receives = name == "recv"
    if name in ("broadcast", "scatter"):
        receives = getattr(args[-1], "rootRank", args[-1]) != group.rank()
    if receives and any(frame.f_code.co_name in _OF_OBJECTS for frame, _ in traceback.walk_stack(None)):
        raise NeedsOtherRanks("the step receives an object from another rank")
    if name not in _IN_PLACE:
        for output in tree.tensors(args[0]):
            _fill(output, next(iter(tree.tensors(args[1])), None))
    return _Finished()


def _fake_operator(operator: Any, args: Any) -> Any:
    if operator.overloadpacket.__name__.endswith("_"):
        return args[0]
    shapes = operator(*tree.map_tensors(args, lambda tensor: tensor.to("meta")))
    sources = iter(tree.tensors(args[0]))

    def answer(shape: Tensor) -> Tensor:
        source = next(sources)
        return _fill(source.new_zeros(shape.shape), source)

    return tree.map_tensors(shapes, answer)


def _fill(output: Tensor, source: Tensor | None) -> Tensor:
    if source is not None and source.numel():
        with torch.no_grad():
            repeated = source.reshape(-1).repeat(-(-output.numel() // source.numel()))
            output.copy_(repeated[: output.numel()].view(output.shape))
    return output
