"""The samples of a batch are followed from its lists, arrays and graphs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data

from slicewise import MicroBatch
from tests.proof.steps import ONE_CALL, SLICES, each, like_stock, table, with_column
from tests.support import ROUNDING, Net, distance, fit


@pytest.mark.parametrize("kind", [list, np.array], ids=["list", "array"])
@table(
    slices={"as they are": lambda numbers: numbers},
    one_call={"sorted": sorted, "over their sum": lambda numbers: np.divide(numbers, sum(numbers))},
)
def test_weights_from_python(step, route, kind):
    def weighted(m, x, y, numbers):
        return {"loss": (each(m, x, y) * torch.tensor(step(numbers)).to(x)).mean(), "numbers": numbers}

    like_stock(weighted, route, with_column(lambda at, n: kind([1.0 + 7 * i % 11 for i in range(n)]), 13, 12))


def test_a_list_of_tensors_takes_one_call():
    def step(m, x, y, boxes):
        return (each(m, x, y) * torch.stack([own.mean() for own in boxes])).mean()

    like_stock(step, ONE_CALL, with_column(lambda at, n: [torch.rand(1 + i % 3, 4) for i in range(n)], 13, 12))


def graphs(count, nodes=lambda k: 3 + k % 5):
    def graph(size):
        edges = torch.randint(size, (2, 3 * size))
        return Data(torch.randn(size, 4).double(), edges, y=torch.randint(6, (1,)), kind=torch.randint(6, (size,)))

    return Batch.from_data_list([graph(nodes(k)) for k in range(count)])


def pooled(pool):
    return lambda m, b: F.cross_entropy(m.body(pool(m.conv(b.x, b.edge_index), b.batch)), b.y)


def by_node(m, b):
    return F.cross_entropy(m.body(m.conv(b.x, b.edge_index)), b.kind)


def over_nodes(m, b):
    return F.cross_entropy(m.body(m.conv(b.x, b.edge_index)), b.kind, reduction="sum") / b.num_nodes


def by_edge(m, b):
    nodes = m.body(m.conv(b.x, b.edge_index))
    return (nodes[b.edge_index[0]] * nodes[b.edge_index[1]]).sum(1).sigmoid().mean()


def across_graphs(m, b):
    return F.cross_entropy(m.body(m.conv(b.x, (b.edge_index + 1) % b.num_nodes)), b.kind)


GRAPH_STEPS = {
    "SAGE, mean": (gnn.SAGEConv, pooled(gnn.global_mean_pool), SLICES),
    "GCN, sum": (gnn.GCNConv, pooled(gnn.global_add_pool), SLICES),
    "GAT, maximum": (gnn.GATConv, pooled(gnn.global_max_pool), SLICES),
    "nodes": (gnn.GraphConv, by_node, SLICES),
    "edges": (gnn.GraphConv, by_edge, SLICES),
    "over the number of nodes": (gnn.GraphConv, over_nodes, ONE_CALL),
    "edges across graphs": (gnn.GraphConv, across_graphs, ONE_CALL),
}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", GRAPH_STEPS)
@pytest.mark.filterwarnings("ignore:slicewise.*saves no memory")
def test_a_batch_of_graphs(name, size):
    layer, step, route = GRAPH_STEPS[name]

    def build():
        torch.manual_seed(1)
        return Net(step, nn.Identity(), conv=layer(4, 4))

    batches = [graphs(7), graphs(8)]
    got, want = fit(build(), batches, MicroBatch(size)), fit(build(), batches)
    assert distance(got.moved, want.moved) < ROUNDING
    assert got.routes == [route] * 2, str(got.reports[0])
    assert route != SLICES or max(call[0] for call in got.calls[1]) <= 7 * size
