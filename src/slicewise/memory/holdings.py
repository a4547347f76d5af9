"""What training holds apart from activations."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim

from slicewise.batch import tree
from slicewise.state.shards import local
from slicewise.state.tensors import copied_for_each_batch


class Offloaded(Tensor):
    """A tensor that names the training device, and takes none of its memory."""


def storages(tensors: Iterable[Tensor], device: torch.device) -> dict[int, int]:
    """The size of each distinct storage that the tensors have on a device."""
    found = {}
    for tensor in map(local, tensors):
        if _is_on(tensor, device):
            for part in (tensor._values(), tensor._indices()) if tensor.is_sparse else (tensor,):
                if part.layout == torch.strided:
                    storage = part.untyped_storage()
                    found[storage._cdata] = storage.nbytes()
    return found


def size_of(tensors: Iterable[Tensor], device: torch.device) -> int:
    """The bytes of the elements of the tensors that are on a device."""
    present = (local(t) for t in tensors if _is_on(t, device))
    return sum(t._values().nbytes if t.is_sparse else t.numel() * t.element_size() for t in present)


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device.type == device.type and not (nn.parameter.is_lazy(tensor) or isinstance(tensor, Offloaded))


@dataclass(frozen=True)
class Holdings:
    """Bytes on the training device, by what they hold.

    Attributes:
        weights: Parameters and buffers, with any copies that callbacks keep.
        gradients: The gradients that exist now.
        gradient_set: One gradient for each trainable parameter.
        optimizer: The optimizer state that exists now.
        optimizer_to_come: The state that the next update will create.
        batch: The batch, if it is on the device.
        gathered: Sharded weights that are made whole for the length of a block's call.
        copies: What is kept during a batch to undo the step's edits to weights and buffers.
    """

    weights: int
    gradients: int
    gradient_set: int
    optimizer: int
    optimizer_to_come: int
    batch: int
    gathered: int = 0
    copies: int = 0

    @classmethod
    def of(
        cls,
        module: nn.Module,
        optimizers: Sequence[optim.Optimizer],
        batch: Any,
        device: torch.device,
        others: Iterable[nn.Module] = (),
    ) -> "Holdings":
        """Count what a module, its optimizers, a batch and some `others` hold."""
        parameters, models = list(module.parameters()), nn.ModuleList([module, *others])
        to_come = sum(
            state_copies(optimizer, group) * size_of([parameter], device)
            for optimizer, group, parameter in trained_without_state(optimizers)
        )
        states = [list(state.values()) for optimizer in optimizers for state in optimizer.state.values()]
        return cls(
            weights=size_of([*models.parameters(), *models.buffers()], device),
            gradients=size_of((p.grad for p in parameters if p.grad is not None), device),
            gradient_set=size_of((p for p in parameters if p.requires_grad), device),
            optimizer=size_of(tree.tensors(states), device),
            optimizer_to_come=to_come,
            batch=size_of(tree.tensors(batch, objects=True), device),
            copies=size_of(copied_for_each_batch([*parameters, *module.buffers()]), device),
        )


def trained_without_state(
    optimizers: Sequence[optim.Optimizer],
) -> Iterator[tuple[optim.Optimizer, dict[str, Any], Tensor]]:
    """The parameters that an update may yet make state for, such as those of a group that was just added."""
    for optimizer in optimizers:
        if isinstance(optimizer, optim.LBFGS) and any("d" in state for state in optimizer.state.values()):
            continue  # it keeps all its state under its first parameter
        for group in optimizer.param_groups:
            yield from (
                (optimizer, group, p) for p in group["params"] if p.requires_grad and not optimizer.state.get(p)
            )


def state_copies(optimizer: optim.Optimizer, group: dict[str, Any]) -> int:
    """A guess at how many tensors of its size an optimizer keeps for a parameter. Unknown ones are taken for Adam."""
    momentum = int(bool(group.get("momentum")))
    if isinstance(optimizer, optim.SGD):
        return momentum
    if isinstance(optimizer, optim.RMSprop):
        return 1 + momentum + int(group["centered"])
    if isinstance(optimizer, optim.LBFGS):
        return 2 * min(int(group["history_size"]), int(group["max_iter"])) + 3
    if isinstance(optimizer, optim.Adafactor):
        return 0
    return 2 + int(group.get("amsgrad", False))
