"""Refuses Transformer Engine's FP8, whose scaling factors move with each call of a layer, out of a snapshot's reach."""

from collections.abc import Iterable

from torch import nn

from slicewise.bridge import loop
from slicewise.bridge.packages import Trainer
from slicewise.errors import SlicingError

_WHY = (
    "Its FP8 scaling factors change with each call of a layer, so slices, windows and trial calls would not give the "
    "update of the whole batch."
)
_CURE = "or use `accumulate_grad_batches` in place of `MicroBatch` and `TruncatedBPTT`."


def refuse_plugin(trainer: Trainer) -> None:
    """Refuse Lightning's plugin for it."""
    if "TransformerEnginePrecision" in loop.lineage(trainer.precision_plugin):
        raise SlicingError(f'Transformer Engine is not supported. {_WHY} Use `precision="bf16-mixed"`, {_CURE}')


def layers_among(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Transformer Engine's layers. Without FP8 they are ordinary ones."""
    return [layer for layer in layers if _is_theirs(type(layer))]


def _is_theirs(kind: type) -> bool:
    return any(base.__module__.startswith("transformer_engine") for base in kind.__mro__)


def refuse_active(layers: Iterable[nn.Module]) -> None:
    """Refuse such layers once the step has run them in FP8, which is before any update."""
    for layer in layers:
        if getattr(layer, "fp8", False):
            raise SlicingError(
                f"Transformer Engine's `{type(layer).__name__}` runs in FP8, which is not supported. {_WHY} Remove "
                f"`fp8_autocast`, {_CURE}"
            )
