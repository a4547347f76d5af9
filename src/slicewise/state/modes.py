"""The switches of torch that code may set by hand around a few lines, with no block that an error would leave."""

import torch


class modes_kept:
    """A block that, if it fails, leaves grad mode and the default dtype as it found them."""

    __slots__ = ("_dtype", "_has_gradients")

    def __enter__(self) -> None:
        self._has_gradients, self._dtype = torch.is_grad_enabled(), torch.get_default_dtype()

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            torch.set_grad_enabled(self._has_gradients)
            torch.set_default_dtype(self._dtype)
