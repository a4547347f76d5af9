"""Makes an update after each window.

That cannot happen inside one `training_step`, where it would bypass clipping, the scaler and DDP. So Lightning's
whole optimization runs once for each window.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from slicewise.state.patch import patched


def updating_each_window(
    trainer: Trainer, advance: Callable[[], tuple[bool, Tensor | None]]
) -> AbstractContextManager[None]:
    """Repeat the optimization of each batch until `advance` says that it is done, and gives its loss."""
    epoch_loop = trainer.fit_loop.epoch_loop
    optimize = epoch_loop.automatic_optimization.run

    def run(*args: Any) -> Any:
        while True:
            output = optimize(*args)
            done, loss = advance()
            if done:
                return output if loss is None else {**output, "loss": loss}
            epoch_loop.update_lr_schedulers("step", update_plateau_schedulers=False)  # Lightning does the last

    return patched(epoch_loop.automatic_optimization, "run", run)
