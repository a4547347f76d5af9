"""Short programs on split tensors. `judge` holds what the trace says of each against the whole batch."""

import math
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from slicewise import MicroBatch
from slicewise.proof import views
from slicewise.proof.call import Mixes
from slicewise.proof.roles import Mixed, Split
from tests.proof.parts import CannotRun, judge, runs, traced
from tests.support import Net, assert_same_logs, fit_both, points

ROWS = Split(0)
SIZES = [(3, 4), (1, 2, 4)]
OWN_ORDER = "split in an order of its own"


def floats(*sizes):
    return torch.randn(sizes, dtype=torch.float64, requires_grad=True)


def verdicts(program, sizes):
    """Of a program that takes features [n, 6], classes [n] below 5, and weights [5, 6]."""
    inputs = [floats(7, 6), torch.tensor([0, 3, 1, 4, 4, 2, 0]), floats(5, 6)]
    return judge(program, inputs, [ROWS, ROWS, None], sizes)


def rows(x):
    return torch.arange(len(x))


def assigned(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def matrices(x):
    return x[:, :, None] * x[:, None, :] + torch.eye(6)


def input_gradient(function):
    def program(x, y, w):
        out = function(x, w)
        return torch.autograd.grad(out, (x, w), out.detach().cos())

    return program


def two_masks(x, y, w):
    """Each takes one value of a sample. The second is likely to have the address of the first."""
    first = x.T[(x == x.amax(1, keepdim=True)).T]
    return first * x.T[(x == x.amin(1, keepdim=True)).T]


def one_mask_changed(x, y, w):
    mask = (x == x.amax(1, keepdim=True)).T
    first = x.T[mask]
    return first * x.T[mask.copy_(mask.roll(1, 0))]


def one_mask(x, y, w):
    mask = x.T > 0
    return (x.T[mask] * x.exp().T[mask]).mean()


FOLLOWED = {
    "a value by its class": (lambda x, y, w: x[rows(x), y], "split"),
    "the rows by their positions": (lambda x, y, w: x.index_select(0, rows(x)), "split"),
    "a write by class": (lambda x, y, w: assigned(x, (rows(x), y), 1.0), "split"),
    "positions": (lambda x, y, w: rows(x).int().long()[:, None].expand(-1, 2), "index"),
    "a selection": (lambda x, y, w: x[y > 1], "split"),
    "the mean of a selection": (lambda x, y, w: x[y > 1].mean(), "total"),
    "two selections by one mask": (lambda x, y, w: (x[y > 1].sum(1) * y[y > 1]).sum(), "total"),
    "a selection across time": (lambda x, y, w: x.T[x.T > 0], OWN_ORDER),
    "two of those by one mask": (one_mask, "total"),
    "a write to a selection": (lambda x, y, w: assigned(x, y != 1, x[y != 1] * 2), "split"),
    "the positions of a selection": (lambda x, y, w: torch.where(y > 1)[0], "index"),
    "a selection by positions": (lambda x, y, w: x[(y > 1).nonzero()[:, 0]].sum(), "total"),
    "rows repeated by a count": (lambda x, y, w: x.repeat_interleave(y, dim=0), "split"),
    "rows repeated alike": (lambda x, y, w: x.repeat_interleave(3, dim=0), "split"),
    "columns repeated": (lambda x, y, w: x.repeat_interleave(torch.tensor([1, 0, 2, 1, 1, 3]), dim=1), "split"),
    "two views": (lambda x, y, w: torch.cat([x, -x]), "split"),
    "two views apart again": (lambda x, y, w: torch.sub(*torch.cat([x, 2 * x]).exp().chunk(2)), "split"),
    "two views and their classes": (lambda x, y, w: F.cross_entropy(torch.cat([x, -x]), y.repeat(2)), "total"),
    "the last of three views": (lambda x, y, w: torch.cat([x, -x, 2 * x])[2 * len(x) :], "split"),
    "two views on an axis": (lambda x, y, w: torch.cat([x, -x]).view(2, -1, 6)[1], "split"),
    "runs of unequal length": (lambda x, y, w: torch.cat([x.flatten(), x[:, 0]]), OWN_ORDER),
    "time first": (lambda x, y, w: x.T.reshape(-1, 1).exp().view(-1, len(x)), "split"),
    "sliding windows": (lambda x, y, w: x.as_strided((len(x), 4, 3), (6, 1, 1)), "split"),
    "one-hot classes": (lambda x, y, w: F.one_hot(y, 5), "split"),
    "as many classes as the batch has": (lambda x, y, w: F.one_hot(y), "split"),
    "the range": (lambda x, y, w: x.detach().aminmax(), "total"),
    "the spread": (lambda x, y, w: (*torch.std_mean(x.detach()), x.detach().var(0, correction=0)), "total"),
    "the spread of a selection": (lambda x, y, w: x[y > 2].detach().std(), "total"),
    "a norm": (lambda x, y, w: (x @ w.T).norm() + x.norm(3, dim=0).sum(), "total"),
    "a norm of zero": (lambda x, y, w: (x * 0).norm(), "total"),
    "counts": (lambda x, y, w: torch.ones(5).long().scatter_add_(0, y, torch.ones_like(y)), "total"),
    "sums by class": (lambda x, y, w: w.detach().index_add(0, y, x, alpha=2).square().sum(), "total"),
    "distances to codes": (lambda x, y, w: torch.cdist(x, w), "split"),
    "a bilinear form": (lambda x, y, w: F.bilinear(x, x, w[:, :, None] * w[:, None, :]), "split"),
    "a factor of each matrix": (lambda x, y, w: torch.linalg.cholesky(matrices(x)).logdet(), "split"),
    "a system for each sample": (lambda x, y, w: torch.linalg.solve(matrices(x), x), "split"),
    "singular values": (lambda x, y, w: torch.linalg.svdvals(matrices(x).detach()), "split"),
    "a convolution's gradients": (input_gradient(lambda x, w: F.conv1d(x[:, None], w[:, None])), ["split", "total"]),
    "a layer norm's gradients": (input_gradient(lambda x, w: F.layer_norm(x, [6], w[0])), ["split", "total"]),
}

REFUSED = {
    "positions as numbers": lambda x, y, w: x * rows(x)[:, None],
    "positions as floats": lambda x, y, w: rows(x).double(),
    "positions in a table": lambda x, y, w: w.repeat(2, 1)[rows(x)],
    "positions as classes": lambda x, y, w: rows(x) == y,
    "positions through an embedding": lambda x, y, w: F.embedding(rows(x), rows(x)[:, None]).double(),
    "classes as positions": lambda x, y, w: x[y * 0],
    "the first row as padding": lambda x, y, w: F.embedding(rows(x), x, padding_idx=0),
    "the rows in reverse": lambda x, y, w: x[rows(x).flip(0)],
    "positions in two views": lambda x, y, w: torch.cat([x, -x])[torch.arange(2 * len(x))],
    "coordinates": lambda x, y, w: (x > 0).nonzero(),
    "two masks across time": two_masks,
    "a mask that is changed": one_mask_changed,
    "views against neighbours": lambda x, y, w: torch.cat([x, -x]) * x.repeat_interleave(2, dim=0),
    "a bank of other rows": lambda x, y, w: torch.cat([x, w]),
    "as many copies as samples": lambda x, y, w: x.repeat(len(x), 1),
    "as many copies of a selection": lambda x, y, w: x.T[x.T > 0].repeat(len(x)).sum(),
    "the first rows": lambda x, y, w: x[:100],
    "chunks that a slice does not fill": lambda x, y, w: x.split(12),
    "one row in as many as there are": lambda x, y, w: x[:: len(x)],
    "a write to the first row": lambda x, y, w: assigned(x, 0, 1.0),
    "one row more than there are": lambda x, y, w: torch.ones(len(x) + 1).sum(),
    "windows that reach the next row": lambda x, y, w: x.as_strided((len(x) - 1, 9), (6, 1)),
    "other strides": lambda x, y, w: x.as_strided(x.shape, (1, len(x))),
    "a reshape in place of a transpose": lambda x, y, w: x.view(6, -1),
    "samples as their own kernels": lambda x, y, w: F.conv1d(z := x[:, None], z).sum(1),
    "samples as their own table": lambda x, y, w: torch.isin(y, y),
    "samples as their own boundaries": lambda x, y, w: torch.bucketize(y, y),
    "attention across samples": lambda x, y, w: F.scaled_dot_product_attention(*[x[None, None]] * 3),
    "pooling across samples": lambda x, y, w: F.max_pool2d(x[None], 3, 1, 1),
    "distances between samples": lambda x, y, w: torch.cdist(x, x),
    "the gradient of a spread": lambda x, y, w: x.std(),
    "the gradient of the largest value": lambda x, y, w: x.norm(math.inf),
    "sums added to weights": lambda x, y, w: w.index_add(0, y, x),
    "the last sample of each class": lambda x, y, w: w.detach().index_copy(0, y, x),
}


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(("program", "expected"), FOLLOWED.values(), ids=FOLLOWED)
def test_follows(program, expected, sizes):
    found = verdicts(program, sizes)
    assert found == (expected if isinstance(expected, list) else [expected] * len(found))


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("program", REFUSED.values(), ids=REFUSED)
def test_refuses(program, sizes):
    assert verdicts(program, sizes)[0].startswith("refused")


def test_refuses_one_row_that_is_broadcast_to_a_selection():
    def program(x, into, out_of):
        return assigned(x, into, x[out_of])

    masks = torch.tensor([[1, 1, 0, 0, 0], [0, 1, 0, 1, 0]]).bool()
    assert judge(program, [floats(5, 6), *masks], [ROWS] * 3, (2, 3))[0].startswith("refused")


def test_follows_bags_of_tokens():
    def program(tokens, table):
        return F.embedding_bag(tokens, table)

    assert judge(program, [torch.randint(5, (7, 4)), floats(5, 6)], [ROWS, None], (2, 5)) == ["split"]


@pytest.mark.parametrize("flat", [False, True])
def test_follows_the_ctc_loss(flat):
    def program(scores, targets, frames, lengths):
        return F.ctc_loss(scores.log_softmax(2), targets.flatten() if flat else targets, frames, lengths)

    inputs = [floats(9, 7, 5), torch.randint(1, 5, (7, 2)), torch.randint(6, 10, (7,)), torch.full((7,), 2)]
    assert judge(program, inputs, [Split(1), ROWS, ROWS, ROWS], (3, 4)) == ["total"]


# Graphs: seven of three nodes and four edges each

EDGES = (
    torch.randint(3, (2, 7, 4), generator=torch.Generator().manual_seed(0)) + 3 * torch.arange(7)[:, None]
).flatten(1)


def on_graphs(program):
    return judge(program, [floats(21, 6), EDGES], [ROWS, Split(1, target=21)], (2, 5))[0]


def with_loops(x, edges):
    edges = torch.cat([edges[:, edges[0] != edges[1]], rows(x).repeat(2, 1)], 1)
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])


@pytest.mark.parametrize(
    "program",
    [
        lambda x, edges: torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]),
        lambda x, edges: x.scatter_reduce(0, edges[1, :, None].expand(-1, 6), x.index_select(0, edges[0]), "amax"),
        lambda x, edges: x.gather(0, edges[0, :, None].expand(-1, 6)) * x[edges[1]],
        lambda x, edges: x.index_put((edges[1],), F.embedding(edges[0], x), accumulate=True),
        with_loops,
    ],
)
def test_follows_messages_along_edges(program):
    assert on_graphs(program) == "split"


@pytest.mark.parametrize(
    "program",
    [
        lambda x, edges: x[(edges[0] + 1) % len(x)],
        lambda x, edges: x[edges[0]] * edges[1, :, None],
        lambda x, edges: x[edges[0]][edges[1]],
        lambda x, edges: torch.cat([x, x])[edges[0]],
        lambda x, edges: edges[0] == 0,
        lambda x, edges: edges.sum(),
        lambda x, edges: x.new_zeros(50, 6).index_add(0, edges[1], x[edges[0]]),
    ],
)
def test_refuses_the_number_of_a_node(program):
    assert on_graphs(program).startswith("refused")


# Reshaping


@pytest.mark.parametrize(
    ("shape", "role", "asked", "lone", "expected"),
    [
        ((3, 4, 5), Split(0), (12, 5), False, Split(0)),
        ((12, 5), Split(0), (3, 4, 5), False, Split(0)),
        ((4, 3, 5), Split(1), (12, 5), False, Split(0, 4)),
        ((12, 5), Split(0, 4), (4, 3, 5), False, Split(1)),
        ((12, 5), Split(0, 4), (-1, 3, 5), False, Split(1)),
        ((12, 5), Split(0, 4), (2, 6, 5), False, Split(1, 2)),
        ((3, 5), Split(0), (1, 3, 5), False, Split(1)),
        ((2, 5), Split(0), (-1, 2, 5), False, Split(0)),
        ((0, 6), Split(0), (0, 2, 3), False, Split(0)),
        ((3, 6), Split(0, "named"), (1, 3, 2, 3), False, Split(1, "named")),
        ((1, 5), Split(0), (1, 1, 5), True, Split(0)),
        ((1, 4, 5), Split(0), (1, 4, 1, 5), True, Split(0)),
        ((4, 5), Split(0), (1, 4, 5), True, Split(0)),
        ((4, 1, 6), Split(1), (4, 1, 2, 3), True, Split(1)),
        ((4, 5), Split(0, 4), (4, 1, 5), True, Split(1)),
    ],
)
def test_the_likeliest_role_of_a_reshaped_tensor(shape, role, asked, lone, expected):
    assert views.reshaped(shape, role, asked, torch.empty(shape).view(asked), lone)[0] == expected


@pytest.mark.parametrize(("role", "asked"), [(Split(1), (3, 4)), (Split(0, "named"), (12,)), (Split(0, 4), (6, 2))])
def test_a_reshape_that_regroups_samples_has_no_role(role, asked):
    with pytest.raises(Mixes):
        views.reshaped((4, 3), role, asked, torch.empty(asked), lone=False)


def reshape(x, n, draw):
    """A random shape, in which one size is a multiple of the number of samples, or else is left to torch."""
    rest, sizes = x.numel() // n, []
    for pick in draw[:2]:
        divisors = [size for size in range(1, rest + 1) if not rest % size]
        sizes.append(divisors[pick % len(divisors)])
        rest //= sizes[-1]
    sizes.insert(draw[2] % 3, -1 if draw[2] > 5 else rest * n)
    return x.reshape(sizes)


MOVES = [
    reshape,
    reshape,
    lambda x, n, draw: x.transpose(draw[0] % x.ndim, draw[1] % x.ndim),
    lambda x, n, draw: torch.cat([x, x.sin()], draw[0] % x.ndim),
    lambda x, n, draw: torch.stack([x, x.sin()], draw[0] % x.ndim),
    lambda x, n, draw: x.chunk(2, draw[0] % x.ndim)[-(draw[1] % 2)],
    lambda x, n, draw: x.transpose(0, draw[0] % x.ndim)[draw[1] % 2 :: 2],
    lambda x, n, draw: x.repeat_interleave(2, draw[0] % x.ndim),
    lambda x, n, draw: x.cumsum(draw[0] % x.ndim),
    lambda x, n, draw: x.flatten(draw[0] % x.ndim),
]


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.sampled_from(MOVES), st.tuples(*[st.integers(0, 11)] * 3)), min_size=1, max_size=5),
    st.sampled_from([(2, 3), (2, 4), (1, 2), (4, 2), (3, 6), (1, 1, 1)]),
)
def test_parts_give_the_whole_after_any_chain_of_views(moves, sizes):
    def program(x):
        n = len(x)
        for move, draw in moves:
            x = move(x, n, draw)
        return x

    inputs = [floats(sum(sizes), 4, 6)]
    with suppress(CannotRun):
        if runs(program, inputs):
            judge(program, inputs, [ROWS], sizes)


def test_a_result_that_only_backward_needs_has_no_role():
    part = traced(lambda x: x.max(0), [floats(3, 6)], [ROWS], 3)
    assert isinstance(part.roles[1], Mixed)


@pytest.mark.parametrize("size", [1, 4])
def test_trains_on_a_norm_and_on_sums_by_class_and_logs_the_spread(size):
    def step(module, batch):
        scores, classes = module.body(batch[0]), batch[1]
        module.log_dict({"spread": scores.std(), "norm": scores.norm(), "largest": scores.max()})
        centres = scores.new_zeros(6, 6).index_add_(0, classes, scores)
        return (scores - F.one_hot(classes, 6)).norm() + centres.square().mean()

    assert_same_logs(*fit_both(lambda: Net(step), points(9, 7), MicroBatch(size=size), route="counted slices"))
