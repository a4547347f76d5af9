"""What has been learnt about the batches of one loader in one stage."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

from slicewise.batch.layout import Layout
from slicewise.batch.one_piece import OnePiece
from slicewise.batch.samples import Samples
from slicewise.engine.report import Report
from slicewise.engine.routine import Routine
from slicewise.errors import Notices, SlicingError
from slicewise.layers.logits.head import DeferredHeads
from slicewise.memory import device as devices
from slicewise.memory.budget import Budget
from slicewise.memory.meter import OverBudget
from slicewise.planning.cap import AttemptSize, CapGuard
from slicewise.planning.planner import Planner
from slicewise.planning.remedies import Remedies
from slicewise.planning.room import Room
from slicewise.proof.proof import Prover
from slicewise.rejection import Cause, Rejection
from slicewise.replay.blocks import matching
from slicewise.replay.manager import Activations
from slicewise.replay.submodules import Submodules
from slicewise.routes.accumulate import AccumulateRoute
from slicewise.routes.base import Plan, Route, Variant
from slicewise.routes.passes import Passes
from slicewise.routes.recompute import RecomputeRoute
from slicewise.routes.reduction import Declared
from slicewise.routes.weighing import Weighing
from slicewise.routes.whole import WholeRoute
from slicewise.routes.windows import WindowRoute
from slicewise.settings import Settings, SliceSettings
from slicewise.state.iterators import has_iterators, rewindable_iterators
from slicewise.state.signals import signals_deferred
from slicewise.step.cut import Cut
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step
from slicewise.stopwatch import Stopwatch

_BETWEEN_COMPARISONS = 16  # batches between syncs that show edits through `.data`
_CLEAR_MARGIN = 1.25  # an attempt that had this much more room than its like needed has not failed by chance


class LoaderState:
    """The routes of a loader, and what they share.

    Attributes:
        remedies: Checkpointing, offloading and deferred logits.
        room: The memory that an attempt may take.
        stopwatch: The time that slicewise has added.
        planner: Predicts what fits.
        routine: The batches that need none of this.
        unobservable: Why the step cannot run under a dispatch mode, if it cannot.
        in_pieces: See `ResumableBackward`.
        routes: By the names that the ladder uses.
        reliefs: The ways to make room, by those names too. Each tells whether it has made any.
        windows: The route of `TruncatedBPTT`, if that is in use.
    """

    def __init__(
        self,
        step: Step,
        settings: Settings,
        budget: Budget,
        activations: Activations,
        notices: Notices,
        stopwatch: Stopwatch,
    ) -> None:
        asked = settings.slices or SliceSettings()
        if not step.learns:  # a declared denominator is that of the training loss
            asked = replace(asked, reduction=None)
        heads = None if settings.heads is None else DeferredHeads(step.module, settings.heads or None, notices)
        spared = heads.layers.values() if heads else ()
        independent = matching(step.module, "independent", asked.independent)
        submodules = Submodules(step.module, asked.submodules, step.norms, spared, independent)
        declared, room = Declared(asked.reduction) if asked.reduction else None, Room(budget)
        passes = Passes(Prover(step.module, independent), declared, room)
        self.room, self.remedies = room, Remedies(activations, heads, room)
        self.planner = Planner(asked, room, self.remedies)
        self._cap = CapGuard(room, self.planner.probes.skips, batches_vary=not settings.is_dry)
        self.routine, self.stopwatch = Routine(), stopwatch
        self.unobservable: str | None = None
        self.in_pieces: bool | None = None
        whole = WholeRoute(self.planner, Weighing(Prover(step.module), declared), settings.slices is not None)
        self.routes: dict[str, Route] = {
            "whole": whole,
            "accumulate": AccumulateRoute(asked, self.planner, passes, notices),
            "recompute": RecomputeRoute(self.planner, whole, submodules),
        }
        self.reliefs: dict[str, Callable[[Step], bool]] = {
            "defer logits": lambda step: self._forget_if(self.remedies.defer_logits(step, notices)),
            "offload optimizer state": lambda step: self._forget_if(room.offload_state(step)),
            "give up the reserve": lambda _: self.planner.give_up_reserve(),
            "distrust predictions": lambda _: self.planner.distrust_predictions(),
        }
        self.windows: WindowRoute | None = None
        axes = asked.batch_dim
        if settings.windows:
            planner = self.planner if settings.slices else None
            in_windows = Passes(Prover(step.module, independent), declared, room)
            self.routes["windows"] = self.windows = WindowRoute(settings.windows, planner, in_windows, notices)
            axes = settings.windows.sample_axes if axes == 0 else axes
        self._settings, self._layout = settings, Layout(axes)
        self._stock_failed, self._passed = False, 0

    @property
    def is_new(self) -> bool:
        """Whether no batch has run yet, so that it is not known what the step edits."""
        return not self._passed

    @contextmanager
    def batch(self, step: Step) -> Iterator[Samples]:
        """Surrounds a batch: finds its samples, and installs the lasting remedies."""
        samples = self._read(step)
        self.planner.begin_batch()
        self._forget_if(self.room.has_overrun())
        if self.room.is_strict:
            self.update_room(step)
        with signals_deferred(), ExitStack() as stack:
            stack.callback(self.planner.end_batch)
            stack.enter_context(self.remedies.installed(step))
            if self._settings.slices or self._settings.windows:
                stack.enter_context(rewindable_iterators(step.module))
            yield samples

    def stock_plan(self, step: Step, samples: Samples) -> Plan | None:
        """The plan to let Lightning run a batch with no trial, unless a failure is likely or could not be made good."""
        plan = self._whole_plan(samples)
        if self._settings.slices is None:
            return plan
        is_unseen = self.room.is_strict and (step.transfer.streams or self.planner.cannot_meter(step))
        if self._stock_failed or is_unseen or self.planner.cannot_retry(step):
            return plan if self._cap.covers(self.extent(samples, plan)) else None
        return plan

    def enter_ladder(self, step: Step, samples: Samples, again: bool) -> None:
        """The batch needs the routes. It may come `again`, after a failure in the training loop's backward pass."""
        self.update_room(step)
        if again:
            return
        for route in self.routes.values():
            route.begin(step, samples)
        if self._settings.slices:
            self.planner.prepare(step, samples)

    def guarding(
        self, step: Step, extent: AttemptSize, start: Rollback, as_stock: bool
    ) -> AbstractContextManager[None]:
        """Surrounds an attempt with the meter, if it needs one and could start again after being stopped."""
        if self._settings.slices is None:
            return nullcontext()
        if self.room.cap and self._cap.is_new(extent):
            self.room.note_new_shapes(self.planner.is_compiled(step))
        is_metered = not (self.unobservable or self.planner.cannot_meter(step)) and self._cap.must_meter(
            extent, as_stock
        )
        return self._cap.guarding(step, extent, start.snapshot.copies, is_metered, as_stock)

    def extent(self, samples: Samples, plan: Plan) -> AttemptSize:
        """The size of an attempt."""
        kind = plan.route, plan.fit.savings, plan.variant is Variant.TRIMMED
        return self._cap.extent(kind, samples, plan.size or max(plan.cut.sizes))

    def passed(self, plan: Plan, start: Rollback) -> None:
        """A batch has run."""
        compares = self.routine.is_due or self._passed % _BETWEEN_COMPARISONS == 0
        self.planner.probes.edits_batch |= start.learn(values=compares)
        self._passed += 1
        self.planner.last_time = plan.fit.time
        plan.route.update(plan, None)

    def failed(self, samples: Samples, plan: Plan | None, extent: AttemptSize | None, failure: Rejection) -> None:
        """An attempt has failed, and has been undone. One that ran as routine had no plan."""
        self.routine.end()
        plan = plan or self._whole_plan(samples)
        extent = extent or self.extent(samples, plan)
        if failure.is_shortage:
            by_meter = failure.cause is Cause.TOO_LARGE or isinstance(failure.error, OverBudget)
            self._forget_if(by_meter and self._cap.covers(extent, _CLEAR_MARGIN))  # the step has come to do more
            self._cap.failed(extent)
            self.planner.ran_short(samples, failure)
            self._stock_failed = True
        plan.route.update(plan, failure)

    def note_routine(self, step: Step, samples: Samples, report: Report, start: Rollback, unobserved: bool) -> None:
        """A batch has run, perhaps as in stock Lightning and `unobserved`. Its like may then run as routine."""
        remedies, module = self.remedies, step.module
        if not unobserved or self.room.cap or step.transfer.streams or self._settings.ghost:
            self.routine.pause()
        elif remedies.heads or remedies.activations.forced or has_iterators(module) or self.planner.cannot_retry(step):
            self.routine.end()
        elif not (step.trains or self.planner.copies(samples)):  # in inference mode no version counter shows an edit
            self.routine.pause()
        else:
            self.routine.note(samples, report, start.snapshot.is_familiar)
            self.routine.copies_batch = self.planner.copies(samples)

    def peak(self, extent: AttemptSize) -> int | None:
        """The most bytes that an attempt has held: by the meter if that has seen its like, or else by the allocator."""
        held, metered = self.room.held, self._cap.metered(extent)
        if held and metered:
            return held.weights + held.optimizer + held.optimizer_to_come + held.batch + metered
        return None if self.room.device.type == "cpu" else devices.peak(self.room.device)

    def _whole_plan(self, samples: Samples) -> Plan:
        return Plan(self.routes["whole"], Variant.STOCK, self.planner.plain(Cut.whole(samples)))

    def update_room(self, step: Step) -> None:
        """Find the room for the next attempt."""
        if self._settings.slices:
            self.planner.update_room(step)

    def _forget_if(self, has_changed: bool) -> bool:
        if has_changed:
            self.room.recount()
            self.planner.forget()
            self._cap.forget()
        return has_changed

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
