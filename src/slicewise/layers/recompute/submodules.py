"""Makes the submodules of a model run slice by slice while a step sees the whole batch.

The outermost submodule that passes its check is sliced; for one that does not, its own submodules get their turn.
Each call is cut by its own rows, which need not be the samples of the batch.
"""

import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from slicewise.batch import tree
from slicewise.batch.cuts import SliceConstraints
from slicewise.batch.samples import Samples
from slicewise.errors import Notices, SlicingError
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.layers.recompute import candidates
from slicewise.layers.recompute.independence import Check
from slicewise.layers.recompute.rows import Arguments, find_rows, signature
from slicewise.layers.recompute.sliced_call import SlicedCall, SlicesDisagree, Unforeseen
from slicewise.layers.recompute.slicing import Restart, Slicing
from slicewise.layers.recompute.verdict import Verdict
from slicewise.memory.holdings import size_of
from slicewise.memory.oom import is_out_of_memory, retry_smaller
from slicewise.state.hooks import has_backward_hooks, has_forward_hooks, is_collecting
from slicewise.state.methods import Replacement
from slicewise.state.operations import is_transformed
from slicewise.state.patch import patched
from slicewise.torch_names import _BatchNorm

__all__ = ["Restart", "Slicing", "Submodules"]

_CHECKED_ROWS, _ROUNDS = 6, 4
_CHECKED_SAMPLES = 7  # all of whose rows are compared, in value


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
    """The submodules of a model, and what their checks found.

    Args:
        module: The model.
        names: The submodules to slice; by default, any that can be.
        norms: Its batch norm layers.
        spared: Layers never to slice.
        notices: For warnings.
    """

    def __init__(
        self,
        module: nn.Module,
        names: Sequence[str] | None,
        norms: BatchNorms,
        spared: Iterable[nn.Module],
        notices: Notices,
    ) -> None:
        self._root, self._norms, self._notices, self._named = module, norms, notices, names is not None
        self._names, self._spared = names, list(spared)
        self._find_candidates()
        self._verdicts: dict[Any, Verdict] = {}
        self._graphs: dict[Any, set[Hashable]] = {}  # they outlast a verdict: a loop's are many, and dear to check
        self._passed: set[tuple[type, ...]] = set()  # the layers of each submodule that has passed a check
        self._refused: dict[int, str] = {}  # by id: why a replay could not serve the backward pass
        self._patches = candidates.Patches()
        self._chance = random.Random(0)
        self._busy = False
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

    def check_again(self) -> None:
        """Forget the checks that passed. Weights that start at zero can hide a mixing of samples."""
        self._verdicts = {key: verdict for key, verdict in self._verdicts.items() if verdict.lasting}
        self._passed.clear()
        for graphs in filter(None, self._graphs.values()):  # so a loop's graphs are checked too, a pair at a time
            graphs.pop()

    def warn_of_unchecked(self, slicing: Slicing) -> None:
        """After a real run, name the submodules that were sliced on trust."""
        for name in slicing.unchecked:
            self._notices.warn(
                f"`{name}` runs in slices, but could not be checked for mixing samples, since a call on two of them "
                "does not fit. The gradient is right only if it treats them independently."
            )

    @contextmanager
    def sliced(self, slicing: Slicing) -> Iterator[None]:
        """Slice the submodules that are called inside the block."""
        if self._norms.layers is not self._norm_layers:  # the model has been rebuilt
            self._find_candidates()
            self.check_again()
        self._context, self._reporting = copy_context(), set()
        self._forwards = [vars(layer)["forward"] for layer in self._root.modules() if "forward" in vars(layer)]
        try:
            for sub in self._candidates:
                if self._named or not candidates.saves_nothing(sub.module):
                    # A hook on its output or on a gradient should see all rows, once.
                    hooked = has_forward_hooks([sub.module]) or has_backward_hooks([sub.module])
                    with_hooks = not hooked and sub.module is not self._root
                    self._patches.add(sub.module, partial(self._enter, slicing, sub), with_hooks)
            yield
        finally:
            self._patches.remove(sub.module for sub in self._candidates)
            slicing.last = None  # it refers back to `slicing`, and holds the inputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, slicing: Slicing, sub: _Submodule, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._busy or is_transformed() or self._is_overridden(sub):
            return call(*args, **kwargs)

        def unsliced(*args: Any, **kwargs: Any) -> Any:
            try:
                with self._patches.lifted(sub.inside), patched(self, "_busy", True):
                    return call(*args, **kwargs)
            except Exception as error:
                slicing.failed_inside |= is_out_of_memory(error)
                raise

        while sliced := self._plan(slicing, sub, unsliced, (args, kwargs)):
            if self._spares_norms(slicing, sub, sliced):
                return unsliced(*args, **kwargs)
            try:
                return self._run(slicing, sub, sliced)
            except SlicesDisagree as objection:
                sliced.verdict.objection = str(objection)
                continue
            except Unforeseen as error:
                news = error.with_traceback(None)  # which would hold the outputs of the slices
            found = self._check(slicing, sub, unsliced, sliced.rows, news.suspects)
            sliced.verdict.objection = found.objection
            sliced.verdict.stateful |= found.stateful or news.stateful
            sliced.verdict.cleared |= news.traits
            if found.objection is None:
                sliced.verdict.graphs |= news.graphs
            sliced.verdict.arithmetic |= found.arithmetic
            if found.leaks and slicing.can_restart():
                raise Restart
        with self._patches.lifted([sub.module]):
            return call(*args, **kwargs)

    def _is_overridden(self, sub: _Submodule) -> bool:
        """Whether the step has replaced the `forward` of a layer inside. A replay might find the old one back."""
        own = (vars(layer).get("forward") for layer in sub.inside if not isinstance(layer, _BatchNorm))
        return any(not isinstance(forward, Replacement | None) and forward not in self._forwards for forward in own)

    def _plan(self, slicing: Slicing, sub: _Submodule, call: Any, arguments: Arguments) -> SlicedCall | None:
        """The way to slice a call, or None if there is none."""
        normed = sub.active_norms()
        if normed and not (self._norms.ghost or slicing.split_norms):
            slicing.objections[sub.name] = f"has batch norm (`{normed[0]}`)"
            return None
        objection = self._plain_objection(sub, normed)
        for axis, rows in [] if objection else _ways_to_cut(arguments, slicing.samples, bool(normed)):
            verdict = self._verdict(slicing, sub, call, rows)
            if verdict.objection is None:
                # Ghost groups are made of the samples of the scope, which has none if the batch cannot be cut.
                samples = self._norms.samples
                per_sample = rows.count // samples if samples and not rows.count % samples else None
                limit, constraints = slicing.in_rows(slicing.size, rows.count), SliceConstraints(1, 2 if normed else 1)
                if normed and self._norms.ghost:
                    constraints = SliceConstraints(self._norms.ghost * (per_sample or 1), 2)
                    limit = max(limit, int(slicing.size * rows.count / slicing.samples))
                context = self._norms, slicing.device, slicing.may_shrink, partial(self._keep_whole, slicing, sub)
                return SlicedCall(sub.module, call, rows, axis, verdict, limit, constraints, per_sample, *context)
            objection = objection or verdict.objection
        if objection and self._named:
            raise SlicingError(
                f"`recompute` names `{sub.name}`, which cannot run slice by slice: it {objection}. Name submodules "
                'that treat samples independently, or use `recompute="auto"`.'
            )
        if objection:
            slicing.objections[sub.name] = objection
        return None

    def _keep_whole(self, slicing: Slicing, sub: _Submodule, reason: str) -> None:
        """Its like are refused with it, or a stack of them would have the step start again for each."""
        alike = (other for other in self._candidates if other.layers == sub.layers)
        self._refused.update((id(layer), reason) for other in alike for layer in other.inside)
        if slicing.can_restart():
            raise Restart

    def _plain_objection(self, sub: _Submodule, normed: list[str]) -> str | None:
        """What speaks against slicing a submodule before any check."""
        if id(sub.module) in self._refused:
            return self._refused[id(sub.module)]
        for name in normed:
            if isinstance(self._norms.layers[name], nn.SyncBatchNorm):
                return f"has a SyncBatchNorm (`{name}`)"
        # A checkpoint repeats a call after its caller has stopped collecting. Its own hooks stay outside the slices.
        if sub.name in self._reporting or (is_collecting(self._context) and has_forward_hooks(sub.inside[1:])):
            self._reporting.add(sub.name)
            return "has hooks inside that may collect outputs, such as hidden states"
        if not self._named and has_backward_hooks(sub.inside[1:]):
            return "has a backward hook inside, which would see the gradient of one slice"
        if parametrize._cache_enabled and any(map(parametrize.is_parametrized, sub.inside)):
            return "uses weights from `parametrize.cached`, which are gone by the time of backward"
        return None

    def _spares_norms(self, slicing: Slicing, sub: _Submodule, sliced: SlicedCall) -> bool:
        """Whether a submodule is to run whole, so that its batch norm sees all rows.

        It may if all that run whole for this reason take no more memory than one slice of an earlier submodule.
        """
        row_bytes = sliced.verdict.row_bytes
        if row_bytes is None:
            return False
        whole = row_bytes * sliced.rows.count
        if sub.active_norms() and not self._named and 0 < whole <= slicing.largest_slice - slicing.kept_whole:
            slicing.kept_whole += whole
            slicing.objections[sub.name] = "has batch norm, and is small enough to run whole"
            return True
        slicing.largest_slice = max(slicing.largest_slice, row_bytes * min(sliced.limit, sliced.rows.count))
        return False

    def _run(self, slicing: Slicing, sub: _Submodule, sliced: SlicedCall) -> Any:
        slicing.most_rows = max(slicing.most_rows, sliced.rows.count)
        if slicing.last is not None:
            slicing.last.drop()

        def shrink(_: Exception) -> bool:
            if slicing.can_restart() or sliced.limit <= sliced.constraints.smallest:
                return False
            sliced.undo()
            sliced.limit = min(sliced.limit, sliced.rows.count) // 2
            return True

        output, slicing.last = retry_smaller(partial(sliced.run, slicing.keep_last), shrink, slicing.device)
        name = sub.name
        slicing.sliced[name] = None
        if not sliced.verdict.checked:
            slicing.unchecked[name] = None
        slicing.rows.setdefault(name, []).extend(map(len, sliced.slices))
        slicing.outputs[name] = slicing.outputs.get(name, 0) + size_of(tree.tensors(output, True), slicing.device)
        if len(sliced.slices) > 1 and not self._norms.ghost:
            slicing.norms_split += [norm for norm in sub.active_norms() if norm not in slicing.norms_split]
        return output

    def _verdict(self, slicing: Slicing, sub: _Submodule, call: Any, rows: Samples) -> Verdict:
        key = sub.name, sub.module.training, torch.is_grad_enabled(), signature(rows)
        if key not in self._verdicts:
            self._verdicts[key] = self._check(slicing, sub, call, rows)
            self._verdicts[key].graphs = self._graphs.setdefault(key, set())
            if self._verdicts[key].leaks and slicing.can_restart():
                raise Restart
        return self._verdicts[key]

    def _check(
        self, slicing: Slicing, sub: _Submodule, call: Any, rows: Samples, suspects: tuple[range, range] | None = None
    ) -> Verdict:
        """Check a few rows, and fewer while memory runs out; at last two rows without gradients."""
        slicing.checked, failed_inside = True, slicing.failed_inside
        weigh = not self._norms.ghost and self._norms.any_active()
        known = sub.layers in self._passed  # the blocks of a stack run the same code
        rounds = 1 if known else _ROUNDS
        check = Check(sub.module, call, rows, slicing.device, slicing.logs, self._chance, rounds, suspects, weigh)
        count = min(slicing.in_rows(slicing.fits, rows.count), rows.count)
        count = min(count, len(suspects[0]) + len(suspects[1]) if suspects else _CHECKED_ROWS)
        neighbours = min(max(2, slicing.in_rows(min(slicing.fits, _CHECKED_SAMPLES), rows.count)), rows.count)
        if suspects or (known and rows.count == slicing.samples):
            neighbours = 0

        def attempt() -> Verdict | None:
            with self._norms.fixed():
                return check.run(max(count, 2), count > 1, neighbours) if count else None

        def shrink(_: Exception) -> bool:
            nonlocal count, neighbours
            if neighbours <= 2 * count:
                count //= 2
            neighbours, slicing.failed_inside = min(neighbours, max(2, neighbours // 2)), failed_inside
            return True

        verdict = retry_smaller(attempt, shrink, slicing.device)
        if verdict is None:  # what spoke against its other calls is then all that is known
            earlier = (known.objection for key, known in self._verdicts.items() if key[0] == sub.name and known.lasting)
            return Verdict(next(earlier, None), checked=False)
        if verdict.objection is None:
            self._passed.add(sub.layers)
        return verdict


def _ways_to_cut(arguments: Arguments, samples: int, normed: bool) -> list[tuple[int, Samples]]:
    """The axes that may hold the rows of a call, the likelier first. Batch norm has them on the first."""
    first, second = find_rows(arguments, 0), None if normed else find_rows(arguments, 1)
    ways = [(0, first)] if first else []
    # One sample may hold tiles there. With fewer dimensions those are the positions of a sequence, and a check on a
    # few of them says too little about all: such a sample is checkpointed instead.
    if second and (samples == second.count or (samples == 1 and getattr(second.columns[0].value, "ndim", 0) > 3)):
        ways.append((1, second))
    return sorted(ways, key=lambda way: way[1].count != samples)
