"""Checkpoints those calls of the chosen blocks that can be repeated."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdRef

from slicewise.batch import tree
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.replay.checkpointed import CheckpointedBlock
from slicewise.replay.hooks import onlookers_found
from slicewise.replay.offload import Offloader
from slicewise.replay.recorded import RecordedCall
from slicewise.replay.refusals import Refusals
from slicewise.replay.saved import SavedActivation, is_wrapper, storage_of, top_pack_hook, version_of
from slicewise.replay.savings import BlockNames
from slicewise.state.collectives import Collectives
from slicewise.state.operations import is_transformed


def is_ours_to_save(own_hook: Any) -> bool:
    """Whether a graph is being built, and not in a replay, the model's own checkpoint or its saved-tensor hooks."""
    if not torch.is_grad_enabled() or is_transformed():
        return False
    return top_pack_hook() in (None, Tensor.detach, own_hook)  # a call in slices shields itself with `detach`


class LastOutput:
    """What a call has returned, for the next call in a run of layers. It does not keep that alive."""

    def __init__(self, output: object = None) -> None:
        self._tensor: weakref.ref[Tensor] | None = WeakIdRef(output) if isinstance(output, Tensor) else None
        self._version = version_of(output) if isinstance(output, Tensor) else 0

    def among(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """The tensor, if it is one of these and is unchanged."""
        output = None if self._tensor is None else self._tensor()
        return next((one for one in tensors if one is output and version_of(one) == self._version), None)


class Checkpointer:
    """Checkpoints some blocks of a module, for as long as their calls are sent to `call`.

    Attributes:
        active: False lets all calls through.
    """

    def __init__(
        self,
        module: nn.Module,
        blocks: Sequence[BlockNames],
        device: torch.device,
        norms: BatchNorms,
        refusals: Refusals,
        offloader: Offloader | None,
    ) -> None:
        self.active = True
        self._module, self._starts = module, {block[0]: block for block in reversed(blocks)}
        self._device, self._norms, self._refusals, self._offloader = device, norms, refusals, offloader
        self._open: CheckpointedBlock | None = None  # a run of layers that has begun
        self._last = LastOutput()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(self, name: str, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a submodule, as a part of its block if it starts or continues one."""
        if not self.active or not is_ours_to_save(self._offloader.pack if self._offloader else None):
            return forward(*args, **kwargs)
        call = self._record(name, layer, (args, kwargs))
        block, self._open = self._open, None  # if the call raises, nothing is left open
        if block is None or call is None:
            return forward(*args, **kwargs)
        objections, collectives = list[str](), Collectives()
        checksums = None if name in self._refusals.checked else _checksums(call)
        with (
            onlookers_found(call, block.saved.__len__, objections),
            collectives.watched(),
            saved_tensors_hooks(block.pack, SavedActivation.get),
        ):
            call.begin()
            output = forward(*args, **kwargs)
        if collectives.count:
            objections.append("it communicates with other ranks")
        if call.snapshot.lost() or (checksums is not None and _checksums(call) != checksums):
            objections.append("it changes a parameter or a large buffer in place")
        self._refusals.checked.add(name)
        self._open, self._last, outputs = block, LastOutput(output), tree.tensors(output)
        if objections:
            self._refusals.refuse(block.names, objections[0])
        elif call.has_edited_inputs:
            self._refusals.refuse(block.names, "it changes its input in place", inherent=False)
        elif not any(map(is_wrapper, outputs)):
            block.add(call, forward, {storage_of(tensor)[0] for tensor in outputs})
            if len(block.calls) < len(block.names) and isinstance(output, Tensor):
                return output
        self.finish()
        return output

    def finish(self) -> None:
        """Close the open block, if any. It may have been cut short, since its layers did not follow each other."""
        block, self._open = self._open, None
        for saved in block.close() if block else ():
            if self._offloader is not None:
                self._offloader.offer(saved)

    def _record(self, name: str, layer: nn.Module, arguments: Any) -> RecordedCall | None:
        """Leave the block open that this call continues or starts. If there is none, no block is open."""
        tensors, block = tree.tensors(arguments, objects=True), self._open
        previous = self._last.among(tensors) if block and block.names[len(block.calls)] == name else None
        if previous is None:
            self.finish()
            if name not in self._starts or not self._refusals.allows(self._starts[name]):
                return None
            self._open = CheckpointedBlock(self._starts[name], self._module, self._refusals)
        call = RecordedCall(layer, arguments, self._device, self._norms, previous)
        is_scripted = any(isinstance(one, torch.jit.ScriptModule) for one in call.layers)  # its graph changes
        if is_scripted or call.snapshot.lazy() or any(map(is_wrapper, tensors)):
            self.finish()
        return call


def _checksums(call: RecordedCall) -> str:
    """Shows edits through `.data`, which no version counter does. It costs a host-device sync."""
    tables = (table for layer in call.layers for table in (layer._parameters, layer._buffers, vars(layer)))
    tensors = [one for table in tables for one in table.values() if isinstance(one, Tensor) and one.is_leaf]
    dense = [t for t in tensors if t.layout == torch.strided and not is_wrapper(t) and t.is_floating_point()]
    uncopied = [t for t in dense if t.element_size() > 1 and not t.is_meta and not call.snapshot.can_restore(t)]
    with torch.no_grad():
        return repr([tensor.sum().item() for tensor in uncopied])
