"""What one would write by hand in place of each route. Each runs forward and backward, and returns the loss."""

import math
import tempfile
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, BinaryIO
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

from benchmarks.routes.networks import IGNORED, GatedMLP, dice_of, overlaps, scored, siglip_of

WINDOW = 16

_SLICES, _CHUNKS = 4, 8  # of a batch; of a stem or a head
_SHARE = 0.75  # of the blocks, that are checkpointed or offloaded

_checkpoint = partial(checkpoint.checkpoint, use_reentrant=False)


def _slices(module: LightningModule, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """As few as hold no more tokens each than a quarter of the largest batch."""
    samples, length = tensors[0].shape[:2]
    most = module.size.samples * module.size.length // _SLICES // length
    return list(zip(*(tensor.tensor_split(math.ceil(samples / most)) for tensor in tensors), strict=True))


def _backward(loss: Tensor) -> Tensor:
    loss.backward()
    return loss.detach()


def accumulate(module: LightningModule, inputs: Tensor, labels: Tensor) -> Tensor:
    """Under DDP, only the last slice is reduced. In evaluation there is no backward."""
    slices, count, total = _slices(module, inputs, labels), (labels != IGNORED).sum(), 0.0
    wrapper = module.trainer.model
    for number, (part, targets) in enumerate(slices, 1):
        is_local = isinstance(wrapper, DistributedDataParallel) and number < len(slices)
        with wrapper.no_sync() if is_local else nullcontext():
            loss = scored(module.net(part), targets, "sum") / count
            if module.training:
                module.manual_backward(loss)
        total += loss.detach()
    return total


def count_first(module: LightningModule, inputs: Tensor, labels: Tensor) -> Tensor:
    """The last slice of the counting pass keeps its graph, so it runs once."""
    *earlier, last = _slices(module, inputs, labels)
    with torch.no_grad():
        sums = sum(torch.stack(overlaps(module.net, *part)) for part in earlier)
    sums.requires_grad_()
    loss = _backward(dice_of(*sums + torch.stack(overlaps(module.net, *last))))
    for part in earlier:
        torch.stack(overlaps(module.net, *part)).backward(sums.grad)
    return loss


def cache_gradients(module: LightningModule, left: Tensor, right: Tensor) -> Tensor:
    slices = [part for side in zip(*_slices(module, left, right), strict=True) for part in side]
    with torch.no_grad():
        embedded = torch.cat([module.net(part) for part in slices])
    loss = _backward(siglip_of(*embedded.requires_grad_().chunk(2)))
    for part, gradient in zip(slices, embedded.grad.split([len(part) for part in slices]), strict=True):
        module.net(part).backward(gradient)
    return loss


def checkpoint_blocks(module: LightningModule, inputs: Tensor, labels: Tensor) -> Tensor:
    return _with_early_blocks(module.net, _checkpoint, inputs, labels)


def _with_early_blocks(net: nn.Module, call: Callable[..., Tensor], inputs: Tensor, labels: Tensor) -> Tensor:
    features = net.stem(inputs)
    for number, block in enumerate(net.blocks):
        features = call(block, features) if number < _SHARE * len(net.blocks) else block(features)
    return _backward(scored(net.head(features), labels))


def tile_tokens(module: LightningModule, inputs: Tensor, labels: Tensor) -> Tensor:
    """Every block is checkpointed, and the MLPs on slices of the tokens."""
    features = module.net.stem(inputs)
    for block in module.net.blocks:
        tiles = features.chunk(4 if isinstance(block, GatedMLP) else 1, 1)
        features = torch.cat([_checkpoint(block, tile) for tile in tiles], 1)
    return _backward(scored(module.net.head(features), labels))


def slice_the_stem(module: LightningModule, inputs: Tensor, labels: Tensor) -> Tensor:
    """One pass finds the moments of the stem's batch norm, and one applies them. Other blocks are checkpointed."""
    convolution, norm, activation, pool = module.net.stem

    def moments(part: Tensor) -> Tensor:
        values = convolution(part)
        return torch.stack([values.mean((0, 2, 3)), values.square().mean((0, 2, 3))]) * (len(part) / len(inputs))

    def apply(part: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return pool(activation(F.conv2d(part, convolution.weight * scale[:, None, None, None], shift, padding=1)))

    slices = inputs.chunk(_CHUNKS)
    mean, square = sum(_checkpoint(moments, part) for part in slices)
    scale = norm.weight * (square - mean.square() + norm.eps).rsqrt()
    features = torch.cat([_checkpoint(apply, part, scale, norm.bias - mean * scale) for part in slices])
    for block in module.net.blocks:
        features = _checkpoint(block, features)
    return _backward(scored(module.net.head(features), labels))


def chunk_logits(module: LightningModule, inputs: Tensor, labels: Tensor) -> Tensor:
    features, count, total = module.net.features(inputs), (labels != IGNORED).sum(), 0.0
    cut = features.detach().requires_grad_()
    for part, targets in zip(cut.chunk(_CHUNKS, 1), labels.chunk(_CHUNKS, 1), strict=True):
        total += _backward(scored(module.net.head(part), targets, "sum") / count)
    features.backward(cut.grad)
    return total


def replay_windows(module: LightningModule, inputs: Tensor, labels: Tensor) -> Tensor:
    """Finds the state at the start of each window, then differentiates the windows from the last to the first."""
    net, count, total = module.net, (labels != IGNORED).sum(), 0.0
    windows = list(zip(inputs.split(WINDOW, 1), labels.split(WINDOW, 1), strict=True))
    starts = [torch.zeros(len(inputs), module.size.width)]
    with torch.no_grad():
        for part, _ in windows[:-1]:
            starts.append(net.stem(part, starts[-1])[:, -1].clone())
    pull = torch.zeros_like(starts[0])
    for (part, targets), start in zip(reversed(windows), reversed(starts), strict=True):
        states = net.stem(part, start.requires_grad_())
        loss = scored(net.head(net.body(states)), targets, "sum") / count
        torch.autograd.backward([loss, states[:, -1]], [None, pull])
        pull, total = start.grad, total + loss.detach()
    return total


class _Spill:
    """Writes tensors to a file from its start, each storage once. `save` returns what reads the tensor back."""

    def __init__(self) -> None:
        self._end, self._places = 0, WeakKeyDictionary()

    def save(self, tensor: Tensor) -> Callable[[], Tensor]:
        storage = tensor.untyped_storage()
        if storage not in self._places:
            self._places[storage] = _file().seek(self._end)
            self._end += _file().write(torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return partial(_read, self._places[storage], storage.nbytes(), tensor.dtype, layout)


@cache
def _file() -> BinaryIO:
    return tempfile.TemporaryFile(buffering=0)


def _read(place: int, size: int, dtype: torch.dtype, layout: tuple[Any, ...]) -> Tensor:
    data = torch.empty(size, dtype=torch.uint8)
    _file().seek(place)
    _file().readinto(data.numpy())
    return data.view(dtype).as_strided(*layout)


def offload_blocks(module: LightningModule, inputs: Tensor, labels: Tensor) -> Tensor:
    spill, weights = _Spill(), {weight.data_ptr() for weight in module.parameters()}

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        return tensor.detach if tensor.data_ptr() in weights else spill.save(tensor)

    def offloaded(block: nn.Module, features: Tensor) -> Tensor:
        with saved_tensors_hooks(pack, lambda read: read()):
            return block(features)

    return _with_early_blocks(module.net, offloaded, inputs, labels)


def whole(module: LightningModule, inputs: Tensor, labels: Tensor) -> Tensor:
    return _backward(scored(module.net(inputs), labels))


class SpillingAdamW(torch.optim.Optimizer):
    """An AdamW for each weight. The moments of the first weights wait in a file between updates."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        weights = list(parameters)
        super().__init__(weights, {})
        away = int(_SHARE * len(weights))
        self._away = [torch.optim.AdamW([weight], lr) for weight in weights[:away]]
        self._rest = torch.optim.AdamW(weights[away:], lr)

    def step(self, closure: Callable[[], Any]) -> None:
        closure()
        spill, moments = _Spill(), ("exp_avg", "exp_avg_sq")
        for optimizer in self._away:
            for state in optimizer.state.values():
                state.update({name: state[name]() for name in moments})
            optimizer.step()
            for state in optimizer.state.values():
                state.update({name: spill.save(state[name]) for name in moments})
        self._rest.step()
