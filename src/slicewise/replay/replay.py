"""Runs a function on several slices, dropping each slice's graph and making it again in backward.

`torch.utils.checkpoint` on each slice would not do. Autograd would sum the slices' gradients in the precision of the
weights, a replay could not be cut finer when memory runs out, and Python's and NumPy's draws would not be repeated.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention
from torch.utils.weak import WeakIdRef
from typing_extensions import override

from slicewise.batch import tree
from slicewise.errors import SlicingError
from slicewise.memory import meter
from slicewise.memory.oom import retry_smaller
from slicewise.replay.stand_ins import DIFFERS, Closure, StandIns
from slicewise.state import graph
from slicewise.state.compare import HALF_TOLERANCE, HALF_TYPES, SINGLE_TOLERANCE, close
from slicewise.state.gradients import GradientSums
from slicewise.state.operations import is_plain, plain_backward
from slicewise.state.randomness import RandomState

_SAMPLED = 256  # elements


class ReachesOutside(SlicingError):
    """The function used a tensor from an older graph that is not among its arguments."""


@dataclass
class Work:
    """A function of one slice.

    Attributes:
        run: Takes the position of a slice and its arguments.
        again: The same, for a replay.
        closure: Look for tensors from an older graph that the function closes over. It costs time.
        hidden: Leaves that a reentrant checkpoint inside the function may use.
        shrink: Makes `again` need less memory and returns True, if it can.
        replaying: Surrounds the whole backward pass.
        differentiating: Takes the position of a slice, and surrounds the backward pass through its graph.
        refuse: Told why no replay can serve a backward pass. It may raise an error of its own.
        before: Takes the position of a slice that is about to run for the first time.
        compares: The first slice's replay is compared with its first run, which is a host-device sync.
    """

    run: Callable[[int, Any], Any]
    again: Callable[[int, Any], Any]
    closure: bool = False
    hidden: Callable[[], Sequence[Tensor]] = tuple
    shrink: Callable[[], bool] = lambda: False
    replaying: Callable[[], AbstractContextManager[Any]] = nullcontext
    differentiating: Callable[[int], AbstractContextManager[Any]] = nullcontext
    refuse: Callable[[str], object] = lambda _: None
    before: Callable[[int], object] = lambda _: None
    compares: bool = False


@dataclass
class FirstRun:
    """What the forward pass of one slice did.

    Attributes:
        generators: The state that it began with.
        leaves: The tensors that get gradients from it.
        closed_over: The ids of the computed tensors that it used besides its arguments.
        outputs: The number of its differentiable outputs.
        plain: Its backward pass runs no hook and no autograd function.
    """

    generators: RandomState
    leaves: list[Tensor]
    closed_over: set[int]
    outputs: int
    plain: bool


class Replay:
    """One call of a function on several slices.

    Attributes:
        first_runs: One for each slice, if gradients are enabled.
    """

    def __init__(self, work: Work, parts: Sequence[Any], device: torch.device) -> None:
        self.first_runs: list[FirstRun] = []
        self._work, self._parts, self._device = work, list(parts), device
        self._stand_ins = StandIns()
        self._targets: list[Tensor] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._kept: list[Tensor] | None = None
        self._sampled: list[Tensor] = []  # from the first slice's outputs
        self._reentrant = self._random = False
        self._dtype = torch.get_default_dtype()  # Lightning's true precisions set it for the forward pass alone
        self._kernels = attention._cur_sdpa_kernel_backends()
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in {"cpu", device.type}
        }

    def forward(self, keep_last: bool = False) -> list[Any]:
        """The output of each slice, differentiable with respect to everything that the function used.

        With `keep_last`, the last slice's graph stays until `drop` or backward, which saves its replay.
        """
        if not torch.is_grad_enabled():
            with meter.sliced(keeps=True):
                return [self._plain(index) for index in range(len(self._parts))]
        given = [tensor for part in self._parts for tensor in tree.tensors(part)]
        self._parts = [tree.map_tensors(part, self._stand_ins.leaf) for part in self._parts]
        with meter.sliced(keeps=True):
            last = len(self._parts) - 1
            outputs = [self._record(index, keep_last and index == last) for index in range(last + 1)]
        flat = [tensor for output in outputs for tensor in _differentiable(output)]
        if not flat:
            return outputs
        self._random, self._stand_ins.sealed = bool(self.first_runs[0].generators.moved()), True
        self._targets = _distinct([leaf for first in self.first_runs for leaf in first.leaves])
        sources = [self._stand_ins.source(target) for target in self._targets]
        # The view lets an enclosing replay see the use of a tensor that it closes over as well.
        inputs = [t if source is t else source.view_as(t) for source, t in zip(sources, self._targets, strict=True)]
        self._versions = [(t, t._version) for t in _distinct(given + self._targets) if not t.is_inference()]
        attach: Callable[..., tuple[Tensor, ...]] = _Attach.apply
        attached = iter(attach(self, [tensor.detach() for tensor in flat], *inputs))
        return [tree.map_tensors(out, lambda t: next(attached) if t.requires_grad else t, True) for out in outputs]

    def drop(self) -> None:
        """Free the last slice's graph."""
        self._kept = None

    def backward(self, gradients: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
        """The gradient of each input, given that of each output."""
        if any(tensor._version != version for tensor, version in self._versions):
            raise SlicingError(
                "A parameter or an input of a function that ran slice by slice was changed in place before its "
                "backward pass. Clone it before the change, or run backward first."
            )
        if any(gradient is not None and _is_vectorized(gradient) for gradient in gradients):
            self._work.refuse("gets batched gradients, from `is_grads_batched` or `vectorize`")
            raise SlicingError(
                "`is_grads_batched=True` and `vectorize=True` do not work through a function that runs slice by "
                "slice. Take the gradients one by one, or use `torch.func.jacrev` inside the function."
            )
        if torch.is_grad_enabled():
            return self._differentiable_backward(gradients, wanted)

        def attempt() -> list[Tensor | None]:
            with meter.sliced(), self._work.replaying():
                return self._backward(gradients, wanted)

        return retry_smaller(attempt, lambda _: self._shrink(), self._device)

    def _shrink(self) -> bool:
        """Smaller slices would draw other dropout masks than the forward pass did. They round otherwise, too."""
        self._work.compares = False
        return self._work.shrink() and not self._random

    def _call(self, function: Callable[[int, Any], Any], index: int) -> tuple[Any, set[int]]:
        """The output of a slice, and the ids of the computed tensors that the function closed over."""
        torch.clear_autocast_cache()  # a cached cast of a weight would belong to another slice's graph
        part = tree.map_tensors(self._parts[index], lambda tensor: tensor)  # containers of its own
        closure = Closure(self._stand_ins) if self._work.closure else None
        with graph.own_saved_tensors(), graph.one_thread(), closure or nullcontext():
            return function(index, part), closure.used if closure else set()

    def _plain(self, index: int) -> Any:
        self._work.before(index)
        return _copied(self._work.run(index, self._parts[index]))

    def _record(self, index: int, keep: bool) -> Any:
        self._work.before(index)
        generators = RandomState.for_replay(self._device, self.first_runs[-1].generators if index else None)
        output, first, leaves = self._first_run(index, keep, generators)
        # Those that the function made for itself, to differentiate by, have gone with its graph.
        first.leaves = [leaf for reference in leaves if (leaf := reference()) is not None]
        self.first_runs.append(first)
        return output

    def _first_run(self, index: int, keep: bool, generators: RandomState) -> tuple[Any, FirstRun, list[Any]]:
        """The output of a slice without its graph, what it did, and weak references to the leaves of that graph."""
        since, hooks = graph.now(), graph.hooks_registered()
        output, closed_over = self._call(self._work.run, index)
        flat = _differentiable(output)
        found = graph.survey([t.grad_fn for t in flat], since)
        if found.foreign:
            raise ReachesOutside(
                "A function that runs slice by slice hands a tensor from outside, or from another thread, straight "
                "to a custom autograd function, or returns it. Use `tensor.view_as(tensor)` there."
            )
        leaves = [*found.leaves, *(t for t in flat if t.is_leaf), *(self._work.hidden() if found.reentrant else ())]
        plain = graph.hooks_registered() == hooks and not found.runs_python
        self._reentrant |= found.reentrant
        self._kept = flat if keep else None
        if self._work.compares and not index:
            self._sampled = _sampled(flat)
        first = FirstRun(generators, [], closed_over, len(flat), plain)
        return _copied(output), first, list(map(WeakIdRef, _distinct(leaves)))

    @contextmanager
    def _as_in_forward(self, index: int) -> Iterator[None]:
        with ExitStack() as stack:
            if self._random:
                stack.callback(RandomState(self._device).restore)
                self.first_runs[index].generators.restore()
            stack.enter_context(torch.enable_grad())
            if torch.get_default_dtype() != self._dtype:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self._dtype)
            for kind, (dtype, enabled) in self._autocast.items():
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            if self._kernels != attention._cur_sdpa_kernel_backends():
                stack.enter_context(attention.sdpa_kernel(self._kernels))
            yield

    def _by_slice(self, gradients: Sequence[Tensor | None]) -> list[list[Tensor | None]]:
        remaining = iter(gradients)
        return [[next(remaining) for _ in range(first.outputs)] for first in self.first_runs]

    def _again(self, index: int) -> list[Tensor]:
        """The differentiable outputs of a slice, with their graph."""
        with self._as_in_forward(index):
            output, closed_over = self._call(self._work.again, index)
        outputs, first = _differentiable(output), self.first_runs[index]
        if len(outputs) != first.outputs or closed_over != first.closed_over:
            raise SlicingError(DIFFERS)
        if self._work.compares and not index:
            half = any(enabled for _, enabled in self._autocast.values()) or any(t.dtype in HALF_TYPES for t in outputs)
            both, middle = _on_host([*self._sampled, *_sampled(outputs)]), len(self._sampled)
            if not close(both[:middle], both[middle:], HALF_TOLERANCE if half else SINGLE_TOLERANCE):
                self._work.refuse("gave other values in backward, as it would if it read a global that the step sets")
                raise SlicingError(DIFFERS)
        return outputs

    def _backward(self, gradients: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
        sums = GradientSums()
        asked = {id(t) for t, want in zip(self._targets, wanted, strict=True) if want or self._reentrant}
        for index, incoming in reversed(list(enumerate(self._by_slice(gradients)))):
            kept, self._kept = self._kept, None
            leaves = [leaf for leaf in self.first_runs[index].leaves if id(leaf) in asked and leaf.requires_grad]
            if not leaves or all(gradient is None for gradient in incoming):
                continue
            roots, seeds = _seeded(kept or self._again(index), incoming)
            del kept
            with self._work.differentiating(index), plain_backward() if self.first_runs[index].plain else nullcontext():
                sums.add(roots, seeds, leaves, self._reentrant)
            del roots
        return [sums.pop(target) for target in self._targets]

    def _differentiable_backward(self, gradients: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Any]:
        """For a gradient penalty: the backward pass is itself a function that runs slice by slice."""
        if any(first.closed_over for first in self.first_runs):
            raise SlicingError(
                "`create_graph=True` does not work through a function that runs slice by slice and closes over "
                "computed tensors. Pass them as arguments."
            )
        asked = [target for target, want in zip(self._targets, wanted, strict=True) if want]
        owned = [[t for t in asked if any(t is leaf for leaf in first.leaves)] for first in self.first_runs]

        def pull_back(index: int, arguments: Any) -> list[Tensor | None]:
            part, incoming = arguments
            given = dict(zip(map(id, tree.tensors(self._parts[index])), tree.tensors(part), strict=True))
            part = tree.map_tensors(self._parts[index], lambda t: given[id(t)])
            with self._as_in_forward(index):
                roots, seeds = _seeded(_differentiable(self._work.again(index, part)), incoming)
            if not roots or not owned[index]:
                return [None] * len(owned[index])
            inputs = [given.get(id(target), target) for target in owned[index]]
            return list(torch.autograd.grad(roots, inputs, seeds, create_graph=True, allow_unused=True))

        parts = [tree.map_tensors(part, self._stand_ins.source) for part in self._parts]
        pairs = list(zip(parts, self._by_slice(gradients), strict=True))
        totals: dict[int, Tensor] = {}
        work = Work(pull_back, pull_back, shrink=self._shrink, replaying=self._work.replaying, refuse=self._work.refuse)
        with self._work.replaying():
            pulled = retry_smaller(
                lambda: Replay(work, pairs, self._device).forward(), lambda _: self._shrink(), self._device
            )
        for targets, found in zip(owned, pulled, strict=True):
            for target, gradient in zip(targets, found, strict=True):
                if gradient is not None:
                    totals[id(target)] = totals[id(target)] + gradient if id(target) in totals else gradient
        return [totals.get(id(target)) for target in self._targets]


def _differentiable(output: Any) -> list[Tensor]:
    return [tensor for tensor in tree.tensors(output, objects=True) if tensor.requires_grad]


def _sampled(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Copies of a few elements from all over each dense output."""
    with torch._C.DisableTorchFunction():  # a subclass may take any range for samples
        dense = (t.detach().flatten() for t in outputs if is_plain(t) and t.layout == torch.strided and not t.is_nested)
        return [t[:: max(1, len(t) // _SAMPLED) | 1].clone() for t in dense]


def _on_host(samples: Sequence[Tensor]) -> list[Tensor]:
    """Some flat tensors, for the price of one host-device sync."""
    if not samples:
        return []
    with torch._C.DisableTorchFunction():
        joined = torch.cat([sample.to(samples[0].device) for sample in samples])
        return list(joined.cpu().split([len(sample) for sample in samples]))


def _is_vectorized(tensor: Tensor) -> bool:
    functorch: Any = torch._C._functorch
    return bool(functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor))


def _distinct(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def _seeded(outputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs that have a gradient, and those gradients."""
    roots = [output for output, gradient in zip(outputs, gradients, strict=True) if gradient is not None]
    return roots, [gradient for gradient in gradients if gradient is not None]


def _copied(output: Any) -> Any:
    """An output without its graph, in memory of its own.

    A CUDA graph writes the next slice's output to the same place, and a view would keep a whole activation alive.
    """

    def copy(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_() if tensor.requires_grad else tensor.clone()

    return tree.map_tensors(output, copy, objects=True)


class _Attach(torch.autograd.Function):
    """Connects outputs that are already computed to the tensors that they came from."""

    @staticmethod
    @override
    def forward(ctx: Any, replay: Replay, outputs: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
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
