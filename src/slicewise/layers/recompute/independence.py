"""Checks that a submodule treats its rows independently, and that running it twice does no harm."""

import gc
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from slicewise.batch import tree
from slicewise.batch.cuts import SliceConstraints, balanced
from slicewise.batch.join import Joiner
from slicewise.batch.samples import Samples
from slicewise.batch.tree import Path
from slicewise.layers.logits.deferred import DeferredLogits
from slicewise.layers.recompute.dormant import dormant, woken
from slicewise.layers.recompute.precision import Precision, single_precision
from slicewise.layers.recompute.verdict import (
    GRADIENT_SLACK,
    HOOKS,
    REDUCES,
    SETS_UP,
    Measured,
    Verdict,
    compare,
    fails_on_part,
    is_linear,
    shared_outputs,
)
from slicewise.loss import graph
from slicewise.loss.compare import (
    AMPLIFICATION,
    HALF_TOLERANCE,
    SINGLE_TOLERANCE,
    Sketch,
    close,
    tolerance,
)
from slicewise.loss.kinks import FadedKinks, nearly_adds_up
from slicewise.memory.meter import Meter
from slicewise.memory.oom import is_out_of_memory
from slicewise.state import statistics
from slicewise.state.gradients import backward_into, consumed, set_aside
from slicewise.state.hooks import has_forward_hooks, remove_module_hooks
from slicewise.state.operations import plain_backward
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import Trial, no_autocast, trial


class _Objection(Exception):
    pass


@dataclass
class Check:
    """Compares a call on a few rows with calls on parts of them, in value, gradient and state.

    Attributes:
        module: The submodule.
        call: Calls it.
        rows: Its arguments.
        device: Where it runs.
        logs: What the step has logged so far.
        chance: Picks the rows.
        rounds: How often to pick rows.
        suspects: Two slices whose graphs differ. All their rows are checked, and no others.
        weigh: Also measure the memory for each row.
    """

    module: nn.Module
    call: Callable[..., Any]
    rows: Samples
    device: torch.device
    logs: list[Any]
    chance: random.Random
    rounds: int
    suspects: tuple[range, range] | None = None
    weigh: bool = False

    def run(self, count: int, with_gradients: bool, neighbours: int) -> Verdict:
        """Check a few times `count` rows, and the values of so many `neighbours`. Only a lack of memory raises."""
        if any(getattr(layer, "scale_grad_by_freq", False) for layer in self.module.modules()):
            return Verdict("scales gradients by how often a token occurs in the batch")
        logged = len(self.logs)
        leaves = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        snapshot, grad_enabled = Snapshot(self.module, strict=True), torch.is_grad_enabled()
        self._graphs: list[graph.Survey] = []
        self._tolerance = tolerance(self.module, self.device)
        try:
            with (
                nullcontext() if with_gradients else torch.no_grad(),
                set_aside(leaves),
                graph.own_saved_tensors(),
                graph.one_thread(),
                trial(snapshot, self.device, repeatable=True) as running,
            ):
                cuts = list(self._mixtures(count, *self.suspects) if self.suspects else self._samples(count))
                if self._leaks(cuts[0][1], running):
                    return Verdict("hands tensors to a hook, or keeps them elsewhere", leaks=True)
                for own in cuts:
                    whole, *parts = [self._measure(cut, leaves, running) for cut in own]
                    gradients = [part.gradient for part in parts]
                    if nearly_adds_up(whole.gradient, gradients, GRADIENT_SLACK * self._tolerance):
                        with FadedKinks():
                            whole, *parts = [self._measure(cut, leaves, running) for cut in own]
                    if running.collectives.count or len(self.logs) != logged:
                        return Verdict("communicates with other ranks" if running.collectives.count else "logs")
                    verdict = compare(whole, parts, [len(cut) for cut in own[1:]], self._tolerance)
                    if verdict.objection:
                        return verdict
                if self._has_statistic(cuts[-1][1], whole, parts, running):
                    return Verdict(statistics.DEPENDS)
                if grad_enabled and not with_gradients:  # one row shows hooks, injected gradients and a loss
                    with torch.enable_grad():
                        single = self._measure(cuts[0][0][:1], leaves, running)
                    if single.differentiable & shared_outputs(single.output, verdict.axes).keys():
                        return Verdict(REDUCES)
                if any(found.custom for found in self._graphs) and not self._is_linear(cuts[0][1], leaves, running):
                    return Verdict("clips or normalises its gradient in backward")
                if self._mixes_unseen(cuts[0], neighbours, verdict.axes, running):
                    return Verdict("mixes samples")
                verdict.cleared = {function for found in self._graphs for function in found.functions}
                if self.suspects and with_gradients:
                    verdict.arithmetic = {found.operations for found in self._graphs}
                verdict.row_bytes = self._row_bytes(cuts[0][0], cuts[0][1], running) if self.weigh else None
                return verdict
        except _Objection as objection:
            return Verdict(str(objection))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return Verdict(fails_on_part(error))
        finally:
            del self.logs[logged:]

    def _samples(self, count: int) -> Iterator[list[list[int]]]:
        """Rows from all over the batch, then small parts of them. A sorted batch differs most at its ends."""
        pieces = balanced(count, 3, SliceConstraints(least=2)) if count > 3 else balanced(count, 1)
        for turn in range(min(self.rounds, math.ceil(self.rows.count / count))):
            rows = sorted(self.chance.sample(range(self.rows.count), count))
            rows = rows if turn else [0, *rows[1:-1], self.rows.count - 1]
            yield [rows, *(rows[piece.start : piece.stop] for piece in pieces)]

    def _mixtures(self, count: int, first: range, second: range) -> Iterator[list[list[int]]]:
        """Rows of one slice with rows of another, then each of the two parts, until all rows have had their turn."""
        half = count // 2
        for start in range(0, max(len(first), len(second)), half):
            parts = sorted(list(piece[: start + half][-half:]) for piece in (first, second))
            yield [parts[0] + parts[1], *parts]

    def _neighbours(self, count: int) -> list[list[int]]:
        """Rows that follow each other, then parts of them. No size of group but 3 can fall in with both cuts."""
        start, middle = self.chance.randint(0, self.rows.count - count), count // 2
        rows = list(range(start, start + count))
        edges = [0, middle - 1, middle + 2, count] if count > 6 else [0, middle, count]
        return [rows, *(rows[first:end] for first, end in pairwise(edges))]

    def _mixes_unseen(
        self, cuts: list[list[int]], neighbours: int, axes: dict[Path, int | None], running: Trial
    ) -> bool:
        """Compare values once more, for what the first comparison may have missed.

        Rows from all over the batch seldom share a group, as the nodes of a graph or the edges of a node do. And half
        precision or weights that start at zero can hide a branch, such as attention beside a residual path.
        """
        weights = dormant(self.module)
        if neighbours > 1:
            cuts = self._neighbours(neighbours)
        elif not weights and self._tolerance < HALF_TOLERANCE:
            return False

        def differs(around: Callable[[], AbstractContextManager[None]]) -> bool:
            outputs, precision = [], Precision()
            for cut in cuts:
                part = self.rows.take(cut)
                try:
                    with woken(weights), precision, around():
                        outputs.append(tree.map_tensors(self._call_on(part), Tensor.detach, True))
                finally:
                    running.rewind()
            joined = Joiner([len(cut) for cut in cuts[1:]], axes).join(outputs[1:])
            return not close(outputs[0], joined, self._bound(precision))

        try:
            return differs(partial(single_precision, self.device))
        except Exception as error:
            if is_out_of_memory(error):
                raise
        return differs(nullcontext)  # a kernel needs half precision, or the submodule takes gradients itself

    def _has_statistic(self, first: Sequence[int], whole: Measured, parts: list[Measured], running: Trial) -> bool:
        """Whether the output changes with a statistic that happened to be the same in the parts and the whole."""
        extents = whole.signs.batch_statistics([part.signs for part in parts])
        if not extents:
            return False
        with running.signs.statistics.shifted(extents):
            output = tree.map_tensors(self._call(first), Tensor.detach, True)
        running.rewind()
        return not close(parts[0].output, output, self._tolerance)

    def _is_linear(self, cut: Sequence[int], leaves: Sequence[Tensor], running: Trial) -> bool:
        with torch.enable_grad():
            plain, amplified = (self._measure(cut, leaves, running, seed) for seed in (1.0, AMPLIFICATION))
        return is_linear(plain, amplified)

    def _bound(self, precision: Precision) -> float:
        if precision.half:
            return HALF_TOLERANCE
        return SINGLE_TOLERANCE if self._tolerance >= HALF_TOLERANCE else self._tolerance

    def _call(self, cut: Sequence[int]) -> Any:
        return self._call_on(self.rows.take(cut))

    def _call_on(self, part: Any, inputs: list[Tensor] | None = None) -> Any:
        """Call it on copies of a part's tensors, and add to `inputs` the leaves of those that have rows."""

        def own(tensor: Tensor) -> Tensor:
            leaf = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            if inputs is not None and id(tensor) in with_rows:
                inputs.append(leaf)
            return leaf.clone()

        with_rows = {id(tree.at(part, column.path)) for column in self.rows.columns}
        args, kwargs = arguments = tree.map_tensors(part, own)
        given = Snapshot(None, arguments, copy_batch=True, strict=True)
        hooks = graph.hooks_registered()
        try:
            torch.clear_autocast_cache()
            output = self.call(*args, **kwargs)
            if given.changed():
                raise _Objection("edits its arguments")
        finally:
            given.restore()
            sets_up = graph.hooks_registered() != hooks and remove_module_hooks(self.module, hooks)
        if sets_up:
            raise _Objection(SETS_UP)
        if any(isinstance(tensor, DeferredLogits) for tensor in tree.tensors(output, True)):
            raise _Objection("returns deferred logits")
        return output

    def _leaks(self, cut: Sequence[int], running: Trial) -> bool:
        """Whether a tensor of a call outlives it.

        The first call may fill a cache, so the second one tells, unless a hook may have taken what it wanted by then.
        """
        hooked = has_forward_hooks(list(self.module.modules())[1:])
        for final in (True,) if hooked else (False, True):
            with Meter(self.device) as meter, Precision() as precision:
                self._call(cut)
            running.rewind()
            if precision.half:  # in an autocast block of its own
                self._tolerance = max(self._tolerance, HALF_TOLERANCE)
            torch.clear_autocast_cache()
            for generation in (0, 2) if final else (0,):
                if not meter.level or (gc.collect(generation) and not meter.level):
                    return False
        return True

    def _measure(self, cut: Sequence[int], leaves: Sequence[Tensor], running: Trial, seed: float = 1.0) -> Measured:
        since, hooks = graph.now(), graph.hooks_registered()
        running.signs.begin()
        inputs: list[Tensor] = []
        output, sketch = self._call_on(self.rows.take(cut), inputs), Sketch()
        hooked, signs = graph.hooks_registered() != hooks, running.signs.take()
        if running.snapshot.left_graph():
            raise _Objection(f"keeps `{running.snapshot.changed()[0]}` for later")
        live = {path: t for path, t in tree.leaves(output, True) if isinstance(t, Tensor) and t.requires_grad}
        if len(cut) > 1 and any(output.ndim == 0 for output in live.values()):  # a loss, so no more calls are needed
            raise _Objection(REDUCES)
        if live:
            self._backward(list(live.values()), since, leaves, sketch, hooked, seed)
            if hooked:
                raise _Objection(HOOKS)
        run = Measured(
            tree.map_tensors(output, Tensor.detach, True),
            running.snapshot.new_values(),
            set(live),
            sketch.take(len(leaves)),
            _squared_gradient(inputs) if live and self._graphs[-1].custom else 0.0,
            signs,
        )
        running.rewind()
        return run

    def _backward(
        self, outputs: list[Tensor], since: int, leaves: Sequence[Tensor], sketch: Sketch, hooked: bool, seed: float
    ) -> None:
        found = graph.survey([output.grad_fn for output in outputs], since)
        self._graphs.append(replace(found, leaves=[]))
        with no_autocast(self.device):
            if graph.injects_gradient(outputs, found):
                raise _Objection("adds a gradient of its own in backward")
            seeds = [seed * (output.detach() + 1).cos() for output in outputs]  # any elementwise function adds up
            if not found.foreign:
                with consumed(leaves, sketch.add), nullcontext() if hooked or found.runs_python else plain_backward():
                    torch.autograd.backward(outputs, seeds)
            elif leaves:  # the older graph is the step's own: it must stay, and its leaves must get nothing
                backward_into(sketch.add, outputs, seeds, leaves, retain_graph=True)

    def _row_bytes(self, many: Sequence[int], few: Sequence[int], running: Trial) -> float:
        """The memory for each further row. What a call takes for any number of rows does not count."""
        peaks = []
        for cut in (many, few):
            with Meter(self.device) as meter:
                self._call(cut)
            running.rewind()
            peaks.append(meter.peak)
        return max(peaks[0] - peaks[1], 0) / (len(many) - len(few))


def _squared_gradient(inputs: Sequence[Tensor]) -> float:
    return sum(float(leaf.grad.to_dense().abs().float().square().sum()) for leaf in inputs if leaf.grad is not None)
