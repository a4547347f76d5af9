"""Says why no route can run a batch, what it would need, and what would help."""

import math
from contextlib import suppress

from slicewise.batch.one_piece import OnePiece
from slicewise.batch.samples import Samples
from slicewise.engine.ladder import Situation
from slicewise.engine.messages import why_once
from slicewise.engine.report import Report
from slicewise.errors import DoesNotFit, SlicingError
from slicewise.layers.recurrent import RECURRENT
from slicewise.memory import device as devices
from slicewise.memory.units import readable
from slicewise.planning.planner import Planner
from slicewise.planning.profiles import Needs
from slicewise.planning.room import holdings
from slicewise.rejection import Cause

_RAISE_CAP = "raise `memory`"


class CapTooLow(DoesNotFit):
    """A refusal that lacks its figure for `memory`. Dry fits can find that once the batch has been closed."""

    def with_figure(self, memory: str | None, stage: str, is_rough: bool) -> DoesNotFit:
        """The refusal for the user. Without a figure, the batch does not fit the device under any cap."""
        cure = f'{_RAISE_CAP} to "{memory}"' + ("" if stage == "training" else f", which is enough for {stage}")
        cure += " (less may do, and `DryRun` finds the least)" if is_rough else ""
        error = DoesNotFit(str(self).replace(_RAISE_CAP, cure if memory else "use a device with more memory", 1))
        error.__cause__ = self.__cause__
        return error


def refusal(report: Report, situation: Situation, planner: Planner) -> SlicingError:
    """The error for a batch that every rung has rejected."""
    error: SlicingError
    if situation.asked.recompute is False and situation.objection:
        error = SlicingError(
            f"Slices would not give the result of the whole batch, because {why_once(situation)}, and "
            '`recompute=False` rules out the route that would. Use `recompute="auto"`'
            + "".join(f"; or, {cure}" for cure in _vouching(situation))
            + "."
        )
    else:
        has_figure = _cap_binds(planner) and not situation.step.sharded  # no rank could run a dry fit alone
        error = (CapTooLow if has_figure else DoesNotFit)(_does_not_fit(report, situation, planner))
    error.__cause__ = next((rejection.error for rejection in reversed(report.rejected) if rejection.error), None)
    return error


def _does_not_fit(report: Report, situation: Situation, planner: Planner) -> str:
    """The cause, the cures, and then the figures."""
    step, samples, finest = situation.step, situation.samples, planner.refused
    sliceable = step.mode != "manual" and not situation.asked.recompute and situation.objection is None
    sliceable &= not situation.met(Cause.BATCH_NORM)
    if finest and (sliceable or samples.count == 1 or situation.settings.windows) and not isinstance(samples, OnePiece):
        samples = finest.samples.subset(max(finest.slices, key=finest.samples.load))
        cause = [_smallest_slice(situation, samples.count), *_large_shared_leaf(samples)]
    else:
        sliceable, cause = False, [_why_not_in_slices(situation)]
    room, held = planner.room.measured(step), planner.room.held or holdings(step)
    model = held.weights + held.gathered + (held.gradient_set if step.trains else 0)
    fixed = model + held.optimizer + held.optimizer_to_come
    if model > planner.room.total:
        cause = ["The weights and their gradients do not fit." if step.trains else "The weights do not fit."]
    elif fixed > planner.room.total:
        cause = ["The optimizer's state does not fit."]
    need = _needs(situation, samples, planner)
    sentences = [
        *cause,
        f"To make room, {'; or '.join(_cures(situation, planner, need, sliceable))}.",
        f"Weights, gradients and optimizer state take {readable(fixed + held.gradients)} and the batch "
        f"{readable(held.batch)} of the {readable(planner.room.total)} budget, which after a margin leaves "
        f"{readable(max(room, 0))} for the step.",
    ]
    if report.offloaded_state:
        sentences.append(f"That is without the {readable(report.offloaded_state)} of state that is offloaded.")
    if held.copies:
        sentences.append(
            f"A copy of the weights and buffers that the step edits takes {readable(held.copies)}; a moving average "
            "that is updated in `on_train_batch_end` needs none."
        )
    if need is not None:
        sentences.append(_what_is_needed(situation, need, room))
    return " ".join([*sentences, *_found(report), "`MicroBatch.report` lists the routes that were tried."])


def _cap_binds(planner: Planner) -> bool:
    return planner.room.total == planner.room.cap


def _found(report: Report) -> list[str]:
    if report.samples is None:
        return []
    path, axis = next(iter(report.axes.items()))
    where = f"axis {axis} of `{path}`" if path else f"axis {axis}"
    return [f"The batch has {report.samples} {'sample' if report.samples == 1 else 'samples'} ({where})."]


def _large_shared_leaf(samples: Samples) -> list[str]:
    """Name a tensor that is not cut, if it is most of the smallest slice."""
    large = samples.large_shared(samples.take(range(samples.count)))
    return [f"`{path}` has another length, so each slice gets all of it." for path in large]


def _smallest_slice(situation: Situation, count: int) -> str:
    norms = situation.step.norms
    if count == 1:
        return "One sample does not fit."
    if norms.ghost and norms.any_active():
        return f"One ghost group of {count} samples does not fit."
    return (
        f"{count} samples do not fit, and batch norm, `multiple_of` or a shorter loader forbids a slice of one sample."
    )


def _why_not_in_slices(situation: Situation) -> str:
    if isinstance(situation.samples, OnePiece):
        return f"The batch does not fit, and no samples were found in it. {situation.samples.reason}"
    return f"The batch does not fit, and the step must see all its samples at once, because {why_once(situation)}."


def _needs(situation: Situation, samples: Samples, planner: Planner) -> Needs | None:
    """Measure what the samples need. The cap is lifted for that, but not the device's own limit."""
    step = situation.step
    if situation.settings.windows or situation.settings.is_dry:
        return None
    with suppress(Exception):  # the step's own error, or a real shortage, is already in the report
        limit = devices.available(step.device) / 2 if step.device.type == "cpu" else math.inf
        gradients = planner.room.shared_with_gradients(step) if samples.count == situation.samples.count else 0
        return planner.needs(step, samples, limit, gradients)
    return None


def _what_is_needed(situation: Situation, need: Needs, room: float) -> str:
    part = f"`{need.largest}`" if need.largest else "the step's own code"
    is_weight = need.largest in dict(situation.step.module.named_parameters())
    where = f", the largest part in {'gradients of ' * is_weight}{part}"
    if need.plain <= room:
        return f"The step needs {readable(need.plain)}, yet memory ran out: something else may be using the device."
    if situation.remedies.activations.can_checkpoint and need.checkpointed < 0.95 * need.plain:
        return f"With all that can be checkpointed, the step still needs {readable(need.checkpointed)}{where}."
    return f"The step needs {readable(need.plain)}{where}."


def _cures(situation: Situation, planner: Planner, need: Needs | None, sliceable: bool) -> list[str]:
    """Only what is known to help."""
    step, activations, budget = situation.step, situation.remedies.activations, planner.room
    room, cures = planner.room.measured(step), []
    if need is not None and need.plain > room:
        whole_allowed = sliceable or situation.samples.count <= (situation.asked.size or situation.samples.count)
        if need.checkpointed <= room and not activations.can_checkpoint:
            cures.append('set `checkpoint_activations="auto"`, which would fit')
        elif need.checkpointed <= room and (situation.asked.recompute or not whole_allowed):
            cures.append("leave `size` and `recompute` automatic, so that the whole batch can be checkpointed")
        elif need.offloaded <= room and not activations.can_offload and step.trains:
            cures.append('offload, which would fit: set `offload_dir`, and leave `offload_activations="auto"`')
    if _cap_binds(planner):
        cures.append(_RAISE_CAP)
    held, updates = budget.held or holdings(step), step.optimization.updates
    needed = 0 if need is None else need.checkpointed if activations.can_checkpoint else need.plain
    if updates and room < needed < room + held.optimizer + held.optimizer_to_come:
        cures += [cure for cure in updates.cures() if not any("`offload_dir`" in given for given in cures)]
    if room <= 0 and step.trains and not step.sharded and holdings(step).batch < budget.total / 4:
        cures.append("shard weights and optimizer state over several devices with `SlicedFSDPStrategy()`")
    if step.norms.ghost and step.norms.any_active() and sliceable:
        cures.append("lower `GhostBatchNorm(size=...)`")
    if situation.settings.windows:
        cures.append("lower the `steps` of `TruncatedBPTT`")
    elif need is not None and need.largest and _is_recurrent(situation, need.largest):
        cures.append('add `TruncatedBPTT(steps)`, which truncates the gradient unless `gradient="full"`')
    if holdings(step).batch > budget.total / 4 and sliceable:
        cures.append("keep the batch on the host with `SlicedStrategy()`")
    if situation.met(Cause.BATCH_NORM) and situation.asked.recompute is False:
        cures.append('set `recompute="auto"`, which lets batch norm run in slices')
    if situation.met(Cause.BATCH_NORM) and not situation.settings.is_dry and (group := _ghost_size(situation, planner)):
        cures.append(f"add `GhostBatchNorm({group})`, which fits, and normalises groups of {group} samples")
    if step.norms.synced():
        cures.append("do without SyncBatchNorm, since only plain batch norm can run in slices")
    cures += _vouching(situation)
    if situation.objection and situation.objection.cause is Cause.CHANGES_STATE and step.mode != "manual":
        cures.append(
            'set `reduction="mean"`, if the loss is a mean over samples and the step may change the module once for '
            "each slice"
        )
    if not sliceable and not isinstance(situation.samples, OnePiece):
        cures.append(
            "use a smaller batch; if the loss takes the memory, compute it with `slicewise.functional.map_slices`"
        )
    return cures or ["use smaller samples, a smaller model or lower precision"]


def _vouching(situation: Situation) -> list[str]:
    name = next((rejection.unfollowed for rejection in situation.rejected if rejection.unfollowed), None)
    return [f'if `{name}` treats samples independently, say so with `independent=["{name}"]`'] if name else []


def _ghost_size(situation: Situation, planner: Planner) -> int | None:
    """A power of two of samples that fits with room for any remainder, which joins the last group."""
    with suppress(Exception):  # the step's own error is already in the report
        limit, count = planner.limit(situation.step, situation.samples), situation.samples.count
        sizes = (2**power for power in range(limit.bit_length() - 1, 0, -1))
        pairs = 2 if limit == 2 and count % 2 == 0 else None
        return next((size for size in sizes if 2 * size - 1 <= limit and size < count), pairs)
    return None


def _is_recurrent(situation: Situation, name: str) -> bool:
    return any(isinstance(layer, RECURRENT) for path, layer in situation.step.module.named_modules() if path == name)
