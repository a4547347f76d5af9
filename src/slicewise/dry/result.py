"""What a dry run has found, and how it is printed."""

from collections.abc import Mapping
from dataclasses import dataclass

from slicewise.memory.units import readable, spelled


@dataclass(frozen=True)
class Option:
    """One way to train.

    Attributes:
        memory: The least bytes for it, to be given to `MicroBatch(memory=...)`.
        route: As in the report.
        how: The route in words, with its slices and what is checkpointed, offloaded or deferred.
        slowdown: The time of the step and its backward pass, where stock's is 1.
        error: That of its gradient against stock's, relative; None if it could not be checked.
    """

    memory: int
    route: str
    how: str
    slowdown: float
    error: float | None


@dataclass(frozen=True)
class DryRunResult:
    """What a dry run has found. `str(result)` is what it prints.

    Attributes:
        samples: Those of the batch; None if it cannot be cut.
        stock: The bytes that stock Lightning needs; None if the device does not hold one sample's step.
        held: The bytes of that which are no activations, by what takes them.
        budget: The bytes of `memory`, or else of the device.
        largest_batch: About the most samples that would run whole in that.
        options: From the most memory to the least that trains.
        verdict: What the errors say, in words.
        is_least: False if less memory than the last option's was too slow to be tried to the end.
    """

    samples: int | None
    stock: int | None
    held: Mapping[str, int]
    budget: int
    largest_batch: int | None
    options: tuple[Option, ...]
    verdict: str
    is_least: bool

    @property
    def error(self) -> float | None:
        """The largest of the options' errors; None if none could be checked."""
        return max((option.error for option in self.options if option.error is not None), default=None)

    def __str__(self) -> str:
        batch = f"a batch of {self.samples}" if self.samples else "a batch that cannot be cut"
        lines = [f"slicewise: a dry run of {batch}", *self._of_stock(), "", "   memory  slowdown  error  route"]
        for option in self.options:
            error = "-" if option.error is None else f"{option.error:.0e}" if option.error else "0"
            lines.append(f"{spelled(option.memory):>9}{option.slowdown:>9.1f}x{error:>7}  {option.how}")
        least = spelled(self.options[-1].memory)
        pace, less = ("", "") if self.is_least else (" at a useful speed", ", and less may train very slowly")
        advice = f'The least that trains{pace} is `MicroBatch(memory="{least}")`{less}.'
        advice += " Batches with longer samples need more."
        return "\n".join([*lines, "", self.verdict, advice])

    def _of_stock(self) -> list[str]:
        if self.stock is None:
            return ["Stock Lightning needs more than the device has, so slowdowns are against the quickest row."]
        parts = {**self.held, "activations and temporaries": max(self.stock - sum(self.held.values()), 0)}
        largest_first = sorted(((size, name) for name, size in parts.items() if size), reverse=True)
        lines = [f"Stock Lightning needs {readable(self.stock)}:"]
        lines += [f"{readable(size):>12}  {name}" for size, name in largest_first]
        if self.largest_batch:
            about = self.largest_batch - self.largest_batch % 10 ** max(len(str(self.largest_batch)) - 2, 0)
            lines.append(f"A batch of about {about:,} would run whole in {readable(self.budget)}.")
        elif self.largest_batch == 0:
            lines.append(f"Not one sample would run whole in {readable(self.budget)}.")
        return lines
