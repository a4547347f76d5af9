"""The cap is kept in every batch, the first too. Peaks come from torch's own profiler."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from slicewise import MicroBatch, SlicingError
from slicewise.memory.meter import Meter, OverBudget
from tests.capped import Peak, clips, deep, pooled
from tests.support import ROUNDING, Net, distance, fit, make_trainer, out_of_memory, serve

MIB = 2**20


class Peaks(Peak):
    """The most that any batch allocated at once."""

    most = 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        super().on_train_batch_start(trainer, module, batch, trainer.num_training_batches - 1)

    def on_train_batch_end(self, *_):
        super().on_train_batch_end()
        self.most = max(self.most, self.bytes)

    on_validation_batch_start, on_validation_batch_end = on_train_batch_start, on_train_batch_end


def assert_keeps(cap, build, batches):
    got = fit(build(), batches, MicroBatch(memory=cap), peaks := Peaks(), accelerator="cpu")
    assert distance(got.moved, fit(build(), batches, stock := Peaks(), accelerator="cpu").moved) < ROUNDING
    assert peaks.most <= cap < stock.most
    return got


def test_lengths_that_change_by_a_little():
    got = assert_keeps(3 * MIB, deep(), [clips(1, length, 1)[0] for length in (200, 1000, 999, 700, 690, 200)])
    assert [bool(report.checkpointed) for report in got.reports] == [False, True, True, True, True, False]


SKIPS = {
    "at once": lambda m, batch: None,
    "after forward": lambda m, batch: pooled(m, (batch[0][:, :8], batch[1])) * 0 or None,
    "by a zero": lambda m, batch: 0 * sum(weight.sum() for weight in m.parameters()),
}


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("skipped", [0, 3])
@pytest.mark.parametrize("skip", SKIPS)
def test_a_skipped_batch_is_no_measure_of_the_next(skip, skipped):
    def step(m, batch):
        return (SKIPS[skip] if m.trainer.fit_loop.batch_idx == skipped else pooled)(m, batch)

    assert_keeps(3 * MIB, deep(step=step, depth=3), clips(8, 8, skipped) + clips(8, 400, 3))


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_nor_is_it_for_a_compiled_step_which_no_meter_stops():
    def build():
        module = deep(step=lambda m, batch: pooled(m, batch) if m.trainer.fit_loop.batch_idx else None, depth=3)()
        module.body[3].compile(backend="eager")
        return module

    assert_keeps(3 * MIB, build, clips(8, 400, 3))


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, Exception])
@pytest.mark.parametrize("fallback", [None, 0])
def test_a_step_that_catches_a_shortage_skips_no_batch_for_the_cap(kind, fallback):
    def step(m, batch):
        try:
            return pooled(m, batch)
        except kind:
            return None if fallback is None else 0 * m.body[1].weight.sum()

    assert assert_keeps(3 * MIB, deep(step=step, depth=3), clips(8, 400)).routes == ["slices"] * 2


def test_nor_does_one_that_raises_an_error_of_its_own_pass_the_cap():
    def step(m, batch):
        try:
            return pooled(m, batch)
        except RuntimeError:
            raise ValueError("a bad batch") from None

    assert assert_keeps(3 * MIB, deep(step=step, depth=3), clips(8, 400)).routes == ["slices"] * 2


def test_a_handler_in_backward_that_catches_the_cap_is_refused():
    class Forgiving(Net):
        def backward(self, loss):
            try:
                loss.backward()
            except RuntimeError:
                self.zero_grad()

    def step(m, batch):  # the gradient of a view that repeats has all its memory
        return m.body(batch[0])[..., None].expand(-1, -1, -1, 4000)[..., 0].square().mean()

    with pytest.raises(SlicingError, match="handler in `backward`"):
        fit(Forgiving(step), clips(8, 8), MicroBatch(memory=3 * MIB), accelerator="cpu")


def test_a_frozen_teacher():
    def step(m, batch):
        return pooled(m, batch) + F.mse_loss(m.body[:2](batch[0]), m.teacher(batch[0])[..., :12])

    def build():
        torch.manual_seed(0)
        return deep(step=step, teacher=nn.Linear(4, 4096).requires_grad_(False))()

    assert_keeps(8 * MIB, build, clips(8, 128))


def test_a_failure_in_the_first_calls():
    def build():
        failures = [out_of_memory] * 2

        def step(m, batch):
            if failures and any(isinstance(callback, MicroBatch) for callback in m.trainer.callbacks):
                failures.pop()()
            return pooled(m, batch)

        return deep(step=step)()

    assert_keeps(3 * MIB, build, clips(1, 1000))


def test_the_workspace_of_a_convolution_is_foreseen():
    """In float64 a CPU unfolds the input, to 49 times its size. The profiler would hide that from the meter."""

    class Rows(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            rows.extend([len(args[0])] * (func is torch.ops.aten.convolution.default))
            return func(*args, **(kwargs or {}))

    rows, convolution, images = [], nn.Conv2d(1, 1, 7).double(), torch.randn(64, 1, 32, 32).double()
    with Rows(), pytest.raises(OverBudget), Meter(images.device, 6 * MIB, guards=True):
        convolution(images)
    assert max(rows) == 4


def test_a_selection_that_grows():
    def step(m, batch):
        return m.body(batch[0][batch[0][..., 0] > 0][:, None]).square().sum() / 1000

    x, y = clips(16, 64, 1)[0]
    assert_keeps(3 * MIB, deep(step=step), [(x - 0.8, y)] * 6 + [(x + 3, y)])


def test_validation_in_inference_mode():
    """There `linear` and attention reach a dispatch mode whole, with all their inner tensors unseen."""

    class Validated(Net):
        def validation_step(self, batch, batch_idx):
            self.log("size", self.attention(batch[0]).square().mean(), batch_size=len(batch[0]))

    class Attention(nn.Linear):
        def forward(self, x):
            with sdpa_kernel(SDPBackend.MATH):
                return F.scaled_dot_product_attention(*[super().forward(x)] * 3)

    def validate(*callbacks):
        torch.manual_seed(0)
        module, peaks = Validated(attention=Attention(4, 4)), Peaks()
        logs = make_trainer(*callbacks, peaks, accelerator="cpu").validate(module, serve(clips(16, 256)), verbose=False)
        return logs[0]["size"], peaks.most

    (got, peak), (want, stock) = validate(MicroBatch(memory=4 * MIB)), validate()
    assert got == pytest.approx(want)
    assert peak <= 4 * MIB < stock


def test_a_cap_just_above_stocks_peak_changes_nothing():
    data = clips(8, 128, 4)
    want = fit(deep()(), data, stock := Peaks(), accelerator="cpu")
    held = 3 * sum(p.nbytes for p in want.module.parameters()) + data[0][0].nbytes
    got = fit(deep()(), data, MicroBatch(memory=int(1.01 * (held + stock.most))), route="whole", accelerator="cpu")
    assert torch.equal(got.moved, want.moved)
    assert [len(calls) for calls in got.calls] == [1] * 4


@pytest.mark.parametrize("cap", [3 * MIB, 100 * MIB])
def test_the_report_has_the_peak(cap):
    data = clips(8, 128, 3)
    got = fit(deep()(), data, MicroBatch(memory=cap), peaks := Peaks(), accelerator="cpu")
    held = 2 * sum(p.nbytes for p in got.module.parameters()) + data[0][0].nbytes  # with the momentum
    assert got.reports[-1].peak == pytest.approx(held + peaks.bytes, rel=0.1)
