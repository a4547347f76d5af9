"""The drawn steps of `tests/test_differential.py`, on cards that are really too small for them.

`SEEDS=100:600 make test-simulated` runs a range of seeds.
"""

import os
import random
import sys
import warnings
from dataclasses import replace

import pytest
import torch

from slicewise import MicroBatch
from slicewise.errors import DoesNotFit
from slicewise.memory.oom import release
from tests.simulated_gpu.shortage import Needs, Shrink
from tests.support import Net, fit, points
from tests.test_differential import assert_same, draw, may_refuse, train

pytestmark = pytest.mark.simulated

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:16").split(":")))
SHARES = (0.4, 0.6, 0.8, 0.95)


@pytest.fixture(scope="module", autouse=True)
def lasting_tables():
    """The checks of windows and padding keep 128 KiB on the device, which is more than all the activations here."""
    sys.modules["tests.simulated_gpu.device"].card.caching = False
    fit(Net(), points(8), MicroBatch(4), accelerator="cuda")


def sees_whole_batch(case):
    """Whether the step must be called once. Its loss alone may then need more than the card has."""
    has_plain_norm = case.any_kind("norms") and "ghost" not in case.others
    return case.any_kind("one_call") or has_plain_norm or case.asks("recompute") is True


def compare(card, seed):
    """Tensors here are far smaller than the allocator's segments, so each gets its own, and batches are larger."""
    case, chance = draw(seed), random.Random(seed)
    arguments = {name: value for name, value in (case.micro_batch or {}).items() if name not in ("size", "memory")}
    sizes = [32 * size for size in case.sizes]
    case = replace(case, micro_batch=arguments, sizes=sizes, limits=[None] * len(sizes))
    share, from_batch = SHARES[seed % len(SHARES)], chance.choice([None, None, 1, len(sizes) - 2])
    print(case, share, from_batch)
    card.caching, failures = False, card.failures
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        want = train(case, True, needs := Needs(), accelerator="cuda")
        try:
            got = train(case, False, Shrink(card, needs.at(share), from_batch), accelerator="cuda")
        except (RuntimeError, IndexError) as error:
            if not ((isinstance(error, DoesNotFit) and sees_whole_batch(case)) or may_refuse(case, error)):
                raise
            print(error)
            got = None
    result = assert_same(case, got, want, caught)
    return "recovered" if result != "refused" and card.failures > failures else result


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_step_trains_as_in_stock_lightning_or_is_refused(card, seed):
    before = card.allocated
    print("RESULT", compare(card, seed))
    for _ in range(3):  # a graph that one collection frees can let go of another cycle
        if card.allocated > before:
            release(torch.device("cuda"), thorough=True)
    assert card.allocated <= before, "the run has left tensors on the device"


def test_most_drawn_steps_recover_from_a_real_shortage(card):
    assert [compare(card, seed) for seed in range(100, 108)].count("recovered") >= 4
