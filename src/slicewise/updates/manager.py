"""Decides which optimizer state waits off the device, and which updates are made in chunks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim

from slicewise.errors import DoesNotFit, Notices, SlicingError
from slicewise.memory import device as devices
from slicewise.memory.budget import Budget
from slicewise.memory.holdings import Holdings, size_of
from slicewise.memory.optimizers import OptimizerNeeds
from slicewise.memory.units import readable, spelled
from slicewise.replay.stores import FileStore, PinnedStore
from slicewise.updates.chunks import ChunkedSteps, Chunks, ParameterPart, WholeParameter, has_hooks
from slicewise.updates.stored import HOST, Shelf, Stored, finish
from slicewise.updates.trial import ELEMENTWISE, why_not_in_chunks

_LARGEST_CHUNK = 64 * 2**20  # bytes of state and temporaries; more would only leave less to overlap
_IN_FLIGHT = 3  # chunks: one that comes, one that is updated, and one that goes
_SEGMENTS, _LEAST_SEGMENT, _LARGEST_SEGMENT = 256, 2**12, 2**24  # for one set of gradients, and bytes of each
_AMPLE = 32  # an update is not measured if this many sets of gradients would fit

Trained = tuple[optim.Optimizer, dict[str, Any], Tensor]


class Updates:
    """The updates of one fit. Until one does not fit, they are stock's. State that has left the device stays off it.

    Args:
        budget: The memory budget.
        count: Counts what the device holds.
        between_batches: Gives the bytes that callbacks need after an update.
        offload: Whether to offload all state or none, or None for as little as the budget needs.
        directory: Offload to a file here, not to pinned host memory.
        notices: Where messages go.
        is_sharded: The weights are sharded, and the optimizers are left alone.

    Attributes:
        away: The parameters whose state waits off the device, or will once it exists, with its bytes.
        needs: What the optimizers take.
    """

    def __init__(
        self,
        budget: Budget,
        count: Callable[[], Holdings],
        between_batches: Callable[[], int],
        offload: bool | None,
        directory: Path | None,
        notices: Notices,
        is_sharded: bool = False,
    ) -> None:
        self.away: dict[Tensor, int] = {}
        self.needs = OptimizerNeeds(budget.device)
        self._budget, self._count, self._between_batches, self._notices = budget, count, between_batches, notices
        self._device, self._directory = budget.device, directory and directory.expanduser()
        self._has_store = directory is not None or self._device.type not in ("cpu", "mps")
        if offload and (is_sharded or not self._has_store):
            raise SlicingError(
                '`offload_optimizer=True` does not work with sharded weights. Leave it at "auto".'
                if is_sharded
                else f"`offload_optimizer=True` has nowhere to offload to: on `{self._device.type}` the device's "
                "memory is the host's. Set `offload_dir` to a directory on a fast local disk."
            )
        self._is_sharded, self._offload = is_sharded, False if is_sharded else offload
        self._optimizers: list[optim.Optimizer] = []
        self._hooks = ExitStack()
        self._shelf: Shelf | None = None
        self._objections: dict[tuple[optim.Optimizer, int], str | None] = {}
        self._fitted: set[int] = set()  # the parameters of updates that fitted with room to spare

    @property
    def offloaded(self) -> int:
        """The bytes of state that wait off the device."""
        return sum(self.away.values())

    def movable(self) -> int:
        """The bytes of state that could still leave the device."""
        return sum(self._staying().values())

    def follow(self, optimizers: Sequence[optim.Optimizer]) -> None:
        """These optimizers make the updates from now on."""
        if self._optimizers != list(optimizers):
            self._hooks.close()
            self._optimizers, self.away = list(optimizers), {}
            for optimizer in filter(has_hooks, optimizers):
                self._hooks.callback(ChunkedSteps(optimizer, partial(self.plan, optimizer)).remove)
                self._hooks.enter_context(optimizer.register_state_dict_post_hook(_with_copies, prepend=True))
            self._offload_if_asked()

    def make_room(self, left: float) -> bool:
        """Move some state, since the bytes that are `left` are too few, or negative. False if none can move.

        What was short is made up for, with a quarter of the rest. Where nothing was, twice as much as before is moved.
        """
        staying = self._staying()
        total = sum(staying.values())
        return self._move(staying, total - 0.75 * (total + left) if left < 0 else max(total / 4, self.offloaded))

    def cures(self) -> list[str]:
        """What would let more state leave the device."""
        if self._is_sharded:
            return []
        reasons = [f"choose another optimizer: {why}" for why in map(self._objection, self._optimizers) if why]
        if self._offload is False:
            return ['set `offload_optimizer="auto"`' + ("" if self._has_store else " and `offload_dir`")]
        return reasons or ([] if self._has_store else ["set `offload_dir`, so that optimizer state can wait on a disk"])

    def loadable(self, optimizer: optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """An optimizer's state from a checkpoint, with the part that would not fit the device offloaded."""
        left = self._room() - self._count().gradient_set
        if left < 0:
            self.make_room(left)
        if self._shelf is None or "param_groups" not in saved or "state" not in saved:
            return saved
        states = dict(saved["state"])
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
            for parameter, key in zip(group["params"], saved_group["params"], strict=False):
                if parameter in self.away and key in states:
                    states[key] = {name: self._loadable(name, v, parameter) for name, v in states[key].items()}
        self.check()
        return {**saved, "state": states}

    def check(self) -> None:
        """Between updates: raise if the store has failed."""
        if self._shelf and self._shelf.failure:
            raise self._full(self._shelf.failure)

    def close(self) -> None:
        """Take the hooks off, and end the thread. State that has no room elsewhere keeps its file while it lives."""
        self._hooks.close()
        shelf, self._shelf = self._shelf, None
        if shelf is None:
            return
        shelf.store.retire()
        if self._device == HOST and not self._budget.cap and self.offloaded < devices.available(HOST):
            for state in (state for optimizer in self._optimizers for state in optimizer.state.values()):
                state.update(_copied(state))

    def _loadable(self, name: str, value: Any, parameter: Tensor) -> Any:
        assert self._shelf is not None
        if name == "step" or type(value) is not Tensor or value.numel() < 2 or value.layout is not torch.strided:
            return value
        value = value.to(parameter.dtype) if parameter.is_floating_point() else value  # as `load_state_dict` does
        stored = Stored.like(value, self._shelf)
        stored.write(value)()
        return stored

    def _trained(self) -> Iterator[Trained]:
        groups = ((optimizer, group) for optimizer in self._optimizers for group in optimizer.param_groups)
        return ((optimizer, group, parameter) for optimizer, group in groups for parameter in group["params"])

    def _free(self) -> float:
        return self._budget.free(self._count)

    def _room(self) -> float:
        """What is free once the state that stays has been made."""
        return self._free() - self.needs.state_to_come(self._optimizers, self.away)

    def _state_size(self, optimizer: optim.Optimizer, group: dict[str, Any], parameter: Tensor) -> int:
        """The bytes that could be offloaded, wherever they are, or that the next update will make."""
        if state := optimizer.state.get(parameter):
            tensors = (value for value in state.values() if isinstance(value, Tensor) and value.numel() > 1)
            return sum(tensor.nbytes for tensor in tensors if tensor.layout is torch.strided)
        return self.needs.of(optimizer, group, parameter).state if parameter.requires_grad else 0

    def _staying(self) -> dict[Tensor, int]:
        """The state that could still leave, by parameter."""
        if self._offload is False or not self._has_store:
            return {}
        sizes: dict[Tensor, int] = {}
        for optimizer, group, parameter in self._trained():
            if parameter not in self.away and parameter.device.type == self._device.type:
                size = self._state_size(optimizer, group, parameter)
                if size and parameter.numel() > 1 and not self._objection(optimizer):
                    sizes[parameter] = sizes.get(parameter, 0) + size
        return sizes

    def _offload_if_asked(self) -> None:
        if self._offload:
            if reason := next(filter(None, map(self._objection, self._optimizers)), None):
                raise SlicingError(f"{reason}. Choose another optimizer, or drop `offload_optimizer=True`.")
            self._move(self._staying(), math.inf)

    def _move(self, staying: dict[Tensor, int], wanted: float) -> bool:
        """Offload at least so many bytes. The largest tensors go first, since they take the fewest copies."""
        leaving, size = {}, 0
        for parameter in sorted(staying, key=staying.__getitem__, reverse=True):
            if size < wanted:
                leaving[parameter], size = staying[parameter], size + staying[parameter]
        if not leaving:
            return False
        shelf = self._open_shelf()
        to_come = self.needs.state_to_come(self._optimizers) - self.needs.state_to_come(self._optimizers, self.away)
        space = shelf.store.capacity() - self.offloaded if self._directory else devices.available(HOST) - to_come
        if size > space:
            raise self._full(f"{readable(size)} must go there, and {readable(max(space, 0))} are free")
        self.away.update(leaving)
        self._put_away()
        where = f"under `{self._directory}`" if self._directory else "in pinned host memory"
        self._notices.info(f"{readable(self.offloaded)} of optimizer state waits {where}.")
        return True

    def _put_away(self) -> None:
        for optimizer, _, parameter in self._trained():
            if parameter in self.away:
                finish(self._open_shelf().put_away(optimizer.state.get(parameter, {})))
        self.check()

    def _full(self, why: str) -> SlicingError:
        where = f"`{self._directory}`" if self._directory else "the host"
        return SlicingError(
            f"Optimizer state could not be offloaded to {where}: {why}. The weights and the state are those of the "
            "last update. Free some space, or set `offload_dir` to a disk that has it."
        )

    def _segment(self) -> int:
        share = size_of((parameter for _, _, parameter in self._trained()), self._device) // _SEGMENTS
        return (
            self._shelf.segment if self._shelf else min(max(1 << share.bit_length(), _LEAST_SEGMENT), _LARGEST_SEGMENT)
        )

    def _open_shelf(self) -> Shelf:
        if self._shelf is None:
            store = FileStore(self._directory) if self._directory else PinnedStore(self._device)
            self._shelf = Shelf(store, self._device, self._segment())
        return self._shelf

    def _objection(self, optimizer: optim.Optimizer) -> str | None:
        """Why an optimizer cannot be stepped in chunks. A new group may have other options."""
        key = optimizer, len(optimizer.param_groups)
        if key not in self._objections and self._offload is not False:
            is_tried = self._has_store and type(optimizer) not in ELEMENTWISE
            why = why_not_in_chunks(optimizer, self._open_shelf() if is_tried else None, self._device)
            self._objections[key] = why and f"`{type(optimizer).__name__}` cannot be stepped in chunks, because {why}"
        return self._objections.get(key)

    def plan(self, optimizer: optim.Optimizer) -> Chunks | None:
        """The gradients are there. Plan the update, unless it fits as it is."""
        if not self.away and all(self._fitted.issuperset(map(id, group["params"])) for group in optimizer.param_groups):
            return None  # without a look at each gradient
        due = [(group, p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if not due or (not self.away and self._fitted.issuperset(id(parameter) for _, parameter in due)):
            return None
        self._offload_if_asked()
        if (wanted := self._between_batches()) and (left := self._room() - wanted) < 0:
            self.make_room(left)
        if any(parameter in self.away for _, parameter in due):
            if reason := self._objection(optimizer):
                raise SlicingError(f"{reason}, and some of its state is offloaded. Choose another optimizer.")
            self._put_away()  # what the user has put in its place
        elif not self._needs_chunks(optimizer, [parameter for _, parameter in due]):
            return None
        while True:
            room = self._room()
            pieces = [piece for group, parameter in due for piece in self._pieces(optimizer, group, parameter, room)]
            largest = max(cost for _, cost in pieces)
            if largest <= room or not self.make_room(room - largest):
                break
        if largest > room and (self._budget.cap or self.away):
            raise self._refusal(largest - room)
        chunks: list[list[WholeParameter]] = []
        filled = math.inf
        for piece, cost in pieces:
            if filled + cost > min(room / _IN_FLIGHT, _LARGEST_CHUNK):
                chunks.append([])
                filled = 0
            chunks[-1].append(piece)
            filled += cost
        return Chunks(chunks, overlaps=_IN_FLIGHT * largest <= room)

    def _needs_chunks(self, optimizer: optim.Optimizer, parameters: list[Tensor]) -> bool:
        """For an update none of whose state is offloaded."""
        free, needed = self._free(), 0
        if free < _AMPLE * size_of(parameters, self._device):
            needed = self.needs.state_to_come(self._optimizers, self.away) + self.needs.update_peak(optimizer)
        if 2 * needed <= free:
            self._fitted.update(map(id, parameters))
        if needed <= max(free, 0):
            return False
        if self._offload is not False and not self._objection(optimizer):
            return True
        if self.make_room(free - needed):  # with another optimizer's state
            return self._needs_chunks(optimizer, parameters)
        if self._budget.cap:
            raise self._refusal(needed - free)
        return False  # it is only a prediction

    def _pieces(
        self, optimizer: optim.Optimizer, group: dict[str, Any], parameter: Tensor, room: float
    ) -> list[tuple[WholeParameter, float]]:
        """A parameter, in parts if it is too large for a chunk, with the bytes that each takes during its update."""
        is_away, state = parameter in self.away, self._state_size(optimizer, group, parameter)
        whole = WholeParameter(optimizer, parameter, self._shelf if is_away else None)
        temporary = self.needs.of(optimizer, group, parameter).temporary
        cost = temporary + (state if is_away else 0)
        if _IN_FLIGHT * cost <= room or not _can_be_cut(optimizer, parameter):
            return [(whole, cost)]
        count, unit = parameter.numel(), self._segment() // parameter.element_size()
        each = (temporary + state) / count
        length = unit * max(1, int(min(room / _IN_FLIGHT, _LARGEST_CHUNK) / max(each, 1)) // unit)
        if length >= count:
            return [(whole, cost)]
        after: dict[str, Any] = {}
        spans = (slice(start, min(start + length, count)) for start in range(0, count, length))
        return [(ParameterPart(whole, group, span, after), each * length) for span in spans]

    def _refusal(self, missing: float) -> DoesNotFit:
        held, cures = self._count(), self.cures()
        if cap := self._budget.cap:
            cures.append(f'raise `memory` to "{spelled(cap + 1.05 * missing)}"')
        state = held.optimizer + self.needs.state_to_come(self._optimizers, self.away)
        return DoesNotFit(
            f"The optimizer's update does not fit, and has not begun. It needs {readable(missing)} more than there is. "
            f"Weights take {readable(held.weights)}, gradients {readable(held.gradients)}, and optimizer state on the "
            f"device {readable(state)}. To make room, {'; or '.join([*cures, 'train fewer parameters'])}."
        )


def _can_be_cut(optimizer: optim.Optimizer, parameter: Tensor) -> bool:
    """Whether a span of elements means the same in a parameter, its gradient and its state."""
    if type(optimizer) not in ELEMENTWISE or type(parameter) not in (nn.Parameter, Tensor):
        return False
    tensors = [v for v in optimizer.state.get(parameter, {}).values() if isinstance(v, Tensor) and v.ndim]
    return all(
        t is not None and t.layout is torch.strided and t.is_contiguous() and t.dtype == parameter.dtype
        for t in (parameter, parameter.grad, *tensors)
    ) and all(t.is_like(parameter) if isinstance(t, Stored) else t.shape == parameter.shape for t in tensors)


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value.copy(HOST) if isinstance(value, Stored) else value for name, value in state.items()}


def _with_copies(_: optim.Optimizer, saved: dict[str, Any]) -> None:
    """A `state_dict` has plain tensors on the host for the state that is offloaded."""
    for key, state in saved["state"].items():
        if isinstance(state, dict) and any(isinstance(value, Stored) for value in state.values()):
            saved["state"][key] = _copied(state)
