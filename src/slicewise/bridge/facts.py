"""What a Trainer's hooks, strategy and optimizers will do with the loss and the gradients of a step."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from slicewise.bridge import loop
from slicewise.bridge.loop import overrides
from slicewise.bridge.members import Members
from slicewise.bridge.packages import Trainer
from slicewise.state.hooks import has_backward_hooks
from slicewise.step.gradients import Gradients


def hooks_before_backward(trainer: Trainer) -> list[tuple[Any, str]]:
    """The module or the callback, and the name, of each hook of the user's between the step and backward."""
    owners = *loop.callbacks(trainer), trainer.lightning_module
    names = "on_before_zero_grad", "on_before_backward"
    return [(owner, name) for owner in owners for name in names if overrides(owner, name)]


def gradients_factory(trainer: Trainer, members: Members, leaves: list[Tensor]) -> Callable[..., Gradients]:
    """Look at what seldom changes under automatic optimization. The result makes the `Gradients` of each batch."""
    module, strategy, model = trainer.lightning_module, type(trainer.strategy), trainer.strategy.model
    hooks = {name for _, name in hooks_before_backward(trainer)}
    plugins = strategy, type(trainer.precision_plugin)
    own_backward = any(overrides(plugin, "pre_backward", "backward", "post_backward") for plugin in plugins)
    one_pass = not (own_backward or overrides(module, "backward"))
    sees_loss = "on_before_backward" in hooks or overrides(strategy, "training_step")
    watches_zero_grad = "on_before_zero_grad" in hooks or overrides(module, "optimizer_zero_grad")
    needs_one_call = why_one_call(trainer.optimizers, members.layers)

    def make(**more: Any) -> Gradients:
        zeroed = members.optimized if loop.zeroes_gradients(trainer) and not watches_zero_grad else ()
        return Gradients(
            leaves=leaves,
            zeroed=zeroed,
            had_stale=any(leaf.grad is not None for leaf in reversed(zeroed)),
            seed=partial(loop.seed, trainer),
            scaled=loop.scaler(trainer) is not None,
            one_pass=one_pass,
            reduces=isinstance(model, DistributedDataParallel) and model.require_backward_grad_sync,
            needs_one_call=needs_one_call,
            plain_backward=one_pass and not sees_loss,
            find_leaves=partial(members.with_added, trainer.optimizers),
            outside=members.outside,
            **more,
        )

    return make


def why_one_call(optimizers: Iterable[Optimizer], layers: Iterable[nn.Module]) -> str | None:
    """Why the step cannot run backward before `zero_grad`, if it cannot.

    Opacus collects in backward hooks, and clears that in `zero_grad`.
    """
    for optimizer in optimizers:
        if type(optimizer).zero_grad is not Optimizer.zero_grad and has_backward_hooks(layers):
            return f"`{type(optimizer).__name__}.zero_grad` must run before the backward hooks"
    return None
