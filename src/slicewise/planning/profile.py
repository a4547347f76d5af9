"""Measures what a step saves for backward, and when, in one run that itself takes the least memory possible.

The run drops every saved tensor, and gives backward zeros in place of floats. Its gradients mean nothing, but its
memory is the floor that no savings can go below. What any choice of savings adds to that floor can then be calculated.
Times are positions in the meter's trace.
"""

import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdRef
from typing_extensions import override

from slicewise.batch import tree
from slicewise.memory.meter import Meter, active_meters
from slicewise.planning.speeds import Speeds
from slicewise.replay.blocks import possible_layers
from slicewise.replay.checkpointer import LastOutput, is_ours_to_save
from slicewise.replay.interception import CallPatches
from slicewise.replay.saved import SavedActivation, View, bytes_of, is_wrapper, storage_of
from slicewise.state import graph
from slicewise.state.collectives import Collectives
from slicewise.state.operations import Interceptor, Operation

NEVER = sys.maxsize // 2
_PIECE = 2**20  # bytes


@dataclass(eq=False)
class Storage:
    """A storage that was saved, or that a submodule took or returned."""

    number: int
    size: int
    freed: int = NEVER  # when nothing but autograd held it any longer
    needed: int = NEVER  # when backward first asked for it
    done: int = 0  # when autograd let go of it
    saves: int = 0


@dataclass(eq=False)
class Save:
    """One tensor that autograd saved."""

    storage: Storage | None
    time: int
    work: float  # done by the step up to here
    needed: int = NEVER
    level: int = 0  # the bytes held just before that
    done: int = NEVER


@dataclass(eq=False)
class ModuleCall:
    """One call of a submodule. Calls are numbered as they begin, so those inside it come right after it."""

    name: str
    number: int
    start: int
    level: int
    work: float
    first_save: int
    inputs: list[Storage]
    after: "ModuleCall | None"  # the call just before it, if it takes that one's output
    continues: bool  # it takes nothing but the output of the call that ended last, or a function of that alone
    end: int = 0
    next_save: int = 0
    next_call: int = 0
    outputs: list[Storage] = field(default_factory=list)
    repeatable: bool = False
    keeps_inputs: bool = False  # they are as they were until backward


@dataclass
class Profile:
    """What one run showed. Its `fixed_work`, to launch operations and to read weights, is that of any batch."""

    speeds: Speeds
    fixed_work: float = 0
    floor: list[int] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)


class Recorder(Interceptor):
    """Makes a `Profile` of the step that runs inside `recording`, under a meter.

    Attributes:
        running: The submodules that have been entered and have not returned.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.profile = Profile(Speeds.of(device))
        self.meter: Meter | None = None
        self.running: list[str] = []
        self._module, self._device = module, device
        self._work = 0.0
        self._node: Any = None  # that of the last call's output
        self._collectives = Collectives()
        self._live: dict[int, tuple[Storage, weakref.ref[Any]]] = {}
        self._stand_ins: weakref.WeakValueDictionary[int, _StandIn] = weakref.WeakValueDictionary()
        self._inputs: list[tuple[ModuleCall, list[SavedActivation]]] = []
        self._last: tuple[ModuleCall | None, LastOutput] = None, LastOutput()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """The block to run the step in."""
        with CallPatches(possible_layers(self._module), self._call), self._collectives.watched():  # noqa: SIM117
            with saved_tensors_hooks(self._pack, SavedActivation.get), self:
                try:
                    yield
                finally:  # the graph refers to the recorder, and no collector sees such a cycle
                    self._node = None
        for call, inputs in self._inputs:
            call.keeps_inputs = not any(saved.edited for saved in inputs)

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        result = self.proceed(operation, args, kwargs)
        if self.running and not getattr(operation.func, "is_view", True):  # a higher-order operator has no such flag
            speeds, weights = self.profile.speeds, (one for one in args if isinstance(one, nn.Parameter))
            self._work += speeds.work(operation.func, args, kwargs, result)
            self.profile.fixed_work += speeds.operation + sum(one.numel() * one.element_size() for one in weights)
        return result

    def _now(self) -> int:
        if self.meter is None:
            meters = active_meters()
            self.meter = meters[0] if meters else None
        return 0 if self.meter is None else len(self.meter.trace)

    def _level(self) -> int:
        return 0 if self.meter is None else self.meter.level

    def _storage(self, tensor: Tensor) -> Storage | None:
        key, size = storage_of(tensor)
        if not size or tensor.device.type != self._device.type:
            return None
        if key not in self._live:
            storage = Storage(len(self.profile.storages), size)
            self.profile.storages.append(storage)
            self._live[key] = storage, weakref.ref(tensor.untyped_storage(), partial(self._freed, key))
        return self._live[key][0]

    def _freed(self, key: int, _: object) -> None:
        self._live.pop(key)[0].freed = self._now()

    def _pack(self, tensor: Tensor) -> SavedActivation:
        saved, storage = SavedActivation(tensor), self._storage(tensor)
        save = Save(storage, self._now(), self._work)
        self.profile.saves.append(save)
        if storage is not None:
            storage.saves += 1
            stand_in = self._stand_ins.get(storage.number) or _StandIn(tensor)
            self._stand_ins[storage.number] = stand_in
            saved.release(partial(self._unpack, save, stand_in, View.of(tensor)))
            weakref.finalize(saved, self._done, save, storage)
        return saved

    def _unpack(self, save: Save, stand_in: "_StandIn", view: View, _: SavedActivation) -> Tensor:
        assert save.storage is not None
        if save.needed == NEVER:
            save.needed, save.level = self._now(), self._level()
        if not graph.keeps_graph():
            save.storage.needed = min(save.storage.needed, self._now())
        return view.on(stand_in.storage())

    def _done(self, save: Save, storage: Storage) -> None:
        save.done = storage.done = self._now()

    def _call(self, name: str, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not is_ours_to_save(self._pack):
            return forward(*args, **kwargs)
        call, plain = self._begin(name, (args, kwargs))
        collectives = self._collectives.count
        self.running.append(name)
        output = forward(*args, **kwargs)
        self.running.pop()
        outputs = tree.tensors(output)
        call.end, call.next_save, call.next_call = self._now(), len(self.profile.saves), len(self.profile.calls)
        call.outputs = [storage for tensor in outputs if (storage := self._storage(tensor))]
        call.repeatable = plain and collectives == self._collectives.count and not any(map(is_wrapper, outputs))
        self._last = call, LastOutput(output)
        self._node = output.grad_fn if isinstance(output, Tensor) else None
        return output

    def _begin(self, name: str, given: Any) -> tuple[ModuleCall, bool]:
        tensors = list({id(tensor): tensor for tensor in tree.tensors(given, objects=True)}.values())
        after = None if self._last[1].among(tensors) is None else self._last[0]
        continues = len(tensors) == 1 and (after is not None or _derives(tensors[0].grad_fn, self._node))
        self._last = None, LastOutput()
        inputs, watched = [], []
        for tensor in tensors:
            if storage := self._storage(tensor):
                inputs.append(storage)
                watched.append(saved := SavedActivation(tensor))
                saved.release(SavedActivation.get)  # only its version is of use
        number, saves = len(self.profile.calls), len(self.profile.saves)
        call = ModuleCall(name, number, self._now(), self._level(), self._work, saves, inputs, after, continues)
        self.profile.calls.append(call)
        self._inputs.append((call, watched))
        return call, not any(map(is_wrapper, tensors))


def _derives(node: Any, source: Any) -> bool:
    """Whether a node of the graph leads to another through operations that each have one input."""
    while node is not None and node is not source and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return node is not None and node is source


class _StandIn:
    """Zeros in place of a storage of floats, from their first use until autograd lets go of it.

    Masks and integers keep their values, packed on the host. In the backward pass of `x[mask]` shapes depend on them,
    and an accelerator's kernel asserts on a pivot of zero. Many bytes, though, are a kernel's workspace.
    """

    def __init__(self, tensor: Tensor) -> None:
        original = tensor.untyped_storage()
        self._original = WeakIdRef(original)
        self._size, self._device = original.nbytes(), original.device
        self._held: torch.UntypedStorage | None = None
        self._packed: list[bytes] = []
        opaque = tensor.dtype is torch.uint8 and self._size > _PIECE
        if not (tensor.is_floating_point() or tensor.is_complex() or opaque):
            with torch._C._DisableTorchDispatch():
                pieces = bytes_of(original).split(_PIECE)
                self._packed = [zlib.compress(piece.cpu().numpy().data, 1) for piece in pieces]

    def storage(self) -> torch.UntypedStorage:
        storage = self._original() if self._held is None else self._held
        if storage is None:
            data = torch.zeros(self._size, dtype=torch.uint8, device=self._device)
            with torch._C._DisableTorchDispatch():
                for piece, packed in zip(data.split(_PIECE), self._packed, strict=False):
                    piece.copy_(torch.frombuffer(bytearray(zlib.decompress(packed)), dtype=torch.uint8))
            storage = data.untyped_storage()
        self._held = None if graph.keeps_graph() else storage
        return storage
