"""Surrounds Lightning's optimization of a batch: the step, backward and the update.

An update after each window cannot happen inside one `training_step`, where it would bypass clipping, the scaler and
DDP. So the whole optimization runs once for each window.
"""

from collections.abc import Callable, Mapping
from typing import Any

from slicewise.bridge import loop, shortages
from slicewise.bridge.packages import Trainer
from slicewise.engine.core import Engine
from slicewise.memory.budget import Budget
from slicewise.memory.holdings import Holdings
from slicewise.memory.oom import is_out_of_memory
from slicewise.updates.manager import Updates


def manager(trainer: Trainer, engine: Engine) -> Updates:
    """What offloads the optimizer state of a fit. It shares the engine's budget."""
    asked, device = engine.settings.slices, trainer.strategy.root_device
    assert asked is not None
    engine.budget = engine.budget or Budget(asked.cap, device)

    def count() -> Holdings:
        return Holdings.of(
            trainer.lightning_module, trainer.optimizers, None, device, loop.models_of_callbacks(trainer)
        )

    is_sharded = "SlicedFSDPStrategy" in loop.lineage(trainer.strategy)
    return Updates(
        engine.budget, count, asked.offload_optimizer, asked.activations.directory, engine.notices, is_sharded
    )


def load(trainer: Trainer, updates: Updates, original: Callable[..., None], checkpoint: Mapping[str, Any]) -> None:
    """In place of the strategy's `load_optimizer_state_dict`, which would put all the state on the device."""
    updates.follow(trainer.optimizers)
    states = list(map(updates.loadable, trainer.optimizers, checkpoint.get("optimizer_states", ())))
    original({**checkpoint, "optimizer_states": states} if updates.away else checkpoint)


def optimize(trainer: Trainer, engine: Engine, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Repeat the optimization of a batch until the engine is done with it."""
    if engine.updates:
        engine.updates.follow(trainer.optimizers)
    while True:
        try:
            output = original(*args, **kwargs)
        except Exception as error:
            while not engine.advance()[0]:  # the Tuner goes on with another batch
                pass
            if engine.settings.slices and is_out_of_memory(error) and not shortages.in_step(error):
                raise shortages.after_step(trainer, error, engine.updates.cures() if engine.updates else []) from error
            raise
        if engine.updates:
            engine.updates.check()
        done, loss = engine.advance()
        if done:
            return output if loss is None else {**output, "loss": loss}
        # Lightning does this after the last window.
        trainer.fit_loop.epoch_loop.update_lr_schedulers("step", update_plateau_schedulers=False)
