"""A tensor that is saved for backward, and whose memory may be elsewhere until then."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

SMALL = 1024  # bytes; a tensor below this stays where it is


class SavedActivation:
    """What our saved-tensor hooks give to autograd. Under hooks it checks no versions, so this does.

    Attributes:
        tensor: The tensor, unless it has been released.
        size: The bytes of its storage if releasing it could free them, else 0.
        key: Identifies its storage while that lives.
    """

    __slots__ = ("__weakref__", "_counter", "_source", "_version", "key", "size", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.key, self.size = storage_of(tensor)
        # Without its graph, which would make a cycle. The alias shares the tensor's version counter.
        self._counter = tensor.detach()
        self._version = version_of(tensor)
        self._source: Callable[[SavedActivation], Tensor] | None = None
        self.tensor: Tensor | None = self._counter

    @property
    def edited(self) -> bool:
        """Whether the tensor has been changed in place since it was saved."""
        return version_of(self._counter) != self._version

    def release(self, source: Callable[["SavedActivation"], Tensor]) -> None:
        """Let go of the memory. From now on `source` gives the tensor."""
        self._source, self.tensor = source, None
        self._counter.data = self._counter.new_empty(0)  # this keeps the version counter

    def get(self) -> Tensor:
        """The tensor, wherever it was."""
        if self.edited:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self._counter.dtype} tensor is at version {version_of(self._counter)}; expected version "
                f"{self._version} instead."
            )
        if self._source is not None:
            return self._source(self)
        assert self.tensor is not None
        return self.tensor


def saved_by_autograd(tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
    """Save tensors as an operation does, so that checkpointing can drop them and offloading can move them."""
    holder = _Holder.apply(*tensors)  # type: ignore[no-untyped-call]
    return lambda: holder.grad_fn.saved_tensors


class _Holder(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return tensors[0].new_empty(0)


@dataclass(frozen=True)
class View:
    """Where a tensor lies in its storage."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        """The view that a tensor is."""
        return cls(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        """The same view of another storage."""
        with torch._C._DisableTorchDispatch():  # a meter would take the storage for a new one
            empty = torch.empty(0, dtype=self.dtype, device=storage.device)
            return empty.set_(storage, self.offset, self.shape, self.strides)


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    """A whole storage as a tensor of bytes."""
    return View(torch.uint8, torch.Size([storage.nbytes()]), (1,), 0).on(storage)


def storage_of(tensor: Tensor) -> tuple[int, int]:
    """The identity and the bytes of an activation's storage; zeros for weights, and what is small or not plain."""
    if isinstance(tensor, nn.Parameter) or not is_dense(tensor) or isinstance(tensor._base, nn.Parameter):
        return 0, 0
    storage = tensor.untyped_storage()
    return (storage._cdata, storage.nbytes()) if storage.nbytes() >= SMALL else (0, 0)


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor's values are just what its strides point at in its storage."""
    if is_wrapper(tensor) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj() or tensor.is_neg())


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a tensor's values lie elsewhere than in its storage, as those of deferred logits do."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def version_of(tensor: Tensor) -> int:
    """How often a tensor has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def top_pack_hook() -> Any:
    """The saved-tensor hook that is now in force, if any."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else hooks[0]
