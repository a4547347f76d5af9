"""Which tensors each call of torch's is given. Python can choose between two heads, and run the same operations.

A storage that is older than the trace is known by its identity, and a part of the batch by that of the whole. A new one
is known by the line that made it and by the origins of that call's inputs. Whole calls are compared, since torch makes
them of other operations for other shapes.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from slicewise.proof.places import Place
from slicewise.proof.signatures import ONLY_VIEWS
from slicewise.proof.trace import Trace, tensors_among
from slicewise.state.operations import is_transformed


def note_call(trace: Trace, start: int, arguments: Any, result: Any) -> None:
    """A call has added the entries from `start` on. If it has only viewed or copied a tensor, that keeps its origin."""
    run, marks = trace.run, trace.marks
    with torch._C.DisableTorchFunction():
        inputs, outputs = tensors_among(arguments), tensors_among((result,))
        if is_transformed():  # the marks are on what `vmap` and its like have wrapped
            inputs, outputs = (list(map(torch.func.debug_unwrap, tensors)) for tensors in (inputs, outputs))
        if not ONLY_VIEWS.issuperset([entry.name for entry in run.signature[start:]]):
            marks.originate(outputs, note_use(trace, run.places[-1], inputs))
        elif inputs:
            marks.originate(outputs, marks.origin(inputs[0]))


def note_made(trace: Trace, place: Place, arguments: Any, results: Any, *others: Hashable) -> None:
    """Code that is not followed has made some results."""
    with torch._C.DisableTorchFunction():
        origin = note_use(trace, place, tensors_among((arguments,)), *others)
        trace.marks.originate(tensors_among((results,)), origin)


def note_use(trace: Trace, place: Place, tensors: Sequence[Tensor], *others: Hashable) -> int:
    """Some tensors are used at a place. Returns the origin of what is made of them."""
    use = place, (*map(trace.marks.origin, tensors), *others)
    if trace.strict and not trace.trusted:
        trace.run.uses.append(use)
    return hash(use)
