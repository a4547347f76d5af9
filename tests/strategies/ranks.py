"""Scenarios for two real processes: python -m tests.strategies.ranks FOLDER STRATEGY SCENARIO...

Each scenario runs in the same pair of processes, since starting them is what takes time, and every rank saves
what it saw. `STRATEGY` is "ddp" or "sliced_ddp", with "_spawn" or "_fork" for the other ways to start.
"""

import os
import sys
import warnings
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint
from torchmetrics.classification import MulticlassAccuracy

from slicewise import MicroBatch, SlicedDDPStrategy, TruncatedBPTT
from tests.support import ACCELERATOR, Gate, Net, make_trainer, sequences, serve, weights

REDUCED, EVENTS = [], []
# Every second batch is reduced, and from the second update on there are several buckets.
FAILS_FROM = {"forward": 0, "backward": 0, "fatal": 0, "reducing": 1, "in buckets": 3}


def counting_hook(state, bucket):
    REDUCED.append(bucket.buffer().numel())
    EVENTS.append("reduce")
    return allreduce_hook(state, bucket)


def tokens(m, batch):
    loss = F.cross_entropy(m.body(batch[0]).transpose(1, 2), batch[1])
    m.log("loss", loss.nan_to_num(), sync_dist=True)
    return loss + 0.01 * m.body[1].weight.pow(2).sum()


def gathered(m, batch):
    z = m.body(batch[0][:, 0])
    everyone = m.all_gather(z, sync_grads=True).flatten(0, 1)
    return F.cross_entropy(z @ everyone.T, torch.arange(len(z), device=z.device))


def synced_metric(m, batch):
    m.log("accuracy", m.accuracy(m.body(batch[0][:, 0]), batch[1][:, 0].clamp(min=0)))
    return tokens(m, batch)


def with_a_counter(m, batch):
    m.calls += 1
    return tokens(m, batch) / m.calls


def checkpointed(m, batch):
    hidden = checkpoint(m.body[3:], m.body[:3](batch[0]), use_reentrant=True)
    return F.cross_entropy(hidden.transpose(1, 2), batch[1])


def at_times(m, batch):
    return tokens(m, batch) + (0 if m.trainer.fit_loop.epoch_loop.batch_idx % 2 else m.spare.weight.square().sum())


def summed(m, batch):
    return 0.01 * m.body(batch[0]).pow(2).sum()


def recurrent(m, batch):
    return F.cross_entropy(m.body(m.rnn(batch[0])[0]).transpose(1, 2), batch[1].clamp(min=0))


class Manual(Net):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(tokens(self, batch))
        self.optimizers().step()


def joined(name):
    """The batches of both ranks together. Rank 0 takes the first samples of each."""
    data = sequences(*[2 if name == "single samples" else 22] * 4)
    if name == "one rank scores nothing":
        data[0][1][:11] = data[3][1][11:] = -100
    return data


def build(name):
    torch.manual_seed(1)
    if name == "manual":
        return Manual(None, Gate(), automatic_optimization=False)
    steps = {"gathered": gathered, "synced metric": synced_metric, "counter": with_a_counter, "windows": recurrent}
    extras = {
        "unused at times": {"spare": nn.Linear(2, 2)},
        "unused": {"spare": nn.Linear(2, 2)},
        "synced metric": {"accuracy": MulticlassAccuracy(6, dist_sync_on_step=True)},
        "counter": {"calls": 0},
        "windows": {"rnn": nn.GRU(4, 4, batch_first=True)},
    }
    step = {**steps, "sum": summed, "reentrant": checkpointed, "unused at times": at_times}.get(name, tokens)
    return Net(step, Gate(), **extras.get(name, {}))


class Prepare(L.Callback):
    """Gives rank 1 alone a shortage, and saves each rank's result."""

    def __init__(self, file, phase):
        self.file, self.phase, self.sizes = file, phase, []

    def on_train_start(self, trainer, module):
        self.before, REDUCED[:] = weights(module), []
        trainer.strategy.model.register_comm_hook(None, counting_hook)  # Lightning does that on a GPU alone
        module.body[3].phase = "forward" if self.phase in ("forward", "fatal") else "backward"
        module.body[1].bias.register_hook(lambda _: EVENTS.append("first layer"))

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        EVENTS.clear()
        if trainer.global_rank == 1 and batch_idx == FAILS_FROM.get(self.phase):
            module.body[3].allow(0 if self.phase == "fatal" else 4)

    def on_train_batch_end(self, trainer, *_):
        self.sizes.append(float(trainer.callback_metrics.get("slice_size", 0)))

    def on_train_end(self, trainer, module):
        logged = {name: float(value) for name, value in trainer.callback_metrics.items() if name != "slice_size"}
        seen = {"moved": weights(module) - self.before, "reduced": sum(REDUCED), "sizes": self.sizes, "logs": logged}
        seen["overlaps"] = EVENTS[:1] == ["reduce"]
        torch.save(seen, f"{self.file}.{trainer.global_rank}")


class Halves(L.LightningDataModule):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def train_dataloader(self):
        rank = self.trainer.global_rank
        data = [(x.chunk(2)[rank], y.chunk(2)[rank]) for x, y in joined(self.name)]
        return serve([(x[:, : 7 - 4 * rank], y[:, : 7 - 4 * rank]) for x, y in data] if "uneven" in self.name else data)


def main(folder, strategy, *scenarios):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    kind, _, start = strategy.replace("sliced_", "sliced-").partition("_")
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1))
    for scenario in scenarios:
        name, phase = scenario.split(":")
        options = {"start_method": start or "popen", "find_unused_parameters": name.startswith("unused")}
        options |= {"gradient_as_bucket_view": name in ("views", "unused at times"), "bucket_cap_mb": 1e-4}
        if ACCELERATOR == "cuda":  # gloo lets the ranks share one card
            options |= {"process_group_backend": "gloo", "parallel_devices": [torch.device("cuda", 0)] * (2 // nodes)}
        chosen = (DDPStrategy if kind == "ddp" else SlicedDDPStrategy)(**options)
        callbacks = [] if phase == "stock" else [MicroBatch(size=3 if phase == "fixed" else "auto")]
        if phase == "offloaded":  # by one rank alone
            callbacks = [MicroBatch(offload_optimizer=os.environ.get("LOCAL_RANK") == "1", offload_dir=folder)]
        if name.startswith("windows"):
            callbacks.append(TruncatedBPTT(3, update="window"))
        trainer = make_trainer(
            *callbacks,
            Prepare(str(Path(folder) / scenario), phase),
            strategy=chosen,
            devices="auto" if ACCELERATOR == "cuda" else 2 // nodes,
            num_nodes=nodes,
            use_distributed_sampler=False,
            accumulate_grad_batches=1 if name == "manual" or name.startswith("windows") else 2,
        )
        trainer.fit(build(name.removesuffix(", uneven")), datamodule=Halves(name))


if __name__ == "__main__":
    main(*sys.argv[1:])
