"""Checks the input of the kernels that assert on it, before they run.

A part of the batch may have fewer rows than the step's indices expect, and the deviation of one sample is NaN. A CPU
then raises an error that can be caught, but an accelerator fails an assertion that makes the device unusable.

The checks stand in front of just those kernels, so other operations cost nothing. Each is a host-device sync.
"""

import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from slicewise.state.operations import is_plain
from slicewise.state.patch import never_compiled, patched


class _Range(NamedTuple):
    """Values that must lie between two bounds, both included. If they are indices, they index an `axis`."""

    values: Tensor
    low: float
    high: float
    axis: int | None = None


Arguments = dict[str, Any]


def _along_axis(given: Arguments, wraps: bool = False) -> Iterator[_Range]:
    if given["self"].ndim:
        size = given["self"].shape[given["dim"]]
        yield _Range(given["index"], -size if wraps else 0, size - 1, given["dim"] % given["self"].ndim)


def _advanced(given: Arguments) -> Iterator[_Range]:
    axis, shape = 0, given["self"].shape
    for index in given["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and axis < len(shape):
            yield _Range(index, -shape[axis], shape[axis] - 1, axis)
        axis += index.ndim if is_mask else 1


def _flat(given: Arguments) -> Iterator[_Range]:
    yield _Range(given["index"], -given["self"].numel(), given["self"].numel() - 1)


def _bags(given: Arguments) -> Iterator[_Range]:
    yield _Range(given["indices"], 0, len(given["weight"]) - 1, axis=0)
    yield _Range(given["offsets"], 0, len(given["indices"]))


def _classes(given: Arguments) -> Iterator[_Range]:
    target, axis = given["target"], min(1, given["self"].ndim - 1)
    yield _Range(target, 0, given["self"].shape[axis] - 1, axis=1)


def _masked_source(given: Arguments) -> Iterator[_Range]:
    repeats = given["self"].numel() // max(1, given["mask"].numel())
    yield _Range(given["mask"].count_nonzero() * repeats, 0, given["source"].numel())


def _probabilities(*names: str) -> Callable[[Arguments], Iterator[_Range]]:
    return lambda given: (_Range(given[name], 0, 1) for name in names)


def _finite_weights(given: Arguments) -> Iterator[_Range]:
    yield _Range(given["self"], 0, torch.finfo(given["self"].dtype).max)


def _condition(given: Arguments) -> Iterator[_Range]:
    yield _Range(given["self"] != 0, 1, 1)


_SCATTERS = [f"scatter{suffix}.{kind}" for suffix in ("", "_") for kind in ("src", "value", "reduce", "value_reduce")]
_RULES: dict[str, Callable[[Arguments], Iterator[_Range]]] = {
    **dict.fromkeys(("gather", "index_select", *_SCATTERS, "scatter_add", "scatter_add_"), _along_axis),
    **dict.fromkeys(("scatter_reduce.two", "scatter_reduce_.two", "index_reduce", "index_reduce_"), _along_axis),
    **dict.fromkeys(("index_add", "index_add_", "index_copy", "index_copy_"), _along_axis),
    **dict.fromkeys(("index_fill_.int_Scalar", "index_fill_.int_Tensor"), partial(_along_axis, wraps=True)),
    **dict.fromkeys(("index.Tensor", "_index_put_impl_"), _advanced),
    **dict.fromkeys(("take", "put_"), _flat),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _bags),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"), _classes),
    "masked_scatter_": _masked_source,
    "binary_cross_entropy": _probabilities("self", "target"),
    "bernoulli_.Tensor": _probabilities("p"),
    **dict.fromkeys(("multinomial", "poisson"), _finite_weights),
    **dict.fromkeys(("_assert_async", "_assert_async.msg"), _condition),
}
"""By operator. Others end in these: `embedding` in `index_select`, `put` in `put_`, `one_hot` in `scatter_`."""


@dataclass(frozen=True)
class Trust:
    """Which indices a real slice may use unchecked, since the whole batch would have had the same bounds.

    Attributes:
        rows: The samples in the slice.
        fixed: The sizes that the module's weights and buffers have, such as a number of classes.
    """

    rows: int
    fixed: Container[int]

    def covers(self, source: Tensor, found: _Range) -> bool:
        """Whether a bound is the module's, and not one that the cut has lowered."""
        if found.axis is None:
            return False
        size = int(found.high) + 1
        may_be_rows = size == self.rows if found.axis else size % self.rows == 0
        return isinstance(source, nn.Parameter) or (size in self.fixed and not may_be_rows)


class _State(threading.local):
    """Whether this thread's operations are checked, and which are spared."""

    checking = False
    trust: Trust | None = None


_state = _State()
_libraries: list[torch.library.Library] = []


@contextmanager
def inputs_checked(device: torch.device, trust: Trust | None = None) -> Iterator[None]:
    """A block in which such input raises an ordinary error. Inside a block that trusts nothing, nothing is trusted."""
    if device.type == "cpu" or (_state.checking and _state.trust is None):
        yield
        return
    if not _libraries:
        _libraries.append(_register())
    with patched(_state, "checking", True), patched(_state, "trust", trust):
        yield


def stop_checking() -> None:
    """Take the checks out of torch's dispatcher. While they are there and idle, each costs a trip to Python."""
    if _libraries and not _state.checking:
        _libraries.pop()._destroy()


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)
    for name, rule in _RULES.items():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        names = [argument.name for argument in operator._schema.arguments]
        library.impl(name, partial(_kernel, operator, names, rule, below), "BackendSelect", with_keyset=True)
    return library


@never_compiled
def _kernel(operator: Any, names: list[str], rule: Any, below: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if _state.checking and _runs_now(args[0]):
        given = dict(zip(names, args, strict=False), **kwargs)
        with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for found in rule(given):
                if not (_state.trust and _state.trust.covers(args[0], found)):
                    _check(operator, found, given.get("ignore_index"))
    return operator.redispatch(keys & below, *args, **kwargs)


def _runs_now(tensor: Tensor) -> bool:
    """Whether an operation on this tensor is about to run on an accelerator, and is not being traced or captured."""
    if not is_plain(tensor) or tensor.layout is not torch.strided or tensor.is_cpu or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _check(operator: Any, found: _Range, ignored: int | None) -> None:
    values = found.values
    if not values.numel():
        return
    # An expanded index is as large as the result, and `aminmax` would make it so.
    values = values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]
    low, high = torch.stack(torch.aminmax(values if ignored is None else values * (values != ignored))).tolist()
    if not found.low <= low <= high <= found.high:  # NaN fails too
        kind = ValueError if values.is_floating_point() else IndexError
        raise kind(f"{operator} got values from {low} to {high}, where it takes {found.low} to {found.high}.")
