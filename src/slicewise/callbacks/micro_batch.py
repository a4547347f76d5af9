"""The callback that cuts batches into slices."""

import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import override

from slicewise.bridge import fp8
from slicewise.bridge.interception import Interception
from slicewise.bridge.packages import LightningModule, Trainer
from slicewise.callbacks import arguments
from slicewise.callbacks.base import STATE_VERSION, EngineCallback, check_version
from slicewise.engine.report import Report
from slicewise.errors import SlicingError
from slicewise.layers.batchnorm.scopes import BatchNorms
from slicewise.memory.units import Cap
from slicewise.replay.blocks import matching
from slicewise.replay.manager import Activations
from slicewise.replay.settings import ActivationSettings
from slicewise.settings import SliceSettings


class MicroBatch(EngineCallback):
    """Runs each batch in slices that fit, and makes the update of the whole batch.

    Args:
        size: The most samples in a slice, or "auto" to measure what fits. Either way, slices shrink when memory
            runs out and grow back afterwards.
        memory: A cap on all that training holds on its device: "6GiB", "500 MB", "80%" or bytes. By default,
            what the device has.
        reduction: How the losses of slices add up. "auto" follows the step's operations to find out. "mean", "sum",
            or a function from a slice to its loss's denominator, is taken on trust.
        recompute: Whether to call the step once on the whole batch while its submodules run slice by slice,
            which is exact for any loss and costs one more forward pass. "auto" does so when slices would be
            wrong. Names of submodules mean True, for those alone.
        batch_dim: The sample axis of every tensor, or a dictionary from dotted paths in the batch to an axis,
            or to None for something that all slices share.
        trim_padding: The path of a [samples, length] mask in the batch. Samples are then sorted by length, and
            each slice loses the padding that its samples share.
        multiple_of: Slices hold whole groups of this many consecutive samples, such as the completions of a prompt.
        independent: Names or classes of submodules that treat samples independently, on your word. It is for those
            that cannot be followed, such as a custom kernel. A refusal names the one that would help.
        checkpoint_activations: Recompute blocks in backward rather than keep their activations. "auto" takes as few
            blocks as the budget needs, True all, False none. Names or classes of submodules mean those, always.
        offload_activations: Keep saved activations off the device. "auto" moves as little as the budget needs, True
            all, False none.
        offload_optimizer: Keep optimizer state off the device, and step the optimizer in chunks. "auto" moves as little
            as the budget needs, True all. False leaves the optimizer alone.
        offload_dir: Offload to a file in this folder, not to pinned host memory. On a CPU nothing is offloaded
            without it.

    Example:
        >>> trainer = Trainer(callbacks=[MicroBatch(memory="6GiB")])
    """

    def __init__(
        self,
        size: int | str = "auto",
        *,
        memory: int | float | str | None = None,
        reduction: str | Callable[[Any], Any] = "auto",
        recompute: bool | str | Sequence[str] = "auto",
        batch_dim: int | dict[Any, Any] = 0,
        trim_padding: int | float | str | None = None,
        multiple_of: int = 1,
        independent: Any = (),
        checkpoint_activations: Any = "auto",
        offload_activations: bool | str = "auto",
        offload_optimizer: bool | str = "auto",
        offload_dir: str | Path | None = None,
    ) -> None:
        forced, names = _recompute(recompute)
        is_untrimmed = arguments.word(trim_padding) in (None, "none")
        self._settings = SliceSettings(
            size=None if arguments.word(size) == "auto" else arguments.integer("size", size, 1, ' or "auto"'),
            cap=None if arguments.word(memory) in (None, "none", "auto") else Cap.parse(memory),
            reduction=_reduction(reduction),
            recompute=forced,
            submodules=names,
            batch_dim=arguments.axes("batch_dim", batch_dim),
            mask=None if is_untrimmed else arguments.path("trim_padding", trim_padding),
            multiple_of=arguments.integer("multiple_of", multiple_of, 1),
            independent=_independent(independent),
            activations=ActivationSettings(
                _blocks(checkpoint_activations),
                arguments.flag_or_auto("offload_activations", offload_activations),
                arguments.folder("offload_dir", offload_dir),
            ),
            offload_optimizer=arguments.flag_or_auto("offload_optimizer", offload_optimizer),
        )
        if forced and self._settings.mask:
            raise ValueError("`trim_padding` cuts the step's own input, which `recompute` leaves whole. Drop one.")
        self._shown: object = None
        self._report: Report | None = None

    @property
    def report(self) -> Report | None:
        """How the last batch ran, or why it was refused; None before the first. In `fit`, that of training."""
        return self._report

    def __getstate__(self) -> dict[str, Any]:
        """A copy leaves the report behind, whose exceptions may not be picklable."""
        return {**vars(self), "_report": None}

    def _keep_report(self, fitting: bool, report: Report) -> None:
        if report.stage == "training" or report.route == "refused" or not fitting:
            self._report = report

    @override
    def _configure(self, interception: Interception, trainer: Trainer, module: LightningModule, stage: str) -> None:
        fp8.refuse_plugin(trainer)
        if stage == "fit" and not module.automatic_optimization and self._settings.recompute is False:
            raise SlicingError('Manual optimization can only be sliced by recomputing. Use `recompute="auto"`.')
        interception.engine.settings.slices = self._settings
        interception.engine.publish = partial(self._keep_report, stage == "fit")
        if stage == "fit":
            self._shown = None
            interception.manage_updates()

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # By now the module is complete. Refuse wrong names and folders before any data is loaded.
        Activations(pl_module, trainer.strategy.root_device, self._settings.activations, BatchNorms(pl_module, None))
        matching(pl_module, "recompute", self._settings.submodules or ())
        matching(pl_module, "independent", self._settings.independent)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        engine = Interception.of(trainer, "MicroBatch").engine
        shown = engine.report and (trainer.current_epoch, engine.report.size)
        # Lightning repeats a logged value until the epoch ends, and `log` is slow beside a short step.
        if engine.report and engine.report.size and shown != self._shown and not trainer.barebones:
            pl_module.log("slice_size", float(engine.report.size), prog_bar=True, on_step=True, on_epoch=False)
            self._shown = shown

    @override
    def state_dict(self) -> dict[str, Any]:
        # Sizes are measured anew, on whatever device resumes, and each batch is proved anew. So a stored reason against
        # slices, under "coupled", is of no use.
        return {"version": STATE_VERSION, "coupled": None}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version("MicroBatch", state_dict)


def _reduction(value: Any) -> Any:
    if callable(value):
        return value
    if isinstance(value, str) and "." in value:  # as YAML names a function
        try:
            return pkgutil.resolve_name(value.strip())
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"`reduction` names {value!r}, which cannot be imported: {error}.") from error
    chosen = arguments.choice("reduction", value, "auto", "mean", "sum")
    return None if chosen == "auto" else chosen


def _recompute(value: Any) -> tuple[bool | None, tuple[str, ...] | None]:
    if arguments.word(value) == "auto" or arguments.flag(value) is not None:
        return arguments.flag(value), None
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not names or not all(isinstance(n, str) and n.strip() for n in names):
        raise ValueError(f'`recompute` must be "auto", True, False or the names of submodules, not {value!r}.')
    return True, tuple(name.strip() for name in names)


def _blocks(value: Any) -> bool | tuple[str | type, ...] | None:
    if arguments.word(value) == "auto" or arguments.flag(value) is not None:
        return arguments.flag(value)
    if blocks := _submodules(value):
        return blocks
    raise ValueError(
        f'`checkpoint_activations` must be "auto", True, False, or names or classes of submodules, not {value!r}.'
    )


def _independent(value: Any) -> tuple[str | type, ...]:
    if arguments.word(value) in (None, "none") or (isinstance(value, list | tuple) and not value):
        return ()
    if names := _submodules(value):
        return names
    raise ValueError(f"`independent` must be names or classes of submodules, not {value!r}.")


def _submodules(value: Any) -> tuple[str | type, ...] | None:
    entries = value.split(",") if isinstance(value, str) else [value] if isinstance(value, type) else value
    if not isinstance(entries, Collection) or isinstance(entries, Mapping):
        return None
    found = tuple(entry.strip() if isinstance(entry, str) else entry for entry in entries)
    return found if all(entry and isinstance(entry, str | type) for entry in found) else None
