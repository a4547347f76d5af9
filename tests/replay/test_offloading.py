"""Saved tensors leave the device, and come back as they were."""

import copy
import errno
import os
import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from slicewise import MicroBatch, SlicingError
from slicewise.replay import stores
from slicewise.replay.offload import Offloader
from slicewise.replay.savings import Savings
from tests.replay.steps import (
    CPU,
    WIDTH,
    Probe,
    assert_same,
    assert_saves_like_stock,
    deep,
    manage,
    outcome,
    squares,
)
from tests.support import Net, fit, points

X = torch.randn(512, WIDTH, generator=torch.Generator().manual_seed(0))
ALL = Savings(offload_all=True, in_flight=2 * X.nbytes)


def chain(model, x=X):
    for _ in range(16):
        x = model(x).tanh()
    return x.square().mean()


def test_a_step_without_blocks(tmp_path):
    assert_saves_like_stock(nn.Linear(WIDTH, WIDTH), chain, 0.4, ALL, directory=tmp_path)


def test_the_inputs_of_checkpointed_blocks_leave_too(tmp_path):
    model = deep(lambda: nn.Dropout(0.3), depth=12)
    activations = manage(model, checkpoint=True)
    checkpointed = Probe(model, squares(X))(activations.applied(activations.forced)).peak
    share = 0.85 * checkpointed / Probe(model, squares(X))().peak
    both = Savings(activations.forced.blocks, offload_all=True)
    assert_saves_like_stock(model, squares(X), share, both, directory=tmp_path)


def test_no_more_leaves_than_the_quota(tmp_path):
    model = nn.Linear(WIDTH, WIDTH)
    activations, probe = manage(model, directory=tmp_path), Probe(model, chain)
    saved = probe().peak - probe(activations.applied(Savings(offloaded=5 * X.nbytes))).peak
    activations.close()
    assert saved == 4 * X.nbytes  # the first is the batch, which its owner keeps


def test_views_keep_their_strides_and_share_one_copy_and_parameters_stay(tmp_path):
    model, seen, sent = nn.Linear(WIDTH, 64), [], []

    class Look(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.T, x[3:, ::2], x[:1].expand(5, -1), model.weight.T)
            seen.append([(t.stride(), t.storage_offset(), t.clone()) for t in ctx.to_save])
            return x.sum()

        @staticmethod
        def backward(ctx, gradient):
            seen.append([(t.stride(), t.storage_offset(), t.clone()) for t in ctx.saved_tensors])
            return gradient.expand(512, 64)

    activations = manage(model, directory=tmp_path)
    store = activations._open_offloader().store
    put = store.put
    store.put = lambda data: (sent.append(len(data)), put(data))[1]
    outcome(model, lambda model: Look.apply(model(X)), activations.applied(ALL))
    activations.close()
    assert_same(seen[1], seen[0])
    assert sent == [X.nbytes, 4 * X.nbytes]


def test_an_edit_in_place_is_the_error_that_autograd_raises(tmp_path):
    model = nn.Linear(WIDTH, WIDTH)
    activations = manage(model, directory=tmp_path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outcome(model, lambda model: model(X).tanh().mul_(2).sum(), activations.applied(ALL))
    activations.close()


def test_double_backward_after_the_block_has_ended(tmp_path):
    model = nn.Linear(WIDTH, WIDTH)
    stock, activations = copy.deepcopy(model), manage(model, directory=tmp_path)

    def penalty(savings):
        def loss(model):
            x = X.clone().requires_grad_()
            with activations.applied(savings):
                (slope,) = torch.autograd.grad(chain(model, x), x, create_graph=True)
            return slope.square().sum()

        return loss

    assert_same(outcome(model, penalty(ALL)), outcome(stock, penalty(Savings())))
    activations.close()


def test_the_file_does_not_grow_from_step_to_step(tmp_path):
    model = nn.Linear(WIDTH, WIDTH)
    activations, sizes = manage(model, directory=tmp_path), []
    for _ in range(3):
        outcome(model, chain, activations.applied(ALL))
        sizes.append(os.fstat(activations._offloader.store._file.fileno()).st_size)
    activations.close()
    assert sizes == [17 * X.nbytes] * 3


def test_no_file_or_thread_outlives_an_interrupted_run(tmp_path):
    def interrupted(model):
        loss = chain(model)
        assert any("offload" in thread.name for thread in threading.enumerate())
        raise KeyboardInterrupt(loss)

    model = nn.Linear(WIDTH, WIDTH)
    activations = manage(model, directory=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        outcome(model, interrupted, activations.applied(ALL))
    activations.close()
    assert not list(tmp_path.iterdir())
    assert not any("offload" in thread.name for thread in threading.enumerate())


def test_a_full_disk_is_a_clear_error_and_the_next_step_is_right(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = nn.Linear(WIDTH, WIDTH)
    activations = manage(model, directory=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(stores.FileStore, "_write", full)
        with pytest.raises(SlicingError, match=r"No space left.*offload_dir"):
            outcome(model, chain, activations.applied(ALL))
    assert_same(outcome(model, chain, activations.applied(ALL)), outcome(copy.deepcopy(model), chain))
    activations.close()


def test_settings_that_cannot_be_met_are_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SlicingError, match="no file can be written"):
        manage(deep(), directory=tmp_path / "file" / "below")
    with pytest.raises(SlicingError, match="Set `offload_dir`"):
        manage(deep(), offload=True)
    assert not manage(deep()).can_offload


class Stream:
    """A side stream that copies as late as it may: when the compute stream waits for it."""

    def __init__(self, name, log):
        self.name, self.log, self.queue = name, log, []

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")

    def synchronize(self):
        self.log.append(f"the host waits for {self.name}")

    def record_event(self):
        return self, len(self.queue)

    def wait_event(self, event):
        self.log.append(f"{self.name} waits for a copy")
        stream, count = event
        for at, job in enumerate(stream.queue[:count]):
            if job:
                job()
                stream.queue[at] = None


class Backend:
    def __init__(self, monkeypatch):
        self.log, self.pinned, self.monkeypatch = [], [], monkeypatch
        self.compute, self.side = Stream("compute", self.log), Stream("side", self.log)

    def Stream(self, device):
        return self.side

    def current_stream(self, device):
        return self.compute

    @contextmanager
    def stream(self, stream):
        def later(target, source, non_blocking):
            assert non_blocking
            self.log.append("copy out" if getattr(target, "pinned", False) else "copy back")
            target.fill_(255)
            memories = stores._memory_of(target), stores._memory_of(source)  # a stream keeps no tensor alive
            stream.queue.append(lambda: memories[0].__setitem__(slice(None), memories[1]))
            self.pinned.append(target if getattr(target, "pinned", False) else source)

        with self.monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "copy_", later)
            yield


def pinned_store(monkeypatch):
    def allocate(_, size):
        place = torch.empty(size, dtype=torch.uint8)
        place.pinned = True
        return place

    monkeypatch.setattr(stores.PinnedStore, "_allocate", allocate)
    backend = Backend(monkeypatch)
    return stores.PinnedStore(CPU, backend), backend.log


def test_streams_wait_for_each_other_and_copies_run_ahead(monkeypatch):
    store, log = pinned_store(monkeypatch)
    model, offloader = nn.Linear(WIDTH, WIDTH), Offloader(store, CPU)
    offloader.in_flight = 2 * X.nbytes
    most_ahead = [0]

    def unpack(saved):
        tensor = offloader.unpack(saved)
        most_ahead[0] = max(most_ahead[0], sum(len(back) for back, *_ in offloader._arriving.values()))
        return tensor

    got = outcome(model, chain, saved_tensors_hooks(offloader.pack, unpack))
    assert_same(got, outcome(copy.deepcopy(model), chain))
    assert all(log[at - 1] == "side waits for compute" for at, entry in enumerate(log) if entry.startswith("copy"))
    steps = "".join({"copy out": "o", "copy back": "b", "compute waits for a copy": "w"}.get(e, "") for e in log)
    assert steps.startswith("ooow" + "ow" * 14)  # two are on their way while the step goes on
    assert steps.count("b") == 16  # the batch is still there
    assert offloader.in_flight == most_ahead[0]


def test_a_host_without_room_is_a_clear_error(monkeypatch):
    store, _ = pinned_store(monkeypatch)
    monkeypatch.setattr(stores.devices, "available", lambda _: 4 * X.nbytes - stores._total(store._pinned))
    offloader = Offloader(store, CPU)
    assert store.capacity() <= 4 * X.nbytes
    with pytest.raises(SlicingError, match="Set `offload_dir`"):
        outcome(nn.Linear(WIDTH, WIDTH), chain, saved_tensors_hooks(offloader.pack, offloader.unpack))


def test_pinned_buffers_count_by_their_size_and_go_back_to_the_system(monkeypatch):
    store, released = pinned_store(monkeypatch)[0], []
    monkeypatch.setattr(store, "_copy", lambda *_: None)  # the fake backend would keep the buffers
    monkeypatch.setattr(stores.devices, "release_pinned", lambda: released.append(stores._total(store._pinned)))
    monkeypatch.setattr(stores.devices, "available", lambda _: 6000 - (0 if released else stores._total(store._pinned)))
    store.put(torch.zeros(3000, dtype=torch.uint8))
    store.put(torch.zeros(2500, dtype=torch.uint8))  # the freed buffer of 4,096 bytes serves it
    assert not released
    store.put(torch.zeros(2000, dtype=torch.uint8))  # one of 2,048 does not fit beside that
    store.close()
    assert released == [4096, 2048]


def test_a_file_needs_neither_a_thread_nor_its_folder(monkeypatch, tmp_path):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    store, data, back = stores.FileStore(tmp_path / "gone"), torch.arange(200).byte(), torch.zeros(200).byte()
    (tmp_path / "gone").rmdir()
    place, sent = store.put(data)
    sent()
    store.get(place, back)()
    assert torch.equal(back, data)
    assert store.capacity() > 0
    store.close()


def test_the_folder_may_name_an_environment_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    fit(Net(), points(4), MicroBatch(offload_dir="$SCRATCH/run"))
    assert (tmp_path / "run").is_dir()
    monkeypatch.delenv("SCRATCH")
    with pytest.raises(ValueError, match="SCRATCH is not set"):
        MicroBatch(offload_dir="${SCRATCH}/run")
