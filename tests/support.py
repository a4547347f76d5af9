"""Small float64 modules, and runs of them with and without slicewise."""

import copy
import os
from dataclasses import dataclass, field
from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from slicewise.bridge.interception import Interception

ROUNDING = 1e-9
ACCELERATOR = os.environ.get("TEST_ACCELERATOR", "cpu")  # of every Trainer here, in child processes too
QUIET = {
    "accelerator": ACCELERATOR,
    "devices": 1,
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def make_trainer(*callbacks, **options):
    return L.Trainer(callbacks=list(callbacks), **{**QUIET, **options})


def mixed(precision, scale):
    """The plugin for mixed precision. A CPU, too, gets a gradient scaler for float16."""
    scaler = torch.amp.GradScaler(ACCELERATOR, init_scale=scale) if precision == "16-mixed" else None
    return MixedPrecision(precision, ACCELERATOR, scaler)


def unchanged(batch):
    return batch


def serve(batches):
    return DataLoader(copy.deepcopy(list(batches)), batch_size=None, collate_fn=unchanged)


def weights(module):
    return torch.cat([p.detach().flatten().cpu() for p in module.parameters() if not nn.parameter.is_lazy(p)])


def distance(got, want):
    assert want.norm() > 0, "the reference is zero, so the comparison proves nothing"
    return float(((got - want).norm() / want.norm()).nan_to_num(float("inf")))


class Gate(nn.Module):
    """Notes how many rows pass with a graph, and runs out of memory on more than `most`."""

    def __init__(self, most=None, phase="forward"):
        super().__init__()
        # Behind functions, where no rollback reaches them.
        self.seen, self.limit, self.phase = partial(unchanged, []), partial(unchanged, [most]), phase

    def allow(self, most):
        self.limit()[0] = most

    def forward(self, x):
        self.seen().append(len(x))
        if len(x) > (len(x) if self.limit()[0] is None else self.limit()[0]):
            if self.phase == "forward":
                out_of_memory()
            if x.requires_grad:
                x = x.view_as(x)
                x.register_hook(out_of_memory)
        return x


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB")


class Net(L.LightningModule):
    """Four features to six classes. The training step is `step(self, batch)`."""

    def __init__(self, step=None, *middle, gate=None, dtype=torch.float64, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(gate or Gate(), nn.Linear(4, 12), nn.Tanh(), *middle, nn.Linear(12, 6))
        self.step = step or classify
        for name, value in attributes.items():
            setattr(self, name, value)
        self.to(dtype)

    @property
    def gate(self):
        return next(layer for layer in self.body if isinstance(layer, Gate))

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.05, momentum=0.8)


def classify(module, batch):
    return F.cross_entropy(module.body(batch[0]), batch[1])


def points(*sizes, seed=0, dtype=torch.float64):
    """Batches of (features [n, 4], class [n])."""
    chance = torch.Generator().manual_seed(seed)
    sizes = sizes or (19, 19, 19, 11)
    return [(torch.randn(n, 4, generator=chance).to(dtype), torch.randint(6, (n,), generator=chance)) for n in sizes]


def sequences(*sizes, length=7, seed=0, dtype=torch.float64):
    """Batches of (features [n, length, 4], class [n, length]), with -100 after the end of each sample."""
    chance, batches = torch.Generator().manual_seed(seed), []
    for n in sizes or (19, 19, 19, 11):
        y = torch.randint(6, (n, length), generator=chance)
        y[torch.arange(length) >= torch.randint(2, length + 1, (n, 1), generator=chance)] = -100
        batches.append((torch.randn(n, length, 4, generator=chance).to(dtype), y))
    return batches


@dataclass(eq=False)
class Run(L.Callback):
    """What a training run did: how the weights moved, and each batch's report, logs and output."""

    module: L.LightningModule
    moved: torch.Tensor = None
    reports: list = field(default_factory=list)
    logs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        interception = Interception.find(trainer)
        self.reports.append(interception and interception.engine.report)
        self.logs.append({k: float(v) for k, v in trainer.callback_metrics.items() if k != "slice_size"})
        self.outputs.append(outputs)

    def on_fit_end(self, trainer, module):
        self.logs.append({k: float(v) for k, v in trainer.callback_metrics.items() if k != "slice_size"})

    @property
    def routes(self):
        return [report.route for report in self.reports]

    @property
    def sizes(self):
        return [report.size for report in self.reports]


def fit(module, batches, *callbacks, validation=None, ckpt_path=None, **options):
    run, before = Run(module), weights(module)
    loaders = serve(batches) if isinstance(batches, list) else batches
    make_trainer(*callbacks, run, **options).fit(module, loaders, validation and serve(validation), ckpt_path=ckpt_path)
    after = weights(module)
    run.moved = after - before if after.shape == before.shape else after
    return run


def fit_both(build, batches, *callbacks, bound=ROUNDING, **options):
    """Train with the callbacks and as stock Lightning, and require the same weights and losses."""
    want, got = fit(build(), batches, **options), fit(build(), batches, *callbacks, **options)
    assert distance(got.moved, want.moved) < bound
    losses = [[float(out["loss"]) for out in run.outputs if "loss" in out] for run in (got, want)]
    torch.testing.assert_close(*losses, rtol=max(bound, 1e-6), atol=1e-9, equal_nan=True)
    return got, want


def assert_same_logs(got, want, tolerance=1e-5):
    torch.testing.assert_close(got.logs, want.logs, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
