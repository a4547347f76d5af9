"""Surrounds Lightning's optimization of a batch: the step, backward and the update.

An update after each window cannot happen inside one `training_step`, where it would bypass clipping, the scaler and
DDP. So the whole optimization runs once for each window.
"""

from collections.abc import Callable
from typing import Any

from slicewise.bridge import shortages
from slicewise.bridge.packages import Trainer
from slicewise.engine.core import Engine
from slicewise.memory.oom import is_out_of_memory


def optimize(trainer: Trainer, engine: Engine, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Repeat the optimization of a batch until the engine is done with it."""
    while True:
        try:
            output = original(*args, **kwargs)
        except Exception as error:
            while not engine.advance()[0]:  # the Tuner goes on with another batch
                pass
            if engine.settings.slices and is_out_of_memory(error) and not shortages.in_step(error):
                raise shortages.after_step(trainer, error) from error
            raise
        done, loss = engine.advance()
        if done:
            return output if loss is None else {**output, "loss": loss}
        # Lightning does this after the last window.
        trainer.fit_loop.epoch_loop.update_lr_schedulers("step", update_plateau_schedulers=False)
