"""Random generators: saving them, and taking the randomness out of a step."""

import random
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slicewise.state.operations import Operation


class RandomState:
    """The global generators of Python, NumPy, torch and one device, as they are now."""

    def __init__(self, device: torch.device, earlier: "RandomState | None" = None) -> None:
        """What has not moved since an `earlier` state is shared with it, so that many take little memory."""
        self._device = device
        self._python, self._host = random.getstate(), torch.get_rng_state()
        self._numpy: Any = np.random.get_state()
        self._accelerator: Any = None
        if device.type != "cpu":
            with torch._C._DisableTorchDispatch():  # it is no part of the step
                self._accelerator = torch.get_device_module(device).get_rng_state(device)
        for name in ("_python", "_numpy", "_host", "_accelerator") if earlier else ():
            if _same(getattr(self, name), getattr(earlier, name)):
                setattr(self, name, getattr(earlier, name))

    @classmethod
    def for_replay(cls, device: torch.device, earlier: "RandomState | None" = None) -> "RandomState":
        """The same, before a call whose draws a replay must repeat exactly.

        The dropout of cuDNN's recurrent layers has a state of its own. It cannot be saved, but it is seeded anew
        from the device's generator whenever that is set.
        """
        state = cls(device, earlier)
        if device.type == "cuda":
            torch.cuda.set_rng_state(state._accelerator, device)
        return state

    def restore(self, only: Container[str] | None = None) -> None:
        """Make the generators repeat their draws: all, or `only` some of "python", "numpy" and the kinds of device."""
        if only is None or "python" in only:
            random.setstate(self._python)
        if only is None or "numpy" in only:
            np.random.set_state(self._numpy)
        if only is None or "cpu" in only:
            torch.set_rng_state(self._host)
        if self._accelerator is not None and (only is None or self._device.type in only):
            torch.get_device_module(self._device).set_rng_state(self._accelerator, self._device)

    def moved(self, until: "RandomState | None" = None) -> set[str]:
        """The generators that have drawn since, or `until` a later state."""
        now = until or RandomState(self._device)
        names = {"_python": "python", "_numpy": "numpy", "_host": "cpu", "_accelerator": self._device.type}
        return {kind for name, kind in names.items() if not _same(getattr(self, name), getattr(now, name))}


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    if isinstance(first, tuple) and isinstance(first[1], np.ndarray):
        return bool(np.array_equal(first[1], second[1]) and first[2:] == second[2:])
    return bool(first == second)


def without_chance(
    run: Callable[[Operation, Any, Any], Any], operation: Operation, args: Any, kwargs: Any, variant: int
) -> Any:
    """Run an operation that draws so that every sample gets the same draws, however the batch is cut.

    Dropout keeps everything. Other draws follow a fixed pattern along their last axis, so that a random mask
    still masks something. Draws without such a form (`randperm`) stay random, and so make cuts disagree.
    """
    name, names = operation.name, operation.arguments
    if name == "_cudnn_init_dropout_state":  # it only seeds, and refuses a rate of zero
        return run(operation, args, kwargs)
    if operation.func is torch.ops.aten.bernoulli_.float:  # a CPU's dropout, whose draws are a good part of a step
        return args[0].fill_(1)
    rates = {"dropout_p", "dropout", "p"} if "dropout" in name else {"dropout_p", "dropout"}
    args = [0.0 if key in rates else value for key, value in zip(names, args, strict=False)]
    kwargs = {key: 0.0 if key in rates else value for key, value in kwargs.items()}
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    result = run(operation, args, kwargs)
    if isinstance(result, Tensor) and not isinstance(result, nn.Parameter):  # a lazy layer is initialising
        pattern = _pattern(name, given, result, variant)
        if pattern is not None:
            result.copy_(pattern)
    return result


def _pattern(name: str, given: dict[str, Any], result: Tensor, variant: int) -> Any:
    if name == "multinomial":
        return given["self"].topk(given["num_samples"]).indices if result.shape[-1] <= given["self"].shape[-1] else None
    # Steps of the golden ratio cover the unit interval evenly. A lone axis may be the samples' own.
    steps = torch.tensor(variant % 1024, device=result.device)
    if result.ndim > 1 and result.shape[-1] > 1:
        steps = torch.arange(result.shape[-1], device=result.device)
    uniform = ((steps * 0.618034 + 0.37) % 1).clamp(0.01, 0.99)
    if name in ("rand", "rand_like", "uniform", "uniform_"):
        return given.get("from", 0) + uniform * (given.get("to", 1) - given.get("from", 0))
    if name in ("randn", "randn_like", "normal", "normal_"):
        return given.get("mean", 0) + given.get("std", 1) * (2 * uniform - 1).erfinv() * 2**0.5
    if name in ("randint", "randint_like"):
        return given.get("low", 0) + (uniform * (given["high"] - given.get("low", 0))).long()
    if name in ("bernoulli", "bernoulli_"):
        chance = given.get("p", 1 if name == "bernoulli_" else given["self"])
        return uniform < chance if isinstance(chance, Tensor) else torch.ones_like(result)
    if name == "exponential_":
        return -uniform.log() / given.get("lambd", 1)
    return None
