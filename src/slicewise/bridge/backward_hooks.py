"""What the user's code around Lightning's backward pass needs of the step's graph.

That must be known before the code runs, and a hook may use the graph on one batch in a thousand. So it is read off
the code. Code that cannot be read gets the graph.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from slicewise.bridge import loop
from slicewise.bridge.packages import Trainer
from slicewise.state.hooks import has_backward_hooks

_GRAPH_WORDS = frozenset({"backward", "autograd", "grad_fn", "register_hook", "retain_grad", "create_graph"})
_VALUE_READERS = frozenset(
    {"item", "tolist", "detach", "data", "device", "dtype", "shape", "isnan", "isinf", "isfinite", "float", "print"}
)


@dataclass(frozen=True)
class BackwardHooks:
    """The user's code between the step and the update.

    Attributes:
        before: Some runs before backward or in its place, where it could change the loss.
        after: Some runs after it.
        use_graph: The former may use the graph of the loss.
        one_call: Why a stand-in for the loss would not do even for a batch in slices, if that is so.
    """

    before: bool
    after: bool
    use_graph: bool
    one_call: str | None

    @classmethod
    def of(cls, trainer: Trainer, layers: Iterable[nn.Module]) -> "BackwardHooks":
        """Look at the module and its `layers`, the callbacks, the strategy and the precision plugin."""
        module, callbacks = trainer.lightning_module, trainer.callbacks  # type: ignore[attr-defined]
        hooks: list[tuple[Any, str]] = [(owner, "on_before_backward") for owner in (module, *callbacks)]
        passes: list[tuple[Any, str]] = [(module, "backward")]
        for plugin in (trainer.strategy, trainer.precision_plugin):
            passes += [(plugin, name) for name in ("pre_backward", "backward", "post_backward")]
        hooks, passes = ([pair for pair in pairs if loop.overrides(*pair)] for pairs in (hooks, passes))
        use_graph, one_call = bool(passes), None
        for owner, name in hooks + passes:
            method = getattr(owner, name)
            function = inspect.unwrap(getattr(method, "__func__", method))
            if not isinstance(function, FunctionType):
                use_graph = True
                continue
            kind: Any = type(owner)
            words = _words(function, kind)
            use_graph = use_graph or bool(words & _GRAPH_WORDS) or not _reads_value_only(function)
            if "create_graph" in words or (name == "on_before_backward" and "backward" in words):
                one_call = f"`{type(owner).__name__}.{name}` needs the graph of the whole batch"
        for optimizer in trainer.optimizers:
            # Lightning calls it between the step and backward. Opacus clears there what its hooks collect in backward.
            if type(optimizer).zero_grad is not Optimizer.zero_grad and has_backward_hooks(layers):
                use_graph, one_call = True, f"`{type(optimizer).__name__}.zero_grad` must run before the backward hooks"
        later = ("on_after_backward", "on_before_optimizer_step")
        after = any(loop.overrides(owner, *later) for owner in (module, *callbacks))
        return cls(bool(hooks or passes), after, use_graph, one_call)


@lru_cache(maxsize=64)
def _words(function: FunctionType, owner: Any) -> frozenset[str]:
    """The names in a function, and in the methods and the functions of its own file that it names."""
    words, seen, waiting = set[str](), {function}, [function]
    while waiting:
        current = waiting.pop()
        for word in _names_in(current.__code__):
            words.add(word)
            for named in (inspect.getattr_static(owner, word, None), current.__globals__.get(word)):
                if isinstance(named, FunctionType) and named not in seen and named.__module__ == current.__module__:
                    seen.add(named)
                    waiting.append(named)
    return frozenset(words)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif constant == "create_graph" or (isinstance(constant, tuple) and "create_graph" in constant):
            yield "create_graph"  # the names of keyword arguments are constants


@lru_cache(maxsize=64)
def _reads_value_only(hook: FunctionType) -> bool:
    """Whether a hook does no more with its loss than to test it, print it or take its value."""
    try:
        source = ast.parse(textwrap.dedent(inspect.getsource(hook)))
    except (OSError, SyntaxError):
        return False
    arguments = inspect.getfullargspec(hook)
    losses = {arguments.varargs} if arguments.varargs else {*arguments.args[-1:], "loss"}
    for node in ast.walk(source):
        if any(isinstance(child, ast.Name) and child.id in losses for child in ast.iter_child_nodes(node)):
            reader = node.func if isinstance(node, ast.Call) else node
            name = getattr(reader, "attr", None) or getattr(reader, "id", None)
            logs = isinstance(node, ast.Call) and name == "log" and len(node.args) > 1
            casts = name == "float" and isinstance(reader, ast.Attribute)  # unlike `float(loss)`, it keeps the graph
            if casts or not (logs or name in _VALUE_READERS or isinstance(node, ast.Compare | ast.FormattedValue)):
                return False
    return True
