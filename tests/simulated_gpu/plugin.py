"""Loads the simulated GPU into a run of pytest, wherever it can be built."""

import importlib

from tests.simulated_gpu import build

if build.obstacle() is None:
    importlib.import_module("tests.simulated_gpu.device")
