"""`MicroBatch.report` says what really ran and why, and slicewise's own bugs do not pass for the user's."""

import dataclasses
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F

from slicewise import MicroBatch, SlicingError
from tests.support import Gate, Net, classify, fit, fit_both, make_trainer, points, serve


def rejections(report):
    return [(rejection.route, rejection.cause) for rejection in report.rejected]


def test_it_gives_the_samples_the_slices_and_the_budget():
    callback = MicroBatch(5, memory="1GiB")
    assert callback.report is None
    run = fit(Net(), points(19), callback, route="slices")
    report = callback.report
    assert (report.stage, report.samples, dict(report.axes)) == ("training", 19, {"0": 0, "1": 0})
    assert report.sizes == tuple(run.module.gate.seen()[-4:]) == (5, 5, 5, 4)
    assert report.budget == 2**30
    assert report.memory["weights"] == sum(p.nbytes for p in run.module.parameters())
    assert 0.9 * report.budget < sum(report.memory.values()) <= report.budget
    assert rejections(report) == [("whole", "too large")]
    assert "4 of up to 5 samples" in str(report)


def test_it_is_read_only_and_stays_out_of_a_pickle():
    callback = MicroBatch(5)
    fit(Net(), points(19), callback)
    with pytest.raises(AttributeError):
        callback.report = None
    with pytest.raises(dataclasses.FrozenInstanceError):
        callback.report.route = "whole"
    with pytest.raises(TypeError):
        callback.report.axes["0"] = 1
    assert pickle.loads(pickle.dumps(callback)).report is None


def test_every_rejected_route_is_kept_with_its_cause():
    def contrast(m, batch):
        z = m.body(batch[0])
        return F.cross_entropy(z @ z.T, torch.arange(len(z), device=z.device).flip(0))

    got, _ = fit_both(lambda: Net(contrast), points(19, 19), MicroBatch(5), route="recompute")
    for report in got.reports:
        assert rejections(report) == [("whole", "too large"), ("slices", "mixes samples")]
        assert report.submodules == ("body",)


def test_the_size_is_what_ran_when_nothing_could_be_sliced():
    def step(m, batch):
        return (m.gate(batch[0]) @ m.body[1].weight.T).std()

    with pytest.warns(UserWarning, match="saves no memory"):
        run = fit(Net(step), points(19), MicroBatch(5))
    assert run.module.gate.seen()[-1] == 19
    assert run.reports[0].sizes == (19,)


def test_an_error_of_the_step_is_kept_without_the_tensors_of_its_call():
    alive = []

    def step(m, batch):
        hidden = m.body(batch[0])
        if len(hidden) < 19:
            alive.append(weakref.ref(hidden))
            raise ValueError("needs all 19")
        return F.cross_entropy(hidden, batch[1])

    got, _ = fit_both(lambda: Net(step), points(19), MicroBatch(5), route="recompute")
    failure = got.reports[0].rejected[-1]
    assert (failure.cause, repr(failure.error)) == ("step error", "ValueError('needs all 19')")
    gc.collect()
    assert alive
    assert not any(reference() is not None for reference in alive)


def test_a_refusal_leaves_a_report():
    callback = MicroBatch()
    with pytest.raises(SlicingError):
        fit(Net(gate=Gate(0)), points(19), callback)
    assert callback.report.route == "refused"
    assert {(route, "too large") for route in ("whole", "slices", "recompute")} <= set(rejections(callback.report))


def test_evaluation_has_the_report_when_it_runs_alone():
    class Validated(Net):
        def validation_step(self, batch, batch_idx):
            return classify(self, batch)

    callback = MicroBatch(5)
    fit(Validated(), points(19), callback, validation=points(11))
    assert (callback.report.stage, callback.report.samples) == ("training", 19)
    make_trainer(callback).validate(Validated(), serve(points(11)), verbose=False)
    assert (callback.report.stage, callback.report.samples) == ("validation", 11)


@pytest.mark.parametrize(
    ("broken", "arguments", "route"),
    [
        ("slicewise.routes.accumulator.Accumulator.look", {"size": 5}, "recompute"),
        ("slicewise.routes.accumulate._other_samples", {"memory": "1GiB", "size": 10}, "recompute"),
    ],
)
def test_a_bug_of_ours_falls_back_and_says_whose_it_is(monkeypatch, broken, arguments, route):
    monkeypatch.setattr(broken, lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="(?s)bug in slicewise.*ZeroDivisionError"):
        got, _ = fit_both(Net, points(19, 19), MicroBatch(**arguments), route=route)
    assert "internal error" in {rejection.cause for rejection in got.reports[0].rejected}
    with pytest.raises(UserWarning, match="bug in slicewise"):  # as it would in any other test
        fit(Net(), points(19), MicroBatch(**arguments))
