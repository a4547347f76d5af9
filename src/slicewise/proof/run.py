"""What is kept of one traced call."""

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.tree import Path
from slicewise.proof.places import Place
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.sites import Sizes
from slicewise.proof.tape import Key, Node, Tape

Measures = tuple[float, float]
"""What a number may be in proportion to: the samples or the time steps of a part, and all its positions."""


class Differs(Exception):
    """The parts do not give the whole. The message can follow "because"."""


class Again(Exception):
    """The parts must run again, with what this pass has found."""


class Extent(NamedTuple):
    """How much of a batch a call gets.

    Attributes:
        size: Its samples.
        steps: Their positions, where padding is dropped or time is cut.
        window: Which window of time it is. Calls in the same window are slices of one whole.
    """

    size: int
    steps: int = 1
    window: int = 0

    @property
    def measures(self) -> Measures:
        """Those of a slice."""
        return self.size, self.size * self.steps


class Entry(NamedTuple):
    """One operation, as far as it must be the same in all slices: all but the number of rows."""

    name: str
    role: Hashable
    arguments: tuple[Hashable, ...]
    sizes: tuple[float, ...] = ()


Use = tuple[Place, tuple[Hashable, ...]]
"""A call, and the origins of the tensors that it is given."""


class Pull(NamedTuple):
    """A total that went to Python: its node, the value that Python was given, and the operations before it."""

    node: Node
    given: Tensor
    position: int


class Draw(NamedTuple):
    """Random numbers: their generator's kind of device, where and how many were drawn, and if samples share them."""

    generator: str
    place: Place
    numbers: int
    shared: bool


class Each:
    """A leaf of a report that is not joined. The whole has a list of the parts' values."""

    __slots__ = ("get",)

    def __init__(self, value: Any) -> None:
        self.get = lambda: value  # out of the reach of whatever walks a nest


@dataclass(eq=False)
class Run:
    """One traced call.

    Attributes:
        extent: How much of the batch it got.
        signature: Its operations.
        places: Where each of those is.
        uses: Which tensors they are given.
        tape: Its operations on totals.
        numbers: The Python numbers in those.
        pulls: The totals that went to Python.
        draws: Its random numbers.
        sizes: The sizes of the tensors that it made.
        nbytes: The memory of each of those that is split.
        has_numbers: The user's own arithmetic has a Python number, which might be a size.
        compares_samples: Where only totals are wanted: one with a gradient is a sum over comparisons of samples.
        has_columns: Its part of the batch has a list or an array, whose values Python has unseen.
        has_hooks: It registered a hook on a gradient.
        has_written: It wrote shared values to a tensor of the module.
        has_foreign_totals: Python was given another value of a total than this part's own.
        stepped_aside: Some calls of submodules ran untraced.
        report: What it gave, as a nest.
        leaves: The leaves of that, without graphs.
        roles: The role of each leaf that is not shared.
        laws: How each Python value among the leaves grows with the samples, where that has been shown.
    """

    extent: Extent
    signature: list[Entry] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    tape: Tape = field(default_factory=Tape)
    numbers: list[Hashable] = field(default_factory=list)
    pulls: dict[Key, Pull] = field(default_factory=dict)
    draws: list[Draw] = field(default_factory=list)
    sizes: Sizes = field(default_factory=dict)
    nbytes: list[int] = field(default_factory=list)
    has_numbers: bool = False
    compares_samples: bool = False
    has_columns: bool = False
    has_hooks: bool = False
    has_written: bool = False
    has_foreign_totals: bool = False
    stepped_aside: bool = False
    report: Any = None
    leaves: dict[Path, Any] = field(default_factory=dict)
    roles: dict[Path, Split | Node | Mixed] = field(default_factory=dict)
    laws: Mapping[Path, Any] = field(default_factory=dict)

    def node(self, name: Path | Key) -> Node | None:
        """The total at a path of the report, or that of a pull."""
        found = self.pulls[name].node if name in self.pulls else self.roles.get(name)  # type: ignore[arg-type]
        return None if isinstance(found, Split | Mixed) else found

    def compiled_as_before(self) -> AbstractContextManager[Any]:
        """Surrounds code that runs this call again, as a checkpoint does. What was traced has run uncompiled."""
        return nullcontext() if self.stepped_aside else torch.compiler.set_stance("force_eager")

    def without_graph(self) -> None:
        """Let go of the step's graph."""
        for source in self.tape.sources.values():
            source.root = None

    def without_tensors(self) -> "Run":
        """Let go of all that takes memory, and keep the form."""
        self.without_graph()
        for source in self.tape.sources.values():
            source.value = source.factor = torch.empty(0)
        self.report = None
        self.leaves = {
            path: None if isinstance(leaf, Tensor) or path in self.roles else leaf for path, leaf in self.leaves.items()
        }
        return self


def rebuilt(nest: Any, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
    """A nest with other leaves."""
    if path in leaves:
        return leaves[path]
    members = tree.children(nest, objects=True) or {}
    return tree.rebuild(nest, {key: rebuilt(member, leaves, (*path, str(key))) for key, member in members.items()})


def described(path: Path) -> str:
    """What the user calls a leaf of a report."""
    if path[0] == "output":
        return f"the output `{tree.dotted(path[1:])}`" if path[1:] else "the output"
    kinds = {"logs": "the log", "metrics": "the input of", "appended": "the entry of", "state": "the new value of"}
    return f"{kinds[path[0]]} `{path[1].split('#')[0]}`" if path[0] in kinds and path[1:] else f"the {path[0]}"
