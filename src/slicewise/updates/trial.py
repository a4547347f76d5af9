"""Finds out whether chunks would change an optimizer's update, by trying both ways on small copies."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.utils._pytree import tree_leaves

from slicewise.memory.failures import is_users, summary
from slicewise.memory.optimizers import twin_of
from slicewise.state.collectives import Collectives
from slicewise.state.randomness import RandomState
from slicewise.updates.chunks import ChunkedSteps, Chunks, WholeParameter, has_hooks, without_hooks
from slicewise.updates.stored import Shelf, Stored

ELEMENTWISE = {
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam),
    *(optim.SGD, optim.ASGD, optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop),
}
"""These treat each element by itself. No trial could show that, since others may do so for small tensors alone."""

_STEPS, _SIDE = 4, 8
_LEAST_RATE = 1e-2  # a warm-up starts at a rate that would hide any difference


def why_not_in_chunks(optimizer: optim.Optimizer, shelf: Shelf | None, device: torch.device) -> str | None:
    """Why an optimizer cannot be stepped in chunks, with its state on a `shelf`, if it cannot."""
    if type(optimizer) in ELEMENTWISE:
        return None
    if isinstance(optimizer, optim.LBFGS):
        return "its update looks across parameters"
    stock, chunked = _small_twin(optimizer), _small_twin(optimizer)
    if stock is None or chunked is None or not has_hooks(optimizer):
        return "it holds other objects than numbers and tensors, so it cannot be tried on a copy"
    generators, parameters = RandomState(device), [p for group in chunked.param_groups for p in group["params"]]
    try:
        with warnings.catch_warnings(), Collectives().faked(), without_hooks(stock), without_hooks(chunked):
            warnings.simplefilter("ignore")
            want = _train(stock)
            generators.restore()
            ChunkedSteps(
                chunked, lambda: Chunks([[WholeParameter(chunked, parameter, shelf)] for parameter in parameters])
            )
            got = _train(chunked)
    except Exception as error:
        if not is_users(error):
            raise
        return f"it fails when it is tried on small copies ({summary(error)})"
    finally:
        generators.restore()
    if len(got) != len(want) or not all(map(_same, got, want)):
        return "its update looks across parameters or counts its calls, so chunks would give another result"
    left = (leaf for leaf in tree_leaves(list(chunked.state.values())) if isinstance(leaf, Tensor))
    if shelf and any(leaf.numel() >= _SIDE and not isinstance(leaf, Stored) for leaf in left):
        return "its state is not made of plain tensors"
    return None


def _small_twin(optimizer: optim.Optimizer) -> optim.Optimizer | None:
    """Each group has two parameters of each type and rank that it has in the real one."""
    groups = []
    for group in optimizer.param_groups:
        options = copy.deepcopy({name: v for name, v in group.items() if name not in ("params", "param_names")})
        if isinstance(options.get("lr"), float | int | Tensor):
            options["lr"] = max(options["lr"], options["lr"] * 0 + _LEAST_RATE)
        kinds = dict.fromkeys((p.ndim, p.dtype, p.device) for p in group["params"] if p.requires_grad)
        small = [torch.zeros((_SIDE,) * min(rank, 4), dtype=dtype, device=device) for rank, dtype, device in kinds]
        groups.append({**options, "params": [nn.Parameter(each.clone()) for each in small * 2]})
    return twin_of(optimizer, groups)


def _train(twin: optim.Optimizer) -> list[Any]:
    """Make a few updates, and return all that they may have changed."""
    chance = torch.Generator().manual_seed(0)
    parameters = [parameter for group in twin.param_groups for parameter in group["params"]]

    def draw(like: Tensor, scale: float) -> Tensor:
        return (scale * torch.randn(like.shape, generator=chance, device="cpu")).to(like)

    def closure() -> Any:
        for parameter in parameters:
            parameter.grad = draw(parameter, 10)  # large enough for an optimizer's own clipping
        return torch.ones(())

    for parameter in parameters:
        parameter.data = draw(parameter, 0.1)
    for _ in range(_STEPS):
        twin.step(closure=closure)
    attributes = [value for name, value in vars(twin).items() if name != "state" and not name.endswith("_hooks")]
    return tree_leaves([attributes, [twin.state.get(parameter) for parameter in parameters]])


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and torch.equal(first, second)
    return repr(first) == repr(second)
