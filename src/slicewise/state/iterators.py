"""Makes the iterators that a module holds part of its state, as in `next(self.unlabelled)`."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from slicewise.batch.samples import copied
from slicewise.state.containers import equal
from slicewise.state.inventory import LONG
from slicewise.state.operations import active_interceptors

_FORWARDED = ("__len__", "__length_hint__", "__bool__", "__getitem__", "__contains__", "__call__", "__repr__")


class _Rewindable:
    """Remembers what it has drawn, and otherwise passes for its source.

    A snapshot restores its `position` like any other attribute.
    """

    position: int
    hidden: Callable[[], Any]  # gives the source and its draws, which are out of a snapshot's reach there

    def __iter__(self) -> "_Rewindable":
        return self

    def __next__(self) -> Any:
        return self._draw(None)

    def _draw(self, sent: Any) -> Any:
        source, drawn = self.hidden()
        if self.position < len(drawn) and not equal(drawn[self.position][0], sent, values=True):
            del drawn[self.position :]  # they answer another question, and a generator cannot go back
        if self.position == len(drawn):
            # The item will be trained on, so a check must not take the chance out of it.
            with torch._C._DisableTorchDispatch():
                drawn.append((sent, next(source) if sent is None else source.send(sent)))
        vars(self)["position"] += 1
        item = drawn[self.position - 1][1]
        return copied(item, _own) if active_interceptors() else item  # a trial may edit it

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.hidden()[0], name)
        return self._draw if name == "send" else found

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.hidden()[0], name, value)

    @override
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        source, drawn = self.hidden()
        return _wrap, (source, drawn[self.position :])


def _own(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.clone()


@cache
def _wrapper_for(kind: type) -> type[_Rewindable]:
    """Python looks special methods up on the class, so each kind of source needs a class of its own."""

    def forwarded(name: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: getattr(self.hidden()[0], name)(*args, **kwargs)

    methods: dict[str, Any] = {name: forwarded(name) for name in _FORWARDED if name in dir(kind)}
    methods["__class__"] = property(lambda _: kind)  # for `isinstance`
    return type(kind.__name__, (_Rewindable,), methods)


def _wrap(source: Iterator[Any], drawn: list[Any]) -> _Rewindable:
    kind: type = type(source)
    wrapper = _wrapper_for(kind)()
    vars(wrapper).update(position=0, hidden=partial(tuple, (source, drawn)))
    return wrapper


@cache
def _needs_wrapper(kind: type) -> bool:
    return hasattr(kind, "__next__") and not issubclass(kind, _Rewindable | io.IOBase | nn.Module)


def has_iterators(module: nn.Module) -> bool:
    """Whether the module holds an iterator now, wrapped or not."""
    return any(hasattr(type(value), "__next__") for _, _, value in _places(module))


@contextmanager
def rewindable_iterators(module: nn.Module) -> Iterator[None]:
    """For one batch. An iterator that trials have run ahead in keeps its wrapper until it has caught up."""
    had_any = False
    for owner, key, value in _places(module):
        kind: type = type(value)
        had_any |= hasattr(kind, "__next__")
        if _needs_wrapper(kind):
            owner[key] = _wrap(value, [])
    try:
        yield
    finally:
        for owner, key, value in _places(module) if had_any else ():
            if isinstance(value, _Rewindable):
                source, drawn = value.hidden()
                del drawn[: value.position]
                vars(value)["position"] = 0
                owner[key] = value if drawn else source


def _places(module: nn.Module) -> Iterator[tuple[Any, Any, Any]]:
    """The module's attributes, the members of short lists and dictionaries among them, and submodules' iterators."""
    tables = [vars(layer) for layer in module.modules() if layer is not module]
    kinds = set(map(type, chain.from_iterable(map(dict.values, tables))))  # in C, since each batch pays for it
    if iterators := {kind for kind in kinds if hasattr(kind, "__next__")}:
        yield from ((table, *pair) for table in tables for pair in table.items() if type(pair[1]) in iterators)
    attributes = vars(module)
    for name, value in attributes.items():
        yield attributes, name, value
        if type(value) in (list, dict) and len(value) <= LONG:
            yield from ((value, *pair) for pair in (value.items() if type(value) is dict else enumerate(value)))
