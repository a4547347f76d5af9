"""What Lightning's loops will do around a step, asked of a Trainer from either of its two packages."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_unflatten

from slicewise.batch import tree
from slicewise.batch.tree import Path
from slicewise.bridge.packages import Callback, DummyLogger, Trainer
from slicewise.bridge.replacement import wrapped
from slicewise.state.patch import patched

_PACKAGES = ("lightning", "pytorch_lightning", "slicewise")


def lineage(instance: object) -> set[str]:
    """The names of an object's classes. `isinstance` would miss the twin class in the other package."""
    return {kind.__name__ for kind in type(instance).__mro__}


def is_users(code: object) -> bool:
    """Whether a class or a function is neither Lightning's nor slicewise's."""
    return (getattr(code, "__module__", None) or "").partition(".")[0] not in _PACKAGES


def overrides(instance: object, *methods: str) -> bool:
    """Whether any of some hooks is the user's own."""
    return any(is_users(getattr(instance, method, None)) for method in methods)


def callbacks(trainer: Trainer) -> list[Callback]:
    """The Trainer's own list."""
    return trainer.callbacks  # type: ignore[attr-defined,no-any-return]


def uncompiled(module: Any, name: str, step: Callable[..., Any]) -> Callable[..., Any]:
    """A step as it was before `torch.compile` was applied to the whole module."""
    original: Callable[..., Any] = (module._compiler_ctx or {}).get(f"original_{name}", step)
    return original


def parameters_of(step: Callable[..., Any]) -> tuple[str, ...]:
    """The names of a step's arguments."""
    if inspect.ismethod(step):
        return _parameters_of_method(step.__func__)
    return tuple(inspect.signature(step).parameters)


@lru_cache(maxsize=16)
def _parameters_of_method(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)[1:]


def zeroes_gradients(trainer: Trainer) -> bool:
    """Whether Lightning will zero its optimizer's gradients right after this step."""
    if trainer.fit_loop._skip_backward:  # in the last epoch of `StochasticWeightAveraging`
        return False
    return trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0


def scaler(trainer: Trainer) -> Any:
    """The gradient scaler, if one is in use."""
    found = getattr(trainer.precision_plugin, "scaler", None)
    return found if found is not None and found.is_enabled() else None


def seed(trainer: Trainer, loss: Tensor) -> Tensor:
    """The gradient that Lightning will feed into a loss: the scaler's scale over the accumulation."""
    found, active = torch.ones_like(loss), scaler(trainer)
    if active:
        found = active.scale(found).to(loss.dtype)
    return found / trainer.accumulate_grad_batches if trainer.accumulate_grad_batches > 1 else found


def is_first_batch(trainer: Trainer) -> bool:
    """Whether the running batch is the first of an epoch of training, or of a run over the evaluation loaders."""
    if trainer.training:
        return trainer.fit_loop.epoch_loop.batch_idx == 0
    return bool(_running_loop(trainer).batch_progress.current.ready == 1)


def _running_loop(trainer: Trainer) -> Any:
    if trainer.training:
        return trainer.fit_loop
    return trainer.predict_loop if trainer.predicting else trainer._evaluation_loop


def loaders(trainer: Trainer, index: int) -> tuple[list[Path], int | None]:
    """Where the batch of each loader stands in the batch, and the batch size of a lone loader."""
    combined = _running_loop(trainer)._combined_loader
    if combined is None:
        return [()], None
    if len(combined.flattened) > 1 and combined._mode != "sequential":
        return [path for path, _ in tree.leaves(tree_unflatten([0] * len(combined.flattened), combined._spec))], None
    size = getattr(combined.flattened[min(index, len(combined.flattened) - 1)], "batch_size", None)
    return [()], size if isinstance(size, int) else None


def syncs_batch_norm(trainer: Trainer) -> bool:
    """Whether the Trainer will turn batch norm layers into SyncBatchNorm."""
    return getattr(trainer.strategy, "_layer_sync", None) is not None and trainer.world_size > 1


def call_batch_hook(trainer: Trainer, name: str, *args: Any) -> Any:
    """Call a batch-transfer hook of the data module or of the module, whichever Lightning would."""
    return trainer.lightning_module._call_batch_hook(name, *args)


def overrides_batch_hook(trainer: Trainer, name: str) -> bool:
    """Whether the module or the data module has a batch-transfer hook of its own."""
    return any(
        overrides(owner, name) for owner in (trainer.lightning_module, getattr(trainer, "datamodule", None)) if owner
    )


def is_loop_transfer(module: Any) -> bool:
    """Whether the strategy's `batch_to_device` is being called by a loop, and not by the user's code."""
    return module is not None and module._current_fx_name == "batch_to_device"


def logger_step(trainer: Trainer) -> int:
    """The step that Lightning logs at. `global_step` runs ahead of it where there are several optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def before_each_training_batch(trainer: Trainer, call: Callable[[], None]) -> AbstractContextManager[None]:
    """A block in which `call` precedes the first collective that Lightning itself makes for a training batch."""

    def after_call(advance: Callable[..., None], *args: Any) -> None:
        call()
        advance(*args)

    return wrapped(trainer.fit_loop.epoch_loop, "advance", after_call)


@contextmanager
def muted(trainer: Trainer) -> Iterator[None]:
    """A block in which `self.logger` accepts anything and writes nothing, and that cannot end the run."""
    loggers = [DummyLogger() for _ in trainer.loggers]
    with patched(trainer, "_loggers", loggers), patched(trainer, "should_stop", trainer.should_stop):
        yield


@contextmanager
def stop_deferred(trainer: Trainer) -> Iterator[Callable[[], None]]:
    """A block that cannot end the run. Yields a function that does so afterwards, if the block has asked for it."""

    def stop() -> None:
        trainer.should_stop |= asked

    before = trainer.should_stop
    try:
        yield stop
    finally:
        asked, trainer.should_stop = bool(trainer.should_stop), before


def models_of_callbacks(trainer: Trainer) -> list[torch.nn.Module]:
    """The modules that callbacks keep as attributes."""
    return [
        own for callback in callbacks(trainer) for own in vars(callback).values() if isinstance(own, torch.nn.Module)
    ]
