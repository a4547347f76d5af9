"""Puts the engine between Lightning's strategy and the module's steps.

The strategy's method is wrapped, and inside it the module's step is replaced for that one call. So the engine
runs under the precision plugin's autocast and inside DDP's forward, and nothing stays on the module. The loop's
closure is wrapped too, so that a failure in its backward pass comes back to the engine.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from slicewise.bridge import facts, fp8, loop, shortages, updates
from slicewise.bridge.closure import RetriedClosure
from slicewise.bridge.display import TrainerDisplay
from slicewise.bridge.logs import HeldLogs
from slicewise.bridge.manual import WatchedUpdates
from slicewise.bridge.members import Members
from slicewise.bridge.packages import Trainer, refuse_old
from slicewise.bridge.replacement import wrapped
from slicewise.dry.fits import DryFits
from slicewise.engine.core import Engine
from slicewise.engine.refusal import CapTooLow
from slicewise.engine.report import Report
from slicewise.errors import Notices, SlicingError
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.memory.oom import is_out_of_memory
from slicewise.rejection import StepFailed
from slicewise.state.collectives import Collectives
from slicewise.state.patch import patched
from slicewise.step.earlier import EarlierGradients
from slicewise.step.gradients import Gradients
from slicewise.step.result import StepResult
from slicewise.step.step import Mode, Optimization, Origin, Step, StepFunction
from slicewise.step.transfer import Transfer

STEPS = {"training_step": "training", "validation_step": "validation", "test_step": "test", "predict_step": "predict"}
_SHARDED = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAStrategy", "XLAFSDPStrategy")
_ATTRIBUTE = "_slicewise"


class Interception:
    """The link between one Trainer and its engine, from `setup` to `teardown`.

    It needs no callback's hooks in between, since Lightning's Tuner removes the callbacks while it runs.

    Attributes:
        display: Shows what takes long.
        engine: The engine.
        in_place_of_training: Set by `DryRun`. It gets the first training step, and ends the fit.
        transfer: Set by a strategy that keeps the batch on the host.
        weigh: Set by a strategy that weighs losses across ranks.
        around: Set by a strategy that shards the weights. It surrounds each batch, and gives the step to run.
        patches: Undone at the end.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.display = TrainerDisplay(trainer)
        self.engine = Engine(Notices(quiet=not trainer.is_global_zero), self.display)
        self.in_place_of_training: Callable[[Step], NoReturn] | None = None
        self.transfer = Transfer()
        self.weigh: Callable[[list[float] | None], float] | None = None
        self.around: Callable[[Step], AbstractContextManager[Step]] = nullcontext
        self.patches = ExitStack()
        self.patches.callback(self.engine.close)
        self._trainer, self._logs = trainer, HeldLogs()
        self._members, self._fp8_layers = Members(), list[nn.Module]()
        self._cap = shortages.CapWatch(trainer, self.engine.notices)
        self._loader, self._loader_is_new = 0, False
        self._norms: BatchNorms | None = None
        self._earlier = EarlierGradients()
        # What was found for the last batch that was no routine:
        self._last: Step | None = None  # without its batch
        self._hooks: list[tuple[Any, str]] = []
        self._new_gradients: Callable[..., Gradients] = Gradients
        strategy = trainer.strategy
        self.patches.enter_context(patched(strategy, _ATTRIBUTE, self))
        for name in STEPS:
            self.patches.enter_context(wrapped(strategy, name, partial(self._wrap, name)))
        self.patches.enter_context(wrapped(strategy, "batch_to_device", self._move_batch))
        optimization = trainer.fit_loop.epoch_loop.automatic_optimization
        self.patches.enter_context(wrapped(optimization, "run", partial(updates.optimize, trainer, self.engine)))
        self._closure = RetriedClosure(trainer, finished=lambda: self._cap.after_batch(self.engine.budget, None))
        self.patches.enter_context(wrapped(optimization, "_make_closure", self._closure.make))
        self.patches.enter_context(wrapped(trainer.precision_plugin, "backward", self._closure.backward))

    @classmethod
    def find(cls, trainer: Trainer) -> "Interception | None":
        """The interception of a Trainer that is running."""
        found: Interception | None = vars(trainer.strategy).get(_ATTRIBUTE)
        return found

    @classmethod
    def of(cls, trainer: Trainer, user: str) -> "Interception":
        """The same, made if need be, for the callback named `user`."""
        refuse_old(trainer)
        lineage = loop.lineage(trainer.strategy)
        if (sharded := lineage.intersection(_SHARDED)) and "SlicedFSDPStrategy" not in lineage:
            raise SlicingError(
                f"{user} does not support {sharded.pop()}: every rank would have to run the same passes at the same "
                'time. Use `SlicedFSDPStrategy` to shard the weights, or else `strategy="ddp"` or `SlicedDDPStrategy`.'
            )
        if getattr(trainer.strategy, "_ddp_kwargs", {}).get("static_graph"):
            raise SlicingError(
                f"{user} runs backward inside the step, which DDP's `static_graph=True` forbids. Remove it."
            )
        return cls.find(trainer) or cls(trainer)

    def manage_updates(self) -> None:
        """In a fit with `MicroBatch`: let optimizer state leave the device, also as a checkpoint is loaded."""
        self.engine.updates = manager = updates.manager(self._trainer, self.engine)
        load = partial(updates.load, self._trainer, manager)
        self.patches.enter_context(wrapped(self._trainer.strategy, "load_optimizer_state_dict", load))

    def close(self) -> None:
        """Leave the Trainer as it was."""
        self.patches.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A Trainer that is pickled or copied while it runs leaves the engine behind."""
        return type(None), ()

    def _move_batch(self, move: Callable[..., Any], /, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Each loop calls this once for a batch, and names its loader."""
        if not loop.is_loop_transfer(self._trainer.lightning_module):
            return move(batch, *args, **kwargs)
        loader = kwargs.get("dataloader_idx", 0)
        self._loader, self._loader_is_new = loader, loader != self._loader and not self._trainer.training
        try:
            return move(batch, *args, **kwargs)
        except Exception as error:
            if self.engine.settings.slices and is_out_of_memory(error):
                raise shortages.in_transfer(self._trainer, batch) from error
            raise

    def _wrap(self, name: str, strategy_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        module = self._trainer.lightning_module
        step = getattr(module, name)
        if not args or args[0] is None or (self.engine.settings.idle and not self.in_place_of_training):
            return strategy_step(*args, **kwargs)

        def run(batch: Any, *rest: Any, **named: Any) -> Any:
            replacement.undo()  # the step may copy the module, and other steps may call this one
            if name == "training_step" and (failed := self._closure.batch):
                return self._call(failed.step, failed.call).returned()  # Lightning has the logs of the first call
            return self._run(*self._describe(name, step, args[0] if hidden else batch, rest, named))

        # DDP would move the whole batch to the device.
        hidden = self.transfer.streams and isinstance(self._trainer.strategy.model, DistributedDataParallel)
        with patched(module, name, run) as replacement, self._closure.around_step():
            output = strategy_step(None if hidden else args[0], *args[1:], **kwargs)
        if name == "training_step":
            self._closure.step_returned(self._hooks)
        return output

    def _describe(
        self, name: str, step: Callable[..., Any], batch: Any, rest: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[Step, Report | None]:
        """A call of one of the module's steps as the engine sees it, and its report if it may run as routine."""
        trainer, module = self._trainer, self._trainer.lightning_module
        plain = loop.uncompiled(module, name, step)
        arguments = loop.parameters_of(plain)
        if "dataloader_iter" in arguments:
            raise SlicingError(
                f"`{name}` fetches its own batches through `dataloader_iter`, so they cannot be cut. Take a `batch`."
            )
        if "hiddens" in arguments:  # Lightning takes any second argument for `batch_idx`
            rest = rest[: arguments.index("hiddens") - 1]
        function = StepFunction(
            plain=lambda part, **extra: plain(part, *rest, **named, **extra),
            compiled=lambda part, **extra: step(part, *rest, **named, **extra),
            logs=self._logs.logs,
            muted=partial(loop.muted, trainer),
            stop_deferred=partial(loop.stop_deferred, trainer),
            takes_hiddens="hiddens" in arguments,
            is_compiled=plain is not step,
        )
        self.transfer.loader, starts_epoch = self._loader, self._loader_is_new or loop.is_first_batch(trainer)
        routine = self.engine.routine_for(STEPS[name], self._loader, batch, starts_epoch)
        if not routine or self._last is None:
            routine, self._last = None, self._look(STEPS[name], function)
        last = self._last
        source = last.source._replace(step=trainer.global_step, starts_epoch=starts_epoch)
        if last.learns:
            gradients = self._new_gradients(use=self._earlier, in_closure=self._closure.running, weigh=self.weigh)
        else:
            may_differentiate = not (last.trains or torch.is_inference_mode_enabled())
            gradients = Gradients(last.gradients.leaves, untrained=self._members.leaves if may_differentiate else ())
        own = {"batch": batch, "function": function, "source": source, "gradients": gradients}
        return replace(last, collectives=Collectives(), **own), routine

    def _look(self, stage: str, function: StepFunction) -> Step:
        """A step without a batch, with all that the Trainer and the module say of it."""
        trainer, module, leaves = self._trainer, self._trainer.lightning_module, self._leaves()
        mode: Mode = "eval"
        if stage == "training":
            mode = "automatic" if module.automatic_optimization else "manual"
        if mode == "automatic":
            self._hooks = facts.hooks_before_backward(trainer)
            self._new_gradients = facts.gradients_factory(trainer, self._members, leaves)
        if self.engine.updates:
            self.engine.updates.follow(trainer.optimizers)
        optimization = Optimization(
            optimizers=trainer.optimizers,
            schedulers=[config.scheduler for config in trainer.lr_scheduler_configs],
            manual=WatchedUpdates(trainer, leaves) if mode == "manual" else None,
            updates_left=trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else None,
            agree_on_updates=self._agree,
            other_models=partial(loop.models_of_callbacks, trainer),
            updates=self.engine.updates,
        )
        self._norms = self._norms or BatchNorms(module, self.engine.settings.ghost)
        source = Origin(stage, self._loader, *loop.loaders(trainer, self._loader), trainer.global_step, False)
        loop_side = source, optimization, Gradients(() if mode == "eval" else leaves), self.transfer
        device = trainer.strategy.root_device
        return Step(module, None, device, mode, function, *loop_side, self._norms, self._members.sizes)

    def _leaves(self) -> list[Tensor]:
        members = self._members
        if members.update(self._trainer.lightning_module, self._trainer.optimizers):
            self._fp8_layers = fp8.layers_among(members.layers)
            if self._norms:
                self._norms.follow(self._trainer.lightning_module)
            for leaf in members.leaves:
                members.outside.pop(leaf, None)
        return [*members.leaves, *members.outside] if members.outside else members.leaves

    def gather(self, value: Any) -> list[Any]:
        """A value from each rank."""
        if self._trainer.world_size == 1:
            return [value]
        values = [None] * self._trainer.world_size
        torch.distributed.all_gather_object(values, value)
        return values

    def _agree(self, windows: int) -> None:
        if len(set(counts := self.gather(windows))) > 1:
            raise SlicingError(
                f'With `update="window"` every rank must make as many updates, but their batches have {counts} '
                'windows. Pad all batches to one length, or use `update="batch"`.'
            )

    def _run(self, step: Step, routine: Report | None) -> Any:
        if self.in_place_of_training and step.trains:
            self._call(step, partial(self.in_place_of_training, step))
        manual = step.optimization.manual
        try:
            with manual.watched() if manual else nullcontext():
                result = self._call(step, partial(self._first_call, step, routine))
        finally:
            if not step.learns:  # a training step may be called again, until its update is made
                self.engine.advance()
        if manual and self.engine.updates:
            self.engine.updates.check()
        if self.engine.settings.slices or self.engine.settings.windows:
            fp8.refuse_active(self._fp8_layers)
        if self._closure.batch is None:
            self._cap.after_batch(self.engine.budget, result.output)
        for log in result.logs:
            self._trainer.lightning_module.log(log.name, log.value, *log.args, **log.options)
        return result.returned()

    def _first_call(self, step: Step, routine: Report | None) -> StepResult:
        with self.around(step) as adapted:
            batch = self.engine.begin(adapted, routine)
            if batch.backward is not None:
                self._closure.batch = batch  # which finishes it
                return batch.call()
            try:
                result = batch.call()
                batch.finish()
            except BaseException as error:
                batch.close(error)
                raise
            return result

    def dry_fits(self, step: Step) -> DryFits:
        """Fits of a step's batch that are undone."""
        trainer, engine = self._trainer, self.engine
        accumulates, updates_of = trainer.accumulate_grad_batches > 1, partial(updates.manager, trainer)
        return DryFits(
            step,
            engine.settings,
            engine.budget,
            accumulates,
            updates_of,
            self.display,
            lambda: trainer.received_sigterm,
        )

    def _call(self, step: Step, run: Callable[[], StepResult]) -> StepResult:
        try:
            with self._logs.holding(self._trainer):
                try:
                    return run()
                except CapTooLow as refusal:
                    if self._closure.batch:
                        self._closure.batch.close(refusal)
                    self.engine.notices.info(f"{refusal} Looking for the least `memory` that would do.")
                    complete = self.dry_fits(step).completed(refusal)
                raise complete
        except StepFailed as failed:
            error = failed.__cause__ or failed
            raise error from error.__cause__
        except StopIteration as error:  # Lightning would end the epoch without a word
            raise SlicingError(
                "The step raised StopIteration. It is called more than once for a batch, so an iterator that it "
                "draws from must be an attribute of the module, where it can be rewound."
            ) from error
        except Exception as error:
            if self.engine.settings.slices and is_out_of_memory(error):
                raise shortages.outside_attempts(self._trainer) from error
            raise
