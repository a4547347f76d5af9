"""The table of where memory went, and what would help most."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from slicewise.layers.logits.head import wide_heads
from slicewise.memory.holdings import Holdings
from slicewise.memory.units import readable
from slicewise.monitor.leaks import Leak
from slicewise.monitor.usage import Usage

_LAYERS = 4


@dataclass(frozen=True)
class Breakdown:
    """What is known of a run's memory.

    Attributes:
        module: The model.
        held: What training holds apart from activations.
        activations: The most that the outputs of all submodules took at once; 0 if that is not known.
        layers: The same for each submodule.
        leaks: The leaks that were found.
        usage: The device's counters.
        on_host: The device is the CPU.
        budget: The budget in bytes, if there is one.
        in_use: The names of the classes of the callbacks and the strategy.
        failed: Memory ran out.
    """

    module: nn.Module
    held: Holdings
    activations: int
    layers: Counter[str]
    leaks: Sequence[Leak]
    usage: Usage
    on_host: bool
    budget: float | None
    in_use: Collection[str]
    failed: bool

    def table(self, title: str, notes: Sequence[str]) -> str:
        """The table, with some notes and the advice below it."""
        held, process = self.held, " (whole process)" if self.on_host else ""
        rows: list[tuple[str, float | None]] = [
            ("parameters and buffers", held.weights),
            ("gradients", held.gradient_set),
            ("optimizer state", self._optimizer),
            ("batch", held.batch),
            ("activations", self.activations or None),
            *((f"  {name} ({type(layer).__name__})", size) for name, layer, size in self._largest()),
            *((f"leaked by {leak.name or 'an unknown holder'}", leak.size) for leak in self._worst_leaks()),
            ("allocator's cache", self.usage.reserved - self.usage.allocated),
            (f"peak{process}", self.usage.peak),
            *([("budget", self.budget)] if self.budget else []),
        ]
        width = max(len(label) for label, _ in rows)
        lines = [f"  {label:<{width}}  {'unknown' if size is None else readable(size):>10}" for label, size in rows]
        return "\n".join([title, *lines, *notes, self.advice()])

    def advice(self) -> str:
        """The one change that would save most."""
        for leak in self._worst_leaks()[:1]:
            if leak.name and leak.size > self.activations:
                return f"No callback cures a leak: mend `{leak.name}` first."
        fixed = self.held.weights + self.held.gradient_set + self._optimizer
        # A pass that failed, or was not watched, needs more than was seen of it.
        worthwhile = self.failed or not self.activations or self.activations + self.held.batch > fixed / 4
        for name, reason in self._candidates() if worthwhile else ():
            if name not in self.in_use:
                return f"What would help most: {reason}."
        if fixed >= self.activations:
            return (
                "Parameters, gradients and optimizer state take the most. `MicroBatch` offloads the state where it "
                "does not fit; for the rest, use lower precision or sharding."
            )
        return "What would help most: smaller slices, with a lower `size` or `memory` in `MicroBatch`."

    @property
    def _optimizer(self) -> int:
        return self.held.optimizer + self.held.optimizer_to_come

    def _worst_leaks(self) -> list[Leak]:
        return sorted(self.leaks, key=lambda leak: -leak.size)[:_LAYERS]

    def _largest(self) -> list[tuple[str, nn.Module, int]]:
        layers = dict(self.module.named_modules())
        return [(name, layers[name], size) for name, size in self.layers.most_common(_LAYERS) if name in layers]

    def _candidates(self) -> list[tuple[str, str]]:
        """What could help, the best first."""
        found = []
        if not self.on_host and self.held.batch > self.activations > 0:
            found.append(("HostBatches", "`SlicedStrategy()` with `MicroBatch()`, to keep the batch on the host"))
        large = [(name, layer) for name, layer, size in self._largest() if size > self.activations / 4]
        for name, layer in large:
            if layer in wide_heads(self.module):
                found.append(("ChunkedCrossEntropy", f"`ChunkedCrossEntropy()`, if `{name}` feeds a cross-entropy"))
            elif isinstance(layer, nn.RNNBase | nn.RNNCellBase) and not getattr(layer, "bidirectional", False):
                truncates = 'which truncates the gradient unless `gradient="full"`'
                found.append(("TruncatedBPTT", f"`TruncatedBPTT(steps)` for `{name}`, {truncates}"))
        norms = "GhostBatchNorm" not in self.in_use and any(isinstance(m, _BatchNorm) for m in self.module.modules())
        ghost = ", with `GhostBatchNorm()` for the batch norm layers" if norms else ""
        return [*found, ("MicroBatch", f"`MicroBatch()`, to hold the activations of one slice at a time{ghost}")]
