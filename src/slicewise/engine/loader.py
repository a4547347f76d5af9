"""What has been learnt about the batches of one loader in one stage."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from operator import attrgetter

from slicewise.batch.layout import Layout
from slicewise.batch.one_piece import OnePiece
from slicewise.batch.samples import Samples
from slicewise.engine.ladder import STOCK
from slicewise.engine.report import Report
from slicewise.engine.routine import Routine
from slicewise.errors import Notices, SlicingError
from slicewise.layers.logits.head import DeferredHeads
from slicewise.memory.budget import Budget
from slicewise.proof.proof import Prover
from slicewise.rejection import Cause, Rejection
from slicewise.replay.blocks import is_compiled, matching
from slicewise.replay.manager import Activations
from slicewise.replay.submodules import Submodules
from slicewise.routes.accumulate import AccumulateRoute
from slicewise.routes.base import Plan, Route
from slicewise.routes.cap import CapGuard, Extent
from slicewise.routes.deferral import Deferral
from slicewise.routes.passes import Passes
from slicewise.routes.recompute import RecomputeRoute
from slicewise.routes.reduction import Declared
from slicewise.routes.remedies import Remedies
from slicewise.routes.room import Room
from slicewise.routes.schedule import Schedule
from slicewise.routes.sizing import SliceSizer
from slicewise.routes.weighing import Weighing
from slicewise.routes.whole import WholeRoute
from slicewise.routes.windows import WindowRoute
from slicewise.settings import Settings, SliceSettings
from slicewise.state.iterators import has_iterators, rewindable_iterators
from slicewise.state.signals import signals_deferred
from slicewise.step.cut import Cut
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step

_BETWEEN_COMPARISONS = 16  # batches between syncs that show edits through `.data`
_REQUIRES_GRAD = attrgetter("requires_grad")


class LoaderState:
    """The routes of a loader, and what they share.

    Attributes:
        remedies: Checkpointing, offloading and deferred logits.
        sizer: Finds slices that fit.
        cap: Keeps the cap in real runs.
        routine: The batches that need none of this.
        unobservable: Why the step cannot run under a dispatch mode, if it cannot.
        in_pieces: See `ResumableBackward`.
        routes: By the names that the ladder uses.
        windows: The route of `TruncatedBPTT`, if that is in use.
    """

    def __init__(
        self, step: Step, settings: Settings, budget: Budget, activations: Activations, notices: Notices
    ) -> None:
        asked = settings.slices or SliceSettings()
        if not step.learns:  # a declared denominator is that of the training loss
            asked = replace(asked, reduction=None)
        heads = None if settings.heads is None else DeferredHeads(step.module, settings.heads or None, notices)
        spared = heads.layers.values() if heads else ()
        independent = matching(step.module, "independent", asked.independent)
        names = asked.submodules if step.recomputes else ()
        submodules = Submodules(step.module, names, step.norms, spared, independent)
        declared, room = Declared(asked.reduction) if asked.reduction else None, Room(budget)
        passes = Passes(Prover(step.module, independent), declared, room)
        self.remedies = Remedies(activations, heads, room)
        self.sizer = SliceSizer(asked, room, self.remedies)
        self.cap = CapGuard(room)
        self.routine = Routine()
        self.unobservable: str | None = None
        self.in_pieces: bool | None = None
        whole = WholeRoute(
            self.sizer, self.remedies, Weighing(Prover(step.module), declared), retries=settings.slices is not None
        )
        self.routes: dict[str, Route] = {
            "whole": whole,
            "accumulate": AccumulateRoute(asked, self.sizer, passes, notices),
            "recompute": RecomputeRoute(self.sizer, self.remedies, whole, submodules),
            "deferral": Deferral(self.remedies, self._forget, notices),
        }
        self.windows: WindowRoute | None = None
        axes = asked.batch_dim
        if settings.windows:
            sizer = self.sizer if settings.slices else None
            in_windows = Passes(Prover(step.module, independent), declared, room)
            self.routes["windows"] = self.windows = WindowRoute(settings.windows, sizer, in_windows, notices)
            axes = settings.windows.sample_axes if axes == 0 else axes
        self._settings, self._layout, self._notices = settings, Layout(axes), notices
        self._remeasuring = Schedule()
        self._most_trained: int | None = None
        self._stock_failed, self._passed = False, 0
        self._compiled: bool | None = None

    @property
    def is_new(self) -> bool:
        """Whether no batch has run yet, so that it is not known what the step edits."""
        return not self._passed

    @contextmanager
    def batch(self, step: Step) -> Iterator[Samples]:
        """Surrounds a batch: finds its samples, and installs the lasting remedies."""
        samples = self._read(step)
        self.sizer.begin()
        if self.sizer.room.budget.strict:
            self.look(step)
        with signals_deferred(), ExitStack() as stack:
            stack.callback(self.sizer.end)
            stack.enter_context(self.remedies.installed(step))
            if self._settings.slices or self._settings.windows:
                stack.enter_context(rewindable_iterators(step.module))
            yield samples

    def stock_plan(self, step: Step, samples: Samples) -> Plan | None:
        """The plan to let Lightning run a batch with no trial, unless a failure is likely or could not be made good."""
        plan = self._whole_plan(samples)
        if self._settings.slices is None:
            return plan
        unseen = self.sizer.room.budget.strict and (step.transfer.streams or self._is_compiled(step))
        if self._stock_failed or unseen or self.sizer.must_confirm(step):
            return plan if self.cap.covers(self.cap.extent(samples, plan)) else None
        return plan

    def enter_ladder(self, step: Step, samples: Samples, again: bool) -> None:
        """The batch needs the routes. It may come `again`, after a failure in the training loop's backward pass."""
        self.look(step)
        if again:
            return
        for route in self.routes.values():
            route.begin(step, samples)
        if self._settings.slices:
            self.sizer.prepare(step, samples)
            self._notice_more_work(step, samples)

    def guarding(self, step: Step, extent: Extent, start: Rollback, as_stock: bool) -> AbstractContextManager[None]:
        """Surrounds an attempt with the meter, if it needs one and could start again after being stopped."""
        if self._settings.slices is None:
            return nullcontext()
        can_stop = not (step.sharded or self.unobservable or self.sizer.must_confirm(step) or self._is_compiled(step))
        return self.cap.guarding(
            step, extent, start.snapshot.copies, metered=can_stop and self.cap.must_meter(extent, as_stock)
        )

    def passed(self, plan: Plan, start: Rollback) -> None:
        """A batch has run."""
        compares = self.routine.is_due or self._passed % _BETWEEN_COMPARISONS == 0
        self.sizer.edits_batch |= start.learn(values=compares)
        self._passed += 1
        plan.route.update(plan, None)

    def failed(
        self, samples: Samples, plan: Plan | None, extent: Extent | None, failure: Rejection, as_stock: bool
    ) -> None:
        """An attempt has failed, and has been undone. One that ran as routine had no plan."""
        self.routine.end()
        plan = plan or self._whole_plan(samples)
        extent = extent or self.cap.extent(samples, plan)
        if failure.is_shortage:
            if as_stock and failure.cause is Cause.TOO_LARGE and self.cap.covers(extent):
                self._forget()  # the step has come to do more
            self.cap.failed(extent)
            self.sizer.room.budget.refresh()
            self._stock_failed = True
        if failure.cause is Cause.TOO_LARGE:
            self.sizer.sizer.stopped(samples, self.sizer.room.limit)
        plan.route.update(plan, failure)

    def note_routine(self, step: Step, samples: Samples, report: Report, start: Rollback, unobserved: bool) -> None:
        """A batch has run, perhaps as in stock Lightning and `unobserved`. Its like may then run as routine."""
        remedies, module = self.remedies, step.module
        if not unobserved or self.sizer.room.budget.cap or step.transfer.streams or self._settings.ghost:
            self.routine.pause()
        elif remedies.heads or remedies.activations.forced or has_iterators(module) or self.sizer.must_confirm(step):
            self.routine.end()
        elif not (step.trains or self.sizer.copies(samples)):  # in inference mode no version counter shows an edit
            self.routine.pause()
        else:
            self.routine.note(samples, report, start.snapshot.skeleton)
            self.routine.copies_batch = self.sizer.copies(samples)

    def _whole_plan(self, samples: Samples) -> Plan:
        return Plan(self.routes["whole"], STOCK.options, Cut.whole(samples))

    def _is_compiled(self, step: Step) -> bool:
        """The meter cannot see inside compiled code, and running it uncompiled would not give stock's bits."""
        if self._compiled is None:
            self._compiled = step.function.is_compiled or any(map(is_compiled, step.module.modules()))
        return self._compiled

    def look(self, step: Step) -> None:
        """Find the room for the next attempt."""
        if self._settings.slices:
            self.sizer.look(step)

    def _notice_more_work(self, step: Step, samples: Samples) -> None:
        """Measure again when more layers train. Under a cap, also check now and then that the measurements hold."""
        trained = sum(map(_REQUIRES_GRAD, step.gradients.leaves))
        if self._most_trained is not None and trained > self._most_trained:
            self._forget()
            self.look(step)
        elif self.sizer.room.budget.cap and self._remeasuring.due and self.sizer.has_grown(step, samples):
            before = self.sizer.limit(step, samples)
            self._forget()
            self.look(step)
            if self.sizer.limit(step, samples) < before:
                self._notices.warn(
                    f"By step {step.source.step} the step needs more memory than when it was measured, so the last "
                    "batches may have passed `memory`. It has been measured again.",
                    key="more work",
                )
        self._most_trained = max(trained, self._most_trained or 0)
        self._remeasuring.count_batch()

    def _forget(self) -> None:
        self.sizer.forget()
        self.remedies.forget()
        self.cap.forget()
        for route in self.routes.values():
            route.forget()

    def _read(self, step: Step) -> Samples:
        settings = self._settings
        self._layout.axes.check(step.batch)
        try:
            samples = self._layout.read(step.batch, step.source.paths, step.source.batch_size)
        except SlicingError as error:
            if (settings.slices and settings.slices.size) or (settings.windows and step.trains):
                raise
            return OnePiece(step.batch, str(error))
        return samples if samples.count else OnePiece(step.batch, "The batch is empty.")
