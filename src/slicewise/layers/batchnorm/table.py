"""A short cut for the commonest calls of batch norm in slices: the first of each plain layer, without ghost groups.

On a fast device a step is bound by the number of operations that the host issues. So the stock kernel writes the
statistics of these calls side by side into one tensor, and a few operations pool them for all layers.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from slicewise.layers.batchnorm.moments import Groups, pool_columns
from slicewise.layers.batchnorm.running import HELD_SLICES, Move
from slicewise.torch_names import _BatchNorm


class Table:
    """The statistics of the slices of one batch: a row for each slice, and a column for each channel of each layer.

    Attributes:
        stale: A layer has been given other buffers, so a new table is needed.
    """

    def __init__(self, layers: Iterable[_BatchNorm]) -> None:
        """Layers with another device or type than the first one get no columns."""
        self.stale = False
        tracked = [(layer, layer.running_mean) for layer in layers]
        found = [(layer, mean) for layer, mean in tracked if mean is not None and not nn.parameter.is_lazy(mean)]
        like = found[0][1] if found else torch.empty(0)
        found = [(layer, mean) for layer, mean in found if (mean.device, mean.dtype) == (like.device, like.dtype)]
        self._layers, self._channels = [layer for layer, _ in found], [len(mean) for _, mean in found]
        with torch.inference_mode(False):
            self._row = like.new_zeros(2, sum(self._channels))
            means, variances = (half.split_with_sizes(self._channels) for half in self._row)
            # `.data` has a version counter of its own. A graph saves these, but does not read them in training.
            self._columns = {
                layer: (position, buffer, means[position].data, variances[position].data)
                for position, (layer, buffer) in enumerate(found)
            }
        self._momenta: list[float | None] = [None] * len(found)
        self._sizes = [0] * len(found)
        self._rows: list[Tensor] = []
        self._size_rows: list[list[int]] = []

    def clear(self) -> None:
        """Forget all slices."""
        self._rows, self._size_rows = [], []

    def begin_slice(self) -> None:
        """Start a row. The kernel adds to it what was there times zero, which may have been NaN."""
        self._row.zero_()
        self._sizes = [0] * len(self._sizes)

    def claim(self, layer: _BatchNorm, running_mean: Tensor, size: int) -> tuple[Tensor, Tensor] | None:
        """Where a call on `size` values for each channel is to leave its mean and variance, if it has a place."""
        if layer not in self._columns:
            return None
        position, buffer, mean, variance = self._columns[layer]
        self.stale |= buffer is not running_mean
        if buffer is not running_mean or self._sizes[position]:
            return None
        self._sizes[position], self._momenta[position] = size, layer.momentum
        return mean, variance

    def keep_slice(self) -> None:
        """Count the row."""
        if any(self._sizes):
            self._rows.append(self._row.clone())
            self._size_rows.append(self._sizes)
        if len(self._rows) > HELD_SLICES:
            self._pool()

    def moves(self) -> list[Move]:
        """One move for each layer that was called."""
        if not self._rows:
            return []
        self._pool()
        means, variances = (half.split_with_sizes(self._channels) for half in self._rows[0])
        moves = []
        for position, layer in enumerate(self._layers):
            size, buffers = self._size_rows[0][position], layer._buffers
            mean, variance = buffers["running_mean"], buffers["running_var"]
            if size and mean is not None and variance is not None:
                seen = Groups(size, means[position], variances[position])
                moves.append(Move(mean, variance, [seen], self._momenta[position], buffers["num_batches_tracked"]))
        return moves

    def _pool(self) -> None:
        means, variances = torch.stack(self._rows).unbind(1)
        self._rows = [torch.stack(pool_columns(means, variances, self._size_rows, self._channels))]
        self._size_rows = [list(map(sum, zip(*self._size_rows, strict=True)))]
