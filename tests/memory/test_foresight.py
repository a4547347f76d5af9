"""A kernel is rehearsed on a few rows only if it checks its shapes."""

import torch
from torch import nn

from slicewise.memory.foresight import Rehearsals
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
