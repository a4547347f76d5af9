"""All that comes of calling the step on a part of the batch, and the same for the whole.

Each call leaves the module as it found it: what it logs, appends, gives to metrics and assigns is taken for its report.
In the end the reports are joined, and take effect once.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from slicewise.batch import tree
from slicewise.outputs.counters import Counters
from slicewise.outputs.metrics import MetricCalls
from slicewise.proof.numbers import is_number
from slicewise.proof.pulls import as_text
from slicewise.proof.roles import Mixed
from slicewise.proof.run import Differs, Run
from slicewise.proof.trace import Trace
from slicewise.rejection import Cause
from slicewise.state.compare import close
from slicewise.state.snapshot import Snapshot
from slicewise.step.result import Log, StepResult
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step

_REDUCING = "reduce_fx", "on_step", "on_epoch"

Join = Callable[[str], Any]
"""Gives the whole's report under a key."""


class Effects:
    """The effects of one batch's calls.

    Args:
        step: The step.
        start: The module as the batch found it.
        metrics: Follows its metrics.
        counters: Follows its running sums, if the parts are slices that must be proved.
        guards_state: Each call is to find the module's attributes as the batch did.

    Attributes:
        changed: The attributes that the last call has changed.
        refuses_graphs: An attribute with a graph rules out slices, since a hook may run backward through it.
    """

    def __init__(
        self, step: Step, start: Rollback, metrics: MetricCalls, counters: Counters | None, guards_state: bool
    ) -> None:
        self.changed: dict[str, Any] = {}
        self._step, self._snapshot, self._restore = step, start.snapshot, start.restore_module
        self._metrics, self._counters, self._guards_state = metrics, counters, guards_state
        self._logs: dict[str, Log] = {}
        self._is_dirty, self.refuses_graphs = False, True
        self._stop: Callable[[], None] = lambda: None
        self._given: object = None  # all that Python has had of the samples in the last call

    def call(self, trace: Trace, step: Callable[[], StepResult], is_probe: bool, is_last: bool) -> dict[str, Any]:
        """Make a call, and give its report."""
        trace.may_write = self._snapshot.can_restore
        with trace.pausing():
            self.undo(keep=is_probe)
            lengths = {name: len(found) for name, found in self._snapshot.lists().items()}
        counters = None if is_probe else self._counters
        with (
            self._metrics.watching(trace) as calls,
            self._step.function.stop_deferred() as stop,
            counters.advanced() if counters and is_last else nullcontext(),
        ):
            result = step()
        appended = {}
        with trace.pausing():
            for name, found in self._snapshot.lists().items():
                if (new := found[lengths.get(name, 0) :]) and (trace.run.pulls or not self._lists_calls(found, new)):
                    appended[name] = new
                    del found[-len(new) :]
            # A search for changes is slow. If the last call made none, nor has one that Python cannot tell from it.
            given = trace.run.extent, as_text(trace.run)
            is_repeat = trace.strict and given == self._given and not (trace.columns or is_probe or is_last)
            changed = {} if is_repeat and not self.changed else self._snapshot.changes()
            rebound = self._snapshot.rebound() if any(map(is_number, changed.values())) else {}
        if counters:
            counters.note(rebound)
        for name, value in changed.items() if self.refuses_graphs else ():
            if any(
                tensor.requires_grad and (tensor.is_leaf or trace.role(tensor)) for tensor in tree.tensors(value, True)
            ):
                trace.object(Mixed(f"the step keeps `{name}` with its graph"), Cause.CHANGES_STATE)
        logs, repeats = {}, Counter[str]()
        for log in result.logs:
            # Parts must agree on the keys, and so on how a log is reduced.
            logs["#".join(map(str, (log.name, repeats[log.name], *map(log.options.get, _REDUCING))))] = log
            repeats[log.name] += 1
        if not is_probe:
            self.changed, self._given, self._stop = changed, given, stop
            self._is_dirty = bool(changed) or trace.run.has_written or self._snapshot.has_generators()
            self._logs = {key: replace(log, value=None, options={**log.options}) for key, log in logs.items()}
        return {
            "loss": result.loss,
            "output": result.output,
            "logs": {key: {"value": log.value, "size": log.options.get("batch_size")} for key, log in logs.items()},
            "metrics": calls,
            "appended": appended,
            "state": changed if self._guards_state else {},
            "before": {name: old for name, (_, _, old) in rebound.items() if is_number(old)},
        }

    def _lists_calls(self, found: list[Any], new: list[Any]) -> bool:
        """Whether a list is a hook's own record of sizes, as a profiler keeps. That is about the calls that ran."""
        if not all(type(entry) is int for entry in new):
            return False
        tables = (
            table for layer in self._step.module.modules() for table in (layer._forward_pre_hooks, layer._forward_hooks)
        )
        hooks = (hook for table in tables for hook in table.values())
        return any(own is found for hook in hooks for own in getattr(hook, "__dict__", {}).values())

    def undo(self, keep: bool = False) -> None:
        """Take back the last call's changes. A trial will bring them back, so it must `keep` them in mind."""
        if self._is_dirty and self._guards_state:
            self._restore()
            self._is_dirty = keep

    def drop(self) -> None:
        """Take back all that an unwatched call has done."""
        self._restore()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """A block of calls that run parts again, after which the module is as the last real call left it."""
        after = Snapshot(self._step.module) if self._is_dirty else None
        yield
        if after is not None:
            after.restore()
            self._is_dirty = True

    def finish(self, join: Join, given: dict[Any, Tensor]) -> StepResult:
        """Have the whole's report take effect, and give what is left for the training loop."""
        given.update(self._metrics.finish(join("metrics")))
        logs = []
        for key, found in join("logs").items():
            log = self._logs[key]
            options = (
                log.options if found["size"] is None else {**log.options, "batch_size": round(float(found["size"]))}
            )
            logs.append(replace(log, value=found["value"], options=options))
        result, lists = StepResult(join("loss"), join("output"), logs), self._snapshot.lists()
        for name, entries in join("appended").items():
            lists[name].extend(entries)
        self._stop()
        return result

    def assign(self, join: Join, last: Run) -> None:
        """The module has the last part's new attributes. Give it the whole's where those differ."""
        state = join("state")
        rebound, queues = (self._snapshot.rebound(), self._snapshot.queues()) if state else ({}, {})
        for name, value in state.items():
            is_shared = not any(path[:2] == ("state", name) for path in last.roles)
            if is_shared and close(_without_tensors(last.report["state"][name]), _without_tensors(value), 0):
                continue
            if (entry := rebound.get(name)) is not None:
                entry[0][entry[1]] = value
            elif (queue := queues.get(name)) is not None:
                queue.clear()
                queue.extend(value)
            else:
                raise Differs(f"the step changes `{name}` by what it has of the batch")


def _without_tensors(nest: Any) -> list[Any]:
    return [leaf for _, leaf in tree.leaves(nest, objects=True) if not isinstance(leaf, Tensor)]
