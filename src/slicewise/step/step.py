"""The user's step on one batch, as the engine sees it."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn, optim

from slicewise.batch.one_piece import OnePiece
from slicewise.batch.samples import Indices, Samples, copied
from slicewise.batch.tree import Path
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.memory.failures import users_code
from slicewise.memory.holdings import Holdings
from slicewise.memory.meter import raise_if_caught
from slicewise.memory.oom import is_out_of_memory
from slicewise.replay.recorded import calls_discarded
from slicewise.state import graph
from slicewise.state.bounds import Trust, inputs_checked
from slicewise.state.collectives import Collectives
from slicewise.state.modes import modes_kept
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import Trial, trial
from slicewise.step.gradients import Gradients
from slicewise.step.result import Log, StepResult
from slicewise.step.transfer import Transfer
from slicewise.updates.manager import Updates

Mode = Literal["automatic", "manual", "eval"]


class StepFunction(NamedTuple):
    """The module's step, as a function of the batch.

    Attributes:
        plain: The step without compilation, which would hide the terms of its loss.
        compiled: The step as the user gave it.
        logs: Where its calls of `self.log` are held back.
        muted: A block in which its loggers write nothing.
        stop_deferred: Surrounds a call that may not end the run. Yields what grants its wish to, later.
        takes_hiddens: It has an argument `hiddens`.
        is_compiled: `compiled` is not `plain`.
    """

    plain: Callable[..., Any]
    compiled: Callable[..., Any]
    logs: list[Log]
    muted: Callable[[], AbstractContextManager[None]]
    stop_deferred: Callable[[], AbstractContextManager[Callable[[], None]]]
    takes_hiddens: bool
    is_compiled: bool = False


class Origin(NamedTuple):
    """Where a batch comes from.

    Attributes:
        stage: "training", "validation", "test" or "predict".
        loader: The index of the loader.
        paths: Where the batch of each loader stands in the batch, if several are combined.
        batch_size: The loader's.
        step: The global step.
        starts_epoch: This is the first batch of an epoch.
    """

    stage: str
    loader: int
    paths: Sequence[Path]
    batch_size: int | None
    step: int
    starts_epoch: bool


class ManualUpdates(Protocol):
    """The updates that a step makes itself, under manual optimization."""

    @property
    def optimizers(self) -> Sequence[optim.Optimizer]:
        """The optimizers that make them, which may be more than the Trainer knows."""

    @property
    def irreversible(self) -> bool:
        """Whether it has done something that cannot be undone."""

    def watched(self) -> AbstractContextManager[None]:
        """Surrounds the batch."""

    def disabled(self) -> AbstractContextManager[None]:
        """A block in which the step's optimizers and schedulers do nothing."""

    def undo(self) -> None:
        """Restore the gradients that the step found."""


@dataclass(frozen=True)
class Optimization:
    """How the weights are updated.

    Attributes:
        optimizers: The optimizers.
        schedulers: Their learning-rate schedulers.
        manual: The step's own updates, under manual optimization.
        updates_left: How many updates the run may still make, if there is a limit.
        agree_on_updates: Raises unless all ranks will make this many updates for the batch.
        other_models: Finds the models that callbacks keep, such as an average of the weights.
        updates: Offloads the optimizers' state, in a fit with `MicroBatch`.
    """

    optimizers: Sequence[optim.Optimizer]
    schedulers: Sequence[object]
    manual: ManualUpdates | None
    updates_left: int | None
    agree_on_updates: Callable[[int], None]
    other_models: Callable[[], Sequence[nn.Module]] = tuple
    updates: Updates | None = None


@dataclass
class Step:
    """A batch, the step to call on it, and what the training loop will do around that call."""

    module: nn.Module
    batch: Any
    device: torch.device
    mode: Mode
    function: StepFunction
    source: Origin
    optimization: Optimization
    gradients: Gradients
    transfer: Transfer
    norms: BatchNorms
    fixed_sizes: Callable[[], Container[int]] = tuple  # those of the module's weights and buffers
    collectives: Collectives = field(default_factory=Collectives)
    hooks_registered: int = 0  # in the process, when the step last returned or raised

    @property
    def learns(self) -> bool:
        """Whether the step returns a loss to run backward from."""
        return self.mode == "automatic"

    @property
    def trains(self) -> bool:
        """Whether this is a training step, with automatic or manual optimization."""
        return self.mode != "eval"

    @property
    def sharded(self) -> bool:
        """Whether its weights are gathered from other ranks as it goes."""
        return False

    @property
    def resumes(self) -> bool:
        """Whether the training loop's backward pass is a part of each attempt."""
        return self.learns and self.gradients.in_closure and not self.sharded

    @property
    def irreversible(self) -> bool:
        """Whether an optimizer has stepped or a collective has run, which can be neither undone nor repeated."""
        manual = self.optimization.manual
        return self.collectives.count > 0 or (manual is not None and manual.irreversible)

    def call(self, batch: Any, function: Callable[[Any], Any] | None = None) -> StepResult:
        """Call the step, or another `function` in its place."""
        self.function.logs.clear()
        torch.clear_autocast_cache()  # a cast cached by an earlier call belongs to that call's graph
        try:
            with modes_kept(), self.gradients.edits_watched(), self.gradients.shown():
                output = (function or self.function.plain)(batch)
            raise_if_caught()
            logs = list(self.function.logs)
        except Exception as error:
            if not is_out_of_memory(error):  # a handler may have raised it in place of the meter's
                raise_if_caught()
            raise
        finally:
            self.function.logs.clear()
            self.hooks_registered = graph.hooks_registered()
        self.gradients.notice(output.get("loss") if isinstance(output, Mapping) else output)
        if self.learns and isinstance(output, Tensor):
            return StepResult(output, None, logs)
        if self.learns and isinstance(output, Mapping) and output.get("loss") is not None:
            return StepResult(output["loss"], {key: value for key, value in output.items() if key != "loss"}, logs)
        return StepResult(None, output, logs)

    def call_on_part(self, part: Any, function: Callable[[Any], Any] | None = None) -> StepResult:
        """The same on a part of the batch, where an error may only mean that the step needs all of it."""
        with users_code(), graph.one_thread():
            return self.call(part, function)

    def checking_inputs(self, rows: int) -> AbstractContextManager[None]:
        """Surrounds a real call on a slice of so many samples, in which no kernel may get input that it asserts on."""
        if self.device.type == "cpu":
            return nullcontext()
        return inputs_checked(self.device, Trust(rows, self.fixed_sizes()))

    def part(self, samples: Samples, indices: Indices) -> Any:
        """Some samples, ready for the step. Reading them may run the user's code: a splitter, or a lazy array."""
        with users_code():
            taken = samples.take(indices)
        return self.send(taken)

    def send(self, part: Any) -> Any:
        """A copy of a part of the batch, on the device and ready for the step."""
        moved = self.move(part)
        with users_code():
            return self.transfer.arrive(moved)

    def move(self, part: Any) -> Any:
        """A copy of a part of the batch on the device, which has yet to pass `on_after_batch_transfer`."""
        part = copied(part)
        with users_code():
            return self.transfer.move(part)

    def holdings(self, batch: Any) -> Holdings:
        """What is on the device apart from activations, if this `batch` is."""
        return Holdings.of(
            self.module, self.optimization.optimizers, batch, self.device, self.optimization.other_models()
        )

    def snapshot(self, routine: bool = False) -> Snapshot:
        """The state that a step can change: the module's, and the learning rates with their schedulers."""
        optimizers = (self.optimization.manual or self.optimization).optimizers
        schedulers = self.optimization.schedulers
        others: dict[str, Any] = {f"optimizers.{i}.param_groups": o.param_groups for i, o in enumerate(optimizers)}
        others.update({f"lr_schedulers.{i}": vars(scheduler) for i, scheduler in enumerate(schedulers)})
        return Snapshot(self.module, exempt=self.transfer.touched, others=others, routine=routine)

    @contextmanager
    def trial(self, samples: Samples | None = None, repeatable: bool = False) -> Iterator[Trial]:
        """A block in which the step can be called, on parts of some `samples`, without leaving a trace."""
        manual = self.optimization.manual
        with (
            ExitStack() as stack,
            calls_discarded(),
            self.gradients.trial(),
            manual.disabled() if manual else nullcontext(),
            self.norms.silent(None),
            self.function.muted(),
            trial(self.snapshot(), self.device, repeatable, self.source.step) as running,
        ):
            if isinstance(samples, OnePiece):  # it cannot be copied either, so the step gets the original
                stack.callback(Snapshot(None, samples.batch, copy_batch=True).restore)
            yield running
