"""What a step would need under each remedy, for the message of a refusal."""

import math
from dataclasses import dataclass

from slicewise.planning.blame import largest_part
from slicewise.planning.choice import Chooser
from slicewise.planning.forecast import Forecast
from slicewise.planning.planner import Probe
from slicewise.planning.profile import Recorder
from slicewise.replay.manager import Activations


@dataclass(frozen=True)
class Needs:
    """The peak bytes of activations: as they are, with the best checkpointing, and with offloading too.

    `largest` names the submodule that needs most; None stands for the step's own code.
    """

    plain: float
    checkpointed: float
    offloaded: float
    largest: str | None


def needs(activations: Activations, probe: Probe, limit: float, gradients: int = 0) -> Needs:
    """Find them from one run, which itself takes the least memory possible and at most `limit`.

    If the probe counts gradients, `gradients` is their bytes, and the needs are those beyond them.
    """
    recorder = Recorder(activations.module, activations.device)
    recorder.profile.floor = list(probe(recorder.recording(), limit).trace)
    forecast = Forecast(recorder.profile)
    chooser = Chooser(forecast, None, activations.guards.allows)
    savings, checkpointed = chooser.lowest(0)
    largest = largest_part(forecast, forecast.spans(savings.blocks))
    peaks = chooser.plain.peak, checkpointed, chooser.lowest(math.inf)[1]
    plain, checkpointed, offloaded = (max(peak - gradients, 0) for peak in peaks)
    return Needs(plain, checkpointed, offloaded, largest)
