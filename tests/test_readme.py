"""The README's snippets train, and the manual's links lead somewhere."""

import re
import sys
from functools import partial
from pathlib import Path

import lightning
import pytest
from lightning.pytorch.cli import LightningCLI

from slicewise import MicroBatch
from tests.support import QUIET, ROUNDING, Gate, Net, distance, fit, points, serve, weights

ROOT = Path(__file__).parents[1]


def snippets(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S)


class Tight(Net):
    def __init__(self):
        super().__init__(gate=Gate(5))


def assert_trains_like_stock(trainer, module):
    trainer.fit(module, serve(points()))
    assert distance(weights(module), weights(fit(Net(), points()).module)) < ROUNDING


@pytest.mark.parametrize("code", snippets("python"))
def test_python_snippets(code, monkeypatch):
    monkeypatch.setattr(lightning, "Trainer", partial(lightning.Trainer, **QUIET))
    names = {}
    exec(code, names)
    assert_trains_like_stock(names["trainer"], Tight())


@pytest.mark.parametrize(
    "extra",
    ["", "recompute: body", "batch_dim: {0: 0, 1: 0}", "size: '4'", "size: AUTO", "reduction: tests.test_readme.rows"],
)
def test_the_yaml_snippet_with_arguments_as_people_write_them(tmp_path, monkeypatch, extra):
    monkeypatch.setattr(sys, "argv", ["train"])
    (tmp_path / "run.yaml").write_text(f"{snippets('yaml')[0]}        {extra}\n")
    options = {"run": False, "save_config_callback": None, "trainer_defaults": QUIET, "seed_everything_default": False}
    cli = LightningCLI(Tight, args=["--config", str(tmp_path / "run.yaml")], **options)
    assert isinstance(cli.trainer.callbacks[0], MicroBatch)
    assert_trains_like_stock(cli.trainer, cli.model)


def rows(batch):
    return len(batch[0])


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
