"""Slice sizes under caps, real limits and injected failures."""

import itertools
import sys
from contextlib import suppress

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from slicewise import MicroBatch, SlicingError
from slicewise.memory import budget as budgets
from slicewise.memory import device
from slicewise.memory.budget import Budget
from slicewise.memory.holdings import Holdings, size_of
from slicewise.memory.meter import Meter, OverBudget
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.memory.units import Cap
from slicewise.planning.curves import Curve
from tests.capped import Peak, clips, deep
from tests.memory.limited import Wide, batches
from tests.processes import launch
from tests.support import ACCELERATOR, ROUNDING, SIMULATED, Gate, Net, classify, distance, fit, out_of_memory, points

CPU = torch.device("cpu")
SCENARIOS = ["cap:mean:60", "cap:coupled:60", "limit:mean:120", "failing:mean:90", "failing:coupled:90"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_real_memory(tmp_path):
    code, text = launch("tests.memory.limited", tmp_path / "runs", "stock:mean:0", "stock:coupled:0", *SCENARIOS)
    assert code == 0, text[-3000:]
    runs = torch.load(tmp_path / "runs")
    for scenario in SCENARIOS:
        kind, loss, mib = scenario.split(":")
        got, stock = runs[scenario], runs[f"stock:{loss}:0"]
        assert distance(got["moved"], stock["moved"]) < 1e-4
        assert int(mib) < stock["grew"] / 2
        if kind != "failing":  # there the allocator's failures alone limit the size
            assert got["grew"] <= int(mib), scenario
            long, short, _ = got["sizes"]
            assert long >= 0.65 * 160 * int(mib) / stock["grew"], scenario
            assert short >= 2 * long, scenario


@pytest.mark.gpu
@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize("capped", [False, True])
def test_real_memory_on_a_gpu(coupled, capped):
    data, limit = (batches(1024, 256, 1024), 120 * 2**20) if SIMULATED else (batches(4096, 1024, 4096), 400 * 2**20)
    want = fit(Wide(coupled), data, accelerator="cuda")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(1.0 if capped else limit / torch.cuda.mem_get_info()[1])
    try:
        got = fit(Wide(coupled), data, MicroBatch(memory=limit if capped else None), accelerator="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert distance(got.moved, want.moved) < 1e-3
    assert torch.cuda.max_memory_allocated() <= limit
    assert got.sizes[0] < 160


@pytest.mark.parametrize("step", [classify, lambda m, batch: m.body(batch[0]).std(0).mean()])
def test_the_size_closes_in_on_what_fits_and_grows_back(step):
    class OomBackoff(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            module.body[3].allow(35 if 2 <= batch_idx < 8 else None)

    data = points(*[100] * 24)
    got = fit(Net(step, Gate(phase="backward")), data, MicroBatch(), OomBackoff())
    assert distance(got.moved, fit(Net(step, Gate()), data).moved) < ROUNDING
    assert (got.sizes[1], got.sizes[7], got.sizes[-1]) == (100, 34, 100)


def test_a_lasting_shortage_is_rarely_tried_again():
    module = Net(gate=Gate(10))
    fit(module, points(*[40] * 100), MicroBatch())
    assert sum(rows > 10 for rows in module.gate.seen()) <= 8


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_that_are_mapped_from_a_file_are_not_taken_for_growth(tmp_path):
    torch.save(nn.Linear(4096, 4096).state_dict(), tmp_path / "weights")
    layer = nn.Linear(4096, 4096, device="meta")
    layer.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
    budget, held = Budget(Cap(400 * 2**20, relative=False), CPU), Holdings.of(layer, [], None, CPU)
    budget.prepare(layer, learns=True)
    before = budget.room(held)
    layer.weight.data.add_(1)
    budget.refresh()
    assert budget.room(held) == before


def test_the_growth_of_the_process_shrinks_slices_but_never_ends_a_run(monkeypatch):
    grown, data = [0], batches(1024, 1024, 1024, count=30)
    monkeypatch.setattr(device, "process_memory", lambda: grown[0])
    monkeypatch.setattr(budgets, "_REFRESH", -1)
    monkeypatch.setattr(budgets, "_LEAST_FOLLOWED", 0)

    def run(memory):
        growing = LambdaCallback(on_train_batch_end=lambda *_: grown.append(grown.pop() + 2**30))
        return fit(Wide(False), data, MicroBatch(memory=memory), growing, accelerator="cpu")

    roomy, tight = run("20MiB"), run("2.8MiB")
    assert roomy.sizes[-1] < roomy.sizes[0]
    assert tight.sizes == [1] * 3
    assert distance(tight.moved, fit(Wide(False), data).moved) < 1e-4


def test_the_growth_of_the_process_does_not_end_a_run_on_the_recompute_route(monkeypatch):
    def step(m, batch):
        return m.body(batch[0]).repeat(1, 4096).std(0).mean()

    grown, data = itertools.count(0, 2**30), points(32, 32, 32)
    monkeypatch.setattr(device, "process_memory", lambda: next(grown))
    monkeypatch.setattr(budgets, "_REFRESH", -1)
    monkeypatch.setattr(budgets, "_LEAST_FOLLOWED", 0)
    got = fit(Net(step), data, MicroBatch(8, memory="28MiB"), accelerator="cpu")
    assert distance(got.moved, fit(Net(step), data).moved) < ROUNDING


def test_offloading_makes_room_for_the_growth_of_the_process(monkeypatch, tmp_path):
    monkeypatch.setattr(budgets, "_REFRESH", -1)
    monkeypatch.setattr(budgets, "_LEAST_FOLLOWED", 0)

    monkeypatch.setattr(device, "peak", lambda _: None)  # the test process has peaks of its own

    def peak(growth):
        grown = itertools.chain([0], itertools.repeat(growth))
        monkeypatch.setattr(device, "process_memory", lambda: next(grown))
        callback = MicroBatch(memory="24MiB", checkpoint_activations=False, recompute=False, offload_dir=tmp_path)
        fit(deep()(), clips(1, 8192), callback, measured := Peak(), accelerator="cpu")
        assert callback.report.offloaded
        return measured.bytes

    assert peak(7 * 2**20) <= 17 * 2**20 < peak(0)


def test_one_sample_over_the_cap_says_what_takes_the_memory():
    head = nn.Linear(6, 50_000)
    module = Net(lambda m, batch: m.head(m.body(batch[0])).sort().values.mean(), head=head, dtype=torch.float32)
    with pytest.raises(
        SlicingError, match=r"One sample.*raise `memory`.*10.0 MiB budget.*The step needs [1-9]\d\.\d MiB"
    ):
        fit(module, batches(64, count=4), MicroBatch(memory="10MiB"))


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.Adam,
        torch.optim.RMSprop,
        torch.optim.SGD,
        lambda p: torch.optim.SGD(p, momentum=0.9),
        lambda p: torch.optim.AdamW(p, amsgrad=True),
    ],
)
def test_optimizer_state_is_counted_before_it_exists(make):
    layer = nn.Linear(100, 100)
    optimizer = make(layer.parameters())
    predicted = Holdings.of(layer, [optimizer], None, CPU).optimizer_to_come
    layer(torch.ones(100)).sum().backward()
    optimizer.step()
    made = size_of([t for state in optimizer.state.values() for t in state.values() if t is not None], CPU)
    assert predicted == pytest.approx(made, abs=16)


def test_the_meter_sees_tensors_come_and_go_and_the_workspace_of_a_kernel():
    image, kernel = torch.ones(1, 8, 66, 66).double(), torch.ones(1, 8, 3, 3).double()
    with Meter(CPU) as meter:
        kept = (torch.ones(1000) + 1).view(10, 100)
        assert (meter.level, meter.peak) == (kept.nbytes, pytest.approx(8000, abs=64))
        torch.conv2d(image, kernel)
    assert meter.peak > 8 * 9 * 64 * 64 * 8  # the unfolded image


def test_the_prediction_follows_the_operation_that_will_peak():
    curve = Curve({n: np.array([1000 + n, 50.0 * n]) for n in (1, 2, 4)})
    assert curve.limit(5000, most=999) == 100
    assert Curve({n: np.array([10.0 * n * n]) for n in (1, 2, 4)}).limit(4001, most=999) == 20


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 5.12 GB)",
        "HIP out of memory. Tried to allocate 2.00 GiB",
        "Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "[enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory",
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":1154',
        "CUDA driver error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "FIND was unable to find an engine to execute this computation",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_every_device_has_its_own_words_for_it(message):
    assert is_out_of_memory(RuntimeError(message))
    assert not is_out_of_memory(ValueError(message))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))


@pytest.mark.parametrize(
    ("text", "amount"),
    [("6GiB", 6 * 2**30), (" 500 mb", 5e8), ("1.5G", 1.5e9), ("2Gi", 2**31), ("6e9", 6e9), (6e9, 6e9), ("80 %", 0.8)],
)
def test_amounts_as_people_write_them(text, amount):
    assert Cap.parse(text).amount == amount


def test_the_tightest_cgroup_counts_less_its_file_cache(tmp_path):
    (tmp_path / "own").write_text("0::/job/task\n")
    for group, limit in (("job", "1000"), ("job/task", "max")):
        (tmp_path / group).mkdir()
        for name, text in {"max": limit, "current": "700", "stat": "anon 400\ninactive_file 300"}.items():
            (tmp_path / group / f"memory.{name}").write_text(text)
    assert device._cgroup(tmp_path, tmp_path / "own") == (1000, 400)


@pytest.mark.parametrize(
    ("operation", "first", "second"),
    [
        (torch.matmul, (512, 1), (1, 256)),
        (torch.mul, (512, 1), (1, 256)),
        (torch.mul, (512, 256), (512, 256)),
        (lambda *halves: torch.cat(halves), (256, 256), (256, 256)),
    ],
    ids=["product", "broadcast", "pointwise", "cat"],
)
def test_the_meter_stops_before_a_result_that_would_pass_its_limit(operation, first, second):
    column, row, ran = torch.ones(first), torch.ones(second), []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args, kwargs=None):
            result = func(*args, **kwargs or {})
            ran.extend([func] * (result.numel() == 512 * 256))  # a rehearsal takes a few rows
            return result

    with Noting(), pytest.raises(OverBudget), Meter(column.device, limit=512 * 256 * 4 - 1) as meter:
        operation(column, row)
    assert not ran
    assert meter.peak == 512 * 256 * 4
    with Noting(), Meter(column.device, limit=512 * 256 * 4 + 64):
        operation(column, row)
    assert len(ran) == 1


def test_release_frees_the_graph_of_a_backward_pass_that_failed():
    def fail():
        x = torch.ones(4, requires_grad=True)
        waiting, failing = x.exp(), x.exp()
        failing.register_hook(out_of_memory)
        with suppress(torch.OutOfMemoryError):
            (waiting + failing).sum().backward()
        return StorageWeakRef(waiting.untyped_storage())

    saved = fail()
    release(torch.device("cpu"))
    assert saved.expired()


def test_a_measurement_with_other_operations_is_not_trusted_far():
    curve = Curve()
    for samples, operations in [(2, 5), (4, 5), (32, 6)]:
        curve.add(samples, np.full(operations, 1000.0 + samples))
    assert not curve.straight
    curve.add(64, np.full(6, 1064.0))
    assert curve.limit(2000, 512) == 512


def test_a_model_that_a_callback_keeps_counts_towards_the_cap():
    class Keeper(L.Callback):
        def setup(self, trainer, module, stage):
            self.module, self.average = module, nn.Linear(256, 256, bias=False).to(ACCELERATOR)

    plain, kept = (fit(Net(), points(8), MicroBatch(memory="1GiB"), *extra) for extra in ([], [Keeper()]))
    assert kept.reports[0].memory["weights"] - plain.reports[0].memory["weights"] == 256 * 256 * 4
