"""Progress, the report's times and the profiler's rows. A clock that the model itself advances stands for real time."""

import pytest
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.profilers import PyTorchProfiler, SimpleProfiler
from torch import nn

from slicewise import MicroBatch, stopwatch
from tests.support import Gate, Net, fit, fit_both, in_trial, points

CALLS = []  # for each call of the model, whether it was in a trial


class Tick(nn.Module):
    def forward(self, x):
        CALLS.append(in_trial())
        return x


@pytest.fixture(autouse=True)
def each_call_takes_a_second(monkeypatch):
    CALLS.clear()
    monkeypatch.setattr(stopwatch, "perf_counter", CALLS.__len__)


def spread(module, batch):
    scores = module.body(batch[0])
    return (scores @ scores.T).square().mean()


def test_trials_and_failed_attempts_count_as_planning():
    run = fit(Net(None, Tick(), Gate(10)), points(19), MicroBatch(), route="slices")
    (report,) = run.reports
    assert report.seconds == {"planning": len(CALLS) - len(report.sizes), "extra passes": 0, "transfers": 0}
    assert report.seconds["planning"] > sum(CALLS), "no attempt failed"
    assert f"planning {report.seconds['planning']:.2f} s" in str(report)


def test_replays_count_as_extra_passes_and_add_up():
    run = fit(Net(spread, Tick()), points(20, 20), MicroBatch(5, recompute=True), route="recompute")
    assert [report.seconds["extra passes"] for report in run.reports] == [4, 8]


def test_a_batch_that_fits_costs_nothing():
    run = fit(Net(None, Tick()), points(), MicroBatch(), route="whole")
    assert not any(run.reports[-1].seconds.values())
    assert "time" not in str(run.reports[-1])


def test_the_profiler_gets_rows(tmp_path):
    profiler = SimpleProfiler()
    slicer = MicroBatch(50, recompute=True, offload_activations=True, offload_dir=tmp_path)
    fit(Net(spread, nn.Linear(12, 200), nn.Linear(200, 12)), points(200), slicer, route="recompute", profiler=profiler)
    rows = {name for name in profiler.recorded_durations if "slicewise" in name}
    assert rows == {"[slicewise]planning", "[slicewise]extra passes", "[slicewise]transfers"}


@pytest.mark.filterwarnings("ignore:.*(Profiler|profiler)")
def test_the_marks_of_torchs_profiler_do_not_disturb_the_proof(tmp_path):
    profiler = PyTorchProfiler(tmp_path, export_to_chrome=False, record_module_names=False)
    slicer = MicroBatch(5, checkpoint_activations=["body"])
    fit_both(lambda: Net(None, Tick()), points(19), slicer, route="slices", profiler=profiler)


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
@pytest.mark.parametrize("most", [2, None])
def test_progress_is_shown_only_while_planning_takes_long(bar, most, capsys, monkeypatch):
    if bar is RichProgressBar:
        pytest.importorskip("rich")
    monkeypatch.setenv("FORCE_COLOR", "1")  # rich then takes the captured output for a terminal
    module = Net(None, Tick(), Gate(most))
    fit(module, points(19), MicroBatch(), bar(), enable_progress_bar=True)
    assert ("slicewise: trying" in capsys.readouterr().out) == (most is not None)


def test_nothing_is_shown_without_a_progress_bar(capsys):
    fit(Net(None, Tick(), Gate(2)), points(19), MicroBatch(), route="slices")
    assert not capsys.readouterr().out
