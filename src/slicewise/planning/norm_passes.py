"""Plans for plain batch norm in slices, and says what it costs. The whole batch would not fit in a profile."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from slicewise.batch.samples import Samples
from slicewise.memory.oom import release
from slicewise.memory.units import readable
from slicewise.planning.backoff import Backoff
from slicewise.planning.planner import Fit, Planner, work
from slicewise.planning.profile import Recorder
from slicewise.planning.profiles import FORWARD
from slicewise.planning.sliced_blocks import SlicedBlocks, extra_passes
from slicewise.replay.chains import Chains
from slicewise.replay.savings import Savings
from slicewise.settings import SliceSettings
from slicewise.step.cut import Cut
from slicewise.step.step import Step

_PROFILED = 4, 2  # samples, if they fit
_LARGEST_SLICE = 1 / 4  # of the batch; fewer slices would save next to no time
_SLOW = 2  # times a plain step
_HEADROOM = 1.5  # over a prediction, for the memory that is advised


def asks_for_norm_passes(asked: SliceSettings, samples: Samples) -> bool:
    """Whether the arguments demand slices of submodules, so that those with batch norm are sliced at any cost."""
    return bool(asked.submodules) or samples.count > (asked.size or samples.count)


class NormPlanner:
    """Knows the blocks of one loader's step from a few samples."""

    def __init__(self, planner: Planner, chains: Chains) -> None:
        self._planner, self._chains = planner, chains
        self._blocks: SlicedBlocks | None = None  # there are none if the step fails on so few samples
        self._trained: object = None  # what the step trained when it was profiled
        self._work = 1.0  # the size of those samples

    def profile(self, step: Step, cut: Cut) -> None:
        """Look at the step, if it trains plain batch norm and has not been seen to train these layers."""
        planner, room, norms = self._planner, self._planner.room, step.norms.active()
        trained = norms, [leaf.requires_grad for leaf in step.gradients.leaves]
        if trained == self._trained or not (norms and step.trains) or step.norms.ghost:
            return
        limit = math.inf if room.bytes is None else room.bytes + room.before_gradients(step)
        self._blocks, self._trained = None, trained
        for few in _PROFILED:
            least = max(cut.constraints.least, min(planner.size or few, few))
            count = min(cut.samples.count, replace(cut.constraints, least=least).smallest)
            recorder = Recorder(step.module, step.device)
            with suppress(Exception), planner.remedies.activations.applied(Savings()):  # a real fault shows again
                planner.probes.measure(step, cut.samples, recorder.recording(), limit, count)
                self._blocks, self._work = SlicedBlocks(step.module, recorder.profile), work(cut.samples, count)
            release(step.device)
            if self._blocks:
                return

    def fits(self, step: Step, whole: Fit, offload: bool) -> list[tuple[Fit, float]]:
        """The plans within the room and the ceiling of `whole`, the quickest first, each with the size of a slice."""
        planner, samples, room = self._planner, whole.cut.samples, self._planner.room.measured(step)
        self.profile(step, whole.cut)
        if (blocks := self._blocks) is None:
            return []
        most, scale = planner.remedies.most(step, offload), self._scale(samples)
        plans = blocks.plans(most.offloads, frozenset(self._chains.broken))
        thinnest = 1 / samples.count if samples.count > 1 else 0  # a slice holds a sample, unless there is only one
        peaks = [scale * max(plan.peak, plan.held + thinnest * plan.width) for plan in plans]
        backoff, lowest = whole.backoff or Backoff(), min(peaks, default=0)
        # A ceiling rises again only from a plan that has run, so it must not fall below them all.
        ceiling = min(room, backoff.ceiling if backoff.rules_out(lowest) else max(backoff.ceiling, lowest))
        found: list[tuple[Fit, float]] = []
        for plan, peak in zip(plans, peaks, strict=True):
            if peak <= ceiling:
                checkpointed = plan.checkpointed if planner.remedies.activations.can_checkpoint else most.blocks
                savings = replace(most, blocks=checkpointed, norm_passes=True, sliced=plan.sliced)
                share = min((room / scale - plan.held) / max(2 * plan.width, 1), _LARGEST_SLICE)
                size = int(share * samples.count) or (1 if samples.count > 1 else _LARGEST_SLICE)
                overhead = samples.count / size * blocks.overhead(plan.norms, scale)
                found.append((replace(whole, savings=savings, time=plan.time, overhead=overhead, size=peak), size))
        return sorted(found, key=lambda pair: pair[0].total_time)

    def advice(self, fit: Fit, size: float, norm_calls: Mapping[str, int]) -> str | None:
        """What to say if slices of some size are slow, given the calls of batch norm in each sliced submodule."""
        blocks, samples, room = self._blocks, fit.cut.samples, self._planner.room
        if not (norm_calls and blocks and blocks.plain):
            return None
        passes = sum(blocks.share(name) * extra_passes(norms) for name, norms in norm_calls.items())
        time = fit.time if fit.savings and fit.savings.sliced else 1 + FORWARD * passes
        scale = self._scale(samples)
        time += samples.count / size * blocks.overhead(norm_calls.values(), scale)
        if time <= _SLOW:
            return None
        quick = (
            max(plan.peak, plan.held + _LARGEST_SLICE * plan.width)
            for plan in blocks.plans(False, frozenset(self._chains.broken))
            if plan.time + blocks.overhead(plan.norms, scale) / _LARGEST_SLICE <= _SLOW
        )
        enough = scale * min(_HEADROOM * min(quick, default=math.inf), blocks.plain)
        if room.bytes is None or asks_for_norm_passes(self._planner.settings, samples):
            memory = f"Automatic `size` and `recompute`, with about {readable(enough)} for activations,"
            group = max(2, int(size))
        else:
            memory = f"A `memory` of about {readable(room.total - room.bytes + enough)}"
            fitting = samples.count * room.bytes / (_HEADROOM * scale * blocks.plain)
            group = max(2, 2 ** int(fitting).bit_length() // 2)
        return (
            "Batch norm runs in slices with the statistics of the whole batch, so a step is predicted to take "
            f"{time:.1f} times as long as in stock Lightning. {memory} would make that less than twice. "
            f"`GhostBatchNorm({group})` would cost next to nothing, but normalises groups of {group} samples."
        )

    def _scale(self, samples: Samples) -> float:
        return work(samples, samples.count) / self._work
