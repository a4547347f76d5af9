"""Checks that a step does not notice when padding is dropped."""

from typing import Any

import torch
from torch import Tensor

from slicewise.batch.samples import copied
from slicewise.batch.trim import Padding
from slicewise.engine.auditor import audit_trial
from slicewise.engine.job import Job, is_differentiable
from slicewise.loss.compare import Sketch, tolerance
from slicewise.memory.oom import is_out_of_memory
from slicewise.state import gradients
from slicewise.state.trial import no_autocast


def trimming_is_harmless(job: Job, padding: Padding, count: int) -> bool | None:
    """Compare a few samples with and without their padding. None if this batch cannot tell."""
    order = padding.longest_first()
    # The shortest samples lose the most padding, but may have nothing to score.
    for indices in (order[-count:], order[len(order) // 2 :][:count]):
        if not any(padding.dropped(indices)):
            continue
        for autocast in (False, True):
            try:
                with audit_trial(job, autocast) as running, job.norms.fixed():
                    padded = _gradient(job, padding.samples.take(indices))
                    running.rewind()
                    trimmed = _gradient(job, padding.take(indices).batch)
                    bound = tolerance(job.module, job.device)
            except Exception as error:
                if autocast:
                    return None if is_out_of_memory(error) else False
                continue
            if padded.any() and padded.isfinite().all():
                return bool((padded - trimmed).norm() <= bound * padded.norm())
            break
    return None


def _gradient(job: Job, part: Any) -> Tensor:
    loss, sketch = job.call(job.feeder.send(copied(part))).loss, Sketch()
    if is_differentiable(loss):
        with no_autocast(job.device), gradients.consumed(job.leaves, sketch.add):
            torch.autograd.backward(loss, retain_graph=True)
    return sketch.take(len(job.leaves))
