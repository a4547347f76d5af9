"""The tensors that take the place of offloaded state in `optimizer.state`.

They have the state's shape, type and device, and no memory. Any operation on one fetches its values and writes back
what it changes, so code that logs or resets the state keeps working.
"""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from typing_extensions import Self, override

from slicewise.errors import SlicingError
from slicewise.memory.holdings import Offloaded
from slicewise.memory.oom import is_out_of_memory
from slicewise.replay.stores import Store, Wait
from slicewise.state.operations import operation_of
from slicewise.stopwatch import timed

HOST, _META = torch.device("cpu"), torch.device("meta")


@dataclass
class Shelf:
    """A store for the state of one run.

    Attributes:
        store: The store.
        device: Where the state is used.
        segment: The bytes that move in one copy. A parameter can be updated in parts that are multiples of this.
        failure: Why the store has refused some bytes, if it has. Those wait in plain host memory.
    """

    store: Store
    device: torch.device
    segment: int
    failure: str | None = None

    def can_take(self, value: Any) -> bool:
        """Whether a value of an optimizer's state is a plain tensor on the device, and no counter."""
        if type(value) is not Tensor or value.layout is not torch.strided or value.requires_grad:
            return False
        return value.device.type == self.device.type and value.numel() > 1

    def put_away(self, state: MutableMapping[str, Any], earlier: Mapping[str, "Stored"] | None = None) -> list[Wait]:
        """Start to move one parameter's state out, to where it has been `earlier` if it has the same form."""
        waits = []
        for name, value in state.items():
            if self.can_take(value):
                stored = (earlier or {}).get(name)
                if stored is None or not stored.is_like(value):
                    stored = Stored.like(value, self)
                state[name] = stored
                waits.append(stored.write(value))
        return waits


class _Bytes:
    """The memory of one tensor, in segments."""

    def __init__(self, shelf: Shelf, size: int) -> None:
        self.size, self._shelf = size, shelf
        self._places: dict[int, Any] = {}  # by offset
        self._refused: dict[int, Tensor] = {}

    def read(self, start: int, into: Tensor) -> Wait:
        waits = []
        for offset, part in self._segments(start, into):
            if offset in self._refused:
                part.copy_(self._refused[offset])
            else:
                waits.append(self._shelf.store.get(self._places[offset], part))
        return lambda: finish(waits)

    def write(self, start: int, data: Tensor) -> Wait:
        """It does not fail where the store does, so that an update that has begun can end."""
        waits = []

        def keep(offset: int, part: Tensor, error: Exception) -> None:
            if not (isinstance(error, SlicingError) or is_out_of_memory(error)):
                raise error
            self._shelf.failure = str(error.__cause__ or "the host's memory is full")
            self._refused[offset] = part.to(HOST, copy=True)

        for offset, part in self._segments(start, data):
            self._refused.pop(offset, None)
            self._places.pop(offset, None)  # first, so that its place is taken again
            try:
                self._places[offset], written = self._shelf.store.put(part)
                waits.append((offset, part, written))
            except RuntimeError as error:
                keep(offset, part, error)

        def wait() -> None:
            for offset, part, written in waits:
                try:
                    written()
                except RuntimeError as error:
                    keep(offset, part, error)

        return wait

    def _segments(self, start: int, data: Tensor) -> list[tuple[int, Tensor]]:
        size = self._shelf.segment
        return [(start + index * size, part) for index, part in enumerate(data.split(size))]


class Stored(Offloaded):
    """A tensor, or a view of one, whose memory is on a shelf."""

    _bytes: _Bytes
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, memory: _Bytes, form: Tensor, device: torch.device) -> Self:
        self: Self = Tensor._make_wrapper_subclass(
            cls, form.shape, form.stride(), form.storage_offset(), dtype=form.dtype, device=device
        )
        self._bytes = memory
        return self

    @classmethod
    def like(cls, tensor: Tensor, shelf: Shelf) -> "Stored":
        """An empty one, with the form that a copy of a tensor would have."""
        return cls(_Bytes(shelf, tensor.nbytes), torch.empty_like(tensor, device=_META), shelf.device)

    def is_like(self, tensor: Tensor) -> bool:
        """Whether it has a tensor's form, and is no part of a larger one."""
        forms = [(each.shape, each.stride(), each.dtype) for each in (self, tensor)]
        return forms[0] == forms[1] and self.nbytes == self._bytes.size

    def write(self, values: Tensor, start: int = 0) -> Wait:
        """Start to write values: all, or those from an element on at which a segment starts."""
        if not values.is_contiguous() and not self.is_like(values):  # it has gaps
            values = values.clone()
        flat = values.as_strided((values.numel(),), (1,))
        return self._bytes.write(start * self.element_size(), flat.view(torch.uint8))

    def fetch(self, span: slice | None = None, device: torch.device | None = None) -> tuple[Tensor, Wait]:
        """Start to read the tensor, or a `span` of its elements that is made of whole segments."""
        width = self.element_size()
        start, stop = (0, self._bytes.size) if span is None else (span.start * width, span.stop * width)
        memory = torch.empty(stop - start, dtype=torch.uint8, device=device or self.device)
        return self._over(memory) if span is None else memory.view(self.dtype), self._bytes.read(start, memory)

    def copy(self, device: torch.device) -> Tensor:
        """A plain tensor with its values."""
        values, wait = self.fetch(device=device)
        wait()
        return values

    @property
    def data(self) -> Tensor:
        """A view of the same values. Other values cannot be put in their place, which no dispatch would show."""
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        if not (isinstance(new, Stored) and new._bytes is self._bytes and self.is_like(new)):
            raise SlicingError(
                "`.data` of offloaded optimizer state cannot be set. Use `copy_`, or assign a new tensor."
            )

    @override
    def numpy(self, *, force: bool = False) -> Any:
        """A copy that cannot be edited, since edits would be lost."""
        values = self.copy(HOST).numpy()
        values.flags.writeable = False
        return values

    def _over(self, memory: Tensor) -> Tensor:
        return memory.view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    @override
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operation, kwargs = operation_of(func), kwargs or {}
        first = args[0] if isinstance(args[0], cls) else None
        if operation.is_composite:
            return func.decompose(*args, **kwargs)
        if operation.is_inplace_view:
            raise SlicingError(f"`{operation.name}` cannot change offloaded optimizer state. Assign a new tensor.")
        if first is not None and operation.is_view:
            form = first._over(torch.empty(first._bytes.size, dtype=torch.uint8, device=_META))
            views = func(form, *args[1:], **kwargs)
            with torch.inference_mode(first.is_inference()):  # a view shares the version counter of its base
                return tree_map_only(Tensor, lambda view: cls(first._bytes, view, first.device), views)
        if first is not None and operation.name == "_to_copy" and kwargs.get("device") == HOST:
            return func(first.copy(HOST), **kwargs)  # Lightning does this when a fit ends, and the device may be full
        fetched: dict[_Bytes, Tensor] = {}

        def real(stored: Stored) -> Tensor:
            if stored._bytes not in fetched:
                fetched[stored._bytes] = torch.empty(stored._bytes.size, dtype=torch.uint8, device=stored.device)
                stored._bytes.read(0, fetched[stored._bytes])()
            return stored._over(fetched[stored._bytes])

        result = func(*tree_map_only(cls, real, args), **tree_map_only(cls, real, kwargs))
        written = tree_leaves([operation.argument(name, args, kwargs) for _, name in operation.written])
        finish([each._bytes.write(0, fetched[each._bytes]) for each in written if isinstance(each, cls)])
        return result

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy(HOST).__reduce_ex__(protocol)

    @override
    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.copy(self.device)

    @override
    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.copy(HOST))


@timed("transfers")
def finish(waits: list[Wait]) -> None:
    """End some copies, and let go of their tensors."""
    while waits:
        waits.pop(0)()
