"""Gives torchmetrics objects the values of the whole batch, though they are called on its slices.

A metric's running state adds up over slices by itself. Two things do not: the step value that `forward` returns,
and a metric that is fed one number for the batch, such as a `MeanMetric` of the loss. A step that resets a metric,
or computes with its running value, cannot run in slices at all.
"""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from slicewise.batch import tree
from slicewise.batch.join import is_number
from slicewise.batch.tree import Path
from slicewise.loss.compare import close
from slicewise.outputs.appends import Appends, Lists
from slicewise.outputs.running_values import RunningValues
from slicewise.state.methods import replaced
from slicewise.state.patch import patched
from slicewise.step.step import users_code

State = list[dict[str, Any]]  # for a metric and for each metric inside it
Origin = tuple[str, Path]  # a call, and a place in what it returned


class MetricCalls:
    """Follows the metrics of a module through the slices of one batch.

    Args:
        metrics: The metrics by name.
        by_sample: Metrics and lists that are fed numbers in a loop over the samples, which needs no help.
        lists: Gives the module's lists, whose new entries are followed as well.
        collections: The collections that some of the metrics are in.

    Attributes:
        metrics: The metrics by name.
        objection: Why the last call would not have been the same on the whole batch, if it would not.
    """

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        by_sample: Collection[str] = (),
        lists: Lists = dict,
        collections: Sequence[MetricCollection] = (),
    ) -> None:
        self.metrics, self._collections = metrics, collections
        self._direct, self._lists, self._appends = set(by_sample), lists, Appends()
        self._before: dict[str, State] = {}
        self._batch_states: dict[str, State] = {}
        self._calls = Counter[str]()
        self._fed: dict[str, Any] = {}
        self._returned: dict[int, tuple[Any, Origin]] = {}
        self._busy = False
        self.objection: str | None = None
        self._computed: dict[str, int] = {}  # the metrics that the last call computed, and their updates until then
        self._values = RunningValues()

    def fork(self, lists: Lists) -> "MetricCalls":
        """A copy to go on from, which can be thrown away if the attempt fails."""
        twin = copy.copy(self)
        twin._direct, twin._before = set(self._direct), dict(self._before)
        twin._lists, twin._appends = lists, self._appends.fork()
        twin._batch_states = {
            key: [{name: _copy(value) for name, value in values.items()} for values in state]
            for key, state in self._batch_states.items()
        }
        return twin

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds one call of the step."""
        self._calls.clear()
        self._fed, self._returned, self.objection, self._values = {}, {}, None, RunningValues()
        updates = {name: metric._update_count for name, metric in self.metrics.items()}
        with ExitStack() as stack:
            for name, metric in self.metrics.items():
                for method in ("forward", "update"):
                    stack.enter_context(replaced(metric, method, partial(self._call, name, method)))
                stack.enter_context(replaced(metric, "reset", partial(self._reset, name)))
                stack.enter_context(replaced(metric, "compute", partial(self._compute, name)))
            # A collection joins for good the metrics whose states are equal after its first update. On a few samples
            # that happens by chance.
            for collection in self._collections:
                if not collection._groups_checked:
                    stack.enter_context(patched(collection, "_enable_compute_groups", False))
            if self._computed:  # following each operation is slow, so it takes an earlier slice to ask for it
                stack.enter_context(self._values)
            self._computed = {}
            self._appends.before(self._lists)
            yield
        for name, count in self._computed.items():
            now = self.metrics[name]._update_count
            if now != updates[name] and (now != count or name in self._values.used):
                self.objection = f"the step reads the running value of `{name}`, which it also updates"
        entries = self._appends.after(self._lists)
        self._fed.update({key: entry for key, entry in entries.items() if key.split("#")[0] not in self._direct})

    @property
    def fed(self) -> dict[str, Any]:
        """The arguments of the last slice's calls that were given single numbers."""
        return self._fed

    def origin(self, value: Any) -> Origin | None:
        """The call of the last slice that returned this very object."""
        return self._returned.get(id(value), (None, None))[1]

    def finish(self, fed: dict[str, Any]) -> dict[Origin, Any]:
        """Set each metric's step value, and return what each call would have returned for the whole batch.

        `fed` holds the merged arguments of the calls that were given single numbers.
        """
        results = {}
        for name in self._before.keys() - self._direct:
            _load(self.metrics[name], self._before[name])
        self._appends.finish(self._lists, fed, self._direct)
        for key, given in fed.items():
            name, method, _ = key.rsplit("#", 2)
            if name not in self._direct and method != "append":
                results[key] = getattr(self.metrics[name], method)(*given[0], **given[1])
        for key, state in self._batch_states.items():
            metric = self.metrics[key.split("#")[0]]
            if key not in results:
                results[key] = metric._forward_cache = _value(metric, state)
        for name in self._computed:
            results[f"{name}#compute"] = _value(self.metrics[name], _save(self.metrics[name], copied=False))
        return {(key, path): leaf for key, result in results.items() for path, leaf in tree.leaves(result)}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, name: str, method: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._busy:
            return original(*args, **kwargs)
        metric, key = self.metrics[name], f"{name}#{method}#{self._calls[name]}"
        self._calls[name] += 1
        given = [leaf for _, leaf in tree.leaves((args, kwargs))]
        if given and all(map(is_number, given)) and name not in self._direct:
            self._before.setdefault(name, _save(metric, copied=True))
            self._fed[key] = tree.map_tensors((args, kwargs), lambda tensor: tensor.detach().clone())
        else:
            self._direct.add(name)
        with patched(self, "_busy", True):
            result = original(*args, **kwargs)
            if method == "forward":
                with _swapped(metric, self._batch_states.setdefault(key, _fresh(metric))), warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # the call above has given them
                    metric.update(*tree.map_tensors(args, Tensor.detach), **tree.map_tensors(kwargs, Tensor.detach))
                self._returned.update({id(leaf): (leaf, (key, path)) for path, leaf in tree.leaves(result)})
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _reset(self, name: str, original: Callable[[], None]) -> None:
        if not self._busy:
            self.objection = f"the step resets `{name}`"
        original()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _compute(self, name: str, original: Callable[[], Any]) -> Any:
        if self._busy:
            return original()
        with patched(self, "_busy", True):
            result = original()
        self._computed.setdefault(name, self.metrics[name]._update_count)
        self._values.follow(result, name)
        self._returned.update({id(leaf): (leaf, (f"{name}#compute", path)) for path, leaf in tree.leaves(result)})
        return result

    def states(self) -> dict[str, State]:
        """A copy of each metric's state."""
        return {name: _save(metric, copied=True) for name, metric in self.metrics.items()}

    def differing(self, states: dict[str, State], bound: float) -> list[str]:
        """The metrics whose value is not the one that they have in other `states`."""
        mine = self.states()
        return [
            name
            for name, metric in self.metrics.items()
            if not close(_summary(states[name]), _summary(mine[name]), bound)
            and not close(_value(metric, states[name]), _value(metric, mine[name]), bound)
        ]


def _summary(state: State) -> list[Any]:
    """What stays the same however a list of tensors is divided. Comparing it spares most calls of `compute`."""
    values = [value for own in state for name, value in own.items() if not name.startswith("_")]
    lists = [tree.tensors(value) for value in values if isinstance(value, list)]
    totals = [(sum(float(t.float().nansum()) for t in found), sum(map(torch.numel, found))) for found in lists]
    return [*totals, *(value for value in values if isinstance(value, Tensor))]


def _value(metric: Metric, state: State) -> Any:
    """What a metric computes from a state, on this rank alone."""
    with _swapped(metric, state), users_code(), ExitStack() as stack:
        for part in _family(metric):
            stack.enter_context(patched(part, "_to_sync", False))
        return metric.compute()


def _family(metric: Metric) -> list[Metric]:
    return [part for part in metric.modules() if isinstance(part, Metric)]


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else list(value) if isinstance(value, list) else value


def _save(metric: Metric, copied: bool) -> State:
    names = [(part, [*part._defaults, "_update_count", "_computed"]) for part in _family(metric)]
    return [
        {name: _copy(getattr(part, name)) if copied else getattr(part, name) for name in own} for part, own in names
    ]


def _fresh(metric: Metric) -> State:
    return [
        {
            **{
                name: d.to(part.device, copy=True) if isinstance(d, Tensor) else []
                for name, d in part._defaults.items()
            },
            **{"_update_count": 0, "_computed": None},
        }
        for part in _family(metric)
    ]


def _load(metric: Metric, state: State) -> None:
    for part, values in zip(_family(metric), state, strict=True):
        for name, value in values.items():
            setattr(part, name, value)


@contextmanager
def _swapped(metric: Metric, state: State) -> Iterator[None]:
    """Let a metric work on another state, which is updated in place."""
    own = _save(metric, copied=False)
    _load(metric, state)
    try:
        yield
    finally:
        state[:] = _save(metric, copied=False)
        _load(metric, own)
