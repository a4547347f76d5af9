"""A convolutional network on handwritten digits.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI
Machine Learning Repository): 1,797 images of 8 by 8 pixels.
"""

import torch
from lightning.pytorch import LightningDataModule
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from examples.classifier import Classifier


def digits(side: int = 32) -> tuple[TensorDataset, TensorDataset]:
    """1,437 training and 360 held-out images, enlarged to [1, side, side], with their labels."""
    data = load_digits()
    images = (torch.tensor(data.images, dtype=torch.float32)[:, None] - 5) / 6
    images, labels = F.interpolate(images, size=side, mode="bilinear"), torch.tensor(data.target)
    parts = train_test_split(range(len(labels)), test_size=0.2, stratify=data.target, random_state=0)
    return tuple(TensorDataset(images[part], labels[part]) for part in parts)


class Digits(LightningDataModule):
    def __init__(self, batch_size: int = 719, side: int = 32):
        super().__init__()
        self.batch_size = batch_size
        self.train_set, self.val_set = digits(side)

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.batch_size)


def convolutions(width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(1, width, 5, padding=2),
        nn.GELU(),
        nn.AdaptiveMaxPool2d(8),
        nn.Conv2d(width, 64, 3, padding=1),
        nn.GELU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, outputs),
    )


class ConvNet(Classifier):
    def __init__(self, width: int = 32, lr: float = 5e-3):
        super().__init__(convolutions(width, 10), classes=10, lr=lr)
