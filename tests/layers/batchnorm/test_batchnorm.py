import copy
import math
import threading
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from slicewise.errors import SlicingError
from slicewise.layers.batchnorm import ghost
from slicewise.layers.batchnorm.scopes import BatchNorms


class NormAct(nn.BatchNorm2d):
    """Like timm's BatchNormAct2d: it counts batches and calls the function itself."""

    def forward(self, x):
        factor = self.momentum or 0.0
        if self.training and self.track_running_stats:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                factor = 1.0 / float(self.num_batches_tracked)
        training = self.training or self.running_mean is None
        x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, training, factor, self.eps)
        return x.relu_()


class Conditioned(nn.BatchNorm2d):
    """Wraps the stock forward, and holds another batch norm layer."""

    def __init__(self, channels, **options):
        super().__init__(channels, **options)
        self.inner = nn.BatchNorm2d(channels, **options)

    def forward(self, x):
        return super().forward(x) * self.inner(x.sin())


class Twice(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x) * self.layer(x.exp())


IMAGE = (3, 2, 5)
LAYERS = {
    "features": (lambda: nn.BatchNorm1d(3), (3,)),
    "sequence": (lambda: nn.BatchNorm1d(3), (3, 5)),
    "image": (lambda: nn.BatchNorm2d(3), IMAGE),
    "volume": (lambda: nn.BatchNorm3d(3), (3, 2, 2, 3)),
    "no affine": (lambda: nn.BatchNorm2d(3, affine=False), IMAGE),
    "cumulative": (lambda: nn.BatchNorm2d(3, momentum=None), IMAGE),
    "untracked": (lambda: nn.BatchNorm2d(3, track_running_stats=False), IMAGE),
    "untracked in eval": (lambda: nn.BatchNorm2d(3, track_running_stats=False).eval(), IMAGE),
    "frozen": (lambda: nn.BatchNorm2d(3).eval(), IMAGE),
    "own forward": (lambda: NormAct(3), IMAGE),
    "own forward, untracked": (lambda: NormAct(3, track_running_stats=False), IMAGE),
    "nested": (lambda: Conditioned(3), IMAGE),
    "twice": (lambda: Twice(nn.BatchNorm2d(3)), IMAGE),
    "twice, cumulative": (lambda: Twice(nn.BatchNorm2d(3, momentum=None)), IMAGE),
    "twice, own forward, cumulative": (lambda: Twice(NormAct(3, momentum=None)), IMAGE),
}
every_layer = pytest.mark.parametrize("kind", LAYERS)


@pytest.fixture(params=["looped", "folded"])
def kernel(request, monkeypatch):
    """The kernels for few groups and for many."""
    monkeypatch.setattr(ghost, "_FEW", math.inf if request.param == "looped" else 0)


def build(kind, samples=14):
    """A model with uneven parameters, its copy, and an input whose samples differ in mean and spread."""
    torch.manual_seed(0)
    make, shape = LAYERS[kind]
    model = make().double()
    for parameter in model.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    skew = torch.linspace(0.5, 2, samples, dtype=torch.float64).view(-1, *[1] * len(shape))
    return model, copy.deepcopy(model), (torch.randn(samples, *shape, dtype=torch.float64) + 1) * skew


def by_hand(model, x, size):
    return torch.cat([model(group) for group in x.tensor_split(list(range(size, len(x) - size + 1, size)))])


def in_slices(norms, model, x, lengths):
    outputs = []
    with norms.pooled():
        for part in x.split(lengths):
            with norms.slice(len(part)):
                outputs.append(model(part))
    return torch.cat(outputs)


def gradients(output, x, model, **options):
    return torch.autograd.grad(output.sin().sum(), [x, *model.parameters()], **options)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-10)


def assert_same_buffers(model, stock):
    assert_same(list(model.buffers()), list(stock.buffers()))


@every_layer
@pytest.mark.parametrize("samples", [7, 9, 12, 14])
def test_groups_match_a_loop_and_statistics_match_the_whole_batch(kind, samples, kernel):
    model, stock, x = build(kind, samples)
    loop = copy.deepcopy(stock)
    x.requires_grad_()
    with BatchNorms(model, 4).whole(samples):
        got = model(x)
    expected = by_hand(loop, x, 4)
    stock(x)
    assert_same(got, expected)
    assert_same(gradients(got, x, model), gradients(expected, x, loop))
    assert_same_buffers(model, stock)


@every_layer
@pytest.mark.parametrize("size", [None, 2])
def test_slices_move_the_statistics_as_the_whole_batch_does(kind, size):
    model, stock, x = build(kind)
    norms = BatchNorms(model, size)
    for batch in (x, x.cos()):
        expected = by_hand(copy.deepcopy(stock), batch, size or 4)
        assert_same(in_slices(norms, model, batch, [4, 4, 6]), expected)
        stock(batch)
    assert_same_buffers(model, stock)


@pytest.mark.parametrize("kind", ["features", "image", "no affine", "own forward", "twice"])
def test_a_gradient_penalty_is_right(kind, kernel):
    def penalty(output, x, model):
        slopes = gradients(output, x, model, create_graph=True)
        return gradients(sum(slope.square().mean() for slope in slopes), x, model)

    model, stock, x = build(kind)
    x.requires_grad_()
    with BatchNorms(model, 4).whole(len(x)):
        got = model(x)
    assert_same(penalty(got, x, model), penalty(by_hand(stock, x, 4), x, stock))


@pytest.mark.parametrize(("samples", "rows"), [(7, 4), (None, 2), (5, 2)])
def test_a_group_holds_all_rows_of_its_samples(samples, rows, kernel):
    model, stock, x = build("features")
    with BatchNorms(model, 2).whole(samples):
        assert_same(model(x), by_hand(stock, x, rows))


@pytest.mark.parametrize("samples", [12, 14])
@pytest.mark.parametrize(
    ("kind", "arrange"),
    [
        ("image", lambda x: x.contiguous(memory_format=torch.channels_last)),
        ("volume", lambda x: x.contiguous(memory_format=torch.channels_last_3d)),
        ("sequence", lambda x: x.mT.contiguous().mT),
        ("features", lambda x: x.T.contiguous().T),
        ("image", lambda x: x[..., ::2]),
    ],
)
def test_the_output_has_the_stock_layout_and_can_be_edited_in_place(kind, arrange, samples, kernel):
    model, stock, x = build(kind, samples)
    x = arrange(x).requires_grad_()
    with BatchNorms(model, 4).whole(samples):
        got = model(x).relu_()
    expected = by_hand(stock, x, 4).relu()
    assert got.stride() == stock(x).stride()
    assert_same(got, expected)
    assert_same(gradients(got, x, model), gradients(expected, x, stock))


@pytest.mark.parametrize("kind", ["image", "no affine", "cumulative", "untracked"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_half_precision_inputs_keep_their_type(kind, weights, layout, kernel):
    model, stock, x = build(kind)
    loop = copy.deepcopy(stock)
    x = x.to(torch.bfloat16, memory_format=layout).requires_grad_()
    with torch.autocast("cpu", enabled=weights == torch.float32), BatchNorms(model.to(weights), 4).whole(len(x)):
        got = model(x)
    expected = by_hand(loop, x.double(), 4)
    stock(x.double())
    assert got.dtype == torch.bfloat16
    rough = {"rtol": 0.05, "atol": 0.1, "check_dtype": False}
    torch.testing.assert_close(got, expected, **rough)
    torch.testing.assert_close(gradients(got, x, model)[0], gradients(expected, x, loop)[0], **rough)
    tolerance = 1e-5 if weights == torch.float32 else 0.02
    torch.testing.assert_close(list(model.buffers()), list(stock.buffers()), rtol=tolerance, atol=0, check_dtype=False)


def test_a_lazy_layer_takes_shape_inside_a_slice():
    model, stock = nn.LazyBatchNorm2d(dtype=torch.float64), nn.BatchNorm2d(3).double()
    x = build("image")[2]
    assert_same(in_slices(BatchNorms(model, 4), model, x, [8, 6]), by_hand(copy.deepcopy(stock), x, 4))
    stock(x)
    assert type(model) is nn.BatchNorm2d
    assert_same_buffers(model, stock)


@pytest.mark.parametrize("size", [None, 4])
def test_a_large_mean_does_not_swamp_the_variance(size, kernel):
    torch.manual_seed(0)
    model, x = nn.BatchNorm1d(3, momentum=1.0), torch.randn(256, 3, 4) + 1e4
    in_slices(BatchNorms(model, size), model, x, 16)
    torch.testing.assert_close(model.running_var, x.double().var((0, 2)).float(), rtol=1e-3, atol=0)


def test_without_groups_a_whole_batch_is_not_touched():
    model, stock, x = build("image")
    with BatchNorms(model, None).whole(len(x)):
        assert vars(model).keys() == vars(stock).keys()
        assert torch.equal(model(x), stock(x))
    assert all(map(torch.equal, model.buffers(), stock.buffers()))


def test_a_failed_slice_does_not_count():
    def fail():
        with norms.slice(len(x)):
            model(x * 9)
            raise MemoryError

    model, stock, x = build("twice")
    norms = BatchNorms(model, None)
    with norms.pooled():
        with norms.slice(6):
            model(x[:6])
        with pytest.raises(MemoryError):
            fail()
        with norms.slice(8):
            model(x[6:])
        assert_same_buffers(model, stock)
    stock(x)
    assert_same_buffers(model, stock)


def test_a_failed_batch_moves_nothing_and_leaves_nothing_behind():
    def fail():
        with norms.pooled():
            with norms.slice(len(x)):
                model(x)
            raise MemoryError

    model, stock, x = build("own forward")
    norms, buffers = BatchNorms(model, 4), list(model.buffers())
    with pytest.raises(MemoryError):
        fail()
    assert vars(model).keys() == vars(stock).keys()
    assert list(map(id, model.buffers())) == list(map(id, buffers))
    assert_same_buffers(model, stock)


def test_a_slice_that_gives_a_layer_no_rows_adds_nothing():
    model, stock, x = build("features")
    in_slices(BatchNorms(model, 2), model, x, [0, 8, 0, 6])
    stock(x)
    assert_same_buffers(model, stock)


@pytest.mark.parametrize("size", [None, 2])
def test_slices_of_a_submodule_count_towards_the_scope_around_them(size):
    model, stock, x = build("cumulative")
    norms = BatchNorms(model, size)
    with norms.whole(len(x)):
        in_slices(norms, model, x, [8, 6])
        model(x.cos())
    with norms.pooled():
        for part in x.sin().split([8, 6]):
            with norms.slice(len(part)):
                in_slices(norms, model, part, 4)
    for batch in (x, x.cos(), x.sin()):
        stock(batch)
    assert_same_buffers(model, stock)


@every_layer
def test_nothing_moves_in_a_replay(kind):
    model, stock, x = build(kind)
    norms, expected = BatchNorms(model, 4), by_hand(copy.deepcopy(stock), x, 4)
    with norms.silent(len(x)):
        assert_same(model(x), expected)
        assert_same(in_slices(norms, model, x, [8, 6]), expected)
        with norms.whole(len(x) // 2):
            assert_same(model(x), copy.deepcopy(stock)(x))
    assert_same_buffers(model, stock)


def test_a_scope_holds_on_other_threads():
    model, stock, x = build("image")
    with BatchNorms(model, 4).silent(len(x)):
        thread = threading.Thread(target=model, args=(x,))
        thread.start()
        thread.join()
    assert_same_buffers(model, stock)


@pytest.mark.parametrize("kind", ["image", "untracked", "own forward"])
@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("scope", ["whole", "slice"])
def test_a_checkpoint_recomputes_in_silence(kind, size, scope, kernel):
    model, stock, x = build(kind)
    norms, loop = BatchNorms(model, size), copy.deepcopy(stock)
    x.requires_grad_()
    with norms.pooled() if scope == "slice" else nullcontext(), getattr(norms, scope)(len(x)):
        output = checkpoint(model, x, use_reentrant=False)
    with norms.silent(len(x)):
        got = gradients(output, x, model)
    stock(x)
    assert_same(got, gradients(by_hand(loop, x, size or len(x)), x, loop))
    assert_same_buffers(model, stock)


@pytest.mark.parametrize("kind", ["image", "cumulative", "own forward", "twice"])
@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_of_the_model_moves_the_statistics_twice_as_in_stock(kind, size, reentrant):
    def train(model, x):
        checkpoint(model, x.clone().requires_grad_(), use_reentrant=reentrant).sum().backward()

    model, stock, x = build(kind)
    norms = BatchNorms(model, size)
    with norms.whole(len(x)):
        train(model, x)
    with norms.pooled():
        for part in x.cos().split([8, 6]):
            with norms.slice(len(part)):
                train(model, part)
    train(stock, x), train(stock, x.cos())
    assert_same_buffers(model, stock)


@pytest.mark.parametrize("size", [None, 2])
def test_many_slices_and_layers_that_only_some_of_them_call(size):
    model, _, x = build("features", 28)
    model = nn.ModuleList(copy.deepcopy(model) for _ in range(3))
    stock, norms = copy.deepcopy(model), BatchNorms(model, size)
    with norms.pooled():
        for index, part in enumerate(x.split(2)):
            with norms.slice(2):
                model[0](part)
                if index > 10:
                    model[1](part.cos())
    stock[0](x), stock[1](x[22:].cos())
    assert_same_buffers(model, stock)


def test_statistics_follow_a_model_that_changes_its_type_and_forget_a_failed_batch():
    model, stock, x = build("image")
    norms = BatchNorms(model.float(), None)
    with suppress(MemoryError), norms.pooled(), norms.slice(len(x)):
        model(x.float() * math.nan)
        raise MemoryError
    for dtype in (torch.float32, torch.float64, torch.float64):
        in_slices(norms, model.to(dtype), x.to(dtype), 7)
        stock(x)
    torch.testing.assert_close(list(model.buffers()), list(stock.buffers()), rtol=1e-6, atol=0)


def test_layers_are_listed_by_what_they_do_now():
    model = nn.Sequential(
        nn.BatchNorm1d(3),
        nn.BatchNorm1d(3).eval(),
        nn.BatchNorm1d(3, track_running_stats=False).eval(),
        nn.SyncBatchNorm(3),
        nn.InstanceNorm1d(3),
    )
    norms = BatchNorms(model, None)
    assert (list(norms.layers), norms.active(), norms.synced()) == (["0", "1", "2", "3"], ["0", "2", "3"], ["3"])
    model.eval()
    assert (norms.active(), norms.synced()) == (["2"], [])


def test_a_synchronised_layer_is_not_regrouped():
    model, stock, x = nn.SyncBatchNorm(3).double(), nn.BatchNorm2d(3).double(), build("image")[2]
    norms = BatchNorms(model, 4)
    with norms.whole(len(x)):
        expected = stock(x)
        assert_same(model(x), expected)
    with norms.silent(len(x)):
        assert_same(model(x), expected)
    assert_same_buffers(model, stock)


def test_a_layer_that_keeps_its_own_statistics_is_refused():
    class Manual(nn.BatchNorm1d):
        def forward(self, x):
            self.running_mean.lerp_(x.mean(0), 0.1)
            return x - x.mean(0)

    model = nn.Sequential(Manual(3))
    with pytest.raises(SlicingError, match=r"`0` \(Manual\)"), BatchNorms(model, 4).whole(8):
        model(torch.randn(8, 3))


def test_a_group_with_one_value_per_channel_is_refused():
    model, _, x = build("features")
    with pytest.raises(SlicingError, match="at least 2"), BatchNorms(model, 1).whole(len(x)):
        model(x)


@pytest.mark.parametrize(("kind", "size"), [("twice, cumulative", 4), ("own forward", None), ("own forward", 4)])
def test_a_compiled_model_is_right_and_stops_recompiling(kind, size):
    torch.compiler.reset()
    layer, _, x = build(kind, 16)
    model = nn.Sequential(nn.Tanh(), layer, nn.Conv2d(3, 2, 1).double())
    stock, norms = copy.deepcopy(model), BatchNorms(model, size)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=kind != "own forward")
    x.requires_grad_()
    for step in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            got = in_slices(norms, compiled, x, 8)
            with norms.silent(8):
                assert_same(compiled(x[:8]), got[:8])
        loop, norms = copy.deepcopy(stock), BatchNorms(model, size)
        expected = by_hand(loop, x, size or 8)
        stock(x)
        assert_same(gradients(got, x, model), gradients(expected, x, loop))
        assert_same_buffers(model, stock)
    assert counter.frame_count <= 2


@pytest.mark.parametrize("size", [None, 4])
def test_a_compiled_model_follows_the_scope_and_the_batch_size(size):
    torch.compiler.reset()
    layer, _, x = build("image", 40)
    model = nn.Sequential(layer, nn.Tanh())
    stock, norms = copy.deepcopy(model), BatchNorms(model, size)
    model = torch.compile(model, backend="aot_eager", fullgraph=True)
    model(x), stock(x)  # A graph from outside any scope must not be reused inside one.
    for step, samples in enumerate([40, 12, 16, 32]):
        stance = torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default")
        with stance, norms.pooled() if size is None else nullcontext():
            with norms.slice(samples) if size is None else norms.whole(samples):
                got = model(x[:samples])
            with norms.silent(samples):
                model(x[:samples])
        assert_same(got, by_hand(copy.deepcopy(stock), x[:samples], size or samples))
        stock(x[:samples])
        assert_same_buffers(model, stock)


def test_a_gradient_penalty_is_right_when_a_layer_feeds_itself(kernel):
    def penalty(layer, run):
        slopes = gradients(run(nn.Sequential(layer, nn.Tanh(), layer)), x, layer, create_graph=True)
        return gradients(sum(slope.square().mean() for slope in slopes), x, layer)

    model, stock, x = build("image", 12)
    x.requires_grad_()
    with BatchNorms(model, 4).whole(len(x)):
        assert_same(penalty(model, lambda net: net(x)), penalty(stock, lambda net: by_hand(net, x, 4)))


def test_function_transforms_see_the_groups():
    model, stock, x = build("untracked")
    with BatchNorms(model, 4).whole(len(x)):
        got = torch.func.grad(lambda x: model(x).sin().sum())(x)
    assert_same(got, torch.func.grad(lambda x: by_hand(stock, x, 4).sin().sum())(x))


def test_a_copy_made_inside_a_scope_is_independent():
    model, stock, x = build("image")
    with BatchNorms(model, 4).whole(len(x)):
        twin = copy.deepcopy(model)
    assert_same(twin(x), stock(x))
    assert_same_buffers(twin, stock)
    assert model.num_batches_tracked == 0


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_compiled_groups_take_a_remainder_and_keep_the_layout(layout):
    torch.compiler.reset()
    layer, stock, x = build("no affine")
    x = x.contiguous(memory_format=layout)
    with BatchNorms(layer, 4).whole(len(x)):
        got = torch.compile(nn.Sequential(layer), backend="eager", fullgraph=True)(x)
    assert_same(got, by_hand(copy.deepcopy(stock), x, 4))
    assert got.stride() == stock(x).stride()
    assert_same_buffers(layer, stock)
