"""Calls torchmetrics objects once, with the whole batch, though the step calls them on its slices.

A slice's call works on a copy of the metric's state, and its arguments are kept. In the end they are joined, and the
call is made for real. Arguments that are too large to keep, such as logits, are turned into a state of their own
instead, and the states are merged as torchmetrics merges those of batches. So are those of a call that has had no room
for the whole batch, as a metric with many thresholds may.
"""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import CatMetric, Metric, MetricCollection
from torchmetrics.utilities import data as reductions

from slicewise.batch import tree
from slicewise.memory.failures import users_code
from slicewise.memory.oom import is_out_of_memory
from slicewise.proof.numbers import is_number
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.run import Differs, Each
from slicewise.proof.tape import Key
from slicewise.proof.trace import Trace, rejected
from slicewise.rejection import Cause, Restart
from slicewise.state.methods import replaced
from slicewise.state.patch import never_compiled, patched

Scorer = Metric | MetricCollection
Attributes = dict[str, Any]

_METHODS = ("forward", "update", "compute", "reset", "to", "_compute_groups_create_state_ref")
_NOT_STATE = frozenset({*vars(nn.Module()), *_METHODS})
_MERGING = reductions.dim_zero_sum, reductions.dim_zero_max, reductions.dim_zero_min, reductions.dim_zero_cat
_BY_ELEMENT = tuple(f"torchmetrics.{name}" for name in ("classification", "regression", "aggregation", "text"))
_MOST_KEPT, _SHARE_KEPT = 2**20, 1 / 16  # bytes of a call's arguments for a batch, and a share of the room


class _CallSummary(NamedTuple):
    """What is kept of a call in place of its arguments.

    Attributes:
        states: For each metric, the state that this call alone gives it.
        has_probabilities: Whether all scores were in [0, 1]. If not, a classification metric takes them for logits.
    """

    states: list[Attributes]
    has_probabilities: Tensor | None


class NoRoomForMetric(Restart):
    """A metric's call on the whole batch has run out of memory, and states that are merged could take its place."""


class MetricCalls:
    """Follows the metrics of a module through the parts of one batch.

    Args:
        metrics: The metrics by name.
        collections: The collections that some of them are in.
        samples: The samples in the batch.
        ragged: The parts differ in length, so that their tensors cannot be joined as they are.
        room: The bytes that activations have. Arguments are kept only if they take a small part of that.
    """

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        collections: Sequence[MetricCollection],
        samples: int,
        ragged: bool,
        room: float,
    ) -> None:
        self._samples, self._ragged = samples, ragged
        self._most_kept = min(_MOST_KEPT, _SHARE_KEPT * room)
        self._scorers: list[tuple[str, Scorer]] = list(metrics.items())
        names = {id(metric): name for name, metric in metrics.items()}
        for collection in filter(len, collections):
            member = names.get(id(next(collection.children())), "")
            self._scorers.append((member.rpartition(".")[0], collection))
        self._summarised: dict[str, bool] = {}  # for each call, as the first part decided
        self._could_merge: set[str] = set()
        self._left: dict[int, Attributes] = {}  # each scorer as its last call has left it
        self._edited: str | None = None

    @contextmanager
    def watching(self, trace: Trace) -> Iterator[dict[str, Any]]:
        """Surrounds one call of the step. Yields what it gives its metrics, in order."""
        calls: dict[str, Any] = {}
        with ExitStack() as stack:
            stack.callback(self._left.clear)
            for index, (_, scorer) in enumerate(self._scorers):
                for method in _METHODS:
                    if hasattr(type(scorer), method):
                        stack.enter_context(replaced(scorer, method, partial(self._call, trace, calls, index, method)))
                stack.callback(_load, scorer, _attributes(scorer))
                with trace.pausing():
                    _load(scorer, _copied(_attributes(scorer)))
                self._left[id(scorer)] = _attributes(scorer)
            yield calls
            for name, scorer in self._scorers:
                self._find_edits(name, scorer)
        if self._edited:
            raise rejected(Mixed(f"the step assigns to `{self._edited}`, which is in a metric"), Cause.CHANGES_STATE)

    def finish(self, calls: Mapping[str, Any]) -> dict[Key, Tensor]:
        """Make the calls with their joined arguments. Returns the tensors that they give, as the tape knows them."""
        given: dict[Key, Tensor] = {}
        for key, call in calls.items():
            _, index, method, _ = key.rsplit("#", 3)
            name, scorer = self._scorers[int(index)]
            with ExitStack() as stack:
                args, kwargs = call if isinstance(call, tuple) else ((), {})
                if not isinstance(call, tuple):
                    stack.enter_context(_updated_by(name, scorer, call))
                try:
                    with users_code():
                        result = getattr(scorer, method)(*args, **kwargs)
                except Exception as error:
                    if is_out_of_memory(error) and key in self._could_merge and not self._summarised[key]:
                        raise NoRoomForMetric(f"the metric `{name}` has no room for the whole batch") from error
                    raise
            for path, leaf in tree.leaves(result):
                if isinstance(leaf, Tensor):
                    given[((key, path, leaf.shape), "given"), 0] = leaf
        return given

    @never_compiled
    def _call(
        self, trace: Trace, calls: dict[str, Any], index: int, method: str, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if trace.paused:  # by the call of a metric that holds this one
            return original(*args, **kwargs)
        name, scorer = self._scorers[index]
        key = f"{name}#{index}#{method}#{len(calls)}"
        trace.events += 1
        family = [part for part in scorer.modules() if id(part) in self._left]
        for part in family:
            self._find_edits(name, part)
        with torch._C.DisableTorchFunction():
            is_summarised = self._is_summarised(trace, key, scorer, (args, kwargs))
        tensors = tree.tensors((args, kwargs))
        is_empty = method == "update" and tensors and not any(tensor.numel() for tensor in tensors)
        call = partial(_nothing if is_empty else original, *args, **kwargs)  # many metrics fail on an empty selection
        if not is_summarised:
            calls[key] = tree.map_tensors((args, kwargs), lambda tensor: tensor.detach().clone())
        with trace.pausing(), _rehearsal():
            if is_summarised:
                result, summary = _summarised(scorer, call, tensors[0])
                calls[key] = Each(summary)
            else:
                result = call()
            result = tree.map_tensors(result, torch.clone)  # the role is on the storage, which results may share
            for path, leaf in tree.leaves(result):
                if isinstance(leaf, Tensor):
                    root = leaf if leaf.requires_grad else None
                    source = trace.run.tape.source("given", (key, path, leaf.shape), leaf, root)
                    trace.assign(leaf, trace.run.tape.total(source, leaf))
            for part in family:
                _hide_state(trace, name, part)
                self._left[id(part)] = _attributes(part)
        return result

    def _find_edits(self, name: str, scorer: nn.Module) -> None:
        """What the step itself assigns to a metric would be lost with the copy."""
        left = self._left[id(scorer)]
        for key, value in _attributes(scorer).items():
            earlier = left.get(key, self)
            if value is not earlier and not (isinstance(value, int | float | str) and value == earlier):
                self._edited = f"{name}.{key}"

    def _is_summarised(self, trace: Trace, key: str, scorer: Scorer, arguments: Any) -> bool:
        """Whether a call is kept as a state of its own."""
        tensors = tree.tensors(arguments)
        roles = [trace.role(tensor) for tensor in tensors]
        if not roles or not all(isinstance(role, Split if trace.strict else Split | Mixed) for role in roles):
            return False
        if key not in self._summarised:
            splits = [] if self._ragged else [role for role in roles if isinstance(role, Split)]
            can_join = sum(isinstance(role.order, int) for role in splits) == len(roles)
            in_order = sum((role.dim, role.order) == (0, 1) for role in splits) == len(roles)
            size = sum(tensor.nbytes for tensor in tensors) * self._samples / trace.run.extent.size
            if (
                all(_adds_up(metric, in_order) for metric in _members(scorer))
                and all(tensor.ndim for tensor in tensors)
                and not any(is_number(leaf) for _, leaf in tree.leaves(arguments))  # it may be the size of the slice
            ):
                self._could_merge.add(key)
            self._summarised[key] = key in self._could_merge and (size > self._most_kept or not can_join)
        return self._summarised[key]


def _adds_up(metric: Metric, in_order: bool) -> bool:
    """Whether updates with the parts of a batch are one with the whole. They are `in_order` if they are its rows."""
    home = type(metric).update.__module__
    if not home.startswith("torchmetrics.") or sum(isinstance(part, Metric) for part in metric.modules()) > 1:
        return False
    if any(reduction not in _MERGING for reduction in metric._reductions.values()):
        return False
    if getattr(metric, "data_range", ...) is None:  # each update takes the range of its own images
        return False
    keeps_rows = isinstance(metric, CatMetric) or getattr(metric, "multidim_average", None) == "samplewise"
    return in_order or (home.startswith(_BY_ELEMENT) and not keeps_rows)


def _summarised(scorer: Scorer, call: Callable[[], Any], scores: Tensor) -> tuple[Any, _CallSummary]:
    """Make a call on fresh states."""
    members = _members(scorer)
    earlier = list(map(_state, members))
    for metric in members:
        for name, value in metric._defaults.items():
            setattr(metric, name, value.to(metric.device, copy=True) if isinstance(value, Tensor) else [])
    with ExitStack() as stack:
        if isinstance(scorer, MetricCollection):  # each member is to have a state of its own
            stack.enter_context(patched(scorer, "_groups_checked", False))
            stack.enter_context(patched(scorer, "_enable_compute_groups", False))
            stack.enter_context(patched(scorer, "_groups", {}))
        result = call()
    states = [tree.map_tensors(_state(metric), lambda tensor: tensor.detach().clone()) for metric in members]
    for metric, state in zip(members, earlier, strict=True):
        metric._reduce_states(state)
    has_probabilities = None
    classifies = any(type(metric).update.__module__.startswith("torchmetrics.classification") for metric in members)
    if classifies and scores.is_floating_point() and scores.numel():
        least, most = scores.detach().aminmax()
        has_probabilities = (least >= 0) & (most <= 1)
    return result, _CallSummary(states, has_probabilities)


@contextmanager
def _updated_by(name: str, scorer: Scorer, summaries: list[_CallSummary]) -> Iterator[None]:
    """A block in which `update` takes no arguments, and adds some states."""
    found = [summary.has_probabilities for summary in summaries if summary.has_probabilities is not None]
    if found and len(set(torch.stack(found).tolist())) > 1:
        raise Differs(f"`{name}` takes the scores of some slices for probabilities, and those of others for logits")
    with ExitStack() as stack:
        for position, metric in enumerate(_members(scorer)):
            states = [summary.states[position] for summary in summaries]
            stack.enter_context(patched(metric, "update", partial(_add, metric, states)))
        yield


def _add(metric: Metric, states: list[Attributes]) -> None:
    metric._computed, metric._update_count = None, metric._update_count + 1
    for state in states:
        earlier = _state(metric)
        vars(metric).update(_copied(state))
        metric._reduce_states(earlier)


def _hide_state(trace: Trace, name: str, scorer: nn.Module) -> None:
    """After a call on a slice, the state is not the whole batch's. It is copied, since it may hold an argument."""
    hidden = Mixed(f"the step reads the state of the metric `{name}`")
    for key, value in _state(scorer).items() if isinstance(scorer, Metric) else ():
        if isinstance(value, Tensor):
            setattr(scorer, key, value := value.detach().clone())
            trace.give(value, hidden, writable=False)
        elif value and isinstance(value[-1], Tensor):
            value[-1] = value[-1].detach().clone()
            trace.give(value[-1], hidden, writable=False)


@contextmanager
def _rehearsal() -> Iterator[None]:
    """A block that leaves warnings and random numbers to the real call.

    `catch_warnings` would make Python forget which warnings it has shown, and so repeat them for each batch.
    """
    with patched(warnings, "warn", _nothing), torch.random.fork_rng(devices=()):
        yield


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _members(scorer: Scorer) -> list[Any]:
    return list(scorer.children()) if isinstance(scorer, MetricCollection) else [scorer]


def _state(metric: Metric) -> Attributes:
    return {name: getattr(metric, name) for name in metric._defaults}


def _attributes(scorer: nn.Module) -> Attributes:
    """All that a call may change. Wrappers and users' metrics keep some of it outside their declared state."""
    return {name: value for name, value in vars(scorer).items() if name not in _NOT_STATE}


def _load(scorer: nn.Module, attributes: Attributes) -> None:
    for name in _attributes(scorer).keys() - attributes.keys():
        del vars(scorer)[name]
    vars(scorer).update(attributes)


def _copied(value: Any) -> Any:
    """A copy that calls may change. They only append to lists, which can hold the data of a whole epoch."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        twin = value.copy()
        for key, member in value.items():
            twin[key] = _copied(member)
        return twin
    return copy.copy(value) if isinstance(value, list | set | deque) else value
