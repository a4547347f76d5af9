"""Logs, metrics, outputs and evaluation are those of the whole batch."""

from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torchmetrics import MaxMetric, MeanMetric, MetricCollection, PearsonCorrCoef
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score
from torchmetrics.wrappers import ClasswiseWrapper

from slicewise import MicroBatch, SlicingError
from tests.support import Gate, Net, assert_same_logs, fit, fit_both, make_trainer, points, sequences, serve


def logging_step(m, batch):
    (x, y), out = batch, m.body(batch[0])
    loss, real = F.cross_entropy(out.transpose(1, 2), y), y >= 0
    right = (out.argmax(-1) == y)[real].double()
    values = {
        "loss": loss,
        "perplexity": loss.exp(),
        "token accuracy": right.mean(),
        "correct": right.sum(),
        "high accuracy": ((out[..., 0] > 0) & (y > 2)).sum() / (y > 2).sum(),
        "sample mean": out.abs().mean().item(),
        "root": out.pow(2).mean().sqrt(),
        "largest": out.max(),
        "rate": 0.1 * (m.global_step + 1),
        "late": float(m.global_step > 2) * real.sum(),
    }
    m.log_dict(values, on_step=m.training, on_epoch=True, batch_size=len(x))
    m.log("by tokens", loss, on_step=False, on_epoch=True, batch_size=int(real.sum()))
    m.log("tokens", real.sum().double(), on_step=False, on_epoch=True, reduce_fx="sum")
    return {
        "loss": loss,
        "out": out,
        "time major": out.detach().transpose(0, 1),
        "first": y[:, 0],
        "n": len(x),
    }


def test_logged_numbers_and_outputs():
    got, want = fit_both(lambda: Net(logging_step), sequences(), MicroBatch(size=6), route="slices")
    assert_same_logs(got, want)
    torch.testing.assert_close(got.outputs, want.outputs)


def test_a_first_batch_without_padding_does_not_settle_the_weights_of_a_log():
    data = sequences(*[19] * 4)
    for _, y in data[:3]:
        y.clamp_(min=3)
    assert_same_logs(*fit_both(lambda: Net(logging_step), data, MicroBatch(size=6), route="slices"))


@pytest.mark.parametrize(
    "value", [lambda out, y: out.median(), lambda out, y: float(len(y.unique()))], ids=["median", "distinct"]
)
def test_a_log_that_does_not_follow_from_sums_takes_one_call_or_is_refused(value):
    def step(m, batch):
        out = m.body(batch[0])
        m.log("value", value(out, m.limit(batch[1])))
        return F.cross_entropy(out, batch[1])

    batches = [(x, torch.arange(len(x)) % 6) for x, _ in points(19, 19)]  # any five neighbours differ in class
    assert_same_logs(*fit_both(lambda: Net(step, limit=Gate()), batches, MicroBatch(size=5), route="recompute"))
    with pytest.raises(SlicingError, match=r"test_merging.py:\d+"):
        fit(Net(step, limit=Gate(5)), batches, MicroBatch(size=5))


def metric_step(m, batch):
    out, y = m.body(batch[0]), batch[1]
    loss = F.cross_entropy(out, y)
    m.log("returned", m.f1(out, y))
    m.log_dict({f"step {name}": value for name, value in m.classes(out, y).items()})
    m.group(out, y), m.average(loss), m.highest.update(loss.item()), m.pearson(out[:, 0].float(), y.float())
    m.each.update(out[:, 0])
    m.log_dict(m.group, on_step=True, on_epoch=True)
    m.log_dict({"average": m.average, "pearson": m.pearson}, on_step=True, on_epoch=True)
    m.log_dict({"highest": m.highest, "each": m.each, "f1": m.f1}, on_step=False, on_epoch=True)
    return loss


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.filterwarnings("ignore:No positive samples", "ignore:The variance of predictions")
def test_metrics_have_the_step_and_epoch_values_of_stock(phase):
    def build(most=None):
        return Net(
            metric_step,
            Gate(most, phase),
            f1=MulticlassF1Score(6),
            group=MetricCollection([MulticlassAccuracy(6), MulticlassF1Score(6), MulticlassAUROC(6)]),
            classes=ClasswiseWrapper(MulticlassAccuracy(6, average=None)),
            average=MeanMetric(),
            highest=MaxMetric(),
            each=MeanMetric(),
            pearson=PearsonCorrCoef(),
        )

    got = fit(build(6), points(), MicroBatch(), route="slices")
    assert_same_logs(got, fit(build(), points()))


class Evaluated(Net):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(self, batch)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        out = self.limit(self.body(batch[0]))
        return {"scores": out, "best": out.argmax(-1), "names": batch[2]}


def test_evaluation_of_a_coupled_loss_is_exact():
    def step(m, batch):
        out = m.body(batch[0])
        m.log("info nce", F.cross_entropy(out @ out.T, torch.arange(len(out), device=out.device)))

    loaders = [serve(points()), serve(points(30, 7))]
    module = Evaluated(step, gate=Gate(6))
    got = make_trainer(MicroBatch()).test(module, loaders, verbose=False)
    torch.testing.assert_close(got, make_trainer().test(Evaluated(step), loaders, verbose=False))


@pytest.mark.parametrize("inference_mode", [True, False])
def test_evaluation_whose_outputs_do_not_fit_slices_the_step_and_weighs_its_logs(inference_mode):
    def step(m, batch):
        m.limit(batch[0])
        logging_step(m, batch)

    def validate(limit, *callbacks):
        trainer = make_trainer(*callbacks, inference_mode=inference_mode)
        return trainer.validate(Evaluated(step, limit=limit), serve(sequences()), verbose=False)

    torch.testing.assert_close(validate(Gate(9), MicroBatch()), validate(Gate()))


@pytest.mark.parametrize("where", ["gate", "limit"])
def test_predictions_are_joined_in_order(where):
    batches = [(x, y, list(map(str, y.tolist()))) for x, y in points()]
    got = make_trainer(MicroBatch()).predict(Evaluated(**{"limit": Gate(), where: Gate(5)}), serve(batches))
    for ours, theirs in zip(got, make_trainer().predict(Evaluated(limit=Gate()), serve(batches)), strict=True):
        assert ours.pop("names") == theirs.pop("names")
        torch.testing.assert_close(ours, theirs)


def test_predictions_that_compare_samples_and_do_not_fit_are_refused():
    class Ranking(Evaluated):
        def predict_step(self, batch, batch_idx):
            return self.limit(self.body(batch[0])).softmax(0)

    with pytest.raises(SlicingError, match=r"`_softmax` at .* runs along the samples"):
        make_trainer(MicroBatch()).predict(Ranking(limit=Gate(6)), serve(points()))


def test_evaluation_has_a_size_of_its_own():
    module = Evaluated(None, Gate(4, "backward"))
    fit(module, points(), MicroBatch(), validation=points(19))
    assert module.gate.seen()[-1] == 19


def test_numbers_that_are_appended_to_lists_get_one_entry_a_batch():
    def step(m, batch):
        out = m.body(batch[0])
        loss = 0.1 * F.cross_entropy(out, batch[1], reduction="sum")
        m.kept["plain"].append(loss.item())
        m.kept["nested"].append({"mean": out.detach().mean(), "out": out.detach(), "n": len(out)})
        m.kept["by sample"].append(out[:, 0].detach().cpu())
        m.graphs.append(loss)
        return loss

    got, want = fit_both(
        lambda: Net(step, kept=defaultdict(list), graphs=[]), points(20, 20, 19), MicroBatch(size=5), route="slices"
    )
    torch.testing.assert_close([got.module.kept, got.module.graphs], [want.module.kept, want.module.graphs])


def test_a_sparse_weighted_validation_loss_in_slices():
    def step(m, batch):
        loss = F.cross_entropy(m.body(batch[0]), batch[1], weight=torch.arange(1.0, 7).to(batch[0]))
        m.log("loss", loss)

    data = points(19, 19, 19)
    for _, y in data:
        y[2:15] = -100
    module = Evaluated(step)
    got = make_trainer(MicroBatch(size=4), strategy="sliced").validate(module, serve(data), verbose=False)
    assert max(module.gate.seen()) <= 4
    torch.testing.assert_close(got, make_trainer().validate(Evaluated(step), serve(data), verbose=False))


def test_trials_write_nothing_to_the_logger(tmp_path):
    written = []

    class Noting(CSVLogger):
        def log_rows(self, count):
            written.append(count)

    def step(m, batch):
        m.logger.log_rows(len(batch[0]))
        return F.cross_entropy(m.body(batch[0]), batch[1])

    fit(Net(step), points(10), MicroBatch(size=5), logger=Noting(tmp_path))
    assert written == [5, 5]
