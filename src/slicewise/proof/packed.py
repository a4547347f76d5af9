"""Declared rules for packed sequences: packing, torch's recurrent layers on them, and padding them again.

Packing sorts the samples by length, which no rule for one operation could follow. But each row of the packed data is
one step of one sample, and padding gives the samples their places back. So the data is split, in an order of its own.
Whatever these rules do not recognise is traced as it is, and comes out mixed.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from slicewise.batch import tree
from slicewise.batch.splitters import packed_lengths
from slicewise.proof.declared import following
from slicewise.proof.origins import note_use
from slicewise.proof.places import Place, caller
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.trace import Trace
from slicewise.state.patch import never_compiled

_INDICES = Mixed("the step uses the order of the samples in a packed sequence")


class _Packing(NamedTuple):
    """How some samples were packed: the tensors beside the data, the data's role, and the steps they were padded to."""

    indices: tuple[Tensor | None, ...]
    rows: Split
    steps: int | None


_packings = WeakKeyDictionary[Trace, list[_Packing]]()


@contextmanager
def packing_followed() -> Iterator[None]:
    """A block in which traces have these rules."""
    with ExitStack() as stack:
        stack.enter_context(_diverted(pack_padded_sequence, _pack))
        stack.enter_context(_diverted(pad_packed_sequence, _pad))
        for kind in (nn.RNN, nn.GRU, nn.LSTM):
            stack.enter_context(_diverted(kind.forward, _recur))
        yield


def declare(trace: Trace, packed: PackedSequence, steps: int | None = None) -> None:
    """A packed sequence has the samples of the slice."""
    with trace.pausing():
        order: Hashable = packed.sorted_indices is None, tuple(packed_lengths(packed).tolist())
    packing = _Packing(tuple(packed)[1:], Split(0, order, selected=True), steps)
    _packings.setdefault(trace, []).append(packing)
    for tensor in tree.tensors(packing.indices):
        trace.assign(tensor, _INDICES)
    trace.assign(packed.data, packing.rows)


def _pack(
    trace: Trace, original: Any, input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> Any:
    lengths = torch.as_tensor(lengths, dtype=torch.int64, device=None if isinstance(lengths, Tensor) else "cpu")
    if trace.role(input) != Split(0 if batch_first else 1) or trace.role(lengths) != Split(0):
        return original(input, lengths, batch_first, enforce_sorted)
    with trace.pausing():
        packed = original(input, lengths, batch_first, enforce_sorted)
    declare(trace, packed, input.shape[1 if batch_first else 0])
    note_use(trace, _sign(trace, "pack_padded_sequence"), (input, lengths), packed.data)
    return packed


def _recur(trace: Trace, original: Any, layer: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    packing = _packing_of(trace, input)
    if packing is None or any(map(trace.role, tree.tensors(layer.all_weights))):
        return original(layer, input, hx)
    for state in tree.tensors(hx):
        if trace.role(state) != Split(1) and (trace.role(state) is not None or state.stride(1)):
            return original(layer, input, hx)
    place, device = _sign(trace, "packed recurrence"), input.data.device
    draws = layer.training and layer.dropout and layer.num_layers > 1
    if draws and not trace.draws.continues(device):
        trace.object(Mixed("draws after a new seed, so each slice would repeat it", "dropout", place))
    with trace.pausing():
        output, states = original(layer, input, hx)
        if draws:
            trace.draws.note(device, place, output.data.numel(), shared=False)
    trace.assign(output.data, packing.rows)
    for state in tree.tensors(states):
        trace.assign(state, Split(1))
    note_use(trace, place, (input.data, hx, layer.all_weights), (output.data, states))
    return output, states


def _pad(
    trace: Trace,
    original: Any,
    sequence: Any,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> Any:
    if (packing := _packing_of(trace, sequence)) is None:
        return original(sequence, batch_first, padding_value, total_length)
    longest = _longest(trace, sequence, packing.steps) if total_length is None and not trace.lengths_vary else None
    place = _sign(trace, "pad_packed_sequence", padding_value, None if trace.lengths_vary else longest or total_length)
    with trace.pausing():
        if longest is None:
            padded, lengths = original(sequence, batch_first, padding_value, total_length)
        else:  # a probe is told the length of a slice, which its own samples may exceed
            padded, lengths = original(sequence, batch_first, padding_value, max(longest, len(sequence.batch_sizes)))
            padded, lengths = padded.narrow(1 if batch_first else 0, 0, longest), lengths.clamp(max=longest)
    trace.assign(padded, Split(0 if batch_first else 1))
    trace.assign(lengths, Split(0))
    note_use(trace, place, sequence.data, (padded, lengths))
    return padded, lengths


def _longest(trace: Trace, packed: PackedSequence, steps: int | None) -> int:
    """The whole batch's greatest length. The answer to a test is guessed, and so mostly saves a second pass."""
    by = caller(sys._getframe(1))._replace(is_bookkeeping=False)
    if trace.run.extent.steps > 1:  # padding has been dropped
        trace.object(Mixed("has no `total_length`, so it pads to the longest sample", "pad_packed_sequence", by.place))
    with trace.pausing():
        lengths = packed_lengths(packed)
    trace.assign(lengths, Split(0))
    longest = lengths.max()
    if steps is not None and trace.pull(longest == steps, "pad_packed_sequence", by):
        return steps
    return int(trace.pull(longest, "pad_packed_sequence", by))


def _packing_of(trace: Trace, packed: Any) -> _Packing | None:
    for packing in _packings.get(trace, ()) if isinstance(packed, PackedSequence) else ():
        if list(map(id, packing.indices)) == list(map(id, tuple(packed)[1:])):
            return packing if trace.role(packed.data) == packing.rows else None
    return None


def _sign(trace: Trace, name: str, *arguments: Hashable) -> Place:
    place = caller(sys._getframe(1)).place
    trace.sign(name, place, *arguments)
    return place


@contextmanager
def _diverted(function: Any, rule: Callable[..., Any]) -> Iterator[None]:
    """Has a function call a rule. Users import these by name, so the function itself must change."""
    before = function.__code__, function.__kwdefaults__
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__kwdefaults__ = {"_call": partial(_choose, rule, original)}
    function.__code__ = _stub.__code__
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = before


def _stub(*args: Any, _call: Any, **kwargs: Any) -> Any:
    return _call(*args, **kwargs)


def _choose(rule: Callable[..., Any], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    trace = None if torch.compiler.is_compiling() else following()
    return original(*args, **kwargs) if trace is None or trace.trusted else rule(trace, original, *args, **kwargs)


never_compiled(_stub)
