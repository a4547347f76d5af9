"""The updates that a step makes itself, under manual optimization."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdRef

from slicewise.bridge.packages import Trainer
from slicewise.state.patch import patched


class WatchedUpdates:
    """Watches one batch's optimizer steps and backward passes, and can switch them off for a trial."""

    def __init__(self, trainer: Trainer, leaves: Sequence[Tensor]) -> None:
        self._trainer, self._leaves = trainer, leaves
        self.optimizers = _optimizers_of(trainer)
        self._made = False
        # Weak, so that `zero_grad` frees them. A step that drops them will do so again if it is repeated.
        self._found = [(leaf, WeakIdRef(leaf.grad), leaf.grad._version) for leaf in leaves if leaf.grad is not None]
        self._copies: dict[int, Tensor] | None = None

    @property
    def irreversible(self) -> bool:
        """Whether an optimizer has stepped, ranks have reduced gradients, or earlier gradients have been added to."""
        for leaf, ref, version in self._found:
            old = ref()
            if id(leaf) not in (self._copies or {}) and old is not None and old._version != version and old.any():
                return True  # by `loss.backward()`, behind our back
        return self._made

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Surrounds the batch."""
        module, strategy = self._trainer.lightning_module, self._trainer.strategy

        def finish() -> None:
            self._made, self._copies = True, {}

        def before_step(optimizer: Optimizer, *_: object) -> None:
            if optimizer in self.optimizers:
                finish()

        def backward(*args: Any, original: Callable[..., None] = module.manual_backward, **kwargs: Any) -> None:
            if self._trainer.world_size > 1:
                finish()
            elif self._copies is None:  # gradients of earlier batches are about to be added to
                self._copies = {id(leaf): old.clone() for leaf, ref, _ in self._found if (old := ref()) is not None}
            original(*args, **kwargs)

        def step(*args: Any, original: Callable[..., Any] = strategy.optimizer_step, **kwargs: Any) -> Any:
            finish()
            return original(*args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(patched(module, "manual_backward", backward))
            stack.enter_context(patched(strategy, "optimizer_step", step))
            stack.enter_context(register_optimizer_step_pre_hook(before_step))  # a wrapper may have no hooks of its own
            yield

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Backward runs without hooks or other ranks; optimizers only call their closures; schedulers rest."""
        trainer = self._trainer

        def step(closure: Callable[[], Any] | None = None, **_: Any) -> Any:
            with torch.enable_grad():
                return closure() if closure else None

        with ExitStack() as stack:
            stack.enter_context(patched(trainer.lightning_module, "manual_backward", Tensor.backward))
            stack.enter_context(patched(trainer, "should_stop", trainer.should_stop))
            for optimizer in (*self.optimizers, *trainer.strategy._lightning_optimizers):
                stack.enter_context(patched(optimizer, "step", step))
            for config in trainer.lr_scheduler_configs:
                stack.enter_context(patched(config.scheduler, "step", lambda *_, **__: None))
            yield

    def undo(self) -> None:
        """Restore the gradients that the batch found."""
        restored = {id(leaf): (self._copies or {}).get(id(leaf), ref()) for leaf, ref, _ in self._found}
        for leaf in self._leaves:
            leaf.grad = restored.get(id(leaf))
        self._found = [(leaf, WeakIdRef(g), g._version) for leaf in self._leaves if (g := leaf.grad) is not None]
        self._copies = None


def _optimizers_of(trainer: Trainer) -> list[Optimizer]:
    """The Trainer's, those that the module keeps for itself, and those that any of them wraps, as SAM does."""
    found: list[Optimizer] = list(trainer.optimizers)
    owners: list[object] = [trainer.lightning_module, *found]
    for owner in owners:
        new = {id(own): own for own in vars(owner).values() if isinstance(own, Optimizer) and own not in found}
        found += new.values()
        owners += new.values()
    return found
