"""Calls torchmetrics objects once, with the whole batch, though the step calls them on its slices.

A slice's call works on a copy of the metric's state, and its arguments are kept. In the end they are joined, and the
call is made for real. Arguments that are too large to keep, such as logits, are turned into a state of their own
instead, and the states are merged as torchmetrics merges those of batches.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities import data as reductions

from slicewise.batch import tree
from slicewise.memory.failures import users_code
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.tape import Key
from slicewise.proof.trace import Trace
from slicewise.proof.whole import Each
from slicewise.state.methods import replaced
from slicewise.state.patch import never_compiled, patched

State = list[dict[str, Any]]  # for a metric and for each metric inside it

_METHODS = ("forward", "update", "compute", "reset")
_MERGING = reductions.dim_zero_sum, reductions.dim_zero_max, reductions.dim_zero_min, reductions.dim_zero_cat
_MOST_KEPT = 2**20  # bytes of arguments for a batch


class MetricCalls:
    """Follows the metrics of a module through the parts of one batch.

    Args:
        metrics: The metrics by name.
        collections: The collections that some of them are in.
        samples: The samples in the batch.
        ragged: The parts differ in length, so that their tensors cannot be joined as they are.
    """

    def __init__(
        self, metrics: Mapping[str, Metric], collections: Sequence[MetricCollection], samples: int, ragged: bool
    ) -> None:
        self._metrics, self._collections, self._samples, self._ragged = metrics, collections, samples, ragged
        self._by_state: dict[str, bool] = {}  # for each call, as the first part decided

    @contextmanager
    def watching(self, trace: Trace) -> Iterator[dict[str, Any]]:
        """Surrounds one call of the step. Yields what it gives its metrics, in order."""
        calls: dict[str, Any] = {}
        with ExitStack() as stack:
            for name, metric in self._metrics.items():
                for method in _METHODS:
                    stack.enter_context(replaced(metric, method, partial(self._call, trace, calls, name, method)))
            # A collection joins for good the metrics whose states are equal after its first update. On a few samples
            # that happens by chance.
            for collection in self._collections:
                if not collection._groups_checked:
                    stack.enter_context(patched(collection, "_enable_compute_groups", False))
            with trace.pausing():
                for metric in self._metrics.values():
                    stack.callback(_load, metric, _save(metric))
                for metric in self._metrics.values():
                    _load(metric, [{name: _copy(value) for name, value in own.items()} for own in _save(metric)])
            yield calls

    def finish(self, calls: Mapping[str, Any]) -> dict[Key, Tensor]:
        """Make the calls with their joined arguments. Returns the tensors that they give, as the tape knows them."""
        given = {}
        for key, call in calls.items():
            name, method, _ = key.rsplit("#", 2)
            metric = self._metrics[name]
            with users_code():
                result = (
                    _merged(metric, method, call)
                    if isinstance(call, list)
                    else getattr(metric, method)(*call[0], **call[1])
                )
            given.update({((key, path), "given"): leaf for path, leaf in tree.leaves(result)})
        for collection in self._collections if calls else ():
            if collection._groups_checked:
                collection._compute_groups_create_state_ref()
        return {(place, 0): leaf for place, leaf in given.items()}

    @never_compiled
    def _call(
        self, trace: Trace, calls: Any, name: str, method: str, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if trace.paused:  # by the call of a metric that holds this one
            return original(*args, **kwargs)
        key, metric = f"{name}#{method}#{len(calls)}", self._metrics[name]
        trace.events += 1
        with torch._C.DisableTorchFunction():
            by_state = self._takes_state(trace, key, metric, tree.tensors((args, kwargs)))
        if not by_state:
            calls[key] = tree.map_tensors((args, kwargs), lambda tensor: tensor.detach().clone())
        with trace.pausing(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torchmetrics")  # the real call will give those that hold
            if by_state:
                before = _save(metric)
                _load(metric, _fresh(metric))
            result = original(*args, **kwargs)
            if by_state:
                calls[key] = Each({name: _copy(getattr(metric, name)) for name in metric._defaults})
                metric._reduce_states(before[0])
        for path, leaf in tree.leaves(result):
            if isinstance(leaf, Tensor):
                with trace.pausing():
                    source = trace.run.tape.source("given", (key, path), leaf)
                trace.assign(leaf, trace.run.tape.total(source, leaf))
        return result

    def _takes_state(self, trace: Trace, key: str, metric: Metric, tensors: list[Tensor]) -> bool:
        """Whether a call is kept as a state of its own. Only torchmetrics' classes are known to add up."""
        roles = [trace.role(tensor) for tensor in tensors]
        if not roles or not all(isinstance(role, Split if trace.strict else Split | Mixed) for role in roles):
            return False
        if key not in self._by_state:
            size = sum(tensor.nbytes for tensor in tensors) * self._samples / trace.run.extent.size
            adds_up = type(metric).update.__module__.startswith("torchmetrics.") and len(_family(metric)) == 1
            adds_up &= all(reduction in _MERGING for reduction in metric._reductions.values())
            cannot_join = self._ragged or any(isinstance(r, Mixed) or not isinstance(r.order, int) for r in roles)  # type: ignore[union-attr]
            self._by_state[key] = adds_up and (cannot_join or size > _MOST_KEPT) and all(t.ndim for t in tensors)
        return self._by_state[key]


def _merged(metric: Metric, method: str, states: list[dict[str, Any]]) -> Any:
    """Make a call in which `update` adds some states."""

    def update() -> None:
        metric._computed, metric._update_count = None, metric._update_count + 1
        for state in states:
            earlier = {name: getattr(metric, name) for name in metric._defaults}
            for name, value in state.items():
                setattr(metric, name, _copy(value))
            metric._reduce_states(earlier)

    with patched(metric, "update", update):
        return getattr(metric, method)()


def _family(metric: Metric) -> list[Metric]:
    return [part for part in metric.modules() if isinstance(part, Metric)]


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else list(value) if isinstance(value, list) else value


def _save(metric: Metric) -> State:
    """All that a call may change. Wrappers keep some of it outside their declared state."""
    return [
        {name: value for name, value in vars(part).items() if name in part._defaults or _is_changing(name, value)}
        for part in _family(metric)
    ]


def _is_changing(name: str, value: Any) -> bool:
    return isinstance(value, Tensor | int | float | None) and name != "training"


def _fresh(metric: Metric) -> State:
    defaults = metric._defaults.items()
    return [{name: value.to(metric.device, copy=True) if isinstance(value, Tensor) else [] for name, value in defaults}]


def _load(metric: Metric, state: State) -> None:
    for part, values in zip(_family(metric), state, strict=True):
        vars(part).update(values)
