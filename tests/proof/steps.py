"""Runs a training step in slices and as stock Lightning, and compares all that comes of it."""

import copy
import random
from collections import deque
from collections.abc import Mapping

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import Metric, MetricCollection

from slicewise import MicroBatch
from tests.support import ROUNDING, Net, assert_route, distance, fit, points

SLICES, COUNTED, ONE_CALL = "slices", "counted slices", "recompute"


def each(m, x, y):
    return F.cross_entropy(m.body(x), y, reduction="none")


def mean(m, x, y):
    return F.cross_entropy(m.body(x), y)


def table(**by_route):
    """Parametrizes a test by `step` and `route`. Each group has steps by name, or is a list of named functions."""
    routes = {"slices": SLICES, "counted": COUNTED, "one_call": ONE_CALL}
    cases = []
    for key, steps in by_route.items():
        named = steps if isinstance(steps, dict) else {step.__name__: step for step in steps}
        cases += [pytest.param(step, routes[key], id=name) for name, step in named.items()]
    return pytest.mark.parametrize(("step", "route"), cases)


def with_column(make, *sizes):
    """Batches of points with a third part, which is `make(number of the batch, samples)`."""
    return [(x, y, make(at, len(x))) for at, (x, y) in enumerate(points(*sizes))]


def train(step, batches, *callbacks, middle=(), **attributes):
    """Train on `step(module, *batch)`, with copies of some layers and attributes."""
    middle, attributes = copy.deepcopy((middle, attributes))
    module = Net(lambda m, batch: step(m, *batch), *middle, **attributes)
    random.seed(0), np.random.seed(0)
    return fit(module, batches, *callbacks)


def like_stock(step, route, batches=None, size=5, rows=None, middle=(), options=None, **attributes):
    """Require stock's update, logs, outputs and state, by a route. By default one batch has equal slices."""
    batches = batches or points(13, 12)
    want = train(step, batches, middle=middle, **attributes)
    got = train(step, batches, MicroBatch(size, **(options or {})), middle=middle, **attributes)
    assert distance(got.moved, want.moved) < ROUNDING, str(got.reports[-1])
    assert_same(got.logs, want.logs, "logs")
    assert_same(got.outputs, want.outputs, "outputs")
    for name in attributes:
        assert_same(getattr(got.module, name), getattr(want.module, name), name)
    if route is not None:
        assert_route(got, route, rows)
    return got


def assert_same(got, want, name):
    """Lightning and torchmetrics keep numbers in float32."""
    assert type(got) is type(want), name
    if isinstance(want, Metric | MetricCollection):
        for ours, theirs in zip(got.modules(), want.modules(), strict=True):
            if isinstance(theirs, Metric):
                assert ours.update_count == theirs.update_count, name
        if any(isinstance(part, Metric) and part.update_called for part in want.modules()):
            assert_same(got.compute(), want.compute(), name)
    elif isinstance(want, nn.Module):
        assert_same(got.state_dict(), want.state_dict(), name)
    elif isinstance(want, Mapping):
        assert got.keys() == want.keys(), name
        for key in want:
            assert_same(got[key], want[key], f"{name}[{key!r}]")
    elif isinstance(want, list | tuple | deque):
        assert len(got) == len(want), name
        for at, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{name}[{at}]")
    elif isinstance(want, torch.Tensor | np.ndarray | float):
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-7, equal_nan=True, msg=lambda why: f"{name}: {why}")
    elif isinstance(want, int | str | set | None):
        assert got == want, name


def reason(run, batch=0):
    """Why a batch did not run in slices."""
    return [one for one in run.reports[batch].rejected if one.route == SLICES][-1]
