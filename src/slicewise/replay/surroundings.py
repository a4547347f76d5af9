"""What a call depends on besides its arguments and its module."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn import attention

from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.state.randomness import RandomState


class Surroundings:
    """The random generators, autocast, the default dtype, attention kernels, the compiler's stance and ghost groups.

    Attributes:
        generators: Their state. What has not moved since `earlier` is shared with it.
    """

    def __init__(self, device: torch.device, norms: BatchNorms | None, earlier: "Surroundings | None" = None) -> None:
        self.generators: RandomState = RandomState.for_replay(device, earlier.generators if earlier else None)
        self._device = device
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in {"cpu", device.type}
        }
        self._dtype = torch.get_default_dtype()  # Lightning's true precisions set it for the forward pass alone
        self._kernels = attention._cur_sdpa_kernel_backends()
        self._eager = _is_eager()
        self._norms, self._mode = norms, norms.mode if norms else None

    @property
    def autocasts(self) -> bool:
        """Whether autocast was on."""
        return any(enabled for _, enabled in self._autocast.values())

    @contextmanager
    def reinstated(self) -> Iterator[None]:
        """Be as they were for the duration of the block, except that batch norm reports no statistics."""
        with ExitStack() as stack:
            stack.callback(RandomState(self._device).restore)
            self.generators.restore()
            stack.enter_context(torch.enable_grad())
            for kind, (dtype, enabled) in self._autocast.items():
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            if self._dtype != torch.get_default_dtype():
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self._dtype)
            if self._kernels != attention._cur_sdpa_kernel_backends():
                stack.enter_context(attention.sdpa_kernel(self._kernels))
            if self._eager != _is_eager():
                stack.enter_context(torch.compiler.set_stance("force_eager" if self._eager else "default"))
            if self._norms is not None and self._mode is not None:
                stack.enter_context(self._norms.replaying(self._mode))
            yield


def _is_eager() -> bool:
    return bool(torch._dynamo.eval_frame._stance.stance == "force_eager")
