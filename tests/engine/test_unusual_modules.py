"""Modules that are built as some libraries build theirs, against stock Lightning."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader

from slicewise import MicroBatch, SlicingError
from tests.support import (
    ROUNDING,
    Gate,
    Net,
    Witness,
    distance,
    fit,
    fit_both,
    make_trainer,
    points,
    serve,
    unchanged,
    weights,
)


class Lazy(nn.Module):
    """Takes shape in a hook, where it also draws a bias that is not lazy, as PyG's `Linear` does."""

    def __init__(self):
        super().__init__()
        self.weight = nn.UninitializedParameter(dtype=torch.float64)
        self.bias, self.width = nn.Parameter(torch.full([12], 777.0, dtype=torch.float64)), -1
        self.hook = self.register_forward_pre_hook(self.initialize)

    def initialize(self, _, inputs):
        self.width = inputs[0].shape[-1]
        self.weight.materialize((12, self.width))
        draws = torch.Generator().manual_seed(0)
        for parameter in (self.weight, self.bias):
            parameter.data.uniform_(-0.3, 0.3, generator=draws)
        self.hook.remove()

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


@pytest.mark.parametrize("first_call", [0, 2])
@pytest.mark.parametrize("size", ["auto", 4])
def test_a_lazy_layer_starts_with_the_weights_that_it_draws(size, first_call):
    def step(m, batch):
        hidden = m.body[:3](batch[0])
        return F.cross_entropy(m.body[4](m.body[3](hidden) if m.global_step >= first_call else hidden), batch[1])

    def train(*callbacks):
        module = Net(step, Lazy())
        make_trainer(*callbacks).fit(module, serve(points(12, 12, 12, 12)))
        return module

    callback = MicroBatch(size)
    got, want = train(callback), train()
    assert distance(weights(got), weights(want)) < ROUNDING
    assert (got.body[3].width, callback.report.route) == (12, "whole" if size == "auto" else "slices")
    assert not got.body[3]._forward_pre_hooks


class LazyCentre(LazyModuleMixin, nn.Module):
    def __init__(self):
        super().__init__()
        self.centre, self.calls, self.kept = nn.UninitializedBuffer(), 0, ["as it is"]

    def initialize_parameters(self, x):
        self.centre.materialize(x.shape[1:], dtype=x.dtype)
        self.centre.zero_()

    def forward(self, x):
        self.calls += 1
        self.centre.lerp_(x.detach().mean(0), 0.1)
        return x - self.centre.clone()


@pytest.mark.parametrize("arguments", [{}, {"size": 4}, {"memory": "4MiB"}], ids=str)
@pytest.mark.parametrize("layer", [nn.LazyBatchNorm1d, LazyCentre])
def test_a_lazy_layer_keeps_nothing_of_a_failed_attempt(layer, arguments):
    def train(most, *callbacks):
        torch.manual_seed(0)
        tail = nn.Sequential(nn.Linear(12, 12), Gate(most), nn.Tanh())
        return fit(Net(None, layer(), tail), points(12), *callbacks)

    got, want = train(4, MicroBatch(**arguments)), train(None)
    assert got.routes == ["recompute"]
    assert distance(got.moved, want.moved) < ROUNDING
    torch.testing.assert_close(got.module.state_dict(), want.module.state_dict())
    for name in ("calls", "kept"):
        assert getattr(got.module.body[3], name, None) == getattr(want.module.body[3], name, None)


def test_a_lazy_layer_that_is_never_called_is_left_with_its_own_hooks():
    module = Net(None, unused=nn.LazyLinear(3))
    hooks = dict(module.unused._forward_pre_hooks)
    make_trainer(MicroBatch(4)).fit(module, serve(points(12, 12)))
    gc.collect()
    assert module.unused._forward_pre_hooks == hooks


class Degree(tuple):
    """A value that is a tuple only by descent, as e3nn's `Irrep` is."""

    def __new__(cls, degree):
        return super().__new__(cls, (int(degree), 1))

    def __len__(self):
        raise NotImplementedError


class Power(nn.Linear):
    def __init__(self):
        super().__init__(12, 12, dtype=torch.float64)
        self.degrees, self.inner = [(Degree(2),)], nn.Tanh()

    def forward(self, x, degree):
        return self.inner(super().forward(x)) ** degree[0], degree


@pytest.mark.parametrize(
    ("options", "route"),
    [
        ({"size": 4}, "slices"),
        ({"size": 4, "recompute": True}, "recompute"),
        ({"checkpoint_activations": ["body.3"]}, "whole"),
    ],
)
def test_a_tuple_with_rules_of_its_own_may_be_kept_passed_and_returned(options, route):
    def step(m, batch):
        (x, y), degree = batch, Degree(3)
        hidden, same = m.body[3](m.body[:3](x), degree)
        assert same is degree
        m.body[3].degrees = [(Degree(2),)]
        return F.cross_entropy(m.body[4](hidden), y)

    def make():
        torch.manual_seed(0)
        return Net(step, Power())

    got, _ = fit_both(make, points(12, 12), MicroBatch(**options), route=route)
    assert route != "whole" or got.reports[-1].checkpointed


def test_a_batch_that_cannot_be_cut_is_told_what_it_needs():
    class Graph:
        x, y = points(4096)[0]

    def make():
        return Net(lambda m, graph: F.cross_entropy(m.body(graph.x), graph.y))

    with pytest.raises(SlicingError, match=r"does not fit.*register_splitter.*need"):
        fit(make(), [Graph()], MicroBatch(memory="256KiB"))


@pytest.mark.parametrize("options", [{}, {"memory": "1GiB"}, {"checkpoint_activations": ["body"]}])
def test_a_batch_with_a_nested_tensor_runs_whole(options):
    def train(*callbacks):
        module = Net(lambda m, batch: m.body[1:](batch).values().square().mean())
        nested = torch.nested.nested_tensor([x for x, _ in points(3, 5, 7, 4)], layout=torch.jagged)
        make_trainer(*callbacks).fit(module, DataLoader([nested] * 2, batch_size=None, collate_fn=unchanged))
        return weights(module)

    callback = MicroBatch(**options)
    assert distance(train(callback), train()) < ROUNDING
    assert callback.report.route == "whole"


class Experts(nn.Module):
    """The first expert takes 8 tokens at most, in the order of the batch or of each sample."""

    def __init__(self, across_samples):
        super().__init__()
        torch.manual_seed(1)
        self.experts, self.across_samples = nn.ModuleList([Witness(12, 12), nn.Linear(12, 12)]), across_samples

    def forward(self, x):
        wishes = torch.ones(len(x), 1, 2, dtype=torch.int64, device=x.device)
        kept = wishes.cumsum(0 if self.across_samples else 1)[:, 0, :1] <= 8
        return torch.where(kept, self.experts[0](x), self.experts[1](x))


@pytest.mark.parametrize(
    ("across_samples", "recompute", "route"),
    [(True, "auto", "recompute"), (True, True, "recompute"), (False, "auto", "slices")],
)
def test_a_capacity_that_only_the_whole_batch_fills_is_noticed(across_samples, recompute, route):
    callback = MicroBatch(4, recompute=recompute)
    fit_both(lambda: Net(None, Experts(across_samples)), points(24, 24), callback, route=route)


SCALE = [1.0]


class ReadsGlobal(nn.Linear):
    def forward(self, x):
        return super().forward(x * SCALE[0]).tanh()


@pytest.mark.parametrize("recompute", ["auto", True])
def test_a_submodule_that_reads_a_global_which_the_step_resets_runs_whole(recompute):
    def step(m, batch):
        hidden = m.body(batch[0])
        SCALE[0] = 2.0
        try:
            hidden = m.head(hidden)
        finally:
            SCALE[0] = 1.0
        return F.cross_entropy(hidden - hidden.mean(0), batch[1])

    def make():
        torch.manual_seed(1)
        return Net(step, head=ReadsGlobal(6, 6))

    got, _ = fit_both(make, points(12, 12, 12), MicroBatch(4, recompute=recompute), route="recompute")
    assert "other values" in got.reports[-1].whole_submodules["head"]


def test_a_named_block_whose_replay_differs_is_said_not_to_be_checkpointed(said):
    def step(m, batch):
        SCALE[0] = 2.0
        scores = m.body(batch[0])
        SCALE[0] = 1.0
        return F.cross_entropy(scores, batch[1])

    def train(*callbacks):
        torch.manual_seed(1)
        return fit(Net(step, nn.Sequential(ReadsGlobal(12, 12), nn.Linear(12, 12))), points(12, 12), *callbacks).moved

    assert distance(train(MicroBatch(checkpoint_activations=["body.3"])), train()) < ROUNDING
    assert sum("body.3.1` is not checkpointed: it gave other values" in line for line in said) == 1


class Tagged(torch.Tensor):
    """Takes any range on its first axis for samples, as MONAI's `MetaTensor` does."""

    def __getitem__(self, index):
        assert self.ndim > 1, "a flat tensor has no samples"
        return super().__getitem__(index)


def test_a_replay_is_compared_without_the_rules_of_a_subclass():
    def make():
        return Net(lambda m, batch: F.cross_entropy(m.body(batch[0].as_subclass(Tagged)), batch[1]))

    fit_both(make, points(12, 12), MicroBatch(4, recompute=True), route="recompute")


def test_the_hooks_that_a_compiler_registers_while_it_traces_do_not_rule_out_slices():
    def build():
        torch.manual_seed(0)
        return Net(None, torch.compile(nn.Sequential(nn.Linear(12, 12), nn.Tanh()), backend="aot_eager"))

    torch.compiler.reset()
    fit_both(build, points(20), MicroBatch(5), route="slices")


@pytest.mark.parametrize("inside", [False, True], ids=["in the step", "in a submodule"])
def test_modes_that_are_set_by_hand_do_not_outlast_a_shortage(inside):
    class Teacher(nn.Module):
        def __init__(self, most):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 6), Gate(most))

        def forward(self, x):
            return by_hand(self.layers, x) if inside else self.layers(x)

    def by_hand(layers, x):
        had_gradients, dtype = torch.is_grad_enabled(), torch.get_default_dtype()
        torch.set_grad_enabled(False), torch.set_default_dtype(torch.bfloat16)
        out = layers(x)
        torch.set_grad_enabled(had_gradients), torch.set_default_dtype(dtype)
        return out

    def step(m, batch):
        out = m.body(batch[0]) * torch.tensor(0.3)
        out = out + (m.teacher(batch[0]) if inside else by_hand(m.teacher, batch[0]))
        return (out @ out.T).square().mean()

    def train(most, *callbacks):
        torch.manual_seed(0)
        return fit(Net(step, teacher=Teacher(most)), points(12, 12), *callbacks)

    got, want = train(2, MicroBatch()), train(None)
    assert got.routes == ["recompute"] * 2
    assert distance(got.moved, want.moved) < ROUNDING


def test_a_shortage_that_the_step_raises_another_error_from_is_recovered_from():
    def step(m, batch):
        try:
            return F.cross_entropy(m.body(batch[0]), batch[1])
        except RuntimeError as error:
            raise ValueError("a bad batch") from error

    got = fit(Net(step, gate=Gate(4)), points(12, 12), MicroBatch(), route="slices")
    assert distance(got.moved, fit(Net(step), points(12, 12)).moved) < ROUNDING


def test_a_parametrization_that_a_failed_attempt_has_registered_is_undone():
    def step(m, batch):
        if not parametrize.is_parametrized(m.body[1]):
            parametrize.register_parametrization(m.body[1], "weight", nn.Tanh())
        return F.cross_entropy(m.body(batch[0]), batch[1])

    got = fit(Net(step, gate=Gate(4)), points(12, 12), MicroBatch(memory="4MiB"))
    assert got.routes[0] != "whole"
    assert distance(weights(got.module), weights(fit(Net(step), points(12, 12)).module)) < ROUNDING


def test_no_copy_is_kept_of_a_module_that_the_first_step_makes():
    made, living = [], []

    def step(m, batch):
        if not hasattr(m, "teacher"):
            m.teacher = copy.deepcopy(m.body[3]).requires_grad_(False)
            made.append(weakref.ref(m.teacher))
        hidden = m.body[:3](batch[0])
        return (m.body[3](hidden) - 0.5 * m.teacher(hidden)).square().mean()

    def count(*_):
        gc.collect()
        living.append(sum(reference() is not None for reference in made))

    make_trainer(MicroBatch(4), LambdaCallback(on_train_batch_end=count)).fit(Net(step), serve(points(12, 12)))
    assert len(made) > 1
    assert living == [1, 1]


@pytest.mark.parametrize("recompute", [False, True])
def test_an_iterator_of_a_submodule_advances_once_for_each_batch(recompute):
    class Alternating(nn.Module):
        def __init__(self):
            super().__init__()
            self.scales = itertools.cycle([0.5, 1, 2, 3, 4])

        def forward(self, x):
            return x * next(self.scales)

    route, callback = "recompute" if recompute else "slices", MicroBatch(recompute=recompute)
    got = fit(Net(None, Alternating(), Gate(4)), points(12, 12, 12), callback, route=route)
    assert distance(got.moved, fit(Net(None, Alternating()), points(12, 12, 12)).moved) < ROUNDING
    assert next(got.module.body[3].scales) == 3
