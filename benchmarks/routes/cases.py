"""For each route: a job that needs it, and the loop that one would write for that job."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.routes import loops, networks
from benchmarks.routes.networks import Size, Stack


@dataclass(frozen=True)
class Case:
    """A job at two sizes.

    Attributes:
        arguments: Those of `MicroBatch`, besides `memory`.
        offloads: Whether it gets an `offload_dir`.
        optimizers: The optimizer of stock and of slicewise, and that of the loop.
        kind: "fit", "validate", "windows", "ddp" or "fsdp".
    """

    network: Callable[[Size], Stack]
    small: Size
    large: Size
    loop: Callable[..., Tensor]
    batch: Callable[[int, int], tuple[Tensor, Tensor]] = networks.tagged
    loss: Callable[..., Tensor] = networks.cross_entropy
    arguments: dict[str, Any] = field(default_factory=dict)
    offloads: bool = False
    optimizers: tuple[Any, Any] = (torch.optim.SGD, torch.optim.SGD)
    kind: str = "fit"

    @property
    def ranks(self) -> int:
        return 2 if self.kind in ("ddp", "fsdp") else 1


_tagger = partial(Case, networks.tagger, Size(32, 4, 32, 64), Size(128, 6, 32, 64))
_one_text = partial(Case, networks.decoder, Size(32, 6, 1, 512), Size(96, 8, 1, 768))

CASES = {
    "slices": _tagger(loops.accumulate),
    "counted slices": _tagger(loops.count_first, loss=networks.dice),
    "checkpointing": _one_text(loops.checkpoint_blocks),
    "gradient cache": Case(
        networks.embedder,
        Size(32, 4, 32, 32),
        Size(128, 6, 32, 32),
        loops.cache_gradients,
        networks.pairs,
        networks.siglip,
    ),
    "batch norm in slices": Case(
        networks.mobilenet, Size(32, 2, 32, 32), Size(64, 4, 32, 64), loops.slice_the_stem, networks.images
    ),
    "tokens in slices": Case(networks.decoder, Size(32, 2, 1, 1024), Size(128, 3, 1, 1024), loops.tile_tokens),
    "deferred logits": Case(
        partial(networks.decoder, classes=8192), Size(32, 1, 1, 256), Size(128, 1, 1, 1536), loops.chunk_logits
    ),
    "windows": Case(
        networks.recurrent, Size(32, 1, 32, 64), Size(192, 1, 64, 96), loops.replay_windows, kind="windows"
    ),
    "offloading": _one_text(
        loops.offload_blocks, arguments={"checkpoint_activations": False, "recompute": False}, offloads=True
    ),
    "optimizer state": Case(
        networks.decoder,
        Size(128, 4, 1, 16),
        Size(384, 6, 1, 32),
        loops.whole,
        offloads=True,
        optimizers=(torch.optim.AdamW, loops.SpillingAdamW),
    ),
    "evaluation": Case(networks.tagger, Size(32, 4, 64, 128), Size(128, 6, 64, 96), loops.accumulate, kind="validate"),
    "DDP": Case(networks.tagger, Size(32, 4, 32, 64), Size(96, 6, 32, 64), loops.accumulate, kind="ddp"),
    "FSDP": Case(networks.tagger, Size(32, 4, 32, 64), Size(96, 6, 32, 64), loops.accumulate, kind="fsdp"),
}
