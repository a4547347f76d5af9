"""Lets one strategy serve a Trainer of either of Lightning's packages.

A strategy cannot simply inherit from both, as a callback does: the code that it inherits tests for the classes of its
own package. And it is made before its Trainer. So it changes its class when a Trainer of the other package takes it.
"""

from functools import cache
from types import ModuleType
from typing import Any

from typing_extensions import Self, override

from slicewise.bridge.packages import SUPPORTED, Accelerator, Strategy


class EitherPackage(Strategy):
    """Follows the package of its accelerator, which is the first thing that a Trainer gives to a strategy."""

    _made_with: tuple[tuple[Any, ...], dict[str, Any]]
    _twin_of: tuple[type, str] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._made_with = args, kwargs
        return self

    @property
    @override
    def accelerator(self) -> Accelerator | None:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Accelerator) -> None:
        for package in SUPPORTED[1:]:
            if isinstance(accelerator, package.accelerators.Accelerator) and self._twin_of is None:
                self.__class__ = _twin(type(self), package.__name__)
                args, kwargs = self._made_with
                type(self).__init__(self, *args, **kwargs)  # another version of Lightning sets other attributes
        self._accelerator = accelerator

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        """A twin has no name to be imported by, so a spawned process makes it anew."""
        if self._twin_of is None:
            return super().__reduce_ex__(protocol)
        return _new_twin, self._twin_of, self.__getstate__()


def register(name: str, kind: type[EitherPackage], description: str) -> None:
    """Have the Trainers and the LightningCLIs of both packages accept a strategy, also by a name."""
    for package in SUPPORTED:
        package.strategies.StrategyRegistry.register(name, kind, description, override=True)
    for package in SUPPORTED[1:]:
        getattr(package.strategies, _base(kind).__name__).register(kind)  # `isinstance` now takes it for a subclass


def _base(kind: type) -> type:
    """The strategy of Lightning's that a class builds on."""
    return next(base for base in kind.__mro__ if base.__module__.startswith(f"{SUPPORTED[0].__name__}."))


@cache
def _twin(kind: type, package_name: str) -> type[Any]:
    """A subclass that finds the methods of another package before those of the first."""
    package: ModuleType = next(package for package in SUPPORTED if package.__name__ == package_name)
    base = _base(kind)
    both = type(base.__name__, (getattr(package.strategies, base.__name__), base), {"__module__": __name__})
    return type(kind.__name__, (kind, both), {"__module__": kind.__module__, "_twin_of": (kind, package_name)})


def _new_twin(kind: type, package_name: str) -> object:
    return object.__new__(_twin(kind, package_name))
