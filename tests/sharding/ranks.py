"""Scenarios for real processes: python -m tests.sharding.ranks FOLDER RANKS [SCENARIO...]

All run in the same processes, since starting them is what takes time. Every rank saves what it saw, or its error.
"""

import os
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from slicewise import ChunkedCrossEntropy, GhostBatchNorm, MicroBatch, SlicedFSDPStrategy
from slicewise.replay.offload import Offloader
from tests.support import Gate, in_trial, make_trainer, serve

WORDS, WIDTH = 23, 7  # neither divides by two or three, so shards are padded


class Block(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.inner, self.gate, self.outer = nn.Linear(WIDTH, 32), Gate(), nn.Linear(32, WIDTH)
        self.scale = nn.Linear(WIDTH, 1)  # only one rank gets a row of it
        self.expert = nn.Linear(WIDTH, WIDTH) if case.rare else None
        self.norm = nn.BatchNorm1d(WIDTH) if case.normed else None
        self.returns_view = case.step is checkpointed

    def forward(self, x, routed=None):
        x = x + self.outer(self.gate(self.inner(x)).tanh()) * self.scale(x).sigmoid()
        if routed is not None and routed.any():
            x = x + routed[:, None, None] * self.expert(x)
        x = self.norm(x.mT).mT if self.norm else x
        return x.view_as(x) if self.returns_view else x


class Language(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.ModuleList(Block(case) for _ in range(3))
        self.head.weight = self.embed.weight

    def forward(self, words):
        x = self.embed(words)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Module(L.LightningModule):
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.step, self.net = case.step, Language(case).to(case.dtype)

    def forward(self, words):
        return self.net(words)

    def training_step(self, batch, batch_idx):
        return self.step(self, *batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", tokens(self, *batch), batch_size=len(batch[0]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.8, weight_decay=0.01)


class ShardsItself(Module):
    def configure_model(self):
        if not isinstance(self.net, FSDPModule):
            for part in (*self.net.blocks, self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


class ShardsLayers(Module):
    def configure_model(self):
        for block in self.net.blocks:
            for layer in (block.inner, block.outer):
                layer.register_forward_hook(lambda _, __, output: output.clone())  # FSDP warns of views
                fully_shard(layer, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)


class CallsItself(Module):
    def on_before_optimizer_step(self, optimizer):
        with torch.no_grad():
            self(torch.ones(2, 5, dtype=torch.long, device=self.device))


class ShardsSomeBlocks(Module):
    def configure_model(self):
        fully_shard(self.net.blocks[0], mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)
        fully_shard(self.net.blocks[1], mesh=self.device_mesh["data_parallel"], reshard_after_forward=False)


def scored(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def tokens(m, words, labels):
    return scored(m(words), labels)


def summed(m, words, labels):
    return 0.01 * scored(m(words), labels, reduction="sum")


def with_decay(m, words, labels):
    return tokens(m, words, labels) + 0.01 * m.net.embed.weight.pow(2).sum()


def two_means(m, words, labels):
    logits = m(words)
    return scored(logits, labels) + 0.1 * logits.pow(2).mean()


def over_a_square(m, words, labels):
    count = (labels >= 0).sum()
    return 20 * scored(m(words), labels, reduction="sum") / count / count


def contrastive(m, words, labels):
    z = m(words)
    return F.cross_entropy(z[:, 0] @ z[:, 1].T / 50, torch.arange(len(z), device=z.device))


def two_blocks(m, words, labels):
    return m.net.blocks[1](m.net.blocks[0](m.net.embed(words))).mean()


def gathered(m, words, labels):
    z = m(words)
    others = m.all_gather(z[:, 1], sync_grads=True).view(-1, WORDS)
    return F.cross_entropy(z[:, 0] @ others.T / 50, m.global_rank * len(z) + torch.arange(len(z)))


def branching(m, words, labels):
    """Only samples that start with word 0 use an expert, and the last block."""
    routed, x = words[:, 0] == 0, m.net.embed(words)
    x = m.net.blocks[1](m.net.blocks[0](x), routed)
    if routed.any():
        x = torch.where(routed[:, None, None], m.net.blocks[2](x), x)
    return scored(m.net.head(x), labels)


def checkpointed(m, words, labels):
    x = m.net.embed(words)
    for position, block in enumerate(m.net.blocks):
        x = checkpoint(block, x, use_reentrant=False) if position else block(block(x).relu_())
    return scored(m.net.head(x), labels)


def reaching_features(m, words, labels):
    """Backward enters the last block only past its output, and the first by both ways."""
    features = []
    with (
        m.net.blocks[0].outer.register_forward_hook(lambda _, __, output: features.append(output)),
        m.net.blocks[2].outer.register_forward_hook(lambda _, __, output: features.append(output)),
    ):
        m(words)
    return features[0].pow(2).mean() + features[1].pow(2).mean()


def skipping(m, words, labels):
    return tokens(m, words, labels) if (labels >= 0).any() else None


def failing(m, words, labels):
    loss = tokens(m, words, labels)
    if m.global_rank == 1 and m.global_step == 1:
        raise KeyError("a fault of the step's own")
    return loss


def reaching_inside(m, words, labels):
    x = m.net.embed(words)
    return scored(m.net.head(m.net.blocks[0].scale(x) * x), labels)


def editing(m, words, labels):
    m.net.embed.weight.data.mul_(0.9)
    return tokens(m, words, labels)


def with_own_backward(m, words, labels):
    tokens(m, words, labels).backward()
    return tokens(m, words, labels)


def communicating_alone(m, words, labels):
    if m.global_rank == 0:
        m.all_gather(torch.ones(1))
    return tokens(m, words, labels)


@dataclass
class Case:
    """A run. `shortage` is where the last rank runs out of memory on more than `most` samples.

    Probes take more samples or fewer as the machine has memory free. So they meet no shortage, unless nothing fits.
    """

    step: Callable = tokens
    micro: dict = field(default_factory=dict)
    shortage: str | None = None
    most: int = 4
    kind: type = Module
    callbacks: Callable = tuple
    strategy: dict = field(default_factory=dict)
    trainer: dict = field(default_factory=dict)
    split: tuple = (5, 7)
    length: int = 5
    normed: bool = False
    dtype: torch.dtype = torch.float64
    empty: bool = False  # rank 0 scores nothing in the first batch
    rare: bool = False  # word 0 starts one sample of each batch
    action: str = "fit"


BY_3 = {"size": 3}
BY_TOKENS = {"size": 3, "reduction": lambda batch: (batch[1] >= 0).sum()}
CASES = {
    "whole": Case(),
    "slices": Case(micro=BY_3),
    "decay, offloaded weights": Case(with_decay, BY_3, strategy={"cpu_offload": True}),
    "forward": Case(shortage="forward"),
    "backward": Case(shortage="backward"),
    "own units": Case(kind=ShardsItself, shortage="backward"),
    "some units": Case(micro=BY_3, kind=ShardsSomeBlocks),
    "branches": Case(branching, BY_TOKENS, rare=True),
    "branches, whole": Case(branching, rare=True),
    "features": Case(reaching_features, BY_3),
    "called by a hook": Case(kind=CallsItself),
    "own checkpoints": Case(checkpointed, BY_3),
    "nothing scored": Case(micro=BY_TOKENS, empty=True),
    "skipped": Case(skipping, empty=True),
    "clipped": Case(micro=BY_3, trainer={"gradient_clip_val": 0.05, "accumulate_grad_batches": 2}),
    "deferred": Case(micro=BY_3, callbacks=lambda: [ChunkedCrossEntropy("net.head")]),
    "deferred, own units": Case(kind=ShardsItself, callbacks=lambda: [ChunkedCrossEntropy("net.head")]),
    "ghost": Case(micro={"size": 4}, callbacks=lambda: [GhostBatchNorm(4)], normed=True, split=(4, 8)),
    "bfloat16": Case(
        micro=BY_3,
        dtype=torch.float32,
        strategy={"mixed_precision": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    ),
    "capped": Case(micro={"memory": "64KiB"}),
    "checkpointed": Case(micro={"size": 3, "checkpoint_activations": True}),
    "checkpointed around units": Case(micro={"checkpoint_activations": True}, kind=ShardsLayers, shortage="backward"),
    "offloaded": Case(micro={"size": 3, "offload_activations": True}),
    "contrastive, capped": Case(contrastive, {"memory": "380KiB"}, length=40),
    "tokens": Case(two_blocks, {"memory": "600KiB"}, split=(1, 2), length=640),
    "batch norm": Case(contrastive, {"size": 3}, normed=True),
    "gathered": Case(gathered, split=(6, 6)),
    "resumed": Case(micro=BY_3, action="resume"),
    "resumed from one file": Case(micro=BY_3, action="resume", strategy={"save_distributed_checkpoint": False}),
    "evaluated": Case(micro=BY_3, action="evaluate"),
    "summed": Case(summed, BY_3),
    "two means": Case(two_means, BY_3),
    "over a square": Case(over_a_square, BY_3),
    "own error": Case(failing),
    "no room": Case(shortage="backward", most=0),
    "contrastive, above size": Case(contrastive, BY_3),
    "reaching inside": Case(reaching_inside),
    "editing": Case(editing),
    "own backward": Case(with_own_backward),
    "communicating alone": Case(communicating_alone),
    "uneven epochs": Case(action="uneven"),
}


def joined(case):
    """The batches of all ranks together."""
    chance, batches = torch.Generator().manual_seed(0), []
    for index in range(2):
        words, labels = torch.randint(1, WORDS, (2, sum(case.split), case.length), generator=chance)
        labels[torch.arange(case.length) >= torch.randint(1, 6, (sum(case.split), 1), generator=chance)] = -100
        if case.empty and index == 0:
            labels[: case.split[0]] = -100
        if case.rare:
            words[(2, 9)[index], 0] = 0
        batches.append((words, labels))
    return batches


def of_rank(case, rank, ranks):
    split = {1: (12,), 2: case.split, 3: (2, 4, 6)}[ranks]
    return [tuple(tensor.split(split)[rank] for tensor in batch) for batch in joined(case)]


def whole_weights(module):
    parameters = (p.detach() for p in module.parameters())
    return torch.cat([(p.full_tensor() if isinstance(p, DTensor) else p).flatten().cpu() for p in parameters])


class Watch(L.Callback):
    def __init__(self, case, micro):
        self.case, self.micro, self.batches = case, micro, []

    def on_train_start(self, trainer, module):
        gate = module.net.blocks[1].gate
        if self.case.shortage and trainer.global_rank == trainer.world_size - 1:
            gate.phase = self.case.shortage
            gate.limit = lambda: [None if self.case.most and in_trial() else self.case.most]

    def on_train_batch_end(self, trainer, module, *_):
        report, rows = self.micro.report, module.net.blocks[1].gate.seen()
        details = [rejection.detail for rejection in report.rejected]
        self.batches.append({"route": report.route, "sizes": report.sizes, "rejected": details, "rows": list(rows)})
        self.batches[-1] |= {"memory": dict(report.memory), "checkpointed": report.checkpointed}
        rows.clear()


def run(case, folder, ranks, **options):
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1))
    files = {"offload_dir": folder} if case.micro.get("offload_activations") else {}
    module, micro = case.kind(case), MicroBatch(**case.micro, **files)
    before, watch = whole_weights(module), Watch(case, micro)

    def trainer(**more):
        placed = {"accelerator": "cpu", "devices": ranks // nodes, "num_nodes": nodes, "use_distributed_sampler": False}
        strategy = SlicedFSDPStrategy(**case.strategy)
        return make_trainer(
            micro, watch, *case.callbacks(), strategy=strategy, **{**placed, **case.trainer, **options, **more}
        )

    first = trainer()
    batches, seen = of_rank(case, first.global_rank, ranks), {}
    if case.action == "resume":
        first.fit(module, serve(batches[:1]))
        first.save_checkpoint(folder / "saved")
        module = case.kind(case)
        trainer(max_epochs=2).fit(module, serve(batches[1:]), ckpt_path=folder / "saved")
    elif case.action == "evaluate":
        fewer = batches[: 2 - first.global_rank]
        first.fit(module, serve(batches), serve(fewer))
        seen["loss"] = float(first.callback_metrics["loss"])
        seen["predictions"] = first.predict(module, serve(fewer))
        seen["predicted in"] = micro.report.sizes
    else:
        first.fit(module, serve(batches[first.global_rank :] if case.action == "uneven" else batches))
    units = [name for name, layer in module.named_modules() if isinstance(layer, FSDPModule)]
    return {"moved": whole_weights(module) - before, "batches": watch.batches, "units": units, **seen}


def main(rank, folder, ranks, *names):
    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(1)
    for name in names or CASES:
        spy = mock.patch.object(Offloader, "_send", autospec=True, side_effect=Offloader._send)
        with warnings.catch_warnings(record=True) as caught, spy as sent:
            warnings.simplefilter("always")
            try:
                seen = run(CASES[name], Path(folder) / name, int(ranks))
            except Exception as error:
                seen = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        seen["offloaded"] = sent.call_count
        seen["warnings"] = [str(w.message) for w in caught if str(w.message).startswith(("slicewise", "FSDP"))]
        torch.save(seen, Path(folder) / f"{name}.{torch.distributed.get_rank()}")


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:  # under torchrun
        main(os.environ["LOCAL_RANK"], *sys.argv[1:])
    else:  # forked ranks share the imports
        torch.multiprocessing.start_processes(main, sys.argv[1:], int(sys.argv[2]), start_method="fork")
