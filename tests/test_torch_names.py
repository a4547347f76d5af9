"""A torch that lacks some private name."""

import ast
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import slicewise
from slicewise import (
    ChunkedCrossEntropy,
    GhostBatchNorm,
    MemoryMonitor,
    MicroBatch,
    SlicedFSDPStrategy,
    SlicedStrategy,
    SlicingError,
    TruncatedBPTT,
    torch_names,
)
from slicewise.torch_names import NEEDS, Feature
from tests.reimport import slicewise_anew
from tests.support import Net, fit, fit_both, points

PATHS = {path for paths in NEEDS.values() for path in paths}


@contextmanager
def removed(*paths):
    """A block in which torch lacks these names."""
    owners = [torch_names.find(path.rpartition(".")[0]) for path in paths]
    with ExitStack() as stack:
        stack.callback(torch_names.missing.cache_clear)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for owner, path in zip(owners, paths, strict=True):
            patch.delattr(owner, path.rpartition(".")[2], raising=False)
        torch_names.missing.cache_clear()
        yield


@contextmanager
def warns_once(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = (str(warning.message) for warning in caught if str(warning.message).startswith("slicewise"))
    assert text in message


def test_this_torch_has_every_name():
    newer = {feature for feature, since in torch_names.SINCE.items() if torch.__version__ < since}
    assert {feature for feature in Feature if not torch_names.has(feature)} == newer


def test_the_table_has_every_private_name_in_the_source():
    """As far as the text shows: imports, paths from `torch`, and the attributes of torch's objects."""
    listed = {name for path in PATHS for name in path.split(".")}
    examples = [torch.Tensor, torch.UntypedStorage, nn.Module(), torch.ops.aten.add.Tensor]
    examples += [torch.autograd, nn.attention, nn.utils.parametrize, *vars(torch._C._functions).values()]
    private = {name for example in examples for name in dir(example)}
    unlisted = set()
    for file in set(Path(slicewise.__file__).parent.rglob("*.py")) - {Path(torch_names.__file__)}:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.col_offset == 0 and node.module.startswith("torch."):
                unlisted |= {path for alias in node.names if "._" in (path := f"{node.module}.{alias.name}")}
            elif isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__"):
                is_torchs = ast.unparse(node).startswith(("torch.", "aten.", "nn.")) or node.attr in private
                if is_torchs and node.attr not in listed and ast.unparse(node.value) != "self":
                    unlisted.add(ast.unparse(node))
    assert unlisted == {"torch.ops._c10d_functional"}  # torch.ops has every namespace that it is asked for


def test_the_import_needs_no_private_name_and_batches_then_run_as_in_stock_lightning():
    in_modules = [path for path in PATHS if isinstance(torch_names.find(path.rpartition(".")[0]), ModuleType)]
    with ExitStack() as stack:
        with removed(*in_modules):  # they come back for the run, since torch needs more of them there
            anew = stack.enter_context(slicewise_anew())
            assert not any(map(anew.torch_names.has, anew.torch_names.Feature))  # the answers are kept
        with warns_once("Every batch runs whole"):
            got = fit(Net(None, nn.BatchNorm1d(12)), points(), anew.MicroBatch(4), anew.ChunkedCrossEntropy())
    assert torch.equal(got.moved, fit(Net(None, nn.BatchNorm1d(12)), points()).moved)
    assert got.module.gate.seen() == [19, 19, 19, 11]


@pytest.mark.parametrize(
    ("path", "route"),
    [
        ("torch.nn.modules.conv._ConvNd", "recompute"),
        ("torch.nn.attention._cur_sdpa_kernel_backends", "slices"),
        ("torch._dynamo.symbolic_convert.tls", "slices"),
        ("torch.autograd._enable_profiler_legacy", "slices"),
    ],
)
def test_what_needs_a_name_steps_aside_and_the_update_is_stocks(path, route):
    callbacks = MicroBatch(4, checkpoint_activations=["body.1"]), ChunkedCrossEntropy()
    with removed(path), warns_once(f"lacks `{path}`"):
        fit_both(Net, points(19, 11), *callbacks, route=route)


def deep():
    def step(module, batch):
        return module.body(batch[0]).square().mean()

    torch.manual_seed(0)
    return Net(step, *(nn.Sequential(nn.Linear(12, 256), nn.Tanh(), nn.Linear(256, 12)) for _ in range(4)))


def test_without_slices_a_batch_is_checkpointed():
    with removed("torch.nn.modules.conv._ConvNd"), warns_once("Switched off: calling the step on slices"):
        got, _ = fit_both(deep, points(512), MicroBatch(memory="4MiB"), route="whole")
    assert got.reports[0].checkpointed


def test_a_refusal_does_not_advise_what_is_switched_off():
    with (
        removed("torch.nn.attention._cur_sdpa_kernel_backends"),
        warns_once("checkpointing and offloading"),
        pytest.raises(SlicingError, match="does not fit") as refusal,
    ):
        fit(deep(), [(x[None],) for x, _ in points(512)], MicroBatch(memory="4MiB"))
    assert "checkpoint" not in str(refusal.value)


@pytest.mark.parametrize(
    "use",
    [
        lambda: fit(Net(), points(), MicroBatch(recompute=True)),
        lambda: fit(Net(), points(), TruncatedBPTT(4)),
        lambda: fit(Net(), points(), GhostBatchNorm(4)),
        lambda: fit(Net(), points(), MemoryMonitor()),
        lambda: slicewise.functional.map_slices(F.relu, torch.ones(4), size=2),
        SlicedStrategy,
        SlicedFSDPStrategy,
    ],
    ids=["recompute", "windows", "ghost groups", "monitor", "map_slices", "strategy", "sharding"],
)
def test_what_cannot_step_aside_is_refused_before_training(use):
    with removed("torch._C._DisableAutocast"), pytest.raises(SlicingError, match=r"lacks `torch._C._DisableAutocast`"):
        use()


def test_sharding_names_the_torch_that_it_needs():
    with removed("torch.distributed.fsdp.FSDPModule.reset_iter_state"):
        with pytest.raises(SlicingError, match=r"Install torch 2\.13 to"):
            SlicedFSDPStrategy()
        fit_both(Net, points(), MicroBatch(4), route="slices")  # without a warning
