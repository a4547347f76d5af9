"""Submodules that run slice by slice inside one call of a step, against plain torch in float64."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from slicewise.errors import SlicingError
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.memory.meter import Meter
from slicewise.rejection import Restart
from slicewise.replay.slicing import Slicing
from slicewise.replay.submodules import Submodules
from tests.support import Gate, distance, in_trial, out_of_memory, saves_nothing


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def block(*middle, width=8):
    return nn.Sequential(Gate(), nn.Linear(4, width), nn.Tanh(), *middle, nn.Linear(width, 4))


def rows(count, *shape):
    return torch.randn(count, *shape, 4, generator=torch.Generator().manual_seed(count), dtype=torch.float64)


def coupled(out):
    out = out.flatten(1)
    return (out @ out.flip(1).T).logsumexp(1).mean()


def gradient(model):
    found = torch.cat([p.grad.flatten().double() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return found


class Pair:
    """A model whose submodules are sliced, and its plain copy."""

    def __init__(self, ghost=None, names=None, dtype=torch.float64, independent=(), **makers):
        def build():
            torch.manual_seed(0)
            return nn.ModuleDict({name: make() for name, make in makers.items()}).to(dtype)

        self.model, self.stock = build(), build()
        self.norms = BatchNorms(self.model, ghost)
        vouched = [self.model.get_submodule(name) for name in independent]
        self.submodules = Submodules(self.model, names, self.norms, (), vouched)

    def sliced(self, step, samples, size, **options):
        slicing = Slicing(samples, size, torch.device("cpu"), [], **options)
        with self.norms.whole(samples), self.submodules.sliced(slicing):
            step(self.model).backward()
        return slicing

    def exact(self, step, samples, size, **options):
        """Require stock's gradient and buffers, from the same state of the generators."""
        with torch.random.fork_rng():
            slicing = self.sliced(step, samples, size, **options)
        step(self.stock).backward()
        assert distance(gradient(self.model), gradient(self.stock)) < 1e-10
        torch.testing.assert_close(list(self.model.buffers()), list(self.stock.buffers()), rtol=1e-12, atol=1e-12)
        return slicing


def body(m):
    return coupled(m.body(rows(12)))


@pytest.mark.parametrize(
    ("samples", "size", "count", "expected"),
    [
        (1, 0.25, 20, [5] * 4),  # the tiles of one slide
        (1, 0.001, 5, [1] * 5),
        (4, 1.5, 24, [8] * 3),  # completions of a few prompts
        (6, 3, 12, [3] * 4),  # two views
        (24, 12, 6, [3] * 2),  # fewer rows than samples
    ],
)
def test_each_call_is_cut_by_its_own_rows(samples, size, count, expected):
    pair = Pair(body=block)
    slicing = pair.exact(lambda m: coupled(m.body(rows(count))), samples, size)
    assert slicing.rows == {"body": expected}
    assert pair.model.body[0].seen()[-len(expected) :] == expected


def test_the_tiles_of_one_sample_are_found_on_the_second_axis():
    slicing = Pair(body=block).exact(lambda m: coupled(m.body(rows(1, 12, 2))[0, :, 0]), 1, 0.25)
    assert slicing.rows == {"body": [3] * 4}


@pytest.mark.parametrize("shape", [(1, 12), (1, 1, 12)])
def test_the_positions_of_one_sequence_are_sliced_where_nothing_mixes_them(shape):
    pair = Pair(body=lambda: nn.Sequential(block(), Apply(lambda x: x.cumsum(-2)), block()))
    slicing = pair.exact(lambda m: coupled(m.body(rows(*shape)).view(12, 4)), 1, 0.25)
    assert slicing.rows == {"body.0": [3] * 4, "body.2": [3] * 4}


def tokens_mixed(*middle):
    return nn.Sequential(block(*middle), Apply(lambda x: x.cumsum(1)), block())


def test_below_one_sample_a_layer_that_mixes_nothing_is_sliced_by_tokens():
    slicing = Pair(body=block).exact(lambda m: coupled(m.body(rows(3, 24))), 3, 0.5)
    assert slicing.rows == {"body": [4] * 6}


def test_points_that_follow_their_channels_are_sliced():
    pair = Pair(body=lambda: nn.Sequential(nn.Conv1d(4, 8, 1), nn.BatchNorm1d(8), nn.Conv1d(8, 4, 1)))
    slicing = pair.exact(lambda m: coupled(m.body(rows(1, 12).mT)[0]), 1, 0.25, norm_passes=True)
    assert slicing.rows == {"body": [3] * 4}


def test_below_one_sample_each_runs_alone_with_its_tokens_in_slices():
    slicing = Pair(body=tokens_mixed).exact(lambda m: coupled(m.body(rows(3, 12))), 3, 0.25)
    assert slicing.rows["body"] == [1] * 3
    assert set(slicing.rows["body.0"]) == set(slicing.rows["body.2"]) == {3}


def test_a_layer_that_is_sliced_by_tokens_cannot_hide_that_it_mixes_samples():
    pair = Pair(body=partial(tokens_mixed, Apply(lambda x: x * x.sum(0))))
    slicing = pair.exact(lambda m: coupled(m.body(rows(3, 12))), 3, 0.25)
    assert "body" not in slicing.rows
    assert slicing.rows["body.0"][-12:] == [1] * 12


def test_the_slices_inside_a_slice_replay_their_dropout():
    pair = Pair(body=partial(tokens_mixed, nn.Dropout(0.5)))
    weight, losses = pair.model.body[0][1].weight, []

    def step(m):
        torch.manual_seed(0)
        losses.append(coupled(m.body(rows(3, 12))))
        return losses[-1]

    assert "body.0" in pair.sliced(step, 3, 0.25).rows
    slope = weight.grad[0, 0].item()
    weight.data[0, 0] += 1e-7
    assert "body" in pair.sliced(step, 3, 0.25).rows
    assert (losses[1] - losses[0]).item() / 1e-7 == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize("long", [lambda x: x.sin(), lambda x: 3 * x, lambda x: 2 * x], ids=["call", "number", "none"])
def test_a_branch_on_the_number_of_tokens_is_found_where_no_probe_of_them_all_fits(long):
    def by_length(x):
        if x.shape[1] > 20 and saves_nothing() and type(x) is torch.Tensor:
            out_of_memory()
        return (long(x) if x.shape[1] > 20 else 2 * x).view(1, x.shape[1], -1)

    pair = Pair(body=partial(block, Apply(by_length)))
    slicing = pair.exact(lambda m: coupled(m.body(rows(1, 24))[0]), 1, 0.25)
    assert ("body" in slicing.rows) == (long(torch.ones(())) == 2)


def test_a_short_list_of_images_is_not_cut_along_their_channels():
    class Detector(nn.Sequential):
        def forward(self, images):
            return super().forward(torch.stack(images))

    pair = Pair(model=lambda: Detector(block()))
    assert pair.exact(lambda m: coupled(m.model(list(rows(6, 3)))), 6, 2).rows == {"model.0": [2] * 3}
    assert max(pair.model.model[0][0].seen()) < 6


def test_a_bare_linear_layer_is_sliced_only_if_it_is_named():
    def step(m):
        return coupled(m.head(m.body(rows(8))))

    makers = {"body": block, "head": partial(nn.Linear, 4, 4)}
    assert list(Pair(**makers).exact(step, 8, 4).rows) == ["body"]
    assert list(Pair(names=["head"], **makers).exact(step, 8, 4).rows) == ["head"]


class Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, side):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, slope):
        return slope, slope.new_ones(())


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, slope):
        return 2 * slope


def balanced(x):
    return Inject.apply(x, 1e-6 * x.softmax(-1).square().mean())


def clipped(x):
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(lambda slope: slope * (1 + 1e-7 * slope.norm()))
    return x


@pytest.mark.parametrize(("function", "objection"), [(balanced, "backward pass"), (clipped, "hook")])
@pytest.mark.parametrize("late", [False, True])
def test_a_submodule_that_acts_on_its_gradient_runs_whole(function, objection, late):
    def step(m):
        return coupled(m.body(rows(12)))

    on = [not late]
    pair = Pair(body=lambda: block(Apply(lambda x: function(x) if on[0] else x)))
    if late:
        assert "body" in pair.exact(step, 12, 3).rows
    on[0] = True
    assert objection in pair.exact(step, 12, 3).objections["body"].detail


def test_hooks_that_a_submodule_sets_up_in_its_first_call_are_registered_once():
    class Lazy(nn.Sequential):
        ready = False

        def forward(self, x):
            if not self.ready:
                self.ready = self[0][1].register_forward_hook(lambda layer, args, out: 2 * out) is not None
            return super().forward(x)

    def step(m):
        return coupled(m.body(rows(8)))

    pair = Pair(body=lambda: Lazy(block()))
    for _ in range(2):
        assert pair.exact(step, 8, 4).rows == {"body": [4, 4]}
    assert len(pair.model.body[0][1]._forward_hooks) == 1


def test_an_ordinary_autograd_function_is_sliced_and_probed_once():
    pair = Pair(body=lambda: block(Apply(lambda x: Double.apply(x))))
    assert pair.exact(body, 12, 3).rows == {"body": [3] * 4}
    seen = len(pair.model.body[0].seen())
    pair.exact(body, 12, 3)
    assert pair.model.body[0].seen()[seen:] == [3] * 8


def transposed(x):
    return x.view(-1, 2, 2).transpose(1, 2).reshape(-1, 4)


def swapped(x):
    return torch.cat(x.chunk(2, 1)[::-1], 1)


class Rare(nn.Module):
    def __init__(self, branch, norm):
        super().__init__()
        self.branch, self.body = branch, block(*[nn.BatchNorm1d(8).eval()] * norm)

    def forward(self, x):
        out = transposed(self.body(x))
        return self.branch(out) if (x > 50).any() else out


@pytest.mark.parametrize(("branch", "norm"), [(transposed, False), (swapped, True)])
@pytest.mark.parametrize("row", [9, 21])
def test_a_rare_branch_of_views_is_taken_by_all_slices(branch, norm, row):
    pair, x = Pair(rare=partial(Rare, branch, norm)), rows(23)
    assert "rare" in pair.exact(lambda m: coupled(m.rare(x)), 23, 4).rows
    x[row, 0] = 60
    assert list(pair.exact(lambda m: coupled(m.rare(x)), 23, 4).rows) == ["rare"]


def test_a_packed_sequence_is_sliced():
    class Packed(nn.GRU):
        def forward(self, x, lengths):
            return super().forward(nn.utils.rnn.pack_padded_sequence(x, lengths, True))[1][0]

    def step(m):
        return coupled(m.rnn(rows(8, 9), torch.tensor([9, 8, 7, 6, 6, 5, 4, 3])))

    assert Pair(rnn=partial(Packed, 4, 4)).exact(step, 8, 2).rows == {"rnn": [2] * 4}


def test_a_layer_that_the_user_vouches_for_lets_the_submodule_around_it_be_sliced():
    def make():
        return block(Apply(lambda x: x * torch.from_numpy(x.detach().numpy()).cos()))

    assert "numpy" in Pair(body=make).exact(body, 12, 4).objections["body"].detail
    assert Pair(independent=["body.3"], body=make).exact(body, 12, 4).rows == {"body": [4] * 3}


def on_a_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


class Forces(nn.Module):
    """Takes its slope as a GPU does: on another thread, unless autograd is told to use one."""

    def __init__(self):
        super().__init__()
        self.energy = block()

    def forward(self, x):
        x = x.clone().requires_grad_()
        slope = partial(torch.autograd.grad, self.energy(x).sum(), x, create_graph=True)
        return (on_a_thread(slope) if torch.autograd.is_multithreading_enabled() else slope())[0]


def test_a_submodule_that_differentiates_gets_its_gradient():
    assert Pair(net=Forces).exact(lambda m: coupled(m.net(rows(8))), 8, 4).rows == {"net": [4, 4]}


@pytest.mark.parametrize("after", [torch.sin, nn.Identity()])
def test_a_submodule_that_computes_on_another_thread_runs_whole(after):
    pair = Pair(body=lambda: nn.Sequential(block(), Apply(lambda x: after(on_a_thread(x.cos)))))
    assert list(pair.exact(lambda m: coupled(m.body(rows(8))), 8, 4).rows) == ["body.0"]


def test_a_tensor_that_the_step_computed_and_left_on_a_submodule():
    class Conditioned(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.context

    def step(m):
        m.layer.context = m.body(rows(2)).sum(0).exp()
        return coupled(m.layer(rows(8)))

    assert Pair(body=block, layer=partial(Conditioned, 4, 4)).exact(step, 8, 4).rows["layer"] == [4, 4]


def test_a_weight_that_was_cached_before_the_call():
    def step(m):
        with nn.utils.parametrize.cached():
            return m.body[3].weight.sum() + coupled(m.body(rows(8)))

    pair = Pair(body=lambda: block(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))))
    assert "parametrize.cached" in pair.exact(step, 8, 4).objections["body"].detail


def normed(width=8, kind=nn.BatchNorm1d):
    return nn.Sequential(block(width=width), kind(4))


@pytest.mark.parametrize(("ghost", "kind"), [(None, nn.BatchNorm1d), (None, nn.SyncBatchNorm), (2, nn.SyncBatchNorm)])
def test_batch_norm_without_groups_sees_all_rows(ghost, kind):
    assert list(Pair(ghost, body=partial(normed, kind=kind)).exact(body, 12, 4).rows) == ["body.0"]
    with pytest.raises(SlicingError, match=r"(batch norm|SyncBatchNorm) \(`body.1`\)"):
        Pair(ghost, names=["body"], body=partial(normed, kind=kind)).sliced(body, 12, 4)


class Switching(nn.Sequential):
    def forward(self, x):
        out = self[1].train()(self[0](x))
        self[1].eval()
        return out


def unsliced(pair, step, samples):
    """The gradient and the buffers of the plain copy, in the same ghost groups."""
    with BatchNorms(pair.stock, pair.norms.ghost).whole(samples):
        step(pair.stock).backward()
    return gradient(pair.stock), list(pair.stock.buffers())


@pytest.mark.parametrize("ghost", [None, 4])
def test_batch_norm_that_a_submodule_switches_on_sees_all_rows(ghost):
    pair = Pair(ghost, body=lambda: Switching(block(), nn.BatchNorm1d(4).eval()))
    assert list(pair.sliced(body, 12, 3).rows) == ["body.0"]
    torch.testing.assert_close((gradient(pair.model), list(pair.model.buffers())), unsliced(pair, body, 12))


def test_ghost_groups_are_those_of_the_whole_call_whose_rows_are_no_multiple_of_the_samples():
    def step(m):
        return coupled(m.body(rows(18, 2)).view(18, -1))

    pair = Pair(2, body=lambda: nn.Sequential(block(), nn.Flatten(0, 1), nn.BatchNorm1d(4)))
    assert list(pair.sliced(step, 12, 4).rows) == ["body.0"]
    torch.testing.assert_close((gradient(pair.model), list(pair.model.buffers())), unsliced(pair, step, 12))


@pytest.mark.parametrize("reentrant", [False, True])
def test_batch_norm_in_a_checkpoint_of_the_submodule_moves_twice_as_in_stock(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    def step(m):
        return coupled(m.body(rows(12)))

    pair = Pair(2, body=lambda: Checkpointed(block(), nn.BatchNorm1d(4)))
    assert pair.sliced(step, 12, 4).rows == {"body": [4] * 3}
    torch.testing.assert_close((gradient(pair.model), list(pair.model.buffers())), unsliced(pair, step, 12))
    assert pair.model.body[1].num_batches_tracked == 2


def spectral():
    return nn.Sequential(block(), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))


@pytest.mark.parametrize("make", [normed, spectral])
@pytest.mark.parametrize("reentrant", [False, True])
def test_state_in_a_checkpoint_of_the_step_changes_twice_as_in_stock(make, reentrant):
    def step(m):
        return coupled(checkpoint(m.body, rows(12).requires_grad_(), use_reentrant=reentrant))

    pair = Pair(2, body=make)
    assert list(pair.sliced(step, 12, 4).rows) == ["body" if reentrant else "body.0"]
    got = gradient(pair.model), list(pair.model.buffers())
    torch.testing.assert_close(got, unsliced(pair, step, 12), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_submodule_that_checkpoints_its_own_submodules(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    assert Pair(body=lambda: Checkpointed(block(), block())).exact(body, 12, 4).rows == {"body": [4] * 3}


def test_a_selective_checkpoint_of_the_step_gets_back_what_it_has_kept():
    def step(m):
        keeps = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return coupled(checkpoint(lambda x: m.body(x).sin(), rows(12), use_reentrant=False, context_fn=keeps))

    assert "selective" in Pair(body=block).exact(step, 12, 4).objections["body"].detail


def test_a_checkpointed_call_is_made_again_if_a_later_one_has_to_run_whole():
    def step(m):
        first, second = (checkpoint(lambda x: m.rare(x).sin(), x, use_reentrant=False) for x in (rows(12), rare))
        return coupled(first + second)

    pair, rare = Pair(rare=partial(Rare, lambda out: out - out.mean(0), False)), rows(12)
    rare[9, 0] = 60
    with pytest.raises(Restart):
        pair.sliced(step, 12, 4)
    assert list(pair.exact(step, 12, 4).rows) == ["rare.body"]


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("learns", [False, True])
def test_a_submodule_under_autocast_is_sliced(own, learns):
    def step(m):
        with torch.autocast("cpu", torch.bfloat16, enabled=not own), torch.set_grad_enabled(learns):
            out = m.body(rows(12).float()).float()
        return coupled(m.scale(out))

    pair = Pair(dtype=torch.float32, body=lambda: OwnAutocast(block()) if own else block(), scale=nn.PReLU)
    assert pair.sliced(step, 12, 4).rows == {"body": [4] * 3}
    step(pair.stock).backward()
    assert distance(gradient(pair.model), gradient(pair.stock)) < 0.02


class Scored(nn.Module):
    """Runs out of memory on more than one row, unless it is called on all six for training."""

    def __init__(self, finish):
        super().__init__()
        self.body, self.finish = block(), finish

    def forward(self, x):
        if len(x) > 1 and in_trial():
            out_of_memory()
        return self.finish(self.body(x))


@pytest.mark.parametrize(
    ("finish", "objection"),
    [
        (lambda out: {"loss": out.square().mean()}, "sum over the samples"),
        (lambda out: {"loss": out.view(3, 2, 4).prod(1)}, "fails on a part"),
    ],
)
def test_without_memory_for_a_probe_the_slices_themselves_show_what_cannot_be_sliced(finish, objection):
    pair = Pair(model=partial(Scored, finish))
    slicing = pair.exact(lambda m: m.model(rows(6))["loss"].sum(), 6, 1)
    assert objection in slicing.objections["model"].detail
    assert list(slicing.rows) == ["model.body"]


def test_the_hook_of_a_submodule_that_returns_a_loss_sees_no_slice():
    class Counted(nn.Sequential):
        def forward(self, x):
            out = super().forward(x)
            out.register_hook(lambda gradient: seen.append(len(gradient)))
            return {"loss": out.square().mean(), "scores": out}

    seen, pair = [], Pair(model=lambda: Counted(block()))
    slicing = pair.exact(lambda m: m.model(rows(12))["loss"], 12, 6)
    assert "sum over the samples" in slicing.objections["model"].detail
    assert set(seen) == {12}


def test_a_submodule_that_fails_on_a_slice_of_a_later_batch_runs_whole():
    class Unpadded(nn.Sequential):
        def forward(self, x, lengths):  # as in pytorch-forecasting, the longest row is taken to have no padding
            return super().forward(x)[:, : lengths.max()] + x

    def step(m):
        return coupled(m.model(rows(40, 3), lengths))

    lengths = torch.full((40,), 3)
    pair = Pair(model=lambda: Unpadded(block()))
    assert list(pair.exact(step, 40, 4).rows) == ["model"]
    lengths[8:12] = 2
    slicing = pair.exact(step, 40, 4)
    assert list(slicing.rows) == ["model.0"]
    assert "fails on a part" in slicing.objections["model"].detail


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("scale", [0, 1e-12])
def test_a_mean_that_is_the_same_for_all_rows_is_not_taken_from_the_first_slice(size, scale):
    def make():
        return nn.Sequential(block(), Apply(lambda out: (3 + scale * out.detach() + (out - out.detach())).mean(0)))

    slicing = Pair(model=make).exact(lambda m: m.model(rows(12)).square().sum(), 12, size)
    assert "sum over the samples" in slicing.objections["model"].detail
    assert list(slicing.rows) == ["model.0"]


def test_a_constant_mean_that_is_unfrozen_later_runs_whole():
    def step(m):
        return m.model(rows(12)).sum() * m.scale.weight.sum()

    def make():
        return nn.Sequential(block(), Apply(lambda out: (3 + (out - out.detach())).mean(0)))

    pair = Pair(model=make, scale=nn.PReLU)
    for trained in (False, True):
        pair.model.model.requires_grad_(trained)
        pair.stock.model.requires_grad_(trained)
        slicing = pair.exact(step, 12, 4)
    assert "sum over the samples" in slicing.objections["model"].detail


def test_a_slow_moving_average_of_the_input_is_not_taken_for_rounding():
    class Averaging(nn.Sequential):
        def __init__(self):
            super().__init__(block())
            self.register_buffer("centre", torch.ones(4))

        def forward(self, x):
            self.centre.lerp_(x.mean(0), 1e-5)
            return super().forward(x)

    pair = Pair(dtype=torch.float32, model=Averaging)
    slicing = pair.sliced(lambda m: coupled(m.model(rows(12).float())), 12, 4)
    pair.stock.model(rows(12).float())
    assert slicing.objections["model"].cause == "changes state"
    assert torch.equal(pair.model.model.centre, pair.stock.model.centre)


class Branch(nn.Module):
    """A residual branch behind a small gate. If it is to `mix`, it centres its rows."""

    def __init__(self, gate, mix):
        super().__init__()
        self.inner, self.gate, self.mix = block(), nn.Parameter(torch.full((4,), gate)), mix

    def forward(self, x):
        out = self.inner(x)
        return x + self.gate * (out - out.mean(0) if self.mix else out)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("gate", [0.0, 1e-7])
@pytest.mark.parametrize("mix", [False, True])
def test_a_branch_behind_weights_that_start_at_zero_is_followed_too(size, gate, mix):
    pair = Pair(model=lambda: Branch(gate, mix))
    slicing = pair.exact(lambda m: coupled(m.model(rows(12))), 12, size)
    assert list(slicing.rows) == ["model.inner" if mix else "model"]
    assert torch.equal(pair.model.model.gate, pair.stock.model.gate)


def faint_attention():
    layer = nn.TransformerEncoderLayer(64, 4, 64, dropout=0.0, norm_first=True, batch_first=True)
    for weight in (p for p in layer.parameters() if p.ndim > 1):
        nn.init.normal_(weight, std=0.02)
    return layer


class OwnAutocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("unbatched", [False, True])
@pytest.mark.parametrize("half", ["autocast", "own autocast", "weights"])
def test_half_precision_does_not_hide_that_rows_are_the_positions_of_a_sequence(size, unbatched, half):
    def make():
        return OwnAutocast(faint_attention()) if half == "own autocast" else faint_attention()

    def step(m):
        with torch.autocast("cpu", torch.bfloat16, enabled=half == "autocast"):
            x = rows(12, 16).flatten(1).bfloat16() if unbatched else rows(12, 3, 16).flatten(2).bfloat16()
            return m.model(x).float().square().mean()

    pair = Pair(dtype=torch.bfloat16 if half == "weights" else torch.float32, model=make)
    assert ("model" in pair.sliced(step, 12, size).rows) is not unbatched
    assert all(map(torch.equal, pair.model.parameters(), pair.stock.parameters()))


def test_faint_mixing_between_convolutions_in_half_precision_is_found():
    def make():
        return nn.Sequential(nn.Conv1d(3, 3, 1), Apply(lambda x: x - 1e-6 * x.mean(0)), nn.Conv1d(3, 3, 1))

    slicing = Pair(dtype=torch.bfloat16, model=make).sliced(lambda m: coupled(m.model(rows(12, 3).bfloat16())), 12, 6)
    assert list(slicing.objections) == ["model"]


class Grouped(nn.Module):
    """Rows have groups, as the nodes of a graph do."""

    def __init__(self, centres):
        super().__init__()
        self.inner, self.centres = block(), centres

    def forward(self, x, group):
        out = self.inner(x)
        sums = out.new_zeros(int(group.max()) + 1, 4).index_add(0, group, out)
        return out - self.centres * sums[group] / torch.bincount(group)[group, None] / 2


@pytest.mark.parametrize(
    ("samples", "each", "members", "shuffled"),
    [(256, 20, 20, False), (128, 64, 4, True), (2048, 1, 2, False)],
    ids=["nodes of a graph", "edges of a node", "pairs of samples"],
)
def test_mixing_within_small_groups_of_rows_is_found(samples, each, members, shuffled):
    order = torch.arange(samples * each)
    if shuffled:  # within each sample
        order = order // each * each + torch.randperm(each).repeat(samples)

    def step(m):
        return m.model(rows(samples * each), order // members).logsumexp(0).sum()

    slicing = Pair(model=partial(Grouped, centres=1)).exact(step, samples, 127 if each == 1 else 7)
    assert (list(slicing.rows), list(slicing.objections)) == (["model.inner"], ["model"])


class Conditional(nn.Module):
    """Returns a function, as a conditional flow returns its transform."""

    def __init__(self, wrap):
        super().__init__()
        self.inner, self.weight, self.wrap = block(), nn.Parameter(torch.ones(4)), wrap

    def forward(self, context):
        hidden = self.inner(context)
        return hidden, self.wrap(self, hidden)


WRAPS = {
    "closure": lambda m, hidden: lambda x: x * hidden,
    "partial": lambda m, hidden: partial(torch.mul, hidden),
    "method": lambda m, hidden: hidden.mul,
    "of the weights": lambda m, hidden: partial(torch.mul, m.weight.exp()),
    "of the number of rows": lambda m, hidden: partial(torch.mul, len(hidden)),
}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_function_in_an_output_is_not_taken_from_one_slice(wrap, size):
    def step(m):
        hidden, function = m.model(rows(12))
        return coupled(hidden + function(rows(12).flip(0)))

    slicing = Pair(model=partial(Conditional, WRAPS[wrap])).exact(step, 12, size)
    assert list(slicing.rows) == ["model.inner"]


@pytest.mark.parametrize("order", [1, 2])
def test_a_submodule_that_gets_batched_gradients_runs_whole_after_a_restart(order):
    def step(m):
        inner = m.encoder(rows(12))
        out = m.field(inner)
        if order == 2:
            (out,) = torch.autograd.grad(out.sin().sum(), inner, create_graph=True)
        seeds = torch.eye(4, dtype=out.dtype)[:, None].expand(4, *out.shape)
        (jacobian,) = torch.autograd.grad(out, inner, seeds, create_graph=True, is_grads_batched=True)
        return (torch.einsum("ini->n", jacobian) - 1).square().mean() + out.square().mean()

    pair = Pair(encoder=block, field=lambda: nn.Sequential(block()))
    for _ in ("field", "field.0"):
        with pytest.raises(Restart):
            pair.sliced(step, 12, 4)
    slicing = pair.exact(step, 12, 4)
    assert not {"field", "field.0"} & slicing.rows.keys()
    assert "batched gradients" in slicing.objections["field"].detail
    with pytest.raises(SlicingError, match="is_grads_batched"):
        Pair(encoder=block, field=block).sliced(step, 12, 4, can_restart=lambda: False)


def test_a_branch_on_the_number_of_rows_is_found_by_a_probe_of_them_all():
    pair = Pair(body=lambda: nn.Sequential(block(), Apply(lambda x: x.sin() if len(x) > 8 else x)))
    assert list(pair.exact(lambda m: coupled(m.body(rows(6))), 6, 3).rows) == ["body"]
    assert list(pair.exact(body, 12, 3).rows) == ["body.0"]


@pytest.mark.parametrize("kept", ["output", "input"])
@pytest.mark.parametrize("late", [False, True])
def test_a_hook_that_keeps_the_latest_tensor_has_all_rows(kept, late):
    def body(m):
        return coupled(m.body(rows(12, 16)))

    def hook(layer, inputs, output):
        features[0] = output if kept == "output" else inputs[0].detach()

    def step(m):
        return body(m) * features[0].std(0).sum()

    features, pair = {}, Pair(body=lambda: nn.Sequential(nn.Linear(4, 4), block()))
    if late:
        assert list(pair.exact(body, 12, 4).rows) == ["body"]
    for model in (pair.model, pair.stock):
        model.body[0].register_forward_hook(hook)
    with pytest.raises(Restart):
        pair.sliced(step, 12, 4)
    with suppress(Restart):  # the layer with the hook has its turn too
        pair.sliced(step, 12, 4)
    pair.model.zero_grad()
    assert "body.1" in pair.exact(step, 12, 4).rows


def test_a_submodule_that_edits_a_dictionary_among_its_arguments_runs_whole():
    class Editing(nn.Sequential):
        def forward(self, features):
            features["x"] = super().forward(features["x"])
            return features["x"]

    def step(m):
        features = {"x": rows(12)}
        return coupled(m.body(features) * features["x"])

    assert list(Pair(body=lambda: Editing(block())).exact(step, 12, 4).rows) == ["body.0"]


def test_a_penalty_on_the_weights_that_a_submodule_keeps_gets_its_gradient():
    class Bayesian(nn.Linear):
        def forward(self, x):
            spread = self.bias.exp()
            self.penalty = spread.square().sum()
            return super().forward(x) * spread

    def step(m):
        return body(m) + m.body[3].penalty

    assert "has a graph" in Pair(body=lambda: block(Bayesian(8, 8))).exact(step, 12, 4).objections["body"].detail


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "norm",
    [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm, nn.utils.parametrizations.weight_norm],
    ids=["spectral norm by hooks", "spectral norm", "weight norm"],
)
def test_normalised_weights_are_sliced_and_change_once_a_call(norm):
    def step(m):
        return coupled(m.body(rows(12)) * m.body(-rows(12))) + m.body[3].weight.square().sum()

    pair = Pair(body=lambda: block(norm(nn.Linear(8, 8))))
    for _ in range(2):
        assert pair.exact(step, 12, 4).rows == {"body": [4] * 6}


class LayerDrop(nn.Sequential):
    def __init__(self, coin):
        super().__init__(*(block() for _ in range(6)))
        self.coin = coin

    def forward(self, x):
        for layer in self:
            x = x if self.coin() < 0.5 else x + layer(x)
        return x


def test_all_slices_drop_the_same_layers():
    pair = Pair(body=partial(LayerDrop, lambda: torch.rand([])))
    for _ in range(3):
        assert pair.exact(body, 12, 4).rows == {"body": [4] * 3}


def test_a_submodule_that_runs_whole_draws_what_it_would_have_drawn_at_first():
    pair = Pair(body=lambda: nn.Sequential(block(), Apply(lambda x: x + x[torch.rand(len(x)).argsort()])))
    assert list(pair.exact(body, 12, 4).rows) == ["body.0"]


@pytest.mark.parametrize("afterwards", [1.0, None])
def test_a_global_that_the_step_sets_for_a_while_keeps_only_its_reader_whole(afterwards):
    def step(m):
        gain[0] = 2.0
        loss = body(m)
        gain[0] = afterwards
        return loss

    gain, pair = [1.0], Pair(body=lambda: nn.Sequential(block(), Apply(lambda x: gain[0] * x)))
    with pytest.raises(Restart):
        pair.sliced(step, 12, 4)
    assert list(pair.exact(step, 12, 4).rows) == ["body.0"]


@pytest.mark.parametrize("for_good", [False, True])
def test_a_replay_finds_the_forward_that_the_step_has_given_a_layer(for_good):
    def sine(x):
        return x.sin()

    def step(m):
        earlier, m.body[0].forward = m.body[0].forward, sine
        loss = body(m)
        m.body[0].forward = sine if for_good else earlier
        return loss

    pair = Pair(body=lambda: nn.Sequential(block(), block()))
    assert list(pair.exact(step, 12, 4).rows) == ["body"]
    assert (pair.model.body[0].forward is sine) == for_good


def test_a_replay_has_the_hooks_and_the_attention_kernel_of_its_call():
    class Attending(nn.Linear):
        def forward(self, x, gain=1.0):
            kernels.append(torch.backends.cuda.flash_sdp_enabled())
            x = super().forward(gain * x)
            return nn.functional.scaled_dot_product_attention(x, x, x)

    def step(m):
        with m.body[0].register_forward_pre_hook(steer, with_kwargs=True), sdpa_kernel(SDPBackend.MATH):
            return coupled(m.body(rows(12, 2, 3)))

    def steer(layer, args, kwargs):
        return args, {"gain": 2.0}

    kernels, pair = [], Pair(body=lambda: nn.Sequential(Attending(4, 4)))
    assert pair.exact(step, 12, 4).rows == {"body": [4] * 3}
    assert not any(kernels)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("learns", [False, True])
def test_a_call_holds_its_output_once_and_no_copy_of_its_input(time_major, learns):
    def step(m):
        with torch.set_grad_enabled(learns):
            out = m.body(x)
        return m.scale(out.mul_(2)[:, 0].sum(0)).square().sum()

    x = rows(256, 16) if time_major else rows(16, 256)
    pair = Pair(body=lambda: nn.Sequential(nn.Linear(4, 64)), scale=nn.PReLU)
    assert pair.exact(step, 16, 2).rows == {"body": [2] * 8}
    with Meter(x.device) as meter, pair.submodules.sliced(Slicing(16, 2, x.device, [])):
        out = pair.model.body(x)
    assert meter.highest < 1.3 * out.nbytes


def test_the_first_slice_gets_the_memory_of_the_batch():
    seen, x = [], rows(4, 256)
    pair = Pair(body=block)
    pair.model.body[1].register_forward_pre_hook(lambda _, args: seen.append(torch._C._data_address(args[0])))
    with pair.submodules.sliced(Slicing(4, 2, x.device, [], is_measured=True)):
        pair.model.body(x)
    assert seen[0] == x.data_ptr()


@pytest.mark.filterwarnings("ignore:.*nested")
def test_a_layer_that_is_given_a_nested_tensor_runs_whole():
    def step(m):
        with torch.no_grad():
            out = m.encoder(rows(6, 5), src_key_padding_mask=torch.arange(5) >= torch.arange(6)[:, None].clamp(min=2))
        return coupled(m.body(out))

    def make():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()

    assert "body" in Pair(encoder=make, body=block).exact(step, 6, 2).rows


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_submodule_runs_compiled_after_its_first_slice_and_replays_its_draws(in_place):
    def backend(graph, inputs):
        def run(*args):
            compiled.append(torch.rand(()))  # as Inductor does, it draws otherwise than the plain code
            return graph(*args)

        return run

    class Dropping(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x))

    torch.compiler.reset()
    compiled, model = [], Dropping(nn.Linear(4, 4, bias=False), nn.Dropout(0.5)).double()
    model.compile(backend=backend) if in_place else (model := torch.compile(model, backend=backend))
    slicing = Slicing(12, 4, torch.device("cpu"), [])
    with Submodules(nn.ModuleList([model]), None, BatchNorms(model, None), (), ()).sliced(slicing):
        out = model(rows(12))
        out.sum().backward()
    assert (slicing.rows, len(compiled)) == ({"0": [4] * 3}, 4)
    torch.testing.assert_close(next(model.parameters()).grad, 2 * (out != 0).double().T @ rows(12))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_weights_of_a_scripted_layer_get_their_gradients():
    assert Pair(body=lambda: block(torch.jit.script(nn.Linear(8, 8)))).exact(body, 12, 4).rows == {"body": [4] * 3}


SMALL = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
T5 = {"vocab_size": 9, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
TRANSFORMERS = {
    "BERT": lambda: transformers.BertModel(transformers.BertConfig(**SMALL)).eval(),
    "Llama": lambda: transformers.LlamaModel(transformers.LlamaConfig(**SMALL, use_cache=False)),
    "Llama with a cache": lambda: transformers.LlamaModel(transformers.LlamaConfig(**SMALL)),
    "T5": lambda: transformers.T5EncoderModel(transformers.T5Config(**T5)).eval(),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_hugging_face_models_are_sliced_with_padding_in_some_slices(name):
    def step(m):
        mask = torch.arange(5) < torch.tensor(lengths)[:, None]
        out = m.model(input_ids=ids, attention_mask=mask.long(), output_hidden_states=True)
        return coupled(out.last_hidden_state[:, 0] + sum(out.hidden_states)[:, 1])

    pair, ids = Pair(model=TRANSFORMERS[name]), torch.randint(9, (9, 5))
    for lengths in ([5] * 4 + [3] + [5] * 4, [5] * 9):  # noqa: B007
        assert pair.sliced(step, 9, 3).rows == {"model": [3] * 3}
        step(pair.stock).backward()
        assert distance(gradient(pair.model), gradient(pair.stock)) < 1e-6  # their norms compute in float32


@pytest.mark.parametrize("middle", [nn.Identity, partial(Apply, lambda x: x - x.mean(0))], ids=["sliced", "whole"])
def test_no_tensor_of_a_call_waits_for_the_garbage_collector(middle):
    def step(m):
        x = rows(12)
        out = m.body(x)
        held.extend(weakref.ref(tensor.untyped_storage()) for tensor in (x, out))
        return coupled(out)

    held, pair = [], Pair(body=lambda: nn.Sequential(block(), middle()))
    gc.disable()
    try:
        for _ in range(2):
            pair.sliced(step, 12, 4)
        assert [reference() is None for reference in held] == [True] * 4
    finally:
        gc.enable()
