"""Running code for what it shows, without leaving a trace."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from typing_extensions import override

from slicewise.state.bounds import check_indices
from slicewise.state.collectives import Collectives
from slicewise.state.randomness import RandomState, without_chance
from slicewise.state.snapshot import Snapshot
from slicewise.state.tensors import Observer


@dataclass
class Trial:
    """What a trial can look at and undo."""

    snapshot: Snapshot
    generators: RandomState
    collectives: Collectives

    def rewind(self) -> None:
        """Go back to the start."""
        self.snapshot.restore()
        self.generators.restore()


@contextmanager
def trial(snapshot: Snapshot, device: torch.device, repeatable: bool = False) -> Iterator[Trial]:
    """Run a block uncompiled and without other ranks, then undo it.

    If `repeatable`, a sample gives the same result in any slice: no chance, and no reduced-precision kernels.
    """
    running = Trial(snapshot, RandomState(device), Collectives())
    with ExitStack() as stack:
        stack.callback(running.rewind)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message="(?!slicewise)")  # they are about samples that never train
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(running.collectives.faked())
        observers = [snapshot.watcher(), *([] if device.type == "cpu" else [check_indices])]
        stack.enter_context(_Operations(observers, repeatable))
        if repeatable and device.type == "cuda":
            stack.enter_context(_without_tf32())
            _set(stack, torch.backends.cudnn, "benchmark", False)  # tuning takes seconds for each new shape
        yield running


class _Operations(TorchDispatchMode):
    """All that a trial does to each operation, in one mode: every further one slows a trial noticeably."""

    def __init__(self, observers: list[Observer], repeatable: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observers, self._repeatable = observers, repeatable

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for observe in self._observers:
            observe(func, args, kwargs)
        return without_chance(func, args, kwargs) if self._repeatable else func(*args, **kwargs)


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
