"""The user's word on how the losses of slices add up."""

from typing import Any

from torch import Tensor

from slicewise.errors import SlicingError
from slicewise.memory.failures import users_code
from slicewise.proof.call import Reduced
from slicewise.proof.places import Place
from slicewise.proof.trace import Trace
from slicewise.settings import Reduction

_DECLARED = Place("`reduction`", 0)


class Declared:
    """Takes the whole loss for one sum, or for one mean."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction, self.is_sum = reduction, reduction == "sum"

    def weight(self, part: Any, elements: float) -> float:
        """What the loss of a part is a mean over. Ask before the step, which may edit the part."""
        if not callable(self._reduction):
            return elements
        with users_code():
            found = self._reduction(part)
        try:
            if float(found) >= 0:
                return float(found)
        except (TypeError, ValueError, RuntimeError):
            pass
        raise SlicingError(f"`reduction` must return the denominator of a slice's loss, one number, not {found!r}.")

    def assign(self, trace: Trace, loss: Tensor, weight: float) -> None:
        """Make a total of a part's loss. One that has scored nothing may be NaN, and so may its gradient."""
        tape, how = trace.run.tape, Reduced("sum") if self.is_sum else Reduced("mean", weight)
        with trace.pausing():
            node = tape.reduced(how, _DECLARED, loss, differentiable=True)
            tape.find_roots()
        for source in tape.sources.values() if not weight else ():
            source.root = None
        trace.assign(loss, tape.total(node, loss))
