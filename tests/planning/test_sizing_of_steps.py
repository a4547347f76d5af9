"""The cap is kept for steps that cannot run on any few samples, and for work that changes."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slicewise import MicroBatch, SlicingError
from tests.capped import Peak, clips, deep, fit_capped, pooled
from tests.support import Net, distance, fit, fit_both, points

SLICES_ONLY = {"checkpoint_activations": False}


def grouped(m, batch):
    """Scores each sample against the others of its group of four."""
    reward = batch[1].double().view(-1, 4)
    return (m.body(batch[0]).mean((1, 2)) * (reward - reward.mean(1, keepdim=True)).flatten()).mean()


def test_a_step_that_needs_all_samples_is_recomputed_within_the_cap():
    def step(m, batch):
        return pooled(m, (batch[0], batch[1].view(24)))

    got, _ = fit_capped(deep(step=step), clips(24, 128), 0.3, route="recompute", **SLICES_ONLY)
    assert "step error" in {rejection.cause for rejection in got.reports[0].rejected}


@pytest.mark.parametrize("arguments", [{"multiple_of": 4}, {}], ids=["given", "measured"])
def test_slices_hold_whole_groups(arguments):
    got, _ = fit_capped(deep(step=grouped), clips(24, 128), 0.45, route="slices", **arguments)
    assert all(size % 4 == 0 for size in got.reports[-1].sizes)


def test_multiple_of_rounds_a_size_down():
    got, _ = fit_both(deep(step=grouped, depth=1), clips(24, 4), MicroBatch(10, multiple_of=4), route="slices")
    assert got.reports[-1].sizes == (8, 8, 8)


def test_a_step_that_needs_all_samples_runs_whole_if_it_fits():
    def step(m, batch):
        return pooled(m, (batch[0].view(24, -1, 4), batch[1].view(24)))

    fit_both(deep(step=step, depth=1), clips(24, 5), MicroBatch(memory="1GiB"), route="whole")


def test_the_tiles_of_one_sample_are_sliced():
    def step(m, batch):
        return F.cross_entropy(m.body(batch[0][0].view(32, -1, 4)).mean((0, 1))[None], batch[1])

    got, _ = fit_capped(deep(step=step), clips(1, 4096), 0.3, route="recompute", rows=16, **SLICES_ONLY)
    assert got.reports[-1].submodules == ("body",)


def test_a_large_shared_tensor_is_named_as_the_reason_for_one_call(said):
    def step(m, batch):
        return pooled(m, batch) + m.body(batch[2].view(48, -1, 4)).pow(2).mean()

    batches = [(x, y, x.flatten().repeat(12)[None]) for x, y in clips(4, 128)]
    fit_capped(deep(step=step), batches, 0.3, route="recompute", rows=24, batch_dim={"2": None}, **SLICES_ONLY)
    assert "because one sample does not fit beside `2`, which all samples share" in said[0]


def test_a_second_set_of_samples_is_sliced_too():
    def step(m, batch):
        return pooled(m, batch) + m.body(batch[2]).pow(2).mean()

    data = [(x[:4], y[:4], x[4:]) for x, y in clips(26, 128)]
    fit_capped(deep(step=step), data, 0.3, route="recompute", rows=11, **SLICES_ONLY)


def test_a_step_that_cannot_be_measured_says_so():
    def step(m, batch):
        if torch.utils._python_dispatch._get_current_dispatch_mode() is not None:
            raise NotImplementedError("not under a dispatch mode")
        return pooled(m, batch)

    with pytest.warns(UserWarning, match="cannot be measured.*not under a dispatch mode"):
        fit_both(deep(step=step, depth=1), clips(4, 8), MicroBatch(memory="1GiB"), route="whole")


def test_unfreezing_is_measured_at_once():
    class Unfreeze(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            module.body[:-1].requires_grad_(batch_idx >= 6)

    run = fit(deep()(), clips(32, 128, 7), MicroBatch(memory="12MiB"), Unfreeze(), peak := Peak(), accelerator="cpu")
    assert run.routes[-2:] == ["whole", "slices"]
    assert peak.bytes <= 12 * 2**20


def test_other_growth_is_noticed_and_corrected():
    def step(m, batch):
        return pooled(m, (batch[0].repeat(1, 4 if m.global_step >= 3 else 1, 1), batch[1]))

    got = fit(deep(step=step)(), clips(16, 64, 4), MicroBatch(memory="8MiB"), peak := Peak(), accelerator="cpu")
    assert got.routes == ["whole"] * 3 + ["slices"]
    assert peak.bytes <= 8 * 2**20
    got = fit(deep(step=step)(), clips(32, 64, 4), MicroBatch(memory="8MiB"), peak := Peak(), accelerator="cpu")
    assert got.sizes[-1] < got.sizes[0] < 32
    assert peak.bytes <= 8 * 2**20


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_heavy_weights_leave_room_for_slices(monkeypatch, cuda_graphs):
    monkeypatch.setattr("slicewise.memory.cuda_graphs.in_use", lambda: cuda_graphs)  # then gradients are copied

    def build():
        torch.manual_seed(0)
        heavy = nn.Sequential(nn.Linear(6, 256), *(nn.Linear(256, 256) for _ in range(8)), nn.Linear(256, 6))
        return deep(step=lambda m, b: F.cross_entropy(m.heavy(m.body(b[0]).mean(1)), b[1]), heavy=heavy)()

    fit_both(build, clips(32, 32), MicroBatch(memory="15MiB"), route="slices", accelerator="cpu")


def test_logits_that_slices_have_room_for_are_not_deferred():
    def step(m, batch):
        scores = m.head(m.embed(batch[0])).log_softmax(-1).gather(-1, batch[0][..., None])
        return scores.mean((1, 2)).view(-1, 4).std(1).mean()

    def build():
        torch.manual_seed(0)
        return Net(step, embed=nn.Embedding(2000, 8), head=nn.Linear(8, 2000))

    got, _ = fit_capped(build, [(torch.randint(2000, (32, 32)),)] * 2, 0.19, route=None)
    assert (got.reports[-1].sizes, got.reports[-1].deferred) == ((4,) * 8, ())


# Measuring convolves single samples. glibc may keep each of those workspaces, which is warned of.
@pytest.mark.filterwarnings("ignore:slicewise. A batch took")
def test_pairs_run_where_a_single_sample_has_too_large_a_workspace():
    def build():  # alone, a small volume is unfolded into 27 copies of itself
        layers = [layer for _ in range(4) for layer in (nn.Conv3d(12, 12, 3, padding=1), nn.Tanh())]
        shapes = nn.Unflatten(1, (12, 1, 1, 1)), nn.Upsample(16), *layers, nn.AdaptiveAvgPool3d(1), nn.Flatten()
        return Net(None, *shapes, dtype=torch.float32)

    torch.manual_seed(0)
    want = fit(copy.deepcopy(module := build()), batches := points(8, dtype=torch.float32), accelerator="cpu")
    got = fit(module, batches, MicroBatch(memory="5MiB"), route="slices", accelerator="cpu")
    assert min(got.reports[-1].sizes) >= 2
    assert distance(got.moved, want.moved) < 1e-4


def physics(m, batch):
    """Derivatives at many points, and values at a few."""
    inside, edge, values = batch[0].clone().requires_grad_(), *batch[1:]
    (slope,) = torch.autograd.grad(m.body(inside).sum(), inside, create_graph=True)
    (bend,) = torch.autograd.grad(slope[..., 0].sum(), inside, create_graph=True)
    return (slope - bend).square().mean() + F.mse_loss(m.body(edge), values)


def field():
    torch.manual_seed(0)
    return Net(physics, nn.Linear(12, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 12))


FIELD = [tuple(torch.linspace(0, 1, n * k).double().view(n, k) for n, k in ((512, 4), (16, 4), (16, 6)))] * 2


def test_higher_derivatives_are_sliced_by_their_own_rows():
    got, _ = fit_capped(field, FIELD, 0.3, route="recompute")
    assert got.reports[-1].submodules == ("body",)


def test_a_refusal_names_a_large_tensor_that_is_not_cut():
    with pytest.raises(SlicingError, match="`0` has another length"):
        fit(field(), FIELD, MicroBatch(memory="1MiB", recompute=False))
