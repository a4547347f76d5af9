"""Random numbers in slices.

What is drawn for each sample may be drawn in any order. What is drawn for the whole batch, as LayerDrop's coin is, must
be the same in every slice, so its generator starts each of them from the same state.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from slicewise.proof.places import Place
from slicewise.proof.roles import Mixed
from slicewise.proof.run import Draw
from slicewise.state.operations import Operation
from slicewise.state.randomness import RandomState

_RATES = ("dropout_p", "dropout")


class Draws:
    """Follows torch's generators through one call."""

    def __init__(self, made: list[Draw]) -> None:
        self._made = made
        self._expected: dict[torch.device, Tensor] = {}

    def begin(self, device: torch.device) -> None:
        """The generators have not been seeded by the call so far."""
        self._expected = {one: _state(one) for one in {torch.device("cpu"), device}}

    def lose_track(self) -> None:
        """Untraced code may have drawn."""
        self._expected = {}

    @staticmethod
    def are_made(operation: Operation, args: Any, kwargs: Any) -> bool:
        """Whether an operator that can draw does so in this call."""
        if operation.name == "_cudnn_init_dropout_state" or operation.argument("train", args, kwargs) is False:
            return False
        return all(operation.argument(name, args, kwargs) for name in _RATES if name in operation.arguments)

    def continues(self, device: torch.device) -> bool:
        """Whether a generator is where the last draw has left it."""
        expected = next((state for own, state in self._expected.items() if own.type == device.type), None)
        with torch._C._DisableTorchDispatch():
            return expected is None or torch.equal(expected, _state(device))

    def note(self, device: torch.device, place: Place, count: int, shared: bool) -> None:
        """A draw has been made."""
        self._made.append(Draw(device.type, place, count, shared))
        if device.type != "meta":
            self._expected = {own: state for own, state in self._expected.items() if own.type != device.type}
            self._expected[device] = _state(device)

    def conflict(self) -> Mixed | None:
        """At the end of the call: why slices cannot repeat the draws for the batch and make their own for samples."""
        by_sample = {draw.generator: draw for draw in self._made if not draw.shared}
        if shared := next((draw for draw in self._made if draw.shared and draw.generator in by_sample), None):
            return Mixed("one generator draws for each sample, and also once for the whole batch", place=shared.place)
        if reset := next((own for own in self._expected if own.type in by_sample and not self.continues(own)), None):
            return Mixed("the step sets a generator back after its draw", place=by_sample[reset.type].place)
        return None


class Generators:
    """Gives each part of a batch the generators that the whole would have found."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shared = {"python", "numpy"}  # their draws cannot be told apart, so slices must come out the same
        self._starts: dict[int, RandomState] = {}

    def note(self, draws: Iterable[Draw]) -> None:
        """A part has made these draws."""
        self._shared.update(draw.generator for draw in draws if draw.shared)

    def before(self, window: int) -> None:
        """A slice of some window is about to run."""
        if window in self._starts:
            self._starts[window].restore(self._shared)
            return
        earlier = next(iter(self._starts.values()), None)
        self._starts[window] = RandomState(self._device, earlier)


def _state(device: torch.device) -> Tensor:
    with torch._C._DisableTorchDispatch():
        return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
