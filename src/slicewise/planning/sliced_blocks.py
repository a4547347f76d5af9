"""Chooses the blocks of a model with batch norm that run in slices, where checkpointing them is not enough.

The time of a sliced block grows with the square of its norms. So blocks are sliced one by one, the widest first, and
two are merged only when the tensor between them does not fit. The sizes come from a profile of a few samples, and err
on the low side: an attempt that fails costs little, and a block that is sliced in vain costs on every batch.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from slicewise.layers.batchnorm.patched_forward import is_active
from slicewise.planning.choice import OFFLOAD_WORK
from slicewise.planning.profile import ModuleCall, Profile, Storage
from slicewise.planning.profiles import FORWARD
from slicewise.replay.blocks import repeated_blocks
from slicewise.replay.savings import BlockNames

_THINNEST = 1 / 32  # of the batch; thinner slices are slow, so a plan leaves room for these


@dataclass(frozen=True)
class _Block:
    """One call of a block, or a run of calls.

    Attributes:
        inputs: The storages that it takes, but for those of the batch.
        made: Those that it saves or returns.
        output: The bytes that it returns.
        work: The time of its forward pass.
        norms: Its calls of batch norm layers.
        follows: It takes the output of the block before it, and nothing else happens in between.
    """

    names: BlockNames
    inputs: frozenset[Storage]
    made: frozenset[Storage]
    output: int
    work: float
    norms: int
    follows: bool
    is_sliced: bool = False

    def then(self, other: "_Block") -> "_Block":
        """This and the next as one block."""
        names, made, norms = self.names + other.names, self.made | other.made, self.norms + other.norms
        return replace(self, names=names, made=made, output=other.output, work=self.work + other.work, norms=norms)

    @property
    def width(self) -> int:
        """The bytes that its backward pass holds if it runs whole: all that it makes, and one gradient."""
        return _bytes(self.made) + _largest(self.made)

    @property
    def need(self) -> float:
        """The bytes that it needs beside its inputs."""
        return self.output + _bytes(self.inputs) + _THINNEST * self.width if self.is_sliced else self.width


@dataclass(frozen=True)
class BlockPlan:
    """What to slice and to checkpoint. Its bytes are those of the profile's samples.

    Attributes:
        peak: The most that is held.
        held: The most that is held beside a slice.
        width: What the widest sliced block would need in one piece.
        time: That of a step, where a plain one takes 1.
    """

    sliced: tuple[BlockNames, ...]
    checkpointed: tuple[BlockNames, ...]
    peak: float
    held: float
    width: float
    time: float


class SlicedBlocks:
    """The plans for one model, from the profile of its step.

    Attributes:
        plain: The bytes that the step needs as it is: what it saves, and two gradients.
    """

    def __init__(self, module: nn.Module, profile: Profile) -> None:
        self._module, self._profile = module, profile
        self._work = max(profile.saves[-1].work if profile.saves else 0, 1)
        self._plans: dict[tuple[bool, frozenset[str]], list[BlockPlan]] = {}
        saved = frozenset(save.storage for save in profile.saves if save.storage)
        self.plain = _bytes(saved) + 2 * _largest(saved)

    def plans(self, offloads: bool, broken: frozenset[str]) -> list[BlockPlan]:
        """From the quickest, which slices nothing, to the slowest. No run goes on after a name that is `broken`."""
        if (offloads, broken) not in self._plans:
            self._plans[offloads, broken] = list(self._sweep(self._blocks(broken), offloads))
        return self._plans[offloads, broken]

    def share(self, name: str) -> float:
        """How much of the forward pass a submodule takes. One that was not seen is the step's own `forward`."""
        return sum(self._work_of(call) for call in self._profile.calls if call.name == name) / self._work or 1

    def _sweep(self, blocks: list[_Block], offloads: bool) -> Iterator[BlockPlan]:
        while blocks:
            kept, held = frozenset[Storage](), []
            for block in blocks:
                kept = block.inputs if offloads else kept | block.inputs
                held.append(_bytes(kept))
            yield self._plan(blocks, held, offloads)
            top = max(range(len(blocks)), key=lambda at: held[at] + blocks[at].need)
            if not blocks[top].is_sliced and blocks[top].width > held[top] / 2:
                blocks[top] = replace(blocks[top], is_sliced=True)
                continue
            joints = [at for at in range(top if offloads else 1, min(top + 2, len(blocks))) if blocks[at].follows]
            if not joints:
                return
            at = max(joints, key=lambda at: _bytes(blocks[at].inputs) / (1 + blocks[at - 1].norms + blocks[at].norms))
            blocks[at - 1 : at + 1] = [replace(blocks[at - 1].then(blocks[at]), is_sliced=True)]

    def _plan(self, blocks: list[_Block], held: list[int], offloads: bool) -> BlockPlan:
        peak = max(before + block.need for before, block in zip(held, blocks, strict=True))
        end, spared = len(blocks), 0  # the last blocks stay as they are, as far as that does not raise the peak
        while end > 1 and not offloads and held[end - 1] + spared + blocks[end - 1].width <= peak:
            end, spared = end - 1, spared + _bytes(blocks[end - 1].made)
        sliced = [(before, block) for before, block in zip(held, blocks, strict=True) if block.is_sliced]
        checkpointed = [block for block in blocks[:end] if not block.is_sliced]
        work = sum(block.work for block in checkpointed)
        work += sum(block.work * extra_passes(block.norms) for _, block in sliced)
        work += offloads * OFFLOAD_WORK * sum(_bytes(block.inputs) for block in blocks)
        return BlockPlan(
            tuple(dict.fromkeys(block.names for _, block in sliced)),
            tuple(dict.fromkeys(block.names for block in checkpointed)),
            peak,
            held=max((before + block.need - _THINNEST * block.width for before, block in sliced), default=0),
            width=max((block.width for _, block in sliced), default=0),
            time=1 + FORWARD * work / self._work,
        )

    def _blocks(self, broken: Container[str]) -> list[_Block]:
        """The repeated blocks, and the calls between them. A norm, or a layer without weights, joins the one before."""
        profile, repeated = self._profile, repeated_blocks(self._module)
        blocks: list[_Block] = []
        previous: ModuleCall | None = None
        batch = frozenset(profile.calls[0].inputs if profile.calls else ())
        for call in profile.calls:
            if previous is not None and call.number < previous.next_call:
                continue
            layer, inner = self._module.get_submodule(call.name), profile.calls[call.number : call.next_call]
            layers = [self._module.get_submodule(one.name) for one in inner]
            has_blocks = any(one.name in repeated for one in inner) or any(map(_is_stack, layers))
            if has_blocks and call.name not in repeated and len(inner) > 1:
                continue
            saved = [save.storage for save in profile.saves[call.first_save : call.next_save] if save.storage]
            block = _Block(
                (call.name,),
                frozenset(call.inputs) - batch,
                frozenset([*saved, *call.outputs]) - frozenset(call.inputs),
                _bytes(frozenset(call.outputs)),
                self._work_of(call),
                sum(isinstance(one, _BatchNorm) and is_active(one) for one in layers),
                previous is not None and previous.name not in broken and _takes_only(call, previous),
            )
            is_light = isinstance(layer, _BatchNorm) or next(layer.parameters(), None) is None
            if block.follows and is_light and blocks[-1].names[0] not in repeated:
                blocks[-1] = blocks[-1].then(block)
            else:
                blocks.append(block)
            previous = call
        return blocks

    def _work_of(self, call: ModuleCall) -> float:
        following = self._profile.calls[call.next_call : call.next_call + 1]
        return max((following[0].work if following else self._work) - call.work, 0)


def extra_passes(norms: int) -> float:
    """The forward passes' worth of time that slices add to a block with so many calls of batch norm."""
    return 1.4 + 2.1 * norms if norms else 1


def _takes_only(call: ModuleCall, previous: ModuleCall) -> bool:
    return len(call.inputs) == 1 and call.inputs == previous.outputs and call.is_prompt


def _is_stack(layer: nn.Module) -> bool:
    return type(layer).forward is nn.Sequential.forward


def _largest(storages: frozenset[Storage]) -> int:
    return max((storage.size for storage in storages), default=0)


def _bytes(storages: frozenset[Storage]) -> int:
    return sum(storage.size for storage in storages)
