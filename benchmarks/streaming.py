"""How much of the time that a slow source takes `SlicedStrategy` hides behind the computation."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import models
from benchmarks.harness import Run, Setup
from benchmarks.page import Row, Section, duration
from benchmarks.timing import compare
from slicewise import MicroBatch, SlicedStrategy, register_splitter

_SLICES = 8


def run(setup: Setup) -> Section:
    count, rows = setup.samples(192, 16), []
    for name, source in (("an array", _array), ("an object with a splitter", _object)):
        build = partial(_build, source, count)
        compute = compare(setup, {"instant": partial(build, 0, 0)}, rounds=5).median("instant")
        delay = compute / count
        variants = {
            "instant": partial(build, 0, 0),
            "serial": partial(build, delay, 0),
            "ahead": partial(build, delay, 1),
        }
        times = compare(setup, variants, rounds=8, lead=1)
        instant, serial, ahead = times.rounds.values()
        low, hidden, high = np.quantile((serial - ahead) / (serial - instant), [0.25, 0.5, 0.75])
        rows.append(
            Row(
                f"read time hidden, from {name}",
                f"`prefetch=0`: {duration(times.median('serial'))}; {times.describe('instant')}",
                f"**{hidden:.0%}** [{low:.0%}, {high:.0%}]: {duration(times.median('ahead'))}",
                "at least 80%",
                hidden >= 0.8,
            )
        )
    method = f"""
        The convolutional network of [microbatch](#microbatch) trains on {count} images in {_SLICES} slices, under
        `SlicedStrategy(prefetch=1)`. The source is simulated: a read sleeps, for as long as its samples were measured
        to compute. One source is a read-only NumPy array, as a memory-mapped file is; the other is a class given to
        `register_splitter`. The hidden share is the time saved over `prefetch=0`, divided by the time that an instant
        source saves. The read of a batch's first slice cannot be hidden, so the most is 88%.
    """
    return Section(rows, method)


class _SlowArray(np.ndarray):
    delay = 0.0  # seconds a sample

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = np.asarray(self)[index]
        time.sleep(self.delay * len(rows))
        return rows


@dataclass
class _SlowClips:
    images: Tensor
    delay: float

    def read(self, indices: list[int]) -> "_SlowClips":
        time.sleep(self.delay * len(indices))
        return _SlowClips(self.images[indices], 0.0)


def _array(images: Tensor, delay: float) -> _SlowArray:
    array = images.numpy().view(_SlowArray)
    array.delay, array.flags.writeable = delay, False
    return array


def _object(images: Tensor, delay: float) -> _SlowClips:
    register_splitter(_SlowClips, count=lambda clips: len(clips.images), take=_SlowClips.read)
    return _SlowClips(images, delay)


class _Reading(models.Supervised):
    def loss(self, inputs: Any, targets: Tensor) -> Tensor:
        images = inputs.images if isinstance(inputs, _SlowClips) else torch.as_tensor(inputs, device=self.device)
        return super().loss(images, targets)


def _build(source: Any, count: int, delay: float, prefetch: int) -> Run:
    net, (images, labels) = models.convnet(count)
    options = {"strategy": SlicedStrategy(prefetch)}
    return Run(_Reading(net), (source(images, delay), labels), [MicroBatch(count // _SLICES)], options)
