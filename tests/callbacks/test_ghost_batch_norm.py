"""With ghost groups, the result depends on their size alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from slicewise import GhostBatchNorm, MicroBatch, SlicingError
from slicewise.step.step import Step
from tests.support import ROUNDING, Gate, Net, assert_route, classify, distance, fit, fit_both, points, sequences

DATA = points(19, 16, 21, 3)


def by_groups(m, x):
    return torch.cat([m.body(group) for group in x.tensor_split(list(range(4, len(x) - 3, 4)))])


class Manual(Net):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.step(self, batch))
        self.optimizers().step()


LOSSES = {
    "slices": lambda run, x, y: F.cross_entropy(run(x), y),
    "recompute": lambda run, x, y: run(x).softmax(0).pow(2).sum(),
    "function of a sum": lambda run, x, y: run(x).pow(2).mean().sqrt(),
    "called twice": lambda run, x, y: F.cross_entropy(run(x) + run(-x), y),
    "checkpoint": lambda run, x, y: F.cross_entropy(checkpoint(run, x, use_reentrant=False), y),
}


@pytest.mark.parametrize("name", [*LOSSES, "manual"])
@pytest.mark.parametrize(("size", "most"), [(None, None), (1, None), (9, None), ("auto", 8)])
def test_every_route_gives_the_weights_of_groups_run_by_hand(name, size, most):
    def build(run, gate=None):
        kind, loss = (Manual, LOSSES["slices"]) if name == "manual" else (Net, LOSSES[name])
        layers = nn.BatchNorm1d(12), nn.Tanh(), gate or Gate()
        return kind(lambda m, b: loss(lambda x: run(m, x), *b), *layers, automatic_optimization=kind is Net)

    callbacks = [GhostBatchNorm(4)] + ([MicroBatch(size)] if size else [])
    gate = Gate(most, "forward" if name == "checkpoint" else "backward")
    got = fit(build(lambda m, x: m.body(x), gate), DATA, *callbacks)
    assert distance(got.moved, fit(build(by_groups), DATA).moved) < ROUNDING
    route = "whole" if size is None else "recompute" if name in ("recompute", "manual") else "slices"
    assert_route(got, [route] * 3 + ["whole"], rows={1: 7, 9: 9, "auto": 8}.get(size))  # the last group takes the rest
    assert got.module.body[3].num_batches_tracked == len(DATA) * (2 if name in ("called twice", "checkpoint") else 1)


@pytest.mark.parametrize("count", [19, 22, 27])
def test_slices_with_one_group_and_with_several_are_not_taken_for_a_branch(count, said):
    fit(Net(classify, nn.BatchNorm1d(12)), points(count), GhostBatchNorm(4), MicroBatch(11, recompute=True))
    assert any("`body` " in message for message in said), said


@pytest.mark.parametrize(
    "step",
    [
        lambda m, b: F.cross_entropy(m.body(b[0].flatten(0, 1)), b[1].flatten()),
        lambda m, b: m.body(torch.cat([b[0][:, 0], b[0][:, 1]])).pow(2).mean(),
    ],
    ids=["several rows a sample", "views in one call"],
)
def test_slicing_changes_nothing_however_samples_become_rows(step):
    alone, sliced = (
        fit(Net(step, nn.BatchNorm1d(12)), sequences(), GhostBatchNorm(4), *c) for c in ([], [MicroBatch(size=5)])
    )
    torch.testing.assert_close(sliced.module.state_dict(), alone.module.state_dict())
    assert sliced.calls[-1][-1][0] < alone.calls[-1][-1][0]


@pytest.mark.parametrize("recompute", ["auto", True])
def test_without_ghost_groups_batch_norm_sees_the_whole_batch(recompute):
    def build():
        return Net(classify, nn.BatchNorm1d(12))

    got, want = fit_both(build, points(7), MicroBatch(size=1, recompute=recompute), route="recompute")
    torch.testing.assert_close(*(dict(run.module.named_buffers()) for run in (got, want)))


def test_frozen_batch_norm_is_sliced_without_groups():
    got, want = (
        fit(Net(classify, nn.BatchNorm1d(12).eval()), DATA, *c) for c in ([MicroBatch(size=1), GhostBatchNorm(4)], [])
    )
    assert distance(got.moved, want.moved) < ROUNDING
    assert got.sizes == [1] * 4
    assert_route(got, "slices")


def test_a_group_that_does_not_fit_is_named():
    with pytest.raises(SlicingError, match=r"ghost group.*GhostBatchNorm\(size"):
        fit(Net(classify, nn.BatchNorm1d(12), gate=Gate(3)), DATA, GhostBatchNorm(4), MicroBatch())


def test_sync_batch_norm_is_refused():
    with pytest.raises(SlicingError, match="SyncBatchNorm"):
        fit(Net(classify, nn.SyncBatchNorm(12)), DATA, GhostBatchNorm(4))


def test_sync_batch_norm_sees_the_whole_batch_when_slices_are_asked_for():
    def build():
        torch.manual_seed(1)
        return Net(classify, nn.Sequential(nn.Linear(12, 12), nn.Tanh()), nn.SyncBatchNorm(12))

    got = fit(build(), DATA[:2], MicroBatch(size=4))
    assert distance(got.moved, fit(build(), DATA[:2]).moved) < ROUNDING
    assert (got.routes, got.reports[0].submodules) == (["recompute"] * 2, ("body.1", "body.3"))


def test_ghost_groups_alone_save_no_state(monkeypatch):
    def normed(step=None):
        return Net(step, nn.BatchNorm1d(12))

    monkeypatch.setattr(Step, "snapshot", lambda *_, **__: pytest.fail("no batch can be run again"))
    want = fit(normed(lambda m, batch: F.cross_entropy(by_groups(m, batch[0]), batch[1])), DATA)
    assert distance(fit(normed(), DATA, GhostBatchNorm(4), route="whole").moved, want.moved) < ROUNDING
