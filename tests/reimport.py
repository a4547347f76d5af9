"""Imports slicewise again, for tests of what it finds installed. A new process would take seconds."""

import importlib
import logging
import sys
from contextlib import contextmanager
from unittest import mock

import lightning
import pytorch_lightning

_SHARED = "slicewise.layers.batchnorm.relay"  # a second copy would take over the operator that it registers with torch


@contextmanager
def slicewise_anew():
    """A block with a second copy of the package."""
    log = logging.getLogger("lightning.pytorch.slicewise")
    first = {name: sys.modules.pop(name) for name in _modules()}
    try:
        with (
            mock.patch.dict(lightning.pytorch.strategies.StrategyRegistry),
            mock.patch.dict(pytorch_lightning.strategies.StrategyRegistry),
            mock.patch.object(log, "parent", log.parent),
        ):
            yield importlib.import_module("slicewise")
    finally:
        for name in _modules():
            del sys.modules[name]
        sys.modules.update(first)


def _modules():
    return [name for name in sys.modules if name.partition(".")[0] == "slicewise" and name != _SHARED]
