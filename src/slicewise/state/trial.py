"""Running code for what it shows, without leaving a trace."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
            stack.enter_context(_without_tf32(device))
        yield running


@contextmanager
def _without_tf32(device: torch.device) -> Iterator[None]:
    backends: Any = torch.backends
    settings = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn] if device.type == "cuda" else []
    before = [setting.fp32_precision for setting in settings]
    for setting in settings:
        setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision


@contextmanager
def no_autocast(device: torch.device) -> Iterator[None]:
    """Autocast off, as it is for Lightning's own backward."""
    with ExitStack() as stack:
        for kind in {"cpu", device.type}:
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
