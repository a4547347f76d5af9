"""The user's hooks between the step and backward, when the closure that calls them is tried again.

Each takes effect once. It is not called again, and what it did to the module is kept: see `Rollback.restore`. Only a
hook that works on the graph, by a backward pass or a hook of its own, must be called on the graph of each attempt.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from slicewise.bridge.replacement import wrapped
from slicewise.bridge.shortages import passed_through
from slicewise.engine.batch import BatchRun
from slicewise.errors import DoesNotFit, SlicingError
from slicewise.memory.meter import uninterrupted
from slicewise.memory.oom import is_out_of_memory
from slicewise.state import graph
from slicewise.state.snapshot import Snapshot


class HooksRunOnce:
    """Follows the hooks of the module and the callbacks through the attempts at one batch."""

    def __init__(self) -> None:
        self._uses_graph: dict[tuple[int, str], bool] = {}  # for each hook that has returned

    def install(self, batch: BatchRun, hooks: Sequence[tuple[Any, str]], stack: ExitStack) -> None:
        """Follow some hooks until a stack is closed."""
        for owner, name in hooks:
            stack.enter_context(wrapped(owner, name, partial(self._call, batch, owner, name)))

    def clear(self) -> None:
        """The batch has ended."""
        self._uses_graph.clear()

    def _call(self, batch: BatchRun, owner: Any, name: str, hook: Callable[..., Any], /, *args: Any) -> None:
        uses_graph = self._uses_graph.get((id(owner), name))
        if uses_graph is False:
            return
        batch.hooks_ran, module = True, batch.step.module
        with uninterrupted(), ExitStack() as stack:
            if uses_graph:  # all else that it does has been done
                stack.callback(Snapshot(module, others={} if owner is module else {"callback": vars(owner)}).restore)
            self._uses_graph[id(owner), name] = _run(batch, f"{type(owner).__name__}.{name}", partial(hook, *args))


def _run(batch: BatchRun, name: str, hook: Callable[[], object]) -> bool:
    """Call a hook, and say whether it has worked on the graph."""
    registered, passes = graph.hooks_registered(), _backward_passes(batch)
    try:
        hook()
    except Exception as error:
        if is_out_of_memory(error) and not passed_through(error, "_engine_run_backward"):
            raise DoesNotFit(
                f"Memory ran out in `{name}`, which may have done a part of its work, so the batch cannot be run "
                "again. Leave more room with `MicroBatch(memory=...)`, or move that work to `on_train_batch_end`."
            ) from error
        raise
    ran_backward = any(now > before for now, before in zip(_backward_passes(batch), passes, strict=True))
    if ran_backward and batch.stands_in and name.endswith("backward"):  # the graph that it found may be one slice's
        raise SlicingError(f"`{name}` runs a backward pass of its own, which needs the graph of the whole batch.")
    return ran_backward or graph.hooks_registered() != registered


def _backward_passes(batch: BatchRun) -> tuple[int, int]:
    """One of these grows when a backward pass gives a weight a gradient."""
    assert batch.backward is not None
    return batch.backward.arrivals, sum(leaf.grad is not None for leaf in batch.step.gradients.leaves)
