"""The callback that shows where memory goes, and names what leaks."""

import sys
from pathlib import Path
from typing import Any

from typing_extensions import override

from slicewise.bridge import loop
from slicewise.bridge.interception import Interception
from slicewise.bridge.packages import Callback, LightningModule, Trainer, refuse_old
from slicewise.callbacks import arguments
from slicewise.engine.core import Engine
from slicewise.errors import DoesNotFit, Notices
from slicewise.memory.oom import is_out_of_memory
from slicewise.monitor.leaks import Tidying
from slicewise.monitor.monitor import Monitor, Training
from slicewise.monitor.plot import check_drawable
from slicewise.stopwatch import Display

_EPOCH_HOOKS = (
    "on_train_epoch_end",
    *("on_validation_start", "on_validation_end", "on_validation_epoch_start", "on_validation_epoch_end"),
)


class MemoryMonitor(Callback):
    """Logs memory, warns of leaks by name, and prints where the memory went.

    It works with or without the other callbacks, and changes nothing in training. The table is printed at the end
    of `fit`, and when memory runs out for good.

    Args:
        plot: A file such as "memory.png", for a plot of memory, budget, slice size and retries. Needs matplotlib.

    Example:
        >>> trainer = Trainer(callbacks=[MemoryMonitor(plot="memory.png")])
    """

    def __init__(self, plot: str | Path | None = None) -> None:
        self._plot = arguments.picture("plot", plot)
        self._monitor: Monitor | None = None
        self._table: str | None = None
        self._every, self._logged = 0, -1

    def __getstate__(self) -> dict[str, Any]:
        """A Trainer that is pickled or copied while it runs leaves the measurements behind."""
        return {**vars(self), "_monitor": None}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_old(trainer)
        if self._plot and stage == "fit":
            check_drawable(self._plot)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor = Monitor(_training(trainer), self._plot if trainer.is_global_zero else None)
        self._every = trainer.log_every_n_steps if trainer.loggers else 0  # type: ignore[attr-defined]
        self._logged = loop.logger_step(trainer) - 1

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._monitor:
            self._monitor.begin_batch(batch, first=batch_idx == 0)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._monitor:
            if self._every and ((step := loop.logger_step(trainer)) + 1) % self._every == 0:
                self._log(trainer, self._monitor, step)
            self._monitor.end_batch()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        monitor, self._monitor = self._monitor, None
        if monitor:
            self._log(trainer, monitor, loop.logger_step(trainer) - 1)
            self._table = monitor.finish(failed=False)
            monitor.write_plot()
            monitor.warn()

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        table, self._table = self._table, None
        if table and trainer.is_global_zero:  # by now the progress bar has closed
            print(table, flush=True)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        monitor, self._monitor, self._table = self._monitor, None, None
        if isinstance(exception, DoesNotFit) or is_out_of_memory(exception):
            try:
                monitor = monitor or Monitor(_training(trainer), None)
                table = monitor.finish(failed=True)
            except Exception as error:  # memory is short, and the first error must not be hidden
                table = f"slicewise: memory ran out, and the table could not be made: {error!r}"
            print(f"\n{table}", flush=True)  # on any rank: the first may not have failed
        if monitor:
            monitor.stop_watching()
            monitor.write_plot()
            monitor.warn()

    def _log(self, trainer: Trainer, monitor: Monitor, step: int) -> None:
        # `self.log` would copy each number to the device and back.
        if self._every and step > self._logged:
            self._logged = step
            metrics = {f"memory/{name}_MiB": size / 2**20 for name, size in monitor.gauge.read()._asdict().items()}
            for logger in trainer.loggers:
                logger.log_metrics(dict(metrics), step=step)


def _training(trainer: Trainer) -> Training:
    """A Trainer, as the monitor sees it."""
    module, device = trainer.lightning_module, trainer.strategy.root_device
    roots: dict[str, Any] = {"self": module}
    for index, callback in enumerate(loop.callbacks(trainer)):
        if loop.is_users(kind := type(callback)):
            roots[f"callbacks[{index}]" if kind.__name__ in roots else kind.__name__] = callback
    tidying: Tidying = None
    if any(loop.overrides(owner, "on_train_epoch_start") for owner in roots.values()):
        tidying = "next epoch"
    elif any(loop.overrides(owner, *_EPOCH_HOOKS) for owner in roots.values()):
        tidying = "each epoch"
    roots |= {type(module).__name__: type(module), module.__module__: sys.modules.get(module.__module__)}

    def position() -> tuple[int, float]:
        return trainer.current_epoch, trainer.num_training_batches - trainer.fit_loop.epoch_loop.batch_idx - 1

    interception = Interception.find(trainer)
    engine = interception.engine if interception else Engine(Notices(), Display())
    in_use = {name for part in (trainer.strategy, *loop.callbacks(trainer)) for name in loop.lineage(part)}
    place = str(device) + (f" (rank {trainer.global_rank})" if trainer.world_size > 1 else "")
    return Training(module, device, place, roots, lambda: trainer.optimizers, position, engine, in_use, tidying)
