"""One checkpointed call of a block: its first run, and its replay in backward.

The block runs as usual and its graph is the real one. Only when it has returned, and has proved repeatable, are the
tensors that it saved dropped. The first of them that backward asks for sets off the replay, which ends as soon as
the last of them has been made again::

    forward    input -> norm -> relu -> conv -> output        keeps the input, drops what lies between
    backward   input -> norm -> relu -> (stop)                the convolution saves its input before it computes

`torch.utils.checkpoint` works alike, but must decide before the call, and takes one function, not a run of layers.
"""

import weakref
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from slicewise.replay.excerpts import differ, excerpt_of
from slicewise.replay.recorded import RecordedCall
from slicewise.replay.refusals import Refusals
from slicewise.replay.saved import SavedActivation
from slicewise.replay.savings import BlockNames
from slicewise.state import graph
from slicewise.state.patch import patched

_NEGLIGIBLE = 1 / 64  # of a block's bytes


class _Enough(BaseException):
    """Ends a replay early. The user's `except Exception` must not catch it."""


def worth_dropping(storages: Sequence[tuple[int, int]], kept: Container[int]) -> list[int]:
    """Which of a block's saved tensors to drop, given the key and the size of each one's storage.

    Small ones at the end are spared, since the replay can then stop before the operation that made them.
    """
    chosen = [at for at, (key, size) in enumerate(storages) if size and key not in kept]
    allowance = _NEGLIGIBLE * sum(dict(storages[at] for at in chosen).values())
    while chosen and storages[chosen[-1]][1] <= allowance:
        allowance -= storages[chosen.pop()][1]
    return chosen


class CheckpointedBlock:
    """The calls of one block of a module, and the tensors that they saved.

    Attributes:
        names: The submodules that the block is meant to call.
        calls: The calls that can be repeated, each with its method.
        saved: What they saved, in order. Autograd owns it, and this block lives only as long as it does.
    """

    def __init__(self, names: BlockNames, module: nn.Module, refusals: Refusals) -> None:
        self.names = names
        self.calls: list[tuple[RecordedCall, Callable[..., Any]]] = []
        self.saved: list[weakref.ref[SavedActivation]] = []
        self._module, self._refusals = module, refusals
        self._differentiable: list[bool] = []
        self._repeatable = 0  # how many tensors `calls` have saved
        self._outputs: Container[int] = ()
        self._dropped: dict[int, tuple[torch.Size, torch.dtype]] = {}  # by position in `saved`
        self._excerpts: dict[int, Tensor] = {}

    def pack(self, tensor: Tensor) -> SavedActivation:
        """The saved-tensor hook of the first run."""
        saved = SavedActivation(tensor)
        self.saved.append(weakref.ref(saved))
        self._differentiable.append(tensor.requires_grad)
        return saved

    def add(self, call: RecordedCall, forward: Callable[..., Any], outputs: Container[int]) -> None:
        """A call has proved repeatable. What comes next is likely to hold its `outputs`, the keys of storages."""
        self.calls.append((call, forward))
        self._repeatable, self._outputs = len(self.saved), outputs

    def close(self) -> list[SavedActivation]:
        """Drop what a replay can make again, and return all that is kept."""
        inputs = [saved for call, _ in self.calls for saved in call.inputs]
        alive = [reference() for reference in self.saved]
        storages = [(one.key, one.size) if one and not one.edited else (0, 0) for one in alive[: self._repeatable]]
        kept = {saved.key for saved in inputs} | {key for key, _ in storages if key in self._outputs}
        for position in [] if any(saved.edited for saved in inputs) else worth_dropping(storages, kept):
            saved = alive[position]
            assert saved is not None
            tensor = saved.get()
            self._dropped[position] = tensor.shape, tensor.dtype
            if self._differentiable[position]:  # others may hold a kernel's uninitialised padding
                self._excerpts[position] = excerpt_of(tensor)
            saved.release(self._recomputed)
        rest = [saved for saved in alive if saved is not None and saved.tensor is not None]
        return inputs + rest if self._dropped else rest

    def _recomputed(self, saved: SavedActivation) -> Tensor:
        if saved.tensor is None:
            self._replay()
        tensor = saved.tensor
        assert tensor is not None
        if graph.keeps_graph():  # then autograd will not free it
            saved.tensor = None
        return tensor

    def _replay(self) -> None:
        refuse = partial(self._refusals.refuse, self.names)
        if any(call.is_spoilt for call, _ in self.calls):
            raise refuse("an input, parameter or buffer was changed in place after its call", inherent=False)
        last, position, is_complete = max(self._dropped), -1, False
        excerpts: list[Tensor] = []

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def pack(tensor: Tensor) -> int:
            nonlocal position, is_complete
            position += 1
            if position in self._dropped:
                if (tensor.shape, tensor.dtype) != self._dropped[position]:
                    raise refuse("it ran other operations the second time")
                if position in self._excerpts:
                    excerpts.append(excerpt_of(tensor))
                if (saved := self.saved[position]()) is not None:
                    saved.tensor = tensor.detach()
            if is_complete := position >= last:
                raise _Enough
            return position

        def unpack(_: int) -> Tensor:
            raise refuse("it runs backward itself, or hands a tensor to something outside, such as a global list")

        try:
            with saved_tensors_hooks(pack, unpack):
                output = None
                for call, forward in self.calls:
                    with call.repeated(partial(self._call, call, forward, output)) as output:
                        pass
        except (_Enough, RuntimeError):  # TorchScript turns any exception into the latter
            if not is_complete:
                raise
        if not is_complete:
            raise refuse("it ran fewer operations the second time")
        if excerpts:
            self._refusals.fail_if(self.names, differ(list(self._excerpts.values()), excerpts))

    def _call(self, call: RecordedCall, forward: Callable[..., Any], previous: Tensor | None) -> Any:
        args, kwargs = call.arguments(previous)
        with patched(self._module, "log", lambda *args, **kwargs: None):
            return forward(*args, **kwargs)
