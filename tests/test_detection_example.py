"""Runs the detection example, whose batches are tuples of images and of targets."""

import torch

from examples.detection import Detector, collate, scenes
from examples.digits import digits
from slicewise import MicroBatch
from tests.support import make_trainer, serve
from tests.test_examples import assert_sliced, fit, numbers


def test_the_config_trains_in_slices(tmp_path):
    output = fit("detection", "--data.images=64", "--trainer.callbacks.warm_up=false", folder=tmp_path)
    assert_sliced(output)
    assert numbers(r"batch, of (\d+) samples", output) == [64]


def test_slices_with_unequal_numbers_of_boxes_give_the_gradient_of_the_whole_batch():
    samples = [(image.double(), target) for image, target in scenes(digits(16)[0], 10)]
    gradients, callback = [], MicroBatch(size=3)
    for callbacks in ([], [callback]):
        torch.manual_seed(0)
        module = Detector(width=8).double()
        make_trainer(*callbacks, limit_val_batches=0).fit(module, serve([collate(samples)]))
        gradients.append([parameter.grad for parameter in module.parameters()])
    assert callback.report.size <= 3 < callback.report.samples == 10
    assert callback.report.submodules == ("backbone",)
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-11)
