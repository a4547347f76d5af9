"""What every sliced batch is checked for, between audits."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import MeanMetric

from slicewise import MicroBatch, SlicingError, TruncatedBPTT
from tests.support import (
    ROUNDING,
    Net,
    assert_same_logs,
    classify,
    distance,
    fit,
    fit_both,
    out_of_memory,
    points,
    sequences,
)


def causes(run):
    return {rejection.cause for report in run.reports for rejection in report.rejected}


@pytest.mark.parametrize("where", ["loss", "activation", "node"])
def test_a_hook_that_the_step_registers_sees_the_whole_batch(where):
    def step(m, batch):
        out = m.body(batch[0])
        loss = F.cross_entropy(out, batch[1]) + 0.1 * out.pow(2).mean()
        if m.global_step == 5 and where == "node":
            loss.grad_fn.register_prehook(lambda gradients: (0.2 * gradients[0],))
        elif m.global_step == 5:
            (loss if where == "loss" else out).register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return loss

    got, _ = fit_both(
        lambda: Net(step), points(*[12] * 7), MicroBatch(5), route=["slices"] * 5 + ["recompute", "slices"]
    )
    assert "hook" in causes(got)


@pytest.mark.parametrize(("recompute", "route"), [("auto", "slices"), (True, "recompute")])
def test_a_forward_hook_that_the_step_removes_again_is_harmless(recompute, route):
    def step(m, batch):
        with m.body[2].register_forward_hook(lambda layer, args, output: 2 * output):
            return classify(m, batch)

    fit_both(lambda: Net(step), points(), MicroBatch(5, recompute=recompute), route=route)


@pytest.mark.parametrize(("size", "route"), [(5, "slices"), ("auto", "whole")])
def test_a_hook_that_the_first_call_installs_is_there_once(size, route):
    def step(m, batch):
        if not hasattr(m, "hooked"):
            m.body[2].register_forward_hook(lambda layer, args, output: 2 * output)
            m.hooked = True
        return classify(m, batch)

    fit_both(lambda: Net(step), points(), MicroBatch(size), route=route)


def test_a_gradient_that_a_function_injects_counts_once():
    class Inject(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, side: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: (gradient, gradient.new_ones(())))

    def step(m, batch):
        out = m.body(batch[0])
        return F.cross_entropy(Inject.apply(out, 1e-7 * out.pow(2).mean()), batch[1])

    got, _ = fit_both(lambda: Net(step), points(), MicroBatch(5), route="recompute")
    assert "gradient of its own" in got.reports[0].rejected[-1].detail


CHANCES = {
    "every seventh step": lambda m: m.global_step % 7 == 6,
    "torch": lambda m: m.global_step > 4 and torch.rand(()) > 0.6,
    "python": lambda m: m.global_step > 4 and random.random() > 0.6,
}


@pytest.mark.parametrize("chance", CHANCES)
def test_mixup_on_some_batches_mixes_the_whole_batch(chance):
    class Seeded(Net):
        def on_train_batch_start(self, batch, batch_idx):
            random.seed(batch_idx), torch.manual_seed(batch_idx)

    def step(m, batch):
        x = 0.7 * batch[0] + 0.3 * batch[0].flip(0) if CHANCES[chance](m) else batch[0]
        return classify(m, (x, batch[1]))

    data = points(*[12] * 12)
    got, want = fit(Seeded(step), data, MicroBatch(3)), fit(Seeded(step), data)
    assert distance(want.moved, fit(Seeded(classify), data).moved) > 1e-3
    assert distance(got.moved, want.moved) < ROUNDING
    assert got.routes[:5] == ["slices"] * 5
    assert "recompute" in got.routes


def test_a_harmless_branch_on_the_step_stays_in_slices():
    def step(m, batch):
        return classify(m, (batch[0].flip(1) if m.global_step == 6 else batch[0], batch[1]))

    fit_both(lambda: Net(step), points(*[12] * 8), MicroBatch(5), route="slices")


def test_an_audit_meets_a_coupling_on_every_third_step():
    def step(m, batch):
        weight = float(m.global_step == 3)
        return classify(m, (batch[0] - weight * batch[0].mean(0), batch[1]))

    with pytest.warns(UserWarning, match="any of steps"):
        fit_both(lambda: Net(step), points(*[12] * 5), MicroBatch(5), route=["slices"] * 3 + ["recompute"] * 2)


def test_a_loop_over_classes_does_not_pass_for_a_loop_over_samples():
    def step(m, batch):
        losses, y = F.cross_entropy(m.body(batch[0]), batch[1], reduction="none"), batch[1]
        return sum(losses[y == k].mean() for k in y.unique()) / 6

    data = [(x, torch.arange(24) % 6) for x, _ in points(24, 24)]  # any five neighbours differ in class
    data[0][1][:3] = 0
    for size in (1, 8):
        fit_both(lambda: Net(step), data, MicroBatch(size), route="recompute", strategy="sliced")


def test_a_batch_of_another_layout_is_audited():
    def step(m, batch):
        x, y, extra = batch
        return classify(m, (x + extra[: len(x)], y))

    data = [
        (x, y, torch.randn(13 if i == 5 else 12, 4, 1)[..., 0].double()) for i, (x, y) in enumerate(points(*[12] * 7))
    ]
    got = fit(Net(step), data, MicroBatch(5, batch_dim={0: 0}))
    assert distance(got.moved, fit(Net(step), data).moved) < ROUNDING
    assert got.routes[4:6] == ["slices", "recompute"]


@pytest.mark.parametrize("value", [dict, (1, 2), torch.ones(3)], ids=["class", "tuple", "tensor"])
def test_an_attribute_that_is_set_once_is_harmless(value):
    def step(m, batch):
        if not hasattr(m, "cached"):
            m.cached = value
        return classify(m, batch)

    fit_both(lambda: Net(step), points(), MicroBatch(5), route="slices")


def test_an_attribute_that_is_set_once_from_the_batch_is_not():
    def step(m, batch):
        if not hasattr(m, "centre"):
            m.centre = batch[0].mean(0)
        return classify(m, (batch[0] - m.centre, batch[1]))

    fit_both(lambda: Net(step), points(), MicroBatch(5), route=["recompute"] + ["slices"] * 3)


def test_a_container_that_the_first_call_creates_may_still_change():
    def step(m, batch):
        seen = vars(m).setdefault("seen", {"calls": 0})
        seen["calls"] += 1
        return classify(m, batch) * seen["calls"]

    fit_both(lambda: Net(step), points(), MicroBatch(5), route="recompute")


@pytest.mark.parametrize("precision", ["own block", "16-true", "bf16-true"])
def test_half_precision_does_not_fail_the_audit(precision):
    def step(m, batch):
        with torch.autocast(m.device.type, torch.bfloat16, enabled=precision == "own block"):
            out = m.body(batch[0])
        return F.cross_entropy(out.float(), batch[1])

    options = {} if precision == "own block" else {"precision": precision}
    data = points(dtype=torch.float32)
    got = fit(Net(step, dtype=torch.float32), data, MicroBatch(5), route="slices", **options)
    assert distance(got.moved, fit(Net(step, dtype=torch.float32), data, **options).moved) < 0.1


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


def test_a_sparse_clamped_count_is_not_refused_in_windows():
    def step(m, batch):
        chosen = batch[1] > 3
        return m.body(m.rnn(batch[0])[0])[chosen].pow(2).sum() / chosen.sum().clamp(min=1)

    def build():
        torch.manual_seed(0)
        return Net(step, rnn=nn.GRU(4, 4, batch_first=True))

    for seed in range(4):
        windows = TruncatedBPTT(3, gradient="full")
        fit_both(build, sequences(13, seed=seed), windows, MicroBatch(memory="1GiB"), route="windows")


def limited(divide):
    def step(m, batch):
        each = F.cross_entropy(m.body(batch[0]).transpose(1, 2), batch[1], reduction="sum")
        return divide(each, (batch[1] >= 0).sum())

    return step


def with_lengths(*lengths):
    """Batches of 12 sequences, of which so many steps are scored."""
    batches = sequences(*[12] * len(lengths), length=12)
    return [
        (x, torch.where(torch.arange(12) < torch.tensor(own).reshape(-1, 1), y.clamp(min=0), -100))
        for (x, y), own in zip(batches, lengths, strict=True)
    ]


@pytest.mark.parametrize(
    "divide",
    [
        lambda total, count: total / count.clamp(min=10),
        lambda total, count: total / count.double().clamp_min_(10),
        lambda total, count: total / max(count, 10),
        lambda total, count: total / torch.maximum(count, torch.tensor(10)),
        lambda total, count: total * (1 / torch.where(count < 10, 10, count).double()),
    ],
)
def test_a_slice_at_a_floor_that_no_audit_reached_has_its_batch_run_in_one_call(divide):
    batches = with_lengths(*[7] * 5, [1] * 3 + [7] * 9, 7)
    routes = ["slices"] * 5 + ["recompute", "slices"]
    fit_both(lambda: Net(limited(divide)), batches, MicroBatch(3), route=routes)


def test_a_batch_above_a_ceiling_that_no_slice_reaches_runs_in_one_call():
    step = limited(lambda total, count: total / count.clamp(max=100))
    routes = ["slices"] * 5 + ["recompute", "slices"]
    fit_both(lambda: Net(step), with_lengths(*[7] * 5, 12, 7), MicroBatch(3), route=routes)


def test_comparisons_that_are_no_limits_of_a_count_leave_the_batch_in_slices():
    def divide(total, count):
        assert count > 0
        assert count <= 2 * count
        assert total / count < 100
        return total / count * torch.tensor(5.0).clamp(max=3) * 0.01

    fit_both(lambda: Net(limited(divide)), with_lengths(*[7] * 5, [1] * 3 + [7] * 9), MicroBatch(3), route="slices")


def test_a_window_at_a_floor_is_warned_of():
    def step(m, batch):
        return limited(lambda total, count: total / count.clamp(min=5))(m, (m.rnn(batch[0])[0], batch[1]))

    batches = with_lengths(*[12] * 5, [7] * 3 + [6] * 9)
    with pytest.warns(UserWarning, match="may be wrong, since a count in the loss reaches its limit of 5"):
        fit(Net(step, rnn=nn.GRU(4, 4, batch_first=True)), batches, TruncatedBPTT(6), route="windows")


def with_a_rare_class():
    """Only the sixth batch has class 5: twice, and far apart."""
    batches = [(x, y.clamp(max=4)) for x, y in points(*[12] * 7)]
    batches[5][1][[0, 11]] = 5
    return batches


@pytest.mark.parametrize(
    "enough",
    [
        lambda rare: rare.sum() > 1,
        lambda rare: not rare.float().sum() < 2,
        lambda rare: torch.count_nonzero(rare).float() >= 2,
    ],
)
def test_a_term_that_needs_more_of_some_samples_than_any_slice_has_is_not_lost(enough):
    def step(m, batch):
        out, rare = m.body(batch[0]), batch[1] == 5
        return F.cross_entropy(out, batch[1]) + (out[rare].var(0).mean() if enough(rare) else 0)

    got, _ = fit_both(lambda: Net(step), with_a_rare_class(), MicroBatch(3), route="recompute")
    assert "a count over its samples reaches" in str(got.reports[0])


@pytest.mark.parametrize(
    "test",
    [
        lambda x, y: (y == 5).sum() > 0,
        lambda x, y: (y == 5).sum() < 1,
        lambda x, y: (y >= 0).sum() > 1,
        lambda x, y: max(1, (y == 5).sum()),
        lambda x, y: torch._assert((y >= 0).sum() <= 4096, "too many"),
        lambda x, y: (y == 5).double().mean() > 0.5,
        lambda x, y: [(row > 0).sum() > 3 for row in x],
    ],
)
def test_other_tests_of_counts_leave_the_batch_in_slices(test):
    def step(m, batch):
        test(*batch)
        return classify(m, batch)

    fit_both(lambda: Net(step), with_a_rare_class(), MicroBatch(4), route="slices")


def test_audits_come_to_meet_a_harmless_branch_on_a_random_number():
    def step(m, batch):
        return classify(m, (batch[0].flip(1).flip(1) if torch.rand(()) > 0.6 else batch[0], batch[1]))

    data = points(*[12] * 12)
    got = fit(Net(step), data, MicroBatch(3))
    assert distance(got.moved, fit(Net(step), data).moved) < ROUNDING
    assert got.routes[-6:] == ["slices"] * 6


def test_batch_norm_that_the_step_never_calls_gets_no_warning():
    fit_both(lambda: Net(spare=nn.BatchNorm1d(4)), points(), MicroBatch(5), route="slices")


@pytest.mark.parametrize(
    "bulky", [lambda: np.zeros((2, 70_000)), lambda: [[0] for _ in range(70)]], ids=["array", "members"]
)
def test_a_first_edit_of_bulky_state_between_audits_counts_once(bulky):
    def step(m, batch):
        if m.global_step == 5:
            m.bulky[1][0] += 1
        return classify(m, batch)

    routes = ["slices"] * 5 + ["recompute"]
    got, _ = fit_both(lambda: Net(step, bulky=bulky()), points(*[12] * 6), MicroBatch(5), route=routes)
    assert got.module.bulky[1][0] == 1


@pytest.mark.parametrize("flagged", [0, 5, 11])
def test_a_count_of_one_rare_event_is_not_guessed(flagged):
    def step(m, batch):
        m.log("rare", batch[2].sum())
        return classify(m, batch)

    data = [(x, y, (torch.arange(12) == flagged).float()) for x, y in points(12, 12)]
    assert_same_logs(*fit_both(lambda: Net(step), data, MicroBatch(4), route="slices"))


def recurrent(step, **attributes):
    torch.manual_seed(0)
    return Net(step, rnn=nn.GRU(4, 4, batch_first=True), **attributes)


def tag(m, batch, between=lambda hidden: hidden):
    return F.cross_entropy(m.body(between(m.rnn(batch[0])[0])).flatten(0, 1), batch[1].flatten())


def test_a_hook_is_refused_in_windows():
    def step(m, batch):
        loss = tag(m, batch)
        if loss.requires_grad:
            loss.register_hook(lambda gradient: 0.2 * gradient)
        return loss

    with pytest.raises(SlicingError, match="registers a hook"):
        fit(recurrent(step), sequences(6), TruncatedBPTT(3, gradient="full"))


def test_a_look_across_time_that_begins_between_audits_is_refused():
    def step(m, batch):
        return tag(m, batch, lambda hidden: hidden.cumsum(1) if m.global_step == 5 else hidden)

    with pytest.raises(SlicingError, match="Windows would change"):
        fit(recurrent(step), sequences(*[6] * 6), TruncatedBPTT(3, gradient="full"))


def test_a_change_of_state_that_begins_between_audits_is_refused_in_windows():
    def step(m, batch):
        m.calls += m.global_step == 5
        return tag(m, batch)

    with pytest.raises(SlicingError, match="the step changes `calls`"):
        fit(recurrent(step, calls=0), sequences(*[6] * 6), TruncatedBPTT(3, gradient="full"))


def test_a_metric_that_is_reset_in_each_window_is_warned_of():
    def step(m, batch):
        m.recent.update(batch[0].abs())
        m.recent.reset()
        return tag(m, batch)

    with pytest.warns(UserWarning, match="once for each window, although the step resets `recent`"):
        fit(recurrent(step, recent=MeanMetric()), sequences(6), TruncatedBPTT(3, gradient="full"), route="windows")


def test_a_log_that_begins_between_audits_is_that_of_the_whole_sequence():
    def step(m, batch):
        if m.global_step == 5:
            m.log("tokens", float((batch[1] >= 0).sum()))
        return tag(m, batch)

    windows = TruncatedBPTT(3, gradient="full")
    assert_same_logs(*fit_both(lambda: recurrent(step), sequences(*[6] * 6), windows, route="windows"))


@pytest.mark.parametrize(("start", "found", "steps"), [(1, 1, "step 0"), (10, 16, "any of steps 0 to 15")])
def test_an_audit_of_any_width_warns_of_all_the_steps_that_relied_on_earlier_ones(start, found, steps):
    def step(m, batch):
        losses = F.cross_entropy(m.body(batch[0]), batch[1], reduction="none")
        return (losses * (losses.detach() / losses.detach().max()) ** float(m.global_step >= start)).mean()

    with pytest.warns(UserWarning, match=f"An audit at step {found} .* so {steps} may have had a wrong gradient"):
        fit(Net(step), points(*[12] * (found + 1)), MicroBatch(4), route=["slices"] * found + ["recompute"])


def test_a_branch_that_one_slice_takes_and_no_part_of_an_audit_is_not_trusted():
    def step(m, batch):
        losses = F.cross_entropy(m.body(batch[0]), batch[1], reduction="none")
        easy = batch[2].all() and len(losses) > 2
        return (losses.topk(2).values if easy else losses[batch[0][:, 0] > -9]).mean()

    rare = torch.arange(12) // 4 == 1  # the second slice
    got, _ = fit_both(lambda: Net(step), [(*points(12)[0], rare)], MicroBatch(4), route="recompute")
    assert "takes a branch" in str(got.reports[0])


def test_a_step_that_fails_on_the_parts_of_some_audits_falls_back():
    def step(m, batch):
        if m.global_step in (2, 4) and len(batch[0]) == 2 and batch[2].any():
            raise ValueError("two short samples")
        return classify(m, batch)

    for short in range(0, 12, 2):
        batches = [(*batch, torch.arange(12) // 2 == short // 2) for batch in points(*[12] * 5)]
        got, want = fit(Net(step), batches, MicroBatch(4)), fit(Net(step), batches)
        assert distance(got.moved, want.moved) < ROUNDING
        if "step error" in causes(got):
            return
    pytest.fail("no audit met the error")


def keeps_scores(m, batch):
    m.scores = m.body(batch[0])
    return F.cross_entropy(m.scores, batch[1])


def reads_last_scores(m, batch):
    scores = m.body(batch[0])
    last, m.scores = m.scores, scores.detach().mean(0)
    return F.cross_entropy(scores - last, batch[1])


def averages_scores(m, batch):
    scores = m.body(batch[0])
    m.scores = 0.999 * m.scores + 0.001 * scores.detach().mean(0)
    return F.cross_entropy(scores, batch[1])


def only_in_slices(step):
    return Net(lambda m, batch: out_of_memory() if len(batch[0]) > 5 else step(m, batch), scores=0)


def test_a_step_that_overwrites_an_attribute_runs_in_slices_as_a_last_resort():
    batches = points(*[12] * 14)
    with pytest.warns(UserWarning, match="slices although"), pytest.warns(UserWarning, match="overwrites `scores`"):
        got = fit(only_in_slices(keeps_scores), batches, MicroBatch(5), route="slices")
    assert distance(got.moved, fit(Net(keeps_scores), batches).moved) < ROUNDING
    assert len(got.module.scores) == 4
    assert [shape[0] for shape in got.calls[-2]] == [4, 4, 4]  # the earlier rung of slices is tried ever less


@pytest.mark.parametrize("step", [reads_last_scores, averages_scores])
def test_state_that_a_later_call_depends_on_is_never_left_to_slices(step):
    with pytest.raises(SlicingError, match=r"mixes samples|changes `scores`"):
        fit(only_in_slices(step), points(12), MicroBatch(5))


@pytest.mark.parametrize("size", [1, 2, 4])
def test_mixing_that_begins_inside_a_submodule_is_found_and_exact_from_then_on(size):
    class Centring(nn.Module):
        strength = 0.0

        def forward(self, x):
            return x - self.strength * x.mean(0)

    class Gated(Net):
        def on_train_batch_start(self, *_):
            self.body[3].strength = float(self.global_step >= 2)

    def build():
        return Gated(None, Centring())

    batches = points(12, 12, 12)
    with pytest.warns(UserWarning, match="An audit at step 2|saves no memory"):
        got = fit(build(), batches, MicroBatch(size))
    assert got.routes == ["slices", "slices", "recompute"]
    assert distance(got.moved, fit(build(), batches).moved) < ROUNDING


@pytest.mark.parametrize("when", [lambda step: step >= 5, lambda step: step in (5, 7, 9)])
def test_a_late_term_does_not_take_the_rule_of_others_that_look_like_it(when):
    def step(m, batch):
        out = m.body(batch[0])
        penalties = sum(weight.square().sum() for weight in m.parameters())
        if when(m.global_step):
            penalties = penalties + out.square().sum()
        return F.cross_entropy(out, batch[1], reduction="sum") / 10 + penalties / 100

    fit_both(lambda: Net(step), points(*[12] * 10), MicroBatch(3), route="slices")


def test_a_late_edit_of_the_weights_before_the_model_is_made_once():
    def step(m, batch):
        if m.global_step == 5:
            m.body[1].weight.data.mul_(0.5)
        return classify(m, batch)

    fit_both(lambda: Net(step), points(*[12] * 6), MicroBatch(3), route=["slices"] * 5 + ["recompute"])


def test_a_head_with_nothing_to_score_gets_a_gradient_of_zero_as_in_stock():
    def step(m, batch):
        labels = batch[1].masked_fill(torch.tensor(m.global_step == 5), -100)
        return classify(m, batch) + F.cross_entropy(m.second(batch[0]), labels)

    def build():
        torch.manual_seed(1)
        return Net(step, second=nn.Linear(4, 6))

    data = points(*[12] * 7)
    assert distance(fit(build(), data, MicroBatch(3), route="slices").moved, fit(build(), data).moved) < ROUNDING


@pytest.mark.parametrize("first", [0, 5])
def test_batch_norm_that_is_in_training_mode_only_within_the_step_is_not_sliced_unawares(first):
    def step(m, batch):
        m.body.train(m.global_step >= first)
        loss = classify(m, batch)
        m.body.eval()
        return loss

    def build():
        return Net(step, nn.BatchNorm1d(12)).eval()

    with pytest.warns(UserWarning, match="now normalises each slice by its own statistics"):
        got = fit(build(), points(*[12] * 7), MicroBatch(3), route="slices")
    assert [bool(report.split_norms) for report in got.reports] == [at >= first for at in range(7)]


def test_a_setting_that_begins_to_build_on_itself_is_no_longer_harmless():
    def step(m, batch):
        m.temperature = 2.0 + m.global_step if m.global_step < 5 else m.temperature * 0.9
        return F.cross_entropy(m.body(batch[0]) / m.temperature, batch[1])

    routes = ["slices"] * 5 + ["recompute"] * 2
    fit_both(lambda: Net(step, temperature=1.0), points(*[12] * 7), MicroBatch(3), route=routes)


def test_batches_of_two_layouts_keep_the_rules_that_were_found_for_each():
    def step(m, batch):
        total = F.cross_entropy(m.body(batch["x"]), batch["y"], reduction="sum")
        return total / batch.get("divisor", len(batch["y"]))

    batches = [{"x": x, "y": y} | ({"divisor": 7} if at % 2 else {}) for at, (x, y) in enumerate(points(*[12] * 8))]
    fit_both(lambda: Net(step), batches, MicroBatch(3), route="slices")


def test_batch_norm_that_is_added_during_the_run_is_warned_of():
    class Growing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 5:
                self.body.append(nn.BatchNorm1d(6, affine=False).double())

    with pytest.warns(UserWarning, match="`body.4`. now normalises each slice"):
        got = fit(Growing(), points(*[12] * 7), MicroBatch(3), route="slices")
    assert got.module.body[4].num_batches_tracked == 2


def test_an_empty_slice_of_a_declared_mean_adds_no_nan():
    def count(batch):
        return (batch[1] >= 0).sum()

    def smooth(m, batch):
        scored = batch[1] >= 0
        return (m.body(batch[0]).square().sum(-1) * scored).sum() / scored.sum() / 2

    batches = with_lengths([0] * 3 + [7] * 9)
    fit_both(lambda: Net(smooth), batches, MicroBatch(3, reduction=count), route="slices")
