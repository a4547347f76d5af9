"""Runs a function on several slices, dropping each slice's graph and making it again in backward.

A checkpoint around each slice would keep every slice's graph, and autograd would sum their gradients in the precision
of the weights. Nor could a replay be cut finer when memory runs out, or a gradient penalty run in slices.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef
from typing_extensions import override

from slicewise.batch import tree
from slicewise.errors import SlicingError
from slicewise.layers.batchnorm.whole import Gathered, WholeBatchNorms
from slicewise.memory.oom import retry_smaller
from slicewise.memory.repeats import Repeats
from slicewise.replay.excerpts import differ, excerpt_of
from slicewise.replay.recorded import RecordedCall
from slicewise.replay.saved import is_dense
from slicewise.replay.stand_ins import Closure, StandIns
from slicewise.state import graph
from slicewise.state.gradients import GradientSums

T = TypeVar("T")

Copy = Callable[[int, int, Tensor], Tensor]
"""Takes the position of a slice, that of a tensor among its outputs, and the tensor."""


class ReachesOutside(SlicingError):
    """The function used a tensor from an older graph that is not among its arguments."""


@dataclass
class SliceFunction:
    """A function of one slice. Most of these take the position of the slice first.

    Attributes:
        run: Takes its arguments.
        again: The same, for a replay.
        failure: Takes why no replay can serve a backward pass, and gives what to raise.
        closure: Look for tensors from an older graph that the function closes over. It costs time.
        compares: The first slice's replay is compared with its first run, which is a host-device sync.
        shrink: Makes `again` need less memory and returns True, if it can.
        starting: Surrounds the first run of a slice.
        replaying: Surrounds the whole backward pass.
        differentiating: Surrounds the backward pass through the graph of a slice.
        norms: Its batch norm, if that takes the statistics of all slices.
    """

    run: Callable[[int, Any], Any]
    again: Callable[[int, Any], Any]
    failure: Callable[[str], BaseException]
    closure: bool = False
    compares: bool = True
    shrink: Callable[[], bool] = lambda: False
    starting: Callable[[int], AbstractContextManager[Any]] = nullcontext
    replaying: Callable[[], AbstractContextManager[Any]] = nullcontext
    differentiating: Callable[[int], AbstractContextManager[Any]] = nullcontext
    norms: WholeBatchNorms | None = None


@dataclass
class _FirstRun:
    """What the forward pass of one slice did.

    Attributes:
        leaves: Weak references to the tensors that get gradients from it. Those that the function made for itself,
            to differentiate by, go with its graph.
        closed_over: The ids of the computed tensors that it used besides its arguments.
        outputs: The number of its differentiable outputs.
    """

    leaves: list[WeakIdRef]
    closed_over: set[int]
    outputs: int

    def targets(self) -> list[Tensor]:
        return [leaf for reference in self.leaves if (leaf := reference()) is not None]


class SliceReplay:
    """One call of a function on several slices, each of which is a piece of the `call` and has one of the `parts`."""

    def __init__(self, function: SliceFunction, call: RecordedCall, parts: Sequence[Any]) -> None:
        self._function, self._call, self._parts = function, call, list(parts)
        self._first_runs: list[_FirstRun] = []
        self._stand_ins = StandIns()
        self._targets: list[Tensor] = []
        self._versions: list[int] = []
        self._excerpts: list[Tensor] | None = None  # of the first slice's outputs
        self._reentrant = self._random = False
        self._emptied: list[Tensor] = []
        self._fetch: Callable[[], list[Tensor]] = list

    def forward(self, copy: Copy = lambda index, position, tensor: tensor.clone()) -> list[Any]:
        """The output of each slice, differentiable with respect to everything that the function used.

        Each tensor in it is a `copy`. A CUDA graph would write the next slice's output to the same place, and a view
        would keep a whole activation alive.
        """
        if torch.is_grad_enabled():
            self._parts = [tree.map_tensors(part, self._stand_ins.leaf) for part in self._parts]
        outputs = self._each(range(len(self._parts)), partial(self._output, copy=copy))
        if self._function.norms and self._function.norms.calls:
            self._normalise(self._function.norms, outputs)
        flat = [tensor for output in outputs for tensor in _differentiable(output)]
        if not flat or not self._first_runs:
            return outputs
        self._random = bool(self._call.surroundings[0].generators.moved())
        self._targets = _distinct([leaf for first in self._first_runs for leaf in first.targets()])
        self._versions = [target._version for target in self._targets]
        sources = [self._stand_ins.source(target) for target in self._targets]
        # The view lets an enclosing replay see the use of a tensor that it closes over as well.
        inputs = [t if source is t else source.view_as(t) for source, t in zip(sources, self._targets, strict=True)]
        attach: Callable[..., tuple[Tensor, ...]] = _Attach.apply
        attached = iter(attach(self, [tensor.detach() for tensor in flat], *inputs))
        return [tree.map_tensors(out, lambda t: next(attached) if t.requires_grad else t, True) for out in outputs]

    def release(self, paths: Sequence[tree.Path], fetch: Callable[[], Sequence[Any]]) -> None:
        """After the forward pass, let go of the computed tensors at some paths. `fetch` gives the parts again."""
        self._emptied = [tree.at(part, path) for part in self._parts for path in paths]
        self._fetch = lambda: [tree.at(part, path) for part in fetch() for path in paths]
        for leaf in self._emptied:
            self._stand_ins.empty(leaf)

    def backward(self, gradients: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
        """The gradient of each input, given that of each output."""
        if self._call.is_spoilt or self._versions != [target._version for target in self._targets]:
            raise self._function.failure("had a parameter or an input changed in place before its backward pass")
        if any(gradient is not None and _is_vectorized(gradient) for gradient in gradients):
            raise self._function.failure("gets batched gradients, from `is_grads_batched` or `vectorize`")
        if self._function.norms and self._function.norms.calls and (self._reentrant or torch.is_grad_enabled()):
            raise self._function.failure("has batch norm, and a reentrant checkpoint or a gradient of its gradient")
        remaining = iter(gradients)
        by_slice = [[next(remaining) for _ in range(first.outputs)] for first in self._first_runs]
        backward = self._differentiable_backward if torch.is_grad_enabled() else self._backward

        def attempt() -> list[Tensor | None]:
            with self._function.replaying():
                return backward(by_slice, wanted)

        with self._filled():
            return retry_smaller(attempt, lambda _: self._shrink(), self._call.device)

    def _each(self, indices: Sequence[int], function: Callable[[int], T]) -> list[T]:
        """One pass over some slices."""
        results, repeats = [], Repeats(len(indices))
        for index in indices:
            with repeats.one(self._parts[index]):
                results.append(function(index))
        return results

    @contextmanager
    def _filled(self) -> Iterator[None]:
        for leaf, source in zip(self._emptied, self._fetch(), strict=True):
            self._stand_ins.fill(leaf, source)
        yield
        if not torch.is_grad_enabled():  # or else the graph of this backward pass needs them
            for leaf in self._emptied:
                self._stand_ins.empty(leaf)

    def _normalise(self, norms: WholeBatchNorms, outputs: list[Any]) -> None:
        """Find the moments of the whole batch, and overwrite the outputs of the first pass, which had other ones."""

        def run(index: int, has_graph: bool = torch.is_grad_enabled()) -> list[Tensor]:
            with torch.set_grad_enabled(has_graph):
                return [t.detach() for t in tree.tensors(self._run(self._function.again, index)[0], objects=True)]

        def gather(index: int) -> None:
            with suppress(Gathered), self._call.repeated(partial(run, index), index):
                pass

        for _ in norms.passes_for_moments():
            self._each(range(len(outputs)), gather)
        for index, output in enumerate(outputs):
            kept = tree.tensors(output, objects=True)
            with self._call.repeated(partial(run, index), index) as final:
                if [tensor.shape for tensor in kept] != [tensor.shape for tensor in final]:
                    raise self._function.failure("returns tensors whose sizes depend on batch norm")
                for at, tensor in enumerate(kept):
                    tensor.data.copy_(final[at])
                if index == 0 and self._excerpts is not None:
                    self._excerpts = _excerpts([new for new, old in zip(final, kept, strict=True) if old.requires_grad])
                final.clear()

    def _shrink(self) -> bool:
        """Smaller slices would draw other dropout masks than the forward pass did. They round otherwise, too."""
        self._excerpts = None
        return self._function.shrink() and not self._random

    def _run(self, function: Callable[[int, Any], Any], index: int) -> tuple[Any, set[int]]:
        """The output of a slice, and the ids of the computed tensors that the function closed over."""
        torch.clear_autocast_cache()  # a cached cast of a weight would belong to another slice's graph
        part = tree.map_tensors(self._parts[index], lambda tensor: tensor)  # containers of its own
        closure = Closure(self._stand_ins) if self._function.closure else None
        with graph.own_saved_tensors(), graph.one_thread(), closure or nullcontext():
            return function(index, part), closure.used if closure else set()

    def _output(self, index: int, copy: Copy) -> Any:
        """The output of a slice, which is copied once its graph has gone."""
        with self._function.starting(index):
            if torch.is_grad_enabled() or self._function.norms:
                self._call.begin(index)
            output = (
                self._first_run(index) if torch.is_grad_enabled() else self._function.run(index, self._parts[index])
            )
        keep, positions = partial(copy, index), count()
        return tree.map_tensors(
            output, lambda t: keep(next(positions), t.detach()).requires_grad_(t.requires_grad), True
        )

    def _first_run(self, index: int) -> Any:
        since = graph.now()
        output, closed_over = self._run(self._function.run, index)
        flat = _differentiable(output)
        found = graph.survey([t.grad_fn for t in flat], since)
        if found.foreign:
            raise ReachesOutside(
                "A function that runs slice by slice hands a tensor from outside, or from another thread, straight "
                "to a custom autograd function, or returns it. Use `tensor.view_as(tensor)` there."
            )
        leaves = [*found.leaves, *(t for t in flat if t.is_leaf)]
        if found.reentrant:  # such a checkpoint hides the weights that it uses
            self._reentrant = True
            leaves += [p for layer in self._call.layers for p in layer.parameters(recurse=False) if p.requires_grad]
        self._first_runs.append(_FirstRun(list(map(WeakIdRef, _distinct(leaves))), closed_over, len(flat)))
        if self._function.compares and index == 0:
            self._excerpts = _excerpts(flat)
        return tree.map_tensors(output, lambda t: t.detach().requires_grad_(t.requires_grad), objects=True)

    def _again(self, index: int) -> list[Tensor]:
        """The differentiable outputs of a slice, with their graph."""
        output, closed_over = self._run(self._function.again, index)
        outputs, first = _differentiable(output), self._first_runs[index]
        if len(outputs) != first.outputs or closed_over != first.closed_over:
            raise self._function.failure("used other tensors when it ran again in backward")
        autocasts = self._call.surroundings[0].autocasts
        if self._excerpts is not None and index == 0 and differ(self._excerpts, _excerpts(outputs), autocasts):
            raise self._function.failure("gave other values in backward, as if it read a global that the step sets")
        return outputs

    def _backward(self, gradients: list[list[Tensor | None]], wanted: Sequence[bool]) -> list[Tensor | None]:
        sums = GradientSums()
        asked = {id(t) for t, want in zip(self._targets, wanted, strict=True) if want or self._reentrant}

        def pull_back(index: int, use: Callable[[list[Tensor], list[Tensor]], None]) -> None:
            with (
                self._call.repeated(partial(self._again, index), index) as outputs,
                self._function.differentiating(index),
            ):
                roots, seeds = _seeded(outputs, gradients[index])
                outputs.clear()  # those without a gradient may go
                use(roots, seeds)

        def add(index: int) -> None:
            if leaves := [t for t in self._first_runs[index].targets() if id(t) in asked and t.requires_grad]:
                pull_back(index, partial(sums.add, leaves=leaves, reentrant=self._reentrant))

        # The outputs of a call with batch norm are joined, so all its slices have gradients, or none.
        seeded = [index for index, own in enumerate(gradients) if any(gradient is not None for gradient in own)]
        if (norms := self._function.norms) and seeded:
            for _ in norms.passes_for_sums():
                self._each(seeded, partial(pull_back, use=norms.add_sums))
        self._each(seeded[::-1], add)
        return [sums.pop(target) for target in self._targets]

    def _differentiable_backward(self, gradients: list[list[Tensor | None]], wanted: Sequence[bool]) -> list[Any]:
        """For a gradient penalty: the backward pass is itself a function that runs slice by slice."""
        if any(first.closed_over for first in self._first_runs):
            raise self._function.failure("closes over computed tensors, so `create_graph=True` cannot pass through it")
        asked = {id(target) for target, want in zip(self._targets, wanted, strict=True) if want}
        owned = [[leaf for leaf in first.targets() if id(leaf) in asked] for first in self._first_runs]

        def pull_back(index: int, arguments: Any) -> list[Tensor | None]:
            part, incoming = arguments
            given = dict(zip(map(id, tree.tensors(self._parts[index])), tree.tensors(part), strict=True))
            again = partial(self._function.again, index, tree.map_tensors(self._parts[index], lambda t: given[id(t)]))
            with self._call.repeated(again, index) as output:
                roots, seeds = _seeded(_differentiable(output), incoming)
                if not roots or not owned[index]:
                    return [None] * len(owned[index])
                inputs = [given.get(id(target), target) for target in owned[index]]
                return list(torch.autograd.grad(roots, inputs, seeds, create_graph=True, allow_unused=True))

        parts = [tree.map_tensors(part, self._stand_ins.source) for part in self._parts]
        pairs = list(zip(parts, gradients, strict=True))
        outer = self._function
        function = SliceFunction(
            pull_back, pull_back, outer.failure, compares=False, shrink=self._shrink, replaying=outer.replaying
        )
        pulled = SliceReplay(function, RecordedCall(None, pairs, self._call.device), pairs).forward()
        totals: dict[int, Tensor] = {}
        for targets, found in zip(owned, pulled, strict=True):
            for target, gradient in zip(targets, found, strict=True):
                if gradient is not None:
                    totals[id(target)] = totals[id(target)] + gradient if id(target) in totals else gradient
        return [totals.get(id(target)) for target in self._targets]


def _differentiable(output: Any) -> list[Tensor]:
    return [tensor for tensor in tree.tensors(output, objects=True) if tensor.requires_grad]


def _excerpts(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [excerpt_of(tensor) for tensor in tensors if is_dense(tensor)]


def _is_vectorized(tensor: Tensor) -> bool:
    functorch: Any = torch._C._functorch
    return bool(functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor))


def _distinct(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def _seeded(outputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs that have a gradient, and those gradients."""
    roots = [output for output, gradient in zip(outputs, gradients, strict=True) if gradient is not None]
    return roots, [gradient for gradient in gradients if gradient is not None]


class _Attach(torch.autograd.Function):
    """Connects outputs that are already computed to the tensors that they came from."""

    @staticmethod
    @override
    def forward(ctx: Any, replay: SliceReplay, outputs: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.replay = replay
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.replay is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass `retain_graph=True` to the first backward "
                "pass. All the outputs of a submodule that runs slice by slice share one node of the graph."
            )
        found = ctx.replay.backward(gradients, [graph.is_wanted(node) for node, _ in ctx.next_functions])
        if not graph.keeps_graph():
            ctx.replay = None  # frees the inputs, as autograd frees saved tensors
        return (None, None, *found)
