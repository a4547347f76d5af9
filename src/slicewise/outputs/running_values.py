"""Sees whether a step computes with the running value of a metric, or only logs it.

In a slice, that value covers the slices so far. A log can be put right afterwards, and a gradient cannot.
"""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from slicewise.torch_names import tree_leaves

_COPIES = frozenset({"detach", "clone", "reshape", "float", "cpu", "to"})
_LOOKS = frozenset({"__get__", "numel", "dim", "size", "is_floating_point"})


class RunningValues(TorchFunctionMode):
    """Follows some tensors through one call of the step.

    Attributes:
        used: The metrics whose values have entered a computation.
    """

    def __init__(self) -> None:
        super().__init__()
        self.used: set[str] = set()
        self._followed: dict[int, tuple[Tensor, str]] = {}

    def follow(self, value: Any, name: str) -> None:
        """Follow the tensors in what a metric has computed."""
        self._followed.update({id(leaf): (leaf, name) for leaf in tree_leaves(value) if isinstance(leaf, Tensor)})

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = getattr(func, "__name__", "")
        if self._followed and (operation not in _LOOKS or isinstance(result, Tensor)):
            for leaf in tree_leaves((args, kwargs)):
                if id(leaf) in self._followed:
                    name = self._followed[id(leaf)][1]
                    if operation in _COPIES:
                        self.follow(result, name)
                    else:
                        self.used.add(name)
        return result
