"""The order of copies and waits, with a stand-in for an accelerator's streams."""

from contextlib import closing, contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch_geometric.data import Batch, Data

from slicewise.batch.prefetch import Prefetcher
from tests.support import unchanged

CPU = torch.device("cpu")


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
        self.events = ["start"]
        self.main = self.current = Stream("main", self.events)

    def current_stream(self, device):
        return self.current

    def device(self, device):
        return nullcontext()

    @contextmanager
    def stream(self, stream):
        self.current = stream
        yield
        self.current = self.main


@pytest.fixture
def streaming(monkeypatch):
    """Makes a prefetcher that takes the CPU for a device with streams, and any memory for pinned."""
    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda tensor, **_: empty_like(tensor))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)

    def make(move=unchanged, only_moves=False):
        prefetcher, backend = Prefetcher(CPU, 1, move, only_moves), Backend()
        vars(prefetcher).update(_has_streams=True, _only_moves=only_moves, _backend=backend)
        prefetcher._stream = Stream("side", backend.events)
        return closing(prefetcher)

    return make


def catch_up(prefetcher):
    prefetcher._worker.submit(list).result()


def test_the_next_copy_runs_on_the_side_stream_and_its_memory_is_not_reused_early(streaming, monkeypatch):
    def move(part):
        events.append(f"{prefetcher._backend.current.name} copies {int(part)}")
        return part

    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, s: events.append(f"{int(t)} is reserved for {s.name}"))
    with streaming(move) as prefetcher, prefetcher.feed(partial(torch.tensor, [i]) for i in range(2)) as next_part:
        events = prefetcher._backend.events
        for _ in range(2):
            events.append(f"forward {int(part := next_part())}")
            catch_up(prefetcher)
            prefetcher.copy_ahead()
            events.append(f"backward {int(part)}")
        prefetcher.to_host(part)
    assert events[1:] == [
        *("side copies 0", "main waits for 'side copies 0'", "0 is reserved for main"),
        *("forward 0", "side copies 1", "backward 0"),
        *("main waits for 'side copies 1'", "1 is reserved for main", "forward 1", "backward 1"),
        *("side waits for main", "1 is reserved for side", "host waits for side"),
    ]


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_depth_bounds_what_is_in_flight(depth):
    read, prefetcher = [], Prefetcher(CPU, depth, unchanged, True)
    with closing(prefetcher), prefetcher.feed(partial(read.append, i) for i in range(8)) as next_part:
        for used in range(1, 9):
            next_part()
            catch_up(prefetcher)
            assert len(read) == min(8, used + depth)


def test_an_error_waits_for_its_turn():
    prefetcher = Prefetcher(CPU, 2, unchanged, True)
    with closing(prefetcher), prefetcher.feed([lambda: 1, lambda: 1 / 0]) as next_part:
        assert next_part() == 1
        prefetcher.copy_ahead()
        with pytest.raises(ZeroDivisionError):
            next_part()


@pytest.mark.parametrize(("only_moves", "pinned"), [(True, True), (True, False), (False, True)])
def test_a_part_is_copied_before_its_move_only_if_it_must_be_and_the_step_never_gets_the_batch(
    streaming, monkeypatch, only_moves, pinned
):
    def move(part):
        assert (part["x"].data_ptr() == batch["x"].data_ptr()) == (only_moves and pinned)
        return part

    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: pinned)
    batch = {"x": torch.ones(4), "array": np.ones(4)}
    with streaming(move, only_moves) as prefetcher, prefetcher.feed([lambda: batch]) as next_part:
        for leaf in next_part().values():
            leaf[:] = 0
    assert [leaf.sum() for leaf in batch.values()] == [4, 4]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_all_memory_of_graphs_packed_sequences_and_sparse_tensors_is_reserved(streaming, monkeypatch):
    graphs = Batch.from_data_list([Data(x=torch.ones(3, 2), edge_index=torch.ones(2, 4).long())] * 2)
    packed = pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False)
    coo, csr = torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()
    reserved = set()
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: reserved.add(tensor.data_ptr()))
    with streaming(lambda _: (graphs, packed, coo, csr)) as prefetcher, prefetcher.feed([list]) as next_part:
        next_part()
    owners = [graphs.x, graphs.edge_index, graphs.batch, graphs.ptr, *packed, coo.indices(), coo.values()]
    owners += [csr.crow_indices(), csr.col_indices(), csr.values()]
    assert {tensor.data_ptr() for tensor in owners} <= reserved
