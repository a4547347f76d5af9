"""The models of `host` at the sizes that users train on a GPU."""

from functools import partial

from benchmarks.deep_runs import Case, llama, resnet, rows
from benchmarks.harness import Setup
from benchmarks.page import Section


def run(setup: Setup) -> Section:
    # All variants of a model share the card, so the sizes follow its memory.
    width, texts = (1024, 8) if setup.scale >= 128 else (512, 4)
    length, images, steps = 512 if setup.scale >= 32 else 128, max(8, setup.scale), setup.pick(100, 3)
    text_sizes = {"layers": 24, "width": width, "words": 32_000, "length": length}
    text = partial(llama, **setup.pick(text_sizes, {"layers": 1, "width": 16, "words": 64, "length": 4}))
    image = partial(resnet, **setup.pick({"side": 224}, {"side": 16, "hidden_sizes": [8], "depths": [1]}))
    cases = (
        Case("Llama", text, texts, 2, precision="bf16-mixed"),
        Case("ResNet-50", image, images, 2, True, "bf16-mixed"),
    )
    method = f"""
        Hugging Face's Llama with 24 layers of width {width:,}, on {texts} sequences of {length} tokens, and its
        ResNet-50 on {images} images of 224x224. Both train in `bf16-mixed` with fused AdamW, whole or in two slices.
        The variants take turns through {steps} steps from the first.
    """
    return Section([row for case in cases for row in rows(setup, case, steps)], method)
