"""Deep networks that slices cannot help: a Llama on one sequence, and two with batch norm."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM, ResNetConfig, ResNetForImageClassification

from examples.densenet import unit

Deep = tuple[nn.Module, tuple[Tensor, Tensor], list[nn.Module]]
"""A network, a batch, and the blocks that one would checkpoint by hand."""

_CLASSES = 1000


class _Logits(nn.Module):
    """A Hugging Face model that returns its scores alone, with the classes on axis 1."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs).logits.movedim(-1, 1)


class _DenseLayer(nn.Module):
    """Takes the earlier features one by one, as torchvision's does, so that a checkpoint keeps no joined copy."""

    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.narrow, self.grow = unit(inputs, 4 * growth, 1), unit(4 * growth, growth, 3)

    def forward(self, *features: Tensor) -> Tensor:
        return self.grow(self.narrow(torch.cat(features, 1)))


class _DenseBlock(nn.ModuleList):
    def forward(self, first: Tensor) -> Tensor:
        features = [first]
        for layer in self:
            features.append(layer(*features))
        return torch.cat(features, 1)


def llama(length: int, width: int = 256, layers: int = 12, widening: float = 2.75, words: int = 0) -> Deep:
    config = LlamaConfig(
        vocab_size=words or width,
        hidden_size=width,
        intermediate_size=int(widening * width),
        num_hidden_layers=layers,
        num_attention_heads=4,
        use_cache=False,
    )
    model, tokens = LlamaForCausalLM(config), torch.randint(config.vocab_size, (length + 1,))
    return _Logits(model), (tokens[None, :-1], tokens[None, 1:]), list(model.model.layers)


def resnet50(count: int, side: int) -> Deep:
    model = ResNetForImageClassification(ResNetConfig(num_labels=_CLASSES))
    blocks = [block for stage in model.resnet.encoder.stages for block in stage.layers]
    return _Logits(model), _images(count, side), blocks


def torchvision_resnet(depth: int, count: int, side: int) -> Deep:
    """Its stem is four layers that its own `forward` calls."""
    import torchvision

    net = torchvision.models.get_model(f"resnet{depth}", num_classes=_CLASSES)
    return net, _images(count, side), [*net.layer1, *net.layer2, *net.layer3, *net.layer4]


def densenet121(count: int, side: int) -> Deep:
    width, growth = 64, 32
    net = nn.Sequential(nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU())
    net.append(nn.MaxPool2d(3, 2, 1))
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            net.extend([unit(width, width // 2, 1), nn.AvgPool2d(2)])
            width //= 2
        net.append(_DenseBlock(_DenseLayer(width + index * growth, growth) for index in range(depth)))
        width += depth * growth
    net.extend([nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, _CLASSES)])
    return net, _images(count, side), [layer for layer in net.modules() if isinstance(layer, _DenseLayer)]


def checkpoint_by_hand(blocks: list[nn.Module]) -> None:
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _images(count: int, side: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, 3, side, side), torch.randint(_CLASSES, (count,))
