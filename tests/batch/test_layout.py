"""Batches as libraries make them, and layouts that change from one batch to the next."""

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Batch, Data

from slicewise import MicroBatch
from slicewise.batch import tree
from slicewise.batch.layout import Layout
from slicewise.batch.samples import copied
from tests.support import Net, fit_both, points


def ones(**shapes):
    return {name: torch.ones(shape) for name, shape in shapes.items()}


def text(n):
    return ones(ids=(n, 20), mask=(n, 20), labels=(n, 20))


IMAGE = (3, 16, 16)
MOLECULES = ones(z=(50,), position=(50, 3), molecule=(50,), edges=(2, 900), energy=(6,))
LIBRARIES = {  # a batch, the loader's batch size, and what is cut
    "boxes in columns": (ones(img=(6, *IMAGE), index=(13,), cls=(13, 1), box=(13, 4)), None, ["img"]),
    "fewer boxes than images": (ones(img=(6, *IMAGE), index=(4,), cls=(4, 1), box=(4, 4)), None, ["img"]),
    "boxes in a table": (ones(img=(6, *IMAGE), table=(13, 6)), None, ["img"]),
    "boxes with masks": (ones(img=(6, *IMAGE), cls=(12, 1), box=(12, 4), masks=(12, 16, 16)), 6, ["img"]),
    "concatenated targets": (ones(x=(6, 40, 8), targets=(31,), lengths=(6,)), None, ["x", "lengths"]),
    "patches": ({**text(6), **ones(patches=(384, 48), grid=(6, 3))}, None, ["ids", "mask", "labels", "grid"]),
    "hard negatives": (ones(query=(6, 20), negative=(24, 20), negative_mask=(24, 20)), 6, ["query"]),
    "unlabelled images": (ones(x=(6, *IMAGE), y=(6,), u=(21, *IMAGE)), 6, ["u"]),
    "crops of a few files": (ones(crops=(24, *IMAGE), file=(6,)), 6, ["crops"]),
    "chunks of a few files": ({**text(23), **ones(file=(6,))}, 6, ["ids", "mask", "labels"]),
    "flat molecules": (MOLECULES, 6, ["energy"]),
    "flat molecules of no known number": (MOLECULES, None, ["z", "position", "molecule"]),
    "a large shared table": (ones(x=(6, 5), y=(6,), table=(1000, 5)), None, ["x", "y"]),
    "time-major": (ones(x=(24, 6, 10), y=(6,)), 6, ["y"]),
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_the_leaves_that_hold_the_samples_are_cut_and_the_others_shared(name):
    batch, hint, cut = LIBRARIES[name]
    samples = Layout().read(batch, hint=hint)
    assert samples.axes == dict.fromkeys(cut, 0)
    assert samples.shared == [key for key in batch if key not in cut]
    assert samples.count == len(batch[cut[0]])


@pytest.mark.parametrize(
    ("kind", "hint", "axes", "count"),
    [
        (tuple, 6, 0, 6),
        (list, 6, 0, 6),
        (tuple, None, 0, 24),
        (list, None, {"0": 0, "1": None}, 6),
        (list, None, 0, 2),
        (tuple, 2, 0, 2),
    ],
)
def test_two_dictionaries_of_unequal_lengths_are_fields_unless_they_may_be_two_samples(kind, hint, axes, count):
    assert Layout(axes).read(kind([text(6), text(24)]), hint=hint).count == count


def test_size_holds_for_queries_beside_more_passages():
    def step(module, batch):
        queries, passages = (module.body(side["x"]) for side in batch)
        return F.cross_entropy(queries @ passages.T, 4 * torch.arange(len(queries), device=queries.device))

    batches = [({"x": x[::4]}, {"x": x}) for x, _ in points(24, 24)]
    got, _ = fit_both(lambda: Net(step), batches, MicroBatch(8), route="recompute", rows=8)
    assert got.sizes == [8, 8]


@pytest.mark.parametrize("count", [1, 2, 3, 4, 16])
@pytest.mark.parametrize("outer", [tuple, list])
@pytest.mark.parametrize("target", [lambda i: {"boxes": torch.ones(3, 4)}, lambda i: i], ids=["boxes", "classes"])
def test_zipped_samples_are_read_field_by_field(count, outer, target):
    samples = Layout().read(outer(zip(*[(torch.full(IMAGE, i), target(i)) for i in range(count)], strict=True)))
    images, targets = samples.take([count - 1])
    assert samples.count == count
    torch.testing.assert_close((images, targets), ((torch.full(IMAGE, count - 1),), (target(count - 1),)))


def test_tuples_of_views_and_of_their_labels_are_not_taken_for_zipped_samples():
    batch = (torch.ones(7, 3), torch.ones(7, 3)), (torch.arange(7), torch.arange(7))
    assert Layout().read(batch).axes == {"0.0": 0, "0.1": 0, "1.0": 0, "1.1": 0}


def test_zipped_images_and_masks():
    batch = tuple(zip(*[(torch.ones(IMAGE), torch.ones(IMAGE)) for _ in range(6)], strict=True))
    assert Layout().read(batch).axes == {"0": 0, "1": 0}


@pytest.mark.parametrize("count", [2, 7])
def test_a_target_without_a_weight(count):
    batch = ones(past=(count, 12, 3), lengths=(count,)), (torch.ones(count, 4), None)
    inputs, (target, weight) = Layout().read(batch, hint=count).take(range(1))
    assert (inputs["past"].shape, target.shape, weight) == ((1, 12, 3), (1, 4), None)


def test_graphs_count_for_more_than_the_tables_beside_them():
    graphs = Batch.from_data_list([Data(z=torch.ones(n), y=torch.ones(1)) for n in (3, 9, 5)])
    assert Layout().read((graphs, torch.ones(17, 64), torch.ones(17, 64))).axes == {"0": 0}


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("make", [lambda n: torch.ones(n, 5), lambda n: ["file"] * n], ids=["tensor", "list"])
def test_one_sample_with_two_images_changes_the_layout_of_its_batch_alone(first, make):
    layout = Layout()
    read = [layout.read({**text(16), "images": make(17 if i == first else 16)}) for i in range(5)]
    assert ["images" in samples.axes for samples in read] == [i != first for i in range(5)]


def test_a_matrix_is_shared_in_the_last_batch_of_every_epoch():
    layout = Layout()
    read = [layout.read(ones(x=(n, 5), y=(n,), mix=(5, 5))) for n in (8, 8, 5, 8, 8, 5, 1)]
    assert [samples.shared for samples in read] == [["mix"]] * 7


def test_a_leaf_that_goes_on_matching_is_no_constant():
    layout = Layout()
    read = [layout.read({**text(n), "images": torch.ones(17, 5)}) for n in (16, 17, 17, 17)]
    assert ["images" in samples.axes for samples in read] == [False, False, True, True]


def test_strings_are_not_looked_at_one_by_one(monkeypatch):
    def visits(count):
        ids = [str(i) for i in range(count)]
        batch = {"x": torch.ones(count, 2), "ids": ids, "vocabulary": dict.fromkeys(ids, 0)}
        calls, children = [], tree.children
        with monkeypatch.context() as patch:
            patch.setattr(tree, "children", lambda *args, **named: calls.append(1) or children(*args, **named))
            samples = Layout().read(batch)
            assert samples.shape[0] == 2
            assert copied(samples.take(range(2)))["ids"] == ["0", "1"]
        return len(calls)

    assert visits(1000) == visits(10)


def test_a_flat_table_of_targets_trains_in_one_call_with_the_inputs_sliced():
    def step(m, batch):
        return F.cross_entropy(m.body(batch["x"]).mean(1)[batch["index"]], batch["label"])

    index = torch.arange(12).repeat_interleave(2)
    data = [{"x": torch.randn(12, 9, 4).double(), "index": index, "label": y[index]} for _, y in points(12, 12)]
    fit_both(lambda: Net(step), data, MicroBatch(size=4), route="recompute")
