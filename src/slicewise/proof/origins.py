"""Which tensors each call of torch's is given. Python can choose between two heads, and run the same operations.

A tensor that is older than the trace is known by its identity, a part of the batch by that of the whole, and a result
by the call that gave it. Whole calls are compared, since torch makes them of other operations for other shapes.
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
    """A call has added the entries from `start` on. If it has only reshaped or copied a tensor, the origin stays."""
    run, marks = trace.run, trace.marks
    with torch._C.DisableTorchFunction():
        inputs, outputs = tensors_among(arguments), tensors_among((result,))
        if is_transformed():  # the marks are on what `vmap` and its like have wrapped
            inputs, outputs = (list(map(torch.func.debug_unwrap, tensors)) for tensors in (inputs, outputs))
        if not ONLY_VIEWS.issuperset([entry.name for entry in run.signature[start:]]):
            _note(trace, run.places[-1], inputs, outputs)
        elif len(outputs) == len(inputs) or (inputs and len(outputs) == 1):  # as in `broadcast_tensors` or `view_as`
            for output, source in zip(outputs, inputs, strict=False):
                marks.set_origin(output, marks.origin(source))


def note_use(trace: Trace, place: Place, arguments: Any, results: Any = None, *others: Hashable) -> None:
    """Code that is not followed is given some arguments and perhaps `others`, and has these results."""
    if trace.strict and not trace.trusted:
        with torch._C.DisableTorchFunction():
            _note(trace, place, tensors_among((arguments,)), tensors_among((results,)), *others)


def _note(trace: Trace, place: Place, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *others: Hashable) -> None:
    uses, marks = trace.run.uses, trace.marks
    gradients = [tensor.requires_grad for tensor in inputs] if torch.is_grad_enabled() else ()
    uses.append((place, (*map(marks.origin, inputs), *gradients, *others)))
    for position, output in enumerate(outputs):
        if not inputs or output is not inputs[0]:  # it was edited in place
            marks.set_origin(output, (len(uses), position))
