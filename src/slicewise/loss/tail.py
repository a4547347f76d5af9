"""Reads a loss as a linear mix of terms, each a sum over elements times some factors.

The walk goes down the scalar tail of `loss.grad_fn` to the reductions. It says nothing of what the factors
mean: whether a divisor counts tokens or is a constant is for an audit to find.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

Scalar = float | Tensor
"""A number. On an accelerator it stays a tensor, so that reading a loss needs no host-device sync."""

Key = tuple[str, tuple[int, ...]]

_TRANSPARENT = {"ToCopy", "Clone", "Alias", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Expand"}
_SUMS = {"Sum", "Nansum", "Dot"}
_ELEMENTWISE = {"MseLoss", "SmoothL1Loss", "HuberLoss", "SoftMarginLoss", "BinaryCrossEntropy"}
_ELEMENTWISE |= {"BinaryCrossEntropyWithLogits"}
_BY_ROW = {"MultiMarginLoss", "MultilabelMarginLoss"}
_BY_WEIGHT = {"NllLoss", "NllLoss2D"}
_MEAN, _SUM = 1, 2  # torch's codes for `reduction`
_IN_A_LOOP = " in a loop"
_MOST_TERMS = 100_000
_READ_AT_ONCE = ("cpu", "mps")  # MPS has no float64


@dataclass
class Term:
    """One summand of a loss: a raw sum, times each factor to the power of 1 or -1.

    Attributes:
        name: The operation that reduces it.
        edges: Where backward starts. Starting here also avoids the NaN of dividing by an empty count.
        factors: From the outside in.
        powers: The power of each factor.
        inner: How many of the last factors the reduction divides by itself.
        understood: False if the operation is not a known sum or mean.
        twins: For a term that stands for all the rounds of a loop, the factors of the other rounds.
        declared: Its edge is that of the whole loss, so the division by a count lies somewhere below.
    """

    name: str
    edges: list[GradientEdge]
    factors: list[Scalar]
    powers: tuple[int, ...]
    inner: int = 0
    understood: bool = True
    twins: list[list[Scalar]] = field(default_factory=list)
    declared: bool = False

    @property
    def key(self) -> Key:
        """What terms from the same line of code have in common."""
        return self.name, self.powers

    @property
    def in_loop(self) -> bool:
        """Whether it stands for all the rounds of a loop, with an edge for each."""
        return self.name.endswith(_IN_A_LOOP)

    @property
    def outer(self) -> int:
        """How many factors are applied after the reduction."""
        return len(self.factors) - self.inner

    def gradients(self, coefficient: Scalar) -> Iterator[tuple[GradientEdge, Tensor]]:
        """What to feed into each edge so that the raw sum gets this coefficient."""
        for denominator in self.factors[self.outer :]:
            if not isinstance(denominator, Tensor) and denominator == 0:
                if not self.declared:  # there, even zeros would be divided by the count
                    yield from self._zeros()
                return
            coefficient = coefficient * denominator
        for edge in self.edges:
            like = edge.node._input_metadata[edge.output_nr]
            if isinstance(coefficient, Tensor):
                yield edge, coefficient.to(like.device, like.dtype).expand(like.shape)
            else:
                yield edge, torch.full(like.shape, coefficient, dtype=like.dtype, device=like.device)

    def _zeros(self) -> Iterator[tuple[GradientEdge, Tensor]]:
        """Nothing was scored. The reduction might give NaN, but optimizers tell a gradient of zero from none."""
        for node, output in (below for edge in self.edges for below in edge.node.next_functions):
            if node is not None:
                like = node._input_metadata[output]
                yield GradientEdge(node, output), torch.zeros(like.shape, dtype=like.dtype, device=like.device)


def read(loss: Tensor) -> list[Term]:
    """The terms of a loss, in an order that depends on the code alone."""
    terms: list[Term] = []
    start = torch.autograd.graph.get_gradient_edge(loss)
    stack: list[tuple[Any, int, list[Scalar], tuple[int, ...]]] = [(start.node, start.output_nr, [1.0], (1,))]
    while stack:
        node, output, factors, powers = stack.pop()
        branches = _branches(node) if len(terms) < _MOST_TERMS else None
        if branches is None:
            inner = _denominators(node)
            edges, divisors = [GradientEdge(node, output)], inner or []
            all_powers = powers + (-1,) * len(divisors)
            terms.append(Term(_name(node), edges, factors + divisors, all_powers, len(divisors), inner is not None))
            continue
        for (child, position), sign, factor, power in reversed(branches):
            if child is not None:
                signed = [factors[0] * sign, *factors[1:]]
                stack.append((child, position, signed + [factor] * abs(power), powers + (power,) * abs(power)))
    return terms


def fold(terms: list[Term], loops: Mapping[Key, bool]) -> list[Term]:
    """Make one term of all the rounds of each loop.

    `loops` says whether the rounds share their inner denominators. If not, those stay part of the raw sum.
    """
    folded: dict[Any, Term] = {}
    for position, term in enumerate(terms):
        if term.key not in loops:
            folded[position] = term
            continue
        kept = len(term.factors) if loops[term.key] else term.outer
        if first := folded.get(term.key):
            first.edges += term.edges
            first.twins.append(term.factors[:kept])
        else:
            shortened = {"factors": term.factors[:kept], "powers": term.powers[:kept], "inner": kept - term.outer}
            folded[term.key] = replace(term, name=term.name + _IN_A_LOOP, **shortened)  # type: ignore[arg-type]
    return list(folded.values())


def scalar(value: Any) -> Scalar:
    """A number from a Python number or a one-element tensor."""
    if not isinstance(value, Tensor):
        return float(value)
    with torch._C._DisableTorchDispatch():  # a dispatch mode cannot take a tensor that wraps a Python number
        return float(value.detach()) if value.device.type in _READ_AT_ONCE else value.detach().reshape(()).double()


def to_floats(values: Sequence[Scalar]) -> list[float]:
    """Bring many numbers to the host, with one sync."""
    remote = [value for value in values if isinstance(value, Tensor)]
    fetched = iter(torch.stack([value.to(remote[0].device) for value in remote]).tolist() if remote else ())
    return [next(fetched) if isinstance(value, Tensor) else value for value in values]


def _name(node: Any) -> str:
    """The operation of a node. A custom function keeps its suffix, so that it never passes for torch's own."""
    name = type(node).__name__
    return name.rstrip("0123456789").removesuffix("Backward") if name[-1].isdigit() else name


def _shape(edge: tuple[Any, int]) -> list[int]:
    return list(edge[0]._input_metadata[edge[1]].shape)


def _branches(node: Any) -> list[tuple[tuple[Any, int], float, Scalar, int]] | None:
    """For a linear operation on scalars: each input with its sign, factor and power (0 for no factor)."""
    name, inputs = _name(node), node.next_functions
    live = [edge for edge in inputs if edge[0] is not None]
    if name in _TRANSPARENT or name == "Neg":
        return [(inputs[0], -1 if name == "Neg" else 1, 1.0, 0)]
    if name in ("Add", "Sub", "Rsub"):
        alpha = float(node._saved_alpha)
        signs = {"Add": (1, alpha), "Sub": (1, -alpha), "Rsub": (-alpha, 1)}[name]
        return [(edge, sign, 1.0, 0) for edge, sign in zip(inputs, signs, strict=False)]
    if name in ("Mul", "Div") and len(live) == 1 and getattr(node, "_saved_rounding_mode", None) is None:
        if inputs[0][0] is None and name == "Div":
            return None
        factor = node._saved_self if inputs[0][0] is None else node._saved_other
        if isinstance(factor, complex) or (isinstance(factor, Tensor) and factor.is_complex()):
            return None
        return [(live[0], 1, scalar(factor), 1 if name == "Mul" else -1)]
    if name in ("Sum", "Mean"):
        shape = _shape(inputs[0])
        if not shape:
            return [(inputs[0], 1, 1.0, 0)]
        if len(shape) == 1 and _name(inputs[0][0]) == "Stack":
            return [(edge, 1, float(shape[0]), -1 if name == "Mean" else 0) for edge in inputs[0][0].next_functions]
    return None


def _denominators(node: Any) -> list[Scalar] | None:
    """What a reduction divides its sum by, axis by axis; None for a node that is no known reduction."""
    name = _name(node)
    if name in _SUMS or name == "Mean":
        found: list[Scalar] = []
        while True:  # `x.mean(0).sum()` is one reduction
            below = node.next_functions[0]
            if _name(node) == "Mean":
                sizes = _shape(below)
                dims = getattr(node, "_saved_dim", None) or range(len(sizes))
                signed = [dim - 2**64 if dim >= 2**63 else dim for dim in dims]  # they come back unsigned
                found += [float(sizes[dim]) for dim in signed if sizes]
            if _name(node) == "Dot" or _name(below[0]) not in ("Sum", "Mean"):
                return found
            node = below[0]
    if name not in _ELEMENTWISE | _BY_ROW | _BY_WEIGHT or node._saved_reduction not in (_MEAN, _SUM):
        return None
    if node._saved_reduction == _SUM:
        return []
    if name in _BY_WEIGHT:
        return [scalar(node._saved_total_weight)]
    sizes = _shape(next(edge for edge in node.next_functions if edge[0] is not None))
    return [float(size) for size in (sizes[:-1] if name in _BY_ROW else sizes)]
