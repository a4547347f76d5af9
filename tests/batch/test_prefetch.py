"""The order of copies and waits, with a stand-in for an accelerator's streams."""

from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch_geometric.data import Batch, Data

from slicewise.batch.prefetch import Channel, Prefetcher, StreamLink


class Stream:
    def __init__(self, name, events):
        self.name, self.events = name, events

    def record_event(self):
        return self.events[-1]

    def wait_event(self, event):
        self.events.append(f"{self.name} waits for '{event}'")

    def wait_stream(self, other):
        self.events.append(f"{self.name} waits for {other.name}")

    def synchronize(self):
        self.events.append(f"host waits for {self.name}")


class Backend:
    def __init__(self):
        self.events = []
        self.main = self.current = Stream("main", self.events)

    def Stream(self, device):
        return Stream("side", self.events)

    def current_stream(self, device):
        return self.current

    def device(self, device):
        return nullcontext()

    @contextmanager
    def stream(self, stream):
        self.current = stream
        yield
        self.current = self.main


class Simulated(StreamLink):
    def _pinned_copy(self, tensor):
        return tensor.clone()

    def _lend(self, tensor, stream):
        self._backend.events.append(f"{int(tensor)} is reserved for {stream.name}")


def test_the_next_copy_runs_on_the_side_stream_and_its_memory_is_not_reused_early():
    backend = Backend()
    prefetcher = Prefetcher(Simulated(torch.device("cpu"), False, backend), depth=1)

    def transfer(part):
        backend.events.append(f"{backend.current.name} copies {int(part)}")
        return part

    prefetcher.begin([partial(torch.tensor, [i]) for i in range(2)])
    for _ in range(2):
        backend.events.append(f"forward {int(part := prefetcher.next(transfer))}")
        prefetcher._read(list).reading.result()  # the worker has caught up
        prefetcher.copy_ahead(transfer)
        backend.events.append(f"backward {int(part)}")
    prefetcher.link.to_host(part)
    prefetcher.link.drain()
    prefetcher.close()
    assert backend.events == [
        *("side copies 0", "main waits for 'side copies 0'", "0 is reserved for main"),
        *("forward 0", "side copies 1", "backward 0"),
        *("main waits for 'side copies 1'", "1 is reserved for main", "forward 1", "backward 1"),
        *("side waits for main", "1 is reserved for side", "host waits for side"),
    ]


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_depth_bounds_what_is_in_flight(depth):
    read, prefetcher = [], Prefetcher(Channel(), depth)
    prefetcher.begin([partial(read.append, i) for i in range(8)])
    for used in range(1, 9):
        prefetcher.next(lambda part: part)
        prefetcher._read(list).reading.result()
        assert len(read) == min(8, used + depth)
    prefetcher.close()


def test_an_error_waits_for_its_turn():
    prefetcher = Prefetcher(Channel(), 2)
    prefetcher.begin([lambda: 1, lambda: 1 / 0])
    assert prefetcher.next(lambda part: part) == 1
    prefetcher.copy_ahead(lambda part: part)
    with pytest.raises(ZeroDivisionError):
        prefetcher.next(lambda part: part)
    prefetcher.close()


@pytest.mark.parametrize(("moves", "pinned", "copies"), [(True, True, 0), (True, False, 1), (False, True, 1)])
def test_a_part_is_copied_on_the_host_only_if_it_must_be(moves, pinned, copies):
    made = []

    class Counting(StreamLink):
        def _is_pinned(self, tensor):
            return pinned

        def _pinned_copy(self, tensor):
            made.append(tensor.clone())
            return made[-1]

    batch = torch.ones(8, 3)
    (staged,) = Counting(torch.device("cpu"), moves, Backend()).stage([batch[:4]])
    assert len(made) == copies
    assert staged.data_ptr() == (made[0] if copies else batch).data_ptr()


@pytest.mark.parametrize("moves", [False, True])
def test_what_stays_on_the_host_is_never_the_memory_of_the_batch(moves):
    batch = {"lengths": torch.ones(4), "array": np.ones(4)}
    prefetcher = Prefetcher(Channel(moves), 1)
    prefetcher.begin([lambda: batch])
    for leaf in prefetcher.next(lambda part: part).values():
        leaf[:] = 0
    prefetcher.close()
    assert [leaf.sum() for leaf in batch.values()] == [4, 4]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_all_memory_of_graphs_packed_sequences_and_sparse_tensors_is_reserved(monkeypatch):
    graphs = Batch.from_data_list([Data(x=torch.ones(3, 2), edge_index=torch.ones(2, 4).long())] * 2)
    packed = pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False)
    coo, csr = torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()
    reserved = set()
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: reserved.add(tensor.data_ptr()))
    StreamLink(torch.device("cpu"), True, Backend()).wait(None, (graphs, packed, coo, csr))
    owners = [graphs.x, graphs.edge_index, graphs.batch, graphs.ptr, *packed, coo.indices(), coo.values()]
    owners += [csr.crow_indices(), csr.col_indices(), csr.values()]
    assert {tensor.data_ptr() for tensor in owners} <= reserved
