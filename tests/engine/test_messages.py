"""What is said and reported of a batch is what ran."""

import pytest
from torch import nn

from slicewise import MicroBatch, TruncatedBPTT
from tests.support import Net, fit, points, sequences


@pytest.mark.parametrize(
    ("gradient", "callbacks", "words"),
    [
        ("truncated", [], "and one slice, with the gradient truncated"),
        ("full", [MicroBatch(2)], "and 2 slices of up to 2, with the full gradient"),
    ],
)
def test_the_message_of_windows_names_the_gradient_and_the_slices(said, gradient, callbacks, words):
    module = Net(lambda m, batch: m.rnn(batch[0])[0].square().mean(), rnn=nn.RNN(4, 4, batch_first=True))
    fit(module, sequences(4, length=6), TruncatedBPTT(3, gradient=gradient), *callbacks)
    assert f"in windows of 3 steps {words}" in said[-1]


def test_the_report_has_the_bytes_that_were_offloaded_on_demand(tmp_path):
    rows = 4096
    module = Net(lambda m, batch: m.body(batch[0]).sum())
    run = fit(module, points(rows, rows), MicroBatch(offload_activations=True, offload_dir=tmp_path), route="whole")
    saved = rows * (4 + 12) * 8  # the inputs of the two linear layers
    assert [report.offloaded for report in run.reports] == [saved, saved]
