"""Makes Lightning's closure, which is the step, `zero_grad` and backward, the unit that is tried again."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from slicewise.bridge.hooks import HooksRunOnce
from slicewise.bridge.packages import Trainer
from slicewise.engine.batch import FAILURES, BatchRun
from slicewise.errors import DoesNotFit
from slicewise.memory.meter import active_meters
from slicewise.state.patch import patched


class RetriedClosure:
    """Runs the closures of one Trainer.

    Attributes:
        running: A closure is running, so its backward pass can belong to the batch's attempts.
        batch: The batch whose step has returned in that closure, and whose backward pass has not ended.
    """

    def __init__(self, trainer: Trainer, finished: Callable[[], None]) -> None:
        """`finished` is called when the backward pass of a `batch` has ended."""
        self._finished = finished
        self.running = False
        self.batch: BatchRun | None = None
        self._trainer = trainer
        self._hooks = HooksRunOnce()
        self._hook_patches = ExitStack()
        self._in_loop = False  # the training loop has the step's result
        self._retried = False

    def make(self, make_closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """In place of the loop's `_make_closure`: a closure whose step is all of the loop's own."""
        closure = make_closure(*args, **kwargs)
        return type(closure)(step_fn=partial(self._run, closure.closure))

    def step_returned(self, hooks: Sequence[tuple[Any, str]]) -> None:
        """The strategy's step has returned, with DDP's forward around it. The user's `hooks` come next."""
        if self.batch is not None:
            self._in_loop = True
            self._hooks.install(self.batch, hooks, self._hook_patches)

    def backward(self, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """In place of the precision plugin's `backward`. The hooks that follow it belong to no attempt."""
        if self.batch is None or not self._in_loop:
            return backward(*args, **kwargs)
        self.batch.begin_backward()
        result = backward(*args, **kwargs)
        if any(meter.stop for meter in active_meters()):
            raise DoesNotFit(
                "A handler in `backward` has caught the error by which `memory` stops a batch, and may have changed "
                "the gradients. Remove it: slicewise recovers from a lack of memory in backward."
            )
        self._finish()
        return result

    def around_step(self) -> AbstractContextManager[None]:
        """Surrounds the strategy's step. DDP's forward communicates and readies the reducer, so it runs once."""
        if self._retried and isinstance(model := self._trainer.strategy.model, DistributedDataParallel):
            return patched(model, "forward", model.module)
        return nullcontext()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, closure: Callable[[], Any]) -> Any:
        """An optimizer's compiled `step` would trace into this. What the user has compiled inside stays compiled."""
        module = self._trainer.lightning_module
        hook_name, self.running = module._current_fx_name, True
        try:
            while True:
                try:
                    result = closure()
                    self._finish()  # if there was no backward pass
                    return result
                except FAILURES as error:
                    if not self._can_retry(error):
                        raise
                module._current_fx_name, self._retried = hook_name, True
        except BaseException as error:
            self._leave_loop()
            if self.batch is not None:
                self.batch.close(error)
            raise
        finally:
            self.running, self.batch, self._retried = False, None, False
            self._hooks.clear()

    def _can_retry(self, error: BaseException) -> bool:
        """An error in the step itself has been through the engine, or has left DDP's forward half done."""
        return self._leave_loop() and self.batch is not None and self.batch.failed(error)

    def _leave_loop(self) -> bool:
        was_in_loop, self._in_loop = self._in_loop, False
        self._hook_patches.close()
        return was_in_loop

    def _finish(self) -> None:
        if self.batch is None:
            return
        self._leave_loop()
        self.batch.finish()
        self.batch = None
        self._finished()
        if self._retried and isinstance(model := self._trainer.strategy.model, DistributedDataParallel):
            try:
                model._check_reducer_finalized()
            except RuntimeError as error:  # the other ranks would wait for ever
                raise DoesNotFit(
                    "Memory ran out while DDP reduced a bucket of gradients, which cannot be repeated. Leave more "
                    "room with `MicroBatch(memory=...)`, or lower DDP's `bucket_cap_mb`."
                ) from error
