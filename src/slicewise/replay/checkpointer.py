"""Catches the calls of the chosen blocks, and checkpoints those that can be repeated."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdRef

from slicewise.batch import tree
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.replay.arguments import Arguments
from slicewise.replay.block_state import BlockState
from slicewise.replay.frame import Call, Frame
from slicewise.replay.guards import Guards, checksums, hooks_sorted
from slicewise.replay.offload import Offloader
from slicewise.replay.saved import Saved, is_wrapper, storage_of, top_pack_hook, version_of
from slicewise.replay.savings import Block
from slicewise.replay.surroundings import Surroundings
from slicewise.state.collectives import Collectives
from slicewise.state.methods import replaced
from slicewise.state.operations import is_transformed

Handler = Callable[..., Any]
"""Takes a submodule's name, the submodule, its own forward, and the arguments of a call."""


@contextmanager
def intercepted(layers: dict[str, nn.Module], handler: Handler) -> Iterator[None]:
    """Send the calls of some submodules to a handler. Their own hooks stay outside, and so fire once."""
    with ExitStack() as stack:
        for name, layer in layers.items():
            entry = "_compiled_call_impl" if layer._compiled_call_impl else "forward"  # stay outside the compiler
            stack.enter_context(replaced(layer, entry, partial(handler, name, layer)))
        yield


def is_ours_to_save(own_hook: Any) -> bool:
    """Whether a graph is being built, and not under the model's own checkpointing or saved-tensor hooks."""
    if not torch.is_grad_enabled() or is_transformed():
        return False
    return top_pack_hook() in (None, Tensor.detach, own_hook)  # the recompute route shields itself with `detach`


class Checkpointer:
    """Checkpoints some blocks, for as long as their calls are sent to `call`.

    Attributes:
        active: False lets all calls through.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        device: torch.device,
        norms: BatchNorms,
        guards: Guards,
        offloader: Offloader | None,
    ) -> None:
        self.active = True
        self._starts = {block[0]: block for block in reversed(blocks)}
        self._device, self._norms, self._guards, self._offloader = device, norms, guards, offloader
        self._surroundings: Surroundings | None = None
        # A run of layers that has begun: how much its calls have saved, and what the last one returned.
        self._frame: Frame | None = None
        self._count = 0
        self._outputs: set[int] = set()
        self._last: tuple[weakref.ref[Tensor], int] | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(self, name: str, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a submodule, as a part of its block if it starts or continues one."""
        own_hook = self._offloader.pack if self._offloader else None
        if not self.active or self._guards.in_replay or not is_ours_to_save(own_hook):
            return forward(*args, **kwargs)
        call = self._begin(name, layer, forward, (args, kwargs))
        if call is None:
            return forward(*args, **kwargs)
        frame, self._frame = self._frame, None  # if the call raises, nothing is left open
        assert frame is not None
        with self._watched(name, frame, call) as objections:
            output = forward(*args, **kwargs)
        self._end(frame, call, output, objections)
        return output

    def finish(self) -> None:
        """Close the open block, if any. It may have been cut short, since its layers did not follow each other."""
        frame, self._frame, self._last = self._frame, None, None
        if frame is not None:
            for saved in frame.close(self._count, self._outputs):
                if self._offloader is not None:
                    self._offloader.offer(saved)

    def _begin(self, name: str, layer: nn.Module, forward: Callable[..., Any], given: Any) -> Call | None:
        arguments = self._continuation(name, given)
        if arguments is None:
            self.finish()
            block = self._starts.get(name)
            if block is None or not self._guards.allows(block):
                return None
            self._frame, self._count, arguments = Frame(block, self._guards), 0, Arguments(given)
        state = BlockState([layer, *arguments.modules])
        if not arguments.plain or not state.replayable:
            self.finish()
            return None
        self._surroundings = Surroundings(self._device, self._norms, self._surroundings)
        return Call(forward, arguments, state, self._surroundings)

    def _continuation(self, name: str, given: Any) -> Arguments | None:
        """The arguments of a call, if it is the next in the open block and takes the last one's output unchanged."""
        if self._frame is None or self._last is None or self._frame.block[len(self._frame.calls)] != name:
            return None
        previous, version = self._last[0](), self._last[1]
        if previous is None or version_of(previous) != version:
            return None
        arguments = Arguments(given, previous)
        return arguments if arguments.continues else None

    @contextmanager
    def _watched(self, name: str, frame: Frame, call: Call) -> Iterator[list[str]]:
        """Collect what a call saves, and the reasons why it must not be repeated."""
        first = name not in self._guards.checked
        before = checksums(call.state.shared) if first else None
        collectives = Collectives()
        with ExitStack() as stack:
            objections = stack.enter_context(hooks_sorted(call.state, lambda: len(frame.saved)))
            stack.enter_context(collectives.watched())
            stack.enter_context(saved_tensors_hooks(frame.pack, Saved.get))
            yield objections
        if collectives.count:
            objections.append("it communicates with other ranks")
        if call.state.edited or (first and checksums(call.state.shared) != before):
            objections.append("it changes a parameter or a large buffer in place")
        self._guards.checked.add(name)

    def _end(self, frame: Frame, call: Call, output: Any, objections: list[str]) -> None:
        self._frame = frame
        outputs = tree.tensors(output)
        edits_input = any(saved.edited for saved in call.arguments.inputs)
        if objections:
            self._guards.refuse(frame.block, objections[0])
        elif edits_input:
            self._guards.refuse(frame.block, "it changes its input in place", inherent=False)
        if objections or edits_input or any(is_wrapper(tensor) for tensor in outputs):
            self.finish()
            return
        frame.calls.append(call)
        self._count, self._outputs = len(frame.saved), {storage_of(tensor)[0] for tensor in outputs}
        if len(frame.calls) < len(frame.block) and isinstance(output, Tensor):
            self._last = WeakIdRef(output), version_of(output)
        else:
            self.finish()
