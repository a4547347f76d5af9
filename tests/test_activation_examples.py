"""Runs the configs and the benchmark that rely on checkpointing."""

from functools import partial

import pytest
import torch

from benchmarks import activations, deep_models
from benchmarks.harness import Setup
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


@pytest.mark.parametrize(
    ("make", "weights", "blocks"), [(deep_models.resnet50, 25_557_032, 16), (deep_models.densenet121, 7_978_856, 58)]
)
def test_the_benchmarks_networks_are_the_published_ones(make, weights, blocks):
    with torch.device("meta"):
        net, (images, _), found = make(2, 64)
        assert net(images).shape == (2, 1000)
    assert (sum(parameter.numel() for parameter in net.parameters()), len(found)) == (weights, blocks)


@pytest.mark.slow
def test_the_benchmark_counts_a_refused_budget_as_a_miss():
    roomy, hopeless = activations.Target(0.7, False, 1e9), activations.Target(0.001, False, 1e9)
    make = partial(deep_models.llama, 512, 64, 4)
    result = activations.compete(Setup(quick=True), "a Llama", make, [roomy, hopeless], None)
    assert (result.rows()[1].measured, result.rows()[1].verdict) == ("refused", "missed")
    assert result.outcomes[roomy.name].error == 0
    assert result.share(roomy.name) < 0.8
