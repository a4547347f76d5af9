"""Gives the results of one of torch's functions the roles that they had in a like call, without following it.

Following costs several times what a small operation does. But those roles depend only on the arguments: on the roles,
layouts and types of the tensors, and on the other values. So these are all that each call needs to be looked at for.
"""

import sys
from collections.abc import Callable, Iterable
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor, nn

from slicewise.proof.memo import Verdict
from slicewise.proof.places import caller
from slicewise.proof.roles import Marks, Split
from slicewise.proof.trace import Trace, tensors_among
from slicewise.state.operations import is_transformed

_MOST_MEMBERS = 64
_ATOMS = {int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}

readers: set[Any] = set()
"""The functions that only read a tensor's attributes, or give no tensor. They get no verdicts."""


def through_memo(trace: Trace, func: Any, args: Any, kwargs: Any, follow: Callable[..., Any]) -> Any:
    """The result of a call. If its like has no verdict, `follow` makes it under the trace."""
    verdicts, depth = trace.verdicts, torch._C._len_torch_dispatch_stack()
    is_on_top = depth and torch._C._get_dispatch_stack_at(depth - 1) is trace  # a mode above it may do anything
    if verdicts is None or trace.trusted or not is_on_top or is_transformed():
        return follow(trace, func, args, kwargs)
    parts = [func, caller(sys._getframe(2)), torch.is_grad_enabled(), trace.has_selections, *kwargs]
    storages: list[Any] = []
    if not _describe((*args, *kwargs.values()) if kwargs else args, trace.marks, parts, storages):
        return follow(trace, func, args, kwargs)

    run, verdict = trace.run, verdicts.get(key := tuple(parts))
    if verdict is not None and (verdict.draw is None or trace.draws.continues(args[0].device)):
        is_alone = depth == 1 and trace.outer is None  # or else a meter, say, must see the operations
        with torch._C._DisableTorchDispatch() if is_alone else trace.pausing():
            result = func(*args, **kwargs)
        _apply(verdict, trace, result, storages)
        if verdict.draw is not None:
            trace.draws.note(args[0].device, *verdict.draw[1:])
        return result

    before, start, drawn = trace.events + trace.one_offs, len(run.signature), len(run.draws)
    had_numbers, run.has_numbers = run.has_numbers, False
    try:
        result = follow(trace, func, args, kwargs)
    finally:
        has_numbers, run.has_numbers = run.has_numbers, run.has_numbers or had_numbers
    outputs, draws = tensors_among((result,)), run.draws[drawn:]
    is_repeatable = before == trace.events + trace.one_offs and _is_torchs(func)
    if draws and (len(draws) > 1 or not args or type(args[0]) is not Tensor):  # that tells the generator's device
        is_repeatable = False
    if type(func) is MethodWrapperType or (is_repeatable and not outputs):
        readers.add(func)
    elif is_repeatable and _describe(outputs, trace.marks, [], []):
        roles: list[Any] = list(map(trace.marks.role, outputs))
        verdicts[key] = Verdict(roles, run.signature[start:], run.places[start:], next(iter(draws), None), has_numbers)
    return result


def _describe(values: Iterable[Any], marks: Marks, parts: list[Any], storages: list[Any]) -> bool:
    """Add to `parts` all that a verdict on some values depends on. Returns whether they can have one."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is nn.Parameter:
            try:
                storages.append(storage := value.untyped_storage())
                layout = value.shape, value.stride(), value.storage_offset()
            except (RuntimeError, NotImplementedError):  # it is sparse or nested
                return False
            role, is_own = marks.look_up(value, storage, layout)
            if role is not None and (type(role) is not Split or role.selected):
                return False
            parts += role, is_own, layout, value.dtype
        elif kind in _ATOMS:
            parts += kind, value
        elif kind is slice or (kind in (tuple, list, torch.Size) and len(value) <= _MOST_MEMBERS):
            members = (value.start, value.stop, value.step) if kind is slice else value
            parts += kind, len(members)
            if not _describe(members, marks, parts, storages):
                return False
        else:
            return False
    return True


def _apply(verdict: Verdict, trace: Trace, result: Any, storages: list[Any]) -> None:
    """`storages` are those of the arguments."""
    run, trace.has_recalled = trace.run, True
    run.signature += verdict.signature
    run.places += verdict.places
    run.has_numbers |= verdict.has_numbers
    for out, role in zip((result,) if type(result) is Tensor else tensors_among((result,)), verdict.roles, strict=True):
        if (storage := out.untyped_storage()) in storages:
            trace.assign_view(out, role)
        else:
            trace.assign(out, role)
            storages.append(storage)


def _is_torchs(func: Any) -> bool:
    """A function or an operator of a library's may depend on more than its arguments."""
    module = getattr(func, "__module__", None) or getattr(getattr(func, "__objclass__", None), "__module__", "")
    return f"{module}.".startswith("torch.") and not module.startswith("torch._ops")
