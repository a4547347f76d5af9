"""Gets batch norm's statistics out of a compiled graph, without a break in it.

The graph calls an opaque operator, and Python decides at run time what becomes of the statistics. One graph thus
serves slices and replays alike, and guards on nothing that they record.
"""

from typing import Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from slicewise.layers.batchnorm.running import Groups


class Listener(Protocol):
    """Takes the statistics of a layer's calls."""

    def observe(self, seen: list[Groups]) -> None:
        """Take those of one call."""


_LISTENERS: WeakValueDictionary[int, Listener] = WeakValueDictionary()


def address_of(listener: Listener) -> Tensor:
    """An address at which `relay` reaches the listener for as long as that lives.

    It is a tensor, so that graphs take it as an input, and on the host, so that reading it waits for no device.
    """
    _LISTENERS[id(listener)] = listener
    with torch.inference_mode(False):
        return torch.full((1,), id(listener), dtype=torch.int64, device="cpu")


def relay(address: Tensor, seen: list[Groups]) -> None:
    """Call the listener at the address when the graph runs."""
    _relay(address, [g.size for g in seen], [g.means for g in seen], [g.variances for g in seen])


# Declaring a write keeps the compiler from dropping the calls, and from reordering those to one address.
@torch.library.custom_op("slicewise::relay", mutates_args=["address"])
def _relay(address: Tensor, sizes: list[int], means: list[Tensor], variances: list[Tensor]) -> None:
    listener = _LISTENERS.get(int(address))
    if listener is not None:
        # Copies, since the graph will reuse this memory.
        listener.observe([Groups(n, m.clone(), v.clone()) for n, m, v in zip(sizes, means, variances, strict=True)])
