"""Lets Lightning's own backward pass fail half way, at no cost in memory while it does not.

After such a failure each parameter is in one of two states:

- *final*: its gradient has arrived, and cannot be taken back. It was added to that of earlier batches, a hook has seen
  it, or DDP's reducer has taken it. It is put aside, and what the next attempt computes for it is dropped.
- any other: it gets back the gradient that the batch found, and the next attempt adds to that.

So under DDP no rank needs to know of another's failure. The others wait for the buckets that are still missing.
"""

from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from slicewise.errors import DoesNotFit
from slicewise.state import graph
from slicewise.state.gradients import run_accumulation_hooks, tables_emptied
from slicewise.state.hooks import gradient_hooks_muted
from slicewise.step.diversion import diverted, wake_reducer
from slicewise.step.gradients import Gradients

_ACCUMULATION_HOOKS = attrgetter("_post_accumulate_grad_hooks")


class ResumableBackward:
    """The `.grad` of some tensors over all the attempts at one batch.

    Attributes:
        in_pieces: A gradient may arrive in several pieces, as under a reentrant checkpoint. None is then final, and
            the earlier gradient is copied before a piece is added to it. None until a graph has been looked at.
        arrivals: How often a gradient was added to an earlier one.
    """

    def __init__(self, gradients: Gradients, in_pieces: bool | None) -> None:
        self.in_pieces, self.arrivals = in_pieces, 0
        self._gradients = gradients
        self._final: dict[int, tuple[Tensor, Tensor]] = {}
        self._unsent: dict[int, Tensor] = {}  # the leaves that the reducer still waits for
        self._sent: set[int] = set()
        self._held_back: dict[int, Tensor] = {}  # the leaves whose hooks would have run by now
        self._until_finished = self._hooks = ExitStack()
        self._diverted = False
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._earlier = {id(leaf): (leaf, g) for leaf in self._gradients.kept if (g := leaf.grad) is not None}
        self._copies: dict[int, Tensor] = {}
        self._arrived: set[int] = set()
        self._present: dict[int, int] | None = None  # the id of the gradient that each leaf had when backward began
        self._loss: Any = None
        self._task: int | None = None  # autograd's number for the loop's own pass

    def watch(self, attempt: ExitStack) -> None:
        """From now until the end of an attempt, `.grad` holds the gradients of earlier batches."""
        self._hooks = attempt
        for leaf, _ in self._earlier.values():
            self._watch(leaf)

    def expect(self, loss: Any, stands_in: bool) -> None:
        """The step has returned, and the loop will run backward from this loss, or from a stand-in for it."""
        self._loss = loss if getattr(loss, "requires_grad", False) else None
        if self.in_pieces is None and self._loss is not None and not stands_in:
            found = graph.survey([loss.grad_fn])
            self.in_pieces = found.reentrant
            self._gradients.adopt(found.leaves)

    def begin(self) -> None:
        """The backward pass itself is about to run."""
        leaves = self._gradients.leaves
        self._earlier = {key: pair for key, pair in self._earlier.items() if pair[0].grad is not None}  # not zeroed
        present = [leaf for leaf in leaves if leaf.grad is not None]
        self._present = {id(leaf): id(leaf.grad) for leaf in present}
        for leaf in present:
            if id(leaf) not in self._earlier:
                self._watch(leaf)
        if present and self._loss is not None and self._gradients.one_pass:
            self._hooks.enter_context(self._loss.register_hook(self._note_task))
        # Such a hook may update its weight, which the next attempt would need as it was. So it waits for the end.
        if waiting := [leaf for leaf in filter(_ACCUMULATION_HOOKS, leaves) if id(leaf) not in self._final]:
            if self._gradients.reduces:
                self._divert()
            self._hooks.enter_context(tables_emptied(list(map(_ACCUMULATION_HOOKS, waiting))))
            for leaf in (leaf for leaf in waiting if leaf.requires_grad):
                self._hooks.enter_context(leaf.register_post_accumulate_grad_hook(self._hold_back))

    def undo(self) -> bool:
        """An attempt has failed, and its graph is still there. Returns whether a hook has seen a final gradient.

        Raises:
            DoesNotFit: A part of a gradient may have been added to an earlier one, of which there is no copy.
        """
        below = graph.leaves_below([self._loss]) if self._loss is not None else []
        heard = self._loss is not None and self._gradients.reduces and not self._diverted
        if self._arrived and self.in_pieces and not heard:
            raise DoesNotFit(
                "Memory ran out in a backward pass that had added parts of this batch's gradients to those of earlier "
                "batches. Leave more room with `MicroBatch(memory=...)`, or use a larger batch in place of "
                "`accumulate_grad_batches`."
            )
        known, hooked = set(map(id, self._gradients.leaves)), False
        for leaf in self._gradients.leaves:
            key = id(leaf)
            fresh = self._present is not None and self._present.get(key) != id(leaf.grad)  # or DDP's view of it
            seen = heard or (bool(leaf._backward_hooks) and not self.in_pieces)
            if key not in self._final and leaf.grad is not None and (key in self._arrived or (fresh and seen)):
                self._final[key], hooked = (leaf, leaf.grad), hooked or bool(leaf._backward_hooks)
                self._until_finished.enter_context(gradient_hooks_muted([leaf]))
                self._sent.update([key] if heard else [])
            earlier = self._earlier[key][1] if key in self._earlier else None
            leaf.grad = None if key in self._final else self._copies.get(key, earlier)
        for leaf in below:
            if id(leaf) not in known:  # the step made it, or has just begun to train it
                leaf.grad = None
        if heard:
            self._divert()
        self._gradients.final = [gradient for _, gradient in self._final.values()]
        self._held_back = {key: leaf for key, leaf in self._held_back.items() if key in self._final}
        self._begin_attempt()
        return hooked

    def finish(self) -> None:
        """Backward has ended. Put the final gradients back, and hand the others to whoever waits for them."""
        self.abandon()
        for leaf in self._held_back.values():
            run_accumulation_hooks(leaf)
        wake_reducer([leaf for key, leaf in self._unsent.items() if key not in self._sent and leaf.requires_grad])

    def abandon(self) -> None:
        """The batch has ended, in whatever way."""
        self._until_finished.close()
        for leaf, gradient in self._final.values():
            leaf.grad = gradient
        self._final, self._gradients.final, self._loss = {}, [], None

    def _watch(self, leaf: Tensor) -> None:
        if leaf.requires_grad:
            self._hooks.enter_context(leaf.register_hook(partial(self._before_arrival, id(leaf))))

    def _hold_back(self, leaf: Tensor) -> None:
        self._held_back[id(leaf)] = leaf

    def _note_task(self, _: Tensor) -> None:
        if self._task is None:
            self._task = torch._C._current_graph_task_id()

    def _before_arrival(self, key: int, _: Tensor | None) -> None:
        self.arrivals += 1
        in_loops_pass = self._task == torch._C._current_graph_task_id()
        if self._task is not None and not in_loops_pass:
            self.in_pieces = True
        heard = self._loss is not None and self._gradients.reduces and not self._diverted
        if heard or (in_loops_pass and not self.in_pieces):
            self._arrived.add(key)
        elif key in self._earlier and key not in self._copies:
            self._copies[key] = self._earlier[key][1].detach().clone()

    def _divert(self) -> None:
        """From now on the reducer hears of no gradient. It waits for those of the loss that DDP's forward returned."""
        if not self._diverted and self._loss is not None:
            self._diverted = True
            known = set(map(id, self._gradients.leaves))
            self._unsent.update((id(leaf), leaf) for leaf in graph.leaves_below([self._loss]) if id(leaf) in known)
            self._until_finished.enter_context(diverted(partial(self._note_reached, known)))

    def _note_reached(self, known: set[int], leaf: Tensor) -> None:
        if self._loss is not None and id(leaf) in known:  # a reentrant checkpoint hides its leaves from the graph
            self._unsent[id(leaf)] = leaf
