"""The order of copies and waits, with a stand-in for an accelerator's streams."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch

from slicewise.batch.prefetch import Link, Prefetcher, StreamLink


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
    def _pin(self, tensor):
        return tensor

    def _lend(self, tensor, stream):
        self._backend.events.append(f"{int(tensor)} is reserved for {stream.name}")


def test_the_next_copy_runs_on_the_side_stream_and_its_memory_is_not_reused_early():
    backend = Backend()
    prefetcher = Prefetcher(Simulated(torch.device("cpu"), backend), depth=1)

    def transfer(part):
        backend.events.append(f"{backend.current.name} copies {int(part)}")
        return part

    prefetcher.begin([partial(torch.tensor, [i]) for i in range(2)])
    for _ in range(2):
        backend.events.append(f"forward {int(part := prefetcher.next(transfer))}")
        prefetcher.read(list).reading.result()  # the worker has caught up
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
    read, prefetcher = [], Prefetcher(Link(), depth)
    prefetcher.begin([partial(read.append, i) for i in range(8)])
    for used in range(1, 9):
        prefetcher.next(lambda part: part)
        prefetcher.read(list).reading.result()
        assert len(read) == min(8, used + depth)
    prefetcher.close()


def test_an_error_waits_for_its_turn():
    prefetcher = Prefetcher(Link(), 2)
    prefetcher.begin([lambda: 1, lambda: 1 / 0])
    assert prefetcher.next(lambda part: part) == 1
    prefetcher.copy_ahead(lambda part: part)
    with pytest.raises(ZeroDivisionError):
        prefetcher.next(lambda part: part)
    prefetcher.close()
