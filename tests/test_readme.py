"""The code and the configs in the README, the manual and the public docstrings run, and their links lead somewhere."""

import doctest
import re
import shlex
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from torch import nn

import slicewise
from slicewise import MicroBatch, SlicedDDPStrategy, SlicedFSDPStrategy, SlicingError, TruncatedBPTT
from slicewise.functional import linear_cross_entropy, map_slices
from slicewise.rejection import Cause
from tests.support import (
    QUIET,
    ROUNDING,
    Gate,
    Net,
    distance,
    fit,
    make_trainer,
    needs,
    points,
    sequences,
    serve,
    weights,
)

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.S | re.M)


def block_with(page, text):
    (code,) = (code for code in blocks(page, "python") if text in code)
    return code


def all_blocks(language):
    return [
        pytest.param(page, code, id=f"{page}-{number}")
        for page in PAGES
        for number, code in enumerate(blocks(page, language))
    ]


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a block with the usual imports and some given names, and returns all names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lightning, "Trainer", partial(lightning.Trainer, **QUIET))
    public = {name: getattr(slicewise, name) for name in slicewise.__all__}

    def run(code, **given):
        names = {"torch": torch, "F": F, "Trainer": lightning.Trainer, **public, **given}
        exec(code, names)
        return names

    return run


class Tight(Net):
    """Runs out of memory on more than 8 samples."""

    def __init__(self):
        super().__init__(gate=Gate(8))


def assert_trains_like_stock(trainer, module, stock=None, batches=None):
    batches = batches or points()
    trainer.fit(module, serve(batches))
    assert distance(weights(module), weights(fit(stock or Net(), batches).module)) < ROUNDING


def contrastive(gate=None):
    def step(module, batch):
        embeddings = module.encoder(batch[0])
        return F.cross_entropy(embeddings @ embeddings.T, torch.arange(len(embeddings), device=embeddings.device))

    module = Net(step, gate=gate)
    module.encoder = module._modules.pop("body")
    return module


def tagger(gate=None):
    def step(module, batch):
        return F.cross_entropy(module.body(batch["x"]).flatten(0, 1), batch["y"].flatten())

    return Net(step, gate=gate)


def recurrent(kind=Net):
    def step(module, batch):
        return F.mse_loss(module.model(batch["x"])[0], batch["y"])

    torch.manual_seed(0)
    return kind(step, model=nn.GRU(4, 2, batch_first=True))


def series(length):
    return [{"x": x, "y": x[..., :2].flip(1)} for x, _ in sequences(2, length=length)]


def job_for(code):
    """A module, its twin for stock Lightning, and batches that suit the Trainer in a block."""
    if "TruncatedBPTT" in code:
        return recurrent(), recurrent(), series(140)
    if "attention_mask" in code:
        return tagger(Gate(8)), tagger(), [{"x": x, "y": y, "attention_mask": y >= 0} for x, y in sequences(19)]
    if "encoder" in code:
        return contrastive(Gate(8)), contrastive(), points(19)
    return Tight() if "MicroBatch" in code else Net(), Net(), points(19, 11)


# Blocks that need more than `job_for` can give. Each has a test of its own below.
OWN_TEST = ("trainer.fit(", "hiddens", "map_slices(", "register_splitter(", "batch_dim=", "SlicedFSDPStrategy(")
OWN_TEST += ("DryRun(",)


@pytest.mark.parametrize(
    ("page", "code"), [block for block in all_blocks("python") if not any(text in block.values[1] for text in OWN_TEST)]
)
def test_a_block_makes_a_trainer_that_trains_like_stock_or_lists_valid_callbacks(run, page, code):
    if "trainer = " in code:
        assert_trains_like_stock(run(code)["trainer"], *job_for(code))
    else:
        for line in code.splitlines():
            assert isinstance(run(f"callback = {line}")["callback"], lightning.Callback)


def test_the_guides_job_prints_what_the_guide_shows(run, caplog):
    def without_figures(text):
        return re.sub(r"[\d.]+", "N", text).strip()

    with caplog.at_level("INFO", "lightning.pytorch.slicewise"):
        names = run(block_with("guide.md", "trainer.fit("))
    message, table = blocks("guide.md", "text")
    assert without_figures(message) in map(without_figures, caplog.messages)
    assert without_figures(str(names["micro_batch"].report)) == without_figures(table)

    with pytest.raises(SlicingError, match=r"One sample does not fit\. .* raise `memory` to"):
        make_trainer(MicroBatch(memory="4.5MiB"), accelerator="cpu").fit(names["Classifier"](), names["loader"])


def test_the_dry_run_prints_what_the_readme_shows(run, capsys):
    def phrases(text):
        return {re.sub(r"[\d.,]+( ?[KMG]?i?B)?", "N", line).strip() for line in text.splitlines() if line[:1].isalpha()}

    run(block_with("README.md", "DryRun("))["trainer"].fit(Net(), serve(points(4)))
    (shown,) = (text for text in blocks("README.md", "text") if "slowdown" in text)
    assert phrases(shown) <= phrases(capsys.readouterr().out)


def test_the_guide_explains_every_cause():
    assert [cause.value for cause in Cause if f"`{cause.value}`" not in PAGES["guide.md"]] == []


def test_the_step_with_hiddens(run):
    step = run(block_with("sequences.md", "hiddens"))["training_step"]
    module = recurrent(type("WithHiddens", (Net,), {"training_step": step}))
    assert_trains_like_stock(make_trainer(TruncatedBPTT(4, gradient="full")), module, recurrent(), series(11))


def test_the_loss_in_slices(run):
    queries, keys = torch.randn(2, 600, 4, dtype=torch.float64)
    code = block_with("losses.md", "map_slices(")
    loss = run(code, queries=queries, keys=keys, map_slices=map_slices)["loss"]
    torch.testing.assert_close(loss, F.cross_entropy(queries @ keys.T / 0.05, torch.arange(600)))


def test_the_named_axes(run):
    def step(module, batch):
        return module.body(batch["audio"].transpose(0, 1) @ batch["filters"]).square().mean()

    callback = run("callback = " + block_with("micro-batch.md", "batch_dim="))["callback"]
    batches = [{"audio": x.transpose(0, 1), "filters": torch.eye(4).double()} for x, _ in sequences(19)]
    assert_trains_like_stock(make_trainer(callback), Net(step, gate=Gate(8)), Net(step), batches)


@pytest.mark.parametrize("source", ["manual", "docstring"])
def test_the_splitter(run, source):
    class Images:
        def __init__(self, pixels):
            self.pixels = pixels

    def step(module, batch):
        return module.body(batch.pixels.to(module.device)).square().mean()

    in_manual = block_with("micro-batch.md", "register_splitter(")
    run(in_manual if source == "manual" else example_of(slicewise.register_splitter), Images=Images)
    callback, batches = MicroBatch(5), [Images(x) for x, _ in points(19)]
    assert_trains_like_stock(make_trainer(callback), Net(step), Net(step), batches)
    assert (callback.report.route, callback.report.size) == ("slices", 5)


@needs("2.13")
def test_the_sharded_trainer_is_built(run):
    """Its four processes are not started: tests/sharding trains."""
    names = run(block_with("strategies.md", "SlicedFSDPStrategy("), Trainer=partial(make_trainer, accelerator="cpu"))
    assert isinstance(names["trainer"].strategy, SlicedFSDPStrategy)


def train_from_config(text, folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    (folder / "run.yaml").write_text(text)
    options = {"run": False, "save_config_callback": None, "trainer_defaults": QUIET, "seed_everything_default": False}
    cli = LightningCLI(Tight, args=["--config", str(folder / "run.yaml")], **options)
    assert_trains_like_stock(cli.trainer, cli.model)


@pytest.mark.parametrize(("page", "text"), all_blocks("yaml"))
def test_a_config_trains_like_stock(tmp_path, monkeypatch, page, text):
    train_from_config(text, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "extra",
    ["recompute: body", "batch_dim: {0: 0, 1: 0}", "size: '4'", "size: AUTO", "reduction: tests.test_readme.rows"],
)
def test_the_readmes_config_with_arguments_as_people_write_them(tmp_path, monkeypatch, extra):
    train_from_config(f"{blocks('README.md', 'yaml')[0]}        {extra}\n", tmp_path, monkeypatch)


# The examples' own tests train every config.
COMMANDS = [line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines()]
COMMANDS = [line for line in COMMANDS if line.startswith(("make ", "python -m benchmarks "))]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_is_understood(command):
    """They install packages or take minutes, so here they stop once they have read their arguments."""
    program, *arguments = shlex.split(command, comments=True)
    if program == "make":
        words, shown = ["make", "--dry-run", *arguments], "/bin/python"
    else:
        words, shown = [sys.executable, *arguments, "--help"], arguments[2]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert shown in done.stdout


def rows(batch):
    return len(batch[0])


def example_of(public):
    """The code in a docstring."""
    examples = doctest.DocTestParser().get_examples(public.__doc__)
    assert examples, f"{public.__name__} has no example"
    return "".join(example.source for example in examples)


# Their examples make no Trainer for one device. Each has a test of its own.
OWN_EXAMPLE_TEST = ("SlicedDDPStrategy", "SlicedFSDPStrategy", "SlicingError", "LeakWarning", "register_splitter")
OWN_EXAMPLE_TEST += ("DryRun",)


@pytest.mark.parametrize("name", sorted({*slicewise.__all__} - {*OWN_EXAMPLE_TEST, "functional"}))
def test_a_docstring_makes_a_trainer_that_trains_like_stock(run, name):
    code = example_of(getattr(slicewise, name))
    assert name in code
    assert_trains_like_stock(run(code)["trainer"], *job_for(code))


@pytest.mark.parametrize("kind", [SlicedDDPStrategy, pytest.param(SlicedFSDPStrategy, marks=needs("2.13"))])
def test_a_docstring_builds_a_trainer_for_several_ranks(run, kind):
    """Its processes are not started: tests/strategies and tests/sharding train."""
    trainer = run(example_of(kind), Trainer=partial(make_trainer, accelerator="cpu"))["trainer"]
    assert isinstance(trainer.strategy, kind)
    assert trainer.world_size > 1


def test_the_docstring_of_the_error(run, capsys):
    given = {"micro_batch": (callback := MicroBatch()), "trainer": make_trainer(callback), "loader": serve(points())}
    with pytest.raises(SlicingError):
        run(example_of(SlicingError), model=Net(gate=Gate(0)), **given)
    assert "refused" in capsys.readouterr().out


def test_the_docstring_of_the_warning(run):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run(example_of(slicewise.LeakWarning), warnings=warnings)
        with pytest.raises(slicewise.LeakWarning):
            warnings.warn("a leak", slicewise.LeakWarning, stacklevel=1)


def test_the_docstring_of_map_slices(run):
    queries, keys = torch.randn(2, 600, 4, dtype=torch.float64)
    loss = run(example_of(map_slices), queries=queries, keys=keys, map_slices=map_slices)["loss"]
    torch.testing.assert_close(loss, F.cross_entropy(queries @ keys.T, torch.arange(600)))


def test_the_docstring_of_linear_cross_entropy(run):
    encoder, head, (ids, labels) = nn.Embedding(9, 4), nn.Linear(4, 9), torch.randint(9, (2, 3, 5))
    given = {"encoder": encoder, "head": head, "ids": ids, "labels": labels}
    loss = run(example_of(linear_cross_entropy), linear_cross_entropy=linear_cross_entropy, **given)["loss"]
    torch.testing.assert_close(loss, F.cross_entropy(head(encoder(ids)).flatten(0, 1), labels.flatten()))


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    source = ROOT / page if page == "README.md" else ROOT / "docs" / page
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = source.parent / file if file else source
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
