"""Lightning under its two names, `lightning.pytorch` and `pytorch_lightning`.

They are copies of each other that share no class. Either may be missing, and their versions may differ. So this is the
only file that imports them. The names below come from the first that is installed, and `Callback` suits both.
"""

import importlib
import logging
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from slicewise.errors import LOG, SlicingError

_NAMES = ("lightning.pytorch", "pytorch_lightning")
_OLDEST = (2, 4)


def _version(package: ModuleType) -> tuple[int, ...]:
    return tuple(int(number) for number in package.__version__.split(".")[:2])


def _import_beside_the_other(name: str) -> ModuleType:
    """The package imported last would log the messages of both, past the level that the user set for their own."""
    shared = sys.modules.get("lightning_utilities.core.rank_zero")
    in_use = shared is not None and any(other in sys.modules for other in _NAMES)
    settings = {key: vars(shared)[key] for key in ("log", "rank_zero_deprecation_category")} if in_use else {}
    try:
        return importlib.import_module(name)
    finally:
        for key, value in settings.items():
            setattr(shared, key, value)


def _import_packages() -> list[ModuleType]:
    """Those that can be imported, the supported ones first."""
    found, errors = [], []
    for name in _NAMES:
        try:
            found.append(_import_beside_the_other(name))
        except Exception as error:  # a leftover that no longer imports is not the one in use
            errors.append(error)
    if not any(_version(package) >= _OLDEST for package in found):
        raise ImportError(
            "slicewise needs `lightning` or `pytorch_lightning`, 2.4 or newer. Run `pip install 'lightning>=2.4,<2.7'`."
        ) from next(iter(errors), None)
    return sorted(found, key=lambda package: _version(package) < _OLDEST)


PACKAGES = _import_packages()
SUPPORTED = [package for package in PACKAGES if _version(package) >= _OLDEST]
LOG.parent = logging.getLogger(PACKAGES[0].__name__)

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.accelerators import Accelerator
    from lightning.pytorch.loggers.logger import DummyLogger
    from lightning.pytorch.plugins import CheckpointIO, Precision
    from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy, Strategy
else:
    _first = PACKAGES[0]
    LightningModule, Trainer = _first.LightningModule, _first.Trainer
    Accelerator = _first.accelerators.Accelerator
    DummyLogger = _first.loggers.logger.DummyLogger
    CheckpointIO, Precision = _first.plugins.CheckpointIO, _first.plugins.Precision
    Strategy, SingleDeviceStrategy = _first.strategies.Strategy, _first.strategies.SingleDeviceStrategy
    DDPStrategy, ModelParallelStrategy = _first.strategies.DDPStrategy, _first.strategies.ModelParallelStrategy

    class Callback(*(package.Callback for package in PACKAGES)):
        """A callback of both packages. A Trainer and a LightningCLI ask for that of their own."""


__all__ = [
    "Accelerator",
    "Callback",
    "CheckpointIO",
    "DDPStrategy",
    "DummyLogger",
    "LightningModule",
    "ModelParallelStrategy",
    "Precision",
    "SingleDeviceStrategy",
    "Strategy",
    "Trainer",
]


def refuse_old(trainer: Trainer) -> None:
    """Refuse a Trainer from before 2.4, which can be installed beside a newer one of the other name."""
    for package in PACKAGES:
        if package not in SUPPORTED and isinstance(trainer, package.Trainer):
            name = package.__name__.partition(".")[0]
            raise SlicingError(
                f"slicewise needs Lightning 2.4 or newer, and this Trainer is from `{name}` {package.__version__}. "
                f"Run `pip install '{name}>=2.4,<2.7'`."
            )
