"""What has been learnt about the batches of one loader in one stage."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from operator import attrgetter

from slicewise.activations.manager import Activations
from slicewise.audit.schedule import AuditSchedule
from slicewise.audit.slices import SliceAuditor
from slicewise.batch.layout import Layout
from slicewise.batch.one_piece import OnePiece
from slicewise.batch.samples import Samples
from slicewise.errors import Notices, SlicingError
from slicewise.layers.logits.head import DeferredHeads
from slicewise.layers.recompute.submodules import Submodules
from slicewise.memory.budget import Budget
from slicewise.outputs.reader import Reader
from slicewise.routes.accumulate import AccumulateRoute
from slicewise.routes.base import Route
from slicewise.routes.deferral import Deferral
from slicewise.routes.guard import SliceGuard
from slicewise.routes.recompute import RecomputeRoute
from slicewise.routes.remedies import Remedies
from slicewise.routes.room import Room
from slicewise.routes.sizing import SliceSizer
from slicewise.routes.whole import WholeRoute
from slicewise.routes.windows import WindowRoute
from slicewise.settings import Settings, SliceSettings
from slicewise.state.iterators import rewindable_iterators
from slicewise.state.signals import signals_deferred
from slicewise.step.step import Step

_REQUIRES_GRAD = attrgetter("requires_grad")


class LoaderState:
    """The routes of a loader, and what they share.

    Attributes:
        remedies: Checkpointing, offloading and deferred logits.
        sizer: Finds slices that fit.
        guard: Checks that slices are exact.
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
        submodules = Submodules(step.module, asked.submodules if step.recomputes else (), step.norms, spared, notices)
        reader, room = Reader(asked.reduction), Room(budget)
        self.remedies = Remedies(activations, heads, room)
        self.sizer = SliceSizer(asked, room, self.remedies)
        auditor = SliceAuditor(reader, submodules, self.sizer.probe, budget, self.remedies.saving_most)
        self.guard = SliceGuard(auditor, room, self.remedies, notices)
        whole = WholeRoute(self.sizer, self.remedies, self.guard, reader)
        self.routes: dict[str, Route] = {
            "whole": whole,
            "accumulate": AccumulateRoute(asked, self.sizer, self.guard, reader),
            "recompute": RecomputeRoute(self.sizer, self.remedies, whole, submodules),
            "deferral": Deferral(self.remedies, self._forget, notices),
        }
        self.windows: WindowRoute | None = None
        axes = asked.batch_dim
        if settings.windows:
            sizer = self.sizer if settings.slices else None
            self.routes["windows"] = self.windows = WindowRoute(settings.windows, sizer, self.guard, reader, notices)
            axes = settings.windows.sample_axes if axes == 0 else axes
        self._settings, self._layout, self._notices = settings, Layout(axes), notices
        self._remeasuring = AuditSchedule()
        self._most_trained: int | None = None

    @contextmanager
    def batch(self, step: Step) -> Iterator[Samples]:
        """Surrounds a batch: finds its samples, tells the routes of it, and installs the lasting remedies."""
        samples = self._read(step)
        self.sizer.begin()
        self.guard.begin()
        self.look(step)
        with signals_deferred(), ExitStack() as stack:
            stack.callback(self.sizer.end)
            stack.enter_context(self.remedies.installed(step))
            if self._settings.slices or self._settings.windows:
                stack.enter_context(rewindable_iterators(step.module))
            for route in self.routes.values():
                route.begin(step, samples)
            if self._settings.slices:
                self.sizer.prepare(step, samples)
                self._notice_more_work(step, samples)
            yield samples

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
                    f"By step {step.source.index} the step needs more memory than when it was measured, so the last "
                    "batches may have passed `memory`. It has been measured again.",
                    key="more work",
                )
        self._most_trained = max(trained, self._most_trained or 0)
        self._remeasuring.count_batch()

    def _forget(self) -> None:
        self.sizer.forget()
        self.remedies.forget()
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
