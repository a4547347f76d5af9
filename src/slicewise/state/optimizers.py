"""Optimizers that a step runs itself, beside the Trainer's: that of a small critic, say."""

import copy
from collections.abc import Container
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from slicewise.state.tensors import note_edit


class OptimizerStates:
    """Saves the state and the settings of any optimizer before its first step. A snapshot has only the weights.

    Args:
        exempt: The optimizers whose steps are never undone.
    """

    def __init__(self, exempt: Container[Optimizer] = ()) -> None:
        self._exempt = exempt
        self._saved: WeakKeyDictionary[Optimizer, tuple[dict[Any, Any], list[dict[str, Any]]]] = WeakKeyDictionary()

    def watched(self) -> AbstractContextManager[object]:
        """A block in which optimizers may step."""
        return register_optimizer_step_pre_hook(self._save)

    def restore(self) -> None:
        """Go back to before their first steps."""
        for optimizer, (state, groups) in self._saved.items():
            optimizer.state.clear()
            optimizer.state.update(state)
            for group, before in zip(optimizer.param_groups, groups, strict=False):
                group.clear()
                group.update(before)
        self._saved.clear()

    def _save(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer not in self._exempt and optimizer not in self._saved:
            state = dict(zip(optimizer.state, copy.deepcopy(list(optimizer.state.values())), strict=True))
            self._saved[optimizer] = state, [dict(group) for group in optimizer.param_groups]
            for group in optimizer.param_groups:  # in a trial it may find no gradients, and leave them alone
                for weight in group["params"]:
                    note_edit(weight)
