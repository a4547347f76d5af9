"""Keeps rounding from making a gradient jump.

Kernels round differently for different batch sizes. Where that moves the input of a ReLU across zero, the unit's whole
gradient comes or goes: in a float32 ResNet, a few such units change the gradient by up to some percent. So when two
gradients nearly agree, they are taken again with the gradient faded out close to each kink. That treats every sample
alone, and the comparison keeps its tolerance. Only a mixing that flows through faded units alone can be missed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from slicewise.loss.compare import KINK_TOLERANCE, adds_up
from slicewise.state.operations import Interceptor, Operation

_WIDTH = 0.25  # of the typical distance from the kink; a narrower fade is steep enough to amplify rounding itself

# Each takes the gradient first and the activation second. The function finds the kinks, given all its arguments.
_KINKS: dict[str, Callable[[Sequence[Any]], Sequence[float]]] = {
    "threshold_backward": lambda args: args[2:3],  # ReLU's too
    "hardtanh_backward": lambda args: args[2:4],  # ReLU6's too
    "leaky_relu_backward": lambda _: (0,),
    "_prelu_kernel_backward": lambda _: (0,),
    "hardswish_backward": lambda _: (-3, 3),
    "hardsigmoid_backward": lambda _: (-3, 3),
}


def nearly_adds_up(whole: Tensor, parts: Sequence[Tensor], bound: float) -> bool:
    """Whether sketches of gradients miss the `bound`, but by no more than rounding at kinks could explain."""
    return not adds_up(whole, parts, bound) and adds_up(whole, parts, KINK_TOLERANCE)


class FadedKinks(Interceptor):
    """A block in which the gradients of ReLU and its like are continuous. Forward passes are as ever."""

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        if operation.name not in _KINKS or args[1].ndim < 2 or args[1].is_nested:
            return self.proceed(operation, args, kwargs)
        gradient, activation, *others = args
        for kink in _KINKS[operation.name](args):
            gradient = _fade(activation, kink).mul_(gradient)
        return self.proceed(operation, (gradient, activation, *others), kwargs)


def _fade(activation: Tensor, kink: float) -> Tensor:
    """A factor that is 0 at the kink and 1 away from it, on the scale of each image or each vector of features."""
    distance = (activation - kink).abs_()
    axes = range(1, distance.ndim) if distance.ndim > 3 else [-1]
    elements = math.prod(distance.shape[axis] for axis in axes)
    typical = torch.linalg.vector_norm(distance, dim=tuple(axes), keepdim=True) / math.sqrt(max(elements, 1))
    return distance.div_(_WIDTH * typical).nan_to_num_(1).clamp_(max=1)
