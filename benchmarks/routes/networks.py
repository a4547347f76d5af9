"""Networks, batches and losses that no other topic uses."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

IGNORED = -100
CLASSES = 16

_WORDS = 256


@dataclass(frozen=True)
class Size:
    """A network's width and depth, and its largest batch. `length` counts tokens, or the pixels of an image's side."""

    width: int
    depth: int
    samples: int
    length: int


class Stack(nn.Module):
    def __init__(self, stem: nn.Module, blocks: Iterable[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self.stem, self.blocks, self.head = stem, nn.ModuleList(blocks), head

    def features(self, inputs: Tensor) -> Tensor:
        return self.body(self.stem(inputs))

    def body(self, features: Tensor) -> Tensor:
        for block in self.blocks:
            features = block(features)
        return features

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.features(inputs))


class _ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix, self.norm = nn.Conv1d(width, width, 7, padding=3, groups=width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(self.mix(x.mT).mT))))


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        return x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class GatedMLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class _InvertedResidual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        wide = 2 * width
        self.path = nn.Sequential(*_normed(width, wide, 1), *_normed(wide, wide, 3, wide), nn.Conv2d(wide, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.path(x)


class CellLoop(nn.Module):
    """Calls a cell for each time step."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding, self.cell = nn.Embedding(_WORDS, width), nn.GRUCell(width, width)

    def forward(self, tokens: Tensor, state: Tensor | None = None) -> Tensor:
        states = []
        for step in self.embedding(tokens).unbind(1):
            state = self.cell(step, state)
            states.append(state)
        return torch.stack(states, 1)


class _MeanOverTokens(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1)


def _normed(inputs: int, outputs: int, kernel: int, groups: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.SiLU()]


def tagger(size: Size) -> Stack:
    blocks = (_ConvNeXtBlock(size.width) for _ in range(size.depth))
    return Stack(nn.Embedding(_WORDS, size.width), blocks, nn.Linear(size.width, CLASSES))


def embedder(size: Size) -> Stack:
    net = tagger(size)
    net.head = nn.Sequential(_MeanOverTokens(), net.head)
    return net


def decoder(size: Size, classes: int = CLASSES) -> Stack:
    blocks = (kind(size.width) for _ in range(size.depth) for kind in (_Attention, GatedMLP))
    return Stack(nn.Embedding(_WORDS, size.width), blocks, nn.Linear(size.width, classes))


def mobilenet(size: Size) -> Stack:
    stem = nn.Sequential(*_normed(3, size.width, 3), nn.AvgPool2d(4))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(size.width, CLASSES))
    return Stack(stem, (_InvertedResidual(size.width) for _ in range(size.depth)), head)


def recurrent(size: Size) -> Stack:
    return Stack(
        CellLoop(size.width), (GatedMLP(size.width) for _ in range(size.depth)), nn.Linear(size.width, CLASSES)
    )


def tagged(samples: int, length: int) -> tuple[Tensor, Tensor]:
    """Tokens, and a label for four in five of them."""
    labels = torch.randint(CLASSES, (samples, length))
    return torch.randint(_WORDS, labels.shape), labels.masked_fill(torch.rand(labels.shape) < 0.2, IGNORED)


def pairs(samples: int, length: int) -> tuple[Tensor, Tensor]:
    return torch.randint(_WORDS, (samples, length)), torch.randint(_WORDS, (samples, length))


def images(samples: int, side: int) -> tuple[Tensor, Tensor]:
    return torch.randn(samples, 3, side, side), torch.randint(CLASSES, (samples,))


def scored(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction=reduction)


def cross_entropy(net: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return scored(net(inputs), labels)


def overlaps(net: nn.Module, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each class, the two sums over the batch that Dice divides."""
    shares, truth = net(inputs).softmax(-1), labels[..., None] == torch.arange(CLASSES)
    return (shares * truth).sum((0, 1)), (shares + truth).sum((0, 1))


def dice_of(shared: Tensor, total: Tensor) -> Tensor:
    return 1 - (2 * shared / total).mean()


def dice(net: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return dice_of(*overlaps(net, inputs, labels))


def siglip_of(left: Tensor, right: Tensor) -> Tensor:
    scores = 10 * F.normalize(left) @ F.normalize(right).T - 5
    return -F.logsigmoid(scores * (2 * torch.eye(len(scores)) - 1)).sum(1).mean()


def siglip(net: nn.Module, left: Tensor, right: Tensor) -> Tensor:
    return siglip_of(net(left), net(right))
