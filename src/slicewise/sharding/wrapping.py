"""Applies `fully_shard` to a module, and refuses what cannot work."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

from slicewise.batch import tree
from slicewise.errors import SlicingError
from slicewise.replay.blocks import repeated_blocks
from slicewise.sharding.units import keep_whole_as_root, units_of

_LARGE_LAYER = 2**18  # parameters


def shard(module: nn.Module, mesh: DeviceMesh, policies: dict[str, Any]) -> None:
    """Make a module the root of its units. Unless it has some, its blocks become units first, with these policies."""
    _check_before(module, mesh.size())
    if isinstance(module, FSDPModule):
        return
    outermost = list(_outermost_units(module))
    if outermost and policies:
        raise SlicingError(
            "The module shards itself, so the strategy's `mixed_precision` and `cpu_offload` would not reach its "
            "units. Pass `mp_policy` and `offload_policy` to `fully_shard` instead."
        )
    for layer in outermost:
        keep_whole_as_root(layer)
    # FSDP cannot shard a scalar, and a frozen weight that the user left whole may stay so.
    plain = [p for p in module.parameters() if not isinstance(p, DTensor)]
    ignored = {p for p in plain if not p.requires_grad and (outermost or p.ndim == 0)}
    if not outermost:
        for block in _blocks(module):
            block.register_forward_hook(_without_views)
            fully_shard(block, mesh=mesh, ignored_params=ignored, **policies)
        for buffer in module.buffers():  # as DDP does, since ranks need not share a seed
            if not buffer.is_meta and not buffer.is_sparse:
                buffer.copy_(_from_first_rank(buffer, mesh))
    fully_shard(module, mesh=mesh, ignored_params=ignored, **policies)


def keep_heads_whole(module: nn.Module, heads: Iterable[nn.Module]) -> None:
    """Deferred logits read a head's weight after its call, so its unit stays gathered, unless it is a block."""
    in_blocks = {layer for block in repeated_blocks(module).values() for layer in block.modules()}
    weights = {id(parameter) for head in heads if head not in in_blocks for parameter in head.parameters()}
    for unit in units_of(module):
        if any(id(parameter) in weights for parameter in unit.parameters):
            unit.keep_whole()


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The repeated blocks and the large layers of flat stacks, except those that share a weight with the outside."""
    blocks = list(repeated_blocks(module).values())
    inside = {layer for block in blocks for layer in block.modules()}
    for stack in module.modules():
        if isinstance(stack, nn.Sequential) and stack not in inside:
            for layer in stack.children():
                large = sum(p.numel() for p in layer.parameters()) >= _LARGE_LAYER
                if large and inside.isdisjoint(layer.modules()) and not isinstance(layer, nn.Sequential):
                    blocks.append(layer)
                    inside.update(layer.modules())
    places: dict[Tensor, set[str]] = defaultdict(set)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        places[parameter].add(name)
    paths: dict[nn.Module, list[str]] = defaultdict(list)
    for name, layer in module.named_modules(remove_duplicate=False):
        paths[layer].append(f"{name}.")

    def stands_alone(block: nn.Module) -> bool:
        return all(name.startswith(tuple(paths[block])) for p in block.parameters() for name in places[p])

    return [block for block in blocks if stands_alone(block)]


def _without_views(_: nn.Module, __: Any, output: Any) -> Any:
    """An edit in place to a view drops the hook with which FSDP gathers the block for backward."""
    if not any(_is_trained_view(tensor) for tensor in tree.tensors(output)):
        return None
    return tree.map_tensors(output, lambda tensor: tensor.clone() if _is_trained_view(tensor) else tensor)


def _is_trained_view(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor._is_view()


def _from_first_rank(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    copy = tensor.to(mesh.device_type, copy=True).contiguous()
    dist.broadcast(copy, group=mesh.get_group(), group_src=0)
    return copy


def _outermost_units(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, FSDPModule):
            yield child
        else:
            yield from _outermost_units(child)


def _check_before(module: nn.Module, ranks: int) -> None:
    if any(isinstance(layer, FullyShardedDataParallel) for layer in module.modules()):
        raise SlicingError("The module is wrapped in FSDP1. Use `fully_shard`, or leave sharding to the strategy.")
    units = units_of(module)
    for unit in units:
        if objection := unit.objection(ranks):
            raise SlicingError(
                f"`{unit.name}` is sharded with {objection}, which SlicedFSDPStrategy does not support. Use plain "
                '`fully_shard(..., mesh=self.device_mesh["data_parallel"])`.'
            )
    sharded = {id(parameter) for unit in units for parameter in unit.parameters}
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise SlicingError(f"`{name}` is lazy, so it cannot be sharded. Call the module once before training.")
        if isinstance(parameter, DTensor) and id(parameter) not in sharded:
            raise SlicingError(f"`{name}` is split by tensor parallelism, which is not supported. Use `fully_shard`.")
        if parameter.ndim == 0 and parameter.requires_grad:
            raise SlicingError(f"`{name}` is a scalar, which FSDP cannot shard. Give it the shape (1,).")
