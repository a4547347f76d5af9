"""Deep networks that slices cannot help: a Llama on one sequence, and ResNets with batch norm."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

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


def torchvision_resnet(depth: int, count: int, side: int) -> Deep:
    """Its stem is four layers that its own `forward` calls."""
    import torchvision

    net = torchvision.models.get_model(f"resnet{depth}", num_classes=_CLASSES)
    return net, _images(count, side), [*net.layer1, *net.layer2, *net.layer3, *net.layer4]


def checkpoint_by_hand(blocks: list[nn.Module]) -> None:
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _images(count: int, side: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, 3, side, side), torch.randint(_CLASSES, (count,))
