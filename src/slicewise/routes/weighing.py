"""Finds what the loss of a whole batch is a mean over, so that ranks can be weighed."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from slicewise.proof import ranks
from slicewise.proof.arguments import give
from slicewise.proof.proof import Proof, Prover
from slicewise.proof.run import Extent
from slicewise.proof.summaries import Summaries
from slicewise.proof.trace import Trace
from slicewise.proof.tracer import Function
from slicewise.proof.whole import LOSS
from slicewise.routes.reduction import Declared
from slicewise.step.cut import Cut
from slicewise.step.result import StepResult, is_differentiable
from slicewise.step.step import Step


class Weighing:
    """Traces one call of the step for its totals. The samples need not be independent."""

    def __init__(self, prover: Prover, declared: Declared | None) -> None:
        self._prover, self._declared = prover, declared
        self._summaries: Summaries | None = None

    def call(self, step: Step, cut: Cut, batch: Any) -> tuple[StepResult, Callable[[], list[float] | None]]:
        """The result of the step on a batch that has arrived, and what then gives its denominators."""
        samples, results = cut.samples, list[StepResult]()
        if self._declared:
            weight = None if self._declared.is_sum else [self._declared.weight(batch, samples.count)]
            return step.call(batch, step.function.compiled), lambda: weight

        def function(own: Any, call: Callable[[Any], StepResult], trace: Trace) -> dict[str, Any]:
            give(trace, own, samples)
            result = call(own)
            results[:] = results or [result]
            return {"loss": result.loss if is_differentiable(result.loss) else None}

        @contextmanager
        def probe(size: int) -> Iterator[Function]:
            with step.trial(), step.norms.silent(size):
                part = step.part(samples, [index % samples.count for index in range(size)])
                yield partial(function, part, step.call_on_part)

        self._summaries = self._summaries or Summaries(step.module.modules(), (), by_position=False)
        proof = Proof(self._prover, step.device, [Extent(samples.count)], cut.constraints, False, self._summaries)
        run = proof.follow(partial(function, batch, step.call), probe)
        run.without_graph()

        def denominators() -> list[float] | None:
            with closing(proof):
                if run.node(LOSS) is None:
                    self._summaries = None  # a submodule may have come to compute a part of the loss
                    return None
                proof.certify(force=True)
                proof.probes.remember()
                return ranks.denominators(proof)

        return results.pop(), denominators
