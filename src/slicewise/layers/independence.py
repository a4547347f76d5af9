"""Checks that a submodule treats its rows independently, and that running it twice does no harm."""

import gc
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from slicewise.batch import tree
from slicewise.batch.join import Joiner, growing_axes
from slicewise.batch.samples import Samples
from slicewise.batch.tree import Path
from slicewise.layers.deferred import DeferredLogits
from slicewise.loss import graph
from slicewise.loss.compare import Sketch, close, tolerance
from slicewise.memory.meter import Meter
from slicewise.memory.oom import is_out_of_memory
from slicewise.state.gradients import consumed, set_aside
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import Trial, no_autocast, trial


@dataclass
class Verdict:
    """Whether a submodule can run slice by slice.

    Attributes:
        objection: Why it cannot, as the rest of a sentence about it.
        axes: The row axis of each of its outputs.
        stateful: It changes its state, in the same way for any slice.
        leaks: It leaves tensors outside the module, so the check itself has left a trace.
    """

    objection: str | None = None
    axes: dict[Path, int | None] = field(default_factory=dict)
    stateful: bool = False
    leaks: bool = False


class _Objection(Exception):
    pass


@dataclass
class _Run:
    output: Any
    state: dict[str, Any]
    differentiable: set[Path]
    gradient: Tensor


@dataclass
class Check:
    """Compares a call on a few rows with two calls on a part of them each, in value, gradient and state.

    Attributes:
        module: The submodule.
        call: Calls it.
        rows: Its arguments.
        device: Where it runs.
        logs: What the step has logged so far.
    """

    module: nn.Module
    call: Callable[..., Any]
    rows: Samples
    device: torch.device
    logs: list[Any]

    def run(self, count: int, with_gradients: bool) -> Verdict:
        """Check the first `count` rows. Running out of memory is the only error that gets out."""
        if any(getattr(layer, "scale_grad_by_freq", False) for layer in self.module.modules()):
            return Verdict("scales gradients by how often a token occurs in the batch")
        cuts, logged = [range(count), range(count // 2), range(count // 2, count)], len(self.logs)
        leaves = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        snapshot = Snapshot(self.module, strict=True)
        try:
            with (
                nullcontext() if with_gradients else torch.no_grad(),
                set_aside(leaves),
                graph.own_saved_tensors(),
                trial(snapshot, self.device, repeatable=True) as running,
            ):
                if self._leaks(cuts[1], running):
                    return Verdict("hands tensors to a hook, or keeps them elsewhere", leaks=True)
                whole, *parts = [self._measure(cut, leaves, running) for cut in cuts]
                if running.collectives.count or len(self.logs) != logged:
                    return Verdict("communicates with other ranks" if running.collectives.count else "logs")
            return self._compare(whole, parts, [len(cut) for cut in cuts[1:]])
        except _Objection as objection:
            return Verdict(str(objection))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return Verdict(f"fails on a part of its input ({type(error).__name__})")
        finally:
            del self.logs[logged:]

    def _call(self, cut: range) -> Any:
        def own(tensor: Tensor) -> Tensor:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad).clone()

        args, kwargs = arguments = tree.map_tensors(self.rows.take(cut), own)
        given = Snapshot(None, arguments, copy_batch=True, strict=True)
        try:
            torch.clear_autocast_cache()
            output = self.call(*args, **kwargs)
            if given.changed():
                raise _Objection("edits its arguments")
        finally:
            given.restore()
        if any(isinstance(tensor, DeferredLogits) for tensor in tree.tensors(output, True)):
            raise _Objection("returns deferred logits")
        return output

    def _leaks(self, cut: range, running: Trial) -> bool:
        """Whether a tensor of a call outlives it. The first call may fill a cache, so the second one tells."""
        for repeated in (False, True):
            with Meter(self.device) as meter:
                self._call(cut)
            running.rewind()
            torch.clear_autocast_cache()
            for generation in (0, 2) if repeated else (0,):
                if not meter.level or (gc.collect(generation) and not meter.level):
                    return False
        return True

    def _measure(self, cut: range, leaves: Sequence[Tensor], running: Trial) -> _Run:
        output, sketch = self._call(cut), Sketch()
        if running.snapshot.left_graph():
            raise _Objection(f"keeps `{running.snapshot.changed()[0]}` for later")
        live = {
            path: t for path, t in tree.leaves(output, True) if isinstance(t, Tensor) and t.requires_grad and t.ndim
        }
        if live:  # any function of single elements adds up over rows
            with no_autocast(self.device), consumed(leaves, sketch.add):
                torch.autograd.backward(list(live.values()), [(t.detach() + 1).cos() for t in live.values()])
        run = _Run(
            tree.map_tensors(output, Tensor.detach, True),
            running.snapshot.new_values(),
            set(live),
            sketch.take(len(leaves)),
        )
        running.rewind()
        return run

    def _compare(self, whole: _Run, parts: list[_Run], counts: list[int]) -> Verdict:
        bound = tolerance(self.module, self.device)
        for part in parts:
            if not close(whole.state, part.state, bound):
                return Verdict(f"updates `{next(iter(whole.state or part.state))}` from its input")
        outputs = [part.output for part in parts]
        axes = growing_axes(whole.output, outputs)
        # What has no row axis is taken from the first slice, so it must not matter which slice is first.
        first, last = dict(tree.leaves(outputs[0], True)), dict(tree.leaves(outputs[-1], True))
        shared = [path for path in first if not any(axes.get(path[:n]) is not None for n in range(len(path) + 1))]
        if not all(close(first[path], last.get(path), bound) for path in shared):
            return Verdict("reduces or compares across samples")
        if not close(whole.output, Joiner(counts, axes).join(outputs), bound):
            return Verdict("mixes samples")
        summed = torch.stack([part.gradient for part in parts])
        if not whole.differentiable.intersection(shared) and (
            (whole.gradient - summed.sum(0)).norm() > 5 * bound * summed.norm(dim=1).sum()
        ):
            return Verdict("mixes the gradients of samples")
        return Verdict(None, axes, stateful=bool(whole.state))
