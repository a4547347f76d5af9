"""What takes memory outside the step: the optimizer, sums in float32, predictions, and what no probe saw."""

import copy
import mmap
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn, optim

from slicewise import MicroBatch
from slicewise.memory import device as devices
from slicewise.memory.budget import Budget
from slicewise.memory.holdings import Holdings, size_of
from slicewise.memory.optimizers import OptimizerNeeds
from slicewise.memory.units import Cap
from tests.capped import Centre, Peak, clips, pooled
from tests.support import ROUNDING, Net, classify, distance, fit, make_trainer, points, serve, weights

CPU = torch.device("cpu")


def state_of(optimizer):
    return size_of([t for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t)], CPU)


@pytest.mark.parametrize("make", [optim.Adam, optim.Adamax, optim.Adafactor, optim.Muon, optim.ASGD, optim.SGD])
def test_the_state_of_an_optimizer_is_known_before_it_exists_and_when_a_group_is_added(make):
    first, second = nn.Parameter(torch.ones(30, 20)), nn.Parameter(torch.ones(10, 50))
    optimizer, needs = make([first]), OptimizerNeeds(CPU)
    for parameter in (first, second):
        if parameter is second:
            optimizer.add_param_group({"params": [second]})
        before, predicted = state_of(optimizer), needs.state_to_come([optimizer])
        assert state_of(optimizer) == before
        parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        assert predicted == pytest.approx(state_of(optimizer) - before, abs=16)


class Wide(Net):
    def __init__(self, **options):
        super().__init__(None, nn.Linear(12, 256), *(nn.Linear(256, 256) for _ in range(8)), nn.Linear(256, 12))
        self.options = options  # 4.1 MiB of weights

    def configure_optimizers(self):
        return optim.Adam(self.parameters(), **self.options)


def test_slices_in_half_precision_leave_room_for_their_sums():
    def room(size):
        callback = MicroBatch(size, memory="19MiB", reduction="mean")
        fit(Wide().float(), points(4, dtype=torch.float32), callback, precision="bf16-true")
        return callback.report.memory

    whole, sliced = room(4), room(2)
    assert whole["activations"] - sliced["activations"] == pytest.approx(whole["weights"], rel=0.2)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps a peak that can be read")
def test_a_real_peak_above_the_cap_is_warned_of_and_takes_room():
    def step(module, batch):
        if module.global_step == 1 and len(batch[0]) == 8:
            mmap.mmap(-1, 140 * 2**20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()  # no meter sees this
        return classify(module, batch)

    lower = LambdaCallback(on_train_batch_start=lambda *_: Path("/proc/self/clear_refs").write_text("5"))
    with pytest.warns(UserWarning, match=r"A batch took 1[34]\d\.\d MiB"):
        run = fit(Net(step), points(8, 8, 8, 8), MicroBatch(memory="100MiB"), lower, route="whole", accelerator="cpu")
    rooms = [report.memory["activations"] / 2**20 for report in run.reports]
    assert rooms[2:] == pytest.approx([rooms[1] - 40] * 2, abs=8)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps a peak that can be read")
def test_garbage_that_is_collected_during_a_batch_is_not_taken_for_its_peak():
    garbage = mmap.mmap(-1, 140 * 2**20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)

    def step(module, batch):
        if module.global_step == 1 and len(batch[0]) == 8:
            mmap.mmap(-1, 30 * 2**20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()  # a new peak, within the cap
            garbage.close()
        return classify(module, batch)

    lower = LambdaCallback(on_train_batch_start=lambda *_: Path("/proc/self/clear_refs").write_text("5"))
    run = fit(Net(step), points(8, 8, 8, 8), MicroBatch(memory="100MiB"), lower, route="whole", accelerator="cpu")
    rooms = [report.memory["activations"] / 2**20 for report in run.reports]
    assert garbage.closed
    assert rooms[2:] == pytest.approx([rooms[1]] * 2, abs=8)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps a peak that can be read")
def test_what_compiling_takes_is_no_part_of_a_batchs_peak():
    def backend(graph, _):
        mmap.mmap(-1, 140 * 2**20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
        compiled.append(graph)
        return graph

    module, compiled = Net(None, Centre()), []
    module.body[3].compile(backend=backend)
    lower = LambdaCallback(on_train_batch_start=lambda *_: Path("/proc/self/clear_refs").write_text("5"))
    run = fit(module, points(8, 8, 8), MicroBatch(memory="10MiB"), lower, route="whole", accelerator="cpu")
    assert compiled
    assert run.reports[2].memory["activations"] == pytest.approx(run.reports[0].memory["activations"], rel=0.01)


def test_an_allocators_peak_above_the_cap_takes_room(monkeypatch):
    peaks = iter([0, 110 * 2**20, 110 * 2**20])
    monkeypatch.setattr(devices, "peak", lambda _: next(peaks))
    monkeypatch.setattr(devices, "allocated", lambda _: 0)
    monkeypatch.setattr(devices, "available", lambda _: 2**30)
    budget, nothing = Budget(Cap(100 * 2**20, relative=False), torch.device("cuda")), Holdings(0, 0, 0, 0, 0, 0)
    before = budget.room(nothing)
    budget.check_peak()
    assert budget.peak == 110 * 2**20
    assert budget.room(nothing) == pytest.approx(before - 10 * 2**20, rel=0.01)


def test_kept_predictions_that_pass_the_cap_are_warned_of():
    class Predicting(Net):
        def predict_step(self, batch, batch_idx):
            return self.body(batch[0]).repeat(1, 512)  # 96 KiB

    def predict(**options):
        trainer = make_trainer(MicroBatch(memory="1MiB"), accelerator="cpu")
        trainer.predict(Predicting(), serve(points(*[4] * 12)), **options)

    predict(return_predictions=False)
    with pytest.warns(UserWarning, match="return_predictions=False"):
        predict()


def test_the_copy_of_a_moving_average_that_the_step_updates_is_within_the_cap(monkeypatch):
    def step(m, batch):
        with torch.no_grad():
            for average, weight in zip(m.average.parameters(), m.body.parameters(), strict=True):
                average.lerp_(weight, 0.1)
        return pooled(m, batch)

    def build():
        torch.manual_seed(0)
        module = Net(step, nn.Linear(12, 256), *(nn.Linear(256, 256) for _ in range(8)), nn.Linear(256, 12))
        module.average = copy.deepcopy(module.body).requires_grad_(False)
        nn.init.zeros_(module.average[4].weight)
        return module

    monkeypatch.setattr("slicewise.memory.budget._MOST_GROWTH", 0)
    monkeypatch.setattr("slicewise.memory.cuda_graphs.in_use", lambda: True)  # which calls for no copy of a weight
    network, data = weights(build()).nbytes // 2, clips(32, 32, 4)
    lasting = 3 * network  # the weights, their average and their momentum
    cap = lasting + 2 * network + 4 * 2**20  # with the gradients and the copy
    got = fit(build(), data, MicroBatch(memory=cap), peak := Peak(), route="slices", accelerator="cpu")
    assert lasting + peak.bytes <= cap
    assert distance(got.moved, fit(build(), data, accelerator="cpu").moved) < ROUNDING


def test_nccl_is_left_some_room(monkeypatch):
    gib = 2**30
    backend = SimpleNamespace(
        mem_get_info=lambda _: (20 * gib, 24 * gib), memory_reserved=lambda _: 0, memory_allocated=lambda _: 0
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    alone = devices.available(torch.device("cuda"))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: "cpu:gloo,cuda:nccl")
    assert alone - devices.available(torch.device("cuda")) == pytest.approx(gib / 2, rel=0.1)


@pytest.mark.parametrize(("space", "stops"), [(2**27, 1), (2**36, 0)])
def test_a_small_address_space_keeps_tensors_out_of_the_heap_from_the_start(monkeypatch, space, stops):
    stopped = []
    monkeypatch.setattr(devices, "address_space", lambda: space)
    monkeypatch.setattr(devices, "stop_heap_growth", lambda: stopped.append(1))
    fit(Net(), points(), MicroBatch(), route="whole", accelerator="cpu")
    assert len(stopped) == stops
