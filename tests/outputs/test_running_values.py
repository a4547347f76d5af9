"""Steps that do more with a metric than update it, and outputs whose memory is used again."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torchmetrics import MeanMetric, MetricCollection, SumMetric
from torchmetrics.classification import MulticlassAccuracy

from slicewise import MicroBatch
from slicewise.proof.declared import following
from tests.support import Net, assert_same_logs, classify, distance, fit, fit_both, points


def scoring(after):
    def step(module, batch):
        out = module.body(batch[0])
        return after(module, lambda: module.score.update(out, batch[1]), F.cross_entropy(out, batch[1]))

    return lambda: Net(step, score=MulticlassAccuracy(6, average="micro"))


def resets(module, update, loss):
    module.score.reset()
    update()
    module.log("score", module.score.compute())
    return loss


def weighs(module, update, loss):
    update()
    module.log("score", score := module.score.compute())
    return loss * (2 if score > 0.99 else 1)


def logs_first(module, update, loss):
    if module.score.update_called:
        module.log("score", module.score.compute())
    update()
    return loss


def logs_last(module, update, loss):
    update()
    module.log("score", module.score.compute())
    return loss


@pytest.mark.parametrize(
    ("after", "route"), [(resets, "slices"), (weighs, "recompute"), (logs_first, "slices"), (logs_last, "slices")]
)
def test_a_running_value_is_that_of_whole_batches(after, route):
    assert_same_logs(*fit_both(scoring(after), points(), MicroBatch(5), route=route))


def test_the_running_mean_of_the_loss_is_logged_from_slices():
    def step(module, batch):
        module.mean.update(loss := classify(module, batch))
        module.log("mean", module.mean.compute())
        return loss

    assert_same_logs(*fit_both(lambda: Net(step, mean=MeanMetric()), points(), MicroBatch(5), route="slices"))


def test_outputs_and_gradients_survive_a_graph_that_reuses_its_buffers(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._inductor.cudagraph_trees", sys)
    monkeypatch.setattr("slicewise.memory.cuda_graphs._DEVICE_TYPE", "cpu")
    buffers = {}

    def reused(name, tensor):  # as a replayed CUDA graph gives a new tensor over the same memory
        buffer = buffers.setdefault((name, tensor.shape), torch.empty_like(tensor))
        return buffer.data.copy_(tensor).data

    class Replayed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return weight.clone()

        @staticmethod
        def backward(ctx, gradient):
            return reused("gradient", gradient)

    class Graphed(torch.nn.Sequential):
        def forward(self, out):  # what is traced runs uncompiled
            return 2 * out.detach() if following() else reused("out", 2 * out.detach())

    def step(module, batch):
        out = module.body(batch[0]) + Replayed.apply(module.shift)
        return {"loss": F.cross_entropy(out, batch[1]), "out": module.graphed(out)}

    def build():
        return Net(step, shift=torch.nn.Parameter(torch.zeros(6)), graphed=Graphed(torch.nn.Identity()))

    got = fit(build(), points(20), MicroBatch(5, reduction="mean"), route="slices")
    want = fit(build(), points(20))
    assert distance(got.moved, want.moved) < 1e-9
    torch.testing.assert_close(got.outputs[0]["out"], want.outputs[0]["out"])


def test_a_metric_in_a_plain_dictionary_is_fed_once_for_each_batch():
    def step(module, batch):
        module.plain["total"].to(module.device).update((loss := classify(module, batch)).detach())
        return loss

    got, want = fit_both(lambda: Net(step, plain={"total": SumMetric()}), points(), MicroBatch(5), route="slices")
    torch.testing.assert_close(got.module.plain["total"].compute(), want.module.plain["total"].compute())


def test_metrics_that_agree_on_the_first_slice_are_not_joined():
    def step(module, batch):
        module.scores.update(batch[0], batch[1] % 4)
        return classify(module, batch)

    def build():
        return Net(step, scores=MetricCollection({f"top{k}": MulticlassAccuracy(4, k, "micro") for k in (1, 2)}))

    x, y = points(20)[0]
    y[:5] = x[:5].argmax(1)
    got, want = (run.module.scores.compute() for run in fit_both(build, [(x, y)], MicroBatch(5), route="slices"))
    assert want["top1"] < want["top2"]
    torch.testing.assert_close(got, want)
