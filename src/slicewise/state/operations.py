"""Sees each operation that a block runs.

Every dispatch mode on torch's stack costs a trip from C++ to Python for each operation. So interceptors that are
entered one inside the other share one place on that stack, and call each other directly.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)
from typing_extensions import Self, override

from slicewise.state.patch import never_compiled, patched


class Operation:
    """An operator, with the facts about it that interceptors ask for.

    Attributes:
        func: The operator.
        run: Calls it.
        name: Its name, without namespace and overload.
        arguments: The names of its arguments. A higher-order operator, such as `flex_attention`, declares none.
        written: The position and the name of each argument that it writes to.
        tags: Its `torch.Tag`s.
        is_composite: It only calls other operators. Except in inference mode, autograd has replaced it by those.
        is_aten: It is one of torch's own.
        is_view: It returns a view, and computes nothing.
        is_inplace_view: It changes only how its first input looks at its memory.
        pointwise: It works element by element, and broadcasts its operands.
        draws: It draws random numbers, or is the backward pass of an operator with a dropout rate.
    """

    def __init__(self, func: Any) -> None:
        declared = isinstance(func, torch._ops.OpOverload)
        arguments = func._schema.arguments if declared else []
        self.func = func
        self.run: Callable[..., Any] = func._op if type(func) is torch._ops.OpOverload else func  # saves a frame
        self.name: str = func.overloadpacket.__name__ if declared else func.name()
        self.arguments: list[str] = [argument.name for argument in arguments]
        self.written = [(at, a.name) for at, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]
        self.tags = frozenset(func.tags if declared else ())
        self.is_composite = declared and _is_composite(func)
        self.is_view: bool = declared and func.is_view
        self.is_aten: bool = declared and func.namespace == "aten"
        self.is_inplace_view = torch.Tag.inplace_view in self.tags
        self._places = {argument.name: (at, argument.default_value) for at, argument in enumerate(arguments)}
        self.pointwise = torch.Tag.pointwise in self.tags
        has_rate = "dropout_p" in self.arguments or "dropout" in self.arguments
        self.draws = has_rate or torch.Tag.nondeterministic_seeded in self.tags

    def argument(self, name: str, args: Any, kwargs: Any) -> Any:
        """One argument of a call; None if the operator has none of that name."""
        at, default = self._places.get(name, (len(args), None))
        return args[at] if at < len(args) else kwargs.get(name, default)


def _is_composite(func: Any) -> bool:
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    if func.namespace != "aten" or not torch._C._dispatch_has_kernel(func.name()):
        return False
    return has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, ("CPU", "CUDA")))


Observer = Callable[[Operation, Any, Any], None]
"""Is shown an operation, with its arguments and keyword arguments, before it runs."""

_operations: dict[int, Operation] = {}  # by id, since an operator's hash is computed in Python


def operation_of(func: Any) -> Operation:
    """The facts about an operator."""
    return _operations.get(id(func)) or _operations.setdefault(id(func), Operation(func))


class Interceptor(TorchDispatchMode):
    """A dispatch mode. Subclasses override `intercept`, and run the operation with `proceed`.

    Attributes:
        sees_inside_composites: It is shown the operations that make up `linear` and its like, in inference mode too.
        sees_repeats: If not, it may be left out for work that repeats what it has seen.
        sees_trials: If not, it is `paused` during a trial that runs inside it.
    """

    supports_higher_order_operators = True
    sees_trials = sees_repeats = True
    paused = sees_inside_composites = False

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.outer: Interceptor | None = None

    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        """Give the result of an operation."""
        return self.proceed(operation, args, kwargs)

    def proceed(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        """Run an operation, through the interceptors that were entered before this one."""
        if self.outer is None:
            return operation.run(*args, **kwargs)
        return self.outer.intercept(operation, args, kwargs)

    @contextmanager
    def through_outer(self) -> Iterator[None]:
        """Inside `intercept`: a block whose operations the interceptors that were entered before this one see."""
        if self.outer is None:
            yield
            return
        _push_mode(self.outer)
        try:
            yield
        finally:
            _pop_mode()

    @classmethod
    @override
    def _should_skip_dynamo(cls) -> bool:
        """torch would do that with a wrapper that costs as much as a small operation. `never_compiled` is free."""
        return False

    @override
    def __enter__(self) -> Self:
        top = _get_current_dispatch_mode()
        super().__enter__()  # type: ignore[no-untyped-call]
        if isinstance(top, Interceptor):
            _pop_mode()
            _pop_mode()
            self.outer = top
            _push_mode(self)
        return self

    @override
    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        if self.outer is not None:
            _push_mode(self.outer)
            self.outer = None

    @override
    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(getattr(kind, "computes_lazily", False) for kind in types):
            return NotImplemented  # the subclass goes first, and the operations that it really runs come back here
        operation = operation_of(func)
        if operation.is_composite and not types and self._looks_inside(args):
            _push_mode(self)
            try:
                return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))
            finally:
                _pop_mode()
        return self.intercept(operation, args, kwargs or {})

    def _looks_inside(self, args: Any) -> bool:
        if any(isinstance(value, Tensor) and (value.is_nested or value.layout is not torch.strided) for value in args):
            return False  # those have kernels of their own
        return self.sees_inside_composites or (self.outer is not None and self.outer._looks_inside(args))


def active_interceptors() -> list[Interceptor]:
    """All that the present code runs under."""
    found = []
    for mode in _get_current_dispatch_mode_stack():
        interceptor = mode if isinstance(mode, Interceptor) else None
        while interceptor is not None:
            found.append(interceptor)
            interceptor = interceptor.outer
    return found


@contextmanager
def stepping_aside(interceptor: Interceptor) -> Iterator[None]:
    """A block that repeats earlier work, with an interceptor paused. If no other needs to see it, it runs in C++."""
    others = [other for other in active_interceptors() if other is not interceptor]
    is_idle = len(_get_current_dispatch_mode_stack()) == 1 and not any(other.sees_repeats for other in others)
    with patched(interceptor, "paused", True), _disable_current_modes() if is_idle else nullcontext():
        yield


def is_plain(value: Any) -> bool:
    """Whether a value is a tensor that holds its own values, not a wrapper such as `DTensor`."""
    if type(value) is Tensor:
        return True
    return isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work. A tensor then carries more than a copy would keep."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
