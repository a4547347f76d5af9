"""A torch that lacks some private name."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

import slicewise
from slicewise import MicroBatch, SlicedFSDPStrategy, SlicingError, torch_names
from tests.reimport import slicewise_anew
from tests.support import Net, fit_both, points


def test_the_table_has_every_private_name_in_the_source():
    """As far as the text shows: imports, paths from `torch`, and the attributes of torch's objects."""
    listed = {name for path in torch_names.NAMES + torch_names.SHARDING_NAMES for name in path.split(".")}
    examples = [torch.Tensor, torch.UntypedStorage, nn.Module(), torch.ops.aten.add.Tensor]
    examples += [torch.autograd, nn.attention, nn.utils.parametrize, *vars(torch._C._functions).values()]
    private = {name for example in examples for name in dir(example)}
    unlisted = set()
    for file in set(Path(slicewise.__file__).parent.rglob("*.py")) - {Path(torch_names.__file__)}:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.col_offset == 0 and node.module.startswith("torch."):
                private_imports = (alias.name for alias in node.names if "._" in f"{node.module}.{alias.name}")
                unlisted |= set(private_imports) - listed
            elif isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__"):
                is_torchs = ast.unparse(node).startswith(("torch.", "aten.", "nn.")) or node.attr in private
                if is_torchs and node.attr not in listed and ast.unparse(node.value) != "self":
                    unlisted.add(ast.unparse(node))
    assert unlisted <= {"torch.ops._c10d_functional"}  # torch.ops has every namespace that it is asked for


def test_the_import_names_what_is_missing_and_the_tested_releases(monkeypatch):
    monkeypatch.delattr("torch.nn.modules.batchnorm._BatchNorm")
    with pytest.raises(Exception, match=r"lacks `.*\._BatchNorm`. Install torch 2\.10 to 2\.14"), slicewise_anew():
        pass


def test_sharding_names_the_torch_that_it_needs(monkeypatch):
    monkeypatch.delattr("torch.distributed.fsdp.FSDPModule.reset_iter_state", raising=False)
    with pytest.raises(SlicingError, match=r"Install torch 2\.13 to"):
        SlicedFSDPStrategy()
    fit_both(Net, points(), MicroBatch(4), route="slices")
