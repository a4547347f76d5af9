"""The user's hooks between the step and backward, when the closure that calls them is tried again.

A hook that left no trace on the module or the graph has had all its effect, and is not called again. One that did
leave a trace is undone with the attempt, and is called again in the next. So each takes effect once.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from slicewise.bridge.facts import HOOKS
from slicewise.bridge.packages import Trainer
from slicewise.bridge.replacement import wrapped
from slicewise.engine.batch import BatchRun
from slicewise.errors import SlicingError
from slicewise.loss import graph
from slicewise.state.collectives import Collectives
from slicewise.state.snapshot import Snapshot


class HooksRunOnce:
    """Follows the hooks of the module and the callbacks through the attempts at one batch."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._done: set[tuple[int, str]] = set()
        self._to_repeat: list[tuple[Any, dict[str, Any]]] = []  # callbacks, with the attributes that they had

    def install(self, batch: BatchRun, hooks: Sequence[tuple[Any, str]], stack: ExitStack) -> None:
        """Follow some hooks until a stack is closed."""
        for owner, name in hooks:
            stack.enter_context(wrapped(owner, name, partial(self._call, batch, owner, name)))

    def go_back(self) -> None:
        """An attempt has failed. The module is restored by the engine, and the callbacks' attributes here."""
        while self._to_repeat:
            callback, attributes = self._to_repeat.pop()
            for key in vars(callback).keys() - attributes.keys() - set(HOOKS):
                del vars(callback)[key]
            vars(callback).update(attributes)

    def clear(self) -> None:
        """The batch has ended."""
        self._done.clear()
        self._to_repeat.clear()

    def _call(self, batch: BatchRun, owner: Any, name: str, hook: Callable[..., Any], /, *args: Any) -> Any:
        if (id(owner), name) in self._done:
            return None
        module, collectives = self._trainer.lightning_module, Collectives()
        attributes = {key: value for key, value in vars(owner).items() if key not in HOOKS}
        before, hooks, passes = Snapshot(module, copies=False), graph.hooks_registered(), _backward_passes(batch)
        traceless = False
        try:
            with collectives.watched():
                result = hook(*args)
            ran_backward = _backward_passes(batch) != passes
            if ran_backward and batch.stands_in and name == "on_before_backward":  # its graph may be one slice's
                raise SlicingError(
                    f"`{type(owner).__name__}.{name}` runs a backward pass, which needs the whole batch."
                )
            traceless = not ran_backward and graph.hooks_registered() == hooks and not before.touched()
            return result
        finally:
            if traceless:
                self._done.add((id(owner), name))
            else:
                batch.step.collectives.count += collectives.count
                self._to_repeat += [] if owner is module else [(owner, attributes)]


def _backward_passes(batch: BatchRun) -> object:
    """Changes when a backward pass gives a weight a gradient."""
    assert batch.backward is not None
    return batch.backward.arrivals, [leaf.grad is None for leaf in batch.step.gradients.leaves]
