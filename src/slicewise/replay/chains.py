"""Makes one call of a run of sibling calls, so that it can be sliced and its inner results never exist whole.

    x = self.conv(x)    gives a placeholder
    x = self.norm(x)    takes it, and gives another
    x = F.relu(x)       so does a function of it alone
    x = self.pool(x)    runs them all as one module

If the step does anything else with a placeholder, it starts again, and the run is broken there for good.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from typing_extensions import override

from slicewise.proof.probes import survive
from slicewise.rejection import Restart
from slicewise.replay.interception import CallPatches, outside_compiler
from slicewise.replay.saved import top_pack_hook, version_of
from slicewise.replay.savings import BlockNames
from slicewise.state.snapshot import Snapshot

_Function = Callable[[Tensor], Tensor]
_OTHER_FUNCTIONS = frozenset({"relu", "relu_", "tanh", "sigmoid"})  # beside those of `torch.nn.functional`


class _Placeholder(Tensor):
    """The output of a call that has been put off. Even a look at its shape is an error."""

    apply: Callable[["_Placeholder", _Function | None], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors, name = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)], func.__name__
        own = next(tensor for tensor in tensors if isinstance(tensor, cls))
        is_layer = name in _OTHER_FUNCTIONS or (name in vars(nn.functional) and "indices" not in name)
        if not (is_layer and len(tensors) == 1 and args and args[0] is own):
            return own.apply(own, None)
        others = args[1:]
        return own.apply(own, lambda x: func(x, *others, **(kwargs or {})))

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


class _Stack(nn.Sequential):
    """The layers of a run, and the `functions` that the step has applied after each."""

    functions: tuple[tuple[_Function, ...], ...]

    @override
    def forward(self, input: Tensor) -> Any:
        for layer, functions in zip(self, self.functions, strict=True):
            input = layer(input)
            for function in functions:
                input = function(input)
        return input


@dataclass
class _OpenRun:
    """A run that has begun.

    Attributes:
        setting: What its calls depend on besides their layers, as the first one found it.
        states: That of each layer at its call.
        functions: Those that the step has applied after each.
        output: The placeholder that the next call must take.
    """

    names: BlockNames
    input: Tensor
    setting: tuple[object, ...]
    states: list[Snapshot] = field(default_factory=list)
    functions: list[list[_Function]] = field(default_factory=list)
    output: _Placeholder | None = None


class Chains:
    """The runs of calls in one model.

    Attributes:
        broken: The submodules whose output has proved to be needed for more than the next call.
    """

    def __init__(self, root: nn.Module) -> None:
        self.broken: set[str] = set()
        self._root = root
        self._modules: dict[tuple[nn.Module, ...], nn.Module] = {}
        self._open: _OpenRun | None = None
        self._handed_out: list[tuple[str, weakref.ref[Tensor]]] = []
        self._interception = CallPatches({}, self._call)

    def module(self, names: BlockNames) -> nn.Module:
        """What is called for a block: its one submodule, or a stack of them that is no part of the model."""
        layers = tuple(map(self._root.get_submodule, names))
        return layers[0] if len(layers) == 1 else self._modules.setdefault(layers, _Stack(*layers))

    @contextmanager
    def joined(self, blocks: Sequence[BlockNames], is_wanted: Callable[[], bool]) -> Iterator[None]:
        """Surrounds a step. While that `is_wanted`, each of the runs becomes one call of its `module`."""
        runs = {self._root.get_submodule(block[0]): block for block in blocks if len(block) > 1}
        layers = {name: self._root.get_submodule(name) for block in runs.values() for name in block}
        handler = partial(self._call, runs, is_wanted)
        try:
            with (
                torch.compiler.set_stance("force_eager") if runs else nullcontext(),
                CallPatches(layers, handler, lambda one: [outside_compiler(one, "_call_impl")]) as self._interception,
            ):
                yield
        finally:
            self._open, self._handed_out = None, []

    def check(self) -> None:
        """After the step's forward pass: it must have finished each run, and have kept no placeholder."""
        for name, placeholder in self._handed_out:
            if survive([placeholder]):
                raise self._break(name)

    def _call(
        self,
        runs: dict[nn.Module, BlockNames],
        is_wanted: Callable[[], bool],
        name: str,
        layer: nn.Module,
        method: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        given, run = args[0] if len(args) == 1 and not kwargs else None, self._open
        if run is None and layer in runs and type(given) is Tensor and is_wanted():
            run = self._open = _OpenRun(runs[layer], given, _setting(given))
        elif run is None:
            return method(*args, **kwargs)
        elif not (
            given is run.output
            and layer is self._root.get_submodule(run.names[len(run.states)])
            and _setting(run.input) == run.setting
            and not any(state.changed(values=False) for state in run.states)
        ):
            raise self._break(run.names[len(run.states) - 1])
        name = run.names[len(run.states)]
        if len(run.states) == len(run.names) - 1:
            self._open, stack = None, self.module(run.names)
            vars(stack)["functions"] = *map(tuple, run.functions), ()
            with self._interception.lifted(stack.modules()):
                return stack(run.input)
        run.states.append(Snapshot(layer, for_replay=True))
        run.functions.append([])
        return self._hand_out(run, name)

    def _hand_out(self, run: _OpenRun, name: str) -> Tensor:
        run.output = output = Tensor._make_wrapper_subclass(_Placeholder, (0,))
        output.apply = partial(self._put_off, name)
        self._handed_out.append((name, weakref.ref(output)))
        return output

    def _put_off(self, name: str, given: _Placeholder, function: _Function | None) -> Tensor:
        run = self._open
        if function is None or run is None or given is not run.output or _setting(run.input) != run.setting:
            raise self._break(name)
        run.functions[-1].append(function)
        return self._hand_out(run, name)

    def _break(self, name: str) -> Restart:
        self.broken.add(name)
        return Restart(f"the step needs the output of `{name}` for the whole batch")


def _setting(tensor: Tensor) -> tuple[object, ...]:
    kind = tensor.device.type
    autocast = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    return version_of(tensor), torch.is_grad_enabled(), autocast, top_pack_hook()
