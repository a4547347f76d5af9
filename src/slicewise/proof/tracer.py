"""Makes one trace: sets up all that watches the call, and reads the role of each thing that came of it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slicewise.batch import tree
from slicewise.batch.tree import Path
from slicewise.memory.cuda_graphs import keep
from slicewise.proof.draws import Generators
from slicewise.proof.escapes import escapes_watched, sizes_watched
from slicewise.proof.functions import functions_proved
from slicewise.proof.memo import Memo
from slicewise.proof.origins import note_use
from slicewise.proof.packed import packing_followed
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.run import Run, described, rebuilt
from slicewise.proof.sites import Sites
from slicewise.proof.summaries import Summaries
from slicewise.proof.tape import Node
from slicewise.proof.trace import Informer, Trace, running
from slicewise.rejection import Cause
from slicewise.state import graph
from slicewise.state.containers import equal
from slicewise.state.hooks import new_hooks
from slicewise.state.patch import patched

_LASTING = "state", "appended"  # a weight among these stays itself, as in a new group of an optimizer

Function = Callable[[Trace], Mapping[str, Any]]
"""Gives a trace the roles of its arguments, and makes one call. Returns its report: all that came of it, by kind."""


@contextmanager
def watching() -> Iterator[None]:
    """A block with the patches on torch that traces need. Patching a class is slow, so one block serves many."""
    if running.has_patches:
        yield
        return
    with patched(running, "has_patches", True), functions_proved(), packing_followed(), escapes_watched():
        yield


@dataclass
class Tracer:
    """Traces the calls of one function.

    Attributes:
        device: Where it runs.
        sites: Which sizes of new tensors are the slice's.
        memo: What traces have found of torch's functions.
        summaries: What traces have shown of its submodules.
        generators: Where each part is to find the random generators.
        group: The samples that count as one.
        strict: Prove the samples independent. If not, only the totals are wanted.
        closes_over: See `Marks`.
    """

    device: torch.device
    sites: Sites
    memo: Memo | None
    summaries: Summaries
    generators: Generators
    group: int
    strict: bool
    closes_over: bool

    def trace(
        self,
        function: Function,
        run: Run,
        answer: Informer,
        may_step_aside: Callable[[], bool] | None = None,
        made: list[Any] | None = None,
    ) -> Run:
        """Fill a run. `made` gets a weak reference for each new tensor that is not shared."""
        lone, hooks = run.extent.size <= self.group, list[object]()
        trace = Trace(run, self.device, self.sites, answer, self.strict, lone, self.closes_over)
        trace.marks.made, trace.memo = made, self.memo
        trace.verdicts = self.memo.table((run.extent.size, lone, self.strict)) if self.memo else None
        window = run.extent.window if self.strict else None
        submodules = self.summaries.followed(trace, window, may_step_aside)
        with new_hooks(hooks), watching(), submodules, sizes_watched(trace), trace.active():
            _read_report(trace, function(trace))
            if conflict := trace.draws.conflict():
                trace.object(conflict)
        run.tape.find_roots()
        run.has_hooks, run.has_columns = bool(hooks), bool(trace.columns)
        return run


def _read_report(trace: Trace, report: Any) -> None:
    """Keep what a call gave, with the role of each leaf."""
    run = trace.run
    if not all(equal(column.before, column.value, values=False) for column in trace.columns):
        trace.object(Mixed("the step edits a list or an array of its batch"))
    tensors: dict[Path, Tensor] = {}
    _read(trace, report, (), (), tensors)
    if name := _new_trained_layer(trace, tensors.values()):
        trace.object(Mixed(f"{name} is a new layer, which each slice would train for itself"), Cause.CHANGES_STATE)
    with trace.pausing():
        run.report = rebuilt(report, run.leaves)
    kinds = [(path, role.dim if isinstance(role, Split) else None) for path, role in run.roles.items()]
    shared = {path: leaf for path, leaf in run.leaves.items() if path not in run.roles}
    shapes = [tuple(leaf.shape) for leaf in shared.values() if isinstance(leaf, Tensor)]
    trace.sign("the result", None, *kinds, *shapes, *(path for path in shared if path[0] == "state"))
    for path, tensor in tensors.items():
        note_use(trace, run.places[-1], tensor, None, path)


def _new_trained_layer(trace: Trace, results: Iterable[Tensor]) -> str | None:
    """Where a report has a module whose weights the call has made, and some of its `results` depend on."""
    layers = {path: leaf for path, leaf in trace.run.leaves.items() if isinstance(leaf, nn.Module)}
    if not layers:
        return None
    with trace.pausing(), torch._C.DisableTorchFunction():
        leaves = graph.leaves_below(tensor for tensor in results if tensor.requires_grad)
        new = {id(leaf) for leaf in leaves if (mark := trace.marks.of(leaf)) and mark.visit}
    return next((described(path) for path, layer in layers.items() if new & set(map(id, layer.parameters()))), None)


def _read(trace: Trace, node: Any, path: Path, above: tuple[int, ...], tensors: dict[Path, Tensor]) -> None:
    """`tensors` gets those that the call has made."""
    axis = next((column.axis for column in trace.columns if column.value is node), None)
    members = None if axis is not None or id(node) in above else tree.children(node, objects=True)
    for key, member in (members or {}).items():
        _read(trace, member, (*path, str(key)), (*above, id(node)), tensors)
    if members:
        return
    role: Split | Node | Mixed | None = None if axis is None else Split(axis)
    if isinstance(node, Tensor):
        with torch._C.DisableTorchFunction():
            role = trace.role(node)
            if trace.marks.of(node):
                tensors[path] = node
        with trace.pausing():
            node = node if isinstance(node, nn.Parameter) and path[0] in _LASTING else keep(node)
    if isinstance(role, Split) and (role.target is not None or not isinstance(role.order, int)):
        role = Mixed(f"{described(path)} has the samples in an order that slices do not give")
    if isinstance(role, Mixed):
        trace.object(role)
    if role is not None:
        trace.run.roles[path] = role
    trace.run.leaves[path] = np.array(node) if isinstance(node, np.ndarray) else node
