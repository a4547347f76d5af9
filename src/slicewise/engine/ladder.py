"""The ways to run a batch. It takes the one that applies, is exact, fits, and is predicted to be quickest."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from slicewise.batch.one_piece import OnePiece
from slicewise.batch.samples import Samples
from slicewise.planning.norm_passes import asks_for_norm_passes
from slicewise.planning.planner import Planner
from slicewise.planning.remedies import Remedies
from slicewise.rejection import Cause, Rejection
from slicewise.routes.base import Variant
from slicewise.routes.recompute import TIMES
from slicewise.settings import Settings, SliceSettings
from slicewise.step.step import Step

_MANY_PASSES = 3  # times a plain step; a little more room can make batch norm in slices many times quicker
_SOME_PASSES, _MORE_ROOM = 2, 0.1  # optimizer state moves for less, if it takes this share of the room
_MOST_REPEATS = 64  # enough to halve any size down to one


@dataclass
class Situation:
    """One batch, and the rungs that have been rejected for it so far.

    Attributes:
        objection: The last reason found against calling the step on slices.
        retries: How often each rung has had to try again, for each reason.
    """

    settings: Settings
    step: Step
    samples: Samples
    planner: Planner
    rejected: list[Rejection] = field(default_factory=list)
    objection: Rejection | None = None
    retries: Counter[tuple[str, str]] = field(default_factory=Counter)

    def reject(self, rung: "Rung", rejection: Rejection) -> None:
        """Note why a rung was not taken. A repeat of the same reason adds nothing."""
        rejection = replace(rejection, route=rung.name)
        if rejection.cause is Cause.OUT_OF_MEMORY or rejection not in self.rejected:
            self.rejected.append(rejection)
        if rung.route == "accumulate" and rejection.rules_out_slices:
            self.objection = rejection

    def count_retry(self, rung: "Rung", reason: str) -> None:
        """A rung's plan has failed. One that learns nothing from that is ruled out, so every batch comes to an end."""
        self.retries[rung.name, reason] += 1
        if self.retries[rung.name, reason] == _MOST_REPEATS:
            self.reject(rung, Rejection(Cause.INTERNAL_ERROR, f"it has failed {_MOST_REPEATS} times because {reason}"))

    def rules_out(self, rung: "Rung") -> bool:
        """Whether a rung was rejected for a reason that neither another try nor more room would change."""
        own = (rejection for rejection in self.rejected if rejection.route == rung.name)
        return any(not rejection.allows_retry and rejection.cause is not Cause.TOO_LARGE for rejection in own)

    def met(self, cause: Cause) -> bool:
        """Whether any rung was rejected with this cause."""
        return any(rejection.cause is cause for rejection in self.rejected)

    @property
    def remedies(self) -> Remedies:
        """Checkpointing, offloading and deferred logits."""
        return self.planner.remedies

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
    """A variant of a route, the condition under which it is tried, and the least time that it can take."""

    name: str
    route: str
    variant: Variant
    condition: Callable[[Situation], bool]
    time: float = 1

    def applies(self, now: Situation) -> bool:
        """Whether to ask its route for a plan."""
        return self.condition(now) and not now.rules_out(self)


@dataclass(frozen=True)
class Relief:
    """A way to make room for good. It is used where its condition holds and no plan so far is within its `time`."""

    name: str
    applies: Callable[[Situation], bool]
    time: float = math.inf


def _windows(now: Situation) -> bool:
    return now.settings.windows is not None


def _whole(now: Situation) -> bool:
    return not (now.settings.windows and now.step.trains)


def _whole_checkpointed(now: Situation) -> bool:
    is_allowed = not now.asked.recompute and now.samples.count <= (now.asked.size or now.samples.count)
    return now.sized and is_allowed and now.remedies.can_save(now.step)


def _spares_many_slices(now: Situation) -> bool:
    return _whole_checkpointed(now) and now.cuttable and now.planner.has_slow_slices(now.step, now.samples)


def _may_slice(now: Situation) -> bool:
    return now.cuttable and now.step.mode != "manual" and not now.asked.recompute and now.objection is None


def _trimming(now: Situation) -> bool:
    return _may_slice(now) and now.asked.mask is not None


def _slices(now: Situation) -> bool:
    """Evaluation prefers one call of the step, which needs no second pass without a graph."""
    preferred = now.step.learns or now.step.transfer.streams or now.asked.recompute is False
    return _may_slice(now) and preferred and not now.met(Cause.BATCH_NORM)


def _recompute(now: Situation) -> bool:
    return now.sized and now.asked.recompute is not False


def _recompute_checkpointed(now: Situation) -> bool:
    return _recompute(now) and now.step.trains and now.remedies.activations.can_checkpoint


def _recompute_offloaded(now: Situation) -> bool:
    return _recompute(now) and now.step.trains and now.remedies.activations.can_offload


def _norm_passes(now: Situation) -> bool:
    """Unless the arguments ask for them, in which case the plain rungs of recompute make them already."""
    has_plain_norms = not now.step.norms.ghost and now.step.norms.any_active()
    return has_plain_norms and _recompute(now) and not asks_for_norm_passes(now.asked, now.samples)


def _blocks(now: Situation) -> bool:
    return _norm_passes(now) and now.step.trains and now.cuttable


def _offloaded_blocks(now: Situation) -> bool:
    return _blocks(now) and now.remedies.activations.can_offload


def _last_slices(now: Situation) -> bool:
    """The proof has failed on earlier batches, or one call was preferred. Neither speaks against this batch."""
    fresh = now.objection is None or now.objection.is_inherited
    return now.cuttable and now.step.mode != "manual" and not now.asked.recompute and fresh


def _is_short(now: Situation) -> bool:
    return now.settings.slices is not None and now.met(Cause.TOO_LARGE)


def _was_quick(now: Situation) -> bool:
    """The last batch needed no dear rung. What a CPU's libraries have taken since is not worth one."""
    return _is_short(now) and now.planner.last_time < TIMES[Variant.CHECKPOINTED]


def _is_crowded(now: Situation) -> bool:
    """Not one sample fits, and optimizer state that could move takes more than activations get.

    The rungs that are left would find out by many failed attempts that they need that room too.
    """
    return now.planner.refused is not None and _state_takes(now, share=1)


def _state_is_in_the_way(now: Situation) -> bool:
    """Batch norm would get clearly more room if optimizer state moved."""
    return _blocks(now) and _state_takes(now, _MORE_ROOM)


def _state_takes(now: Situation, share: float) -> bool:
    """Whether optimizer state that could move takes more than a share of what activations get."""
    updates = now.step.optimization.updates
    return updates is not None and updates.movable() > share * max(now.planner.room.measured(now.step), 0)


def _as_stock(now: Situation) -> bool:
    """Whether nothing that the user asked for needs the engine before memory runs out."""
    if now.rejected or now.settings.windows or now.asked.mask is not None:
        return False
    if now.step.gradients.weigh or now.step.sharded:
        return False
    return now.samples.count <= (now.asked.size or now.samples.count)


STOCK = Rung("whole", "whole", Variant.STOCK, _as_stock)
"""Comes before the ladder: Lightning runs the batch, with no trial."""

LADDER: tuple[Rung | Relief, ...] = (
    Rung("windows", "windows", Variant.PLAIN, _windows),
    Rung("trimmed slices", "accumulate", Variant.TRIMMED, _trimming),  # less work than the whole batch
    Rung("whole", "whole", Variant.PLAIN, _whole),
    Rung("whole, checkpointed", "whole", Variant.CHECKPOINTED, _spares_many_slices),
    Rung("slices", "accumulate", Variant.PLAIN, _slices),
    Rung("whole, checkpointed", "whole", Variant.CHECKPOINTED, _whole_checkpointed),
    Relief("defer logits", _is_short, TIMES[Variant.PLAIN]),
    Relief("offload optimizer state", _is_crowded),
    Rung("recompute", "recompute", Variant.PLAIN, _recompute, TIMES[Variant.PLAIN]),
    Relief("give up the reserve", _was_quick),
    Rung("blocks in slices", "recompute", Variant.BLOCKS, _blocks, TIMES[Variant.PLAIN]),
    Rung("blocks in slices, offloaded", "recompute", Variant.OFFLOADED_BLOCKS, _offloaded_blocks, TIMES[Variant.PLAIN]),
    Rung(
        "recompute, checkpointed",
        "recompute",
        Variant.CHECKPOINTED,
        _recompute_checkpointed,
        TIMES[Variant.CHECKPOINTED],
    ),
    Relief("offload optimizer state", _state_is_in_the_way, _SOME_PASSES),
    Relief("give up the reserve", _blocks, _MANY_PASSES),
    Rung("recompute, offloaded", "recompute", Variant.OFFLOADED, _recompute_offloaded, math.inf),
    Rung("recompute, with batch norm", "recompute", Variant.NORM_PASSES, _norm_passes, math.inf),
    Rung("slices, as a last resort", "accumulate", Variant.LAST_RESORT, _last_slices, math.inf),
    Relief("offload optimizer state", lambda _: True),
    Relief("give up the reserve", _is_short),
    Relief("distrust predictions", lambda _: True),
)
"""After a relief has made room, the search starts again from the top."""
