"""Two real processes over gloo on loopback."""

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy

from slicewise import GhostBatchNorm, MicroBatch, SlicedDDPStrategy, SlicingError, TruncatedBPTT
from tests.processes import launch, torchrun
from tests.strategies import ranks
from tests.support import ROUNDING, distance, fit, make_trainer

MODULE = "tests.strategies.ranks"


def results(folder, scenario):
    first, second = (torch.load(folder / f"{scenario}.{rank}") for rank in range(2))
    assert torch.equal(first["moved"], second["moved"])
    return first, second


def test_the_callbacks_under_stock_ddp_give_its_weights_until_a_rank_that_cannot_go_on_ends_the_job(tmp_path):
    cases = {
        "tokens": ["auto", "fixed", "forward", "backward", "reducing", "in buckets"],
        "unused": ["backward", "in buckets"],
        "unused at times": ["in buckets"],
        "views": ["reducing", "in buckets", "offloaded"],
        "reentrant": ["in buckets"],
        "gathered": ["fixed", "forward", "backward"],
        "synced metric": ["backward"],
        "manual": ["backward"],
        "windows": ["backward"],
    }
    scenarios = [f"{name}:{phase}" for name, phases in cases.items() for phase in ["stock", *phases]]
    code, text = launch(MODULE, tmp_path, "ddp", *scenarios, "tokens:fatal")
    assert code != 0
    assert "One sample does not fit" in text, text[-3000:]
    for name, phases in cases.items():
        want = results(tmp_path, f"{name}:stock")[0]
        for phase in phases:
            first, second = results(tmp_path, f"{name}:{phase}")
            assert distance(first["moved"], want["moved"]) < ROUNDING, (name, phase)
            assert first["reduced"] == want["reduced"]
            assert first["logs"] == pytest.approx(want["logs"])
            assert phase in ("auto", "offloaded") or second["sizes"][-1] <= 4
            assert phase != "offloaded" or torch.equal(second["moved"], want["moved"])
            assert phase != "auto" or (first["overlaps"] and want["overlaps"])
            assert phase == "fixed" or first["sizes"] == [11] * 4


def assert_sums_are_averaged(folder):
    def halved(m, batch):  # DDP averages the ranks' sums
        return ranks.build("sum").step(m, batch) / 2

    module = ranks.build("sum")
    module.step = halved
    want = fit(module, ranks.joined("sum"), accumulate_grad_batches=2)
    assert distance(results(folder, "sum:backward")[0]["moved"], want.moved) < ROUNDING


@pytest.mark.slow
def test_spawned_ranks(tmp_path):
    code, text = launch(MODULE, tmp_path, "ddp_spawn", "sum:backward")
    assert code == 0, text[-3000:]
    assert_sums_are_averaged(tmp_path)


def test_forked_ranks_train_and_then_end_the_job_if_their_windows_differ(tmp_path):
    code, text = launch(MODULE, tmp_path, "ddp_fork", "sum:backward", "windows, uneven:auto")
    assert code != 0
    assert "[3, 1] windows" in text, text[-3000:]
    assert_sums_are_averaged(tmp_path)


@pytest.mark.parametrize(
    ("start", "strategy", "success"),
    [(launch, "sliced_ddp_fork", 0), pytest.param(torchrun, "sliced_ddp", [0, 0], marks=pytest.mark.slow)],
    ids=["fork", "torchrun"],
)
def test_the_strategy_makes_the_update_of_one_process(tmp_path, start, strategy, success):
    exact = [
        "tokens:auto",
        "tokens:backward",
        "counter:fixed",
        "one rank scores nothing:backward",
        "single samples:auto",
    ]
    codes, text = start(MODULE, tmp_path, strategy, *exact, "sum:fixed")
    assert codes == success, text[-3000:]
    for scenario in exact:
        name = scenario.split(":")[0]
        want = fit(ranks.build(name), ranks.joined(name), accumulate_grad_batches=2)
        assert distance(results(tmp_path, scenario)[0]["moved"], want.moved) < ROUNDING, scenario
    assert text.count("averaged, as in stock DDP") == 1


@pytest.mark.parametrize("callback", [MicroBatch(), GhostBatchNorm(), TruncatedBPTT(4)])
@pytest.mark.parametrize(("strategy", "name"), [(FSDPStrategy(), "FSDP"), (DDPStrategy(static_graph=True), "static")])
def test_what_cannot_work_is_refused_in_setup(callback, strategy, name):
    trainer = make_trainer()
    trainer._accelerator_connector.strategy = strategy
    with pytest.raises(SlicingError, match=name):
        callback.setup(trainer, ranks.build("tokens"), "fit")


def test_the_strategy_has_a_name():
    assert isinstance(make_trainer(strategy="sliced_ddp", accelerator="cpu", devices=2).strategy, SlicedDDPStrategy)
