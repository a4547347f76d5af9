"""A checkpointed step has stock's bits, whatever its blocks do."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torchmetrics import SumMetric

from slicewise.errors import Notices
from slicewise.layers.logits.head import DeferredHeads
from slicewise.rejection import Restart
from slicewise.replay.savings import Savings
from tests.replay.steps import (
    WIDTH,
    Block,
    Probe,
    assert_same,
    assert_saves_like_stock,
    deep,
    manage,
    outcome,
    squares,
)

X = torch.randn(512, WIDTH, generator=torch.Generator().manual_seed(0))
WIDE = 4 * WIDTH


class Function(nn.Module):
    """A layer that is `function(self, x)`, with some attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDE))

    def forward(self, x):
        self.centre.data.lerp_(x.detach().mean(0), 0.5)
        return x - self.centre


def count(self, x):
    self.calls += 1
    self.seen.append(self.calls)
    return x * self.calls


MIDDLES = {
    "dropout": lambda: nn.Dropout(0.3),
    "batch norm": lambda: nn.BatchNorm1d(WIDE),
    "cumulative batch norm": lambda: nn.BatchNorm1d(WIDE, momentum=None),
    "in-place activation": lambda: nn.ReLU(inplace=True),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDE, WIDE)),
    "spectral norm by hook": lambda: nn.utils.spectral_norm(nn.Linear(WIDE, WIDE)),
    "a buffer that it updates and reads": Drifting,
    "a counter": lambda: Function(count, calls=0, seen=[]),
    "Python's generator": lambda: Function(lambda _, x: x * random.random()),
    "NumPy's generator": lambda: Function(lambda _, x: x * np.random.rand()),
    "its own generator": lambda: Function(
        lambda self, x: x * torch.rand(WIDE, generator=self.chance), chance=torch.Generator()
    ),
    "its own checkpoint": lambda: Function(lambda _, x: checkpoint(F.dropout, x.sin(), use_reentrant=False)),
    "its own reentrant checkpoint": lambda: Function(lambda _, x: checkpoint(F.dropout, x.sin(), use_reentrant=True)),
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_a_block_with_state_or_chance_gives_stocks_bits_step_after_step(middle):
    model = deep(MIDDLES[middle])
    stock, activations = copy.deepcopy(model), manage(model, checkpoint=True)

    def twice(model):
        return model(X).square().mean() + model(2 * X).abs().mean()

    for _ in range(2):
        assert_same(outcome(model, twice, activations.applied(activations.forced)), outcome(stock, twice))
    assert Probe(model, twice)(activations.applied(activations.forced)).peak < 0.6 * Probe(stock, twice)().peak


def test_counters_lists_metrics_and_logs_see_one_call():
    logged = []

    class Model(nn.Sequential):
        def log(self, value):
            logged.append(value)

    def report(self, x):
        self.metric.update(1.0)
        self.parent().log("called")
        return count(self, x)

    model = Model(*deep(lambda: Function(report, calls=0, seen=[], metric=SumMetric(), parent=lambda: model)))
    activations = manage(model, checkpoint=True)
    outcome(model, squares(X), activations.applied(activations.forced))
    middles = [block.body[1] for block in model[1:]]
    assert [(m.calls, m.seen, m.metric.compute()) for m in middles] == [(1, [1], 1)] * 4
    assert logged == ["called"] * 4


def test_hooks_that_look_on_fire_once_and_hooks_that_take_part_are_repeated():
    model, seen = deep(), []
    for block in model[1:]:
        block.register_forward_hook(lambda *_: seen.append("block"))
        block.body[0].register_forward_hook(lambda *_: seen.append("layer"))
        block.body[0].register_forward_hook(lambda _, __, output: 2 * output)
    assert_saves_like_stock(model, squares(X), checkpoint=True)
    activations = manage(model, checkpoint=True)
    seen.clear()
    outcome(model, squares(X), activations.applied(activations.forced))
    assert seen == ["layer", "block"] * 4


@pytest.mark.parametrize("returns", [False, True])
def test_a_hook_with_keywords_that_is_removed_before_backward(returns):
    class Steered(nn.Module):
        def forward(self, x, gain=1.0):
            return gain * x

    def steer(layer, args, kwargs):
        kwargs["gain"] = 2.0
        return (args, kwargs) if returns else None

    def loss(model):
        handles = [block.body[1].register_forward_pre_hook(steer, with_kwargs=True) for block in model[1:]]
        value = squares(X)(model)
        for handle in handles:
            handle.remove()
        return value

    assert_saves_like_stock(deep(Steered), loss, checkpoint=True)


def test_a_list_that_grows_after_it_was_passed():
    class Reader(Block):
        def forward(self, features):
            return super().forward(sum(features) / len(features))

    def loss(model):
        features = [X]
        for layer in model:
            features.append(layer(features))
        return features[-1].square().mean()

    assert_saves_like_stock(nn.ModuleList(Reader() for _ in range(4)), loss, checkpoint=True)


def test_a_key_value_cache_is_filled_once():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0)
    tokens, caches = torch.randint(32, (1, 64)), []

    def loss(model):
        output = model(tokens, labels=tokens, use_cache=True)
        caches.append(output.past_key_values)
        return output.loss

    assert_saves_like_stock(transformers.GPT2LMHeadModel(config), loss, checkpoint=True)
    assert caches[0].get_seq_length() == 64


def test_a_flat_stack_is_checkpointed_in_runs():
    layers = [layer for _ in range(12) for layer in (nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(True))]
    assert_saves_like_stock(nn.Sequential(*layers), squares(X), 0.6, checkpoint=True)


def test_a_run_ends_where_its_layers_do_not_follow_each_other():
    def loss(model):
        x = model[1](model[0](X))
        x.mul_(2)
        return model[3](model[2](x) + 1).square().mean()

    model = nn.ModuleList(Block(nn.Dropout()) for _ in range(4))
    assert_saves_like_stock(model, loss, savings=Savings((("0", "1", "2", "3"),)), share=1)


def test_a_block_that_is_called_many_times():
    def loss(model):
        x = X
        for _ in range(6):
            x = model[0](x)
        return x.square().mean()

    assert_saves_like_stock(nn.Sequential(Block(nn.BatchNorm1d(WIDE))), loss, 0.5, checkpoint=(Block,))


def test_autocast_and_the_choice_of_attention_kernel_hold_in_the_replay():
    def attend(_, x):
        x = x.view(4, 2, -1, WIDE)
        return F.scaled_dot_product_attention(x, x, x).view(-1, WIDE)

    def loss(model):
        with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
            return squares(X)(model)

    assert_saves_like_stock(deep(lambda: Function(attend)), loss, checkpoint=True)


def test_double_backward():
    def loss(model):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return slope.square().mean()

    assert_saves_like_stock(deep(lambda: nn.Dropout(0.3)), loss, 1.3, checkpoint=True)


def test_a_retained_graph_is_replayed_for_each_backward():
    def loss(model):
        output = model(X)
        output.abs().mean().backward(retain_graph=True)
        return output.square().mean()

    assert_saves_like_stock(deep(lambda: nn.Dropout(0.3)), loss, checkpoint=True)


@pytest.mark.parametrize("ghost", [None, 64])
def test_backward_after_the_block_has_ended_and_the_model_has_changed_its_mode(ghost):
    def run(model, checkpoint):
        activations = manage(model, ghost=ghost, checkpoint=checkpoint)

        def loss(model):
            with activations._norms.whole(len(X)), activations.applied(activations.forced):
                value = squares(X)(model)
            model.eval()
            return value

        result = outcome(model, loss)
        return result, Probe(model.train(), loss)().peak

    model = deep(lambda: nn.Sequential(nn.BatchNorm1d(WIDE), nn.Dropout()))
    (want, whole), (got, peak) = run(copy.deepcopy(model), False), run(model, True)
    assert_same(got, want)
    assert peak < 0.6 * whole


def test_slices_pool_their_statistics_once():
    def run(model, checkpoint):
        activations = manage(model, checkpoint=checkpoint)
        with activations._norms.pooled(), activations.applied(activations.forced):
            for part in X.split(256):
                with activations._norms.slice(len(part)):
                    squares(part)(model).backward()
        assert not activations.refusals.reasons
        return [parameter.grad for parameter in model.parameters()], dict(model.named_buffers())

    model = deep(lambda: nn.BatchNorm1d(WIDE))
    assert_same(run(copy.deepcopy(model), True), run(model, False))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_checkpoints_our_blocks_itself(reentrant):
    def loss(model):
        x = model[0](X)
        for block in model[1:]:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x.square().mean()

    assert_saves_like_stock(deep(lambda: nn.Dropout(0.3)), loss, 1.1, checkpoint=True)


def test_deferred_logits_pass_through():
    model, labels = nn.Sequential(*deep(), nn.Linear(WIDTH, 100)), torch.randint(100, (512,))

    def loss(model):
        with DeferredHeads(model, ["5"], Notices()).installed():
            return F.cross_entropy(model(X), labels)

    blocks = (("1",), ("2",), ("3",), ("4", "5"))
    assert_saves_like_stock(model, loss, 0.8, savings=Savings(blocks))


@pytest.mark.parametrize("where", ["model", "blocks", "function"])
def test_a_compiled_model(where):
    model = deep(lambda: nn.Dropout(0.3))
    stock, graphs = copy.deepcopy(model), []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    for part in {"model": [model], "blocks": model[1:], "function": []}[where]:
        part.compile(backend=backend, fullgraph=where == "model")
    loss = torch.compile(squares(X), backend=backend) if where == "function" else squares(X)
    activations = manage(model, checkpoint=True)
    replays = []
    activations.refusals.fail_if = lambda block, *_: replays.append(block)
    for _ in range(2):
        assert_same(outcome(model, loss, activations.applied(activations.forced)), outcome(stock, squares(X)))
    assert len(replays) == 8
    assert graphs or where == "function"
    assert_same(outcome(model, loss), outcome(stock, squares(X)))
    assert graphs


def edit_weight(self, x):
    self.inner.weight.data.mul_(0.5)
    return self.inner(x)


@pytest.mark.parametrize("fault", ["input", "parameter"])
def test_a_block_that_edits_in_place_is_not_replayed(fault):
    class Editing(Block):
        def forward(self, x):
            return super().forward(x.mul_(0.5) if fault == "input" else x)

    middles = [Function(edit_weight, inner=nn.Linear(WIDE, WIDE)) if fault == "parameter" else None for _ in range(3)]
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *map(Editing, middles))
    stock, activations = copy.deepcopy(model), manage(model, checkpoint=True)
    for _ in range(2):
        assert_same(outcome(model, squares(X), activations.applied(activations.forced)), outcome(stock, squares(X)))
    (reason,) = activations.refusals.reasons.values()
    assert fault in reason


def test_a_block_that_calls_a_collective_is_not_replayed(tmp_path):
    calls = []

    def communicate(_, x):
        calls.append(torch.distributed.all_reduce(torch.ones(1)))
        return x

    model = deep(lambda: Function(communicate))
    activations = manage(model, checkpoint=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        outcome(model, squares(X), activations.applied(activations.forced))
    finally:
        torch.distributed.destroy_process_group()
    assert len(calls) == 4


@pytest.mark.parametrize("hidden", ["values", "operations"])
def test_a_replay_that_differs_raises_and_the_next_step_is_right(hidden):
    numbers = []

    def unrepeatable(_, x):
        numbers.append(len(numbers) + 1)
        if hidden == "values":
            return x + numbers[-1]
        return x if len(numbers) <= 4 else x[:, :1].sin() + x

    model = deep(lambda: Function(unrepeatable))
    stock, activations = copy.deepcopy(model), manage(model, checkpoint=True)
    with pytest.raises(Restart, match="checkpoint_activations"):
        outcome(model, squares(X), activations.applied(activations.forced))
    numbers.clear()
    got = outcome(model, squares(X), activations.applied(activations.forced))
    numbers.clear()
    assert_same(got, outcome(stock, squares(X)))


def test_a_parameter_that_changes_before_backward_is_an_error():
    model = deep()
    activations = manage(model, checkpoint=True)
    with activations.applied(activations.forced):
        loss = squares(X)(model)
        with torch.no_grad():
            model[2].body[0].bias.add_(1)
        with pytest.raises(Restart, match="changed in place"):
            loss.backward()


def test_nothing_is_left_on_the_model_or_waits_for_the_garbage_collector():
    model, x = deep(lambda: nn.BatchNorm1d(WIDE)), X.clone()
    before = [set(vars(layer)) for layer in model.modules()]
    activations, storage = manage(model, checkpoint=True), weakref.ref(x.untyped_storage())
    gc.disable()
    try:
        with activations.applied(activations.forced), activations.applied(activations.forced):
            meter = Probe(model, squares(x))()
        del x
        assert (storage(), meter.level) == (None, 0)
    finally:
        gc.enable()
    assert [set(vars(layer)) for layer in model.modules()] == before


def test_inner_savings_take_the_place_of_outer_ones():
    model = deep()
    activations, probe = manage(model, checkpoint=True), Probe(model, squares(X))
    whole = probe().peak
    with activations.applied(activations.forced):
        assert probe(activations.applied(Savings())).peak == whole
        assert probe().peak < probe(activations.applied(Savings((("1",),)))).peak < whole


def test_a_shortage_at_the_last_tensor_of_a_replay_is_not_taken_for_its_end(monkeypatch):
    def short(tensor):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    model = nn.Sequential(Function(lambda _, x: x.sin().cos()), nn.Linear(WIDTH, WIDTH))  # it drops one tensor
    with manage(model).applied(Savings((("0",),))):
        loss = model(X.clone().requires_grad_()).sum()
        monkeypatch.setattr("slicewise.replay.checkpointed.excerpt_of", short)
        with pytest.raises(torch.OutOfMemoryError):
            loss.backward()
