"""Running code for what it shows, without leaving a trace."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from slicewise.state.bounds import inputs_checked
from slicewise.state.collectives import Collectives, is_distributed
from slicewise.state.operations import Interceptor, Observer, Operation, active_interceptors
from slicewise.state.optimizers import OptimizerStates
from slicewise.state.randomness import RandomState, without_chance
from slicewise.state.signals import signals_deferred
from slicewise.state.snapshot import Snapshot
from slicewise.stopwatch import timed

_UNINITIALIZED = frozenset({"empty", "empty_like", "new_empty"})


@dataclass
class Trial:
    """What a trial can look at and undo."""

    snapshot: Snapshot
    generators: RandomState
    collectives: Collectives
    optimizers: OptimizerStates = field(default_factory=OptimizerStates)

    def rewind(self) -> None:
        """Go back to the start."""
        self.snapshot.restore()
        self.generators.restore()
        self.optimizers.restore()


@contextmanager
def trial(snapshot: Snapshot, device: torch.device, repeatable: bool = False, variant: int = 0) -> Iterator[Trial]:
    """Run a block uncompiled and without other ranks, then undo it.

    If `repeatable`, a sample gives the same result in any window: no chance, and no reduced-precision kernels.
    Single draws then depend on the `variant`, so that checks meet both sides of a branch on one.
    """
    running = Trial(snapshot, RandomState(device), Collectives())
    with ExitStack() as stack:
        stack.enter_context(timed("planning", "trying a few samples"))
        stack.enter_context(signals_deferred())
        for outer in active_interceptors():
            if not outer.sees_trials:  # nor the rewind
                _set(stack, outer, "paused", True)
        stack.callback(running.rewind)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message="(?!slicewise)")  # they are about samples that never train
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(running.collectives.faked())
        stack.enter_context(running.optimizers.watched())
        stack.enter_context(inputs_checked(device))
        stack.enter_context(_Operations(snapshot.watcher(), repeatable, variant, snapshot.lazy()))
        if repeatable and device.type == "cuda":
            stack.enter_context(_without_tf32())
            _set(stack, torch.backends.cudnn, "benchmark", False)  # tuning takes seconds for each new shape
        yield running


class _Operations(Interceptor):
    """All that a trial does to each operation."""

    def __init__(self, before_write: Observer, repeatable: bool, variant: int = 0, lazy: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._variant, self._lazy = variant, lazy
        self._before_write, self._repeatable = before_write, repeatable
        self._distributed = is_distributed()
        self.sees_repeats = repeatable or self._distributed  # a repeat writes to what has been copied already

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        if operation.written:
            with torch._C.DisableTorchFunction():
                self._before_write(operation, args, kwargs)
        # A lazy layer keeps the weights that it draws here, so chance is back once one has taken shape.
        if self._repeatable and operation.draws and all(map(nn.parameter.is_lazy, self._lazy)):
            return without_chance(self.proceed, operation, args, kwargs, self._variant)
        result = self.proceed(operation, args, kwargs)
        if self._distributed and operation.name in _UNINITIALIZED:  # it may await a broadcast that will not come
            result.zero_()
        return result


@contextmanager
def _without_tf32() -> Iterator[None]:
    """torch has an older and a newer switch for this, and raises if they are mixed. Use the one that the user did."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        try:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        except RuntimeError:
            _set(stack, backends.cuda.matmul, "fp32_precision", "ieee")
        with suppress(RuntimeError):
            _set(stack, backends.cudnn, "allow_tf32", False)
        for kind in (backends.cudnn.conv, backends.cudnn.rnn):
            if kind.fp32_precision == "tf32":
                _set(stack, kind, "fp32_precision", "ieee")
        yield


def _set(stack: ExitStack, owner: Any, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def no_autocast(device: torch.device) -> Iterator[None]:
    """Autocast off, as it is for Lightning's own backward."""
    with ExitStack() as stack:
        for kind in {"cpu", device.type}:
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
