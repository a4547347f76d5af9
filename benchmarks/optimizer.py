"""Full fine-tuning with AdamW in less memory than weights, gradients and state take together."""

import importlib.util
import tempfile
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import models
from benchmarks.harness import Build, Run, Setup, call, seeded
from benchmarks.memory import Usage, measure, prepare
from benchmarks.page import Row, Section, mib
from benchmarks.timing import compare
from examples.stdlib import docstrings
from slicewise import MicroBatch

_WITHOUT, _WITH, _TORCHAO = "state on the device", "state offloaded", "torchao's `CPUOffloadOptimizer`"
_SHARE, _TIME, _TIMES_WEIGHTS = 0.65, 1.3, 2.4  # the targets
_AIM = 0.97  # a cap as a share of its target, since the resident set has more than tensors
_RAISE = 1.03
_MODEL = "distilbert/distilgpt2"


def run(setup: Setup) -> Section:
    count, length = setup.samples(8, 2), setup.pick(64, 16)
    texts = call(setup, _tokenised, count, length)
    with tempfile.TemporaryDirectory() as name:
        folder = name if setup.device == "cpu" else None
        language = partial(_language, setup.quick, texts, length)
        warm_up = partial(_language, True, [texts[0][:4], texts[1][:8]], 8, None, False, None)
        least, used = call(setup, _floor, language), {}
        while _WITHOUT not in used:
            ways = {_WITHOUT: partial(language, least, False, None)}
            try:
                used[_WITHOUT] = call(setup, _measure, setup, ways[_WITHOUT], warm_up)
            except ChildProcessError as error:
                if "DoesNotFit" not in str(error):
                    raise
                least = int(least * setup.pick(_RAISE, 1.5))
        ways[_WITH] = partial(language, int(setup.pick(_AIM * _SHARE, 0.9) * least), "auto", folder)
        if setup.device == "cuda" and importlib.util.find_spec("torchao"):
            ways[_TORCHAO] = partial(_torchao, language)
        used |= {way: call(setup, _measure, setup, build, warm_up) for way, build in ways.items() if way not in used}
        times = compare(setup, ways, rounds=1 if setup.device == "cpu" else 9)

        layers = partial(_layers, *setup.pick((1024, 40), (256, 24)))
        stock, ours = (
            call(setup, _measure, setup, partial(layers, share, folder), partial(_layers, 256, 24, share, folder))
            for share in (None, _AIM * _TIMES_WEIGHTS)
        )

    part, multiple = used[_WITH].peak / used[_WITHOUT].peak, ours.peak / ours.gradients
    rows = [
        Row(
            "peak memory of distilgpt2 with AdamW",
            f"{_WITHOUT}: {mib(used[_WITHOUT].peak)}",
            f"**{part:.3f}x**: {mib(used[_WITH].peak)}",
            f"at most {_SHARE}x",
            part <= _SHARE,
        ),
        times.row("step time of distilgpt2 with AdamW", _WITH, _WITHOUT, _TIME if setup.device == "cpu" else None),
        Row(
            "peak memory of like layers, in times their weights",
            f"stock: {stock.peak / stock.gradients:.2f}",
            f"**{multiple:.2f}**: {mib(ours.peak)}",
            f"at most {_TIMES_WEIGHTS}",
            multiple <= _TIMES_WEIGHTS,
        ),
    ]
    if _TORCHAO in ways:
        rows.append(times.row("step time of distilgpt2 with AdamW", _WITH, _TORCHAO))
    method = f"""
        Pretrained distilgpt2 trains on {count} texts of {length} tokens. The baseline is
        `MicroBatch(offload_optimizer=False)` under the least `memory` that it accepts, to within 3%. The other run has
        {_AIM * _SHARE:.2f} of that, and offloads its state to {"a file" if folder else "pinned host memory"}. The like
        layers are 40 of width 1,024. The system's cache of a file is not counted.
    """
    return Section(rows, method)


class _Unchanged(models.Supervised):
    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.net(**batch).loss


def _transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _tokenised(count: int, length: int) -> list[list[int]]:
    tokenizer = _transformers().AutoTokenizer.from_pretrained(_MODEL)
    return tokenizer(docstrings(count), truncation=True, max_length=length).input_ids


def _pretrained(tiny: bool) -> nn.Module:
    library = _transformers()
    if tiny:
        model = library.GPT2LMHeadModel(library.GPT2Config(n_embd=16, n_layer=1, n_head=2))
    else:
        model = library.GPT2LMHeadModel.from_pretrained(_MODEL)
    model.config.use_cache = False
    return model.train()


def _language(
    tiny: bool, texts: list[list[int]], length: int, memory: int | None, offload: bool | str, folder: str | None
) -> Run:
    model = _pretrained(tiny)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # mapped from a file, it would only become resident during the run
    labels = torch.tensor([text + [-100] * (length - len(text)) for text in texts])
    batch: dict[str, Tensor] = {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long()}
    callback = MicroBatch(
        memory=memory, recompute=False, offload_activations=False, offload_optimizer=offload, offload_dir=folder
    )
    return Run(_Unchanged(model, models.ADAMW), batch | {"labels": labels}, [callback])


def _torchao(language: Any) -> Run:
    from torchao.optim import CPUOffloadOptimizer

    run = language(None, False, None)
    run.module.make_optimizer = lambda weights: CPUOffloadOptimizer(weights, torch.optim.AdamW, lr=1e-4, fused=True)
    return Run(run.module, run.batch)


def _floor(language: Any) -> int:
    """Weights, gradients, two moments, and the two temporaries of the largest tensor."""
    sizes = [parameter.nbytes for parameter in language(None, False, None).module.parameters()]
    return int(_RAISE * (4 * sum(sizes) + 2 * max(sizes)))


def _layers(width: int, depth: int, times_weights: float | None, folder: str | None) -> Run:
    net, batch = models.perceptron(8, width, depth)
    size = sum(parameter.nbytes for parameter in net.parameters())
    callbacks = [MicroBatch(memory=int(times_weights * size), offload_dir=folder)] if times_weights else []
    return Run(models.Supervised(net, models.ADAMW), batch, callbacks)


def _measure(setup: Setup, build: Build, warm_up: Build) -> Usage:
    prepare(setup, warm_up)
    return measure(setup, seeded(build), 2)
