"""Each metric gets one call for a batch, whether its arguments are joined or their states are merged."""

import warnings

import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from torchmetrics import classification as classes
from torchmetrics import wrappers
from torchmetrics.image import StructuralSimilarityIndexMeasure

from slicewise import MicroBatch
from tests.capped import fit_capped
from tests.proof.steps import ONE_CALL, SLICES, assert_same, like_stock, train, with_column
from tests.support import Net, points

pytestmark = pytest.mark.filterwarnings("ignore:No positive samples", "ignore:Metric .* will save all")


@pytest.fixture(params=["joined", "merged"])
def _either_way(request, monkeypatch):
    if request.param == "merged":
        monkeypatch.setattr("slicewise.outputs.metrics._MOST_KEPT", 0)


def accuracy(top_k=1):
    return classes.MulticlassAccuracy(6, top_k=top_k, average="micro")


def collection(**options):
    members = {"top": accuracy(2), "precision": classes.MulticlassPrecision(6), "recall": classes.MulticlassRecall(6)}
    return tm.MetricCollection(members, **options)


def scoring(use):
    """A step that logs what `use(metric, scores, classes)` returns."""

    def step(m, x, y):
        out = m.body(x)
        if (value := use(m.metric, out, y)) is not None:
            m.log_dict(value if isinstance(value, dict) else {"value": value})
        return F.cross_entropy(out, y)

    return step


class Own(tm.Metric):
    """Does not add up, and has state that it does not declare."""

    def __init__(self):
        super().__init__()
        self.add_state("spread", torch.zeros(()), "sum")
        self.sizes, self.counts = [], {"calls": 0}

    def update(self, out, y):
        self.spread += out.std()
        self.sizes.append(len(out))
        self.counts["calls"] += 1

    def compute(self):
        return self.spread + sum(self.sizes) + self.counts["calls"]


METRICS = {
    "counts": accuracy,
    "lists": lambda: classes.MulticlassAUROC(6),
    "classwise": lambda: wrappers.ClasswiseWrapper(classes.MulticlassAccuracy(6, average=None)),
    "extremes": lambda: wrappers.MinMaxMetric(accuracy()),
    "running": lambda: wrappers.Running(accuracy(), 2),
    "bootstrap": lambda: wrappers.BootStrapper(accuracy(), 2, sampling_strategy="multinomial"),
    "collection": collection,
    "given groups": lambda: collection(compute_groups=[["top"], ["precision", "recall"]]),
    "own": Own,
}
USES = {
    "forward": lambda metric, out, y: metric(out, y),
    "compute": lambda metric, out, y: metric.update(out, y) or metric.compute(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", METRICS)
def test_values_of_steps_and_of_the_epoch(name, use):
    like_stock(scoring(USES[use]), SLICES, points(7, 10, 6), metric=METRICS[name]())


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["counts", "lists", "collection", "given groups"])
def test_the_same_from_states_that_are_merged(name, use, monkeypatch):
    monkeypatch.setattr("slicewise.outputs.metrics._MOST_KEPT", 0)
    like_stock(scoring(USES[use]), SLICES, points(7, 10, 6), metric=METRICS[name]())


def test_a_metric_that_has_no_room_for_the_whole_batch():
    def build():
        step = scoring(lambda metric, out, y: metric(out[:, 0].sigmoid(), y % 2))
        return Net(lambda m, batch: step(m, *batch), metric=classes.BinaryAUROC(thresholds=500))

    got, want = fit_capped(build, points(2000, 2000), 0.25, route=SLICES)
    assert_same(got.logs, want.logs, "logs")
    assert_same(got.module.metric, want.module.metric, "metric")


def images(out):
    return (out[:, :, None] * out[:, None]).repeat(1, 2, 2)[:, None].detach().float()


ODD_ARGUMENTS = {
    "two runs of rows": (tm.CatMetric, lambda metric, out, y: metric.update(torch.cat([out, -out]))),
    "the size as a weight": (tm.MeanMetric, lambda metric, out, y: metric.update(out[:, 0], len(out))),
    "a mean and its weight": (tm.MeanMetric, lambda metric, out, y: metric(out.mean().item(), len(out))),
    "an empty selection": (accuracy, lambda metric, out, y: metric.update(out[y > 3], y[y > 3])),
    "a range from the images": (
        StructuralSimilarityIndexMeasure,
        lambda metric, out, y: metric(images(out), images(out).tanh()),
    ),
    "a value with a graph": (tm.MeanSquaredError, lambda metric, out, y: 2 * metric(out[:, 0], out[:, 1])),
    "one member": (collection, lambda metric, out, y: metric.update(out, y) or metric["recall"].compute()),
}


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("name", ODD_ARGUMENTS)
def test_odd_arguments(name):
    make, use = ODD_ARGUMENTS[name]
    like_stock(scoring(use), SLICES, points(7, 6), 2, metric=make())


def test_logits_that_look_like_probabilities_in_one_slice(monkeypatch):
    def step(m, x, y, scores):
        m.metric.update(scores, y % 2)
        return F.cross_entropy(m.body(x), y)

    monkeypatch.setattr("slicewise.outputs.metrics._MOST_KEPT", 0)
    batches = with_column(lambda at, n: torch.linspace(0.1, 1 + at, n), 12, 12)
    like_stock(step, [SLICES, ONE_CALL], batches, metric=classes.BinaryAccuracy())


def decays(metric, out, y):
    metric.update(out)
    metric.mean_value = 0.5 * metric.mean_value


BEYOND_CALLS = {
    "reads the state": lambda metric, out, y: metric.update(out) or metric.mean_value,
    "edits the state": lambda metric, out, y: metric.update(out) or (metric.mean_value.mul_(0.5), None)[1],
    "assigns the state": decays,
    "changes a setting": lambda metric, out, y: setattr(metric, "calls", getattr(metric, "calls", 0) + 1),
    "takes the value to Python": lambda metric, out, y: metric(out).item(),
}


@pytest.mark.parametrize("name", BEYOND_CALLS)
def test_a_step_that_does_more_than_call_a_metric_is_called_once(name):
    like_stock(scoring(BEYOND_CALLS[name]), ONE_CALL, metric=tm.MeanMetric())


def test_a_warning_about_a_slice_alone_is_not_given():
    def warned(*callbacks):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(scoring(USES["forward"]), batches, *callbacks, metric=classes.MulticlassAUROC(6))
        return [str(one.message) for one in caught if "samples in targets" in str(one.message)]

    batches = [(x, torch.arange(12) % count) for (x, _), count in zip(points(12, 12), (6, 5), strict=True)]
    assert warned(MicroBatch(3)) == warned() != []
