"""Steps that copy a submodule or replace its `forward`, while slicewise has its own patches on it."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slicewise import ChunkedCrossEntropy, GhostBatchNorm, MicroBatch, SlicingError
from tests.support import ROUNDING, Net, distance, fit, points

CALLBACKS = {
    "slices": lambda: [MicroBatch(4)],
    "recompute": lambda: [MicroBatch(4, recompute=True)],
    "checkpoints": lambda: [MicroBatch(checkpoint_activations=["body.3"])],
    "logits": lambda: [ChunkedCrossEntropy(head="body.4")],
}


def block():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(12, 12), nn.Tanh())


def cloned(module):
    """A shallow copy whose weights are computed from the original's, as in meta-learning."""
    clone = copy.copy(module)
    clone._parameters = {name: weight * 0.5 for name, weight in module._parameters.items()}
    clone._modules = {name: cloned(child) for name, child in module._modules.items()}
    return clone


def halved(module):
    for weight in module.requires_grad_(False).parameters():
        weight.mul_(0.5)
    return module


def with_teacher(make):
    def step(m, batch):
        scores = m.body(batch[0])
        return F.cross_entropy(scores, batch[1]) + F.mse_loss(scores, make(m.body)(batch[0]) * 1)

    return step


COPIES = {
    "shallow": cloned,
    "deep": lambda body: halved(copy.deepcopy(body)),
    "deep, by its forward": lambda body: halved(copy.deepcopy(body)).forward,
    "pickled": lambda body: halved(pickle.loads(pickle.dumps(body))),
}


@pytest.mark.parametrize("remedy", CALLBACKS)
@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_uses_its_own_weights(kind, remedy):
    step, batches = with_teacher(COPIES[kind]), points(12, 12)
    got, want = fit(Net(step, block()), batches, *CALLBACKS[remedy]()), fit(Net(step, block()), batches)
    assert distance(got.moved, want.moved) < ROUNDING
    report = got.reports[-1]
    route = "recompute" if (kind, remedy) == ("pickled", "slices") else remedy  # it edits memory of unknown origin
    assert report.route == route or report.checkpointed or report.deferred


def test_a_shallow_copy_of_ghost_batch_norm_uses_its_own_weights():
    step, batches = with_teacher(cloned), points(12, 12)
    got, want = (fit(Net(step, nn.BatchNorm1d(12)), batches, *ghost) for ghost in ([GhostBatchNorm(12)], []))
    assert distance(got.moved, want.moved) < ROUNDING


def test_a_direct_call_of_a_shallow_copys_forward_is_refused():
    def step(m, batch):
        learner = cloned(m.body)
        return F.cross_entropy(learner.forward(batch[0]), batch[1])

    with pytest.raises(SlicingError, match=r"Call the module itself: `learner\(...\)`"):
        fit(Net(step), points(12), MicroBatch(4, recompute=True))


@pytest.mark.parametrize("remedy", ["slices", "recompute", "checkpoints"])
@pytest.mark.parametrize("name", ["body.3", "body.3.1"])
def test_a_forward_that_the_step_replaces_for_a_while_counts(name, remedy):
    def step(m, batch):
        layer = m.get_submodule(name)
        forward = layer.forward
        layer.forward = lambda x: 2 * forward(x)
        doubled = m.body(batch[0])
        layer.forward = forward
        return F.cross_entropy(doubled + m.body(batch[0]), batch[1])

    batches = points(12, 12)
    got, want = fit(Net(step, block()), batches, *CALLBACKS[remedy]()), fit(Net(step, block()), batches)
    assert distance(got.moved, want.moved) < ROUNDING
    assert got.routes == ["whole" if remedy == "checkpoints" else remedy] * 2
