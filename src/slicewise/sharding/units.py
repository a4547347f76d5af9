"""FSDP's units, each a group of parameters that is gathered and reduced as one.

This file and `root.py` hold all of FSDP's private names.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from slicewise.sharding.entries import Entries
from slicewise.state import graph
from slicewise.state.patch import patched
from slicewise.state.shards import local


class Unit:
    """The parameters of one call of `fully_shard`.

    Attributes:
        name: Its module's.
    """

    def __init__(self, name: str, state: Any, group: Any) -> None:
        self.name, self._state, self._group = name or "the module", state, group
        self._members = group.fsdp_params

    @property
    def parameters(self) -> list[Tensor]:
        """The sharded parameters, which the optimizer knows."""
        return [member.sharded_param for member in self._members]

    @property
    def stays_whole(self) -> bool:
        """Whether FSDP keeps it gathered between forward and backward, as it does the root."""
        return not self._group._reshard_after_forward

    def keep_whole(self) -> None:
        """Make that so."""
        self._group.post_forward_mesh_info = None

    @property
    def whole_bytes(self) -> int:
        """Its size when gathered."""
        ranks = self._group.mesh_info.mesh.size()
        return sum(ranks * member._sharded_param_data.numel() * _dtype(member).itemsize for member in self._members)

    def objection(self, ranks: int) -> str | None:
        """What the user's `fully_shard` has set up that lockstep cannot follow, if anything."""
        group, mesh = self._group, self._group.mesh_info.mesh
        split_again = any(member.sharded_param.device_mesh.ndim != 1 for member in self._members)
        if mesh.ndim != 1 or mesh.size() != ranks or split_again:
            return "a mesh other than that of all ranks, as in hybrid sharding or tensor parallelism"
        if group._use_post_forward_mesh:
            return "a number for `reshard_after_forward`"
        if any(hasattr(local(parameter), "fsdp_pre_all_gather") for parameter in self.parameters):
            return "weights with an all-gather of their own, such as float8 or quantized ones"
        kinds = type(group._all_gather_comm).__name__, type(group._reduce_scatter_comm).__name__
        if kinds != ("DefaultAllGather", "DefaultReduceScatter") or group._all_reduce_hook:
            return "custom communication"
        if group.gradient_divide_factor not in (None, ranks):
            return "`set_gradient_divide_factor`"
        return None

    def gather(self) -> None:
        """Make its weights whole, unless they are."""
        self._group.unshard()
        self._group.wait_for_unshard()

    def release(self) -> None:
        """Keep only this rank's shard."""
        self._group._to_sharded()

    def wholes(self) -> list[Tensor]:
        """The parameters that the step sees. They have memory only while the unit is gathered."""
        return [member._unsharded_param for member in self._members]

    def named_wholes(self) -> dict[str, Tensor]:
        """The same by name."""
        return {member._param_fqn: member._unsharded_param for member in self._members}

    def used(self) -> int:
        """A bit for each parameter that has a gradient to reduce."""
        zeros = self._group.reduce_scatter_unused_params
        found = (whole.grad is not None or (zeros and whole.requires_grad) for whole in self.wholes())
        return sum(1 << position for position, has in enumerate(found) if has)

    def reduce(self) -> None:
        """Reduce the gradients that it has."""
        self._group.post_backward()

    @contextmanager
    def redirected(self, gather: Any, reduce: Any, around: Callable[[Callable[[], None]], None]) -> Iterator[None]:
        """Send its collectives to these objects, as plain sums, and run each reduction inside `around`."""
        group, post_backward = self._group, self._group.post_backward
        changes = {
            "_all_gather_comm": gather,
            "_reduce_scatter_comm": reduce,
            "post_backward": lambda *_: around(post_backward),
            "gradient_divide_factor": 1.0,
            "force_sum_reduction_for_comms": True,
            "reduce_grads": True,
        }
        with ExitStack() as stack:
            for name, value in changes.items():
                stack.enter_context(patched(group, name, value))
            yield

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep it gathered, so that the step may use its weights anywhere, in any number of passes."""
        with ExitStack() as stack:
            stack.callback(self.release)
            self.gather()
            stack.enter_context(patched(self._group, "_to_sharded", lambda: None))
            # FSDP's hook on the outputs has nothing to gather, and backward may start below it.
            stack.enter_context(patched(self._state, "_register_pre_backward_hook", lambda output: output))
            for whole in self.wholes():
                if whole.requires_grad:
                    stack.enter_context(whole.register_post_accumulate_grad_hook(self._reduce_after_backward))
            yield

    @contextmanager
    def on_demand(self, entries: Entries) -> Iterator[None]:
        """Gather it also where FSDP's hooks would not: for other ways into its graph, and for a checkpoint's replay."""
        group = self._group
        pre_forward, post_forward = group.pre_forward, group.post_forward

        def enter(*args: Any) -> Any:
            first = group._training_state.name != "FORWARD"  # a unit may have several modules
            given = pre_forward(*args)
            if first:
                entries.enter(self._before_backward)
            return given

        def leave(*args: Any) -> Any:
            entries.leave()
            return post_forward(*args)

        with ExitStack() as stack:
            stack.enter_context(patched(group, "pre_forward", enter))
            stack.enter_context(patched(group, "post_forward", leave))
            for module in group.modules:
                stack.enter_context(patched(module, "forward", self._gathering(module.forward)))
            yield

    def _before_backward(self, _: Any) -> None:
        self._state._pre_backward(None)

    def _gathering(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def gathering(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and graph.in_backward():
                self.gather()
                for member in self._members:  # a replay begins with the parameters that the first call found
                    member._setattr_on_modules(member._unsharded_param)
            return forward(*args, **kwargs)

        return update_wrapper(gathering, forward)

    def _reduce_after_backward(self, _: Tensor) -> None:
        self._group._training_state = type(self._group._training_state).PRE_BACKWARD
        self._state._register_root_post_backward_final_callback()

    def own_shard(self) -> Tensor:
        """The bytes that this rank gives to a gather, as FSDP lays them out."""
        pieces = (member._sharded_param_data.to(self._group.device, _dtype(member)) for member in self._members)
        return torch.cat([piece.view(torch.uint8) for piece in pieces])

    def empty_shard(self, used: int) -> Tensor:
        """Memory for this rank's part of a reduction."""
        members = [member for _, member in self._chosen(used)]
        size = sum(member.padded_sharded_param_size.numel() for member in members)
        return torch.empty(size, dtype=self._group._reduce_dtype or _dtype(members[0]), device=self._group.device)

    def split_shard(self, used: int, shard: Tensor) -> Iterator[tuple[int, Tensor]]:
        """The position and the sharded gradient of each parameter in the result of a reduction."""
        start = 0
        for position, member in self._chosen(used):
            piece = shard[start : start + member.sharded_size.numel()].view(member.sharded_size)
            yield position, member.to_sharded_dtensor(piece.to(local(member.sharded_param)))
            start += member.padded_sharded_param_size.numel()

    def _chosen(self, used: int) -> list[tuple[int, Any]]:
        return [(position, member) for position, member in enumerate(self._members) if used >> position & 1]


def units_of(module: nn.Module) -> list[Unit]:
    """The units of a module and its submodules."""
    states = {state_of(layer): name for name, layer in module.named_modules() if isinstance(layer, FSDPModule)}
    return [Unit(name, state, group) for state, name in states.items() for group in state._fsdp_param_groups]


def keep_whole_as_root(module: nn.Module) -> None:
    """FSDP leaves its root gathered after forward. Keep that for a module that is about to get a root above it."""
    if state_of(module)._auto_reshard_after_forward:
        module.set_reshard_after_forward(False, recurse=False)  # type: ignore[operator]


def state_of(module: Any) -> Any:
    """FSDP's record of a module that `fully_shard` was applied to."""
    return module._get_fsdp_state()


def _dtype(member: Any) -> torch.dtype:
    dtype: torch.dtype = member.param_dtype or member.orig_dtype
    return dtype
