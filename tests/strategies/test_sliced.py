"""SlicedStrategy keeps the batch on the host."""

import threading

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from slicewise import MicroBatch, SlicedStrategy, SlicingError
from tests.support import ROUNDING, Gate, Net, classify, distance, fit, make_trainer, points, sequences, serve


class Hooked(Net):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + 1, batch[1]

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        self.sent().append(len(batch[0]))
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return self.augment(batch[0]), batch[1]

    def validation_step(self, batch, batch_idx):
        self.log("validation", classify(self, batch))

    def predict_step(self, batch, batch_idx):
        return self.body(batch[0])


def hooked(augment=torch.sin, **options):
    sent = []
    return Hooked(sent=lambda: sent, augment=augment, **options)


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_only_slices_pass_through_the_transfer_hooks(prefetch):
    want = fit(hooked(), points(), validation=points(30))
    got = fit(
        hooked(), points(), MicroBatch(size=6), strategy=SlicedStrategy(prefetch), validation=points(30), route="slices"
    )
    assert distance(got.moved, want.moved) < ROUNDING
    assert got.logs[-1] == pytest.approx(want.logs[-1])
    assert max(got.module.sent()) <= 6


def test_a_hook_that_mixes_samples_gets_the_whole_batch():
    got = fit(hooked(lambda x: x - x.mean(0)), points(), MicroBatch(size=6), strategy="sliced", route="recompute")
    assert distance(got.moved, fit(hooked(lambda x: x - x.mean(0)), points()).moved) < ROUNDING


def test_it_brings_its_own_micro_batch_and_leaves_no_thread():
    got = fit(Net(None, Gate(5, "backward")), points(), strategy="sliced", route="slices")
    assert distance(got.moved, fit(Net(), points()).moved) < ROUNDING
    assert max(got.sizes) <= 5
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("slicewise")]


def test_predictions_return_to_the_host():
    trainer = make_trainer(MicroBatch(size=4), strategy=SlicedStrategy(outputs_to_host=True))
    want = make_trainer(accelerator="cpu").predict(hooked(), serve(points()))
    module = hooked()
    torch.testing.assert_close(trainer.predict(module, serve(points())), want)
    assert module.sent()[-3:] == [4, 4, 3]


class Watched(np.memmap):
    """Notes the thread that reads from it."""

    reads: list = []  # noqa: RUF012

    def __getitem__(self, index):
        part = super().__getitem__(index)
        self.reads.append((threading.current_thread().name, int(np.asarray(part)[0, 0])))
        if np.asarray(part)[0, 0] < 0:
            raise OSError("the disk is gone")
        return np.asarray(part)


def mapped(folder, marks):
    """Four batches of eight rows; the first feature of each row is its mark."""
    x, y = points(32)[0]
    x[:, 0] = torch.as_tensor(marks)
    np.save(folder / "x.npy", x.numpy())
    data = np.load(folder / "x.npy", mmap_mode="r")
    Watched.reads = []
    return [(data[i : i + 8].view(Watched), y[i : i + 8]) for i in range(0, 32, 8)]


class FromArrays(Net):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return torch.tensor(np.asarray(batch[0]), device=device) / 30, batch[1].to(device)


def test_a_worker_reads_each_memory_mapped_slice_once(tmp_path):
    loader = torch.utils.data.DataLoader(mapped(tmp_path, range(32)), batch_size=None, collate_fn=tuple)
    got = fit(FromArrays(), loader, MicroBatch(size=4), strategy="sliced", route="slices")
    assert [mark for thread, mark in Watched.reads if thread.startswith("slicewise")] == list(range(0, 32, 4))
    assert distance(got.moved, fit(FromArrays(), loader).moved) < ROUNDING


def test_slices_have_what_a_hook_did_to_their_batch():
    class Doubling(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            batch[0].mul_(2)

    got = fit(Net(), points(), MicroBatch(size=5), Doubling(), strategy="sliced", route="slices")
    assert distance(got.moved, fit(Net(), points(), Doubling()).moved) < ROUNDING


class Noisy(torch.utils.data.Dataset):
    """Draws noise for each sample, as a random crop would."""

    def __init__(self):
        self.x, self.y = sequences(72)[0]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + torch.randn_like(self.x[index]), self.y[index]


def test_a_counting_pass_does_not_make_the_loader_repeat_its_draws():
    def step(m, batch):
        out = m.body(batch[0])
        return F.cross_entropy(out.transpose(1, 2), batch[1]) + out.pow(2).mean()

    loader = torch.utils.data.DataLoader(Noisy(), 12)
    got = fit(Net(step), loader, MicroBatch(size=5), strategy="sliced", route="counted slices")
    assert distance(got.moved, fit(Net(step), loader).moved) < ROUNDING


def test_a_loader_and_a_step_that_both_draw_do_so_in_the_order_of_stock():
    loader = torch.utils.data.DataLoader(Noisy(), 12)

    def run(**options):
        return fit(Net(lambda m, batch: m.body(batch[0]).pow(2).mean(), torch.nn.Dropout()), loader, **options).moved

    assert torch.equal(run(strategy="sliced", route="whole"), run())


def test_a_loader_that_overwrites_its_batch_trains_as_in_stock():
    class Reusing:
        def __len__(self):
            return 4

        def __iter__(self):
            x, y = points(8)[0]
            return ((x.add_(1), y) for _ in range(4))

    got = fit(Net(), Reusing(), MicroBatch(size=4), strategy="sliced", route="slices")
    assert distance(got.moved, fit(Net(), Reusing()).moved) < ROUNDING


def test_an_error_in_a_read_surfaces_in_the_training_loop(tmp_path):
    marks = [*range(24), *[-1] * 8]
    loader = torch.utils.data.DataLoader(mapped(tmp_path, marks), batch_size=None, collate_fn=tuple)

    class Reading(FromArrays):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            if batch[0][0, 0] < 0:
                raise OSError("the disk is gone")
            return super().transfer_batch_to_device(batch, device, dataloader_idx)

    with pytest.raises(OSError, match="disk is gone"):
        fit(Reading(), loader, MicroBatch(size=4), strategy="sliced")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("slicewise")]


def test_more_than_one_device_is_refused():
    with pytest.raises(SlicingError, match="SlicedDDPStrategy"):
        make_trainer(strategy="sliced", accelerator="cpu", devices=2)


def test_a_batch_that_fits_trains_as_in_stock():
    want = fit(Net(), points())
    assert torch.equal(fit(Net(), points(), strategy="sliced", route="whole").moved, want.moved)


@pytest.mark.gpu
def test_real_streams():
    got = fit(hooked(), points(), MicroBatch(size=6), strategy=SlicedStrategy(2), accelerator="cuda", route="slices")
    assert got.module.trainer.strategy.root_device.type == "cuda"
    assert distance(got.moved, fit(hooked(), points()).moved) < ROUNDING
    trainer = make_trainer(MicroBatch(size=4), strategy=SlicedStrategy(outputs_to_host=True), accelerator="cuda")
    want = make_trainer(accelerator="cpu").predict(hooked(), serve(points()))
    torch.testing.assert_close(trainer.predict(hooked(), serve(points())), want)
