"""What a call of the step gives."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class Log:
    """A call of `self.log` that is held back. `value` is a copy of what was passed."""

    name: str
    value: Any
    args: tuple[Any, ...]
    options: dict[str, Any]


@dataclass
class StepResult:
    """A loss, an output and logs. If the step returned a dictionary, `output` is that without the loss."""

    loss: Any
    output: Any
    logs: list[Log]

    def returned(self) -> Any:
        """The result as the step would return it."""
        if self.loss is None:
            return self.output
        return self.loss if self.output is None else {"loss": self.loss, **self.output}


def is_differentiable(loss: Any) -> bool:
    """Whether backward can start from a step's loss. If not, the training loop gives its usual error."""
    return isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1
