"""Under `torch.compile(mode="reduce-overhead")`, each call overwrites the outputs and the gradients of the last."""

import sys

from torch import Tensor, nn

_DEVICE_TYPE = "cuda"


def in_use() -> bool:
    """Whether torch has loaded the module that replays CUDA graphs, which it does when it first needs it."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def keep(tensor: Tensor) -> Tensor:
    """A tensor without its graph, and out of reach of the next call. A weight is no call's output."""
    is_exposed = in_use() and tensor.device.type == _DEVICE_TYPE and not isinstance(tensor, nn.Parameter)
    return tensor.detach().clone() if is_exposed else tensor.detach()
