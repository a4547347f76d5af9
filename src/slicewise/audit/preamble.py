"""Watches what the step does to its batch before the model sees it.

Mixup and its like mix samples there, often on some batches only, and leave no node in the autograd graph.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from slicewise.state.methods import replaced
from slicewise.torch_names import _get_current_function_mode


class Preamble:
    """The torch functions that a step calls before its first submodule with weights.

    Attributes:
        audited: Those that audits have met.
    """

    def __init__(self) -> None:
        self.audited: set[object] = set()
        self._first: nn.Module | None = None  # None also where watching would disturb `torch.compile`

    @contextmanager
    def learning(self, module: nn.Module) -> Iterator[None]:
        """Surrounds a call of the step in an audit."""
        recorder = _Recorder(self.audited)

        def find_first(layer: nn.Module, _: Any) -> None:
            has_weights = layer is not module and next(layer.parameters(), None) is not None
            if has_weights and (layer is self._first or any(layer is own for own in module.modules())):
                self._first = None if _inside_compiled_code() else layer
                hook.remove()
                recorder.stop()

        with nn.modules.module.register_module_forward_pre_hook(find_first) as hook, recorder.recording():
            yield

    @contextmanager
    def watching(self, seen: set[object], before_write: Callable[[], object] = tuple) -> Iterator[None]:
        """Surrounds a call of the step on a slice, and adds its functions to `seen`.

        One that edits a tensor is added before it runs, and `before_write` is called. An edit to a weight can be undone
        only once an audit has met it.
        """
        with ExitStack() as stack:
            if self._first is not None:
                recorder = _Recorder(seen, before_write)
                entry = "_compiled_call_impl" if self._first._compiled_call_impl else "_call_impl"
                stack.enter_context(replaced(self._first, entry, recorder.stop_and_call))
                stack.enter_context(recorder.recording())
            yield


class _Recorder(TorchFunctionMode):
    """It leaves the stack as soon as it can, since it would slow down every operation of the model."""

    def __init__(self, seen: set[object], before_write: Callable[[], object] = tuple) -> None:
        super().__init__()
        self._before_write = before_write
        self._seen, self._on_stack, self._records = seen, False, True

    @contextmanager
    def recording(self) -> Iterator[None]:
        self.__enter__()  # type: ignore[no-untyped-call]
        self._on_stack = True
        try:
            yield
        finally:
            self.stop()

    def stop(self) -> None:
        self._records = False
        if self._on_stack and _get_current_function_mode() is self:
            self._on_stack = False
            self.__exit__(None, None, None)

    def stop_and_call(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.stop()
        return call(*args, **kwargs)

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and self._records and _writes(func):
            self._seen.add(func)
            self._before_write()
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and self._records:
            if isinstance(result, Tensor) and result.grad_fn is not None:  # from here on, the graph shows it
                self._records = False
            elif isinstance(result, Tensor | tuple):
                self._seen.add(func)
        return result


def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _inside_compiled_code() -> bool:
    """Whether the caller would be traced, outside an audit."""
    return any(
        frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" and "compile" in frame.f_code.co_name
        for frame, _ in traceback.walk_stack(None)
    )
