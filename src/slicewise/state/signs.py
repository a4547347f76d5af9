"""Signs that a call mixes its samples, for cases in which the values of a few samples do not show it.

A trial reads them off the operations. Each is a size that grows from the parts to the whole, or fails to.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef

from slicewise.state.operations import Operation, is_plain
from slicewise.state.statistics import Statistics

COUNTS = "keeps a running sum across samples, as a limit on the capacity of experts does"
ORDERS = "ranks or shuffles its samples"
SHARES_A_DRAW = "makes one random draw for all its samples"
RESEEDS = "seeds a random generator, so that each slice would get the same draws"

_SCANS = frozenset({"cumsum", "cumsum_"})
_AXIS_AT = {"sort": 1, "topk": 2, "kthvalue": 2}  # among the arguments
_PICKS = frozenset({"index", "index_select", "gather"})


@dataclass
class Signs:
    """What one call did.

    Attributes:
        scan: The length of its longest running sum over a table.
        orderings: The lengths of the axes that it shuffled, rolled or flipped, or picked activations from by rank.
        rankings: The lengths of the axes along which it sorted activations, perhaps only to log some.
        statistics: The extents of the statistics that it applied to tensors.
        draws: How often it drew each shape from torch's own generator as it found it, dropout aside.
        seeded: The same for the draws from any other state.
        seeds: Hashes of those other states.
    """

    scan: int = 0
    orderings: set[int] = field(default_factory=set)
    rankings: set[int] = field(default_factory=set)
    statistics: frozenset[int] = frozenset()
    draws: Counter[torch.Size] = field(default_factory=Counter)
    seeded: Counter[torch.Size] = field(default_factory=Counter)
    seeds: set[int] = field(default_factory=set)

    def counts(self, parts: Sequence["Signs"]) -> bool:
        """Whether each sample depends on those before it. Values show that only once an expert is full."""
        return self.scan > max(part.scan for part in parts)

    def orders(self, parts: Sequence["Signs"]) -> bool:
        """Whether samples are shuffled, or picked by rank. Dropping the worst tenth of five samples drops none."""
        return bool(self.orderings.difference(*(part.orderings for part in parts)))

    def ranks(self, parts: Sequence["Signs"]) -> bool:
        """Whether samples are sorted. That mixes them only if the sorted values are used."""
        return bool(self.rankings.difference(*(part.rankings for part in parts)))

    def shares_a_draw(self, parts: Sequence["Signs"]) -> bool:
        """Whether all samples get the same noise or mask. Single numbers are left out: LayerDrop draws them always."""
        return any(size.numel() > 1 and all(p.draws[size] == n for p in parts) for size, n in self.draws.items())

    def reseeds(self, parts: Sequence["Signs"]) -> bool:
        """Whether parts that ran one after the other drew for their samples from the same state."""
        return len(parts) > 1 and bool(parts[0].seeds & parts[1].seeds) and self.seeded != parts[0].seeded

    def batch_statistics(self, parts: Sequence["Signs"]) -> frozenset[int]:
        """The extents of the first part's statistics that are over all samples, and not over one or over weights."""
        grows = self.statistics.difference(*(part.statistics for part in parts))
        return parts[0].statistics - self.statistics if grows else frozenset()


class SignReader:
    """Is shown the operations of a trial."""

    def __init__(self) -> None:
        self.statistics = Statistics()
        self._signs = Signs()
        self._start: int | None = None
        self._seeded: dict[int | None, bool] = {}  # for each generator that the call has drawn from
        self._ranks: list[tuple[WeakIdRef, int]] = []  # the indices that sorting gave, and the length of their axis
        self._last_draw: WeakIdRef | None = None

    def begin(self) -> None:
        """A call begins."""
        self.statistics.take()
        self._signs, self._seeded, self._ranks = Signs(), {}, []
        self._start = _state_of(torch.default_generator)

    def take(self) -> Signs:
        """The call has ended."""
        signs, self._signs = self._signs, Signs()
        signs.statistics = self.statistics.take()
        return signs

    def note(self, operation: Operation, args: Any, kwargs: Any, result: Any) -> None:
        """An operation has run, which draws nothing."""
        self.statistics.after(operation, args, result)
        name = operation.name
        if name in _SCANS and _has_axes(table := args[0]) and table.numel() > table.shape[args[1]]:
            # One over a single column is no table: it gives the offsets of packed sequences.
            self._signs.scan = max(self._signs.scan, table.shape[args[1]])
        elif name in _AXIS_AT and _has_axes(args[0]) and args[0].is_floating_point():
            axis = args[_AXIS_AT[name]] if len(args) > _AXIS_AT[name] else kwargs.get("dim", -1)
            self._note_ranking(args[0], args[0].shape[axis], result[1])
        elif name in _PICKS and self._ranks and args[0].requires_grad and torch.is_grad_enabled():
            self._note_pick(args[1] if name == "index" else [args[2]])
        elif name in ("roll", "flip") and _has_axes(args[0]) and args[0].is_floating_point():
            axes = args[1] if name == "flip" else args[2] if len(args) > 2 else ()
            self._signs.orderings.update(args[0].shape[axis] for axis in axes)

    def _note_ranking(self, ranked: Tensor, length: int, indices: Tensor) -> None:
        self._ranks.append((WeakIdRef(indices), length))
        if self._last_draw is not None and self._last_draw() is ranked:
            self._signs.orderings.add(length)
        elif ranked.requires_grad and torch.is_grad_enabled():
            self._signs.rankings.add(length)

    def _note_pick(self, indices: Sequence[Tensor | None]) -> None:
        with torch._C.DisableTorchFunction():
            used = [index if index._base is None else index._base for index in indices if index is not None]
        self._signs.orderings.update(length for ref, length in self._ranks if any(ref() is index for index in used))

    def before_draw(self, kwargs: Any) -> None:
        """An operation is about to draw. `torch.manual_seed` seeds every device, so the host's generator tells."""
        if (key := _generator_key(kwargs)) not in self._seeded:
            state = _state_of(kwargs.get("generator") or torch.default_generator)
            self._seeded[key] = state != self._start
            if self._seeded[key]:
                self._signs.seeds.add(state)

    def after_draw(self, operation: Operation, kwargs: Any, result: Any) -> None:
        """It has drawn."""
        if type(result) is not Tensor or "dropout" in operation.name or operation.name == "bernoulli_":
            return
        self._last_draw = WeakIdRef(result)
        (self._signs.seeded if self._seeded[_generator_key(kwargs)] else self._signs.draws)[result.shape] += 1
        if operation.name == "randperm":
            self._signs.orderings.add(len(result))


def _generator_key(kwargs: Any) -> int | None:
    generator = kwargs.get("generator")
    return None if generator is None else int(generator._cdata)


def _has_axes(value: Any) -> bool:
    return is_plain(value) and value.ndim > 0 and not value.is_nested


def _state_of(generator: torch.Generator) -> int:
    with torch._C._DisableTorchDispatch():
        return hash(generator.get_state().numpy().tobytes())
