"""The memory of a loss that is itself too large, through `functional.map_slices`."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import Run, Setup
from benchmarks.memory import usage
from benchmarks.models import Supervised
from benchmarks.page import Row, Section, mib
from slicewise.functional import map_slices

_WIDTH, _SIZE = 128, 512


def run(setup: Setup) -> Section:
    count = setup.pick(32_768, 2048)
    warm_up = partial(_build, 2 * _SIZE, _SIZE)
    ours = usage(setup, partial(_build, count, _SIZE), 1, warm_up).peak
    plain = usage(setup, partial(_build, count // 4, None), 1, warm_up).peak
    row = Row(
        f"peak memory of InfoNCE over {count:,} embeddings",
        f"in one piece: {mib(4 * count**2)} for the scores alone; {mib(plain)} measured at {count // 4:,}",
        f"**{mib(ours)}**",
        "under 400 MiB",
        ours < 400 * 2**20,
    )
    method = f"""
        `map_slices(..., size={_SIZE})` scores {count:,} queries against as many keys, of width {_WIDTH}. The peak
        includes the embeddings and their gradients.
    """
    return Section([row], method)


class _Embeddings(Supervised):
    def __init__(self, count: int, size: int | None) -> None:
        super().__init__(nn.ParameterList(F.normalize(torch.randn(count, _WIDTH)) for _ in range(2)))
        self.size = size

    def training_step(self, targets: Tensor) -> Tensor:
        queries, keys = self.net

        def per_anchor(anchors: Tensor, targets: Tensor) -> Tensor:
            return F.cross_entropy(anchors / 0.05 @ keys.T, targets, reduction="none")

        if self.size is None:
            return per_anchor(queries, targets).mean()
        return map_slices(per_anchor, queries, targets, size=self.size).mean()


def _build(count: int, size: int | None) -> Run:
    return Run(_Embeddings(count, size), torch.arange(count))
