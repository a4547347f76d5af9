"""The callback that runs long sequences in windows."""

from typing import Any

from typing_extensions import override

from slicewise.bridge import fp8, loop
from slicewise.bridge.interception import Interception
from slicewise.bridge.packages import LightningModule, Trainer
from slicewise.callbacks import arguments
from slicewise.callbacks.base import STATE_VERSION, EngineCallback, check_version
from slicewise.errors import SlicingError
from slicewise.settings import WindowSettings


class TruncatedBPTT(EngineCallback):
    """Runs each sequence in windows of time, carrying the recurrent state, so memory does not grow with length.

    The state of torch's recurrent layers and cells is carried by itself. For anything else, give the step an
    argument `hiddens`, which is None at first, and return `{"loss": ..., "hiddens": ...}`.

    Args:
        steps: The time steps in a window.
        time_dim: The time axis of every tensor, or a dictionary from dotted paths in the batch to an axis, or to
            None for a leaf without time.
        loss: "every" if each step is scored, "last" if the end alone is. "auto" finds out.
        gradient: "truncated" stops gradients at the edge of each window. "full" is exact backpropagation through
            time, for one more forward pass.
        update: "batch" makes one update for the whole sequence; "window" makes one after each window.
        carry: Start each batch from the state that the last one ended with. It is reset every epoch.
        overlap: Steps that neighbouring windows share: 1 for a step that shifts its own targets.

    Example:
        >>> trainer = Trainer(callbacks=[TruncatedBPTT(steps=128, gradient="full")])
    """

    def __init__(
        self,
        steps: int,
        *,
        time_dim: int | dict[Any, Any] = 1,
        loss: str = "auto",
        gradient: str = "truncated",
        update: str = "batch",
        carry: bool = False,
        overlap: int = 0,
    ) -> None:
        scored = arguments.choice("loss", loss, "auto", "every", "last")
        self._settings = WindowSettings(
            steps=arguments.integer("steps", steps, 1),
            time_dim=arguments.axes("time_dim", time_dim),
            loss=None if scored == "auto" else scored,
            full=arguments.choice("gradient", gradient, "truncated", "full") == "full",
            each_updates=arguments.choice("update", update, "batch", "window") == "window",
            carry=arguments.boolean("carry", carry),
            overlap=arguments.integer("overlap", overlap, 0),
        )
        self._interception: Interception | None = None
        self._stored: list[Any] | None = None  # the carried state of each rank

    @override
    def _configure(self, interception: Interception, trainer: Trainer, module: LightningModule, stage: str) -> None:
        fp8.refuse_plugin(trainer)
        if stage == "fit":
            self._refuse_nonsense(trainer, module)
            self._interception, self._stored = interception, None
        interception.engine.settings.windows = self._settings

    def _refuse_nonsense(self, trainer: Trainer, module: LightningModule) -> None:
        if not module.automatic_optimization:
            raise SlicingError("TruncatedBPTT runs backward itself, so it needs automatic optimization.")
        callbacks = loop.callbacks(trainer)
        scheduled = any("GradientAccumulationScheduler" in loop.lineage(callback) for callback in callbacks)
        conflicts = {
            '`gradient="full"`, which needs the same weights in every window': self._settings.full,
            '`loss="last"`, which scores no window but the last': self._settings.loss == "last",
            "`accumulate_grad_batches`": trainer.accumulate_grad_batches > 1 or scheduled,
        }
        for conflict, present in conflicts.items():
            if present and self._settings.each_updates:
                raise SlicingError(f'`update="window"` cannot be combined with {conflict}. Drop one of them.')

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stored and self._settings.carry:
            engine = Interception.of(trainer, "TruncatedBPTT").engine
            if len(self._stored) == trainer.world_size:
                engine.stored_state = self._stored[trainer.global_rank]
            else:
                engine.notices.warn("The carried state was saved by another number of ranks, so it starts anew.")

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.state_dict()  # keeps the state for a checkpoint that is saved after the run

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._interception = None
        super().teardown(trainer, pl_module, stage)

    @override
    def state_dict(self) -> dict[str, Any]:
        if self._interception and self._settings.carry:
            self._stored = self._interception.gather(self._interception.engine.carried_state())
        return {"version": STATE_VERSION, "carried": self._stored}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version("TruncatedBPTT", state_dict)
        self._stored = state_dict["carried"]
