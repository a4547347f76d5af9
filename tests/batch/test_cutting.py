"""Finding samples, cutting and joining."""

from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch_geometric.data import Batch, Data
from transformers import BatchEncoding

from slicewise import SlicingError, register_splitter
from slicewise.batch import tree
from slicewise.batch.cuts import SliceConstraints, balanced
from slicewise.batch.join import Joiner
from slicewise.batch.layout import Layout

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True, slots=True)
class Frozen:
    first: object
    second: object


class ReadOnly(Mapping):
    def __init__(self, first, second):
        self._items = {"first": first, "second": second}

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return 2


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


CONTAINERS = [
    Pair,
    Frozen,
    ReadOnly,
    lambda a, b: Attributes(first=a, second=b),
    lambda a, b: SimpleNamespace(first=a, second=b),
    lambda a, b: defaultdict(list, first=a, second=b),
    *(
        lambda a, b, k=k: k({"first": a, "second": b})
        for k in (dict, OrderedDict, UserDict, MappingProxyType, BatchEncoding)
    ),
]
# Each makes a leaf for the samples with the given numbers, so the expected slice needs no cutting code.
LEAVES = [
    lambda ids: torch.tensor(ids),
    lambda ids: torch.tensor(ids)[:, None, None].expand(-1, 3, 2).double(),
    lambda ids: np.array(ids)[:, None] * np.ones(4),
    lambda ids: [f"sample {i}" for i in ids],
    lambda ids: tuple(ids),
    lambda ids: [torch.full((i + 20, 2), i) for i in ids],
    lambda ids: [{"label": torch.tensor(i), "name": str(i)} for i in ids],
    lambda ids: [torch.tensor(ids), -torch.tensor(ids)],
    lambda ids: None,
    lambda ids: 0.5,
    lambda ids: "name",
    lambda ids: torch.tensor(7),
]
NESTS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(
        lambda make, a, b: lambda ids: make(a(ids), b(ids)), st.sampled_from(CONTAINERS), inner, inner
    ),
    max_leaves=5,
)


def contents(node):
    members = tree.children(node)
    if members is None:
        return type(node), node.tolist() if hasattr(node, "tolist") else node
    return type(node), {key: contents(member) for key, member in members.items()}


@given(NESTS, st.integers(2, 12), st.integers(1, 12))
def test_slices_hold_the_right_samples_and_join_into_the_batch(nest, count, limit):
    def make(ids):
        return {"x": torch.tensor(ids), "y": torch.tensor(ids), "nest": nest(ids)}

    batch, slices = make(list(range(count))), balanced(count, limit)
    samples = Layout().read(batch)
    parts = [samples.take(indices) for indices in slices]
    assert [contents(part) for part in parts] == [contents(make(list(indices))) for indices in slices]
    assert contents(batch) == contents(make(list(range(count))))
    joiner = Joiner([len(indices) for indices in slices])
    for column in samples.columns:
        joined = joiner.rows([tree.at(part, column.path) for part in parts], column.axis)
        assert contents(joined) == contents(column.value)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 9), st.integers(1, 3))
def test_cuts_are_balanced_and_keep_groups_whole(count, limit, unit, least):
    constraints = SliceConstraints(unit, least)
    slices = balanced(count, limit, constraints)
    assert [i for piece in slices for i in piece] == list(range(count))
    assert all(piece.start % unit == 0 and len(piece) >= min(count, constraints.smallest) for piece in slices)
    groups = [len(piece) // unit for piece in slices]
    assert max(groups) - min(groups) <= 1
    assert max(map(len, slices)) <= max(limit, 2 * constraints.smallest - 1)
    if unit == least == 1:
        assert len(slices) == -(-count // limit)


def test_attributes_that_mirror_items_follow_the_slice():
    assert len(Layout().read(Attributes(x=torch.ones(5), y=torch.ones(5))).take(range(2)).x) == 2


def test_two_views_of_two_samples():
    views = [torch.ones(2, 3), torch.zeros(2, 3)]
    for batch in (views, (views, torch.arange(2)), {"views": views}):
        part = Layout().read(batch).take(range(1))
        assert [len(t) for t in tree.tensors(part)] == [1] * len(tree.tensors(batch))


def test_three_images_of_three_channels_with_their_targets():
    batch = [torch.ones(3, 8, 8) for _ in range(3)], [{"boxes": torch.ones(n, 4)} for n in (1, 5, 2)]
    images, targets = Layout().read(batch).take(range(2))
    assert [image.shape for image in images] == [(3, 8, 8)] * 2
    assert len(targets) == 2


def test_what_earlier_batches_showed_settles_a_coincidence():
    def batch(n):
        ragged = [torch.ones(3, i + 1) for i in range(n)]
        return {"x": torch.ones(n), "y": torch.ones(n), "mix": torch.eye(3), "size": [32, 32, 3], "ragged": ragged}

    layout = Layout()
    layout.read(batch(8))
    part = layout.read(batch(3)).take(range(2))
    assert (part["mix"].shape, part["size"], len(part["ragged"]), len(part["ragged"][0])) == ((3, 3), [32, 32, 3], 2, 3)


def test_a_list_of_samples_as_the_batch():
    batch = [(torch.ones(5), i) for i in range(12)]
    assert [label for _, label in Layout().read(batch).take([3, 1])] == [3, 1]


def test_an_ambiguity_names_both_leaves_and_the_cure():
    batch = {"x": torch.ones(30, 8, 2), "y": torch.ones(8)}
    with pytest.raises(SlicingError, match=r"'x'.*30.*'y'.*8.*batch_dim"):
        Layout().read(batch)
    for axes in (1, {"x": 1}):
        assert [t.shape for t in Layout(axes).read(batch).take(range(3)).values()] == [(30, 3, 2), (3,)]
    assert Layout({"x": None}).read(batch).take(range(3))["x"] is batch["x"]


@pytest.mark.parametrize("lengths", [(5, 4, 2, 1), (2, 5, 1, 4)])
def test_packed_sequences(lengths):
    rows = [torch.randn(n, 3) for n in lengths]
    packed = pack_sequence(rows, enforce_sorted=lengths[0] == 5)
    samples = Layout().read((packed, torch.arange(4)))
    parts = [samples.take(indices)[0] for indices in (range(3), range(3, 4))]
    torch.testing.assert_close(unpack_sequence(parts[0]), rows[:3])
    torch.testing.assert_close(unpack_sequence(parts[1]), rows[3:])


def test_graphs_are_counted_and_weighed_by_their_nodes():
    graphs = [
        Data(x=torch.randn(n, 2), edge_index=torch.randint(n, (2, 2 * n)), y=torch.tensor([n])) for n in (3, 40, 5, 4)
    ]
    batch = Batch.from_data_list(graphs, follow_batch=["x"])
    batch.weight = torch.arange(4.0)
    samples = Layout().read(batch)
    part, want = samples.take(range(1, 3)), Batch.from_data_list(graphs[1:3], follow_batch=["x"])
    want.weight = torch.tensor([1.0, 2.0])
    torch.testing.assert_close(part.to_dict(), want.to_dict())
    assert samples.load([1]) > 5 * samples.load([0])


def test_a_registered_class_and_its_subclasses():
    class Rows:
        def __init__(self, values):
            self.values = values

    class Special(Rows):
        pass

    batch = {"rows": Special(torch.arange(6))}
    with pytest.raises(SlicingError, match="register_splitter"):
        Layout().read(batch)
    register_splitter(Rows, count=lambda rows: len(rows.values), take=lambda rows, indices: Rows(rows.values[indices]))
    assert Layout().read(batch).take(range(2, 4))["rows"].values.tolist() == [2, 3]
