"""Surrounds Lightning's optimization of a batch: the step, backward and the update.

An update after each window cannot happen inside one `training_step`, where it would bypass clipping, the scaler and
DDP. So the whole optimization runs once for each window.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from slicewise.bridge import loop, shortages
from slicewise.bridge.packages import Trainer
from slicewise.engine.core import Engine
from slicewise.memory.budget import Budget
from slicewise.memory.holdings import Holdings, size_of
from slicewise.memory.oom import is_out_of_memory
from slicewise.updates.manager import Updates

_AVERAGING_TEMPORARIES = 3  # of one weight, as in `decay * average + (1 - decay) * weight`
_PRUNING_COPIES = 10  # of all weights: masks, masked weights, and what ranks them all at once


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
    between, directory = partial(_needed_between_batches, trainer), asked.activations.directory
    return Updates(engine.budget, count, between, asked.offload_optimizer, directory, engine.notices, is_sharded)


def _needed_between_batches(trainer: Trainer) -> int:
    """The most bytes that callbacks which average or prune the weights take, beside what they hold already."""
    device, own = trainer.strategy.root_device, set(trainer.lightning_module.modules())
    models = [model for model in loop.models_of_callbacks(trainer) if model not in own]  # those are no averages
    kinds = {name for callback in loop.callbacks(trainer) for name in loop.lineage(callback)}
    if not models and "ModelPruning" not in kinds:
        return 0
    sizes = [size_of([weight], device) for weight in trainer.lightning_module.parameters()]
    if "ModelPruning" in kinds:
        return _PRUNING_COPIES * sum(sizes)
    # Lightning's SWA keeps its average on the host until the epoch in which it begins.
    is_awaited = "StochasticWeightAveraging" in kinds and not size_of(models[0].parameters(), device)
    return _AVERAGING_TEMPORARIES * max(sizes, default=0) + is_awaited * sum(sizes)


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
