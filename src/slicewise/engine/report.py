"""How a batch ran."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from slicewise.batch.one_piece import known_count
from slicewise.engine.ladder import Situation
from slicewise.memory.units import readable
from slicewise.rejection import Rejection
from slicewise.replay.savings import Savings
from slicewise.routes.base import Execution, Outcome, Plan


@dataclass(frozen=True, kw_only=True)
class Report(Execution):
    """What really ran, and why. Its `route` is "refused" if nothing could. `str(report)` is a small table.

    Attributes:
        stage: "training", "validation", "test" or "predict".
        step: The global step.
        samples: The samples that were found in the batch; None if it cannot be cut.
        axes: The sample axis of each part of the batch that has one, by its dotted path.
        checkpointed: The blocks whose activations were recomputed in backward.
        offloaded: The most bytes of activations that were off the device at once.
        offloaded_state: The bytes of optimizer state that wait off the device.
        deferred: The output layers whose logits were deferred.
        budget: The bytes that training may hold; None while nothing needs measuring.
        memory: What takes them. "activations" is what is left for those.
        peak: The most bytes that such a batch has really held; None on a CPU where that was not measured.
        seconds: What "planning", "extra passes" and "transfers" have taken in all of this loader's batches so far.
        rejected: Each way to run the batch that was not taken or was given up, in order.
    """

    stage: str
    step: int
    samples: int | None
    axes: Mapping[str, int]
    checkpointed: tuple[str, ...]
    offloaded: int
    offloaded_state: int
    deferred: tuple[str, ...]
    budget: int | None
    memory: Mapping[str, int]
    peak: int | None
    seconds: Mapping[str, float]
    rejected: tuple[Rejection, ...]

    @classmethod
    def of(
        cls,
        situation: Situation,
        plan: Plan | None,
        outcome: Outcome | None,
        peak: int | None,
        seconds: Mapping[str, float],
    ) -> "Report":
        """The report of a batch that has run, or has been refused."""
        step, samples, memory = situation.step, known_count(situation.samples), {}
        room = situation.planner.room
        if room.held is not None and room.bytes is not None and math.isfinite(room.bytes):
            memory = {
                "weights": room.held.weights + room.held.gathered,
                "gradients": room.held.gradients + (room.held.gradient_set if step.learns else 0),
                "optimizer state": room.held.optimizer + room.held.optimizer_to_come,
                "batch": room.held.batch,
                "activations": max(0, int(room.bytes)),
            }
        savings, heads = savings_of(situation, plan), situation.remedies.heads
        return cls(
            **vars(outcome.execution if outcome else Execution("refused", ())),
            stage=step.source.stage,
            step=step.source.step,
            samples=samples,
            axes=MappingProxyType(situation.samples.axes if samples else {}),
            checkpointed=savings.checkpointed,
            offloaded=situation.remedies.activations.offloaded if savings.offloads else 0,
            offloaded_state=step.optimization.updates.offloaded if step.optimization.updates else 0,
            deferred=tuple(heads.layers) if heads else (),
            budget=int(room.total) if memory else None,
            memory=MappingProxyType(memory),
            peak=peak,
            seconds=MappingProxyType(dict(seconds)),
            rejected=tuple(situation.rejected),
        )

    def at(self, step: int) -> "Report":
        """The same for a later step, without the time that `dataclasses.replace` takes."""
        twin = object.__new__(Report)
        vars(twin).update(vars(self), step=step)
        return twin

    @property
    def size(self) -> int:
        """The most samples that ran at once; 0 if they are not known."""
        return max(self.sizes, default=0)

    def __str__(self) -> str:
        where = ", ".join(f"axis {axis} of `{path or 'batch'}`" for path, axis in list(self.axes.items())[:3])
        rows = [
            ("batch", f"{self.stage}, step {self.step}"),
            ("samples", f"{self.samples} ({where})" if self.samples else "not found"),
            ("route", self.route),
        ]
        if self.sizes:
            rows.append(
                ("slices", f"{len(self.sizes)} of up to {self.size} {'rows' if self.submodules else 'samples'}")
            )
        if self.submodules:
            rows.append(("sliced", listed(self.submodules)))
        if self.checkpointed:
            rows.append(("checkpointed", listed(self.checkpointed)))
        if self.offloaded:
            rows.append(("offloaded", readable(self.offloaded)))
        if self.offloaded_state:
            rows.append(("optimizer", f"{readable(self.offloaded_state)} of state offloaded"))
        if self.deferred:
            rows.append(("deferred", listed(self.deferred)))
        if self.budget is not None:
            shares = ", ".join(f"{name} {readable(size)}" for name, size in self.memory.items())
            rows.append(("budget", f"{readable(self.budget)}: {shares}"))
        if self.peak:
            rows.append(("peak", readable(self.peak)))
        if spent := [f"{activity} {seconds:.2f} s" for activity, seconds in self.seconds.items() if seconds]:
            rows.append(("time so far", ", ".join(spent)))
        rows += [("rejected", f"{r.route} ({r.cause.value}): {r.detail}") for r in self.rejected]
        return "\n".join(f"{name:<14}{text}" for name, text in rows)


def savings_of(situation: Situation, plan: Plan | None) -> Savings:
    """What a plan checkpoints and offloads, with what the user's arguments demand."""
    if plan is None or not situation.step.trains:
        return Savings()
    return plan.fit.savings or situation.remedies.activations.forced


def listed(names: Sequence[str], most: int = 4) -> str:
    """The first few of some names."""
    text = ", ".join(f"`{name}`" for name in names[:most])
    return f"{text} and {len(names) - most} more" if len(names) > most else text
