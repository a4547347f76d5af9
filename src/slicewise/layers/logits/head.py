"""Finds a model's output layers, and makes them return deferred logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from slicewise.errors import Notices, SlicingError
from slicewise.layers.logits.chunks import Workspaces
from slicewise.layers.logits.cross_entropy import product_dtype
from slicewise.layers.logits.deferred import defer, projections_of
from slicewise.layers.logits.expression import Projection
from slicewise.proof.declared import row_by_row
from slicewise.state.methods import replaced
from slicewise.state.operations import is_transformed
from slicewise.state.patch import attribute_watched, patched
from slicewise.state.shards import is_fleeting

_WIDE, _FEWEST = 1000, 128  # classes
_WIDENING = 4  # with fewer than `_WIDE` classes, a head must have this many for each of its inputs


class DeferredHeads:
    """The output layers of `module`: those with these dotted names, or else all the wide ones.

    Attributes:
        layers: Each `nn.Linear` whose output is deferred, by name. A named wrapper, such as a LoRA, gives several.
    """

    def __init__(self, module: nn.Module, names: Sequence[str] | None, notices: Notices) -> None:
        self.layers = _find(module, names)
        self._notices = notices
        self._workspaces = Workspaces()
        self._workspace: int | None = None
        self._installed = False
        self._projections: WeakSet[Projection] = WeakSet()
        self._compiled_whole: str | None = None

    @contextmanager
    def installed(self, room: float | None = None) -> Iterator[None]:
        """Make the heads return deferred logits for the duration of the block.

        `room` is the bytes left for activations, of which the chunks take a share. A nested block may give another.

        Logits that are still deferred when the block ends, or when an optimizer steps inside it, get a copy of the
        weight, so that they keep their values. Drop those that are not needed before then.
        """
        with ExitStack() as stack:
            if room is not None:
                stack.enter_context(patched(self, "_workspace", self._workspaces.within(room)))
            if self._installed:
                yield
                return
            stack.enter_context(patched(self, "_installed", True))
            stack.enter_context(register_optimizer_step_pre_hook(self._preserve))
            stack.enter_context(attribute_watched(nn.Parameter, "data", self._before_data))
            for name, layer in self.layers.items():
                stack.enter_context(replaced(layer, "forward", self._deferring_forward(name)))
            yield
        self._preserve()
        if self._compiled_whole is not None:
            self._report(self._compiled_whole, "torch.compile(fullgraph=True)")

    def _deferring_forward(self, name: str) -> Callable[..., Any]:
        def forward(own_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() and _needs_one_graph():
                self._compiled_whole = name  # reported later, since a message would break the graph too
                return own_forward(*args, **kwargs)
            return self._deferring(name, own_forward, *args, **kwargs)

        return forward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _deferring(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The layer's own forward still runs, so subclasses, parametrizations and other people's patches all apply.
        with _ReplaceLinear(partial(self._linear, name)):
            return forward(*args, **kwargs)

    def _linear(self, name: str, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not _can_defer(input, weight, bias) or len(weight) != self.layers[name].out_features:
            return F.linear(input, weight, bias)
        axes = [*range(input.ndim - 1), None]
        with row_by_row("linear", (input, axes), (weight, [None, None])) as declared:
            logits = defer(input, weight, bias, partial(self._report, name), self._workspace)
            declared.result(logits, axes)
        self._projections.update(projections_of(logits))
        return logits

    def _before_data(self, parameter: Tensor, data: Tensor, _: object) -> Tensor:
        """An edit through `.data` moves no version counter."""
        for projection in self._projections:
            if projection.weight.tensor is parameter:
                projection.preserve()
        return data

    def _preserve(self, *_: object) -> None:
        for projection in self._projections:
            projection.preserve()

    def _report(self, name: str, operation: str) -> None:
        self._notices.info(
            f"`{operation}` needs the real output of `{name}`, so it was computed. Results are the same, but that "
            "memory is not saved. Pointwise operations, losses and reductions over the classes do without it. If this "
            "layer is not an output layer, name the right ones: `ChunkedCrossEntropy(head=...)`.",
            key=f"real logits of {name}",
        )


def wide_heads(module: nn.Module) -> list[nn.Linear]:
    """The module's output layers with so many classes that deferring their logits may save memory."""
    heads = _outputs(_linears(module)).values()
    return [head for head in heads if head.out_features >= min(_WIDE, max(_FEWEST, _WIDENING * head.in_features))]


def has_wide_head(module: nn.Module) -> bool:
    """Whether there is one."""
    return bool(wide_heads(module))


class _ReplaceLinear(TorchFunctionMode):
    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self.linear = linear

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return (self.linear if func is F.linear else func)(*args, **(kwargs or {}))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _needs_one_graph() -> bool:
    """Whether the compilation under way forbids graph breaks. It runs while tracing, and has no public equivalent."""
    from torch._dynamo.symbolic_convert import tls

    return bool(getattr(getattr(tls, "current_tx", None), "one_graph", False))


def _can_defer(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether this is a well-formed product of plain tensors: not quantized, sharded, nested or under `torch.func`."""
    operands = [t for t in (hidden, weight, bias) if t is not None]
    return (
        all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided and not t.is_nested for t in operands)
        and all(t.is_floating_point() and t.device == weight.device and not t.is_meta for t in operands)
        and len({product_dtype(t) for t in operands}) == 1
        and not is_fleeting(weight)
        and weight.ndim == 2
        and len(weight) > 1
        and hidden.shape[-1:] == weight.shape[1:]
        and hidden.numel() > 0
        and (bias is None or bias.shape == weight.shape[:1])
        and not is_transformed()
    )


def _find(module: nn.Module, names: Sequence[str] | None) -> dict[str, nn.Linear]:
    linears = _linears(module)
    if not linears:
        raise SlicingError(
            f"{type(module).__name__} has no `nn.Linear` to serve as the head. If it computes its logits another "
            "way, call `slicewise.functional.linear_cross_entropy` in the step instead."
        )
    widest = max(reversed(linears), key=lambda name: linears[name].out_features)  # the last among equals
    if not names:
        outputs = _outputs(linears) or {widest: linears[widest]}
        most = max(layer.out_features for layer in outputs.values())
        return {name: layer for name, layer in outputs.items() if 2 * layer.out_features >= most}

    cure = f"Give the dotted name of the output layer; the widest `nn.Linear` is `{widest}`."
    heads: dict[str, nn.Linear] = {}
    for name in names:
        try:
            layer = module.get_submodule(name)
        except AttributeError:
            raise SlicingError(
                f"{type(module).__name__} has no submodule `{name}` to serve as the head. {cure}"
            ) from None
        inside = {name: layer} if isinstance(layer, nn.Linear) else _linears(layer, name)
        if not inside:
            raise SlicingError(
                f"The head must be or hold an `nn.Linear`, but `{name}` is a {type(layer).__name__}. {cure}"
            )
        classes = max(linear.out_features for linear in inside.values())
        for path, linear in inside.items():
            if linear.out_features == classes and linear not in heads.values():
                heads[path] = linear
    return heads


def _linears(module: nn.Module, prefix: str = "") -> dict[str, nn.Linear]:
    return {name: layer for name, layer in module.named_modules(prefix=prefix) if isinstance(layer, nn.Linear)}


def _outputs(linears: dict[str, nn.Linear]) -> dict[str, nn.Linear]:
    """The layers that widen, and whose output no layer takes: whole, as a gate's halves or as attention's thirds."""
    taken = {parts * layer.in_features for layer in linears.values() for parts in (1, 2, 3)}
    return {
        name: layer
        for name, layer in linears.items()
        if layer.out_features > layer.in_features and layer.out_features not in taken
    }
