"""How to cut objects that are neither arrays nor plain containers."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

T = TypeVar("T")


@dataclass(frozen=True)
class Splitter:
    """Counts and selects the samples of one kind of object; `sizes` tells how large each sample is."""

    count: Callable[[Any], int]
    take: Callable[[Any, list[int]], Any]
    sizes: Callable[[Any], list[int]] | None = None


_registered: dict[type, Splitter] = {}


def register_splitter(cls: type[T], *, count: Callable[[T], int], take: Callable[[T, list[int]], T]) -> None:
    """Teach slicewise to cut instances of a class, and of its subclasses, wherever they appear in a batch.

    Args:
        cls: The class.
        count: Returns the number of samples in an instance.
        take: Given an instance and a list of sample indices, returns a new instance with those samples.

    Example:
        >>> register_splitter(Images, count=lambda b: len(b.pixels), take=lambda b, i: Images(b.pixels[i]))
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_splitter takes a class as `cls`, not {cls!r}. Pass type(obj).")
    if not (callable(count) and callable(take)):
        raise TypeError("register_splitter takes functions: `count(obj)` and `take(obj, indices)`.")
    _registered[cls] = Splitter(count, take)


def splitter_for(node: Any) -> Splitter | None:
    """The splitter of the nearest class that has one."""
    for kind in type(node).__mro__:
        # Other libraries' classes go by name, so that none of them is imported here.
        found = _registered.get(kind) or _BUILT_IN.get((kind.__module__.partition(".")[0], kind.__name__))
        if found:
            return found
    return None


def is_graphs(node: Any) -> bool:
    """Whether a node is a batch of PyTorch Geometric's, which is cut in the built-in way."""
    return splitter_for(node) is _BUILT_IN["torch_geometric", "Batch"]


def packed_lengths(packed: PackedSequence) -> torch.Tensor:
    """The length of each sequence, in the order of the samples."""
    sizes = packed.batch_sizes
    lengths = (sizes > torch.arange(int(sizes[0]))[:, None]).sum(1)
    return lengths if packed.unsorted_indices is None else lengths[packed.unsorted_indices.cpu()]


def _take_packed(packed: PackedSequence, indices: list[int]) -> PackedSequence:
    padded, lengths = pad_packed_sequence(packed)
    in_order = packed.sorted_indices is None and indices == sorted(indices)
    return pack_padded_sequence(padded[:, indices], lengths[indices], enforce_sorted=in_order)


def _take_graphs(batch: Any, indices: list[int]) -> Any:
    followed = [key.removesuffix("_batch") for key in batch.keys() if key.endswith("_batch")]  # noqa: SIM118
    taken = type(batch).from_data_list(batch.index_select(indices), follow_batch=followed)
    # What was attached after collation is lost in the round trip through single graphs.
    for key in set(batch.keys()) - set(taken.keys()):
        value = batch[key]
        rows = len(value) if isinstance(value, torch.Tensor) and value.ndim else None
        if rows == batch.num_graphs:
            value = value[indices]
        elif rows == batch.num_nodes:
            value = torch.cat([value[batch.ptr[i] : batch.ptr[i + 1]] for i in indices])
        taken[key] = copy.copy(value)
    return taken


def _graph_sizes(batch: Any) -> list[int]:
    sizes = torch.ones(batch.num_graphs, dtype=torch.long)
    for store in batch.node_stores:
        if "ptr" in store:
            sizes += store.ptr.diff().cpu()
    return sizes.tolist()


_BUILT_IN = {
    ("torch", "PackedSequence"): Splitter(
        lambda packed: int(packed.batch_sizes[0]),
        _take_packed,
        lambda packed: (packed_lengths(packed) * packed.data[0].numel()).tolist(),
    ),
    ("torch_geometric", "Batch"): Splitter(lambda batch: batch.num_graphs, _take_graphs, _graph_sizes),
    ("tensordict", "TensorDictBase"): Splitter(len, lambda batch, indices: batch[indices]),
}
