"""Collects the gradients of a batch that runs in parts, and hands them to the training loop.

The loop calls `zero_grad` between the step and backward, so the step cannot leave gradients in `.grad`. It returns
a stand-in for the loss instead, which hands them over when the loop runs backward. Accumulation, the scaler,
clipping, hooks and DDP's all-reduce then happen once, as they would have.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef
from typing_extensions import override

from slicewise.errors import SlicingError
from slicewise.memory import cuda_graphs
from slicewise.state import graph
from slicewise.state.gradients import GradientSums, added, set_aside, take
from slicewise.state.hooks import gradient_hooks_muted, remove_gradient_hooks
from slicewise.state.shards import local
from slicewise.step.earlier import EarlierGradients, GradientEdits


@dataclass
class Gradients:
    """The tensors that may be trained, and how the training loop treats their gradients.

    Attributes:
        leaves: The tensors. Frozen ones are among them, since the step may unfreeze them.
        zeroed: Those whose gradients the loop will zero right after the step.
        seed: The gradient that the loop will feed into a loss: the scaler's scale over the accumulation.
        scaled: A gradient scaler is in use.
        in_closure: The loop's closure is running, and can be run again if its backward pass fails.
        one_pass: Backward is Lightning's own: one pass, from the loss.
        reduces: DDP's reducer takes each gradient of that pass as it arrives.
        weigh: Given the denominators of the loss, returns this rank's weight among all ranks.
        needs_one_call: Why the user's code is sure to need a graph of the whole batch, if it is.
        plain_backward: None of the user's code sees the loss before backward.
        find_leaves: Finds the leaves anew, with any that the step has added to the optimizer.
        outside: As its keys, the leaves that belong to neither the module nor an optimizer. It outlives the batch.
        use: What the step does with the gradients that it finds. It outlives the batch.
        had_stale: The gradients of the last update were there when the batch began.
        final: The gradients that a failed backward pass has finished, which wait for the others.
        also_held: Other tensors that wait for the next attempt's backward pass.
        untrained: In evaluation, the weights to which the step's own backward pass may give gradients.
        edits: What this batch's calls of the step have done in place to the gradients that they found.
    """

    leaves: Sequence[Tensor] = ()
    zeroed: Sequence[Tensor] = ()
    seed: Callable[[Tensor], Tensor] = torch.ones_like
    scaled: bool = False
    in_closure: bool = False
    one_pass: bool = False
    reduces: bool = False
    weigh: Callable[[list[float] | None], float] | None = None
    needs_one_call: str | None = None
    plain_backward: bool = False
    find_leaves: Callable[[], Sequence[Tensor]] = tuple
    outside: MutableMapping[Tensor, None] = field(default_factory=dict)
    use: EarlierGradients = field(default_factory=EarlierGradients)
    had_stale: bool = False
    final: Sequence[Tensor] = ()
    also_held: list[Tensor] = field(default_factory=list)
    untrained: Sequence[Tensor] = ()
    edits: GradientEdits = field(default_factory=GradientEdits)
    _rank_weight: float | None = None
    _earlier: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    _stale: list[Tensor | None] = field(default_factory=list)
    _cleared: set[int] = field(default_factory=set)
    _batch: ExitStack | None = None
    _trial: tuple[ExitStack, dict[int, weakref.ref[Tensor]]] | None = None

    @property
    def kept(self) -> Sequence[Tensor]:
        """The leaves whose gradients the loop will not zero."""
        if self.zeroed is self.leaves:
            return ()
        zeroed = set(map(id, self.zeroed))
        return [leaf for leaf in self.leaves if id(leaf) not in zeroed]

    @property
    def earlier(self) -> list[Tensor]:
        """The gradients that take memory throughout the batch, beside its own."""
        if self._batch is None:
            return [*self.final, *self.also_held, *_gradients_of(self.kept)]
        read = self.stale if self.use.are_read else ()
        return [*self.final, *self.also_held, *read, *(gradient for _, gradient in self._earlier)]

    @property
    def stale(self) -> list[Tensor]:
        """The gradients of the last update, for as long as they take memory."""
        if self._batch is None:
            return _gradients_of(self.zeroed)
        return [gradient for gradient in self._stale if gradient is not None]

    def adopt(self, leaves: Iterable[Tensor]) -> None:
        """Collect the gradients of these tensors too, in later batches if they live so long."""
        known = set(map(id, self.leaves))
        if new := [leaf for leaf in leaves if id(leaf) not in known]:
            self.outside.update((leaf, None) for leaf in new)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """A block in which `.grad` holds this batch's gradients alone, and no hook sees them."""
        self._stale = take(self.zeroed)
        with ExitStack() as self._batch:
            self._set_aside(self.leaves, self._batch)
            try:
                yield
            except BaseException:
                take(self.leaves)
                raise
            finally:
                for leaf, gradient in self._earlier:
                    if id(leaf) not in self._cleared:
                        leaf.grad = added(leaf.grad, gradient)  # the earlier one stays as it is, for another attempt
                self._earlier, self._batch = [], None
                self._stale.clear()

    def shown(self) -> AbstractContextManager[None]:
        """Surrounds a call of the step, which finds in `.grad` what it would in stock Lightning."""
        if self._batch is None:
            return nullcontext()
        pairs = [*zip(self.zeroed, self._stale, strict=False), *self._earlier]
        hidden = {id(leaf): gradient for leaf, gradient in pairs if gradient is not None}
        return self.use.shown(
            hidden, self._cleared, are_lost=self.had_stale and not self.stale, copies=bool(self._trial)
        )

    def edits_watched(self) -> AbstractContextManager[None]:
        """Surrounds a call of the step. Evaluation, and training that is known to read `.grad`, may edit it."""
        if self._trial or not (self.use.are_read or self.untrained):
            return nullcontext()
        return self.edits.watched([*self.earlier, *self.stale, *_gradients_of(self.untrained)], self.use)

    def watched(self) -> AbstractContextManager[None]:
        """Surrounds a call of the step as in stock Lightning, to see whether it reads gradients."""
        return self.use.shown({}, set(), are_lost=False)

    def free_stale(self) -> None:
        """Free the gradients of the last update, which must happen before backward makes new ones.

        Lightning does so after forward. Before it, nothing else is on the heap, so glibc would give all its pages back
        to the system, and the step would fault each of them in again.
        """
        if not self.use.are_read:
            self._stale.clear()

    def _set_aside(self, leaves: Sequence[Tensor], stack: ExitStack) -> None:
        earlier = [(leaf, gradient) for leaf in leaves if (gradient := leaf.grad) is not None]
        take([leaf for leaf, _ in earlier])
        self._earlier += earlier
        stack.enter_context(gradient_hooks_muted(leaves))

    @contextmanager
    def trial(self) -> Iterator[None]:
        """A block whose backward passes leave no gradient behind, on any tensor of a loss that `notice` is shown."""
        self.free_stale()
        outer, met = self._trial, dict[int, weakref.ref[Tensor]]()
        hooks, leaves = graph.hooks_registered(), [*self.leaves, *self.untrained]
        try:
            with set_aside(leaves), ExitStack() as stack:
                self._trial = stack, met
                yield
        finally:
            self._trial = outer
            remove_gradient_hooks(leaves, range(hooks, graph.hooks_registered()))
        # Those that outlive the trial are no temporaries of the step, so their gradients are collected from now on.
        lasting = [leaf for ref in met.values() if (leaf := ref()) is not None]
        if lasting and outer is None and self._batch is not None:
            self.outside.update((leaf, None) for leaf in lasting)
            self.leaves = [*self.leaves, *lasting]
            self._set_aside(lasting, self._batch)

    def in_trial(self) -> "Gradients":
        """The same leaves, for passes inside a trial, which no other rank and no scaler takes part in."""
        return Gradients(self.leaves, self.leaves, self.seed)

    def notice(self, loss: Any) -> None:
        """In a trial, look for tensors that a loss trains and that are not among the leaves."""
        if self._trial is None or getattr(loss, "grad_fn", None) is None:
            return
        stack, met = self._trial
        known = {*map(id, self.leaves), *met}
        if new := [leaf for leaf in graph.leaves_below([loss]) if id(leaf) not in known]:
            met.update((id(leaf), WeakIdRef(leaf)) for leaf in new)
            stack.enter_context(set_aside(new))

    def expect(self, denominators: Callable[[], list[float] | None]) -> None:
        """Backward is about to start, for a loss that is taken for a mean over these. Only shards need to know."""

    def drop_own(self) -> bool:
        """Drop the gradients that a backward pass of the step's own has left, and say whether there were any."""
        return bool(take([leaf for leaf in self.leaves if leaf.grad is not None]))

    def adding_to(self, sums: GradientSums, only: bool) -> AbstractContextManager[None]:
        """Surrounds the backward pass of one part of the batch, which may be the `only` one."""
        self.free_stale()
        return sums.adding(self.leaves, only, copies=cuda_graphs.in_use())

    def take_over(self, sums: GradientSums, factor: float) -> None:
        """Multiply the sums of all parts by a factor, and leave them in `.grad`."""
        if factor != 1:
            self.correct(list(sums.totals.values()), factor)
        for leaf in self.leaves:
            if (total := sums.pop(leaf)) is not None:
                leaf.grad = total

    def correct(self, sums: Sequence[Tensor | None], factor: float) -> None:
        """Make up for having run backward with estimated denominators."""
        scale(sums, factor)

    def discard(self) -> None:
        """Drop the gradients of an attempt that was collected here."""
        if self._batch is not None:
            self.free_stale()
            take(self.leaves)

    def agree(self, denominators: list[float] | None) -> None:
        """An attempt has worked here. Ranks that share weights raise `Rejected` unless it has on all of them."""

    def deliver(self, loss: Any, seed: Tensor | None, denominators: list[float] | None) -> Any:
        """The loss to return to the loop. If backward has run, `seed` is the gradient that it started from."""
        if self._rank_weight is None:  # the ranks meet for it once, however often this one starts again
            self._rank_weight = self.weigh(denominators) if self.weigh else 1.0
        weight = self._rank_weight
        if seed is not None:
            return self._stand_in(loss, seed, weight)
        if weight != 1 and getattr(loss, "requires_grad", False):
            loss = loss.clone()
            loss.register_hook(lambda gradient: gradient * weight)
        return loss

    def _stand_in(self, loss: Tensor, seed: Tensor, weight: float) -> Tensor:
        leaves = self.find_leaves()
        if leaves is not self.leaves:
            leaves = list({id(leaf): leaf for leaf in (*self.leaves, *leaves)}.values())
        taken = take(leaves)
        used = [leaf for leaf, total in zip(leaves, taken, strict=True) if total is not None]
        sums = [total for total in taken if total is not None]
        if weight != 1:
            scale(sums, weight)
        handover = _Handover(sums, seed, self.plain_backward)
        anchor = torch.zeros((), requires_grad=True)  # so that backward works even without other inputs
        stand_in: Callable[..., Tensor] = _Deliver.apply
        return stand_in(loss.detach(), handover, anchor, *used)


def _gradients_of(leaves: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for leaf in leaves if (gradient := leaf.grad) is not None]


def scale(tensors: Iterable[Tensor | None], factor: float | Tensor) -> None:
    """Multiply gradients in place. A factor of 0 clears a NaN too."""
    by_device = defaultdict(list)
    for tensor in tensors:
        if tensor is not None:
            by_device[tensor.device].append(tensor._values() if tensor.is_sparse else local(tensor))
    for device, group in by_device.items():
        if isinstance(factor, Tensor):
            torch._foreach_mul_(group, factor.to(device))
        elif factor == 0:
            torch._foreach_zero_(group)
        elif factor != 1:
            torch._foreach_mul_(group, factor)


@dataclass
class _Handover:
    """The sums, the seed that they began with, and whether the loop's is known to equal it."""

    sums: list[Any] | None
    seed: Tensor
    same_seed: bool


class _Deliver(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, value: Tensor, handover: _Handover, *_: Tensor) -> Tensor:
        ctx.handover = handover
        return value.clone()

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        handover: _Handover = ctx.handover
        if torch.is_grad_enabled() or handover.sums is None:
            raise SlicingError(
                "The loss of a sliced batch has no graph left, so it supports neither `create_graph=True` nor a "
                "second backward pass without `retain_graph=True`. Use `MicroBatch(recompute=True)`, or move that "
                "backward pass into `training_step`."
            )
        if graph.keeps_graph():
            sums = [total.clone() for total in handover.sums]
        else:  # with no other reference left, autograd takes them without a copy
            sums, handover.sums = handover.sums, None
        # A hook or a plugin may have scaled the loss. On an accelerator, multiplying by 1 is cheaper than a sync.
        same = torch.equal(gradient, handover.seed) if gradient.device.type == "cpu" else handover.same_seed
        if not same:
            scale(sums, (gradient / handover.seed).reshape(()))
        return (None, None, None, *sums)
