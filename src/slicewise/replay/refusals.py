"""Remembers the blocks whose replay would not repeat their first run."""

import re

import torch
from torch import Tensor, nn

from slicewise.rejection import Restart
from slicewise.replay.savings import BlockNames, name_of


class Refusals:
    """What is known about the blocks of one module.

    Attributes:
        reasons: Why some blocks are not checkpointed, by the marks that such blocks have.
        checked: The submodules whose call was seen to leave the values of their parameters alone.
    """

    def __init__(self, module: nn.Module) -> None:
        self.reasons: dict[frozenset[object], str] = {}
        self.checked: set[str] = set()
        self._module = module
        self._marks: dict[BlockNames, frozenset[object]] = {}
        self._pending: list[tuple[BlockNames, Tensor]] = []
        self._task = -1

    def allows(self, block: BlockNames) -> bool:
        """Whether nothing is known against a block."""
        return not any(marks <= self._marks_of(block) for marks in self.reasons)

    def refuse(self, block: BlockNames, reason: str, inherent: bool = True) -> Restart:
        """Do not checkpoint this block again, nor its numbered siblings.

        An `inherent` fault lies in the code of the block's classes, and so rules out every block that has them all.
        Returns what to raise if the block's tensors have already been dropped.
        """
        marks = self._marks_of(block)
        classes = frozenset(mark for mark in marks if isinstance(mark, type))
        name = name_of(block)
        self.reasons.setdefault(classes if inherent and classes else marks, f"`{name}` is not checkpointed: {reason}.")
        return Restart(
            f"`{name}` was checkpointed, but cannot be recomputed: {reason}. Leave it out of "
            "`checkpoint_activations`, or set that to False and use `offload_activations`, which recomputes nothing."
        )

    def fail_if(self, block: BlockNames, differs: Tensor) -> None:
        """Raise at the end of the backward pass if a replay gave other values. That is one host-device sync in all."""
        task = torch._C._current_graph_task_id()
        if task != -1 and (task != self._task or not self._pending):
            torch.autograd.Variable._execution_engine.queue_callback(self._settle)
        self._task = task
        self._pending.append((block, differs))
        if task == -1:
            self._settle()

    def _settle(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        verdicts = torch.stack([differs.to(pending[0][1].device) for _, differs in pending]).tolist()
        wrong = [block for (block, _), differs in zip(pending, verdicts, strict=True) if differs]
        if errors := [self.refuse(block, "it gave other values the second time") for block in wrong]:
            raise errors[0]

    def _marks_of(self, block: BlockNames) -> frozenset[object]:
        """Where a block starts, but for numbers, and those of its classes that are not torch's own."""
        if block not in self._marks:
            layers = [self._module.get_submodule(name) for name in block]
            classes = {type(member) for layer in layers for member in layer.modules()}
            own = [kind for kind in classes if not kind.__module__.startswith("torch.")]
            self._marks[block] = frozenset([(re.sub(r"\d+", "*", block[0]), type(layers[0])), *own])
        return self._marks[block]
