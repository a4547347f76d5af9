"""A classifier on audio features that stay in a memory-mapped .npy file.

The features are synthesised, not recorded: each clip is a noisy spectrogram of one gliding tone and its octave, and
its class is the speed of the glide.
"""

from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader

from examples.classifier import Classifier

BANDS, FRAMES = 64, 512
GLIDES = (-0.5, -0.2, 0.2, 0.5)  # bands a frame


def synthesise(path: Path, clips: int) -> None:
    """Write [clips, BANDS, FRAMES] features, one clip at a time. Clip `i` is of class `i % len(GLIDES)`."""
    random = np.random.default_rng(0)
    unfinished = path.with_suffix(".part")
    features = np.lib.format.open_memmap(unfinished, "w+", np.float32, (clips, BANDS, FRAMES))
    for index, clip in enumerate(features):
        pitch = random.uniform(0, BANDS) + GLIDES[index % len(GLIDES)] * np.arange(FRAMES)
        distance = (np.arange(BANDS)[:, None] - pitch) % (BANDS / 2) - BANDS / 4
        clip[:] = 3 * np.exp(-(distance**2) / 4) + random.standard_normal(clip.shape, dtype=np.float32)
    features.flush()
    unfinished.replace(path)


class MappedClips(LightningDataModule):
    """A batch is a view of consecutive clips in the file: nothing is read until it is used."""

    def __init__(self, folder: str = "data", clips: int = 2304, held_out: int = 256, batch_size: int = 1024):
        super().__init__()
        self.path = Path(folder) / f"synthetic-audio-{clips}.npy"
        self.clips, self.held_out, self.batch_size = clips, held_out, batch_size

    def prepare_data(self):
        if not self.path.exists():
            print(f"Synthesising {self.clips} clips of audio features in {self.path}.")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            synthesise(self.path, self.clips)

    def setup(self, stage):
        self.features = torch.from_numpy(np.load(self.path, mmap_mode="c"))
        self.labels = torch.arange(self.clips) % len(GLIDES)
        # This also maps the file's cached pages before PeakMemory starts. They are the kernel's to drop, not
        # training's to hold, but the resident set counts them.
        if not self.features.sum().isfinite():
            raise ValueError(f"{self.path} is damaged. Delete it, and it will be written again.")

    def batches(self, part: slice):
        return list(zip(*(tensor[part].split(self.batch_size) for tensor in (self.features, self.labels)), strict=True))

    def train_dataloader(self):
        return DataLoader(self.batches(slice(self.held_out, None)), batch_size=None, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.batches(slice(self.held_out)), batch_size=None)


class GlideNet(Classifier):
    def __init__(self, width: int = 64, lr: float = 5e-3):
        net = nn.Sequential(
            nn.Conv1d(BANDS, width, 8, stride=4),
            nn.GELU(),
            nn.Conv1d(width, width, 3),
            nn.GELU(),
            nn.AdaptiveAvgPool1d(1),
            nn.Flatten(),
            nn.Linear(width, len(GLIDES)),
        )
        super().__init__(net, classes=len(GLIDES), lr=lr)
