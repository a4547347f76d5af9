"""After a batch in slices, the module and the batch are as one call would have left them."""

from collections import deque
from dataclasses import dataclass

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slicewise import MicroBatch, SlicingError
from tests.proof.steps import ONE_CALL, SLICES, assert_same, each, like_stock, mean, reason, train, with_column
from tests.support import ROUNDING, Gate, Net, classify, distance, fit, make_trainer, out_of_memory, points, serve

# The first value, the new one from it and from the samples' losses, and the route.
ASSIGNED = {
    "a counter": (0, lambda old, e: old + 1, SLICES),
    "a setting": (1.0, lambda old, e: 0.9 * old, SLICES),
    "the best loss": (9.0, lambda old, e: min(old, e.mean().item()), SLICES),
    "a moving average": (torch.zeros(()), lambda old, e: 0.9 * old + 0.1 * e.mean(), SLICES),
    "rows": (None, lambda old, e: {"each": e, "mean": e.mean()}, SLICES),
    "a bank of rows": (torch.zeros(1), lambda old, e: torch.cat([e, old.to(e)])[:8], ONE_CALL),
    "an array that counts samples": (np.zeros(2), lambda old, e: old + len(e), ONE_CALL),
    "a count of samples": (0, lambda old, e: old + len(e), SLICES),
    "a running sum": (1e6, lambda old, e: old + e.mean().item() * len(e), SLICES),
    "a pointer into a ring": (0, lambda old, e: (old + len(e)) % 7, ONE_CALL),
}
EDITED = {
    "a counter": (torch.zeros(()), lambda own, e: own.add_(1), SLICES),
    "a counter through data": (torch.zeros(()), lambda own, e: own.data.add_(1), SLICES),
    "a counter in a dictionary": ({"calls": 0}, lambda own, e: own.update(calls=own["calls"] + 1), SLICES),
    "a count of samples": (torch.zeros(()), lambda own, e: own.add_(len(e)), ONE_CALL),
    "a moving average": (torch.zeros(()), lambda own, e: own.lerp_(e.mean().to(own), 0.1), ONE_CALL),
    "a list": ([], lambda own, e: own.append((e, e.mean(), e.sum().item())), SLICES),
    "a list of words": ([], lambda own, e: own.extend(["seen"] * len(e)), ONE_CALL),
    "recent numbers": (deque(maxlen=2), lambda own, e: own.append(e.mean().item()), SLICES),
    "recent tensors": (deque(maxlen=2), lambda own, e: own.append(e.mean()), SLICES),
    "a set of sizes": (set(), lambda own, e: own.add(len(e)), ONE_CALL),
}


@pytest.mark.parametrize("name", ASSIGNED)
def test_an_attribute_gets_the_value_of_the_whole_batch(name):
    first, new, route = ASSIGNED[name]

    def step(m, x, y):
        m.kept = new(m.kept, (losses := each(m, x, y)).detach())
        return losses.mean()

    like_stock(step, route, points(15, 15), kept=first)


@pytest.mark.parametrize("name", EDITED)
def test_an_edit_in_place_is_that_of_the_whole_batch(name):
    first, edit, route = EDITED[name]

    def step(m, x, y):
        edit(m.kept, (losses := each(m, x, y)).detach())
        return losses.mean()

    like_stock(step, route, points(15, 15), kept=first)


def test_a_set_gets_the_names_of_all_samples():
    def step(m, x, y, names):
        m.seen.update(names)
        return mean(m, x, y)

    like_stock(step, ONE_CALL, with_column(lambda at, n: [f"{at}.{i}" for i in range(n)], 13, 12), seen=set())


@pytest.mark.parametrize("by", ["a total", "a list"])
def test_a_change_that_one_slice_makes_and_the_next_takes_back(by):
    def step(m, x, y, flags):
        loss = mean(m, x, y)
        m.body[3].gain = 1 + (sum(flags) if by == "a list" else int((x[:, 0] > 50).sum())) % 2
        return loss

    class Gain(nn.Sequential):
        def forward(self, x):
            return self.gain * x

    batches = with_column(lambda at, n: [0, 0, 1, 0, 1, 0, 0, 0], 8)
    batches[0][0][[2, 4], 0] = 60
    layer = Gain(nn.Identity())
    layer.gain = 1
    like_stock(step, None, batches, 2, middle=[layer])


def test_each_slice_finds_the_state_that_the_batch_found():
    def step(m, x, y):
        out = m.body(x)
        last, m.centre, m.calls = m.centre, out.detach().mean(0), m.calls + 1
        return F.cross_entropy((out - last) / m.calls, y)

    like_stock(step, SLICES, points(13, 12, 12), centre=0, calls=0)


def test_an_attribute_that_is_set_once_from_the_batch():
    def step(m, x, y):
        if m.centre is None:
            m.centre = x.mean(0)
        return mean(m, x - m.centre, y)

    like_stock(step, [ONE_CALL, SLICES], centre=None)


@pytest.mark.parametrize("value", [dict, (1, 2), torch.ones(3)], ids=["class", "tuple", "tensor"])
def test_an_attribute_that_the_first_call_creates(value):
    def step(m, x, y):
        if not hasattr(m, "cached"):
            m.cached, m.seen = value, {"calls": 0}
        m.seen["calls"] += 1
        return mean(m, x, y) * m.seen["calls"]

    assert like_stock(step, SLICES).module.seen == {"calls": 2}


@pytest.mark.parametrize("bulky", [np.zeros((2, 70_000)), [[0] for _ in range(70)]], ids=["array", "members"])
def test_a_late_first_edit_of_bulky_state_counts_once(bulky):
    def step(m, x, y):
        if m.global_step == 5:
            m.bulky[1][0] += 1
        return mean(m, x, y)

    like_stock(step, SLICES, points(*[6] * 6), 3, bulky=bulky)


def test_a_late_edit_of_the_weights_is_made_once():
    def step(m, x, y):
        if m.global_step == 1:
            m.body[1].weight.data.mul_(0.5)
        return mean(m, x, y)

    like_stock(step, [SLICES, ONE_CALL])


def test_spectral_norm_iterates_once_for_a_batch():
    like_stock(mean, SLICES, middle=[nn.utils.parametrizations.spectral_norm(nn.Linear(12, 12))])


def test_a_slice_does_not_stop_the_trainer_for_its_own_loss():
    def step(m, x, y):
        if (loss := mean(m, x, y)) < 1.7:
            m.trainer.should_stop = True
        return loss

    like_stock(step, SLICES, points(6, 6, 6), 2)


def test_a_slice_does_not_freeze_a_weight_for_its_own_loss():
    def step(m, x, y):
        m.body[1].weight.requires_grad_(bool((loss := mean(m, x, y)) > 1.8))
        return loss

    assert set(like_stock(step, None, points(15, 15)).routes) <= {SLICES, ONE_CALL}


def in_slices_only(step):
    return Net(lambda m, batch: out_of_memory() if len(batch[0]) > 5 else step(m, *batch), scores=torch.zeros(6))


def test_an_overwritten_attribute_needs_no_room_for_one_call():
    def step(m, x, y):
        m.scores = (out := m.body(x)).detach()
        return F.cross_entropy(out, y)

    got, want = fit(in_slices_only(step), points(12), MicroBatch(5), route=SLICES), train(step, points(12))
    assert distance(got.moved, want.moved) < ROUNDING
    assert_same(got.module.scores, want.module.scores, "scores")


def test_state_that_slices_cannot_give_is_refused_where_one_call_does_not_fit():
    def step(m, x, y):
        out = m.body(x)
        m.scores = out.detach().median(0).values
        return F.cross_entropy(out, y)

    with pytest.raises(SlicingError, match="`median` at"):
        fit(in_slices_only(step), points(12), MicroBatch(5))


@dataclass(eq=False)
class Later(L.Callback):
    """Keeps each batch as the step has left it."""

    batches: list

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches.append(list(batch))


@pytest.mark.parametrize(
    ("edit", "route"),
    [
        (lambda x, w: x.mul_(2), SLICES),
        (lambda x, w: x.sub_(x.mean(0)), ONE_CALL),
        (lambda x, w: np.divide(w, w.sum(), out=w), ONE_CALL),
    ],
    ids=["each sample", "a statistic", "an array"],
)
def test_an_edit_of_the_batch(edit, route):
    def step(m, x, y, w):
        edit(x, w)
        return (each(m, x, y) * torch.from_numpy(w).to(x)).sum() / 50

    batches, seen = with_column(lambda at, n: np.arange(1.0, n + 1), 13, 12), [Later([]), Later([])]
    got, want = train(step, batches, MicroBatch(5), seen[0]), train(step, batches, seen[1])
    assert distance(got.moved, want.moved) < ROUNDING
    assert_same(seen[0].batches, seen[1].batches, "batches")
    assert got.routes == [route] * 2


@pytest.mark.parametrize("arguments", [{"size": 5}, {"memory": "1GiB"}], ids=str)
@pytest.mark.parametrize("call", [1, 2])
def test_an_error_that_happens_once_is_not_swallowed(arguments, call):
    calls = []

    def step(m, batch):
        calls.append(None)
        if len(calls) == call:
            raise OSError("the disk went away")
        return classify(m, batch)

    with pytest.raises(OSError, match="went away"):
        fit(Net(step), points(), MicroBatch(**arguments))


def test_a_step_that_fails_on_one_slice_is_called_once():
    def step(m, x, y, names):
        if "long" not in names:
            raise ValueError("only short samples")
        return mean(m, x, y)

    got = like_stock(step, ONE_CALL, with_column(lambda at, n: ["long"] * 4 + ["short"] * 8, 12, 12), 4)
    assert reason(got).cause == "step error"


def test_a_hook_that_lists_the_sizes_of_calls_is_told_the_truth():
    class Sizes:
        def __init__(self):
            self.seen = []

        def __call__(self, layer, args):
            self.seen.append(len(args[0]))

    module = Net(sizes=Sizes())
    module.body[1].register_forward_pre_hook(module.sizes)
    fit(module, points(13), MicroBatch(5), route=SLICES)
    assert module.sizes.seen == [5, 4, 4]


@pytest.mark.parametrize("place", [nn.ModuleList, list])
@pytest.mark.parametrize("trains", [True, False])
def test_a_layer_that_the_first_step_makes_and_keeps(place, trains):
    def step(m, x, y):
        if not m.late:
            torch.manual_seed(0)
            m.late.append(nn.Linear(6, 6, dtype=x.dtype))
            if trains:
                m.optimizers().add_param_group({"params": m.late[0].parameters()})
        out = m.body(x)
        with torch.set_grad_enabled(trains):
            extra = m.late[0](out)
        return F.cross_entropy(out + extra, y)

    got, want = (train(step, points(12, 12), *own, late=place()) for own in ([MicroBatch(4)], []))
    assert got.routes[0] == (ONE_CALL if trains else SLICES)
    torch.testing.assert_close(got.module.late[0].state_dict(), want.module.late[0].state_dict())
    torch.testing.assert_close(got.module.state_dict(), want.module.state_dict())


def scales_after_adding(m, x, y):
    m.seen += len(x)
    return mean(m, x, y) * (0.1 if m.seen >= 24 else 1)


def stops_after_adding(m, x, y):
    m.seen += len(x)
    m.trainer.should_stop = m.seen >= 24
    return mean(m, x, y)


def stops_before_adding(m, x, y):
    m.trainer.should_stop = m.seen >= 16
    m.seen += len(x)
    return mean(m, x, y)


def warms_up_before_adding(m, x, y):
    loss = mean(m, x, y) * min(1, (1 + m.seen) / 30)
    m.seen += len(x)
    return loss


def begins_again(m, x, y):
    m.seen += len(x)
    if m.seen >= 24:
        m.seen = 0
    return mean(m, x, y)


@pytest.mark.parametrize("start", [0, 0.0])
@pytest.mark.parametrize(
    ("step", "second"),
    [
        (scales_after_adding, ONE_CALL),
        (stops_after_adding, SLICES),
        (stops_before_adding, SLICES),
        (warms_up_before_adding, SLICES),
        (begins_again, ONE_CALL),
    ],
)
def test_a_threshold_on_a_count_of_samples(step, second, start):
    run = like_stock(step, None, points(12, 12, 12, 12), 4, seen=start)
    assert run.routes[:2] == [SLICES, second]


def test_a_group_that_the_step_adds_to_the_optimizer_has_the_weights_themselves():
    def step(m, x, y):
        if m.global_step == 1:
            m.late.requires_grad_(True)
            m.optimizers().add_param_group({"params": m.late.parameters()})
        return mean(m, m.late(x), y)

    like_stock(step, SLICES, points(12, 12, 12), late=nn.Linear(4, 4).requires_grad_(False))


def halve_in_place(weight):
    weight.grad.mul_(0.5)


def registers_once(m, weight):
    if not m.global_step:
        weight.register_hook(lambda gradient: gradient / 2)


def registers_once_after_accumulation(m, weight):
    if not m.global_step:
        weight.register_post_accumulate_grad_hook(halve_in_place)


def replaces_its_hook(m, weight):
    if m.handle:
        m.handle.remove()
    m.handle = weight.register_hook(lambda gradient: gradient / 2)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("register", [registers_once, registers_once_after_accumulation, replaces_its_hook])
def test_a_hook_that_the_step_puts_on_a_weight_is_there_once(register, phase):
    def step(m, batch):
        register(m, m.body[-1].weight)
        return classify(m, batch)

    got = fit(Net(step, Gate(4, phase), handle=None), points(12, 12, 12), MicroBatch())
    assert "whole" not in got.routes
    assert distance(got.moved, fit(Net(step, Gate(), handle=None), points(12, 12, 12)).moved) < ROUNDING


def halves_earlier_gradients(m, batch):
    for weight in m.parameters():
        if weight.grad is not None:
            halve_in_place(weight)
    return classify(m, batch)


def test_a_trial_leaves_alone_the_gradients_that_the_step_edits():
    callback, options = MicroBatch(memory="250KiB"), {"accumulate_grad_batches": 3, "accelerator": "cpu"}
    got, want = (
        fit(Net(halves_earlier_gradients), points(600, 500, 1000), *own, **options) for own in ([callback], [])
    )
    assert got.reports[-1].seconds["planning"]
    assert distance(got.moved, want.moved) < ROUNDING


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_edits_that_an_earlier_batch_has_shown_are_undone(phase):
    data, options = points(8, 8, 12), {"accumulate_grad_batches": 3}
    got = fit(Net(halves_earlier_gradients, Gate(8, phase)), data, MicroBatch(), **options)
    assert got.routes == ["whole", "whole", ONE_CALL]
    assert distance(got.moved, fit(Net(halves_earlier_gradients, Gate()), data, **options).moved) < ROUNDING


def test_a_failed_attempt_that_is_the_first_to_edit_them_ends_the_run():
    with pytest.raises(SlicingError, match=r"`\.grad` has changed"):
        fit(Net(halves_earlier_gradients, Gate(8)), points(8, 12), MicroBatch(), accumulate_grad_batches=2)


def test_a_backward_pass_in_validation_gives_its_gradients_once():
    class Fisher(Net):
        def validation_step(self, batch, batch_idx):
            with torch.enable_grad():
                classify(self, batch).backward()

    def gradients(*callbacks):
        module = Fisher(None, nn.Linear(12, 12), nn.Tanh())
        trainer = make_trainer(*callbacks, inference_mode=False, limit_val_batches=2, accelerator="cpu")
        trainer.validate(module, serve(points(1000, 1000)), verbose=False)
        return [weight.grad for weight in module.parameters()]

    torch.manual_seed(0)
    want = gradients()
    torch.manual_seed(0)
    torch.testing.assert_close(gradients(callback := MicroBatch(memory="400KiB")), want)
    assert callback.report.route == ONE_CALL
