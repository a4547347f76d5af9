"""The order in which routes are tried. A batch takes the first rung that applies, is exact and fits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from slicewise.batch.one_piece import OnePiece
from slicewise.batch.samples import Samples
from slicewise.rejection import Cause, Rejection
from slicewise.routes.base import Options
from slicewise.routes.remedies import Remedies, Saving
from slicewise.settings import Settings, SliceSettings
from slicewise.step.step import Step


@dataclass
class Situation:
    """One batch, and the rungs that have been rejected for it so far.

    Attributes:
        objection: The last reason found against calling the step on slices.
    """

    settings: Settings
    step: Step
    samples: Samples
    remedies: Remedies
    rejected: list[Rejection] = field(default_factory=list)
    objection: Rejection | None = None

    def reject(self, rung: "Rung", rejection: Rejection) -> None:
        """Note why a rung was not taken. A repeat of the same reason adds nothing."""
        rejection = replace(rejection, route=rung.name)
        if rejection.cause is Cause.OUT_OF_MEMORY or rejection not in self.rejected:
            self.rejected.append(rejection)
        if rung.route == "accumulate" and rejection.rules_out_slices:
            self.objection = rejection

    def rules_out(self, rung: "Rung") -> bool:
        """Whether a rung was rejected for a reason that neither another try nor more room would change."""
        own = (rejection for rejection in self.rejected if rejection.route == rung.name)
        return any(not rejection.allows_retry and rejection.cause is not Cause.TOO_LARGE for rejection in own)

    def met(self, cause: Cause) -> bool:
        """Whether any rung was rejected with this cause."""
        return any(rejection.cause is cause for rejection in self.rejected)

    @property
    def asked(self) -> SliceSettings:
        """The arguments of `MicroBatch`."""
        return self.settings.slices or SliceSettings()

    @property
    def sized(self) -> bool:
        """Whether `MicroBatch` chooses the route. Training under `TruncatedBPTT` has windows alone."""
        return self.settings.slices is not None and not (self.settings.windows and self.step.trains)

    @property
    def cuttable(self) -> bool:
        """Whether it does so for a batch whose samples are known."""
        return self.sized and not isinstance(self.samples, OnePiece)


@dataclass(frozen=True)
class Rung:
    """A route with some options, and the condition under which it is tried."""

    name: str
    route: str
    condition: Callable[[Situation], bool]
    options: Options = field(default_factory=Options)
    drops_reserve: bool = False  # from here on, remedies cost more than the CPU's safety margin is worth

    def applies(self, now: Situation) -> bool:
        """Whether to ask its route for a plan."""
        return self.condition(now) and not now.rules_out(self)


def _windows(now: Situation) -> bool:
    return now.settings.windows is not None


def _sized(now: Situation) -> bool:
    return now.sized


def _whole(now: Situation) -> bool:
    """Whether the user's arguments allow all samples to run at once, at a cost."""
    return now.sized and not now.asked.recompute and now.samples.count <= (now.asked.size or now.samples.count)


def _may_slice(now: Situation) -> bool:
    return now.cuttable and now.step.mode != "manual" and not now.asked.recompute and now.objection is None


def _trimming(now: Situation) -> bool:
    return _may_slice(now) and now.asked.mask is not None


def _slices(now: Situation) -> bool:
    """Evaluation prefers one call of the step, which needs no second pass without a graph."""
    preferred = now.step.learns or now.step.transfer.streams or now.asked.recompute is False
    return _may_slice(now) and preferred and not now.met(Cause.BATCH_NORM)


def _recompute(now: Situation) -> bool:
    """On sharded weights it slices nothing. Still it is the one exact route for a batch that is above `size`."""
    useful = now.step.recomputes or (now.step.trains and now.asked.size is not None)
    return now.sized and now.asked.recompute is not False and useful


def _deferral(now: Situation) -> bool:
    return now.settings.slices is not None and now.met(Cause.TOO_LARGE)


def _last_slices(now: Situation) -> bool:
    """The proof has failed on earlier batches, or one call was preferred. Neither speaks against this batch."""
    fresh = now.objection is None or now.objection.is_inherited
    return now.cuttable and now.step.mode != "manual" and not now.asked.recompute and fresh


def _unmeasured(now: Situation) -> bool:
    """Without `MicroBatch`, or where nothing else can be done, the batch runs as it would in stock Lightning."""
    if not now.sized:
        return not (now.settings.windows and now.step.trains)
    uncapped_piece = not now.cuttable and now.asked.cap is None
    return not now.met(Cause.OUT_OF_MEMORY) and (uncapped_piece or now.met(Cause.INTERNAL_ERROR))


def _saving(level: Saving, route: str, name: str, condition: Callable[[Situation], bool]) -> Rung:
    """An earlier rung again, with checkpointing or offloading."""

    def may_save(now: Situation) -> bool:
        return now.settings.slices is not None and now.step.trains and now.remedies.adds(level) and condition(now)

    suffix = "checkpointed" if level is Saving.CHECKPOINT else "offloaded"
    return Rung(f"{name}, {suffix}", route, may_save, Options(saving=level))


def _as_stock(now: Situation) -> bool:
    """Whether nothing that the user asked for needs the engine before memory runs out."""
    if now.rejected or now.settings.windows or now.asked.mask is not None:
        return False
    if now.step.gradients.weigh or now.step.sharded:
        return False
    return now.samples.count <= (now.asked.size or now.samples.count)


STOCK = Rung("whole", "whole", _as_stock, Options(measure=False, stock=True))
"""Comes before the ladder: Lightning runs the batch, with no trial."""

LADDER = (
    Rung("windows", "windows", _windows),
    Rung("trimmed slices", "accumulate", _trimming, Options(trim=True)),  # less work than the whole batch
    Rung("whole", "whole", _sized),
    Rung("slices", "accumulate", _slices),
    _saving(Saving.CHECKPOINT, "whole", "whole", _whole),
    Rung("recompute", "recompute", _recompute),
    Rung("deferred logits", "deferral", _deferral, drops_reserve=True),
    _saving(Saving.CHECKPOINT, "windows", "windows", _windows),
    _saving(Saving.CHECKPOINT, "accumulate", "slices", _slices),
    _saving(Saving.CHECKPOINT, "recompute", "recompute", _recompute),
    _saving(Saving.OFFLOAD, "windows", "windows", _windows),
    _saving(Saving.OFFLOAD, "accumulate", "slices", _slices),
    _saving(Saving.OFFLOAD, "whole", "whole", _whole),
    _saving(Saving.OFFLOAD, "recompute", "recompute", _recompute),
    Rung("slices, as a last resort", "accumulate", _last_slices, Options(insists=True, saving=Saving.OFFLOAD)),
    Rung("whole, unmeasured", "whole", _unmeasured, Options(measure=False)),
)
