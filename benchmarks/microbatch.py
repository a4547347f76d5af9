"""What `MicroBatch` costs beside stock Lightning and a hand-written loop."""

from functools import partial

from benchmarks import models
from benchmarks.harness import Setup
from benchmarks.memory import usage
from benchmarks.models import by_hand, sliced, stock
from benchmarks.page import Row, Section, mib
from benchmarks.timing import compare, race


def run(setup: Setup) -> Section:
    images, texts = setup.samples(192, 8), setup.samples(24, 8)
    rows = [
        *_overhead(setup, "convolutional network", models.convnet, images),
        *_overhead(setup, "transformer", models.transformer, texts),
        _gradient_copies(setup),
        *_ten_times(setup, images),
    ]
    method = f"""
        {models.DESCRIPTION} Their batches hold {images} and {texts} samples. A batch that fits runs under
        `MicroBatch()`; a sliced one runs as four slices, set by `size`. Gradient copies are counted on a perceptron of
        16 layers, whose activations are negligible: its growth, over the size of its gradients. Ten times the batch
        is the convolutional network in slices of the same size.
    """
    return Section(rows, method)


def _overhead(setup: Setup, name: str, workload: models.Workload, count: int) -> list[Row]:
    variants = {
        "stock": partial(stock, workload, count),
        "fits": partial(sliced, workload, count),
        "hand-written loop": partial(by_hand, workload, count, count // 4),
        "sliced": partial(sliced, workload, count, size=count // 4),
    }
    with race(setup, variants) as started:
        whole = started.run(setup.pick(24, 2), "stock", "fits")
        cut = started.run(setup.pick(24, 2), "hand-written loop", "sliced")
    return [
        whole.row(f"step time of a batch that fits, {name}", "fits", "stock", 1.03),
        cut.row(f"step time in slices, {name}", "sliced", "hand-written loop", 1.05),
    ]


def _gradient_copies(setup: Setup) -> Row:
    workload = partial(models.perceptron, width=setup.pick(2048, 256))
    hand = usage(setup, partial(by_hand, workload, 16, 4))
    ours = usage(setup, partial(sliced, workload, 16, size=4))
    return Row(
        "copies of the gradients, in slices",
        f"hand-written loop: {hand.growth / hand.gradients:.2f} ({mib(hand.growth)})",
        f"**{ours.growth / ours.gradients:.2f}**: {mib(ours.growth)} for {mib(ours.gradients)} of gradients",
        "one, as the loop has (within 10%)",
        ours.growth <= 1.1 * hand.growth,
    )


def _ten_times(setup: Setup, count: int) -> list[Row]:
    base = f"batch of {count}"
    small, large = (partial(sliced, models.convnet, factor * count, size=count // 4) for factor in (1, 10))
    times = compare(setup, {base: small, "large": large}, rounds=3)
    one, ten = (usage(setup, build, warm_up=small).activations for build in (small, large))
    return [
        Row(
            "activation memory at ten times the batch",
            f"{base}: {mib(one)}",
            f"**{ten / one:.2f}x**: {mib(ten)}",
            "the same (within 10%)",
            ten <= 1.1 * one,
        ),
        times.row("step time at ten times the batch", "large", base, 10.5),
    ]
