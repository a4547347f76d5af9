"""Backward passes that DDP's reducer does not hear.

Once DDP's forward has returned, its reducer takes the gradient of each parameter as soon as autograd's accumulation
node has run, and only once. `torch.autograd.grad` runs no such node. So while a rank recovers, every backward pass,
the user's and a reentrant checkpoint's too, goes through that function, and `.grad` is filled by hand.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from slicewise.state import graph
from slicewise.state.gradients import hooks_suspended, placeholder_for, run_accumulation_hooks
from slicewise.state.patch import patched


@contextmanager
def diverted(reached: Callable[[Tensor], None]) -> Iterator[None]:
    """A block in which backward fills `.grad` unheard. `reached` is told of each tensor that gets a gradient."""
    diversion = _Diversion(reached, torch.autograd.grad)
    with (
        patched(torch.autograd, "backward", diversion.backward),
        patched(torch.autograd, "grad", diversion.grad),
        patched(torch.autograd, "_is_checkpoint_valid", lambda: True),
    ):
        yield


def wake_reducer(leaves: Sequence[Tensor]) -> None:
    """Run the accumulation nodes of some tensors with nothing to add, so that the reducer takes `.grad` as it is."""
    touch: Callable[..., Tensor] = _Touch.apply
    if leaves:
        with hooks_suspended(leaves), torch.enable_grad():
            touch(*leaves).backward()


class _Diversion:
    def __init__(self, reached: Callable[[Tensor], None], real_grad: Callable[..., Any]) -> None:
        self._reached, self._real_grad = reached, real_grad
        self._hooked: set[int] = set()  # a nested pass may meet the tensors of the pass around it
        self._accumulates = False

    def grad(self, *args: Any, **kwargs: Any) -> Any:
        with patched(self, "_accumulates", False):
            return self._real_grad(*args, **kwargs)

    def backward(
        self,
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        roots = _listed(tensors)
        leaves = graph.leaves_below(roots) if inputs is None else _listed(inputs)
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        with ExitStack() as stack:
            stack.enter_context(patched(self, "_accumulates", True))
            for leaf in leaves:
                if id(leaf) not in self._hooked:
                    self._hooked.add(id(leaf))
                    stack.callback(self._hooked.remove, id(leaf))
                    stack.enter_context(leaf.register_hook(partial(self._accumulate, leaf)))
            if leaves:
                self._real_grad(roots, leaves, grad_tensors, retain_graph, create_graph, allow_unused=True)

    def _accumulate(self, leaf: Tensor, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not self._accumulates:
            return None
        if leaf.grad is None:  # with the strides of the leaf, as autograd gives it
            leaf.grad = gradient.clone() if gradient.is_sparse else torch.empty_like(leaf).copy_(gradient)
        elif leaf.grad.is_sparse or torch.is_grad_enabled():
            leaf.grad = gradient + leaf.grad
        else:
            leaf.grad.add_(gradient)
        self._reached(leaf)
        run_accumulation_hooks(leaf)
        return placeholder_for(gradient)


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor | torch.autograd.graph.GradientEdge) else list(tensors)


class _Touch(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, *leaves: Tensor) -> Tensor:
        return torch.zeros((), device="cpu")

    @staticmethod
    @override
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
