"""What a Trainer's hooks, strategy and optimizers will do around a step. It seldom changes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from slicewise.bridge.loop import callbacks, lineage, overrides
from slicewise.bridge.packages import Trainer
from slicewise.state.hooks import has_backward_hooks

HOOKS = ("on_before_zero_grad", "on_before_backward")
"""Those that Lightning's closure calls between the step and backward."""


@dataclass(frozen=True)
class LoopFacts:
    """The user's code between the step and the update.

    Attributes:
        hooks: The module or the callback, and the name, of each of the user's `HOOKS`.
        watches_zero_grad: The user's code sees the last update's gradients before they go, or decides if they do.
        one_pass: Backward is Lightning's own, and not that of the user's module, strategy or precision plugin.
        sees_loss: The user's code gets the loss on its way from the step to backward.
        needs_one_call: Why the step cannot run backward before `zero_grad`, if it cannot.
        local: There is one device, and nothing like DDP's reducer.
    """

    hooks: list[tuple[Any, str]]
    watches_zero_grad: bool
    one_pass: bool
    sees_loss: bool
    needs_one_call: str | None
    local: bool

    @classmethod
    def of(cls, trainer: Trainer, layers: Iterable[nn.Module]) -> "LoopFacts":
        """Look at the module and its `layers`, the callbacks, the strategy and the precision plugin."""
        module, strategy = trainer.lightning_module, type(trainer.strategy)
        owners = *callbacks(trainer), module
        hooks = [(owner, name) for owner in owners for name in HOOKS if overrides(owner, name)]
        names = {name for _, name in hooks}
        plugins = strategy, type(trainer.precision_plugin)
        own_backward = any(overrides(plugin, "pre_backward", "backward", "post_backward") for plugin in plugins)
        return cls(
            hooks=hooks,
            watches_zero_grad="on_before_zero_grad" in names or overrides(module, "optimizer_zero_grad"),
            one_pass=not (own_backward or overrides(module, "backward")),
            sees_loss="on_before_backward" in names or overrides(strategy, "training_step"),
            needs_one_call=_why_one_call(trainer.optimizers, layers),
            local="SingleDeviceStrategy" in lineage(trainer.strategy),
        )


def _why_one_call(optimizers: Iterable[Optimizer], layers: Iterable[nn.Module]) -> str | None:
    """Opacus collects in backward hooks, and clears that in `zero_grad`, which must therefore come first."""
    for optimizer in optimizers:
        if type(optimizer).zero_grad is not Optimizer.zero_grad and has_backward_hooks(layers):
            return f"`{type(optimizer).__name__}.zero_grad` must run before the backward hooks"
    return None
