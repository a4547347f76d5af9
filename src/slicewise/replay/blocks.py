"""Finds blocks from a model's structure, or from the names that the user gave."""

import inspect
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torchmetrics import Metric, MetricCollection

from slicewise.errors import SlicingError
from slicewise.replay.savings import BlockNames
from slicewise.state.methods import Replacement

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_BARE = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.PReLU, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def repeated_blocks(module: nn.Module) -> dict[str, nn.Module]:
    """The blocks that a model is a stack of, by name: a transformer's layers, or a ResNet's bottlenecks.

    A block has parameters in submodules of its own, and its class occurs more than once. None contains another.
    """
    counts = Counter(type(layer) for layer in module.modules())
    found: dict[int, tuple[str, nn.Module]] = {}
    for name, layer in _repeated(module, "", counts):
        found.setdefault(id(layer), (name, layer))
    return dict(found.values())


def all_blocks(module: nn.Module) -> tuple[BlockNames, ...]:
    """What "every block" means without a measurement: the repeated ones, and runs of layers in flat stacks."""
    repeated = repeated_blocks(module)
    blocks: list[BlockNames] = [(name,) for name in repeated]
    inside = {id(layer) for block in repeated.values() for layer in block.modules()}
    for layer in module.modules():
        if isinstance(layer, nn.Sequential) and all(id(member) not in inside for member in layer.modules()):
            blocks += _runs(module, layer)
            inside.update(id(member) for member in layer.modules())
    if blocks:
        return tuple(blocks)
    return tuple((name,) for name, child in module.named_children() if _has_parameters(child))


def named_blocks(module: nn.Module, wanted: Sequence[str | type]) -> tuple[BlockNames, ...]:
    """The submodules with these dotted names, classes, class names or import paths.

    Raises:
        SlicingError: One of them matches nothing.
    """
    names = {id(layer): name for name, layer in module.named_modules() if name}
    blocks: dict[BlockNames, None] = {}
    for entry in wanted:
        layers = [layer for layer in _matches(module, entry) if id(layer) in names]
        if not layers:
            raise SlicingError(_no_match(module, "checkpoint_activations", entry) + ', or use "auto".')
        if isinstance(entry, str) and isinstance(stack := _submodule(module, entry), nn.Sequential) and _is_flat(stack):
            blocks.update(dict.fromkeys(_runs(module, stack)))  # one layer alone has nothing to drop
        else:
            blocks.update(dict.fromkeys((names[id(layer)],) for layer in layers))
    return tuple(blocks)


def matching(module: nn.Module, argument: str, wanted: Sequence[str | type]) -> list[nn.Module]:
    """The submodules that an argument names in the same ways. A `Sequential` stands for itself.

    Raises:
        SlicingError: One of the names matches nothing.
    """
    found: list[nn.Module] = []
    for entry in wanted:
        named = _submodule(module, entry) if isinstance(entry, str) else None
        if not (layers := [named] if named is not None and _is_callable(named) else _matches(module, entry)):
            raise SlicingError(f"{_no_match(module, argument, entry)}.")
        found += layers
    return found


def possible_layers(module: nn.Module) -> dict[str, nn.Module]:
    """The submodules that a block may consist of. Compiled blocks are taken whole."""
    blocks = repeated_blocks(module).items()
    compiled = tuple(
        f"{name}." for name, block in blocks if is_compiled(block) or compiled_above(module, name) is not None
    )
    return {
        name: layer
        for name, layer in module.named_modules()
        if name and not name.startswith(compiled) and not isinstance(layer, torch.jit.ScriptModule | Metric)
    }


def sliceable_layers(module: nn.Module, names: Sequence[str] | None) -> dict[str, nn.Module]:
    """The submodules that `recompute` names, or else each with parameters that could save memory in slices."""
    if names is not None:
        named = set(matching(module, "recompute", names))
        return {name: layer for name, layer in module.named_modules() if layer in named}
    return {
        name: layer
        for name, layer in module.named_modules()
        if _has_parameters(layer) and ".parametrizations" not in f".{name}" and not _saves_only_its_input(layer)
    }


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` traces the calls of this very module."""
    is_wrapper = "_orig_mod" in module._modules
    return is_wrapper or module._compiled_call_impl is not None or bool(vars(module).get("_compiler_ctx"))


def compiled_above(module: nn.Module, name: str) -> nn.Module | None:
    """The module around a submodule, if any, from which `torch.compile` would trace into it."""
    for key in name.split("."):
        if is_compiled(module):
            return module
        module = module.get_submodule(key)
    return None


def _repeated(module: nn.Module, prefix: str, counts: Counter[type]) -> Iterator[tuple[str, nn.Module]]:
    for key, child in module.named_children():
        if not _has_parameters(child) or _is_layer(child):
            continue
        name = prefix + key
        inner = list(_repeated(child, f"{name}.", counts))
        if isinstance(child, nn.Sequential):  # the class says nothing, but its siblings and its members do
            alike = sum(isinstance(sibling, nn.Sequential) for sibling in module.children())
            repeats = alike > 1 and isinstance(module, _CONTAINERS) and not inner
        else:
            repeats = counts[type(child)] > 1 and _is_callable(child) and not _is_stage(child)
        if repeats:
            yield name, child
        else:
            yield from inner


def _is_stage(module: nn.Module) -> bool:
    """Whether a module is itself a stack: most of its parameters lie in one container of blocks of one class."""
    total = sum(1 for _ in module.parameters())
    for container in module.modules():
        if isinstance(container, _CONTAINERS):
            members = [member for member in container.children() if not _is_layer(member)]
            if len(members) > 1 and len({type(member) for member in members}) == 1:
                return 2 * sum(1 for _ in container.parameters()) > total
    return False


def _runs(root: nn.Module, stack: nn.Sequential) -> list[BlockNames]:
    """Cut n layers into runs of about sqrt(n), each of which starts at a layer with parameters."""
    names = {id(layer): name for name, layer in root.named_modules()}
    length = max(3, math.ceil(math.sqrt(len(stack))))
    runs: list[list[str]] = []
    for layer in stack:
        if _has_parameters(layer) and (not runs or len(runs[-1]) >= length):
            runs.append([])
        if runs:
            runs[-1].append(names[id(layer)])
    return [tuple(run) for run in runs]


def _matches(module: nn.Module, entry: str | type) -> list[nn.Module]:
    if isinstance(entry, type):
        return [layer for layer in module.modules() if isinstance(layer, entry)]
    if (layer := _submodule(module, entry)) is not None:
        stands_for_members = isinstance(layer, nn.Sequential) or not _is_callable(layer)
        return list(_members(layer)) if stands_for_members else [layer]
    return [layer for layer in module.modules() if any(_is_called(kind, entry) for kind in type(layer).__mro__)]


def _members(container: nn.Module) -> Iterator[nn.Module]:
    for member in container.children():
        if _is_callable(member):
            yield member
        else:
            yield from _members(member)


def _submodule(module: nn.Module, name: str) -> nn.Module | None:
    try:
        return module.get_submodule(name)
    except AttributeError:
        pass
    # `torch.compile` puts `_orig_mod` into the names below it.
    found = (layer for path, layer in module.named_modules() if path.replace("._orig_mod", "") == name)
    return next(found, None)


def _is_called(kind: type, text: str) -> bool:
    """Whether this is a class's name or import path. Packages export classes from above their own module."""
    package, _, name = text.rpartition(".")
    return name == kind.__name__ and (not package or f"{kind.__module__}.".startswith(f"{package}."))


def _no_match(module: nn.Module, argument: str, entry: str | type) -> str:
    classes = sorted({type(block).__name__ for block in repeated_blocks(module).values()})
    examples = [*classes, *(name for name, _ in module.named_children())]
    return (
        f"`{argument}` names `{getattr(entry, '__name__', entry)}`, but no submodule of "
        f"{type(module).__name__} has that name or class. Use a dotted name or a class, such as "
        f"{', '.join(f'`{example}`' for example in examples[:6])}"
    )


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None and not isinstance(module, Metric | MetricCollection)


def _saves_only_its_input(layer: nn.Module) -> bool:
    forward = vars(layer).get("forward")
    while isinstance(forward, Replacement):
        forward = forward.earlier
    return type(layer) in _BARE and not (layer._forward_pre_hooks or layer._forward_hooks or forward is not None)


def _is_layer(module: nn.Module) -> bool:
    return not any(_has_parameters(child) for name, child in module.named_children() if name != "parametrizations")


def _is_flat(stack: nn.Sequential) -> bool:
    return all(_is_layer(member) for member in stack)


def _is_callable(module: nn.Module) -> bool:
    return inspect.getattr_static(type(module), "forward") is not nn.Module.forward  # TorchScript's raises if read
