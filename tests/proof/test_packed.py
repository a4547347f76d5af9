"""Packed sequences run in slices, and what packing could hide does not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from slicewise import MicroBatch
from tests.support import Net, fit_both, sequences


def ragged(longest=7):
    """Only the last sample is as long as `longest`."""
    batches = [(x, (y >= 0).sum(1).clamp(max=4), y[:, 0]) for x, y in sequences(9, 9)]
    for _, lengths, _ in batches:
        lengths[-1] = longest
    return batches


def pack(x, lengths):
    return pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)


def build(pool):
    def step(m, batch):
        packed = batch[0] if len(batch) == 2 else pack(*batch[:2])
        return F.cross_entropy(m.body(pool(*m.rnn(packed))), batch[-1])

    torch.manual_seed(0)
    return Net(step, rnn=nn.LSTM(4, 2, 2, bidirectional=True))


def final(_, state):
    return torch.cat([state[0][-2], state[0][-1]], 1)


def over_padding(output, _):
    return pad_packed_sequence(output, batch_first=True)[0].mean(1)


@pytest.mark.parametrize(("pool", "longest"), [(final, 7), (over_padding, 7), (over_padding, 6)])
@pytest.mark.parametrize("in_loader", [False, True])
def test_packed_sequences_run_in_slices_and_are_padded_as_in_the_whole_batch(pool, longest, in_loader):
    data = [(pack(x, lengths), y) if in_loader else (x, lengths, y) for x, lengths, y in ragged(longest)]
    got, _ = fit_both(lambda: build(pool), data, MicroBatch(4), route=None)  # a packed batch has no shape
    assert got.routes == ["slices"] * 2
    assert got.module.gate.seen()[-1] <= 4


@pytest.mark.parametrize(
    "pool",
    [
        lambda output, state: final(output, state) * output.sorted_indices[:, None],
        lambda output, state: final(output, state) + output.data[0],
        lambda output, state: over_padding(output._replace(sorted_indices=None, unsorted_indices=None), state),
    ],
)
def test_a_step_that_uses_the_packed_order_is_called_once(pool):
    fit_both(lambda: build(pool), ragged(), MicroBatch(4), route="recompute")
