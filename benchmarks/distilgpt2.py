"""distilgpt2 on padded text, without its full logits and without its padding."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import Build, Run, Setup, call, seeded
from benchmarks.head import HAS_TORCH, TORCH, TORCH_CHUNK, torch_chunked
from benchmarks.memory import Usage, measure, prepare
from benchmarks.models import Supervised
from benchmarks.page import Row, Section, duration, mib, table
from benchmarks.timing import compare
from examples.stdlib import docstrings
from slicewise import ChunkedCrossEntropy, MicroBatch

_MODEL = "distilbert/distilgpt2"
_STOCK, _EXACT = "from stock", "from float64"  # the references for a gradient
_REAL = 0.36  # the share of real tokens that the target is stated for


def run(setup: Setup) -> Section:
    count, length = setup.pick((32, 128), (4, 64))
    texts = call(setup, tokenised, count, length)
    real = sum(map(len, texts)) / (count * length)
    ways = ["stock", "slicewise", *[TORCH] * HAS_TORCH]
    build = partial(_build, setup.quick)

    times = compare(setup, {way: partial(build, way, texts, length) for way in ways}, rounds=1)
    used, error = {}, {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        call(setup, _save_exact, setup, partial(build, "stock", texts, length, dropout=False), folder / _EXACT)
        for way in ways:
            warm_up = partial(build, way, [texts[0][:4], texts[1][:8]], 8)
            exact = partial(build, way, texts, length, dropout=False)
            used[way], error[way] = call(setup, _measure, setup, exact, warm_up, folder)

    part = used["slicewise"].growth / used["stock"].growth
    rows = [
        times.speed_up("step time of distilgpt2 on padded text", "slicewise", "stock", 2),
        *([times.speed_up("step time of distilgpt2 on padded text", "slicewise", TORCH)] if HAS_TORCH else []),
        Row(
            "memory growth of distilgpt2",
            f"stock: {mib(used['stock'].growth)}",
            f"**{part:.3f}x**: {mib(used['slicewise'].growth)}",
            "at most a fifth",
            part <= 1 / 5,
        ),
        Row(
            "gradient error of distilgpt2",
            "stock's gradient",
            f"**{error['slicewise'][_STOCK]:.1e}** of its norm",
            "within 1e-5",
            error["slicewise"][_STOCK] <= 1e-5,
        ),
        Row(
            "gradient error of distilgpt2, from the gradient in float64",
            f"stock: {error['stock'][_EXACT]:.1e}",
            f"**{error['slicewise'][_EXACT]:.1e}** of its norm",
        ),
    ]
    method = f"""
        The pretrained model trains on {count} docstrings of Python's standard library, padded to {length} tokens, of
        which {real:.0%} are real. slicewise is `ChunkedCrossEntropy()` and `MicroBatch(trim_padding="attention_mask")`,
        with no budget and no size, on the unchanged model. For torch's operator the step is rewritten, with chunks of
        {TORCH_CHUNK} rows. Time is measured with dropout on, on one steady step; memory and the gradient with dropout
        off. Growth includes {mib(used["stock"].gradients)} of gradients, and the peak as much again of weights. Stock's
        gradient has float32 rounding of its own, so errors are also taken from a float64 loop over the unpadded texts.
    """
    lines = [
        [way, duration(times.median(way)), mib(used[way].growth), mib(used[way].peak)]
        + [f"{value:.1e}" for value in error[way].values()]
        for way in ways
    ]
    columns = "training", "step time", "growth", "peak", f"gradient error {_STOCK}", _EXACT
    return Section(rows, method, [table(columns, lines)])


class Unchanged(Supervised):
    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.net(**batch).loss


class _Rewritten(Supervised):
    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        features = self.net.transformer(batch["input_ids"], attention_mask=batch["attention_mask"]).last_hidden_state
        targets = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
        return torch_chunked(features.flatten(0, 1), self.net.lm_head.weight, targets.flatten())


def _transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def tokenised(count: int, length: int) -> list[list[int]]:
    """Of 16 random batches, the one whose share of real tokens is nearest to the target's."""
    tokenizer = _transformers().AutoTokenizer.from_pretrained(_MODEL)
    texts = tokenizer(docstrings(16 * count), truncation=True, max_length=length).input_ids
    batches = (texts[start : start + count] for start in range(0, len(texts), count))
    return min(batches, key=lambda batch: abs(sum(map(len, batch)) / (count * length) - _REAL))


def pretrained(tiny: bool) -> nn.Module:
    library = _transformers()
    if tiny:
        model = library.GPT2LMHeadModel(library.GPT2Config(n_embd=16, n_layer=1, n_head=2))
    else:
        model = library.GPT2LMHeadModel.from_pretrained(_MODEL)
    model.config.use_cache = False
    return model.train()


def _build(tiny: bool, way: str, texts: list[list[int]], length: int, dropout: bool = True) -> Run:
    model = pretrained(tiny)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout) and not dropout:
            layer.p = 0.0
    labels = torch.tensor([text + [-100] * (length - len(text)) for text in texts])
    batch = {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}
    callbacks = [ChunkedCrossEntropy(), MicroBatch(trim_padding="attention_mask")] if way == "slicewise" else []
    return Run((_Rewritten if way == TORCH else Unchanged)(model), batch, callbacks)


def _gradient(module: nn.Module) -> Tensor:
    return torch.cat([parameter.grad.flatten().cpu() for parameter in module.parameters()])


def _save_exact(setup: Setup, build: Build, file: Path) -> None:
    run = seeded(build)
    net, labels = run.module.net.to(setup.device, torch.float64), run.batch["labels"].to(setup.device)
    for padded in labels:
        text = padded[padded >= 0]
        loss = F.cross_entropy(net(text[None]).logits[0, :-1], text[1:], reduction="sum")
        (loss / (labels[:, 1:] >= 0).sum()).backward()
    torch.save(_gradient(net), file)


def _measure(setup: Setup, build: Build, warm_up: Build, folder: Path) -> tuple[Usage, dict[str, float]]:
    """The memory of one step, and the errors of its gradient. The first call must be stock's."""
    prepare(setup, warm_up)
    run = seeded(build)
    for parameter in run.module.parameters():
        parameter.data = parameter.data.clone()  # mapped from a file, it would only become resident during the run
    used = measure(setup, run, 1)
    gradient = _gradient(run.module)
    if not (folder / _STOCK).exists():
        torch.save(gradient, folder / _STOCK)
    references = ((name, torch.load(folder / name).double()) for name in (_STOCK, _EXACT))
    return used, {name: float((gradient - wanted).norm() / wanted.norm()) for name, wanted in references}
