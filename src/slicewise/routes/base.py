"""What the engine asks of a route, and what it gets back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum, auto

from torch import Tensor

from slicewise.batch.samples import Samples
from slicewise.planning.planner import Fit
from slicewise.rejection import Rejection
from slicewise.step.cut import Cut
from slicewise.step.result import StepResult
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step


class Variant(Enum):
    """What a rung of the ladder asks of its route."""

    PLAIN = auto()
    STOCK = auto()  # no trial has come before, so the step must not do what cannot be undone
    TRIMMED = auto()  # without each slice's padding
    CHECKPOINTED = auto()
    OFFLOADED = auto()
    BLOCKS = auto()  # only some blocks are sliced, with their batch norm, and the others are checkpointed
    OFFLOADED_BLOCKS = auto()
    NORM_PASSES = auto()  # the outermost submodules are sliced, with all their batch norm
    LAST_RESORT = auto()  # although the proof has failed on earlier batches


@dataclass(frozen=True)
class Plan:
    """One way to run a batch.

    Attributes:
        route: The route.
        variant: What the rung asked.
        fit: The slices and the savings.
        size: Under recompute, the samples' worth of rows in a slice. It may be a fraction.
        outside: Under recompute, what learns from running out of memory outside the slices.
    """

    route: "Route"
    variant: Variant
    fit: Fit
    size: float = 0
    outside: Fit | None = None

    @property
    def cut(self) -> Cut:
        """The slices."""
        return self.fit.cut


@dataclass(frozen=True)
class Execution:
    """What really ran.

    Attributes:
        route: "whole", "slices", "counted slices", "recompute" or "windows".
        sizes: The samples in each slice.
        trimmed: Padding was dropped.
        submodules: Under recompute, those that ran slice by slice.
        whole_submodules: Those that could not, with the reason.
        window: The time steps in a window.
        scores_end: In windows, only the end of each sequence is scored.
    """

    route: str
    sizes: tuple[int, ...]
    trimmed: bool = False
    submodules: tuple[str, ...] = ()
    whole_submodules: Mapping[str, str] = field(default_factory=dict)
    window: int | None = None
    scores_end: bool = False


@dataclass
class Outcome:
    """A batch that has run.

    Attributes:
        result: The result of the whole batch.
        execution: How it ran.
        seed: If backward has run, the gradient that it started from. The sums are then in `.grad`.
        denominators: What each term of the loss is a mean over, if that is known.
    """

    result: StepResult
    execution: Execution
    seed: Tensor | None = None
    denominators: list[float] | None = None


class Route(ABC):
    """A way to run batches. There is one instance for each stage and loader, and it owns what it learns."""

    def begin(self, step: Step, samples: Samples) -> None:  # noqa: B027
        """A new batch has come, whichever route will run it."""

    @abstractmethod
    def plan(self, step: Step, samples: Samples, variant: Variant) -> Plan | Rejection | None:
        """How this route would run the batch, or why it cannot. None if it has nothing to offer this batch."""

    @abstractmethod
    def run(self, step: Step, plan: Plan, start: Rollback, scope: ExitStack) -> Outcome:
        """Run the batch. Raises `Rejected` if that would not be exact.

        A route may leave backward to the training loop. What must surround that goes on the `scope`.
        """

    def advice(self, plan: Plan) -> str | None:
        """After a run: if it was slow, by how much, and what would be quicker."""
        return None

    def update(self, plan: Plan, failure: Rejection | None) -> None:
        """Learn from a run. After running out of memory, the next plan must need less, or be a rejection."""
        plan.fit.learn(failure)
