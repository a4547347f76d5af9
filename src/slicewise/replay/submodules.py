"""Makes the submodules of a model run slice by slice while a step sees the whole batch.

The outermost submodule that the proof accepts is sliced; for one that it does not, its own submodules get their turn.
Each call is cut by its own rows, which need not be the samples of the batch.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
from slicewise.proof.proof import Prover
from slicewise.rejection import Cause, Rejected, Rejection, Restart
from slicewise.replay import candidates
from slicewise.replay.rows import Arguments, find_rows, signature
from slicewise.replay.sliced_call import Callee, RowCut, SlicedCall
from slicewise.replay.slicing import Slicing
from slicewise.state.hooks import has_backward_hooks, has_forward_hooks, is_collecting
from slicewise.state.methods import Replacement
from slicewise.state.operations import is_transformed
from slicewise.state.patch import patched

_CHECKPOINT = "torch.utils.checkpoint"


@dataclass
class _Submodule:
    name: str
    module: nn.Module
    norms: BatchNorms

    @cached_property
    def inside(self) -> list[nn.Module]:
        return list(self.module.modules())

    @cached_property
    def layers(self) -> tuple[type, ...]:
        return tuple(map(type, self.inside))

    @cached_property
    def _own_norms(self) -> list[str]:
        return self.norms.among(self.inside)

    def active_norms(self) -> list[str]:
        return [name for name in self._own_norms if self.norms.is_active(self.norms.layers[name])]


class Submodules:
    """The submodules of a model, and what the proof has found of them.

    Args:
        module: The model.
        names: The submodules to slice; by default, any that can be.
        norms: Its batch norm layers.
        spared: Layers never to slice.
        independent: Submodules that the user vouches for.
    """

    def __init__(
        self,
        module: nn.Module,
        names: Sequence[str] | None,
        norms: BatchNorms,
        spared: Iterable[nn.Module],
        independent: Sequence[nn.Module],
    ) -> None:
        self._root, self._norms, self._independent, self._named = module, norms, independent, names is not None
        self._names, self._spared = names, list(spared)
        self._find_candidates()
        self._provers: dict[Hashable, Prover] = {}
        self._objections: dict[Hashable, Rejection] = {}  # for each kind of call that runs whole
        self._refused: dict[str, str] = {}  # by name: why a replay could not serve the backward pass
        self._patches = candidates.Patches()
        self._slicing: Slicing | None = None  # while calls are to be sliced
        self._sliced: set[Hashable] = set()  # the kinds of call that have been, in this call of the step
        self._forwards: list[object] = []  # those that layers had of their own, as the step found them
        self._context = Context()  # as the step found it
        self._reporting: set[str] = set()  # the submodules whose hooks have had a collector in this call of the step

    def _find_candidates(self) -> None:
        if self._names is None:
            found = candidates.automatic(self._root)
        else:
            found = dict(pair for name in self._names for pair in candidates.by_name(self._root, name))
        self._norm_layers = self._norms.layers
        skipped = {*map(id, self._spared), *map(id, self._norm_layers.values())}
        kept = ((name, layer) for name, layer in found.items() if id(layer) not in skipped)
        self._candidates = [_Submodule(name or "forward", layer, self._norms) for name, layer in kept]

    @contextmanager
    def sliced(self, slicing: Slicing) -> Iterator[None]:
        """Slice the submodules that are called inside the block."""
        if self._norms.layers is not self._norm_layers:  # the model has been rebuilt
            self._find_candidates()
            self._provers.clear()
            self._objections.clear()
            self._refused.clear()
        self._slicing, self._context, self._reporting, self._sliced = slicing, copy_context(), set(), set()
        self._forwards = [vars(layer)["forward"] for layer in self._root.modules() if "forward" in vars(layer)]
        try:
            for sub in self._candidates:
                if self._named or not candidates.saves_nothing(sub.module):
                    # A hook on its output or on a gradient should see all rows, once.
                    hooked = has_forward_hooks([sub.module]) or has_backward_hooks([sub.module])
                    with_hooks = not hooked and sub.module is not self._root
                    self._patches.add(sub.module, partial(self._enter, sub), with_hooks)
            yield
        finally:
            self._patches.remove_all()
            self._slicing = slicing.last = None  # the last call refers back to `slicing`, and holds its inputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, sub: _Submodule, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        slicing = self._slicing
        if slicing is None or is_transformed() or self._is_overridden(sub):
            return method(*args, **kwargs)
        callee = Callee(
            sub.module,
            method,
            alone=partial(self._alone, sub),
            refuse=partial(self._keep_whole, slicing, sub),
            norms=self._norms,
            has_groups=bool(sub.active_norms()),
            is_checkpointed=_is_checkpointed(),
        )
        objection = self._plain_objection(sub, callee)
        for axis, rows in [] if objection else _ways_to_cut((args, kwargs), slicing.samples, callee.has_groups):
            kind = sub.name, sub.module.training, torch.is_grad_enabled(), callee.is_checkpointed, signature(rows)
            cut = self._objections.get(kind) or self._cut(slicing, callee, axis, rows)
            outcome = cut if isinstance(cut, Rejection) else self._try(slicing, sub, callee, cut, kind)
            if not isinstance(outcome, Rejection):
                return outcome
            objection = objection or outcome
        if objection and self._named:
            raise SlicingError(
                f"`recompute` names `{sub.name}`, which cannot run slice by slice: {objection.detail}. Name submodules "
                'that treat samples independently, or use `recompute="auto"`.'
            )
        if objection:
            slicing.objections[sub.name] = objection
        with self._patches.lifted([sub.module]):
            return method(*args, **kwargs)

    @contextmanager
    def _alone(self, sub: _Submodule) -> Iterator[None]:
        with self._patches.lifted(sub.inside), patched(self, "_slicing", None):
            yield

    def _is_overridden(self, sub: _Submodule) -> bool:
        """Whether the step has replaced the `forward` of a layer inside. A replay might find the old one back."""
        own = (vars(layer).get("forward") for layer in sub.inside if not isinstance(layer, _BatchNorm))
        return any(not isinstance(forward, Replacement | None) and forward not in self._forwards for forward in own)

    def _cut(self, slicing: Slicing, callee: Callee, axis: int, rows: Samples) -> RowCut | Rejection:
        limit = slicing.in_rows(slicing.size, rows.count)
        if not callee.has_groups:
            return RowCut(rows, axis, limit, SliceConstraints(), None)
        samples = self._norms.samples  # there are none if the batch cannot be cut, and groups are then made of rows
        if samples and rows.count % samples:
            return Rejection(Cause.BATCH_NORM, "it has batch norm, and not the same number of rows for each sample")
        per_sample = rows.count // samples if samples else None
        constraints = SliceConstraints((self._norms.ghost or 1) * (per_sample or 1), 2)
        return RowCut(rows, axis, max(limit, int(slicing.size * rows.count / slicing.samples)), constraints, per_sample)

    def _prover(self, sub: _Submodule, kind: Hashable) -> Prover:
        if kind not in self._provers:
            independent = [layer for layer in self._independent if layer in sub.inside]
            self._provers[kind] = Prover(sub.module, independent, closes_over=True)
        return self._provers[kind]

    def _try(self, slicing: Slicing, sub: _Submodule, callee: Callee, cut: RowCut, kind: Hashable) -> Any:
        """The output of a call in slices, or the `Rejection` that holds for its kind from here on."""
        slicing.most_rows = max(slicing.most_rows, cut.rows.count)
        if slicing.last is not None:
            slicing.last.drop()
        prover = self._prover(sub, kind)
        call = SlicedCall(callee, cut, prover, slicing)

        def shrink(_: Exception) -> bool:
            nonlocal call, cut
            if slicing.can_restart() or (finer := cut.halved()) is None:
                return False
            call.undo()
            call, cut = SlicedCall(callee, finer, prover, slicing), finer
            return True

        try:
            output, slicing.last = retry_smaller(lambda: call.run(slicing.keep_last), shrink, slicing.device)
        except Rejected as rejected:
            self._objections[kind] = replace(rejected.rejection, error=None)
        else:
            self._sliced.add(kind)
            slicing.note(sub.name, call.slices, size_of(tree.tensors(output, True), slicing.device))
            return output
        # A checkpoint that makes an earlier call again would not find what that has saved.
        if call.has_leaked() or (kind in self._sliced and slicing.can_restart()):
            self._restart(slicing, sub)
        return self._objections[kind]

    def _restart(self, slicing: Slicing, sub: _Submodule) -> None:
        if not slicing.can_restart():
            raise SlicingError(
                f"A hook has come to keep a tensor of `{sub.name}`, which has run in slices, and the step cannot be "
                "run again. Name other submodules with `recompute=[...]`."
            )
        raise Restart(f"`{sub.name}` has turned out to need all its rows")

    def _keep_whole(self, slicing: Slicing, sub: _Submodule, reason: str) -> None:
        """Its like are refused with it, or a stack of them would have the step start again for each."""
        self._refused.update((other.name, reason) for other in self._candidates if other.layers == sub.layers)
        if slicing.can_restart():
            raise Restart(f"`{sub.name}` {reason}")

    def _plain_objection(self, sub: _Submodule, callee: Callee) -> Rejection | None:
        """What speaks against slicing a submodule, and needs no trace."""
        if sub.name in self._refused:
            return Rejection(Cause.UNREADABLE_LOSS, f"it {self._refused[sub.name]}")
        for name in sub.active_norms():
            if not self._norms.ghost or isinstance(self._norms.layers[name], nn.SyncBatchNorm):
                return Rejection(Cause.BATCH_NORM, f"it has batch norm (`{name}`)")
            if callee.is_checkpointed:
                return Rejection(Cause.BATCH_NORM, f"the checkpoint around it moves the statistics of `{name}` twice")
        if callee.is_checkpointed and _checkpoint_is_selective():
            return Rejection(Cause.CHANGES_STATE, "a selective checkpoint around it keeps the results of operations")
        # A checkpoint repeats a call after its caller has stopped collecting. Its own hooks stay outside the slices.
        if sub.name in self._reporting or (is_collecting(self._context) and has_forward_hooks(sub.inside[1:])):
            self._reporting.add(sub.name)
            return Rejection(Cause.HOOK, "it has hooks inside that may collect outputs, such as hidden states")
        if has_backward_hooks(sub.inside[1:]):
            return Rejection(Cause.HOOK, "it has a backward hook inside, which would see the gradient of one slice")
        if parametrize._cache_enabled and any(map(parametrize.is_parametrized, sub.inside)):
            return Rejection(
                Cause.CHANGES_STATE, "it uses weights from `parametrize.cached`, which backward would lack"
            )
        return None


def _is_checkpointed() -> bool:
    """Whether `torch.utils.checkpoint` takes the tensors that are saved here."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == _CHECKPOINT


def _checkpoint_is_selective() -> bool:
    return any(type(mode).__module__ == _CHECKPOINT for mode in _get_current_dispatch_mode_stack())


def _ways_to_cut(arguments: Arguments, samples: int, normed: bool) -> list[tuple[int, Samples]]:
    """The axes that may hold the rows of a call, the likelier first. Batch norm has them on the first."""
    first, second = find_rows(arguments, 0), None if normed else find_rows(arguments, 1)
    ways = [(0, first)] if first else []
    # One sample may hold tiles there. With fewer dimensions those are the positions of a sequence.
    if second and (samples == second.count or (samples == 1 and getattr(second.columns[0].value, "ndim", 0) > 3)):
        ways.append((1, second))
    return sorted(ways, key=lambda way: way[1].count != samples)
