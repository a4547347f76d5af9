"""The callback that keeps a language model's logits from ever existing in full."""

from typing_extensions import override

from slicewise.bridge.interception import Interception
from slicewise.bridge.packages import LightningModule, Trainer
from slicewise.callbacks import arguments
from slicewise.callbacks.base import EngineCallback


class ChunkedCrossEntropy(EngineCallback):
    """Computes the losses of an output layer a chunk of tokens at a time, so that its logits never exist in full.

    The layer returns deferred logits, which pass through views and pointwise operations. Cross-entropy, KL divergence,
    ``gather`` and reductions over the classes run in chunks. Any other use computes the values, correctly, and one
    message says which use it was.

    Args:
        head: The dotted name of the output `nn.Linear`, or of a wrapper such as a LoRA, or a list of names. By
            default, every wide output layer, including that of a reference model or a teacher.

    Example:
        >>> trainer = Trainer(callbacks=[ChunkedCrossEntropy()])
    """

    def __init__(self, head: str | list[str] | None = None) -> None:
        names = head if isinstance(head, list | tuple) else [] if arguments.word(head) in (None, "none") else [head]
        self._heads = tuple(arguments.path("head", name) for name in names)

    @override
    def _configure(self, interception: Interception, trainer: Trainer, module: LightningModule, stage: str) -> None:
        # The layers are looked up at the first step: `setup` and `configure_model` may yet build them.
        interception.engine.settings.heads = self._heads
