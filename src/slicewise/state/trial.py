"""Running code for what it shows, without leaving a trace."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from slicewise.state.bounds import CheckedIndices
from slicewise.state.collectives import Collectives
from slicewise.state.randomness import NoChance, RandomState
from slicewise.state.snapshot import Snapshot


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
        stack.enter_context(snapshot.watching())
        if device.type != "cpu":
            stack.enter_context(CheckedIndices())  # type: ignore[no-untyped-call]
        if repeatable:
            stack.enter_context(NoChance())  # type: ignore[no-untyped-call]
        if repeatable and device.type == "cuda":
            stack.enter_context(_without_tf32())
        yield running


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
