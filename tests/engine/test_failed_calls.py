"""A call of the step that failed must have let go of its activations before the next call begins."""

import gc

import pytest
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from slicewise import MicroBatch
from tests.capped import clips, deep, fit_capped
from tests.support import fit, out_of_memory


class Failures:
    """Watches the activations of the calls that fail. Its lists are behind closures, where no rollback reaches."""

    def __init__(self):
        failed, overlaps = [], []
        self.failed, self.overlaps = lambda: failed, lambda: overlaps

    def begin(self):
        self.overlaps().append(sum(not storage.expired() for storage in self.failed()))

    def fail(self, activation, how):
        self.failed().append(StorageWeakRef(activation.untyped_storage()))
        how()


def needs_all():
    raise ValueError("The labels do not match.")


@pytest.fixture
def failures():
    gc.disable()  # a collection would hide a reference cycle
    yield Failures()
    gc.enable()


@pytest.mark.parametrize(
    ("fails", "how", "route"),
    [
        (lambda rows: rows != 24, needs_all, "whole"),
        (lambda rows: rows % 2, needs_all, "slices"),
        (lambda rows: rows > 4, out_of_memory, "slices"),
    ],
    ids=["on any part", "on odd parts", "out of memory"],
)
def test_a_failed_step_leaves_no_activations(failures, fails, how, route):
    def step(m, batch):
        failures.begin()
        scores = m.body(batch[0])
        if fails(len(scores)) and any(isinstance(callback, MicroBatch) for callback in m.trainer.callbacks):
            failures.fail(scores, how)
        return F.cross_entropy(scores.mean(1), batch[1])

    fit_capped(deep(step=step), clips(24, 128), 0.47, route=route)
    assert failures.failed()
    assert not any(failures.overlaps())


def test_a_submodule_that_fails_on_parts_leaves_no_activations(failures):
    class Picky(nn.Module):
        def forward(self, x):
            failures.begin()
            x = x.tanh()
            if len(x) != 24:
                failures.fail(x, needs_all)
            return x

    got = fit(deep(Picky, depth=2)(), clips(24, 4), MicroBatch(6, recompute=True))
    assert got.routes[-1] == "recompute"
    assert failures.failed()
    assert not any(failures.overlaps())


def test_an_error_that_does_not_come_back_still_shows_where_it_was_raised():
    calls = iter([needs_all])

    def step(m, batch):
        next(calls, lambda: None)()
        return F.cross_entropy(m.body(batch[0]).mean(1), batch[1])

    with pytest.raises(ValueError, match="labels") as raised:
        fit(deep(step=step, depth=1)(), clips(24, 4), MicroBatch(memory="1GiB"))
    assert "in needs_all" in str(raised.value.__cause__)
