"""A character-level LSTM on the sources of Python's standard library."""

import math

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from examples.stdlib import sources

ALPHABET = 128


class Sources(LightningDataModule):
    """Reads the text as parallel streams: each row of a batch goes on where that row of the last batch ended."""

    def __init__(self, streams: int = 32, length: int = 512, held_out_batches: int = 4):
        super().__init__()
        text = torch.frombuffer(bytearray("".join(sources()), "ascii", "replace"), dtype=torch.uint8)
        rows = text[: len(text) // streams * streams].view(streams, -1).long()
        pieces = rows.unfold(1, length + 1, length).unbind(1)
        batches = [(piece[:, :-1], piece[:, 1:]) for piece in pieces]
        self.train_batches, self.val_batches = batches[:-held_out_batches], batches[-held_out_batches:]

    def train_dataloader(self):
        return DataLoader(self.train_batches, batch_size=None)

    def val_dataloader(self):
        return DataLoader(self.val_batches, batch_size=None)


class CharacterLSTM(LightningModule):
    def __init__(self, width: int = 256, lr: float = 5e-3):
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET, 32)
        self.lstm = nn.LSTM(32, width, batch_first=True)
        self.head = nn.Linear(width, ALPHABET)
        self.lr = lr

    def forward(self, characters):
        states, _ = self.lstm(self.embedding(characters))
        return self.head(states)

    def loss(self, batch):
        characters, following = batch
        return F.cross_entropy(self(characters).flatten(0, 1), following.flatten())

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_bits_per_character", self.loss(batch) / math.log(2), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)
