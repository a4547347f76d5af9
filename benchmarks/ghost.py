"""Ghost batch norm beside plain batch norm and a loop over the groups."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import Run, Setup
from benchmarks.models import Workload, stock
from benchmarks.page import Section
from benchmarks.timing import compare
from examples.densenet import DenseNet
from slicewise import GhostBatchNorm

_GROUP = 8
_PLAIN = "plain batch norm"


def run(setup: Setup) -> Section:
    rows, images, digits = [], setup.samples(96, 16), setup.samples(384, 16)
    for name, workload, count in (("ResNet", _resnet, images), ("DenseNet", _densenet, digits)):
        variants = {
            _PLAIN: partial(stock, workload, count),
            "ghost": partial(stock, workload, count, partial(GhostBatchNorm, _GROUP)),
            "loop": partial(_looped, workload, count),
        }
        # On a GPU the loop launches kernels for thousands of groups, and takes seconds a step.
        times = compare(setup, variants, rounds=30 if setup.device == "cpu" else 6)
        rows.append(times.row(f"step time with `GhostBatchNorm({_GROUP})`, {name}", "ghost", _PLAIN, 1.1))
        rows.append(times.row(f"step time of a loop with `cat`, {name}", "loop", _PLAIN))
    method = f"""
        The ResNet has three blocks of 32 to 128 channels, on {images} images of 32x32. The DenseNet is that of the
        example, on {digits} images of 16x16. The loop normalises each
        group of {_GROUP}, joins them with `cat`, and makes a separate pass for the running statistics.
    """
    return Section(rows, method)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(*_normed(inputs, outputs, stride), nn.ReLU(True), *_normed(outputs, outputs, 1))
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return (self.path(features) + self.shortcut(features)).relu_()


def _normed(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


def _resnet(count: int) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    net = nn.Sequential(*_normed(3, 32, 1), nn.ReLU(True), _Block(32, 32), _Block(32, 64), _Block(64, 128))
    net.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)])
    return net, (torch.randn(count, 3, 32, 32), torch.randint(10, (count,)))


def _densenet(count: int) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    return DenseNet().net, (torch.randn(count, 1, 16, 16), torch.randint(10, (count,)))


def _group_by_group(layer: nn.BatchNorm2d, features: Tensor) -> Tensor:
    with torch.no_grad():
        variance, mean = torch.var_mean(features, (0, 2, 3))
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance, layer.momentum)
    groups = features.split(_GROUP)
    return torch.cat([F.batch_norm(group, None, None, layer.weight, layer.bias, training=True) for group in groups])


def _looped(workload: Workload, count: int) -> Run:
    run = stock(workload, count)
    for layer in run.module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.forward = partial(_group_by_group, layer)
    return run
