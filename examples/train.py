"""Runs an example: `python examples/train.py fit --config configs/digits.yaml`.

Add `--stock` to run the same config without slicewise, or `--trainer.callbacks+=slicewise.DryRun` for a dry run.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # configs name their classes from the repository's root

from lightning.pytorch.cli import LightningCLI

from examples.report import Report

DEFAULTS = {
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def from_slicewise(entry) -> bool:
    return getattr(entry, "class_path", "").startswith("slicewise.")


class ExampleCLI(LightningCLI):
    """LightningCLI, with a report after training and a switch that turns slicewise off."""

    def add_arguments_to_parser(self, parser):
        parser.add_argument("--stock", action="store_true", help="Leave out slicewise's callbacks and strategy.")

    def before_instantiate_classes(self):
        config = self.config[self.subcommand]
        trainer = config.trainer
        callbacks = trainer.callbacks if isinstance(trainer.callbacks, list) else filter(None, [trainer.callbacks])
        trainer.callbacks = list(callbacks)
        budgets = (entry.get("init_args.memory") for entry in trainer.callbacks if from_slicewise(entry))
        self.budget = next(filter(None, budgets), None)
        if config.stock:
            trainer.callbacks = [entry for entry in trainer.callbacks if not from_slicewise(entry)]
            if from_slicewise(trainer.strategy):
                trainer.strategy = "auto"

    def before_fit(self):
        self.trainer.callbacks.append(Report(self.budget))


def main(args=None):
    return ExampleCLI(args=args, trainer_defaults=DEFAULTS, seed_everything_default=0, save_config_callback=None)


if __name__ == "__main__":
    main()
