"""Ordinary networks on random data, and the hand-written loop that slicing replaces."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import Run
from slicewise import MicroBatch

Workload = Callable[[int], tuple[nn.Module, tuple[Tensor, Tensor]]]
"""From a number of samples to a network and a batch."""

SGD = partial(torch.optim.SGD, lr=1e-3)
ADAMW = partial(torch.optim.AdamW, lr=1e-4)


class Supervised(LightningModule):
    """Cross-entropy on the whole batch."""

    def __init__(self, net: nn.Module, optimizer: Any = SGD) -> None:
        super().__init__()
        self.net, self.make_optimizer = net, optimizer

    def loss(self, inputs: Any, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.net(inputs), targets)

    def training_step(self, batch: Any) -> Tensor | None:
        loss = self.loss(*batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        return self.make_optimizer(self.parameters())


class Accumulating(Supervised):
    """A hand-written accumulation loop. Under DDP, only its last slice is reduced."""

    def __init__(self, net: nn.Module, size: int, optimizer: Any = SGD) -> None:
        super().__init__(net, optimizer)
        self.size, self.automatic_optimization = size, False

    def training_step(self, batch: Any) -> None:
        optimizer, total = self.optimizers(), 0.0
        optimizer.zero_grad()
        slices = list(zip(*(tensor.split(self.size) for tensor in batch), strict=True))
        for number, (inputs, targets) in enumerate(slices, 1):
            local = self.trainer.world_size > 1 and number < len(slices)
            with self.trainer.model.no_sync() if local else nullcontext():
                loss = self.loss(inputs, targets) * (len(targets) / len(batch[1]))
                self.manual_backward(loss)
            total += loss.detach()
        optimizer.step()
        self.log("loss", total)


class Encoder(nn.Module):
    """From tokens to one vector for each sequence."""

    def __init__(self, outputs: int, width: int = 256) -> None:
        super().__init__()
        self.tokens = nn.Embedding(1000, width)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", batch_first=True) for _ in range(2))
        )
        self.out = nn.Linear(width, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.out(self.layers(self.tokens(tokens)).mean(1))


def convnet(count: int) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    net = nn.Sequential()
    for inputs, outputs, stride in ((3, 32, 1), (32, 32, 1), (32, 64, 2), (64, 128, 2)):
        net.extend([nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU()])
    net.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)])
    return net, (torch.randn(count, 3, 32, 32), torch.randint(10, (count,)))


def transformer(count: int) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    return Encoder(10), (torch.randint(1000, (count, 64)), torch.randint(10, (count,)))


def perceptron(count: int, width: int = 1024, depth: int = 16) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    layers = (part for _ in range(depth) for part in (nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()))
    return nn.Sequential(*layers, nn.Linear(width, 10)), (torch.randn(count, width), torch.randint(10, (count,)))


def stock(workload: Workload, count: int, *callbacks: Callable[[], Any]) -> Run:
    net, batch = workload(count)
    return Run(Supervised(net), batch, [make() for make in callbacks])


def sliced(workload: Workload, count: int, optimizer: Any = SGD, **arguments: Any) -> Run:
    net, batch = workload(count)
    return Run(Supervised(net, optimizer), batch, [MicroBatch(**arguments)])


def by_hand(workload: Workload, count: int, size: int, optimizer: Any = SGD) -> Run:
    net, batch = workload(count)
    return Run(Accumulating(net, size, optimizer), batch)
