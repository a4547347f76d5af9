"""Real models of other libraries, under a cap that leaves them a third of their activation memory."""

import copy
import importlib.util
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.harness import Run, Setup, call, seeded
from benchmarks.libraries import sequences, vision
from benchmarks.libraries.base import Workload
from benchmarks.memory import measure, prepare
from benchmarks.page import Row, Section, table
from benchmarks.timing import now
from slicewise import MicroBatch, SlicingError

_STEPS = 7  # most of the measuring is in the first five batches
_TOLERANCE = 1e-3  # of the gradient's norm, in float32
_COLUMNS = "recipe", "route", "gradient error", "peak / cap", "first step", "later step", "result"


@dataclass(frozen=True)
class Recipe:
    """A way to train a model of `library`, on batches of `count` samples."""

    name: str
    library: str
    workload: Callable[[int], Workload]
    count: int
    multiple_of: int = 1


RECIPES = (
    Recipe("Llama", "transformers", sequences.llama, 24),
    Recipe("T5", "transformers", sequences.t5, 24),
    Recipe("wav2vec 2.0 with CTC", "transformers", sequences.wav2vec2, 24),
    Recipe("CLIP", "transformers", sequences.clip, 64),
    Recipe("DPO on stacked pairs", "transformers", sequences.dpo, 24),
    Recipe("LLaVA", "transformers", sequences.llava, 16),
    Recipe("GRPO, `multiple_of=4`", "transformers", sequences.grpo, 32, sequences.GROUP),
    Recipe("torchvision: Faster R-CNN", "torchvision", vision.faster_rcnn, 8),
    Recipe("torchvision: RetinaNet", "torchvision", vision.retinanet, 8),
    Recipe("timm: ResNet, batch norm in training", "timm", vision.resnet, 64),
    Recipe("timm: ViT with `Mixup`", "timm", vision.vit_with_mixup, 64),
    Recipe("MONAI: 3D U-Net, `MetaTensor`, `DiceLoss`", "monai", vision.unet_3d, 24),
    Recipe("segmentation-models-pytorch: U-Net, `DiceLoss`", "segmentation_models_pytorch", vision.unet_2d, 16),
    Recipe("lightly: SimCLR", "lightly", vision.simclr, 32),
    Recipe("pytorch-forecasting: TFT", "pytorch_forecasting", sequences.temporal_fusion_transformer, 256),
)


@dataclass(frozen=True)
class Training:
    """What one run gave. `fixed` is the bytes of its weights, gradients, optimizer state and batch."""

    peak: int
    fixed: int
    seconds: list[float]
    gradients: Tensor


@dataclass(frozen=True)
class Result:
    """How a recipe did under its cap: the cells of its line, and "held" or what went wrong."""

    cells: list[str]
    verdict: str


def run(setup: Setup) -> Section:
    installed = [recipe for recipe in RECIPES if importlib.util.find_spec(recipe.library)]
    if setup.quick:  # the last of each library
        installed = list({recipe.library: recipe for recipe in installed}.values())
    libraries = [list(recipes) for _, recipes in groupby(installed, key=lambda recipe: recipe.library)]
    results = [result for recipes in libraries for result in call(setup, _compare_all, setup, recipes)]
    lines = [[recipe.name, *result.cells, result.verdict] for recipe, result in zip(installed, results, strict=True)]
    held = sum(result.verdict == "held" for result in results)
    row = Row(
        "recipes that held",
        "",
        f"**{held}** of {len(installed)}",
        "all",
        held == len(installed),
    )
    method = f"""
        Narrow or shallow models of other libraries ([benchmarks/libraries](../benchmarks/libraries)) train with an
        `offload_dir`, under a cap that leaves them a third of stock's activation memory. Weights and data are random,
        dropout is off, and AdamW has a learning rate of zero. A recipe has *held* if its first and last gradients are
        within {_TOLERANCE:g} of stock's, and its peak is within the cap. Times are single readings in a run of {_STEPS}
        steps, as multiples of a stock step. A number after a route is the size of a slice.
    """
    if missing := sorted({recipe.library for recipe in RECIPES} - {recipe.library for recipe in installed}):
        method += f" Skipped, because they are not installed: {', '.join(missing)}."
    return Section([row], method, [table(_COLUMNS, lines)])


def _compare_all(setup: Setup, recipes: Sequence[Recipe]) -> list[Result]:
    results = []
    for recipe in recipes:
        results.append(compare(setup, recipe))
        print(f"  {recipe.name}: {', '.join(filter(None, results[-1].cells))}: {results[-1].verdict}", flush=True)
    return results


def compare(setup: Setup, recipe: Recipe) -> Result:
    """Train with stock Lightning, and then under the cap that follows from its peak."""
    stock = train(setup, recipe, None)
    cap = stock.fixed + max(0, stock.peak - stock.fixed) // 3
    try:
        with tempfile.TemporaryDirectory() as folder:  # an accelerator offloads to the host
            directory = folder if setup.device == "cpu" else None
            callback = MicroBatch(memory=cap, multiple_of=recipe.multiple_of, offload_dir=directory)
            ours = train(setup, recipe, callback)
    except Exception as error:
        print(f"  {type(error).__name__}: {error}", flush=True)
        verdict = "**refused**" if isinstance(error, SlicingError) else f"**raised {type(error).__name__}**"
        return Result([""] * 5, verdict)

    error = float(((ours.gradients - stock.gradients).norm(dim=1) / stock.gradients.norm(dim=1)).max())
    checks = {"**gradient differs**": error <= _TOLERANCE, "**over the cap**": ours.peak <= cap}
    step = min(stock.seconds[-2:])
    times = f"{ours.seconds[0] / step:.1f}x", f"{min(ours.seconds[-2:]) / step:.1f}x"
    cells = [_route(callback), f"{error:.0e}" if error else "0", f"{ours.peak / cap:.0%}", *times]
    return Result(cells, ", ".join(fault for fault, passed in checks.items() if not passed) or "held")


def _route(callback: MicroBatch) -> str:
    report = callback.report
    words = [report.route if report.route == "whole" else f"{report.route} ({report.size})"]
    if report.checkpointed:
        words.append("checkpointed")
    if report.offloaded:
        words.append("offloaded")
    if report.deferred:
        words.append("deferred logits")
    return ", ".join(words)


def samples_of(setup: Setup, recipe: Recipe) -> int:
    return setup.pick(recipe.count, recipe.count // 4)


def train(setup: Setup, recipe: Recipe, callback: MicroBatch | None) -> Training:
    build = partial(build_run, recipe, samples_of(setup, recipe))
    callbacks = [callback] if callback else []
    prepare(setup, partial(build, copy.deepcopy(callbacks)))
    run = seeded(partial(build, callbacks))
    observer = _Observer(run.module)
    run.callbacks = [observer, *callbacks]
    used = measure(setup, run, setup.pick(_STEPS, 1))
    batch = sum(leaf.nbytes for leaf in tree_leaves(run.loader.batch) if isinstance(leaf, Tensor))
    return Training(used.peak, used.held + observer.state + batch, observer.seconds, observer.gradients)


def build_run(recipe: Recipe, count: int, callbacks: list[Callback]) -> Run:
    np.random.seed(0)  # timm's Mixup draws from NumPy
    module, batch = recipe.workload(count)
    return Run(module.train(), None, callbacks, loader=_Copies(batch))


@dataclass
class _Copies:
    """A loader that makes each batch anew, as a real one does: Mixup edits its batch in place."""

    batch: Any

    def __len__(self) -> int:
        return _STEPS + 1  # the epoch never ends, so no scheduler asks for a validation loss

    def __iter__(self) -> Iterator[Any]:
        return (copy.deepcopy(self.batch) for _ in range(len(self)))


class _Observer(Callback):
    """Keeps each step's time, the first and last gradients, and the bytes of gradients and optimizer state."""

    def __init__(self, module: LightningModule) -> None:
        self._sizes = [parameter.numel() for parameter in module.parameters()]
        self.gradients = torch.zeros(2, sum(self._sizes))  # resident before the measurement starts
        self.seconds: list[float] = []
        self.state = 0

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._start = now(module.device)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self.seconds.append(now(module.device) - self._start)
        rows = self.gradients if trainer.global_step == 1 else self.gradients[1:]
        for parameter, place in zip(module.parameters(), rows.zero_().split(self._sizes, dim=1), strict=True):
            if parameter.grad is not None:
                place.copy_(parameter.grad.flatten())
        states = trainer.optimizers[0].state
        self.state = sum(tensor.nbytes for key, state in states.items() for tensor in (key.grad, *state.values()))
