"""Submodules that run slice by slice inside one call of a step, against plain torch in float64."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from slicewise.errors import Notices, SlicingError
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.layers.recompute.slicing import Restart, Slicing
from slicewise.layers.recompute.submodules import Submodules
from tests.support import Gate, distance, out_of_memory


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

    def __init__(self, ghost=None, names=None, dtype=torch.float64, **makers):
        torch.manual_seed(0)
        self.model = nn.ModuleDict({name: make() for name, make in makers.items()}).to(dtype)
        self.stock, self.norms = copy.deepcopy(self.model), BatchNorms(self.model, ghost)
        self.submodules = Submodules(self.model, names, self.norms, (), Notices())

    def sliced(self, step, samples, size, fits=None, **options):
        slicing = Slicing(samples, size, torch.device("cpu"), [], fits or size, **options)
        with self.norms.whole(samples):
            with self.submodules.sliced(slicing):
                loss = step(self.model)
            loss.backward()
        return slicing

    def exact(self, step, samples, size, **options):
        slicing = self.sliced(step, samples, size, **options)
        step(self.stock).backward()
        assert distance(gradient(self.model), gradient(self.stock)) < 1e-10
        return slicing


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
    assert (slicing.rows, slicing.most_rows) == ({"body": expected}, count)
    assert pair.model.body[0].seen()[-len(expected) :] == expected


def test_the_tiles_of_one_sample_are_found_on_the_second_axis():
    slicing = Pair(body=block).exact(lambda m: coupled(m.body(rows(1, 12, 2))[0, :, 0]), 1, 0.25)
    assert slicing.rows == {"body": [3] * 4}


def test_the_positions_of_one_sequence_are_not_taken_for_tiles():
    assert not Pair(body=block).exact(lambda m: coupled(m.body(rows(1, 12))[0]), 1, 0.25).sliced


def test_a_bare_linear_layer_is_sliced_only_if_it_is_named():
    def step(m):
        return coupled(m.head(m.body(rows(8))))

    makers = {"body": block, "head": partial(nn.Linear, 4, 4)}
    assert list(Pair(**makers).exact(step, 8, 4).sliced) == ["body"]
    assert list(Pair(names=["head"], **makers).exact(step, 8, 4).sliced) == ["head"]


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


@pytest.mark.parametrize(("function", "objection"), [(balanced, "gradient of its own"), (clipped, "hook")])
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("fits", [1, 6])
def test_a_submodule_that_acts_on_its_gradient_runs_whole(function, objection, late, fits):
    def step(m):
        return coupled(m.body(rows(12)))

    on = [not late]
    pair = Pair(body=lambda: block(Apply(lambda x: function(x) if on[0] else x)))
    if late:
        assert "body" in pair.exact(step, 12, 3, fits=fits).sliced
    on[0] = True
    assert objection in pair.exact(step, 12, 3, fits=fits).objections["body"]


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
    assert list(pair.exact(step, 8, 4).sliced) == ["body.0"]
    pair.submodules.check_again()
    assert list(pair.exact(step, 8, 4).sliced) == ["body"]


def test_an_ordinary_autograd_function_is_sliced_and_checked_once():
    pair = Pair(body=lambda: block(Apply(Double.apply)))
    runs = [pair.exact(lambda m: coupled(m.body(rows(12))), 12, 3) for _ in range(2)]
    assert [(run.rows, run.checked) for run in runs] == [({"body": [3] * 4}, True), ({"body": [3] * 4}, False)]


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
def test_a_rare_branch_of_views_is_not_taken_slice_by_slice(branch, norm, row):
    pair, x = Pair(rare=partial(Rare, branch, norm)), rows(23)
    assert "rare" in pair.exact(lambda m: coupled(m.rare(x)), 23, 4).sliced
    x[row, 0] = 60
    assert list(pair.exact(lambda m: coupled(m.rare(x)), 23, 4).sliced) == ["rare.body"]


def test_a_loop_whose_length_depends_on_the_rows_stays_sliced():
    class Packed(nn.GRU):
        def forward(self, x, lengths):
            return super().forward(nn.utils.rnn.pack_padded_sequence(x, lengths, True))[1][0]

    pair, lengths = Pair(rnn=partial(Packed, 4, 4)), torch.tensor([9, 8, 7, 6, 6, 5, 4, 3])
    runs = [pair.exact(lambda m: coupled(m.rnn(rows(8, 9), lengths)), 8, 2) for _ in range(2)]
    assert (runs[1].rows, runs[1].checked) == ({"rnn": [2] * 4}, False)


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
    assert list(pair.exact(lambda m: coupled(m.body(rows(8))), 8, 4).sliced) == ["body.0"]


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
    assert "parametrize.cached" in pair.exact(step, 8, 4).objections["body"]


def normed(width=8, kind=nn.BatchNorm1d):
    return nn.Sequential(block(width=width), kind(4))


def test_a_small_head_with_batch_norm_runs_whole():
    pair = Pair(trunk=partial(block, width=256), head=normed)
    slicing = pair.exact(lambda m: coupled(m.head(m.trunk(rows(16)))), 16, 4)
    assert (list(slicing.sliced), slicing.norms_split) == (["trunk"], [])


def test_batch_norm_in_a_large_submodule_is_split_only_if_that_is_allowed():
    def step(m):
        return coupled(m.head(m.trunk(rows(16))))

    pair = Pair(trunk=block, head=partial(normed, 256))
    slicing = pair.exact(step, 16, 4, split_norms=False)
    assert (list(slicing.sliced), slicing.norms_split) == (["trunk", "head.0"], [])
    slicing = pair.sliced(step, 16, 4)
    assert (list(slicing.sliced), slicing.norms_split) == (["trunk", "head"], ["head.1"])


def test_a_synchronised_batch_norm_is_never_sliced():
    def step(m):
        return coupled(m.body(rows(16)))

    assert list(Pair(body=partial(normed, kind=nn.SyncBatchNorm)).exact(step, 16, 4).sliced) == ["body.0"]
    with pytest.raises(SlicingError, match="SyncBatchNorm"):
        Pair(names=["body"], body=partial(normed, kind=nn.SyncBatchNorm)).sliced(step, 16, 4)


@pytest.mark.parametrize("ghost", [None, 2])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("keep_last", [False, True])
def test_batch_norm_in_a_checkpoint_of_the_submodule_moves_twice_as_in_stock(ghost, reentrant, keep_last):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    def step(m):
        return coupled(m.body(rows(12)))

    pair = Pair(ghost, body=lambda: Checkpointed(block(), nn.BatchNorm1d(4)))
    assert pair.sliced(step, 12, 4, keep_last=keep_last).rows == {"body": [4] * 3}
    step(pair.stock).backward()
    assert pair.stock.body[1].num_batches_tracked == 2
    torch.testing.assert_close(list(pair.model.buffers()), list(pair.stock.buffers()))


def test_a_submodule_with_an_autocast_block_of_its_own_passes_its_check():
    class Rounded(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                out = super().forward(x)
            rounding = len(x) % 2 * torch.finfo(out.dtype).eps  # a kernel's may depend on the number of rows
            return (out * (1 + rounding)).float()

    pair = Pair(dtype=torch.float32, body=lambda: Rounded(block()))
    slicing = pair.sliced(lambda m: F.softplus(m.body(rows(12).float())).sum(), 12, 6)
    assert slicing.rows == {"body": [6, 6]}


class Scored(nn.Module):
    """Runs out of memory in a check, which has a few of its six rows."""

    def __init__(self, finish):
        super().__init__()
        self.body, self.finish = block(), finish

    def forward(self, x):
        if 1 < len(x) < 6:
            out_of_memory()
        return self.finish(self.body(x))


@pytest.mark.parametrize(
    ("finish", "objection"),
    [
        (lambda out: {"loss": coupled(out)}, "reduces"),
        (lambda out: {"loss": out.view(3, 2, 4).prod(1)}, "fails on a part"),
    ],
)
def test_without_memory_for_a_check_the_slices_themselves_show_what_cannot_be_sliced(finish, objection):
    pair = Pair(model=partial(Scored, finish))
    slicing = pair.exact(lambda m: m.model(rows(6))["loss"].sum(), 6, 1)
    assert objection in slicing.objections["model"]
    assert (list(slicing.sliced), slicing.unchecked) == (["model.body"], {})


def test_the_check_of_a_submodule_that_returns_a_loss_runs_no_backward_pass():
    class Counted(nn.Sequential):
        def forward(self, x):
            out = super().forward(x)
            out.register_hook(lambda gradient: seen.append(len(gradient)))
            return {"loss": coupled(out), "scores": out}

    seen, pair = [], Pair(model=lambda: Counted(block()))
    slicing = pair.exact(lambda m: m.model(rows(12))["loss"], 12, 6)
    assert "reduces" in slicing.objections["model"]
    assert set(seen) == {12}


def test_without_memory_for_a_check_an_objection_to_other_calls_stands():
    class Centred(nn.Sequential):
        def forward(self, x, tight):
            if tight and 1 < len(x) < 6:
                out_of_memory()
            out = super().forward(x)
            return out - out.mean(0)

    pair = Pair(model=lambda: Centred(block()))
    for tight in (False, True):
        slicing = pair.exact(lambda m, tight=tight: coupled(m.model(rows(6), tight)), 6, 1)
        assert list(slicing.sliced) == ["model.0"]


def test_only_a_real_run_warns_of_a_submodule_that_could_not_be_checked(recwarn):
    pair = Pair(model=partial(Scored, torch.tanh))
    slicing = pair.exact(lambda m: coupled(m.model(rows(6))), 6, 1)
    assert not recwarn
    with pytest.warns(UserWarning, match="`model` runs in slices, but could not be checked"):
        pair.submodules.warn_of_unchecked(slicing)


def test_a_submodule_that_fails_on_a_slice_after_passing_its_check_runs_whole():
    class Unpadded(nn.Sequential):
        def forward(self, x, lengths):  # as in pytorch-forecasting, the longest row is taken to have no padding
            return super().forward(x)[:, : lengths.max()] + x

    def step(m):
        return coupled(m.model(rows(40, 3), lengths))

    lengths = torch.full((40,), 3)
    pair = Pair(model=lambda: Unpadded(block()))
    assert list(pair.exact(step, 40, 4).sliced) == ["model"]
    lengths[8:12] = 2
    slicing = pair.exact(step, 40, 4)
    assert list(slicing.sliced) == ["model.0"]
    assert "fails on a part" in slicing.objections["model"]


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("scale", [0, 1e-12])
def test_a_mean_that_is_the_same_for_all_rows_is_not_taken_from_the_first_slice(size, scale):
    def make():
        return nn.Sequential(block(), Apply(lambda out: (3 + scale * out.detach() + (out - out.detach())).mean(0)))

    slicing = Pair(model=make).exact(lambda m: m.model(rows(12)).square().sum(), 12, size)
    assert "reduces" in slicing.objections["model"]
    assert list(slicing.sliced) == ["model.0"]


def test_a_constant_mean_that_is_unfrozen_after_its_check_runs_whole():
    def step(m):
        return m.model(rows(12)).sum() * m.scale.weight.sum()

    def make():
        return nn.Sequential(block(), Apply(lambda out: (3 + (out - out.detach())).mean(0)))

    pair = Pair(model=make, scale=nn.PReLU)
    for trained in (False, True):
        pair.model.model.requires_grad_(trained)
        pair.stock.model.requires_grad_(trained)
        slicing = pair.exact(step, 12, 4)
    assert "reduces" in slicing.objections["model"]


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
    assert "updates `centre`" in slicing.objections["model"]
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
def test_a_branch_behind_weights_that_start_at_zero_is_checked_too(size, gate, mix):
    pair = Pair(model=lambda: Branch(gate, mix))
    slicing = pair.exact(lambda m: coupled(m.model(rows(12))), 12, size)
    assert list(slicing.sliced) == ["model.inner" if mix else "model"]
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
    assert ("model" in pair.sliced(step, 12, size).sliced) is not unbatched
    assert all(map(torch.equal, pair.model.parameters(), pair.stock.parameters()))


@pytest.mark.parametrize("strength", [0, 0.01])
def test_faint_mixing_between_convolutions_in_half_precision_is_found(strength):
    def make():
        return nn.Sequential(nn.Conv1d(3, 3, 1), Apply(lambda x: x - strength * x.mean(0)), nn.Conv1d(3, 3, 1))

    slicing = Pair(dtype=torch.bfloat16, model=make).sliced(lambda m: coupled(m.model(rows(12, 3).bfloat16())), 12, 6)
    assert ("model" in slicing.sliced) is not bool(strength)


@pytest.mark.parametrize("mix", [False, True])
def test_a_branch_behind_a_zero_is_checked_in_a_submodule_that_needs_half_precision(mix):
    def kernel(x):
        assert x.dtype == torch.bfloat16
        return x

    pair = Pair(dtype=torch.bfloat16, model=lambda: nn.Sequential(Apply(kernel), Branch(0.0, mix)))
    slicing = pair.sliced(lambda m: coupled(m.model(rows(12).bfloat16())), 12, 4)
    assert list(slicing.sliced) == ["model.1.inner" if mix else "model"]


def test_a_submodule_that_has_no_memory_for_its_check_in_float32_counts_as_unchecked():
    def kernel(x):
        return out_of_memory() if x.dtype == torch.float32 else x

    pair = Pair(dtype=torch.bfloat16, model=lambda: block(Apply(kernel)))
    slicing = pair.sliced(lambda m: coupled(m.model(rows(12).bfloat16())), 12, 4)
    assert list(slicing.unchecked) == ["model"]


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
    assert (list(slicing.sliced), slicing.objections) == (["model.inner"], {"model": "mixes samples"})


def test_fewer_neighbours_are_compared_if_memory_runs_out():
    pair = Pair(body=block)
    pair.model.body[0].allow(20)
    slicing = pair.exact(lambda m: m.body(rows(400)).logsumexp(0).sum(), 8, 0.25, fits=4)
    assert list(slicing.sliced) == ["body"]
    assert not slicing.unchecked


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
    "of nothing new": lambda m, hidden: partial(torch.mul, m.weight),
}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_function_in_an_output_is_not_taken_from_one_slice(wrap, size):
    def step(m):
        hidden, function = m.model(rows(12))
        return coupled(hidden + function(rows(12).flip(0)))

    slicing = Pair(model=partial(Conditional, WRAPS[wrap])).exact(step, 12, size)
    assert list(slicing.sliced) == ["model" if wrap == "of nothing new" else "model.inner"]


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
    with pytest.raises(Restart):
        pair.sliced(step, 12, 4)
    slicing = pair.exact(step, 12, 4)
    assert list(slicing.sliced) == ["encoder"]
    assert "batched gradients" in slicing.objections["field"]
    with pytest.raises(SlicingError, match="is_grads_batched"):
        Pair(encoder=block, field=block).sliced(step, 12, 4, can_restart=bool)
