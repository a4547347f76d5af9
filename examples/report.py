"""The lines that an example prints when it ends."""

import math
import time

from lightning.pytorch import Callback

from examples.memory import PeakMemory


class Report(Callback):
    """Prints the slices used, the held-out metrics, and the measured peak beside the budget."""

    def __init__(self, budget=None):
        self.budget = budget
        self.cuts = []  # the samples in each batch and in its largest slice
        self.untrained = {}

    def on_fit_start(self, trainer, pl_module):
        self.start = time.perf_counter()

    def on_validation_end(self, trainer, pl_module):
        if trainer.sanity_checking:
            self.untrained = held_out(trainer)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if "slice_size" in trainer.callback_metrics:
            samples = len(batch["input_ids"] if hasattr(batch, "keys") else batch[0])
            self.cuts.append((samples, int(trainer.callback_metrics["slice_size"])))

    def teardown(self, trainer, pl_module, stage):  # once the progress bar has closed
        lines = [f"Trained for {trainer.global_step} steps in {time.perf_counter() - self.start:.0f} s."]
        if self.cuts:
            samples, size = max(reversed(self.cuts), key=lambda cut: cut[0])
            cut = f"in {math.ceil(samples / size)} or more slices of up to {size}" if size < samples else "in one slice"
            lines.append(f"The largest batch, of {samples} samples, ran {cut}.")
        for name, value in held_out(trainer).items():
            before = f" (before training: {self.untrained[name]:.3f})" if name in self.untrained else ""
            lines.append(f"{name}: {value:.3f}{before}")
        for meter in trainer.callbacks:
            if isinstance(meter, PeakMemory):
                peak = "not measured" if meter.peak is None else f"{meter.peak / 2**20:.1f} MiB"
                lines.append(f"Peak memory: {peak}, budget: {self.budget or 'none'} ({meter.method}).")
        if trainer.is_global_zero and trainer.global_step:  # a dry run makes no step
            print("", *lines, sep="\n")


def held_out(trainer):
    return {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("val_")}
