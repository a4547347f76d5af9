"""The strategy for models that outgrow one device."""

from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal

import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from typing_extensions import override

from slicewise import torch_names
from slicewise.bridge import loop
from slicewise.bridge.facts import why_one_call
from slicewise.bridge.interception import Interception
from slicewise.bridge.packages import Callback, LightningModule, ModelParallelStrategy, Trainer
from slicewise.errors import SlicingError
from slicewise.layers.logits.head import DeferredHeads, has_wide_head
from slicewise.settings import Settings
from slicewise.sharding.ranks import Ranks
from slicewise.sharding.wrapping import keep_heads_whole, shard
from slicewise.state.patch import patched
from slicewise.strategies.either_package import register
from slicewise.strategies.host import HostBatches


class SlicedFSDPStrategy(HostBatches, ModelParallelStrategy):
    """Shards weights, gradients and optimizer state over all ranks with FSDP2, and runs each batch in what is left.

    A module that calls `fully_shard` in `configure_model` keeps its own units. Any other is sharded block by block.
    N ranks make the update that one process would make on their joined batches. It keeps batches on the host, and
    adds a default `MicroBatch` if the Trainer has none. Also available as `strategy="sliced_fsdp"`.

    Args:
        data_parallel_size: "auto", or the number of ranks.
        tensor_parallel_size: "auto" or 1. Tensor parallelism is not supported.
        save_distributed_checkpoint: As for Lightning's `ModelParallelStrategy`.
        process_group_backend: Likewise.
        timeout: Likewise.
        mixed_precision: The `mp_policy` of `fully_shard`.
        cpu_offload: Keep the shards, their gradients and the optimizer state on the host. True, or the policy.
        prefetch: How many slices are read and copied ahead of the computation.
        outputs_to_host: Send the tensors that a step returns back to the host, slice by slice.

    Example:
        >>> trainer = Trainer(strategy=SlicedFSDPStrategy(cpu_offload=True), devices=2)
    """

    def __init__(
        self,
        data_parallel_size: Literal["auto"] | int = "auto",
        tensor_parallel_size: Literal["auto"] | int = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = timedelta(minutes=30),
        *,
        mixed_precision: MixedPrecisionPolicy | None = None,
        cpu_offload: bool | CPUOffloadPolicy = False,
        prefetch: int = 1,
        outputs_to_host: bool = False,
    ) -> None:
        torch_names.require("SlicedFSDPStrategy", torch_names.SHARDING_NAMES, since="2.13")
        if tensor_parallel_size not in ("auto", 1):
            raise SlicingError(
                "SlicedFSDPStrategy does not support tensor parallelism, whose ranks must run the same slices. Leave "
                "out `tensor_parallel_size`."
            )
        if not isinstance(mixed_precision, MixedPrecisionPolicy | None):
            raise ValueError(f"`mixed_precision` must be FSDP2's `MixedPrecisionPolicy`, not {mixed_precision!r}.")
        if not isinstance(cpu_offload, bool | CPUOffloadPolicy):
            raise ValueError(f"`cpu_offload` must be True, False or a `CPUOffloadPolicy`, not {cpu_offload!r}.")
        super().__init__(data_parallel_size, 1, save_distributed_checkpoint, process_group_backend, timeout)
        self._keep_on_host(prefetch, outputs_to_host)
        self._mixed_precision = mixed_precision
        self._offload = CPUOffloadPolicy() if cpu_offload is True else cpu_offload or None
        self._messages: dist.ProcessGroup | None = None
        self._ranks: Ranks | None = None

    @override
    def setup_environment(self) -> None:
        ranks = self.num_nodes * self.num_processes
        if self._data_parallel_size not in ("auto", ranks):
            raise SlicingError(
                f"`data_parallel_size` is {self._data_parallel_size}, but all {ranks} ranks are data-parallel under "
                "SlicedFSDPStrategy. Leave it out."
            )
        self._data_parallel_size = ranks
        super().setup_environment()

    @override
    def _get_process_group_backend(self) -> str:
        backend = super()._get_process_group_backend()
        # Clipping and checkpoints communicate about the shards, wherever those are.
        return "cpu:gloo,cuda:nccl" if self._offload and backend == "nccl" else backend

    @override
    def setup(self, trainer: Trainer) -> None:
        module, interception = trainer.lightning_module, Interception.of(trainer, type(self).__name__)
        settings, notices = interception.engine.settings, interception.engine.notices
        _refuse_unsupported(trainer, settings)
        mesh = self.device_mesh["data_parallel"]
        shard(module, mesh, self._policies())
        if settings.heads is not None or has_wide_head(module):
            keep_heads_whole(module, DeferredHeads(module, settings.heads or None, notices).layers.values())
        with patched(module, "configure_model", lambda: None):  # the base class insists on having one
            super().setup(trainer)
        self._messages = self._messages or dist.new_group(backend="gloo", timeout=self._timeout)
        self._ranks = Ranks(module, mesh.get_group(), self._messages, notices)
        interception.around = self._ranks.batch
        interception.patches.enter_context(loop.before_each_training_batch(trainer, self._ranks.expect_update))
        callbacks = loop.callbacks(trainer)
        if not any(isinstance(callback, _WaitForOtherRanks) for callback in callbacks):
            callbacks.insert(0, _WaitForOtherRanks())

    def _policies(self) -> dict[str, Any]:
        policies: dict[str, Any] = {"mp_policy": self._mixed_precision} if self._mixed_precision else {}
        if self._offload:
            pinned = self._offload.pin_memory and self.root_device.type != "cpu"
            policies["offload_policy"] = replace(self._offload, pin_memory=pinned)
        return policies

    @override
    def model_to_device(self) -> None:
        """FSDP has placed the shards, perhaps on the host. Everything else goes to the device."""
        assert self.model is not None
        self.model._apply(lambda tensor: tensor if isinstance(tensor, DTensor) else tensor.to(self.root_device))

    @override
    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(*args, **kwargs)
        if self._ranks:
            self._ranks.release()
        return result

    @override
    def teardown(self) -> None:
        self._ranks = None
        super().teardown()

    def finish_loop(self, stage: str) -> None:
        """This rank has no more batches. Wait for the others, whose batches need its shards."""
        if self._ranks:
            self._ranks.finish(stage)


class _WaitForOtherRanks(Callback):
    """Comes first at the end of each loop, before any other hook can communicate."""

    def _finish(self, trainer: Trainer, stage: str) -> None:
        if isinstance(trainer.strategy, SlicedFSDPStrategy):
            trainer.strategy.finish_loop(stage)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(trainer, "training")

    def _finish_evaluation(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(trainer, "evaluation")

    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _finish_evaluation


def _refuse_unsupported(trainer: Trainer, settings: Settings) -> None:
    module, fitting = trainer.lightning_module, trainer.state.fn == "fit"
    if settings.windows:
        what, cure = "`TruncatedBPTT`", "Remove it"
    elif fitting and not module.automatic_optimization:
        what, cure = "manual optimization", "Return the loss from `training_step`"
    elif fitting and (needs_graph := why_one_call(trainer.optimizers, module.modules())):
        what, cure = f"a backward pass outside the step: {needs_graph}", "Move that into `training_step`"
    elif loop.scaler(trainer):
        what, cure = "a gradient scaler", 'Use `precision="bf16-mixed"`'
    else:
        return
    raise SlicingError(
        f"SlicedFSDPStrategy cannot keep the ranks in lockstep with {what}. {cure}, or use `SlicedDDPStrategy`."
    )


register("sliced_fsdp", SlicedFSDPStrategy, "FSDP2 with slices on every rank")
