"""The user's code around the step finds what it finds in stock Lightning."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import Precision

from slicewise import MicroBatch
from tests.support import ROUNDING, Gate, Net, assert_same_logs, classify, distance, fit, fit_both, points


def with_extra(module, batch):
    out = module.body(batch[0])
    module.extra = out.pow(2).mean()
    return F.cross_entropy(out, batch[1])


class SideLoss(L.Callback):
    def on_before_backward(self, trainer, module, loss):
        self.add(module)

    def add(self, module):
        module.extra.backward(retain_graph=True)


def gradient_penalty(loss, parameters):
    gradients = torch.autograd.grad(loss, list(parameters), create_graph=True)
    return sum(gradient.pow(2).sum() for gradient in gradients)


class Penalising(Precision):
    def backward(self, tensor, model, optimizer, *args, **kwargs):
        (tensor + gradient_penalty(tensor, model.parameters())).backward()


class Halving(L.Callback):
    def on_before_backward(self, trainer, module, loss):
        loss.register_hook(lambda gradient: gradient / 2)


@pytest.mark.parametrize(
    ("hook", "step", "size", "route"),
    [
        (SideLoss, with_extra, "auto", "whole"),
        (SideLoss, with_extra, 5, "recompute"),
        (Halving, classify, "auto", "whole"),
        (Halving, classify, 5, "slices"),
    ],
)
def test_a_callback_can_use_the_graph_before_backward(hook, step, size, route):
    got, want = fit(Net(step), points(), MicroBatch(size), hook(), route=route), fit(Net(step), points(), hook())
    assert distance(got.moved, want.moved) < ROUNDING


@pytest.mark.parametrize(("size", "route"), [("auto", "whole"), (5, "recompute")])
def test_a_precision_plugin_can_differentiate_twice(size, route):
    got = fit(Net(), points(), MicroBatch(size), route=route, plugins=[Penalising()])
    assert distance(got.moved, fit(Net(), points(), plugins=[Penalising()]).moved) < ROUNDING


def test_a_callback_that_only_reads_the_loss_does_not_cost_the_recovery_from_a_failed_backward_pass():
    class Reader(L.Callback):
        def on_before_backward(self, trainer, module, loss):
            assert not torch.isnan(loss), f"{loss}"
            values.append(loss.item())

    values = []
    got = fit(Net(None, Gate(10, "backward")), points(), MicroBatch(64), Reader(), route="slices")
    assert any(rejection.cause == "out of memory" for rejection in got.reports[0].rejected)
    want = fit(Net(None, Gate()), points())
    assert distance(got.moved, want.moved) < ROUNDING
    assert values == pytest.approx([float(output["loss"]) for output in want.outputs])


def reading_back(module, batch):
    before = module.trainer.callback_metrics.get("loss", 0.0)
    module.log("loss", loss := classify(module, batch), on_epoch=True, batch_size=len(batch[0]))
    module.log("change", (module.trainer.callback_metrics["loss_step"] - before).abs().float())
    return loss


@pytest.mark.parametrize(("size", "route"), [("auto", "whole"), (5, "slices")])
def test_a_step_reads_back_what_it_has_logged(size, route):
    assert_same_logs(*fit_both(lambda: Net(reading_back), points(), MicroBatch(size), route=route))


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_an_optimizer_that_clears_what_backward_hooks_collect_does_so_before_backward():
    class Collecting(torch.optim.SGD):
        norms = ()

        def zero_grad(self, set_to_none=True):
            self.norms = ()
            super().zero_grad(set_to_none)

        def step(self, closure):
            closure()
            self.param_groups[0]["params"][0].grad /= sum(self.norms)
            super().step()

    class Model(Net):
        def configure_optimizers(self):
            def collect(layer, inputs, outputs):
                optimizer.norms += (outputs[0].norm(),)

            optimizer = Collecting(self.parameters(), 0.1)
            self.body[-1].register_full_backward_hook(collect)
            return optimizer

    fit_both(Model, points(), MicroBatch(), route="whole")
