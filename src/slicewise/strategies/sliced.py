"""The strategy for one device."""

import torch

from slicewise.bridge.packages import Accelerator, CheckpointIO, Precision, SingleDeviceStrategy
from slicewise.errors import SlicingError
from slicewise.strategies.either_package import register
from slicewise.strategies.host import HostBatches


class SlicedStrategy(HostBatches, SingleDeviceStrategy):
    """Keeps each batch on the host, and sends only its slices or windows to the device.

    It adds a default `MicroBatch` if the Trainer has none. Also available as `strategy="sliced"`.

    Args:
        prefetch: How many slices are read and copied ahead of the computation.
        outputs_to_host: Send the tensors that a step returns back to the host, slice by slice.
        device: The device. By default, the one that the Trainer's `accelerator` and `devices` give.
        accelerator: As for Lightning's `SingleDeviceStrategy`.
        checkpoint_io: Likewise.
        precision_plugin: Likewise.

    Example:
        >>> trainer = Trainer(strategy=SlicedStrategy(prefetch=2), devices=1)
    """

    strategy_name = "sliced"

    def __init__(
        self,
        prefetch: int = 1,
        *,
        outputs_to_host: bool = False,
        device: torch.device | str | int | None = None,
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        super().__init__("cpu" if device is None else device, accelerator, checkpoint_io, precision_plugin)
        self._keep_on_host(prefetch, outputs_to_host)
        self._fixed = device is not None

    @property
    def parallel_devices(self) -> list[torch.device]:
        """The Trainer reads a chosen device from here, and otherwise writes its own choice."""
        return [self._root_device] if self._fixed else []

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device]) -> None:
        if len(devices) != 1:
            raise SlicingError(
                f"SlicedStrategy runs on one device, but the Trainer has {len(devices)}. Set `devices=1`, or use "
                "`SlicedDDPStrategy`."
            )
        self._root_device = devices[0]


register("sliced", SlicedStrategy, "One device, with batches kept on the host")
