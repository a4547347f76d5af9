"""How many rows of logits are computed at a time."""

import math

import torch

# Each chunk reads the weight and rewrites its gradient. An accelerator needs more rows than a CPU to hide that, and
# the time of its launches. Beyond the most rows, a larger chunk is no faster.
_FEWEST_ROWS = 16
_MOST_CPU_ROWS, _CPU_WORKSPACE = 512, 192 * 2**20
_MOST_ACCELERATOR_ROWS, _ACCELERATOR_WORKSPACE = 4096, 2**30

_SHARE_OF_ROOM = 1 / 4
_DRIFT = 1.25


class Workspaces:
    """Gives the chunks a share of the memory that is left for activations.

    A step is measured with one chunk size and must then run with it, so a room close to an earlier one counts as that.
    """

    def __init__(self) -> None:
        self._rooms: list[float] = []

    def within(self, room: float | None) -> int | None:
        """The bytes that the tensors of one chunk may take, or None if there is no known limit."""
        if room is None or not room < math.inf:
            return None
        room = max(room, 1.0)
        earlier = next((seen for seen in self._rooms if seen / _DRIFT <= room <= seen * _DRIFT), None)
        if earlier is None:
            self._rooms.append(room)
        return int((earlier or room) * _SHARE_OF_ROOM)


def chunk_rows(bytes_per_row: int, device: torch.device, workspace: int | None) -> int:
    """The most rows in a chunk, given what one row takes in all the tensors that are held at once."""
    if device.type == "cpu":
        most, usual = _MOST_CPU_ROWS, _CPU_WORKSPACE
    else:
        most, usual = _MOST_ACCELERATOR_ROWS, _ACCELERATOR_WORKSPACE
    fitting = (usual if workspace is None else workspace) // max(bytes_per_row, 1)
    return max(_FEWEST_ROWS, min(fitting, most))
