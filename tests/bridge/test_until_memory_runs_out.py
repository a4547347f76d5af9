"""A batch that fits is stock Lightning's, and one whose backward pass fails ends as if it had not."""

import copy

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from slicewise import MicroBatch, SlicingError
from tests.support import ROUNDING, Gate, Net, assert_same_logs, classify, distance, fit, mixed, out_of_memory, points

EVENTS = (
    *("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
    *("on_train_batch_end", "on_validation_batch_end"),
)


class Validated(Net):
    def validation_step(self, batch, batch_idx):
        self.step(self, batch)


def events(*callbacks, gate=None, **options):
    seen = []

    def step(module, batch):
        gradient = module.body[1].weight.grad
        seen.append((len(batch[0]), gradient is not None and float(gradient.sum())))
        loss = classify(module, batch)
        if loss.requires_grad and gate is None:
            loss.register_hook(lambda _: seen.append("backward"))
        return loss

    listener = type("Listener", (L.Callback,), {name: lambda *_, name=name: seen.append(name) for name in EVENTS})
    module = Validated(step, gate or nn.Identity())
    run = fit(module, points(*[19] * 6, 11), *callbacks, listener(), validation=points(), **options)
    return seen, run


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("arguments", [{}, {"memory": "1GiB"}, {"size": 19}])
def test_the_step_is_called_once_and_finds_what_it_finds_in_stock_lightning(arguments, accumulate):
    (got, ours), (want, stock) = (
        events(*c, accumulate_grad_batches=accumulate) for c in ([MicroBatch(**arguments)], [])
    )
    assert got == want
    assert torch.equal(ours.moved, stock.moved)
    assert [(report.step, report.sizes) for report in ours.reports] == [
        (batch // accumulate, (19 if batch < 6 else 11,)) for batch in range(7)
    ]


def test_hooks_are_called_once_when_backward_fails():
    (got, ours), (want, stock) = events(MicroBatch(), gate=Gate(10, "backward")), events(gate=Gate())
    assert [event for event in got if event in EVENTS] == [event for event in want if event in EVENTS]
    assert ours.routes[0] == "slices"
    assert distance(ours.moved, stock.moved) < ROUNDING


class Limit(L.Callback):
    """From some batch on, backward fails at the module's last gate on more than 10 rows."""

    def __init__(self, start):
        self.start = start

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        gate = [layer for layer in module.modules() if isinstance(layer, Gate)][-1]
        gate.allow(10 if batch_idx >= self.start else None)


def fail_in_backward(build, start, *callbacks, batches=6, route="slices", bound=ROUNDING, data=None, **options):
    data = data or points(*[19] * batches)
    want = fit(build(), data, *copy.deepcopy(callbacks), **options)
    got = fit(build(), data, MicroBatch(), Limit(start), *callbacks, **options)
    assert got.routes[: start + 1] == ["whole"] * start + [route]
    assert got.reports[start].rejected[0].cause == "out of memory"
    assert distance(got.moved, want.moved) < bound
    return got, want


def gated(step=None, kind=Net, **attributes):
    return lambda: kind(step, Gate(phase="backward"), **copy.deepcopy(attributes))


def logging(module, batch):
    module.log("total", loss := classify(module, batch), on_step=False, on_epoch=True, reduce_fx="sum")
    return loss


@pytest.mark.parametrize("start", [0, 1, 4, 5])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_gradients_and_logs_count_once(start, accumulate):
    assert_same_logs(*fail_in_backward(gated(logging), start, accumulate_grad_batches=accumulate))


def test_a_scaler_and_clipping():
    def build():
        return Net(None, Gate(phase="backward"), dtype=torch.float32)

    data, runs = points(*[19] * 4, dtype=torch.float32), []
    for callbacks in ([], [MicroBatch(), Limit(1)]):
        options = {"plugins": [mixed("16-mixed", 256)], "gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
        runs.append(fit(build(), data, *callbacks, **options))
    assert runs[1].routes[:2] == ["whole", "slices"]
    assert distance(runs[1].moved, runs[0].moved) < 1e-2


@pytest.mark.parametrize("start", [0, 4])
def test_gradients_that_are_zeroed_in_place(start):
    class Zeroing(Net):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    fail_in_backward(gated(kind=Zeroing), start)


@pytest.mark.parametrize("start", [1, 5])
def test_a_weight_that_reentrant_checkpoints_share_under_accumulation(start):
    def step(m, batch):
        hidden = m.body[:3](batch[0])
        hidden = checkpoint(m.shared, m.body[3](checkpoint(m.shared, hidden, use_reentrant=True)), use_reentrant=True)
        return F.cross_entropy(m.body[4](hidden), batch[1])

    fail_in_backward(gated(step, shared=nn.Linear(12, 12)), start, accumulate_grad_batches=2)


@pytest.mark.parametrize("start", [0, 4])
def test_a_hook_on_a_weight_sees_each_gradient_once(start):
    def build():
        module, seen = Net(None, Gate(phase="backward")), []
        module.seen = lambda: seen
        module.body[-1].weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        return module

    got, want = fail_in_backward(build, start)
    torch.testing.assert_close(got.module.seen(), want.module.seen())


@pytest.mark.parametrize("start", [0, 4])
def test_weights_that_are_updated_as_their_gradients_arrive(start):
    def update(weight):
        weight.data -= weight.grad
        weight.grad = None

    def build():
        module = Net(None, Gate(phase="backward"))
        module.body[-1].weight.register_post_accumulate_grad_hook(update)
        return module

    fail_in_backward(build, start)


class Averaging(L.Callback):
    """Moves a teacher, which the step reads, towards its student."""

    count = 0

    def on_before_zero_grad(self, trainer, module, optimizer):
        self.count += 1
        module.teacher.weight.data.lerp_(module.body[1].weight.data.repeat(1024, 1), 1 / (1 + self.count))


@pytest.mark.parametrize("start", [0, 4])
def test_a_hook_that_edits_the_module_takes_effect_once(start):
    def step(m, batch):
        return classify(m, batch) + F.mse_loss(m.body[:2](batch[0]), m.teacher(batch[0])[:, :12])

    averaging = Averaging()
    got, want = fail_in_backward(gated(step, teacher=nn.Linear(4, 12288).requires_grad_(False)), start, averaging)
    assert averaging.count == 6
    torch.testing.assert_close(got.module.teacher.weight, want.module.teacher.weight)


def test_a_tensor_outside_the_module_gets_its_gradient_once():
    def run(*callbacks):
        scale = torch.ones((), dtype=torch.float64, requires_grad=True)
        module = Net(lambda m, b: F.cross_entropy(m.body(b[0]) * scale, b[1]), Gate(phase="backward"))
        fit(module, points(*[19] * 6), *callbacks)
        return scale.grad

    torch.testing.assert_close(run(MicroBatch(), Limit(4)), run())


def test_a_step_that_edits_its_batch_gets_it_back():
    fail_in_backward(gated(lambda m, batch: classify(m, (batch[0].mul_(2), batch[1]))), 4)


@pytest.mark.parametrize(("owner", "first"), [("body.1", 0), ("", 5)])
def test_the_modules_own_attributes_and_those_that_earlier_batches_changed_are_saved(owner, first):
    def step(m, batch):
        layer = m.get_submodule(owner)
        if m.global_step >= first:
            layer.calls = getattr(layer, "calls", 0) + 1
        return classify(m, batch) / getattr(layer, "calls", 1)

    got, _ = fail_in_backward(gated(step), 5)
    assert got.module.get_submodule(owner).calls == 6 - first


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m: setattr(m.body[1], "late", 1), "body.1.late"),
        (lambda m: m.table.fill(1), "table"),
        (lambda m: m.bank.add_(1), "bank"),
        (lambda m: m.body[1].bias.detach().add_(1), "body.1.bias"),
    ],
)
def test_a_first_change_in_a_batch_that_fails_ends_the_run_and_is_named(change, name):
    def step(m, batch):
        if m.global_step == 4:
            change(m)
        return classify(m, batch)

    module = gated(step, table=np.zeros(200_000))()
    module.register_buffer("bank", torch.zeros(2**15))
    with pytest.raises(SlicingError, match=f"`{name}` has changed"):
        fit(module, points(*[19] * 6), MicroBatch(), Limit(4))
    assert module.global_step == 4


def test_a_setting_that_a_callback_gives_a_layer_before_the_batch_that_fails():
    class Sharpening(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            module.sharp.beta = 2.0 if batch_idx >= 4 else module.sharp.beta

    def step(m, batch):
        return m.sharp(m.body(batch[0])).mean()

    fail_in_backward(gated(step, sharp=nn.Softplus()), 4, Sharpening())


def test_a_layer_that_is_unfrozen_in_the_batch_that_fails():
    class Unfreezing(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            module.body[1].requires_grad_(batch_idx >= 4)

    fail_in_backward(gated(), 4, Unfreezing())


def test_rows_of_a_large_buffer_are_put_back():
    def step(m, batch):
        m.bank[:2] += 1
        return classify(m, batch)

    def build():
        module = gated(step)()
        module.register_buffer("bank", torch.zeros(2**15))
        return module

    got, _ = fail_in_backward(build, 4)
    assert got.module.bank[:3].tolist() == [6, 6, 0]


def test_lazy_layers_get_stocks_weights_when_memory_runs_out_between_them():
    def build():
        return Net(None, nn.LazyLinear(12), Gate(), nn.LazyLinear(12))

    ours = build()
    ours.body[4].allow(10)
    got = fit(ours, points(), MicroBatch())
    assert distance(got.moved, fit(build(), points()).moved) < ROUNDING
    assert got.routes[0] == "slices"


def test_a_shortage_in_a_hook_after_backward_is_explained():
    class Greedy(Net):
        on_after_backward = out_of_memory

    with pytest.raises(SlicingError, match="hook after backward"):
        fit(Greedy(), points(), MicroBatch())


@pytest.mark.parametrize("start", [0, 4])
def test_all_that_a_hook_does_is_done_once(start):
    class Busy(L.Callback):
        def on_before_zero_grad(self, trainer, module, optimizer):
            gradient = module.body[1].weight.grad
            module.norms.append(gradient is not None and float(gradient.norm()))
            module.count += 1
            module.draws += torch.rand(())
            notes.append(module.count)

    notes = []
    got, want = fail_in_backward(gated(norms=[], count=0, draws=torch.zeros(())), start, Busy())
    assert notes == [*range(1, 7)] * 2
    assert got.module.norms == pytest.approx(want.module.norms)
    assert got.module.draws == want.module.draws


@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
def test_what_a_hook_on_a_weight_adds_up_on_the_module_is_kept(kind):
    def build():
        module = Net(None, Gate(phase="backward"), importance=torch.zeros(6, 12, dtype=torch.float64))

        def add(given):
            module.importance += (given.grad if isinstance(given, nn.Parameter) else given).abs()

        getattr(module.body[-1].weight, kind)(add)
        return module

    got, want = fail_in_backward(build, 4, accumulate_grad_batches=3)
    torch.testing.assert_close(got.module.importance, want.module.importance)


def test_a_hook_that_works_on_the_graph_gets_that_of_each_attempt():
    class Halving(Net):
        def on_before_backward(self, loss):
            self.count += 1
            loss.register_hook(lambda gradient: gradient / 2)

    got, _ = fail_in_backward(gated(kind=Halving, count=0), 4)
    assert got.module.count == 6


def test_a_shortage_in_the_middle_of_a_hook_ends_the_run():
    class Greedy(Net):
        on_before_zero_grad = out_of_memory

    with pytest.raises(SlicingError, match=r"Greedy.on_before_zero_grad.*a part of its work"):
        fit(Greedy(), points(), MicroBatch())
