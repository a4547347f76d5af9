"""Compiles the blocks of a compiled model one by one, while the model around them runs uncompiled for checkpointing."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from slicewise.replay.blocks import compiled_above, repeated_blocks
from slicewise.replay.interception import CallPatches
from slicewise.state.methods import Replacement

_GRAPHS_EACH = 4  # that a block may need, for training, evaluation and changing shapes


@contextmanager
def calls_sent_to(handler: Callable[..., Any], root: nn.Module, layers: Mapping[str, nn.Module]) -> Iterator[None]:
    """`CallPatches` for some layers, at which a compiled model around them would have to break its graph."""
    if all(compiled_above(root, name) is None for name in layers):
        with CallPatches(layers, handler):
            yield
        return
    blocks = {} if _stance().stance == "force_eager" else repeated_blocks(root)
    compilers = {name: _compiler(model) for name in blocks if (model := compiled_above(root, name)) is not None}
    limit = max(torch._dynamo.config.recompile_limit, _GRAPHS_EACH * len(compilers))  # blocks share their code
    with torch.compiler.set_stance("force_eager"), torch._dynamo.config.patch(recompile_limit=limit):
        patched = {**{name: blocks[name] for name in compilers}, **layers}
        with CallPatches(patched, partial(_call, handler, compilers, _stance())):
            yield


def _call(
    handler: Callable[..., Any],
    compilers: Mapping[str, Any],
    stance: object,
    name: str,
    layer: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A block stays uncompiled under the `stance` of a meter or a trace, and while its own layers are patched."""
    inside = (value for one in layer.modules() if one is not layer for value in vars(one).values())
    if not compilers.get(name) or _stance() is not stance or any(type(value) is Replacement for value in inside):
        return handler(name, layer, forward, *args, **kwargs)
    with torch.compiler.set_stance("default"):
        return handler(name, layer, compilers[name](forward), *args, **kwargs)


def _compiler(model: nn.Module) -> Any:
    """What compiles a function with the settings of a compiled model; None if torch does not show it."""
    if found := vars(model).get("dynamo_ctx") or (vars(model).get("_compiler_ctx") or {}).get("dynamo_ctx"):
        return found
    call = model._compiled_call_impl
    return inspect.getclosurevars(call).nonlocals.get("self") if inspect.isfunction(call) else None


def _stance() -> Any:
    return torch._dynamo.eval_frame._stance
