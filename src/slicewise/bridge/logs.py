"""Holds back the step's calls of `self.log`, since the step may be called again for the same batch."""

from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from slicewise.bridge.packages import Trainer
from slicewise.state.patch import patched
from slicewise.step.result import Log


class HeldLogs:
    """Stands in for `self.log` while the engine runs.

    Attributes:
        logs: Those of the running call of the step.
    """

    def __init__(self) -> None:
        self.logs: list[Log] = []
        self._log = torch.compiler.disable(self._note)  # one object, or a compiled step would recompile

    @contextmanager
    def holding(self, trainer: Trainer) -> Iterator[None]:
        """A block in which logs reach no further than `trainer.callback_metrics`."""
        connector = trainer._logger_connector
        # Lightning shows the step's own logs there in training alone.
        shown = _CallbackMetrics(connector._callback_metrics, self.logs if trainer.training else [])
        with patched(trainer.lightning_module, "log", self._log), patched(connector, "_callback_metrics", shown):
            yield

    def _note(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        copy = value
        if isinstance(value, Tensor):  # the step may go on to edit it in place
            copy = (value if options.get("enable_graph") else value.detach()).clone()
            copy = copy.reshape(()) if copy.numel() == 1 else copy
            copy = copy.float() if copy.dtype == torch.bool else copy
        self.logs.append(Log(name, float(copy) if isinstance(copy, bool) else copy, args, options))


class _CallbackMetrics(UserDict[str, Any]):
    """Lightning's dictionary, as it would be had the held logs been passed on."""

    def __init__(self, stored: dict[str, Any], logs: list[Log]) -> None:
        self._stored, self._logs = stored, logs

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        shown = dict(self._stored)
        for log in self._logs:
            value = log.value._forward_cache if isinstance(log.value, Metric) else log.value
            if log.options.get("on_step") is not False and value is not None:  # None: a metric that was only updated
                value = torch.as_tensor(value)
                shown[log.name] = value if value.is_floating_point() else value.to(torch.get_default_dtype())
                if log.options.get("on_epoch"):
                    shown[f"{log.name}_step"] = shown[log.name]
        return shown

    def __setitem__(self, name: str, value: Any) -> None:
        self._stored[name] = value

    def __delitem__(self, name: str) -> None:
        del self._stored[name]

    def copy(self) -> Any:
        return self.data
