"""A small DenseNet for the digits. Each layer keeps a normalised copy of all the features before it."""

import torch
from torch import nn

from examples.classifier import Classifier


def unit(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(
        nn.BatchNorm2d(inputs), nn.ReLU(), nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    )


class DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int):
        super().__init__()
        self.unit = unit(inputs, growth, 3)

    def forward(self, features):
        return torch.cat([features, self.unit(features)], dim=1)


class DenseNet(Classifier):
    def __init__(self, blocks: int = 3, layers: int = 3, growth: int = 12, lr: float = 4e-3):
        width = 2 * growth
        net = nn.Sequential(nn.Conv2d(1, width, 3, padding=1, bias=False))
        for block in range(blocks):
            if block:
                net.extend([unit(width, width // 2, 1), nn.AvgPool2d(2)])
                width //= 2
            for _ in range(layers):
                net.append(DenseLayer(width, growth))
                width += growth
        net.extend([nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)])
        super().__init__(net, classes=10, lr=lr)
