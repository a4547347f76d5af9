"""Checkpoints of format 1, as slicewise 0.1.0 wrote them, resume with their state.

The files in `checkpoints/` must never be written again. Each holds the first two of four updates:

- `coupled.ckpt`: `Regressor` under `MicroBatch(size=2)`, at the end of the first epoch of two batches;
- `carried.ckpt`: `Forecaster` under `TruncatedBPTT(3, carry=True)`, halfway through an epoch of four batches.
"""

from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from slicewise import MicroBatch, TruncatedBPTT
from tests.support import ROUNDING, Witness, distance, fit, weights, witness

FOLDER = Path(__file__).parent / "checkpoints"


def wave(*shape, phase):
    """Numbers that depend on no random generator."""
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64) ** 2 + phase).sin().view(shape)


BATCHES = [(wave(6, 6, 2, phase=i), wave(6, 6, 1, phase=-i)) for i in range(4)]


class Fixed(L.LightningModule):
    def __init__(self, **layers):
        super().__init__()
        self.layers = nn.ModuleDict(layers).double()
        for index, parameter in enumerate(self.parameters()):
            parameter.data = 0.5 * wave(*parameter.shape, phase=index)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


class Regressor(Fixed):
    def __init__(self):
        super().__init__(head=Witness(2, 1))

    def loss(self, batch, centred):
        out = self.layers.head(batch[0])
        return F.mse_loss(out - centred * out.mean(0), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch, centred=self.global_step == 0)


class Forecaster(Fixed):
    def __init__(self):
        super().__init__(rnn=nn.LSTM(2, 3, batch_first=True), head=nn.Linear(3, 1))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.layers.head(self.layers.rnn(witness(batch[0]))[0]), batch[1])


class Resumable:
    position = 0

    def __iter__(self):
        while self.position < len(BATCHES):
            self.position += 1
            yield BATCHES[self.position - 1]

    def __len__(self):
        return len(BATCHES)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_run_that_stored_a_coupling_resumes():
    want = Regressor()
    optimizer = want.configure_optimizers()
    for index, batch in enumerate(BATCHES[:2] * 2):
        want.loss(batch, centred=index == 0).backward()
        optimizer.step(), optimizer.zero_grad()

    resumed = {"ckpt_path": FOLDER / "coupled.ckpt", "max_epochs": 2}
    got = fit(Regressor(), BATCHES[:2], MicroBatch(size=2), route="recompute", **resumed)
    assert distance(weights(got.module), weights(want)) < ROUNDING


def test_a_stored_recurrent_state_starts_the_next_batch():
    def by_hand(forget_at):
        module, state = Forecaster(), None
        optimizer = module.configure_optimizers()
        for index, (x, y) in enumerate(BATCHES):
            state = None if index == forget_at else state
            for window, target in zip(x.split(3, 1), y.split(3, 1), strict=True):
                out, state = module.layers.rnn(window, state)
                state = tuple(part.detach() for part in state)
                (F.mse_loss(module.layers.head(out), target) / 2).backward()
            optimizer.step(), optimizer.zero_grad()
        return weights(module)

    callback = TruncatedBPTT(3, carry=True)
    got = fit(Forecaster(), Resumable(), callback, route=["windows"] * 2, ckpt_path=FOLDER / "carried.ckpt")
    assert distance(weights(got.module), by_hand(forget_at=None)) < ROUNDING
    assert distance(weights(got.module), by_hand(forget_at=2)) > 1e-4
