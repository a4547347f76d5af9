"""What the engine tells the user: how batches run, and where they differ from stock Lightning."""

import traceback

from slicewise.batch.one_piece import OnePiece
from slicewise.engine.ladder import Situation
from slicewise.engine.report import Report, listed, savings_of
from slicewise.errors import DoesNotFit, Notices, SlicingError
from slicewise.rejection import Cause, Rejection
from slicewise.replay.savings import Savings
from slicewise.routes.base import Plan
from slicewise.step.step import Step

_SLOW = "slow"


def announce(report: Report, situation: Situation, plan: Plan, notices: Notices) -> None:
    """Say once how batches run, and warn of whatever differs from stock Lightning."""
    savings, asked = savings_of(situation, plan), situation.asked
    _say_route(report, situation, savings, notices)
    activations = situation.remedies.activations
    for reason in activations.refusals.reasons.values() if activations.forced.blocks else ():
        notices.info(reason)
    if report.route == "recompute" and asked.size and not report.submodules and not savings:
        notices.warn(
            f"`size={asked.size}` saves no memory in {report.stage}: the step must see all samples at once, because "
            f"{why_once(situation)}, and no submodule could run slice by slice. Set `memory` in place of `size`, "
            "which lets activations be checkpointed."
        )
    if not notices.has_said(_SLOW) and (advice := plan.route.advice(plan)):
        notices.warn(advice, key=_SLOW)
    for rejection in situation.rejected:
        if rejection.cause is Cause.USES_PADDING and situation.step.learns:
            notices.warn(f"`trim_padding` is switched off: {rejection.detail}.")


def _say_route(report: Report, situation: Situation, savings: Savings, notices: Notices) -> None:
    deferred = bool(report.deferred) and situation.settings.heads is None
    if report.route == "whole" and not savings and not deferred:
        return
    loader = situation.step.source.loader
    kind = report.route, len(report.sizes) > 1, bool(savings.blocks), savings.offloads, deferred
    key = str((report.stage, loader, kind))
    if notices.has_said(key):
        return
    remedies = [savings.describe()] if savings else []
    remedies += [f"the logits of {listed(report.deferred)} deferred"] if deferred else []
    batch = f"a batch of {report.samples}" if report.samples else "a batch that cannot be cut"
    how = _how(report, situation) + (f", with {' and '.join(remedies)}" if remedies else "")
    notices.info(f"{report.stage}: {batch} runs {how}.", key=key)


def _how(report: Report, situation: Situation) -> str:
    slices = f"{len(report.sizes)} slices of up to {report.size}"
    if report.route == "whole":
        return "whole"
    if report.route == "windows":
        scored = "the end of each sequence is" if report.scores_end else "every step is"
        text = f"in windows of {report.window} steps and {slices if len(report.sizes) > 1 else 'one slice'}"
        if situation.step.trains:
            is_full = situation.settings.windows and situation.settings.windows.full
            text += ", with the full gradient" if is_full else ", with the gradient truncated at each window's start"
        return f"{text} ({scored} scored)"
    if report.route == "recompute":
        submodules = _submodules(report, situation.step.trains)
        return f"in one call of the step, with {submodules}, because {why_once(situation)}"
    text = "whole, without the padding that all its samples have"
    if len(report.sizes) > 1:
        text = f"as {slices}" + (", sorted by length and without their padding" if report.trimmed else "")
    if report.route == "counted slices":
        text += ", after a counting pass, since the weights of its terms depend on the whole batch"
    return text


def _submodules(report: Report, trains: bool) -> str:
    text = "no submodule that could be sliced"
    if report.submodules:
        cuts_samples = report.samples == 1 or report.size > (report.samples or report.size)
        size = f"{report.size}{' tokens or other rows' * cuts_samples}"
        text = f"{listed(report.submodules)} in slices of up to {size}" + " and again in backward" * trains
        if cuts_samples:  # that attention mixes those is no news
            return text
    return text + "".join(f" (`{name}` runs whole: {why})" for name, why in list(report.whole_submodules.items())[:1])


def why_once(situation: Situation) -> str:
    """Why the step is not called on slices."""
    if situation.step.mode == "manual":
        return "it uses manual optimization"
    if isinstance(situation.samples, OnePiece):
        return "no samples could be found in its batch"
    if situation.objection:
        return situation.objection.detail
    if situation.asked.recompute:
        return "`recompute` asks for that"
    if situation.met(Cause.BATCH_NORM):
        return "batch norm mixes the samples"
    if not situation.step.learns:
        return "evaluation prefers that to slices of the step"
    shared = situation.samples.large_shared(situation.samples.batch)
    return "one sample does not fit" + (f" beside {listed(shared)}, which all samples share" if shared else "")


def too_late(step: Step, failure: Rejection) -> SlicingError:
    """Say that an attempt failed in a step that cannot be run again."""
    done = "communicated with other ranks" if step.collectives.count else "updated its weights"
    if not failure.is_shortage:
        return SlicingError(f"The batch must be run again, because {failure.detail}, but the step has {done}.")
    return DoesNotFit(
        f"Memory ran out after the step had {done}, so it cannot be run again in smaller slices. Leave more room "
        "with `MicroBatch(memory=...)`, or set a smaller `size`."
    )


def internal_error(error: BaseException) -> str:
    """Own up to an error in slicewise."""
    return (
        "This is a bug in slicewise, not in your module; please report it. The batch takes another route.\n"
        + "".join(traceback.format_exception(type(error), error, error.__traceback__, limit=-4))
    )
