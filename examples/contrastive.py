"""A supervised contrastive embedding of the digits. The loss compares every sample with every other."""

import torch
from lightning.pytorch import LightningModule
from pytorch_metric_learning.losses import SupConLoss
from torch.nn import functional as F
from torch.utils.data import DataLoader, Sampler

from examples.digits import Digits, convolutions


class VaryingBatches(Sampler):
    """Draws `count` batches an epoch, each of a random size."""

    def __init__(self, samples: int, smallest: int, largest: int, count: int):
        self.samples, self.smallest, self.largest, self.count = samples, smallest, largest, count

    def __len__(self):
        return self.count

    def __iter__(self):
        for size in torch.randint(self.smallest, self.largest + 1, (self.count,)).tolist():
            yield torch.randperm(self.samples)[:size].tolist()


class VaryingDigits(Digits):
    def __init__(self, smallest: int = 128, largest: int = 512, side: int = 32):
        super().__init__(largest, side)
        samples = len(self.train_set)
        self.batches = VaryingBatches(samples, smallest, largest, count=2 * samples // (smallest + largest))

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_sampler=self.batches)

    def val_dataloader(self):
        """The training images, among which neighbours are sought, and then the held-out ones."""
        return [DataLoader(self.train_set, self.batch_size), DataLoader(self.val_set, self.batch_size)]


class Embedder(LightningModule):
    def __init__(self, width: int = 32, dimensions: int = 32, temperature: float = 0.1, lr: float = 2e-3):
        super().__init__()
        self.net = convolutions(width, dimensions)
        self.loss = SupConLoss(temperature)
        self.lr = lr

    def forward(self, images):
        return F.normalize(self.net(images))

    def training_step(self, batch):
        images, labels = batch
        loss = self.loss(self(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_validation_epoch_start(self):
        self.known, self.queries = [], []

    def validation_step(self, batch, batch_idx, dataloader_idx):
        images, labels = batch
        (self.queries if dataloader_idx else self.known).append((self(images), labels))

    def on_validation_epoch_end(self):
        known, known_labels = map(torch.cat, zip(*self.known, strict=True))
        queries, labels = map(torch.cat, zip(*self.queries, strict=True))
        nearest = (queries @ known.T).argmax(dim=1)
        self.log("val_nearest_neighbour_accuracy", (known_labels[nearest] == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)
