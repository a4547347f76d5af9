"""Whether a submodule can run slice by slice, judged by calls on some rows and on parts of them."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from slicewise.batch import tree
from slicewise.batch.join import Joiner, growing_axes
from slicewise.batch.tree import Path
from slicewise.layers.recompute.opaque import differ_inside
from slicewise.loss.compare import (
    AMPLIFICATION,
    CUSTOM_TOLERANCE,
    adds_up,
    close,
    each_nearly_adds_up,
    is_proportional,
)
from slicewise.state.signs import COUNTS, ORDERS, SHARES_A_DRAW, Signs

GRADIENT_SLACK = 5  # how much further gradients may differ than values
REDUCES = "reduces or compares across samples"
HIDES = "returns a function or an object whose contents cannot be joined"
SETS_UP = "registers hooks on its submodules"
HOOKS = "registers a hook, which would see the gradient of one slice"
_SIGNS = ((Signs.counts, COUNTS), (Signs.orders, ORDERS), (Signs.ranks, ORDERS), (Signs.shares_a_draw, SHARES_A_DRAW))


def fails_on_part(error: Exception) -> str:
    """The objection to a submodule that raises an error on some of its rows."""
    return f"fails on a part of its input ({type(error).__name__})"


@dataclass
class Verdict:
    """Whether a submodule can run slice by slice.

    Attributes:
        objection: Why it cannot, as the rest of a sentence about it.
        axes: The row axis of each of its outputs.
        stateful: It changes its state, in the same way for any slice.
        leaks: It leaves tensors outside the module, so the check itself has left a trace.
        cleared: The autograd functions, hooks and sets of operations of its slices that have been checked.
        graphs: The same for graphs that differ only in their views, or in how often a loop ran.
        arithmetic: The sets of operations that it may choose between, since they gave the same results.
        row_bytes: The memory that a call takes for each row, if that was asked for.
        checked: False if there was no memory for the check of two rows.
        repeats: A replay has been seen to give the values of its first run.
    """

    objection: str | None = None
    axes: dict[Path, int | None] = field(default_factory=dict)
    stateful: bool = False
    leaks: bool = False
    cleared: set[Hashable] = field(default_factory=set)
    graphs: set[Hashable] = field(default_factory=set)
    arithmetic: set[frozenset[str]] = field(default_factory=set)
    row_bytes: float | None = None
    checked: bool = True
    repeats: bool = False

    @property
    def lasting(self) -> bool:
        """Whether there is an objection that another check would not lift. Most hooks are set up only once."""
        return self.objection not in (None, SETS_UP)


def shared_outputs(output: Any, axes: dict[Path, int | None]) -> dict[Path, Any]:
    """The leaves of an output that have no row axis. They are taken from the first slice."""
    leaves = tree.leaves(output, objects=True)
    return {path: leaf for path, leaf in leaves if all(axes.get(path[:n]) is None for n in range(len(path) + 1))}


@dataclass
class Measured:
    """What a call on some rows gave."""

    output: Any
    state: dict[str, Any]
    differentiable: set[Path]
    gradient: Tensor
    passed_on: float  # the squared norm of the gradient of its rows, if it has custom functions
    signs: Signs


def compare(whole: Measured, parts: list[Measured], counts: list[int], bound: float) -> Verdict:
    """The verdict on a call and on calls with its parts, which have `counts` rows."""
    # What does not depend on the rows comes out the same to the bit. A mean or a moving average only comes close.
    for part in parts:
        if not close(whole.state, part.state, 0):
            return Verdict(f"updates `{next(iter(whole.state or part.state))}` from its input")
    outputs = [part.output for part in parts]
    axes = growing_axes(whole.output, outputs)
    # A loss has no row axis, and can be the same for a few rows by chance: NaN, zero, or that of an untrained head.
    shared = shared_outputs(whole.output, axes)
    floats = [
        leaf for leaf in shared.values() if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel()
    ]
    if (
        whole.differentiable & shared.keys()
        or any(not t.any() or t.isnan().any() for t in floats)
        or not all(close(shared, shared_outputs(output, axes), 0) for output in outputs)
    ):
        return Verdict(REDUCES)
    joined = Joiner(counts, axes).join(outputs)
    if not close(whole.output, joined, bound):
        return Verdict("mixes samples")
    for shows, objection in _SIGNS:
        if shows(whole.signs, [part.signs for part in parts]):
            return Verdict(objection)
    if differ_inside(whole.output, joined):
        return Verdict(HIDES)
    gradients = [part.gradient for part in parts]
    finite = all(gradient.isfinite().all() for gradient in (whole.gradient, *gradients))
    if finite and not adds_up(whole.gradient, gradients, GRADIENT_SLACK * bound):
        return Verdict("mixes the gradients of samples")
    if finite and not each_nearly_adds_up(whole.gradient, gradients, bound):
        return Verdict("gives a parameter a gradient that depends on the number of samples")
    if not _is_sum(whole.passed_on, [part.passed_on for part in parts]):
        return Verdict("mixes the gradients of samples")
    return Verdict(None, axes, stateful=bool(whole.state))


def is_linear(plain: Measured, amplified: Measured) -> bool:
    """Whether all gradients grew as the seeds of backward did."""
    for_rows = _is_sum(plain.passed_on, [amplified.passed_on / AMPLIFICATION**2])
    return for_rows and is_proportional(plain.gradient, amplified.gradient)


def _is_sum(whole: float, parts: Sequence[float]) -> bool:
    """An overflow proves nothing."""
    return not math.isfinite(whole + sum(parts)) or math.isclose(whole, sum(parts), rel_tol=2 * CUSTOM_TOLERANCE)
