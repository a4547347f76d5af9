"""Makes the submodules of a model run slice by slice while a step sees the whole batch.

The outermost submodule that the proof accepts is sliced; for one that it does not, its own submodules get their turn.
Each call is cut by its own rows, which need not be the samples of the batch. Where a slice is to hold less than one
row, the call is cut by tokens instead; or else row by row, while the submodules inside it are cut by tokens.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import Context, copy_context
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from slicewise.batch import tree
from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.samples import Samples
from slicewise.errors import SlicingError
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.memory.holdings import size_of
from slicewise.memory.oom import retry_smaller
from slicewise.proof.declared import following
from slicewise.proof.proof import Prover
from slicewise.rejection import Cause, Rejected, Rejection, Restart
from slicewise.replay.blocks import sliceable_layers
from slicewise.replay.chains import Chains
from slicewise.replay.interception import CallPatches, outside_compiler
from slicewise.replay.rows import MOST_VIEWS, Arguments, sample_axes, signature, token_axes
from slicewise.replay.saved import top_pack_hook
from slicewise.replay.savings import name_of
from slicewise.replay.sliced_call import Callee, RowCut, SlicedCall
from slicewise.replay.slicing import Slicing
from slicewise.state import graph
from slicewise.state.hooks import has_backward_hooks, has_forward_hooks, is_collecting
from slicewise.state.operations import is_transformed
from slicewise.state.patch import patched

_CHECKPOINT = "torch.utils.checkpoint"


class Submodules:
    """The submodules of a model, and what the proof has found of them.

    Args:
        module: The model.
        names: The submodules to slice; by default, any that can be.
        norms: Its batch norm layers.
        spared: Layers never to slice.
        independent: Submodules that the user vouches for.

    Attributes:
        chains: Makes one call of a run of them.
    """

    def __init__(
        self,
        module: nn.Module,
        names: Sequence[str] | None,
        norms: BatchNorms,
        spared: Iterable[nn.Module],
        independent: Sequence[nn.Module],
    ) -> None:
        self._root, self._names, self._norms, self._independent = module, names, norms, independent
        self._spared, self.chains = set(spared), Chains(module)
        self._provers: dict[Hashable, Prover] = {}
        self._objections: dict[Hashable, Rejection] = {}  # for each kind of call that runs whole
        self._unrepeatable: dict[tuple[type, ...], str] = {}  # by the classes of a submodule's layers: why
        self._interception = CallPatches({}, self._enter)
        self._slicing: Slicing | None = None  # while calls are to be sliced
        self._sliced: set[Hashable] = set()  # the kinds of call that have been, in this call of the step
        self._context = Context()  # as the step found it
        self._reporting: set[str] = set()  # the submodules whose hooks have had a collector in this call of the step

    @contextmanager
    def sliced(self, slicing: Slicing) -> Iterator[None]:
        """Slice the submodules that are called inside the block."""
        chosen = {name_of(block): self.chains.module(block) for block in slicing.blocks}
        found = (chosen or sliceable_layers(self._root, self._names)).items()
        layers = {name: one for name, one in found if one not in self._spared and not isinstance(one, _BatchNorm)}
        self._context, self._reporting, self._sliced = copy_context(), set(), set()
        with (
            CallPatches(layers, self._enter, self._entries) as self._interception,
            self.chains.joined(slicing.blocks, lambda: self._slicing is not None),
            patched(self, "_slicing", slicing),
        ):
            yield

    def _entries(self, layer: nn.Module) -> list[str]:
        """A hook on its output or on a gradient should see all rows, once. Other hooks run with each slice."""
        if layer is self._root or has_forward_hooks([layer]) or has_backward_hooks([layer]):
            return ["forward"]
        return ["forward", outside_compiler(layer, "_call_impl")]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, name: str, layer: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        slicing, inside = self._slicing, list(layer.modules())
        if slicing is None or is_transformed():
            return method(*args, **kwargs)
        name, norms = name or "forward", self._norms
        callee = Callee(
            name,
            layer,
            inside,
            method,
            alone=partial(self._alone, inside),
            failure=partial(self._failure, slicing, name, inside),
            norms=norms,
            active_norms=[norm for norm in norms.among(inside) if norms.is_active(norms.layers[norm])],
            is_checkpointed=slicing.is_nested or getattr(top_pack_hook(), "__module__", None) == _CHECKPOINT,
        )
        objection = self._plain_objection(callee, slicing.norm_passes)
        for axis, rows in [] if objection else _ways_to_cut((args, kwargs), slicing, callee.has_groups):
            manner = layer.training, torch.is_grad_enabled(), callee.is_checkpointed, slicing.size < 1
            kind = name, id(layer), manner, signature(rows)
            cut = self._objections.get(kind) or self._cut(slicing, callee, axis, rows)
            outcome = cut if isinstance(cut, Rejection) else self._try(slicing, callee, cut, kind)
            if not isinstance(outcome, Rejection):
                return outcome
            objection = objection or outcome
        if objection and self._names is not None:
            raise SlicingError(
                f"`recompute` names `{name}`, which cannot run slice by slice: {objection.detail}. Name submodules "
                'that treat samples independently, or use `recompute="auto"`.'
            )
        if objection:
            slicing.objections[name] = objection
        with self._interception.lifted([layer]):
            return method(*args, **kwargs)

    @contextmanager
    def _alone(self, inside: list[nn.Module]) -> Iterator[None]:
        with self._interception.lifted(inside), patched(self, "_slicing", None):
            yield

    @contextmanager
    def _nested(self, slicing: Slicing, module: nn.Module, share: float) -> Iterator[None]:
        """Surrounds all that runs a module row by row. The submodules inside get this `share` of a row at a time."""
        with (
            self._interception.lifted([module]),
            patched(slicing, "samples", 1),
            patched(slicing, "size", share),
            patched(slicing, "is_nested", True),
        ):
            yield

    def _cut(self, slicing: Slicing, callee: Callee, axis: int, rows: Samples) -> RowCut | Rejection:
        wanted = slicing.rows_in_slice(rows.count)
        limit = max(1, int(wanted))
        if callee.needs_passes and limit >= rows.count:
            return Rejection(Cause.BATCH_NORM, "it has batch norm, and its rows make up one slice")
        if not callee.has_groups:
            can_nest = slicing.by_tokens and not (slicing.is_nested or callee.active_norms or self._names)
            return RowCut(rows, axis, limit, SliceConstraints(), can_nest=can_nest and not slicing.blocks)
        samples = self._norms.samples  # there are none if the batch cannot be cut, and groups are then made of rows
        if samples and rows.count % samples:
            return Rejection(Cause.BATCH_NORM, "it has batch norm, and not the same number of rows for each sample")
        per_sample = rows.count // samples if samples else None
        constraints = SliceConstraints((self._norms.ghost or 1) * (per_sample or 1), 2)
        return RowCut(rows, axis, max(limit, int(slicing.size * rows.count / slicing.samples)), constraints, per_sample)

    def _try(self, slicing: Slicing, callee: Callee, cut: RowCut, kind: Hashable) -> Any:
        """The output of a call in slices, or the `Rejection` that holds for its kind from here on."""
        if cut.can_nest and (share := slicing.rows_in_slice(cut.rows.count)) < 1:
            callee = replace(callee, alone=partial(self._nested, slicing, callee.module, share))
            cut = replace(cut, is_outer=True)
        if kind not in self._provers:
            independent = [layer for layer in self._independent if layer in callee.inside]
            self._provers[kind] = Prover(callee.module, independent, closes_over=True)
        trace, is_replay = following(), kind in self._sliced and graph.in_backward()
        call: SlicedCall

        def shrink(_: Exception) -> bool:
            nonlocal call, cut
            if slicing.can_restart() or (finer := cut.halved()) is None:
                return False
            call.undo()
            call, cut = SlicedCall(callee, finer, self._provers[kind], slicing), finer
            return True

        try:
            with trace.pausing() if trace else nullcontext():
                call = SlicedCall(callee, cut, self._provers[kind], slicing)
                output = retry_smaller(lambda: call.run(is_replay), shrink, slicing.device)
        except Rejected as rejected:
            self._objections[kind] = replace(rejected.rejection, error=None)
        else:
            self._sliced.add(kind)
            if trace:
                call.show(trace, cut.rows, output)
            slicing.note(callee.name, call.slices, size_of(tree.tensors(output, True), slicing.device), call.held)
            if call.norms:
                slicing.norm_calls[callee.name] = len(call.norms.calls)
            return output
        # A checkpoint that makes an earlier call again would not find what that has saved.
        if call.has_leaked() or (kind in self._sliced and slicing.can_restart()):
            raise _restart(slicing, f"`{callee.name}` has turned out to need all its rows")
        return self._objections[kind]

    def _failure(self, slicing: Slicing, name: str, inside: list[nn.Module], reason: str) -> BaseException:
        """Its like are refused with it, or a stack of them would have the step start again for each."""
        self._unrepeatable[tuple(map(type, inside))] = reason
        return _restart(slicing, f"`{name}` {reason}")

    def _plain_objection(self, callee: Callee, norm_passes: bool) -> Rejection | None:
        """What speaks against slicing a submodule, and needs no trace."""
        if reason := self._unrepeatable.get(tuple(map(type, callee.inside))):
            return Rejection(Cause.UNREADABLE_LOSS, f"it {reason}")
        if any(hasattr(type(layer), "_get_fsdp_state") for layer in callee.inside[1:]):
            return Rejection(Cause.COLLECTIVE, "it has blocks inside whose weights FSDP gathers")
        for name in callee.active_norms:
            if isinstance(self._norms.layers[name], nn.SyncBatchNorm):
                return Rejection(
                    Cause.BATCH_NORM, f"it has a SyncBatchNorm (`{name}`), and only plain batch norm can run in slices"
                )
            if callee.needs_passes and not norm_passes:
                return Rejection(Cause.BATCH_NORM, f"it has batch norm (`{name}`)")
            if callee.is_checkpointed:
                return Rejection(Cause.BATCH_NORM, f"the checkpoint around it moves the statistics of `{name}` twice")
        if callee.is_checkpointed and _checkpoint_is_selective():
            return Rejection(Cause.CHANGES_STATE, "a selective checkpoint around it keeps the results of operations")
        # A checkpoint repeats a call after its caller has stopped collecting. Its own hooks stay outside the slices.
        if callee.name in self._reporting or (is_collecting(self._context) and has_forward_hooks(callee.inside[1:])):
            self._reporting.add(callee.name)
            return Rejection(Cause.HOOK, "it has hooks inside that may collect outputs, such as hidden states")
        if has_backward_hooks(callee.inside[1:]):
            return Rejection(Cause.HOOK, "it has a backward hook inside, which would see the gradient of one slice")
        if parametrize._cache_enabled and any(map(parametrize.is_parametrized, callee.inside)):
            return Rejection(Cause.CHANGES_STATE, "it uses weights from `parametrize.cached`, which a replay lacks")
        return None


def _restart(slicing: Slicing, reason: str) -> BaseException:
    if slicing.can_restart():
        return Restart(reason)
    return SlicingError(
        f"{reason}. It ran in slices, and the step cannot run again. Name other submodules with `recompute=[...]`."
    )


def _checkpoint_is_selective() -> bool:
    return any(type(mode).__module__ == _CHECKPOINT for mode in _get_current_dispatch_mode_stack())


def _ways_to_cut(arguments: Arguments, slicing: Slicing, has_groups: bool) -> list[tuple[int, Samples]]:
    """The axes that may hold the rows of a call, the likelier first. Ghost groups have them on the first."""
    if slicing.is_nested:  # the axis of the samples is longer than 1 in a probe
        return token_axes(arguments, 0, MOST_VIEWS + 1)
    ways = sample_axes(arguments, slicing.samples)
    if has_groups:
        return [(axis, rows) for axis, rows in ways if axis == 0]
    is_image = next((tensor.ndim for tensor in tree.tensors(arguments)), 0) > 3
    if not ((slicing.samples == 1 or slicing.size < 1) and (slicing.by_tokens or is_image)):
        return ways
    tokens = [way for way in token_axes(arguments, 1, 2) if way[0] not in dict(ways)]
    return tokens + ways if ways and slicing.rows_in_slice(ways[0][1].count) < 1 else ways + tokens
