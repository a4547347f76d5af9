import sys

import pytest
import torch

from slicewise.monitor.plot import History, Sample
from slicewise.monitor.usage import Gauge, Usage


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may not count the peak")
def test_the_host_gauge_follows_a_tensor_and_keeps_its_peak():
    gauge = Gauge(torch.device("cpu"))
    before, tensor = gauge.read(), torch.ones(2**24)
    during = gauge.read()
    del tensor
    assert during.allocated - before.allocated == pytest.approx(2**26, rel=0.1)
    assert gauge.read().allocated < during.allocated - 2**25
    assert gauge.read().peak > during.allocated - 2**22


def test_an_accelerator_is_read_from_its_allocator(monkeypatch):
    for name, count in {"memory_allocated": 1, "max_memory_allocated": 2, "memory_reserved": 3}.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, count=count: count)
    assert Gauge(torch.device("cuda", 0)).read() == Usage(allocated=1, reserved=3, peak=2)


@pytest.mark.gpu
def test_the_cuda_gauge_agrees_with_torch():
    tensor = torch.ones(2**20, device="cuda")
    expected = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated()
    assert Gauge(tensor.device).read() == expected


def test_the_history_of_a_long_run_stays_small_and_evenly_spaced():
    history = History()
    for batch in range(1, 20_001):
        if batch % history.stride == 0:
            history.add(Sample(batch, Usage(0, 0, 0), 0, 0, 0))
    assert len(history.samples) < 512
    assert [sample.batch for sample in history.samples] == list(range(history.stride, 20_001, history.stride))
