"""Small float64 modules, and runs of them with and without slicewise."""

import copy
import os
import sys
from dataclasses import dataclass, field
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from slicewise.bridge.interception import Interception
from slicewise.state import graph, operations, trial

ROUNDING = 1e-9
ACCELERATOR = os.environ.get("TEST_ACCELERATOR", "cpu")  # of every Trainer here, in child processes too
SIMULATED = "tests.simulated_gpu.device" in sys.modules  # its arithmetic is a CPU's, so tests take smaller sizes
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


def needs(version):
    """Skips a test on a torch that is older than the manual asks for a feature."""
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")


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
    """Notes how many rows pass, and runs out of memory on more than `most`."""

    def __init__(self, most=None, phase="forward"):
        super().__init__()
        # Behind functions, where no rollback reaches them.
        self.seen, self.limit, self.phase = partial(unchanged, []), partial(unchanged, [most]), phase

    def allow(self, most):
        self.limit()[0] = most

    def forward(self, x):
        if not saves_nothing():
            self.seen().append(len(x))
        if len(x) > (len(x) if self.limit()[0] is None else self.limit()[0]):
            if self.phase == "forward":
                out_of_memory()
            if x.requires_grad and torch.is_grad_enabled() and not saves_nothing():
                x = x.clone()
                x.register_hook(out_of_memory)
        return x


def saves_nothing():
    """Whether this is a probe of the proof that keeps no activations, and so may take the whole batch."""
    hooks = not torch.compiler.is_compiling() and torch._C._autograd._top_saved_tensors_default_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__qualname__", "") == graph._Dropping.pack.__qualname__


def in_trial():
    return any(isinstance(mode, trial._Operations) for mode in operations.active_interceptors())


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB")


_RECORDING = []  # holds the list of the training batch in progress; no rollback reaches it here


def witness(x):
    """Note the shape of what the model is really given, for `assert_route`."""
    if not torch.compiler.is_compiling() and _RECORDING and not in_trial():
        _RECORDING[-1].append(x.shape)
    return x


class Witness(nn.Linear):
    """A linear layer that notes its input. It has weights, so it is sliced on every route but "whole"."""

    def forward(self, x):
        return super().forward(witness(x))


class Net(L.LightningModule):
    """Four features to six classes. The training step is `step(self, batch)`."""

    def __init__(self, step=None, *middle, gate=None, dtype=torch.float64, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(gate or Gate(), Witness(4, 12), nn.Tanh(), *middle, nn.Linear(12, 6))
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
    """What a training run did: how the weights moved, and each batch's report, logs and output.

    `shapes` has the shape of the first tensor of each batch, and `calls` the shapes that `witness` saw during it.
    """

    module: L.LightningModule
    moved: torch.Tensor = None
    reports: list = field(default_factory=list)
    logs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    shapes: list = field(default_factory=list)
    calls: list = field(default_factory=list)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.shapes.append(next((leaf.shape for leaf in tree_leaves(batch) if hasattr(leaf, "shape")), None))
        self.calls.append([])
        _RECORDING[:] = self.calls[-1:]

    def on_exception(self, trainer, module, exception):
        _RECORDING.clear()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        _RECORDING.clear()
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


def largest_trained(amounts, total):
    """The largest of the last calls that together cover a batch. Earlier ones may be failed attempts."""
    assert amounts, "no witness saw the batch"
    trained = []
    for amount in reversed(amounts):
        trained.append(amount)
        if sum(trained) >= total:
            break
    return max(trained)


def assert_route(run, route, rows=None):
    """Require one route of all batches, or one of each, both in the reports and in what the model really saw.

    A call that trained may have as many rows as the report says, or `rows` where a submodule has a size of its own.
    """
    assert run.reports, "no batch ran"
    assert run.routes == ([route] * len(run.reports) if isinstance(route, str) else route), str(run.reports[0])
    for report, shape, calls in zip(run.reports, run.shapes, run.calls, strict=True):
        if report.route == "windows":
            positions = shape[:-1].numel()
            assert largest_trained([call[:-1].numel() for call in calls], positions) < positions
        elif report.route == "whole":
            assert largest_trained([call[0] for call in calls], 1) >= shape[0]
        else:
            assert largest_trained([call[0] for call in calls], shape[0]) <= (rows or report.size)
            assert rows or report.size < shape[0]


def fit(module, batches, *callbacks, route=None, rows=None, validation=None, ckpt_path=None, **options):
    """Train. A run with callbacks that is compared with a reference should name its `route`: see `assert_route`."""
    run, before = Run(module), weights(module)
    loaders = serve(batches) if isinstance(batches, list) else batches
    make_trainer(*callbacks, run, **options).fit(module, loaders, validation and serve(validation), ckpt_path=ckpt_path)
    after = weights(module)
    run.moved = after - before if after.shape == before.shape else after
    if route is not None:
        assert_route(run, route, rows)
    return run


def fit_both(build, batches, *callbacks, route, rows=None, bound=ROUNDING, **options):
    """Train with the callbacks and as stock Lightning, and require the same weights and losses, by that route."""
    want, got = fit(build(), batches, **options), fit(build(), batches, *callbacks, route=route, rows=rows, **options)
    assert distance(got.moved, want.moved) < bound
    losses = [[float(out["loss"]) for out in run.outputs if "loss" in out] for run in (got, want)]
    torch.testing.assert_close(*losses, rtol=max(bound, 1e-6), atol=1e-9, equal_nan=True)
    return got, want


def assert_same_logs(got, want, tolerance=1e-5):
    torch.testing.assert_close(got.logs, want.logs, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
