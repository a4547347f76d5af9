"""The course of a dry run: measure stock Lightning, find the least memory, and try some caps in between."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from slicewise.batch.one_piece import known_count
from slicewise.dry.fits import LONG, PRECISION, DryFits
from slicewise.dry.result import DryRunResult, Option
from slicewise.dry.stock import Stock
from slicewise.dry.undone import gradient_of, seconds_of
from slicewise.engine.report import Report
from slicewise.errors import DoesNotFit
from slicewise.memory.units import readable, rounded_up
from slicewise.settings import Settings
from slicewise.state.compare import tolerance
from slicewise.step.step import Step

_ROWS = 5
_VERY_SLOW = 8  # a slowdown that one timing shows well enough
_HOPELESS = 10  # stock steps in a batch's extra forward passes; their backward passes come on top
_APART = 1.15  # rows that are closer in memory, or in time, tell nothing new
_MARGIN = 1.07  # over a peak, for the cap under which the planner would choose the same


def survey(fits: DryFits) -> DryRunResult:
    """Examine a training batch, and leave all as it was.

    Raises:
        SlicingError: It does not train on this device under any cap.
    """
    fits.display.show("measuring stock Lightning")
    stock = Stock(fits.step, fits.settings, fits.accumulates)
    check = _Check(fits.step, fits.settings, stock)
    needed, capacity, cap = stock.memory(), fits.capacity(), fits.own_cap
    top = rounded_up(min(_MARGIN * (needed or math.inf), capacity))
    seconds = stock.seconds() if stock.fitted else math.inf
    option_at = partial(_option, fits, check, _VERY_SLOW * seconds)
    first = option_at(top)
    if first:
        fits.slowest = max(LONG, _HOPELESS * (seconds if stock.fitted else first.slowdown), first.slowdown)
    at_least = partial(option_at, tightens=False)
    last = fits.least(at_least, enough=first.memory) if first else fits.least(at_least, refused=top)
    between = (
        [option_at(memory, tightens=memory != int(cap or 0)) for memory in _caps(top, last.memory, cap)] if last else []
    )
    options = [option for option in (first, *between, last) if option]
    if not options:
        raise DoesNotFit(f"The batch does not train on this device. {fits.refusal}")
    seconds = seconds if stock.fitted else min(option.slowdown for option in options)
    options = [replace(option, slowdown=option.slowdown / seconds) for option in _distinct(options, cap)]
    budget = min(cap or math.inf, capacity)
    return DryRunResult(
        samples=known_count(stock.samples),
        stock=needed,
        held=stock.held,
        budget=int(budget),
        largest_batch=stock.largest_batch(budget),
        options=tuple(options),
        verdict=check.verdict(options),
        is_least=not fits.is_rough,
    )


def _caps(top: int, least: int, own: float | None) -> list[int]:
    """Even steps between the top and the least, one of which is the user's `own`."""
    steps = max(1, min(_ROWS - 1, int(math.log(top / least, _APART))))
    caps = [rounded_up(cap) for cap in np.geomspace(top, least, steps + 1)[1:-1]]
    if own and least < own < top:
        caps = [*(cap for cap in caps if abs(math.log(cap / own, _APART)) > 1), int(own)]
    return caps


def _option(fits: DryFits, check: "_Check", too_long: float, cap: int, tightens: bool = True) -> Option | None:
    """What runs under a cap, with seconds for its slowdown. If it `tightens`, under no more than that needs."""
    option = None
    with fits.under(cap) as fit:
        report = fit.start()
        seconds = seconds_of(fits.step, partial(fit.run, fits.step.batch), too_long)
        option = Option(cap, report.route, _how(report), seconds, check.error(fit.run))
    return _tightened(fits, option, report.peak) if option and tightens else option


def _tightened(fits: DryFits, option: Option, peak: int | None) -> Option:
    """The same under a cap just above its peak, if that is much lower and the batch runs in the same way there."""
    if peak and PRECISION * (cap := rounded_up(_MARGIN * peak)) < option.memory:
        with fits.under(cap) as fit:
            if _how(fit.start()) == option.how:
                return replace(option, memory=cap)
    return option


def _distinct(options: list[Option], own: float | None) -> list[Option]:
    """From the most memory to the least. Of rows that run alike and as fast the lowest stays, and the user's `own`."""
    rows = sorted({option.memory: option for option in options}.values(), key=lambda option: -option.memory)
    lowest = {option.how: option for option in rows}
    return [
        option
        for option in rows
        if option.memory in (lowest[option.how].memory, int(own or 0))
        or _APART * option.slowdown < lowest[option.how].slowdown
    ]


def _how(report: Report) -> str:
    words = [report.route]
    if report.route == "recompute" and report.submodules:
        words = [f"recompute, in slices of {report.size}"]
    elif report.route == "windows":
        words = [f"windows of {report.window} steps" + f", in slices of {report.size}" * (len(report.sizes) > 1)]
    elif report.route.endswith("slices"):
        words = [f"{report.route} of {report.size}"]
    remedies = {
        f"{len(report.checkpointed)} {'block' if len(report.checkpointed) == 1 else 'blocks'} checkpointed": (
            report.checkpointed
        ),
        "logits deferred": report.deferred,
        f"{readable(report.offloaded)} of activations offloaded": report.offloaded,
        f"{readable(report.offloaded_state)} of optimizer state offloaded": report.offloaded_state,
    }
    return ", ".join([*words, *(text for text, is_used in remedies.items() if is_used)])


class _Check:
    """Compares gradients with stock's, on the samples that fit in stock Lightning."""

    def __init__(self, step: Step, settings: Settings, stock: Stock) -> None:
        self._step, self._settings, self._scope = step, settings, "the whole batch"
        if 0 < stock.fitted < stock.samples.count:
            self._step = replace(step, batch=stock.samples.take(range(stock.fitted)))
            self._scope = f"{stock.fitted} of the samples"
        self._rounding, self._chance = tolerance(step.module, step.device), 0.0
        self._stock: Tensor | None = None
        self._why_not = "stock Lightning runs out of memory on the fewest samples"
        if settings.windows and settings.windows.each_updates:
            self._why_not = "each window makes an update of its own"
        elif stock.fitted:
            self._stock = stock.gradient()
            self._chance = self._distance(stock.gradient(other_draws=True))
            self._why_not = "the step draws numbers that cannot be fixed"
            if not math.isfinite(self._chance):
                self._stock, self._why_not = None, "stock's is zero or not finite with randomness off"

    def error(self, run: Callable[[object], object]) -> float | None:
        """That of a function which runs a batch; None if chance would explain it."""
        if self._stock is None:
            return None
        error = self._distance(gradient_of(self._step, partial(run, self._step.batch)))
        return None if self._rounding < error < 10 * self._chance else math.inf if math.isnan(error) else error

    def verdict(self, options: list[Option]) -> str:
        """What the errors say."""
        errors = [option.error for option in options if option.error is not None]
        asked, windows = self._settings.slices, self._settings.windows
        scope = f"On {self._scope}, with randomness off, the gradient"
        if max(errors, default=0) <= self._rounding:
            if len(errors) < len(options):
                return f"The gradient could not be checked{' in every row' * bool(errors)}, because {self._why_not}."
            return f"{scope} is stock's, up to rounding."
        if windows and not windows.full:
            why = '`TruncatedBPTT` truncates it, unless `gradient="full"`'
        elif asked and (asked.reduction or asked.independent):
            why = "What `reduction` or `independent` declares seems untrue: try without it"
        else:
            why = "If that stays in float64, it is no rounding, but a bug in slicewise: please report it"
        by = f" by up to {max(errors):.1%}" if max(errors) < math.inf else ", and is not finite"
        return f"{scope} DIFFERS from stock's{by}. {why}."

    def _distance(self, sketch: Tensor) -> float:
        assert self._stock is not None
        return float((sketch - self._stock).norm() / self._stock.norm())
