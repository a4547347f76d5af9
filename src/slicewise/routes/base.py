"""What the engine asks of a route, and what it gets back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from torch import Tensor

from slicewise.batch.samples import Samples
from slicewise.rejection import Rejection
from slicewise.replay.savings import Savings
from slicewise.routes.remedies import Saving
from slicewise.step.cut import Cut
from slicewise.step.result import StepResult
from slicewise.step.rollback import Rollback
from slicewise.step.step import Step


@dataclass(frozen=True)
class Options:
    """What a rung of the ladder asks of its route.

    Attributes:
        trim: Drop each slice's padding.
        insists: Try slices although the proof has failed on earlier batches.
        saving: How far to shrink the activations, if the route does not fit as it is.
        measure: Run only what is predicted to fit.
        stock: No trial has come before, so the step must not do what cannot be undone.
    """

    trim: bool = False
    insists: bool = False
    saving: Saving = Saving.NONE
    measure: bool = True
    stock: bool = False


@dataclass(frozen=True)
class Plan:
    """One way to run a batch.

    Attributes:
        route: The route.
        options: What the rung asked.
        cut: The slices.
        savings: What to checkpoint and offload; None if the route fits without.
        size: Under recompute, the samples' worth of rows in a slice. It may be a fraction.
        unmeasured: Why it is not known whether the plan keeps to the budget.
    """

    route: "Route"
    options: Options
    cut: Cut
    savings: Savings | None = None
    size: float = 0
    unmeasured: str | None = None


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

    def forget(self) -> None:  # noqa: B027
        """The step's work has changed, so what was measured no longer holds."""

    @abstractmethod
    def plan(self, step: Step, samples: Samples, options: Options) -> Plan | Rejection | None:
        """How this route would run the batch, or why it cannot. None if it has nothing to offer this batch."""

    @abstractmethod
    def run(self, step: Step, plan: Plan, start: Rollback, scope: ExitStack) -> Outcome:
        """Run the batch. Raises `Rejected` if that would not be exact.

        A route may leave backward to the training loop. What must surround that goes on the `scope`.
        """

    @abstractmethod
    def update(self, plan: Plan, failure: Rejection | None) -> None:
        """Learn from a run. After running out of memory, the next plan must need less, or be a rejection."""
