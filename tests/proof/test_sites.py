"""The number of samples can hide in any number or branch, and can equal any other size by chance."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from slicewise import SlicingError
from tests.proof.steps import ONE_CALL, SLICES, each, like_stock, mean, table
from tests.support import in_trial, out_of_memory, points, sequences


def of_made_rows(count):
    return lambda m, x, y: mean(m, x, y) + m.body[3](x.new_ones(count(len(x)), 12)).square().sum() / 10


@table(
    one_call={
        "one more": lambda m, x, y: each(m, x, y).sum() / (len(x) + 1),
        "a root": lambda m, x, y: each(m, x, y).sum() / len(x) ** 0.5,
        "a floor": lambda m, x, y: each(m, x, y).sum() / max(len(x), 8),
        "a ceiling": lambda m, x, y: each(m, x, y).sum() / min(len(x), 8),
        "a factor for large batches": lambda m, x, y: mean(m, x, y) * (2 if len(x) > 8 else 1),
        "a branch for large batches": lambda m, x, y: mean(m, x.tanh() if len(x) > 8 else x, y),
        "in a tensor": lambda m, x, y: each(m, x, y).sum() / x.new_tensor(len(x)),
        "for each sample": lambda m, x, y: (each(m, x, y) / len(x)).sum(),
        "the first few": lambda m, x, y: each(m, x, y)[:8].mean(),
        "a ramp": lambda m, x, y: (each(m, x, y) * torch.linspace(1, 2, len(x)).to(x)).mean(),
        "a loop": lambda m, x, y: mean(m, x, y) + sum(m.body[1].bias.sum() for _ in range(len(x))) / 10,
        "rows, and one more": of_made_rows(lambda n: n + 1),
        "rows, up to a limit": of_made_rows(lambda n: min(n, 8)),
    },
    counted={"as many rows": of_made_rows(lambda n: n), "twice as many rows": of_made_rows(lambda n: 2 * n)},
    slices={"five rows": of_made_rows(lambda n: 5), "two rows": of_made_rows(lambda n: 2)},
)
def test_the_number_of_samples_in_the_loss(step, route):
    like_stock(step, route, points(15, 13, 15, 15))  # the fourth batch tries slices again


REPORTED = {
    "a test": lambda n: n > 8,
    "a ceiling": lambda n: min(n, 8),
    "a remainder": lambda n: n % 7,
    "words": lambda n: ["sample"] * n,
    "a text": lambda n: f"{n} samples",
    "an array": np.zeros,
}


@pytest.mark.parametrize("name", REPORTED)
def test_the_number_of_samples_in_an_output(name):
    like_stock(lambda m, x, y: {"loss": mean(m, x, y), "size": REPORTED[name](len(x))}, ONE_CALL, points(15, 15))


def attends(m, x, y):
    """Makes masks, positions and a first token, as a transformer does."""
    count, length, width = x.shape
    x = x + m.positions(torch.arange(length, device=x.device))
    future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
    x = (x @ x.mT).masked_fill(future, -9).softmax(-1) @ x + x.new_zeros(count, length, width)
    x = torch.cat([m.positions.weight[:1].expand(count, 1, width), x[:, 1:]], 1)
    last = x[torch.arange(count, device=x.device), (y >= 0).sum(1) - 1]
    out = m.body((x + last[:, None]) @ torch.eye(width).to(x))
    return F.cross_entropy(out.reshape(count * length, -1), y.view(-1))


@pytest.mark.parametrize(("size", "length"), [(4, 4), (4, 7), (5, 5), (2, 2), (1, 4), (3, 12)])
def test_as_many_samples_as_tokens_or_features(size, length):
    like_stock(attends, SLICES, sequences(12, 11, length=length), size, positions=torch.nn.Embedding(12, 4))


@pytest.mark.parametrize("size", [4, 6])
@table(
    one_call={
        "a square transposed": lambda m, x, y: mean(m, x.T.reshape(-1, 4), y),
        "a constant for each position": lambda m, x, y: (each(m, x, y) * x.new_ones(12).cumsum(0)[: len(x)]).mean(),
    },
    slices={"a constant for each feature": lambda m, x, y: mean(m, x * torch.arange(4, device=x.device), y)},
)
def test_a_coincidence_does_not_change_what_an_axis_means(step, route, size):
    like_stock(step, route, points(12, 12), size)


@table(
    slices={
        "reshaped": lambda m, x, y: mean(m, x.view(-1, 2, 2).flip(1).view(len(x), -1), y),
        "time first": lambda m, x, y: F.cross_entropy(m.body(x[:, None]).transpose(0, 1).flatten(0, 1), y),
        "classes first": lambda m, x, y: F.cross_entropy(m.body(x)[..., None], y[:, None]),
    },
    one_call={
        "a statistic": lambda m, x, y: mean(m, x / x.norm(dim=0), y),
        "pairs": lambda m, x, y: mean(m, x, y) + ((out := m.body(x)) @ out.T).square().mean(),
        "a broadcast": lambda m, x, y: (m.body(x)[:, :1] - y).square().mean(),
        "a divisor": lambda m, x, y: (each(m, x, y) / len(x)).sum(),
        "a running sum": lambda m, x, y: mean(m, x.cumsum(0), y),
    },
)
def test_slices_of_one_sample(step, route):
    like_stock(step, route, points(4, 3), 1)


def overwritten(index):
    def step(m, x, y):
        x = x.clone()
        x[index] = 0
        return mean(m, x, y)

    return step


@table(
    one_call={
        "with a column": lambda m, x, y: m.body(x)[:8, 0].pow(2).mean(),
        "further on": lambda m, x, y: m.body(x)[:11, 0].pow(2).mean(),
        "after an ellipsis": lambda m, x, y: m.body(x).T[None, ..., 0:8].pow(2).mean(),
        "after a mask": lambda m, x, y: m.body(x).T.unflatten(0, (2, 3))[x.new_ones(2, 3).bool(), :8].pow(2).mean(),
        "up to a count": lambda m, x, y: m.body(x)[: (y > 0).sum(), 0].pow(2).mean(),
        "assigned": overwritten(slice(8)),
        "assigned in a column": overwritten((slice(8), 1)),
    },
    slices={
        "all rows": lambda m, x, y: m.body(x)[: len(x), 0].pow(2).mean(),
        "all columns": lambda m, x, y: m.body(x)[:, :9].pow(2).mean(),
    },
)
def test_a_stop_beyond_the_rows_of_a_slice_where_no_probe_of_the_whole_fits(step, route):
    def limited(m, x, y):
        return out_of_memory() if in_trial() and len(x) > 8 else step(m, x, y)

    like_stock(limited, route, points(16), 8)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_trace_leaves_a_transformer_on_its_fast_path():
    """That has zeros at padded positions, and cannot be followed. The slow path would be, and give other values."""

    def step(m, x, y):
        with torch.no_grad():
            x = m.encoder.eval()(x, src_key_padding_mask=y < 0)
        return m.body(x).pow(2).mean()

    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    with pytest.raises(SlicingError, match="nested"):
        like_stock(step, SLICES, sequences(12), options={"recompute": False}, encoder=encoder)
