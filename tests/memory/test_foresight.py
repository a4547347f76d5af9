"""A kernel is rehearsed on a few rows, if it checks its shapes."""

import pytest
import torch
from torch import nn

from slicewise.memory.foresight import Rehearsals
from slicewise.memory.meter import Meter, OverBudget
from slicewise.state.operations import Interceptor


def test_a_recurrent_kernel_is_not_rehearsed_and_a_product_is():
    rehearsed = []

    class Rehearsing(Interceptor):
        def intercept(self, operation, args, kwargs):
            Rehearsals(lambda _: rehearsed.append(operation.name) or 0).peak(operation, args, kwargs, 0, 0)
            return self.proceed(operation, args, kwargs)

    recurrent, head, x = nn.LSTM(4, 4), nn.Linear(4, 4), torch.randn(3, 16, 4)
    with Rehearsing():
        head(recurrent(x)[0])
    assert "addmm" in rehearsed
    assert not [name for name in rehearsed if "rnn" in name]


def test_the_copy_that_a_kernel_makes_of_one_sample_is_foreseen():
    """Scores with the classes on axis 1 are a view, which softmax copies before it makes its result."""
    scores, lengths = torch.randn(1, 256, 512).transpose(1, 2), []

    class Watching(Interceptor):
        def intercept(self, operation, args, kwargs):
            if "softmax" in operation.name:
                lengths.append(args[0].numel())
            return self.proceed(operation, args, kwargs)

    with Watching(), Meter(torch.device("cpu"), 1.5 * scores.nbytes), pytest.raises(OverBudget):
        scores.log_softmax(1)
    assert scores.numel() not in lengths
