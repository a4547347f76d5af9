"""A snapshot sees and undoes what a step changes, whatever earlier snapshots of the module have learnt."""

import copy
import dataclasses
import gc
import pickle
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import MetricCollection, SumMetric
from torchmetrics.classification import MulticlassAccuracy

from slicewise.state import settled
from slicewise.state.iterators import rewindable_iterators
from slicewise.state.settled import forget_modules
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import trial

CPU = torch.device("cpu")


def holding(**attributes):
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.5))
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@dataclasses.dataclass(slots=True)
class Slotted:
    counts: list
    total: int = 0


def table_of_counts():
    return pytest.importorskip("pandas").DataFrame({"count": np.zeros(20_000)})


STORES = {  # how to make one, and what holds a count at index 3
    "large array": (lambda: np.zeros(200_000), lambda store: store),
    "long dict": (lambda: dict.fromkeys(range(50_001), 0), lambda store: store),
    "long list": (lambda: [0] * 50_001, lambda store: store),
    "many tensors": (lambda: [torch.zeros(7) for _ in range(65)], lambda store: store[64]),
    "many lists": (lambda: {key: [0] * 7 for key in range(65)}, lambda store: store[64]),
    "slots": (lambda: Slotted([0] * 7), lambda store: store.counts),
    "data frame": (table_of_counts, lambda store: Cells(store)),
}


class Cells:
    def __init__(self, frame):
        self.frame = frame

    def __getitem__(self, row):
        return self.frame.loc[row, "count"]

    def __setitem__(self, row, value):
        self.frame.loc[row, "count"] = value


@pytest.mark.parametrize("store", STORES)
def test_a_trial_finds_state_of_any_size_and_older_and_later_snapshots_cover_it(store):
    make, counts = STORES[store]
    module = holding(store=make())
    older = Snapshot(module)
    with trial(Snapshot(module), CPU) as running:
        counts(module.store)[3] += 1
        assert [name.split(".")[0] for name in running.snapshot.changed()] == ["store"]
    assert counts(module.store)[3] == 0
    for snapshot in (older, Snapshot(module)):
        assert snapshot.changed() == []
        counts(module.store)[3] += 1
        assert snapshot.changed()
        assert (snapshot.restore(), counts(module.store)[3]) == ([], 0)


def test_a_large_array_that_steps_only_read_is_copied_once():
    copies = []

    class Counted(np.ndarray):
        def copy(self):
            copies.append(1)
            return np.array(self)

    module = holding(table=np.zeros(600_000).view(Counted))
    snapshots = [Snapshot(module) for _ in range(3)]
    assert snapshots[-1].changed() == []
    assert len(copies) == 1


def test_a_routine_snapshot_names_a_bulky_value_until_that_has_been_seen_to_change():
    module = holding(table=np.zeros(200_000))
    first = Snapshot(module)
    module.table[0] = 1
    assert Snapshot(module, routine=True).restore() == ["table"]
    assert first.changed() == ["table"]
    snapshots = Snapshot(module), Snapshot(module, routine=True)
    module.table[0] = 2
    assert (snapshots[1].restore(), module.table[0]) == ([], 1)


def test_a_routine_snapshot_never_gives_a_weight_back_the_memory_of_an_earlier_batch():
    module = holding()
    Snapshot(module)
    module[0].weight.data = torch.ones(2, 2)
    assert Snapshot(module, routine=True).restore() == ["0.weight"]
    assert module[0].weight.eq(1).all()
    assert [Snapshot(module).is_familiar for _ in range(2)] == [False, True]


@pytest.mark.parametrize("edited", [False, True])
def test_the_copy_of_a_huge_array_is_dropped_unless_a_batch_has_edited_it(edited, monkeypatch):
    monkeypatch.setattr(settled, "_HUGE", 2**20)
    module = holding(table=np.zeros(200_000))
    for batch in range(10):
        snapshot = Snapshot(module)
        module.table[0] += edited and batch == 3
        snapshot.learn()
    module.table[1] = 1
    assert snapshot.changed() == ["table"] * edited


def test_only_the_end_of_a_growing_list_is_looked_into():
    module = holding(outputs=[], by_class=[[] for _ in range(100)])
    for _ in range(3):
        module.outputs += [torch.zeros(1) for _ in range(100)]
        module.by_class.append([])
        snapshot = Snapshot(module)
    assert [snapshot.can_restore(module.outputs[at]) for at in (0, -1)] == [False, True]
    module.outputs.append(1)
    module.by_class[0].append(1)
    snapshot.restore()
    assert (len(module.outputs), module.by_class[0]) == (300, [])


def describe(module):
    state = {name: (value.tolist(), value.requires_grad) for name, value in module.state_dict(keep_vars=True).items()}
    return state, repr(module), repr((module.options, module.slotted, module.cache)), sorted(vars(module[0]))


EDITS = {
    "2.p": lambda m: setattr(m[2], "p", m[2].p / 2),
    "0.weight": lambda m: setattr(m[0], "weight", nn.Parameter(m[0].weight + 1)),
    "0.bias": lambda m: setattr(m[0].bias, "data", m[0].bias + 1),
    "1.weight.requires_grad": lambda m: m[1].weight.requires_grad_(not m[1].weight.requires_grad),
    "2": lambda m: m.__setitem__(2, nn.Dropout(m[2].p / 2)),
    "0.extra": lambda m: m[0].register_buffer("extra", getattr(m[0], "extra", torch.zeros(1)) + 1),
    "0.seen": lambda m: setattr(m[0], "seen", getattr(m[0], "seen", 0) + 1),
    "options.deep.rate": lambda m: m.options["deep"].update(rate=m.options["deep"]["rate"] + 1),
    "slotted.total": lambda m: setattr(m.slotted, "total", m.slotted.total + 1),
}


@pytest.mark.parametrize("name", EDITS)
def test_what_changed_between_two_snapshots_is_the_start_of_the_second(name):
    module = holding(options={"deep": {"rate": 1}}, slotted=Slotted([]), cache=None)
    for _ in range(3):
        before, snapshot = describe(module), Snapshot(module)
        assert snapshot.changed() == []
        EDITS[name](module)
        assert snapshot.changed() == [name]
        assert (snapshot.restore(), describe(module)) == ([], before)
        EDITS[name](module)


def test_an_attribute_that_takes_the_place_of_another_is_seen():
    module = holding()
    snapshot = Snapshot(module)
    module[2].rate = vars(module[2]).pop("p")
    assert snapshot.changed() == ["2.p", "2.rate"]
    snapshot.restore()
    assert module[2].p == 0.5
    assert not hasattr(module[2], "rate")


def test_the_order_of_a_cache_is_restored():
    module = holding(cache=OrderedDict(a=1, b=1))
    with trial(Snapshot(module), CPU):
        module.cache.move_to_end("a")
    assert list(module.cache) == ["a", "b"]


def test_equal_values_are_no_change_and_others_are():
    anchors = [torch.ones(2), torch.zeros(2)]
    module = holding(anchors=list(anchors), sizes=(1, (2.5, "a")), kind=nn.ReLU, dtype=np.dtype("f4"))
    snapshot = Snapshot(module)
    module.anchors, module.sizes = [anchor.to(CPU) for anchor in anchors], (len("a"), (5 / 2, "a"))
    module.kind, module.dtype = nn.ReLU, np.dtype(np.float32)
    assert snapshot.changed(values=False) == []
    module.anchors, module.sizes, module.kind = anchors[::-1], (True, (2.5, "a")), nn.GELU
    assert snapshot.changed() == ["anchors", "kind", "sizes"]


def test_a_module_is_walked_once():
    module = holding(options={"rate": 1})
    snapshots = []
    for count in range(4):
        snapshots.append(Snapshot(module))
        module.count, module.last = count, module(torch.ones(3, 2))
    assert [snapshot.is_familiar for snapshot in snapshots] == [False, False, True, True]


def test_what_a_step_has_replaced_is_not_kept_alive():
    module = holding(last=torch.ones(1))
    for _ in range(3):
        old, module.last = weakref.ref(module.last), torch.ones(1)
        Snapshot(module)
        assert old() is None


def test_the_order_of_layers_is_restored():
    module = holding()
    for _ in range(3):
        module[1] = nn.Tanh()
        layers, snapshot = list(module), Snapshot(module)
        del module[0]
        snapshot.restore()
        assert list(module) == layers


def test_hooks_that_come_and_go_are_restored():
    module, calls = holding(), []
    handle = module[0].register_forward_pre_hook(lambda *_: calls.append("old"), with_kwargs=True)
    snapshot = Snapshot(module)
    handle.remove()
    module[2].register_forward_hook(lambda *_: calls.append("new"))
    assert snapshot.changed() == []
    snapshot.restore()
    module(torch.ones(3, 2))
    assert calls == ["old"]


def test_a_reinstated_state_leaves_the_present_one_as_it_was():
    module = holding(sizes=[1], scale=torch.ones(2))
    snapshot = Snapshot(module, for_replay=True)
    module.sizes.append(2)
    module.scale.mul_(2)
    version = module.scale._version
    with snapshot.reinstated():
        assert (module.sizes, module.scale.tolist()) == ([1], [1, 1])
        module.scale.zero_().add_(5)
        module.extra = 1
    assert (module.sizes, module.scale.tolist(), module.scale._version) == ([1, 2], [2, 2], version)
    assert not hasattr(module, "extra")
    module[0].weight.detach().add_(1)
    assert snapshot.lost() == ["0.weight"]


@pytest.mark.parametrize("let_go", [gc.collect, forget_modules])
def test_snapshots_keep_no_tensor_alive(let_go):
    module = holding()
    Snapshot(module)
    weight = weakref.ref(module[0].weight)
    del module
    let_go()
    assert weight() is None


ROWS = torch.tensor([5, 7, 5])
WRITES = {
    "indices": lambda bank: bank.__setitem__(ROWS, -1.0),
    "range": lambda bank: bank[3:9].mul_(2),
    "columns": lambda bank: bank.data[:, 1].zero_(),
    "index_add_": lambda bank: bank.index_add_(0, ROWS, torch.ones(3, 16)),
    "scatter_": lambda bank: bank.scatter_(0, ROWS[:, None], 0.0),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_large_buffer_is_saved_once_a_trial_has_written_to_it(write, monkeypatch):
    monkeypatch.setattr("slicewise.state.snapshot._MOST_COPIED_AS_ROUTINE", 2**17)
    module = holding()
    module.register_buffer("bank", torch.rand(4096, 16))
    before, older = module.bank.clone(), Snapshot(module)
    with trial(Snapshot(module), CPU) as running:
        WRITES[write](module.bank)
        WRITES[write](module.bank)
        assert running.snapshot.changed() == ["bank"]
    assert torch.equal(module.bank, before)
    assert older.restore() == []

    routine, later = Snapshot(module, routine=True), Snapshot(module)
    module.bank[9] = 2.0
    assert routine.changed() == routine.restore() == ["bank"]
    assert later.restore() == []
    assert torch.equal(module.bank, before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda layer: torch.jit.trace(layer, torch.rand(3, 2))])
def test_the_buffers_of_torchscript_are_restored(convert):
    module = holding(scripted=convert(nn.Sequential(nn.BatchNorm1d(2))))
    before, snapshot = copy.deepcopy(module.state_dict()), Snapshot(module)
    module.scripted(torch.rand(3, 2))
    assert snapshot.restore() == []
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_metric_collection_forms_no_groups_on_a_trial():
    module = holding(scores=MetricCollection({f"top{k}": MulticlassAccuracy(3, k, "macro") for k in (1, 2)}))
    scores = torch.tensor([[0.7, 0.2, 0.1]] * 2)
    with trial(Snapshot(module), CPU):
        module.scores.update(scores, torch.tensor([0, 0]))
        assert len(module.scores.compute_groups) == 1
    module.scores.update(scores, torch.tensor([0, 1]))
    assert module.scores.compute() == {"top1": 0.5, "top2": 1.0}


def test_metrics_are_found_in_plain_containers():
    module = holding(own=SumMetric(), plain={"loss": [SumMetric()]})
    found = Snapshot(module).metrics()
    assert found.keys() == {"own", "plain.loss.0"}
    assert found["plain.loss.0"] is module.plain["loss"][0]


def test_an_iterator_keeps_its_methods_and_its_place():
    source = iter(torch.utils.data.DataLoader(range(4)))
    module = holding(batches=source)
    with rewindable_iterators(module):
        assert isinstance(module.batches, type(source))
        assert len(module.batches) == 4
        with trial(Snapshot(module), CPU):
            assert [int(next(module.batches)) for _ in range(2)] == [0, 1]
        assert next(module.batches) == 0
    with rewindable_iterators(module):
        assert next(module.batches) == 1
    assert module.batches is source


def test_a_trial_leaves_the_items_of_an_iterator_as_their_source_makes_them():
    module = holding(streams={"task": ({"x": torch.randn(50, 2)} for _ in range(2))})
    with rewindable_iterators(module):
        with trial(Snapshot(module), CPU, repeatable=True):
            drawn = next(module.streams["task"]).pop("x")
            before = drawn.clone()
            drawn.zero_()
        item = next(module.streams["task"])
    assert torch.equal(item["x"], before)
    assert len(before.unique()) == 100


def test_a_trial_sees_and_restores_the_attributes_of_a_parameter():
    module = nn.Linear(2, 2)
    module.weight.calls = 0
    with trial(Snapshot(module), CPU) as running:
        module.weight.calls += 1
        module.bias.original = torch.ones(2)
        assert running.snapshot.changed() == ["bias.original", "weight.calls"]
    assert (module.weight.calls, vars(module.bias)) == (0, {})


def test_a_generator_is_sent_a_value_once():
    def totals():
        total = 0
        while True:
            total += yield total

    module = holding(totals=totals())
    next(module.totals)
    with rewindable_iterators(module):
        with trial(Snapshot(module), CPU):
            module.totals.send(2)
        assert [module.totals.send(2), module.totals.send(3)] == [2, 5]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_an_iterator_that_a_trial_has_run_ahead_in_can_be_copied(duplicate):
    module = holding(numbers=iter([1, 2, 3]))
    with rewindable_iterators(module), trial(Snapshot(module), CPU):
        next(module.numbers)
    assert list(duplicate(module.numbers)) == [1, 2, 3]
