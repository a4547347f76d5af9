"""The training loop that the classifiers share."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy


class Classifier(LightningModule):
    """Trains `net` with cross-entropy, and reports its held-out accuracy."""

    def __init__(self, net: nn.Module, classes: int, lr: float):
        super().__init__()
        self.net = net
        self.lr = lr
        self.accuracy = MulticlassAccuracy(classes, average="micro")

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        inputs, labels = batch
        loss = F.cross_entropy(self(inputs), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        inputs, labels = batch
        self.accuracy.update(self(inputs), labels)
        self.log("val_accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr, betas=(0.8, 0.99))
