"""Chooses the blocks of a model with batch norm that run in slices, where checkpointing them is not enough.

The time of a sliced block grows with the square of its norms. So blocks are sliced one by one, the widest first, and
two are merged only when the tensor between them does not fit. With offloading such tensors cost no room, so a wide
block may instead be opened into parts with one norm each. The sizes come from a profile of a few samples, and err on
the low side: an attempt that fails costs little, and a block that is sliced in vain costs on every batch.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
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
_NORM_IN_A_PASS = 60  # operations take as long to launch as a norm and its layers do in one pass over one slice


@dataclass(frozen=True)
class _Block:
    """One call of a block, or a run of calls.

    Attributes:
        inputs: The storages that it takes, but for those of the batch.
        made: Those that it saves or returns.
        output: The bytes that it returns.
        work: The time of its forward pass.
        norms: Its calls of batch norm layers.
        follows: It takes the output of the block before it, or a function of that alone.
        parts: What it can be opened into.
        links: If it does nothing but call its children in a row, as a stage of residual blocks does: those.
        outer: For one of the parts, the bytes of the whole's input, which a skip connection holds or gives a gradient.
    """

    names: BlockNames
    inputs: frozenset[Storage]
    made: frozenset[Storage]
    output: int
    work: float
    norms: int
    follows: bool
    parts: tuple["_Block", ...] = ()
    outer: int | None = None
    links: tuple["_Block", ...] = ()
    is_sliced: bool = False

    def then(self, other: "_Block") -> "_Block":
        """This and the next as one block."""
        return replace(
            self,
            names=self.names + other.names,
            made=self.made | other.made | other.inputs - self.inputs,
            output=other.output,
            work=self.work + other.work,
            norms=self.norms + other.norms,
            parts=(),
            links=(),
        )

    @property
    def width(self) -> int:
        """The bytes that its backward pass holds if it runs whole: all that it makes, and one gradient."""
        return _bytes(self.made) + _largest(self.made)

    @property
    def need(self) -> float:
        """The bytes that it needs beside its inputs."""
        if self.is_sliced:
            return self.output + _bytes(self.inputs) + (self.outer or 0) + _THINNEST * self.width
        return self.width if self.outer is None else self.width + _bytes(self.inputs) + self.outer


@dataclass(frozen=True)
class BlockPlan:
    """What to slice and to checkpoint. Its bytes are those of the profile's samples.

    Attributes:
        peak: The most that is held.
        held: The most that is held beside a slice.
        width: What the widest sliced block would need in one piece.
        time: That of a step, where a plain one takes 1.
        norms: The calls of batch norm in each sliced block.
    """

    sliced: tuple[BlockNames, ...]
    checkpointed: tuple[BlockNames, ...]
    peak: float
    held: float
    width: float
    time: float
    norms: tuple[int, ...]


class SlicedBlocks:
    """The plans for one model, from the profile of its step.

    Attributes:
        plain: The bytes that the step needs as it is: what it saves, and two gradients.
    """

    def __init__(self, module: nn.Module, profile: Profile) -> None:
        self._module, self._profile = module, profile
        self._repeated = repeated_blocks(module)
        self._work = max(profile.saves[-1].work if profile.saves else 0, 1)
        self._plans: dict[tuple[bool, frozenset[str]], list[BlockPlan]] = {}
        saved = frozenset(save.storage for save in profile.saves if save.storage)
        self.plain = _bytes(saved) + 2 * _largest(saved)

    def plans(self, offloads: bool, broken: frozenset[str]) -> list[BlockPlan]:
        """Those that slice something, the quickest first. No run goes on after a name that is `broken`."""
        if (offloads, broken) not in self._plans:
            blocks = self._blocks(self._profile.calls, broken)
            starts = dict.fromkeys([tuple(blocks), _unlinked(blocks, broken)])
            sweeps = (self._sweep(list(start), offloads, opens) for start in starts for opens in {False, offloads})
            plans = [plan for sweep in sweeps for plan in sweep]
            self._plans[offloads, broken] = sorted((plan for plan in plans if plan.sliced), key=lambda plan: plan.time)
        return self._plans[offloads, broken]

    def share(self, name: str) -> float:
        """How much of the forward pass a submodule takes. One that was not seen is the step's own `forward`."""
        return sum(self._work_of(call) for call in self._profile.calls if call.name == name) / self._work or 1

    def overhead(self, norms: Iterable[int], scale: float) -> float:
        """The host's time for one slice, however thin, of blocks with so many calls of batch norm each.

        A plain step takes 1, on a batch that is `scale` times the profile's samples.
        """
        calls, fixed = sum(count * extra_passes(count) for count in norms), min(self._profile.fixed_work, self._work)
        forward = fixed + scale * (self._work - fixed)
        return FORWARD * calls * _NORM_IN_A_PASS * self._profile.speeds.operation / forward

    def _sweep(self, blocks: list[_Block], offloads: bool, opens: bool) -> Iterator[BlockPlan]:
        while blocks:
            kept, held = frozenset[Storage](), []
            for block in blocks:
                kept = block.inputs if offloads else kept | block.inputs
                held.append(_bytes(kept))
            yield self._plan(blocks, held, offloads)
            top = max(range(len(blocks)), key=lambda at: held[at] + blocks[at].need)
            if opens and len(blocks[top].parts) > 1:
                blocks[top : top + 1] = blocks[top].parts
                continue
            if not blocks[top].is_sliced and blocks[top].width > held[top] / 2:
                blocks[top] = replace(blocks[top], is_sliced=True)
                continue
            joints = [at for at in range(top if offloads else 1, min(top + 2, len(blocks))) if blocks[at].follows]
            if opens or not joints:
                return
            at = max(joints, key=lambda at: _bytes(blocks[at].inputs) / (1 + blocks[at - 1].norms + blocks[at].norms))
            blocks[at - 1 : at + 1] = [replace(blocks[at - 1].then(blocks[at]), is_sliced=True)]

    def _plan(self, blocks: list[_Block], held: list[int], offloads: bool) -> BlockPlan:
        peak = max(before + block.need for before, block in zip(held, blocks, strict=True))
        end, spared = len(blocks), 0  # the last blocks stay as they are, as far as that does not raise the peak
        while end > 1 and not offloads and held[end - 1] + spared + blocks[end - 1].width <= peak:
            end, spared = end - 1, spared + _bytes(blocks[end - 1].made)
        sliced = [(before, block) for before, block in zip(held, blocks, strict=True) if block.is_sliced]
        checkpointed = [block for block in blocks[:end] if not block.is_sliced and block.outer is None]
        work = sum(block.work for block in checkpointed)
        work += sum(block.work * extra_passes(block.norms) for _, block in sliced)
        saved = (block.made for block in blocks if block.outer is not None and not block.is_sliced)
        work += offloads * OFFLOAD_WORK * _bytes(frozenset[Storage]().union(*saved, *(one.inputs for one in blocks)))
        return BlockPlan(
            tuple(dict.fromkeys(block.names for _, block in sliced)),
            tuple(dict.fromkeys(block.names for block in checkpointed)),
            peak,
            held=max((before + block.need - _THINNEST * block.width for before, block in sliced), default=0),
            width=max((block.width for _, block in sliced), default=0),
            time=1 + FORWARD * work / self._work,
            norms=tuple(block.norms for _, block in sliced),
        )

    def _blocks(
        self, calls: Sequence[ModuleCall], broken: Container[str], outer: int | None = None, are_links: bool = False
    ) -> list[_Block]:
        """The repeated blocks, and the calls between them. A norm, or a layer without weights, joins the one before."""
        profile, repeated = self._profile, self._repeated
        blocks: list[_Block] = []
        previous: ModuleCall | None = None
        batch = frozenset(profile.calls[0].inputs if profile.calls else ())
        for call in calls:
            if previous is not None and call.number < previous.next_call:
                continue
            layer, inner = self._module.get_submodule(call.name), profile.calls[call.number : call.next_call]
            layers = [self._module.get_submodule(one.name) for one in inner] if inner[1:] else list(layer.modules())
            has_blocks = any(one.name in repeated for one in inner) or any(map(_is_stack, layers))
            if len(inner) > 1 and not are_links and (outer is not None or (has_blocks and call.name not in repeated)):
                continue
            saved = [save.storage for save in profile.saves[call.first_save : call.next_save] if save.storage]
            block = _Block(
                (call.name,),
                frozenset(call.inputs) - batch,
                frozenset([*saved, *call.outputs]) - frozenset(call.inputs),
                _bytes(frozenset(call.outputs)),
                self._work_of(call),
                sum(isinstance(one, _BatchNorm) and is_active(one) for one in layers),
                previous is not None and previous.name not in broken and call.continues,
                tuple(self._blocks(inner[1:], broken, _bytes(frozenset(call.inputs)))),
                outer,
            )
            if block.norms > 1 and self._is_chain(call):
                block = replace(block, links=tuple(self._blocks(inner[1:], broken, are_links=True)))
            is_light = isinstance(layer, _BatchNorm) or next(layer.parameters(), None) is None
            if block.follows and is_light and blocks[-1].names[0] not in repeated:
                blocks[-1] = blocks[-1].then(block)
            else:
                blocks.append(block)
            previous = call
        return blocks

    def _is_chain(self, call: ModuleCall) -> bool:
        children, number = [], call.number + 1
        while number < call.next_call:
            children.append(self._profile.calls[number])
            number = max(children[-1].next_call, number + 1)
        ends_meet = children and children[0].inputs == call.inputs and children[-1].outputs == call.outputs
        return bool(ends_meet) and all(child.continues for child in children[1:])

    def _work_of(self, call: ModuleCall) -> float:
        following = self._profile.calls[call.next_call : call.next_call + 1]
        return max((following[0].work if following else self._work) - call.work, 0)


def extra_passes(norms: int) -> float:
    """The forward passes' worth of time that slices add to a block with so many calls of batch norm."""
    return 1.4 + 2.1 * norms if norms else 1


def _unlinked(blocks: Sequence[_Block], broken: Container[str]) -> tuple[_Block, ...]:
    """Each chain gives way to its links. They need fewer passes, but the tensors between them are kept."""
    found: list[_Block] = []
    for block in blocks:
        first, *others = _unlinked(block.links, broken) or (block,)
        found += replace(first, follows=block.follows and found[-1].names[-1] not in broken), *others
    return tuple(found)


def _is_stack(layer: nn.Module) -> bool:
    return type(layer).forward is nn.Sequential.forward


def _largest(storages: frozenset[Storage]) -> int:
    return max((storage.size for storage in storages), default=0)


def _bytes(storages: frozenset[Storage]) -> int:
    return sum(storage.size for storage in storages)
