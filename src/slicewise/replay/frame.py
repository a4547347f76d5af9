"""One checkpointed call of a block: its first run, and its replay in backward.

The block runs as usual and its graph is the real one. Only when it has returned, and has proved repeatable, are the
tensors that it saved dropped. The first of them that backward asks for sets off the replay, which ends as soon as
the last of them has been made again::

    forward    input -> norm -> relu -> conv -> output        keeps the input, drops what lies between
    backward   input -> norm -> relu -> (stop)                the convolution saves its input before it computes

`torch.utils.checkpoint` works alike, but must decide before the call, and takes one function, not a run of layers.
"""

import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from slicewise.replay.arguments import Arguments
from slicewise.replay.block_state import BlockState
from slicewise.replay.guards import Guards, ReplayFailed, sample_of
from slicewise.replay.saved import Saved
from slicewise.replay.savings import Block
from slicewise.replay.surroundings import Surroundings
from slicewise.state import graph

_NEGLIGIBLE = 1 / 64  # of a block's bytes


@dataclass
class Call:
    """All that it takes to repeat the call of one submodule."""

    forward: Callable[..., Any]
    arguments: Arguments
    state: BlockState
    surroundings: Surroundings


class _Enough(BaseException):
    """Ends a replay early. The user's `except Exception` must not catch it."""


class _Token:
    """What the graph of a replay holds in place of its saved tensors."""


def worth_dropping(storages: Sequence[tuple[int, int]], kept: Container[int]) -> list[int]:
    """Which of a block's saved tensors to drop, given the key and the size of each one's storage.

    Small ones at the end are spared, since the replay can then stop before the operation that made them.
    """
    chosen = [at for at, (key, size) in enumerate(storages) if size and key not in kept]
    allowance = _NEGLIGIBLE * sum(dict(storages[at] for at in chosen).values())
    while chosen and storages[chosen[-1]][1] <= allowance:
        allowance -= storages[chosen.pop()][1]
    return chosen


class Frame:
    """The calls of one block, and the tensors that they saved.

    Attributes:
        calls: The calls that can be repeated.
        saved: What they saved, in order. Autograd owns it, and this frame lives only as long as it does.
    """

    def __init__(self, block: Block, guards: Guards) -> None:
        self.block = block
        self.calls: list[Call] = []
        self.saved: list[weakref.ref[Saved]] = []
        self._guards = guards
        self._differentiable: list[bool] = []
        self._dropped: dict[int, tuple[torch.Size, torch.dtype]] = {}  # by position in `saved`
        self._samples: dict[int, Tensor] = {}

    def pack(self, tensor: Tensor) -> Saved:
        """The saved-tensor hook of the first run."""
        saved = Saved(tensor)
        self.saved.append(weakref.ref(saved))
        self._differentiable.append(tensor.requires_grad)
        return saved

    def close(self, count: int, outputs: Container[int]) -> list[Saved]:
        """Drop what a replay can make again among the first `count` saved tensors, and return all that is kept.

        `outputs` are the keys of the block's output storages, which whatever comes next is likely to hold anyway.
        """
        inputs = [saved for call in self.calls for saved in call.arguments.inputs]
        alive = [reference() for reference in self.saved]
        storages = [(0, 0) if saved is None or saved.edited else (saved.key, saved.size) for saved in alive[:count]]
        kept = {saved.key for saved in inputs} | {key for key, _ in storages if key in outputs}
        for position in [] if any(saved.edited for saved in inputs) else worth_dropping(storages, kept):
            saved = alive[position]
            assert saved is not None
            assert saved.tensor is not None
            self._dropped[position] = saved.tensor.shape, saved.tensor.dtype
            if self._differentiable[position]:  # others may hold a kernel's uninitialised padding
                self._samples[position] = sample_of(saved.tensor)
            saved.release(self._recomputed)
        rest = [saved for saved in alive if saved is not None and saved.tensor is not None]
        return inputs + rest if self._dropped else rest

    def _recomputed(self, saved: Saved) -> Tensor:
        if saved.tensor is None:
            self._replay()
        tensor = saved.tensor
        assert tensor is not None
        if graph.keeps_graph():  # then autograd will not free it
            saved.tensor = None
        return tensor

    def _replay(self) -> None:
        if any(call.state.edited or any(saved.edited for saved in call.arguments.inputs) for call in self.calls):
            reason = "an input, parameter or buffer was changed in place after its call"
            raise self._guards.failure(self.block, reason, inherent=False)
        last, position, token = max(self._dropped), -1, _Token()
        samples: list[Tensor] = []

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def pack(tensor: Tensor) -> _Token:
            nonlocal position
            position += 1
            if position in self._dropped:
                if (tensor.shape, tensor.dtype) != self._dropped[position]:
                    raise self._guards.failure(self.block, "it ran other operations the second time")
                if position in self._samples:
                    samples.append(sample_of(tensor.detach()))
                if (saved := self.saved[position]()) is not None:
                    saved.tensor = tensor.detach()
            if position >= last:
                raise _Enough
            return token

        with self._stopping(lambda: position >= last), self._guards.replaying(), saved_tensors_hooks(pack, _unpack):
            self._repeat()
        if position < last:
            raise self._guards.failure(self.block, "it ran fewer operations the second time")
        self._guards.compare(self.block, list(self._samples.values()), samples)

    def _repeat(self) -> None:
        output = None
        for call in self.calls:
            with call.surroundings.reinstated(), call.state.reinstated(), self._guards.without_logging():
                args, kwargs = call.arguments.restored(output)
                output = call.forward(*args, **kwargs)

    @contextmanager
    def _stopping(self, finished: Callable[[], bool]) -> Iterator[None]:
        try:
            yield
        except _Enough:
            pass
        except ReplayFailed:
            raise
        except RuntimeError:  # TorchScript turns any exception into this
            if not finished():
                raise


def _unpack(_: _Token) -> Tensor:
    raise ReplayFailed(
        "A checkpointed block handed a tensor to something outside itself when it was recomputed, such as a global "
        "list of losses. Return the tensor or keep it on the module, or set `checkpoint_activations=False`."
    )
