"""A many-to-one RNN that reads twenty years of weekly carbon dioxide readings and forecasts the next quarter's change.

The series is statsmodels' copy of the Mauna Loa record, 1958 to 2001, which is in the public domain: C. D. Keeling
and T. P. Whorf (2004), "Atmospheric CO2 concentrations derived from flask air samples at sites in the SIO network",
Carbon Dioxide Information Analysis Center, Oak Ridge National Laboratory.
"""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from statsmodels.datasets import co2
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class CarbonDioxide(LightningDataModule):
    """Inputs are weekly changes as [samples, 1, weeks]. The target is the change over the `horizon` weeks after."""

    def __init__(self, batch_size: int = 128, weeks: int = 1040, horizon: int = 13, held_out: int = 208):
        super().__init__()
        self.batch_size = batch_size
        level = torch.tensor(co2.load().data["co2"].interpolate().to_numpy(), dtype=torch.float32)
        spans = level.diff().unfold(0, weeks + horizon, 1)
        inputs, targets = spans[:, None, :weeks], spans[:, weeks:].sum(dim=1)
        end = -held_out - horizon  # no training target reaches into the held-out ones
        self.train_set = TensorDataset(inputs[:end], targets[:end])
        self.val_set = TensorDataset(inputs[-held_out:], targets[-held_out:])

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.batch_size)


class Forecaster(LightningModule):
    def __init__(self, width: int = 64, lr: float = 1e-2):
        super().__init__()
        self.rnn = nn.GRU(1, width, batch_first=True)
        self.head = nn.Linear(width, 1)
        self.lr = lr

    def forward(self, changes):
        states, _ = self.rnn(changes.transpose(1, 2))
        return self.head(states[:, -1]).squeeze(1)

    def training_step(self, batch):
        changes, target = batch
        loss = F.mse_loss(self(changes), target)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        changes, target = batch
        self.log("val_error_ppm", F.l1_loss(self(changes), target), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)
