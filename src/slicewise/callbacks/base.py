"""What the callbacks that configure the engine have in common."""

from collections.abc import Mapping
from typing import Any

from typing_extensions import override

from slicewise.bridge import loop
from slicewise.bridge.interception import Interception
from slicewise.bridge.packages import Callback, LightningModule, Trainer
from slicewise.errors import SlicingError

STATE_VERSION = 1
"""The format of the callbacks' state in checkpoints."""


class EngineCallback(Callback):
    """Joins the Trainer's engine in `setup`, and leaves nothing behind."""

    def _configure(self, interception: Interception, trainer: Trainer, module: LightningModule, stage: str) -> None:
        raise NotImplementedError

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        kind = next(base for base in type(self).__mro__ if EngineCallback in base.__bases__)
        if sum(isinstance(callback, kind) for callback in loop.callbacks(trainer)) > 1:
            raise SlicingError(f"The Trainer has more than one {kind.__name__}. Keep one.")
        self._configure(Interception.of(trainer, kind.__name__), trainer, pl_module, stage)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if interception := Interception.find(trainer):
            interception.close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")


def check_version(name: str, state: Mapping[str, Any]) -> None:
    """Refuse stored state from a later release, rather than read a part of it."""
    if state.get("version") != STATE_VERSION:
        raise SlicingError(
            f"The checkpoint holds {name} state of format {state.get('version')!r}, and this release of slicewise "
            f"reads format {STATE_VERSION}. Upgrade slicewise."
        )
