"""Windows of time take their totals from the same traces."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import MeanMetric

from slicewise import SlicingError, TruncatedBPTT
from tests.support import Net, assert_same_logs, fit, fit_both, sequences


def recurrent(step, *middle, **attributes):
    torch.manual_seed(0)
    return Net(step, *middle, rnn=nn.GRU(4, 4, batch_first=True), **attributes)


def tag(m, batch, between=lambda hidden: hidden, **options):
    return F.cross_entropy(m.body(between(m.rnn(batch[0])[0])).flatten(0, 1), batch[1].flatten(), **options)


def windows():
    return TruncatedBPTT(3, gradient="full")


def clamped_count(m, batch):
    return tag(m, batch, reduction="sum") / (batch[1] > 3).sum().clamp(min=3)


def late_log(m, batch):
    if m.global_step == 2:
        m.log("tokens", float((batch[1] >= 0).sum()))
    return tag(m, batch)


def metric_that_is_reset(m, batch):
    m.log("size", m.recent(batch[0].abs()))
    m.recent.reset()
    return tag(m, batch)


@pytest.mark.parametrize("step", [clamped_count, late_log, metric_that_is_reset])
def test_windows_give_the_totals_of_the_sequence(step):
    runs = fit_both(lambda: recurrent(step, recent=MeanMetric()), sequences(6, 6, 6), windows(), route="windows")
    assert_same_logs(*runs)


def test_a_late_change_of_state_is_made_once():
    def step(m, batch):
        m.calls += m.global_step == 2
        return tag(m, batch)

    got, _ = fit_both(lambda: recurrent(step, calls=0), sequences(6, 6, 6), windows(), route="windows")
    assert got.module.calls == 1


def hooked(m, batch):
    if (loss := tag(m, batch)).requires_grad:
        loss.register_hook(lambda gradient: 0.2 * gradient)
    return loss


def late_look_across_time(m, batch):
    return tag(m, batch, lambda hidden: hidden.cumsum(1) if m.global_step == 5 else hidden)


@pytest.mark.parametrize(("step", "message"), [(hooked, "hook"), (late_look_across_time, "[Ww]indows")])
def test_what_windows_would_change_is_refused(step, message):
    with pytest.raises(SlicingError, match=message):
        fit(recurrent(step), sequences(*[6] * 6), windows())


class OnTheKink(nn.Module):
    """Puts one feature a rounding error above zero, or below it for short inputs, as another kernel might."""

    def forward(self, x):
        first = 0.05 * (x[..., :1] - x[..., :1].detach()) + (-1e-12 if x.shape[1] < 5 else 1e-12)
        return torch.cat([first, x[..., 1:]], -1)


def test_rounding_that_switches_a_relu_does_not_get_windows_refused():
    fit(recurrent(tag, OnTheKink(), nn.ReLU()), sequences(8, 8), windows(), route="windows")
