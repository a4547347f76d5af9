"""Runs the configs that rely on checkpointing."""

import pytest
import torch

from tests.test_examples import fit, linux, numbers, peak_and_budget

pytestmark = linux


def saved(folder):
    (path,) = folder.rglob("*.ckpt")
    return torch.load(path, weights_only=False)["state_dict"]


def test_the_densenet_ends_with_stocks_weights_in_a_third_of_its_memory(tmp_path):
    def train(name, *overrides):
        saving = "--trainer.enable_checkpointing=true", f"--trainer.default_root_dir={tmp_path / name}"
        return peak_and_budget(fit("densenet_exact", *saving, *overrides, folder=tmp_path))

    (peak, _), (stock_peak, _) = train("ours"), train("stock", "--stock")
    assert peak <= stock_peak / 3
    torch.testing.assert_close(saved(tmp_path / "ours"), saved(tmp_path / "stock"), rtol=0, atol=0)


def test_one_sequence_trains_with_checkpointed_blocks(tmp_path):
    output = fit("long_text", "--trainer.limit_train_batches=1", "--trainer.callbacks.warm_up=false", folder=tmp_path)
    assert numbers(r"a batch of 1 runs whole, with (\d+) blocks checkpointed", output)[0] > 1


@pytest.mark.slow
def test_one_sequence_trains_in_a_quarter_of_stocks_memory(tmp_path):
    ours, stock = (fit("long_text", *more, folder=tmp_path) for more in ([], ["--stock"]))
    (peak, budget), (stock_peak, _) = peak_and_budget(ours), peak_and_budget(stock)
    assert peak <= budget <= stock_peak / 4
    score = r"val_bits_per_character: ([\d.]+)"
    assert numbers(score, ours) == numbers(score, stock)
