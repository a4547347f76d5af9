"""The record of a call that will run again in backward: in one piece if it is checkpointed, or else in slices."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from slicewise.batch import tree
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.replay.saved import SavedActivation, is_wrapper
from slicewise.replay.surroundings import Surroundings
from slicewise.state.patch import patched
from slicewise.state.snapshot import Snapshot
from slicewise.stopwatch import timed

T = TypeVar("T")

_PLACE = torch.empty(0)  # stands for each tensor in the copy of the arguments


class RecordedCall:
    """What a call is about to find: its arguments, its module's state and hooks, and the surroundings of each piece.

    Containers and objects among the arguments are kept as they are now. A DenseNet appends to a list after passing it,
    and an attention layer adds to the key-value cache that it is given.

    Args:
        module: What is called, if it is a module.
        arguments: Any nest.
        device: Where it runs.
        norms: The batch norm layers of the whole model.
        previous: An argument that need not be kept, since the replay will have made it.

    Attributes:
        device: As given.
        layers: The modules that the call may use.
        inputs: The tensors among the arguments, each once.
        snapshot: The state and the hooks of the layers, and of the objects among the arguments.
        onlookers: The hooks that a replay leaves out, each as its table and its key.
        surroundings: Those of each piece that has begun.
    """

    def __init__(
        self,
        module: nn.Module | None,
        arguments: Any,
        device: torch.device,
        norms: BatchNorms | None = None,
        previous: Tensor | None = None,
    ) -> None:
        self.device, self._norms = device, norms
        self.inputs: list[SavedActivation] = []
        self.surroundings: dict[int, Surroundings] = {}
        self.onlookers: list[tuple[dict[int, Any], int]] = []
        self._places: list[int] = []  # the id of the tensor at each
        self._makers: dict[int, Callable[[], Tensor]] = {}  # by id, for all but `previous`

        def take(tensor: Tensor) -> Tensor:
            self._places.append(id(tensor))
            if tensor is not previous and id(tensor) not in self._makers:
                self._makers[id(tensor)] = self._keep(tensor)
            return _PLACE

        self._arguments = tree.map_tensors(arguments, take, objects=True)
        leaves = (leaf for _, leaf in tree.coarse_leaves(self._arguments))
        objects = [leaf for leaf in leaves if leaf is not _PLACE and not tree.is_flat(leaf)]  # the rest is our own copy
        self.layers = [layer for one in (module, *objects) if isinstance(one, nn.Module) for layer in one.modules()]
        self.snapshot = Snapshot(module, objects, for_replay=True)
        # A snapshot leaves out our own patches, such as those that carry a recurrent state. Batch norm's come anew.
        patched_layers = (one for one in self.layers if "forward" in vars(one) and not isinstance(one, _BatchNorm))
        self._forwards = {layer: layer.forward for layer in patched_layers}
        self._is_discarded = False
        _living.of_this_batch.add(self)

    @property
    def has_edited_inputs(self) -> bool:
        """Whether a tensor among the arguments has been changed in place since."""
        return any(saved.edited for saved in self.inputs)

    @property
    def is_spoilt(self) -> bool:
        """Whether a tensor that a replay needs has been changed in place, and no copy of it was made."""
        return self._is_discarded or self.has_edited_inputs or bool(self.snapshot.lost())

    def discard(self) -> None:
        """No replay will come. Let go of all that the call has found, since any of it may lead to the call's graph.

        A key-value cache holds the call's own results, and so does the trace behind a patched `forward`. Their graph
        holds the call until backward has run, and no collector sees a cycle through a graph.
        """
        self._is_discarded, self._arguments, self.snapshot = True, None, Snapshot(None, [], for_replay=True)
        self._makers, self._forwards = {}, {}

    def begin(self, piece: int = 0) -> None:
        """A piece of the call is about to run."""
        self.surroundings[piece] = Surroundings(self.device, self._norms, self.surroundings.get(piece - 1))

    def arguments(self, previous: Tensor | None = None) -> Any:
        """A new copy of the arguments, without their graphs. It is right only inside a replay."""
        tensors, places = {key: make() for key, make in self._makers.items()}, iter(self._places)
        return tree.map_tensors(
            self._arguments, lambda t: tensors.get(next(places), previous) if t is _PLACE else t, True
        )

    @contextmanager
    def repeated(self, function: Callable[[], T], piece: int = 0) -> Iterator[T]:
        """Run a piece again, and give its output. What it changes is thrown away, after a block for its backward."""
        with self.snapshot.reinstated(), ExitStack() as stack:
            for layer, forward in self._forwards.items():
                stack.enter_context(patched(layer, "forward", forward))
            for table, key in self.onlookers:
                table.pop(key, None)
            with self.surroundings[piece].reinstated(), timed("extra passes"):
                output = function()
            yield output

    def _keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        if is_wrapper(tensor):
            return lambda: tensor
        self.inputs.append(saved := SavedActivation(tensor))
        if isinstance(tensor, nn.Parameter):
            return lambda: tensor
        kind, attributes, requires_grad = type(tensor), dict(vars(tensor)), tensor.requires_grad

        def make() -> Tensor:
            made = saved.get().detach()
            made = made if type(made) is kind else made.as_subclass(kind)
            vars(made).update(attributes)
            return made.requires_grad_(requires_grad)

        return make


class _LivingCalls(threading.local):
    """The recorded calls whose graphs have not been freed."""

    def __init__(self) -> None:
        self.of_this_batch = weakref.WeakSet[RecordedCall]()
        self.earlier = weakref.WeakSet[RecordedCall]()


_living = _LivingCalls()


def discard_spoilt_calls() -> None:
    """A batch begins. A step may keep a loss for a later one, but only until the weights change."""
    if _living.of_this_batch or _living.earlier:
        calls = [*_living.of_this_batch, *_living.earlier]
        _living.of_this_batch.clear()
        _living.earlier.clear()
        for call in calls:
            if call.is_spoilt:
                call.discard()
            else:
                _living.earlier.add(call)


def discard_calls_of_this_batch() -> None:
    """An attempt has failed."""
    for call in list(_living.of_this_batch):
        call.discard()


@contextmanager
def calls_discarded() -> Iterator[None]:
    """A block whose graphs get no backward pass once it has ended, however it ends."""
    with patched(_living, "of_this_batch", weakref.WeakSet[RecordedCall]()):
        try:
            yield
        finally:
            discard_calls_of_this_batch()
