"""The callback that tells beforehand what fits."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from typing_extensions import override

from slicewise.bridge import fp8, loop
from slicewise.bridge.interception import Interception
from slicewise.bridge.packages import LightningModule, Trainer
from slicewise.bridge.replacement import wrapped
from slicewise.callbacks import arguments
from slicewise.callbacks.base import EngineCallback
from slicewise.dry.result import DryRunResult
from slicewise.dry.survey import survey
from slicewise.errors import Notices, SlicingError
from slicewise.monitor.plot import check_drawable, draw_options
from slicewise.state.patch import patched
from slicewise.state.randomness import RandomState
from slicewise.step.step import Step


class _Examined(BaseException):
    """Leaves the training loop before its update, and before the hooks at which checkpoints are written."""


class DryRun(EngineCallback):
    """Examines the first training batch, prints what would fit and how fast, and ends the fit without an update.

    It really runs the batch under each `memory` of its table, with the other arguments of the Trainer's `MicroBatch` if
    there is one, and compares the gradient with stock Lightning's.

    Args:
        plot: A file such as "options.png", for a plot of time against memory. Needs matplotlib.

    Attributes:
        result: What the last fit has found; None before one.

    Example:
        >>> trainer = Trainer(callbacks=[DryRun()])
    """

    def __init__(self, plot: str | Path | None = None) -> None:
        self.result: DryRunResult | None = None
        self._plot = arguments.picture("plot", plot)

    @override
    def _configure(self, interception: Interception, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        fp8.refuse_plugin(trainer)
        if "SlicedFSDPStrategy" in loop.lineage(trainer.strategy):
            raise SlicingError(
                "DryRun does not support sharded weights, with which no rank can run a batch alone. Remove it, and "
                "read `MicroBatch.report` after a fit with `max_steps=2`."
            )
        if self._plot:
            check_drawable(self._plot)
        self.result = None
        interception.patches.enter_context(patched(trainer, "num_sanity_val_steps", 0))  # it might not fit
        interception.patches.enter_context(wrapped(trainer.fit_loop, "run", partial(self._run_loop, trainer)))

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        interception = Interception.of(trainer, "DryRun")
        interception.in_place_of_training = partial(self._examine, trainer, interception)

    def _run_loop(self, trainer: Trainer, run: Callable[[], None]) -> None:
        generators = RandomState(trainer.strategy.root_device)  # the loader draws from them too
        try:
            run()
        except _Examined:
            generators.restore()
        else:
            Notices().warn("`DryRun` has examined nothing, since the fit had no training batch to run.")

    def _examine(self, trainer: Trainer, interception: Interception, step: Step) -> NoReturn:
        try:
            self.result = survey(interception.dry_fits(step))
        finally:
            interception.display.hide()
        if bar := trainer.progress_bar_callback:
            bar.on_train_end(trainer, trainer.lightning_module)
        if trainer.is_global_zero:
            print(self.result, flush=True)
            if self._plot:
                options = [(option.memory, option.slowdown, option.how) for option in self.result.options]
                draw_options(self._plot, options, self.result.stock)
        raise _Examined
