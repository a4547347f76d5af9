"""Makes one update by calling the user's own `step` once for each chunk of parameters.

    optimizer.step(closure):   pre-hooks ─► closure ─► chunks ─► its own update, of nothing ─► post-hooks

An optimizer passes over parameters that have no gradient, so each call is shown the gradients of one chunk. That all
happens at the end of the closure. Whatever surrounds `step` (hooks, a scheduler, the scaler, Lightning) sees one call.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from slicewise.replay.stores import Wait
from slicewise.state.patch import never_compiled, patched
from slicewise.state.signals import signals_deferred
from slicewise.updates.stored import Shelf, Stored, finish

Gradients = dict[Tensor, Tensor | None]


class WholeParameter:
    """One parameter of a chunk. If it has a `shelf`, its state goes there afterwards."""

    def __init__(self, optimizer: optim.Optimizer, parameter: Tensor, shelf: Shelf | None) -> None:
        self._states, self._parameter, self._shelf = optimizer.state, parameter, shelf
        self._fetched: dict[str, Any] = {}

    def fetch(self) -> list[Wait]:
        """Start to bring its state to the device."""
        waits = []
        for name, stored in self._stored().items():
            self._fetched[name], wait = stored.fetch()
            waits.append(wait)
        return waits

    @contextmanager
    def shown(self, gradients: Gradients, writes: list[Wait]) -> Iterator[None]:
        """A block in which the optimizer updates it. The copies that start afterwards are added to `writes`."""
        parameter, earlier = self._parameter, self._stored()
        self._states.get(parameter, {}).update(self._fetched)
        self._fetched.clear()
        parameter.grad = gradients[parameter]
        yield
        gradients[parameter], parameter.grad = parameter.grad, None
        if self._shelf:
            writes += self._shelf.put_away(self._states.get(parameter, {}), earlier)

    def _stored(self) -> dict[str, Stored]:
        return {name: v for name, v in self._states.get(self._parameter, {}).items() if isinstance(v, Stored)}


class ParameterPart(WholeParameter):
    """A `span` of a large parameter's elements, for an optimizer that treats each element by itself.

    The optimizer gets it as a parameter of its own, with a copy of the counters. All parts of a parameter gather the
    new state in one dictionary, `after`, which the last of them puts in place.
    """

    def __init__(self, whole: WholeParameter, group: dict[str, Any], span: slice, after: dict[str, Any]) -> None:
        vars(self).update(vars(whole), _fetched={})
        self._group, self._span, self._after = group, span, after

    def fetch(self) -> list[Wait]:
        """Start to bring its state to the device."""
        waits = []
        for name, value in self._states.get(self._parameter, {}).items():
            if isinstance(value, Stored):
                value, wait = value.fetch(self._span)
                waits.append(wait)
            elif isinstance(value, Tensor):
                value = value.view(-1)[self._span] if value.ndim else value.clone()
            self._fetched[name] = value
        return waits

    @contextmanager
    def shown(self, gradients: Gradients, writes: list[Wait]) -> Iterator[None]:
        """A block in which the optimizer updates it. The copies that start afterwards are added to `writes`."""
        parameter, span, gradient = self._parameter, self._span, gradients[self._parameter]
        assert gradient is not None
        part = parameter.detach().view(-1)[span]
        part.grad = gradient.detach().view(-1)[span]
        self._states[part], self._fetched = self._fetched, {}
        self._group["params"].append(part)
        try:
            yield
        finally:
            self._group["params"][:] = [member for member in self._group["params"] if member is not part]
            state = self._states.pop(part)
        before = self._states.get(parameter, {})
        for name, value in state.items():
            if not (isinstance(value, Tensor) and value.ndim):
                self._after[name] = value
                continue
            whole = self._after.get(name, before.get(name))
            if whole is None:
                whole = Stored.like(parameter, self._shelf) if self._shelf else torch.empty_like(parameter)
            self._after[name] = whole
            if isinstance(whole, Stored):
                writes.append(whole.write(value, span.start))
            else:
                whole.view(-1)[span].copy_(value)  # nothing to do where it is that very view
        if span.stop == parameter.numel() and self._after:
            self._states[parameter].update(self._after)


@dataclass(frozen=True)
class Chunks:
    """The plan of one update. If it `overlaps`, a chunk's neighbours are copied while it is updated."""

    members: Sequence[Sequence[WholeParameter]]
    overlaps: bool = False

    def run(self, step: Callable[[], object], gradients: Gradients) -> None:
        """Make the update. The parameters' `gradients` have been taken from them."""
        reads: list[Wait] = []
        writes: list[Wait] = []
        try:
            for index, chunk in enumerate(self.members):
                if not (index and self.overlaps):
                    finish(writes)
                    reads = _fetch(chunk)
                finish(reads)
                if self.overlaps and index + 1 < len(self.members):
                    reads = _fetch(self.members[index + 1])
                with ExitStack() as stack:
                    for member in chunk:
                        stack.enter_context(member.shown(gradients, writes))
                    step()
                    finish(writes)  # those of the chunk before
        finally:
            finish(reads)
            finish(writes)


def _fetch(chunk: Sequence[WholeParameter]) -> list[Wait]:
    return [wait for member in chunk for wait in member.fetch()]


class ChunkedSteps:
    """Hooks on an optimizer, which make its update in chunks whenever `plan` gives some. It is asked after backward."""

    def __init__(self, optimizer: optim.Optimizer, plan: Callable[[], Chunks | None]) -> None:
        self._optimizer, self._plan = optimizer, plan
        self._taken: Gradients = {}
        self._hooks = optimizer.register_step_pre_hook(self._before), optimizer.register_step_post_hook(self._after)
        post_hooks: Any = optimizer._optimizer_step_post_hooks
        post_hooks.move_to_end(self._hooks[1].id, last=False)  # so that the user's find the gradients

    def remove(self) -> None:
        """Leave the optimizer as it was."""
        self._give_back()
        for hook in self._hooks:
            hook.remove()

    @never_compiled
    def _before(self, optimizer: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        options = dict(kwargs)
        closure = args[1] if len(args) == 2 else options.pop("closure", None)
        if len(args) > 2 or not (closure is None or callable(closure)) or _is_nested(optimizer):
            return None
        self._taken = {}
        planned = self._plan() if closure is None else None  # the scaler passes no closure
        if closure is None and planned is None:
            return None

        def then_update() -> Any:
            loss = None if closure is None else closure()
            if not self._taken and (chunks := planned or self._plan()):
                self._update(chunks, options)
            return loss

        return ((optimizer, then_update), options) if len(args) == 2 else (args, {**options, "closure": then_update})

    @never_compiled
    def _update(self, chunks: Chunks, options: dict[str, Any]) -> None:
        optimizer = self._optimizer
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self._taken[parameter], parameter.grad = self._taken.get(parameter, parameter.grad), None
        try:
            with signals_deferred(), without_hooks(optimizer):
                chunks.run(lambda: type(optimizer).step(optimizer, **options), self._taken)
        except BaseException:
            self._give_back()
            raise

    @never_compiled
    def _after(self, *_: object) -> None:
        if self._taken and not _is_nested(self._optimizer):
            self._give_back()

    def _give_back(self) -> None:
        for parameter, gradient in self._taken.items():
            parameter.grad = gradient
        self._taken = {}


def _is_nested(optimizer: optim.Optimizer) -> bool:
    """In a hook: whether its `step` was called by another of the same optimizer, as `super().step()` is."""
    caller = sys._getframe(2)
    frame = caller.f_back
    while frame and not (frame.f_code is caller.f_code and frame.f_locals.get("self") is optimizer):
        frame = frame.f_back
    return frame is not None


def has_hooks(optimizer: optim.Optimizer) -> bool:
    """A wrapper around another optimizer may lack some of the tables of hooks that torch gives each."""
    return all(f"_optimizer_{name}_hooks" in vars(optimizer) for name in ("step_pre", "step_post", "state_dict_post"))


@contextmanager
def without_hooks(optimizer: optim.Optimizer) -> Iterator[None]:
    """A block in which `step` calls neither the hooks that an optimizer has so far nor those of the process."""
    with ExitStack() as stack:
        for when in ("pre", "post"):
            stack.enter_context(patched(optimizer, f"_optimizer_step_{when}_hooks", OrderedDict()))
            stack.enter_context(patched(sys.modules[optim.Optimizer.__module__], f"_global_optimizer_{when}_hooks", {}))
        yield
