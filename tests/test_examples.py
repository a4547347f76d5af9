"""Runs every config for a few steps, with the arguments that a user would type."""

import codecs
import gc
import io
import logging
import os
import re
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from benchmarks.harness import Setup, call
from tests.processes import launch
from tests.support import needs

ROOT = Path(__file__).parents[1]
CONFIGS = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))
BRIEF = ["--trainer.max_epochs=1", "--trainer.limit_train_batches=2", "--trainer.limit_val_batches=1"]
BRIEF += ["--trainer.check_val_every_n_epoch=1", "--trainer.num_sanity_val_steps=0"]
BRIEF += ["--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]

linux = pytest.mark.skipif(sys.platform != "linux", reason="measures and limits memory as Linux does")


def arguments(config, overrides):
    path = config if isinstance(config, Path) else ROOT / "configs" / f"{config}.yaml"
    return ["fit", "--config", str(path), *BRIEF, *overrides]


def fit_from_the_shell(config, *overrides, folder):
    """The output of a short run, started outside the repository."""
    command = [sys.executable, ROOT / "examples" / "train.py", *arguments(config, overrides)]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "PYTHONIOENCODING": "utf-8"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=240)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with the other ranks
            raise
    assert process.returncode == 0, output
    return output


def fit(config, *overrides, folder):
    """The same in a fork of a process that has imported the libraries, which takes longer than most runs."""
    return call(Setup(), train, arguments(config, overrides), folder)


def train(args, folder):
    from examples.train import main

    gc.freeze()
    os.chdir(folder)
    sys.argv[1:] = []
    with redirect_stdout(io.StringIO()) as output:
        log = logging.getLogger("lightning.pytorch.slicewise")
        log.setLevel(logging.INFO)
        log.addHandler(logging.StreamHandler(output))
        main(args)
    return output.getvalue()


def numbers(pattern, output):
    found = re.search(pattern, output)
    assert found, output
    return [float(group) for group in found.groups()]


def assert_sliced(output):
    samples, size = numbers(r"batch, of (\d+) samples, ran in \d+ or more slices of up to (\d+)", output)
    assert size < samples


def peak_and_budget(output):
    return numbers(r"Peak memory: ([\d.]+) MiB, budget: (\d+)MiB", output)


def tiny_model(name, folder):
    """Save a small random model of the same family, with a tokenizer of single letters."""
    import transformers
    from tokenizers import Tokenizer, models

    special = {"unk_token": "[UNK]", "pad_token": "[PAD]", "mask_token": "[MASK]"}
    vocabulary = {token: index for index, token in enumerate([*special.values(), *"abcdefghijklmnopqrstuvwxyz "])}
    letters = Tokenizer(models.BPE(vocabulary, [], unk_token="[UNK]"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, **special).save_pretrained(folder)
    if name == "distilgpt2":
        config = transformers.GPT2Config(vocab_size=512, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    else:
        config = transformers.DistilBertConfig(vocab_size=512, dim=16, hidden_dim=32, n_layers=1, n_heads=2)
        transformers.DistilBertForMaskedLM(config).save_pretrained(folder)


def test_every_config_has_a_test():
    tested = ["audio", "characters", "contrastive", "densenet", "detection", "digits", "distilbert", "distilgpt2"]
    tested += ["full_finetune"]
    assert sorted([*tested, "distributed", "dpo", "series", "sharded", "densenet_exact", "long_text"]) == CONFIGS


def test_the_demos_dry_run_prints_its_table_and_trains_nothing(tmp_path):
    arguments = "--trainer.callbacks+=slicewise.DryRun", "--data.batch_size=2", "--model.width=4"
    output = fit("digits", *arguments, folder=tmp_path)
    assert "The least that trains" in output
    assert "Trained for" not in output


@linux
def test_the_demo_keeps_a_budget_that_stock_exceeds_five_times(tmp_path):
    output = fit_from_the_shell("digits", folder=tmp_path)
    assert_sliced(output)
    peak, budget = peak_and_budget(output)
    assert budget / 2 < peak <= budget
    stock_peak, _ = peak_and_budget(fit("digits", "--stock", "--trainer.limit_train_batches=1", folder=tmp_path))
    assert stock_peak >= 5 * budget


@pytest.mark.parametrize(
    ("config", "overrides", "metric"),
    [
        ("contrastive", ["--data.smallest=200", "--data.largest=300"], "val_nearest_neighbour_accuracy"),
        ("densenet", [], "val_accuracy"),
        ("audio", ["--data.clips=768", "--data.batch_size=512"], "val_accuracy"),
        pytest.param("distributed", [], "val_accuracy", marks=pytest.mark.slow),
    ],
)
def test_a_config_trains_in_slices(tmp_path, config, overrides, metric):
    start = fit_from_the_shell if config == "distributed" else fit  # Lightning runs the command again for each rank
    output = start(config, *overrides, "--trainer.callbacks.warm_up=false", folder=tmp_path)
    assert_sliced(output)
    assert 0 < numbers(rf"{metric}: ([\d.]+)", output)[0] <= 1


@pytest.mark.parametrize("config", ["distilgpt2", "distilbert"])
def test_a_language_model_trains_in_trimmed_slices(tmp_path, config):
    tiny_model(config, tmp_path)
    smaller = tmp_path / "smaller.yaml"
    smaller.write_text(re.sub(r"memory: \S+", "memory: 3MiB", (ROOT / "configs" / f"{config}.yaml").read_text()))
    output = fit(
        smaller, f"--model.name={tmp_path}", f"--data.tokenizer={tmp_path}", "--data.texts=48", folder=tmp_path
    )
    assert_sliced(output)
    assert "without their padding" in output
    assert numbers(r"val_loss: ([\d.]+)", output)[0] > 0


def test_a_language_model_trains_with_its_optimizer_state_in_a_file(tmp_path):
    tiny_model("distilgpt2", tmp_path)
    smaller, text = tmp_path / "smaller.yaml", (ROOT / "configs" / "full_finetune.yaml").read_text()
    smaller.write_text(re.sub(r"memory: \S+", "offload_optimizer: true", text))
    output = fit(
        smaller, f"--model.name={tmp_path}", f"--data.tokenizer={tmp_path}", "--data.texts=48", folder=tmp_path
    )
    assert "of optimizer state waits under `offloaded`" in output
    assert numbers(r"val_loss: ([\d.]+)", output)[0] > 0


@needs("2.13")
def test_a_language_model_trains_on_two_ranks_with_sharded_weights(tmp_path):
    tiny_model("distilgpt2", tmp_path)
    smaller = tmp_path / "smaller.yaml"
    smaller.write_text(re.sub(r"memory: \S+", "memory: 2MiB", (ROOT / "configs" / "sharded.yaml").read_text()))
    overrides = f"--model.name={tmp_path}", f"--data.tokenizer={tmp_path}", "--data.texts=48"
    code, output = launch(ROOT / "examples" / "train.py", *arguments(smaller, overrides), folder=tmp_path)
    assert code == 0, output
    assert_sliced(output)
    assert numbers(r"val_loss: ([\d.]+)", output)[0] > 0


def test_the_character_model_updates_after_each_window(tmp_path):
    output = fit("characters", "--model.width=32", "--data.length=256", folder=tmp_path)
    assert numbers(r"Trained for (\d+) steps", output) == [2 * 256 / 64]


@linux
def test_the_series_trains_under_a_limit_that_stock_fails(tmp_path):
    assert numbers(r"Trained for (\d+) steps", fit("series", folder=tmp_path)) == [2]
    with pytest.raises(ChildProcessError, match=r"allocate memory|bad_alloc|MemoryError"):
        fit("series", "--stock", folder=tmp_path)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Builds the demo's model, data and Trainer from the bytes of a config."""
    from examples.train import ExampleCLI, main

    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setattr(ExampleCLI, "_run_subcommand", lambda *_: None)

    def load(content):
        (tmp_path / "saved.yaml").write_bytes(content)
        return main(["fit", "--config", str(tmp_path / "saved.yaml"), "--seed_everything=false"])

    return load


DEMO = (ROOT / "configs" / "digits.yaml").read_text()


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8], ids=["plain", "byte-order mark"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_line_ends_and_a_byte_order_mark_change_nothing(load, mark, newline):
    expected = load(DEMO.encode()).config.fit
    for text in (DEMO, DEMO.partition("\n")[2]):  # the mark before a comment, and before a key
        config = load(mark + text.replace("\n", newline).encode()).config.fit
        assert (config.model, config.data, config.trainer) == (expected.model, expected.data, expected.trainer)


@pytest.mark.parametrize("unit", ["mib", "MIB", " Mib"])
def test_a_unit_may_be_in_any_letter_case(load, unit):
    assert load(DEMO.replace("MiB", unit).encode()).budget.endswith(unit)
