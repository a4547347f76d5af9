"""Makes sure that a replay repeats the first run, and remembers the blocks for which it does not."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slicewise.batch import tree
from slicewise.errors import SlicingError
from slicewise.replay.block_state import BlockState
from slicewise.replay.saved import is_wrapper, version_of
from slicewise.replay.savings import Block, name_of
from slicewise.state.patch import patched

_SAMPLED = 61  # elements; a prime, so that they do not all fall into one column
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4}  # kernels that add atomically do not repeat their last bits
_HALF_TOLERANCE = 5e-2


class ReplayFailed(SlicingError):
    """A block could not be recomputed. It will not be checkpointed again, so the step may be run anew."""


class Guards:
    """What is known about the blocks of one module.

    Attributes:
        refused: Why some blocks are not checkpointed, by the marks that such blocks have.
        checked: The submodules whose call was seen to leave the values of their parameters alone.
        in_replay: Whether a replay is running.
    """

    def __init__(self, module: nn.Module) -> None:
        self.refused: dict[frozenset[object], str] = {}
        self.checked: set[str] = set()
        self.in_replay = False
        self._module = module
        self._marks: dict[Block, frozenset[object]] = {}
        self._pending: list[tuple[Block, Tensor]] = []
        self._task = -1

    def allows(self, block: Block) -> bool:
        """Whether nothing is known against a block."""
        return not any(marks <= self._marks_of(block) for marks in self.refused)

    def refuse(self, block: Block, reason: str, inherent: bool = True) -> None:
        """Do not checkpoint this block again, nor its numbered siblings.

        An `inherent` fault lies in the code of the block's classes, and so rules out every block that has them all.
        """
        marks = self._marks_of(block)
        classes = frozenset(mark for mark in marks if isinstance(mark, type))
        reason = f"`{name_of(block)}` is not checkpointed: {reason}."
        self.refused.setdefault(classes if inherent and classes else marks, reason)

    def failure(self, block: Block, reason: str, inherent: bool = True) -> ReplayFailed:
        """Refuse a block whose tensors have already been dropped."""
        self.refuse(block, reason, inherent)
        return ReplayFailed(
            f"`{name_of(block)}` was checkpointed, but cannot be recomputed: {reason}. Leave it out of "
            "`checkpoint_activations`, or set that to False and use `offload_activations`, which recomputes nothing."
        )

    def replaying(self) -> AbstractContextManager[None]:
        """A block in which nothing is checkpointed."""
        return patched(self, "in_replay", True)

    def without_logging(self) -> AbstractContextManager[None]:
        """A block in which the module's `log` does nothing."""
        return patched(self._module, "log", lambda *args, **kwargs: None)

    def compare(self, block: Block, first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
        """Raise at the end of the backward pass if a replay's samples differ. That is one host-device sync in all."""
        if not first:
            return
        tolerance = max(_TOLERANCE.get(sample.dtype, _HALF_TOLERANCE) for sample in first)
        device = first[0].device
        old, new = (torch.cat([sample.to(device) for sample in samples]) for samples in (first, second))
        old, new = old.nan_to_num(0, 0, 0), new.nan_to_num(0, 0, 0)
        differs = ((old - new).abs() > tolerance * (old.abs() + old.abs().mean())).sum() > len(old) * tolerance
        task = torch._C._current_graph_task_id()
        if task != self._task or not self._pending:
            self._task = task
            if task != -1:
                torch.autograd.Variable._execution_engine.queue_callback(self._settle)
        self._pending.append((block, differs))
        if task == -1:
            self._settle()

    def _settle(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        verdicts = torch.stack([differs.to(pending[0][1].device) for _, differs in pending]).tolist()
        wrong = [block for (block, _), differs in zip(pending, verdicts, strict=True) if differs]
        errors = [self.failure(block, "it gave other values the second time") for block in wrong]
        if errors:
            raise errors[0]

    def _marks_of(self, block: Block) -> frozenset[object]:
        """Where a block starts, but for numbers, and those of its classes that are not torch's own."""
        if block not in self._marks:
            layers = [self._module.get_submodule(name) for name in block]
            classes = {type(member) for layer in layers for member in layer.modules()}
            own = [kind for kind in classes if not kind.__module__.startswith("torch.")]
            self._marks[block] = frozenset([(re.sub(r"\d+", "*", block[0]), type(layers[0])), *own])
        return self._marks[block]


def sample_of(tensor: Tensor) -> Tensor:
    """A copy of a few elements from all over a tensor."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if span > tensor.numel() or not tensor.numel():  # it has gaps, which may hold anything
        last = tensor[(-1,) * (tensor.ndim - 1)] if tensor.numel() else tensor.flatten()
        return last[:_SAMPLED].clone()
    step = max(1, span // _SAMPLED - 1) | 1
    return tensor.as_strided((min(_SAMPLED, (span - 1) // step + 1),), (step,)).clone()


def checksums(tensors: Sequence[Tensor]) -> str:
    """Shows edits through `.data`, which no version counter does. It costs a host-device sync."""
    dense = [t for t in tensors if t.layout == torch.strided and not is_wrapper(t) and t.is_floating_point()]
    with torch.no_grad():
        return repr([tensor.sum().item() for tensor in dense if tensor.element_size() > 1 and not tensor.is_meta])


@contextmanager
def hooks_sorted(state: BlockState, saved: Callable[[], int]) -> Iterator[list[str]]:
    """Watch the forward hooks in a block, and keep those that only look on out of its replay.

    A hook takes part if it returns something, edits a tensor or sets an attribute of its module, as weight norm
    does. One that does none of that but builds a graph can be neither repeated nor left out: that is an objection.
    """
    objections: list[str] = []
    taking_part: set[int] = set()

    def watched(key: int, hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
        def marks() -> list[int]:
            return [*map(id, vars(module).values()), *map(version_of, tree.tensors(given))]

        attributes = list(vars(module).values())  # held, so that their ids are not used again
        before, count = marks(), saved()
        result = hook(module, *given)
        if result is not None or marks() != before:
            taking_part.add(key)
        elif saved() != count:
            objections.append("a forward hook in it computes something that needs gradients")
        del attributes
        return result

    for _, live, original in state.hooks:
        live.update({key: partial(watched, key, hook) for key, hook in original.items()})
    try:
        yield objections
    finally:
        for _, live, original in state.hooks:
            live.update({key: hook for key, hook in original.items() if key in live})
            for key in original.keys() - taking_part:
                del original[key]
