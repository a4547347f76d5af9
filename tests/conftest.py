import gc
import logging
import sys

import lightning  # noqa: F401  (sets its log levels on import)
import pytest
import torch
from hypothesis import settings

from tests.simulated_gpu import build

pytest.register_assert_rewrite("tests.support")
torch.set_num_threads(1)
gc.freeze()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
for name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """All that has been imported or compiled so far would make every full collection take half a second."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    simulated = "tests.simulated_gpu.device" in sys.modules
    if item.get_closest_marker("simulated") and not simulated:
        pytest.skip(build.obstacle() or "needs the simulated GPU: run `make test-simulated`")
    if item.get_closest_marker("real_gpu") and simulated:
        pytest.skip("the simulated GPU has no cuDNN, fused attention, Triton or NCCL")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def own_seed():
    """No test may depend on the draws of the one before it."""
    torch.manual_seed(12345)


@pytest.fixture
def close_figures():
    """For a test that needs the least memory as closely as users get it."""


@pytest.fixture(autouse=True)
def coarse_figures(request, monkeypatch):
    """Every refusal under a cap searches for the least memory, which takes many fits."""
    if "close_figures" not in request.fixturenames:
        monkeypatch.setattr("slicewise.dry.fits.PRECISION", 4)


@pytest.fixture
def card():
    """The simulated GPU: empty, of 1 GiB, and with no kernel that has failed an assertion by the end of the test."""
    card = sys.modules["tests.simulated_gpu.device"].card
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    card.failures, card.assertions, card.caching = 0, 0, True
    yield card
    card.caching = True
    card.resize(2**30)
    assert not card.assertions, card.last_assertion


@pytest.fixture
def said():
    """The messages that slicewise logs during the test."""
    messages, log = [], logging.getLogger("lightning.pytorch.slicewise")
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    yield messages
    log.removeHandler(handler)
    log.setLevel(logging.NOTSET)
