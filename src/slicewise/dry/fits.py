"""Finds out whether a batch trains under a cap by training it there, with an engine of its own.

Nothing here predicts. The ladder, the planner and the meter decide as they would in the user's next run, so what is
found stays true however they change. Only the update is not made, but planned.
"""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from time import monotonic
from typing import Any, TypeVar

from typing_extensions import override

from slicewise.batch import tree
from slicewise.dry.undone import undone
from slicewise.engine.batch import FAILURES, BatchRun
from slicewise.engine.core import Engine
from slicewise.engine.refusal import CapTooLow
from slicewise.engine.report import Report
from slicewise.errors import DoesNotFit, Notices, SlicingError
from slicewise.memory import device as devices
from slicewise.memory.budget import Budget
from slicewise.memory.failures import summary
from slicewise.memory.holdings import Holdings, size_of
from slicewise.memory.oom import is_out_of_memory, release
from slicewise.memory.units import Cap, rounded_up, spelled
from slicewise.settings import Settings, SliceSettings
from slicewise.state.collectives import Collectives
from slicewise.state.gradients import set_aside, take
from slicewise.state.trial import no_autocast
from slicewise.step.gradients import Gradients
from slicewise.step.step import Step
from slicewise.stopwatch import Activity, Display
from slicewise.updates.manager import Updates

PRECISION = 1.03
"""The search ends at a cap that trains, and is at most this many times one that was refused."""
_ROUGHLY = 1.15  # takes its place where the lower caps are slow, not refused
LONG = 10
"""The seconds of a batch's extra passes that a search always waits for."""
_SAFETY = 1.01  # at the very edge, the outcome depends on the order in which plans were tried
_PATIENCE = 60  # seconds for which an error may wait for a better figure
_PROMISING_CALLS = 64  # of the step: more than planning and failed attempts take, so slices are under way

T = TypeVar("T")


class _Promising(BaseException):
    """Ends a fit that is likely to pass, and would take long to."""


class _Overdue(_Promising):
    """A batch has spent too long on extra passes, as batch norm does in slices of a whole network."""


class _Timer(Display):
    """Ends a batch whose extra passes have taken `most` seconds."""

    def __init__(self, most: float) -> None:
        self._most, self._spent = most, 0.0

    @override
    @contextmanager
    def profile(self, activity: Activity) -> Iterator[None]:
        counts, began = activity == "extra passes", monotonic()
        if counts and self._spent > self._most:
            raise _Overdue
        yield
        self._spent += monotonic() - began if counts else 0

    @override
    def hide(self) -> None:
        self._spent = 0


class DryFit:
    """The batches of one fit under one cap. Each finds the gradients that the last has left."""

    def __init__(self, step: Step, engine: Engine, accumulates: bool) -> None:
        self._step, self._engine, self._accumulates = step, engine, accumulates

    def start(self) -> Report:
        """Run the first batch, and a second if that can need more.

        Raises:
            SlicingError: They are refused.
        """
        step = self._step
        with undone(step, "memory"):
            report = self.run(step.batch)
        # The ladder frees the gradients of the last update, but stock Lightning and the step's own code do not.
        if step.trains and (self._accumulates or report.route == "whole" or not step.learns):
            with undone(step, "memory"):
                report = self.run(step.batch)
        if self._engine.updates and step.trains:
            for optimizer in step.optimization.optimizers:
                self._engine.updates.plan(optimizer)
            report = replace(report, offloaded_state=self._engine.updates.offloaded)
        return report

    def run(self, batch: Any) -> Report:
        """Run a batch as the training loop would, but for the update. The caller must have it `undone`."""
        reports: list[Report] = []
        self._engine.publish = reports.append
        is_done = False
        while not is_done:
            running = self._engine.begin(self._next_step(batch), None)
            try:
                while not self._closure(running):
                    pass
                running.finish()
            except BaseException as error:
                running.close(error)
                raise
            is_done, _ = self._engine.advance()
        return reports[-1]

    def _closure(self, running: BatchRun) -> bool:
        """The step, `zero_grad` and backward. False if they are to be tried again."""
        loss, step = running.call().loss, running.step
        try:
            if step.learns and loss is not None:
                take(step.gradients.zeroed)
                running.begin_backward()
                with no_autocast(step.device):
                    loss.backward()
        except FAILURES as error:
            if not running.failed(error):
                raise
            return False
        return True

    def _next_step(self, batch: Any) -> Step:
        """The user's step without what would reach other ranks, the scaler or the real fit's state."""
        step, real = self._step, self._step.gradients
        zeroed = real.leaves if step.learns and not self._accumulates else ()
        gradients = Gradients(
            real.leaves,
            zeroed,
            in_closure=True,
            one_pass=True,
            weigh=real.weigh and (lambda _: 1.0),
            needs_one_call=real.needs_one_call,
            plain_backward=True,
            find_leaves=lambda: real.leaves,
            use=real.use,
        )
        return replace(
            step,
            batch=batch,
            source=step.source._replace(starts_epoch=True),
            optimization=replace(step.optimization, updates=self._engine.updates, agree_on_updates=lambda _: None),
            gradients=gradients,
            collectives=Collectives(),
        )


@dataclass
class DryFits:
    """Fits of one batch under different caps, with all the user's other settings.

    Attributes:
        step: The step, whose batch is not running.
        settings: What the callbacks ask.
        budget: That of the real fit, if it has one.
        accumulates: The loop adds the gradients of several batches.
        updates_of: Makes the manager of an engine's updates.
        display: Tells a user who waits what is being done.
        is_terminated: Whether the job has been told to end.
        refusal: Why the last cap that was refused would not do.
        deadline: After it, a search settles for any cap that trains.
        slowest: If set, a search counts a cap as refused once a batch's extra passes take so many seconds.
        is_rough: One has done either, so less than it has found may do.
    """

    step: Step
    settings: Settings
    budget: Budget | None
    accumulates: bool
    updates_of: Callable[[Engine], Updates]
    display: Display
    is_terminated: Callable[[], bool]
    refusal: str = ""
    deadline: float = math.inf
    slowest: float | None = None
    is_rough: bool = False

    @property
    def own_cap(self) -> float | None:
        """The bytes of the user's `memory`, if that is set."""
        return Budget((self.settings.slices or SliceSettings()).cap, self.step.device).cap

    @contextmanager
    def under(self, cap: int, is_hasty: bool = False, patience: float = math.inf) -> Iterator[DryFit]:
        """A fit under a cap, with the `patience` of some seconds for extra passes. A refusal ends it, and is kept."""
        step, asked = self.step, replace(self.settings.slices or SliceSettings(), cap=Cap(cap))
        if self.is_terminated():  # the training loop, which would look after a batch, will not get that far
            raise SystemExit(128 + signal.SIGTERM)
        self.display.show(f"trying whether {spelled(cap)} is enough")
        engine = Engine(_Silence(), _Timer(patience))
        engine.settings = replace(self.settings, slices=asked, is_dry=True)
        try:
            with ExitStack() as stack:
                engine.budget = _DryBudget(cap, step, stack.enter_context(_as_at_first(step)), self.budget)
                stack.callback(engine.close)
                if step.optimization.optimizers:
                    engine.updates = self.updates_of(engine)
                    engine.updates.follow(step.optimization.optimizers)
                yield DryFit(_cut_short(step) if is_hasty else step, engine, self.accumulates)
        except Exception as error:
            if not (isinstance(error, SlicingError) or is_out_of_memory(error)):
                raise
            self.refusal = str(error)
        release(step.device)

    def trains_in(self, cap: int, is_hasty: bool = False) -> bool:
        """Whether the batch, later ones like it and their updates fit under a cap; if it `is_hasty`, seem to."""
        with self.under(cap, is_hasty, self.slowest or (LONG if is_hasty else math.inf)) as fit:
            try:
                fit.start()
            except _Promising as stop:
                if isinstance(stop, _Overdue) and self.slowest:
                    self.is_rough = True
                    return False
            return True
        return False

    def least(self, run: Callable[[int], T | None], refused: float = 0, enough: int | None = None) -> T | None:
        """What `run` gives for the least cap that trains, above one that was `refused`; None if there is no such cap.

        Thin slices take long, and seldom fail late. So the search is hasty, unless `run` then gives None.
        """
        for is_hasty in (True, False):
            cap = self._search(partial(self.trains_in, is_hasty=is_hasty), refused, enough)
            if cap is None:
                break
            if found := run(cap):
                return found
            refused, enough = cap, None
        return None

    def _search(self, trains_in: Callable[[int], bool], refused: float, enough: int | None) -> int | None:
        """Without a cap that is known to be `enough`, ever longer strides go up to one. Then the gap is halved."""
        low, stride = max(refused, self.step.holdings(None).weights, 1024), PRECISION
        while enough is None:
            cap = rounded_up(low * stride)
            if trains_in(cap):
                enough = cap
            elif cap > self.capacity():
                return None
            else:
                low, stride = cap, min(stride**2, 4) if monotonic() < self.deadline else 2
        while enough > PRECISION * low and (cap := rounded_up(math.sqrt(low * enough))) < enough:
            if monotonic() > self.deadline or (self.is_rough and enough <= _ROUGHLY * low):
                self.is_rough = True
                break
            low, enough = (low, cap) if trains_in(cap) else (cap, enough)
        return rounded_up(_SAFETY * enough)

    def completed(self, refusal: CapTooLow) -> DoesNotFit:
        """The refusal of the batch, with the least cap that would do."""
        self.deadline = monotonic() + _PATIENCE
        try:
            least = self.least(lambda cap: spelled(cap) if self.trains_in(cap) else None, refused=self.own_cap or 0)
        except Exception as error:  # such as the step's own, which must not take the place of the refusal
            return DoesNotFit(f"{refusal} The search for the least `memory` has failed ({summary(error)}).")
        finally:
            self.display.hide()
        return refusal.with_figure(least, self.step.source.stage, self.is_rough)

    def capacity(self) -> float:
        """All that training could hold on the device."""
        budget = Budget(None, self.step.device)
        budget.room(self.step.holdings(None))
        return budget.total


def _cut_short(step: Step) -> Step:
    calls = count()

    def plain(*args: Any, **kwargs: Any) -> Any:
        if next(calls) >= _PROMISING_CALLS:
            raise _Promising
        return step.function.plain(*args, **kwargs)

    return replace(step, function=step.function._replace(plain=plain))


@contextmanager
def _as_at_first(step: Step) -> Iterator[int]:
    """A block without gradients and optimizer state, so that none is changed or moved. Yields their bytes."""
    states = [(optimizer.state, dict(optimizer.state)) for optimizer in step.optimization.optimizers]
    gradients = [leaf.grad for leaf in step.gradients.leaves]
    hidden = size_of(tree.tensors([gradients, [list(saved.values()) for _, saved in states]]), step.device)
    with ExitStack() as stack, set_aside(step.gradients.leaves):
        for state, saved in states:
            stack.callback(state.update, saved)
            stack.callback(state.clear)
            state.clear()
        yield hidden


class _DryBudget(Budget):
    """Does not count some `hidden` bytes, which the real fit holds and a dry one counts anew.

    What the `real` fit's batches have taken beyond their measurements, the user's next run would find again.
    """

    def __init__(self, cap: int, step: Step, hidden: int, real: Budget | None) -> None:
        super().__init__(Cap(cap), step.device)
        self._hidden, self._unseen = hidden, real._unseen if real else 0

    @override
    def room(self, holdings: Holdings, spare: int = 0) -> float:
        return super().room(holdings, spare + self._hidden)

    @override
    def free(self, count: Callable[[], Holdings]) -> float:
        return super().free(count) + (0 if devices.allocated(self.device) is None else self._hidden)

    @override
    def _note_growth(self, held: float, cap: float) -> None:
        """What a CPU's libraries take depends on what has run before, and a real fit gives that room up if it must."""


class _Silence(Notices):
    @override
    def _is_new(self, key: str) -> bool:
        return False
