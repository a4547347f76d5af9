"""Explains a lack of memory, or a cap that is passed, in the parts of Lightning's loops that no slice makes smaller."""

import traceback
from typing import Any

from slicewise.batch import tree
from slicewise.bridge.packages import Trainer
from slicewise.errors import DoesNotFit, Notices
from slicewise.memory.budget import Budget
from slicewise.memory.holdings import Holdings, size_of
from slicewise.memory.units import readable


class CapWatch:
    """Says once for each cause that the cap is passed."""

    def __init__(self, trainer: Trainer, notices: Notices) -> None:
        self._trainer, self._notices = trainer, notices
        self._kept = 0  # bytes of weights and predictions

    def after_batch(self, budget: Budget | None, output: Any) -> None:
        """Look at a batch that has run, and at what its step returned."""
        if budget is None or budget.cap is None:
            return
        trainer, cap = self._trainer, budget.cap
        budget.check_peak()
        if budget.peak:
            self._notices.warn(
                f"A batch took {readable(budget.peak)}, which is more than `memory` ({readable(cap)}) and more than "
                "was measured for it. Later batches leave room for the difference.",
                key="peak",
            )
        # Lightning keeps predictions on the host.
        if trainer.predicting and trainer.predict_loop.return_predictions and budget.device.type == "cpu":
            self._kept = self._kept or size_of(trainer.lightning_module.parameters(), budget.device)
            self._kept += size_of(tree.tensors(output, objects=True), budget.device)
            if self._kept > cap:
                self._notices.warn(
                    f"The weights and the predictions that Lightning keeps take {readable(self._kept)}, which is more "
                    f"than `memory` ({readable(cap)}). Pass `return_predictions=False`, and write them out with a "
                    "`BasePredictionWriter`.",
                    key="predictions",
                )


def in_step(error: BaseException) -> bool:
    """Whether an error comes from the step, and not from the backward pass or the update after it."""
    return passed_through(error, "_training_step")


def after_step(trainer: Trainer, error: BaseException, cures: list[str]) -> DoesNotFit:
    """Memory ran out in Lightning's backward pass, or in the update, which some `cures` would make smaller."""
    if passed_through(error, "backward_fn"):
        return DoesNotFit(
            "Memory ran out in a hook after backward, or in a backward pass of sharded weights, which cannot be "
            f"repeated. {_held(trainer)} Leave more room with `MicroBatch(memory=...)`, or set a smaller `size`."
        )
    cures = [*cures, "set `memory` below what the device has", "pass `fused=True` or `foreach=False` to the optimizer"]
    return DoesNotFit(
        f"Memory ran out in the optimizer's update, or in a hook before it, which cannot be repeated. {_held(trainer)} "
        f"The update needs temporary tensors on top of that. To make room, {'; or '.join(cures)}."
    )


def outside_attempts(trainer: Trainer) -> DoesNotFit:
    """Memory ran out for the few tensors that it takes to plan a batch, or to hand over its result."""
    return DoesNotFit(
        f"Memory ran out between the attempts at a batch, so next to none is left for activations. {_held(trainer)} "
        "Free what else is on the device, or train fewer parameters."
    )


def in_transfer(trainer: Trainer, batch: Any) -> DoesNotFit:
    """Memory ran out while a whole batch was moved to the device."""
    size = sum(tensor.numel() * tensor.element_size() for tensor in tree.tensors(batch, objects=True))
    return DoesNotFit(
        f"Memory ran out while Lightning moved the batch ({readable(size)}) to {trainer.strategy.root_device}. "
        f"{_held(trainer)} Use `SlicedStrategy()` or `SlicedDDPStrategy()`, which keep the batch on the host and send "
        "one slice at a time."
    )


def _held(trainer: Trainer) -> str:
    held = Holdings.of(trainer.lightning_module, trainer.optimizers, None, trainer.strategy.root_device)
    state = held.optimizer + held.optimizer_to_come
    if not trainer.optimizers:
        return f"Weights take {readable(held.weights)}."
    return (
        f"Weights take {readable(held.weights)}, gradients {readable(held.gradient_set)} and optimizer state about "
        f"{readable(state)}."
    )


def passed_through(error: BaseException, function: str) -> bool:
    """Whether an error was raised inside a function of this name."""
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_tb(error.__traceback__))
