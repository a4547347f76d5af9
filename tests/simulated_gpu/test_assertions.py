"""No kernel gets input on which CUDA's would assert. The `card` fixture checks that at the end of each test."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slicewise import MicroBatch
from slicewise.state.bounds import inputs_checked, stop_checking
from tests.capped import clips, deep
from tests.simulated_gpu.shortage import fit_short
from tests.support import Net, classify, fit_both, points

pytestmark = pytest.mark.simulated

USES = {
    "index": lambda x, i: x[i],
    "index of columns": lambda x, i: x.T[:, i],
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "gather": lambda x, i: x.gather(0, i[:, None].expand(2, 3)),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[:, None], x, "amax"),
    "take": lambda x, i: x.take(3 * i),
    "put": lambda x, i: x.put(3 * i, x[0, :2]),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "one_hot": lambda x, i: F.one_hot(i, 3),
    "nll_loss": lambda x, i: F.nll_loss(x[:2], i),
    "masked_scatter": lambda x, i: x.masked_scatter(torch.arange(3, device="cuda") < i[1], x[:2]),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy((2 - i[1:] * x[0, :1]).sqrt(), x[0, :1]),
    "multinomial": lambda x, i: torch.multinomial(x * (2.5 - i[1]), 1),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_bad_input_raises_before_the_kernel_runs(card, use, mode):
    x, good, bad = torch.ones(3, 3).cuda(), torch.tensor([0, 2]).cuda(), torch.tensor([0, 3]).cuda()
    torch.manual_seed(0)
    want = USES[use](x, good)
    with inputs_checked(x.device), mode():
        torch.manual_seed(0)
        assert torch.equal(USES[use](x, good), want)
        with pytest.raises((IndexError, ValueError), match="where it takes"):
            USES[use](x, bad)
    stop_checking()


def test_the_deviation_of_one_sample_is_not_fed_to_binary_cross_entropy(card):
    def step(m, batch):
        scores = m.body(batch[0]).mean(1)
        return F.binary_cross_entropy((scores + scores.std(0))[:, 0].sigmoid(), (batch[1] > 2).double())

    card.caching = False
    got, _ = fit_short(card, deep(step=step), clips(32, 16), 0.5, MicroBatch())
    assert got.reports[0].checkpointed


def test_an_index_into_the_batch_that_only_a_real_slice_meets(card):
    def step(m, batch):
        with torch.no_grad():
            m.body(batch[0])[batch[2]]
        return classify(m, batch)

    data = [(x, y, torch.zeros_like(y)) for x, y in points(*[19] * 7)]
    data[6][2][3] = 18
    route = ["slices"] * 6 + ["recompute"]
    fit_both(lambda: Net(step), data, MicroBatch(5), route=route, accelerator="cuda")


def test_saved_pivots_keep_their_values_while_checkpointing_is_planned(card):
    class Solve(nn.Module):
        def forward(self, x):
            matrices = 0.1 * x[..., :9].unflatten(-1, (3, 3)) + torch.eye(3, device=x.device)
            return x + torch.linalg.solve(matrices, x[..., :3, None]).sum(-2)

    card.caching = False
    got, _ = fit_short(card, deep(Solve, depth=6), clips(1, 512), 0.5, MicroBatch())
    assert got.reports[0].checkpointed
